"""The functions that an expression can call, on Arrow values and literals."""

import functools
from collections.abc import Callable
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from shardmill.schemas.convert.date_cells import TICKS_PER_SECOND
from shardmill.schemas.language.operands import (
    alike,
    as_float64,
    type_of,
    unified,
    widened,
    without_nan,
)

DAY_SECONDS = 86_400
LISTED = (
    "abs, floor, len, log, lower, sqrt and upper of one value; coalesce, max and min of several; "
    "where(condition, a, b); days_between(start, end); and contains, startswith, endswith and "
    "matches(x, 'text')"
)


def absolute(value: Any) -> Any:
    return pc.abs_checked(widened(value))


def length(text: Any) -> Any:
    return pc.binary_length(text) if type_of(text) == pa.large_binary() else pc.utf8_length(text)


def log(value: Any) -> Any:
    """The natural logarithm, as float32, since libraries differ in the last digit of a float64."""
    return without_nan(pc.ln(as_float64(value, "log"))).cast(pa.float32())


def sqrt(value: Any) -> Any:
    return without_nan(pc.sqrt(as_float64(value, "sqrt")))


def floor(value: Any) -> Any:
    if pa.types.is_integer(type_ := type_of(value)):
        return value
    return pc.floor(value if pa.types.is_floating(type_) else as_float64(value, "floor"))


def where(condition: Any, a: Any, b: Any) -> Any:
    """`a` where the condition is true, else `b`. As in SQL's CASE, an unknown one gives `b`."""
    return pc.if_else(pc.fill_null(condition, False), *unified(a, b))


def coalesce(*values: Any) -> Any:
    return pc.coalesce(*_unified_arguments(values))


def least(*values: Any) -> Any:
    return functools.reduce(
        lambda a, b: pc.if_else(pc.less(b, a), b, a), _unified_arguments(values)
    )


def greatest(*values: Any) -> Any:
    return functools.reduce(
        lambda a, b: pc.if_else(pc.greater(b, a), b, a), _unified_arguments(values)
    )


def days_between(start: Any, end: Any) -> Any:
    """The number of days from `start` to `end`.

    It is an integer for two dates. With a timestamp it is a float that counts days of 24 hours.
    """
    start, end = alike(start, end)
    for type_ in map(type_of, (start, end)):
        if not (pa.types.is_date(type_) or pa.types.is_timestamp(type_)):
            raise ValueError(f"`days_between` takes dates and timestamps, not {type_}")
    span = pc.subtract_checked(end, start)
    ticks, per_day = span.cast(pa.int64()), DAY_SECONDS * TICKS_PER_SECOND[span.type.unit]
    if pa.types.is_date(start.type) and pa.types.is_date(end.type):
        return pc.divide(ticks, per_day)
    return pc.divide(as_float64(ticks), float(per_day))


def _unified_arguments(values: tuple[Any, ...]) -> list[Any]:
    """The arguments in one common type. Raises ValueError if one is the literal `missing`."""
    if any(value is None for value in values):
        raise ValueError("only `where` takes `missing`. Put a feature of that name in backticks")
    return unified(*values)


OF_ONE: dict[str, Callable[..., Any]] = {
    "abs": absolute, "floor": floor, "len": length, "log": log, "lower": pc.utf8_lower,
    "sqrt": sqrt, "upper": pc.utf8_upper,
}  # fmt: skip
OF_MANY: dict[str, Callable[..., Any]] = {"coalesce": coalesce, "min": least, "max": greatest}
OF_TEXT: dict[str, Callable[..., Any]] = {
    "contains": pc.match_substring, "startswith": pc.starts_with, "endswith": pc.ends_with,
    "matches": pc.match_substring_regex,
}  # fmt: skip
