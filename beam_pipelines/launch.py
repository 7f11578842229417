"""Gives a build its draft, and chooses the process that drives it. Beam isn't imported here.

Inside a user's program workers can't be forked, and threads share the interpreter's lock. So a
large local build is driven by a new interpreter, which then runs as the command does.
"""

import sys
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from shardmill.beam_pipelines.runners.processes import in_child
from shardmill.beam_pipelines.runners.progress import Progress, Reporter
from shardmill.beam_pipelines.runners.worker_process import ForwardingReporter, interruptible
from shardmill.building.inputs.context import BuildContext
from shardmill.graphs.lean_imports import BESIDE_BEAM, lean, owns_process
from shardmill.reader.cores import usable_cores
from shardmill.records.manifest import Stored
from shardmill.records.versions.publish import Draft, drafting
from shardmill.schemas.extras import full_install
from shardmill.sources.format import Workspace
from shardmill.sources.memory.in_memory import spool_data

if TYPE_CHECKING:
    from shardmill.beam_pipelines.runners.engine import Engine

# With less input than this, a new interpreter's imports take longer than its processes save.
CHILD_BYTES = 96 << 20


def launch(
    context: BuildContext,
    data: Mapping[str, Any],
    engine: "Engine | None",
    workers: int | None,
    reporter: Reporter,
) -> Stored:
    """Runs a build in a new draft, from this process or a child, and returns the result.

    `data` has what a program hands over, by split. With no `engine`, the local one is used.
    """
    with drafting(context.request.output, on_one_machine=not (engine and engine.cluster)) as draft:
        if data:
            context = _spool_given_data(context, data, draft.scratch, reporter)
        if engine or (workers or usable_cores()) == 1 or not _suits_a_child(context):
            return _drive(context, draft, engine, workers, reporter)
        progress = Progress(reporter)
        try:
            arguments = context, draft, workers
            stored: Stored = in_child(draft.scratch, progress.show, _in_the_child, *arguments)
            return stored
        finally:
            progress.break_off()


def _suits_a_child(context: BuildContext) -> bool:
    """Whether the build is large enough for a new interpreter, and safe to run in one.

    It isn't safe if the user's code may depend on what the calling program has set or loaded.
    """
    inputs, spec = context.inputs, context.spec
    may_use_own_ops = "tensorflow" in sys.modules and (spec.preprocessing_fn or spec.fitted_from)
    if owns_process() or may_use_own_ops or context.request.roles - {"preprocessing_fn"}:
        return False
    return sum(map(inputs.likely_bytes, inputs.files)) >= CHILD_BYTES


def _drive(
    context: BuildContext,
    draft: Draft,
    engine: "Engine | None",
    workers: int | None,
    reporter: Reporter,
) -> Stored:
    with full_install("A build"), lean(() if engine else BESIDE_BEAM):
        from shardmill.beam_pipelines.build import run_build
        from shardmill.beam_pipelines.runners.engine import Engine

    engine = engine or Engine(workers, None)
    return run_build(replace(context, runner=engine.runner), draft, engine, reporter)


def _in_the_child(context: BuildContext, draft: Draft, workers: int | None) -> Iterator[Stored]:
    with interruptible():
        stored = _drive(context, draft, None, workers, ForwardingReporter())
    yield stored


def _spool_given_data(
    context: BuildContext, data: Mapping[str, Any], scratch: str, reporter: Reporter
) -> BuildContext:
    """Saves a program's data in the scratch folder, and returns a context that reads it."""
    workspace = Workspace(scratch, context.request.piece_bytes)
    with reporter.counting("Taking in the data") as advance:
        files = [spool_data(data[f.split], f, workspace, advance) for f in context.inputs.files]
    return context.with_files(files)
