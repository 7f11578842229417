"""Runs the spec's `pack`, on buckets of each split's rows: random ones if the split is shuffled."""

import apache_beam as beam

from shardmill.beam_pipelines.runtime.exchange import Exchange
from shardmill.beam_pipelines.runtime.stage import Conclude, Deal, Stage
from shardmill.beam_pipelines.runtime.tasks import InParallel
from shardmill.building.plan.states import Prepared
from shardmill.building.tasks.pack import (
    Packed,
    pack_bucket,
    plan_packing,
    send_unit,
    use_packed_rows,
)
from shardmill.building.tasks.work import Skip


class PackRows(Stage):
    """Sends each split's rows to buckets, and packs the rows of each bucket."""

    def expand(self, rows: beam.PCollection[Prepared | Skip]) -> beam.PCollection[Prepared | Skip]:
        job = self.job
        dealt = rows | Deal(job, plan_packing, job.levels)
        sent = dealt.items | InParallel(job, send_unit, plan=dealt.plan)
        packed = sent.Sent | Exchange(job) | InParallel(job, pack_bucket, plan=dealt.plan)
        return (dealt.state, sent["Packed"], packed) | Conclude(job, use_packed_rows, Packed)
