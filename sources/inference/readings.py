"""The ways in which a column of text cells might be read, and how well each fits."""

import re
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.schemas.convert import date_cells, number_cells

BOOL = "bool"
# Dates with two-digit years, which are recognised only to ask for their format.
SHORT_DATES = "short dates"
# Numbers with a currency or percent sign, or full-width digits. A note says that they stay text.
AMOUNTS = "amounts"
DECIMALS = (".", ",")
_SAMPLE_CELLS = 24
_MISFITS_KEPT = 3
_SHORT_DATE = re.compile(r"^(\d\d?/\d\d?/|\d\d\.\d\d\.|\d\d?-(\d\d|[A-Za-z]{3})-)\d\d( |$)")
_AMOUNT = re.compile(
    "^[-+(]?([$€£¥₹] ?-?[0-9][0-9.,' ]*|[0-9][0-9.,' ]*[$€£¥₹%]|[\uff0c-\uff19]+)[)]?$"
)
_TRUTH = re.compile("true$|false$", re.IGNORECASE)


@dataclass(frozen=True, order=True)
class Misfit:
    """A cell that a reading can't take, and where it is."""

    order: tuple[int, ...]
    place: str
    text: str


@dataclass(frozen=True)
class Fit:
    """How many cells a reading can parse, and what a dtype must hold for them.

    A reading that fails on most of a sample is not tried on the rest, so `count` may be too low
    for a reading that is wrong anyway.
    """

    count: int = 0
    traits: frozenset[str] = frozenset()
    misfits: tuple[Misfit, ...] = ()

    def merged(self, other: "Fit") -> "Fit":
        misfits = tuple(sorted(self.misfits + other.misfits)[:_MISFITS_KEPT])
        return Fit(self.count + other.count, self.traits | other.traits, misfits)


def try_readings(
    cells: pa.Array,
    *,
    codes: bool,
    date_format: str | None,
    default_missing: bool,
    misfit_at: Callable[[int], Misfit],
) -> tuple[dict[str, Fit], int]:
    """Tries each reading on text cells.

    Returns each reading's fit, and how many cells are a default spelling of "missing". With
    `codes`, a cell such as `007` counts as a number.
    """
    count = len(cells) - cells.null_count
    if not count:
        return {}, 0
    first = pc.index(cells.is_valid(), True).as_py() if cells.null_count else 0
    sample = cells.slice(first, 4 * _SAMPLE_CELLS).drop_null()[:_SAMPLE_CELLS].to_pylist()
    if number_cells.LOOKS_LIKE["."].match(sample[0]):
        clean = number_cells.clean_numbers(cells, ".", codes=codes)
        if clean is not None and clean.type == pa.int64():
            fit = Fit(count, frozenset(number_cells.number_traits(cells, clean)))
            return dict.fromkeys(DECIMALS, fit) | _date_format_fit(cells, date_format), 0
    else:
        clean = None
    if default_missing and clean is None:
        cells = number_cells.without_default_missing(cells)
        if len(sample) < _SAMPLE_CELLS or len(cells) - cells.null_count < count:
            sample = cells.drop_null()[:_SAMPLE_CELLS].to_pylist()
    spelled = count - (len(cells) - cells.null_count)

    def fit_of(ok: np.ndarray, traits: set[str]) -> Fit:
        wrong = np.flatnonzero(~ok & np.asarray(cells.is_valid()))
        kept = wrong[:_MISFITS_KEPT].tolist() if len(wrong) <= max(ok.sum(), 3) else []
        return Fit(int(ok.sum()), frozenset(traits), tuple(map(misfit_at, kept)))

    def is_likely(pattern: re.Pattern[str]) -> bool:
        matches = sum(
            bool(pattern.match(cell.lstrip("0") or "0" if codes else cell)) for cell in sample
        )
        return 0 < len(sample) <= 2 * matches or (matches > 0 and count <= _SAMPLE_CELLS)

    fits = _date_format_fit(cells, date_format)
    for mark in DECIMALS:
        if mark == "." and clean is not None:
            fits[mark] = Fit(count, frozenset(number_cells.number_traits(cells, clean)))
        elif codes or is_likely(number_cells.LOOKS_LIKE[mark]):
            plain = number_cells.plain_numbers(cells, mark, codes=codes)
            traits = number_cells.number_traits(plain)
            for trait, pattern in (("comma", ","), ("point", r"\."), ("spaced", r"\d[^\d.,eE]\d")):
                if pc.any(
                    pc.match_substring_regex(cells.filter(plain.is_valid()), pattern)
                ).as_py():
                    traits.add(trait)
            fits[mark] = fit_of(np.asarray(plain.is_valid()), traits)
    if is_likely(_TRUTH):
        fits[BOOL] = fit_of(
            np.asarray(number_cells.truth_values(cells, any_word=False).is_valid()), set()
        )
    for order, shape in date_cells.ORDERS.items():
        if any(map(shape.match, sample)):
            parsed = date_cells.parse_dates(cells, order)
            fits[order] = fit_of(parsed.ok, parsed.traits())
    for name, shape in ((SHORT_DATES, _SHORT_DATE), (AMOUNTS, _AMOUNT)):
        if any(map(shape.match, sample)):
            fits[name] = Fit(pc.sum(pc.match_substring_regex(cells, shape.pattern)).as_py())
    return fits, spelled


def _date_format_fit(cells: pa.Array, date_format: str | None) -> dict[str, Fit]:
    """The fit of the spec's `date_format`, by that format. Empty if no sampled cell fits it."""
    if date_format is None:
        return {}
    if not date_cells.parse_dates(cells.drop_null()[:_SAMPLE_CELLS], date_format).ok.any():
        return {}
    parsed = date_cells.parse_dates(cells, date_format)
    return {date_format: Fit(int(parsed.ok.sum()), frozenset(parsed.traits()))}
