"""Carries events from workers on other machines to the driver, as files in the scratch folder.

Beam's counters won't do: Flink reports them only once the job has ended, and they carry no text.
"""

import contextlib
import pickle
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator

from shardmill.beam_pipelines.runtime.events import Count, Event
from shardmill.records.files import storage
from shardmill.records.files.store import FAILURES

# How often a worker process rewrites its counts, and the driver looks for news, at most.
WRITE_SECONDS, READ_SECONDS = 2.0, 0.5
_COUNTS = "counts"


class Outbox:
    """Writes one worker process's events into the mailbox folder.

    Its counts share one file, and every other event gets a file of its own.
    """

    def __init__(self, folder: str, scratch: str) -> None:
        self._folder, self._scratch = folder, scratch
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

    def _write(self, path: str, value: object) -> None:
        with storage.create_whole(path, self._scratch, flushed=False) as file:
            file.write(pickle.dumps(value))


class Inbox:
    """Reads the mailbox folder, for the driver.

    It gives each event once, and each count as its growth since the last reading.
    """

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._versions: dict[str, str] = {}
        self._counts: dict[str, Counter[str]] = {}

    def news(self) -> Iterator[Event]:
        found = storage.store_of(self._folder).statuses(self._folder)
        changed = sorted(
            (name for name in found if found[name].version != self._versions.get(name)),
            key=lambda name: (not name.startswith(_COUNTS), name),
        )
        contents = storage.for_each(storage.read, (storage.join(self._folder, n) for n in changed))
        for name, value in zip(changed, map(pickle.loads, contents), strict=True):
            self._versions[name] = found[name].version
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
