"""`BuildDataset`: a whole build inside a user's own pipeline."""

import json
import logging
import os
import shutil
import threading
from pathlib import Path

import apache_beam as beam
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest
from apache_beam.testing import test_stream
from apache_beam.testing.util import assert_that, equal_to
from apache_beam.transforms.display import DisplayData
from apache_beam.utils.timestamp import Timestamp

import shardmill
from shardmill import ShardmillError
from shardmill.beam_pipelines import BuildDataset, WriteDataset
from shardmill.beam_pipelines.runners import flink
from shardmill.records.versions.gc import collect
from tests.building import column, rows_of, shard_bytes
from tests.pipelines import counters, pipeline, run_serialized, serialized
from tests.verifying import problems_of

TEXT = "id,user,x,word\n" + "".join(
    f"{n % 110},{n % 110 % 6},{'oops' if n == 50 else n % 110 * 0.5},w{n % 110 % 5}\n"
    for n in range(120)
)
READING = {"features": {"x": "float32"}, "rejects": {"max_rows": 1}}
OPERATIONS = {
    **READING,
    "join": {"path": "users.csv", "key": "user"},
    "filter": ["id != 7", lambda row: row["id"] != 8],
    "deduplicate": True,
    "splits": {"ratios": {"train": 0.75, "test": 0.25}, "stratify": "word"},
    "transforms": {"x": [{"impute": "mean"}, "z_score"], "city": "vocabulary"},
    "output": {"shards": 2},
}
WINDOWS = {**READING, "windows": {"entity": "user", "time": "id", "length": 2}, "filter": "id < 9"}
EVENTS = {
    **READING,
    "join": {"path": "users.csv", "key": "user", "many": "homes"},
    "history": {"entity": "user", "time": "id", "features": {"xs": {"take": "list", "of": "x"}}},
    "sample": {"fraction": 0.8, "weight": "w"},
    "group": "word",
}


def manifest(dataset):
    return json.loads(Path(dataset.directory, "build.json").read_text())


@pytest.mark.parametrize("keys", [OPERATIONS, WINDOWS | {"deduplicate": True}, EVENTS])
@pytest.mark.slow
def test_a_spec_gives_what_the_command_does_even_if_every_bundle_runs_twice(
    tmp_path, monkeypatch, keys, caplog
):
    monkeypatch.setattr("shardmill.building.inputs.request.PIECE_BYTES", 700)
    monkeypatch.chdir(tmp_path)
    Path("data.csv").write_text(TEXT)
    Path("users.csv").write_text("user,city\n" + "".join(f"{n},c{n % 4}\n" for n in range(6)))
    spec = {"source": "data.csv", **keys}
    with caplog.at_level(logging.WARNING), pipeline(direct_runner_bundle_repeat=1) as p:
        _ = p | BuildDataset(spec, "out")
    assert not caplog.records
    built, expected = shardmill.open("out"), shardmill.build(spec, "expected")
    assert shard_bytes(built) == shard_bytes(expected)
    assert built.statistics() == expected.statistics()
    for key in ("ledger", "schema", "label", "transform"):
        assert manifest(built)[key] == manifest(expected)[key]
    assert {name.partition("/")[2] for name in manifest(built)["files"]} == {
        name.partition("/")[2] for name in manifest(expected)["files"]
    }
    assert problems_of(built) == []
    collect("out", 0)  # The attempt whose results were dropped had begun a build of its own.
    assert sorted(os.listdir("out")) == [os.path.basename(built.directory), "manifest.json"]


def test_it_yields_the_build_and_shows_counters_and_display_data(tmp_path):
    (tmp_path / "data.csv").write_text(TEXT)
    spec = {"source": "${folder}/data.csv", **READING, "filter": "id >= 10"}
    build = BuildDataset(spec, tmp_path / "out", variables={"folder": tmp_path})
    p = pipeline()
    _ = p | build | beam.Map(lambda result: (tmp_path / "result").write_text(json.dumps(result)))
    counted, dataset = counters(p.run()), shardmill.open(tmp_path / "out")
    assert json.loads((tmp_path / "result").read_text()) == {
        "directory": dataset.directory,
        "splits": {"train": 99},
    }
    assert counted == {
        "rows_read": 120,
        "rows_operated": 120,
        "rows_written": 99,
        "rows_rejected": 1,
        "rows_filtered": 20,
        "rows_added": 0,
        "shards_written": 1,
        "bytes_written": os.path.getsize(*dataset.files()),
    }
    shown = {item.key: item.value for item in DisplayData.create_from(build).items}
    assert (shown["output"], shown["append"]) == (str(tmp_path / "out"), False)
    assert json.loads(shown["spec"])["filter"] == "id >= 10"


@pytest.mark.parametrize(
    "elements",
    [
        [{"id": n, "word": "ab"[n % 2]} for n in range(40)],
        [pa.record_batch({"id": [n, n + 1], "word": ["a", "b"]}) for n in range(0, 40, 2)],
        [pd.DataFrame({"id": [n, n + 1], "word": ["a", "b"]}) for n in range(0, 40, 2)],
    ],
    ids=["rows", "arrow", "pandas"],
)
@pytest.mark.slow
def test_a_collection_stands_for_the_source_and_is_split_as_the_same_rows_are(tmp_path, elements):
    spec = {"source": "nowhere.csv", "splits": {"ratios": {"train": 0.7, "test": 0.3}, "key": "id"}}
    with pipeline() as p:
        made = p | beam.Impulse() | beam.FlatMap(lambda _: elements)
        timed = made | beam.Map(lambda element: beam.window.TimestampedValue(element, 5))
        _ = timed | beam.WindowInto(beam.window.FixedWindows(1)) | BuildDataset(spec, tmp_path)
    built = shardmill.open(tmp_path)
    data = {"id": list(range(40)), "word": ["a", "b"] * 20}
    expected = shardmill.build(spec, tmp_path / "expected", data=data)
    for split in ("train", "test"):
        assert sorted(map(str, rows_of(built, split))) == sorted(map(str, rows_of(expected, split)))


@pytest.mark.slow
def test_a_dict_of_collections_is_fitted_on_train_and_can_be_appended_to(tmp_path):
    def build(train, test):
        with pipeline() as p:
            rows = {
                split: p | split >> beam.Create([{"word": word} for word in words])
                for split, words in {"train": train, "test": test}.items()
            }
            _ = rows | BuildDataset({"transforms": {"word": "vocabulary"}}, tmp_path, append=True)
        return shardmill.open(tmp_path)

    build("bba", "ac")
    grown = build("", "b")
    assert grown.vocabulary("word") == ["b", "a"]
    assert [sorted(column(grown, "word", s)) for s in grown.splits] == [[0, 0, 1], [0, 1, 2]]
    assert build("", "").directory == grown.directory
    assert len(os.listdir(tmp_path)) == 3


@pytest.mark.slow
def test_each_run_of_one_graph_appends_the_files_that_are_new_by_then(tmp_path):
    spec = {"source": str(tmp_path / "*.csv"), "transforms": {"x": "min_max"}}
    graph = serialized(lambda p: p | BuildDataset(spec, tmp_path / "out", append=True))
    builds = []
    for name, text in (("1.csv", "x\n0\n4\n"), ("2.csv", "x\n2\n"), ("other.txt", "")):
        (tmp_path / name).write_text(text)
        run_serialized(graph)
        builds.append(shardmill.open(tmp_path / "out"))
    assert [column(build, "x") for build in builds] == [[0, 1], [0, 1, 0.5], [0, 1, 0.5]]
    assert builds[1].directory == builds[2].directory
    assert [problems_of(build) for build in builds] == [[], [], []]


@pytest.mark.parametrize("since", [None, {"deduplicate": True}, {"filter": "x > 0"}])
@pytest.mark.slow
def test_a_graph_that_no_longer_suits_the_dataset_publishes_nothing(tmp_path, since):
    (source := tmp_path / "1.csv").write_text("x\n1\n")
    shardmill.build(source, tmp_path / "out")
    graph = serialized(lambda p: p | BuildDataset(source, tmp_path / "out", append=True))
    shutil.rmtree(tmp_path / "out")
    with pytest.raises(ShardmillError, match="has been removed or built from another spec"):
        run_serialized(graph)
    if since:
        graph = serialized(lambda p: p | BuildDataset(source, tmp_path / "out", append=True))
        other = shardmill.build({"source": source, **since}, tmp_path / "out")
        with pytest.raises(ShardmillError, match="Put the pipeline together again"):
            run_serialized(graph)
        assert shardmill.open(tmp_path / "out").directory == other.directory


def test_a_failed_expectation_fails_the_pipeline_and_publishes_nothing(tmp_path):
    spec = {"expect": {"features": {"x": {"max": 1}}}}
    with pytest.raises(ShardmillError, match="1 value is above 1"), pipeline() as p:
        _ = p | beam.Create([{"x": 2}]) | BuildDataset(spec, tmp_path)
    assert not (tmp_path / "manifest.json").exists()


@pytest.mark.parametrize(
    ("source", "spec", "message"),
    [
        (
            None,
            {"source": "a.csv", "preprocessing_fn": len},
            "(?s)types.*only once.*shardmill build",
        ),
        (None, {}, "`source` is required"),
        (None, {"source": "a.csv", "transforms": {"x": "z_scor"}}, 'Did you mean "z_score"'),
        (test_stream.TestStream().add_elements([{"x": 1}]), {}, "needs a bounded PCollection"),
    ],
)
def test_what_cannot_be_built_is_refused_as_the_graph_is_made(tmp_path, source, spec, message):
    p = pipeline()
    with pytest.raises(ShardmillError, match=message):
        _ = (p | source if source else p) | BuildDataset(spec, tmp_path)
    assert os.listdir(tmp_path) == []


@pytest.mark.slow
def test_a_preprocessing_fn_that_is_already_fitted_is_applied(tmp_path):
    (tmp_path / "features.py").write_text(
        "import tensorflow_transform as tft\n"
        "def preprocessing_fn(inputs):\n    return {'x': tft.scale_to_0_1(inputs['x'])}\n"
    )
    spec = {"preprocessing_fn": str(tmp_path / "features.py")}
    shardmill.build(spec, tmp_path / "out", data={"x": [0, 4]})
    with pipeline() as p:
        rows = p | beam.Create([{"x": 1}])
        refitted = rows | "new" >> BuildDataset({"fitted_from": tmp_path / "out"}, tmp_path / "new")
        assert_that(refitted | beam.Map(lambda r: r["splits"]), equal_to([{"train": 1}]))
        _ = rows | "more" >> BuildDataset(spec, tmp_path / "out", append=True)
    assert column(shardmill.open(tmp_path / "new"), "x") == [0.25]
    assert column(shardmill.open(tmp_path / "out"), "x") == [0, 1, 0.25]


@pytest.mark.slow
def test_a_write_whose_rows_wait_for_another_sees_what_that_published(tmp_path):
    writes = [BuildDataset({}, tmp_path, append=True) for _ in range(2)]
    with pipeline() as p:
        done = p | beam.Create([None])
        for n, write in enumerate([*writes, WriteDataset(tmp_path, split="test")]):
            done = done | f"Row{n}" >> beam.Map(lambda _, n=n: {"x": n}) | f"Write{n}" >> write
    built = shardmill.open(tmp_path)
    assert (column(built, "x"), column(built, "x", "test")) == ([0, 1], [2])


def test_a_first_append_that_is_overtaken_publishes_nothing(tmp_path):
    def rows():
        shardmill.build({}, tmp_path, data={"x": [1]}, append=True)
        yield {"x": 2}

    with pytest.raises(ShardmillError, match="was written to while this ran"):
        shardmill.build({}, tmp_path, data=rows(), append=True)
    assert column(shardmill.open(tmp_path), "x") == [1]


@pytest.mark.slow
def test_rows_with_a_schema_become_dicts_whatever_beam_has_made_of_them(tmp_path):
    table = pa.table({"id": [1, 2], "s": [{"a": 1}, None]})
    pyarrow.parquet.write_table(table, source := str(tmp_path / "a.parquet"))
    with pipeline() as p:
        read = p | beam.io.ReadFromParquet(source, as_rows=True)
        _ = read | "Read" >> BuildDataset({}, tmp_path / "read")
        made = p | beam.Create([1]) | beam.Map(lambda n: beam.Row(id=int(n), name=str(n)))
        _ = made | beam.Reshuffle() | "Coded" >> BuildDataset({}, tmp_path / "coded")
        nested = made | beam.Map(lambda r: {"rows": [r], "row": r, "at": Timestamp(60)})
        _ = nested | WriteDataset(tmp_path / "nested")
    assert sorted(rows_of(shardmill.open(tmp_path / "read")), key=str) == table.to_pylist()
    assert rows_of(shardmill.open(tmp_path / "coded")) == [row := {"id": 1, "name": "1"}]
    (found,) = rows_of(shardmill.open(tmp_path / "nested"))
    assert (found["row"], found["rows"]) == (row, {"id": [1], "name": ["1"]})
    assert str(found["at"]) == "1970-01-01 00:01:00"


def test_a_filter_may_hold_what_beam_can_pickle(tmp_path):
    from absl.flags import FLAGS
    from google.protobuf.struct_pb2 import NullValue

    held = threading.Lock(), threading.RLock(), threading.Event(), FLAGS, NullValue
    spec = {"filter": lambda row: row["x"] == len(held)}
    assert column(shardmill.build(spec, tmp_path, data={"x": [4, 5]}), "x") == [5]


@pytest.mark.parametrize(("joins", "is_too_long"), [(4, False), (9, True)])
@pytest.mark.slow
def test_a_long_spec_has_few_enough_paths_for_flinks_planner(tmp_path, joins, is_too_long):
    side = {"path": str(tmp_path / "users.csv"), "key": "user"}
    spec = OPERATIONS | {
        "source": str(tmp_path / "a.csv"),
        "join": [side | {"prefix": f"side{at}_"} for at in range(joins)],
        "map": lambda table: table,
    }
    _ = (graph := pipeline()) | BuildDataset(spec, tmp_path / "out")
    assert flink.paths_through(graph) > 6**joins
    assert any(flink.notes_on(graph)) == is_too_long
