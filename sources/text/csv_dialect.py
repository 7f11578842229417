"""Works out a CSV file's delimiter, quoting and header from its first lines."""

import itertools
import re
from dataclasses import asdict, replace

import numpy as np

from shardmill.records.files import storage
from shardmill.schemas.errors import quoted
from shardmill.sources.format import MAX_RECORD_BYTES, Note, SourceFile
from shardmill.sources.text import csv_footers, csv_heads, table_head
from shardmill.sources.text.csv_delimiters import NAMES, choose_delimiter
from shardmill.sources.text.csv_quotes import CsvText, Syntax
from shardmill.sources.text.csv_trials import SAMPLE_ROWS, option_text
from shardmill.sources.text.options import CsvOptions
from shardmill.sources.text.text_lines import LINE_END, too_long

_SAMPLE_BYTES = 1 << 16
_TABLE_NAME = re.compile(r"\.(csv|tsv|tab)\b", re.IGNORECASE)
_NOT_TEXT = (
    "this is not a text file, nor in any format that Shardmill knows by its content.\n"
    "If its name hides a built-in format, set `format`. For any other, such as HDF5 or video, "
    "write a function that reads it, and set `format: FILE.py:NAME`."
)
_SQLITE = (
    "this is an SQLite database. Read it with a query: "
    '`source: {sql: "SELECT * FROM TABLE", connection: "sqlite:///FILE"}`.'
)
_JSON_OBJECT = re.compile(rb'\{\s*"[^"]*"\s*:')
# A first line of quoted cells, or a quoted cell with a doubled quote.
_QUOTED_CELLS = re.compile(rb'\A("[^"\t]*"\t)+"[^"\t]*"\r?$|(^|\t)"[^"\t]+""[^\t]*"(\t|\r?$)', re.M)
_EXCEL_HINT = re.compile(rb'"?sep=([^\r\n"])"?(\r\n?|\n)')


def sniff(file: SourceFile, start: int, expected: str) -> tuple[SourceFile, int, int]:
    """Detects a CSV file's syntax and header.

    Returns the file with those in its `detail`, and the offset and line at which its data starts.

    `expected` is the delimiter that needs no note.
    """
    options = file.options.own(CsvOptions)
    start, line = _skip_lines(file, start, options.skip_rows or 0)
    sample = _sample(file, start)
    if _is_binary(sample):
        raise file.error(_SQLITE if sample.startswith(b"SQLite format") else _NOT_TEXT)
    if _JSON_OBJECT.match(sample) and not (options.delimiter or options.columns):
        raise file.error("it holds JSON, whatever its name says. Set `format: jsonl`.")
    delimiter = options.delimiter
    if hint := _EXCEL_HINT.match(sample):
        delimiter = delimiter or hint[1].decode("ascii", "ignore")
        sample, start, line = sample[hint.end() :], start + hint.end(), line + 1
    notes: list[Note] = []
    quote = options.quote is not False
    syntax = Syntax(
        delimiter or expected, quote, options.strip_spaces, options.escape, options.comment
    )
    is_table = bool(file.options.format or delimiter or _TABLE_NAME.search(file.name))
    # Refuse a huge first line with too many cells now, before it is parsed with every delimiter.
    first = LINE_END.split(sample[: _SAMPLE_BYTES << 6], maxsplit=1)[0]
    if len(first) == _SAMPLE_BYTES << 6 and b'"' not in first:
        marks = [delimiter] if delimiter else NAMES
        table_head.check_width(max(first.count(mark.encode()) for mark in marks), file)
    if not options.columns:
        csv_heads.check_arff(sample, line, file)
        csv_heads.check_row_names(sample, syntax, line, file)
    if not delimiter:
        syntax, notes = choose_delimiter(sample, syntax, file, is_table=is_table)
    elif not delimiter.isascii() and delimiter.encode() not in sample:
        raise file.error(
            f"it has no {quoted(delimiter)} in UTF-8. Set `encoding` to the file's own."
        )
    text = CsvText(sample, syntax)
    if options.quote is None and syntax.delimiter == "\t" and len(text.stray_quotes):
        # Many programs write tab-separated text with no quoting at all.
        _check_unquoted(text, file)
        text = CsvText(sample, syntax := replace(syntax, quote=False))
        notes.append(Note("quotes are read as ordinary characters; `quote` settles this", True))
    rows = text.first_rows(SAMPLE_ROWS + len(text.comments))
    csv_heads.check_columns(text, rows, file)
    head = table_head.read_head(rows, file)
    if options.header is None and not options.columns:
        head = csv_heads.reviewed(head, text, rows, file, is_table=is_table)
    if options.skip_rows is None and head.has_header and not options.columns:
        csv_heads.check_one_header(head, text, rows, line, file)
    end = int(text.record_bounds[head.rows])
    if text.ends_inside and head.rows and end == len(sample):
        raise file.error("a quote in the header is never closed. Close it, or remove it.", line)
    stop, below = csv_footers.end_of_rows(file, start + end, syntax, len(head.names))
    detail = {
        "syntax": asdict(syntax),
        "names": head.names,
        "unnamed": head.unnamed,
        "has_header": head.has_header,
        "end": stop,
    }
    notes += [*head.notes, *below]
    file = replace(file, detail=file.detail | detail, notes=(*file.notes, *notes))
    return file, start + end, line + text.lines_before(end)


def _is_binary(sample: bytes) -> bool:
    """Whether many bytes are control characters. One kind of them may be the delimiter."""
    counts = np.bincount(np.frombuffer(sample[:_SAMPLE_BYTES], np.uint8), minlength=32)[:32]
    counts[list(b"\t\n\r")] = 0
    return bool(counts.sum() - counts[1:].max() > 4 + min(len(sample), _SAMPLE_BYTES) // 20)


def _check_unquoted(text: CsvText, file: SourceFile) -> None:
    """Raises if tab-separated text with stray quotes shows signs of a writer that does quote."""
    if not len(CsvText(text.content, replace(text.syntax, escape="\\")).stray_quotes):
        advice = f"If a backslash escapes quotes, set {option_text('escape', chr(92))}"
    elif _QUOTED_CELLS.search(text.content):
        advice = "If quotes enclose cells, set `quote: true`, which rejects such rows"
    else:
        return
    raise file.error(
        f"text follows a cell's closing quote.\n{advice}. "
        "If they are ordinary characters, set `quote: false`."
    )


def _skip_lines(file: SourceFile, start: int, count: int) -> tuple[int, int]:
    """The offset and line number that lie `count` lines after `start`."""
    line = 1
    while line <= count and (sample := _sample(file, start)):
        ends = [end.end() for end in itertools.islice(LINE_END.finditer(sample), count - line + 1)]
        start, line = start + (ends or [len(sample)])[-1], line + max(len(ends), 1)
    return start, line


def _sample(file: SourceFile, start: int) -> bytes:
    """Whole lines from `start`: enough for a header and some rows, however wide they are."""
    size = _SAMPLE_BYTES
    while len(data := storage.read_range(file.path, start, size)) == size:
        end = max(data.rfind(b"\n"), data.rfind(b"\r", 0, -1)) + 1
        if end and (size >= 16 << 20 or max(data.count(b"\n"), data.count(b"\r")) > 8):
            return data[:end]
        if size >= MAX_RECORD_BYTES:
            raise too_long(file, 1)
        size *= 4
    return data
