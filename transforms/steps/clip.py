"""Limits values to a range."""

import math
from dataclasses import replace
from typing import Any, Self

import numpy as np
from pydantic import model_validator

from shardmill.graphs.plan import Builder
from shardmill.graphs.values import Tensors
from shardmill.schemas.dtypes import FLOAT64
from shardmill.schemas.features import Feature
from shardmill.transforms.step import Step, StepInput, as_float64, require_numbers, retyped


class Clip(Step):
    """Limits each value to the range from `min` to `max`."""

    name = "clip"

    min: int | float | None = None
    max: int | float | None = None

    @classmethod
    def expand(cls, data: Any) -> Any:
        if isinstance(data, list) and len(data) == 2:
            return {"min": data[0], "max": data[1]}
        return data if isinstance(data, dict) else {}

    @model_validator(mode="after")
    def _has_a_range(self) -> Self:
        low, high = self._bounds()
        if (self.min is None and self.max is None) or not low <= high:
            raise ValueError("give `[low, high]`, or a map with `min`, `max` or both.")
        return self

    def output(self, step_input: StepInput) -> Feature:
        """Keeps the dtype if it can hold the bounds, and otherwise gives float64."""
        require_numbers(step_input.feature)
        dtype = step_input.feature.dtype
        if dtype.family == "float":
            return step_input.feature
        if dtype.family == "int" or dtype.is_temporal:
            (low, high), limits = self._bounds(), np.iinfo(dtype.numpy)
            whole = all(math.isinf(bound) or bound == int(bound) for bound in (low, high))
            if whole and low <= limits.max and high >= limits.min:
                return replace(step_input.feature, ids=None)
        return retyped(step_input.feature, FLOAT64)

    def lower(self, g: Builder, step_input: StepInput, batch: Tensors, *_: Tensors) -> Tensors:
        dtype, values, (low, high) = self.output(step_input).dtype, batch.values, self._bounds()
        if dtype.family != "float":
            limits = np.iinfo(dtype.numpy)
            low, high = int(max(low, limits.min)), int(min(high, limits.max))
        if dtype != step_input.feature.dtype:
            values = as_float64(values, step_input.feature.dtype)
        # Comparisons leave NaN as it is, which `minimum` doesn't promise.
        values = g.where(values < low, low, g.where(values > high, high, values))
        return replace(batch, values=values)

    def _bounds(self) -> tuple[float, float]:
        return (
            -math.inf if self.min is None else self.min,
            math.inf if self.max is None else self.max,
        )
