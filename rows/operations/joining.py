"""`join`: adds a side table's columns to each row, by key."""

import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.records.files.sharing import Shared
from shardmill.records.files.tables import load_table
from shardmill.rows.operations.side_rows import KEY, SideRows, TimedRows
from shardmill.rows.operations.times import TIME, are_known, epoch_dtype, in_unit_of, times_of
from shardmill.rows.operations.tracked_rows import (
    TrackedRows,
    exact_keys,
    first_of_each,
    group_numbers,
    one_value,
    require,
    time_feature,
)
from shardmill.rows.unit_reader import UnitReader
from shardmill.rows.units import Unit
from shardmill.schemas import nests
from shardmill.schemas.columns import sizes
from shardmill.schemas.columns.listing import list_feature, lists_of
from shardmill.schemas.columns.parts import contiguous, offsets_of
from shardmill.schemas.dtypes import FLOAT64, DType
from shardmill.schemas.errors import DataError, UsageError, listed, quoted
from shardmill.schemas.features import RowSchema
from shardmill.schemas.spec.operations import AsOf, Join

# About what a row's key and its place in an index take.
KEY_BYTES = 48
# Each process holds a side table of up to this many parts' size.
_HELD_PARTS = 16
# Rows that a join would grow by more than this many parts are joined a part at a time.
JOINED_PARTS = 16


@dataclass(frozen=True)
class SideTable:
    """The surveyed table of one `join`, which it adds to the source's rows.

    `bytes` is about how much memory it would take, with its index. One that `is_large` is never
    held whole: its rows are matched through the exchange. `key_dtypes` are the source's.
    """

    spec: Join
    where: str
    reader: UnitReader
    units: Shared[list[Unit]]
    rows: int
    bytes: int
    is_large: bool
    key_dtypes: tuple[DType, ...]

    @staticmethod
    def of(
        spec: Join,
        where: str,
        reader: UnitReader,
        units: Shared[list[Unit]],
        key_dtypes: tuple[DType, ...],
    ) -> "SideTable":
        rows = sum(unit.rows for unit in units.value)
        # A unit's size counts each word of a categorical column once, and a column's size doesn't.
        counted = (sum(each.bytes for each in own) for own in (units.value, reader.source.columns))
        size = max(counted) + KEY_BYTES * rows
        return SideTable(
            spec,
            where,
            reader,
            units,
            rows,
            size,
            size > _HELD_PARTS * sizes.PART_BYTES,
            key_dtypes,
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return SideTable, tuple(getattr(self, field.name) for field in fields(self))

    @property
    def row_bytes(self) -> int:
        return self.bytes // self.rows

    @property
    def _added(self) -> dict[str, str]:
        return self.spec.added(self.reader.source.schema.names)

    def schema(self, schema: RowSchema) -> RowSchema:
        side = self.reader.source.schema
        for name in self.spec.side_keys:
            one_value(side, name, f"{self.where}, in the side table")
        if both := [name for name in self._added.values() if name in schema]:
            raise UsageError(
                f'{self.where}: both tables have {listed(both)}. Give a `prefix`, such as "side_".'
            )
        if self.spec.many:
            return self._with_lists(schema, self.spec.many)
        if self.spec.as_of:
            self._check_times(schema, self.spec.as_of)
        levels = {0} if self.spec.how == "left" else set()
        return schema.updated(
            replace(side[own].with_nullable_levels(levels), name=name)
            for own, name in self._added.items()
        )

    def _with_lists(self, schema: RowSchema, group: str) -> RowSchema:
        if nests.find(schema.structure, group):
            raise UsageError(
                f"{self.where}: the rows already have {quoted(group)}. Give `many` a new name."
            )
        if not (added := self._added):
            raise UsageError(f"{self.where}: the side table has only its key, so nothing to list.")
        side, names = self.reader.source.schema, tuple(added.values())
        lists = [replace(list_feature(side[own], self.where), name=added[own]) for own in added]
        members = nests.Group("dict", tuple(n.removeprefix(f"{group}/") for n in names), names)
        structure = nests.overlaid(schema.structure, nests.Group("dict", (group,), (members,)))
        return RowSchema((*schema.features, *lists), structure)

    def _check_times(self, schema: RowSchema, as_of: AsOf) -> None:
        ours = time_feature(schema, as_of.time, self.where)
        side_where = f"{self.where}, in the side table"
        theirs = time_feature(self.reader.source.schema, as_of.side_name, side_where)
        if _clock(ours.dtype) != _clock(theirs.dtype):
            raise UsageError(
                f"{self.where}: {quoted(ours.name)} is {ours.dtype}, and the side table's "
                f"{quoted(theirs.name)} is {theirs.dtype}, so it is unclear which is earlier. "
                "Declare the side table's dtype under this join's `features`."
            )

    def wanted(self, table: pa.Table, schema: RowSchema) -> pa.Table:
        """The KEY of each of the source's rows; and for `as_of`, its TIME in the side's unit."""
        as_of = self.spec.as_of
        require(table, [*self.spec.key, *([as_of.time] if as_of else [])], self.where)
        for name, dtype in zip(self.spec.key, self.key_dtypes, strict=True):
            if (wide := side_key_dtype(dtype)) != dtype:
                column = contiguous(table[name])
                values = dtype.to_values(column).astype(np.float64)
                widened = pa.array(values, mask=np.asarray(column.is_null()))
                table = table.set_column(table.schema.get_field_index(name), name, widened)
                schema = schema.updated([replace(schema[name], dtype=wide)])
        keys = exact_keys(table, schema, self.spec.key)
        if as_of is None:
            return pa.table({KEY: keys})
        ours, theirs = schema[as_of.time].dtype, self.reader.source.schema[as_of.side_name].dtype
        known = are_known(table[as_of.time], ours)
        times = in_unit_of(np.where(known, times_of(table[as_of.time], ours), 0), ours, theirs)
        # No side row has the empty key.
        return pa.table({KEY: pc.if_else(known, keys, pa.scalar(b"", keys.type)), TIME: times})

    def joined(
        self, rows: TrackedRows, schema: RowSchema, matches: str | None
    ) -> Iterator[TrackedRows]:
        """The rows with the side table's columns, in parts if they have grown large.

        For a large table, `matches` is the file of those of its rows that these need.
        """
        if not self.is_large:
            side = self._whole
        else:
            side = (TimedRows if self.spec.as_of else SideRows)(
                load_table(matches) if matches else self.indexed([self._no_rows()]).table
            )
        wanted = self.wanted(rows.table, schema)
        if isinstance(side, TimedRows):
            self._check_units(wanted, side, schema)
            every = side.latest(contiguous(wanted[KEY]), wanted[TIME].to_numpy())
        else:
            every = side.find(contiguous(wanted[KEY]))
        for some in side.parts_of(every, JOINED_PARTS):
            table, found = rows.table[some], every[some]
            # The first part carries the account so far.
            part = TrackedRows(table) if some.start else replace(rows, table=table)
            part.matched[self.where] = len(found) - found.null_count
            for own, name in self._added.items():
                column = contiguous(side.table[own].take(found))
                part.put(
                    name, column.fill_null(pa.scalar([], column.type)) if self.spec.many else column
                )
            if self.spec.how == "inner":
                part.keep(np.asarray(found.is_valid()), "join")
            yield part

    def _check_units(self, wanted: pa.Table, side: TimedRows, schema: RowSchema) -> None:
        """Raises if both times are plain numbers, and seem to count in different units."""
        as_of = self.spec.as_of
        if as_of is None or schema[as_of.time].dtype.is_temporal:
            return
        ours, theirs = epoch_dtype(wanted[TIME].to_numpy()), side.epoch_dtype
        if ours and theirs and ours != theirs:
            raise DataError(
                f"{self.where}: {quoted(as_of.time)} seems to be {ours}, and the side table's "
                f"{quoted(as_of.side_name)} {theirs}, so their numbers can't be compared.\n"
                "Declare those dtypes: the first under `features`, and the second under this "
                "join's `features`."
            )

    def read(self, unit: Unit) -> pa.Table:
        """Reads a unit of the side table, and adds its KEY column.

        Rows that miss a part of their key are left out, since a missing value matches nothing.
        """
        table = self.reader.read(unit)[0].table
        for name in self.spec.side_keys:
            table = table.filter(pc.invert(table[name].is_null(nan_is_null=True)))
        return self._keyed(table)

    def _keyed(self, table: pa.Table) -> pa.Table:
        schema = self.reader.source.schema
        if as_of := self.spec.as_of:
            name, dtype = as_of.side_name, schema[as_of.side_name].dtype
            table = table.filter(are_known(table[name], dtype))
            table = table.append_column(TIME, pa.array(times_of(table[name], dtype)))
        for name, dtype in zip(self.spec.side_keys, self.key_dtypes, strict=True):
            if dtype != schema[name].dtype:
                table = table.filter(_are_held_by(dtype, table[name].to_numpy()))
                held = table[name].to_numpy().astype(dtype.numpy).astype(np.float64)
                table = table.set_column(table.schema.get_field_index(name), name, pa.array(held))
        return table.append_column(KEY, exact_keys(table, schema, self.spec.side_keys))

    def indexed(self, tables: Iterable[pa.Table]) -> SideRows:
        """Indexes the tables that `read` gave. A plain join raises if two rows have one key."""
        table, schema = pa.concat_tables(tables), self.reader.source.schema
        if self.spec.as_of:
            return TimedRows(table)
        rows = SideRows(self._listed(table) if self.spec.many else table)
        if (repeated := rows.repeated()) is not None:
            row = rows.table.take([repeated])
            key = [
                schema[n].dtype.to_logical(row[n].chunk(0))[0].as_py() for n in self.spec.side_keys
            ]
            raise DataError(
                f"{self.units.value[0].pieces[0].piece.file.name}: the key {listed(key)} is in "
                "more than one row, so it is unclear which to join. Keep one row for each key, or "
                "give `as_of` or `many`."
            )
        return rows

    def _listed(self, table: pa.Table) -> pa.Table:
        """For `many`: one row for each key, with lists of the other columns' values."""
        groups, schema = group_numbers(table[KEY]), self.reader.source.schema
        order, offsets = np.argsort(groups, kind="stable"), offsets_of(np.bincount(groups))
        lists = {n: lists_of(schema[n], table[n].take(order), offsets) for n in self._added}
        return pa.table(lists | {KEY: table[KEY].take(first_of_each(groups))})

    @functools.cached_property
    def _whole(self) -> SideRows:
        return self.indexed(map(self.read, self.units.value))

    def _no_rows(self) -> pa.Table:
        columns = [(f.name, f.column_type) for f in self.reader.source.schema.features]
        return self._keyed(pa.schema(columns).empty_table())


def side_key_dtype(dtype: DType) -> DType:
    """The dtype that a side table's key is read with. It must not round any."""
    return FLOAT64 if dtype.family == "float" else dtype


def _are_held_by(dtype: DType, values: np.ndarray) -> np.ndarray:
    """Which float64 values a narrower float holds exactly, or as its shortest digits."""
    with np.errstate(over="ignore"):
        narrow = values.astype(dtype.numpy)
    held = narrow.astype(np.float64) == values
    fractions = ~held & (values != np.floor(values))
    held[fractions] = narrow[fractions].astype(str).astype(np.float64) == values[fractions]
    return np.asarray(held)


def _clock(dtype: DType) -> str:
    """The kind of clock that a dtype's times are on. Only times on one can be compared."""
    if dtype.family in ("date", "timestamp"):
        return "zoned" if getattr(dtype.logical, "tz", None) else "local"
    return dtype.family if dtype.is_temporal else "number"


def joined_schema(schema: RowSchema, sides: Iterable[SideTable]) -> RowSchema:
    """The features of rows once each of the side tables has been joined to them."""
    for side in sides:
        schema = side.schema(schema)
    return schema
