"""The tasks of `ApplyOperations`. Between two of them, a unit's rows wait in a scratch file."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.building.plan.tally import Tally, save_rejects_and_tally
from shardmill.building.tasks.events import Count
from shardmill.records.files import storage
from shardmill.records.files.tables import load_table, read_table, to_buffer
from shardmill.rows.exchange.parcels import Bucket, Sent, by_group, send
from shardmill.rows.exchange.route import Route
from shardmill.rows.exchange.sorting import SortedRows
from shardmill.rows.operations.plan import Operations
from shardmill.rows.operations.strata import BUCKET_ROWS
from shardmill.rows.operations.tracked_rows import (
    ORDER,
    PARTITION,
    SPLIT,
    TrackedRows,
    exact_keys,
    features_of,
)
from shardmill.rows.operations.tracking import Tracker
from shardmill.rows.units import SplitKey, SpooledRows, Unit
from shardmill.schemas.errors import DataError, quoted
from shardmill.schemas.hashing import hash_text
from shardmill.schemas.spec.model import TRAIN
from shardmill.sources.media import GROUP_FILES

ROWS_OPERATED = "rows_operated"


@dataclass(frozen=True)
class OperatePlan:
    """What every task of the row operations knows.

    Attributes:
      given_splits: The splits, besides `train`, that have files of their own.
      route: From the units to the buckets of their keys.
      has_history: The units' files are as `LookBack` leaves them, with no coded column.
    """

    tracker: Tracker
    operations: Operations
    given_splits: set[str]
    route: Route
    piece_bytes: int
    has_history: bool

    @property
    def scratch(self) -> str:
        return self.route.scratch

    def route_for(self, operation: str) -> Route:
        if operation != "stratify":
            return self.route
        return replace(self.route, buckets=1 + int(self.tracker.first_rows[-1]) // BUCKET_ROWS)


def join_and_filter(unit: Unit, plan: OperatePlan) -> Iterator[SpooledRows | Tally | Count]:
    if unit.spooled and plan.has_history and not plan.operations.filters:
        yield replace(unit.spooled, order=(unit.number, 0))
        yield Count(ROWS_OPERATED, unit.rows)
        return
    for at, rows in enumerate(plan.tracker.read(unit)):
        plan.operations.filter(rows)
        yield check_and_save_rejects(rows, plan)
        if len(rows.table):
            yield spool(rows.table, (unit.number, at), unit.split, plan)
    yield Count(ROWS_OPERATED, unit.rows)


def divide(spooled: SpooledRows, plan: OperatePlan) -> Iterator[SpooledRows | Tally | Sent]:
    """Gives rows their splits, samples them, and spools them by split and partition.

    If a partition's rows are to be regrouped, it sends them to that partition's buckets instead.
    """
    operations, partitioner = plan.operations, plan.tracker.reader.partitioner
    changes = partitioner or operations.divider.spec or operations.sampler or operations.loaders
    if plan.has_history and not changes:  # Rewriting history's long lists is costly.
        yield spooled
        return
    rows = _divided(spooled, plan)
    yield check_and_save_rejects(rows, plan)
    if partitioner and partitioner.spans is not None:
        route = replace(plan.route, buckets=partitioner.buckets)
        buckets = partitioner.buckets_of(rows.table)
        yield from send(rows.table, buckets, route, spooled.split, spooled.order)
    else:
        yield from _spool_by_split(rows.table, spooled.order, plan)


def gather_partition(bucket: Bucket, plan: OperatePlan) -> Iterator[Tally]:
    """Puts a bucket of one partition's rows in source order, and spools them by split."""
    for at, table in enumerate(SortedRows(bucket.parts(), [ORDER], plan.scratch)):
        settled = read_table(to_buffer(table.combine_chunks()))  # Its size ignores the route.
        for spooled in _spool_by_split(settled, (bucket.number, at), plan):
            yield from load_and_explode(spooled, plan)


def _spool_by_split(
    whole: pa.Table, order: tuple[int, ...], plan: OperatePlan
) -> Iterator[SpooledRows]:
    for key, table in _by_split(whole):
        # A few short paths may stand for gigabytes of files.
        step = GROUP_FILES // 4 if plan.operations.loaders else len(table)
        for start in range(0, len(table), step):
            own = spool(table.slice(start, step), (*order, start), key.split, plan)
            yield replace(own, partition=key.partition)


def load_and_explode(spooled: SpooledRows, plan: OperatePlan) -> Iterator[Tally]:
    if not plan.operations.loaders and not plan.operations.exploder:
        yield Tally(spooled=[spooled])
        return
    rows = TrackedRows(load_table(spooled.path))
    tables = enumerate(plan.operations.finish(rows, plan.piece_bytes))
    made = [spool(table, (*spooled.order, n), spooled.split, plan) for n, table in tables]
    yield check_and_save_rejects(
        rows, plan, (replace(own, partition=spooled.partition) for own in made)
    )


def send_to_combine(spooled: SpooledRows, plan: OperatePlan) -> Iterator[Sent | Tally]:
    """Gives rows their splits, and sends them to the buckets of their `windows` or `group` keys.

    The splits that `train` was divided into stay together, to show where each one ends.
    """
    operations, rows = plan.operations, _divided(spooled, plan)
    yield check_and_save_rejects(rows, plan)
    if not len(rows.table):
        return
    if operations.windower:
        operations.windower.check_columns(rows.table, operations.joined)
        entity, _ = operations.keyed["windows"]
        keys = exact_keys(rows.table, operations.joined, entity)
    else:
        assert operations.grouper is not None
        keys = operations.grouper.keys(rows.table, operations.loaded)
    buckets = hash_text(keys) % np.uint64(plan.route.buckets)
    yield from send(rows.table, buckets, plan.route, spooled.split, spooled.order)


def combine_rows(bucket: Bucket, plan: OperatePlan) -> Iterator[Tally]:
    """Makes the windows or groups of a bucket's rows, and spools them by split."""
    combiner, schema = plan.operations.windower or plan.operations.grouper, plan.operations.loaded
    assert combiner is not None
    rows = TrackedRows(pa.table({}))
    tables = combiner.apply(bucket.parts(), rows, schema, plan.piece_bytes, plan.scratch)
    made = [
        replace(spool(part, (bucket.number, n), key.split, plan), partition=key.partition)
        for n, table in enumerate(tables)
        for key, part in _by_split(table)
    ]
    yield check_and_save_rejects(rows, plan, made)


def spool(table: pa.Table, order: tuple[int, ...], split: str, plan: OperatePlan) -> SpooledRows:
    storage.write(path := storage.unique(plan.scratch, "operated"), to_buffer(table))
    # Sizes decide a shard's bytes, so they must not count the names of files.
    return SpooledRows(order, split, path, len(table), features_of(table).nbytes)


def check_and_save_rejects(
    rows: TrackedRows, plan: OperatePlan, spooled: Iterable[SpooledRows] = ()
) -> Tally:
    """Saves the rejected rows, and returns a task's tally. Raises if they are over budget."""
    plan.tracker.reader.check_rejects(rows.rejects)
    return replace(save_rejects_and_tally(rows, plan.scratch), spooled=list(spooled))


def _divided(spooled: SpooledRows, plan: OperatePlan) -> TrackedRows:
    """Loads spooled rows, gives each its split, and applies `sample`."""
    rows = TrackedRows(load_table(spooled.path))
    divider = plan.operations.divider
    divider.apply(rows, plan.operations.joined, spooled.split)
    made = pc.unique(rows.table[SPLIT]).to_pylist() if spooled.split == TRAIN else ()
    if both := sorted(plan.given_splits.intersection(made)):
        raise DataError(
            f"{divider.where}: {quoted(both[0])} already has files of its own. "
            "Give these rows another split under `values`."
        )
    if plan.operations.sampler:
        plan.operations.sampler.apply(rows, plan.operations.joined)
    return rows


def _by_split(whole: pa.Table) -> Iterator[tuple[SplitKey, pa.Table]]:
    has_partitions = PARTITION in whole.schema.names
    parts = by_group(whole, whole[PARTITION].to_numpy()) if has_partitions else [(0, whole)]
    for partition, table in parts:
        for split in pc.unique(table[SPLIT]).to_pylist():
            yield SplitKey(split, partition), table.filter(pc.equal(table[SPLIT], split))
