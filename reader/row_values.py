"""Cuts a feature's parts into the values of single rows."""

import itertools
from typing import Any, NamedTuple

import numpy as np

from shardmill.reader.forms import form_of
from shardmill.schemas.columns.parts import Parts
from shardmill.schemas.features import Feature


class Sparse(NamedTuple):
    """A sparse tensor in NumPy arrays: `values[i]` lies at `indices[i]`."""

    indices: np.ndarray
    values: np.ndarray
    dense_shape: np.ndarray


def natural_rows(feature: Feature, parts: Parts) -> list[Any]:
    """Each row's value as `Dataset.rows` gives it, with None for whatever is missing."""
    dtype, values = feature.dtype, parts.values
    if dtype.is_text:
        # The empty text that stands for a missing value is no decimal.
        values = dtype.to_array(values, parts.present)
    values = writable(dtype.to_natural(values))
    return cut_rows(feature, parts, values, parts.valid)


def cut_rows(
    feature: Feature, parts: Parts, values: np.ndarray, valid: dict[int, np.ndarray]
) -> list[Any]:
    """Each row's share of `values`: a scalar, an array, a Sparse, or nested lists of arrays.

    An entry that is not `valid` is None, which makes its array one of objects.
    """
    if feature.is_scalar:
        return _blanked(list(values), valid.get(0))
    if feature.kind == "ragged":
        return _ragged_rows(feature, parts, values, valid)
    rows = _cut(values, parts.offsets[0])
    if feature.kind == "dense" and feature.rank == 1:
        return _blanked(rows, valid.get(0))
    shapes = known_shapes(feature, parts)
    if feature.kind == "sparse":
        assert parts.indices is not None
        rows = list(map(Sparse, _cut(parts.indices, parts.offsets[0]), rows, shapes))
        return _blanked(rows, valid.get(0))
    rows = _blanked(rows, valid.get(0))
    pairs = zip(rows, shapes.tolist(), strict=True)
    return [row if row is None else row.reshape(shape) for row, shape in pairs]


def known_shapes(feature: Feature, parts: Parts) -> np.ndarray:
    """Each row's shape, as [rows, rank]. A missing row has 0 in the dimensions that vary."""
    known = np.array([dim or 0 for dim in feature.shape], np.int64)
    if parts.shapes is None:
        return np.tile(known, (parts.rows, 1))
    return np.maximum(parts.shapes, known)


def writable(array: np.ndarray) -> np.ndarray:
    """The array, copied if it is read-only. Users edit batches, and PyTorch warns otherwise."""
    return array if array.flags.writeable else array.copy()


def _ragged_rows(
    feature: Feature, parts: Parts, values: np.ndarray, valid: dict[int, np.ndarray]
) -> list[Any]:
    form = form_of(feature)
    shape = (parts.entries(form.depth), *form.inner)
    rows = _cut(values.reshape(shape), parts.offsets[form.depth - 1])
    if feature.rank in valid:
        marks = _cut(valid[feature.rank].reshape(shape), parts.offsets[form.depth - 1])
        rows = list(map(_with_gaps, rows, marks))
    for level in reversed(range(form.depth)):
        rows = _blanked(rows, valid.get(level))
        if level:
            rows = _cut(rows, parts.offsets[level - 1])
    return rows


def _with_gaps(values: np.ndarray, valid: np.ndarray) -> np.ndarray:
    """The array, as one of objects with None at each place that isn't `valid`, if there is any."""
    if valid.all():
        return values
    # Not astype(object), which turns nanosecond times into bare integers.
    items = np.fromiter(values.flat, object, values.size).reshape(values.shape)
    items[~valid] = None
    return items


def _cut(entries: Any, offsets: np.ndarray) -> list[Any]:
    return [entries[start:stop] for start, stop in itertools.pairwise(offsets.tolist())]


def _blanked(entries: list[Any], valid: np.ndarray | None) -> list[Any]:
    """Sets the entries that aren't `valid` to None, in place, and returns the list."""
    if valid is not None:
        for at in np.flatnonzero(~valid).tolist():
            entries[at] = None
    return entries
