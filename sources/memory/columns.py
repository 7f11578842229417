"""Whole columns that a program hands over, cut into tables."""

from typing import Any

import numpy as np

from shardmill.schemas.columns.python_columns import columns_table
from shardmill.schemas.columns.python_rows import is_structured
from shardmill.schemas.errors import DataError, quoted
from shardmill.sources.memory.rows import MAX_PIECE_ROWS, is_nest, map_members, size_of
from shardmill.sources.spooling import Batches


def with_fields(value: Any) -> Any:
    """A nest with each structured array in it as a dict of its fields."""
    if is_structured(value):
        value = {name: value[name] for name in value.dtype.names}
    return map_members(value, with_fields) if is_nest(value) else value


def column_batches(columns: dict[str, Any], size: int) -> Batches:
    """Converts whole columns to tables of about `size` bytes. Raises if their lengths differ."""
    lengths = {name: len(column) for name, column in columns.items()}
    if len(set(lengths.values())) != 1:
        found = ", ".join(f"{quoted(name)} has {rows:,}" for name, rows in lengths.items())
        raise DataError(
            f"The arrays in `data` need one number of rows, but {found or 'there are none'}."
        )
    rows, start = max(lengths.values()), 0
    while start < rows:
        row_bytes = sum(_column_row_bytes(column, start) for column in columns.values())
        stop = start + max(1, min(MAX_PIECE_ROWS, size // max(row_bytes, 1)))
        yield columns_table({name: column[start:stop] for name, column in columns.items()})
        start = stop


def _column_row_bytes(column: Any, start: int) -> int:
    some = column[start : start + 16]
    typed = hasattr(some, "nbytes") and getattr(some, "dtype", None) != np.dtype(object)
    return int((some.nbytes if typed else size_of(list(some))) // len(some))
