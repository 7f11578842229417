"""The graph of a build, and the driver's way of running it. docs/architecture.md explains both."""

import contextlib
from typing import TypeVar

import apache_beam as beam

from shardmill.beam_pipelines.runners.engine import Engine
from shardmill.beam_pipelines.runners.progress import Reporter
from shardmill.beam_pipelines.runtime.background import Background, Needs, tune_process
from shardmill.beam_pipelines.runtime.deferred import Deferred
from shardmill.beam_pipelines.runtime.driver import Driver
from shardmill.beam_pipelines.runtime.job import Job
from shardmill.beam_pipelines.stages.analyze import AnalyzeFunction, temp_location
from shardmill.beam_pipelines.stages.find_replaced import FindReplaced
from shardmill.beam_pipelines.stages.fit import FitSteps
from shardmill.beam_pipelines.stages.operate import ApplyOperations
from shardmill.beam_pipelines.stages.publish import Publish
from shardmill.beam_pipelines.stages.survey import SurveySource
from shardmill.beam_pipelines.stages.write import WriteShards
from shardmill.building.inputs.context import BuildContext
from shardmill.building.inputs.outline import Outline
from shardmill.building.inputs.request import BuildRequest
from shardmill.building.tasks.start import start_build
from shardmill.building.tasks.survey import GROUP_FILES, SMALL_SHARE
from shardmill.records.manifest import Stored
from shardmill.records.versions.publish import Draft
from shardmill.rows.exchange.route import levels_for
from shardmill.sources.registry import format_of

# A PCollection in a user's pipeline, or what stands for one in a driver.
State = TypeVar("State", beam.PCollection, Deferred)
# Less input than this is about one unit of work, which processes wouldn't speed up.
FORK_BYTES, _FORK_FILES = 4 << 20, 256
# How many buckets to allow for each unit of the source. The first figure is for steps and joins,
# which widen rows. The second is for files, windows and users' code, which may add far more.
_GROWTH, _GREAT_GROWTH = 64, 512


def wire_build(started: State, request: BuildRequest, job: Job) -> State:
    """Applies a build's stages in order, from a `Started` build to a published one."""
    outline = Outline.of(request)
    if outline.replaces:
        started |= FindReplaced(job)
    surveyed = started | SurveySource(
        job, keeps_cells=bool(outline.maps) or not outline.has_operations
    )
    prepared = surveyed | ApplyOperations(job, outline)
    fitted = prepared | FitSteps(job, outline.fit_levels)
    if request.function:
        fitted |= AnalyzeFunction(job)
    return fitted | WriteShards(job, shuffles=outline.shuffles) | Publish(job)


def run_build(context: BuildContext, draft: Draft, engine: Engine, reporter: Reporter) -> Stored:
    """Drives a build from this process."""
    request, needs = context.request, needs_of(context)
    if request.function:
        temp_location(engine, request.output)  # Raises now, not after the first job.
    tune_process(needs)
    with contextlib.ExitStack() as held:
        started = start_build(context, draft)
        if context.inputs.versions or context.inputs.side_versions:  # Now their sizes are known.
            context, needs = started.context, needs_of(started.context)
        engine = held.enter_context(engine.prepared(draft.scratch))
        driver = held.enter_context(
            Driver(
                engine, draft.scratch, reporter, is_small=is_small(context), levels=_levels(context)
            )
        )
        background = held.enter_context(Background(driver, needs))
        stored: Stored = wire_build(
            Deferred(driver, background, started), request, driver.job
        ).state
        return stored


def is_small(context: BuildContext) -> bool:
    """Whether one worker would survey the whole input, so that more could hardly help."""
    files = context.inputs.all_files
    size = sum(map(context.inputs.likely_bytes, files))
    if context.inputs.intake and context.inputs.intake.listed:  # More files may be added to them.
        return False
    fits = len(files) <= GROUP_FILES and size <= context.request.piece_bytes // SMALL_SHARE
    return fits and not (context.loads_files or context.spec.explode or _runs_python(context))


def _levels(context: BuildContext) -> int:
    """How many levels the build's exchanges need, judging by the size of its input.

    It asks for no more than that, since an idle level still costs a runner two stages.
    """
    files = context.inputs.all_files
    units = sum(map(context.inputs.likely_bytes, files)) / context.request.piece_bytes
    spec = context.spec
    may_grow = context.loads_files or spec.explode or spec.windows or spec.history
    if spec.history and context.previous.is_append:  # The earlier rows travel too.
        units += sum(own.bytes for own in context.previous.events) / context.request.piece_bytes
    return levels_for(units * (_GREAT_GROWTH if may_grow or _runs_python(context) else _GROWTH))


def needs_of(context: BuildContext) -> Needs:
    """What the build asks of this machine: worker processes, TensorFlow, a GPU."""
    request, inputs, fitted = context.request, context.inputs, context.previous.fitted
    size = sum(map(inputs.likely_bytes, inputs.listed))
    size += sum(inputs.likely_bytes(f) for f in inputs.files if not f.path)
    is_large, python = size >= FORK_BYTES or len(inputs.stamps) > _FORK_FILES, _runs_python(context)
    traces = request.function or (request.chains and request.saves_graph)
    return Needs(
        processes=is_large or context.loads_files,
        tensorflow=bool(traces or (fitted and fitted.description.needs_tensorflow)),
        accelerator=bool(request.function or fitted or python),
        python=python,
    )


def _runs_python(context: BuildContext) -> bool:
    """Whether a user's function reads or maps the rows, which may take any time for each."""
    formats = map(format_of, context.inputs.listed)
    return bool(context.request.maps) or any(format_.runs_user_code for format_ in formats)
