"""Puts a value in the place of what is missing or NaN."""

from dataclasses import replace
from typing import Any, Literal, Self

import numpy as np
import pyarrow as pa
from pydantic import model_validator

from shardmill.graphs.plan import Builder
from shardmill.graphs.values import Tensors
from shardmill.schemas.columns.parts import contiguous
from shardmill.schemas.convert.fills import physical_values
from shardmill.schemas.dtypes import FLOAT64, INT64, DType
from shardmill.schemas.errors import quoted
from shardmill.schemas.features import Feature
from shardmill.schemas.spec.model import Scalar
from shardmill.transforms.accumulators import Accumulator, Counts, Moments, Quantiles, at_ranks
from shardmill.transforms.lanes import (
    LaneMoments,
    LaneQuantiles,
    Per,
    lanes_of,
    split_lanes,
)
from shardmill.transforms.step import (
    Step,
    StepError,
    StepInput,
    as_float64,
    require_numbers,
    retyped,
    scalar,
)

_STRATEGIES = ("mean", "median", "mode", "most_frequent")


class Impute(Step):
    """Replaces missing values and NaN by a constant, or by the training mean, median or mode.

    A missing list of unknown length becomes an empty one, and a missing tensor a filled one.
    """

    name = "impute"

    strategy: Literal["mean", "median", "mode", "most_frequent"] | None = None
    value: Scalar | None = None
    per: Per = "all"

    @classmethod
    def expand(cls, data: Any) -> Any:
        if isinstance(data, dict):
            return data
        return {"strategy" if data in _STRATEGIES else "value": data}

    @model_validator(mode="after")
    def _has_strategy_or_value(self) -> Self:
        if (self.strategy is None) == (self.value is None):
            raise ValueError("say what to put in: `{impute: 0}`, or `mean`, `median` or `mode`.")
        if self.per != "all" and self.strategy not in ("mean", "median"):
            raise ValueError("`per` goes with the strategy `mean` or `median`.")
        return self

    def output(self, step_input: StepInput) -> Feature:
        feature = step_input.feature
        lanes_of(feature, self.per)
        # A missing list of a fixed length can't become an empty one.
        kept = [
            n
            for n in feature.nullable
            if feature.kind == "ragged" and feature.shape[n:][:1] not in ((), (None,))
        ]
        dtype = self._result_dtype(feature)
        changed = retyped(feature, dtype) if dtype != feature.dtype else replace(feature, ids=None)
        return replace(changed, nullable=tuple(kept))

    @property
    def may_be_fitted(self) -> bool:
        return bool(self.strategy)

    def accumulator(self, step_input: StepInput) -> Accumulator | None:
        dtype, lanes = step_input.feature.dtype, lanes_of(step_input.feature, self.per)
        if lanes > 1:
            return (LaneMoments if self.strategy == "mean" else LaneQuantiles)(dtype, lanes)
        if self.strategy in ("mean", "median"):
            return Moments(dtype) if self.strategy == "mean" else Quantiles(dtype)
        return Counts(dtype, top_k=1) if self.strategy else None

    def lower(self, g: Builder, step_input: StepInput, batch: Tensors, *_: Tensors) -> Tensors:
        feature, result, values = step_input.feature, self.output(step_input), batch.values
        dtype, lanes = result.dtype, lanes_of(feature, self.per)
        fill = self._fill_values(step_input, dtype)
        if dtype != feature.dtype:
            values = as_float64(values, feature.dtype)
        if lanes == 1:
            each = scalar(g, fill, dtype)
        else:
            each = g.tile(dtype.to_values(fill), g.size(values) // lanes)
        if dtype.family == "float":
            values = g.where(g.is_nan(values), each, values)
        if batch.present is not None:
            values = g.where(batch.present, values, each)
        batch = replace(batch, values=values)
        if feature.optional and not feature.is_scalar and feature.kind != "ragged":
            batch = _with_missing_rows_filled(g, batch, feature, dtype.to_values(fill))
        return replace(batch, valid={level: batch.valid[level] for level in result.nullable})

    def constants(self, step_input: StepInput) -> list[pa.Array]:
        if self.strategy is None:
            return []
        return [self._fill_values(step_input, self._result_dtype(step_input.feature))]

    def _nothing_to_fit(self) -> str:
        place = f" for one {self.per}" if self.per != "all" else ""
        return f"finds no value in `train` to take the {self.strategy} of{place}. Give a value."

    def _result_dtype(self, feature: Feature) -> DType:
        dtype = feature.dtype
        if self.strategy in ("mean", "median"):
            require_numbers(feature)
            return dtype if dtype.family == "float" or dtype.is_temporal else FLOAT64
        if dtype.family == "complex" and self.strategy:
            require_numbers(feature)
        if self.value is None or not physical_values([self.value], dtype).null_count:
            return dtype
        if dtype.is_number and isinstance(self.value, int | float):
            return FLOAT64
        raise StepError(
            f"can't put {quoted(self.value)} into {feature.describe()}. "
            "Give a value of that dtype, or `mean`, `median` or `mode`."
        )

    def _fill_values(self, step_input: StepInput, dtype: DType) -> pa.Array:
        """What replaces a missing value: one value, or one for each element or channel."""
        if self.value is not None:
            return physical_values([self.value], dtype)
        if self.strategy == "mean":
            number = step_input.fitted["mean"].to_numpy()
        elif self.strategy == "median":
            lanes = split_lanes(step_input.fitted, lanes_of(step_input.feature, self.per))
            number = np.array([_median(summary) for summary in lanes])
        elif dtype.is_text:
            return contiguous(step_input.fitted["value"])
        else:
            number = step_input.fitted["value"].to_numpy()
        return dtype.to_array((number.round() if dtype.is_temporal else number).astype(dtype.numpy))


def _median(summary: pa.Table) -> float:
    count = int(summary["count"].to_numpy().sum())
    return float(at_ranks(summary, [(count - 1) // 2, count // 2]).mean())


def _with_missing_rows_filled(g: Builder, batch: Tensors, feature: Feature, fill: Any) -> Tensors:
    """Makes each missing tensor one full of `fill`, or an empty one if its shape varies."""
    there, size = batch.valid[0], feature.size
    if batch.shapes is not None:
        empty = np.array([dim or 0 for dim in feature.shape])
        return replace(batch, shapes=g.where(g.reshape(there, shape=(-1, 1)), batch.shapes, empty))
    if not size:
        return batch
    starts = g.offsets_from(there)[1:] * g.cast(there, INT64) * size
    places = g.reshape(g.reshape(starts, shape=(-1, 1)) + g.arange(size), shape=(-1,))
    filled_row = g.gather(fill, g.arange(size) % len(fill))
    values = g.gather(g.concat(filled_row, batch.values), places)
    return replace(batch, values=values, offsets=(g.arange(batch.rows + 1) * size,))
