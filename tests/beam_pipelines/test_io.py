import contextlib
import logging
import os
import pickle

import apache_beam as beam
import numpy as np
import pyarrow as pa
import pytest
from apache_beam.testing.util import assert_that, equal_to

import shardmill
from shardmill.beam_pipelines import ReadDataset, WriteDataset
from shardmill.building.publish import commit
from tests.building import column, rows_of, types_of
from tests.pipelines import pipeline, run_serialized, serialized
from tests.verifying import problems_of


@pytest.mark.slow
def test_rows_are_typed_from_all_bundles_and_published_once_even_if_bundles_repeat(tmp_path):
    with pipeline(direct_num_workers=3, direct_runner_bundle_repeat=1) as p:
        rows = (
            p
            | beam.Create(range(50))
            | beam.Map(
                lambda n: {
                    "n": n,
                    "v": np.zeros((n % 2 + 1, 2), "float16"),
                    "s": "x" if n == 7 else None,
                }
            )
        )
        result = rows | WriteDataset(tmp_path, features={"n": "int16"}, label="n", shards=2)
        assert_that(result | beam.Map(lambda r: r["splits"]), equal_to([{"train": 50}]))
    dataset = shardmill.open(tmp_path)
    assert types_of(dataset) == {"n": "int16", "v": "float16 [?, 2]", "s": "string?"}
    assert sorted(column(dataset, "n")) == list(range(50))
    assert len(dataset.files()) == 2


def test_a_dict_of_collections_of_arrow_batches_or_beam_rows_makes_splits(tmp_path):
    with pipeline() as p:
        batches = p | "batches" >> beam.Create(
            [pa.record_batch({"n": [1, 2]}), pa.record_batch({"n": [3]})]
        )
        rows = p | "rows" >> beam.Create([4]) | beam.Map(lambda n: beam.Row(n=n))
        _ = {"train": batches, "test": rows} | WriteDataset(tmp_path)
    dataset = shardmill.open(tmp_path)
    assert (sorted(column(dataset, "n")), rows_of(dataset, "test")) == ([1, 2, 3], [{"n": 4}])


def test_an_empty_collection_publishes_nothing(tmp_path):
    with pytest.raises(Exception, match='"train" has no rows'), pipeline() as p:
        _ = p | beam.Create([]) | WriteDataset(tmp_path)
    assert not (tmp_path / "manifest.json").exists()


@pytest.mark.slow
def test_one_graph_that_runs_twice_makes_two_whole_builds(tmp_path):
    def wire(p):
        lines = p | beam.Impulse() | beam.FlatMap(lambda _: (tmp_path / "in").read_text().split())
        _ = lines | beam.Map(lambda line: {"n": int(line)}) | WriteDataset(tmp_path / "out")

    graph, builds = serialized(wire), []
    for text in ("1 2", "1 2 3"):
        (tmp_path / "in").write_text(text)
        run_serialized(graph)
        builds.append(shardmill.open(tmp_path / "out"))
    assert [sorted(column(build, "n")) for build in builds] == [[1, 2], [1, 2, 3]]
    assert [problems_of(build) for build in builds] == [[], []]


@pytest.mark.parametrize("target", ["schema.pbtxt", "build.json", "manifest.json", "the very end"])
@pytest.mark.slow
def test_a_bundle_that_fails_while_publishing_succeeds_when_it_is_retried(
    tmp_path, monkeypatch, target
):
    publish_build, rename, failures = commit.publish_build, os.replace, []

    def failing_once(source, destination):
        if destination.endswith(target) and not failures:
            failures.append(destination)
            raise OSError(5, "Input/output error")
        rename(source, destination)

    def retried(written, tell):
        with contextlib.suppress(OSError):
            publish_build(pickle.loads(pickle.dumps(written)), tell)
            failures.append(shardmill.save({"n": [9]}, tmp_path, split="test"))
        return publish_build(written, tell)

    def only_the_pipelines(written, tell):
        monkeypatch.setattr(commit, "publish_build", publish_build)
        return retried(written, tell)

    monkeypatch.setattr(os, "replace", failing_once)
    monkeypatch.setattr(commit, "publish_build", only_the_pipelines)
    with pipeline() as p:
        _ = p | beam.Create([{"n": 1}]) | WriteDataset(tmp_path)
    dataset = shardmill.open(tmp_path)
    assert len(failures) == 1
    assert dataset.splits == {"train": 1} | ({"test": 1} if target == "the very end" else {})
    assert problems_of(dataset) == []
    assert not list(tmp_path.glob("*/_scratch"))


def test_writing_logs_no_warning(tmp_path, caplog):
    with caplog.at_level(logging.WARNING), pipeline() as p:
        _ = p | beam.Create([{"n": 1}]) | WriteDataset(tmp_path)
    assert [record.getMessage() for record in caplog.records] == []


def test_a_slice_is_read_as_rows_or_as_arrow(tmp_path):
    shardmill.build({"output": {"shards": 3}}, tmp_path, data={"n": np.arange(30), "s": ["a"] * 30})
    with pipeline() as p:
        rows = p | "rows" >> ReadDataset(tmp_path, "train[5:25]")
        assert_that(rows, equal_to([{"n": n, "s": "a"} for n in range(5, 25)]), label="by row")
        tables = p | "tables" >> ReadDataset(tmp_path, features=["n"], arrow=True)
        assert_that(
            tables | beam.FlatMap(lambda t: t.to_pylist()), equal_to([{"n": n} for n in range(30)])
        )
    with pytest.raises(shardmill.ShardmillError, match='no split "test"'):
        ReadDataset(tmp_path, "test")
