"""Finds where a table's rows end, above any footnotes or totals."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from shardmill.records.files import storage
from shardmill.schemas.errors import quoted
from shardmill.sources.format import Note, SourceFile
from shardmill.sources.text import table_head
from shardmill.sources.text.csv_quotes import CsvText, Syntax
from shardmill.sources.text.options import WHITESPACE, TableOptions
from shardmill.sources.text.table_head import Row

_TOTALS = {"total", "totals", "grand total", "sum", "summe", "gesamt", "totale", "totaal"}
_NOTE_MARK = re.compile(r"(sources?|notes?|quelle):", re.IGNORECASE)
_LINE = re.compile(rb"([^\r\n]*)(\r\n?|\n|$)")
_TAIL_BYTES = 4096
_LINES_COMPARED = 20


class _Line(NamedTuple):
    """A line with cells. `is_apart` says that an empty one comes before it."""

    start: int
    text: bytes
    is_apart: bool


def end_of_rows(file: SourceFile, start: int, syntax: Syntax, width: int) -> tuple[int, list[Note]]:
    """The offset at which the rows that begin at `start` end, and a note on what follows them.

    Raises if the last row may hold the totals of the others.
    """
    size, count = storage.size(file.path), file.options.own(TableOptions).skip_footer
    if count == 0 or (count is None and width < 2):
        return size, []
    length = _TAIL_BYTES
    lines = _lines(file, start, max(start, size - length), size, syntax)
    if count is not None:
        while len(lines) < count and size - length > start:
            length *= 8
            lines = _lines(file, start, max(start, size - length), size, syntax)
        return lines[-count].start if len(lines) >= count else start, []
    if not lines or not (_is_lone(last := _cells(lines[-1], syntax), width) or _total_label(last)):
        return size, []
    lines = lines[-_LINES_COMPARED:]
    rows = [_cells(line, syntax) for line in lines]
    count = _footnotes(lines, rows, width)
    _check_totals(rows[: len(rows) - count], count, file)
    if not count:
        return size, []
    text = f"passed over {count} row(s) below the table, from {quoted(max(rows[-count]), 40)}"
    return lines[-count].start, [Note(f"{text}; `skip_footer` settles this", warning=True)]


def _lines(file: SourceFile, first: int, start: int, stop: int, syntax: Syntax) -> list[_Line]:
    """The lines with cells in a range. Unless it starts at `first`, its first line is left out."""
    blank = b' \t"' + (b"" if syntax.delimiter == WHITESPACE else syntax.delimiter.encode())
    matches = list(_LINE.finditer(storage.read_range(file.path, start, stop - start)))
    lines, is_apart = [], False
    for match in matches[start > first :]:
        is_comment = syntax.comment and match[1].startswith(syntax.comment.encode())
        is_empty = not match[1].strip(blank)
        if not (is_empty or is_comment):
            lines.append(_Line(start + match.start(), match[1], is_apart))
        is_apart = is_empty
    return lines


def _cells(line: _Line, syntax: Syntax) -> Row:
    """A line's cells, or none if it may be a part of a quoted cell."""
    is_part = syntax.quote and line.text.count(b'"') % 2
    return [] if is_part else CsvText(line.text, syntax).first_rows(1)[0]


def _is_lone(row: Row, width: int) -> bool:
    """Whether a row of the table's width holds only one cell, of several words."""
    filled = [cell for cell in row if cell]
    is_text = len(filled) == 1 and " " in filled[0] and not table_head.is_value(filled[0])
    return is_text and len(row) == width


def _footnotes(lines: Sequence[_Line], rows: Sequence[Row], width: int) -> int:
    """How many of the last rows are remarks, and not rows that miss all values but one."""
    end = len(rows)
    while end and _is_lone(rows[end - 1], width):
        end -= 1
    if end in (0, len(rows)):
        return 0
    is_apart = lines[end].is_apart and not any(line.is_apart for line in lines[:end])
    is_under_values = all(any(table_head.words_over_values(row, rows[:end])) for row in rows[end:])
    return len(rows) - end if is_apart or is_under_values or _NOTE_MARK.match(max(rows[end])) else 0


def _total_label(row: Row) -> str | None:
    label = next(filter(None, row), "")
    return label if label.lower().rstrip(" :") in _TOTALS and table_head.has_number(row) else None


def _check_totals(rows: Sequence[Row], footnotes: int, file: SourceFile) -> None:
    if len(rows) > 1 and (label := _total_label(rows[-1])) and not _is_ordinary(rows):
        raise file.error(
            f"the last row begins with {quoted(label)}, so it may sum up the others.\n"
            f"To leave it out, set `skip_footer: {footnotes + 1}` under `source`. "
            f"If it is a row like any other, set `skip_footer: {footnotes}`."
        )


def _is_ordinary(rows: Sequence[Row]) -> bool:
    """Whether the last row is full, and each of its numbers is too small to be a sum."""
    try:
        columns = [
            [float(row[at]) for row in rows if row[at]]
            for at, cell in enumerate(rows[-1])
            if table_head.is_number(cell)
        ]
    except (ValueError, IndexError):
        return False
    return all(rows[-1]) and all(min(own) >= 0 and own[-1] < max(own) for own in columns)
