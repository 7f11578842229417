"""The last pass: transforms, measures, shuffles and encodes the rows, and writes them as shards."""

import operator
from collections.abc import Iterator
from dataclasses import dataclass, replace

import apache_beam as beam

from shardmill.beam_pipelines.plan.build_plan import WritePlan, plan_write
from shardmill.beam_pipelines.plan.states import Prepared
from shardmill.beam_pipelines.plan.tally import SplitTally, Tally
from shardmill.beam_pipelines.runtime.events import Began, Ended
from shardmill.beam_pipelines.runtime.exchange import Exchange
from shardmill.beam_pipelines.runtime.job import Job
from shardmill.beam_pipelines.runtime.stage import Conclude, Deal, Skip, Stage, Work
from shardmill.beam_pipelines.runtime.tasks import InParallel
from shardmill.beam_pipelines.stages import write_tasks as tasks
from shardmill.beam_pipelines.stages.measure import MergeStatistics
from shardmill.beam_pipelines.stages.write_tasks import ROWS_WRITTEN, SaveGraph
from shardmill.records.files.sharing import Shared
from shardmill.records.manifest import Compression
from shardmill.records.publish import Draft
from shardmill.records.shards import assembly
from shardmill.records.shards.assembly import ShardPlan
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


class WriteShards(Stage):
    """Writes every split's shards, and saves the transforms that made them."""

    uses_tensorflow = True

    def __init__(self, job: Job, *, shuffles: bool) -> None:
        super().__init__(job)
        self._shuffles = shuffles

    def expand(self, rows: beam.PCollection[Prepared | Skip]) -> beam.PCollection[Written | Skip]:
        job = self.job
        dealt = rows | Deal(job, _plan_writing, job.levels)
        encoded = dealt.items | InParallel(job, tasks.encode_unit, plan=dealt.plan)
        tallies = [encoded.Tally, encoded.Part | MergeStatistics(job, dealt.plan)]
        if self._shuffles:
            buckets = encoded.Sent | Exchange(job)
            tallies.append(buckets | InParallel(job, tasks.sort_bucket, plan=dealt.plan))
        runs = (dealt.state, *tallies) | Conclude(job, _plan_shards, Tally)
        dealt = runs | Deal(job, _deal_shards)
        shards = dealt.items | InParallel(job, _write_shard, plan=dealt.plan)
        return (dealt.state, shards) | Conclude(job, _add_up, Tally)


def _plan_writing(rows: Prepared, levels: int) -> Work:
    plan, units = plan_write(rows, levels), rows.units.value
    first = [SaveGraph()] if plan.program.chains and not rows.graph else []
    began = Began("Writing", ROWS_WRITTEN, sum(unit.rows for unit in units))
    return Work(Written(rows, plan, rows.tally), plan, [*first, *units], began)


def _plan_shards(written: Written, tally: Tally) -> Iterator[_Encoded]:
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


def _deal_shards(encoded: _Encoded) -> Work:
    plan = encoded.written.plan
    return Work(encoded.written, (plan.draft, plan.compression), encoded.shards.value)


def _write_shard(item: tuple[int, ShardPlan], plan: tuple[Draft, Compression]) -> Iterator[Tally]:
    (partition, shard), (draft, compression) = item, plan
    written = assembly.write_shard(shard, draft, compression)
    yield Tally(splits={SplitKey(shard.split, partition): SplitTally(shards=[written])})


def _add_up(written: Written, tally: Tally) -> Iterator[Written | Ended]:
    tally.absorb(written.tally)
    yield Ended(ROWS_WRITTEN, sum(split.rows for split in tally.splits.values()))
    yield replace(written, tally=tally)
