"""Builds on a real Flink cluster, whose Python workers are processes of their own."""

import contextlib
import io
import json
import os
import re
import sqlite3
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import apache_beam as beam
import numpy as np
import psutil
import pytest
from apache_beam.options.pipeline_options import PipelineOptions
from deltalake import write_deltalake

import shardmill
from deploy.flink import cluster as flink
from shardmill.beam_pipelines import ApplyTransforms, BuildDataset
from shardmill.beam_pipelines.api import build_if_changed
from shardmill.beam_pipelines.delete import delete
from shardmill.beam_pipelines.runners.flink import job_server
from shardmill.building.incremental.previous_build import Mode
from shardmill.building.inputs.request import read_spec
from shardmill.cli.progress import reporter_for
from shardmill.records.files import storage
from tests.building import column, rows_of
from tests.events.logs import events, history
from tests.hooks import project
from tests.pipelines import counters
from tests.rows.test_tokenizing import tiny
from tests.servers import program, s3_server

pytestmark = pytest.mark.flink
TABLE = "id,x,word\n" + "".join(f"{n},{n % 17 or ''},w{n * n % 11}\n" for n in range(600))


@pytest.fixture(scope="module")
def bucket(tmp_path_factory):
    with s3_server(tmp_path_factory.mktemp("s3")) as (_, url):
        yield url


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, bucket):
    program("java"), program("mvn")
    with contextlib.ExitStack() as running:
        with pytest.MonkeyPatch.context() as settings:
            settings.setenv("ON_THE_CLUSTER", "yes")
            cluster = running.enter_context(flink.running(tmp_path_factory.mktemp("flink")))
        yield cluster


@pytest.fixture
def several_units(monkeypatch):
    monkeypatch.setattr("shardmill.building.inputs.request.PIECE_BYTES", 1500)


def contents(dataset):
    return {split: [*map(storage.read, dataset.files(split))] for split in dataset.splits}


def jobs_of(cluster):
    return len(cluster.ask("jobs/overview")["jobs"])


def test_built_in_steps_are_one_job_that_shows_its_rows_and_gives_the_bytes_of_a_local_build(
    cluster, bucket, tmp_path, several_units
):
    storage.write(f"{bucket}/table.csv", TABLE.encode())
    spec = {
        "source": f"{bucket}/table.csv",
        "splits": {"ratios": {"train": 0.8, "test": 0.2}},
        "transforms": {"x": [{"impute": 0}, "log1p", "z_score"], "word": "vocabulary"},
        "output": {"shards": 3},
    }
    local = shardmill.build(spec, tmp_path)
    before, log = jobs_of(cluster), io.StringIO()
    args = [*cluster.beam_args, "--max_bundle_size=77"]
    options = {"beam_args": args, "reporter": reporter_for(log, quiet=False)}
    build_if_changed(read_spec(spec, None), f"{bucket}/table", Mode.REPLACE, **options)
    built = shardmill.open(f"{bucket}/table")

    assert contents(built) == contents(local)
    assert built.statistics("train") == local.statistics("train")
    assert jobs_of(cluster) - before == 1
    newest = max(cluster.ask("jobs/overview")["jobs"], key=lambda job: job["start-time"])
    assert '"77"' in json.dumps(cluster.ask(f"jobs/{newest['jid']}/config"))
    ended = re.findall(r"^(\w+): (\d+) rows in [^\n]*[^.]\n", log.getvalue(), re.MULTILINE)
    assert ended == [
        ("Reading", "600"),
        ("Fitting", str(local.splits["train"])),
        ("Writing", "600"),
    ]
    alive = (p for p in psutil.Process().children() if p.status() != psutil.STATUS_ZOMBIE)
    assert not [p for p in alive if str(cluster.jar) in p.cmdline()]


def test_text_is_tokenized_and_packed_into_the_bytes_of_a_local_build(
    cluster, tmp_path, several_units
):
    lines = (json.dumps({"text": "a b c "[: n % 7] * (n % 5)}) + "\n" for n in range(600))
    (tmp_path / "texts.jsonl").write_text("".join(lines))
    spec = {
        "source": str(tmp_path / "texts.jsonl"),
        "map": {"tokenizer": tiny(tmp_path / "tokenizer.json")},
        "pack": {"features": ["ids"], "length": 16, "separator": 9},
        "output": {"shuffle": True, "shards": 2, "block_size": "1KiB"},
    }
    built = shardmill.build(spec, tmp_path / "out", beam_args=cluster.beam_args)

    assert contents(built) == contents(shardmill.build(spec, tmp_path / "local"))
    assert (built.to_numpy()["ids"] == 9).sum() == 600


def test_user_code_runs_on_workers_that_cannot_import_it(cluster, tmp_path):
    (code := tmp_path / "code").mkdir()
    (code / "sibling_of_features.py").write_text(
        "import os\nimport apache_beam as beam\n"
        f"assert not os.environ.get('ON_THE_CLUSTER') or not __file__.startswith({str(code)!r})\n"
        "LIMIT = 500\n"
        "def largest(batch):\n    return batch[0].max()\n"
        "class Largest(beam.PTransform):\n"
        "    def expand(self, batches):\n"
        "        return (batches | beam.Map(largest) | beam.CombineGlobally(max),)\n"
    )
    (code / "features.py").write_text(
        "import tensorflow as tf\nimport tensorflow_transform as tft\n"
        "from sibling_of_features import Largest\n"
        "def preprocessing_fn(inputs):\n"
        "    ids = inputs['id']\n"
        "    (top,) = tft.experimental.ptransform_analyzer([ids], Largest(), [tf.int64], [[]])\n"
        "    word = tft.compute_and_apply_vocabulary(inputs['word'])\n"
        "    return {'id': ids, 'rest': top - ids, 'word': word}\n"
    )
    (code / "rules.py").write_text(
        "from sibling_of_features import LIMIT\ndef keep(row):\n    return row['id'] < LIMIT\n"
    )
    (tmp_path / "table.csv").write_text(TABLE)
    spec = {
        "source": str(tmp_path / "table.csv"),
        "filter": f"{code}/rules.py:keep",
        "preprocessing_fn": f"{code}/features.py:preprocessing_fn",
    }
    built = shardmill.build(spec, tmp_path / "out", beam_args=cluster.beam_args)

    assert column(built, "rest") == list(range(499, -1, -1))
    (name,) = built._stored.manifest.transform["vocabularies"]
    words = built.vocabulary(name)
    assert [words[id_] for id_ in column(built, "word")] == [f"w{n * n % 11}" for n in range(500)]


def test_a_format_a_map_and_a_step_run_on_workers_that_lack_their_folder(cluster, tmp_path):
    spec = project(tmp_path, with_step=True)
    absent = f"assert not __file__.startswith({str(spec.parent)!r})"
    for name in ("hooks.py", "steps.py", "parts_of_hooks/late.py"):
        with open(spec.parent / name, "a") as file:
            file.write(f"\nimport os\nif os.environ.get('ON_THE_CLUSTER'):\n    {absent}\n")
    local = shardmill.build(spec, tmp_path / "local", workers=1)
    (tmp_path / "made").write_text("")
    before = jobs_of(cluster)
    built = shardmill.build(spec, tmp_path / "out", beam_args=cluster.beam_args)

    assert contents(built) == contents(local)
    assert jobs_of(cluster) - before == 1
    made = (tmp_path / "made").read_text().split()
    assert made and len(made) == len(set(made)) and str(os.getpid()) not in made


def test_a_users_pipeline_builds_and_applies_with_every_operation(cluster, tmp_path, several_units):
    (tmp_path / "table.csv").write_text(TABLE)
    (tmp_path / "words.csv").write_text("word,size\n" + "".join(f"w{n},{n}\n" for n in range(11)))
    spec = {
        "source": str(tmp_path / "table.csv"),
        "join": {"path": str(tmp_path / "words.csv"), "key": "word"},
        "map": lambda table: {"size": table["size"].to_numpy() * 2},
        "filter": lambda row: row["id"] != 7,
        "deduplicate": ["x", "word"],
        "splits": {"ratios": {"train": 0.8, "test": 0.2}, "stratify": "word"},
        "transforms": {"size": "min_max"},
    }
    local = shardmill.build(spec, tmp_path / "local")
    with job_server(PipelineOptions(cluster.beam_args)) as endpoint:  # Beam's own would stay on.
        with beam.Pipeline(options=PipelineOptions(cluster.beam_args, **endpoint)) as pipeline:
            _ = pipeline | "files" >> BuildDataset(spec, tmp_path / "files")
            raw = pipeline | beam.Create([{"size": n} for n in range(10)])
            _ = (
                raw
                | ApplyTransforms(local.directory)
                | "rows" >> BuildDataset({}, tmp_path / "rows")
            )
        counted = counters(pipeline.result)

    assert contents(shardmill.open(tmp_path / "files")) == contents(local)
    sizes = sorted(column(shardmill.open(tmp_path / "rows"), "size"))
    assert sizes == local.transform({"size": list(range(10))})["size"].numpy().tolist()
    assert (counted["rows_read"], counted["rows_transformed"]) == (610, 10)


def test_a_bad_row_is_reported_as_it_is_locally(cluster, tmp_path):
    (tmp_path / "bad.csv").write_text('a,b\n1,"open\n')
    with pytest.raises(shardmill.ShardmillError, match=r"bad.csv, line 2: a quote opens here"):
        shardmill.build(tmp_path / "bad.csv", tmp_path / "out", beam_args=cluster.beam_args)
    assert not (tmp_path / "out").exists()


def test_an_interrupt_during_the_analysis_cancels_its_job_and_waits(cluster, tmp_path):
    (tmp_path / "features.py").write_text(
        "import pathlib, time\nimport apache_beam as beam\nimport tensorflow as tf\n"
        "import tensorflow_transform as tft\n"
        f"def wait(batch):\n    pathlib.Path({str(tmp_path / 'begun')!r}).touch()\n    time.sleep(20)\n"
        "class Slow(beam.PTransform):\n"
        "    def expand(self, batches):\n        return (batches | beam.Map(wait),)\n"
        "def preprocessing_fn(inputs):\n"
        "    (n,) = tft.experimental.ptransform_analyzer([inputs['id']], Slow(), [tf.int64], [[]])\n"
        "    return {'id': inputs['id'] + n}\n"
    )
    (tmp_path / "table.csv").write_text(TABLE)
    (tmp_path / "spec.yaml").write_text("source: table.csv\npreprocessing_fn: features.py\n")
    command = [sys.executable, "-m", "shardmill", "build", "spec.yaml", "-o", "out"]
    with subprocess.Popen([*command, *cluster.beam_args], cwd=tmp_path) as build:
        while not (tmp_path / "begun").exists():
            assert build.poll() is None
            time.sleep(0.1)
        (job,) = (j for j in cluster.ask("jobs/overview")["jobs"] if j["state"] == "RUNNING")
        build.terminate()

    assert build.returncode == 1
    assert cluster.ask(f"jobs/{job['jid']}")["state"] == "CANCELED"
    assert not (tmp_path / "out").exists()


def test_an_option_that_the_job_server_lacks_too_is_refused(cluster, tmp_path):
    (tmp_path / "table.csv").write_text(TABLE)
    args = [*cluster.beam_args, "--max_bundel_size=5"]
    with pytest.raises(shardmill.ShardmillError, match='Did you mean "--max_bundle_size"'):
        shardmill.build(tmp_path / "table.csv", tmp_path / "out", beam_args=args)


def test_each_row_is_there_once_after_a_task_manager_is_killed(cluster, tmp_path, several_units):
    """The last of the tests on this cluster, which it leaves with one TaskManager."""
    (tmp_path / "table.csv").write_text("id\n" + "".join(f"{n}\n" for n in range(30_000)))
    spec = {"source": str(tmp_path / "table.csv"), "output": {"shuffle": True, "shards": 4}}
    with ThreadPoolExecutor() as pool:
        building = pool.submit(shardmill.build, spec, tmp_path / "out", beam_args=cluster.beam_args)
        while not list(tmp_path.glob("out/*/_scratch/run.*")):
            assert not building.done(), building.result()
            time.sleep(0.01)
        (job,) = (j for j in cluster.ask("jobs/overview")["jobs"] if j["state"] == "RUNNING")
        busy = next(p for p in cluster.task_managers if psutil.Process(p.pid).children())
        os.killpg(busy.pid, 9)
        built = building.result()

    assert cluster.ask(f"jobs/{job['jid']}/exceptions")["exceptionHistory"]["entries"]
    assert cluster.ask("overview")["taskmanagers"] == 1
    assert np.array_equal(np.sort(built.to_numpy()["id"]), np.arange(30_000))
    assert contents(built) == contents(shardmill.build(spec, tmp_path / "local"))


def test_the_script_starts_a_cluster_builds_images_and_stops_it_all(data, tmp_path):
    program("java"), program("mvn")
    spec = {
        "source": str(data / "grocery_images"),
        "transforms": {"image": {"decode_image": {"size": [24, 24]}}, "label": "vocabulary"},
        "label": "label",
    }
    (tmp_path / "spec.yaml").write_text(json.dumps(spec))
    command = [sys.executable, flink.__file__, tmp_path / "spec.yaml", "--output", tmp_path / "out"]
    with subprocess.Popen([*command, "--json"], stdout=subprocess.PIPE) as script:
        started, hosts = set(), set()
        while script.poll() is None:
            with contextlib.suppress(psutil.Error):
                started |= (alive := set(psutil.Process(script.pid).children(recursive=True)))
                # Beam's Java code opens its own ports on every interface, and has no setting for it.
                for process in alive:
                    if not re.search("TaskManagerRunner|java .*-jar", " ".join(process.cmdline())):
                        listening = [c for c in process.net_connections() if c.status == "LISTEN"]
                        hosts |= {c.laddr.ip.removeprefix("::ffff:") for c in listening}
            time.sleep(1)
        result = json.load(script.stdout)

    assert result["origin"]["runner"] == "FlinkRunner"
    built, local = shardmill.open(tmp_path / "out"), shardmill.build(spec, tmp_path / "local")
    assert len(rows_of(built)) == 49
    assert contents(built) == contents(local)
    assert len(started) >= 7
    assert hosts == {"127.0.0.1"}
    assert not [p for p in psutil.wait_procs(started, 10)[1] if p.status() != "zombie"]


def test_a_replaced_partition_new_tokens_and_a_deletion_give_the_bytes_of_local_ones(
    cluster, bucket, tmp_path, several_units
):
    def write(name, ids, prefix):
        lines = (f"{n},{n * n % 23},{prefix}{n % 9}\n" for n in ids)
        storage.write(f"{bucket}/days/{name}.csv", "".join(["id,day,word\n", *lines]).encode())

    spec = {
        "source": f"{bucket}/days",
        "partition": {"by": "day", "retain": 10},
        "splits": {"ratios": {"train": 0.8, "test": 0.2}},
        "transforms": {"word": {"vocabulary": {"grow": 20}}},
    }
    places = {str(tmp_path): [], f"{bucket}/by-day": cluster.beam_args}
    write("a", range(400), "old"), write("b", range(400, 500), "old")
    for out in places:
        shardmill.build(spec, out)
    write("b", range(500, 900), "new")
    for out, args in places.items():
        shardmill.build(spec, out, append=True, replace=True, beam_args=args)
        assert delete(out, "word == 'new3' and day > 8", None, beam_args=args).rows
    local, built = map(shardmill.open, places)

    assert contents(built) == contents(local)
    assert (built.partitions, built.statistics()) == (local.partitions, local.statistics())
    assert built.vocabulary("word") == local.vocabulary("word")
    assert len(built.vocabulary("word")) == 18


@pytest.mark.filterwarnings("ignore::shardmill.ShardmillWarning")
def test_features_from_events_give_the_bytes_of_local_ones_in_an_append_too(
    cluster, tmp_path, several_units
):
    table = events(2, 240, days=3).drop_null()
    side = table.select(["user", "ts", "quantity"]).rename_columns(["user", "since", "level"])
    write_deltalake(str(tmp_path / "side"), side)
    spec = {
        "source": {
            "sql": "select * from events where day = ?",
            "parameters": ["${day}"],
            "connection": f"sqlite:///{tmp_path}/a.db",
        },
        "features": {"ts": "timestamp[ms, UTC]"},
        "join": {
            "path": str(tmp_path / "side"),
            "key": "user",
            "as_of": {"time": "ts", "side_time": "since"},
        },
        "history": history(),
        "sample": {"fraction": 0.7, "weight": "w"},
    }
    chains = {
        "ratio": {"compute": "price / usual"},
        "rate": {"from": "item", "steps": {"target_encode": "price"}},
    }
    with contextlib.closing(sqlite3.connect(tmp_path / "a.db")) as database:
        table.to_pandas().to_sql("events", database, index=False)

    def built(name, days, args, **more):
        for day in days:
            options = {"variables": {"day": day}, "append": True, "beam_args": args}
            dataset = shardmill.build(spec | more, tmp_path / f"{name}{bool(args)}", **options)
        return contents(dataset)

    for case in (("rows", (0, 1), {"transforms": chains}), ("groups", (0,), {"group": "user"})):
        assert built(*case[:2], cluster.beam_args, **case[2]) == built(*case[:2], None, **case[2])
