"""Replaces listed values by others."""

from dataclasses import replace
from typing import Annotated, Any

import numpy as np
import pyarrow as pa
from pydantic import Field

from shardmill.graphs.plan import Builder
from shardmill.graphs.values import Tensors
from shardmill.schemas.convert.fills import physical_values
from shardmill.schemas.convert.number_cells import survives_float32
from shardmill.schemas.dtypes import BOOL, FLOAT32, FLOAT64, INT64, STRING, DType
from shardmill.schemas.errors import quoted
from shardmill.schemas.features import Feature
from shardmill.schemas.spec.model import Scalar
from shardmill.transforms.step import (
    Step,
    StepError,
    StepInput,
    lookup,
    retyped,
    value_level,
)


class MapValues(Step):
    """Replaces each value that `mapping` lists. Mapping a value to null makes it missing.

    A value that isn't listed becomes `default`. Without a `default` it stays as it is, or rejects
    its row if the dtype changes.
    """

    name = "map_values"

    mapping: Annotated[dict[Scalar, Scalar | None], Field(min_length=1)]
    default: Scalar | None = None

    @classmethod
    def expand(cls, data: Any) -> Any:
        is_long = isinstance(data, dict) and isinstance(data.get("mapping"), dict)
        return data if is_long else {"mapping": data}

    def output(self, step_input: StepInput) -> Feature:
        feature = step_input.feature
        self._keys(feature.dtype)
        result = retyped(feature, self._result_dtype(feature.dtype))
        if None not in self._new_values():
            return result
        if (level := value_level(feature)) is None:
            raise StepError("can't make one value of a tensor missing. Map it to a value.")
        return result.with_nullable_levels([level])

    def lower(self, g: Builder, step_input: StepInput, batch: Tensors, *_: Tensors) -> Tensors:
        have = step_input.feature.dtype
        want, results = self._result_dtype(have), self._new_values()
        there = np.array([result is not None for result in results] + [True])
        new = pa.concat_arrays([physical_values(results, want), pa.nulls(1, want.physical)])
        found = lookup(batch.values, self._keys(have), have, default=len(self.mapping))
        values, unlisted = g.gather(want.to_values(new), found), found == len(self.mapping)
        if "default" not in self.model_fields_set:
            if want == have:
                values = g.where(unlisted, batch.values, values)
            else:
                batch = batch.refusing(
                    unlisted, "is not listed in `map_values`", "list it, or give a `default`"
                )
        valid = dict(batch.valid)
        if not there.all():
            kept = g.gather(there, found)
            valid[len(batch.offsets)] = kept if batch.present is None else kept & batch.present
        return replace(batch, values=values, valid=valid)

    def _new_values(self) -> list[Any]:
        return [
            *self.mapping.values(),
            *([self.default] if "default" in self.model_fields_set else []),
        ]

    def _keys(self, dtype: DType) -> pa.Array:
        """The keys of `mapping` in the feature's dtype. Raises StepError if they don't fit it."""
        if dtype.family in ("float", "complex"):
            raise StepError(f"can't match {dtype} values exactly. Use `cast` or `bucketize` first.")
        keys = physical_values(list(self.mapping), dtype)
        for key, converted in zip(self.mapping, keys, strict=True):
            if not converted.is_valid:
                raise StepError(
                    f"lists {quoted(key)}, which is not a value of this feature, {dtype}."
                )
        if len(keys.unique()) < len(keys):
            raise StepError(f"lists the same {dtype} value twice. Keep one.")
        return keys

    def _result_dtype(self, have: DType) -> DType:
        results = [result for result in self._new_values() if result is not None]
        kinds = set(map(type, results))
        if not kinds or (kinds == {str} and have.family == "bytes"):
            return have
        if kinds in ({str}, {bool}):
            return STRING if kinds == {str} else BOOL
        if not kinds <= {int, float}:
            raise StepError("has new values of different types. Make them all text or all numbers.")
        if (
            kinds == {int}
            and have.family == "int"
            and not physical_values(results, have).null_count
        ):
            return have
        if kinds == {int} and not physical_values(results, INT64).null_count:
            return INT64
        return FLOAT32 if survives_float32(np.array(results, np.float64)) else FLOAT64
