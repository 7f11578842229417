"""Changes the kind or shape of a feature's values, and says which rows don't fit."""

from dataclasses import replace

import numpy as np
import pyarrow as pa

from shardmill.schemas.columns.parts import Parts, dense_offsets, shapes_of, take_apart
from shardmill.schemas.features import Feature

# The rows that don't fit, each with the reason.
Misfits = dict[int, str]


def reshape(parts: Parts, have: Feature, want: Feature) -> Parts | Misfits:
    """The same values in the wanted kind and shape, or else the rows that don't fit it."""
    if "sparse" in (have.kind, want.kind) and (have.kind, have.rank) != (want.kind, want.rank):
        return dict.fromkeys(range(parts.rows), f"is {have.describe()}, not {want.describe()}")
    if have.kind == want.kind == "ragged" and have.rank == want.rank:
        return _check_lengths(parts, want) or parts
    dense = _rectangular(parts, have) if have.kind == "ragged" else _with_shapes(parts, have)
    if not isinstance(dense, Parts):
        return dense
    assert dense.shapes is not None
    there, counts = dense.is_valid(0), np.diff(dense.offsets[0])
    dims = np.array([-1 if dim is None else dim for dim in want.shape], np.int64)
    if want.is_scalar:
        return _wrong_shapes(dense.shapes, counts > 1, want) or _single(dense, want)
    if have.rank == want.rank:
        # Lists with no entries say nothing about the dimensions inside them.
        unseen = (np.cumprod(dense.shapes, axis=1) == 0) & (have.kind == "ragged")
        unseen = np.pad(unseen[:, :-1], ((0, 0), (1, 0)))
        shapes = np.where(unseen & (dims >= 0), dims, dense.shapes)
        wrong = ((shapes != dims) & (dims >= 0)).any(axis=1)
    else:
        # Only a flat list is folded; any other change of rank must keep the order of its axes.
        known = int(dims[dims >= 0].prod())
        shapes = np.where(dims >= 0, dims, counts[:, None] // max(known, 1))
        wrong = (shapes.prod(axis=1) != counts) | ((dims < 0).sum() > 1) & (counts > 0)
        wrong |= (have.rank > 1) & (want.rank > 1) & _axes_differ(dense.shapes, shapes)
    if misfits := _wrong_shapes(dense.shapes, wrong & there, want):
        return misfits
    shapes = shapes * there[:, None]
    if want.kind == "ragged":
        return Parts(dense.values, dense_offsets(shapes), dense.valid)
    return replace(dense, shapes=shapes if want.has_shapes else None)


def _with_shapes(parts: Parts, have: Feature) -> Parts:
    """Dense or sparse parts in their general form, where even a scalar has a list and a shape."""
    shapes = shapes_of(have, parts)
    if not have.is_scalar:
        return replace(parts, shapes=shapes)
    there = parts.is_valid(0)
    values = parts.values.filter(there) if have.dtype.is_text else parts.values[there]
    return Parts(values, [np.append(0, np.cumsum(there))], parts.valid, shapes)


def _single(dense: Parts, want: Feature) -> Parts:
    """Lists of one value as scalars. An empty list is a missing value."""
    starts = dense.offsets[0]
    firsts = pa.array(starts[:-1], mask=np.diff(starts) == 0)
    return take_apart(want, want.dtype.to_array(dense.values).take(firsts))


def _rectangular(parts: Parts, have: Feature) -> Parts | Misfits:
    """Ragged parts as dense ones with a shape for each row, or the rows that can't be dense."""
    misfits: Misfits = {}
    shapes = np.zeros((parts.rows, have.rank), np.int64)
    for level, offsets in enumerate(parts.offsets):
        lengths, starts = np.diff(offsets), parts.row_offsets(level)
        filled = np.diff(starts) > 0
        shapes[filled, level] = lengths[starts[:-1][filled]]
        uneven = np.flatnonzero(lengths != np.repeat(shapes[:, level], np.diff(starts)))
        misfits |= dict.fromkeys(
            parts.rows_of(uneven, level).tolist(), "has lists of unequal length"
        )
    for level, valid in parts.valid.items():
        rows = parts.rows_of(np.flatnonzero(~valid), level).tolist() if level else []
        misfits |= dict.fromkeys(
            rows, "has a missing value inside, which a dense tensor can't hold"
        )
    there = {0: parts.valid[0]} if 0 in parts.valid else {}
    return misfits or Parts(parts.values, [parts.row_offsets()], there, shapes)


def _check_lengths(parts: Parts, want: Feature) -> Misfits:
    """The rows of a ragged feature that have a list of another length than `want` fixes."""
    misfits: Misfits = {}
    for level, dim in enumerate(want.shape):
        if dim is not None:
            lengths = np.diff(parts.offsets[level])
            wrong = np.flatnonzero((lengths != dim) & parts.is_valid(level))
            for row, length in zip(parts.rows_of(wrong, level), lengths[wrong], strict=True):
                misfits[int(row)] = f"has a list of {length} where {want.describe()} has {dim}"
    return misfits


def _axes_differ(before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """Which rows' shapes differ by more than dimensions of size 1."""
    width = max(before.shape[1], after.shape[1])

    def squeezed(shapes: np.ndarray) -> np.ndarray:
        padded = np.pad(shapes, ((0, 0), (0, width - shapes.shape[1])), constant_values=1)
        return np.take_along_axis(padded, np.argsort(padded == 1, axis=1, kind="stable"), axis=1)

    return np.asarray((squeezed(before) != squeezed(after)).any(axis=1))


def _wrong_shapes(shapes: np.ndarray, wrong: np.ndarray, want: Feature) -> Misfits:
    return {
        int(row): f"has shape {shapes[row].tolist()}, which doesn't fit {want.describe()}"
        for row in np.flatnonzero(wrong)
    }
