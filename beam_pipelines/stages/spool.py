"""Takes in the rows of a user's PCollections, which then are a source like any other."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import apache_beam as beam

from shardmill.beam_pipelines.beam_rows import plain_row
from shardmill.beam_pipelines.runtime.job import Job
from shardmill.beam_pipelines.runtime.stage import Conclude, Deal, Stage
from shardmill.beam_pipelines.runtime.tasks import ForEach
from shardmill.building.inputs.files import memory_files
from shardmill.building.plan.states import Spooled
from shardmill.building.tasks.work import Skip, Work
from shardmill.records.files.sharing import Shared
from shardmill.records.versions.publish import Draft, new_draft
from shardmill.sources.format import PIECE_BYTES, SourceFile, Workspace
from shardmill.sources.memory.in_memory import is_frame, spool_data
from shardmill.sources.memory.rows import size_of


@dataclass(frozen=True)
class _SpoolPlan:
    draft: Draft
    files: dict[str, SourceFile]

    @property
    def scratch(self) -> str:
        return self.draft.scratch


@dataclass
class _Batches:
    """A file for each batch of elements, which lists the tables that the batch was saved as."""

    files: list[SourceFile] = field(default_factory=list)

    def absorb(self, other: "_Batches") -> None:
        self.files += other.files


class SpoolRows(Stage):
    """Makes the draft, and saves each split's elements as Arrow tables in its scratch folder.

    It doesn't look at the dataset, since the rows may be waiting for another write to that.
    """

    def __init__(self, job: Job, output: str, *, keeps_namedtuples: bool) -> None:
        super().__init__(job)
        self._output, self._keeps_namedtuples = output, keeps_namedtuples

    def expand(self, rows: Any) -> beam.PCollection[Spooled | Skip]:
        begin = next(iter(rows.values())).pipeline | beam.Impulse()
        dealt = begin | Deal(self.job, _plan_spooling, self._output, tuple(rows))
        spooled = [
            elements
            | f"Plain({split})"
            >> beam.Map(plain_row, keeps_namedtuples=self._keeps_namedtuples).with_output_types(Any)
            | f"Window({split})" >> beam.WindowInto(beam.window.GlobalWindows())
            | f"Batch({split})"
            >> beam.BatchElements(
                PIECE_BYTES, PIECE_BYTES, element_size_fn=size_of, record_metrics=False
            )
            | f"Spool({split})" >> ForEach(self.job, _spool, split, plan=dealt.plan)
            for split, elements in rows.items()
        ]
        return (dealt.state, *spooled) | Conclude(self.job, _list_tables, _Batches)


def _plan_spooling(_: bytes, output: str, splits: tuple[str, ...]) -> Work:
    plan = _SpoolPlan(new_draft(output), {file.split: file for file in memory_files(splits)})
    return Work(plan, plan)


def _spool(rows: list[Any], plan: _SpoolPlan, split: str) -> Iterator[_Batches]:
    workspace = Workspace(plan.scratch, PIECE_BYTES)
    for data in rows if is_frame(rows[0]) and hasattr(rows[0], "iloc") else [rows]:
        yield _Batches([spool_data(data, plan.files[split], workspace, lambda _: None)])


def _list_tables(plan: _SpoolPlan, spooled: _Batches) -> Iterator[Spooled]:
    files = []
    for split, file in plan.files.items():
        details = [f.detail for f in spooled.files if f.split == split and f.detail["spooled"]]
        tables = sorted(table for detail in details for table in detail["spooled"])
        structure = details[0]["structure"] if details else None
        files.append(replace(file, detail={"spooled": tables, "structure": structure}))
    yield Spooled(plan.draft, Shared(files, plan.scratch))
