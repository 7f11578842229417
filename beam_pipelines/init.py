"""`shardmill init`: looks at every row, writes nothing of them, and drafts a spec."""

import os
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import apache_beam as beam
import numpy as np

from shardmill.beam_pipelines.build import is_small, needs_of
from shardmill.beam_pipelines.init_text import DataProfile, spec_text
from shardmill.beam_pipelines.runners.engine import Engine
from shardmill.beam_pipelines.runners.progress import Reporter, WarningsOnly
from shardmill.beam_pipelines.runtime.background import Background, tune_process
from shardmill.beam_pipelines.runtime.driver import Driver
from shardmill.beam_pipelines.runtime.stage import Conclude, Deal, Stage
from shardmill.beam_pipelines.runtime.tasks import InParallel
from shardmill.beam_pipelines.stages.measure import MergeStatistics
from shardmill.beam_pipelines.stages.survey import SurveySource
from shardmill.building.inputs.context import make_context
from shardmill.building.inputs.request import make_request, read_spec
from shardmill.building.plan.states import Surveyed
from shardmill.building.plan.tally import Tally, save_rejects
from shardmill.building.plan.write_plan import output_schema
from shardmill.building.tasks.events import Began, Count, Ended
from shardmill.building.tasks.measure import save_summaries, split_summary
from shardmill.building.tasks.start import start_build
from shardmill.building.tasks.work import Part, Skip, Work
from shardmill.records.files import storage
from shardmill.records.versions.publish import new_draft
from shardmill.rows import rejects
from shardmill.rows.unit_reader import UnitReader
from shardmill.rows.units import SplitKey, Unit
from shardmill.schemas.spec.escaping import escaped
from shardmill.schemas.spec.file import SpecFile
from shardmill.sources.registry import format_of
from shardmill.stats.measure import Measurer
from shardmill.stats.summary import SplitSummary

# With more bad rows than this, the data is more likely misread than flawed.
_BAD_SHARE = 0.1
_ROWS_MEASURED = "rows_measured"


@dataclass(frozen=True)
class _MeasurePlan:
    reader: UnitReader
    measurer: Measurer
    scratch: str


@dataclass(frozen=True)
class _Measured:
    rows: Surveyed
    tally: Tally


def draft_spec(paths: Sequence[str], folder: str, workers: int | None, reporter: Reporter) -> str:
    """Reads the data at `paths`, and returns the text of a spec to be saved in `folder`."""
    engine = Engine(workers, None)
    with tempfile.TemporaryDirectory(prefix="shardmill-") as unused:
        context, draft = make_context(*make_request(_spec(paths), unused)), new_draft(unused)
        reporter = WarningsOnly(reporter)  # The other notes become comments in the spec.
        tune_process(needs := needs_of(context))
        driver = Driver(engine, draft.scratch, reporter, is_small=is_small(context))
        with driver, Background(driver, needs):
            stages = SurveySource(driver.job, keeps_cells=False), _MeasureRows(driver.job)
            measured: _Measured = driver.apply(start_build(context, draft), *stages)
        rows, tally, schema = measured.rows, measured.tally, measured.rows.reader.schema
        if tally.rejected > rows.reader.budget:
            raise rejects.over_budget(tally.first_rejects, tally.rejected, 0)
        names = sorted({split for split, _ in tally.summaries})
        splits = [split_summary(tally, name, Measurer(schema, schema)) for name in names]
        profile = DataProfile(
            paths=[_relative(path, folder) for path in paths],
            media=format_of(rows.units.value[0].pieces[0].piece.file).media,
            sample_rate=context.inputs.files[0].detail.get("rate"),
            columns=rows.reader.source.columns,
            total=SplitSummary.merged(splits),
            splits=[key.split for key in names],
            label=output_schema(schema, rows.columns, context)[1],
            rejected=tally.rejected,
            first_rejects=tally.first_rejects,
            notes=[note.text for note in rows.notes.value],
        )
    return spec_text(profile)


def _spec(paths: Sequence[str]) -> SpecFile:
    source = {"path": escaped(list(paths))}
    return read_spec({"source": source, "rejects": {"max_fraction": _BAD_SHARE}}, None)


class _MeasureRows(Stage):
    def expand(self, rows: beam.PCollection[Surveyed | Skip]) -> beam.PCollection[_Measured | Skip]:
        dealt = rows | Deal(self.job, _plan_measuring)
        measured = dealt.items | InParallel(self.job, _measure_unit, plan=dealt.plan)
        statistics = measured.Part | MergeStatistics(self.job, dealt.plan)
        return (dealt.state, measured.Tally, statistics) | Conclude(self.job, _finish, Tally)


def _plan_measuring(rows: Surveyed) -> Work:
    schema = rows.reader.schema
    plan = _MeasurePlan(rows.reader, Measurer(schema, schema), rows.scratch)
    return Work(rows, plan, rows.units.value, Began("Measuring", _ROWS_MEASURED, rows.rows_read))


def _measure_unit(unit: Unit, plan: _MeasurePlan) -> Iterator[Tally | Part | Count]:
    batch, _ = plan.reader.read(unit)
    if len(batch.rows):
        summary = plan.measurer.measure(batch.table, batch.table, np.ones(len(batch.rows), bool))
        yield from save_summaries(
            plan.measurer, {SplitKey(unit.split): summary}, unit.number, plan.scratch
        )
    yield Count(_ROWS_MEASURED, unit.rows)
    yield save_rejects(batch.describe(batch.faults, None), plan.scratch)


def _finish(rows: Surveyed, tally: Tally) -> Iterator[_Measured | Ended]:
    yield Ended(_ROWS_MEASURED, rows.rows_read)
    yield _Measured(rows, tally)


def _relative(path: str, folder: str) -> str:
    """The path as a spec in `folder` should give it.

    A relative path stays relative, so that the spec and its data can move together.
    """
    located = storage.locate(path)
    stays = os.path.isabs(os.path.expanduser(path)) or "://" in located + folder
    return located if stays else os.path.relpath(located, folder)
