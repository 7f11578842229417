"""The last stage: checks what was written, describes it, and makes it the current build."""

from typing import Any

import apache_beam as beam

from shardmill.beam_pipelines.runtime.driver import Driver
from shardmill.beam_pipelines.runtime.stage import DriverStage
from shardmill.beam_pipelines.runtime.tasks import ForEach
from shardmill.building.publish.commit import (
    publish_build,
    publish_on_worker,
    publish_without_new_rows,
)
from shardmill.building.tasks.work import Skip
from shardmill.building.tasks.write import Written
from shardmill.records.manifest import Stored


class Publish(DriverStage):
    """Gives one element, `{"directory": ..., "splits": ...}`, once the build is published.

    A driver publishes by itself, so that a job that it has given up on can never do so later.
    """

    def expand(self, written: beam.PCollection[Written | Skip]) -> beam.PCollection[Any]:
        return written | ForEach(self.job, publish_on_worker)

    def run(self, state: Written | Skip, driver: Driver) -> Stored:
        if isinstance(state, Skip):
            return publish_without_new_rows(state.outcome, driver.reporter.note)
        return publish_build(state, driver.reporter.note)
