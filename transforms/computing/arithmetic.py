"""Values of an expression in a graph, and arithmetic on them that notices overflow."""

import ast
import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa

from shardmill.graphs.tensorflow_import import tensorflow
from shardmill.graphs.values import Tensor
from shardmill.schemas.convert.date_cells import TICKS_PER_SECOND
from shardmill.schemas.language.functions import DAY_SECONDS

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
        tf = tensorflow()
        return tf.ones(tf.shape(self.values), tf.bool) if self.valid is None else self.valid

    def missing_where(self, rows: Tensor) -> "Operand":
        return replace(self, valid=joined(operator.and_, self.valid, ~rows))

    def overflowing(self, rows: Tensor) -> "Operand":
        rows = joined(operator.and_, rows, self.valid)
        return replace(self, overflows=joined(operator.or_, self.overflows, rows))

    def without_nan(self) -> "Operand":
        """A copy in which NaN is a missing value.

        Its `tf.where` also keeps TensorFlow from regrouping sums, which would round differently.
        """
        tf = tensorflow()
        is_nan = tf.math.is_nan(self.values)
        values = tf.where(is_nan, tf.zeros_like(self.values), self.values)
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


def repeated(value: Any, dtype: Any, like: Tensor) -> Tensor:
    """A constant, repeated for each row of `like`.

    With a scalar constant, TensorFlow would turn `x / 3` into `x * (1 / 3)`, which rounds
    differently.
    """
    tf = tensorflow()
    return tf.tile(tf.constant([value], dtype), [tf.size(like)])


def held_as(type_: pa.DataType) -> Any:
    """The TensorFlow dtype in which an `Operand` holds values of this Arrow type."""
    tf = tensorflow()
    plain = {pa.bool_(): tf.bool, pa.float32(): tf.float32, pa.float64(): tf.float64}
    return tf.string if is_text(type_) else plain.get(type_, tf.int64)


def is_text(type_: pa.DataType) -> bool:
    return type_ in (pa.string(), pa.large_string(), pa.large_binary())


def unit_of(type_: pa.DataType) -> int:
    """How many int64 counts make one day of a time type, or the number 1 of any other type."""
    if hasattr(type_, "unit"):
        return DAY_SECONDS * TICKS_PER_SECOND[type_.unit]
    return int(10 ** getattr(type_, "scale", 0))


def converted(operand: Operand, type_: pa.DataType) -> Operand:
    """Converts an operand to a float, or to a type whose unit is at least as fine."""
    tf, values = tensorflow(), operand.values
    if pa.types.is_floating(type_):
        if scale := getattr(operand.type, "scale", 0):
            values = _decimal_as_float(values, scale)
        return replace(operand, values=tf.cast(values, held_as(type_)), type=type_)
    if (factor := unit_of(type_) // unit_of(operand.type)) > 1:
        if factor >= -LEAST:
            raise ValueError("a decimal has over 18 places, which only `filter` takes. Use floats")
        factors = Operand(repeated(factor, tf.int64, values), pa.int64())
        return _with_overflow_check(operand, ast.Mult(), factors, type_)
    return replace(operand, type=type_)


def _decimal_as_float(values: Tensor, scale: int) -> Tensor:
    """Converts unscaled decimals to float64, with exactly the rounding that Arrow has."""
    tf = tensorflow()
    unit, size = repeated(float(f"1e{-scale}"), tf.float64, values), tf.abs(values)
    near = tf.cast(size, tf.float64) * unit
    if 0 < scale < 19:
        whole, rest = (tf.cast(v, tf.float64) for v in (size // 10**scale, size % 10**scale))
        near = tf.where(size <= _EXACT_IN_FLOAT64, near, whole + rest * unit)
    return tf.where(values < 0, -near, near)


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
    tf, a, b = tensorflow(), left.values, right.values
    result = _OPERATORS[type(sign)](a, b)
    if isinstance(sign, ast.Mult):
        undone = tf.truncatediv(result, tf.where((a == 0) | (a == -1), tf.ones_like(a), a))
        wrong = tf.where(a == -1, b == LEAST, (a != 0) & (undone != b))
    else:
        is_alike = (a < 0) == (b < 0)
        wrong = (is_alike if isinstance(sign, ast.Add) else ~is_alike) & ((result < 0) != (a < 0))
    return made_from(result, type_, left, right).overflowing(wrong)


def _remainder(left: Operand, right: Operand, type_: pa.DataType) -> Operand:
    tf, a, b = tensorflow(), left.values, right.values
    if not pa.types.is_floating(type_):
        rest = a % tf.where((b == 0) | (b == -1), tf.ones_like(b), b)
        return made_from(rest, type_, left, right).overflowing((a == LEAST) & (b == -1))
    quotient = a / b
    rest = a - tf.where(quotient < 0, tf.math.ceil(quotient), tf.floor(quotient)) * b
    rest = tf.where((rest != 0) & ((rest < 0) != (b < 0)), rest + b, rest)
    return made_from(rest, type_, left, right).without_nan()
