"""Any runner whose workers may be other machines: its options, and a job's launch and end."""

import contextlib
import re
import secrets
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import apache_beam as beam
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.runners.runner import PipelineState, create_runner

from shardmill.beam_pipelines.runners import dataflow, flink, packaging
from shardmill.beam_pipelines.runners.flags import NO_DRY_RUN, check_flags, options_at
from shardmill.schemas.errors import ShardmillError, UsageError
from shardmill.sources.format import Note

# These start workers from an environment that is already there, and install nothing.
_PREPARED = {"LOOPBACK", "PROCESS", "EXTERNAL"}
# Flink would otherwise start Python again, and import TensorFlow again, for every stage of a job.
_KEEP_WORKERS_MILLIS = 120_000
_CANCEL_SECONDS = 300
_CAUSE = re.compile(r"[\w.]*(?:Error|Exception)\b: .*")


@dataclass(frozen=True)
class Cluster:
    """A runner and its options.

    Attributes:
      kind: The runner's name in lower case, without "runner".
      added: The options that Shardmill sets, which override the user's `args`.
    """

    kind: str
    args: Sequence[str]
    added: dict[str, Any] = field(default_factory=dict)

    @staticmethod
    def named(runner: str, kind: str, args: Sequence[str], workers: int | None) -> "Cluster":
        try:
            create_runner(runner)
        except (ValueError, ImportError) as error:
            raise UsageError(f"--runner={runner}: {str(error).split('. ')[0]}.") from None
        cluster = Cluster(kind, tuple(args))
        if not workers:
            return cluster
        if kind != "dataflow":
            return replace(cluster, added={"parallelism": workers})
        # Dataflow only begins with `num_workers`, and by default scales far beyond it.
        most = cluster.option("max_num_workers") or workers
        return replace(cluster, added={"num_workers": min(workers, most), "max_num_workers": most})

    def options(self, **more: Any) -> PipelineOptions:
        return PipelineOptions(list(self.args), **self.added | more)

    def option(self, name: str) -> Any:
        return self.options().get_all_options().get(name)

    def check(self, output: str, inputs: Iterable[str]) -> None:
        if self.option("streaming"):
            raise UsageError("A build is a batch job. Leave out --streaming.")
        if self.kind == "dataflow":
            dataflow.check(self.options(), output, inputs)

    @contextlib.contextmanager
    def prepared(self, scratch: str) -> Iterator["Cluster"]:
        """Yields this cluster with the package for its workers, and for Flink a job server."""
        given, added = self.options().get_all_options(), dict(self.added)
        added["job_name"] = f"{given['job_name'] or 'shardmill'}-{secrets.token_hex(3)}"
        stages_files = given["environment_type"] not in _PREPARED
        with contextlib.ExitStack() as held:
            if stages_files:
                folder = held.enter_context(tempfile.TemporaryDirectory(prefix="shardmill-"))
                wheel = packaging.write_wheel(folder)
                added["extra_packages"] = [*(given["extra_packages"] or ()), wheel]
            if self.kind == "dataflow":
                added |= dataflow.defaults(self.options(), scratch)
            else:
                kept = int(given["environment_cache_millis"]) or _KEEP_WORKERS_MILLIS
                added["environment_cache_millis"] = kept
            if self.kind == "flink":
                has_server = given["job_endpoint"] or given["flink_submit_uber_jar"]
                fitted = flink.fitted_to_cluster(
                    self.options(), stages_files=stages_files and not has_server
                )
                if not any(arg.startswith("--sdk_worker_parallelism") for arg in self.args):
                    added |= fitted
                held.enter_context(self._leaving_no_flink_job(added["job_name"]))
                if not has_server:
                    added |= held.enter_context(flink.job_server(self.options()))
            endpoint = added.get("job_endpoint") or given["job_endpoint"]
            if endpoint == "embed":
                check_flags(self.args, ())
            elif endpoint:
                check_flags(self.args, options_at(endpoint, given["job_server_timeout"]))
            yield replace(self, added=added)

    @contextlib.contextmanager
    def _leaving_no_flink_job(self, prefix: str) -> Iterator[None]:
        try:
            yield
        except BaseException:
            flink.cancel_jobs(self.options(), prefix, _CANCEL_SECONDS)
            raise

    def pipeline(self) -> beam.Pipeline:
        name = f"{self.option('job_name') or 'shardmill'}-{secrets.token_hex(2)}"
        try:
            return beam.Pipeline(options=self.options(job_name=name))
        except ValueError as error:
            raise UsageError(" ".join(str(error).split())) from None

    def run(self, pipeline: beam.Pipeline, tell: Callable[[Note], None]) -> None:
        """Launches a job and waits for it. If the wait is broken off, the job is cancelled."""
        result = None
        for note in flink.notes_on(pipeline) if self.kind == "flink" else ():
            tell(note)
        try:
            with dataflow.warnings_told(tell):
                result = pipeline.run()
                if self.kind == "dataflow" and self.option("dry_run"):
                    result = None
                    raise UsageError(
                        "--dry_run: this job translates for Dataflow. Nothing was built. "
                        f"{NO_DRY_RUN}"
                    )
                if self.kind == "dataflow":
                    tell(Note(dataflow.announcement(self.options(), result.job_id())))
                state = result.wait_until_finish()
            if state not in (None, "DONE"):
                raise RuntimeError(f"it ended as {state}")
        except BaseException as error:
            # On Flink, `prepared` sees to it.
            if result is not None and not _cancelled(result) and self.kind != "flink":
                tell(Note("the job may still be running. Cancel it on the cluster", warning=True))
            if isinstance(error, ShardmillError) or not isinstance(error, Exception):
                raise
            raise self._failure(error) from error

    def _failure(self, error: Exception) -> ShardmillError:
        causes = _CAUSE.findall(str(error)) or [f"{type(error).__name__}: {error}"]
        cause = causes[-1].strip()[:600]
        advice = (
            "The cluster's logs say more. Check that its workers have Shardmill, and can reach the "
            "source and the output."
        )
        if self.kind == "flink" and "java.lang.StackOverflowError" in str(error):
            cause = "java.lang.StackOverflowError"
            advice = (
                "The job's graph is too long for the JobManager's stack. Set "
                "`env.java.opts.jobmanager: -Xss16m` in Flink's configuration, and restart it."
            )
        return ShardmillError(
            f"The job failed on {self.kind.title()}, so nothing was published: {cause}\n{advice}"
        )


def _cancelled(result: Any) -> bool:
    """Waits until the job has ended, since its workers write to a folder that is to go."""
    deadline = time.monotonic() + _CANCEL_SECONDS
    with contextlib.suppress(Exception):
        if not PipelineState.is_terminal(result.state):
            result.cancel()
        while not PipelineState.is_terminal(result.state):
            if time.monotonic() > deadline:
                return False
            time.sleep(1)
        return True
    return False
