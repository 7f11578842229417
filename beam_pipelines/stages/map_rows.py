"""Runs the spec's `map`. Between its passes, each unit's rows wait in a scratch file."""

import apache_beam as beam

from shardmill.beam_pipelines.runtime.job import Job
from shardmill.beam_pipelines.runtime.stage import Conclude, Deal, Stage
from shardmill.beam_pipelines.runtime.tasks import InParallel
from shardmill.building.plan.states import Surveyed
from shardmill.building.plan.tally import Tally
from shardmill.building.tasks.map_rows import (
    add_results,
    call_map,
    join_unit,
    plan_calls,
    plan_joining,
    plan_merges,
    type_results,
    use_spooled_rows,
)
from shardmill.building.tasks.work import Skip
from shardmill.rows.maps.findings import Findings


class JoinRows(Stage):
    """Leaves the typed and joined rows in scratch files, for the maps and `history`."""

    def expand(self, rows: beam.PCollection[Surveyed | Skip]) -> beam.PCollection[Surveyed | Skip]:
        dealt = rows | Deal(self.job, plan_joining)
        joined = dealt.items | InParallel(self.job, join_unit, plan=dealt.plan)
        return (dealt.state, joined) | Conclude(self.job, use_spooled_rows, Tally)


class MapRows(Stage):
    """Runs each map in turn. A map's types come from all of its results."""

    def __init__(self, job: Job, maps: int) -> None:
        super().__init__(job)
        self._maps = maps

    def expand(self, rows: beam.PCollection[Surveyed | Skip]) -> beam.PCollection[Surveyed | Skip]:
        for at in range(self._maps):
            rows |= f"Map{at + 1}" >> _Map(self.job)
        return rows


class _Map(Stage):
    def expand(self, rows: beam.PCollection[Surveyed | Skip]) -> beam.PCollection[Surveyed | Skip]:
        job = self.job
        dealt = rows | Deal(job, plan_calls)
        found = dealt.items | InParallel(job, call_map, plan=dealt.plan)
        called = (dealt.state, found) | Conclude(job, type_results, Findings)
        dealt = called | Deal(job, plan_merges)
        added = dealt.items | InParallel(job, add_results, plan=dealt.plan)
        return (dealt.state, added) | Conclude(job, use_spooled_rows, Tally)
