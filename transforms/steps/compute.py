"""The `compute` step: a feature from an expression over raw ones, in the language of `filter`."""

import functools
from collections.abc import Sequence
from typing import Self

import pyarrow as pa

from shardmill.graphs.lowering import batch_input
from shardmill.graphs.plan import Builder
from shardmill.graphs.values import Tensors
from shardmill.schemas.dtypes import from_arrow, parse_dtype
from shardmill.schemas.errors import UsageError
from shardmill.schemas.features import Feature, RowSchema
from shardmill.schemas.language.expression import Expression
from shardmill.schemas.spec.file import SpecFile
from shardmill.transforms.computing.arithmetic import Operand
from shardmill.transforms.computing.evaluator import PlanEvaluator
from shardmill.transforms.step import Step, StepError, StepInput

_DECIMAL_DIGITS = 18


class Compute(Step):
    """Computes a feature from an `expression` over raw features, such as `price / quantity`.

    The features that the expression names are its inputs, so it takes no `from`.
    """

    name = "compute"
    main = "expression"
    combines = True

    expression: str

    @property
    def inputs(self) -> tuple[str, ...]:
        try:
            return tuple(Expression(self.expression, "").features())
        except UsageError as error:
            raise StepError(str(error).removeprefix(": ")) from None

    def completed(self, spec_file: SpecFile) -> Self:
        if not self.inputs:
            raise StepError("names no feature. Write something like `price / quantity`.")
        return self

    def output(self, step_input: StepInput) -> Feature:
        return _result_of(self.expression, step_input.features)

    def lower(self, g: Builder, step_input: StepInput, *batches: Tensors) -> Tensors:
        dtype = self.output(step_input).dtype
        result = _evaluated(self.expression, step_input.features, batches)
        if dtype.family == "decimal":
            limit = 10**dtype.logical.precision
            result = result.overflowing((result.values >= limit) | (result.values <= -limit))
        values, wrong = g.cast(result.values, dtype), result.overflows
        if result.valid is not None:
            values = g.where(result.valid, values, "" if dtype.is_text else 0)
        why = f"overflows in `{self.expression}`", "work with floats, as in `a * 1.0 * b`"
        valid = {} if result.valid is None else {0: result.valid}
        return Tensors(values, valid=valid, faults={} if wrong is None else {why: wrong})


def _evaluated(text: str, features: Sequence[Feature], batches: Sequence[Tensors]) -> Operand:
    given = {feature.name: batch for feature, batch in zip(features, batches, strict=True)}
    try:
        evaluator = PlanEvaluator(given, RowSchema(tuple(features)))
        result: Operand = Expression(text, "").value(evaluator, UsageError)
    except UsageError as error:
        raise StepError(f"fails{str(error).removeprefix(':')}") from None
    if not isinstance(result, Operand):
        raise StepError("gives the same value for every row. Leave it out.")
    return result


@functools.lru_cache(1024)
def _result_of(text: str, features: tuple[Feature, ...]) -> Feature:
    """The feature that an expression gives. It is lowered to learn whether it can be missing."""
    g = Builder()
    result = _evaluated(text, features, [batch_input(g, f.name, f) for f in features])
    dtype = from_arrow(result.type)
    assert dtype is not None
    if pa.types.is_decimal(result.type) and result.type.precision > _DECIMAL_DIGITS:
        dtype = parse_dtype(f"decimal({_DECIMAL_DIGITS}, {result.type.scale})")
    return Feature(features[0].name, dtype, nullable=() if result.valid is None else (0,))
