"""A build's progress on standard error: a live line on a terminal, plain lines in a log."""

import contextlib
import threading
import time
from collections.abc import Iterator
from typing import TextIO

from shardmill.beam_pipelines.runners.progress import Advance, Reporter
from shardmill.schemas.errors import printable
from shardmill.sources.format import Note

_LOG_EVERY_SECONDS = 10


def reporter_for(stream: TextIO, *, quiet: bool) -> Reporter:
    if quiet:
        return _Warnings(stream)
    return _Terminal(stream) if stream.isatty() else _Log(stream)


class _Count:
    def __init__(self, total: int | None) -> None:
        self.done, self._total = 0, total
        self._started = time.monotonic()
        self._lock = threading.Lock()

    def add(self, rows: int) -> None:
        with self._lock:
            self.done += rows

    def __str__(self) -> str:
        seconds = time.monotonic() - self._started
        if not self.done:
            return f"{seconds:.1f} s"
        of = f" of {self._total:,}" if self._total and self.done < self._total else ""
        # A short pass on a cluster may be over by the time that the driver hears of it.
        speed = f", {self.done / seconds:,.0f} rows/s" if seconds >= 0.01 else ""
        return f"{self.done:,}{of} rows in {seconds:.1f} s{speed}"


class _Warnings(Reporter):
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def note(self, note: Note) -> None:
        if note.warning:
            self._say(f"Warning: {note.text}")

    def _say(self, line: str) -> None:
        print(printable(line), file=self._stream, flush=True)


class _Log(_Warnings):
    def note(self, note: Note) -> None:
        self._say(f"{'Warning' if note.warning else 'Note'}: {note.text}")

    @contextlib.contextmanager
    def counting(self, title: str, rows: int | None = None) -> Iterator[Advance]:
        count, ended = _Count(rows), threading.Event()

        def report() -> None:
            while not ended.wait(_LOG_EVERY_SECONDS):
                self._say(f"{title}: {count} ...")

        threading.Thread(target=report, daemon=True).start()
        try:
            yield count.add
        finally:
            ended.set()
        self._say(f"{title}: {count}")


class _Terminal(_Log):
    @contextlib.contextmanager
    def counting(self, title: str, rows: int | None = None) -> Iterator[Advance]:
        from rich.console import Console
        from rich.live import Live
        from rich.progress_bar import ProgressBar
        from rich.table import Table

        count = _Count(rows)

        def line() -> Table:
            grid = Table.grid(padding=(0, 1))
            grid.add_row(f"{title}:", ProgressBar(rows, count.done, width=20), str(count))
            return grid

        console = Console(file=self._stream)
        with Live(
            console=console,
            get_renderable=line,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        ):
            yield count.add
        self._say(f"{title}: {count}")
