"""Brings the values in an expression to types on which Arrow computes what Python would.

A value is an Arrow array or scalar, or a literal that is typed by what stands beside it.
"""

import ast
from collections.abc import Callable
from decimal import Decimal
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from shardmill.schemas.convert.fills import physical_values
from shardmill.schemas.dtypes import DType, from_arrow
from shardmill.schemas.errors import quoted

# Arrow mixes int64 and uint64 as int64. This holds every value of both.
_ANY_WHOLE = pa.decimal256(20, 0)
ARITHMETIC: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: pc.add_checked,
    ast.Sub: pc.subtract_checked,
    ast.Mult: pc.multiply_checked,
    ast.Div: lambda a, b: pc.divide(as_float64(a), as_float64(b)),
    ast.Mod: lambda a, b: _remainder(a, b),
}
_COMPARISONS = {
    ast.Eq: pc.equal, ast.NotEq: pc.not_equal, ast.Lt: pc.less, ast.LtE: pc.less_equal,
    ast.Gt: pc.greater, ast.GtE: pc.greater_equal,
}  # fmt: skip


def compare(left: Any, operator: ast.cmpop, right: Any) -> Any:
    return _COMPARISONS[type(operator)](*alike(left, right))


def alike(left: Any, right: Any) -> tuple[Any, Any]:
    """Brings the two sides of a comparison to types that Arrow can compare."""
    if left is None or right is None:
        raise ValueError("nothing equals a missing value. Write `NAME is missing`")
    left, right = _literal(left, right), _literal(right, left)
    if hasattr(left, "type") and left.type == getattr(right, "type", None):
        return left, right
    return _mixable(_beyond_int64(left), _beyond_int64(right))


def calculate(left: Any, operator: ast.operator, right: Any) -> Any:
    """Applies an arithmetic operator. The result is unknown where it is not a number."""
    left, right = calculable(left, right)
    number = ARITHMETIC[type(operator)](left, right)
    if pa.types.is_floating(number.type):
        return without_nan(number)
    if pa.types.is_decimal(number.type) and all(map(_is_whole, map(type_of, (left, right)))):
        # Each operation adds digits to a decimal type, of which Arrow allows only so many.
        try:
            return number.cast(_ANY_WHOLE)
        except pa.ArrowInvalid:
            raise ValueError("a result has over 20 digits. Use floats, such as 2.0") from None
    return number


def calculable(left: Any, right: Any) -> tuple[Any, Any]:
    """Brings the operands of an arithmetic operator to types that Arrow can combine."""
    return _mixable(widened(left), widened(right))


def unified(*values: Any) -> list[Any]:
    """Casts values to one type that holds them all.

    A literal takes the type of the first value that has a type, if it fits that.
    """
    values = tuple(map(widened, values))
    typed = [value for value in values if hasattr(value, "type")]
    values = tuple(_literal(v, typed[0]) if typed and v is not None else v for v in values)
    types = list(dict.fromkeys(type_of(value) for value in values if value is not None))
    if not types:
        raise ValueError("give a value that isn't missing")
    if types[1:] and all(map(_is_number, types)):
        type_ = _ANY_WHOLE if all(map(_is_whole, types)) else pa.float64()
    else:
        type_ = pc.coalesce(*(pa.nulls(1, own) for own in types)).type
    type_ = pa.large_string() if type_ == pa.string() else type_
    values = tuple(value if hasattr(value, "type") else pa.scalar(value) for value in values)
    return [pc.cast(value, type_, safe=type_ != pa.float64()) for value in values]


def without_nan(number: Any) -> Any:
    return pc.if_else(pc.is_nan(number), None, number)


def negated(value: Any) -> Any:
    return -value if isinstance(value, int | float) else pc.negate_checked(widened(value))


def type_of(value: Any) -> pa.DataType:
    return value.type if hasattr(value, "type") else pa.scalar(value).type


def _is_whole(type_: pa.DataType) -> bool:
    return bool(pa.types.is_integer(type_) or type_ == _ANY_WHOLE)


def _mixable(left: Any, right: Any) -> tuple[Any, Any]:
    """Casts whole numbers beside floats, which Arrow refuses to mix if digits would be lost."""
    types = [type_of(left), type_of(right)]
    if not (any(map(pa.types.is_floating, types)) and any(map(_is_whole, types))):
        return left, right
    if isinstance(left, int) or isinstance(right, int):
        to = next(filter(pa.types.is_floating, types))
        return pc.cast(left, to, safe=False), pc.cast(right, to, safe=False)
    return as_float64(left), as_float64(right)


def _is_number(type_: pa.DataType) -> bool:
    return bool(_is_whole(type_) or pa.types.is_floating(type_) or pa.types.is_decimal(type_))


def as_float64(value: Any, operation: str = "/") -> Any:
    if not _is_number(type_ := type_of(value)):
        raise ValueError(f"`{operation}` can't take {type_}")
    return pc.cast(value, pa.float64(), safe=False)


def _literal(value: Any, beside: Any) -> Any:
    """A literal in the type of what it is compared with, so that a float32 0.1 equals 0.1."""
    dtype: DType | None = from_arrow(beside.type) if hasattr(beside, "type") else None
    if hasattr(value, "type") or dtype is None or dtype.family in ("string", "bytes"):
        return value
    if isinstance(value, str) == dtype.is_temporal:
        converted = physical_values([value], dtype)
        if not converted.null_count:
            return dtype.to_logical(converted)[0]
    if isinstance(value, str):
        advice = "Write it as '2020-01-31'" if dtype.is_temporal else "Only text goes in quotes"
        raise ValueError(f"{quoted(value)} is not a value of {dtype}. {advice}")
    return value


def _beyond_int64(value: Any) -> Any:
    """Converts an integer that int64 may not hold to `_ANY_WHOLE`. Other values pass through."""
    if isinstance(value, int) and not -(2**63) <= value < 2**63:
        if abs(value) >= 10**_ANY_WHOLE.precision:
            raise ValueError(f"{quoted(value)} has over 20 digits. Write it as a float, like 1e30")
        return pa.scalar(Decimal(value), _ANY_WHOLE)
    return value.cast(_ANY_WHOLE) if getattr(value, "type", None) == pa.uint64() else value


def widened(value: Any) -> Any:
    """Small integers as int64, so that arithmetic on them doesn't overflow."""
    is_small = (
        hasattr(value, "type") and pa.types.is_integer(value.type) and value.type.bit_width < 64
    )
    return value.cast(pa.int64()) if is_small else _beyond_int64(value)


def _remainder(left: Any, right: Any) -> Any:
    """`%` with the divisor's sign, as in Python. It is unknown where the divisor is 0."""
    right = pc.if_else(pc.equal(right, 0), None, right)
    quotient = pc.divide_checked(left, right)
    quotient = quotient if pa.types.is_integer(quotient.type) else pc.trunc(quotient)
    rest = pc.subtract(left, pc.multiply(quotient, right))
    differs = pc.and_(pc.not_equal(rest, 0), pc.not_equal(pc.less(rest, 0), pc.less(right, 0)))
    return pc.if_else(differs, pc.add(rest, right), rest)
