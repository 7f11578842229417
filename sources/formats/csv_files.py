"""CSV and TSV. Every cell is read as text; types are inferred afterwards, from all rows."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from shardmill.records.files import storage
from shardmill.schemas.columns.sizes import batch_size_factor
from shardmill.schemas.faults import Fault
from shardmill.schemas.spec.sections import Section
from shardmill.sources import unpacking
from shardmill.sources.format import (
    MAX_RECORD_BYTES,
    Chunk,
    Format,
    Piece,
    Place,
    SourceFile,
    Workspace,
)
from shardmill.sources.text import csv_dialect, csv_trials, text_lines
from shardmill.sources.text.csv_quotes import CsvText, Syntax
from shardmill.sources.text.options import CsvOptions

_BLOCK_BYTES = 1 << 20
# `column_names` reads this many bytes, and trusts the header if they hold this many lines.
_HEAD_BYTES, _HEAD_LINES = 2 << 20, 20


class Csv(Format):
    name = "csv"
    extensions: ClassVar[tuple[str, ...]] = (".csv",)
    options: ClassVar[type[Section]] = CsvOptions
    delimiter: ClassVar[str] = ","

    def column_names(self, file: SourceFile, scratch: str) -> list[str] | None:
        """The names in the header, read from a scratch copy of the file's start.

        Using the file itself would mean unpacking or transcoding all of it.
        """
        start = unpacking.first_bytes(file, _HEAD_BYTES)
        lines = text_lines.count_lines(start) - (file.options.own(CsvOptions).skip_rows or 0)
        if len(start) == _HEAD_BYTES and lines < _HEAD_LINES:
            return None
        storage.write(path := storage.unique(scratch, "head"), start)
        head = text_lines.spool_as_utf8(replace(file, path=path), Workspace(scratch, _HEAD_BYTES))
        return list(csv_dialect.sniff(*head, self.delimiter)[0].detail["names"])

    def open(self, file: SourceFile, workspace: Workspace) -> list[Piece]:
        file, start, line = csv_dialect.sniff(
            *text_lines.spool_as_utf8(file, workspace), self.delimiter
        )
        return text_lines.ranges(file, start, line, workspace)

    def scan(self, piece: Piece, workspace: Workspace) -> Iterator[Piece]:
        """Finds a range's first record, for both a start inside and outside a quoted cell.

        Which case holds depends on the ranges before it, so `settle` chooses.
        """
        piece, data = text_lines.scan_range(piece)
        syntax = Syntax(**piece.file.detail["syntax"])
        for case, inside in (("outside", False), ("inside", True)):
            text = CsvText(data, syntax, inside=inside)
            found: dict[str, Any] = {"ends_inside": text.ends_inside, "opened": None, "next": None}
            found["ends_escaped"] = text.ends_escaped
            if text.ends_inside and len(text.switches):
                found["opened"] = text_lines.count_lines(data[: text.switches[-1]])
            may_end = len(text.switches) if inside else syntax.escape and data
            if may_end and (first := int(text.record_bounds[1])) < len(data):
                found["next"] = (first, text.lines_before(first))
            piece.scan[case] = found
        yield piece

    def settle(self, pieces: Sequence[Piece]) -> list[Piece]:
        """Moves each piece's start to a record's start, following the quotes through the file."""
        starts: list[Piece] = []
        inside, escaped, opened = False, False, (0, 0)
        for piece in text_lines.numbered(pieces):
            found = piece.scan["inside" if inside else "outside"]
            if first := found["next"] if inside or escaped else (0, 0):
                offset, lines = first
                starts.append(replace(piece, start=piece.start + offset, line=piece.line + lines))
            inside, escaped = found["ends_inside"], found["ends_escaped"]
            if found["opened"] is not None:
                opened = len(starts) - 1, piece.line + found["opened"]
        file = starts[0].file
        if inside and pieces[-1].stop >= text_lines.end_of(file):
            raise _never_closed(starts[opened[0]], opened[1])
        settled = []
        for piece, stop in zip(
            starts, [*(p.start for p in starts[1:]), pieces[-1].stop], strict=True
        ):
            if stop - piece.start > MAX_RECORD_BYTES:
                raise text_lines.too_long(file, piece.line)
            settled.append(replace(piece, stop=stop, size=stop - piece.start, scan=None))
        return settled

    def read(self, piece: Piece) -> Chunk:
        detail = piece.file.detail
        names = detail["names"]
        original = CsvText(text_lines.read_text(piece), Syntax(**detail["syntax"]))
        content, syntax = original.simplified()
        # With one column, the blank line that a comment leaves would be a row.
        skipped = original.comments.tolist() if len(names) == 1 and original.syntax.comment else []
        if len(names) == 1 and piece.stop == text_lines.end_of(piece.file):
            content = content.rstrip(b"\r\n")
        clean = functools.cache(lambda: CsvText(content, syntax))
        table, faults = None, {}
        if not (len(original.stray_quotes) or skipped) and text_lines.is_utf8(content):
            table = _parse(content, names, syntax)
        if table is None:
            faults = _faults(clean(), original, len(names))
            keep = ~np.isin(np.arange(len(clean().record_bounds) - 1), [*faults, *skipped])
            kept = np.frombuffer(content, np.uint8)[np.repeat(keep, np.diff(clean().record_bounds))]
            table = _parse(kept.tobytes(), names, syntax)
            if table is None:
                raise piece.file.error("these rows can't be parsed as CSV.", piece.line)
        empty = _empty_rows(table)
        if detail["has_header"]:
            empty = np.union1d(empty, _repeated_headers(table, detail["unnamed"]))

        @functools.cache
        def sorted_out() -> tuple[np.ndarray, np.ndarray]:
            """The record that each row came from, and the records of bare separators."""
            counts = clean().cell_counts()
            found = np.arange(len(counts)) if len(names) == 1 else np.flatnonzero(counts)
            found = found[~np.isin(found, skipped)]
            bare = found[~np.isin(found, list(faults))][empty]
            return found[~np.isin(found, bare)], bare

        def records() -> np.ndarray:
            return sorted_out()[0]

        def lines_of(some: np.ndarray) -> np.ndarray:
            return piece.line + np.searchsorted(original.line_ends, original.record_bounds[some])

        def locate(row: int) -> Place:
            record = int(records()[row])
            line = piece.line + original.lines_before(int(original.record_bounds[record]))
            raw = original.record(record).decode(errors="backslashreplace")
            return Place("line", line, raw.rstrip("\r\n"))

        if len(empty):
            table = table.take(np.delete(np.arange(table.num_rows), empty))
        rows = table.num_rows + len(faults)
        lines = text_lines.count_lines(original.content) + (original.content[-1:] not in b"\r\n")
        faulty = np.searchsorted(records(), list(faults)) if faults else np.empty(0, np.int64)
        return Chunk(
            rows=rows,
            tables=[(table, np.delete(np.arange(rows), faulty))],
            locate=locate,
            faults=[
                Fault(int(row), None, *why)
                for row, why in zip(faulty, faults.values(), strict=True)
            ],
            cells=frozenset(names),
            unnamed=frozenset(detail["unnamed"]),
            empty_rows=lines_of(sorted_out()[1]).tolist() if len(empty) else (),
            numbers=None if lines == rows else lambda: lines_of(records()),
            check=None if lines == rows else lambda: _check_quotes(original, piece),
        )


class Tsv(Csv):
    name = "tsv"
    extensions = (".tsv", ".tab")
    delimiter = "\t"


def _parse(content: bytes, names: list[str], syntax: Syntax) -> pa.Table | None:
    """Parses CSV to columns of text, or returns None if a record has the wrong number of cells."""
    schema = pa.schema([(name, pa.large_string()) for name in names])
    if not content:
        return schema.empty_table()
    # Blocks that fit in the processor's cache parse twice as fast, but no record may be longer.
    cached = _BLOCK_BYTES * batch_size_factor(len(names))
    for block_bytes in dict.fromkeys([min(cached, len(content) + 1), len(content) + 1]):
        with contextlib.suppress(pa.ArrowInvalid):
            return _parse_in_blocks(content, schema, syntax, block_bytes).combine_chunks()
    return None


def _parse_in_blocks(
    content: bytes, schema: pa.Schema, syntax: Syntax, block_bytes: int
) -> pa.Table:
    is_quoted = syntax.quote and b'"' in content
    return pyarrow.csv.read_csv(
        pa.BufferReader(content),
        pyarrow.csv.ReadOptions(
            use_threads=False, block_size=block_bytes, column_names=schema.names
        ),
        pyarrow.csv.ParseOptions(
            delimiter=syntax.delimiter,
            quote_char=is_quoted and '"',
            escape_char=syntax.escape or False,
            newlines_in_values=bool(is_quoted or syntax.escape),
            # With one column, a blank line is that column's blank cell.
            ignore_empty_lines=len(schema) != 1,
        ),
        pyarrow.csv.ConvertOptions(
            column_types=schema,
            check_utf8=False,
            null_values=[""],
            strings_can_be_null=True,
            quoted_strings_can_be_null=False,
        ),
    )


def _never_closed(piece: Piece, line: int) -> Exception:
    """The error for a quote that is never closed, with an option that would help, if any."""
    file = piece.file
    data = storage.read_range(file.path, piece.start, piece.stop - piece.start + _BLOCK_BYTES)
    data = data if piece.start + len(data) == storage.size(file.path) else data.rpartition(b"\n")[0]
    text = CsvText(data, Syntax(**file.detail["syntax"]))
    option = csv_trials.mending_option(text, len(text.record_bounds) - 2, len(file.detail["names"]))
    advice = f"Set {option} under `source`" if option else "Close it"
    if option == csv_trials.option_text("quote", False):
        advice = f"Close it, or set {option} if quotes are ordinary characters"
    return file.error(f"a quote opens here and is never closed. {advice}.", line)


def _check_quotes(text: CsvText, piece: Piece) -> None:
    """Raises if a quoted cell seems to have swallowed whole rows."""
    width = len(piece.file.detail["names"])
    if width < 2 or not len(text.switches) or piece.file.options.own(CsvOptions).quote:
        return
    if found := csv_trials.swallowed_rows(text, width):
        raise piece.file.error(
            f"a quote here makes one cell of lines that look like {found[1]:,} more row(s).\n"
            "If quotes are ordinary characters, set `quote: false` under `source`. If the cell "
            "does hold those lines, set `quote: true`.",
            piece.line + found[0],
        )


def _faults(text: CsvText, original: CsvText, width: int) -> dict[int, tuple[str, str]]:
    """The reason and the fix for each record that can't be parsed. Only the first fix is shown."""
    counts = text.cell_counts()
    more = "put cells that hold the delimiter in double quotes"
    fewer = "add the cells that are missing, or put cells that hold a line break in quotes"
    faults = {
        int(at): (
            f"the row has {counts[at]} cells, not {width}",
            more if counts[at] > width else fewer,
        )
        for at in np.flatnonzero((counts != width) & (counts > 0))
    }
    for record in text.records_at(text.stray_quotes).tolist():
        faults[record] = (
            "text follows a cell's closing quote",
            "double each quote inside a quoted cell",
        )
    if faults:
        reason, fix = faults[first := min(faults)]
        faults[first] = reason, csv_trials.fix_for(original, first, width, fix)
    if not text_lines.is_utf8(text.content):
        for record in range(len(counts)):
            if not text_lines.is_utf8(text.record(record)):
                faults[record] = ("the row is not valid UTF-8", "fix it, or set `encoding`")
    return dict(sorted(faults.items()))


def _empty_rows(table: pa.Table) -> np.ndarray:
    """The rows of bare separators that spreadsheets leave."""
    if table.num_columns < 2 or not all(column.null_count for column in table.columns):
        return np.empty(0, np.int64)
    return np.flatnonzero(np.all([np.asarray(c.is_null()) for c in table.columns], axis=0))


def _repeated_headers(table: pa.Table, unnamed: Sequence[str]) -> np.ndarray:
    """The rows that spell the header again, as where files were concatenated."""
    names = [name for name in table.column_names if name not in unnamed]
    rows = np.empty(0, np.int64)
    if len(names) > 1 and table.num_rows:
        rows = np.flatnonzero(pc.equal(table[names[-1]], names[-1]).fill_null(False))
    for name in names[:-1] if len(rows) else ():
        cells = pc.utf8_trim(table[name].take(rows), '\ufeff"')  # A byte-order mark hides quotes.
        rows = rows[np.asarray(pc.equal(cells, name).fill_null(False))]
    return rows
