"""Text with one row a line: one file, or several whose lines belong together."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Annotated

import numpy as np
import pyarrow as pa
from pydantic import Field

from shardmill.records.files import storage
from shardmill.schemas.columns.sizes import group_by_size
from shardmill.schemas.faults import Fault
from shardmill.schemas.spec.model import FormatOptions, Name, Names, PathName
from shardmill.sources import unpacking
from shardmill.sources.format import (
    Chunk,
    Piece,
    Place,
    SourceFile,
    Workspace,
)
from shardmill.sources.spooling import SpooledFormat, Tables, spool
from shardmill.sources.text import text_lines
from shardmill.sources.text.options import TextOptions

_FEATURE = "text"


class LineOptions(TextOptions):
    columns: Names | None = None
    aligned: Annotated[dict[Name, PathName], Field(min_length=1)] | None = None


class Lines(text_lines.LineFormat):
    """Text with one row a line. Each line is kept as it is, and a blank line is empty text."""

    name = "lines"
    options = LineOptions

    def is_implied(self, options: FormatOptions) -> bool:
        return options.format is None and bool(options.own(LineOptions).aligned)

    def column_names(self, file: SourceFile, scratch: str) -> list[str]:
        return [_feature_name(file)]

    def combine(self, files: Sequence[SourceFile]) -> list[SourceFile]:
        if not (aligned := files[0].options.own(LineOptions).aligned):
            return list(files)
        if len(files) != len(aligned):
            raise files[0].error("each entry of `aligned` must name one file of its own.")
        paths = dict(zip(aligned, (file.path for file in files), strict=True))
        name = " + ".join(file.name for file in files)
        return [replace(files[0], name=name, format=AlignedLines.name, detail={"paths": paths})]

    def open(self, file: SourceFile, workspace: Workspace) -> list[Piece]:
        _feature_name(file)
        return text_lines.ranges(*text_lines.spool_as_utf8(file, workspace), 1, workspace)

    def read(self, piece: Piece) -> Chunk:
        lines = text_lines.read_text(piece).splitlines()
        tables, faults = _table({_feature_name(piece.file): lines})

        def locate(row: int) -> Place:
            return Place("line", piece.line + row, lines[row].decode(errors="backslashreplace"))

        return Chunk(len(lines), tables, locate, faults)


class AlignedLines(SpooledFormat):
    """Several text files read side by side. Each file is one feature, and each line one row."""

    name = "aligned lines"
    options = LineOptions
    is_public = False
    unit = "line"
    opens_itself = True

    def column_names(self, file: SourceFile, scratch: str) -> list[str]:
        return list(file.detail["paths"])

    def open(self, file: SourceFile, workspace: Workspace) -> list[Piece]:
        return [Piece(file, 0, 0, 0)]

    def scan(self, piece: Piece, workspace: Workspace) -> Iterator[Piece]:
        file = piece.file
        ranges = {
            name: _spool_ranges(
                replace(file, name=storage.shown(path), path=path, detail={}), workspace
            )
            for name, path in file.detail["paths"].items()
        }
        notes = tuple(note for pieces in ranges.values() for note in pieces[0].file.notes)
        whole = replace(piece, file=replace(file, notes=notes))
        groups = group_by_size(_aligned_rows(file, ranges), _row_bytes, workspace.piece_bytes)
        for number, rows in enumerate(groups):
            tables, faults = _table(dict(zip(ranges, zip(*rows, strict=True), strict=True)))
            yield replace(spool(whole, tables, faults, workspace.scratch), line=number)


def _aligned_rows(file: SourceFile, ranges: dict[str, list[Piece]]) -> Iterator[tuple[bytes, ...]]:
    """Yields one line of each file at a time. Raises if one file ends before another."""
    paths = list(file.detail["paths"].values())
    streams = [
        (line for piece in pieces for line in text_lines.read_text(piece).splitlines())
        for pieces in ranges.values()
    ]
    for number, row in enumerate(itertools.zip_longest(*streams), 1):
        if None in row:
            raise file.error(
                f"{storage.shown(paths[row.index(None)])} has ended, and "
                "another file hasn't. Aligned files need the same number of lines.",
                number,
            )
        yield row


def _row_bytes(row: tuple[bytes, ...]) -> int:
    return 8 + sum(map(len, row))


def _feature_name(file: SourceFile) -> str:
    name, *others = file.options.own(LineOptions).columns or [_FEATURE]
    if others:
        raise file.error("a line is one feature, so `columns` takes one name.")
    return name


def _spool_ranges(file: SourceFile, workspace: Workspace) -> list[Piece]:
    """Unpacks and transcodes one of the aligned files, and cuts it into pieces of whole lines."""
    plain, *others = unpacking.spool_unpacked(file, workspace.scratch, keep_zip=False)
    if others:
        raise file.error("it holds several files, and `aligned` takes one. Unpack it first.")
    ranges = text_lines.ranges(*text_lines.spool_as_utf8(plain, workspace), 1, workspace)
    return list(text_lines.numbered([text_lines.scan_range(piece)[0] for piece in ranges]))


def _table(columns: dict[str, Sequence[bytes]]) -> tuple[Tables, list[Fault]]:
    faults = [
        Fault(row, name, "the line is not valid UTF-8", "fix it, or set `encoding`")
        for name, lines in columns.items()
        if not text_lines.is_utf8(b"\n".join(lines))
        for row, line in enumerate(lines)
        if not text_lines.is_utf8(line)
    ]
    rows = np.delete(np.arange(len(next(iter(columns.values())))), [fault.row for fault in faults])
    arrays = {
        name: pa.array(lines, pa.large_binary()).take(rows) for name, lines in columns.items()
    }
    return [
        (pa.table({n: array.cast(pa.large_string()) for n, array in arrays.items()}), rows)
    ], faults
