"""Joins several features into one vector."""

from typing import Literal

from shardmill.graphs.plan import Builder
from shardmill.graphs.values import Tensors
from shardmill.schemas.dtypes import parse_dtype
from shardmill.schemas.errors import quoted
from shardmill.schemas.features import Feature
from shardmill.transforms.step import Step, StepError, StepInput, as_float64


class Concat(Step):
    """Flattens several features and joins them into one vector, in the order listed."""

    name = "concat"
    main = "dtype"
    combines = True

    dtype: Literal["float32", "float64", "int64"] = "float32"

    def output(self, step_input: StepInput) -> Feature:
        for feature in step_input.features:
            if problem := self._problem(feature):
                raise StepError(
                    f"can't take {quoted(feature.name)}, which {problem} in an entry of its own, "
                    "and read that with `from_transformed`."
                )
        width = sum(feature.size or 0 for feature in step_input.features)
        return Feature(step_input.feature.name, parse_dtype(self.dtype), shape=(width,))

    def lower(self, g: Builder, step_input: StepInput, *batches: Tensors) -> Tensors:
        first, result = batches[0], self.output(step_input)
        columns = []
        for batch, feature in zip(batches, step_input.features, strict=True):
            is_scaled = feature.dtype.family == "decimal"
            values = as_float64(batch.values, feature.dtype) if is_scaled else batch.values
            if feature.size:
                columns.append(g.reshape(g.cast(values, result.dtype), shape=(-1, feature.size)))
        joined = g.concat(*columns) if columns else g.cast(first.values, result.dtype)
        offsets = (g.arange(first.rows + 1) * result.size,)
        return Tensors(g.reshape(joined, shape=(-1,)), offsets, faults=first.faults)

    def _problem(self, feature: Feature) -> str | None:
        """Why a feature can't be concatenated, and the start of the fix; None if it can be."""
        dtype = feature.dtype
        if not dtype.is_number and (dtype.family != "decimal" or dtype.is_text):
            fix = "`date_part`" if dtype.is_temporal else "`vocabulary` and `one_hot`"
            return f"is {feature.describe()}. Give it {fix}"
        if self.dtype == "int64" and (
            dtype.family not in ("int", "bool") or dtype.name == "uint64"
        ):
            return f"is {feature.describe()}. Give it `{{cast: int64}}`"
        if feature.size is None:
            return f"is {feature.describe()}, with no fixed size. Give it `pad` or `multi_hot`"
        return "may be missing. Give it `impute`" if feature.optional else None
