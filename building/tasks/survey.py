"""The tasks of the first pass, which counts a table's rows and settles their types."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from shardmill.building.plan.partition_change import change_of, with_values
from shardmill.building.plan.source_types import (
    InputTable,
    side_table,
    source_table,
    typed_reader,
    typed_source,
)
from shardmill.building.plan.states import NoNewRows, Started, Surveyed
from shardmill.building.tasks.events import Began, Count, Ended, Event
from shardmill.building.tasks.work import Skip, Work
from shardmill.records.files.sharing import Shared
from shardmill.rows.operations.joining import SideTable, joined_schema
from shardmill.rows.partitioning import Partitioner
from shardmill.rows.survey import Survey, pieces_of, survey_first_rows, survey_piece
from shardmill.rows.units import units_of
from shardmill.sources import registry
from shardmill.sources.format import Note, Piece, SourceFile, Workspace
from shardmill.sources.inference.evidence import Hints

ROWS_READ = "rows_read"
# Small files are surveyed together: up to this many, and this part of a piece in size.
GROUP_FILES, SMALL_SHARE = 128, 8
# Files that a user's function reads make at least about this many groups, however small they are.
_SLOW_GROUPS = 64
_NOTES_SHOWN = 20


@dataclass(frozen=True)
class _SurveyPlan:
    """What the tasks of a survey need.

    With `keeps_cells` they save the parsed cells of large pieces, so that no later pass parses
    them.
    """

    hints: Hints
    workspace: Workspace
    keeps_cells: bool
    counter: str


@dataclass(frozen=True)
class _FileGroup:
    """Files that one worker opens. If `is_whole`, it also surveys them, and hands on no piece."""

    files: list[SourceFile]
    is_whole: bool


def survey_sample(started: Started) -> Iterator[Surveyed | Skip | Event]:
    request, table, survey = started.context.request, source_table(started.context), Survey()
    assert request.sample_rows is not None
    workspace = Workspace(started.draft.scratch, request.piece_bytes)
    for split in dict.fromkeys(file.split for file in table.files):
        files = (file for file in table.files if file.split == split)
        survey.absorb(survey_first_rows(files, request.sample_rows, table.hints, workspace))
    yield from type_source(started, survey, is_cached=False)


def group_files(started: Started, is_alone: bool, keeps_cells: bool) -> Work:
    return source_work(started, Began("Reading", ROWS_READ), is_alone, keeps_cells)


def source_work(started: Started, began: Began, is_alone: bool, keeps_cells: bool) -> Work:
    work = _survey_work(started, source_table(started.context), began, is_alone, keeps_cells)
    return replace(work, state=started)


def group_side_files(rows: Surveyed, is_alone: bool) -> Work:
    began = Began("Reading a side table", _side_counter(rows))
    return replace(_survey_work(rows.started, _next_side(rows), began, is_alone, False), state=rows)


def _survey_work(
    started: Started, table: InputTable, began: Began, is_alone: bool, keeps_cells: bool
) -> Work:
    """Deals a table's files out in groups: small files together, and each large one alone."""
    context = started.context
    workspace = Workspace(started.draft.scratch, context.request.piece_bytes)
    groups: list[_FileGroup] = []
    limit, total = workspace.piece_bytes // SMALL_SHARE, 0.0
    is_slow = any(registry.format_of(file).runs_user_code for file in table.files)
    most = min(GROUP_FILES, 1 + len(table.files) // _SLOW_GROUPS) if is_slow else GROUP_FILES
    for file in table.files:
        total += (size := context.inputs.likely_bytes(file))
        last = groups[-1] if groups else None
        if last and last.is_whole and total <= limit and len(last.files) < most:
            last.files.append(file)
        else:
            groups.append(_FileGroup([file], is_alone or size <= limit))
            total = size
    plan = _SurveyPlan(table.hints, workspace, keeps_cells, began.counter)
    return Work(None, plan, groups, began)


def open_files(group: _FileGroup, plan: _SurveyPlan) -> Iterator[Survey | Piece | Count]:
    if not group.is_whole:
        yield from (p for file in group.files for p in registry.open_file(file, plan.workspace))
        return
    total = Survey()
    for piece in pieces_of(group.files, plan.workspace):
        total.absorb(found := _surveyed(piece, plan))
        yield Count(plan.counter, found.rows)
    yield total


def scan_piece(piece: Piece, plan: _SurveyPlan) -> Iterator[Piece]:
    yield from registry.FORMATS[piece.file.format].scan(piece, plan.workspace)


def settle_pieces(pieces: list[Piece]) -> Iterator[Piece]:
    yield from registry.FORMATS[pieces[0].file.format].settle(pieces)


def survey_large_piece(piece: Piece, plan: _SurveyPlan) -> Iterator[Survey | Count]:
    found = _surveyed(piece, plan)
    yield Count(plan.counter, found.rows)
    yield found


def _surveyed(piece: Piece, plan: _SurveyPlan) -> Survey:
    return survey_piece(piece, plan.hints, plan.workspace if plan.keeps_cells else None)


def type_source(
    started: Started, survey: Survey, is_cached: bool
) -> Iterator[Surveyed | Skip | Event]:
    context, scratch, previous = started.context, started.scratch, started.context.previous
    yield Ended(ROWS_READ, survey.rows)
    if (typed := typed_source(survey.finished(), context)) is None:
        assert previous.current is not None
        yield from context.inputs.notes if context.inputs.versions else ()
        removing = started if context.removes_rows else None
        yield Skip(NoNewRows(started.draft, previous.current, removing))
        return
    survey, reader, notes = typed
    notes = [*context.inputs.notes, *notes]
    yield from (*started.expectations.value.notes, *_shown(notes))
    piece_bytes, pieces, change = context.request.piece_bytes, survey.pieces, None
    if context.spec.partition:
        pieces = with_values(pieces, reader.source, context)
        change = change_of(pieces, reader.source, context)
    units = units_of(pieces, piece_bytes)
    if change:
        partitioner = Partitioner(change.feature, change.values, change.taken)
        reader = replace(reader, partitioner=partitioner.for_units(units, piece_bytes))
    yield Surveyed(
        started=started,
        reader=replace(reader, cache=scratch if is_cached else None),
        units=Shared(units, scratch),
        rows_read=survey.rows,
        columns=frozenset(name for head in survey.heads for name in head.names),
        notes=Shared(notes, scratch),
        change=Shared(change, scratch) if change else None,
    )


def type_side(rows: Surveyed, survey: Survey) -> Iterator[Surveyed | Event]:
    context, table, at = rows.context, _next_side(rows), len(rows.sides)
    survey = survey.finished()
    yield Ended(_side_counter(rows), survey.rows)
    if not survey.rows:
        raise table.files[0].error(
            "the side table has no rows. Check the file, or remove the join."
        )
    reader, notes = typed_reader(survey, table, context)
    yield from _shown(notes)
    units = Shared(units_of(survey.pieces, context.request.piece_bytes), rows.scratch)
    join, schema = context.spec.join[at], joined_schema(rows.reader.schema, rows.sides)
    keys = tuple(schema[name].dtype for name in join.key)
    side = SideTable.of(join, context.spec_file.where("join", at), reader, units, keys)
    yield replace(rows, sides=(*rows.sides, side))


def _next_side(rows: Surveyed) -> InputTable:
    return side_table(rows.context, len(rows.sides), joined_schema(rows.reader.schema, rows.sides))


def _side_counter(rows: Surveyed) -> str:
    return f"side_table_{len(rows.sides) + 1}_rows_read"


def _shown(notes: Sequence[Note]) -> list[Note]:
    """The notes to show while building: the first few, with warnings before the others."""
    more = len(notes) - _NOTES_SHOWN
    first = sorted(notes, key=lambda note: not note.warning)[:_NOTES_SHOWN]
    return [*first, Note(f"{more:,} more notes are in the manifest")] if more > 0 else first
