"""Worker processes for the local engine, whose own workers are threads and share one lock.

Beam's `multi_processing` mode starts interpreters that each import everything again, and has them
talk over open ports. These can be forked once the imports are done, and talk over socket pairs.
"""

import contextlib
import copyreg
import io
import multiprocessing
import os
import pickle
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import warnings
from collections.abc import Callable, Iterable
from multiprocessing.connection import Connection, Pipe
from typing import IO, Any

from shardmill.beam_pipelines.runners import worker_process
from shardmill.building.tasks.events import Event
from shardmill.graphs.lean_imports import owns_process
from shardmill.graphs.tensorflow_import import was_forked
from shardmill.graphs.tensorflow_internals import is_initialized
from shardmill.schemas.errors import ShardmillError
from shardmill.schemas.spec import connections
from shardmill.user_code.modules import has_run_user_code

_LOG_LINES = 5


def can_fork() -> bool:
    """Whether this process can safely fork workers.

    It can't inside a user's program, on macOS, or once TensorFlow has threads or an accelerator.
    Nor can it once a user's file has been run here, which may have started any library's threads.
    """
    if not owns_process() or sys.platform != "linux" or is_initialized() or has_run_user_code():
        return False
    tf = sys.modules.get("tensorflow")
    return tf is None or all(d.device_type == "CPU" for d in tf.config.list_physical_devices())


def tensorflow_may_hang() -> bool:
    """Whether this may be a fork of a process that ran TensorFlow, whose threads it then lacks."""
    return is_initialized() and (was_forked() or multiprocessing.parent_process() is not None)


class Pool:
    """Processes that run calls. Any thread may `call`; it waits for the next free process."""

    def __init__(self, size: int, scratch: str, *, forked: bool, is_lean: bool = False) -> None:
        """Starts `size` processes, as forks of this one or as new interpreters.

        With `forked`, no other thread may be importing, or hold a lock that the work needs. What a
        new interpreter prints goes to standard error, and what it logs is shown only if it dies.
        With `is_lean` it imports Beam at once, and without Beam's cloud clients.
        """
        self._free: queue.SimpleQueue[tuple[int, Connection]] = queue.SimpleQueue()
        self._ids: list[int] = []
        self._spawned: dict[int, tuple[subprocess.Popen[bytes], IO[bytes]]] = {}
        self._statuses: dict[int, int] = {}
        self._lock = threading.Lock()
        lifeline, self._lifeline = Pipe(duplex=False)
        drivers_ends = [self._lifeline]
        try:
            for _ in range(size):
                ours, theirs = Pipe()
                drivers_ends.append(ours)
                if not forked:
                    process = self._spawn(theirs, lifeline, [scratch, size, int(is_lean)])
                elif not (process := _fork()):
                    for end in drivers_ends:
                        end.close()
                    worker_process.serve(theirs, lifeline, scratch, size == 1)
                self._ids.append(process)
                theirs.close()
                self._free.put((process, ours))
        except BaseException as error:
            self.stop()
            for end in drivers_ends:
                end.close()
            if isinstance(error, OSError):
                raise ShardmillError(
                    f"{size} worker processes can't be started: {error.strerror}. "
                    "Build again with fewer --workers."
                ) from None
            raise
        finally:
            lifeline.close()

    def call(
        self, tell: Callable[[Event], None], function: Callable[..., Iterable[Any]], *args: Any
    ) -> list[Any]:
        """What `function(*args)` yields, less the events, which go to `tell` as they come."""
        request = _pickled_for_a_pipe((function, args))
        process, connection = self._free.get()
        try:
            connection.send_bytes(request)
            while isinstance(reply := connection.recv(), Event):
                tell(reply)
        except (EOFError, OSError):
            raise self._died(process) from None
        finally:
            self._free.put((process, connection))
        if isinstance(reply, BaseException):
            raise reply
        return [pickle.loads(result) for result in reply]

    def interrupt(self, tell: Callable[[Event], None]) -> None:
        """Interrupts the running call of a pool of one, and waits while the call cleans up.

        Use it after `call` was broken off in the driver.

        The process ends at once unless the call is in a `worker_process.interruptible` block.
        """
        process, connection = self._free.get()
        with contextlib.suppress(OSError, EOFError):
            if process in self._ids:
                os.kill(process, worker_process.INTERRUPT)
            while isinstance(reply := connection.recv(), Event):
                tell(reply)

    def stop(self) -> None:
        """Ends the processes at once, whatever they are doing."""
        with self._lock:
            self._end(list(self._ids))
            while self._spawned:
                self._spawned.popitem()[1][1].close()
            self._lifeline.close()

    def _end(self, processes: list[int]) -> None:
        """Kills processes, and records their exit statuses. One that has exited keeps its own."""
        for process in processes:
            with contextlib.suppress(ProcessLookupError):
                os.kill(process, signal.SIGKILL)
        for process in processes:
            self._ids.remove(process)
            if spawned := self._spawned.get(process):
                self._statuses[process] = spawned[0].wait()
            else:
                self._statuses[process] = os.waitstatus_to_exitcode(os.waitpid(process, 0)[1])

    def _spawn(self, connection: Connection, lifeline: Connection, args: list[object]) -> int:
        pipes, log = (connection.fileno(), lifeline.fileno()), tempfile.TemporaryFile()  # noqa: SIM115
        program = f"from {worker_process.__name__} import main; main()"
        child = subprocess.Popen(
            [sys.executable, "-P", "-c", program, *map(str, [*pipes, *args])],
            stdin=subprocess.DEVNULL, stdout=2 if sys.__stderr__ else log, stderr=log,
            pass_fds=pipes,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
        )  # fmt: skip
        self._spawned[child.pid] = child, log
        return child.pid

    def _died(self, process: int) -> ShardmillError:
        words = []
        with self._lock:
            self._end([process] if process in self._ids else [])
            status = self._statuses[process]
            how = f"ended with {'signal' if status < 0 else 'status'} {abs(status)}"
            if spawned := self._spawned.get(process):
                spawned[1].seek(0)
                words = spawned[1].read().decode(errors="replace").strip().splitlines()
        said = [" Its last words:", *words[-_LOG_LINES:]] if words else [""]
        return ShardmillError(
            f"A worker process {how}, so nothing was published."
            + "\n".join(
                [*said, "If the machine ran out of memory, build again with fewer --workers."]
            )
        )


def in_child(
    scratch: str,
    tell: Callable[[Any], None],
    function: Callable[..., Iterable[Any]],
    *args: Any,
    forked: bool = False,
) -> Any:
    """Runs `function(*args)` in a process of its own, and returns the one result it yields.

    Events go to `tell`. After an interrupt, the child gets the time to clean up.
    """
    child = Pool(1, scratch, forked=forked)
    try:
        (result,) = child.call(tell, function, *args)
        return result
    except (KeyboardInterrupt, SystemExit):
        child.interrupt(tell)
        raise
    except ShardmillError as error:
        error.__notes__ = []  # Its message says all.
        raise
    finally:
        child.stop()


def _pickled_for_a_pipe(value: Any) -> bytes:
    """Pickles a value with its databases' passwords, since a child may have to run the queries."""
    pickler = pickle.Pickler(pickled := io.BytesIO())
    whole = {connections.Connection: connections.Connection.reduce_whole}
    pickler.dispatch_table = copyreg.dispatch_table | whole
    pickler.dump(value)
    return pickled.getvalue()


def _fork() -> int:
    with contextlib.suppress(OSError):
        sys.stdout.flush()
    with warnings.catch_warnings():
        # Python warns if there is any other thread, and Beam leaves idle ones.
        warnings.simplefilter("ignore", DeprecationWarning)
        return os.fork()
