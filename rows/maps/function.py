"""A user's map function, and the calls of it that find the rows for which it fails."""

import contextlib
import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from shardmill.records.files.sharing import Shared
from shardmill.schemas.errors import UsageError
from shardmill.schemas.faults import Fault
from shardmill.user_code.code import UserCode

_construction_lock = threading.RLock()


@dataclass(frozen=True)
class Call:
    """What the function got for the rows at some positions, and what it returned."""

    rows: np.ndarray
    given: pa.Table
    returned: Any


@dataclass(frozen=True)
class MapFunction:
    """One entry of the spec's `map`: a user's function, or a class of callable objects.

    A class is instantiated on the first call, once for each unpickled copy of this object.
    """

    code: Shared[UserCode]
    features: tuple[str, ...] | None
    batch_size: int | None

    def __reduce__(self) -> tuple[Any, ...]:
        return MapFunction, (self.code, self.features, self.batch_size)

    @property
    def where(self) -> str:
        return self.code.value.where

    def for_workers(self, scratch: str) -> "MapFunction":
        return self

    def running(self) -> contextlib.AbstractContextManager[Any]:
        """The context to call the function in, which makes the user's modules importable."""
        return self.code.value.importable()

    def calls(self, given: pa.Table, rows: np.ndarray) -> Iterator[Call | Fault]:
        """Calls the function on a batch.

        If it raises, it is called on each half, and so on down to the single rows at fault.
        """
        with _construction_lock:
            function, turn = self._made
        try:
            with turn:
                found: Call | Fault = Call(rows, given, function(given))
        except (Exception, SystemExit) as error:
            # Only text is kept, since the traceback holds all that the function had allocated.
            reason = self.code.value.blame(error).rstrip(".")
            found = Fault(int(rows[0]), None, reason, "make the function handle such rows")
        if isinstance(found, Call) or len(rows) == 1:
            yield found
            return
        half = len(rows) // 2
        yield from self.calls(given.slice(0, half), rows[:half])
        yield from self.calls(given.slice(half), rows[half:])

    @functools.cached_property
    def _made(self) -> tuple[Callable[..., Any], contextlib.AbstractContextManager[Any]]:
        """The callable, and a lock if it is an object, whose state threads would share."""
        code = self.code.value
        found = code.load_callable()
        if isinstance(found, type):
            try:
                found = found()
            except (Exception, SystemExit) as error:
                raise code.failure(error) from None
            if not callable(found):
                raise UsageError(
                    f"{self.where}: the class {type(found).__name__} has no `__call__`. Add one "
                    "that takes a table."
                )
        return found, contextlib.nullcontext() if inspect.isfunction(found) else threading.Lock()
