"""The exchange, which every stage that regroups rows uses. `rows/exchange/` has its logic."""

from collections.abc import Callable, Iterator
from typing import Any

import apache_beam as beam
import pyarrow as pa

from shardmill.beam_pipelines.runtime.job import Job
from shardmill.beam_pipelines.runtime.tasks import InParallel, PerKey, Plan
from shardmill.rows.exchange import parcels
from shardmill.rows.exchange.parcels import Bucket, Cargo, Combine, Sent, Underway


class Exchange(beam.PTransform):
    """Takes the `Sent` elements of tasks, and gives a `Bucket` for each that got rows.

    The graph has `job.levels` levels. The buckets of a route with fewer pass through the others,
    since a way around them would be one more path through the graph (see `Deal`).

    Args:
      combine: Makes fewer rows of a table on its way, so that a frequent key stays small. It gets
        the table and the stage's `plan`.
    """

    def __init__(
        self,
        job: Job,
        combine: Callable[[pa.Table, Any], pa.Table] | None = None,
        plan: Plan | None = None,
    ) -> None:
        super().__init__()
        self._job, self._combine, self._plan = job, combine, plan

    def expand(self, sent: beam.PCollection[Sent]) -> beam.PCollection[Bucket]:
        job = self._job
        for level in range(1, job.levels + 1):
            address = PerKey(job, _address, key="meeting", order="order", in_driver=True)
            addressed = sent | f"Address{level}" >> address
            if level < job.levels:
                sent = addressed | f"Relay{level}" >> self._relay()
        addressed.element_type = Bucket
        return addressed

    def _relay(self) -> InParallel:
        if self._combine:
            return InParallel(self._job, _combine_and_relay, self._combine, plan=self._plan)
        return InParallel(self._job, _relay)


def _address(met: list[Any]) -> Iterator[Cargo]:
    return iter(met) if isinstance(met[0], Bucket) else parcels.address(met)


def _relay(rows: Bucket | Underway, combine: Combine | None = None) -> Iterator[Cargo]:
    return iter([rows]) if isinstance(rows, Bucket) else parcels.relay(rows, combine)


def _combine_and_relay(
    rows: Bucket | Underway, plan: Any, combine: Callable[[pa.Table, Any], pa.Table]
) -> Iterator[Cargo]:
    return _relay(rows, lambda table: combine(table, plan))
