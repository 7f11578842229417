"""The first pass: cuts a table's files into pieces, counts their rows and settles their types."""

import apache_beam as beam

from shardmill.beam_pipelines.runtime.job import Job
from shardmill.beam_pipelines.runtime.stage import Conclude, Deal, Dealt, Decide, Stage
from shardmill.beam_pipelines.runtime.tasks import InParallel, PerKey
from shardmill.building.plan.states import Started, Surveyed
from shardmill.building.tasks.survey import (
    group_files,
    group_side_files,
    open_files,
    scan_piece,
    settle_pieces,
    survey_large_piece,
    survey_sample,
    type_side,
    type_source,
)
from shardmill.building.tasks.work import Skip
from shardmill.rows.survey import Survey


class SurveySource(Stage):
    """Reads every row of the source once, and gives its types and its units."""

    def __init__(self, job: Job, *, keeps_cells: bool) -> None:
        """With `keeps_cells`, each pass leaves its parsed or typed rows on disk for the next.

        That holds on the local engine only. An object store is slower than parsing again.
        """
        super().__init__(job)
        self._keeps_cells = keeps_cells and job.is_local

    def expand(
        self, started: beam.PCollection[Started | Skip]
    ) -> beam.PCollection[Surveyed | Skip]:
        dealt = started | Deal(self.job, group_files, self.job.is_alone, self._keeps_cells)
        parts = dealt.state, *surveys(dealt, self.job)
        return parts | Conclude(self.job, type_source, Survey, self._keeps_cells)


class SurveySideTable(Stage):
    """Surveys the table of one join, whose keys are typed as the source's are."""

    def __init__(self, job: Job, at: int) -> None:
        super().__init__(job)
        self.label = f"SurveySideTable{at + 1}"

    def expand(self, rows: beam.PCollection[Surveyed | Skip]) -> beam.PCollection[Surveyed | Skip]:
        dealt = rows | Deal(self.job, group_side_files, self.job.is_alone)
        return (dealt.state, *surveys(dealt, self.job)) | Conclude(self.job, type_side, Survey)


class SurveySample(Stage):
    """Stands for `SurveySource` in a preview: it takes the first rows of each split."""

    def expand(
        self, started: beam.PCollection[Started | Skip]
    ) -> beam.PCollection[Surveyed | Skip]:
        return started | Decide(self.job, survey_sample)


def surveys(dealt: Dealt, job: Job) -> list[beam.PCollection]:
    """Surveys the dealt groups of files. Returns PCollections of `Survey`.

    Small files are surveyed whole. Large ones are cut into pieces, which are spread over workers.
    """
    opened = dealt.items | InParallel(job, open_files, plan=dealt.plan)
    if job.is_alone:
        return [opened.Survey]
    of_large_files = (
        opened.Piece
        | InParallel(job, scan_piece, plan=dealt.plan)
        | PerKey(job, settle_pieces, key="file.order", order="order")
        | InParallel(job, survey_large_piece, plan=dealt.plan)
    )
    return [opened.Survey, of_large_files]
