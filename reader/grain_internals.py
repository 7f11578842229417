"""Uses of Grain's private parts, each held by a test in test_grain_internals.py."""

from collections.abc import Iterable
from typing import Any


class GrainBatchedReads:
    """A mixin that offers a source's read of many rows under the name that Grain looks for.

    Grain's own `batch` uses it only in an experiment that is off by default.
    """

    def _rows_at(self, indices: Iterable[Any]) -> list[Any]:
        raise NotImplementedError

    def _getitems(self, indices: Iterable[Any]) -> list[Any]:
        return self._rows_at(indices)
