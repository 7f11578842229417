"""Runs Beam jobs on an engine, and turns their events into progress, a result or an error."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import apache_beam as beam

from shardmill.beam_pipelines.runners import beam_internals, local, packaging
from shardmill.beam_pipelines.runners.engine import Engine
from shardmill.beam_pipelines.runners.processes import Pool, can_fork
from shardmill.beam_pipelines.runners.progress import Progress, Reporter
from shardmill.beam_pipelines.runtime.job import Job, Session
from shardmill.beam_pipelines.runtime.mailbox import Inbox
from shardmill.beam_pipelines.runtime.tasks import ForEach
from shardmill.building.tasks.events import Delivered
from shardmill.records.files.sharing import Shared
from shardmill.schemas.errors import ShardmillError

# Beam deals work out in advance. Spare threads let a worker process that is free take more.
_SPARE_THREADS = 2


class Driver:
    """The process that runs one build's jobs and waits for them. Use it in a `with` block."""

    def __init__(
        self,
        engine: Engine,
        scratch: str,
        reporter: Reporter,
        *,
        is_small: bool = False,
        levels: int = 1,
    ) -> None:
        """With `is_small` there is one local worker, as starting more would cost more time."""
        self.engine, self.reporter, self._progress = engine, reporter, Progress(reporter)
        self._workers = 1 if is_small else engine.local_workers
        is_local = engine.cluster is None
        in_process = is_local and not local.has_own_processes(engine.args)
        self.job = Job(scratch, is_local, in_process, is_local and self._workers == 1, levels)
        self._pool: Pool | None = None

    def __enter__(self) -> "Driver":
        return self

    def __exit__(self, *error: object) -> None:
        self._stop_processes()
        self._progress.break_off()

    def start_workers(self, *, may_spawn: bool) -> None:
        """Starts worker processes for the tasks of later jobs, if there are several workers.

        They are forks of this process where it can fork. Otherwise they are new interpreters with
        `may_spawn`, and without it tasks stay in threads. `may_spawn` is for a user's code, so it
        also gives a lone worker a fork: a library that exits there then can't end the driver.
        """
        self._stop_processes()
        if self.job.in_driver_process and (self._workers > 1 or may_spawn):
            if can_fork():
                self._pool = Pool(self._workers, self.job.scratch, forked=True)
            elif may_spawn and self._workers > 1:
                self.spawn_workers()

    @property
    def has_processes(self) -> bool:
        return self._pool is not None

    def spawn_workers(self) -> None:
        """Starts new interpreters as the worker processes for the tasks of later jobs."""
        self._stop_processes()
        if self.job.in_driver_process:
            self._pool = Pool(self._workers, self.job.scratch, forked=False, is_lean=True)

    def given(self, pipeline: beam.Pipeline, value: Any) -> beam.PCollection:
        """A PCollection of one value. It goes by file, as a cluster caps the size of a graph."""
        shared = Shared(value, self.job.scratch)
        own = packaging.versions() if self.engine.cluster else None
        return pipeline | beam.Impulse() | ForEach(self.job, _given, shared, own, in_driver=True)

    def apply(self, value: Any, *stages: beam.PTransform) -> Any:
        """Runs stages on a value as one job. Each stage takes one element and gives one."""

        def wire(pipeline: beam.Pipeline) -> None:
            element = self.given(pipeline, value)
            for stage in stages:
                element |= stage
            _ = element | ForEach(self.job, _deliver, in_driver=True)

        if (delivered := self.run(wire)) is None:
            raise ShardmillError(
                "The runner ended the job without a result, so nothing was published. "
                "Run the build again."
            )
        return delivered.value

    def run(self, wire: Callable[[beam.Pipeline], None]) -> Delivered | None:
        """Runs the pipeline that `wire` puts together. No local worker is at work afterwards."""
        session = Session(self.job.scratch, self._progress, self._pool)
        try:
            with beam_internals.settings_kept(), self._listening(session):
                self._launch(wire, session)
        except BaseException as error:
            session.stop()
            # A lone worker is the driver's own thread, where Beam wraps an interrupt.
            if isinstance(error, RuntimeError) and str(error).startswith("KeyboardInterrupt"):
                raise KeyboardInterrupt from None
            if isinstance(error, Exception) and session.failed:
                raise session.failed.error() from None
            if not isinstance(error, Exception) or session.error is None:
                raise
        try:
            if session.error:
                raise session.error from None
            return session.delivered
        finally:
            session.error = None  # Its traceback holds this frame, and with it the session.

    def _launch(self, wire: Callable[[beam.Pipeline], None], session: Session) -> None:
        beam_internals.forget_dead_threads()
        if cluster := self.engine.cluster:
            pipeline = cluster.pipeline()
        else:
            spare = _SPARE_THREADS if self._pool and self._workers > 1 else 0
            pipeline = beam_internals.in_process_pipeline(self.engine.args, self._workers + spare)
        try:
            wire(pipeline)
            if cluster:
                cluster.run(pipeline, session.tell)
            else:
                pipeline.run().wait_until_finish()
        finally:
            beam_internals.remove_temporary_folder(pipeline)

    @functools.cached_property
    def _inbox(self) -> Inbox:
        return Inbox(self.job.mailbox, self.job.seal)

    @contextlib.contextmanager
    def _listening(self, session: Session) -> Iterator[None]:
        if self.job.in_driver_process:
            with self.job.served_by(session):
                yield
            return
        try:
            with self._inbox.watched(session.tell):
                yield
        finally:
            for event in self._inbox.news():
                session.tell(event)

    def _stop_processes(self) -> None:
        if self._pool:
            self._pool.stop()
        self._pool = None


def _given(
    _: bytes, shared: Shared[Any], drivers_versions: dict[str, str | None] | None
) -> Iterator[Any]:
    if drivers_versions:
        yield from packaging.compared_with(drivers_versions)
    yield shared.value


def _deliver(value: Any) -> Iterator[Delivered]:
    yield Delivered(value)
