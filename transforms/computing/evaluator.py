"""Works out an expression in a plan. Arrow still decides each type, from a row of nulls."""

import ast
import functools
import operator
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from shardmill.graphs.values import Tensor, Tensors
from shardmill.schemas.dtypes import BOOL, FLOAT64, INT64, from_arrow
from shardmill.schemas.errors import quoted
from shardmill.schemas.features import Feature, RowSchema
from shardmill.schemas.language import functions, operands
from shardmill.schemas.language.evaluator import Evaluator
from shardmill.transforms.computing.arithmetic import (
    LEAST,
    Operand,
    calculated,
    converted,
    held_as,
    is_text,
    joined,
    made_from,
    unit_of,
)
from shardmill.transforms.step import repeated

_COMPARISONS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Eq: operator.eq, ast.NotEq: operator.ne, ast.Lt: operator.lt, ast.LtE: operator.le,
    ast.Gt: operator.gt, ast.GtE: operator.ge,
}  # fmt: skip


class PlanEvaluator(Evaluator):
    """Evaluates an expression to an `Operand`. Arrow evaluates parts that have only literals."""

    def __init__(self, batches: Mapping[str, Tensors], schema: RowSchema) -> None:
        super().__init__(pa.table({"": pa.nulls(1)}), schema)
        self._batches, self._rows = batches, next(iter(batches.values())).is_valid(0)

    def scalars(self, feature: Feature) -> Operand:
        batch, type_ = self._batches[feature.name], super().scalars(feature).type
        if type_ == pa.uint64() or (feature.dtype.family == "decimal" and feature.dtype.is_text):
            raise ValueError(
                f"{quoted(feature.name)} is {feature.dtype}, which only `filter` takes. "
                "Declare it as int64 or float64 under `features`"
            )
        operand = Operand(
            self._rows.builder.cast(batch.values, held_as(type_)), type_, batch.present
        )
        return operand.without_nan() if feature.dtype.family == "float" else operand

    def is_missing(self, feature: Feature) -> Operand:
        if feature.is_scalar and feature.dtype.family == "float":
            return Operand(~self.scalars(feature).present, pa.bool_())
        return Operand(~self._batches[feature.name].is_valid(0), pa.bool_())

    def lengths(self, feature: Feature) -> Operand:
        g, batch = self._rows.builder, self._batches[feature.name]
        if feature.kind == "ragged":
            lengths = batch.offsets[0][1:] - batch.offsets[0][:-1]
        elif batch.shapes is None:
            lengths = repeated(feature.shape[0], INT64, self._rows)
        else:
            lengths = g.gather(g.transpose(batch.shapes), 0)
        return Operand(lengths, pa.int64(), batch.valid.get(0))

    def apply(self, function: Callable[..., Any], *values: Any) -> Any:
        result = function(*map(_stand_in, values))
        if not any(isinstance(value, Operand) for value in values):
            return result
        if pa.types.is_decimal256(result.type):
            raise ValueError("a number is beyond int64, which only `filter` takes. Use a float")
        match function:
            case operands.calculate:
                left, right = self._coerced(operands.calculable, *values[::2])
                return calculated(left, values[1], right, result.type)
            case operands.compare:
                left, right = self._coerced(operands.alike, *values[::2])
                return _compared(left, values[1], right)
            case pc.and_kleene | pc.or_kleene:
                return _logical(*map(self._operand, values), settles=function is pc.or_kleene)
            case functions.where:
                condition = self._operand(values[0])
                a, b = self._coerced(operands.unified, *values[1:])
                return _chosen(condition.values & condition.present, a, b, condition)
            case functions.coalesce | functions.least | functions.greatest:
                return functools.reduce(
                    _PAIRWISE[function], self._coerced(operands.unified, *values)
                )
            case functions.days_between:
                start, end = self._coerced(operands.alike, *values)
                return _days_between(start, end, result.type)
        return _call_unary(function, result.type, *values)

    def _coerced(self, coerce: Callable[..., Any], *values: Any) -> list[Operand]:
        """The values as operands, in the types that `coerce` would give them on Arrow."""
        coerced = zip(values, coerce(*map(_stand_in, values)), strict=True)
        return [
            converted(value, own.type) if isinstance(value, Operand) else self._operand(own)
            for value, own in coerced
        ]

    def _operand(self, value: Any) -> Operand:
        if isinstance(value, Operand):
            return value
        scalar = value if isinstance(value, pa.Scalar) else pa.scalar(value)
        dtype, held = from_arrow(scalar.type), held_as(scalar.type)
        if dtype is None or (dtype.family == "decimal" and dtype.is_text):
            count = int((scalar.as_py() or 0) * unit_of(scalar.type))
        else:
            (count,) = dtype.to_values(dtype.to_physical(pa.array([scalar], scalar.type))).tolist()
        if isinstance(count, int) and not LEAST <= count < -LEAST:
            raise ValueError(f"{scalar} is beyond int64, which only `filter` takes. Use a float")
        valid = None if scalar.is_valid else repeated(False, BOOL, self._rows)
        return Operand(repeated(count, held, self._rows), scalar.type, valid)


def _stand_in(value: Any) -> Any:
    """An Arrow null of an operand's type, from which Arrow derives a result's type."""
    return pa.nulls(1, value.type) if isinstance(value, Operand) else value


def _compared(left: Operand, test: ast.cmpop, right: Operand) -> Operand:
    types = left.type, right.type
    if is_text(left.type) and not isinstance(test, ast.Eq | ast.NotEq):
        raise ValueError("only `filter` can put text in order. Declare dates as dates")
    if any(map(pa.types.is_floating, types)):
        common = left.type if left.type == right.type else pa.float64()
    else:
        common = max(types, key=unit_of)
    left, right = converted(left, common), converted(right, common)
    a, b = left.values, right.values
    if common == pa.bool_():
        a, b = (truth.builder.cast(truth, INT64) for truth in (a, b))
    return made_from(_COMPARISONS[type(test)](a, b), pa.bool_(), left, right)


def _logical(left: Operand, right: Operand, *, settles: bool) -> Operand:
    """Three-valued `or` if `settles` is True, and `and` if it is False.

    A side that equals `settles` decides the result, even if the other side is missing.
    """
    settled = (left.present & (left.values == settles)) | (
        right.present & (right.values == settles)
    )
    result = made_from(settled if settles else ~settled, pa.bool_(), left, right)
    return result if result.valid is None else replace(result, valid=result.valid | settled)


def _chosen(rows: Tensor, a: Operand, b: Operand, *others: Operand) -> Operand:
    """`a` in the `rows` that are true, and `b` elsewhere. Overflows in `others` are kept too."""
    g = rows.builder
    result = made_from(g.where(rows, a.values, b.values), a.type, a, b, *others)
    is_required = a.valid is None and b.valid is None
    return replace(result, valid=None if is_required else g.where(rows, a.present, b.present))


def _first_present(a: Operand, b: Operand) -> Operand:
    result = _chosen(a.present, a, b)
    return replace(result, valid=None) if a.valid is None or b.valid is None else result


def _extreme(test: ast.cmpop, a: Operand, b: Operand) -> Operand:
    result = _chosen(_compared(b, test, a).values, b, a)
    return replace(result, valid=joined(operator.and_, a.valid, b.valid))


_PAIRWISE: dict[Any, Callable[[Operand, Operand], Operand]] = {
    functions.coalesce: _first_present,
    functions.least: functools.partial(_extreme, ast.Lt()),
    functions.greatest: functools.partial(_extreme, ast.Gt()),
}


def _days_between(start: Operand, end: Operand, type_: pa.DataType) -> Operand:
    if type_ == pa.int64():
        return made_from(end.values - start.values, type_, start, end)
    unit = pc.subtract(_stand_in(end), _stand_in(start)).type
    span = converted(calculated(end, ast.Sub(), start, unit), type_)
    day = repeated(float(unit_of(unit)), FLOAT64, span.values)
    return replace(span, values=span.values / day).without_nan()


def _call_unary(
    function: Callable[..., Any], type_: pa.DataType, given: Operand, pattern: str = ""
) -> Operand:
    """Applies a function of one operand. The functions that search text also take a `pattern`."""
    g, values = given.values.builder, given.values
    match function:
        case pc.invert:
            values = ~values
        case operands.negated | functions.absolute:
            result = made_from(
                -values if function is operands.negated else abs(values), type_, given
            )
            return result if values.dtype.family == "float" else result.overflowing(values == LEAST)
        case functions.log | functions.sqrt:
            values = converted(given, pa.float64()).values
            values = g.log(values) if function is functions.log else g.sqrt(values)
            return made_from(g.cast(values, held_as(type_)), type_, given).without_nan()
        case functions.floor:
            values = converted(given, type_).values
            values = g.floor(values) if values.dtype.family == "float" else values
        case functions.length:
            unit = "byte" if given.type == pa.large_binary() else "character"
            values = g.length(values, unit=unit)
        case pc.utf8_lower | pc.utf8_upper:
            values = g.change_case(values, to="lower" if function is pc.utf8_lower else "upper")
        case _:
            (name,) = (name for name, own in functions.OF_TEXT.items() if own is function)
            if given.type == pa.large_binary():
                raise ValueError(f"only `filter` takes bytes in `{name}`. Declare them as string")
            values = g.matches(values, pattern=_as_regex(name, pattern))
    return made_from(values, type_, given)


def _as_regex(name: str, pattern: str) -> str:
    """What `contains`, `startswith`, `endswith` or `matches` looks for."""
    if name == "matches":
        return pattern
    literal = "".join(rf"\x{{{ord(letter):x}}}" for letter in pattern)
    return "^" * (name == "startswith") + literal + "$" * (name == "endswith")
