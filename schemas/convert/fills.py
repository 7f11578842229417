"""Values that a spec gives for a feature, converted to the feature's dtype."""

from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from shardmill.schemas.convert import casts
from shardmill.schemas.convert.number_cells import spelling_of
from shardmill.schemas.dtypes import STRING, DType
from shardmill.schemas.errors import UsageError, quoted


def physical_values(values: Sequence[Any], dtype: DType) -> pa.Array:
    """Spec values as a physical array of `dtype`; null for each that doesn't fit."""
    words = list(map(spelling_of, values))
    rules = casts.CellRules(missing=())
    if dtype.family == "float":
        nan = pa.array([word == "nan" for word in words], pa.bool_())
        cells = pa.array(["0" if word == "nan" else word for word in words], STRING.physical)
        converted = casts.cast(cells, STRING, dtype, rules)[0]
        numbers = dtype.to_values(converted).copy()
        numbers[nan.to_numpy(False)] = float("nan")
        return dtype.to_array(numbers, converted.is_valid().to_numpy(False))
    return casts.cast(pa.array(words, STRING.physical), STRING, dtype, rules)[0]


def physical_fill(value: Any, dtype: DType, where: str) -> bool | int | float | str:
    """Converts a spec's `fill` to the physical form that `Feature.fill` keeps, or raises."""
    converted = physical_values([value], dtype)
    if converted.null_count:
        raise UsageError(
            f"{where}: {quoted(value)} is not a value of the feature's dtype, {dtype}."
        )
    if dtype.is_text:
        return str(converted.cast(pa.large_string())[0].as_py())
    number: bool | int | float = dtype.to_values(converted)[0].real.item()
    return number
