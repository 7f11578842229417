"""Steps that shift and stretch values by what the training rows show, or by constants."""

import math
from dataclasses import replace
from typing import Any, Self

import numpy as np
from pydantic import FiniteFloat, model_validator

from shardmill.graphs.plan import Builder
from shardmill.graphs.values import Tensors
from shardmill.schemas.dtypes import FLOAT32
from shardmill.schemas.features import Feature
from shardmill.transforms.accumulators import MOMENT_COLUMNS, Accumulator, Moments
from shardmill.transforms.lanes import LaneMoments, Per, by_lane, lanes_of
from shardmill.transforms.step import (
    Step,
    StepError,
    StepInput,
    as_float64,
    require_numbers,
    retyped,
)


class _Scaling(Step):
    """A step that shifts and scales numbers by constants derived from the training moments."""

    per: Per = "all"

    def output(self, step_input: StepInput) -> Feature:
        require_numbers(step_input.feature)
        lanes_of(step_input.feature, self.per)
        if step_input.summary is not None and not all(
            np.isfinite(c).all() for c in self._constants(step_input)
        ):
            raise StepError("meets values so large that their spread overflows. Use `clip` first.")
        return retyped(step_input.feature, FLOAT32)

    def accumulator(self, step_input: StepInput) -> Accumulator:
        lanes = lanes_of(step_input.feature, self.per)
        return (
            Moments(step_input.feature.dtype)
            if lanes == 1
            else LaneMoments(step_input.feature.dtype, lanes)
        )

    def constants(self, step_input: StepInput) -> list[np.ndarray]:
        return list(map(np.atleast_1d, self._constants(step_input)))

    def lower(self, g: Builder, step_input: StepInput, batch: Tensors, *_: Tensors) -> Tensors:
        lanes = lanes_of(step_input.feature, self.per)
        origin, spread, width, start = self._constants(step_input)
        # A column that never varies is only shifted. Multiplying by the reciprocal is what
        # TensorFlow would turn a division into, so the backends agree.
        factor: Any = width / np.where(spread, spread, 1.0)
        if lanes == 1:
            origin, factor = origin.item(), factor.item()
        wide = as_float64(batch.values, step_input.feature.dtype)
        scaled = by_lane(lambda values: (values - origin) * factor, wide, lanes)
        return replace(batch, values=g.cast(scaled + start if start else scaled, FLOAT32))

    def _constants(self, step_input: StepInput) -> tuple[Any, Any, float, float]:
        """The constants `(origin, spread, width, start)` of each lane.

        A value becomes `start + (value - origin) * width / spread`.
        """
        raise NotImplementedError


def _moments(step_input: StepInput) -> dict[str, np.ndarray]:
    return {name: step_input.fitted[name].to_numpy() for name in MOMENT_COLUMNS}


class ZScore(_Scaling):
    """Scales numbers so that the training values have mean 0 and standard deviation 1."""

    name = "z_score"

    def _constants(self, step_input: StepInput) -> tuple[Any, Any, float, float]:
        moments = _moments(step_input)
        return moments["mean"], np.sqrt(moments["squares"] / moments["count"]), 1.0, 0.0


class MinMax(_Scaling):
    """Scales numbers so that the training values span `range`."""

    name = "min_max"
    main = "range"

    range: tuple[float, float] = (0.0, 1.0)

    @model_validator(mode="after")
    def _range_rises(self) -> Self:
        if not -math.inf < self.range[0] < self.range[1] < math.inf:
            raise ValueError("`range` must go from a lower number to a higher one.")
        return self

    def _constants(self, step_input: StepInput) -> tuple[Any, Any, float, float]:
        moments, (low, high) = _moments(step_input), self.range
        with np.errstate(over="ignore"):
            return moments["min"], moments["max"] - moments["min"], high - low, low


class Rescale(Step):
    """Computes `value * scale + offset`. Nothing is fitted."""

    name = "rescale"
    main = "scale"

    scale: FiniteFloat
    offset: FiniteFloat = 0.0

    def output(self, step_input: StepInput) -> Feature:
        require_numbers(step_input.feature)
        return retyped(step_input.feature, FLOAT32)

    def lower(self, g: Builder, step_input: StepInput, batch: Tensors, *_: Tensors) -> Tensors:
        scaled = as_float64(batch.values, step_input.feature.dtype) * self.scale
        moved = scaled + self.offset if self.offset else scaled
        return replace(batch, values=g.cast(moved, FLOAT32))
