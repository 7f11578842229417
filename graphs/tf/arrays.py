"""The operations that make, pick and arrange values."""

from collections.abc import Sequence
from typing import Any

from shardmill.graphs.tensorflow_import import tensorflow


def size(values: Any) -> Any:
    tf = tensorflow()
    return tf.size(values, tf.int64)


def arange(count: Any) -> Any:
    return tensorflow().range(count)


def tile(values: Any, times: Any) -> Any:
    return tensorflow().tile(values, [times])


def gather(values: Any, places: Any) -> Any:
    return tensorflow().gather(values, places)


def sliced(values: Any, *, start: int | None, stop: int | None) -> Any:
    return values[start:stop]


def reshape(values: Any, *, shape: Sequence[int]) -> Any:
    return tensorflow().reshape(values, shape)


def transpose(values: Any) -> Any:
    return tensorflow().transpose(values)


def concat(*parts: Any) -> Any:
    return tensorflow().concat(parts, -1)


def stack(*rows: Any) -> Any:
    return tensorflow().stack(rows)


def unstack(matrix: Any, *, count: int) -> Any:
    return tensorflow().unstack(matrix, count)


def nonzero(mask: Any) -> Any:
    return tensorflow().where(mask)[:, 0]


def sort(values: Any) -> Any:
    """`tf.sort` would add a branch to the graph, for numbers that can't be negated."""
    tf = tensorflow()
    return -tf.math.top_k(-values, tf.size(values)).values


def search(rising: Any, values: Any) -> Any:
    tf = tensorflow()
    return tf.searchsorted(rising, values, "right", tf.int64)
