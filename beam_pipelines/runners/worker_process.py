"""The life of a worker process: it runs the calls that its `Pool` sends, until it is killed."""

import contextlib
import functools
import importlib
import os
import pickle
import signal
import sys
import tempfile
import threading
import traceback
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import NoReturn

from shardmill.beam_pipelines.runners.progress import Advance, Reporter
from shardmill.beam_pipelines.runners.spill import Spill
from shardmill.beam_pipelines.runners.streams import forgiving_copy
from shardmill.building.tasks.events import Began, Count, Ended, Event
from shardmill.graphs.lean_imports import BESIDE_BEAM, claim_process, lean
from shardmill.records.files import storage
from shardmill.sources.format import Note
from shardmill.user_code.exits import allow_exits

_INTERRUPTS = (signal.SIGINT, signal.SIGTERM)
# The driver's own way to interrupt a call. The usual signals may go to a whole process group.
INTERRUPT = signal.SIGUSR1
_THREAD_COUNTS = (
    "TF_NUM_INTRAOP_THREADS",
    "TF_NUM_INTEROP_THREADS",
    "OMP_NUM_THREADS",
    "RAYON_NUM_THREADS",
)
_to_the_driver: list[Connection] = []
_sending = threading.Lock()


def serve(connection: Connection, lifeline: Connection, scratch: str, is_alone: bool) -> NoReturn:
    """Answers each call with its events, one by one, and then its pickled results or its error.

    It never returns, so a forked worker runs none of the driver's clean-ups.
    """
    try:
        # The driver decides what an interrupt means. If it is killed, its workers follow.
        # Processes that a user's code starts would inherit SIG_IGN, and could never be ended.
        signal.set_wakeup_fd(-1)
        signal.signal(INTERRUPT, signal.SIG_DFL)
        for number in _INTERRUPTS:
            signal.signal(number, lambda *_: None)
        os.register_at_fork(after_in_child=functools.partial(_reset_in_users_fork, connection))
        threading.Thread(target=lambda: (lifeline.poll(None), os._exit(1)), daemon=True).start()
        allow_exits()
        if not storage.is_remote(scratch):
            tempfile.tempdir = scratch
        for name in () if is_alone else _THREAD_COUNTS:  # Every core has a worker.
            os.environ.setdefault(name, "1")
        spill, _to_the_driver[:] = Spill(scratch), [connection]
        while True:
            request = connection.recv_bytes()
            reply: list[bytes] | Exception
            try:
                # The last arguments live until the next are here, so what they share is kept.
                function, args = pickle.loads(request)
                reply = []
                for result in function(*args):
                    if isinstance(result, Event):
                        tell_driver(result)
                    else:
                        reply.append(spill.dumps(result))
                spill.flush()
            except BaseException as error:
                reply = _picklable_error(error)
            with contextlib.suppress(OSError):
                sys.stdout.flush()
            with _sending:
                connection.send(reply)
    finally:
        os._exit(1)


def tell_driver(event: Event) -> None:
    """Sends an event to the driver, as yielding it would, but from any thread of a call."""
    with _sending:
        _to_the_driver[0].send(event)


class ForwardingReporter(Reporter):
    """For a `Driver` in a worker process: sends its progress and notes on as events."""

    def __init__(self) -> None:
        self._passes = 0

    @contextlib.contextmanager
    def counting(self, title: str, rows: int | None = None) -> Iterator[Advance]:
        self._passes += 1
        counter, counts = str(self._passes), list[int]()

        def advance(done: int) -> None:
            counts.append(done)
            tell_driver(Count(counter, done))

        tell_driver(Began(title, counter, rows))
        yield advance
        tell_driver(Ended(counter, sum(counts)))

    def note(self, note: Note) -> None:
        tell_driver(note)


@contextlib.contextmanager
def interruptible() -> Iterator[None]:
    """In this block, `Pool.interrupt` raises KeyboardInterrupt."""
    before = signal.signal(INTERRUPT, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(INTERRUPT, before)


def _reset_in_users_fork(connection: Connection) -> None:
    """Runs in a process that a user's code forks from a worker.

    It restores the default signals, and closes the connection, since the driver takes an open one
    for a living worker.
    """
    connection.close()
    for number in _INTERRUPTS:
        signal.signal(number, signal.SIG_DFL)


def main() -> NoReturn:
    """The entry point of a worker that is a new interpreter.

    Its command-line arguments are those of `serve`, with file descriptors for the pipes.
    """
    claim_process()
    sys.stdout = forgiving_copy(1)
    connection, lifeline, scratch, size, is_lean = sys.argv[1:]
    if is_lean == "1":
        with lean(BESIDE_BEAM):
            importlib.import_module("shardmill.beam_pipelines.build")
    serve(Connection(int(connection)), Connection(int(lifeline)), scratch, size == "1")


def _picklable_error(error: BaseException) -> Exception:
    """The error itself if it survives pickling, with the traceback that pickling would lose."""
    trace = "".join(traceback.format_exception(error))
    with contextlib.suppress(Exception):
        if isinstance(copy := pickle.loads(pickle.dumps(error)), Exception):
            copy.add_note(f"In a worker process:\n{trace}")
            return copy
    return RuntimeError(trace)
