"""What programs hand over: pandas, NumPy, SciPy and TensorFlow values, in columns or in rows."""

import datetime
import sys
import types
import zoneinfo

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import tensorflow as tf

import shardmill
from shardmill import ShardmillError
from shardmill.sources.memory import in_memory as memory
from tests.building import build_data, column, new_output, rows_of, types_of
from tests.reading import Read

NOON = datetime.datetime(2020, 6, 1, 12)
PARIS = zoneinfo.ZoneInfo("Europe/Paris")
FRAME = pd.DataFrame({"n": [1, 2, 2**53 + 1], "word": ["a", None, "c"]})
ROWS = [{"n": 1, "word": "a"}, {"n": 2, "word": None}, {"n": 2**53 + 1, "word": "c"}]


def saved(tmp_path, data):
    return shardmill.save(data, new_output(tmp_path))


def test_dataframes_in_an_iterable_are_batches_and_labelled_series_are_rows(tmp_path):
    assert rows_of(saved(tmp_path, iter([FRAME[:2], FRAME[:0], FRAME[2:]]))) == ROWS
    assert rows_of(saved(tmp_path, (row for _, row in FRAME.iterrows()))) == ROWS
    assert rows_of(saved(tmp_path, FRAME.iterrows())) == [list(pair) for pair in enumerate(ROWS)]
    with pytest.raises(ShardmillError, match="item 1 is a dict"):
        saved(tmp_path, [FRAME, ROWS[0]])


@pytest.mark.slow
def test_masked_values_are_missing_in_rows_and_in_columns(tmp_path, small_pieces):
    masked = np.ma.masked_equal(np.arange(80, dtype=np.int16).reshape(40, 2), 1)
    for data in ([{"x": row, "y": row[1]} for row in masked], {"x": masked, "y": masked[:, 1]}):
        dataset = saved(tmp_path, data)
        assert column(dataset, "x") == masked.tolist()
        assert column(dataset, "y") == masked[:, 1].tolist()
        assert types_of(dataset)["y"] == "int16?"
    mixed = [{"x": masked[0]}, {"x": masked.data[1]}, {"x": masked.data[2]}]
    assert column(saved(tmp_path, mixed), "x") == masked[:3].tolist()


def test_pandas_own_dtypes_keep_their_meaning(tmp_path):
    months = pd.PeriodIndex(["2020-01", None], freq="M")
    frame = pd.DataFrame(
        {
            "month": months,
            "months": pd.Categorical(months),
            "bin": pd.cut([1, 9], [0, 2, 4]),
            "sparse": pd.arrays.SparseArray([0, 3]),
            "mixed": pd.Categorical(["a", 1]),
            "counts": pd.Categorical(pd.array([5, None], "Int8")),
        }
    )
    with pytest.warns(shardmill.ShardmillWarning, match='"mixed" mixes'):
        assert rows_of(saved(tmp_path, frame)) == [
            {"month": "2020-01", "months": "2020-01", "bin": {"left": 0, "right": 2}, "sparse": 0, "mixed": "a", "counts": 5},
            {"month": None, "months": None, "bin": None, "sparse": 3, "mixed": "1", "counts": None},
        ]  # fmt: skip
    bare = {"month": months, "bin": pd.cut([1, 3], [0, 2, 4]), "n": pd.array([1, None], "Int64")}
    assert rows_of(saved(tmp_path, bare))[1] == {
        "month": None,
        "bin": {"left": 2, "right": 4},
        "n": None,
    }
    frame[["month"]].to_parquet(tmp_path / "a.parquet")
    assert Read(tmp_path, str(tmp_path / "a.parquet")).column("month") == ["2020-01", None]


def test_no_time_zone_is_dropped_or_made_up(tmp_path):
    with pytest.raises(ShardmillError, match=r"row 0.*a time of day with a zone"):
        saved(tmp_path, [{"at": datetime.time(1, tzinfo=datetime.UTC)}])
    mixed = [{"at": NOON}, {"at": NOON}, {"at": NOON.replace(tzinfo=PARIS)}]
    with pytest.raises(ShardmillError, match='"at" has timestamps with a zone and without'):
        saved(tmp_path, mixed)
    declared = build_data(tmp_path, mixed, features={"at": "timestamp[s, Europe/Paris]"})
    assert column(declared, "at") == [NOON.replace(hour=10)] * 3
    zones = saved(tmp_path, [{"at": NOON.replace(tzinfo=z)} for z in (PARIS, datetime.UTC)])
    assert types_of(zones) == {"at": "timestamp[us, UTC]"}
    assert column(zones, "at") == [NOON.replace(hour=10), NOON]


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
@pytest.mark.slow
def test_matrices_and_structured_arrays_are_sliced_into_rows(tmp_path):
    assert rows_of(saved(tmp_path, np.matrix([[1, 2], [3, 4]]))) == [[1, 2], [3, 4]]
    table = np.array([(1, [0.5, 2], "a"), (2, [3, 4], "é")], "i1, 2f4, U1")
    expected = [{"f0": 1, "f1": [0.5, 2], "f2": "a"}, {"f0": 2, "f1": [3, 4], "f2": "é"}]
    for data in (table, table.view(np.recarray), iter(table)):
        dataset = saved(tmp_path, data)
        assert rows_of(dataset) == expected
        assert types_of(dataset) == {"f0": "int8", "f1": "float32 [2]", "f2": "string"}
    assert column(saved(tmp_path, {"x": table, "y": [7, 8]}), "x") == expected


@pytest.mark.slow
def test_sparse_matrices_and_tensors_stay_sparse(tmp_path, small_pieces):
    dense = np.float32(np.arange(120).reshape(30, 4) % 7 == 0)
    first = saved(tmp_path, {"x": scipy.sparse.coo_matrix(dense)})
    others = (
        saved(tmp_path, ({"x": tf.sparse.from_dense(row)} for row in dense)),
        saved(tmp_path, first.rows("train")),
    )
    for dataset in (first, *others):
        assert types_of(dataset) == {"x": "sparse float32 [4]"}
        (batch,) = dataset.load("train", batch_size=30)
        np.testing.assert_array_equal(tf.sparse.to_dense(batch["x"]), dense)
    assert types_of(saved(tmp_path, scipy.sparse.csr_array(dense))) == {
        "value": "sparse float32 [4]"
    }
    words = tf.SparseTensor([[0, 1]], ["a"], [1, 2])
    dataset = saved(
        tmp_path, [{"x": words}, {"x": None}, {"x": tf.sparse.reset_shape(words, [3, 2])}]
    )
    assert column(dataset, "x") == [[[[0, 1]], [b"a"], [1, 2]], None, [[[0, 1]], [b"a"], [3, 2]]]


def test_transform_notices_a_misspelt_optional_feature(tmp_path):
    rows = {"height": [1.0, None, 3.0], "n": [1, 2, 3]}
    dataset = build_data(tmp_path, rows, transforms={"height": [{"impute": "mean"}]})
    with pytest.raises(ShardmillError, match=r'"hieght".*Did you mean "height"'):
        dataset.transform({"hieght": [1.0], "n": [1]})
    with pytest.warns(shardmill.ShardmillWarning, match='"size".*"height"'):
        assert dataset.transform({"size": [1.0], "n": [1]})["height"].numpy().tolist() == [2]
    assert dataset.transform({"height": [1.0], "other": [0]})["height"].numpy().tolist() == [1]


def test_data_is_taken_in_while_tensorflow_is_still_being_imported(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorflow", types.ModuleType("tensorflow"))
    ((((table, _),), _),) = memory.batches_of(FRAME, 1000)[1]
    assert table.to_pylist() == ROWS
