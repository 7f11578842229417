"""Works out from a table's first rows where its header is and what its columns are called."""

import itertools
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from shardmill.schemas.columns.arrow_tree import MAX_COLUMNS
from shardmill.schemas.convert.number_cells import DEFAULT_MISSING, LOOKS_LIKE
from shardmill.schemas.errors import quoted
from shardmill.sources.format import Note, SourceFile
from shardmill.sources.text.options import TableOptions

Row = Sequence[str]
_MAX_TITLE_ROWS = 30
_SENTENCE_WORDS = 4
_LINES_COMPARED = 10
_MISSING = DEFAULT_MISSING | {"?"}
_DATE_OR_TIME = re.compile(r"\d+([-./: T+]\d+)+Z?")
# A row of 0, 1, 2, ... that is shorter than this may be data.
_FEWEST_COUNTED = 3
_FEWEST_COUNTED_OVER_INTEGERS = 8
# In prose, a space follows a comma or a semicolon.
_BETWEEN_CELLS = [re.compile(mark) for mark in (rb"\t", rb",(?! )", rb";(?! )", rb"\|", rb'^\{"')]


@dataclass(frozen=True)
class TableHead:
    """What precedes a table's data, and its columns' names.

    `rows` counts the title and header rows. The names in `unnamed` were made up.
    """

    rows: int
    names: list[str]
    unnamed: list[str]
    notes: list[Note]
    has_header: bool = False


def usual_width(rows: Sequence[Row]) -> int:
    """The commonest number of cells; of equally common ones, the largest."""
    widths = Counter(len(row) for row in rows if any(row))
    return max(widths, key=lambda width: (widths[width], width), default=0)


def title_rows(rows: Sequence[Row], *, has_header: bool) -> int:
    """How many rows at the top are blank, a title, or other notes about the table."""
    first = next((at for at, row in enumerate(rows) if any(row)), len(rows))
    width = usual_width(rows)
    for at in range(first, min(len(rows), first + _MAX_TITLE_ROWS)):
        row, above = rows[at], rows[first:at]
        filled = sum(map(bool, row))
        if not filled or len(_trimmed(row)) > width:
            continue
        if not above:
            # Names of groups of columns leave gaps, over a row that names every column.
            below = rows[at + 1 : at + 3]
            over_names = len(below) == 2 and could_be_header(below[0]) and has_number(below[1])
            gaps = has_header and filled < len(row) and over_names and not has_number(row)
            if (len(row) == width or filled > max(1, width // 2)) and not gaps:
                near = rows[at : at + 6]
                apart = not all(map(any, near)) or (row[0] and any(map(could_be_header, near[1:])))
                if not (has_header and filled <= width // 2 and apart):
                    return at
            continue
        lone = all(len(other) == 1 or not any(other) for other in above)
        fuller = all(sum(map(bool, other)) < filled for other in above)
        if len(row) == width and fuller and has_header and not has_number(row):
            if filled > width // 2:
                return at
        elif len(row) == width > 2 and lone and filled > width // 2:
            return at
    return first


def check_width(columns: int, file: SourceFile) -> None:
    if columns > MAX_COLUMNS:
        raise file.error(f"it has too many columns: the limit is {MAX_COLUMNS:,}.")


def read_head(rows: Sequence[Row], file: SourceFile) -> TableHead:
    """Finds the title, the header and the columns' names in a table's first rows.

    `rows` come after any that `skip_rows` passes over, with the spaces around cells removed.
    """
    options = file.options.own(TableOptions)
    given, header = options.columns, options.header
    notes = []
    top = blank = next((at for at, row in enumerate(rows) if any(row)), len(rows))
    if options.skip_rows is None:
        top = title_rows(rows, has_header=header or (header is None and not given))
    if top > blank:
        _check_title(rows[blank:], top - blank, top, file)
        title = quoted(next(cell for cell in rows[blank] if cell), 40)
        text = f"passed over {top} row(s) above the table, from {title}; `skip_rows` settles this"
        notes.append(Note(text, warning=True))
    if top == len(rows):
        return TableHead(top, list(given or ()), [], notes)
    first, below = rows[top], [row for row in rows[top + 1 :] if any(row)]
    if header is None:
        header = _has_header(first, below, given, file)
        if not (header or given):
            text = "the first row looks like data, so the columns are named column_1, column_2, ..."
            notes.append(Note(f"{text}; `header` or `columns` settles this", warning=True))
    names = list(given or (first if header else [""] * len(first)))
    width = usual_width(below if header and below else rows[top:])
    if width > len(names) and not any(any(row[len(names) :]) for row in below if len(row) == width):
        names += [""] * (width - len(names))
    elif width < len(names) and not any(names[width:]) and header:
        names = names[:width]
    if given and len(names) != width and all(len(row) != len(names) for row in below):
        raise file.error(
            f"`columns` has {len(given)} names, but the rows have {width} cells. "
            "Give one name for each cell."
        )
    check_width(len(names), file)
    if repeated := [name for name, count in Counter(names).items() if name and count > 1]:
        raise file.error(
            f"two columns are named {quoted(repeated[0])}. "
            "Rename one, or give every column's name with `columns` and `header: true`."
        )
    taken, unnamed = set(names), []
    for at in (at for at, name in enumerate(names) if not name):
        names[at] = f"column_{at + 1}"
        while names[at] in taken:
            names[at] += "_"
        unnamed.append(names[at])
    return TableHead(top + header, names, unnamed, notes, header)


def _check_title(rows: Sequence[Row], count: int, skipped: int, file: SourceFile) -> None:
    """Raises if the first `count` rows, which seem to be a title, may be the table's own."""
    is_like_cells = any(sum(map(bool, row)) > 1 or has_number(row) for row in rows[:count])
    below = [row for row in rows[count + 1 :] if any(row)]
    if is_like_cells and any(rows[count - 1]) and below and not stands_out(rows[count], below):
        raise file.error(
            f"the first {count} row(s) have fewer cells than the rest.\nIf they are a title, set "
            f"`skip_rows: {skipped}` under `source`. If they are the table's, set `skip_rows: 0`."
        )


def _has_header(
    first: Row, below: Sequence[Row], given: Sequence[str] | None, file: SourceFile
) -> bool:
    """Whether the first row names the columns. Raises if it may just as well be data."""
    if given:
        if [cell.casefold() for cell in _trimmed(first)] == [name.casefold() for name in given]:
            return True
        words = words_over_values(first, below, file.options.missing) if len(below) > 1 else []
        if words:
            raise unclear_header(
                f"it has {quoted(words[0], 40)} where the others have numbers", file
            )
        return False
    others = [row for row in below if row[1:] != first[1:]]  # A header may come again.
    if is_known_header(first, file) or (others != below and words_over_values(first, others)):
        return True
    if _is_counting(first, below):
        over_integers = any(cell.isdigit() for row in below for cell in row[not first[0] :])
        fewest = _FEWEST_COUNTED_OVER_INTEGERS if over_integers else _FEWEST_COUNTED
        if first[0] and (len(first) < fewest or any(map(_is_evenly_spaced, below))):
            raise unclear_header("it counts from 0, as pandas names columns", file)
        return True
    if _looks_like_data(first, below):
        if _is_evenly_spaced(first) and not any(map(_is_evenly_spaced, below)):
            raise unclear_header("its numbers alone rise in equal steps", file)
        return False
    is_years = sum(len(cell) == 4 and "1800" <= cell <= "2200" for cell in first) > 1
    cell = first[0] if all(map(is_number, first)) else _like_the_rest(first, below)
    if cell and not is_years:
        raise unclear_header(f"{quoted(cell, 40)} looks like the cells below it", file)
    return True


def is_known_header(row: Row, file: SourceFile) -> bool:
    """Whether a row has the name of a column that the spec, or an earlier build, knows."""
    return not (file.needs.texts | file.needs.unused).isdisjoint(row)


def unclear_header(reason: str, file: SourceFile) -> Exception:
    return file.error(
        f"the first row may be names or data: {reason}.\nIf it names the columns, set "
        "`header: true` under `source`. If not, set `header: false`, and name them in `columns`."
    )


def _is_evenly_spaced(row: Row) -> bool:
    """Whether a row's whole numbers, at least three, rise in equal steps, as names of bins do."""
    numbers = [int(cell) for cell in row if cell.isascii() and cell.isdigit() and len(cell) < 10]
    steps = {after - before for before, after in itertools.pairwise(numbers)}
    return len(numbers) > 2 and len(steps) == 1 and min(steps) > 0


def looks_like_rows(start: bytes) -> bool:
    """Whether a file that starts like this is a table or JSON Lines, rather than prose."""
    lines = [line.strip() for line in start.splitlines() if line.strip()][:_LINES_COMPARED]
    lines = lines[:-1] if len(lines) > 2 else lines  # The last may be cut short.
    counts = ({len(mark.findall(line)) for line in lines} for mark in _BETWEEN_CELLS)
    return len(lines) > 1 and any(len(own) == 1 and own != {0} for own in counts)


def _trimmed(row: Row) -> Row:
    end = len(row)
    while end and not row[end - 1]:
        end -= 1
    return row[:end]


def is_number(cell: str) -> bool:
    return cell[-1:].isdigit() and any(pattern.match(cell) for pattern in LOOKS_LIKE.values())


def is_value(cell: str) -> bool:
    """Whether a cell is a number, or a date or a time in digits."""
    return is_number(cell) or bool(_DATE_OR_TIME.fullmatch(cell))


def words_over_values(
    row: Row, others: Sequence[Row], missing: Sequence[object] | None = None
) -> list[str]:
    """A row's words in the columns where the others have only values; none if it has a value."""
    columns = ((cell, _present_cells(others, at)) for at, cell in enumerate(row))
    cells = [cell for cell, own in columns if own and all(map(is_value, own))]
    words = [cell for cell in cells if cell not in _MISSING and cell not in (missing or ())]
    return [] if any(map(is_value, words)) else words


def is_numeric(cells: Sequence[str]) -> bool:
    """Whether a column has numbers, and nothing else but missing values."""
    there = [cell for cell in cells if cell not in _MISSING]
    return bool(there) and all(map(is_number, there))


def has_number(row: Row) -> bool:
    return any(map(is_number, row))


def could_be_header(row: Row) -> bool:
    """Whether every cell could be a column's name: none is blank, a number or "missing"."""
    return all(row) and not has_number(row) and not DEFAULT_MISSING.intersection(row)


def _is_counting(first: Row, below: Sequence[Row]) -> bool:
    """Whether the row is 0, 1, 2, ... as pandas names columns, perhaps after a nameless index."""
    indexed = not first[0] and all(row[0] for row in below)
    names = list(first[indexed:])
    if names != [str(number) for number in range(len(names))]:
        return False
    return indexed or len(names) > 2 or not any(cell.isdigit() for row in below for cell in row)


def is_one_column(rows: Sequence[Row], top: int) -> bool:
    """Whether what seems to be a title is really the name of a single column of text.

    The cells below it would then merely hold the delimiter. `top` counts the title's rows.
    """
    above = [row for row in rows[:top] if any(row)]
    table = [row for row in rows[top:] if any(row)]
    if not above or any(len(row) > 1 for row in above):
        return False
    head, below = table[0], table[1:]
    like_a_title = not any(rows[top - 1]) or (" " in above[0][0] and len(head) > 2)
    even = sum(len(row) == len(head) for row in below) >= 0.9 * len(below)
    for at, name in enumerate(head):
        cells = _present_cells(below, at)
        is_numeric = bool(cells) and all(cell[:1].isdigit() for cell in cells)
        if is_numeric and (not name[:1].isdigit() or (even and like_a_title)):
            return False
    repeats_head = any(set(row) & set(head) - {""} for row in below)
    return repeats_head or not (below and even and like_a_title)


def _looks_like_data(first: Row, below: Sequence[Row]) -> bool:
    """Whether the first row has numbers wherever the others do, and they aren't years."""
    numeric = []
    for at, cell in enumerate(first):
        cells = _present_cells(below, at)
        if cells and all(map(is_number, cells)) and cell not in _MISSING:
            numeric.append(cell)
    if not numeric or not all(map(is_number, numeric)):
        return False
    if all(cell.isascii() and cell.isdigit() and len(cell) < 7 for cell in numeric):
        numbers = [int(cell) for cell in numeric]
        years = all(1800 <= n <= 2200 for n in numbers) and numbers == sorted(set(numbers))
        years_below = any(len(cell) == 4 and "1800" <= cell <= "2200" for cell in below[0])
        return not years or years_below
    return True


def stands_out(first: Row, below: Sequence[Row]) -> bool:
    """Whether the first row looks like a header, by being unlike the rows below.

    It does if one of its cells is a word, over cells that all have digits or are much longer.
    """
    return is_over_digits(first, below) or any(
        not re.search(r"\d", name) and _mean_words([name]) * _SENTENCE_WORDS <= _mean_words(cells)
        for name, cells in _columns(first, below)
    )


def is_over_digits(first: Row, below: Sequence[Row]) -> bool:
    """Whether a cell is a word over numbers, or has no digit over cells that all have one."""
    return any(
        (is_numeric(cells) and not is_number(name))
        or (not re.search(r"\d", name) and all(re.search(r"\d", cell) for cell in cells))
        for name, cells in _columns(first, below)
        if name not in _MISSING
    )


def _like_the_rest(first: Row, below: Sequence[Row]) -> str | None:
    """A cell of a would-be header that is of the same kind as the cells below it, if any."""
    if is_over_digits(first, below):
        return None
    for name, cells in _columns(first, below):
        is_code = re.search(r"\d|@|/", name) and any(
            2 * sum(form(cell) == form(name) for cell in cells) > len(cells)
            for form in ([_digits_alike, _marks] if re.search(r"[^\w ]", name) else [_digits_alike])
        )
        # A class, which is common in its column; a code of the others' form; or a sentence.
        is_class = len(below) > 1 and 10 * cells.count(name) >= len(cells)
        is_prose = (
            min(_mean_words([name]), _mean_words(cells)) >= _SENTENCE_WORDS and name[-1] != "?"
        )
        if is_class or is_code or (is_prose and not (name.istitle() or stands_out(first, below))):
            return name
    return None


def _columns(first: Row, below: Sequence[Row]) -> list[tuple[str, list[str]]]:
    """Each filled cell of the first row, with the filled cells below it, if it has any."""
    columns = (
        (name, [row[at] for row in below if at < len(row) and row[at]])
        for at, name in enumerate(first)
    )
    return [(name, cells) for name, cells in columns if name and cells]


def _present_cells(rows: Sequence[Row], at: int) -> list[str]:
    """The cells of column `at` that don't spell "missing"."""
    return [row[at] for row in rows if at < len(row) and row[at] not in _MISSING]


def _mean_words(cells: Sequence[str]) -> float:
    """The mean number of words in a cell."""
    return sum(len(cell.split()) for cell in cells) / len(cells)


def _digits_alike(cell: str) -> str:
    return re.sub(r"\d+", "0", cell)


def _marks(cell: str) -> str:
    return re.sub(r"\w+", "w", cell)
