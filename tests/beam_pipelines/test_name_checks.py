"""A wrong name fails before any row is read, wherever a header or schema tells."""

import gzip

import fastavro
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardmill
from shardmill import ShardmillError
from shardmill.building.plan.name_checks import check_names
from tests.building import build_file
from tests.reading import context_of

TEXT = "age,city\n1,Oslo\n"


def checked(folder, path="data.csv", **spec):
    check_names(context_of({"source": str(folder / path), **spec}, folder / "out"))


@pytest.mark.parametrize(
    "spec",
    [
        {"label": "agee"},
        {"drop": "agee"},
        {"features": {"agee": "int8"}},
        {"transforms": {"agee": "z_score"}},
        {"transforms": {"y": {"from": "agee"}}},
        {"filter": "abs(agee) > 1 and city is not missing"},
        {"deduplicate": "agee"},
        {"splits": {"ratios": {"train": 1}, "key": "agee"}},
        {"splits": {"by": "agee"}},
        {"windows": {"length": 2, "time": "agee"}},
        {"explode": "agee"},
        {"map": {"function": len, "features": "agee"}},
        {"expect": {"features": {"agee": {"min": 0}}}},
        {"expect": {"drift": {"ignore": "agee"}}},
    ],
    ids=str,
)
def test_a_wrong_column_is_found_before_the_rows_are_read(tmp_path, spec):
    with pytest.raises(ShardmillError, match=f'`{next(iter(spec))}.*"agee".*Did you mean "age"'):
        build_file(tmp_path, TEXT + '2,"never closed\n', **spec)
    assert not list(tmp_path.glob("out*"))


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("map", "own.py:enrch", 'own.py has no function or class "enrch". Did you mean "enrich"'),
        ("filter", "own.py:enrch", 'Did you mean "enrich"'),
        ("preprocessing_fn", "own.py", 'has no function or class "preprocessing_fn"'),
        ("transforms", {"age": "own.py:Enrch"}, 'Did you mean "enrich"'),
        ("map", "own:enrch", 'Did you mean "enrich"'),
        ("map", "json:lods", 'Did you mean "loads"'),
        ("map", "json.nowhere:f", "No module named 'json.nowhere'"),
        ("map", "enrich", '"enrich" names no map. Write `FILE.py:NAME`'),
        ("map", "broken.py:enrich", "broken.py, line 2: the map failed with IndentationError"),
        ("expect", {"splits": {"tarin": 1}}, 'no split "tarin". Did you mean "train"'),
        ("join", {"path": "data.csv", "key": "age", "side_key": "agee"}, 'side table: .*"agee"'),
    ],
)
def test_so_is_a_wrong_function_split_or_side_key(tmp_path, monkeypatch, key, value, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "own.py").write_text("def enrich(table):\n    return table\n")
    (tmp_path / "broken.py").write_text("def enrich(table):\nreturn table\n")
    (tmp_path / "data.csv").write_text(TEXT)
    with pytest.raises(ShardmillError, match=message):
        checked(tmp_path, **{key: value})


def write_avro(path):
    schema = {"type": "record", "name": "r", "fields": [{"name": "age", "type": "long"}]}
    with open(path, "wb") as file:
        fastavro.writer(file, schema, [{"age": 1}])


WRITERS = {
    "data.tsv": lambda path: path.write_text("A title\n\nage\tcity\n1\tOslo\n"),
    "data.csv.gz": lambda path: path.write_bytes(
        gzip.compress(TEXT.encode() + b"2,Bern\n" * 400_000)
    ),
    "wide.csv": lambda path: path.write_text(TEXT, "utf-16"),
    "data.unknown": lambda path: path.write_text(TEXT),
    "data.parquet": lambda path: pq.write_table(pa.table({"age": [1]}), path),
    "data.avro": write_avro,
    "age.npy": lambda path: np.save(path, np.arange(3)),
    "data.npz": lambda path: np.savez_compressed(path, rows=np.zeros(2, [("age", "i4")])),
    "dataset": lambda path: shardmill.save({"age": [1]}, path),
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_with_a_header_or_a_schema_tells(tmp_path, name):
    WRITERS[name](tmp_path / name)
    checked(tmp_path, name, label="age")
    with pytest.raises(ShardmillError, match='`label`: .* no feature "agee". Did you mean "age"'):
        checked(tmp_path, name, label="agee")


def test_a_nested_groups_targets_are_right(tmp_path):
    pq.write_table(pa.table({"a": [{"b": {"c": 1}}]}), tmp_path / "data.parquet")
    spec = {"windows": {"length": 1, "targets": "a/b"}}
    checked(tmp_path, "data.parquet", **spec, label="a/b/c_target")
    with pytest.raises(ShardmillError, match='no feature "a/b/d_target"'):
        checked(tmp_path, "data.parquet", **spec, label="a/b/d_target")


def test_names_that_other_files_folders_groups_and_stages_bring_are_right(tmp_path):
    for day, more in enumerate([{}, {"late": [3]}]):
        (folder := tmp_path / f"days/day={day}").mkdir(parents=True)
        pq.write_table(pa.table({"meta": [{"tags": [1]}], **more}), folder / "a.parquet")
    (tmp_path / "side.csv").write_text("day,rain\n0,1\n")
    spec = {
        "join": {"path": tmp_path / "side.csv", "key": "day", "prefix": "side_"},
        "explode": {"features": "meta/tags", "index": "at"},
        "transforms": {"made": {"from": "side_rain"}},
        "label": ["made", "at", "late"],
    }
    checked(tmp_path, "days", **spec, drop="meta")
    with pytest.raises(ShardmillError, match='no feature "meta/tag". Did you mean "meta/tags"'):
        checked(tmp_path, "days", **spec, drop="meta/tag")
