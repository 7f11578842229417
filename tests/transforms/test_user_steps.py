"""Steps that subclass `shardmill.extend.Step`."""

import decimal
import json
import subprocess
import sys
from typing import ClassVar, Literal

import numpy as np
import pyarrow as pa
import pytest
import tensorflow as tf

import shardmill
from shardmill import ShardmillError
from shardmill.extend import Step
from shardmill.reader.row_values import natural_rows
from shardmill.schemas.columns.parts import take_apart
from shardmill.schemas.columns.tensor_columns import dense_column
from shardmill.schemas.dtypes import FLOAT32, INT64, STRING, parse_dtype
from shardmill.schemas.features import Feature, RowSchema
from shardmill.schemas.spec.file import spec_from_dict
from shardmill.transforms.chains import read_chains
from shardmill.transforms.program import Program
from shardmill.user_code.references import CodeFinder
from tests.building import build_data, build_file, column, plain, rows_of, types_of


class Center(Step):
    power: int = 1

    def summarize(self, values):
        return {"sum": values.sum(), "count": len(values)}

    def merge(self, a, b):
        return {name: a[name] + b[name] for name in a}

    def apply(self, values, summary):
        return (values - summary["sum"] / summary["count"]) ** self.power


def step(function, **methods):
    return type("Own", (Step,), {"apply": lambda self, values, _: function(values), **methods})


def program_of(transforms, *features):
    chains = read_chains(CodeFinder(spec_from_dict({"transforms": transforms}, {}, ".")))
    return Program(RowSchema(features), chains)


def applied(entry, feature, values):
    """The type and the rows that an unfitted step makes, with no build."""
    program = program_of({"x": [entry]}, feature)
    if feature.kind == "dense" and feature.rank:
        array = dense_column(feature, [row if row is None else np.array(row) for row in values])
    else:
        array = pa.array(values, feature.column_type)
    table, faults = program.apply(pa.table({"x": array}))
    made = program.schema["x"]
    assert not faults, faults
    assert table["x"].type == made.column_type
    return made.describe(), plain(natural_rows(made, take_apart(made, table["x"])))


PAIR = step(lambda v: tf.stack([v, -v], -1))
SQUARE = step(lambda v: v[:, None, None] * tf.ones([2, 2], v.dtype))
TOTAL = step(lambda v: tf.reduce_sum(v, 1))
TEXT = step(lambda v: tf.as_string(v))


@pytest.mark.parametrize(
    ("own", "kind", "shape", "nullable", "values", "described", "expected"),
    [
        (TEXT, "dense", (), (0,), [1, None, 3], "string", ["1", None, "3"]),
        (TEXT, "dense", (), (0,), [None], "string", [None]),
        (PAIR, "dense", (), (0,), [None, 2], "int64 [2]", [None, [2, -2]]),
        (SQUARE, "dense", (), (), [2], "int64 [2, 2]", [[[2, 2], [2, 2]]]),
        (TOTAL, "dense", (2,), (0,), [[1, 2], None, [3, 4]], "int64", [3, None, 7]),
        (PAIR, "dense", (1,), (), [[1], [2]], "int64 [1, 2]", [[[1, -1]], [[2, -2]]]),
        (PAIR, "dense", (None,), (0,), [[1, 2], None], "int64 [?, 2]", [[[1, -1], [2, -2]], None]),
        (TOTAL, "dense", (None, 2), (0,), [None, [[1, 2], [3, 4]]], "int64 [?]", [None, [3, 7]]),
        (TEXT, "ragged", (None,), (0, 1), [[1, None], None, []], "ragged string [?]", [["1", None], None, []]),
        (PAIR, "ragged", (None,), (1,), [[None, 2], []], "ragged int64 [?, 2]", [[None, [2, -2]], []]),
        (SQUARE, "ragged", (None,), (), [[], [3]], "ragged int64 [?, 2, 2]", [[], [[[3, 3], [3, 3]]]]),
        (TOTAL, "ragged", (None, 2), (1,), [[[1, 2], None], []], "ragged int64 [?]", [[3, None], []]),
        (TEXT, "ragged", (None, 2), (2,), [[[1, None]]], "ragged string [?, 2]", [[["1", None]]]),
    ],
)  # fmt: skip
def test_a_step_may_change_the_dtype_and_the_last_dimensions_and_missing_values_stay(
    own, kind, shape, nullable, values, described, expected
):
    assert applied(own, Feature("x", INT64, kind, shape, nullable), values) == (described, expected)


def test_a_step_never_sees_the_placeholder_of_a_missing_value():
    parse, feature = step(lambda v: tf.strings.to_number(v)), Feature("x", STRING, nullable=(0,))
    assert applied(parse, feature, ["1.5", None]) == ("float32", [1.5, None])


def test_whole_numbers_stay_whole_unless_the_step_mixes_them_with_fractions():
    whole, cents = Feature("x", INT64), Feature("x", parse_dtype("decimal(5, 2)"))
    assert applied(step(lambda v: v % 7), whole, [2**60 + 1]) == ("int64", [(2**60 + 1) % 7])
    assert applied(step(lambda v: v - np.float64(0.5)), whole, [2]) == ("float64", [1.5])
    assert applied(step(lambda v: v * np.array(0.5)), whole, [3]) == ("float64", [1.5])
    assert applied(step(abs), cents, [-125]) == ("float64", [1.25])


class Shift(Step):
    by: float
    side: Literal["up", "down"] = "up"
    edges: list[int] = [1]  # noqa: RUF012
    note: ClassVar[str] = "not an argument"

    def apply(self, values, summary):
        assert summary is None
        return values + self.by * self.edges[0] * (1 if self.side == "up" else -1)


class Add(Step):
    by: int

    def apply(self, values, summary):
        return values + self.by


def test_fields_are_checked_arguments_and_an_instance_or_a_short_form_does_too():
    for entry in ({Shift: {"by": "2", "side": "down"}}, Shift(by=-1, edges=[2]), {Add: -2}):
        assert applied(entry, Feature("x", FLOAT32), [5]) == ("float32", [3])


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        (Shift, '`Shift` needs the argument "by"'),
        ({Shift: {"by": 1, "sied": "up"}}, 'no argument "sied". Did you mean "side"'),
        ({Shift: {"by": 1, "note": "x"}}, 'no argument "note"'),
        ({Shift: {"by": "far"}}, 'in `Shift.by`, .*number.*, but it is "far"'),
        ({Shift: 3}, 'takes a map with the keys "by", "side", "edges"'),
        (abs, "subclass of shardmill.extend.Step. For a plain Python function, use `map`"),
        (Step, "must define `apply`"),
        (step(abs, summarize=len), "both or neither of `summarize` and `merge`"),
        (step(lambda v: v.upper()), r"test_user_steps.py, line \d+: .* with AttributeError"),
        (step(lambda v: 3), "must return a dense tensor, but returns int"),
        (step(lambda v: tf.strings.split(tf.as_string(v))), "returns RaggedTensor"),
        (step(lambda v: tf.reduce_sum(v)), r"returns the shape \(\) for \(None,\)"),
        (step(lambda v: v[:, None] + v[None]), "the others must be fixed"),
        (step(lambda v: v[1:]), "`Own` gave 1 results for 2 values"),
        (step(lambda v: v + tf.random.normal(tf.shape(v))), "draws random numbers"),
        (step(lambda v: tf.numpy_function(abs, [v], v.dtype)), r"line \d+: the step uses `tf.num"),
        (step(lambda v: tf.gather([5], tf.cast(v, tf.int32))), r"steps.py, line \d+: .*InvalidArg"),
    ],
)
def test_a_mistake_in_a_step_says_where_it_is(entry, message):
    with pytest.raises(ShardmillError, match=message):
        applied(entry, Feature("x", FLOAT32), [1, 2])


LOOK_UP = """
import tensorflow as tf
from shardmill.extend import Step

TABLE = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(["x"], [1]), 0)

class LookUp(Step):
    def apply(self, values, summary):
        return TABLE.lookup(values)
"""


def test_a_lookup_table_is_refused(tmp_path):
    (tmp_path / "steps.py").write_text(LOOK_UP)
    with pytest.raises(ShardmillError, match="`LookUp` uses a variable or a lookup table"):
        applied(f"{tmp_path}/steps.py:LookUp", Feature("x", STRING), ["x"])


class Marks(Step):
    """Its result has as many columns as the summary says, and another dtype than its input."""

    def summarize(self, values):
        return {"seen": np.unique(values)}

    def merge(self, a, b):
        return {"seen": np.union1d(a["seen"], b["seen"])}

    def apply(self, values, summary):
        return tf.cast(values[:, None] == tf.constant(summary["seen"]), tf.float32)


@pytest.mark.slow
def test_fitted_steps_mix_with_built_in_ones_and_learn_only_from_train(tmp_path, small_pieces):
    rows = [(n % 9 or None, f"w{n % 3}", "test" if n > 49 else "train") for n in range(60)]
    text = "x,word,part\n" + "".join(f"{x or ''},{word},{part}\n" for x, word, part in rows)
    transforms = {
        "x": [{Center: {"power": 2}}, "z_score"],
        "word": [Marks, {"z_score": {"per": "element"}}, Center],
        "both": {"from_transformed": ["filled", "word"], "steps": "concat"},
        "filled": {"from_transformed": "x", "steps": {"impute": 0}},
    }
    spec = {"splits": {"by": "part"}, "transforms": transforms, "output": {"shuffle": False}}
    built = build_file(tmp_path, text, **spec)
    x = np.array([x or np.nan for x, _, _ in rows])
    squares = (x - np.nanmean(x[:50])) ** 2
    expected = (squares - np.nanmean(squares[:50])) / np.nanstd(squares[:50])
    found = [value for split in ("train", "test") for value in column(built, "x", split)]
    np.testing.assert_allclose(np.array(found, float), expected, rtol=1e-5)
    assert [value is None for value in found] == np.isnan(x).tolist()
    assert (types_of(built)["word"], types_of(built)["both"]) == ("float32 [3]", "float32 [4]")


def test_a_step_is_fitted_in_the_same_pass_as_the_built_in_ones():
    transforms = {"x": [Center, "min_max"], "y": "z_score"}
    requests = program_of(transforms, Feature("x", FLOAT32), Feature("y", FLOAT32)).requests()
    assert [[(c.name, at) for c, at in r.sites] for r in requests] == [[("x", 0)], [("y", 0)]]


@pytest.mark.parametrize(
    ("own", "values", "message"),
    [
        (Center, pa.array([None], pa.float32()), "`Center` can't be fitted, since every value"),
        (Center, ["a"], r"test_user_steps.py, line \d+: the step failed with"),
        (step(abs, summarize=lambda s, v: v.sum(), merge=min), [1], "`summarize` must return a"),
        (step(lambda v: tf.strings.substr(v, 0, 1)), ["é"], '"é" is not valid UTF-8 after `Own`'),
    ],
)
def test_what_only_the_data_shows_is_an_error_too(tmp_path, own, values, message):
    with pytest.raises(ShardmillError, match=message):
        build_data(tmp_path, {"x": values}, transforms={"x": own})


def test_decimals_are_summarized_as_the_numbers_that_they_are(tmp_path):
    prices = pa.array([decimal.Decimal("1.25"), decimal.Decimal("2.25")])
    assert column(build_data(tmp_path, {"x": prices}, transforms={"x": Center}), "x") == [-0.5, 0.5]


STEPS = """
import tensorflow as tf
from shardmill.extend import Step

class Center(Step):
    power: int = 1

    def summarize(self, values):
        return {"sum": values.sum(), "count": len(values)}

    def merge(self, a, b):
        return {name: a[name] + b[name] for name in a}

    def apply(self, values, summary):
        return (values - summary["sum"] / summary["count"]) ** self.power / 3

class Circle(Step):
    def apply(self, values, summary):
        angles = tf.cast(values, tf.float64)
        return tf.cast(tf.stack([tf.sin(angles), tf.cos(angles)], -1), tf.float32)
"""
SPEC = """
source: day*.csv
transforms:
  x: [{steps.py:Center: {power: 2}}, z_score]
  n: [steps.py:Center, steps.py:Circle]
"""
SERVING = """
import json, keras, shardmill, tensorflow as tf
dataset, raw = shardmill.open("out"), json.load(open("raw.json"))
given = {name: keras.Input(shape, name=name) for name, shape in {"x": (), "n": (2,)}.items()}
dataset.export(keras.Model(given, {n: keras.layers.Identity()(given[n]) for n in given}), "model")
served = tf.saved_model.load("model").signatures["serving_default"]
inputs = {"x": tf.constant(raw["x"]), "n": tf.constant(raw["n"], tf.int64)}
results = [dataset.transform(raw), served(**inputs)]
print(json.dumps([{name: own[name].numpy().tolist() for name in raw} for own in results]))
"""


@pytest.mark.slow
def test_stored_rows_transform_an_export_and_an_append_agree_without_the_steps_file(tmp_path):
    random = np.random.default_rng(0)
    raw = {
        "x": random.normal(size=200).round(3).tolist(),
        "n": random.integers(0, 99, 200).tolist(),
    }
    text = "x,n\n" + "".join(f"{x},{n}\n" for x, n in zip(*raw.values(), strict=True))
    files = {"steps.py": STEPS, "day1.csv": text, "raw.json": json.dumps(raw), "spec.yaml": SPEC}
    for name, content in files.items():
        (tmp_path / name).write_text(content)
    stored = shardmill.build(tmp_path / "spec.yaml", tmp_path / "out")
    (tmp_path / "steps.py").unlink()

    program = [sys.executable, "-c", SERVING]
    ended = subprocess.run(program, cwd=tmp_path, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr
    assert json.loads(ended.stdout) == [{name: column(stored, name) for name in raw}] * 2
    (tmp_path / "day2.csv").write_text(text.replace("\n", "\r\n"))  # A very copy would be refused.
    grown = shardmill.build(tmp_path / "spec.yaml", tmp_path / "out", append=True)
    assert rows_of(grown) == rows_of(stored) * 2


@pytest.mark.slow
def test_a_mean_is_never_rounded_to_the_integers_that_it_meets(tmp_path):
    data = {"x": np.array([0, 100_000, 200_000], np.int32), "h": np.full(3, 30_000, np.float16)}
    built = build_data(tmp_path, data, transforms={"x": {Center: 2}, "h": Center})
    assert (column(built, "x"), column(built, "h")) == ([1e10, 0, 1e10], [0, 0, 0])

    class Length(Center):
        def summarize(self, values):
            return super().summarize(np.array([len(text) for text in values]))

        def apply(self, values, summary):
            return super().apply(tf.strings.length(values), summary)

    with pytest.raises(ShardmillError, match="fractions from the summary meet integers"):
        build_data(tmp_path, {"x": ["a", "bc"]}, transforms={"x": Length})


class Range(Step):
    def summarize(self, values):
        return {"low": values.min(), "high": values.max(), "edges": np.quantile(values, [0, 0.5])}

    def merge(self, a, b):
        raise AssertionError("There is one unit.")


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda v, s: (v - s["low"]) / (s["high"] - s["low"]), [0, 0.25, 1]),
        (lambda v, s: s["high"] - v, [4, 3, 0]),
        (lambda v, s: s["edges"][1:] * v, [2, 4, 10]),
        (lambda v, s: tf.clip_by_value(v, s["edges"][1], s["high"] - 1), [2, 2, 4]),
        (lambda v, s: tf.where(v > s["edges"].mean(), v, s["low"] - 1), [0, 2, 5]),
        (lambda v, s: tf.gather(s["edges"], tf.cast(v > 1, tf.int32)), [1, 2, 2]),
        (lambda v, s: tf.one_hot(tf.cast(v, tf.int64), int(s["high"]))[:, 2], [0, 1, 0]),
    ],
)
@pytest.mark.parametrize("dtype", [np.int64, np.float32])
@pytest.mark.slow
def test_a_summarys_arrays_mix_with_tensors(tmp_path, function, expected, dtype):
    own = type("Own", (Range,), {"apply": lambda self, *args: function(*args)})
    data = {"x": np.array([1, 2, 5], dtype)}
    assert column(build_data(tmp_path, data, transforms={"x": own}), "x") == expected
