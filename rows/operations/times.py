"""Times as plain numbers, for the operations that order rows by them."""

from fractions import Fraction
from typing import Any, Literal

import numpy as np
import pyarrow as pa

from shardmill.schemas.columns.parts import contiguous
from shardmill.schemas.convert.date_cells import TICKS_PER_SECOND
from shardmill.schemas.dtypes import DType
from shardmill.schemas.errors import UsageError, quoted
from shardmill.schemas.features import Feature
from shardmill.schemas.spec.operations import STEP

# The column with each row's `times_of`.
TIME = "\0time"
LEAST, MOST = -(1 << 63), (1 << 63) - 1
_YEAR_1980, _YEAR_2100 = 315_532_800, 4_102_444_800
_MILLISECONDS = {"ms": 1, "s": 1000, "m": 60_000, "h": 3_600_000, "d": 86_400_000, "w": 604_800_000}


def times_of(column: pa.Array | pa.ChunkedArray, dtype: DType) -> np.ndarray:
    """A column of times as int64 or float64 numbers, with 0 for a missing one."""
    times: np.ndarray = dtype.to_values(contiguous(column))
    return times.astype(np.float64 if dtype.family == "float" else np.int64, copy=False)


def are_known(column: pa.Array | pa.ChunkedArray, dtype: DType) -> np.ndarray:
    """Which values are neither missing nor NaN."""
    known = np.asarray(contiguous(column).is_valid())
    return known & ~np.isnan(times_of(column, dtype)) if dtype.family == "float" else known


def epoch_dtype(numbers: np.ndarray) -> str | None:
    """The dtype as which plain numbers would mostly be times from 1980 to 2100, if there is one."""
    numbers = numbers[numbers != 0]
    middle = float(np.median(numbers)) if len(numbers) else 0
    units = {f"timestamp[{unit}]": ticks for unit, ticks in TICKS_PER_SECOND.items()}
    for name, ticks in (units | {"date": 1000 / _MILLISECONDS["d"]}).items():
        if _YEAR_1980 <= middle / ticks < _YEAR_2100:
            return name
    return "date with the `date_format` %Y%m%d" if 1980_01_01 <= middle < 2100_01_01 else None


def ticks_a_second(dtype: DType) -> Fraction:
    """How many of a dtype's units make a second. It is 1 for a plain number."""
    if dtype.family == "date":
        return Fraction(1000, _MILLISECONDS["d"])
    return Fraction(TICKS_PER_SECOND[dtype.logical.unit] if dtype.is_temporal else 1)


def ticks_in(span: str | float, time: Feature, key: str, where: str) -> Fraction:
    """The span that the spec gives under `key`, in the unit of `time`."""
    if span and isinstance(span, str) != time.dtype.is_temporal:
        wanted = "a time such as 15m or 1d" if time.dtype.is_temporal else "a number"
        raise UsageError(
            f"{where}: {quoted(time.name)} is {time.dtype}, so `{key}` must be {wanted}."
        )
    if isinstance(span, str) and (match := STEP.fullmatch(span)):
        return int(match[1]) * Fraction(_MILLISECONDS[match[2]], 1000) * ticks_a_second(time.dtype)
    return Fraction(span)


def earlier(times: Any, ticks: float) -> Any:
    """`times - ticks`. Whole numbers stop at the least int64, and don't wrap around."""
    if isinstance(ticks, float):
        return times - ticks
    ticks = min(ticks, MOST)
    return np.maximum(times, LEAST + ticks) - ticks


def in_unit_of(times: np.ndarray, own: DType, other: DType) -> np.ndarray:
    """For each of the times, the latest of the `other` dtype that is not after it."""
    if other.family == "float":
        return times.astype(np.float64)
    if own.family == "float":
        return np.floor(times).clip(LEAST, np.nextafter(2.0**63, 0)).astype(np.int64)
    factor = ticks_a_second(other) / ticks_a_second(own)
    if factor <= 1:
        return times // factor.denominator
    limit = MOST // factor.numerator
    return np.where(times > limit, MOST, times.clip(-limit, limit) * factor.numerator)


def places_among(
    groups: np.ndarray,
    times: np.ndarray,
    at_groups: np.ndarray,
    at_times: np.ndarray,
    side: Literal["left", "right"] = "left",
) -> np.ndarray:
    """`np.searchsorted` for pairs, among rows that are sorted by their groups and then times."""
    first, last = int(groups[0]) - 1, int(groups[-1]) + 1
    low, high = times.min().item() - 1, times.max().item() + 1
    if isinstance(low, int) and max(-low, high, (high - low + 1) * (last - first + 1)) < MOST:
        times, at_times, span = times - low, at_times.clip(low, high) - low, high - low + 1
    else:
        distinct, times = np.unique(times, return_inverse=True)
        at_times, span, side = distinct.searchsorted(at_times, side), len(distinct) + 1, "left"
    pairs = (groups.astype(np.int64) - first) * span + times
    wanted = (at_groups.astype(np.int64).clip(first, last) - first) * span + at_times
    return np.asarray(pairs.searchsorted(wanted, side))
