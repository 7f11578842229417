"""Finds the quoted stretches and the records of CSV text, as Arrow's parser will see them.

Arrow can't say on which line a row began, nor where a file may be cut. Counting quotes won't do
either, since the one in `5" nail` opens nothing. What decides is each run of quotes: an even run
changes nothing; an odd run at the start of a cell switches between inside and outside; any other
odd run leaves the text outside.

All of that is worked out on an *outline*: a copy of the text, of the same length, in which comments
and escaped characters are letters, and any delimiter is made of one byte.
"""

import csv
import functools
import re
from dataclasses import dataclass, replace

import numpy as np

from shardmill.sources.text.options import WHITESPACE
from shardmill.sources.text.text_lines import head_text, line_ends

_QUOTE, _SPACE, _LETTER = b'" x'
# Stands for the delimiter in a file of one column, and in an outline for each byte of a long one.
NO_DELIMITER = "\x1f"
_CONTROLS = bytes([*range(31, 13, -1), *range(1, 9)])
# Where some stretches of text start, and where they end.
Spans = tuple[np.ndarray, np.ndarray]
_NO_SPANS = np.empty(0, np.int64), np.empty(0, np.int64)


@dataclass(frozen=True)
class Syntax:
    """How a CSV file writes its cells. The fields are as in `CsvOptions`."""

    delimiter: str
    quote: bool = True
    strip_spaces: bool = True
    escape: str | None = None
    comment: str | None = None

    @property
    def is_long(self) -> bool:
        """Whether the delimiter is more than the one byte that parsers take."""
        return len(self.delimiter.encode()) > 1


class CsvText:
    """CSV text that starts at a line, with the positions of its quotes and records.

    `inside` says whether it starts within a quoted cell.
    """

    def __init__(self, content: bytes, syntax: Syntax, *, inside: bool = False) -> None:
        self.content = content
        self.syntax = syntax
        self._starts_inside = inside
        self._comments = _comments(content, syntax, inside)
        outline, self._delimiter = _outline(content, syntax, self._comments)
        self._data = np.frombuffer(outline, np.uint8)
        self._strips = syntax.strip_spaces and self._delimiter != _SPACE and b" " in outline
        # `switches` are where quoted text starts and ends. A stray quote closes a cell too early.
        self.switches = self.stray_quotes = np.empty(0, np.int64)
        if syntax.quote and b'"' in outline:
            self._find_quotes()

    @property
    def ends_escaped(self) -> bool:
        """Whether the last line end is escaped, so that the record goes on."""
        return self.content.endswith((b"\r", b"\n")) and bool(self._data[-1] == _LETTER)

    @property
    def comments(self) -> np.ndarray:
        """The numbers of the records that are comments."""
        return self.records_at(self._comments[0])

    @property
    def ends_inside(self) -> bool:
        return bool(len(self.switches) % 2) != self._starts_inside

    def outside(self, positions: np.ndarray) -> np.ndarray:
        """Which of these positions lie outside quoted cells."""
        passed = np.searchsorted(self.switches, positions, side="right")
        return passed % 2 == self._starts_inside

    @functools.cached_property
    def line_ends(self) -> np.ndarray:
        return line_ends(np.frombuffer(self.content, np.uint8))

    @functools.cached_property
    def record_bounds(self) -> np.ndarray:
        """Where each record starts, and the end of the text. Blank lines count as records."""
        ends = self.line_ends[self.outside(self.line_ends)]
        ends = ends[self._data[ends] != _LETTER] + 1
        bounds = np.concatenate([[0], ends, [len(self.content)]])
        return bounds[np.diff(bounds, prepend=-1) > 0]

    def record(self, number: int) -> bytes:
        return self.content[self.record_bounds[number] : self.record_bounds[number + 1]]

    def records_at(self, positions: np.ndarray) -> np.ndarray:
        """The number of the record that holds each position."""
        return np.searchsorted(self.record_bounds, positions, side="right") - 1

    def lines_before(self, position: int) -> int:
        return int(np.searchsorted(self.line_ends, position))

    def cell_counts(self) -> np.ndarray:
        """How many cells each record has; 0 for a blank line or a comment."""
        counts = np.diff(np.searchsorted(self._delimiters()[0], self.record_bounds)) + 1
        counts[self.comments] = 0
        firsts = self._data[self.record_bounds[:-1]]
        if self.syntax.delimiter == WHITESPACE:
            firsts = self._bytes_at(self._past_spaces(self.record_bounds[:-1], forward=True))
        return np.where((firsts == 10) | (firsts == 13), 0, counts)

    def first_rows(self, count: int) -> list[list[str]]:
        """The cells of the first records, without the spaces around them."""
        end = self.record_bounds[: count + 1][-1]
        text, rows = CsvText(*CsvText(self.content[:end], self.syntax).simplified()), []
        for number in range(len(text.record_bounds) - 1):
            try:
                reader = csv.reader(
                    [head_text(text.record(number)).rstrip("\r\n")],
                    delimiter=text.syntax.delimiter,
                    quoting=csv.QUOTE_MINIMAL if text.syntax.quote else csv.QUOTE_NONE,
                    escapechar=text.syntax.escape,
                )
                cells = next(reader, [])
            except csv.Error:  # Python's parser refuses very long cells.
                cells = ["?"] * int(text.cell_counts()[number])
            rows.append([cell.strip() for cell in cells])
        return rows

    def simplified(self) -> tuple[bytes, Syntax]:
        """The same records, in a syntax that Arrow's parser and Python's know.

        Comments become blank lines, the spaces around cells go, and a long delimiter becomes one
        byte. An escape character that has nothing to escape is doubled, so that it stays.
        """
        syntax, removed = replace(self.syntax, comment=None), [self._comments, self._margins()]
        lone = np.flatnonzero(self._data == ord(syntax.escape)) if syntax.escape else ()
        if not (syntax.is_long or len(lone) or any(len(starts) for starts, _ in removed)):
            return self.content, syntax
        data = np.frombuffer(self.content, np.uint8).copy()
        for starts, _ in removed:
            # A line that goes, after a lone carriage return, must not turn two line ends into one.
            before = starts[starts > 0] - 1
            data[before[self._data[before] == 13]] = 10
        if syntax.is_long:
            spare = next(byte for byte in _CONTROLS if byte not in self.content)
            starts, ends = self._delimiters()
            data[starts], syntax = spare, replace(syntax, delimiter=chr(spare))
            removed.append((starts + 1, ends))
        change = np.zeros(len(data) + 1, np.int8)
        for starts, ends in removed:
            change[starts] += 1
            change[ends] -= 1
        kept = np.cumsum(change[:-1], dtype=np.int8) == 0
        if not len(lone):
            return data[kept].tobytes(), syntax
        copies = kept.astype(np.int8)
        copies[lone] = 2
        return np.repeat(data, copies).tobytes(), syntax

    def _delimiters(self) -> Spans:
        if self.syntax.delimiter == WHITESPACE:
            starts, ends = self._spaces
            between = ~(self._is_edge(starts - 1) | self._is_edge(ends)) & self.outside(starts)
            return starts[between], ends[between]
        length = len(self.syntax.delimiter.encode())
        starts = np.flatnonzero(self._data == self._delimiter)[::length]
        starts = starts[self.outside(starts)]
        return starts, starts + length

    def _margins(self) -> Spans:
        """The spaces around cells. Those inside quotes are part of their cells."""
        if not (self._strips or self.syntax.delimiter == WHITESPACE):
            return _NO_SPANS
        starts, ends = self._spaces
        around = (self._is_edge(starts - 1) | self._is_edge(ends)) & self.outside(starts)
        return starts[around], ends[around]

    @functools.cached_property
    def _spaces(self) -> Spans:
        return _runs(self._data, _SPACE)

    def _find_quotes(self) -> None:
        starts, ends = _runs(self._data, _QUOTE)
        opens = self._is_at_edge(starts - 1, forward=False)
        odd = (ends - starts) % 2 == 1
        toggles = np.cumsum(odd & opens) + self._starts_inside
        # Counts only grow, so the largest count at a reset is the one at the latest.
        at_last_reset = np.maximum.accumulate(np.where(odd & ~opens, toggles, 0))
        after = (toggles - at_last_reset) % 2 == 1
        before = np.append(self._starts_inside, after[:-1])
        self.switches = np.where(after, starts, ends)[before != after]
        closes = ends[~after & (before | opens)]
        self.stray_quotes = closes[~self._is_at_edge(closes, forward=True)] - 1

    def _is_at_edge(self, positions: np.ndarray, *, forward: bool) -> np.ndarray:
        return self._is_edge(
            self._past_spaces(positions, forward=forward) if self._strips else positions
        )

    def _past_spaces(self, positions: np.ndarray, *, forward: bool) -> np.ndarray:
        """Moves each position that is on a space to the nearest byte that isn't one."""
        on_space = np.flatnonzero(self._bytes_at(positions) == _SPACE)
        if not len(on_space):
            return positions
        starts, ends = self._spaces
        run = np.searchsorted(starts, positions[on_space], side="right") - 1
        moved = positions.copy()
        moved[on_space] = ends[run] if forward else starts[run] - 1
        return moved

    def _is_edge(self, positions: np.ndarray) -> np.ndarray:
        """Which positions hold a delimiter or a line end, or lie beyond the text."""
        found = self._bytes_at(positions)
        return np.asarray((found == self._delimiter) | (found == 10) | (found == 13))

    def _bytes_at(self, positions: np.ndarray) -> np.ndarray:
        """The bytes at these positions. A position outside the text gives a line feed."""
        within = (positions >= 0) & (positions < len(self._data))
        return np.where(within, self._data.take(positions, mode="clip"), 10)


def _runs(data: np.ndarray, byte: int) -> Spans:
    """Where each run of one byte starts, and the position just after it."""
    if not len(positions := np.flatnonzero(data == byte)):
        return _NO_SPANS
    breaks = np.flatnonzero(np.diff(positions) > 1)
    return positions[np.append(0, breaks + 1)], positions[np.append(breaks, -1)] + 1


def _comments(content: bytes, syntax: Syntax, inside: bool) -> Spans:
    """The lines that begin with the comment's mark, unless they continue a cell."""
    if not syntax.comment or syntax.comment.encode() not in content:
        return _NO_SPANS
    spans, known, plain = [], 0, replace(syntax, comment=None)
    for line in re.finditer(
        rb"[\r\n]%b[^\r\n]*" % re.escape(syntax.comment.encode()), b"\n" + content
    ):
        start, end = line.start(), line.end() - 1
        before = CsvText(content[known:start], plain, inside=inside)
        inside, known = before.ends_inside, start
        if not (inside or before.ends_escaped):
            spans.append((start, known := end))
    starts, ends = np.array(spans, np.int64).reshape(-1, 2).T
    return starts, ends


def _outline(content: bytes, syntax: Syntax, comments: Spans) -> tuple[bytes, int]:
    """The outline, and the byte that delimiters are made of in it."""
    delimiter = b" \t" if syntax.delimiter == WHITESPACE else syntax.delimiter.encode()
    if len(comments[0]):
        hidden = bytearray(content)
        for start, end in zip(*comments, strict=True):
            hidden[start:end] = b"x" * (end - start)
        content = bytes(hidden)
    if syntax.escape:
        escape = re.escape(syntax.escape.encode())
        content = re.sub(rb'%b["\r\n%b%b]' % (escape, escape, re.escape(delimiter)), b"xx", content)
    if syntax.delimiter == WHITESPACE:
        return content.replace(b"\t", b" "), _SPACE
    if not syntax.is_long:
        return content, delimiter[0]
    mark = NO_DELIMITER.encode()
    content, delimiter = content.replace(mark, b"x"), delimiter.replace(mark, b"x")
    return content.replace(delimiter, mark * len(delimiter)), mark[0]
