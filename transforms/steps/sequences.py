"""Steps on a row's first dimension: tokens, samples or frames."""

import math
from dataclasses import replace
from typing import Annotated, Literal, Self

import numpy as np
import pyarrow as pa
from pydantic import Field, model_validator

from shardmill.graphs.plan import Builder, Value
from shardmill.graphs.tf.lists import lengths_of
from shardmill.graphs.values import Tensors
from shardmill.schemas.convert.fills import physical_values
from shardmill.schemas.dtypes import INT64
from shardmill.schemas.errors import quoted, suggestion
from shardmill.schemas.features import Feature
from shardmill.schemas.spec.model import Scalar
from shardmill.transforms.step import Step, StepError, StepInput, TokenFacts, scalar

_Length = Annotated[int, Field(ge=1, le=1 << 30)]


class _OnSequence(Step):
    keeps_ids = True

    def facts(self, step_input: StepInput) -> TokenFacts:
        return step_input.facts

    def _entry_size(self, feature: Feature) -> int:
        """How many values one entry of the sequence holds. Raises StepError for a non-sequence."""
        inner = feature.shape[1:]
        is_list = feature.kind == "ragged" and not inner
        if not is_list and (feature.kind != "dense" or not feature.rank or not all(inner)):
            fix = "Put `tokenize` before it." if feature.is_scalar else "Declare its `shape`."
            raise StepError(
                f"needs a list, or a tensor in which only the first dimension varies, but gets "
                f"{feature.describe()}. {fix if feature.dtype.is_text or feature.rank else ''}"
            )
        return math.prod(dim or 0 for dim in inner)

    def _physical(self, value: Scalar, step_input: StepInput) -> pa.Array:
        """Converts an argument to the feature's dtype. A reserved token's name gives its id."""
        feature, named = step_input.feature, dict(step_input.facts.named)
        if feature.ids and isinstance(value, str):
            if value not in named:
                raise StepError(
                    f"finds no reserved token {quoted(value)}. List it in the vocabulary's "
                    f"`reserved`. {suggestion(value, named)}"
                )
            value = named[value]
        converted = physical_values([value], feature.dtype)
        if converted.null_count:
            raise StepError(f"can't put {quoted(value)} into {feature.describe()}.")
        return converted

    def _id_count(self, step_input: StepInput, values: list[Scalar | None]) -> int | None:
        """How many ids the feature has once `values` are added; None if they aren't all ids."""
        numbers = [int(value) for value in values if isinstance(value, int | float)]
        if not step_input.feature.ids or min(numbers, default=0) < 0:
            return None
        return max([step_input.feature.ids, *(number + 1 for number in numbers)])


def joined_runs(g: Builder, runs: list[tuple[Value, Value]]) -> tuple[Value, Value]:
    """The positions and the lengths of lists that each take one (start, length) from every run."""
    starts, lengths = zip(*runs, strict=True)
    by_list = (g.reshape(g.transpose(g.stack(*own)), shape=(-1,)) for own in (starts, lengths))
    return g.ranges(*by_list), sum(lengths[1:], lengths[0])


def _gathered(
    g: Builder, batch: Tensors, places: Value, lengths: Value, feature: Feature
) -> Tensors:
    """Gathers the values at `places` into rows of these `lengths`, as a batch of `feature`."""
    valid, shapes = dict(batch.valid), None
    if batch.present is not None:
        valid[1] = g.gather(batch.present, places)
    if feature.has_shapes:
        inner = [dim or 0 for dim in feature.shape[1:]]
        dims = (g.tile(np.array([dim]), batch.rows) for dim in inner)
        shapes = g.transpose(g.stack(lengths // math.prod(inner), *dims))
    values = g.gather(batch.values, places)
    return Tensors(values, (g.offsets_from(lengths),), valid, shapes, faults=batch.faults)


class Truncate(_OnSequence):
    """Shortens each sequence to at most `length`, by cutting at its `side`."""

    name = "truncate"
    main = "length"

    length: _Length
    side: Literal["end", "start"] = "end"

    def output(self, step_input: StepInput) -> Feature:
        self._entry_size(step_input.feature)
        first, *inner = step_input.feature.shape
        shape = (first and min(first, self.length), *inner)
        return replace(step_input.feature, shape=shape, stored_shape=None)

    def lower(self, g: Builder, step_input: StepInput, batch: Tensors, *_: Tensors) -> Tensors:
        offsets, limit = batch.offsets[0], self.length * self._entry_size(step_input.feature)
        lengths = g.minimum(lengths_of(offsets), limit)
        starts = offsets[:-1] if self.side == "end" else offsets[1:] - lengths
        return _gathered(g, batch, g.ranges(starts, lengths), lengths, self.output(step_input))


class Pad(_OnSequence):
    """Pads each sequence to `length`, which gives a fixed shape. A longer row is rejected."""

    name = "pad"
    main = "length"

    length: _Length
    value: Scalar | None = None
    side: Literal["end", "start"] = "end"

    def output(self, step_input: StepInput) -> Feature:
        feature = step_input.feature
        self._entry_size(feature)
        if self.value is None and feature.ids and not step_input.facts.padded:
            raise StepError(
                "would pad with id 0, which stands for a real value here. Give the vocabulary "
                "`padding: true`, or give a `value`."
            )
        self._physical(self._pad_value(step_input), step_input)
        shape = (self.length, *feature.shape[1:])
        return Feature(
            feature.name, feature.dtype, shape=shape, ids=self._id_count(step_input, [self.value])
        )

    def expansion(self, step_input: StepInput) -> int:
        return self.output(step_input).size or 0

    def lower(self, g: Builder, step_input: StepInput, batch: Tensors, *_: Tensors) -> Tensors:
        dtype, size = step_input.feature.dtype, self.length * self._entry_size(step_input.feature)
        fill = self._physical(self._pad_value(step_input), step_input)
        values, offsets = batch.values, batch.offsets[0]
        if batch.present is not None:
            values = g.where(batch.present, values, scalar(g, fill, dtype))
        starts, lengths = (g.reshape(v, shape=(-1, 1)) for v in (offsets[:-1], lengths_of(offsets)))
        within = g.arange(size) if self.side == "end" else g.arange(size) + (lengths - size)
        inside = g.cast((within >= 0) & (within < lengths), INT64)
        places = g.reshape((starts + within + 1) * inside, shape=(-1,))
        padded = g.gather(g.concat(dtype.to_values(fill), values), places)
        return Tensors(
            padded, (g.arange(batch.rows + 1) * size,), faults=batch.faults
        ).refusing_rows(
            lengths_of(offsets) > size,
            f"is longer than the {self.length} that `pad` makes",
            "put `truncate` before it",
        )

    def _pad_value(self, step_input: StepInput) -> Scalar:
        if self.value is not None:
            return self.value
        dtype, fill = step_input.feature.dtype, step_input.feature.fill
        is_plain = dtype.is_number or dtype.family == "string"
        if fill is not None and is_plain and not step_input.feature.ids:
            return fill
        if dtype.is_text:
            return ""
        return False if dtype.name == "bool" else 0


class AddTokens(_OnSequence):
    """Puts a token before and after each list. A missing list stays missing."""

    name = "add_tokens"

    start: Scalar | None = None
    end: Scalar | None = None

    @model_validator(mode="after")
    def _has_a_token(self) -> Self:
        if self.start is None and self.end is None:
            raise ValueError('give `start`, `end` or both, as in `{start: "[START]"}`.')
        return self

    def output(self, step_input: StepInput) -> Feature:
        feature = step_input.feature
        self._entry_size(feature)
        if feature.rank > 1:
            raise StepError(f"needs a list of tokens or ids, but gets {feature.describe()}.")
        added = [self._physical(token, step_input) for token in self._tokens()]
        shape = (None if feature.shape[0] is None else feature.shape[0] + len(added),)
        ids = self._id_count(step_input, [self.start, self.end])
        return replace(feature, shape=shape, ids=ids, stored_shape=None)

    def lower(self, g: Builder, step_input: StepInput, batch: Tensors, *_: Tensors) -> Tensors:
        tokens = pa.concat_arrays([self._physical(token, step_input) for token in self._tokens()])
        offsets, total = batch.offsets[0], g.size(batch.values)
        ones = g.cast(batch.is_valid(0), INT64)
        # Each row is up to three runs of (start, length). The tokens follow all the values.
        runs = [(offsets[:-1], lengths_of(offsets))]
        if self.start is not None:
            runs.insert(0, (ones * total, ones))
        if self.end is not None:
            runs.append((ones * (total + len(tokens) - 1), ones))
        values = g.concat(batch.values, step_input.feature.dtype.to_values(tokens))
        valid = dict(batch.valid)
        if batch.present is not None:
            valid[1] = g.concat(batch.present, np.ones(len(tokens), bool))
        batch = replace(batch, values=values, valid=valid)
        return _gathered(g, batch, *joined_runs(g, runs), self.output(step_input))

    def _tokens(self) -> list[Scalar]:
        return [token for token in (self.start, self.end) if token is not None]
