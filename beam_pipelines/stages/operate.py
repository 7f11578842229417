"""Runs the spec's row operations, and leaves the rows that remain in the scratch folder."""

import apache_beam as beam

from shardmill.beam_pipelines.runtime.exchange import Exchange
from shardmill.beam_pipelines.runtime.job import Job
from shardmill.beam_pipelines.runtime.stage import Conclude, Deal, Decide, Stage
from shardmill.beam_pipelines.runtime.tasks import ForEach, InParallel
from shardmill.beam_pipelines.stages.history import LookBack
from shardmill.beam_pipelines.stages.judge import Judge
from shardmill.beam_pipelines.stages.map_rows import JoinRows, MapRows
from shardmill.beam_pipelines.stages.match import MatchSideTable
from shardmill.beam_pipelines.stages.pack import PackRows
from shardmill.beam_pipelines.stages.survey import SurveySideTable
from shardmill.building.inputs.outline import Outline
from shardmill.building.plan.states import Prepared, Surveyed
from shardmill.building.plan.tally import Tally
from shardmill.building.tasks import operate_units as tasks
from shardmill.building.tasks.operate import keep_rows, plan_operating, use_operated_rows
from shardmill.building.tasks.work import Skip


class ApplyOperations(Stage):
    """Runs the spec's stages from `join` up to the transforms.

    A spec that at most splits by a hash needs no pass here: later passes hash rows as they read.
    """

    def __init__(self, job: Job, outline: Outline) -> None:
        super().__init__(job)
        self._outline = outline

    def expand(self, rows: beam.PCollection[Surveyed | Skip]) -> beam.PCollection[Prepared | Skip]:
        job, outline = self.job, self._outline
        for at in range(outline.joins):
            rows |= SurveySideTable(job, at)
        for at in range(outline.joins):
            rows |= MatchSideTable(job, at)
        if outline.maps or outline.histories:
            rows |= JoinRows(job)
        if outline.maps:
            rows |= MapRows(job, outline.maps)
        for at in range(outline.histories):
            rows |= LookBack(job, at)
        if not outline.has_operations and not outline.is_partitioned:
            return rows | Decide(job, keep_rows)
        dealt = rows | Deal(job, plan_operating, job.levels)
        plan = dealt.plan
        passes = [dealt.items | InParallel(job, tasks.join_and_filter, plan=plan)]
        if outline.deduplicates:
            passes.append(passes[-1].SpooledRows | Judge(job, "deduplicate", plan))
        if outline.stratifies:
            passes.append(passes[-1].SpooledRows | Judge(job, "stratify", plan))
        if outline.has_windows or outline.has_groups:
            passes.append(passes[-1].SpooledRows | ForEach(job, tasks.send_to_combine, plan=plan))
            last = [
                passes[-1].Sent | Exchange(job) | InParallel(job, tasks.combine_rows, plan=plan)
            ]
        else:
            passes.append(passes[-1].SpooledRows | ForEach(job, tasks.divide, plan=plan))
            last = [passes[-1].SpooledRows | InParallel(job, tasks.load_and_explode, plan=plan)]
            if outline.is_partitioned:
                buckets = passes[-1].Sent | Exchange(job)
                last.append(buckets | InParallel(job, tasks.gather_partition, plan=plan))
        tallies = [*(each.Tally for each in passes), *last]
        prepared = (dealt.state, *tallies) | Conclude(job, use_operated_rows, Tally)
        return prepared | PackRows(job) if outline.packs else prepared
