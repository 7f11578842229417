"""`pack`: lays the lists of many rows end to end, in rows of one length."""

import bisect
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from shardmill.reader.tokenizers import PACK_FEATURES, POSITIONS, SEGMENTS
from shardmill.rows.operations.tracked_rows import BOOKKEEPING, TrackedRows, require
from shardmill.schemas.columns.parts import contiguous, offsets_of, positions_in, take_apart
from shardmill.schemas.columns.tensor_columns import stacked_column
from shardmill.schemas.convert.fills import physical_fill
from shardmill.schemas.dtypes import parse_dtype
from shardmill.schemas.errors import UsageError, quoted
from shardmill.schemas.faults import Fault
from shardmill.schemas.features import Feature, RowSchema
from shardmill.schemas.spec.operations import Pack

# Packed rows are made this many slots at a time.
_TABLE_SLOTS = 1 << 19
# The label that PyTorch's and Hugging Face's losses skip.
_IGNORED = -100


@dataclass(frozen=True)
class Packer:
    """Packs rows of the features `source`. A packed row's place in errors is its first row's.

    In an append, the spec `is_fixed`, so no change to it is asked for.
    """

    spec: Pack
    where: str
    source: RowSchema
    is_fixed: bool

    @property
    def schema(self) -> RowSchema:
        """The features of packed rows. Raises if the source's don't suit."""
        self.source.resolve(self.spec.features, self.where)
        features = []
        for name in dict.fromkeys(self.spec.features):
            own = self.source.by_name.get(name)
            if name in PACK_FEATURES:
                raise UsageError(f"{self.where}: it adds {quoted(name)}. Rename that feature.")
            is_list = own and own.rank == 1 and own.kind != "sparse"
            if not (own and is_list and own.dtype.family in ("int", "float", "bool")):
                raise UsageError(
                    f"{self.where}: {quoted(name)} is {own.describe() if own else 'a group'}, and "
                    "not a list of numbers. A `map` with a `tokenizer` makes those of text."
                )
            self._separator(name)
            features.append(
                Feature(name, own.dtype, shape=(self.spec.length,), fill=own.fill, ids=own.ids)
            )
        added = (
            Feature(name, parse_dtype("int32"), shape=(self.spec.length,)) for name in PACK_FEATURES
        )
        return RowSchema((*features, *added))

    def keep_packable(self, rows: TrackedRows) -> np.ndarray:
        """Rejects the rows that can't be packed, and drops other features.

        Returns the position that each remaining row had.
        """
        names, faults = list(dict.fromkeys(self.spec.features)), []
        require(rows.table, names, self.where)
        parts = {name: take_apart(self.source[name], rows.table[name]) for name in names}
        lengths = np.diff(parts[names[0]].offsets[0])
        for name, own in parts.items():
            self._check_fill(name, own.values)
            for level, valid in own.valid.items():
                gaps = own.rows_of(np.flatnonzero(~valid), level).tolist()
                faults += [
                    Fault(row, name, "a value is missing", "`filter` it out") for row in gaps
                ]
            sizes = np.diff(own.offsets[0])
            for row in np.flatnonzero(sizes != lengths).tolist():
                reason = f"it has {sizes[row]:,} values, and {quoted(names[0])} {lengths[row]:,}"
                faults.append(Fault(row, name, reason, "give them one length"))
        room = self.spec.length - self._separators
        for row in np.flatnonzero(lengths > room).tolist() if self.spec.mode == "fit" else ():
            reason = f"its {lengths[row]:,} values are more than the {room:,} that fit in a row"
            fix = (
                f"use `mode: concat`, or a greater `length`, or `filter: len({names[0]}) <= {room}`"
            )
            faults.append(Fault(row, names[0], reason, fix))
        rows.reject(faults)
        rows.table = rows.table.select([*names, *BOOKKEEPING])
        return np.delete(np.arange(len(lengths)), [fault.row for fault in faults])

    def apply(self, table: pa.Table) -> Iterator[tuple[pa.Table, int]]:
        """Yields tables of packed rows, each with the number of its slots that are filled."""
        schema, length = self.schema, self.spec.length
        values = {}
        for name in dict.fromkeys(self.spec.features):
            parts = take_apart(self.source[name], table[name])
            ends = parts.offsets[0][1:] if self._separators else np.empty(0, np.int64)
            values[name] = np.insert(parts.values, ends, self._separator(name))
        sizes = np.diff(parts.offsets[0]) + self._separators
        starts, owners = offsets_of(sizes), np.flatnonzero(sizes)
        if self.spec.mode == "fit":
            rows = fitted_rows(sizes[owners], length)
            order = np.argsort(rows, kind="stable")
            owners, rows = owners[order], rows[order]
            starts, sizes = starts[owners], sizes[owners]
        else:
            cuts = np.union1d(starts, np.arange(0, starts[-1], length))
            owners = np.searchsorted(starts, cuts[:-1], "right") - 1
            starts, sizes, rows = cuts[:-1], np.diff(cuts), cuts[:-1] // length
        # Each segment now has a row, a start among the values, a size and a source row.
        firsts = np.append(np.flatnonzero(np.diff(rows, prepend=-1)), len(rows))
        step = max(1, _TABLE_SLOTS // length)
        for bounds in (firsts[at : at + step + 1] for at in range(0, len(firsts) - 1, step)):
            some = slice(bounds[0], bounds[-1])
            offsets = offsets_of(sizes[some])
            positions = positions_in(offsets)
            taken = np.repeat(starts[some], sizes[some]) + positions
            flat = {name: own[taken] for name, own in values.items()} | {POSITIONS: positions}
            flat[SEGMENTS] = np.repeat(positions_in(bounds - bounds[0]) + 1, sizes[some])
            is_filled = np.arange(length) < np.diff(offsets[bounds - bounds[0]])[:, None]
            columns = {
                name: contiguous(table[name].take(owners[bounds[:-1]])) for name in BOOKKEEPING
            }
            for feature in schema.features:
                padded = np.full(is_filled.shape, feature.fill or 0, feature.dtype.numpy)
                padded[is_filled] = flat[feature.name]
                columns[feature.name] = stacked_column(feature, padded)
            yield pa.table(columns), len(positions)

    def _check_fill(self, name: str, values: np.ndarray) -> None:
        """Refuses to pad labels with 0, which a loss would take for a token."""
        if self.source[name].fill is None and values.dtype.kind == "i" and not self.is_fixed:
            negative = values[values < 0]
            if len(negative) and (negative == _IGNORED).all():
                raise UsageError(
                    f"{self.where}: {quoted(name)} marks labels to skip with {_IGNORED}, but would "
                    f"be padded with 0.\nDeclare `features: {{{name}: {{fill: {_IGNORED}}}}}`, "
                    "or a `fill` of 0."
                )

    @property
    def _separators(self) -> int:
        return int(self.spec.separator is not None)

    def _separator(self, name: str) -> Any:
        dtype, fill = self.source[name].dtype, self.source[name].fill
        given = (self.spec.separators or {}).get(name, fill or 0)
        value = bool(given) if dtype.family == "bool" and given in (0, 1) else given
        return physical_fill(value, dtype, f"{self.where}, `separator`")


def fitted_rows(sizes: np.ndarray, length: int) -> np.ndarray:
    """Assigns lists of these sizes to rows of `length`, and returns each list's row.

    Going from the largest, each list takes the fullest row that it fits in.

    Rows are numbered in the order of their first members.
    """
    rows, count = np.empty(len(sizes), np.int64), 0
    # The rows by the room that they have left, and the amounts of room that occur, in order.
    by_room: dict[int, list[int]] = {}
    rooms: list[int] = []
    order = np.argsort(-sizes, kind="stable")
    for member, size in zip(order.tolist(), sizes[order].tolist(), strict=True):
        if (at := bisect.bisect_left(rooms, size)) == len(rooms):
            row, room, count = count, length, count + 1
        else:
            row = by_room[room := rooms[at]].pop()
            if not by_room[room]:
                del by_room[room], rooms[at]
        rows[member] = row
        if room - size not in by_room:
            bisect.insort(rooms, room - size)
        by_room.setdefault(room - size, []).append(row)
    return np.argsort(np.argsort(np.unique(rows, return_index=True)[1]))[rows]
