"""The tasks of `deduplicate` and `stratify`, which send keys and apply the verdicts."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pyarrow as pa

from shardmill.building.plan.tally import Tally
from shardmill.building.tasks.operate_units import OperatePlan, check_and_save_rejects, spool
from shardmill.records.files.tables import load_table
from shardmill.rows.exchange.parcels import Bucket, Sent, send
from shardmill.rows.exchange.route import Route
from shardmill.rows.exchange.sorting import whole_groups
from shardmill.rows.operations import strata
from shardmill.rows.operations.tracked_rows import (
    ORDER,
    SPLIT,
    TrackedRows,
    exact_keys,
    first_of_each,
    group_numbers,
    require,
)
from shardmill.rows.units import SpooledRows
from shardmill.schemas.columns import sizes
from shardmill.schemas.columns.parts import contiguous
from shardmill.schemas.hashing import hash_text
from shardmill.schemas.spec.model import TRAIN

Judgement = Literal["deduplicate", "stratify"]


@dataclass(frozen=True)
class _Verdicts:
    """The bucket of verdicts on one unit's rows, which it names by their `order`.

    For `deduplicate` it lists the rows to keep. For `stratify` it lists the rows that don't get
    their likely split.
    """

    unit: int
    bucket: Bucket
    order: tuple[int, ...] = ()


def send_keys(spooled: SpooledRows, plan: OperatePlan, what: Judgement) -> Iterator[Sent]:
    operations, route = plan.operations, plan.route_for(what)
    if what == "stratify" and spooled.split != TRAIN:
        return
    table, schema = load_table(spooled.path), operations.joined
    require(table, *operations.keyed[what])
    names = operations.strata if what == "stratify" else operations.unique or ()
    keys, units = exact_keys(table, schema, names), np.full(len(table), spooled.unit, np.int32)
    slim = pa.table({"key": keys, "order": table[ORDER], "unit": units})
    if what == "stratify":
        slim = _thinned(slim.append_column("weight", pa.array(np.ones(len(slim), np.int64))), plan)
    else:
        slim = _without_repeats(slim, plan)
    buckets = hash_text(contiguous(slim["key"])) % np.uint64(route.buckets)
    yield from send(slim, buckets, route, spooled.split, spooled.order)


def _without_repeats(table: pa.Table, plan: OperatePlan) -> pa.Table:
    firsts = first_of_each(group_numbers(table["key"]))
    return table if len(firsts) == len(table) else table.take(firsts)


def _find_firsts(bucket: Bucket, plan: OperatePlan) -> Iterator[Sent]:
    for at, table in enumerate(whole_groups(bucket.parts(), "key", plan.scratch)):
        yield from _send_back(_without_repeats(table, plan), ["order"], bucket, at)


def _thinned(table: pa.Table, plan: OperatePlan) -> pa.Table:
    return strata.thinned(table, plan.operations.divider.rule.ratios)


def _deal_out_classes(bucket: Bucket, plan: OperatePlan) -> Iterator[Sent]:
    held: list[pa.Table] = []
    for part in bucket.parts(sizes.WHOLE_PARTS):
        held = [_thinned(pa.concat_tables([*held, part]), plan)]
    ratios, (_, where) = plan.operations.divider.rule.ratios, plan.operations.keyed["stratify"]
    return _send_back(strata.exceptions(held[0], ratios, where), ["order", "verdict"], bucket, 0)


# For each judgement: what makes fewer rows on the way, and the task that decides.
COMBINE_AND_JUDGE: dict[Judgement, Any] = {
    "deduplicate": (_without_repeats, _find_firsts),
    "stratify": (_thinned, _deal_out_classes),
}


def _send_back(table: pa.Table, columns: list[str], bucket: Bucket, at: int) -> Iterator[Sent]:
    there = bucket.route
    back = Route(there.buckets, there.senders, there.levels, there.scratch)
    return send(table.select(columns), table["unit"].to_numpy(), back, "", (bucket.number, at))


def as_verdicts(bucket: Bucket) -> Iterator[_Verdicts]:
    yield _Verdicts(bucket.number, bucket)


def apply_verdicts(
    arrived: list[Any], plan: OperatePlan, what: Judgement
) -> Iterator[SpooledRows | Tally]:
    """Drops a unit's repeated rows, or gives its rows their splits.

    `arrived` has the unit's `_Verdicts`, if there are any, and then its `SpooledRows`.
    """
    parts = arrived.pop(0).bucket.parts() if isinstance(arrived[0], _Verdicts) else [_NO_VERDICTS]
    verdicts = pa.concat_tables(parts)
    named = verdicts["order"].to_numpy()
    for spooled in arrived:
        if what == "stratify" and spooled.split != TRAIN:
            yield spooled
            continue
        rows = TrackedRows(load_table(spooled.path))
        orders = rows.table[ORDER].to_numpy()
        own = (orders[0] <= named) & (named <= orders[-1])
        places = orders.searchsorted(named[own])
        if what == "stratify":
            ratios = plan.operations.divider.rule.ratios
            chosen = strata.likely_splits(orders, ratios)
            chosen[places] = verdicts["verdict"].to_numpy()[own]
            rows.put(SPLIT, pa.array(list(ratios), pa.large_string()).take(chosen))
        else:
            rows.keep(np.bincount(places, minlength=len(orders)) > 0, what)
        yield check_and_save_rejects(rows, plan)
        if len(rows.table):
            yield spool(rows.table, spooled.order, spooled.split, plan)


_NO_VERDICTS = pa.table(dict.fromkeys(["order", "verdict"], np.empty(0, np.int64)))
