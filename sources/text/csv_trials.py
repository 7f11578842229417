"""Tries other syntaxes on CSV text, to find the option that would read it better.

Advice that comes from a trial is known to work on the text around the fault.
"""

import json
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from shardmill.sources.text.csv_quotes import CsvText
from shardmill.sources.text.options import WHITESPACE
from shardmill.sources.text.table_head import is_number
from shardmill.sources.text.text_lines import head_text

SAMPLE_ROWS = 100
# How many records on either side of a fault are tried.
_NEAR = 200
_COMMENT_MARK = re.compile(rb"//|--|[#%;!@*]")
_MARKS = re.compile(r"[:;|,\t~^!@#*\x01-\x08\x1c-\x1e§¦]+")


def option_text(key: str, value: object) -> str:
    """An option as it is written in a spec."""
    return f"`{key}: {value if value == WHITESPACE else json.dumps(value)}`"


def comment_mark(line: bytes) -> str | None:
    return mark[0].decode() if (mark := _COMMENT_MARK.match(line)) else None


def rare_delimiters(text: CsvText) -> Iterator[tuple[str, list[list[str]]]]:
    """Yields each delimiter that cuts all rows into equally many cells, with those rows.

    The candidates are the commonest marks in the first row, and whitespace.
    """
    counts = text.cell_counts()
    if not counts.any():
        return
    first = head_text(text.record(int(np.argmax(counts > 0))))
    for delimiter in [
        *(mark for mark, _ in Counter(_MARKS.findall(first)).most_common(3)),
        WHITESPACE,
    ]:
        other = CsvText(text.content, replace(text.syntax, delimiter=delimiter))
        rows = [row for row in other.first_rows(SAMPLE_ROWS) if row]
        if len(set(map(len, rows))) == 1 and len(rows[0]) > 1:
            yield delimiter, rows


def mending_option(text: CsvText, record: int, width: int) -> str | None:
    """An option, as a spec writes it, under which a bad record parses; or None if none helps.

    Of several such options, it is the one that leaves the fewest bad records nearby.
    """
    bounds, syntax = text.record_bounds, text.syntax
    first = max(0, record - _NEAR)
    near = text.content[bounds[first] : bounds[: record + _NEAR][-1]]
    position, line = bounds[record] - bounds[first], text.record(record)
    trials: list[tuple[str, object]] = []
    if not syntax.comment and (mark := comment_mark(line)):
        trials.append(("comment", mark))
    if not syntax.escape and b"\\" in line:
        trials.append(("escape", "\\"))
    if syntax.delimiter in " \t":
        trials.append(("delimiter", WHITESPACE))
    longer = (mark for mark in _MARKS.findall(head_text(line)) if syntax.delimiter in mark)
    trials += [("delimiter", mark) for mark in dict.fromkeys(longer) if mark != syntax.delimiter]
    trials.append(("quote", not syntax.quote))
    fewest, best = _misfits(CsvText(near, syntax), width).sum(), None
    for key, value in trials:
        other = CsvText(near, replace(syntax, **{key: value}))  # type: ignore[arg-type]
        # Another delimiter would cut the header otherwise too, and must leave no doubt.
        wrong = _misfits(other, _usual_width(other) if key == "delimiter" else width)
        if key == "delimiter" and (wrong.any() or _usual_width(other) < 2):
            continue
        if wrong.sum() < fewest and not wrong[other.records_at(position)]:
            fewest, best = wrong.sum(), option_text(key, value)
    return best


def fix_for(text: CsvText, record: int, width: int, otherwise: str) -> str:
    """The advice for a record that can't be parsed.

    It is `otherwise` if the record alone seems to be at fault, and not the way the file is read.
    """
    if option := mending_option(text, record, width):
        return f"set {option} under `source`"
    if re.search(rb"(^|%b) *'" % re.escape(text.syntax.delimiter.encode()), text.record(record)):
        return "write it with double quotes, since single ones are ordinary characters"
    counts = text.cell_counts()
    if record and width > 1 and (counts[record:] <= 1).all():
        lines = np.count_nonzero(counts[record:])
        otherwise = f"set `skip_footer: {lines}` if it begins a footnote, or {otherwise}"
    counts = counts[counts > 0]
    if len(counts) > 1 and (counts == counts[0]).all() and counts[0] != width:
        return f"name all {counts[0]} cells of a row with `columns`, and set `header: true`"
    if len(counts) > 2 and 2 * (counts != width).sum() > len(counts):
        return f"set `format: lines` if this text is no table, or {otherwise}"
    return otherwise


def swallowed_rows(text: CsvText, width: int) -> tuple[int, int] | None:
    """Detects quoted cells that seem to hold whole rows.

    Returns the number of lines before the first such cell and the number of hidden rows, or None.

    That happens where a writer quotes nothing, and two cells happen to hold a quote each.
    """
    lines = CsvText(text.content, replace(text.syntax, quote=False))
    hidden = len(lines.record_bounds) - len(text.record_bounds)
    if not hidden or _misfits(lines, width).any():
        return None
    inner = np.flatnonzero(~text.outside(lines.record_bounds[:-1]))
    start = int(lines.record_bounds[inner[0] - 1])
    rows = CsvText(text.content[start:], lines.syntax).first_rows(min(hidden, 3) + 1)
    forms = {tuple(map(is_number, row)) for row in rows}
    # Prose has commas, so a few of its lines may fit by chance.
    is_telling = text.syntax.delimiter == "\t" or hidden > 2 or any(map(any, forms))
    return (text.lines_before(start), hidden) if len(forms) == 1 and is_telling else None


def _usual_width(text: CsvText) -> int:
    """The commonest number of cells in a record."""
    counts = text.cell_counts()
    return int(np.bincount(counts[counts > 0], minlength=1).argmax())


def _misfits(text: CsvText, width: int) -> np.ndarray:
    """Which records can't be parsed."""
    counts = text.cell_counts()
    wrong = (counts != width) & (counts > 0)
    wrong[text.records_at(text.stray_quotes)] = True
    wrong[-1] |= text.ends_inside
    return np.asarray(wrong)
