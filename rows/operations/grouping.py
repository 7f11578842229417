"""`group`: one row for each key, whose other features are lists."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.records.shards.framing import MAX_RECORD_BYTES
from shardmill.rows.exchange.sorting import SortedRows
from shardmill.rows.operations.times import are_known, times_of
from shardmill.rows.operations.tracked_rows import (
    BOOKKEEPING,
    ENTITY,
    PARTITION,
    SPLIT,
    KeyNumbers,
    TrackedRows,
    exact_keys,
    one_value,
    place_of,
    require,
)
from shardmill.schemas import nests
from shardmill.schemas.columns import sizes
from shardmill.schemas.columns.listing import list_feature, lists_of
from shardmill.schemas.columns.parts import contiguous, offsets_of, positions_in
from shardmill.schemas.errors import DataError, UsageError, quoted
from shardmill.schemas.features import RowSchema
from shardmill.schemas.spec.operations import Group

_RANK = "\0rank "


@dataclass(frozen=True)
class Grouper:
    """Makes one row of all the rows that share a key.

    A group lies in one split and one partition. Errors give its first row's place in the source.
    """

    spec: Group
    where: str

    def schema(self, schema: RowSchema) -> RowSchema:
        for name in self.spec.order:
            dtype = one_value(schema, name, self.where).dtype
            if dtype.family == "complex" or (dtype.family == "decimal" and dtype.is_text):
                raise UsageError(
                    f"{self.where}: {quoted(name)} is {dtype}, which can't order rows. "
                    "Declare it as float64."
                )
        by = schema.resolve(self.spec.by, self.where)
        features = (
            schema[n] if n in by else list_feature(schema[n], self.where) for n in schema.names
        )
        return replace(
            schema, features=tuple(features), structure=nests.without_markers(schema.structure)
        )

    def keys(self, table: pa.Table, schema: RowSchema) -> pa.Array:
        """For each row, bytes that are equal just for the rows of one group."""
        by = schema.resolve(self.spec.by, self.where)
        require(table, [*by, *self.spec.order], self.where)
        places = [
            table[name].cast(pa.large_string())
            for name in (SPLIT, PARTITION)
            if name in table.schema.names
        ]
        parts = (contiguous(part).cast(pa.large_binary()) for part in places)
        return pc.binary_join_element_wise(
            *parts, exact_keys(table, schema, by), pa.scalar(b"/", pa.large_binary())
        )

    def apply(
        self,
        tables: Iterable[pa.Table],
        account: TrackedRows,
        schema: RowSchema,
        piece_bytes: int,
        scratch: str,
    ) -> Iterator[pa.Table]:
        """Yields tables of groups, in the order in which they first occur in `tables`."""
        by = [ENTITY, *(_RANK + name for name in self.spec.order)]
        rows = SortedRows(self._ranked(tables, schema), by, scratch)
        account.filtered["group"] += rows.rows
        for table in self._whole_groups(rows):
            starts = _starts(table)
            each = np.add.reduceat(sizes.row_bytes(table), starts)
            firsts = np.unique(offsets_of(each)[:-1] // piece_bytes, return_index=True)[1]
            for some, stop in zip(
                np.split(starts, firsts[1:]), [*starts[firsts[1:]], len(table)], strict=True
            ):
                account.filtered["group"] -= len(some)
                yield self._lists(table[some[0] : stop], some - some[0], schema)

    def _ranked(self, tables: Iterable[pa.Table], schema: RowSchema) -> Iterator[pa.Table]:
        numbers = KeyNumbers()
        for table in map(pa.Table.combine_chunks, tables):
            table = table.append_column(ENTITY, numbers.of(self.keys(table, schema)))
            for name in dict.fromkeys(self.spec.order):
                rank, dtype = table[name], schema[name].dtype
                if dtype.family == "float":
                    rank = pa.array(times_of(rank, dtype), mask=~are_known(rank, dtype))
                table = table.append_column(_RANK + name, rank)
            yield table

    def _whole_groups(self, rows: SortedRows) -> Iterator[pa.Table]:
        """The sorted rows, up to `max` of each group, in tables that share no group."""
        last: list[pa.Table] = []
        for part in rows:
            table = pa.concat_tables([*last, part])
            if self.spec.max:
                table = table.filter(
                    positions_in(np.append(_starts(table), len(table))) < self.spec.max
                )
            start = int(_starts(table)[-1])
            if rows.is_whole:
                yield table
                return
            last = [table[start:]]
            if sizes.data_bytes(last[0]) > MAX_RECORD_BYTES:
                raise DataError(
                    f"{self.where}: the group of {place_of(last[0], 0)} is over 2 GiB, which no "
                    "row can hold. Give a `max`."
                )
            if start:
                yield table[:start]
        yield from last

    def _lists(self, table: pa.Table, starts: np.ndarray, schema: RowSchema) -> pa.Table:
        single = {*schema.resolve(self.spec.by, self.where), *BOOKKEEPING, PARTITION}
        listed, offsets = set(schema.names), np.append(starts, len(table))
        return pa.table(
            {
                name: contiguous(table[name].take(starts))
                if name in single
                else lists_of(schema[name], table[name], offsets)
                for name in table.column_names
                if name in single or name in listed
            }
        )


def _starts(table: pa.Table) -> np.ndarray:
    return np.flatnonzero(np.diff(table[ENTITY].to_numpy(), prepend=-1))
