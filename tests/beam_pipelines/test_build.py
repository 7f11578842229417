import csv
import json
import os
import socket

import apache_beam as beam
import numpy as np
import pytest
import tensorflow as tf
from apache_beam.runners.portability.fn_api_runner import FnApiRunner
from apache_beam.testing.util import assert_that, equal_to
from google.protobuf import text_format
from tensorflow_metadata.proto.v0 import schema_pb2

import shardmill
from shardmill import ShardmillError
from shardmill.beam_pipelines import BuildDataset
from shardmill.rows import unit_reader as row_flow
from tests.building import build_data, build_file, column, command, new_output, rows_of, shard_bytes

ROWS = 400
TEXT = "id,user,x,word\n" + "".join(
    f"{n},{n % 40},{n * 0.37:.2f},w{n * n % 13}\n" for n in range(ROWS)
)
SPEC = {
    "splits": {"ratios": {"train": 0.7, "test": 0.3}},
    "transforms": {
        "x": [{"impute": "median"}, "z_score"],
        "word": "vocabulary",
        "b": {"from": "x", "steps": [{"bucketize": 5}]},
    },
    "output": {"shards": 3},
}


@pytest.fixture
def medium_pieces(monkeypatch):
    monkeypatch.setattr("shardmill.building.inputs.request.PIECE_BYTES", 1000)


def ids(dataset):
    return {split: column(dataset, "id", split) for split in dataset.splits}


@pytest.mark.slow
def test_the_shard_bytes_do_not_depend_on_the_workers_or_the_exchange(tmp_path, medium_pieces):
    built = [build_file(tmp_path, TEXT, workers=workers, **SPEC) for workers in (1, 2, 5)]
    # As on a cluster: one graph, whose tables go through the runner's shuffle and not through files.
    with beam.Pipeline(FnApiRunner()) as pipeline:
        _ = pipeline | BuildDataset({"source": tmp_path / "data.csv", **SPEC}, tmp_path / "graph")
    built.append(shardmill.open(tmp_path / "graph"))
    assert all(shard_bytes(dataset) == shard_bytes(built[0]) for dataset in built)
    assert sorted(sum(ids(built[0]).values(), [])) == list(range(ROWS))  # noqa: RUF017


@pytest.mark.parametrize(
    "spec",
    [
        {},
        {"source": {"missing": ["w3"]}, "drop": ["user"]},
        {"features": {"word": "bytes", "id": "string"}},
        {"features": {"word": {"dtype": "string", "optional": False}}, "rejects": {"max_rows": 9}},
        {"features": {"x": "int64"}, "rejects": {"max_rows": 400}},
    ],
)
@pytest.mark.slow
def test_cells_kept_from_the_survey_give_what_parsing_again_does(
    tmp_path, medium_pieces, monkeypatch, spec
):
    text, taken, take = TEXT.replace("37.00,w3", "37.00,"), [], row_flow.take_parsed
    assert text != TEXT
    monkeypatch.setattr(
        row_flow,
        "take_parsed",
        lambda unit, plan: taken.append(unit.pieces[0].parsed) or take(unit, plan),
    )
    kept = build_file(tmp_path, text, **spec)
    assert any(taken)
    monkeypatch.setattr(row_flow, "take_parsed", lambda unit, plan: None)
    again = build_file(tmp_path, text, **spec)
    assert shard_bytes(kept) == shard_bytes(again)
    assert kept.statistics("train") == again.statistics("train")
    assert kept._stored.manifest.ledger == again._stored.manifest.ledger


@pytest.mark.slow
def test_another_process_builds_the_same_bytes_and_splits(tmp_path):
    here = build_file(tmp_path, TEXT, **SPEC)
    (tmp_path / "spec.yaml").write_text(json.dumps({"source": "data.csv", **SPEC}))
    done = command(
        "build",
        tmp_path / "spec.yaml",
        "-o",
        tmp_path / "there",
        "--workers",
        1,
        "--runner=DirectRunner",
        env=os.environ | {"PYTHONHASHSEED": "1"},
    )
    assert done.returncode == 0, done.stderr
    assert shard_bytes(shardmill.open(tmp_path / "there")) == shard_bytes(here)
    # Not a line of TensorFlow's or Beam's.
    assert [
        line.split(":")[0] for line in done.stderr.splitlines() if not line.endswith("...")
    ] == ["Reading", "Fitting", "Fitting", "Writing"]


def test_a_local_build_opens_no_socket(tmp_path, monkeypatch):
    def refuse(*args, **kwargs):
        raise AssertionError("the build used the network")

    for target in ("socket.socket.connect", "socket.socket.bind", "grpc.server"):
        monkeypatch.setattr(target, refuse)
    with pytest.raises(AssertionError), socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
    assert build_file(tmp_path, TEXT, workers=2, **SPEC).splits.keys() == {"train", "test"}


def test_the_split_hash_and_the_shuffled_order_never_change(tmp_path):
    text = "id,word,x\n" + "".join(f"{n},{'long word ' * n}{n},{n / 4}\n" for n in range(12))
    dataset = build_file(
        tmp_path, text, splits={"ratios": {"test": 0.25, "train": 0.5, "validation": 0.25}}
    )
    assert ids(dataset) == {
        "train": [4, 10, 1, 5, 9],
        "validation": [2, 3, 7],
        "test": [0, 6, 8, 11],
    }


def test_splits_follow_the_values_and_not_their_order_type_or_format(tmp_path):
    splits = {"ratios": {"train": 0.8, "test": 0.2}}
    first = build_file(tmp_path, TEXT, splits=splits)
    rows = list(csv.DictReader(TEXT.splitlines()))[::-1]
    typed = {"word": [r["word"] for r in rows], "x": np.array([r["x"] for r in rows], "float64")}
    typed |= {name: np.array([r[name] for r in rows], "float32") for name in ("user", "id")}
    second = build_data(tmp_path, typed, splits=splits, output={"seed": 7})
    assert sorted(ids(first)["test"]) == sorted(ids(second)["test"])
    assert 55 < first.splits["test"] < 105


def test_rows_with_one_key_share_a_split(tmp_path):
    dataset = build_file(
        tmp_path, TEXT, splits={"ratios": {"train": 0.5, "test": 0.5}, "key": "user"}
    )
    assert not set(column(dataset, "user")) & set(column(dataset, "user", "test"))


@pytest.mark.slow
def test_train_is_shuffled_across_the_whole_source_and_the_rest_keeps_its_order(
    tmp_path, medium_pieces
):
    found = ids(build_file(tmp_path, TEXT, splits=SPEC["splits"]))
    assert found["test"] == sorted(found["test"])
    assert abs(np.corrcoef(found["train"], np.arange(len(found["train"])))[0, 1]) < 0.2
    reseeded = ids(build_file(tmp_path, TEXT, splits=SPEC["splits"], output={"seed": 1}))
    assert reseeded["train"] != found["train"]
    assert sorted(reseeded["train"]) == sorted(found["train"])
    assert column(build_file(tmp_path, TEXT), "id") == list(range(ROWS))


def test_a_quoted_cell_across_a_work_unit_boundary_is_one_row(tmp_path, small_pieces):
    cell = "a, b\n" * 150
    dataset = build_file(tmp_path, f'n,text\n1,x\n2,"{cell}"\n3,y\n')
    assert rows_of(dataset) == [
        {"n": 1, "text": "x"},
        {"n": 2, "text": cell},
        {"n": 3, "text": "y"},
    ]


@pytest.mark.slow
def test_shards_are_even_never_empty_and_counted_from_the_size(tmp_path, monkeypatch):
    def counts(dataset):
        return [sum(1 for _ in tf.data.TFRecordDataset(path, "GZIP")) for path in dataset.files()]

    assert counts(build_file(tmp_path, TEXT, output={"shards": 3})) == [133, 133, 134]
    assert counts(build_file(tmp_path, "a\n1\n2\n", output={"shards": 8})) == [1, 1]
    (size,) = map(os.path.getsize, build_file(tmp_path, TEXT).files())
    monkeypatch.setattr("shardmill.records.shards.assembly.SHARD_BYTES", size // 4 + 1)
    assert counts(build_file(tmp_path, TEXT)) == [100] * 4


def test_plain_tensorflow_parses_the_shards_with_only_the_schema(tmp_path, data):
    source = data / "penguins" / "penguins_raw.csv"
    dataset = shardmill.build(source, tmp_path / "out")
    with open(f"{dataset.directory}/schema.pbtxt") as file:
        schema = text_format.Parse(file.read(), schema_pb2.Schema())
    dtypes = {schema_pb2.INT: tf.int64, schema_pb2.FLOAT: tf.float32, schema_pb2.BYTES: tf.string}
    spec = {
        f.name: tf.io.FixedLenFeature([], dtypes[f.type])
        if f.HasField("shape")
        else tf.io.RaggedFeature(dtypes[f.type])
        for f in schema.feature
    }
    files = sorted(tf.io.gfile.glob(f"{dataset.directory}/Split-train/*"))
    parsed = tf.io.parse_example(
        next(iter(tf.data.TFRecordDataset(files, "GZIP").batch(1000))), spec
    )
    with open(source) as file:
        expected = list(csv.DictReader(file))
    assert len(expected) == 344
    assert parsed["Stage"].numpy().tolist() == [row["Stage"].encode() for row in expected]
    for name in ("Body Mass (g)", "Delta 15 N (o/oo)"):
        wanted = [
            [] if row[name] == "NA" else [pytest.approx(float(row[name]))] for row in expected
        ]
        assert parsed[name].to_list() == wanted
    exact = tf.io.decode_raw(parsed["Delta 15 N (o/oo)$bytes"].values, tf.float64).numpy().ravel()
    assert exact.tolist() == [
        float(r["Delta 15 N (o/oo)"]) for r in expected if r["Delta 15 N (o/oo)"] != "NA"
    ]


def test_beam_reads_shards_of_many_gzip_members(tmp_path, monkeypatch):
    monkeypatch.setattr("shardmill.records.shards.shard_writer.BLOCK_BYTES", 500)
    dataset = build_file(tmp_path, TEXT, output={"shards": 2})
    assert shard_bytes(dataset)["train"][0].count(b"\x1f\x8b\x08") > 20
    with beam.Pipeline(FnApiRunner()) as pipeline:
        examples = pipeline | beam.io.ReadFromTFRecord(
            f"{dataset.directory}/Split-train/*", beam.coders.ProtoCoder(tf.train.Example)
        )
        assert_that(
            examples | beam.Map(lambda e: e.features.feature["id"].int64_list.value[0]),
            equal_to(range(ROWS)),
        )


def test_names_with_odd_characters_survive_transforms_and_derived_keys(tmp_path):
    values = {
        "a b/c (é)": [1, 3],
        "x": [0.1, 1e300],
        "x$bytes": ["p", "q"],
        "line\nbreak": ["p", "p"],
        "../up": ["u", "v"],
    }
    dataset = build_data(
        tmp_path,
        values,
        transforms={"a b/c (é)": "z_score", "line\nbreak": "vocabulary", "../up": "vocabulary"},
    )
    expected = values | {"a b/c (é)": [-1, 1], "line\nbreak": [0, 0], "../up": [0, 1]}
    assert {name: column(dataset, name) for name in values} == expected
    assert dataset.transform(values)["x"].numpy().tolist() == values["x"]
    assert dataset.vocabulary("../up") == ["u", "v"]


def labelled(tmp_path, test, **spec):
    (tmp_path / "train.csv").write_text("x,y\n1,yes\n2,no\n3,yes\n")
    (tmp_path / "test.csv").write_text(test)
    paths = {split: str(tmp_path / f"{split}.csv") for split in ("train", "test")}
    return shardmill.build(
        {"source": {"path": paths}, "transforms": {"y": "vocabulary"}, "label": "y", **spec},
        new_output(tmp_path),
    )


def test_a_test_file_without_the_label_builds_but_has_no_label_to_give(tmp_path):
    dataset = labelled(tmp_path, "x\n4\n")
    assert rows_of(dataset, "test") == [{"x": 4}]
    assert column(dataset, "y") == [1, 0, 1]
    assert dataset.vocabulary("y") == ["no", "yes"]
    with pytest.raises(ShardmillError, match='"y"'):
        dataset.load("test", label=True)


def test_an_unseen_label_is_a_rejected_row_and_never_a_new_class(tmp_path):
    with pytest.raises(
        ShardmillError,
        match=r'test.csv, line 3, column "y": "yes." is not a label that `train` has',
    ):
        labelled(tmp_path, "x,y\n4,no\n5,yes.\n")
    dataset = labelled(tmp_path, "x,y\n4,no\n5,yes.\n", rejects={"max_rows": 1})
    assert (rows_of(dataset, "test"), dataset.vocabulary("y")) == (
        [{"x": 4, "y": 0}],
        ["no", "yes"],
    )


def test_rejected_rows_are_kept_and_counted_within_the_budget(tmp_path, small_pieces):
    text = "n,m\n" + "".join(
        "oops,1\n" if n % 50 == 7 else "1\n" if n == 100 else f"{n},1\n" for n in range(200)
    )
    dataset = build_file(tmp_path, text, features={"n": "int64"}, rejects={"max_fraction": 0.025})
    with open(tmp_path / os.path.dirname(dataset.directory) / "manifest.json") as file:
        assert json.load(file)["ledger"] == {
            "read": 200,
            "written": 195,
            "rejected": 5,
            "filtered": 0,
            "added": 0,
            "filtered_by": {},
        }
    with open(f"{dataset.directory}/rejects.jsonl") as file:
        rejects = [json.loads(line) for line in file]
    assert [reject["line"] for reject in rejects] == [9, 59, 102, 109, 159]
    assert rejects[0] | {"file": ""} == {
        "file": "",
        "unit": "line",
        "line": 9,
        "column": "n",
        "reason": '"oops" is not an int64',
        "raw": "oops,1",
    }
    with pytest.raises(ShardmillError, match=r"(?s)line 9, column.*line 159.*allows 4 bad rows"):
        build_file(tmp_path, text, features={"n": "int64"}, rejects={"max_rows": 4})


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (
            {"features": {"word": "float32"}},
            r'data.csv, line 2, column "word": "w0" is not a float32',
        ),
        ({"features": {"wrd": "string"}}, 'no column "wrd". Did you mean "word"'),
        ({"transforms": {"wrd": "vocabulary"}}, 'no column "wrd". Did you mean "word"'),
        ({"label": "wrd"}, 'no feature "wrd". Did you mean "word"'),
        ({"drop": ["wrd"]}, 'no feature "wrd". Did you mean "word"'),
        (
            {"splits": {"ratios": {"train": 0.99999, "tiny": 0.00001}}},
            'The split "tiny" got no rows',
        ),
        ({"splits": {"ratios": {"train": 0.5, "../x": 0.5}}}, "can't name a split"),
        ({"output": {"shuffle": ["tran"]}}, 'Did you mean "train"'),
        ({"source": {"path": "nowhere/*.csv"}}, "no file matches this pattern"),
        ({"source": {"path": "nowhere.csv"}}, "there is no such file"),
        ({"source": {"sheet": "A"}}, "means nothing for"),
        ({"preprocessing_fn": "nowhere.py:f"}, "there is no file nowhere.py"),
    ],
)
def test_a_mistake_is_a_short_error_and_publishes_nothing(tmp_path, spec, message):
    with pytest.raises(ShardmillError, match=message) as caught:
        build_file(tmp_path, TEXT, **spec)
    assert "while running" not in str(caught.value)
    assert os.listdir(tmp_path) == ["data.csv"]


def test_a_dropped_column_can_still_be_a_key_or_the_source_of_a_feature(tmp_path):
    dataset = build_file(
        tmp_path,
        TEXT,
        splits={"ratios": {"train": 0.5, "test": 0.5}, "key": ["user"]},
        transforms={"low": {"from": "x", "steps": [{"clip": [0, 1]}]}},
        drop=["user", "x", "word"],
    )
    assert list(dataset.rows()[0]) == ["id", "low"]


def test_beam_options_are_checked(tmp_path):
    (tmp_path / "a.csv").write_text("a\n1\n")
    with pytest.raises(ShardmillError, match='Did you mean "--direct_num_workers"'):
        shardmill.build(tmp_path / "a.csv", tmp_path / "out", beam_args=["--direct_num_worker=2"])
    with pytest.raises(ShardmillError, match="--runner=Nonesuch"):
        shardmill.build(tmp_path / "a.csv", tmp_path / "out", beam_args=["--runner=Nonesuch"])
    options = ["--runner", "DirectRunner", "--direct_num_workers=3", "--job_name=test"]
    assert shardmill.build(tmp_path / "a.csv", tmp_path / "out", beam_args=options).splits == {
        "train": 1
    }


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--dry-run"], "--dry-run: a build has no dry run.*shardmill preview"),
        (["--dry_run"], "no dry run.*shardmill preview"),
        (["--dry_run=true"], "no dry run.*shardmill preview"),
        (["--dry_run=true", "--runner=FlinkRunner"], "no dry run.*shardmill preview"),
        (["--template_location=gs://bucket/t"], "can't hold a build.*BuildDataset"),
        (["--output_executable_path=job.jar"], "can't hold a build"),
    ],
)
def test_a_flag_that_promises_not_to_run_the_job_never_builds(tmp_path, flags, message):
    (tmp_path / "a.csv").write_text("a\n1\n")
    with pytest.raises(ShardmillError, match=message):
        shardmill.build(tmp_path / "a.csv", tmp_path / "out", beam_args=flags)
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_a_dataset_is_a_source_with_its_splits_and_types(tmp_path):
    rows = [{"t": np.ones((n, 2), "uint8"), "m": {"a": n} if n else None} for n in range(3)]
    first = shardmill.save_splits({"train": rows, "test": rows[:1]}, tmp_path / "first")
    second = shardmill.build(tmp_path / "first", tmp_path / "second")
    assert second._stored.manifest.schema == first._stored.manifest.schema
    assert shard_bytes(second) == shard_bytes(first)
