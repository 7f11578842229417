"""Begins a build: settles what it reads and what it continues."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from shardmill.building.incremental.fitted_from import copy_graph
from shardmill.building.incremental.previous_build import find_previous
from shardmill.building.inputs.context import BuildContext, make_context
from shardmill.building.inputs.outline import Outline
from shardmill.building.inputs.request import BuildRequest
from shardmill.building.plan.expectations import Expectations
from shardmill.building.plan.name_checks import check_names
from shardmill.building.plan.splits import named_splits
from shardmill.building.plan.states import NoNewRows, Spooled, Started
from shardmill.building.tasks.work import Skip
from shardmill.records.files import storage
from shardmill.records.files.sharing import Shared
from shardmill.records.versions.publish import Draft, new_draft
from shardmill.schemas.errors import UsageError


def start_build(context: BuildContext, draft: Draft) -> Started:
    """Writes the context to the scratch folder, and copies any transforms that are taken over."""
    named_splits(context)  # A contradiction needn't wait for the data to be read.
    check_names(context)
    expectations = Expectations.of(context.spec_file, context.request.output)
    context = context.with_pieces_to_suit().take_snapshots(draft.scratch)
    if context.previous.fitted:
        copy_graph(context.previous.fitted.stored, draft)
    return Started(draft, Shared(context, draft.scratch), Shared(expectations, draft.scratch))


def start_on_worker(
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
