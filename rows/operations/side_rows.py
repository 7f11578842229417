"""Rows of a side table, indexed by their keys."""

import functools
import itertools
from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.rows.exchange.sorting import SortedRows
from shardmill.rows.operations.times import TIME, epoch_dtype, places_among
from shardmill.rows.operations.tracked_rows import first_of_each, group_numbers
from shardmill.schemas.columns import sizes
from shardmill.schemas.columns.parts import contiguous
from shardmill.schemas.hashing import hash_text

# The column with each row's `exact_keys`.
KEY = "\0key"
# The column that says which slice of the source asks for a key.
SLICE = "\0slice"


class SideRows:
    """Side rows that can be looked up by their KEY.

    It keeps the keys' hashes sorted, since Arrow's `index_in` would hash all rows again for each
    call.
    """

    def __init__(self, table: pa.Table) -> None:
        self.table = table.combine_chunks()
        hashes = np.concatenate(
            [np.empty(0, np.uint64), *map(hash_text, table[KEY].chunks)], dtype=np.uint64
        )
        self._order = np.argsort(hashes)
        self._hashes = hashes[self._order]
        same = np.flatnonzero(self._hashes[1:] == self._hashes[:-1])
        self._alike = np.unique(self._order[np.concatenate([same, same + 1])])

    def parts_of(self, found: pa.Array, whole_parts: int = 1) -> list[slice]:
        """Cuts the row numbers that `find` gave into slices of about a part's bytes.

        It goes by the rows' real sizes, as a frequent key may have a long row.
        """
        each = self._row_bytes.take(found).fill_null(0).to_numpy()
        return sizes.part_slices(each, whole_parts)

    @functools.cached_property
    def _row_bytes(self) -> pa.Array:
        return pa.array(sizes.row_bytes(self.table))

    def repeated(self) -> int | None:
        """The first row that has the key of an earlier one."""
        groups = group_numbers(self.table[KEY].take(self._alike))
        return next(iter(self._alike[groups != np.arange(len(groups))].tolist()), None)

    def find(self, keys: pa.Array) -> pa.Array:
        """The row that has each key, or null."""
        if not len(self.table):
            return pa.nulls(len(keys), pa.int64())
        places = self._hashes.searchsorted(np.sort(hash_text(keys)))
        near = self._order[np.minimum(places, len(self._order) - 1)]
        near = np.concatenate([near, self._alike])
        return pa.array(near).take(pc.index_in(keys, contiguous(self.table[KEY].take(near))))


class TimedRows(SideRows):
    """Rows that may share a key, for `as_of`. Of those with one key and time, the last counts."""

    def __init__(self, table: pa.Table) -> None:
        groups = group_numbers(table[KEY])
        self._keys = SideRows(table.select([KEY]).take(first_of_each(groups)))
        order = np.lexsort((times := table[TIME].to_numpy(), groups))
        self.table = table.take(order).combine_chunks()
        self._groups, self._times = groups[order], times[order]

    @functools.cached_property
    def epoch_dtype(self) -> str | None:
        return epoch_dtype(self._times)

    def latest(self, keys: pa.Array, times: np.ndarray) -> pa.Array:
        """The last row with each key whose time is not after the one beside it, or null."""
        if not len(self.table):
            return pa.nulls(len(keys), pa.int64())
        groups = self._keys.find(keys).fill_null(-1).to_numpy()
        rows = places_among(self._groups, self._times, groups, times, "right") - 1
        return pa.array(rows, mask=(rows < 0) | (self._groups[rows] != groups))


def latest_for(
    offered: Iterable[pa.Table], wanted: Iterable[pa.Table], scratch: str
) -> Iterator[tuple[pa.Table, np.ndarray]]:
    """As `TimedRows.latest`, for any number of rows. Yields rows, and the SLICE that wants each."""
    first = next(offered := iter(offered))
    schema = first.schema.append(pa.field(SLICE, pa.int64()))

    def padded(table: pa.Table) -> pa.Table:
        given = dict(zip(table.column_names, table.columns, strict=True))
        columns = [
            given[f.name] if f.name in given else pa.nulls(len(table), f.type) for f in schema
        ]
        return pa.Table.from_arrays(columns, schema=schema)

    last = schema.empty_table()
    for part in SortedRows(
        map(padded, itertools.chain([first], offered, wanted)), [KEY, TIME], scratch
    ):
        table = pa.concat_tables([last, part]).combine_chunks()
        is_offer, groups = np.asarray(table[SLICE].is_null()), group_numbers(table[KEY])
        rows = np.maximum.accumulate(np.where(is_offer, np.arange(len(table)), -1))
        last = table.take(rows[-1:][rows[-1:] >= 0])
        asks = np.flatnonzero(~is_offer & (rows >= 0) & (groups[rows] == groups))
        slices = contiguous(table[SLICE]).take(asks).to_numpy()
        slices, rows = np.divmod(np.unique(slices * len(table) + rows[asks]), len(table))
        table = table.drop_columns(SLICE)
        for some in sizes.part_slices(sizes.row_bytes(table)[rows]) if len(rows) else ():
            yield table.take(rows[some]), slices[some]
