"""How large tables are, and how much of one a worker holds at a time."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.schemas.columns.parts import contiguous, offsets_of

T = TypeVar("T")
# What is too large to be held whole is worked on in parts of about this size.
PART_BYTES = 8 << 20
# Data of up to this many parts is held whole. Changing it may move the ends of a shard's blocks.
WHOLE_PARTS = 8
_LONG_VALUE_BYTES = 2 << 10
_WIDE_COLUMNS, _MAX_BATCH_FACTOR = 400, 4


def batch_size_factor(columns: int) -> int:
    """The factor by which to enlarge the batches of a table with this many columns.

    Each column has a fixed cost in every batch, so a wide table is read in fewer, larger batches.
    """
    return max(1, min(columns // _WIDE_COLUMNS, _MAX_BATCH_FACTOR))


def data_bytes(table: pa.Table) -> int:
    """A table's size, such that the sizes of its slices add up to it. `nbytes` doesn't do that."""
    return sum(map(_bytes, table.columns))


def _bytes(array: pa.ChunkedArray) -> int:
    kind = array.type
    if pa.types.is_struct(kind):
        return sum(map(_bytes, array.flatten()))
    if pa.types.is_large_list(kind):
        return 8 * len(array) + _bytes(pc.list_flatten(array))
    if pa.types.is_large_string(kind) or pa.types.is_large_binary(kind):
        return 8 * len(array) + int(pc.sum(pc.binary_length(array), min_count=0).as_py())
    return 0 if pa.types.is_null(kind) else len(array) * -(-int(kind.bit_width) // 8)


def row_bytes(table: pa.Table) -> np.ndarray:
    """What each row adds to `data_bytes`."""
    each = (_bytes_each(contiguous(column)) for column in table.columns)
    return sum(each, np.zeros(len(table), np.int64))


def _bytes_each(array: pa.Array) -> Any:
    """The size of each value: an array of sizes, or one int if the type has a fixed width."""
    kind = array.type
    if pa.types.is_struct(kind):
        return sum(map(_bytes_each, array.flatten()))
    if pa.types.is_large_list(kind):
        lengths = pc.list_value_length(array).fill_null(0).to_numpy()
        if isinstance(entries := _bytes_each(array.flatten()), int):
            return 8 + entries * lengths
        return 8 + np.diff(offsets_of(entries)[offsets_of(lengths)])
    if pa.types.is_large_string(kind) or pa.types.is_large_binary(kind):
        return 8 + pc.binary_length(array).fill_null(0).to_numpy()
    return 0 if pa.types.is_null(kind) else -(-int(kind.bit_width) // 8)


def part_slices(each: np.ndarray, whole_parts: int = 1) -> list[slice]:
    """Cuts rows, whose sizes are `each`, into slices of about `PART_BYTES`.

    Rows that add up to no more than `whole_parts` times that size stay in one slice.
    """
    offsets = offsets_of(each)
    if offsets[-1] <= whole_parts * PART_BYTES:
        return [slice(0, len(each))]
    starts = np.unique(offsets[:-1] // PART_BYTES, return_index=True)[1].tolist()
    return list(itertools.starmap(slice, itertools.pairwise([*starts, len(each)])))


def in_parts(items: Iterable[T], size_of: Callable[[T], int], parts: int = 1) -> Iterator[list[T]]:
    """Groups consecutive items into lists of about `parts` times `PART_BYTES`."""
    return group_by_size(items, size_of, parts * PART_BYTES)


def group_by_size(
    items: Iterable[T], size_of: Callable[[T], int], size: int, max_items: int | None = None
) -> Iterator[list[T]]:
    """Groups consecutive items into lists. Each ends once it reaches `size` or `max_items`."""
    group: list[T] = []
    held = 0
    for item in items:
        group.append(item)
        held += size_of(item)
        if held >= size or len(group) == max_items:
            yield group
            group, held = [], 0
    if group:
        yield group


def take_rows(table: pa.Table, rows: np.ndarray) -> pa.Table:
    """Selects rows like `table.take`, but with less memory where the rows are large.

    For a column of lists, `take` would first make an index of eight bytes for each value.
    """
    if not len(rows) or table.get_total_buffer_size() <= _LONG_VALUE_BYTES * len(table):
        return table.take(rows)
    positions = pa.array(rows)
    columns = [
        pa.concat_arrays([column.slice(row, 1).chunk(0) for row in rows.tolist()])
        if column.get_total_buffer_size() > _LONG_VALUE_BYTES * len(table)
        else column.take(positions)
        for column in table.columns
    ]
    return pa.Table.from_arrays(columns, schema=table.schema)
