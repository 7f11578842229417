"""Runs Beam jobs: on the local engine unless Beam's own options name another runner."""

import contextlib
import copy
import logging
import pickle
import secrets
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import apache_beam as beam
from apache_beam.internal.cloudpickle import cloudpickle
from apache_beam.options.pipeline_options import PipelineOptions, StandardOptions

from shardmill.beam_pipelines import messages
from shardmill.beam_pipelines.runners import local
from shardmill.beam_pipelines.runners.flags import check_flags
from shardmill.beam_pipelines.runners.processes import Pool, Stopped, can_fork
from shardmill.records import storage
from shardmill.records.publishing import failed_on
from shardmill.schemas.errors import DataError, ShardmillError, UsageError

if TYPE_CHECKING:
    from shardmill.beam_pipelines.runners.cluster import Cluster

T = TypeVar("T")
_ITEMS_A_FILE = 2000
_SPARE_THREADS = 2


@dataclass
class _Watch:
    """What the driver shares with workers that are threads of its own process."""

    advance: Callable[[int], None]
    pool: Pool | None = None
    stopped: bool = False
    error: ShardmillError | None = None
    busy: int = 0
    changed: threading.Condition = field(default_factory=threading.Condition)


_watches: dict[str, _Watch] = {}


# A worker may notice only after the driver has left `_quiet_beam`.
logging.getLogger("apache_beam.runners.common").addFilter(
    lambda record: not (record.exc_info and isinstance(record.exc_info[1], Stopped))
)


@dataclass(frozen=True)
class _Failure:
    usage: bool
    message: str


@dataclass(frozen=True)
class Job:
    """What a job's workers know about it. `is_local` promises that all share one disk."""

    id: str
    scratch: str
    is_local: bool

    def each(self, function: Callable[..., Iterable[Any]], *args: Any) -> beam.PTransform:
        """`beam.FlatMap`, but a user's mistake reaches the driver as itself on any runner."""
        name = function.__name__.strip("_").title().replace("_", "")
        return name >> beam.ParDo(_Guarded(self, function), *args)

    def tagged(
        self, function: Callable[..., Iterable[Any]], *args: Any, tags: Sequence[str] = ()
    ) -> beam.PTransform:
        """As `each`, for a function that also yields `TaggedOutput`s. The rest are `main`."""
        name = function.__name__.strip("_").title().replace("_", "")
        return name >> beam.ParDo(_Guarded(self, function), *args).with_outputs(*tags, main="main")

    def given(self, items: Sequence[Any]) -> beam.PTransform:
        """`beam.Create` for dataclasses. On a cluster they go by file: graphs are capped."""
        if self.is_local or not items:
            return beam.Create(items, reshuffle=False)
        paths = []
        for start in range(0, len(items), _ITEMS_A_FILE):
            paths.append(storage.unique(self.scratch, "given"))
            messages.save_all(items[start : start + _ITEMS_A_FILE], paths[-1], self.scratch)
        return beam.Create(paths) | self.each(messages.load_all, type(items[0]))

    def advance(self, rows: int) -> None:
        if watch := _watches.get(self.id):
            watch.advance(rows)

    def deliver(self, name: str) -> beam.PTransform:
        """Hands the one element of a PCollection to the driver, which reads it with `result`."""
        return f"Deliver({name})" >> beam.ParDo(
            _Guarded(self, _deliver), self._path(name), self.scratch
        )

    def result(self, name: str, kind: type[T]) -> T:
        return messages.load(kind, self._path(name))

    def _path(self, name: str) -> str:
        return storage.join(self.scratch, f"{self.id}.{name}.json")

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        """Brackets a worker's use of the scratch folder, which the driver removes on failure."""
        watch = _watches.get(self.id) or _Watch(lambda rows: None)
        with watch.changed:
            if watch.stopped:
                raise Stopped
            watch.busy += 1
        try:
            yield
        except (ShardmillError, OSError) as error:
            told = error if isinstance(error, ShardmillError) else failed_on(error, self.scratch)
            watch.stopped, watch.error = True, watch.error or told
            with contextlib.suppress(OSError):
                if not storage.is_file(self._path("failure")):
                    failure = _Failure(isinstance(told, UsageError), str(told))
                    messages.save(failure, self._path("failure"), self.scratch)
            raise
        finally:
            with watch.changed:
                watch.busy -= 1
                watch.changed.notify_all()


def _deliver(value: Any, path: str, scratch: str) -> list[None]:
    messages.save(value, path, scratch)
    return []


class _Guarded(beam.DoFn):
    def __init__(self, job: Job, function: Callable[..., Iterable[Any]]) -> None:
        self._job, self._function = job, function

    def process(self, element: Any, *args: Any) -> Iterator[Any]:
        if (watch := _watches.get(self._job.id)) and watch.pool:
            with self._job.working():
                made = watch.pool.call(watch.advance, self._in_a_process, element, *args)
            yield from made
            return
        results: Iterator[Any] | None = None
        while True:
            with self._job.working():
                results = results or iter(self._function(element, *args))
                result = next(results, self)
            if result is self:
                return
            yield result

    def _in_a_process(self, advance: Callable[[int], None], *args: Any) -> Iterable[Any]:
        _watches[self._job.id] = _Watch(advance)
        return self._function(*args)


class Shared(Generic[T]):
    """Carries a value to the workers so that all threads of a process get the same object.

    Beam would give each its own copy, and with it its own lookup tables.
    """

    def __init__(self, value: T, token: str | None = None, pickled: bytes | None = None) -> None:
        self.value = value
        self._state = (token or secrets.token_hex(8), pickled or cloudpickle.dumps(value))
        _shared[self._state[0]] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return _revive, self._state


_shared: weakref.WeakValueDictionary[str, Shared[Any]] = weakref.WeakValueDictionary()


def _revive(token: str, pickled: bytes) -> Shared[Any]:
    return _shared.get(token) or Shared(pickle.loads(pickled), token, pickled)


class Spread(beam.PTransform):
    """Deals elements out among the workers, whatever step made them."""

    def __init__(self, key: Callable[[Any], Any]) -> None:
        super().__init__()
        self._key = key

    def expand(self, elements: beam.PCollection) -> beam.PCollection:
        key = self._key
        keyed = elements | beam.Map(lambda e: (repr(key(e)), e)).with_output_types(tuple[str, Any])
        return keyed | beam.GroupByKey() | "Values" >> beam.FlatMap(lambda group: group[1])


@contextlib.contextmanager
def _quiet_beam() -> Iterator[None]:
    """Beam logs every failure with its traceback, and sets up the root logger if nobody has."""
    root, logger = logging.getLogger(), logging.getLogger("apache_beam")
    level, placeholder = logger.level, logging.NullHandler()
    logger.setLevel(level or logging.CRITICAL)
    root.addHandler(placeholder)
    try:
        yield
    finally:
        logger.setLevel(level)
        root.removeHandler(placeholder)


class Engine:
    """Checks Beam's options at once, and runs each of a build's jobs with them."""

    @_quiet_beam()
    def __init__(self, workers: int | None, beam_args: Sequence[str] | None) -> None:
        check_flags(beam_args or ())
        self._args, self._workers = list(beam_args or ()), workers
        runner = PipelineOptions(self._args).view_as(StandardOptions).runner or "DirectRunner"
        kind = runner.rpartition(".")[2].lower().removesuffix("runner")
        self.is_local = kind in local.NAMES
        self.runner = "local" if self.is_local else runner
        self.cluster: Cluster | None = None
        self._tell: Callable[[str], None] = print
        self._pool: Pool | None = None
        if not self.is_local:
            from shardmill.beam_pipelines.runners import cluster

            self.cluster = cluster.Cluster.named(runner, kind, self._args, workers)

    @_quiet_beam()
    def check(self, output: str, inputs: Iterable[str]) -> None:
        """Refuses what the runner's workers couldn't reach, before anything is written."""
        if self.cluster:
            self.cluster.check(output, inputs)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_tell": print, "_pool": None}

    @contextlib.contextmanager
    def started(self, scratch: str, tell: Callable[[str], None]) -> Iterator["Engine"]:
        """An engine that is ready for the jobs of one build. `tell` is given each job's id."""
        engine = copy.copy(self)
        with contextlib.ExitStack() as held:
            if self.cluster:
                held.enter_context(_quiet_beam())
                engine.cluster, engine._tell = (
                    held.enter_context(self.cluster.prepared(scratch)),
                    tell,
                )
            held.callback(engine._stop_processes)
            yield engine

    def fork_workers(self, scratch: str) -> None:
        """From now on jobs run in processes that start as copies of this one, if that can be."""
        self._stop_processes()
        if self.is_local and (size := local.workers(self._args, self._workers)) > 1 and can_fork():
            self._pool = Pool(size, scratch)

    def _stop_processes(self) -> None:
        if self._pool:
            self._pool.stop()
        self._pool = None

    def run(
        self,
        wire: Callable[[beam.Pipeline, Job], Any],
        scratch: str,
        advance: Callable[[int], None] = lambda rows: None,
    ) -> Job:
        """Runs the pipeline that `wire` puts together. No local worker outlives this call."""
        job = Job(secrets.token_hex(4), scratch, self.is_local)
        watch = _watches[job.id] = _Watch(advance, self._pool)
        try:
            with _quiet_beam():
                if self.cluster:
                    wire(pipeline := self.cluster.pipeline(job.id), job)
                    self.cluster.run(pipeline, self._tell)
                else:
                    threads = local.workers(self._args, self._workers)
                    # Beam deals work out in advance. Spare threads let a free process take more.
                    threads += _SPARE_THREADS if self._pool else 0
                    wire(pipeline := local.pipeline(self._args, threads), job)
                    pipeline.run().wait_until_finish()
        except BaseException as error:
            with watch.changed:
                watch.stopped = True
                self._stop_processes()
                watch.changed.wait_for(lambda: not watch.busy)
            if isinstance(error, Exception) and watch.error:
                raise type(watch.error)(str(watch.error).split(" [while running")[0]) from None
            if isinstance(error, Exception) and storage.is_file(job._path("failure")):
                failure = job.result("failure", _Failure)
                raise (UsageError if failure.usage else DataError)(failure.message) from None
            raise
        del _watches[job.id]  # A stopped job's watch stays, for threads that are yet to notice.
        return job
