"""Checks a guessed CSV header, which may really be a comment, a row of data, or prose."""

import json
import re
from collections.abc import Sequence
from dataclasses import replace

from shardmill.schemas.errors import quoted
from shardmill.sources.format import Note, SourceFile
from shardmill.sources.text import csv_trials, table_head
from shardmill.sources.text.csv_delimiters import NAMES
from shardmill.sources.text.csv_quotes import NO_DELIMITER, CsvText, Syntax
from shardmill.sources.text.csv_trials import SAMPLE_ROWS, option_text
from shardmill.sources.text.options import WHITESPACE, CsvOptions
from shardmill.sources.text.table_head import Row, TableHead
from shardmill.sources.text.text_lines import LINE_END, count_lines, head_text

# A name is a question or a few words. It has no markup, no file's name and no full stop.
_NAME = re.compile(r"(?!.*([<>{}=:]|\.\w+ |\.$))[^\W\d]\S*(( \S+){0,3}|.*\?)")
_AS_LINES = "For one row a line, set `format: lines`"
_ARFF = re.compile(rb"(\s*%[^\n]*\n)*\s*@relation\s", re.IGNORECASE)
_ARFF_NAME = re.compile(rb"""(?im)^\s*@attribute\s+('[^']*'|"[^"]*"|\S+)""")
_ARFF_DATA = re.compile(rb"(?im)^[ \t]*@data[ \t]*\r?\n")


def check_columns(text: CsvText, rows: Sequence[Row], file: SourceFile) -> None:
    """Raises if it is another delimiter that gives as many cells as `columns` has names."""
    width = len(file.options.own(CsvOptions).columns or ())
    if width and all(len(row) != width for row in rows):
        for delimiter, others in csv_trials.rare_delimiters(text):
            if len(others[0]) == width:
                raise file.error(
                    f"`columns` has {width} names, but the rows have "
                    f"{table_head.usual_width(rows)} cells. "
                    f"Set {option_text('delimiter', delimiter)}."
                )


def check_arff(sample: bytes, line: int, file: SourceFile) -> None:
    """Raises for Weka's ARFF, with the options that read it. `sample` starts at line `line`."""
    if not _ARFF.match(sample):
        return
    data = _ARFF_DATA.search(sample)
    if not data or re.search(rb"(?m)(^|^[^%].*,) *['{]", sample[data.end() :]):
        raise file.error(
            "this is ARFF, which no built-in format reads. Read it with a function of your own, "
            "such as one that calls `scipy.io.arff.loadarff`, and set `format: FILE.py:NAME`."
        )
    names = [head_text(name).strip("'\"") for name in _ARFF_NAME.findall(sample[: data.start()])]
    raise file.error(
        "this is ARFF. To read its rows as CSV, set "
        f"`skip_rows: {line - 1 + count_lines(sample[: data.end()])}`, {_columns_option(names)}, "
        '`comment: "%"` and `missing: "?"` under `source`.'
    )


def check_row_names(sample: bytes, syntax: Syntax, line: int, file: SourceFile) -> None:
    """Raises if the header has one name too few, as R writes a table with its row names."""
    given = file.options.own(CsvOptions)
    top, second, *_ = [*LINE_END.split(sample, maxsplit=2), b""]
    usual = [mark.encode() for mark in NAMES]
    is_even = any(top.count(mark) == second.count(mark) > 0 for mark in usual)
    if given.header is False or is_even:
        return
    for delimiter in [given.delimiter] if given.delimiter else [*NAMES, " "]:
        mark = b" " if delimiter == WHITESPACE else delimiter.encode()
        is_prose = mark + b" " in second and mark + b" " not in top
        if is_prose or second.count(mark) <= top.count(mark):
            continue
        if names := _names_but_one(CsvText(sample, replace(syntax, delimiter=delimiter))):
            raise file.error(
                f"the header has {len(names)} name(s), and each row one cell more.\nIf the first "
                f"cell is the row's name, as R writes it, set `skip_rows: {line}`, "
                f"{_columns_option(['row_name', *names])} and "
                f"{option_text('delimiter', delimiter)} under `source`. If another name is "
                "lacking, put that in `columns`."
            )


def _names_but_one(text: CsvText) -> list[str] | None:
    """The first row, if it names all cells of the others but their first, which is distinct."""
    names, *below = text.first_rows(SAMPLE_ROWS)
    below = [row for row in below if row]
    is_one_short = bool(below) and all(len(row) == len(names) + 1 and row[0] for row in below)
    if not is_one_short or len(text.stray_quotes) or not table_head.could_be_header(names):
        return None
    is_title = table_head.is_over_digits(below[0], below[1:])
    if is_title or len({row[0] for row in below}) < len(below) or not any(r[-1] for r in below):
        return None
    # Without R's quotes, a name over values with a comma or a space in them looks the same.
    is_quoted = text.record(0).startswith(b'"') and text.record(1).startswith(b'"')
    is_numeric = all(table_head.is_numeric(row[1:]) for row in below)
    is_clear = len(names) > 1 and (text.syntax.delimiter != " " or is_numeric)
    return names if is_quoted or is_clear else None


def check_one_header(
    head: TableHead, text: CsvText, rows: Sequence[Row], line: int, file: SourceFile
) -> None:
    """Raises if the row below the header is no data either, but the real header or its units."""
    second, *below = rows[head.rows :] or [[]]
    below = [row for row in below if sum(map(bool, row)) >= min(2, len(head.names))]
    if len(below) < 2 or second == rows[head.rows - 1]:
        return
    words = table_head.words_over_values(second, below, file.options.missing)
    # One word among numbers may only be a way to write "missing".
    is_alone = len(second) > 1 and sum(map(bool, second)) == 1
    if len(set(words)) > 1 or (words and (is_alone or head.rows > 1 or words[0][0] in "([")):
        above, first, last = (
            line - 1 + text.lines_before(int(text.record_bounds[head.rows + step]))
            for step in (-1, 0, 1)
        )
        raise file.error(
            f"this row has {quoted(words[0], 40)} where those below have numbers or dates.\n"
            f"If it names the columns, set `skip_rows: {first}` under `source`. If it holds units "
            f"or remarks, set `skip_rows: {last}` and {_columns_option(head.names)}. If it is "
            f"data, set `skip_rows: {above}`.",
            first + 1,
        )


def _columns_option(names: Sequence[str]) -> str:
    return f"`columns: {json.dumps(list(names), ensure_ascii=False)}`"


def reviewed(
    head: TableHead, text: CsvText, rows: Sequence[Row], file: SourceFile, *, is_table: bool
) -> TableHead:
    """Checks a header that was only guessed. Raises if it may be a comment, data or prose.

    `is_table` is true if the file's name or the spec says that it is a table.
    """
    below = [row for row in rows[head.rows :] if any(row)]
    if head.unnamed == head.names:
        if names := _names_in_comment(text, head.rows - 1, len(head.names)):
            return TableHead(head.rows, names, [], [Note("the last comment names the columns")])
        return head
    if table_head.is_known_header(head.names, file):
        return head
    if text.syntax.delimiter == NO_DELIMITER and len(head.names) == 1:
        _check_one_column(head.names[0], text, below, file, is_table)
    elif re.match(r"#+ (?!of )", head.names[0]) and "#" not in "".join(head.names[1:]):
        raise file.error(
            f"the first line begins with {quoted(head.names[0], 40)}.\nIf it is a comment, set "
            f"{option_text('comment', '#')} under `source`; if it is the header, `header: true`."
        )
    elif table_head.stands_out(head.names, below):
        return head
    elif _names_in_comment(text, head.rows - 2, len(head.names)):
        raise table_head.unclear_header("the comment above it may hold the names", file)
    elif not is_table and below and text.content.count(b", ") == text.content.count(b",") > 0:
        raise file.error(
            f"this may be prose, or a table.\n{_AS_LINES}. For a table, set `format: csv`."
        )
    return head


def _names_in_comment(text: CsvText, record: int, width: int) -> list[str] | None:
    """The `width` column names that a comment holds, as `np.savetxt` writes them; or None."""
    if not text.syntax.comment or record not in text.comments:
        return None
    line = text.record(record).lstrip(text.syntax.comment.encode() + b" ")
    names = next(iter(CsvText(line, replace(text.syntax, comment=None)).first_rows(1)), [])
    fit = len(set(names)) == len(names) == width and table_head.could_be_header(names)
    return names if fit else None


def _check_one_column(
    name: str, text: CsvText, below: Sequence[Row], file: SourceFile, is_table: bool
) -> None:
    """Raises unless the first line of text with no delimiter is plainly a column's name."""
    if table_head.is_numeric([row[0] for row in below]):
        return
    is_name, stands_out = bool(_NAME.fullmatch(name)), table_head.stands_out([name], below)
    advice = f"{_AS_LINES}. For a table, set `delimiter`, or `header: true` if it has one column"
    is_name |= is_table and stands_out and not name.startswith("<")
    mark = None if text.syntax.comment else csv_trials.comment_mark(name.encode())
    for delimiter, rows in csv_trials.rare_delimiters(text) if below else ():
        # A name of a few words may well stand over values of as many.
        if delimiter != WHITESPACE or (len(rows[0]) > 2 and not stands_out):
            advice = f"For {len(rows[0])} columns, set {option_text('delimiter', delimiter)}"
            advice, is_name = f"{advice}. {_AS_LINES}; for one column, `header: true`", False
            break
    advice = f"If it is a comment, set {option_text('comment', mark)}. {advice}" if mark else advice
    is_over_values = bool(table_head.words_over_values([name], below))
    if not (
        is_name and (is_table or not below or is_over_values or (stands_out and " " not in name))
    ):
        raise file.error(
            "this may not be a table. It has no usual delimiter, and its first line, "
            f"{quoted(name, 40)}, may be no column's name.\n{advice}."
        )
