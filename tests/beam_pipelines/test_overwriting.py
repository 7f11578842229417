"""A later build trusts no stored file unchecked, and moves no row between splits unasked."""

import gzip
import hashlib
import json
from pathlib import Path

import pytest

import shardmill
from shardmill import ShardmillError
from tests.building import column, rows_of

RATIOS = {"train": 0.5, "test": 0.5}
ROWS = "user,n\n" + "".join(f"{n},{n}\n" for n in range(40))


@pytest.mark.parametrize("key", [["user"], None])
@pytest.mark.parametrize("more", [{}, {"filter": "n >= 0"}])
def test_a_key_that_turns_into_text_needs_force(tmp_path, key, more):
    (path := tmp_path / "a.csv").write_text(ROWS)
    spec, out = (
        {"source": str(path), "splits": {"ratios": RATIOS, "key": key}, **more},
        tmp_path / "out",
    )
    before = column(shardmill.build(spec, out), "n", "test")
    path.write_text(ROWS + "guest,40\n")
    with pytest.raises(ShardmillError, match=r'"user" was int64 and is now string.*\n.*--force'):
        shardmill.build(spec, out)
    declared = spec | {"features": {"user": {"dtype": "int64", "missing": ["guest"]}}}
    assert [n for n in column(shardmill.build(declared, out), "n", "test") if n < 40] == before
    assert sum(shardmill.build(spec, out, force=True).splits.values()) == 41


def test_a_wider_number_keeps_the_splits_and_a_new_column_needs_a_key(tmp_path):
    (path := tmp_path / "a.csv").write_text(ROWS)
    spec, out = {"source": str(path), "splits": {"ratios": RATIOS}}, tmp_path / "out"
    before = column(shardmill.build(spec, out), "n", "test")
    path.write_text(ROWS + "0.5,40\n")
    assert set(column(shardmill.build(spec, out), "n", "test")) - {40} == set(before)
    path.write_text(ROWS.replace("\n", ",x\n"))
    with pytest.raises(ShardmillError, match=r'"x" is new.*\n.*`splits.key`'):
        shardmill.build(spec, out)
    spec["splits"]["key"] = ["user", "n"]
    assert column(shardmill.build(spec, out), "n", "test") == before


@pytest.fixture
def coded(tmp_path):
    """A dataset that was built with a map and a filter, and a new file for it."""
    (tmp_path / "code.py").write_text(
        "def add(t):\n    return {'m': t['n']}\n\n\ndef keep(row):\n    return True\n"
    )
    (tmp_path / "a.csv").write_text("n\n1\n")
    (tmp_path / "b.csv").write_text("n\n2\n")
    code = {"map": f"{tmp_path}/code.py:add", "filter": f"{tmp_path}/code.py:keep"}
    spec = {"source": str(tmp_path / "a.csv"), **code, "transforms": {"n": "vocabulary"}}
    return shardmill.build(spec, tmp_path / "out"), code


@pytest.mark.parametrize(
    "name", ["spec.yaml", "inputs.json", "source_types.json", "transform_fn/saved_model.pb"]
)
def test_an_edited_file_stops_an_append(tmp_path, coded, name):
    dataset, code = coded
    path = Path(dataset.directory, name)
    path.write_bytes(path.read_bytes() + b"\n")
    with pytest.raises(ShardmillError, match="doesn't match its hash"):
        shardmill.build({"source": str(tmp_path / "b.csv"), **code}, tmp_path / "out", append=True)


def test_an_edited_vocabulary_is_neither_served_nor_read(coded):
    (path,) = Path(coded[0].directory, "transform_fn/assets").iterdir()
    path.write_bytes(gzip.compress(b""))
    dataset = shardmill.open(coded[0].directory)
    for use in (dataset.transformer, lambda: dataset.vocabulary("n")):
        with pytest.raises(ShardmillError, match="doesn't match its hash"):
            use()


def test_fitted_from_refuses_rows_that_skip_a_map_or_a_file_that_the_fit_had(tmp_path):
    (tmp_path / "a.txt").write_text("words")
    (path := tmp_path / "a.csv").write_text("n,doc\n1,a.txt\n")
    features, spec = (
        {"doc": {"file": "text"}},
        {"source": str(path), "fitted_from": str(tmp_path / "a")},
    )
    double = {"function": lambda t: {"n": [2 * n for n in t["n"].to_pylist()]}, "features": ["n"]}
    shardmill.build({"source": str(path), "map": double, "features": features}, tmp_path / "a")
    with pytest.raises(ShardmillError, match='`map` changed "n"'):
        shardmill.build(spec, tmp_path / "b")
    with pytest.raises(ShardmillError, match='loaded "doc" from files'):
        shardmill.build(spec | {"map": []}, tmp_path / "b")
    for doc, content in ((features["doc"], "words"), ("string", "a.txt")):
        built = shardmill.build(spec | {"map": [], "features": {"doc": doc}}, tmp_path / "b")
        assert rows_of(built) == [{"n": 1, "doc": content}]


def test_code_runs_only_if_the_callers_spec_names_it(tmp_path, coded):
    (dataset, _), out, source = coded, tmp_path / "out", {"source": str(tmp_path / "b.csv")}
    with pytest.raises(ShardmillError, match="in its `map`, and code runs only if"):
        shardmill.build(source, out, append=True)
    (tmp_path / "planted.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')\n")
    spec = Path(dataset.directory, "spec.yaml")
    spec.write_text(f"filter: {tmp_path}/planted.py:keep\n")
    manifest = json.loads((out / "manifest.json").read_text())
    entry = manifest["files"][f"{manifest['build']}/spec.yaml"]
    entry["sha256"] = hashlib.sha256(spec.read_bytes()).hexdigest()
    (out / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(ShardmillError, match="in its `filter`"):
        shardmill.build(source, out, append=True)
    assert not (tmp_path / "ran").exists()
