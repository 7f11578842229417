"""The `compute` step: a feature from an expression over raw ones, in the language of `filter`."""

import functools
import itertools
from collections.abc import Sequence
from typing import Self

import pyarrow as pa

from shardmill.graphs.tensorflow_import import tensorflow
from shardmill.graphs.values import Tensor, Tensors, specs_of, tf_dtype
from shardmill.schemas.dtypes import from_arrow, parse_dtype
from shardmill.schemas.errors import UsageError
from shardmill.schemas.features import Feature, RowSchema
from shardmill.schemas.language.expression import Expression
from shardmill.schemas.spec.file import SpecFile
from shardmill.transforms.computing.arithmetic import Operand
from shardmill.transforms.computing.evaluator import GraphEvaluator
from shardmill.transforms.step import Kernel, Step, StepError, StepInput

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
        return _result_of(self.expression, (step_input.feature, *step_input.others))

    def kernel(self, step_input: StepInput) -> Kernel:
        tf, features = tensorflow(), (step_input.feature, *step_input.others)
        dtype = self.output(step_input).dtype

        def apply(*batches: Tensors) -> Tensors:
            result = _evaluated(self.expression, features, batches)
            if dtype.family == "decimal":
                limit = 10**dtype.logical.precision
                result = result.overflowing((result.values >= limit) | (result.values <= -limit))
            values, wrong = tf.cast(result.values, tf_dtype(dtype)), result.overflows
            if result.valid is not None:
                values = tf.where(result.valid, values, tf.zeros_like(values))
            why = f"overflows in `{self.expression}`", "work with floats, as in `a * 1.0 * b`"
            valid = {} if result.valid is None else {0: result.valid}
            return Tensors(values, valid=valid, faults={} if wrong is None else {why: wrong})

        return Kernel(apply)


def _evaluated(text: str, features: Sequence[Feature], batches: Sequence[Tensors]) -> Operand:
    given = {feature.name: batch for feature, batch in zip(features, batches, strict=True)}
    try:
        evaluator = GraphEvaluator(given, RowSchema(tuple(features)))
        result: Operand = Expression(text, "").value(evaluator, UsageError)
    except UsageError as error:
        raise StepError(f"fails{str(error).removeprefix(':')}") from None
    if not isinstance(result, Operand):
        raise StepError("gives the same value for every row. Leave it out.")
    return result


@functools.lru_cache(1024)
def _result_of(text: str, features: tuple[Feature, ...]) -> Feature:
    """The feature that an expression gives. It is traced to learn whether it can be missing."""
    traced: list[Operand] = []

    def trace(flats: list[dict[str, Tensor]]) -> None:
        batches = map(Tensors.from_flat, flats, itertools.repeat(""), features)
        traced.append(_evaluated(text, features, list(batches)))

    specs = [specs_of(feature).flat("") for feature in features]
    tensorflow().function(trace, autograph=False).get_concrete_function(specs)
    result = traced[0]
    dtype = from_arrow(result.type)
    assert dtype is not None
    if pa.types.is_decimal(result.type) and result.type.precision > _DECIMAL_DIGITS:
        dtype = parse_dtype(f"decimal({_DECIMAL_DIGITS}, {result.type.scale})")
    return Feature(features[0].name, dtype, nullable=() if result.valid is None else (0,))
