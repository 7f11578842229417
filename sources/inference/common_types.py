"""Chooses one dtype for a column's values, where they came with several."""

from collections.abc import Sequence

import numpy as np

from shardmill.schemas.convert.date_cells import TICKS_PER_SECOND
from shardmill.schemas.dtypes import (
    BYTES,
    FLOAT32,
    FLOAT64,
    STRING,
    UINT64,
    DType,
    from_numpy,
    parse_dtype,
)
from shardmill.schemas.errors import DataError, quoted


def check_zones(counted: Sequence[tuple[DType, int]], name: str) -> None:
    """Raises if a column mixes timestamps that have a time zone with ones that don't."""
    zoned = {bool(d.logical.tz) for d, count in counted if count and d.family == "timestamp"}
    if len(zoned) > 1:
        raise DataError(
            f"The column {quoted(name)} has timestamps with a zone and without one.\n"
            'Say which zone the latter are in, as in `dtype: "timestamp[us, Europe/Paris]"`.'
        )


def common_type(counted: Sequence[tuple[DType, int]], traits: set[str]) -> tuple[DType, bool]:
    """The dtype for values of these dtypes, and whether it had to be chosen by majority."""
    dtypes = {dtype for dtype, count in counted if count} or {dtype for dtype, _ in counted}
    families = {dtype.family for dtype in dtypes}
    if dtypes == {BYTES} and "flat_lists" in traits and "not_utf8" not in traits:
        return STRING, False
    if "written_numbers" in traits and FLOAT64 in dtypes and families <= {"int", "float"}:
        return FLOAT64 if "over_float32" in traits else FLOAT32, False
    if len(dtypes) <= 1:
        return dtypes.pop() if dtypes else STRING, False
    if families == {"int"} and UINT64 in dtypes:
        return UINT64, False
    if families <= {"int", "float", "complex"}:
        held = [np.dtype("float32") if d.name == "bfloat16" else d.numpy for d in dtypes]
        return from_numpy(np.result_type(*held)) or FLOAT64, False
    if families <= {"decimal", "int"}:
        decimals = [
            (d.logical.precision, d.logical.scale) if d.family == "decimal" else (20, 0)
            for d in dtypes
        ]
        scale = max(scale for _, scale in decimals)
        digits = max(precision - scale for precision, scale in decimals) + scale
        return parse_dtype(f"decimal({min(digits, 76)}, {scale})"), False
    zones = {getattr(dtype.logical, "tz", None) for dtype in dtypes}
    if (
        len(families) == 1
        and next(iter(dtypes)).is_temporal
        and (None not in zones or len(zones) == 1)
    ):
        finest = max(dtypes, key=lambda dtype: (TICKS_PER_SECOND[dtype.logical.unit], dtype.name))
        in_utc = f"timestamp[{finest.logical.unit}, UTC]"
        return (finest if len(zones) == 1 else parse_dtype(in_utc)), False
    if families == {"string", "bytes"}:
        return BYTES, False
    if "codes" in traits:
        return BYTES if BYTES in dtypes and "not_utf8" in traits else STRING, True
    numbers = [(dtype, count) for dtype, count in counted if dtype.family in ("int", "float")]
    tally = {dtype: sum(count for other, count in counted if other == dtype) for dtype in dtypes}
    if numbers:
        tally = {dtype: n for dtype, n in tally.items() if dtype.family not in ("int", "float")}
        tally[common_type(numbers, traits)[0]] = sum(count for _, count in numbers)
    return max(tally, key=lambda dtype: (tally[dtype], dtype == STRING, dtype.name)), True
