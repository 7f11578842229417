"""The tasks that find the partitions of new and changed files."""

from collections.abc import Iterator
from dataclasses import replace

from shardmill.building.plan.partition_change import with_values
from shardmill.building.plan.source_types import typed_source
from shardmill.building.plan.states import Started
from shardmill.building.tasks.events import Began, Ended
from shardmill.building.tasks.survey import source_work
from shardmill.building.tasks.work import Work
from shardmill.records.files.sharing import Shared
from shardmill.rows.partitioning import in_order
from shardmill.rows.survey import Survey

_COUNTER = "rows_of_changed_files"


def _is_waiting(started: Started) -> bool:
    intake = started.context.inputs.intake
    return intake is not None and intake.listed is not None


def group_fresh_files(started: Started, is_alone: bool) -> Work:
    if not _is_waiting(started):
        return Work(started)
    return source_work(started, Began("Finding partitions", _COUNTER), is_alone, False)


def add_old_files(started: Started, survey: Survey) -> Iterator[Started | Ended]:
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
