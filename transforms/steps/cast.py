"""Changes the dtype. A value that the new dtype can't hold is a rejected row."""

from dataclasses import replace

import ml_dtypes
import numpy as np
from pydantic import field_validator

from shardmill.graphs.tensorflow_import import tensorflow
from shardmill.graphs.values import Tensor, Tensors, tf_dtype
from shardmill.schemas.dtypes import FLOAT64, INT64, DType, parse_dtype
from shardmill.schemas.features import Feature
from shardmill.transforms.step import Kernel, Step, StepError, StepInput, as_float64, retyped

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

    def kernel(self, step_input: StepInput) -> Kernel:
        tf, want = tensorflow(), parse_dtype(self.dtype)

        def apply(batch: Tensors) -> Tensors:
            have, values = step_input.feature.dtype, batch.values
            if have == want or (have.is_text and want.is_text):
                return batch
            if want.is_text:
                return replace(batch, values=tf.as_string(values))
            refusal = f"doesn't fit {want}", "cast to a wider dtype, or use `clip` first"
            if have.is_text:
                have = INT64 if want.family == "int" else FLOAT64
                is_number = tf.strings.regex_full_match(
                    values, _WHOLE if have == INT64 else _DECIMAL
                )
                batch = batch.refusing(~is_number, f"is not a number of {want}", "fix the value")
                values = tf.where(is_number, values, "0")
                if have == INT64:
                    values, overflows = _parse_int64(values)
                    batch = batch.refusing(overflows, *refusal)
                else:
                    values = tf.strings.to_number(values, tf.float64)
            elif have.family in ("float", "decimal"):
                have, values = FLOAT64, as_float64(values, have)
            if (wrong := _out_of_range(values, have, want)) is not None:
                batch = batch.refusing(wrong, *refusal)
                values = tf.where(wrong, tf.zeros_like(values), values)
            return replace(batch, values=tf.cast(values, tf_dtype(want)))

        return Kernel(apply)


def _parse_int64(text: Tensor) -> tuple[Tensor, Tensor]:
    """Parses text as int64, with a mask of the overflows, on which `to_number` would raise."""
    tf = tensorflow()
    digits = tf.strings.regex_replace(text, "^[-+]", "")
    sizes = tf.bitcast(tf.strings.to_number(digits, tf.uint64), tf.int64)
    is_negative = tf.strings.substr(text, 0, 1) == "-"
    is_least = is_negative & (sizes == np.iinfo(np.int64).min)
    return tf.where(is_negative, -sizes, sizes), (sizes < 0) & ~is_least


def _out_of_range(values: Tensor, have: DType, want: DType) -> Tensor | None:
    """Which values `want` can't hold; None if it holds all of `have`."""
    tf = tensorflow()
    if have.family == "bool":
        return None
    if want.family == "bool":
        return tf.math.is_nan(values) if have == FLOAT64 else None
    if want.family == "float":
        wide = tf.abs(tf.cast(values, tf.float64))
        return tf.math.is_finite(wide) & (wide > float(ml_dtypes.finfo(want.numpy).max))
    limits = np.iinfo(want.numpy)
    if have == FLOAT64:
        above = (
            values >= float(limits.min)
            if limits.bits == 64 and limits.min
            else values > limits.min - 1.0
        )
        return ~(above & (values < float(limits.max + 1)))
    own = np.iinfo(have.numpy)
    low, high = (
        tf.constant(bound, values.dtype)
        for bound in (max(limits.min, own.min), min(limits.max, own.max))
    )
    return (values < low) | (values > high)
