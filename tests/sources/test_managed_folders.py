"""A folder that a tool manages is read by its rules or refused, wherever a path enters it."""

import json
import os
import shutil

import pyarrow as pa
import pytest
from deltalake import write_deltalake

import shardmill
from shardmill.records.files import storage
from shardmill.schemas.errors import DataError
from tests.building import column
from tests.reading import Read, context_of
from tests.servers import s3_server
from tests.sources.sample_files import write, zipped
from tests.sources.test_lake_tables import Iceberg, build, rows

TABLE = "x\n1\n"


def listed(folder, source, **spec):
    inputs = context_of({"source": source, **spec}, folder / "out").inputs
    return [os.path.relpath(file.path, folder) for file in inputs.files]


def overwritten(path):
    for ids in ([1, 2], [3, 4]):
        table = pa.table({"id": ids, "day": ["a", "b"]})
        write_deltalake(str(path), table, mode="overwrite", partition_by=["day"])
    return str(path)


def test_every_way_into_a_delta_table_is_refused_with_a_way_on(tmp_path):
    table = overwritten(tmp_path / "lake" / "t")
    files = sorted(map(str, (tmp_path / "lake" / "t").glob("day=a/*")))
    ids = write(tmp_path / "links", {"ids.csv": "id\n1\n"}) + "/ids.csv"
    (tmp_path / "inside").symlink_to(f"{table}/day=a")
    (tmp_path / "links" / "a.parquet").symlink_to(files[0])
    ends = ["day=a", "*", "**", "*/*.parquet", "day={a,b}", "_delta_log", "..", "../**/*.parquet"]
    sources = [
        *(f"{table}/{end}" for end in ends),
        files,
        f"{tmp_path}/inside",
        f"{tmp_path}/links",
    ]
    for source in [*sources, {"path": f"{table}/day=a", "format": "delta"}]:
        with pytest.raises(DataError, match="lake/t(, which)? is a Delta table.*\nName that"):
            listed(tmp_path, source)
    with pytest.raises(DataError, match="is a Delta table"):
        listed(tmp_path, ids, join={"path": f"{table}/day=a", "key": "id"})
    assert listed(tmp_path, f"{tmp_path}/lake/*") == ["lake/t"]
    assert column(build(tmp_path, table, filter="day == 'a'"), "id") == [3]


def test_an_iceberg_table_is_entered_only_by_its_folder_or_one_metadata_file(tmp_path):
    (lake := Iceberg(tmp_path / "lake")).add(rows([0]))
    for end in ("data", "*", "data/*/*.parquet", "metadata", "metadata/*.json", "metadata/*.avro"):
        with pytest.raises(DataError, match="lake, which is an Iceberg table"):
            listed(tmp_path, f"{lake.path}/{end}")
    inputs = context_of({"source": lake.table.metadata_location}, tmp_path / "out").inputs
    assert inputs.versions[lake.path]["version"] == lake.version()


@pytest.mark.parametrize(
    ("mark", "file", "kind"),
    [
        (".hoodie/hoodie.properties", "part/a.parquet", "Hudi"),
        (".zgroup", "part/0.0", "Zarr"),
        ("part/.zarray", "part/0", "Zarr"),
        ("zarr.json", "part/c/0", "Zarr"),
        ("_versions/1.manifest", "part/a.lance", "Lance"),
        ("schema/schema-0", "part/a.parquet", "Paimon"),
        ("README", "part/delta_0000001_0000001_0000/000000_0", "Hive"),
        ("README", f"part/ducklake-{'0' * 36}.parquet", "DuckLake"),
    ],
)
def test_a_folder_that_cannot_be_read_by_its_rules_is_refused_by_name(tmp_path, mark, file, kind):
    folder = write(tmp_path / "lake" / "t", {mark: "{}", file: TABLE})
    for end in ("..", "", "part", "*", file):
        with pytest.raises(DataError, match=f"{kind} .*\nExport it"):
            listed(tmp_path, f"{folder}/{end}")


def test_folders_that_only_have_such_names_are_plain(tmp_path):
    files = {
        "metadata/a.csv": TABLE,
        "schema/b.csv": TABLE,
        "manifest.json": "{}",
        "state.json": "{}",
    }
    assert len(listed(tmp_path, write(tmp_path / "d", files) + "/*/*.csv")) == 2


def test_only_the_files_that_a_spark_stream_committed_are_read(tmp_path):
    def log(*names):
        return "\n".join(["v1", *(json.dumps({"path": f"s3a://old/{n}.csv"}) for n in names)])

    files = {f"day=1/{name}.csv": f"x\n{name}\n" for name in ("a", "b", "failed", "c")}
    logs = {"0": log("a"), "1.compact": log("a", "b"), "2": log("c"), ".3.tmp": log("failed")}
    folder = write(tmp_path / "d", files | {f"_spark_metadata/{n}": logs[n] for n in logs})
    for end in ("", "day=1", "*/*.csv"):
        assert Read(tmp_path, f"{folder}/{end}").column("x") == ["a", "b", "c"]
    with pytest.raises(DataError, match="Spark stream, and isn't among its data files"):
        listed(tmp_path, f"{folder}/day=1/failed.csv")


def test_a_pattern_leaves_out_the_caches_of_a_saved_hugging_face_dataset(tmp_path):
    state = json.dumps({"_data_files": [{"filename": "data-0.arrow"}]})
    files = {
        "state.json": state,
        "dataset_info.json": "{}",
        "data-0.arrow": "",
        "cache-1.arrow": "",
    }
    assert listed(tmp_path, write(tmp_path / "d", files) + "/*.arrow") == ["d/data-0.arrow"]


def test_a_dataset_is_read_whole_or_refused_and_the_output_is_never_a_source(tmp_path):
    folder = write(tmp_path / "d", {"a.csv": TABLE})
    built = shardmill.build(folder, root := f"{folder}/sets/built")
    name = os.path.relpath(built.directory, tmp_path)
    assert listed(tmp_path, root) == listed(tmp_path, built.directory) == [name]
    assert listed(tmp_path, folder) == ["d/a.csv"]
    for end in ("..", "*", "2*", "manifest.json", "*/Split-train", "**/*.tfrecord.gz"):
        with pytest.raises(DataError, match="built(, which)? is a Shardmill dataset"):
            listed(tmp_path, f"{root}/{end}")
    files = context_of({"source": f"{folder}/**/*.*"}, root).inputs.files
    assert [file.path for file in files] == [f"{folder}/a.csv"]


@pytest.mark.stores
def test_a_table_on_a_store_is_guarded_alike(tmp_path):
    table = overwritten(tmp_path / "t")
    (tmp_path / "server").mkdir()
    with s3_server(tmp_path / "server") as (_, bucket):
        for name in storage.files_under(table):
            storage.copy(f"{table}/{name}", f"{bucket}/lake/t/{name}")
        for end in ("t/day=a", "t/*", "**/*.parquet", "t/day={a,b}", ""):
            with pytest.raises(DataError, match="lake/t(, which)? is a Delta table"):
                listed(tmp_path, f"{bucket}/lake/{end}")


def test_a_zipped_delta_table_is_refused_as_a_side_table_too(tmp_path):
    archive = shutil.make_archive(str(tmp_path / "t"), "zip", overwritten(tmp_path / "t"))
    ids = write(tmp_path / "d", {"ids.csv": "id\n1\n"})
    with pytest.raises(DataError, match="t.zip: it holds a Delta table. Unpack"):
        build(tmp_path, ids, join={"path": archive, "key": "id"})
    shutil.unpack_archive(archive, tmp_path / "unpacked")
    assert sorted(column(build(tmp_path, str(tmp_path / "unpacked")), "id")) == [3, 4]


@pytest.mark.parametrize(
    ("member", "content"),
    [
        ("t/_delta_log/0.json", "a Delta table"),
        (".hoodie/hoodie.properties", "a Hudi table"),
        ("t/metadata/v1.metadata.json", "an Iceberg table"),
        ("t/delta_0000001_0000001/bucket_0", "a transactional Hive table"),
        ("t/day=1/b.csv", 'folders that give the column "day"'),
    ],
)
def test_an_archive_whose_folders_matter_must_be_unpacked(tmp_path, member, content):
    write(tmp_path, {"a.zip": zipped({"t/a.csv": TABLE, member: TABLE})})
    with pytest.raises(DataError, match=f"it holds {content}. Unpack"):
        Read(tmp_path, str(tmp_path / "a.zip"))
