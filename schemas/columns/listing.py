"""Gathers the values of several rows into one row's list."""

from dataclasses import replace

import numpy as np
import pyarrow as pa

from shardmill.schemas.columns.parts import (
    contiguous,
    dense_offsets,
    nest,
    put_together,
    shapes_of,
    take_apart,
)
from shardmill.schemas.errors import UsageError, quoted
from shardmill.schemas.features import Feature


def list_feature(entry: Feature, where: str) -> Feature:
    """The feature whose rows are lists of any length of `entry`'s values."""
    if entry.kind == "sparse":
        raise UsageError(
            f"{where}: {quoted(entry.name)} is {entry.describe()}, which can't be put in a list. "
            "Leave it out, or make it dense with a `map`."
        )
    is_block = entry.kind == "dense" and entry.is_static and not entry.nullable
    return replace(
        entry,
        kind="ragged",
        shape=(None, *entry.shape),
        nullable=tuple(level + 1 for level in entry.nullable),
        inner_dims=entry.rank if is_block else entry.inner_dims,
        stored_shape=None,
        is_late=False,
    )


def lists_of(entry: Feature, column: pa.Array | pa.ChunkedArray, offsets: np.ndarray) -> pa.Array:
    """A column of `list_feature(entry)`, whose rows begin at these offsets in `column`."""
    if entry.kind == "dense" and entry.rank:
        parts = take_apart(entry, column)
        parts.offsets = dense_offsets(shapes_of(entry, parts))
        column = put_together(replace(entry, kind="ragged"), parts)
    return nest(offsets, contiguous(column))
