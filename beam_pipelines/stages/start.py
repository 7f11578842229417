"""Begins a build: gives it a folder, and settles what it reads and what it continues."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import apache_beam as beam
from apache_beam.transforms.display import DisplayDataItem

from shardmill.beam_pipelines.plan.context import BuildContext, make_context
from shardmill.beam_pipelines.plan.expectations import Expectations
from shardmill.beam_pipelines.plan.name_checks import check_names
from shardmill.beam_pipelines.plan.outline import Outline
from shardmill.beam_pipelines.plan.request import BuildRequest
from shardmill.beam_pipelines.plan.splits import named_splits
from shardmill.beam_pipelines.plan.states import NoNewRows, Spooled, Started
from shardmill.beam_pipelines.previous.fitted_from import copy_graph
from shardmill.beam_pipelines.previous.previous_build import Mode, find_previous
from shardmill.beam_pipelines.runtime.job import Job
from shardmill.beam_pipelines.runtime.stage import Skip, Stage
from shardmill.beam_pipelines.runtime.tasks import ForEach
from shardmill.records.files import storage
from shardmill.records.files.sharing import Shared
from shardmill.records.publish import Draft, new_draft
from shardmill.schemas.errors import UsageError
from shardmill.schemas.spec.file import SpecFile

_SPEC_SHOWN = 10_000


def start_build(context: BuildContext, draft: Draft) -> Started:
    """Writes the context to the scratch folder, and copies any transforms that are taken over."""
    named_splits(context)  # A contradiction needn't wait for the data to be read.
    check_names(context)
    expectations = Expectations.of(context.spec_file, context.request.output)
    context = context.with_pieces_to_suit().take_snapshots(draft.scratch)
    if context.previous.fitted:
        copy_graph(context.previous.fitted.stored, draft)
    return Started(draft, Shared(context, draft.scratch), Shared(expectations, draft.scratch))


class StartBuild(Stage):
    """Starts a build in a graph that has no driver. Each run of the graph starts a new one."""

    def __init__(self, job: Job, request: BuildRequest, *, is_fitting: bool) -> None:
        super().__init__(job)
        self._request, self._is_fitting = request, is_fitting

    def expand(self, begin: Any) -> beam.PCollection[Started | Skip]:
        """`begin` has the spooled rows, or an impulse if the spec's own source is to be read."""
        request = self._request
        shown = display_data(request.spec_file, request.output, request.mode)
        start = ForEach(self.job, _start, Shared(request), self._is_fitting, shown=shown)
        return begin | start


def display_data(spec_file: SpecFile, output: str, mode: Mode) -> dict[str, Any]:
    return {
        "output": DisplayDataItem(output, label="Output"),
        "spec": DisplayDataItem(spec_file.text[:_SPEC_SHOWN], label="Spec"),
        "append": DisplayDataItem(mode is Mode.APPEND, label="Appends"),
    }


def _start(
    begin: Spooled | bytes, shared: Shared[BuildRequest], was_fitting: bool
) -> Iterator[Any]:
    """Starts a build on a worker, from the request that the graph was made for.

    The dataset and the source's files may have changed since then, so it looks at both again.
    Raises if the graph no longer suits them.
    """
    made_for = shared.value
    previous, spec_file = find_previous(
        made_for.spec_file, made_for.output, made_for.mode, made_for.data_splits, made_for.appending
    )
    request = replace(made_for, spec_file=spec_file)
    if (
        Outline.of(request) != Outline.of(made_for)
        or spec_file.spec.filter != made_for.spec_file.spec.filter
        or not (was_fitting or previous.fitted)
    ):
        raise _made_for_another(request.output)
    if previous.fitted:
        grows = previous.grows and spec_file.spec.fitted_from is None
        request = replace(request, chains=(), grows=grows)
    if request.grows and not Outline.of(made_for).fit_levels:
        raise _made_for_another(request.output)
    context = replace(make_context(request, previous), runner="pipeline")
    if isinstance(begin, Spooled):
        yield start_build(context.with_files(begin.files.value), begin.draft)
    elif previous.current and context.is_idle_append:
        yield Skip(NoNewRows(new_draft(request.output), previous.current))
    else:
        yield start_build(context, new_draft(request.output))


def _made_for_another(output: str) -> UsageError:
    return UsageError(
        f"{storage.shown(output)} has been removed or built from another spec since "
        "this pipeline was put together. Put the pipeline together again."
    )
