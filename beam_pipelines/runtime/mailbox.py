"""Carries events from workers on other machines to the driver, as files in the scratch folder.

Beam's counters won't do: Flink reports them only once the job has ended, and they carry no text.
Events are JSON, since others may be able to write to that folder. A job's result is sealed.
"""

import base64
import contextlib
import json
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from pydantic import TypeAdapter

from shardmill.building.tasks.events import Began, Count, Delivered, Ended, Event, Failed
from shardmill.records.files import storage
from shardmill.records.files.sealing import Seal
from shardmill.records.files.store import FAILURES, StoreError
from shardmill.schemas.errors import DamagedError, DataError, ShardmillError, UsageError
from shardmill.sources.format import Note

# How often a worker process rewrites its counts, and the driver looks for news, at most.
WRITE_SECONDS, READ_SECONDS = 2.0, 0.5
_COUNTS = "counts"
_PLAIN_EVENTS: dict[str, Any] = {kind.__name__: kind for kind in (Began, Ended, Note)}
_ERRORS = {
    kind.__name__: kind
    for kind in (UsageError, DataError, DamagedError, StoreError, ShardmillError)
}


class Outbox:
    """Writes one worker process's events into the mailbox folder.

    Its counts share one file, and every other event gets a file of its own.
    """

    def __init__(self, folder: str, scratch: str, seal: Seal) -> None:
        self._folder, self._scratch, self._seal = folder, scratch, seal
        self._counts_path = storage.unique(folder, _COUNTS)
        self._counts: Counter[str] = Counter()
        self._due, self._lock = 0.0, threading.Lock()

    def send(self, event: Event) -> None:
        if not isinstance(event, Count):
            self._write(storage.unique(self._folder, f"{time.time_ns():020d}"), event)
            return
        with self._lock:
            self._counts[event.counter] += event.amount
            if time.monotonic() < self._due:
                return
            self._due, counts = time.monotonic() + WRITE_SECONDS, self._counts.copy()
        with contextlib.suppress(*FAILURES):  # Progress is not worth a failed bundle.
            self._write(self._counts_path, counts)

    def _write(self, path: str, value: Event | Counter[str]) -> None:
        with storage.create_whole(path, self._scratch, flushed=False) as file:
            file.write(json.dumps(_to_json(value, self._seal)).encode())


class Inbox:
    """Reads the mailbox folder, for the driver.

    It gives each event once, and each count as its growth since the last reading. It passes over
    a file that is no event.
    """

    def __init__(self, folder: str, seal: Seal) -> None:
        self._folder, self._seal = folder, seal
        self._versions: dict[str, str] = {}
        self._counts: dict[str, Counter[str]] = {}

    def news(self) -> Iterator[Event]:
        found = storage.store_of(self._folder).statuses(self._folder)
        changed = sorted(
            (name for name in found if found[name].version != self._versions.get(name)),
            key=lambda name: (not name.startswith(_COUNTS), name),
        )
        contents = storage.for_each(storage.read, (storage.join(self._folder, n) for n in changed))
        for name, content in zip(changed, contents, strict=True):
            self._versions[name] = found[name].version
            try:
                value = _from_json(json.loads(content), self._seal)
            except (ValueError, TypeError, KeyError, RecursionError, DamagedError):
                continue
            if isinstance(value, Counter):
                grown = value - self._counts.get(name, Counter())
                self._counts[name] = value
                yield from (Count(counter, amount) for counter, amount in grown.items())
            else:
                yield value

    @contextlib.contextmanager
    def watched(self, receive: Callable[[Event], None]) -> Iterator[None]:
        """Passes new events to `receive`, from a thread, while the block runs.

        Call `news` after the block for the last ones.
        """
        ended = threading.Event()

        def watch() -> None:
            pause = READ_SECONDS
            while not ended.wait(pause):
                started = time.monotonic()
                with contextlib.suppress(*FAILURES):
                    for event in self.news():
                        receive(event)
                # With many workers a round takes long, and must not keep the store busy.
                pause = max(READ_SECONDS, 10 * (time.monotonic() - started))

        (thread := threading.Thread(target=watch, daemon=True)).start()
        try:
            yield
        finally:
            ended.set()
            thread.join()


def _to_json(value: Event | Counter[str], seal: Seal) -> list[Any]:
    """The name of the value's kind, and its content."""
    if isinstance(value, Counter):
        return [_COUNTS, value]
    if isinstance(value, Delivered):
        return [Delivered.__name__, base64.b64encode(seal.dumps(value.value)).decode()]
    if isinstance(value, Failed):
        name = next(name for name, kind in _ERRORS.items() if issubclass(value.kind, kind))
        return [name, value.message]
    return [type(value).__name__, TypeAdapter(type(value)).dump_python(value)]


def _from_json(data: Any, seal: Seal) -> Event | Counter[str]:
    kind, content = data
    if kind == _COUNTS:
        return Counter({name: int(count) for name, count in dict(content).items()})
    if kind == Delivered.__name__:
        return Delivered(seal.loads(base64.b64decode(content)))
    if kind in _ERRORS:
        return Failed(_ERRORS[kind], str(content))
    event: Event = TypeAdapter(_PLAIN_EVENTS[kind]).validate_python(content)
    return event
