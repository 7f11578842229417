"""Runs one entry of the spec's `history`.

Only events go to their entities' buckets. The rows wait in their files for the features to return.
"""

import apache_beam as beam

from shardmill.beam_pipelines.runtime.exchange import Exchange
from shardmill.beam_pipelines.runtime.job import Job
from shardmill.beam_pipelines.runtime.stage import Conclude, Deal, Stage
from shardmill.beam_pipelines.runtime.tasks import InParallel
from shardmill.building.plan.states import Surveyed
from shardmill.building.tasks.history import (
    Made,
    add_features,
    keep_events,
    look_back,
    note_events,
    plan_keeping,
    plan_looking,
    send_events,
    use_features,
)
from shardmill.building.tasks.work import Skip


class LookBack(Stage):
    """Saves the rows' events for later appends, and gives each row its new features."""

    def __init__(self, job: Job, at: int) -> None:
        super().__init__(job)
        self.label = f"History{at + 1}"

    def expand(self, rows: beam.PCollection[Surveyed | Skip]) -> beam.PCollection[Surveyed | Skip]:
        job = self.job
        dealt = rows | Deal(job, plan_keeping)
        kept = dealt.items | InParallel(job, keep_events, plan=dealt.plan)
        dealt = (
            (dealt.state, kept)
            | Conclude(job, note_events, Made)
            | Deal(job, plan_looking, job.levels)
        )
        made = (
            dealt.items
            | InParallel(job, send_events, plan=dealt.plan)
            | "Events" >> Exchange(job)
            | InParallel(job, look_back, plan=dealt.plan)
        )
        joined = (
            made.Sent | "Features" >> Exchange(job) | InParallel(job, add_features, plan=dealt.plan)
        )
        return (dealt.state, made["Made"], joined) | Conclude(job, use_features, Made)
