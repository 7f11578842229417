"""For `--replace`: looks into new and changed files, to learn which partitions to rebuild."""

from collections.abc import Iterator
from dataclasses import replace

import apache_beam as beam

from shardmill.beam_pipelines.partitions.change import with_values
from shardmill.beam_pipelines.plan.source_types import typed_source
from shardmill.beam_pipelines.plan.states import Started
from shardmill.beam_pipelines.runtime.events import Began, Ended
from shardmill.beam_pipelines.runtime.stage import Conclude, Deal, Skip, Stage, Work
from shardmill.beam_pipelines.stages.survey import source_work, surveys
from shardmill.records.files.sharing import Shared
from shardmill.rows.partitioning import in_order
from shardmill.rows.survey import Survey

_COUNTER = "rows_of_changed_files"


class FindReplaced(Stage):
    """Finds the partitions of new and changed files, and adds their other files to the inputs.

    It reads nothing if the files' folders name their partitions.
    """

    def expand(self, started: beam.PCollection[Started | Skip]) -> beam.PCollection[Started | Skip]:
        dealt = started | Deal(self.job, _group_fresh_files, self.job.is_alone)
        return (dealt.state, *surveys(dealt, self.job)) | Conclude(self.job, _add_old_files, Survey)


def _is_waiting(started: Started) -> bool:
    intake = started.context.inputs.intake
    return intake is not None and intake.listed is not None


def _group_fresh_files(started: Started, is_alone: bool) -> Work:
    if not _is_waiting(started):
        return Work(started)
    return source_work(started, Began("Finding partitions", _COUNTER), is_alone, False)


def _add_old_files(started: Started, survey: Survey) -> Iterator[Started | Ended]:
    context = started.context
    if not _is_waiting(started):
        yield started
        return
    assert context.inputs.intake is not None
    yield Ended(_COUNTER, survey.rows)
    typed = typed_source(survey.finished(), context)
    pieces = with_values(typed.survey.pieces, typed.reader.source, context) if typed else []
    values = in_order(value for counted in pieces for value in counted.values)
    intake = context.inputs.intake.replacing(values, context.request, context.previous)
    inputs = context.inputs.taking(intake, context.request)
    yield replace(started, shared_context=Shared(replace(context, inputs=inputs), started.scratch))
