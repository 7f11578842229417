"""Tables that replace each value by its position among some keys."""

import functools
import itertools
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.graphs.numpy.text import distinct

# Arrow hashes the keys anew for each batch, which pays while they are at most this many a value.
_KEYS_FOR_A_VALUE = 4


class Table:
    """Gives `first` plus each value's position among the distinct `keys`, or else `default`."""

    def __init__(self, keys: Any, first: int, default: int) -> None:
        self._keys, self._first, self._default = keys, first, default

    def __call__(self, values: Any) -> Any:
        if type(values) is list and len(values) == 1:
            return np.array([self._ids.get(values[0], self._default)])
        if not len(self._keys):
            return np.full(len(values), self._default)
        if isinstance(values, np.ndarray):
            keys, ids = self._sorted
            places = keys.searchsorted(values)
            is_found = keys.take(places, mode="clip") == values
            return np.where(is_found, ids.take(places, mode="clip"), self._default)
        if isinstance(values, pa.Array) and len(self._keys) <= _KEYS_FOR_A_VALUE * len(values):
            found = pc.index_in(values, self._keys).cast(pa.int64())
            return found.fill_null(self._default - self._first).to_numpy() + self._first
        words, places = distinct(values)
        found = map(self._ids.get, words, itertools.repeat(self._default))
        return np.fromiter(found, np.int64, len(words))[places]

    @functools.cached_property
    def _sorted(self) -> tuple[np.ndarray, np.ndarray]:
        order = np.argsort(self._keys)
        return self._keys[order], order + self._first

    @functools.cached_property
    def _ids(self) -> dict[bytes, int]:
        return dict(zip(self._keys.to_pylist(), itertools.count(self._first)))
