import datetime
import decimal
import uuid

import fastavro
import pytest

from shardmill.schemas.errors import DataError
from tests.reading import Read

NOON = datetime.datetime(2020, 6, 1, 12)


def test_avro_is_typed_by_its_schema(tmp_path):
    point = {"type": "record", "name": "Point", "fields": [{"name": "x", "type": "float"}]}
    fields = {
        "n": "int",
        "maybe": ["null", "long"],
        "at": {"type": "long", "logicalType": "timestamp-millis"},
        "cost": {"type": "bytes", "logicalType": "decimal", "precision": 5, "scale": 2},
        "id": {"type": "string", "logicalType": "uuid"},
        "home": point,
        "path": {"type": "array", "items": "Point"},
        "counts": {"type": "map", "values": "int"},
    }
    schema = {
        "type": "record",
        "name": "Row",
        "fields": [{"name": n, "type": t} for n, t in fields.items()],
    }
    row = {
        "maybe": None,
        "at": NOON.replace(tzinfo=datetime.UTC),
        "cost": decimal.Decimal("1.25"),
        "id": uuid.UUID(int=1),
        "home": {"x": 1.5},
        "path": [{"x": 2}],
        "counts": {"a": 1},
    }
    with open(tmp_path / "data.avro", "wb") as file:
        fastavro.writer(
            file, schema, [row | {"n": n} for n in range(300)], codec="deflate", sync_interval=500
        )
    found = Read(tmp_path, str(tmp_path / "data.avro"), 500)
    assert found.pieces > 3
    assert found.column("n") == list(range(300))
    assert found.rows[0] == row | {
        "n": 0,
        "at": NOON,
        "id": str(uuid.UUID(int=1)),
        "path": {"x": [2]},
        "counts": {"key": ["a"], "value": [1]},
    }
    assert [found.types[name] for name in ("n", "maybe", "at", "home/x")] == [
        "int32",
        "int64?",
        "timestamp[ms, UTC]",
        "float32",
    ]


def test_a_bad_avro_value_costs_only_its_row(tmp_path):
    fields = {
        "day": {"type": "int", "logicalType": "date"},
        "word": "string",
        "size": {"type": "enum", "name": "Size", "symbols": ["S"]},
    }
    schema = {
        "type": "record",
        "name": "R",
        "fields": [{"name": n, "type": t} for n, t in fields.items()],
    }
    rows = [{"day": 10**9 if n == 3 else n, "word": f"w{n}w", "size": "S"} for n in range(60)]
    path = tmp_path / "a.avro"
    with open(path, "wb") as file:
        fastavro.writer(file, schema, rows, sync_interval=100, sync_marker=bytes(16))
    path.write_bytes(path.read_bytes().replace(b"w40w", b"w\xff0w").replace(b"w41w\0", b"w41w\x08"))
    found = Read(tmp_path, str(path), rejects={"max_rows": 3})
    assert [reject.line for reject in found.rejects] == [4, 41, 42]
    assert found.column("word") == [f"w{n}w" for n in range(60) if n not in (3, 40, 41)]


def test_an_avro_error_without_a_message_is_named_by_its_type(tmp_path):
    path = tmp_path / "a.avro"
    with open(path, "wb") as file:
        fastavro.writer(file, "long", [])
    # A block's row count, and then nothing. For that, fastavro raises a bare EOFError.
    path.write_bytes(path.read_bytes() + b"\x06")
    with pytest.raises(DataError, match=r"this Avro file can't be read: EOFError\."):
        Read(tmp_path, str(path))
