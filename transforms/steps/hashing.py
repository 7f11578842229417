"""Ids from hashes, for one feature or for several crossed."""

import functools
import operator
from dataclasses import replace
from typing import Annotated

from pydantic import Field

from shardmill.graphs.plan import Builder
from shardmill.graphs.values import Tensors
from shardmill.schemas.dtypes import BYTES, INT64, STRING
from shardmill.schemas.errors import quoted
from shardmill.schemas.features import Feature
from shardmill.transforms.step import (
    Step,
    StepError,
    StepInput,
    TokenFacts,
    as_text,
    require_categories,
    retyped,
)

_Buckets = Annotated[int, Field(ge=1, lt=1 << 62)]


class HashBucket(Step):
    """Replaces each value by the FarmHash of its text, modulo `buckets`.

    In a sequence the ids start at 1, since 0 is kept for padding.
    """

    name = "hash_bucket"
    hashes = True
    main = "buckets"

    buckets: _Buckets
    padding: bool | None = None

    def output(self, step_input: StepInput) -> Feature:
        require_categories(step_input.feature)
        return retyped(step_input.feature, INT64, self.buckets + self.facts(step_input).padded)

    def facts(self, step_input: StepInput) -> TokenFacts:
        is_sequence = None in step_input.feature.shape
        return TokenFacts(padded=is_sequence if self.padding is None else self.padding)

    def lower(self, g: Builder, step_input: StepInput, batch: Tensors, *_: Tensors) -> Tensors:
        ids = g.hash_bucket(as_text(batch.values), buckets=self.buckets)
        return replace(batch, values=ids + 1 if self.facts(step_input).padded else ids)


class Cross(Step):
    """Joins several features' values as `a|b`, or with `buckets` gives that text's hash bucket.

    The result is missing if any of the values is.
    """

    name = "cross"
    hashes = True
    main = "buckets"
    combines = True

    buckets: _Buckets | None = None

    def output(self, step_input: StepInput) -> Feature:
        features = step_input.features
        if not step_input.others:
            raise StepError("needs several features. Make it the first step, with `from: [a, b]`.")
        for feature in features:
            if not feature.is_scalar or feature.dtype.family in ("float", "complex"):
                raise StepError(
                    f"needs single categories, but {quoted(feature.name)} is {feature.describe()}. "
                    "Give numbers `bucketize`, and cross the results with `from_transformed`."
                )
        text = BYTES if any(feature.dtype == BYTES for feature in features) else STRING
        nullable = (0,) if any(feature.optional for feature in features) else ()
        dtype = INT64 if self.buckets else text
        return Feature(step_input.feature.name, dtype, nullable=nullable, ids=self.buckets)

    def lower(self, g: Builder, step_input: StepInput, *batches: Tensors) -> Tensors:
        # Escaped, so that ("a|b", "c") and ("a", "b|c") stay different.
        texts = [
            g.substitute(values, pattern=r"[|\\]", rewrite=r"\\\0")
            if values.dtype.is_text
            else as_text(values)
            for values in (batch.values for batch in batches)
        ]
        values = g.join(*texts, separator="|")
        if self.buckets:
            values = g.hash_bucket(values, buckets=self.buckets)
        masks = [batch.valid[0] for batch in batches if batch.valid]
        valid = {0: functools.reduce(operator.and_, masks)} if masks else {}
        return Tensors(values, valid=valid)
