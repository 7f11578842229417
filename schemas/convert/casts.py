"""Changes the dtype of single values, and says which of them don't fit."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.schemas.columns.parts import validity
from shardmill.schemas.convert import number_cells
from shardmill.schemas.convert.date_cells import TICKS_PER_SECOND, parse_dates
from shardmill.schemas.dtypes import FLOAT64, INT64, STRING, DType


@dataclass(frozen=True)
class CellRules:
    """How a source spells one feature's values.

    Attributes:
      missing: The values that mean "missing"; None for the default spellings.
      dates: One of `date_cells.ORDERS`, or a strptime format.
      encoding: Whether bytes that hold a tensor are `raw` or a serialized `tensor`; None to detect.
      strip_spaces: Text loses the spaces around it. A source's parser has done this already.
      ends_empty, lengths_vary: Of lists: whether some end in empty text, and whether their lengths
        differ. They say what a request's padding could be mistaken for.
    """

    missing: tuple[bool | int | float | str, ...] | None = None
    decimal: str = "."
    dates: str = "year-first"
    encoding: str | None = None
    strip_spaces: bool = False
    ends_empty: bool = False
    lengths_vary: bool = False


def without_missing(array: pa.Array, dtype: DType, rules: CellRules) -> pa.Array:
    """A physical array with null for each value that the rules name as missing."""
    if not rules.missing:
        return array
    if dtype.family == "string":
        return number_cells.without_missing(array, rules.missing)
    if dtype.family == "bytes":
        words = pa.array(
            [word.encode() for word in number_cells.missing_words(rules.missing)], array.type
        )
        return number_cells.without(array, pc.is_in(array, words))
    if dtype.family not in ("int", "float"):
        return array
    values = dtype.to_values(array)
    named = np.zeros(len(values), bool)
    with np.errstate(over="ignore"):
        for number in number_cells.missing_numbers(rules.missing):
            named |= values == number
    return number_cells.without(array, pa.array(named))


def cast(
    array: pa.Array, have: DType, want: DType, rules: CellRules
) -> tuple[pa.Array, np.ndarray]:
    """Converts a physical array to another dtype, and also returns the positions that didn't fit.

    The result is null at those positions.

    Floats are rounded to a narrower float, since only a spec asks for that. Nothing else may
    change in value.
    """
    if rules.strip_spaces and have.family == "string":
        array = pc.utf8_trim(array, " ")
    elif rules.strip_spaces and have.family == "bytes":
        array = pc.replace_substring_regex(array, "^ +| +$", "")
    array = without_missing(array, have, rules)
    if have == want:
        return array, np.empty(0, np.int64)
    if have.family == "bytes" and want.family != "string":
        text, undecodable = cast(array, have, STRING, CellRules())
        result, misfits = cast(text, STRING, want, rules)
        return result, np.union1d(undecodable, misfits)
    if have.family == "string" and want.family != "bytes":
        clean = None
        if want.family in ("int", "float"):
            clean = number_cells.clean_numbers(array, rules.decimal, codes=True)
        if clean is None and rules.missing is None:
            array = number_cells.without_default_missing(array)
        result = _from_text(array, want, rules, clean)
    elif have.family == "float" and want.family not in ("float", "complex"):
        array = number_cells.without(array, pa.array(np.isnan(have.to_values(array))))
        result = _convert(array, have, want)
    else:
        result = _convert(array, have, want)
    if result.null_count == array.null_count:
        return result, np.empty(0, np.int64)
    return result, np.flatnonzero(np.asarray(pc.and_(array.is_valid(), result.is_null())))


def _from_text(cells: pa.Array, want: DType, rules: CellRules, clean: pa.Array | None) -> pa.Array:
    """Parses text cells as `want`, with null for each cell that doesn't fit.

    `clean` is what `number_cells.clean_numbers` gave for the cells, if its fast path applied.
    """
    if want.family == "bool":
        return number_cells.truth_values(cells, any_word=True)
    if want.family in ("date", "timestamp"):
        return _dates(cells, want, rules)
    if want.family == "time":
        stamped = pc.replace_substring_regex(cells, "^", "1970-01-01 ", max_replacements=1)
        return _dates(stamped, want, CellRules())
    if want.family == "complex":
        return _convert_or_null(cells, want, lambda some: _complex_numbers(some, want))
    if clean is not None and clean.type == pa.int64():
        return _convert(clean, INT64, want)
    plain = cells
    if clean is None:
        plain = number_cells.plain_numbers(cells, rules.decimal, codes=True)
    if want.family == "decimal":
        return _convert_or_null(plain, want, want.to_physical)
    if want.family != "float":
        # Whole numbers never pass through a float, which would round the large ones.
        digits = pc.replace_substring_regex(plain, r"\.0*$", "")
        scaled = pc.match_substring(digits, "e", ignore_case=True)
        small = number_cells.without(digits, pc.invert(scaled)).cast(pa.float64())
        small = number_cells.without(small, pc.greater(pc.abs(small), 2.0**53))
        whole = number_cells.without(digits, scaled)
        exact = _convert_or_null(whole, want, lambda some: some.cast(want.physical))
        return pc.coalesce(exact, _convert(small, FLOAT64, INT64 if want.is_temporal else want))
    numbers = plain.cast(pa.float64()) if clean is None else clean
    if pc.any(infinite := pc.is_inf(numbers)).as_py():
        spelled = pc.match_substring(plain, "n", ignore_case=True)
        numbers = number_cells.without(numbers, pc.and_not(infinite, spelled))
    return _convert(numbers, FLOAT64, want)


def _dates(cells: pa.Array, want: DType, rules: CellRules) -> pa.Array:
    """Parses text cells as dates, times or timestamps, with null for each that doesn't fit."""
    parsed = parse_dates(cells, rules.dates)
    if want.family == "date":
        days, rest = np.divmod(parsed.seconds, 86_400)
        return want.to_array(days, parsed.ok & (rest == 0) & (parsed.nanos == 0))
    seconds, ok = parsed.seconds, parsed.ok
    if want.family == "timestamp" and want.logical.tz not in (None, "UTC"):
        # A cell without a zone is wall-clock time in the declared one. A time that the clocks
        # skipped or passed twice doesn't fit.
        local = pa.array(seconds, pa.timestamp("s"))
        early, late = (
            np.asarray(
                pc.assume_timezone(local, want.logical.tz, ambiguous=w, nonexistent=w).cast("int64")
            )
            for w in ("earliest", "latest")
        )
        seconds, ok = (
            np.where(parsed.zoned, seconds, early),
            ok & (parsed.zoned | (early == late)),
        )
    per_second = TICKS_PER_SECOND[want.logical.unit]
    ticks, rest = np.divmod(parsed.nanos, 10**9 // per_second)
    ok = ok & (rest == 0) & (np.abs(seconds) < (2**63 - 1) // per_second)
    result = want.to_array(seconds * per_second + ticks, ok)
    if want.family == "timestamp" and not ok.all():
        # Whole numbers count the declared unit from 1970.
        counts = number_cells.without(cells, pc.invert(pc.match_substring_regex(cells, r"^-?\d+$")))
        result = pc.coalesce(
            result, _convert_or_null(counts, want, lambda some: some.cast(pa.int64()))
        )
    return result


def _convert(array: pa.Array, have: DType, want: DType) -> pa.Array:
    """Converts an array that isn't parsed as text. A value that doesn't fit becomes null."""
    if have == want:
        return array
    numeric = ("bool", "int", "float", "complex")
    counts = "int" in (have.family, want.family) and (have.is_temporal or want.is_temporal)
    if counts or (have.family in numeric and want.family in numeric):
        return _convert_numbers(array, have, want)
    if have.name in ("float16", "bfloat16"):
        array, have = _convert_numbers(array, have, FLOAT64), FLOAT64
    if "complex" in (have.family, want.family):
        return pa.nulls(len(array), want.physical)
    logical = have.to_logical(array)
    if have.family == want.family == "timestamp" and want.logical.tz and not have.logical.tz:
        # As in text, a value without a zone is wall-clock time in the declared one.
        zoned = functools.partial(pc.assume_timezone, timezone=want.logical.tz)
        return _convert_or_null(logical, want, lambda some: want.to_physical(zoned(some)))
    if have.family == "decimal" and want.family == "float":
        return _convert(logical.cast(pa.string()).cast(pa.float64()), FLOAT64, want)
    if want.family in ("decimal", "bytes"):
        logical = logical.cast(pa.large_string())
    result = _convert_or_null(logical, want, want.to_physical)
    if have.family == "timestamp" and want.family == "date":
        midnight = pc.equal(pc.floor_temporal(logical, unit="day"), logical)
        result = number_cells.without(result, pc.invert(midnight))
    return result


def _convert_numbers(array: pa.Array, have: DType, want: DType) -> pa.Array:
    values = have.to_values(array)
    ok = np.ones(len(values), bool)
    if have.family == "complex" and want.family != "complex":
        values, ok = values.real, values.imag == 0
    if have.name == "bfloat16":
        values = values.astype(np.float32)
    with np.errstate(over="ignore", invalid="ignore"):
        result = values.astype(want.numpy)
        if want.family in ("float", "complex"):
            ok &= np.isfinite(result) | ~np.isfinite(values)
            if have.family == "int" and want == FLOAT64:
                ok &= (result.astype(values.dtype) == values) & (result < _limit(values.dtype))
        else:
            ok &= result == values
            if values.dtype.kind == "f" and want.family != "bool":
                ok &= values.astype(np.float64) < _limit(want.numpy)
    if (valid := validity(array)) is not None:
        ok &= valid
    return want.to_array(result, None if ok.all() else ok)


def _limit(dtype: np.dtype[Any]) -> float:
    """The maximum of an integer dtype plus one. Unlike the maximum, a float holds it exactly."""
    return float(np.iinfo(dtype).max + 1)


def _complex_numbers(cells: pa.Array, want: DType) -> pa.Array:
    values = np.array([complex(cell) for cell in cells.fill_null("0").to_pylist()], want.numpy)
    return want.to_array(values, validity(cells))


def _convert_or_null(
    array: pa.Array, want: DType, convert: Callable[[pa.Array], pa.Array]
) -> pa.Array:
    """Applies `convert`, with null for each value that it fails on.

    Arrow's casts fail for a whole array, so the array is halved until those values are found.
    """
    try:
        return convert(array)
    except pa.ArrowNotImplementedError:
        return pa.nulls(len(array), want.physical)
    except ValueError:
        if len(array) <= 1:
            return pa.nulls(len(array), want.physical)
        half = len(array) // 2
        return pa.concat_arrays(
            [_convert_or_null(part, want, convert) for part in (array[:half], array[half:])]
        )
