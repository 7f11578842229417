"""Fits the built-in steps on `train`, in one pass for each level of steps that feed others."""

import apache_beam as beam

from shardmill.beam_pipelines.runtime.exchange import Exchange
from shardmill.beam_pipelines.runtime.job import Job
from shardmill.beam_pipelines.runtime.merge_tree import MergeTree
from shardmill.beam_pipelines.runtime.stage import Conclude, Deal, Stage
from shardmill.beam_pipelines.runtime.tasks import InParallel
from shardmill.building.plan.states import Prepared
from shardmill.building.tasks.fit import (
    Fitted,
    count_values,
    merge_and_save,
    plan_level,
    save_summary,
    sum_counts,
    summarize_unit,
    use_summaries,
)
from shardmill.building.tasks.work import Skip


class FitSteps(Stage):
    """Gives the build with its `program` fitted. A level that has nothing to fit reads no row."""

    uses_tensorflow = True

    def __init__(self, job: Job, levels: int) -> None:
        super().__init__(job)
        self._levels = levels

    def expand(self, rows: beam.PCollection[Prepared | Skip]) -> beam.PCollection[Prepared | Skip]:
        for level in range(1, self._levels + 1):
            rows |= f"Level{level}" >> _FitLevel(self.job, f"rows_fitted_{level}")
        return rows


class _FitLevel(Stage):
    def __init__(self, job: Job, counter: str) -> None:
        super().__init__(job)
        self._counter = counter

    def expand(self, rows: beam.PCollection[Prepared | Skip]) -> beam.PCollection[Prepared | Skip]:
        job, counter = self.job, self._counter
        dealt = rows | Deal(job, plan_level, counter, job.levels)
        seen = dealt.items | InParallel(job, summarize_unit, plan=dealt.plan)
        buckets = seen.Sent | Exchange(job, sum_counts, dealt.plan)
        counts = buckets | InParallel(job, count_values, plan=dealt.plan)
        summaries = (seen.Part, counts) | MergeTree(job, merge_and_save, save_summary, dealt.plan)
        parts = dealt.state, seen["Fitted"], summaries
        return parts | Conclude(job, use_summaries, Fitted, counter)
