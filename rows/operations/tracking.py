"""Reads a unit of the source as rows that remember where they came from, and joins them."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from shardmill.records.files.tables import load_table
from shardmill.rows.batches import Batch, read_unit, take_parsed
from shardmill.rows.operations.joining import JOINED_PARTS, SideTable, joined_schema
from shardmill.rows.operations.tracked_rows import BOOKKEEPING, TrackedRows
from shardmill.rows.unit_reader import UnitReader
from shardmill.rows.units import Unit
from shardmill.schemas.columns import sizes
from shardmill.schemas.columns.coded import decode_dictionaries
from shardmill.schemas.columns.parts import offsets_of
from shardmill.schemas.features import RowSchema


@dataclass(frozen=True)
class Tracker:
    """Reads units in slices that stay small when they are joined. Most units are one slice.

    A slice is sized by the side tables' average row. If its matches are far longer, it is cut up.

    Attributes:
      first_rows: The number of each unit's first row among all; and last, the total.
      first_slices: The same for slices.
      steps: For each unit, the rows in a slice.
    """

    reader: UnitReader
    sides: tuple[SideTable, ...]
    first_rows: np.ndarray
    first_slices: np.ndarray
    steps: np.ndarray

    @staticmethod
    def of(reader: UnitReader, sides: tuple[SideTable, ...], units: list[Unit]) -> "Tracker":
        rows = np.array([unit.rows for unit in units], np.int64)
        step = max(1, sizes.PART_BYTES // max(1, sum(side.row_bytes for side in sides)))
        steps = np.where(rows > JOINED_PARTS * step, step, rows)
        return Tracker(reader, sides, offsets_of(rows), offsets_of(-(-rows // steps)), steps)

    def read(self, unit: Unit) -> Iterator[TrackedRows]:
        """The joined rows, by slice. The first has all of the unit's rejects."""
        if unit.spooled:  # A map has had these rows, which were joined before that.
            yield TrackedRows(decode_dictionaries(load_table(unit.spooled.path)))
        else:
            yield from (rows for _, rows in self._joined(unit, len(self.sides)))

    def wanted(self, unit: Unit, at: int) -> Iterator[tuple[int, pa.Table]]:
        """The number of each slice, and what all or some of its rows ask of the join at `at`."""
        schema = joined_schema(self.reader.source.schema, self.sides)
        for number, rows in self._joined(unit, at):
            yield number, self.sides[at].wanted(rows.table, schema)

    def _joined(self, unit: Unit, joins: int) -> Iterator[tuple[int, TrackedRows]]:
        batch, first = self._batch(unit), int(self.first_rows[unit.number])
        found = batch.describe(batch.faults, None)
        faulty = sorted({fault.row for fault in batch.faults})
        rejects = [replace(r, order=(first + row,)) for r, row in zip(found, faulty, strict=True)]
        whole = TrackedRows(batch.table)
        splits = pa.repeat(pa.scalar(unit.split, pa.large_string()), len(batch.rows))
        for name, column in zip(
            BOOKKEEPING, [*batch.places(), pa.array(first + batch.rows), splits], strict=True
        ):
            whole.put(name, column)
        schema = joined_schema(self.reader.source.schema, self.sides)
        cuts = batch.rows.searchsorted([*range(0, unit.rows, self.steps[unit.number]), unit.rows])
        slices = enumerate(itertools.pairwise(cuts), int(self.first_slices[unit.number]))
        for number, (start, stop) in slices:
            rows, rejects = TrackedRows(whole.table[start:stop], rejects), []
            if self.reader.partitioner:
                self.reader.partitioner.apply(rows)
            files = [(unit.matches or {}).get((at, number)) for at in range(joins)]
            yield from ((number, part) for part in _join_sides(rows, schema, self.sides, files))

    def _batch(self, unit: Unit) -> Batch:
        """From the cells that the survey saved, if each of their rows was one line."""
        table = take_parsed(unit, self.reader.source) if unit.pieces[0].is_lines else None
        if table is None:
            self.reader.check_budget(batch := read_unit(unit, self.reader.source))
            return batch
        piece, zeros = unit.pieces[0].piece, np.zeros(len(table), np.int32)
        texts = (pa.array([text], pa.large_string()) for text in (piece.file.name, "line"))
        places = [pa.DictionaryArray.from_arrays(zeros, text) for text in texts]
        return Batch(
            table,
            np.arange(len(table)),
            lambda faults, limit: [],
            locate=lambda rows: [*places, pa.array(piece.line + rows)],
        )


def _join_sides(
    rows: TrackedRows, schema: RowSchema, sides: Sequence[SideTable], matches: Sequence[str | None]
) -> Iterator[TrackedRows]:
    """Joins as many of the `sides` as there are `matches`."""
    if not matches:
        yield rows
        return
    for part in sides[0].joined(rows, schema, matches[0]):
        yield from _join_sides(part, schema, sides[1:], matches[1:])
