"""`partition`: finds the values that a source's column has, and which partition each row is in."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.records.manifest import Value, order_of
from shardmill.records.versions.partitions import column_of
from shardmill.rows.batches import typed_columns
from shardmill.rows.operations.tracked_rows import FILE, ORDER, PARTITION, TrackedRows
from shardmill.rows.units import Unit
from shardmill.schemas.columns.coded import decode_dictionaries
from shardmill.schemas.columns.parts import contiguous, offsets_of
from shardmill.schemas.features import Feature
from shardmill.sources.format import Piece
from shardmill.sources.inference.source_plan import SourcePlan

# Rows are regrouped if units hold more partitions than this on average.
_MIXED = 2


@dataclass(frozen=True)
class Partitioner:
    """Numbers rows by the place of their value among `values`, and leaves out all others.

    Attributes:
      taken: For a file by name, those of `values` whose rows in it are stored already.
      spans: Set if rows are to be regrouped. For each partition: its first row in the source, how
        many rows it stretches over, its first bucket, and how many it has.
    """

    feature: Feature
    values: tuple[Value, ...]
    taken: dict[str, tuple[Value, ...]] = field(default_factory=dict)
    spans: np.ndarray | None = None

    @property
    def buckets(self) -> int:
        return 1 if self.spans is None else int(self.spans[:, 3].sum())

    def apply(self, rows: TrackedRows) -> None:
        name = self.feature.name
        rows.reject_missing(name, "the value that chooses the partition is missing")
        column = contiguous(decode_dictionaries(rows.table.select([name]))[name])
        places = pc.index_in(column, column_of(self.values, self.feature))
        for file in self.taken.keys() & pc.unique(rows.table[FILE]).to_pylist():
            is_taken = pc.is_in(column, column_of(self.taken[file], self.feature))
            is_its = pc.equal(contiguous(rows.table[FILE]), file)
            places = pc.if_else(pc.and_(is_taken, is_its), None, places)
        rows.put(PARTITION, places)
        if places.null_count:
            rows.keep(np.asarray(places.is_valid()), "partition")

    def for_units(self, units: Sequence[Unit], bucket_bytes: int) -> "Partitioner":
        """Plans to regroup the rows if cutting each unit up would give many small tables."""
        places = {value: at for at, value in enumerate(self.values)}
        held = [[places[v] for v in unit.values if v in places] for unit in units]
        if sum(map(len, held)) <= _MIXED * (len(units) + len(places)):
            return self
        firsts, stops = np.full(len(places), np.iinfo(np.int64).max), np.zeros(len(places), int)
        sizes, start = np.zeros(len(places), int), 0
        for unit, own in zip(units, held, strict=True):
            firsts[own], stops[own] = np.minimum(firsts[own], start), start + unit.rows
            sizes[own] += unit.bytes // max(1, len(unit.values))
            start += unit.rows
        counts = 1 + sizes // bucket_bytes
        spans = np.stack([firsts, stops - firsts, offsets_of(counts)[:-1], counts], axis=1)
        return replace(self, spans=spans)

    def buckets_of(self, table: pa.Table) -> np.ndarray:
        """A partition's buckets are stretches of the source, so its rows keep their order."""
        assert self.spans is not None
        first, rows, bucket, count = self.spans[table[PARTITION].to_numpy()].T
        return np.asarray(bucket + (table[ORDER].to_numpy() - first) * count // rows)


def typed_values(cells: pa.Table, piece: Piece, name: str, plan: SourcePlan) -> list[Value]:
    """The one column of `cells`, typed as the feature `name`. A value that doesn't fit is None."""
    (column,) = (column for column in plan.columns if column.feature.name == name)
    cells = cells.rename_columns([plan.aliases.get(n, n) for n in cells.column_names])
    (typed,), faults = typed_columns(cells, len(cells), piece, [column], plan)
    unfit = {fault.row for fault in faults}
    return [None if row in unfit else value for row, value in enumerate(typed.to_pylist())]


def in_order(values: Iterable[Value]) -> tuple[Value, ...]:
    """The distinct values, less None."""
    return tuple(sorted({value for value in values if value is not None}, key=order_of))
