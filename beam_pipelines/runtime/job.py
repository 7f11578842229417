"""Where a build's tasks run, and how their events and errors reach the driver."""

import contextlib
import functools
import logging
import secrets
import threading
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

from shardmill.beam_pipelines.runners.processes import Pool
from shardmill.beam_pipelines.runners.progress import Progress
from shardmill.beam_pipelines.runtime.mailbox import Outbox
from shardmill.building.tasks.events import Delivered, Event, Failed
from shardmill.records.files import storage
from shardmill.records.files.sealing import Seal
from shardmill.records.files.store import FAILURES
from shardmill.rows.exchange.route import MOST_LEVELS
from shardmill.schemas.errors import ShardmillError
from shardmill.sources.format import Note

T = TypeVar("T")


class Link:
    """How a task's events and errors reach the driver.

    This base class is for a user's own pipeline, which has no driver: it only logs notes.
    """

    pool: Pool | None = None

    def tell(self, event: Event) -> None:
        if isinstance(event, Note):
            level = logging.WARNING if event.warning else logging.INFO
            logging.getLogger("shardmill").log(level, "%s", event.text)

    def attempt(self, work: Callable[[], T]) -> T | None:
        """Returns what `work` does, or None if the job has failed and the driver knows why."""
        return work()


class _RemoteLink(Link):
    """Reaches a driver in another process. Errors also go to the runner, which may try again."""

    def __init__(self, mailbox: str, scratch: str, seal: Seal) -> None:
        self._outbox, self._scratch = Outbox(mailbox, scratch, seal), scratch

    def tell(self, event: Event) -> None:
        self._outbox.send(event)

    def attempt(self, work: Callable[[], T]) -> T | None:
        try:
            return work()
        except (ShardmillError, OSError) as error:
            with contextlib.suppress(*FAILURES):
                self.tell(Failed.of(error, self._scratch))
            raise


class Session(Link):
    """The driver's side of one running job, and the link of the tasks that run in its process.

    The tasks' errors never reach Beam, which would log and rewrap them. The first is kept for the
    driver to raise, and all later tasks do nothing.
    """

    def __init__(self, scratch: str, progress: Progress | None, pool: Pool | None = None) -> None:
        self._scratch, self._progress, self.pool = scratch, progress, pool
        self.delivered: Delivered | None = None
        self.failed: Failed | None = None
        self.error: BaseException | None = None
        self._stopped, self._busy, self._changed = False, 0, threading.Condition()

    def tell(self, event: Event) -> None:
        if isinstance(event, Delivered):
            self.delivered = event
        elif isinstance(event, Failed):
            self.failed = self.failed or event
        elif self._progress:
            self.attempt(functools.partial(self._progress.show, event))

    def attempt(self, work: Callable[[], T]) -> T | None:
        with self._changed:
            if self._stopped:
                return None
            self._busy += 1
        try:
            return work()
        except (ShardmillError, OSError) as error:
            self._fail(Failed.of(error, self._scratch).error())
        except BaseException as error:
            self._fail(error)
        finally:
            with self._changed:
                self._busy -= 1
                self._changed.notify_all()
        return None

    def stop(self) -> None:
        """Lets no more work begin, and waits for what has. Then scratch files can be removed."""
        self._fail(None)
        with self._changed:
            self._changed.wait_for(lambda: not self._busy)

    def _fail(self, error: BaseException | None) -> None:
        with self._changed:
            if not self._stopped:
                self._stopped, self.error = True, error
        if self.pool:
            self.pool.stop()


_links: weakref.WeakValueDictionary[str, Link] = weakref.WeakValueDictionary()


@dataclass(frozen=True)
class Job:
    """What every task knows of how its build runs. The defaults suit a user's own pipeline.

    Attributes:
      scratch: The build's scratch folder, if a driver made it before the job.
      is_local: All workers share one disk, which is quicker than reading the source again.
      in_driver_process: Beam's workers are threads of the driver's process.
      is_alone: There is one worker, so work needn't be spread.
      levels: How many levels each exchange has in the graph. No result depends on it.
      seal: For the pickles that its stages and its driver exchange as files.
      start: In a user's pipeline, the PCollection of the build's first state. Tasks don't get it.
    """

    scratch: str = ""
    is_local: bool = False
    in_driver_process: bool = False
    is_alone: bool = False
    levels: int = MOST_LEVELS
    id: str = field(default_factory=lambda: secrets.token_hex(4))
    seal: Seal = field(default_factory=Seal)
    start: Any = field(default=None, compare=False)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"start": None}

    @property
    def mailbox(self) -> str:
        return storage.join(self.scratch, f"events-{self.id}")

    def link(self) -> Link:
        """The link to the driver. A process's tasks share it for as long as any holds it."""
        if not self.scratch:
            return Link()
        if not self.in_driver_process:
            return _links.setdefault(self.id, _RemoteLink(self.mailbox, self.scratch, self.seal))
        if (session := _links.get(self.id)) is None:  # The driver has given up on this job.
            (session := Session(self.scratch, None)).stop()
        return session

    @contextlib.contextmanager
    def served_by(self, session: Session) -> Iterator[None]:
        """Makes `session` the link of the tasks that start in this process during the block."""
        if self.in_driver_process:
            _links[self.id] = session
        try:
            yield
        finally:
            _links.pop(self.id, None)
