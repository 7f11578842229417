"""Keeps a user's code from ending the process that drives a build, as if that had succeeded."""

import contextlib
import os
import threading
from collections.abc import Iterator
from typing import NoReturn

_real_exit = os._exit
_lock = threading.Lock()
# The process and the thread of each open block.
_blocks: list[tuple[int, int]] = []
_is_watched = False


class ExitCalled(BaseException):
    """Raised in place of `os._exit`. As it is no Exception, it is never taken for a bad row."""


def allow_exits() -> None:
    """Declares that another process notices if this one ends."""
    global _is_watched
    _is_watched = True


@contextlib.contextmanager
def exits_raised() -> Iterator[None]:
    """In this block, `os._exit` raises ExitCalled. Several threads may be in one at once."""
    block = os.getpid(), threading.get_ident()
    with _lock:
        _blocks.append(block)
        os._exit = _real_exit if _is_watched else _exit
    try:
        yield
    finally:
        with _lock:
            _blocks.remove(block)
            if not _blocks:
                os._exit = _real_exit


def _exit(status: int) -> NoReturn:
    if (os.getpid(), threading.get_ident()) in _blocks:
        raise ExitCalled(status)
    # The code may have started this thread. A process that it has forked ends as it likes.
    is_building = any(process == os.getpid() for process, _ in list(_blocks))
    _real_exit(status or int(is_building))
