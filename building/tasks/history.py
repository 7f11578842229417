"""The tasks of `history`: they keep events, look back, and add the features."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.building.plan.old_events import old_events
from shardmill.building.plan.states import Surveyed
from shardmill.building.plan.write_plan import bucket_bytes
from shardmill.building.tasks.events import Began, Count, Ended
from shardmill.building.tasks.work import Work
from shardmill.records.files import storage
from shardmill.records.files.sharing import Shared
from shardmill.records.files.tables import load_table, read_table, to_buffer
from shardmill.records.manifest import Stored
from shardmill.records.names import EVENTS_FOLDER
from shardmill.records.versions.events import EventFile
from shardmill.records.versions.partitions import column_of
from shardmill.records.versions.publish import Draft
from shardmill.rows.exchange.parcels import Bucket, Sent, send
from shardmill.rows.exchange.route import Route
from shardmill.rows.exchange.sorting import SortedRows
from shardmill.rows.history.looking import ROW, Looker
from shardmill.rows.operations.joining import KEY_BYTES
from shardmill.rows.operations.side_rows import KEY
from shardmill.rows.operations.times import times_of
from shardmill.rows.operations.tracked_rows import PARTITION, features_of
from shardmill.rows.units import SpooledRows, Unit, spooled_units
from shardmill.schemas.columns import sizes
from shardmill.schemas.columns.coded import decode_dictionaries
from shardmill.schemas.columns.parts import contiguous, offsets_of
from shardmill.schemas.hashing import hash_text
from shardmill.sources.format import Note

# The rows that get their features together are planned to come to this many parts with them, and
# are saved in units of a quarter of that.
_JOINED_PARTS, _UNIT_PARTS = 16, 4


@dataclass(frozen=True)
class _KeepPlan:
    """What the tasks that save an entry's events need.

    `partitions` has the value of each of the build's partitions, if it has any.
    """

    looker: Looker
    entry: int
    draft: Draft
    build_number: int
    partitions: pa.Array | None

    def events(self, unit: Unit) -> tuple[pa.Table, np.ndarray]:
        """A unit's events, and a mask of those that have both an entity and a time."""
        assert unit.spooled is not None
        events, counted = self.looker.events(rows := load_table(unit.spooled.path))
        if self.partitions is not None:
            events = events.append_column(PARTITION, self.partitions.take(rows[PARTITION]))
        return events, counted

    def write(
        self, table: pa.Table, kind: str, order: tuple[int, ...], times: tuple[float, float]
    ) -> EventFile:
        name = "-".join(map(str, [f"{EVENTS_FOLDER}/{kind}", self.entry, *order]))
        file = self.draft.write(f"{name}.arrow", to_buffer(table, compressed=True).to_pybytes())
        size = sizes.data_bytes(table) + KEY_BYTES * len(table)
        return EventFile(self.entry, (self.build_number, *order), file, size, *times)


@dataclass
class Made:
    """What tasks have saved, and how many rows had no entity or no time."""

    files: list[EventFile] = field(default_factory=list)
    spooled: list[SpooledRows] = field(default_factory=list)
    lacking: int = 0

    def absorb(self, other: "Made") -> None:
        self.files += other.files
        self.spooled += other.spooled
        self.lacking += other.lacking


@dataclass(frozen=True)
class _LookPlan:
    """What the tasks that compute an entry's features need.

    Events go to their entities' buckets by the route `there`. Features return by `back` to slices
    of the units, whose first rows' numbers are in `slices`.

    Attributes:
      summary_time: If set, the old events are summarized for the rows from this time on.
      first_rows: The number of each unit's first row among all.
    """

    keep: _KeepPlan
    earlier: Stored | None
    summary_time: float | None
    there: Route
    back: Route
    units: Shared[list[Unit]]
    first_rows: np.ndarray
    slices: np.ndarray


def _keep_plan(rows: Surveyed, entry: int) -> _KeepPlan:
    context, change = rows.context, rows.change.value if rows.change else None
    partitions = column_of(change.values, change.feature) if change else None
    looker = Looker.of(context.spec_file, entry, rows.reader.schema)
    number = 1 + max((own.order[0] for own in context.previous.events), default=0)
    return _KeepPlan(looker, entry, rows.started.draft, number, partitions)


def plan_keeping(rows: Surveyed) -> Work:
    plan = _keep_plan(rows, len(rows.events))
    plan.looker.result  # noqa: B018 - It raises for a feature that can't be made.
    return Work(rows, plan, rows.units.value)


def keep_events(unit: Unit, plan: _KeepPlan) -> Iterator[Made]:
    events, counted = plan.events(unit)
    yield Made(lacking=int((~counted).sum()))
    if len(events := events.filter(counted)):
        time = plan.looker.schema[plan.looker.spec.time]
        times = times_of(events[time.name], time.dtype)
        file = plan.write(events, "rows", (unit.number,), (times.min().item(), times.max().item()))
        if plan.partitions is not None:
            file = replace(file, partitions=tuple(sorted(pc.unique(events[PARTITION]).to_pylist())))
        yield Made([file])


def note_events(rows: Surveyed, made: Made) -> Iterator[Surveyed | Note]:
    files = sorted(made.files, key=lambda file: file.order)
    rows = replace(rows, events=(*rows.events, Shared(files, rows.scratch)))
    where, notes = rows.context.spec_file.where("history", len(rows.events) - 1), []
    if made.lacking:
        text = "miss their entity or their time, so they have no history and are in no other's"
        notes.append(Note(f"{where}: {made.lacking:,} row(s) {text}", warning=True))
    if old_events(rows, _current_plan(rows).looker).are_overtaken:
        text = "some new rows are earlier than stored ones, whose history stays as it was"
        notes.append(Note(f"{where}: {text}", warning=True))
    yield from notes
    yield replace(rows, notes=Shared([*rows.notes.value, *notes], rows.scratch))


def _current_plan(rows: Surveyed) -> _KeepPlan:
    """The plan of the entry whose events were saved last."""
    return _keep_plan(rows, len(rows.events) - 1)


def plan_looking(rows: Surveyed, levels: int) -> Work:
    keep, units = _current_plan(rows), rows.units.value
    old = old_events(rows, keep.looker)
    firsts = offsets_of(np.array([unit.rows for unit in units], np.int64))
    step = max(1, _JOINED_PARTS * sizes.PART_BYTES // keep.looker.likely_row_bytes())
    cuts = [np.linspace(0, u.rows, -(-u.rows // step), False, dtype=np.int64) for u in units]
    slices = np.concatenate([firsts[:0], *(a + b for a, b in zip(firsts, cuts, strict=False))])
    size = sum(file.bytes for file in (*old.needed, *rows.events[-1].value))
    buckets = 1 + max(size, KEY_BYTES * int(firsts[-1])) // bucket_bytes(rows.context)
    plan = _LookPlan(
        keep=keep,
        earlier=rows.context.previous.current if old.needed else None,
        summary_time=old.summary_time,
        there=Route.of(len(old.needed) + len(units), buckets, levels, rows.scratch),
        back=Route.of(buckets, len(slices), levels, rows.scratch),
        units=rows.units,
        first_rows=firsts,
        slices=slices,
    )
    began = Began("Looking back", _counter(keep.entry), int(firsts[-1]))
    return Work(rows, plan, list(enumerate([*old.needed, *units])), began)


def send_events(item: tuple[int, EventFile | Unit], plan: _LookPlan) -> Iterator[Sent]:
    """Sends the events of a unit, or of an earlier build's file, to their entities' buckets."""
    (sender, given), looker = item, plan.keep.looker
    if isinstance(given, Unit):
        events, counted = plan.keep.events(given)
        first = plan.first_rows[given.number]
        table, hashes = looker.keyed(events, first + np.arange(len(events)), counted)
    else:
        assert plan.earlier is not None
        table = read_table(plan.earlier.read_listed(given.file))
        if given.partitions is not None:
            wanted = pa.array(given.partitions, table[PARTITION].type)
            table = table.filter(pc.is_in(table[PARTITION], wanted))
        if given.is_summary:
            hashes = hash_text(contiguous(table[KEY]))
        else:
            table, hashes = looker.keyed(table, np.full(len(table), -1), np.ones(len(table), bool))
    yield from send(table, hashes % np.uint64(plan.there.buckets), plan.there, "", (sender, 0))


def look_back(bucket: Bucket, plan: _LookPlan) -> Iterator[Sent | Made]:
    """Computes a bucket's features and sends them back. Writes its summary, if one is due."""
    looker, scratch = plan.keep.looker, plan.back.scratch
    for at, table in enumerate(looker.results(bucket.parts(), scratch)):
        slices = plan.slices.searchsorted(table[ROW].to_numpy(), "right") - 1
        yield from send(table, slices, plan.back, "", (bucket.number, at))
    if (time := plan.summary_time) is not None:
        old = (table.filter(pc.less(table[ROW], 0)) for table in bucket.parts())
        tables = sizes.in_parts(filter(len, looker.summary(old, time, scratch)), sizes.data_bytes)
        for at, table in enumerate(map(pa.concat_tables, tables)):
            file = plan.keep.write(table, "summary", (bucket.number, at), (time, time))
            yield Made([replace(file, is_summary=True)])


def add_features(bucket: Bucket, plan: _LookPlan) -> Iterator[Made | Count]:
    """Adds the features that came back to a slice of a unit, and spools the rows."""
    number = int(plan.first_rows.searchsorted(plan.slices[bucket.number], "right")) - 1
    unit, scratch = plan.units.value[number], plan.back.scratch
    assert unit.spooled is not None
    whole = load_table(unit.spooled.path)
    for features in SortedRows(bucket.parts(), [ROW], scratch, 2 * _JOINED_PARTS):
        first = features[ROW][0].as_py() - int(plan.first_rows[number])
        table = decode_dictionaries(whole.slice(first, len(features)))
        for taker in plan.keep.looker.takers:
            table = table.append_column(taker.name, features[taker.name])
        for some in sizes.part_slices(sizes.row_bytes(features_of(table)) // _UNIT_PARTS):
            part, order = table[some].combine_chunks(), (number, first + some.start)
            storage.write(path := storage.unique(scratch, "history"), to_buffer(part))
            size = sizes.data_bytes(features_of(part))
            yield Made(spooled=[SpooledRows(order, unit.split, path, len(part), size)])
        yield Count(_counter(plan.keep.entry), len(table))


def use_features(rows: Surveyed, made: Made) -> Iterator[Surveyed | Ended]:
    keep = _current_plan(rows)
    files = [*old_events(rows, keep.looker).after(made.files), *rows.events[-1].value]
    yield Ended(_counter(keep.entry), sum(own.rows for own in made.spooled))
    yield replace(
        rows,
        reader=replace(rows.reader, operated=keep.looker.result),
        units=Shared(spooled_units(made.spooled), rows.scratch),
        events=(*rows.events[:-1], Shared(files, rows.scratch)),
    )


def _counter(entry: int) -> str:
    return f"rows_with_history_{entry + 1}"
