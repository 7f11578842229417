"""Chooses the dtype and the spelling by which a column of text cells is read."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from shardmill.schemas.convert.date_cells import ORDERS
from shardmill.schemas.dtypes import (
    BOOL,
    FLOAT32,
    FLOAT64,
    INT64,
    STRING,
    UINT64,
    DType,
    parse_dtype,
)
from shardmill.schemas.errors import DataError, quoted
from shardmill.sources.format import Note
from shardmill.sources.inference.evidence import Evidence
from shardmill.sources.inference.readings import AMOUNTS, DECIMALS, SHORT_DATES, Fit
from shardmill.sources.inference.readings import BOOL as BOOL_READING

_AMBIGUOUS = {
    "numbers": "has numbers such as 1,234, where the mark may be a decimal or a thousands mark",
    "dates": "has dates such as 03/04/2020, where either the day or the month may come first",
}
_SETTLES = {
    "numbers": 'Set `decimal: "."` or `decimal: ","` under `source`.',
    "dates": 'Set `date_format: "%d/%m/%Y"` or `"%m/%d/%Y"` under `source` or for the feature.',
}


@dataclass(frozen=True)
class SourceHabits:
    """How a source writes numbers and dates, as its unambiguous columns show.

    Attributes:
      decimals: The decimal mark of the files with each delimiter. Files that differ in their
        delimiters came from different programs, so one says nothing about the other.
    """

    decimals: dict[str, str]
    dates: str | None


@dataclass(frozen=True)
class CellType:
    """How a column of text cells is read: its dtype, decimal mark and date order or format."""

    dtype: DType
    decimal: str = "."
    dates: str = "year-first"
    note: Note | None = None


def habits_of(columns: Sequence[Evidence]) -> SourceHabits:
    """Infers a source's decimal marks and date order, by which ambiguous columns are read.

    A style is taken if some column fits only that style, and no column fits only another.
    """
    orders = {
        one
        for item in columns
        for one, other in itertools.permutations(("day-first", "month-first"))
        if _fits_all(item, one) and not _fits_all(item, other)
    }
    proven = {pair for item in columns for pair in item.proven if _fits_all(item, pair[0])}
    decimals = {d: mark for mark, d in proven if not {(m, d) for m in DECIMALS} <= proven}
    return SourceHabits(decimals, orders.pop() if len(orders) == 1 else None)


def cell_type(
    item: Evidence,
    name: str,
    declared: DType | None,
    date_format: str | None,
    habits: SourceHabits,
    given_decimal: str | None,
) -> CellType:
    """Chooses a text column's dtype: the declared one, or the narrowest that fits every cell."""
    column = f"the column {quoted(name)}"
    families = {
        "numbers": [given_decimal] if given_decimal else list(DECIMALS),
        "dates": [date_format] if date_format else list(ORDERS),
        "truth values": [BOOL_READING],
    }
    if date_format and date_format in item.fits:
        families = {"dates": families["dates"]} | families
    elif date_format and declared is None:
        families["dates"] = ["year-first"]
    if declared is not None:
        family = "dates" if declared.family in ("date", "timestamp") else "numbers"
        families = {family: families[family]}
    counts = {
        style: item.fits.get(style, Fit()).count for styles in families.values() for style in styles
    }
    best = max(counts.values())
    family, styles = next(
        (family, tied)
        for family, styles in families.items()
        if (tied := [style for style in styles if counts[style] == best])
    )
    fit = item.fits.get(styles[0], Fit())
    if declared is None and not _fits_all(item, styles[0]):
        return CellType(STRING, note=_note_on_near_miss(item, column, family, fit))
    if family == "numbers" and not given_decimal:
        styles = _decimal_marks(item, styles, habits)
    elif habits.dates and habits.dates in styles:
        styles = [habits.dates]
    if len(styles) > 1 and best:
        if declared is not None:
            raise DataError(
                f"{column[0].upper()}{column[1:]} {_AMBIGUOUS[family]}.\n{_SETTLES[family]}"
            )
        return CellType(
            STRING,
            note=Note(f"{column} {_AMBIGUOUS[family]}, so it stays text. {_SETTLES[family]}", True),
        )
    style, traits = styles[0], item.fits.get(styles[0], Fit()).traits
    if family == "truth values":
        return CellType(BOOL)
    if family == "dates":
        dtype = declared or _date_type(traits)
        told = style in ("day-first", "month-first") and dtype != STRING
        return CellType(
            dtype, dates=style, note=Note(f"{column}: dates are {style}") if told else None
        )
    if declared is None and {"fraction", "over_float64"} <= traits:
        text = f"{column} has numbers that no float holds exactly, so it stays text"
        return CellType(STRING, note=Note(f"{text}. Declare its dtype to round them.", True))
    habit_seen = "decimal commas" if style == "," and "comma" in traits else None
    if not habit_seen and traits & {"comma", "spaced", *(["point"] if style == "," else [])}:
        habit_seen = "thousands marks"
    note = Note(f"{column}: numbers have {habit_seen}") if habit_seen else None
    if (",", ",") in item.grouped and not given_decimal:
        text = f"{column} has numbers such as 1.250"
        if style == ",":
            text += ", and others with a decimal comma, so the point is read as a thousands mark"
            note = Note(f"{text}. {_SETTLES[family]}", warning=True)
        elif habits.decimals.get(",") == "," and counts[","] == best:
            raise DataError(
                f"{text[0].upper()}{text[1:]}, and another has decimal commas, so the point may "
                f"be a decimal or a thousands mark.\n{_SETTLES[family]}"
            )
    return CellType(declared or _number_type(traits), decimal=style, note=note)


def _decimal_marks(item: Evidence, fitting: list[str], habits: SourceHabits) -> list[str]:
    """Chooses a column's decimal mark among those that fit it. Returns both if it can't."""

    def is_safe(mark: str) -> bool:
        """Whether there is evidence for each thousands mark that this reading would drop."""
        return all(
            (mark, delimiter) in item.proven
            # Between commas, another column's "1,5" is too little to make 1.250 a thousand.
            or (habits.decimals.get(delimiter) == mark and (mark, delimiter) != (",", ","))
            for grouping_mark, delimiter in item.grouped
            if grouping_mark == mark
        )

    def is_habit(mark: str) -> bool:
        """Whether files that could be read the other way are known to be written this way."""
        known = {d: "." for _, d in item.grouped if d != ";"} | habits.decimals
        return all(
            known.get(delimiter) == mark or (mark, delimiter) == (".", ",")
            for other, delimiter in item.grouped
            if other != mark
        )

    safe = [mark for mark in fitting if is_safe(mark) and (len(fitting) == 1 or is_habit(mark))]
    return safe[:1] or list(DECIMALS)


def _fits_all(item: Evidence, style: str) -> bool:
    """Whether a reading parses every cell that isn't missing, and there is at least one."""
    return 0 < item.fits.get(style, Fit()).count == item.cells - item.spelled_missing


def _number_type(traits: frozenset[str]) -> DType:
    if "fraction" in traits:
        return FLOAT64 if "over_float32" in traits else FLOAT32
    if "over_int64" not in traits:
        return INT64
    return STRING if traits & {"negative", "over_uint64"} else UINT64


def _date_type(traits: frozenset[str]) -> DType:
    if {"zoned", "naive"} <= traits:
        return STRING
    if "time" not in traits:
        return parse_dtype("date")
    unit = next((unit for unit in ("ns", "us", "ms") if unit in traits), "s")
    return parse_dtype(f"timestamp[{unit}{', UTC' if 'zoned' in traits else ''}]")


def _note_on_near_miss(item: Evidence, column: str, family: str, fit: Fit) -> Note | None:
    """A note for a column that stays text, if it nearly is numbers, dates or truth values."""
    if _fits_all(item, SHORT_DATES):
        text = f"{column} may hold dates with two-digit years, and stays text"
        return Note(f'{text}. To read them, set a format such as `date_format: "%m/%d/%y"`.', True)
    total = item.cells - item.spelled_missing
    if 2 * item.fits.get(AMOUNTS, Fit()).count > total:
        text = f"{column} has numbers with a currency sign, a percent sign or full-width digits"
        return Note(f"{text}, and stays text. For numbers, convert it in a `map`.")
    wrong = total - fit.count
    both_marks = all(item.fits.get(mark, Fit()).traits & {"fraction"} for mark in DECIMALS)
    if both_marks and sum(item.fits[mark].count for mark in DECIMALS) >= total and wrong > 3:
        return Note(f"{column} mixes decimal points and decimal commas, so it stays text.", True)
    if not fit.misfits or wrong > fit.count or wrong > max(3, total // 20):
        return None
    if family == "numbers" and all(m.text.isascii() and m.text.isdigit() for m in fit.misfits):
        return None  # Codes such as 007.
    shown = "; ".join(f"{quoted(misfit.text, 40)} at {misfit.place}" for misfit in fit.misfits)
    return Note(
        f"{column} stays text, though all but {wrong:,} of its {total:,} cells are {family}: "
        f"{shown}. List such cells in `missing`, or declare the column's dtype.",
        warning=True,
    )
