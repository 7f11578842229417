"""The `bucketize` step: replaces each number by the index of the range that it falls in."""

import itertools
from dataclasses import replace
from typing import Annotated, Any, Self

import numpy as np
import pyarrow as pa
from pydantic import Field, model_validator

from shardmill.graphs.plan import Builder, Value
from shardmill.graphs.values import Tensors
from shardmill.schemas.dtypes import INT64
from shardmill.schemas.features import Feature
from shardmill.transforms.accumulators import Accumulator, Quantiles, at_ranks
from shardmill.transforms.lanes import LaneQuantiles, Per, by_lane, lanes_of, split_lanes
from shardmill.transforms.step import Step, StepInput, as_float64, require_numbers, retyped


class Bucketize(Step):
    """Replaces each number by its bucket: the count of the boundaries that are not above it."""

    name = "bucketize"

    buckets: Annotated[int, Field(ge=2, le=100_000)] | None = None
    boundaries: Annotated[list[float], Field(min_length=1)] | None = None
    per: Per = "all"

    @classmethod
    def expand(cls, data: Any) -> Any:
        if isinstance(data, dict):
            return data
        return {"boundaries" if isinstance(data, list) else "buckets": data}

    @model_validator(mode="after")
    def _has_buckets_or_boundaries(self) -> Self:
        if (self.buckets is None) == (self.boundaries is None):
            raise ValueError(
                "give a number of buckets, as `{bucketize: 10}`, or a list of boundaries."
            )
        if not all(low < high for low, high in itertools.pairwise(self.boundaries or ())):
            raise ValueError("the boundaries must rise.")
        if self.per != "all" and not self.buckets:
            raise ValueError("`per` goes with a number of `buckets`.")
        return self

    def output(self, step_input: StepInput) -> Feature:
        require_numbers(step_input.feature)
        lanes_of(step_input.feature, self.per)
        return retyped(step_input.feature, INT64, self.buckets or len(self.boundaries or ()) + 1)

    @property
    def may_be_fitted(self) -> bool:
        return bool(self.buckets)

    def accumulator(self, step_input: StepInput) -> Accumulator | None:
        if (lanes := lanes_of(step_input.feature, self.per)) > 1:
            return LaneQuantiles(step_input.feature.dtype, lanes)
        return Quantiles(step_input.feature.dtype) if self.buckets else None

    def constants(self, step_input: StepInput) -> list[np.ndarray]:
        return [self._boundaries(step_input).ravel()]

    def _boundaries(self, step_input: StepInput) -> np.ndarray:
        """The rising boundaries, with a row for each lane if there are several."""
        dtype, lanes = step_input.feature.dtype, lanes_of(step_input.feature, self.per)
        if self.buckets:
            fitted = [
                _quantiles(lane, self.buckets) for lane in split_lanes(step_input.fitted, lanes)
            ]
            return fitted[0] if lanes == 1 else np.stack(fitted)
        boundaries = np.array(self.boundaries)
        if dtype.family == "float":
            # A float32 0.1 must count as reaching the boundary 0.1, whichever way it was rounded.
            with np.errstate(over="ignore"):
                boundaries = boundaries.astype(dtype.numpy).astype(np.float64)
        return boundaries

    def lower(self, g: Builder, step_input: StepInput, batch: Tensors, *_: Tensors) -> Tensors:
        dtype = step_input.feature.dtype
        lanes, boundaries = lanes_of(step_input.feature, self.per), self._boundaries(step_input)

        def search(values: Value) -> Value:
            if lanes == 1:
                return g.search(boundaries, values)
            return g.transpose(g.search(boundaries, g.transpose(values)))

        wide = as_float64(batch.values, dtype)
        if dtype.family == "float":
            batch = batch.refusing(
                g.is_nan(wide), "falls in no bucket", "put `impute` before `bucketize`"
            )
        return replace(batch, values=by_lane(search, wide, lanes))


def _quantiles(summary: pa.Table, buckets: int) -> np.ndarray:
    """The quantiles that divide a summary's values into equal buckets."""
    count = int(summary["count"].to_numpy().sum())
    return at_ranks(summary, (n * count // buckets for n in range(1, buckets)))
