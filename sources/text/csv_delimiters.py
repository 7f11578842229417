"""Chooses the delimiter of a table of text from its first lines."""

from dataclasses import replace

from shardmill.schemas.errors import quoted
from shardmill.sources.format import Note, SourceFile
from shardmill.sources.text import table_head
from shardmill.sources.text.csv_quotes import NO_DELIMITER, CsvText, Syntax
from shardmill.sources.text.csv_trials import SAMPLE_ROWS, option_text, rare_delimiters
from shardmill.sources.text.options import WHITESPACE, CsvOptions

NAMES = {"\t": "tabs", ";": "semicolons", ",": "commas", "|": "pipes"}


def choose_delimiter(
    sample: bytes, expected: Syntax, file: SourceFile, *, is_table: bool
) -> tuple[Syntax, list[Note]]:
    """Detects the delimiter of a sample, and returns the syntax with it, and notes.

    It is one of the usual delimiters, or a rare one if that fits every row and no usual one does.

    `is_table` is true if the file's name or the spec says that it is a table.
    """
    delimiter, notes = _usual_delimiter(sample, expected, file)
    text = CsvText(sample, replace(expected, delimiter=delimiter))
    widths = set(text.cell_counts()[:SAMPLE_ROWS].tolist()) - {0}
    is_one_column = len(file.options.own(CsvOptions).columns or ()) == 1
    for rare, rows in () if is_one_column else rare_delimiters(text):
        if delimiter == NO_DELIMITER or 1 in widths:
            if _is_evident(rare, rows, sample, is_table):
                delimiter, notes = rare, []
                break
        elif delimiter in rare and rare.strip(delimiter) and len(rows[0]) > 2 and all(rows[0]):
            raise file.error(
                f"either {quoted(rare)} or {NAMES[delimiter]} may separate the cells.\nSet "
                f"{option_text('delimiter', rare)} or {option_text('delimiter', delimiter)} under "
                "`source`."
            )
    if delimiter not in (expected.delimiter, NO_DELIMITER):
        name = NAMES.get(delimiter) or (delimiter if delimiter == WHITESPACE else quoted(delimiter))
        notes.append(Note(f"separated by {name}"))
    return replace(expected, delimiter=delimiter), notes


def _is_evident(delimiter: str, rows: list[list[str]], sample: bytes, is_table: bool) -> bool:
    """Whether a rare delimiter that fits every row really separates cells.

    Spaces and single marks occur within values too, as in `12 Jan 1990` and `10:30`.
    """
    if delimiter != WHITESPACE:
        return len(rows) > 1 and (len(delimiter) > 1 or not delimiter.isprintable())
    numeric = sum(map(table_head.is_numeric, zip(*rows[1:], strict=True)))
    is_laid_out = b"  " in sample or (not is_table and table_head.has_number(rows[0]))
    return numeric == len(rows[0]) or (is_laid_out and 2 * numeric >= len(rows[0]))


def _usual_delimiter(sample: bytes, syntax: Syntax, file: SourceFile) -> tuple[str, list[Note]]:
    """The delimiter that gives most rows, and above all the header, the same number of cells.

    Where several fit, the one that leaves the most numbers whole wins. Raises if none does.
    """
    scores, numeric, notes = {}, {}, []
    may_have_title = None
    options = file.options.own(CsvOptions)
    for delimiter in (d for d in NAMES if d.encode() in sample):
        candidate = replace(syntax, delimiter=delimiter)
        text = CsvText(sample, candidate)
        rows = text.first_rows(SAMPLE_ROWS + len(text.comments))
        has_header = options.header or (options.header is None and not options.columns)
        given = options.skip_rows is not None
        top = 0 if given else table_head.title_rows(rows, has_header=has_header)
        if not options.columns and table_head.is_one_column(rows, top):
            taken = f"read as one column, though its rows hold {NAMES[delimiter]}"
            notes = [Note(f"{taken}; `skip_rows` settles this, if a title comes first", True)]
            if _could_be_table(rows[top:]) and f"{delimiter} ".encode() not in sample:
                may_have_title = delimiter, text.lines_before(int(text.record_bounds[top]))
            continue
        table = [row for row in rows[top:] if any(row)]
        width = len(options.columns or ()) or (len(table[0]) if table else 0)
        if width > 1 and any(len(row) > 1 for row in table):
            usual = table_head.usual_width(table)
            fitting = sum(len(row) in (width, usual) and len(row) > 1 for row in table)
            clean = not len(text.stray_quotes)
            scores[delimiter] = (usual == width, round(fitting / len(table), 1), -top, clean)
            numbers = sum(table_head.is_number(cell) for row in table for cell in row)
            numeric[delimiter] = numbers / sum(map(len, table))
    if not scores and may_have_title:
        delimiter, lines = may_have_title
        raise file.error(
            f"its first line has no {NAMES[delimiter]}, and every other has as many as the next.\n"
            f"If it is a title, set `skip_rows: {lines}` under `source`. If it names the only "
            "column, set `skip_rows: 0`."
        )
    if not scores:
        return NO_DELIMITER, notes
    best = [delimiter for delimiter, score in scores.items() if score == max(scores.values())]
    chosen, *others = sorted(best, key=numeric.__getitem__, reverse=True)
    if not others:
        return chosen, []
    either = f"{' or '.join(map(NAMES.__getitem__, best))} might separate the cells"
    if numeric[chosen] == numeric[others[0]]:
        choices = " or ".join(option_text("delimiter", delimiter) for delimiter in best)
        raise file.error(f"{either}.\nSet {choices} under `source`.")
    return chosen, [
        Note(f"{either}, and {NAMES[chosen]} were taken; `delimiter` settles this", True)
    ]


def _could_be_table(rows: list[list[str]]) -> bool:
    """Whether rows have one width, and the first holds names that don't come again."""
    first, *below = (row for row in rows if any(row))
    is_even = bool(below) and all(len(row) == len(first) for row in below)
    is_apart = not any(set(row) & set(first) for row in below)
    return is_even and is_apart and table_head.could_be_header(first)
