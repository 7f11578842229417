"""Settles the types of a map's results, and adds them to the rows that they are for."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import pyarrow as pa

from shardmill.rows.batches import typed_batch
from shardmill.rows.maps.calling import Mapper, with_given
from shardmill.rows.maps.findings import Results
from shardmill.rows.operations.tracked_rows import TrackedRows, features_of
from shardmill.rows.units import Unit
from shardmill.schemas import nests
from shardmill.schemas.columns.coded import coded
from shardmill.schemas.errors import DataError, quoted
from shardmill.schemas.features import RowSchema
from shardmill.sources import registry
from shardmill.sources.format import Chunk
from shardmill.sources.inference.source_plan import SourcePlan


@dataclass(frozen=True)
class Merge:
    """Consecutive results of a map for one unit. With their rows, they make a new unit."""

    unit: Unit
    results: tuple[Results, ...]

    @property
    def rows(self) -> range:
        return range(self.results[0].start, self.results[-1].stop)

    @property
    def bytes(self) -> int:
        """The size of the new unit. It decides a shard's bytes, so it must not vary."""
        own = self.unit.bytes * len(self.rows) // self.unit.rows
        return own + sum(each.piece.size for each in self.results)


def merges_of(results: Iterable[Results], units: Sequence[Unit], limit: int) -> Iterator[Merge]:
    """Gathers results into merges: one for each unit, or more if they are over `limit` bytes."""
    ordered = sorted(results, key=lambda each: (each.unit, each.start))
    for number, own in itertools.groupby(ordered, lambda each: each.unit):
        held: list[Results] = []
        for each in own:
            if held and sum(r.piece.size for r in (*held, each)) > limit:
                yield Merge(units[number], tuple(held))
                held = []
            held.append(each)
        yield Merge(units[number], tuple(held))


def schema_with(schema: RowSchema, results: RowSchema) -> RowSchema:
    """The features of rows once the results have been added to them."""
    assert isinstance(results.structure, nests.Group)
    structure = nests.overlaid(schema.structure, results.structure)
    kept = {*nests.leaves(structure), *nests.markers(structure)}
    features = schema.by_name | results.by_name
    return RowSchema(tuple(f for name, f in features.items() if name in kept), structure)


def merged(
    merge: Merge, table: pa.Table, mapper: Mapper, plan: SourcePlan | None, schema: RowSchema
) -> TrackedRows:
    """Adds a merge's results to its rows of the unit's `table`, giving rows of `schema`.

    `plan` types the results. It is None if no column was changed.
    """
    rows = TrackedRows(table.slice(merge.rows.start, len(merge.rows)))
    pieces, split = [each.piece for each in merge.results], merge.unit.split
    chunks = [registry.read_piece(piece) for piece in pieces]
    plan = plan if plan and split in plan.absent else None  # All of the split's rows have faults.
    columns = [c for c in plan.columns if c.feature.name not in plan.absent[split]] if plan else []
    for name in plan.absent[split] if plan else ():
        if name in table.schema.names:
            raise DataError(
                f"{mapper.function.where}: the map replaced the column {quoted(name)}, but not in "
                f"the split {quoted(split)}. Return it for all rows that have it."
            )
    firsts = [piece.start - merge.rows.start for piece in pieces]
    if not (plan and columns):
        each = zip(firsts, chunks, strict=True)
        rows.reject([replace(f, row=first + f.row) for first, c in each for f in c.faults])
        return rows
    names = list(dict.fromkeys(column.route[0] or "" for column in columns))
    for first, chunk in zip(firsts, chunks, strict=True):
        _restore_unchanged(chunk, names, mapper, rows.table.slice(first, chunk.rows))
    batch = typed_batch(pieces, chunks, split, plan)
    rows.reject(batch.faults)
    gone = [name for name in features_of(rows.table).column_names if name not in schema]
    rows.table, results = rows.table.drop_columns(gone), coded(batch.table)
    for name in results.column_names:
        rows.put(name, results[name])
    return rows


def _restore_unchanged(chunk: Chunk, names: list[str], mapper: Mapper, table: pa.Table) -> None:
    """Puts back in `chunk` the columns that its calls returned as they got them.

    Those weren't spooled, but are needed since other calls did change them.
    """
    for at, (changed, rows) in enumerate(chunk.tables):
        unchanged = [n for n in names if n not in changed.schema.names and n in table.schema.names]
        if unchanged and len(rows):
            own = [name for name in changed.column_names if name in names]
            given = mapper.given(table.select(unchanged))
            chunk.tables[at] = with_given(changed, [*own, *unchanged], given, rows), rows
