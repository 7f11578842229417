"""What runs beside a build's driver: worker processes, and the import of TensorFlow."""

import ctypes
import os
import platform
import sys
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Self

from shardmill.beam_pipelines.runners.processes import can_fork, tensorflow_may_hang
from shardmill.beam_pipelines.runtime.driver import Driver
from shardmill.graphs.lean_imports import BESIDE_TENSORFLOW, lean, owns_process
from shardmill.graphs.tensorflow_import import tensorflow
from shardmill.user_code.modules import has_run_user_code

# glibc's M_TRIM_THRESHOLD and M_MMAP_THRESHOLD, and the bytes that each is set to.
_MALLOC_LIMITS = {-1: 64 << 20, -3: 16 << 20}


@dataclass(frozen=True)
class Needs:
    """What a build asks of this machine.

    Attributes:
      processes: It has enough work for worker processes to pay.
      tensorflow: It runs transforms.
      accelerator: It runs a user's own code, which may want a GPU.
      python: A user's Python reads or maps the rows. It needs processes to run in parallel, and
        those are replaced afterwards, to free its models and keep its libraries from TensorFlow.
    """

    processes: bool
    tensorflow: bool
    accelerator: bool
    python: bool = False


def tune_process(needs: Needs) -> None:
    """Sets the GPU, allocator and thread settings that suit a build.

    They hold for the whole process, so this does nothing inside a user's program.
    """
    if not owns_process():
        return
    if not needs.accelerator:  # A process that uses a GPU can't fork.
        os.environ.setdefault("CUDA_VISIBLE_DEVICES", "-1")
    # By default each batch's arrays go back to the system, and the next one faults them in.
    if platform.libc_ver()[0] == "glibc":
        for option, size in _MALLOC_LIMITS.items():
            ctypes.CDLL(None).mallopt(option, size)
    # A thread gives up the interpreter's lock at every Arrow call, and by default would wait
    # five milliseconds to get it back from one that runs only Python.
    sys.setswitchinterval(0.0002)


class Background:
    """Starts the worker processes, and imports TensorFlow while they survey the source."""

    def __init__(self, driver: Driver, needs: Needs) -> None:
        self._driver, self._needs = driver, needs
        self._thread = ThreadPoolExecutor(1, "shardmill-import")
        self._import: Future[object] | None = None
        # Whether the present worker processes are to be replaced by `share_tensorflow`.
        self.awaits_tensorflow = False
        # The command can't fork once it has run a user's step, and threads would be slower.
        self._spawns = needs.processes and owns_process() and has_run_user_code()

    def __enter__(self) -> Self:
        driver, needs = self._driver, self._needs
        if tensorflow_may_hang():
            driver.spawn_workers()
        elif driver.job.in_driver_process:
            forks = can_fork()
            if needs.processes or needs.python:
                driver.start_workers(may_spawn=needs.python or self._spawns)
            # A user's imports in this process must not race with this one.
            if needs.tensorflow and (driver.has_processes or not needs.python):
                self._import = self._thread.submit(lean(BESIDE_TENSORFLOW)(tensorflow))
                self.awaits_tensorflow = (needs.processes and forks) or needs.python
        return self

    def __exit__(self, *error: object) -> None:
        self._thread.shutdown()

    def await_import(self) -> None:
        if self._import:
            self._import.result()

    def share_tensorflow(self) -> None:
        """Waits for the import, and replaces the worker processes by ones that have it."""
        self.await_import()
        self._driver.start_workers(may_spawn=self._spawns)
        self.awaits_tensorflow = False
