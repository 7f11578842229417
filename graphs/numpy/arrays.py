"""The operations that make, pick and arrange values."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from shardmill.graphs.numpy.text import as_arrow


def size(values: Any) -> np.int64:
    return np.int64(len(values))


def arange(count: int) -> np.ndarray:
    return np.arange(count)


def tile(values: Any, times: int) -> Any:
    if isinstance(values, np.ndarray):
        return np.tile(values, times)
    return gather(values, np.tile(np.arange(len(values)), times))


def gather(values: Any, places: np.ndarray) -> Any:
    if isinstance(values, np.ndarray):
        return values.take(places, 0)
    return as_arrow(values).take(places)


def sliced(values: np.ndarray, *, start: int | None, stop: int | None) -> np.ndarray:
    return values[start:stop]


def reshape(values: np.ndarray, *, shape: Sequence[int]) -> np.ndarray:
    return values.reshape(shape)


def transpose(values: np.ndarray) -> np.ndarray:
    return values.T


def concat(*parts: Any) -> Any:
    if isinstance(parts[0], np.ndarray):
        return np.concatenate(parts, -1)
    return pa.concat_arrays(list(map(as_arrow, parts)))


def stack(*rows: np.ndarray) -> np.ndarray:
    return np.array(rows)


def unstack(matrix: np.ndarray, *, count: int) -> np.ndarray:
    return matrix  # An `item` takes its rows as it takes those of a list.


def nonzero(mask: np.ndarray) -> np.ndarray:
    return np.flatnonzero(mask)


def sort(values: np.ndarray) -> np.ndarray:
    return np.sort(values)


def search(rising: np.ndarray, values: np.ndarray) -> np.ndarray:
    if rising.ndim == 1:
        return rising.searchsorted(values, "right")
    return np.array([search(*pair) for pair in zip(rising, values, strict=True)])
