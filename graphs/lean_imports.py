"""Quicker imports of large libraries, which take a third of a short build's time."""

import contextlib
import gc
import os
import sys
import threading
from collections.abc import Collection, Iterator
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

# Each library imports these if they are installed, for parts of it that no local build uses.
BESIDE_TENSORFLOW = ("jax", "keras", "tf_keras", "scipy", "h5py")
BESIDE_BEAM = (
    "apache_beam.io.gcp.bigquery", "apache_beam.io.gcp.gcsfilesystem", "apitools", "boto3",
    "google.cloud.dataflow",
)  # fmt: skip
_owns_process = False


def claim_process() -> None:
    """Declares that only Shardmill runs in this process, so it may change process-wide state."""
    global _owns_process
    if not _owns_process:
        os.register_at_fork(after_in_child=_freeze_inherited_objects)
    _owns_process = True


def owns_process() -> bool:
    """Whether this is the command's process, and not a user's program that calls Shardmill."""
    return _owns_process


def _freeze_inherited_objects() -> None:
    """Keeps a forked worker from collecting TensorFlow's objects, whose destructors may run ops."""
    if "tensorflow" in sys.modules:
        gc.freeze()


@contextlib.contextmanager
def lean(unused: Collection[str] = ()) -> Iterator[None]:
    """Speeds up the imports inside it in the command's process, and does nothing in any other.

    Importing one of the `unused` packages fails meanwhile, as if it were not installed. The garbage
    collector is paused, and afterwards ignores the objects that the imports made.
    """
    if not _owns_process:
        yield
        return
    refusal = _Refusal(unused)
    with collector_paused():
        sys.meta_path = [refusal, *sys.meta_path]
        try:
            yield
        finally:
            sys.meta_path = [finder for finder in sys.meta_path if finder is not refusal]
            gc.freeze()


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Pauses the garbage collector, which only slows an import, since its objects all stay."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class _Refusal:
    """An import hook that fails imports of the `unused` packages in the thread that made it.

    `importlib.util.find_spec` still finds them, so a library that only checks for one now, and
    imports it on first use, works as usual.
    """

    def __init__(self, unused: Collection[str]) -> None:
        self._unused, self._thread = unused, threading.get_ident()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self._unused or threading.get_ident() != self._thread:
            return None
        if spec := PathFinder.find_spec(name, path):
            spec.loader = self  # type: ignore[assignment]
        return spec

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        raise ModuleNotFoundError(f"No module named {spec.name!r}", name=spec.name)

    exec_module = create_module
