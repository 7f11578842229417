"""Merges what units found in a fixed order, so that even floats come out alike on every runner."""

from collections.abc import Callable, Iterator
from typing import Any

import apache_beam as beam

from shardmill.beam_pipelines.runtime.job import Job
from shardmill.beam_pipelines.runtime.tasks import PerKey, Plan, Task
from shardmill.building.tasks.work import Part
from shardmill.records.files.payloads import Payload

# Takes one subject's parts in order, and the stage's plan.
Merge = Callable[[list["Part"], Any], Payload]


class MergeTree(beam.PTransform):
    """Merges each group's parts, and runs `finish` on each subject's groups in order."""

    def __init__(self, job: Job, merge: Merge, finish: Task, plan: Plan) -> None:
        super().__init__()
        self._job, self._merge, self._finish, self._plan = job, merge, finish, plan

    def expand(self, parts: Any) -> beam.PCollection[Any]:
        job, plan = self._job, self._plan
        groups = parts | PerKey(
            job, _merge_group, self._merge, key=("subject", "group"), order="number", plan=plan
        )
        return groups | PerKey(job, self._finish, key="subject", order="number", plan=plan)


def _merge_group(parts: list[Part], plan: Any, merge: Merge) -> Iterator[Part]:
    yield Part(parts[0].subject, parts[0].number, merge(parts, plan))
