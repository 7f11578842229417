"""Plans the last pass, and copies its runs together into shards."""

import operator
from collections.abc import Iterator
from dataclasses import dataclass, replace

from shardmill.building.plan.states import Prepared
from shardmill.building.plan.tally import SplitTally, Tally
from shardmill.building.plan.write_plan import WritePlan, plan_write
from shardmill.building.tasks.encode import ROWS_WRITTEN, SaveGraph
from shardmill.building.tasks.events import Began, Ended
from shardmill.building.tasks.work import Work
from shardmill.records.files.sharing import Shared
from shardmill.records.manifest import Compression
from shardmill.records.shards import assembly
from shardmill.records.shards.assembly import ShardPlan
from shardmill.records.versions.publish import Draft
from shardmill.rows.units import SplitKey


@dataclass(frozen=True)
class Written:
    """A build whose shards are all in its folder. `tally` covers the row operations too."""

    rows: Prepared
    plan: WritePlan
    tally: Tally

    @property
    def scratch(self) -> str:
        return self.plan.scratch


@dataclass(frozen=True)
class _Encoded:
    """A build whose records are all in runs, and that has its `shards` yet to write.

    `shards` pairs each shard's plan with the number of its partition.
    """

    written: Written
    shards: Shared[list[tuple[int, ShardPlan]]]


def plan_writing(rows: Prepared, levels: int) -> Work:
    plan, units = plan_write(rows, levels), rows.units.value
    save = SaveGraph(rows.context.request.saves_graph)
    first = [save] if plan.program.chains and not rows.graph else []
    began = Began("Writing", ROWS_WRITTEN, sum(unit.rows for unit in units))
    return Work(Written(rows, plan, rows.tally), plan, [*first, *units], began)


def plan_shards(written: Written, tally: Tally) -> Iterator[_Encoded]:
    by_split: dict[str, list[tuple[int, ShardPlan]]] = {}
    for key, split in sorted(tally.splits.items()):
        runs, split.runs = sorted(split.runs, key=operator.attrgetter("rank")), []
        own = assembly.plan_shards(key.split, runs, written.plan.shards)
        by_split.setdefault(key.split, []).extend((key.partition, shard) for shard in own)
    shards = [
        (partition, replace(shard, number=number, count=len(every)))
        for every in by_split.values()
        for number, (partition, shard) in enumerate(every)
    ]
    tally.absorb(written.tally)
    yield _Encoded(replace(written, tally=tally), Shared(shards, written.scratch))


def deal_shards(encoded: _Encoded) -> Work:
    plan = encoded.written.plan
    return Work(encoded.written, (plan.draft, plan.compression), encoded.shards.value)


def write_shard(item: tuple[int, ShardPlan], plan: tuple[Draft, Compression]) -> Iterator[Tally]:
    (partition, shard), (draft, compression) = item, plan
    written = assembly.write_shard(shard, draft, compression)
    yield Tally(splits={SplitKey(shard.split, partition): SplitTally(shards=[written])})


def add_up(written: Written, tally: Tally) -> Iterator[Written | Ended]:
    tally.absorb(written.tally)
    yield Ended(ROWS_WRITTEN, sum(split.rows for split in tally.splits.values()))
    yield replace(written, tally=tally)
