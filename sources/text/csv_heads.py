"""Checks a guessed CSV header, which may really be a comment, a row of data, or prose."""

import re
from collections.abc import Sequence
from dataclasses import replace

from shardmill.schemas.errors import quoted
from shardmill.sources.format import Note, SourceFile
from shardmill.sources.text import csv_trials, table_head
from shardmill.sources.text.csv_quotes import NO_DELIMITER, CsvText
from shardmill.sources.text.csv_trials import option_text
from shardmill.sources.text.options import WHITESPACE, CsvOptions
from shardmill.sources.text.table_head import Row, TableHead

# A name is a question or a few words. It has no markup, no file's name and no full stop.
_NAME = re.compile(r"(?!.*([<>{}=:]|\.\w+ |\.$))[^\W\d]\S*(( \S+){0,3}|.*\?)")
_AS_LINES = "For one row a line, set `format: lines`"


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


def reviewed(
    head: TableHead, text: CsvText, rows: Sequence[Row], file: SourceFile, *, is_table: bool
) -> TableHead:
    """Checks a header that was only guessed, and returns it with a warning if it is doubtful.

    `is_table` is true if the file's name or the spec says that it is a table. Other text that
    doesn't look like a table is refused.
    """
    below = [row for row in rows[head.rows :] if any(row)]
    if head.unnamed == head.names:
        if names := _names_in_comment(text, head.rows - 1, len(head.names)):
            return TableHead(head.rows, names, [], [Note("the last comment names the columns")])
        return head
    doubt = None
    if text.syntax.delimiter == NO_DELIMITER and len(head.names) == 1:
        doubt = _on_one_column(head.names[0], text, below, file, is_table)
        head = replace(head, notes=[]) if doubt and head.rows == 1 else head
    elif re.match(r"#+ (?!of )", head.names[0]) and "#" not in "".join(head.names[1:]):
        doubt = f"the first line begins with {quoted(head.names[0], 40)}, and is taken for names"
        doubt += f"; {option_text('comment', '#')} or `header` settles this"
    elif table_head.stands_out(head.names, below):
        return head
    elif _names_in_comment(text, head.rows - 2, len(head.names)):
        doubt = "the first row is taken for names, though the comment above it may hold those"
        doubt += "; `header` or `columns` settles this"
    elif not is_table and text.content.count(b", ") == text.content.count(b",") > 0:
        doubt = f"it is cut at its commas, though it may be prose. {_AS_LINES}, or else `header`"
    return replace(head, notes=[*head.notes, Note(doubt, warning=True)]) if doubt else head


def _names_in_comment(text: CsvText, record: int, width: int) -> list[str] | None:
    """The `width` column names that a comment holds, as `np.savetxt` writes them; or None."""
    if not text.syntax.comment or record not in text.comments:
        return None
    line = text.record(record).lstrip(text.syntax.comment.encode() + b" ")
    names = next(iter(CsvText(line, replace(text.syntax, comment=None)).first_rows(1)), [])
    fit = len(set(names)) == len(names) == width and table_head.could_be_header(names)
    return names if fit else None


def _on_one_column(
    name: str, text: CsvText, below: Sequence[Row], file: SourceFile, is_table: bool
) -> str | None:
    """The warning, if any, for text with no delimiter. Raises if it doesn't look like a table."""
    if table_head.is_numeric([row[0] for row in below]):
        return None
    is_name, stands_out = bool(_NAME.fullmatch(name)), table_head.stands_out([name], below)
    advice = f"{_AS_LINES}. For a table, set `delimiter`, or `header: true` if it has one column"
    mark = None if text.syntax.comment else csv_trials.comment_mark(name.encode())
    for delimiter, rows in csv_trials.rare_delimiters(text) if below else ():
        # A name of a few words may well stand over values of as many.
        if delimiter != WHITESPACE or (len(rows[0]) > 2 and not stands_out):
            advice = f"For {len(rows[0])} columns, set {option_text('delimiter', delimiter)}"
            advice, is_name = f"{advice}. {_AS_LINES}; for one column, `header: true`", False
            break
    advice = f"If it is a comment, set {option_text('comment', mark)}. {advice}" if mark else advice
    if not is_name and not is_table:
        raise file.error(
            "this doesn't look like a table. It has no usual delimiter, and its first line, "
            f"{quoted(name, 40)}, is no column's name.\n{advice}."
        )
    if is_name and (is_table or (stands_out and " " not in name)):
        return None
    return f"read as one column, whose name is the first line, {quoted(name, 40)}. {advice}"
