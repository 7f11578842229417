"""Stored rows, `transform` and exported models agree, for every step."""

import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pyarrow as pa
import pytest
import tensorflow as tf

from shardmill import ShardmillError
from shardmill.graphs.values import to_tensors
from shardmill.images import DecodeImages
from shardmill.records.example.decode import Decoder
from shardmill.records.example.layout import layout_of
from shardmill.schemas.spec.file import spec_from_dict
from shardmill.transforms.chains import read_chains
from shardmill.transforms.steps import STEPS
from shardmill.transforms.tft.tft_view import to_view
from shardmill.user_code.references import CodeFinder
from tests.building import build_data, build_file, schema_of
from tests.transforms.every_step import FEATURES, TABLE, TRANSFORMS
from tests.transforms.pictures import encoded, picture

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::shardmill.ShardmillWarning")]

RAW = TABLE.drop_columns("y").set_column(9, "when", TABLE["when"].cast(pa.int64()))
ROWS = RAW.to_pylist()
CHAINS = read_chains(CodeFinder(spec_from_dict({"transforms": TRANSFORMS}, {}, ".")))


def components(batch):
    """Every plain tensor that makes up a batch, by a name of its own."""
    return {
        f"{name}.{at}": part
        for name, value in batch.items()
        for at, part in enumerate(tf.nest.flatten(value, expand_composites=True))
    }


class Echo(keras.Model):
    """Returns what it is given, so that a test sees exactly what a model would."""

    def __init__(self, names=None):
        super().__init__(autocast=False)
        self.chosen, self.built = names, True

    def __call__(self, inputs, training=None):
        self.shapes = str({name: value.shape[1:] for name, value in sorted(inputs.items())})
        return components({name: inputs[name] for name in self.chosen or inputs})


def example(row):
    message = tf.train.Example()
    for name, value in row.items():
        if value is None:
            continue
        items, feature = (
            value if isinstance(value, list) else [value],
            message.features.feature[name],
        )
        items = np.ravel(items).tolist() if name == "boxes" else items
        if name == "wide":
            message.features.feature["wide$bytes"].bytes_list.value.append(
                np.float64(value).tobytes()
            )
        elif not items:
            feature.SetInParent()
        elif isinstance(items[0], str | bytes):
            feature.bytes_list.value.extend(map(tf.compat.as_bytes, items))
        else:
            (
                feature.float_list if isinstance(items[0], float) else feature.int64_list
            ).value.extend(items)
    return message.SerializeToString()


def examples(*rows):
    return {"examples": [example(row) for row in rows]}


def tensors(rows, masked):
    found = {}
    for field in RAW.schema:
        key, values = field.name.replace(" (n)", "__n_"), [row[field.name] for row in rows]
        dtype = getattr(field.type, "value_type", field.type).to_pandas_dtype()
        empty = b"" if dtype is np.object_ else 0
        if field.name == "boxes":
            dtype, empty = np.float64, [0] * 4
        if masked and RAW[field.name].null_count:
            found[f"{key}_mask"] = [value is not None for value in values]
        if pa.types.is_list(field.type):
            lengths = np.array([len(value or ()) for value in values])
            found |= {f"{key}_lengths": lengths} if masked else {}
            values = [(v or []) + [empty] * (max(lengths) - len(v or ())) for v in values]
        found[key] = np.array([empty if value is None else value for value in values], dtype)
    return found


def fresh_answers(folder, calls):
    (folder / "calls").write_bytes(pickle.dumps([(str(f), *rest) for f, *rest in calls.values()]))
    script = Path(__file__).with_name("serving_side.py")
    arguments = [sys.executable, script, folder / "calls", folder / "answers"]
    done = subprocess.run(arguments, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return dict(zip(calls, pickle.loads((folder / "answers").read_bytes()), strict=True))


def standard_results(dataset):
    """What the standard `transform_fn` makes of the raw features; and the stored rows, likewise."""
    schema = schema_of(dataset)
    records = list(tf.data.TFRecordDataset(dataset.files(), "GZIP").as_numpy_iterator())
    stored = Decoder(schema, layout_of(schema), schema.names).decode(records)
    views = {n: to_view(to_tensors(schema[n], parts), schema[n]) for n, parts in stored.items()}
    graph = tf.saved_model.load(f"{dataset.directory}/transform_fn")
    raw = {name: views[name] for name in RAW.column_names}
    made = graph.transform_fn(raw | {"y": tf.constant(TABLE["y"].to_pylist())})
    return components(made), components(views)


def every_step(folder, calls, expected):
    dataset = build_data(folder, TABLE, features=FEATURES, transforms=TRANSFORMS, label="y")
    expected["all"] = components(next(iter(dataset.load(batch_size=5, label=False))))
    expected["standard"] = standard_results(dataset)
    expected["transformed"] = components(dataset.transform(TABLE.drop_columns("y")))
    dataset.export(echo := Echo(), folder / "echo")
    specs = sorted(dataset.load(batch_size=5, label=False).element_spec.items())
    expected["shapes"] = echo.shapes, str({name: spec.shape[1:] for name, spec in specs})
    for at, batch in enumerate(dataset.load(batch_size=1, label=False)):
        expected[at] = components(batch)
        expected["transformed", at] = components(
            dataset.transform(TABLE.slice(at, 1).drop_columns("y"))
        )
        calls["example", at] = folder / "moved", "serving_examples", examples(ROWS[at])
    calls["examples"] = folder / "moved", "serving_examples", examples(*ROWS)
    calls["masked"] = folder / "moved", "serving_masked", tensors(ROWS, masked=True)
    calls["plain"] = folder / "moved", "serving_default", tensors(ROWS[:1], masked=False)
    for name, change in {
        "lacking": {"reply": None},
        "short": {"vector": [1.0]},
        "refused": {"Count (n)": -5},
        "no image": {"photo": b"hello"},
    }.items():
        calls[name] = folder / "moved", "serving_examples", examples(ROWS[0], ROWS[1] | change)
    options = {"masks": True, "pad": {"letters": 30}}
    names = ["letters", "letters$mask", "mels", "narrow$mask"]
    dataset.export(Echo(names), folder / "padded", **options)
    batch = next(iter(dataset.load(batch_size=5, **options)))
    expected["padded"] = components({name: batch[name] for name in names})
    just = [{name: row[name] for name in ("text", "sound", "x")} for row in ROWS]
    calls["padded"] = folder / "padded", "serving_examples", examples(*just)
    shutil.move(folder / "echo", folder / "moved")
    shutil.rmtree(Path(dataset.directory).parent)


def trained(folder, calls, expected):
    dataset = build_file(
        folder,
        "Age,city,tip,note,y\n10,x,1.5,a,no\n-1,?,,b,yes\n30,z,2.5,c,no\n45,x,0.5,a,yes\n",
        source={"missing": ["?", -1]},
        transforms={
            "Age": [{"impute": "mean"}, "z_score"],
            "city": [{"impute": "mode"}, "vocabulary", "one_hot"],
            "tip": [{"impute": 0}],
            "unused": {"from": "tip", "steps": ["log1p"]},
            "y": "vocabulary",
        },
        label="y",
    )
    inputs = {"Age": keras.Input(()), "city": keras.Input((3,)), "tip": keras.Input(())}
    inputs["note"] = keras.Input((), dtype="string")
    note = keras.layers.StringLookup(vocabulary=["a", "b"], output_mode="one_hot")(inputs["note"])
    numbers = keras.ops.stack([inputs["Age"], inputs["tip"]], 1)
    joined = keras.layers.Concatenate()([numbers, inputs["city"], keras.ops.cast(note, "float32")])
    model = keras.Model(inputs, keras.layers.Dense(1, "sigmoid")(keras.layers.Dropout(0.5)(joined)))
    model.compile("adam", "binary_crossentropy")
    train = dataset.load(batch_size=4, label=True, features=list(inputs))
    model.fit(train, verbose=0, shuffle=False)
    expected["trained"] = model(next(iter(train))[0]).numpy()
    dataset.export(model, folder / "trained")
    raw = {
        "Age": np.array([10, -1, 30, 45]),
        "city": ["x", "?", "z", "x"],
        "tip": [1.5, np.nan, 2.5, 0.5],
        "note": ["a", "b", "c", "a"],
    }
    calls["trained"] = folder / "trained", "serving_default", raw
    calls["uneven"] = folder / "trained", "serving_default", raw | {"note": ["a"]}
    calls["unrelated"] = folder / "trained", "serving_default", raw | {"tip": [-7.0] * 4}
    calls["no city"] = (
        folder / "trained",
        "serving_default",
        {k: v for k, v in raw.items() if k != "city"},
    )


def untransformed(folder, calls, expected):
    files = [encoded(picture(), "JPEG", orientation=6), encoded(picture(seed=1))]
    rows = [
        {"image": files[0], "nested": [[1], [2, 3]], "grid": np.ones((1, 2), np.float32), "y": 0},
        {"image": files[1], "nested": [[]], "grid": np.zeros((2, 2), np.float32), "y": 1},
    ]
    dataset, decode = build_data(folder, rows), DecodeImages(8)
    model = keras.Sequential(
        [keras.Input((8, 8, 3)), keras.layers.Flatten(), keras.layers.Dense(2)]
    )
    dataset.export(model, folder / "vision", features="image", map=decode)
    expected["vision"] = model(next(iter(dataset.load(batch_size=2, map=decode)))["image"]).numpy()
    calls["vision"] = folder / "vision", "serving_default", {"image": files}
    dataset.export(Echo(["nested", "grid"]), folder / "nested", label="y")
    expected["nested"] = components(
        next(iter(dataset.load(batch_size=2, features=["nested", "grid"])))
    )
    calls["nested"] = (
        folder / "nested",
        "serving_examples",
        examples(
            {
                "nested$ragged_values": [1, 2, 3],
                "nested$row_lengths_1": [1, 2],
                "grid": [1.0] * 2,
                "grid$shape": [1, 2],
            },
            {"nested": [], "nested$row_lengths_1": [0], "grid": [0.0] * 4, "grid$shape": [2, 2]},
        ),
    )


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """What a fresh process answered to each call, and what this one expects."""
    folder, calls, expected = tmp_path_factory.mktemp("serving"), {}, {}
    for prepare in (every_step, trained, untransformed):
        prepare(folder, calls, expected)
    return fresh_answers(folder, calls), expected


def assert_same_bits(found, expected, names=None):
    assert isinstance(found, dict), found
    assert found.keys() == expected.keys()
    keys = [key for key in expected if names is None or key.rpartition(".")[0] in names]
    assert keys
    for key in keys:
        ours, theirs = np.asarray(found[key]), np.asarray(expected[key])
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape), key
        is_text = ours.dtype == object
        assert (
            ours.tolist() == theirs.tolist() if is_text else ours.tobytes() == theirs.tobytes()
        ), key


# A stored training row of `target_encode` differs from a served one on purpose.
@pytest.mark.parametrize("step", [*(name for name in STEPS if name != "target_encode"), "no step"])
def test_stored_rows_transform_and_a_moved_export_agree_to_the_bit_in_any_batch(served, step):
    names = [chain.name for chain in CHAINS if step in (used.name for used in chain.steps)]
    names = RAW.column_names if step == "no step" else names
    assert names, f"every_step.py has no case for `{step}`"
    answers, expected = served
    for found in (expected["transformed"], answers["examples"], answers["masked"]):
        assert_same_bits(found, expected["all"], names)
    for at in range(len(ROWS)):
        assert_same_bits(expected["transformed", at], expected[at], names)
        assert_same_bits(answers["example", at], expected[at], names)
    assert_same_bits(answers["plain"], expected[0], names)
    # tensorflow-transform has no float64, so its `transform_fn` gets that feature rounded.
    rounded = {chain.name for chain in CHAINS if "wide" in chain.sources}
    assert_same_bits(*expected["standard"], set(names) - rounded)


def test_the_model_gets_the_static_shapes_that_load_gave(served):
    exported, loaded = served[1]["shapes"]
    assert exported.split("), ") == loaded.split("), ")


@pytest.mark.parametrize("case", ["padded", "nested"])
def test_the_model_gets_the_padding_masks_and_nesting_that_load_gave(served, case):
    assert_same_bits(served[0][case], served[1][case])


@pytest.mark.parametrize("case", ["trained", "vision"])
def test_an_exported_keras_model_predicts_from_raw_values_as_it_did_in_training(served, case):
    answers, expected = served
    assert isinstance(answers[case], dict), answers[case]
    np.testing.assert_allclose(answers[case]["output_0"], expected[case], rtol=1e-4, atol=1e-5)


def test_a_step_that_the_model_does_not_use_refuses_nothing(served):
    assert served[0]["unrelated"]["output_0"].shape == (4, 1)


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("lacking", "The required feature `reply` is missing. Rows:] [1]"),
        ("short", "The values of `vector` don\u2019t make up float32 [2]"),
        ("refused", "A value of `Count (n)` is not above -1"),
        ("no image", "A value of `photo` can\u2019t be decoded"),
        ("uneven", "the same number of rows"),
        ("no city", "missing required arguments: city"),
    ],
)
def test_a_wrong_request_fails_and_names_the_input(served, case, message):
    assert message in served[0][case]


def test_export_says_what_is_wrong_with_a_model_or_a_folder(tmp_path):
    dataset = build_data(tmp_path, {"a": [1.0], "b": [2.0]})
    given = {"c": keras.Input((1,))}
    model = keras.Model(given, keras.layers.Dense(1)(given["c"]))
    for arguments, message in [
        ((model, tmp_path / "new"), 'the model takes "c", but the dataset gives "a", "b"'),
        ((model, tmp_path), "neither empty nor a SavedModel"),
        ((keras.Sequential([keras.layers.Dense(1)]), tmp_path / "new"), "no weights yet"),
        ((len, tmp_path / "new"), "takes a Keras 3 model"),
    ]:
        with pytest.raises(ShardmillError, match=message):
            dataset.export(*arguments)
    assert not (tmp_path / "new").exists()
