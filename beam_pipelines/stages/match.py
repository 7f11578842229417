"""Joins a side table that is too large for a worker, through the exchange.

Each slice of the source's rows asks for its keys, and gets a file of just the side rows that have
them. The join itself then runs as it does for a small table.
"""

import apache_beam as beam

from shardmill.beam_pipelines.runtime.exchange import Exchange
from shardmill.beam_pipelines.runtime.job import Job
from shardmill.beam_pipelines.runtime.stage import Conclude, Deal, Stage
from shardmill.beam_pipelines.runtime.tasks import InParallel, PerKey
from shardmill.building.plan.states import Surveyed
from shardmill.building.tasks.match import (
    Matches,
    match,
    plan_matching,
    save_matches,
    send_keys,
    use_matches,
)
from shardmill.building.tasks.work import Skip


class MatchSideTable(Stage):
    """Gives each unit its `matches` in one join's table. For a small table it reads no row."""

    def __init__(self, job: Job, at: int) -> None:
        super().__init__(job)
        self.label, self._at = f"MatchSideTable{at + 1}", at

    def expand(self, rows: beam.PCollection[Surveyed | Skip]) -> beam.PCollection[Surveyed | Skip]:
        job = self.job
        dealt = rows | Deal(job, plan_matching, self._at, job.levels)
        matches = (
            dealt.items
            | InParallel(job, send_keys, plan=dealt.plan)
            | "Keys" >> Exchange(job)
            | PerKey(job, match, key="number", order="channel", plan=dealt.plan)
            | "Matches" >> Exchange(job)
            | InParallel(job, save_matches)
        )
        return (dealt.state, matches) | Conclude(job, use_matches, Matches, self._at)
