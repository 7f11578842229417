"""What a build needs on Flink: a job server, and some answers from the cluster itself."""

import contextlib
import os
import shutil
import time
import urllib.parse
from collections.abc import Iterator
from typing import Any

import apache_beam as beam
import requests
from apache_beam.options.pipeline_options import (
    FlinkRunnerOptions,
    JobServerOptions,
    PipelineOptions,
    PortableOptions,
)
from apache_beam.pipeline import PipelineVisitor
from apache_beam.runners.portability.flink_runner import FlinkJarJobServer, FlinkRunner
from apache_beam.utils.subprocess_server import pick_port

from shardmill.records.files import storage
from shardmill.schemas.errors import ShardmillError, UsageError
from shardmill.sources.format import Note

MOST_PATHS = 10**9
_ENDED = ("FINISHED", "CANCELED", "FAILED", "SUSPENDED")
_ANSWER_SECONDS, _POLL_SECONDS = 10, 0.5


@contextlib.contextmanager
def job_server(options: PipelineOptions) -> Iterator[dict[str, Any]]:
    """Yields the options that send jobs to it. It ends with the block, as Beam's own wouldn't."""
    flink, server_options = options.view_as(FlinkRunnerOptions), options.view_as(JobServerOptions)
    jar = flink.flink_job_server_jar
    if jar and "://" not in jar and not os.path.isfile(jar):
        raise UsageError(f"--flink_job_server_jar: there is no file {storage.shown(jar)}.")
    if not shutil.which(server_options.job_server_java_launcher):
        raise UsageError("Flink's job server needs Java. Install version 11 or 17.")
    flink.flink_master = FlinkRunner.add_http_scheme(flink.flink_master)
    server_options.job_port = port = server_options.job_port or pick_port(None)[0]
    server = FlinkJarJobServer(options)
    try:
        try:
            server.start()
        except (RuntimeError, OSError) as error:
            raise ShardmillError(
                f"Flink's job server didn't start: {str(error).strip()[:300]}\n"
                "Pass --flink_job_server_jar, with a jar of the same version as Beam for Python."
            ) from error
        yield {"job_endpoint": f"localhost:{port}", "flink_master": flink.flink_master}
    finally:
        with contextlib.suppress(AttributeError):  # It never began.
            server.stop()


def fitted_to_cluster(options: PipelineOptions, *, stages_files: bool) -> dict[str, Any]:
    """Options that give each slot a Python process. By default a whole TaskManager shares one."""
    try:
        managers = _ask(options, "GET", "taskmanagers")["taskmanagers"]
    except (OSError, KeyError):
        return {}
    hosts = {urllib.parse.urlsplit(manager["path"]).hostname for manager in managers}
    if stages_files and len(hosts) > 1 and not options.view_as(JobServerOptions).artifacts_dir:
        kind = options.view_as(PortableOptions).environment_type or "DOCKER"
        raise UsageError(
            f"With {kind} workers, each TaskManager reads staged files from its own disk, and this "
            f"cluster has {len(hosts)} hosts. Pass --artifacts_dir with a folder that they all "
            "mount, or use --environment_type=PROCESS."
        )
    slots = max((manager["slotsNumber"] for manager in managers), default=1)
    parallelism = options.view_as(FlinkRunnerOptions).parallelism
    return {"sdk_worker_parallelism": min(slots, parallelism) if parallelism > 0 else slots}


class _PathCounter(PipelineVisitor):
    def __init__(self) -> None:
        self.reaching: dict[beam.PCollection, int] = {}

    def visit_transform(self, node: Any) -> None:
        inputs = [*node.inputs, *(side.pvalue for side in node.side_inputs)]
        paths = sum(self.reaching.get(given, 1) for given in inputs)
        self.reaching |= dict.fromkeys(node.outputs.values(), paths)


def paths_through(pipeline: beam.Pipeline) -> int:
    """The most ways from the pipeline's beginning to one PCollection. Flink 1 walks them all."""
    pipeline.visit(counter := _PathCounter())
    return max(counter.reaching.values())


def notes_on(pipeline: beam.Pipeline) -> Iterator[Note]:
    if paths_through(pipeline) > MOST_PATHS:
        yield Note(
            "this spec has so many joins, maps and fitted steps that Flink 1 may take very long to "
            "plan its job. Divide it into two builds, the second with the first as its source",
            warning=True,
        )


def cancel_jobs(options: PipelineOptions, prefix: str, seconds: float) -> None:
    """Cancels the jobs whose names begin so, and waits. Beam's `cancel` only stops watching one."""
    deadline, quiet_rounds = time.monotonic() + seconds, 0
    with contextlib.suppress(OSError, KeyError):
        # A job that was being submitted just now shows up a moment later.
        while quiet_rounds < 2 and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
            jobs = _ask(options, "GET", "jobs/overview")["jobs"]
            own = [j for j in jobs if j["name"].startswith(prefix) and j["state"] not in _ENDED]
            for job in own:
                _ask(options, "PATCH", f"jobs/{job['jid']}?mode=cancel")
            quiet_rounds = 0 if own else quiet_rounds + 1


def _ask(options: PipelineOptions, method: str, path: str) -> Any:
    """An answer of Flink's REST interface. All errors of `requests` are OSErrors."""
    master = FlinkRunner.add_http_scheme(options.view_as(FlinkRunnerOptions).flink_master)
    if "://" not in master:
        raise ConnectionError("the job server runs a cluster of its own")
    return requests.request(method, f"{master}/{path}", timeout=_ANSWER_SECONDS).json()
