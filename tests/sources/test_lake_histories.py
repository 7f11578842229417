"""Lake tables that have been renamed, widened, moved or created again."""

import json
import shutil
import struct
import uuid
import zlib
from datetime import date, datetime
from decimal import Decimal
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable
from pyiceberg.catalog.sql import SqlCatalog
from pyroaring import BitMap64

from shardmill.schemas.errors import DataError
from tests.building import column, rows_of
from tests.sources.test_lake_tables import Iceberg, build, rows

# The example in Delta's protocol: a folder "ab", and then a UUID in Z85.
VECTOR, VECTOR_ID = "ab^-aqEH.-t@S}K{vb[*k^", uuid.UUID("d2c639aa-8816-431a-aaf6-d3fe2512ff61")


def field(name, type_, physical=None, number=0):
    mapping = {"delta.columnMapping.physicalName": physical, "delta.columnMapping.id": number}
    return {"name": name, "type": type_, "nullable": True, "metadata": mapping if physical else {}}


def delta(folder, fields, files, features=(), partitions=()):
    """Writes a table's log as Spark would. `files` has each path's rows and its further keys."""
    features = ["deletionVectors", "timestampNtz", *features]
    mode = "name" if "columnMapping" in features else "none"
    protocol = {"minReaderVersion": 3, "minWriterVersion": 7}
    metadata = {
        "id": str(uuid.uuid4()),
        "format": {"provider": "parquet", "options": {}},
        "schemaString": json.dumps({"type": "struct", "fields": fields}),
        "partitionColumns": list(partitions),
        "configuration": {"delta.columnMapping.mode": mode},
    }
    actions = [
        {"protocol": protocol | {"readerFeatures": features, "writerFeatures": features}},
        {"metaData": metadata},
    ]
    for path, (columns, more) in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(table := pa.table(columns), folder / path)
        added = {"path": path, "size": (folder / path).stat().st_size, "partitionValues": {}}
        stats = json.dumps({"numRecords": len(table)})
        actions.append(
            {"add": added | {"modificationTime": 1, "dataChange": True, "stats": stats} | more}
        )
    (folder / "_delta_log").mkdir()
    (folder / "_delta_log" / f"{0:020d}.json").write_text("\n".join(map(json.dumps, actions)))
    return str(folder)


def deleting(folder, positions):
    content = struct.pack("<i", 1681511377) + BitMap64(positions).serialize()
    (folder / "ab").mkdir(parents=True)
    (folder / "ab" / f"deletion_vector_{VECTOR_ID}.bin").write_bytes(
        struct.pack(">bi", 1, len(content)) + content + struct.pack(">I", zlib.crc32(content))
    )
    place = {"storageType": "u", "pathOrInlineDv": VECTOR, "offset": 1}
    return {"deletionVector": place | {"sizeInBytes": len(content), "cardinality": len(positions)}}


@pytest.mark.parametrize("hit", ["a", "b"])
def test_a_deletion_vector_hits_its_own_file_of_two_with_one_name_behind_a_link(tmp_path, hit):
    files = {
        f"day={day}/part.parquet": ({"id": ids}, {"partitionValues": {"day": day}})
        for day, ids in {"a": [0, 1, 2], "b": [3, 4, 5]}.items()
    }
    files[f"day={hit}/part.parquet"][1].update(deleting(tmp_path / "t", [1]))
    path = delta(tmp_path / "t", [field("id", "long"), field("day", "string")], files, (), ["day"])
    (tmp_path / "link").symlink_to(path)
    live = sorted(pa.table(DeltaTable(path).scan())["id"].to_pylist())
    assert column(build(tmp_path, str(tmp_path / "link")), "id") == live
    assert len(live) == 5


def test_a_damaged_deletion_vector_is_refused(tmp_path):
    files = {"a.parquet": ({"id": [0, 1]}, deleting(tmp_path / "t", [1]))}
    (vector,) = (tmp_path / "t" / "ab").iterdir()
    vector.write_bytes(vector.read_bytes()[:-6] + bytes(6))
    with pytest.raises(DataError, match="deletion vector in .* is damaged"):
        build(tmp_path, delta(tmp_path / "t", [field("id", "long")], files))


def test_delta_ignores_the_letter_case_of_columns_and_members(tmp_path):
    item = {"type": "struct", "fields": [field("Size", "long")]}
    items = {"type": "array", "elementType": item, "containsNull": True}
    fields = [field("Price", "long"), field("Item", item), field("Items", items)]
    stored = {"price": [5], "ITEM": [{"size": 6}], "items": [[{"SIZE": 7}]]}
    assert rows_of(build(tmp_path, delta(tmp_path / "t", fields, {"a.parquet": (stored, {})}))) == [
        {"Price": 5, "Item": {"Size": 6}, "Items": {"Size": [7]}}
    ]


def test_a_renamed_column_keeps_its_values_when_the_partition_takes_its_name(tmp_path):
    fields = [field("weekday", "string", "day", 1), field("day", "string", "date", 2)]
    files = {"a.parquet": ({"day": ["Monday"]}, {"partitionValues": {"date": "first"}})}
    path = delta(tmp_path / "t", fields, files, ["columnMapping"], ["day"])
    assert rows_of(build(tmp_path, path)) == [{"weekday": "Monday", "day": "first"}]


def test_widened_types_are_read_also_beside_a_deletion_vector(tmp_path):
    types = {"n": "long", "x": "double", "price": "decimal(12,2)", "at": "timestamp_ntz"}
    narrow = {
        "n": pa.array([1, 2], pa.int16()),
        "x": pa.array([0.5, 1], pa.float32()),
        "price": pa.array([3, 4], pa.int32()),
        "at": [date(2026, 1, 2)] * 2,
    }
    wide = {"n": 2**40, "x": 0.1, "price": Decimal("0.25"), "at": datetime(2026, 1, 2, 3)}
    files = {
        "a.parquet": (narrow, deleting(tmp_path / "t", [1])),
        "b.parquet": ({name: [value] for name, value in wide.items()}, {}),
    }
    path = delta(tmp_path / "t", [field(*own) for own in types.items()], files, ["typeWidening"])
    first = {"n": 1, "x": 0.5, "price": Decimal(3), "at": datetime(2026, 1, 2)}
    assert rows_of(build(tmp_path, path)) == [first, wide]


@pytest.mark.slow
@pytest.mark.parametrize("commits", [1, 4])
def test_an_iceberg_table_that_was_created_again_needs_its_metadata_file(tmp_path, commits):
    catalog = SqlCatalog("own", uri="sqlite:///:memory:", warehouse=tmp_path.as_uri())
    catalog.create_namespace("shop")
    old = catalog.create_table("shop.t", rows([0]).schema)
    for number in range(3):
        old.append(rows([3 * number]))
    catalog.drop_table("shop.t")
    new = catalog.create_table("shop.t", rows([0]).schema)
    for _ in range(commits):
        new.append(rows([9]))
    catalog.engine.dispose()
    with pytest.raises(DataError, match="two Iceberg tables.* Give the path of the .metadata.json"):
        build(tmp_path, new.location())
    source = {"path": new.metadata_location, "format": "iceberg"}
    assert column(build(tmp_path, source), "id") == [9] * commits


@pytest.mark.slow
def test_a_stale_version_hint_never_gives_old_rows(tmp_path):
    lake = Iceberg(tmp_path / "lake")
    for number in range(2):
        lake.add(rows([number]))
    folder = Path(lake.path, "metadata")
    (folder / "version-hint.text").write_text("2")
    with pytest.raises(DataError, match="names version 2, but its newest metadata file is 00003"):
        build(tmp_path, lake.path)
    for path in list(folder.glob("*.metadata.json")):  # As Hadoop's catalog names them.
        path.rename(folder / f"v{int(path.name[:5])}.metadata.json")
    assert column(build(tmp_path, lake.path), "id") == [0, 1]


@pytest.mark.slow
def test_an_iceberg_table_is_read_where_it_has_been_moved_to(tmp_path):
    (lake := Iceberg(tmp_path / "lake")).add(rows([1, 2]))
    assert column(build(tmp_path, shutil.move(lake.path, str(tmp_path / "moved"))), "id") == [1, 2]
