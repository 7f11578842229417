"""Values of an expression in a plan, and arithmetic on them that notices overflow."""

import ast
import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa

from shardmill.graphs.values import Tensor
from shardmill.schemas.convert.date_cells import TICKS_PER_SECOND
from shardmill.schemas.dtypes import BOOL, BYTES, FLOAT32, FLOAT64, INT64, DType
from shardmill.schemas.language.functions import DAY_SECONDS
from shardmill.transforms.step import repeated

LEAST = -(1 << 63)
_EXACT_IN_FLOAT64 = (1 << 53) - 1
_OPERATORS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul,
    ast.Div: operator.truediv,
}  # fmt: skip


@dataclass(frozen=True)
class Operand:
    """One value for each row. Whole numbers, decimals and times are int64 counts of their unit.

    Attributes:
      type: The Arrow type that `filter` has for it.
      valid: Which rows have a value; None if all must.
      overflows: The rows in which it, or anything that it is made from, has overflowed.
    """

    values: Tensor
    type: pa.DataType
    valid: Tensor | None = None
    overflows: Tensor | None = None

    @property
    def present(self) -> Tensor:
        return repeated(True, BOOL, self.values) if self.valid is None else self.valid

    def missing_where(self, rows: Tensor) -> "Operand":
        return replace(self, valid=joined(operator.and_, self.valid, ~rows))

    def overflowing(self, rows: Tensor) -> "Operand":
        rows = joined(operator.and_, rows, self.valid)
        return replace(self, overflows=joined(operator.or_, self.overflows, rows))

    def without_nan(self) -> "Operand":
        """A copy in which NaN is a missing value.

        Its `where` also keeps TensorFlow from regrouping sums, which would round differently.
        """
        g = self.values.builder
        is_nan = g.is_nan(self.values)
        values = g.where(is_nan, 0, self.values)
        return replace(self, values=values).missing_where(is_nan)


def joined(join: Callable[[Tensor, Tensor], Tensor], *masks: Tensor | None) -> Tensor | None:
    """Combines the masks that aren't None with `join`. Returns None if all are None."""
    total = None
    for mask in (mask for mask in masks if mask is not None):
        total = mask if total is None else join(total, mask)
    return total


def made_from(values: Tensor, type_: pa.DataType, *given: Operand) -> Operand:
    """An operand computed from `given`. It is missing, or has overflowed, where any of them has."""
    valid = joined(operator.and_, *(operand.valid for operand in given))
    return Operand(values, type_, valid, joined(operator.or_, *(o.overflows for o in given)))


def held_as(type_: pa.DataType) -> DType:
    """The dtype in which an `Operand` holds values of this Arrow type."""
    plain = {pa.bool_(): BOOL, pa.float32(): FLOAT32, pa.float64(): FLOAT64}
    return BYTES if is_text(type_) else plain.get(type_, INT64)


def is_text(type_: pa.DataType) -> bool:
    return type_ in (pa.string(), pa.large_string(), pa.large_binary())


def unit_of(type_: pa.DataType) -> int:
    """How many int64 counts make one day of a time type, or the number 1 of any other type."""
    if hasattr(type_, "unit"):
        return DAY_SECONDS * TICKS_PER_SECOND[type_.unit]
    return int(10 ** getattr(type_, "scale", 0))


def converted(operand: Operand, type_: pa.DataType) -> Operand:
    """Converts an operand to a float, or to a type whose unit is at least as fine."""
    g, values = operand.values.builder, operand.values
    if pa.types.is_floating(type_):
        if scale := getattr(operand.type, "scale", 0):
            values = _decimal_as_float(values, scale)
        return replace(operand, values=g.cast(values, held_as(type_)), type=type_)
    if (factor := unit_of(type_) // unit_of(operand.type)) > 1:
        if factor >= -LEAST:
            raise ValueError("a decimal has over 18 places, which only `filter` takes. Use floats")
        factors = Operand(repeated(factor, INT64, values), pa.int64())
        return _with_overflow_check(operand, ast.Mult(), factors, type_)
    return replace(operand, type=type_)


def _decimal_as_float(values: Tensor, scale: int) -> Tensor:
    """Converts unscaled decimals to float64, with exactly the rounding that Arrow has."""
    g = values.builder
    unit, size = repeated(float(f"1e{-scale}"), FLOAT64, values), abs(values)
    near = g.cast(size, FLOAT64) * unit
    if 0 < scale < 19:
        whole, rest = (g.cast(v, FLOAT64) for v in (size // 10**scale, size % 10**scale))
        near = g.where(size <= _EXACT_IN_FLOAT64, near, whole + rest * unit)
    return g.where(values < 0, -near, near)


def calculated(left: Operand, sign: ast.operator, right: Operand, type_: pa.DataType) -> Operand:
    """Applies an arithmetic operator to two operands. The result has the type `type_`."""
    if pa.types.is_time(type_) or (isinstance(sign, ast.Mod) and pa.types.is_decimal(type_)):
        raise ValueError(f"only `filter` can work out this {type_}. Declare a float or a duration")
    is_float = pa.types.is_floating(type_)
    if is_float or isinstance(sign, ast.Add | ast.Sub):
        left, right = converted(left, type_), converted(right, type_)
    if isinstance(sign, ast.Mod):
        return _remainder(left, right.missing_where(right.values == 0), type_)
    if not is_float:
        return _with_overflow_check(left, sign, right, type_)
    values = _OPERATORS[type(sign)](left.values, right.values)
    return made_from(values, type_, left, right).without_nan()


def _with_overflow_check(
    left: Operand, sign: ast.operator, right: Operand, type_: pa.DataType
) -> Operand:
    """Adds, subtracts or multiplies int64 counts, and marks the rows that overflow."""
    g, a, b = left.values.builder, left.values, right.values
    result = _OPERATORS[type(sign)](a, b)
    if isinstance(sign, ast.Mult):
        undone = result // g.where((a == 0) | (a == -1), 1, a)
        wrong = g.where(a == -1, b == LEAST, (a != 0) & (undone != b))
    else:
        is_alike = (a < 0) == (b < 0)
        wrong = (is_alike if isinstance(sign, ast.Add) else ~is_alike) & ((result < 0) != (a < 0))
    return made_from(result, type_, left, right).overflowing(wrong)


def _remainder(left: Operand, right: Operand, type_: pa.DataType) -> Operand:
    g, a, b = left.values.builder, left.values, right.values
    if not pa.types.is_floating(type_):
        rest = a % g.where((b == 0) | (b == -1), 1, b)
        return made_from(rest, type_, left, right).overflowing((a == LEAST) & (b == -1))
    quotient = a / b
    rest = a - g.where(quotient < 0, g.ceil(quotient), g.floor(quotient)) * b
    rest = g.where((rest != 0) & ((rest < 0) != (b < 0)), rest + b, rest)
    return made_from(rest, type_, left, right).without_nan()
