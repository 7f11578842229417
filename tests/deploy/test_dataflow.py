"""All that can be shown of Dataflow without the service."""

import os
import socket
import subprocess
import sys
import zipfile
from importlib.metadata import version
from pathlib import Path

import apache_beam as beam
import pytest
from apache_beam.options.pipeline_options import GoogleCloudOptions, PipelineOptions
from apache_beam.options.pipeline_options_validator import PipelineOptionsValidator
from apache_beam.transforms.environments import EmbeddedPythonEnvironment

import shardmill
from shardmill.beam_pipelines import ApplyTransforms, BuildDataset
from shardmill.beam_pipelines.runners import packaging
from shardmill.beam_pipelines.runners.cluster import Cluster
from shardmill.beam_pipelines.runners.engine import Engine
from shardmill.beam_pipelines.runtime.driver import Driver
from shardmill.beam_pipelines.stages.analyze import AnalyzeFunction
from shardmill.records.files import storage
from tests.building import column
from tests.pipelines import run_serialized
from tests.servers import gcs_server, program

ROOT = Path(__file__).parents[2]
DATAFLOW = ["--runner=DataflowRunner", "--project=some-project", "--region=europe-west1"]


@pytest.mark.parametrize(
    ("source", "output", "args", "message"),
    [
        ("a.csv", "out", DATAFLOW[:1], "Dataflow needs --project and --region"),
        ("a.csv", "out", DATAFLOW[:2], "Dataflow needs --region,"),
        ("a.csv", "out", DATAFLOW, "out is on this machine"),
        ("a.csv", "out", [*DATAFLOW, "--streaming"], "A build is a batch job"),
    ],
)
def test_what_dataflow_needs_is_checked_before_launch(tmp_path, source, output, args, message):
    (tmp_path / source).write_text("x\n1\n")
    with pytest.raises(shardmill.ShardmillError, match=message):
        shardmill.build(tmp_path / source, tmp_path / output, beam_args=args)


@pytest.mark.parametrize(
    ("output", "inputs", "more", "message"),
    [
        ("gs://b/out", ["gs://b/a.csv", "/data/b.csv"], [], "/data/b.csv is on this machine"),
        ("gs://b/out", [], ["--temp_location=/tmp"], "--temp_location must be on gs://"),
        ("s3://b/out", [], [], "Pass --temp_location=gs://"),
        ("gs://b/out", [], ["--staging_location=gs://b/x"], "--staging_location must be on gs://"),
        (
            "gs://b/out",
            ["s3://b/a.csv"],
            [],
            "s3://b/a.csv: Dataflow's workers have no credentials",
        ),
        (
            "gs://b/out",
            [],
            ["--sdk_container_image=apache/beam_python3.9_sdk:2.50.0"],
            "has Python 3.9 and Beam 2.50.0",
        ),
    ],
)
def test_paths_that_workers_cannot_reach_are_refused(output, inputs, more, message):
    with pytest.raises(shardmill.ShardmillError, match=message):
        Engine(None, [*DATAFLOW, *more]).cluster.check(output, inputs)


def test_a_bare_bucket_is_a_location_that_beam_accepts():
    args = [*DATAFLOW, "--temp_location=gs://bucket", "--dry_run=True"]
    with Engine(None, args).cluster.prepared("gs://bucket/scratch") as cluster:
        options = cluster.options().view_as(GoogleCloudOptions)
        validator = PipelineOptionsValidator(options, None)
        assert validator.validate_gcs_path(options, "temp_location") == []
        assert options.temp_location == "gs://bucket/"


@pytest.mark.parametrize(
    ("more", "counts"),
    [([], [4, 4]), (["--max_num_workers=9"], [4, 9]), (["--max_num_workers=2"], [2, 2])],
)
def test_workers_caps_the_machines_unless_beams_own_limit_is_given(more, counts):
    cluster = Engine(4, [*DATAFLOW, *more]).cluster
    assert [cluster.option("num_workers"), cluster.option("max_num_workers")] == counts


def test_the_worker_image_has_every_extra_that_a_job_may_use():
    extras = ",".join(packaging.WORKER_EXTRAS)
    assert f"ARG EXTRAS={extras}\n" in (ROOT / "deploy/dataflow/Dockerfile").read_text()


def test_workers_of_other_versions_are_named():
    assert list(packaging.compared_with(packaging.versions())) == []
    (note,) = packaging.compared_with(packaging.versions() | {"pyarrow": "3.0"})
    assert note.warning and f"pyarrow {version('pyarrow')}, not 3.0" in note.text
    with pytest.raises(shardmill.ShardmillError, match="Shardmill .*, not 0.0"):
        list(packaging.compared_with(packaging.versions() | {"Shardmill": "0.0"}))


@pytest.fixture
def offline(monkeypatch):
    """Even in a dry run, a wrong option can make Beam call the service."""
    connect = socket.socket.connect

    def to_loopback_only(self, address):
        assert isinstance(address, str) or address[0] == "127.0.0.1", address
        return connect(self, address)

    monkeypatch.setattr(socket.socket, "connect", to_loopback_only)


@pytest.mark.dataflow
def test_a_build_translates_as_one_job(tmp_path, monkeypatch, offline):
    """The job is translated by Dataflow's runner, and then that very graph is run here."""
    jobs = []

    def translate_then_run(cluster, pipeline, tell):
        graph = pipeline.to_runner_api(default_environment=EmbeddedPythonEnvironment.default())
        jobs.append(pipeline.run().job)
        run_serialized(graph.SerializeToString())

    monkeypatch.setattr(Cluster, "run", translate_then_run)
    with gcs_server(tmp_path) as (_, bucket):
        storage.write(f"{bucket}/a.csv", b"x,w\n1,a\n1,a\n3,b\n")
        spec = {
            "source": f"{bucket}/a.csv",
            "deduplicate": True,
            "transforms": {"x": "min_max", "w": "vocabulary"},
            "output": {"shuffle": True},
        }
        built = shardmill.build(
            spec, f"{bucket}/out", workers=7, beam_args=[*DATAFLOW, "--dry_run=True"]
        )
        assert sorted(column(built, "x")) == [0, 1]

    (job,) = jobs
    options = job.options.get_all_options()
    assert options["temp_location"].startswith(f"{built.directory}/")
    assert options["num_workers"] == options["max_num_workers"] == 7
    environments = job.proto_pipeline.components.environments.values()
    staged = b" ".join(d.role_payload for e in environments for d in e.dependencies)
    assert f"shardmill-{shardmill.__version__}-py3-none-any.whl".encode() in staged


@pytest.mark.dataflow
def test_a_users_pipeline_translates_with_its_display_data(tmp_path, offline):
    shardmill.save({"x": [1]}, tmp_path / "fitted")
    args = [*DATAFLOW, "--dry_run=True", "--temp_location=gs://bucket/t"]
    pipeline = beam.Pipeline(options=PipelineOptions(args))
    rows = pipeline | beam.Create([{"x": 1}]) | ApplyTransforms(tmp_path / "fitted")
    _ = rows | BuildDataset({"transforms": {"x": "z_score"}}, tmp_path / "out")
    transforms = pipeline.run().job.proto_pipeline.components.transforms.values()
    shown = {t.unique_name: b"".join(d.payload for d in t.display_data) for t in transforms}
    assert str(tmp_path / "out").encode() in shown["BuildDataset/StartBuild/StartOnWorker/Run"]
    assert str(tmp_path / "fitted").encode() in shown["ApplyTransforms/Transform"]


@pytest.mark.dataflow
def test_the_analysis_of_a_preprocessing_fn_translates(tmp_path, monkeypatch):
    """It runs in a process of its own, where a dry run ends once the job is translated."""
    (tmp_path / "a.csv").write_text("x,w\n1,a\n3,b\n")
    (tmp_path / "features.py").write_text(
        "import tensorflow_transform as tft\n"
        "def preprocessing_fn(i):\n"
        "    return {'x': tft.bucketize(i['x'], 2), 'w': tft.compute_and_apply_vocabulary(i['w'])}\n"
    )
    args, run = [*DATAFLOW, "--dry_run=True", "--temp_location=gs://bucket/t"], AnalyzeFunction.run

    def on_dataflow(stage, rows, driver):
        return run(stage, rows, Driver(Engine(None, args), driver.job.scratch, driver.reporter))

    monkeypatch.setattr(AnalyzeFunction, "run", on_dataflow)
    spec = {"source": str(tmp_path / "a.csv"), "preprocessing_fn": str(tmp_path / "features.py")}
    with pytest.raises(shardmill.ShardmillError, match="job translates for Dataflow"):
        shardmill.build(spec, tmp_path / "out")


@pytest.mark.dataflow
def test_the_staged_package_works_in_a_clean_environment_and_can_stage_itself(tmp_path):
    uv, python = [program("uv"), "--quiet"], tmp_path / "env" / "bin" / "python"
    wheel = packaging.write_wheel(str(tmp_path))
    subprocess.run([*uv, "venv", "--python", sys.executable, tmp_path / "env"], check=True)
    install = [*uv, "pip", "install", "--python", python, "-c", ROOT / "constraints.txt", wheel]
    subprocess.run(install, check=True, env=os.environ | {"UV_SYSTEM_CERTS": "1"})
    (tmp_path / "again").mkdir()
    script = (
        "import shardmill\n"
        "from shardmill.beam_pipelines.runners import packaging\n"
        "assert 'site-packages' in shardmill.__file__\n"
        "built = shardmill.build({'transforms': {'x': 'min_max'}}, 'out', data={'x': [2, 4]})\n"
        "assert built.to_numpy()['x'].tolist() == [0, 1]\n"
        "import fastavro, pyiceberg.io.pyarrow, deltalake\n"
        "schema = {'type': 'record', 'name': 'r', 'fields': [{'name': 'x', 'type': 'long'}]}\n"
        "for codec in ('snappy', 'zstandard'):\n"
        "    with open(f'{codec}.avro', 'wb') as file:\n"
        "        fastavro.writer(file, schema, [{'x': 1}], codec)\n"
        "assert shardmill.build('*.avro', 'avro').splits == {'train': 2}\n"
        "packaging.write_wheel('again')\n"
    )
    subprocess.run([python, "-c", script], check=True, cwd=tmp_path)
    first, second = (zipfile.ZipFile(p) for p in (wheel, *(tmp_path / "again").iterdir()))
    assert {n: first.read(n) for n in first.namelist() if "RECORD" not in n} == {
        n: second.read(n) for n in second.namelist() if "RECORD" not in n
    }


def test_the_worker_image_and_the_job_server_have_the_tested_version_of_beam():
    assert (
        f"ARG BEAM={version('apache-beam')}\n" in (ROOT / "deploy/dataflow/Dockerfile").read_text()
    )
    assert f"<beam.version>{version('apache-beam')}<" in (ROOT / "deploy/flink/pom.xml").read_text()
