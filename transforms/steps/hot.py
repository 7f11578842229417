"""`one_hot` and `multi_hot`: turn ids into vectors of a static width."""

from dataclasses import replace
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from shardmill.graphs.plan import Builder, Value
from shardmill.graphs.values import Tensors
from shardmill.schemas.dtypes import INT64, parse_dtype
from shardmill.schemas.features import Feature
from shardmill.transforms.step import Step, StepError, StepInput, retyped, value_level


def width_of(feature: Feature, given: int | None) -> int:
    """How many ids a feature has."""
    if feature.dtype.family not in ("int", "bool"):
        raise StepError(
            f"needs ids, but gets {feature.describe()}. "
            "Put `vocabulary`, `hash_bucket` or `bucketize` before it."
        )
    width = given or feature.ids or (2 if feature.dtype.family == "bool" else None)
    if not width:
        raise StepError("can't tell how many ids there are. Give a `width`, or use `vocabulary`.")
    return width


def checked_ids(g: Builder, batch: Tensors, width: int) -> tuple[Tensors, Value]:
    """The batch with a fault for each id outside `width`, and its ids as int64.

    An id that is outside the width, or is missing, becomes -1.
    """
    ids = g.cast(batch.values, INT64)
    wrong = (ids < 0) | (ids >= width)
    batch = batch.refusing(wrong, f"is not an id from 0 to {width - 1}", "give a greater `width`")
    wrong = wrong if batch.present is None else wrong | ~batch.present
    return batch, g.where(wrong, -1, ids)


class _Hot(Step):
    main = "width"

    width: Annotated[int, Field(ge=1)] | None = None
    dtype: Literal["float32", "int64", "uint8", "bool"] = "float32"

    def expansion(self, step_input: StepInput) -> int:
        return self.output(step_input).size or width_of(step_input.feature, self.width)


class OneHot(_Hot):
    """Turns each id into a one-hot vector, in a new last dimension. A missing id gives zeros."""

    name = "one_hot"

    def output(self, step_input: StepInput) -> Feature:
        feature, width = step_input.feature, width_of(step_input.feature, self.width)
        if feature.kind == "sparse":
            raise StepError(f"can't widen {feature.describe()}. Use `multi_hot`.")
        return replace(
            retyped(feature, parse_dtype(self.dtype)),
            shape=(*feature.shape, width),
            nullable=tuple(n for n in feature.nullable if n != value_level(feature)),
            inner_dims=feature.inner_dims + (feature.kind == "ragged"),
            stored_shape=None,
        )

    def lower(self, g: Builder, step_input: StepInput, batch: Tensors, *_: Tensors) -> Tensors:
        width = width_of(step_input.feature, self.width)
        batch, ids = checked_ids(g, batch, width)
        hot = g.reshape(ids, shape=(-1, 1)) == g.arange(width)
        values = g.cast(g.reshape(hot, shape=(-1,)), parse_dtype(self.dtype))
        if value_level(step_input.feature) is not None:
            offsets = (*batch.offsets, g.arange(g.size(ids) + 1) * width)
        else:
            offsets = (batch.offsets[0] * width,)
        shapes = batch.shapes
        if shapes is not None:
            shapes = g.concat(
                shapes, g.reshape(g.tile(np.array([width]), batch.rows), shape=(-1, 1))
            )
        return replace(batch.filled(values), offsets=offsets, shapes=shapes)


class MultiHot(_Hot):
    """Marks all of a row's ids in one vector. Padding is not marked; a missing row gives zeros."""

    name = "multi_hot"

    counts: bool = False

    def output(self, step_input: StepInput) -> Feature:
        if self.counts and self.dtype in ("uint8", "bool"):
            raise StepError(f"can't hold every count in {self.dtype}. Use float32 or int64.")
        width = width_of(step_input.feature, self.width)
        return Feature(step_input.feature.name, parse_dtype(self.dtype), shape=(width,))

    def lower(self, g: Builder, step_input: StepInput, batch: Tensors, *_: Tensors) -> Tensors:
        width = width_of(step_input.feature, self.width)
        batch, ids = checked_ids(g, batch, width)
        places = g.owners(batch.row_offsets) * width + ids
        places = g.where(ids < int(step_input.facts.padded), -1, places)
        ones = g.tile(np.ones(1, np.int32), g.size(ids))
        sums = g.segment_sum(ones, places, batch.rows * width)
        values = g.cast(sums if self.counts else sums > 0, parse_dtype(self.dtype))
        return Tensors(values, (g.arange(batch.rows + 1) * width,), faults=batch.faults)
