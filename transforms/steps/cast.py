"""Changes the dtype. A value that the new dtype can't hold is a rejected row."""

from dataclasses import replace

import ml_dtypes
import numpy as np
from pydantic import field_validator

from shardmill.graphs.plan import Builder, Value
from shardmill.graphs.values import Tensors
from shardmill.schemas.dtypes import FLOAT64, INT64, DType, parse_dtype
from shardmill.schemas.features import Feature
from shardmill.transforms.step import (
    Step,
    StepError,
    StepInput,
    as_float64,
    as_text,
    retyped,
)

_WHOLE = r"[-+]?[0-9]{1,19}"
_DECIMAL = r"[-+]?([0-9]{1,99}\.?[0-9]{0,99}|\.[0-9]{1,99})([eE][-+]?[0-9]{1,3})?"


class Cast(Step):
    """Changes the dtype. Floats become integers by dropping the fraction, and only 0 is false."""

    name = "cast"
    main = "dtype"
    names_dtype = True

    dtype: str

    @field_validator("dtype")
    @classmethod
    def _canonical_name(cls, name: str) -> str:
        return parse_dtype(name).name

    def output(self, step_input: StepInput) -> Feature:
        have, want = step_input.feature.dtype, parse_dtype(self.dtype)
        if have == want:
            return step_input.feature
        to_numbers = want.is_number and have.family != "complex"
        to_text = want.family in ("string", "bytes") and have.family in ("int", "bool", "string")
        if not (to_numbers or to_text) or (have.is_text and want.family == "bool"):
            raise StepError(f"can't turn {have} into {want}. Declare the dtype under `features`.")
        return retyped(step_input.feature, want)

    def lower(self, g: Builder, step_input: StepInput, batch: Tensors, *_: Tensors) -> Tensors:
        have, want, values = step_input.feature.dtype, parse_dtype(self.dtype), batch.values
        if have == want or want.is_text:
            return batch if have == want else replace(batch, values=as_text(values))
        refusal = f"doesn't fit {want}", "cast to a wider dtype, or use `clip` first"
        if have.is_text:
            have = INT64 if want.family == "int" else FLOAT64
            is_number = g.matches(values, pattern=f"^{_WHOLE if have == INT64 else _DECIMAL}$")
            batch = batch.refusing(~is_number, f"is not a number of {want}", "fix the value")
            values = g.where(is_number, values, "0")
            if have == INT64:
                values, overflows = _parse_int64(g, values)
                batch = batch.refusing(overflows, *refusal)
            else:
                values = g.parse(values, dtype="float64")
        elif have.family in ("float", "decimal"):
            have, values = FLOAT64, as_float64(values, have)
        if (wrong := _out_of_range(g, values, have, want)) is not None:
            batch = batch.refusing(wrong, *refusal)
            values = g.where(wrong, 0, values)
        return replace(batch, values=g.cast(values, want))


def _parse_int64(g: Builder, text: Value) -> tuple[Value, Value]:
    """Parses text as int64, with a mask of the overflows, on which `parse` would raise."""
    digits = g.substitute(text, pattern="^[-+]", rewrite="")
    sizes = g.cast(g.parse(digits, dtype="uint64"), INT64)
    is_negative = g.matches(text, pattern="^-")
    is_least = is_negative & (sizes == np.iinfo(np.int64).min)
    return g.where(is_negative, -sizes, sizes), (sizes < 0) & ~is_least


def _out_of_range(g: Builder, values: Value, have: DType, want: DType) -> Value | None:
    """Which values `want` can't hold; None if it holds all of `have`."""
    if have.family == "bool":
        return None
    if want.family == "bool":
        return g.is_nan(values) if have == FLOAT64 else None
    if want.family == "float":
        wide = abs(g.cast(values, FLOAT64))
        return (wide < np.inf) & (wide > float(ml_dtypes.finfo(want.numpy).max))
    limits = np.iinfo(want.numpy)
    if have == FLOAT64:
        above = (
            values >= float(limits.min)
            if limits.bits == 64 and limits.min
            else values > limits.min - 1.0
        )
        return ~(above & (values < float(limits.max + 1)))
    own = np.iinfo(have.numpy)
    return (values < max(limits.min, own.min)) | (values > min(limits.max, own.max))
