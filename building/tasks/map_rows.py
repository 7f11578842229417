"""The tasks that join rows, run the spec's maps on them, and type the results."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import pyarrow as pa

from shardmill.building.plan.ledger import empty_split
from shardmill.building.plan.map_types import mapper_for, with_results
from shardmill.building.plan.states import Surveyed
from shardmill.building.plan.tally import Tally, save_rejects_and_tally
from shardmill.building.plan.write_plan import bucket_bytes
from shardmill.building.tasks.events import Began, Count, Ended
from shardmill.building.tasks.work import Work
from shardmill.records.files import storage
from shardmill.records.files.sharing import Shared
from shardmill.records.files.tables import load_table, to_buffer
from shardmill.rows.maps.calling import Mapper
from shardmill.rows.maps.findings import Findings
from shardmill.rows.maps.merging import Merge, merged, merges_of
from shardmill.rows.operations.joining import joined_schema
from shardmill.rows.operations.tracked_rows import TrackedRows, features_of
from shardmill.rows.operations.tracking import Tracker
from shardmill.rows.units import SpooledRows, Unit, spooled_units
from shardmill.schemas.columns.coded import coded
from shardmill.schemas.features import RowSchema
from shardmill.schemas.spec.model import TRAIN
from shardmill.sources.format import Note
from shardmill.sources.inference.source_plan import SourcePlan

# A map may be slow, so even a small source is cut into about this many tasks.
_TASKS = 64
# A task has at most this many batches, unless they are fewer rows than this.
_TASK_BATCHES, _TASK_ROWS = 32, 1024


@dataclass(frozen=True)
class _Rows:
    """The rows of a unit that one task maps: a whole number of batches."""

    unit: Unit
    start: int
    stop: int


@dataclass(frozen=True)
class _Called:
    """A build whose map has seen every row. `rows` has the schema that the merges will give."""

    rows: Surveyed
    mapper: Mapper
    results: SourcePlan | None
    merges: Shared[list[Merge]]


@dataclass(frozen=True)
class _MergePlan:
    mapper: Mapper
    results: SourcePlan | None
    schema: RowSchema


def plan_joining(rows: Surveyed) -> Work:
    units, schema = rows.units.value, joined_schema(rows.reader.schema, rows.sides)
    plan = Tracker.of(rows.reader, rows.sides, units), rows.scratch
    return Work(replace(rows, reader=replace(rows.reader, operated=schema)), plan, units)


def join_unit(unit: Unit, plan: tuple[Tracker, str]) -> Iterator[Tally]:
    tracker, scratch = plan
    for at, rows in enumerate(tracker.read(unit)):
        own = tracker.reader.source.schema.by_name.keys() & rows.table.schema.names
        joined = features_of(rows.table).drop_columns(list(own))
        rows.table = coded(rows.table)
        size = joined.nbytes + (0 if at else unit.bytes)
        yield _spool(rows, (unit.number, at), unit.split, size, scratch)


def plan_calls(rows: Surveyed) -> Work:
    mapper, units = mapper_for(rows), rows.units.value
    total, size = sum(unit.rows for unit in units), mapper.batch_size
    most = max(_TASK_BATCHES, _TASK_ROWS // size)
    step = size * max(1, min(most, math.ceil(total / _TASKS / size)))
    items = (
        _Rows(unit, start, min(start + step, unit.rows))
        for unit in units
        for start in range(0, unit.rows, step)
    )
    counter = _counter(rows)
    return Work(rows, (mapper, counter), items, Began("Mapping", counter, total))


def call_map(some: _Rows, plan: tuple[Mapper, str]) -> Iterator[Findings | Count]:
    mapper, counter = plan
    table = _table_of(some.unit).slice(some.start, some.stop - some.start)
    with mapper.function.running():
        every = list(mapper.run(some.unit, table, some.start))
    yield Count(counter, len(table))
    yield from every


def type_results(rows: Surveyed, found: Findings) -> Iterator[_Called | Ended | Note]:
    mapper, units = mapper_for(rows), rows.units.value
    yield Ended(_counter(rows), sum(unit.rows for unit in units))
    mapped, results, notes = with_results(rows, found, mapper)
    yield from notes
    merges = list(merges_of(found.results, units, bucket_bytes(rows.context)))
    has_work = results is not None or found.faults
    yield _Called(mapped, mapper, results, Shared(merges if has_work else [], rows.scratch))


def plan_merges(called: _Called) -> Work:
    rows, merges = called.rows, called.merges.value
    if not merges:  # The units stay as they are.
        kept = [unit.spooled for unit in rows.units.value if unit.spooled]
        return Work(replace(rows, tally=replace(rows.tally, spooled=kept)))
    return Work(rows, _MergePlan(called.mapper, called.results, rows.reader.schema), merges)


def add_results(merge: Merge, plan: _MergePlan) -> Iterator[Tally]:
    unit, scratch = merge.unit, plan.mapper.workspace.scratch
    rows = merged(merge, _table_of(unit), plan.mapper, plan.results, plan.schema)
    yield _spool(rows, (unit.number, merge.rows.start), unit.split, merge.bytes, scratch)


def use_spooled_rows(rows: Surveyed, tally: Tally) -> Iterator[Surveyed]:
    """Makes the tables that a pass has spooled the build's units, and checks its rejects."""
    tally.absorb(rows.tally)
    tally.check_rejects(rows.reader.budget)
    units, had = spooled_units(tally.spooled), {unit.split for unit in rows.units.value}
    if TRAIN in had - {unit.split for unit in units} and not rows.context.previous.is_append:
        raise empty_split(TRAIN, rows.rows_read, tally)
    yield replace(rows, units=Shared(units, rows.scratch), tally=replace(tally, spooled=[]))


def _table_of(unit: Unit) -> pa.Table:
    assert unit.spooled is not None
    return load_table(unit.spooled.path)


def _spool(rows: TrackedRows, order: tuple[int, ...], split: str, size: int, scratch: str) -> Tally:
    storage.write(path := storage.unique(scratch, "mapped"), to_buffer(rows.table))
    spooled = SpooledRows(order, split, path, len(rows.table), size)
    return replace(save_rejects_and_tally(rows, scratch), spooled=[spooled])


def _counter(rows: Surveyed) -> str:
    return f"rows_mapped_{len(rows.map_types) + 1}"
