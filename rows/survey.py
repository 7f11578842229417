"""What a first pass over a source finds: its pieces, their rows, and evidence of types."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

import pyarrow as pa
import pyarrow.compute as pc

from shardmill.records.files import storage
from shardmill.records.files.tables import save_table, to_buffer
from shardmill.records.manifest import Value
from shardmill.rows import rejects
from shardmill.rows.rejects import Reject
from shardmill.schemas.columns.coded import coded
from shardmill.schemas.errors import quoted
from shardmill.sources import registry
from shardmill.sources.format import Chunk, Note, Piece, SourceFile, Workspace
from shardmill.sources.inference import evidence
from shardmill.sources.inference.evidence import Evidence, Hints
from shardmill.sources.inference.source_plan import FileHead

MOST_PARTITIONS = 10_000
Cells = tuple[bytes, ...]


@dataclass(frozen=True)
class SurveyedPiece:
    """A piece, its rows, and their size as Arrow.

    Attributes:
      unparsed: How many of the rows couldn't be parsed.
      first_empty: The line of the first row of bare separators that was passed over.
      parsed: A file with its cells, with words coded, which saves the next pass parsing them.
      is_lines: Each row of that file was one line of the source, and no line was passed over.
      cells: The distinct cells of the partition's column, as Arrow tables in bytes. Empty bytes
        stand for rows that lack the column.
      values: The typed values of `cells`, in order. None stands for any that don't fit the type.
    """

    piece: Piece
    rows: int
    bytes: int
    unparsed: int = 0
    first_empty: int | None = None
    parsed: str | None = None
    is_lines: bool = False
    cells: Cells = ()
    values: tuple[Value, ...] = ()


@dataclass
class Survey:
    """The findings of some pieces. Surveys merge in any order, and are then `finished`.

    `unparsed` counts the rows that couldn't even be parsed, and `first_unparsed` shows some.
    """

    pieces: list[SurveyedPiece] = field(default_factory=list)
    evidence: list[Evidence] = field(default_factory=list)
    heads: list[FileHead] = field(default_factory=list)
    unparsed: int = 0
    first_unparsed: list[Reject] = field(default_factory=list)
    empty_rows: int = 0

    @property
    def rows(self) -> int:
        return sum(surveyed.rows for surveyed in self.pieces)

    def absorb(self, other: "Survey") -> None:
        self.evidence = evidence.merge([self.evidence, other.evidence])
        self.pieces += other.pieces
        heads = sorted([*self.heads, *other.heads], key=lambda head: head.file.order, reverse=True)
        self.heads = list({(head.file.split, head.names): head for head in heads}.values())
        self.unparsed += other.unparsed
        self.first_unparsed = rejects.earliest([*self.first_unparsed, *other.first_unparsed])
        self.empty_rows += other.empty_rows

    def finished(self) -> "Survey":
        """The survey of a whole source, put in source order."""
        unparsed: Counter[str] = Counter()
        for surveyed in self.pieces:
            unparsed[surveyed.piece.file.split] += surveyed.unparsed
        heads = sorted(self.heads, key=lambda head: (head.file.order, head.names))
        pieces = sorted(self.pieces, key=lambda surveyed: surveyed.piece.order)
        return replace(
            self,
            pieces=_warning_of_empty_rows(pieces),
            heads=[replace(head, unparsed=unparsed[head.file.split]) for head in heads],
        )


def pieces_of(files: Iterable[SourceFile], workspace: Workspace) -> Iterator[Piece]:
    """Cuts files into their final pieces, one file after the other."""
    for file in files:
        members: dict[tuple[int, ...], list[Piece]] = {}  # An archive holds several files.
        for piece in registry.open_file(file, workspace):
            for scanned in registry.FORMATS[piece.file.format].scan(piece, workspace):
                members.setdefault(piece.file.order, []).append(scanned)
        for pieces in members.values():
            pieces.sort(key=lambda piece: piece.order)
            yield from registry.FORMATS[pieces[0].file.format].settle(pieces)


def survey_first_rows(
    files: Iterable[SourceFile], count: int, hints: Hints, workspace: Workspace
) -> Survey:
    """Surveys the first `count` rows of some files, and reads little more than those."""
    total = Survey()
    for piece in _pieces_on_demand(files, workspace):
        total.absorb(survey_piece(replace(piece, limit=count - total.rows), hints))
        if total.rows == count:
            break
    return total


def _pieces_on_demand(files: Iterable[SourceFile], workspace: Workspace) -> Iterator[Piece]:
    """As `pieces_of`, but a file is scanned only as far as its pieces are asked for."""
    opened = (piece for file in files for piece in registry.open_file(file, workspace))
    for (_, name), pieces in itertools.groupby(opened, lambda p: (p.file.order, p.file.format)):
        format_, scanned, given = registry.FORMATS[name], [], 0
        for found in (found for piece in pieces for found in format_.scan(piece, workspace)):
            scanned.append(found)
            ready = format_.settle(scanned)[given:-1]  # The last may end within a record.
            given += len(ready)
            yield from ready
        yield from format_.settle(scanned)[given:] if scanned else ()


def survey_piece(piece: Piece, hints: Hints, cache: Workspace | None = None) -> Survey:
    """Reads a piece. With `cache`, the cells of a large one are saved there for the next pass."""
    chunk = registry.read_piece(piece)
    found = survey_of(chunk, piece, hints)
    if cache is None or piece.size <= cache.piece_bytes // 2:
        return found
    if len(chunk.tables) == 1 and chunk.rows and not chunk.faults:
        table = hints.used(chunk.tables[0][0])
        if table.num_columns and chunk.cells.issuperset(table.column_names):
            words = {item.route[0] for item in found.evidence if not item.fits}
            path = storage.unique(cache.scratch, "parsed")
            save_table(coded(table, words), path, cache.scratch)
            is_lines = chunk.numbers is None and piece.spooled is None
            found.pieces = [replace(found.pieces[0], parsed=path, is_lines=is_lines)]
    return found


def survey_of(chunk: Chunk, piece: Piece, hints: Hints) -> Survey:
    """The survey of one parsed piece: its rows, its faults and the evidence of its types."""
    names = dict.fromkeys(name for table, _ in chunk.tables for name in table.column_names)
    size = sum(hints.used(table).nbytes for table, _ in chunk.tables)
    unparsed = len({fault.row for fault in chunk.faults})
    if chunk.check:
        chunk.check()
    counted = SurveyedPiece(piece, chunk.rows, size, unparsed, min(chunk.empty_rows, default=None))
    if hints.partition:
        cells = (_distinct(table, hints.partition, piece) for table, _ in chunk.tables)
        counted = replace(counted, cells=tuple(cells))
    return Survey(
        pieces=[counted],
        evidence=evidence.observe(chunk, piece, hints),
        heads=[FileHead(replace(piece.file, notes=()), tuple(names))],
        unparsed=unparsed,
        first_unparsed=rejects.rejects_of(chunk.faults, chunk, piece, rejects.SHOWN),
        empty_rows=len(chunk.empty_rows),
    )


def _distinct(table: pa.Table, name: str, piece: Piece) -> bytes:
    """The distinct cells of the column `name` as a serialized table; empty if there is none."""
    alike = (n for n in table.column_names if n.casefold() == name.casefold())
    spelled = name if name in table.column_names else next(alike, None)
    if spelled is None or pa.types.is_nested(table[spelled].type):
        return b""
    if len(cells := pc.unique(table[spelled])) > MOST_PARTITIONS:
        raise piece.file.error(
            f"{quoted(name)} has over {MOST_PARTITIONS:,} values, which is too many for "
            "`partition`. Choose a coarser column, such as a day."
        )
    return bytes(to_buffer(pa.table([cells], schema=table.select([spelled]).schema)))


def _warning_of_empty_rows(pieces: list[SurveyedPiece]) -> list[SurveyedPiece]:
    """The pieces, with a warning on the first file that has a row of bare separators."""
    first = next((counted for counted in pieces if counted.first_empty), None)
    if first is None:
        return pieces
    text = (
        f"line {first.first_empty} has only separators, or repeats the header. Such rows are "
        "passed over; for a row of missing values, write `NA` in it and list that in `missing`"
    )
    file = replace(first.piece.file, notes=(*first.piece.file.notes, Note(text, warning=True)))
    return [replace(c, piece=replace(c.piece, file=file)) if c is first else c for c in pieces]
