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
_STATISTICS = {"average", "avg", "mean", "median", "min", "max", "minimum", "maximum", "count"}
# A number, perhaps with a currency or a unit.
_AMOUNT = re.compile(r"\D{0,4}\d[\d\W]*\D{0,4}")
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

    Raises if one of the last rows may hold the totals of the others.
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
    last = _cells(lines[-1], syntax) if lines else []
    if not (_is_remark(last, width) or _summary_label(last)):
        return size, []
    lines = lines[-_LINES_COMPARED:]
    rows = [_cells(line, syntax) for line in lines]
    _check_totals(rows, width, file)
    count = _footnotes(lines, rows, width)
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


def _is_remark(row: Row, width: int) -> bool:
    """Whether a row may be a footnote: it has one filled cell, too few or many, or "Source:"."""
    if not row or _summary_label(row):
        return False
    return len(row) != width or sum(map(bool, row)) == 1 or bool(_NOTE_MARK.match(row[0]))


def _summary_label(row: Row) -> str | None:
    """The word, such as "total" or "mean", that begins a row with a number."""
    label = next(filter(None, row), "").lower().rstrip(" :")
    has_number = any(table_head.is_number(cell) or _AMOUNT.fullmatch(cell) for cell in row)
    return label if has_number and label in _TOTALS | _STATISTICS else None


def _check_totals(rows: Sequence[Row], width: int, file: SourceFile) -> None:
    """Raises if a row of totals has only other statistics and remarks below it."""
    end = len(rows)
    while end and _is_remark(rows[end - 1], width):
        end -= 1
    top = end
    while top > 1 and _summary_label(rows[top - 1]):
        top -= 1
    at = next((at for at in range(top, end) if _summary_label(rows[at]) in _TOTALS), None)
    if at is not None and not _is_ordinary(rows[: at + 1]):
        label = quoted(next(filter(None, rows[at])))
        raise file.error(
            f"a row at the end begins with {label}, so it may sum up the others.\nTo end the table "
            f"above it, set `skip_footer: {len(rows) - at}` under `source`. "
            f"If it is a row like any other, set `skip_footer: {len(rows) - end}`."
        )


def _is_ordinary(rows: Sequence[Row]) -> bool:
    """Whether the last row is full, repeats a label, and has numbers too small to be sums."""
    if _summary_label(rows[-1]) not in map(_summary_label, rows[:-1]):
        return False
    try:
        columns = [
            [float(row[at]) for row in rows if row[at]]
            for at, cell in enumerate(rows[-1])
            if table_head.is_number(cell)
        ]
    except (ValueError, IndexError):
        return False
    are_small = all(min(own) >= 0 and own[-1] < max(own) for own in columns)
    return bool(columns) and all(rows[-1]) and are_small
