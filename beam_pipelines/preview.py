"""`shardmill preview`: a build's stages up to the writing, run on the source's first rows."""

import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.beam_pipelines.runners.engine import Engine
from shardmill.beam_pipelines.runners.progress import Reporter
from shardmill.beam_pipelines.runtime.background import Needs, tune_process
from shardmill.beam_pipelines.runtime.driver import Driver
from shardmill.beam_pipelines.stages.analyze import AnalyzeFunction
from shardmill.beam_pipelines.stages.fit import FitSteps
from shardmill.beam_pipelines.stages.operate import ApplyOperations
from shardmill.beam_pipelines.stages.survey import SurveySample
from shardmill.building.inputs.context import make_context
from shardmill.building.inputs.outline import Outline
from shardmill.building.inputs.request import make_request
from shardmill.building.plan.states import Prepared, Started, Surveyed
from shardmill.building.plan.tally import save_rejects
from shardmill.building.plan.write_plan import WritePlan, plan_write
from shardmill.building.tasks.encode import transformed
from shardmill.building.tasks.start import start_build
from shardmill.records.files.tables import load_table
from shardmill.records.manifest import Ledger
from shardmill.records.versions.publish import new_draft
from shardmill.rows.operations.tracked_rows import ORDER
from shardmill.rows.operations.tracking import Tracker
from shardmill.rows.rejects import Reject
from shardmill.schemas.columns.coded import decode_dictionaries
from shardmill.schemas.errors import DataError
from shardmill.schemas.features import RowSchema
from shardmill.schemas.spec.file import SpecFile

# Less than a build's, since a sample takes a whole piece and the start of the next.
_PIECE_BYTES = 1 << 20


@dataclass(frozen=True)
class SampleRows:
    """Some consecutive rows of a preview, with each one's split.

    `before` is what the maps got, or with no maps what the transforms got. `after` is what a build
    would store.
    """

    splits: list[str]
    before: pa.Table
    after: pa.Table


@dataclass(frozen=True)
class Preview:
    """What a spec makes of a sample. `is_fitted` says that transforms were fitted on it."""

    before: RowSchema
    after: RowSchema
    label: tuple[str, ...]
    rows: list[SampleRows]
    ledger: Ledger
    rejects: list[Reject]
    is_fitted: bool


def preview(spec_file: SpecFile, count: int, reporter: Reporter) -> Preview:
    """Runs a spec on `count` rows of each of the source's splits, in a temporary folder."""
    with tempfile.TemporaryDirectory(prefix="shardmill-") as folder:
        request, previous = make_request(spec_file, folder)
        request = replace(request, sample_rows=count, piece_bytes=_PIECE_BYTES)
        started = start_build(make_context(request, previous), new_draft(folder))
        tune_process(Needs(processes=False, tensorflow=False, accelerator=bool(request.maps)))
        try:
            return _preview_of(*_prepared(started, reporter))
        except DataError as error:
            raise DataError(
                f"{error}\nThis preview took the first {count:,} rows of each split. If those "
                "aren't typical, take more with -n."
            ) from None


def _prepared(started: Started, reporter: Reporter) -> tuple[Surveyed, Prepared]:
    request = started.context.request
    outline = Outline.of(request)
    with Driver(Engine(None, None), started.draft.scratch, reporter, is_small=True) as driver:
        job = driver.job
        sample: Surveyed = driver.apply(started, SurveySample(job))
        stages = ApplyOperations(job, outline), FitSteps(job, outline.fit_levels)
        rows: Prepared = driver.apply(sample, *stages)
        return sample, AnalyzeFunction(job).run(rows, driver) if request.function else rows


def _preview_of(sample: Surveyed, prepared: Prepared) -> Preview:
    plan, request = plan_write(prepared), prepared.context.request
    source = _source_rows(sample) if request.maps else None
    rows, tally = list(_transformed_units(prepared, plan, source)), prepared.tally
    tally.check_rejects(plan.reader.budget)
    written = sum(len(some.splits) for some in rows)
    return Preview(
        before=sample.reader.schema if request.maps else plan.reader.schema,
        after=plan.schema,
        label=plan.label,
        rows=rows,
        ledger=tally.ledger(prepared.rows_read, written),
        rejects=tally.first_rejects,
        is_fitted=bool(Outline.of(request).fit_levels or request.function),
    )


def _source_rows(sample: Surveyed) -> pa.Table:
    """The typed rows of all splits, each with its number in the source."""
    units = sample.units.value
    tracker = Tracker.of(sample.reader, (), units)
    tables = (rows.table for unit in units for rows in tracker.read(unit))
    return pa.concat_tables(tables, promote_options="default")


def _transformed_units(
    prepared: Prepared, plan: WritePlan, source: pa.Table | None
) -> Iterator[SampleRows]:
    """Runs the transforms on each unit, and adds any rejected rows to `prepared.tally`."""
    for unit in prepared.units.value:
        before, _ = plan.reader.read(unit)
        if source is not None and unit.spooled:
            before.table = source.take(
                pc.index_in(load_table(unit.spooled.path)[ORDER], source[ORDER].combine_chunks())
            )
        batch, splits = plan.reader.read_coded(unit, is_last=True)
        names = plan.reader.rule.targets(unit.split)
        for part in transformed(unit, batch, splits, plan):
            if len(part.rows):
                same = before.table.filter(np.isin(before.rows, part.rows))
                yield SampleRows(
                    [names[at] for at in part.splits], same, decode_dictionaries(part.table)
                )
        prepared.tally.absorb(save_rejects(batch.describe(batch.faults, None), plan.scratch))
