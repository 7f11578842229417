"""Every version must read the datasets that format 1 wrote, by every path."""

import json
import pickle
from pathlib import Path

import apache_beam as beam
import pytest
import tensorflow as tf
from apache_beam.runners.portability.fn_api_runner import FnApiRunner
from apache_beam.testing.util import assert_that, equal_to

import shardmill
from shardmill.beam_pipelines import ReadDataset
from shardmill.cli import display, row_display
from shardmill.records.versions import verify as verifying
from tests.building import plain, rows_of, stored_of
from tests.records.format_1_contents import KINDS, NATURAL, PAIRS, PHYSICAL, RAW, rows_in

FOLDER = Path(__file__).parent / "format_1"
ROWS = rows_in(NATURAL)
pytestmark = pytest.mark.filterwarnings("ignore::shardmill.ShardmillWarning")


@pytest.fixture(scope="module")
def kinds():
    return shardmill.open(FOLDER / "kinds")


@pytest.fixture(scope="module")
def transformed():
    return shardmill.open(FOLDER / "transformed")


def lists(value):
    """A tensor or array of any kind as lists; a sparse one as its indices, values and shape."""
    if hasattr(value, "dense_shape"):
        return [lists(part) for part in (value.indices, value.values, value.dense_shape)]
    if isinstance(value, tf.RaggedTensor | list):
        return [lists(member) for member in value]
    return plain(value.numpy() if tf.is_tensor(value) else value)


def as_bytes(value):
    if isinstance(value, list):
        return list(map(as_bytes, value))
    return value.encode() if isinstance(value, str) else value


def test_the_files_verify_and_can_be_shown(kinds, transformed):
    for dataset, splits in ((kinds, {"train": 3, "test": 3}), (transformed, {"train": 4})):
        assert verifying.verify(stored_of(dataset))[1] == []
        assert dataset.splits == splits
        assert "train" in display.inspection(stored_of(dataset))
    first = json.loads(next(row_display.json_lines(kinds, "train", 1)))
    assert first["dense time[ms]"] == ["00:00:00.001", "23:59:59.000"]
    assert first["scalar uint64"] == 0


def test_rows_give_every_value(kinds):
    assert rows_of(kinds) == ROWS
    assert plain(pickle.loads(pickle.dumps(kinds.rows()))[1]) == ROWS[1]
    there = [{k: v for k, v in row.items() if v is not None} for row in rows_of(kinds, "test")]
    assert there == [{"dense int64": row["dense int64"]} for row in ROWS]
    assert rows_of(shardmill.open(kinds.directory)) == ROWS


def test_load_and_batches_give_every_value_with_its_dtype(kinds):
    expected = rows_in(PHYSICAL)[0]
    del expected["object"]
    for element in (next(iter(kinds.load())), next(iter(kinds.batches()))):
        assert {name: as_bytes(lists(element[name])) for name in expected} == expected
        assert lists(element["object"]["n"]) == 1
    for dtype in list(PHYSICAL)[:15]:
        assert {kinds.element_spec[f"{kind} {dtype}"].dtype.name for kind in KINDS} == {dtype}
    assert kinds.element_spec["pairs"] == tf.RaggedTensorSpec(
        [None, None, 2], tf.int32, 1, tf.int32
    )


def test_plain_tensorflow_reads_the_shards_and_parse_types_them(kinds):
    (records,) = tf.data.TFRecordDataset(kinds.files(), "GZIP").batch(3)
    parsed = kinds.parse(records, masks=True)
    assert lists(parsed["pairs"]) == PAIRS
    for dtype, (a, b) in PHYSICAL.items():
        assert lists(parsed[f"dense {dtype}"]) == [[a, b], [b, a], [a, a]]
        assert lists(parsed[f"scalar {dtype}$mask"]) == [True, True, False]
        assert lists(parsed[f"sparse {dtype}"]) == [[[0, 0], [0, 4], [1, 1]], [a, b, b], [3, 5]]
    (entry,) = (entry for entry in kinds.schema.feature if entry.name == "dense int64")
    spec = {entry.name: tf.io.FixedLenFeature([dim.size for dim in entry.shape.dim], tf.int64)}
    assert lists(tf.io.parse_example(records, spec)[entry.name]) == [r[entry.name] for r in ROWS]


def test_whole_splits_come_as_arrow_pandas_and_numpy(kinds):
    table, frame = kinds.to_arrow(), kinds.to_pandas()
    for dtype in ("uint64", "string", "date", "decimal(30, 2)"):
        assert table[f"scalar {dtype}"].to_pylist() == [*NATURAL[dtype], None]
        assert table[f"ragged {dtype}"].to_pylist() == [row[f"ragged {dtype}"] for row in ROWS]
    assert table["scalar timestamp[us, Europe/Paris]"].type.tz == "Europe/Paris"
    assert plain(frame["varying float64"].tolist()) == [row["varying float64"] for row in ROWS]
    assert kinds.to_numpy()["dense uint8"].tolist() == [[0, 255], [255, 0], [0, 0]]


def test_beam_reads_it_and_it_is_a_source(kinds, tmp_path):
    with beam.Pipeline(FnApiRunner()) as pipeline:
        rows = pipeline | ReadDataset(FOLDER / "kinds") | beam.Map(plain)
        assert_that(rows, equal_to(ROWS))
    assert rows_of(shardmill.build(FOLDER / "kinds", tmp_path)) == ROWS


def test_pytorch_reads_it(transformed):
    pytest.importorskip("torch")
    from shardmill.torch import StreamingDataset

    ((features, label),) = StreamingDataset(transformed, batch_size=4, label=True)
    assert (features["word"].tolist(), label.tolist()) == ([0, 1, 0, 2], [0, 1, 0, 0])


def test_the_stored_transforms_vocabularies_and_statistics_still_work(transformed):
    expected = {"x": [0.25, 1, 0, 0.5], "word": [0, 1, 0, 2], "y": [0, 1, 0, 0]}
    (batch,) = transformed.load(batch_size=4)
    for tensors in (batch, transformed.transform(RAW)):
        assert {name: lists(tensor) for name, tensor in tensors.items()} == expected
    assert list(transformed.vocabulary("word")) == ["b", "a", "c"]
    assert transformed.statistics("train").datasets[0].num_examples == 4
    for lanes in (transformed.token_batches, transformed.load_tokens):
        ((inputs, following, _),) = lanes("word", batch_size=1, length=3)
        assert (lists(inputs["word"]), lists(following)) == ([[0, 1, 0]], [[1, 0, 2]])
