"""`deduplicate` and `stratify`, which must see all rows with a key before they decide on any.

Only keys travel. The rows wait in their files for the verdicts to come back.
"""

from typing import Any

import apache_beam as beam

from shardmill.beam_pipelines.runtime.exchange import Exchange
from shardmill.beam_pipelines.runtime.job import Job
from shardmill.beam_pipelines.runtime.tasks import ForEach, InParallel, PerKey, Plan
from shardmill.building.tasks.judge import (
    COMBINE_AND_JUDGE,
    Judgement,
    apply_verdicts,
    as_verdicts,
    send_keys,
)


class Judge(beam.PTransform):
    """Deduplicates or stratifies `SpooledRows`. Gives new `SpooledRows`, and tallies."""

    def __init__(self, job: Job, judgement: Judgement, plan: Plan) -> None:
        super().__init__(judgement.title())
        self._job, self._judgement, self._plan = job, judgement, plan

    def expand(self, rows: Any) -> Any:
        job, what, plan = self._job, self._judgement, self._plan
        combine, judge = COMBINE_AND_JUDGE[what]
        verdicts = (
            rows
            | ForEach(job, send_keys, what, plan=plan)
            | "Keys" >> Exchange(job, combine, plan)
            | InParallel(job, judge, plan=plan)
            | "Verdicts" >> Exchange(job)
            | ForEach(job, as_verdicts, in_driver=True)
        )
        return (rows, verdicts) | PerKey(
            job, apply_verdicts, what, key="unit", order="order", plan=plan
        )
