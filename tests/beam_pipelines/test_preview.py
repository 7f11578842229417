"""`shardmill preview`, held against whole builds."""

import gzip
import json

import fastavro
import numpy as np
import pandas as pd
import pytest

import shardmill
from shardmill.beam_pipelines.preview import preview
from shardmill.beam_pipelines.runners.progress import Reporter
from shardmill.building.inputs.request import read_spec
from shardmill.cli import preview_display
from shardmill.schemas.errors import DataError, UsageError
from tests.building import rows_of
from tests.forked import run
from tests.sources.sample_files import write, zipped

# Most line ends lie within quotes, so most pieces are first cut inside a record.
FRAME = pd.DataFrame({"n": range(90), "text": [f'say "{n}"' + "\nand" * 9 for n in range(90)]})
CSV = FRAME.to_csv(index=False)


def previewed(spec, count):
    return preview_display.facts(preview(read_spec(spec, None), count, Reporter()))


def avro(path):
    fields = [{"name": "n", "type": "long"}, {"name": "text", "type": "string"}]
    with open(path, "wb") as file:
        schema = {"type": "record", "name": "row", "fields": fields}
        fastavro.writer(file, schema, FRAME.to_dict("records"), sync_interval=300)


def halves(path):
    members = {"a.csv": FRAME[:20].to_csv(index=False), "b.csv": FRAME[20:].to_csv(index=False)}
    path.write_bytes(zipped(members))


WRITERS = {
    "a.csv": lambda path: path.write_text(CSV),
    "utf16.csv": lambda path: path.write_text(CSV, "utf-16"),
    "a.csv.gz": lambda path: path.write_bytes(gzip.compress(CSV.encode())),
    "a.zip": halves,
    "a.jsonl": lambda path: FRAME.to_json(path, orient="records", lines=True),
    "a.json": lambda path: FRAME.to_json(path, orient="records"),
    "a.parquet": lambda path: FRAME.to_parquet(path, row_group_size=7),
    "a.avro": avro,
    "a.npz": lambda path: np.savez(path, n=FRAME["n"], text=FRAME["text"].to_numpy(str)),
    "dataset": lambda path: shardmill.save(FRAME, path),
}


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.slow
def test_the_sample_is_the_first_rows_in_any_format(tmp_path, monkeypatch, name):
    WRITERS[name](tmp_path / name)
    monkeypatch.setattr("shardmill.beam_pipelines.preview._PIECE_BYTES", 200)
    for count in (33, 200):
        found = previewed({"source": str(tmp_path / name)}, count)
        assert [row["after"] for row in found["sample"]] == FRAME[:count].to_dict("records")


def test_what_lies_past_the_sample_is_never_parsed(tmp_path, monkeypatch):
    write(tmp_path, {"a.csv": CSV + '1,2,3\n4,"never closed\n', "b.csv": ""})
    monkeypatch.setattr("shardmill.beam_pipelines.preview._PIECE_BYTES", 200)
    spec = {"source": str(tmp_path / "*.csv")}
    assert previewed(spec, 50)["rows"]["read"] == 50
    with pytest.raises(DataError, match=r"(?s)line 903: a quote opens here.*first 95 rows"):
        previewed(spec, 95)


def test_a_sample_of_everything_is_what_a_build_stores(tmp_path):
    write(
        tmp_path,
        {"a.csv": "n,c\n" + "".join(f"{n},{len(str(n))}x\n" for n in [*range(-1, 29), "?"])},
    )
    spec = {
        "source": str(tmp_path / "a.csv"),
        "features": {"n": "int64"},
        "rejects": {"max_rows": 2},
        "filter": "n != 4",
        "splits": {"ratios": {"train": 0.7, "test": 0.3}},
        "transforms": {"z": {"from": "n", "steps": ["log1p", "z_score"]}, "c": ["vocabulary"]},
        "output": {"shuffle": False},
    }
    found, built = previewed(spec, 1000), shardmill.build(spec, tmp_path / "out")
    for split in built.splits:
        rows = [row for row in found["sample"] if row["split"] == split]
        assert [row["after"] for row in rows] == list(map(pytest.approx, rows_of(built, split)))
        assert [row["before"]["n"] for row in rows] == [row["after"]["n"] for row in rows]
    assert found["rows"] == {"read": 31, "written": 28, "rejected": 2, "filtered": 1, "added": 0}
    assert found["fitted_on_sample"]
    assert found["features_before"]["c"]["dtype"] == "string"
    assert found["features"]["c"]["dtype"] == "int64"


def test_each_split_is_sampled_and_one_that_the_sample_misses_is_no_error(tmp_path):
    days = "".join(f"2026-01-{day:02},{day}\n" for day in range(1, 29))
    write(tmp_path, {"a.csv": "day,n\n" + days, "b.csv": "day,n\n" + days})
    paths = {"train": str(tmp_path / "a.csv"), "other": str(tmp_path / "b.csv")}
    splits = {"time": "day", "until": {"train": "2026-01-20", "test": None}}
    found = previewed({"source": {"path": paths}, "splits": splits}, 2)
    assert sorted(row["split"] for row in found["sample"]) == ["other"] * 2 + ["train"] * 2
    assert not found["fitted_on_sample"]


@pytest.mark.parametrize(
    "mistake", [{"label": "txet"}, {"drop": ["txet"]}, {"transforms": {"txet": ["vocabulary"]}}]
)
def test_a_wrong_name_is_found(tmp_path, mistake):
    with pytest.raises(UsageError, match='Did you mean "text"'):
        previewed({"source": write(tmp_path, {"a.csv": CSV}), **mistake}, 5)


def test_the_command_shows_rows_side_by_side_and_leaves_no_file(tmp_path):
    spec = "source: ${name}.csv\ndrop: [c]\nlabel: n\n"
    write(tmp_path, {"a.csv": "n,c\n1,x\n2,\nthree,z\n", "spec.yaml": spec})
    ended = run("preview", "spec.yaml", "--var", "name=a", "-n", 2, cwd=tmp_path)
    assert (ended.status, ended.err) == (0, "")
    lines = [line.split() for line in ended.out.splitlines()]
    assert ["n", "int64", "int64", "label"] in lines
    assert ["n", "2", "2"] in lines
    assert "The types come from these rows alone" in ended.out
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.csv", "spec.yaml"]
    sample = json.loads(run("preview", "a.csv", "--json", cwd=tmp_path).out)["sample"]
    assert [row["before"]["c"] for row in sample] == ["x", None, "z"]


@pytest.mark.slow
def test_a_preprocessing_fn_is_fitted_on_the_sample(tmp_path):
    code = "import tensorflow_transform as tft\nf = lambda x: {'s': tft.scale_to_0_1(x['n'])}\n"
    write(tmp_path, {"a.csv": CSV, "f.py": code})
    spec = {"source": str(tmp_path / "a.csv"), "preprocessing_fn": f"{tmp_path}/f.py:f"}
    assert [row["after"] for row in previewed(spec, 3)["sample"]] == [{"s": s} for s in (0, 0.5, 1)]


def test_with_a_map_before_is_the_sources_row(tmp_path):
    (tmp_path / "a.own").write_text("1 2 3 4")
    spec = {
        "source": {
            "path": tmp_path / "a.own",
            "format": lambda f: {"n": list(map(int, f.read().split()))},
        },
        "map": lambda table: {"n": [str(n) for n in table["n"].to_pylist()]},
        "filter": "n != '1'",
    }
    sample = previewed(spec, 3)["sample"]
    assert [(row["before"], row["after"]) for row in sample] == [
        ({"n": n}, {"n": str(n)}) for n in (2, 3)
    ]
