"""Imports TensorFlow on first use. The command and notebooks hide what it logs as it starts."""

import contextlib
import importlib
import os
import re
import sys
import tempfile
import threading
from collections.abc import Iterator
from typing import Any

from shardmill.graphs.lean_imports import collector_paused, owns_process
from shardmill.schemas.extras import full_install

_LEVEL = "TF_CPP_MIN_LOG_LEVEL"
_LOG_LINE = re.compile(rb"[IWE]\d{4} |WARNING: All log messages|To enable the following")
_WHAT_NEEDS_IT = "Whatever gives tensors or runs a saved graph"
_FIRST_PROCESS = os.getpid()
_lock = threading.Lock()


def was_forked() -> bool:
    """Whether this process is not the one that first imported this module, but a fork of it."""
    return os.getpid() != _FIRST_PROCESS


def tensorflow() -> Any:
    """The `tensorflow` module. Import it through here wherever it may be the first import.

    In a user's program this is a plain import, which changes nothing else in the process. In a
    notebook only its lines are held back, and the log level stays as it is.
    """
    with _lock:
        if "tensorflow" in sys.modules:
            return importlib.import_module("tensorflow")
        if not owns_process() and not _is_in_ipython():
            with full_install(_WHAT_NEEDS_IT):
                return importlib.import_module("tensorflow")
        quiet = _quiet() if owns_process() else _log_lines_dropped()
        with full_install(_WHAT_NEEDS_IT), quiet, collector_paused():
            module = importlib.import_module("tensorflow")
            # Looking for accelerators prints too, whatever the log level.
            module.config.list_physical_devices()
        return module


def _is_in_ipython() -> bool:
    return "IPython" in sys.modules and sys.modules["IPython"].get_ipython() is not None


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Turns TensorFlow's logging off, unless the user has asked for all of it."""
    if os.environ.get(_LEVEL) == "0":
        yield
        return
    chosen = _LEVEL in os.environ
    # It logs harmless fallbacks as errors. Whatever fails is raised as well.
    os.environ.setdefault(_LEVEL, "3")
    try:
        with _log_lines_dropped():
            yield
    finally:
        if not chosen:
            del os.environ[_LEVEL]


@contextlib.contextmanager
def _log_lines_dropped() -> Iterator[None]:
    """Holds back standard error, and then passes on all that isn't TensorFlow's logging.

    It never fails for lack of a standard error, or of room there or in the temporary folder.
    """
    with contextlib.ExitStack() as undo:
        with contextlib.suppress(OSError):
            original = os.dup(2)
            undo.callback(os.close, original)
            held = undo.enter_context(tempfile.TemporaryFile())
            undo.callback(_pass_on, held)
            undo.callback(os.dup2, original, 2)
            os.dup2(held.fileno(), 2)
        yield


def _pass_on(held: Any) -> None:
    with contextlib.suppress(OSError):
        held.seek(0)
        os.write(2, b"".join(line for line in held if not _LOG_LINE.match(line)))
