"""The logarithm of one plus each value."""

from dataclasses import replace

from shardmill.graphs.plan import Builder
from shardmill.graphs.values import Tensors
from shardmill.schemas.dtypes import FLOAT32
from shardmill.schemas.features import Feature
from shardmill.transforms.step import Step, StepInput, as_float64, require_numbers, retyped


class Log1p(Step):
    """Replaces each number by the natural logarithm of one plus it."""

    name = "log1p"

    def output(self, step_input: StepInput) -> Feature:
        require_numbers(step_input.feature)
        return retyped(step_input.feature, FLOAT32)

    def lower(self, g: Builder, step_input: StepInput, batch: Tensors, *_: Tensors) -> Tensors:
        wide = as_float64(batch.values, step_input.feature.dtype)
        batch = batch.refusing(
            wide <= -1, "is not above -1, as `log1p` needs", "put `{clip: {min: 0}}` before it"
        )
        return replace(batch, values=g.cast(g.log1p(wide), FLOAT32))
