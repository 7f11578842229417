"""`Dataset.transformer`, and an export without a model."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

from shardmill import ShardmillError
from tests.building import build_data, plain, rows_of

ROWS = [
    {"age": 30, "x": 0.5, "city": "Oslo", "tags": ["a"], "m": {"k": 1}, "ok": True, "y": "no"},
    {"age": None, "x": 2.0, "city": None, "tags": [], "m": {"k": 2}, "ok": False, "y": "yes"},
    {
        "age": 51,
        "x": -1.0,
        "city": "Köln",
        "tags": ["b", "a"],
        "m": {"k": 3},
        "ok": True,
        "y": "no",
    },
]
TRANSFORMS = {
    "age": [{"impute": "median"}, "z_score"],
    "hot": {"from": "city", "steps": ["vocabulary", "one_hot"]},
    "half": {"compute": "age / 2"},
    "tags": ["vocabulary"],
    "y": ["vocabulary"],
}


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return build_data(tmp_path_factory.mktemp("d"), ROWS, transforms=TRANSFORMS, label="y")


@pytest.mark.parametrize("nested", [True, False])
def test_rows_equal_the_stored_rows_from_many_threads(dataset, nested):
    rows = (
        ROWS
        if nested
        else [{k: v for k, v in row.items() if k != "m"} | {"m/k": row["m"]["k"]} for row in ROWS]
    )
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(dataset.transformer(), rows * 6))
    assert plain(found) == rows_of(dataset) * 6
    for ours, stored in zip(found[-3:], dataset.rows(), strict=True):
        assert {n: (type(v), getattr(v, "dtype", 0)) for n, v in ours.items()} == {
            n: (type(v), getattr(v, "dtype", 0)) for n, v in stored.items()
        }


@pytest.mark.filterwarnings("ignore:Values of")
def test_a_batch_in_any_form_equals_the_stored_batch(dataset):
    transform, columns = dataset.transformer(), {key: [row[key] for row in ROWS] for key in ROWS[0]}
    expected = repr(plain(dataset.to_numpy()))
    assert [
        repr(plain(transform(raw))) for raw in (ROWS, columns, pd.DataFrame(columns, dtype=object))
    ] == [expected] * 3


def test_only_the_inputs_of_its_features_are_needed(dataset):
    transform = dataset.transformer(["hot", "x"])
    for _ in range(2):
        assert plain(transform({"x": "2", "y": "unseen", "age": "junk"})) == {
            "x": 2,
            "hot": rows_of(dataset)[1]["hot"],
        }
    with pytest.raises(ShardmillError, match='need "x"'):
        transform({"city": "Oslo"})
    tags = dataset.transformer("tags")
    assert [plain(tags({"tags": raw}))["tags"] for raw in (["a"], [], [["a"]], [[], ["a"]])] == [
        [1],
        [],
        [[1]],
        [[], [1]],
    ]


@pytest.mark.parametrize(
    ("change", "message"),
    [({"y": "maybe"}, "not a label"), ({"age": 2**70}, "not an int64"), ({"x": None}, "missing")],
)
def test_a_bad_value_is_refused_after_good_rows_too(dataset, change, message):
    transform, row = dataset.transformer(["age", "x", "y"]), {"age": 1, "x": 1.0, "y": "no"}
    assert transform(row) == transform(row)
    with pytest.raises(ShardmillError, match=message):
        transform(row | change)


def test_an_export_without_a_model_gives_the_features(dataset, tmp_path):
    options = {"features": ["age", "tags", "m"], "pad_value": {"tags": -1}}
    dataset.export(None, tmp_path / "served", **options)
    served = tf.saved_model.load(tmp_path / "served")
    found = served.signatures["serving_masked"](
        age=tf.constant([30, 0, 51], tf.int64),
        age_mask=tf.constant([True, False, True]),
        tags=tf.constant([["a", ""], ["", ""], ["b", "a"]]),
        tags_lengths=tf.constant([1, 0, 2], tf.int64),
        m_k=tf.constant([1, 2, 3], tf.int64),
    )
    expected = dataset.to_numpy(pad="longest", **options)
    assert {name: np.asarray(value).tolist() for name, value in found.items()} == plain(
        {"m/k": expected.pop("m")["k"], **expected}
    )


def test_a_misspelt_input_is_not_taken_for_a_missing_one(dataset):
    with pytest.raises(ShardmillError, match='Did you mean "age"'):
        dataset.transformer(["age"])({"agee": 20})


_COLUMNS = {
    "age": [[7, None], [None, None], np.array([1, 2]), [1.0, "2"], [2**63, 1], [True, 1], [1]],
    "x": [[1, 2.5], [1e39, 0.0], [float("nan"), 1.0], np.array([0.1, 2]), [None, 1.0], [2**60, 0.5]],
    "city": [["Oslo", None], np.array(["Köln", ""]), [b"Oslo", "a"], ["\ud800", "a"], (" a", "b")],
    "ok": [[1, 0], np.array([True, False]), ["true", "false"]],
}  # fmt: skip


@pytest.mark.filterwarnings("ignore:Values of")
@pytest.mark.parametrize("name", _COLUMNS)
def test_later_batches_are_treated_as_the_first_one_is(dataset, name):
    def outcome(transform, batch):
        try:
            return repr(transform(batch))
        except ShardmillError as error:
            return str(error)

    usual = {key: [row[key] for row in ROWS[:2]] for key in ROWS[0] if key != "m"}
    (used := dataset.transformer())(usual)
    for column in _COLUMNS[name]:
        batch = usual | {name: column}
        assert outcome(used, batch) == outcome(dataset.transformer(), batch), column


@pytest.mark.filterwarnings("ignore:Values of")
def test_missing_text_that_a_step_makes_is_empty_in_every_batch(tmp_path):
    rows = [{"n": 5, "s": "a", "t": "x"}, {"n": None, "s": "b", "t": None}]
    transforms = {
        "cast": {"from": "n", "steps": [{"cast": "string"}]},
        "mapped": {"from": "s", "steps": [{"map_values": {"a": None, "b": "B"}}]},
        "crossed": {"from": ["s", "t"], "steps": ["cross"]},
    }
    dataset = build_data(tmp_path, rows, transforms=transforms)
    stored, transform = dataset.to_numpy(), dataset.transformer()
    assert stored["cast"].tolist() == [b"5", b""]
    for made in (transform(rows), transform(rows)):
        assert all(made[name].tolist() == stored[name].tolist() for name in transforms)
