"""The tasks that match a large side table's rows to the slices that want them."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.building.plan.states import Surveyed
from shardmill.building.plan.write_plan import bucket_bytes
from shardmill.building.tasks.events import Began, Count, Ended
from shardmill.building.tasks.work import Work
from shardmill.records.files import storage
from shardmill.records.files.sharing import Shared
from shardmill.records.files.tables import to_buffer
from shardmill.rows.exchange.parcels import Bucket, Sent, send
from shardmill.rows.exchange.route import Route
from shardmill.rows.operations.joining import KEY_BYTES, SideTable
from shardmill.rows.operations.side_rows import KEY, SLICE, SideRows, latest_for
from shardmill.rows.operations.tracking import Tracker
from shardmill.rows.units import Unit
from shardmill.schemas.columns import sizes
from shardmill.schemas.columns.parts import contiguous
from shardmill.schemas.hashing import hash_text

_OFFERED, _WANTED = "offered", "wanted"


@dataclass(frozen=True)
class _MatchPlan:
    """What the tasks that match one side table need.

    `at` is the table's position among the joins. Keys go to their buckets by the route `there`, and
    the matching side rows return by `back`.
    """

    tracker: Tracker
    at: int
    there: Route
    back: Route

    @property
    def side(self) -> SideTable:
        return self.tracker.sides[self.at]


@dataclass
class Matches:
    """The file of side rows for each slice, by its number. A slice with no match has none."""

    files: dict[int, str] = field(default_factory=dict)

    def absorb(self, other: "Matches") -> None:
        self.files |= other.files


def plan_matching(rows: Surveyed, at: int, levels: int) -> Work:
    side, units = rows.sides[at], rows.units.value
    if not side.is_large:
        return Work(rows)
    tracker = Tracker.of(rows.reader, rows.sides, units)
    total, offered = int(tracker.first_rows[-1]), side.units.value
    buckets = 1 + (side.bytes + KEY_BYTES * total) // bucket_bytes(rows.context)
    there = Route.of(max(len(units), len(offered)), buckets, levels, rows.scratch)
    back = Route.of(buckets, int(tracker.first_slices[-1]), levels, rows.scratch)
    items = [*((_OFFERED, unit) for unit in offered), *((_WANTED, unit) for unit in units)]
    began = Began("Matching a side table", _counter(at), side.rows + total)
    return Work(rows, _MatchPlan(tracker, at, there, back), items, began)


def send_keys(item: tuple[str, Unit], plan: _MatchPlan) -> Iterator[Sent | Count]:
    channel, unit = item
    if channel == _WANTED:
        tables = (_key_requests(own, number) for number, own in plan.tracker.wanted(unit, plan.at))
    elif plan.side.spec.as_of or plan.side.spec.many:
        tables = (own for own in [plan.side.read(unit)])
    else:  # A repeated key needn't travel to be found.
        tables = (own for own in [plan.side.indexed([plan.side.read(unit)]).table])
    for at, table in enumerate(map(pa.concat_tables, sizes.in_parts(tables, sizes.data_bytes))):
        buckets = hash_text(contiguous(table[KEY])) % np.uint64(plan.there.buckets)
        yield from send(table, buckets, plan.there, channel, (unit.number, at))
    yield Count(_counter(plan.at), unit.rows)


def _key_requests(wanted: pa.Table, number: int) -> pa.Table:
    if wanted.column_names == [KEY]:
        wanted = pa.table({KEY: pc.unique(wanted[KEY])})
    return wanted.append_column(SLICE, pa.array(np.full(len(wanted), number, np.int64)))


def match(met: list[Bucket], plan: _MatchPlan) -> Iterator[Sent]:
    """Sends each slice of the source the side rows that it asked one bucket for."""
    if met[0].channel != _OFFERED:
        return
    offered, wanted = met[0].parts(), met[1].parts() if met[1:] else iter(())
    if plan.side.spec.as_of:
        found = latest_for(offered, wanted, plan.back.scratch)
    else:
        found = _with_keys(plan.side.indexed(offered), wanted)
    for at, (table, slices) in enumerate(found):
        yield from send(table, slices, plan.back, "", (met[0].number, at))


def _with_keys(rows: SideRows, asked: Iterator[pa.Table]) -> Iterator[tuple[pa.Table, np.ndarray]]:
    for wanted in asked:
        found = rows.find(contiguous(wanted[KEY]))
        slices, found = wanted[SLICE].filter(found.is_valid()).to_numpy(), found.drop_null()
        for some in rows.parts_of(found) if len(found) else ():
            yield rows.table.take(found[some]), slices[some]


def save_matches(bucket: Bucket) -> Iterator[Matches]:
    path = storage.unique(bucket.route.scratch, "matches")
    storage.write(path, to_buffer(pa.concat_tables(bucket.parts()).combine_chunks()))
    yield Matches({bucket.number: path})


def use_matches(rows: Surveyed, matches: Matches, at: int) -> Iterator[Surveyed | Ended]:
    side, units = rows.sides[at], rows.units.value
    if not side.is_large:
        yield rows
        return
    firsts = Tracker.of(rows.reader, rows.sides, units).first_slices.tolist()
    matched = []
    for unit in units:
        slices = range(firsts[unit.number], firsts[unit.number + 1])
        own = {(at, n): matches.files[n] for n in slices if n in matches.files}
        matched.append(replace(unit, matches={**(unit.matches or {}), **own}))
    yield Ended(_counter(at), side.rows + sum(unit.rows for unit in units))
    yield replace(rows, units=Shared(matched, rows.scratch))


def _counter(at: int) -> str:
    return f"side_table_{at + 1}_rows_matched"
