"""Rows and values that lie inside something else: JSON objects, odd types and packed bytes."""

import decimal
import json
import struct

import fastavro
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tensorflow as tf
from tensorflow_serving.apis import input_pb2

import shardmill
from shardmill import ShardmillError
from tests.building import build_file, rows_of
from tests.reading import Read, read
from tests.sources.advice import advised, after_refusal, refusal_of
from tests.sources.sample_files import write

ROWS = [{"q": "why", "y": 1}, {"q": "how", "y": 0}]
SPANS = '{"t": "a", "m": {"ner": [[0, 1, "PER"]]}}\n{"t": "b", "m": {"ner": [[2, 3]]}}\n'


@pytest.mark.parametrize(
    "text",
    [
        json.dumps({"version": "1", "tags": [[1], []], "data": ROWS, "next": None}),
        json.dumps({"reply": {"empty": {}, "found": ROWS}}, indent=2),
        pd.DataFrame(ROWS).to_json(orient="table", index=False),
    ],
)
def test_an_object_that_holds_the_rows_is_refused_naming_records(tmp_path, text):
    assert after_refusal(tmp_path, text, "a.json").rows == ROWS


def test_pages_of_rows_are_noticed_and_documents_are_not(tmp_path):
    pages = write(
        tmp_path / "a", {f"{n}.json": json.dumps({"results": ROWS}) + " " * n for n in (1, 2)}
    )
    with pytest.raises(ShardmillError) as refusal:
        Read(tmp_path, pages)
    assert Read(tmp_path, pages, source=advised(str(refusal.value))).rows == ROWS * 2
    order = json.dumps({"order_id": 1, "items": ROWS})
    assert len(Read(tmp_path, write(tmp_path / "c", {"1.json": order, "2.json": order})).rows) == 2
    documents = write(tmp_path / "b", {f"{n}.json": json.dumps({"spans": ROWS}) for n in (1, 2)})
    assert not Read(tmp_path, documents).warnings
    assert not read(tmp_path, json.dumps([{"data": ROWS}]), "a.json").warnings


@pytest.mark.parametrize("orient", ["columns", "index", "split"])
def test_pandas_other_layouts_are_refused(tmp_path, orient):
    text = pd.DataFrame({"a": [1, 2], "b": [3, 4]}).to_json(orient=orient)
    assert 'orient="records"' in refusal_of(tmp_path, text, "a.json")


def test_an_object_of_columns_is_told_to_explode(tmp_path):
    text = json.dumps({"q": ["why", "how"], "y": [1, 0]})
    advice = advised(refusal_of(tmp_path, text, "a.json"))
    assert rows_of(build_file(tmp_path, text, "a.json", **advice)) == ROWS


def test_records_that_name_no_list_are_refused(tmp_path):
    with pytest.raises(ShardmillError, match='no list "dta". Did you mean "data"'):
        read(tmp_path, json.dumps({"data": ROWS}), "a.json", source={"records": "dta"})


def test_a_list_of_mixed_types_is_named_and_may_be_dropped_or_read_as_text(tmp_path):
    with pytest.raises(ShardmillError, match=r'(?s)"m/ner".*Declare it as string.*`drop`'):
        read(tmp_path, SPANS, "a.jsonl")
    for name in ("m", "m/ner"):
        assert rows_of(build_file(tmp_path, SPANS, "a.jsonl", drop=name)) == [
            {"t": "a"},
            {"t": "b"},
        ]
    found = read(tmp_path, SPANS, "a.jsonl", features={"m/ner": "string"})
    assert found.column("m") == [{"ner": [["0", "1", "PER"]]}, {"ner": [["2", "3"]]}]


def avro(folder, type_, values, codec="null"):
    fields = [{"name": "n", "type": "long"}, {"name": "odd", "type": type_}]
    rows = [{"n": n, "odd": value} for n, value in enumerate(values)]
    with open(folder / "a.avro", "wb") as file:
        fastavro.writer(file, {"type": "record", "name": "Row", "fields": fields}, rows, codec)
    return str(folder / "a.avro")


@pytest.mark.parametrize("codec", ["null", "deflate", "snappy", "zstandard", "bzip2", "xz", "lz4"])
def test_avro_is_read_with_each_codec(tmp_path, codec):
    assert Read(tmp_path, avro(tmp_path, "string", "ab", codec)).column("odd") == ["a", "b"]


@pytest.mark.parametrize(
    ("type_", "value", "text"),
    [
        (
            {"type": "bytes", "logicalType": "decimal", "precision": 77, "scale": 38},
            decimal.Decimal("2.25"),
            "2.25",
        ),
        (["long", "string"], 7, "7"),
        (["null", "Row"], {"n": 5, "odd": None}, '{"n": 5, "odd": null}'),
    ],
)
def test_an_avro_field_that_no_tensor_holds_may_be_dropped_or_read_as_text(
    tmp_path, type_, value, text
):
    path = avro(tmp_path, type_, [value])
    with pytest.raises(ShardmillError, match=r'the field "odd".*Declare it as string.*`drop`'):
        Read(tmp_path, path)
    assert Read(tmp_path, path, drop="odd").rows == [{"n": 0}]
    assert Read(tmp_path, path, features={"odd": "string"}).column("odd") == [text]


def records(folder, messages):
    with tf.io.TFRecordWriter(path := str(folder / "a.tfrecord")) as writer:
        for message in messages:
            writer.write(message.SerializeToString())
    return path


def test_other_messages_are_not_taken_for_examples(tmp_path):
    ranked = input_pb2.ExampleListWithContext()
    ranked.context.features.feature["query"].bytes_list.value.append(b"q")
    ranked.examples.add().features.feature["relevance"].int64_list.value.append(1)
    numbered = tf.TensorShape([None]).as_proto()
    for message in (ranked, numbered):
        with pytest.raises(ShardmillError, match=r"(?s)not a tf.train.Example.*FILE.py:NAME"):
            Read(tmp_path, records(tmp_path, [message]))


@pytest.mark.parametrize("declared", [{}, {"encoding": "raw"}, {"shape": [None, None]}])
def test_lists_of_raw_byte_strings_become_the_declared_tensors(tmp_path, declared):
    clips = [[[0, 200, 255, 0], [1, 2, 3, 4]], [[9, 8, 7, 6]], []]
    messages = [tf.train.SequenceExample() for _ in clips]
    for message, steps in zip(messages, clips, strict=True):
        message.context.feature["flat"].bytes_list.value.extend(map(bytes, steps))
        message.feature_lists.feature_list["steps"].feature.extend(
            tf.train.Feature(bytes_list={"value": [bytes(step)]}) for step in steps
        )
    features = dict.fromkeys(["steps", "flat"], {"dtype": "uint8", "shape": [None, 4]} | declared)
    found = Read(tmp_path, records(tmp_path, messages), features=features)
    assert found.column("steps") == found.column("flat") == clips
    with pytest.raises(ShardmillError, match="4 values don't fit"):
        Read(
            tmp_path,
            records(tmp_path, messages),
            features={"steps": {"dtype": "uint8", "shape": [None, 3]}},
        )


def as_spark_writes(micros):
    """Its sum overflows in 64 bits, and Java divides towards zero."""
    julian = (micros + 2_440_588 * 86_400_000_000 + 2**63) % 2**64 - 2**63
    day = abs(julian) // 86_400_000_000 * (1 if julian > 0 else -1)
    return struct.pack("<qi", (julian - day * 86_400_000_000) * 1000, day)


def int96(folder, columns, patch=(b"", b"")):
    options = {"compression": "none", "use_dictionary": False, "store_schema": False}
    pq.write_table(
        pa.table(columns),
        path := folder / "a.parquet",
        use_deprecated_int96_timestamps=True,
        **options,
    )
    path.write_bytes(path.read_bytes().replace(*patch))
    return {"source": {"path": str(path)}}


def test_int96_is_exact_beside_a_time_on_which_spark_overflowed(tmp_path):
    far, wrapped = 253_402_225_200_000_000, 9_089_380_393_200_000_000
    columns = {
        "t": pa.array([1_704_141_296_123_456, far, None, 77], pa.timestamp("us")),
        "fine": pa.array([1, 2, 3, None], pa.timestamp("ns")),
    }
    spec = int96(tmp_path, columns, (as_spark_writes(77), as_spark_writes(wrapped)))
    table = shardmill.build(spec, tmp_path / "out").to_arrow()
    assert table["t"].type == pa.timestamp("us")
    assert table["t"].cast("int64").to_pylist() == [1_704_141_296_123_456, far, None, wrapped]
    assert table["fine"].to_pylist() == columns["fine"].to_pylist()


def test_int96_with_both_far_years_and_nanoseconds_is_refused(tmp_path):
    columns = {"t": pa.array([1, 77_000], pa.timestamp("ns"))}
    spec = int96(tmp_path, columns, (as_spark_writes(77), as_spark_writes(253_402_225_200_000_000)))
    with pytest.raises(ShardmillError, match='holds all of "t"'):
        Read(tmp_path, spec["source"]["path"])


@pytest.mark.parametrize(
    "content",
    [
        {"data": [[1, 2], [3, 4]], "n": 2},
        {"u": {"a": 1}, "v": {"a": 2, "b": 3}},
        dict.fromkeys(["1.jpg", "2.jpg", "3.jpg"], "cat"),
    ],
)
def test_other_objects_that_hold_a_table_are_refused(tmp_path, content):
    text = json.dumps(content).replace(", ", ",\n")
    assert "`format: jsonl`" in refusal_of(tmp_path, text, "a.json")
    assert read(tmp_path, text, "a.json", source={"format": "jsonl"}).rows == [content]
