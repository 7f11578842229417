"""Delta and Iceberg tables, as their own libraries write them."""

import datetime
import json
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable, write_deltalake
from pyiceberg.catalog.sql import SqlCatalog
from pyiceberg.manifest import DataFile, DataFileContent, FileFormat
from pyiceberg.typedef import Record

import shardmill
from shardmill.records.files import storage
from shardmill.records.files.s3 import object_store_options
from shardmill.schemas.errors import DataError, UsageError
from tests.building import build_file, column, command, manifest_of, new_output, rows_of
from tests.servers import s3_server

CITIES = ["Oslo", "São Paulo/50%", None]


def rows(ids):
    return pa.table(
        {
            "id": pa.array(ids, pa.int64()),
            "city": [CITIES[n % 3] for n in ids],
            "day": [datetime.date(2026, 1, 1 + n // 10) for n in ids],
            "meta": [{"tags": [f"t{n}"]} for n in ids],
        }
    )


def build(folder, source, **spec):
    return shardmill.build({"source": source, **spec}, new_output(folder))


def by_id(found):
    return sorted(found, key=lambda row: row["id"])


class Delta:
    def __init__(self, path, **options):
        self.path, self.options = str(path), options

    def add(self, table, **options):
        write_deltalake(
            self.path, table, mode="append", partition_by=["city", "day"], **self.options, **options
        )

    def delete(self, condition):
        DeltaTable(self.path).delete(condition)

    def version(self):
        return DeltaTable(self.path, **self.options).version()


class Iceberg:
    def __init__(self, path, folder=None, **options):
        catalog = SqlCatalog("own", uri=f"sqlite:///{folder or path.parent}/catalog.db", **options)
        catalog.create_namespace("shop")
        self.path, self.table = (
            str(path),
            catalog.create_table("shop.t", rows([0]).schema, str(path)),
        )
        with self.table.update_spec() as spec:
            spec.add_identity("day")
        catalog.engine.dispose()

    def add(self, table):
        self.table.append(table)

    def delete(self, condition):
        self.table.delete(condition)

    def version(self):
        return self.table.current_snapshot().snapshot_id


@pytest.fixture(params=[Delta, Iceberg])
def lake(request, tmp_path):
    (table := request.param(tmp_path / "lake")).add(rows(range(20)))
    return table


@pytest.mark.slow
def test_a_folder_is_recognised_and_gives_the_live_rows_of_the_version_that_it_records(
    tmp_path, lake
):
    first = lake.version()
    lake.delete("id >= 5 and id < 12")
    now, then = build(tmp_path, lake.path), build(tmp_path, {"path": lake.path, "version": first})
    assert by_id(rows_of(now)) == rows([*range(5), *range(12, 20)]).to_pylist()
    assert by_id(rows_of(then)) == rows(range(20)).to_pylist()
    versions = [
        manifest_of(built)["origin"]["tables"][lake.path]["version"] for built in (now, then)
    ]
    assert versions == [lake.version(), first]
    with pytest.raises(DataError, match="lake: this .*(version|snapshot)"):
        build(tmp_path, {"path": lake.path, "version": 99})
    with pytest.raises(
        DataError, match="lake is an? (Delta|Iceberg) table.*\nName that folder itself"
    ):
        build(tmp_path, str(tmp_path))


@pytest.mark.slow
def test_a_rerun_builds_only_if_the_source_or_a_side_table_has_a_new_version(tmp_path, lake):
    (tmp_path / "ids.csv").write_text("id\n25\n")
    specs = [
        {"source": lake.path},
        {"source": str(tmp_path / "ids.csv"), "join": {"path": lake.path, "key": "id"}},
    ]

    def builds():
        return [shardmill.build(spec, tmp_path / f"out{at}") for at, spec in enumerate(specs)]

    before = [built.directory for built in builds()]
    assert [built.directory for built in builds()] == before
    lake.add(rows([25]))
    source, joined = builds()
    assert (column(source, "id")[-1], column(joined, "city")) == (25, [CITIES[1]])


@pytest.mark.slow
def test_an_append_reads_the_added_files_and_other_changes_need_replace(tmp_path, lake):
    def append(**options):
        spec = {"source": lake.path, "partition": "day"}
        return sorted(column(shardmill.build(spec, tmp_path / "out", append=True, **options), "id"))

    append()
    lake.add(rows(range(20, 25)))
    assert append() == append() == list(range(25))
    lake.delete("id = 3")
    with pytest.raises(DataError, match="deleted, changed or compacted since version"):
        append()
    assert append(replace=True) == [n for n in range(25) if n != 3]
    lake.delete("id < 10")
    with pytest.raises(DataError, match="max_loss"):
        append(replace=True)
    assert append(rebuild="day == '2026-01-01'") == list(range(10, 25))


@pytest.mark.slow
def test_an_append_knows_a_table_that_has_moved_or_was_read_as_parquet(tmp_path):
    write_deltalake(str(tmp_path / "a"), rows([1, 2]))
    shardmill.build(tmp_path / "a", tmp_path / "out")
    (tmp_path / "a" / "_delta_log").rename(tmp_path / "log")  # As before its conversion to Delta.
    shardmill.build(tmp_path / "a", tmp_path / "plain")
    (tmp_path / "log").rename(tmp_path / "a" / "_delta_log")
    with pytest.raises(DataError, match="as plain Parquet"):
        shardmill.build(tmp_path / "a", tmp_path / "plain", append=True)
    write_deltalake(str(moved := (tmp_path / "a").rename(tmp_path / "b")), rows([4]), mode="append")
    assert column(shardmill.build(moved, tmp_path / "out", append=True), "id") == [1, 2, 4]


def test_without_the_library_the_error_gives_the_command(tmp_path, lake, monkeypatch):
    for module in ("deltalake", "pyiceberg.table"):
        monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(
        UsageError, match=f"pip install '(py)?{type(lake).__name__.lower()}(lake)?[<>]"
    ):
        build(tmp_path, lake.path)


@pytest.mark.slow
def test_the_command_reads_a_table_in_forked_workers(tmp_path, lake):
    noise = pa.array([{"tags": [f"{n * 2654435761 % 2**32:x}"]} for n in range(120_000)])
    lake.add(rows([0] * 120_000).set_column(3, "meta", noise))
    done = command("build", lake.path, "--output", tmp_path / "out", "--json", timeout=120)
    assert json.loads(done.stdout)["splits"]["train"]["rows"] == 120_020, done.stderr


def commit(table, *actions):
    """What deltalake itself can't write."""
    path = f"{table.path}/_delta_log/{table.version() + 1:020d}.json"
    storage.write(path, "\n".join(map(json.dumps, actions)).encode())


def first_action(table, kind):
    lines = storage.read(f"{table.path}/_delta_log/{0:020d}.json").splitlines()
    return next(action[kind] for action in map(json.loads, lines) if kind in action)


@pytest.mark.slow
def test_delta_follows_renamed_columns_and_members(tmp_path):
    (table := Delta(tmp_path / "lake")).add(
        rows(range(6)), configuration={"delta.columnMapping.mode": "name"}
    )
    metadata = first_action(table, "metaData")
    for old, new in {"id": "number", "tags": "labels", "city": "town"}.items():
        metadata["schemaString"] = metadata["schemaString"].replace(
            f'"name":"{old}"', f'"name":"{new}"'
        )
    commit(table, {"metaData": metadata | {"partitionColumns": ["town", "day"]}})
    found = sorted(rows_of(build(tmp_path, table.path)), key=lambda row: row["number"])
    assert found == sorted(
        pa.table(DeltaTable(table.path).scan()).to_pylist(), key=lambda row: row["number"]
    )
    assert found[1] == {
        "number": 1,
        "town": CITIES[1],
        "day": datetime.date(2026, 1, 1),
        "meta": {"labels": ["t1"]},
    }


@pytest.mark.slow
def test_delta_leaves_out_the_rows_of_a_deletion_vector_and_fills_a_new_column(
    tmp_path, small_pieces
):
    table = Delta(tmp_path / "lake")
    options = {"configuration": {"delta.enableDeletionVectors": "true"}}
    write_deltalake(table.path, pa.table({"id": range(40)}), **options)
    added = first_action(table, "add")
    pq.write_table(
        pa.table({"id": range(40)}), path := f"{table.path}/{added['path']}", row_group_size=7
    )
    # An inline bitmap of the rows 3, 4, 7, 11, 18 and 29.
    vector = {
        "storageType": "i",
        "pathOrInlineDv": "^Bg9^0rr910000000000iXQKl0rr91000f55c8Xg0@@D72lkbi5=-{L",
        "sizeInBytes": 44,
        "cardinality": 6,
    }
    removed = {"path": added["path"], "dataChange": True}
    commit(
        table,
        {"remove": removed},
        {"add": added | {"size": storage.size(path), "deletionVector": vector}},
    )
    write_deltalake(
        table.path, pa.table({"id": [40], "x": [1.5]}), mode="append", schema_mode="merge"
    )
    built = build(tmp_path, table.path)
    assert column(built, "id") == [n for n in range(41) if n not in (3, 4, 7, 11, 18, 29)]
    assert column(built, "x")[-2:] == [None, 1.5]


def test_a_delta_table_with_a_feature_that_is_not_known_is_refused_by_its_name(tmp_path):
    (table := Delta(tmp_path / "lake")).add(rows([1]))
    features = {"readerFeatures": ["teleporting"], "writerFeatures": ["teleporting"]}
    commit(table, {"protocol": {"minReaderVersion": 3, "minWriterVersion": 7, **features}})
    with pytest.raises(DataError, match="teleporting"):
        build(tmp_path, table.path)


@pytest.mark.slow
def test_iceberg_follows_renamed_columns_and_reads_a_named_metadata_file(tmp_path):
    (lake := Iceberg(tmp_path / "lake")).add(rows(range(3)))
    earlier = {"path": lake.table.metadata_location, "format": "iceberg"}
    with lake.table.update_schema() as schema:
        schema.rename_column("city", "town")
    with lake.table.update_schema() as schema:
        schema.add_column("city", lake.table.schema().find_type("id"))
    built = build(tmp_path, lake.path, features={"city": "int64"})
    assert (column(built, "town"), column(built, "city")) == (CITIES, [None] * 3)
    assert column(build(tmp_path, earlier), "city") == CITIES


def with_delete_file(lake, content, table):
    """pyiceberg deletes by rewriting, so this commits a file of deletions as if it were data."""
    pq.write_table(table, path := f"{lake.path}/data/deletes.parquet")
    (task,) = lake.table.scan().plan_files()
    file = DataFile.from_args(
        content=content, file_path=path, file_format=FileFormat.PARQUET, record_count=len(table),
        partition=Record(task.file.partition[0]), file_size_in_bytes=storage.size(path), equality_ids=[1],
    )  # fmt: skip
    file.spec_id = lake.table.spec().spec_id
    with lake.table.transaction() as changes, changes.update_snapshot().fast_append() as added:
        added.append_data_file(file)


@pytest.mark.slow
def test_iceberg_leaves_out_rows_deleted_by_position_and_refuses_equality_deletes(tmp_path):
    lakes = []
    for name in ("a", "b"):
        (tmp_path / name).mkdir()
        lakes.append(Iceberg(tmp_path / name / "lake"))
        lakes[-1].add(rows(range(5)))
    (task,) = lakes[0].table.scan().plan_files()
    positions = pa.table({"file_path": [task.file.file_path] * 2, "pos": [1, 3]})
    with_delete_file(lakes[0], DataFileContent.POSITION_DELETES, positions)
    assert column(build(tmp_path, lakes[0].path), "id") == [0, 2, 4]
    with_delete_file(lakes[1], DataFileContent.EQUALITY_DELETES, pa.table({"id": [1]}))
    with pytest.raises(DataError, match="uses equality deletes"):
        build(tmp_path, lakes[1].path)


def test_a_folder_that_is_no_such_table_is_refused(tmp_path):
    build_file(tmp_path, "x\n1\n")
    for format_, message in {
        "delta": "Delta table can't be read",
        "iceberg": "has 0 files",
    }.items():
        with pytest.raises(DataError, match=message):
            build(tmp_path, {"path": str(tmp_path), "format": format_})


@pytest.mark.stores
def test_both_are_read_from_s3(tmp_path):
    with s3_server(tmp_path) as (relay, bucket):
        delta = Delta(f"{bucket}/delta", storage_options={"allow_http": "true"})
        iceberg = Iceberg(
            f"{bucket}/iceberg",
            tmp_path,
            **{"s3.endpoint": f"http://127.0.0.1:{relay.target}", "s3.region": "us-east-1"},
        )
        for lake in (delta, iceberg):
            lake.add(rows([0, 2, 3, 12]))
            assert by_id(rows_of(build(tmp_path, lake.path))) == rows([0, 2, 3, 12]).to_pylist()


@pytest.mark.slow
def test_one_table_at_two_versions_can_be_built_but_not_appended_to(tmp_path, lake):
    first = {"path": lake.path, "version": lake.version()}
    lake.add(rows([25]))
    spec = {"source": {"path": {"train": first, "test": lake.path}}}
    assert shardmill.build(spec, tmp_path / "out").splits == {"train": 20, "test": 21}
    with pytest.raises(DataError, match="at two versions"):
        shardmill.build(spec, tmp_path / "out", append=True)


@pytest.mark.stores
def test_both_follow_a_profiles_endpoint_and_keys(tmp_path, monkeypatch):
    with s3_server(tmp_path) as (relay, bucket), monkeypatch.context() as settings:
        direct = {"s3.endpoint": f"http://127.0.0.1:{relay.target}", "s3.region": "us-east-1"}
        delta = Delta(f"{bucket}/delta", storage_options={"allow_http": "true"})
        lakes = [delta, Iceberg(f"{bucket}/iceberg", tmp_path, **direct)]
        for lake in lakes:
            lake.add(rows([0, 3]))
        (tmp_path / "config").write_text(
            f"[profile lake]\nendpoint_url = {relay.url}\n"
            "aws_access_key_id = test\naws_secret_access_key = test\n"
        )
        settings.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
        settings.setenv("AWS_PROFILE", "lake")
        for name in ("AWS_ENDPOINT_URL", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
            settings.delenv(name)
        storage._object_store.cache_clear()
        # Nothing is sent unless it goes to the relay.
        assert object_store_options()["aws_endpoint_url"] == relay.url
        for lake in lakes:
            assert column(build(tmp_path, lake.path), "id") == [0, 3]
