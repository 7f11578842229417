"""The last pass: transforms, measures, shuffles and encodes the rows, and writes them as shards."""

import apache_beam as beam

from shardmill.beam_pipelines.runtime.exchange import Exchange
from shardmill.beam_pipelines.runtime.job import Job
from shardmill.beam_pipelines.runtime.stage import Conclude, Deal, Stage
from shardmill.beam_pipelines.runtime.tasks import InParallel
from shardmill.beam_pipelines.stages.measure import MergeStatistics
from shardmill.building.plan.states import Prepared
from shardmill.building.plan.tally import Tally
from shardmill.building.tasks import encode as tasks
from shardmill.building.tasks.work import Skip
from shardmill.building.tasks.write import (
    Written,
    add_up,
    deal_shards,
    plan_shards,
    plan_writing,
    write_shard,
)


class WriteShards(Stage):
    """Writes every split's shards, and saves the transforms that made them."""

    uses_tensorflow = True

    def __init__(self, job: Job, *, shuffles: bool) -> None:
        super().__init__(job)
        self._shuffles = shuffles

    def expand(self, rows: beam.PCollection[Prepared | Skip]) -> beam.PCollection[Written | Skip]:
        job = self.job
        dealt = rows | Deal(job, plan_writing, job.levels)
        encoded = dealt.items | InParallel(job, tasks.encode_unit, plan=dealt.plan)
        tallies = [encoded.Tally, encoded.Part | MergeStatistics(job, dealt.plan)]
        if self._shuffles:
            buckets = encoded.Sent | Exchange(job)
            tallies.append(buckets | InParallel(job, tasks.sort_bucket, plan=dealt.plan))
        runs = (dealt.state, *tallies) | Conclude(job, plan_shards, Tally)
        dealt = runs | Deal(job, deal_shards)
        shards = dealt.items | InParallel(job, write_shard, plan=dealt.plan)
        return (dealt.state, shards) | Conclude(job, add_up, Tally)
