"""Shows a build's progress, and what it detected."""

import contextlib
import logging
import threading
import warnings
from collections import Counter
from collections.abc import Callable, Iterator

from shardmill.building.tasks.events import Began, Count, Ended, Event
from shardmill.schemas.errors import ShardmillWarning
from shardmill.sources.format import Note

Advance = Callable[[int], None]
_log = logging.getLogger("shardmill")


class Reporter:
    """Reports to a calling program: on the `shardmill` logger, and by ShardmillWarnings."""

    @contextlib.contextmanager
    def counting(self, title: str, rows: int | None = None) -> Iterator[Advance]:
        """Yields a function, safe in any thread, to call with each count of rows done."""
        _log.info("%s", title)
        yield lambda done: None

    def note(self, note: Note) -> None:
        if note.warning:
            warnings.warn(note.text, ShardmillWarning, stacklevel=2)
        else:
            _log.info("%s", note.text)


class WarningsOnly(Reporter):
    """Passes progress and warnings on to another reporter, and drops other notes."""

    def __init__(self, reporter: Reporter) -> None:
        self._reporter = reporter

    @contextlib.contextmanager
    def counting(self, title: str, rows: int | None = None) -> Iterator[Advance]:
        with self._reporter.counting(title, rows) as advance:
            yield advance

    def note(self, note: Note) -> None:
        if note.warning:
            self._reporter.note(note)


class Progress:
    """Passes a build's events on to a reporter. Any thread may call `show`.

    From a cluster, counts may come before their pass has begun, and any event may come twice.
    """

    def __init__(self, reporter: Reporter) -> None:
        self._reporter, self._lock = reporter, threading.Lock()
        self._counts: Counter[str] = Counter()
        self._shown: set[Event] = set()
        self._open = contextlib.ExitStack()
        self._current: tuple[str, Advance] | None = None

    def show(self, event: Began | Count | Ended | Note) -> None:
        with self._lock:
            if isinstance(event, Count):
                self._count(event.counter, event.amount)
            elif event not in self._shown:
                self._shown.add(event)
                self._show_once(event)

    def break_off(self) -> None:
        """Ends the display of a pass that will never finish."""
        with self._lock:
            self._current, stopped = None, InterruptedError()
            self._open.__exit__(type(stopped), stopped, None)

    def _show_once(self, event: Began | Ended | Note) -> None:
        if isinstance(event, Note):
            self._reporter.note(event)
        elif isinstance(event, Began):
            self._open.close()
            advance = self._open.enter_context(self._reporter.counting(event.title, event.rows))
            self._current = event.counter, advance
            advance(self._counts[event.counter])
        elif self._current and self._current[0] == event.counter:
            self._count(event.counter, event.rows - self._counts[event.counter])
            self._current = None
            self._open.close()

    def _count(self, counter: str, amount: int) -> None:
        self._counts[counter] += amount
        if self._current and self._current[0] == counter:
            self._current[1](amount)
