"""The first stage of a build that has no driver."""

from typing import Any

import apache_beam as beam
from apache_beam.transforms.display import DisplayDataItem

from shardmill.beam_pipelines.runtime.job import Job
from shardmill.beam_pipelines.runtime.stage import Stage
from shardmill.beam_pipelines.runtime.tasks import ForEach
from shardmill.building.incremental.previous_build import Mode
from shardmill.building.inputs.request import BuildRequest
from shardmill.building.plan.states import Started
from shardmill.building.tasks.start import start_on_worker
from shardmill.building.tasks.work import Skip
from shardmill.records.files.sharing import Shared
from shardmill.schemas.spec.file import SpecFile

_SPEC_SHOWN = 10_000


class StartBuild(Stage):
    """Starts a build in a graph that has no driver. Each run of the graph starts a new one."""

    def __init__(self, job: Job, request: BuildRequest, *, is_fitting: bool) -> None:
        super().__init__(job)
        self._request, self._is_fitting = request, is_fitting

    def expand(self, begin: Any) -> beam.PCollection[Started | Skip]:
        """`begin` has the spooled rows, or an impulse if the spec's own source is to be read."""
        request = self._request
        shown = display_data(request.spec_file, request.output, request.mode)
        start = ForEach(self.job, start_on_worker, Shared(request), self._is_fitting, shown=shown)
        return begin | start


def display_data(spec_file: SpecFile, output: str, mode: Mode) -> dict[str, Any]:
    return {
        "output": DisplayDataItem(output, label="Output"),
        "spec": DisplayDataItem(spec_file.text[:_SPEC_SHOWN], label="Spec"),
        "append": DisplayDataItem(mode is Mode.APPEND, label="Appends"),
    }
