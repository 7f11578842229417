"""The tasks that summarize `train` for the steps, and merge the summaries."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa

from shardmill.building.plan.states import Prepared
from shardmill.building.plan.write_plan import bucket_bytes
from shardmill.building.tasks.events import Began, Count, Ended
from shardmill.building.tasks.work import Part, Work
from shardmill.graphs.description import FOLD_HASH
from shardmill.records.files import storage
from shardmill.records.files.payloads import Payload, read_payload, read_payloads, save_payloads
from shardmill.records.files.sharing import Shared
from shardmill.records.files.tables import load_table, read_table, to_buffer
from shardmill.rows.batches import Batch
from shardmill.rows.exchange import counting
from shardmill.rows.exchange.parcels import Bucket, Sent, by_group, send
from shardmill.rows.exchange.route import Route
from shardmill.rows.exchange.sorting import whole_groups
from shardmill.rows.folds import fold_hashes
from shardmill.rows.raw_features import fit_to_graph
from shardmill.rows.unit_reader import UnitReader
from shardmill.rows.units import Unit
from shardmill.schemas.columns.parts import contiguous
from shardmill.schemas.errors import quoted
from shardmill.schemas.hashing import hash_text
from shardmill.sources.format import Note
from shardmill.transforms.accumulators import Counts
from shardmill.transforms.binding import FitRequest
from shardmill.transforms.growth import Growth
from shardmill.transforms.program import Program
from shardmill.transforms.tft.phase import AnalyzerRequest, Phase


@dataclass(frozen=True)
class _FitPlan:
    """What the tasks of one level of fitting need.

    `counted` names the requests that count values. Their counts go through an exchange, along
    `route`, so that those of one value meet.
    """

    reader: UnitReader
    program: Program | Growth | Shared[Phase]
    requests: dict[str, FitRequest | AnalyzerRequest]
    counted: list[str]
    route: Route
    first_unit: int
    counter: str

    @property
    def scratch(self) -> str:
        return self.route.scratch


@dataclass
class Fitted:
    """The rows that a pass saw, and the file of each summary that it made, by request."""

    rows: int = 0
    summaries: dict[str, str] = field(default_factory=dict)

    def absorb(self, other: "Fitted") -> None:
        self.rows += other.rows
        self.summaries |= other.summaries


def plan_level(rows: Prepared, counter: str, levels: int) -> Work:
    program = rows.phase or _growth(rows) or rows.program
    asked = (program.value if isinstance(program, Shared) else program).requests()
    if not (requests := {request.key: request for request in asked}):
        return Work(rows)
    reader, units = rows.reader, rows.train_units
    counted = [key for key, request in requests.items() if isinstance(request.accumulator, Counts)]
    # A column's size bounds that of its distinct values. The size of a column that a join or a
    # map added is unknown, so it counts as that of the whole rows.
    sizes = {column.feature.name: column.bytes for column in reader.source.columns}
    whole = sum(unit.bytes for unit in units)
    size = sum(sizes.get(name, whole) for key in counted for name in requests[key].sources)
    buckets = 1 + min(size, whole) // bucket_bytes(rows.context)
    route = Route.of(len(rows.units.value), buckets, levels, rows.scratch)
    first = min((unit.number for unit in units), default=0)
    plan = _FitPlan(reader, program, requests, counted, route, first, counter)
    # Until rows are split by their hashes, nobody knows how many `train` has.
    total = None if reader.rule.ratios else sum(unit.rows for unit in units)
    title = "Finding new tokens" if isinstance(program, Growth) else "Fitting"
    return Work(rows, plan, units, Began(title, counter, total))


def summarize_unit(unit: Unit, plan: _FitPlan) -> Iterator[Part | Sent | Fitted | Count]:
    batch = plan.reader.read_train(unit)
    found = _summaries(unit, batch, plan)
    if plan.counted:
        counts = counting.stacked([found[key] for key in plan.counted])
        buckets = hash_text(contiguous(counts["value"])) % np.uint64(plan.route.buckets)
        yield from send(counts, buckets, plan.route, "", (unit.number, 0))
        counted = {key: found.pop(key) for key in plan.counted}
        if unit.number == plan.first_unit:  # A feature that has no value needs a summary too.
            yield from _save_parts({key: own[:0] for key, own in counted.items()}, 0, plan)
    yield from _save_parts(found, unit.number, plan)
    yield Count(plan.counter, len(batch.table))
    yield Fitted(rows=len(batch.table))


def _summaries(unit: Unit, batch: Batch, plan: _FitPlan) -> dict[str, pa.Table]:
    program = plan.program
    if isinstance(program, Shared):
        return program.value.summaries(batch.table)
    if isinstance(program, Growth):
        fit_to_graph(batch, plan.reader.schema, program.description)
        table = batch.table
    elif program.folds:
        hashes = fold_hashes(batch.table, program.raw, program.folds.key)
        table = batch.table.append_column(FOLD_HASH, pa.array(hashes))
    else:
        table = batch.table
    own = (request for request in plan.requests.values() if isinstance(request, FitRequest))
    return {request.key: program.summarize(request, table) for request in own}


def sum_counts(counts: pa.Table, plan: _FitPlan) -> pa.Table:
    return counting.summed(counts)


def count_values(bucket: Bucket, plan: _FitPlan) -> Iterator[Part]:
    for table in whole_groups(bucket.parts(), "value", plan.scratch):
        found = {}
        for at, counts in by_group(table, table["feature"].to_numpy()):
            accumulator = plan.requests[key := plan.counted[at]].accumulator
            assert isinstance(accumulator, Counts)
            own = counting.unstacked(counts, accumulator.value_type)
            found[key] = accumulator.trim(accumulator.combine(own))
        yield from _save_parts(found, bucket.number, plan)


def _save_parts(summaries: dict[str, pa.Table], number: int, plan: _FitPlan) -> Iterator[Part]:
    payloads = save_payloads(list(map(to_buffer, summaries.values())), plan.scratch)
    return (Part(key, number, own) for key, own in zip(summaries, payloads, strict=True))


def _merged(parts: list[Part], plan: _FitPlan) -> pa.Table:
    summaries = map(read_table, read_payloads(part.payload for part in parts))
    return plan.requests[parts[0].subject].accumulator.merge(summaries)


def merge_and_save(parts: list[Part], plan: _FitPlan) -> Payload:
    return save_payloads([to_buffer(_merged(parts, plan))], plan.scratch)[0]


def save_summary(groups: list[Part], plan: _FitPlan) -> Iterator[Fitted]:
    request = plan.requests[groups[0].subject]
    merged = _merged(groups, plan) if groups[1:] else read_table(read_payload(groups[0].payload))
    path = storage.unique(plan.scratch, "summary")
    storage.write(path, to_buffer(request.accumulator.finish(merged)))
    yield Fitted(summaries={request.key: path})


def use_summaries(
    rows: Prepared, fitted: Fitted, counter: str
) -> Iterator[Prepared | Ended | Note]:
    yield Ended(counter, fitted.rows)
    if (growth := _growth(rows)) is None:
        yield replace(rows, program=rows.program.with_summaries(fitted.summaries))
        return
    sizes, notes = {}, list[Note]()
    counts = {key: load_table(path) for key, path in fitted.summaries.items()}
    for key, grown, content in growth.grow(counts):
        for name in growth.files(key):
            rows.started.draft.write(name, content)
        sizes[key] = grown.size
        text = f"the vocabulary of {quoted(grown.name)} got {grown.added:,} new token(s)"
        if grown.is_short:
            advice = "count as unseen. For more room, build again with a larger `grow`"
            notes.append(Note(f"{text}, and its room is used up, so any others {advice}", True))
        elif grown.added:
            notes.append(Note(f"{text}, and has room for {grown.room:,} more"))
    yield from notes
    yield replace(rows, sizes=sizes, notes=Shared([*rows.notes.value, *notes], rows.scratch))


def _growth(rows: Prepared) -> Growth | None:
    """The vocabularies that an append has yet to grow, or None.

    Growing them leaves the earlier build as it is.
    """
    fitted = rows.context.previous.fitted
    if not rows.context.request.grows or rows.sizes or fitted is None:
        return None
    return Growth(fitted.stored.directory, fitted.description)
