"""The two passes of a deletion.

The first finds the rows. The second rewrites their shards, and measures what is left of each split
and segment that loses any.
"""

import apache_beam as beam

from shardmill.beam_pipelines.runtime.stage import Conclude, Deal, Stage
from shardmill.beam_pipelines.runtime.tasks import InParallel
from shardmill.beam_pipelines.stages.measure import MergeStatistics
from shardmill.building.deleting.tasks import (
    Deletion,
    Found,
    add_up,
    choose_shards,
    deal_rewrites,
    deal_search,
    find_rows,
    rewrite_and_measure,
)
from shardmill.building.plan.tally import Tally
from shardmill.building.tasks.work import Skip


class DeleteRows(Stage):
    """Finds the matching rows, and rewrites the shards that hold them."""

    def expand(self, deletion: beam.PCollection[Deletion]) -> beam.PCollection[Deletion | Skip]:
        job = self.job
        dealt = deletion | Deal(job, deal_search)
        found = dealt.items | InParallel(job, find_rows, plan=dealt.plan)
        searched = (dealt.state, found) | Conclude(job, choose_shards, Found)
        dealt = searched | Deal(job, deal_rewrites)
        left = dealt.items | InParallel(job, rewrite_and_measure, plan=dealt.plan)
        parts = dealt.state, left.Tally, left.Part | MergeStatistics(job, dealt.plan)
        return parts | Conclude(job, add_up, Tally)
