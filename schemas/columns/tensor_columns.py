"""Columns made from NumPy arrays, and the field metadata that says which feature a column holds."""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from shardmill.schemas.columns.parts import Parts, offsets_of, put_together
from shardmill.schemas.dtypes import BYTES, STRING, DType, Values, from_numpy, parse_dtype
from shardmill.schemas.features import Feature

_FEATURE_KEY = b"shardmill.feature"


def field_for(feature: Feature, name: str) -> pa.Field:
    """An Arrow field for a column of type `feature.column_type`, with the feature as metadata."""
    described = json.dumps(replace(feature, name="").to_json())
    return pa.field(name, feature.column_type, metadata={_FEATURE_KEY: described})


def feature_in(field: pa.Field) -> Feature | None:
    """The feature that `field_for` put in a field's metadata, without its name; or None."""
    described = (field.metadata or {}).get(_FEATURE_KEY)
    return Feature.from_json(json.loads(described)) if described else None


def is_array(value: Any) -> bool:
    """Whether this is any library's array, or one of Pillow's images."""
    return hasattr(value, "__array__") or hasattr(type(value), "__array_interface__")


def as_numpy(value: Any) -> np.ndarray:
    """Converts any library's array to NumPy.

    This includes PyTorch tensors that have gradients, lie on a GPU or are bfloat16, all of which
    `np.asarray` refuses.
    """
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        if str(value.dtype) == "torch.bfloat16":
            return np.asarray(value.float()).astype(parse_dtype("bfloat16").numpy)
    return np.asarray(value)


def dtype_of(array: np.ndarray) -> DType | None:
    """The dtype that holds an array's values. Objects must all be str, or all bytes."""
    if array.dtype.kind != "O":
        return from_numpy(array.dtype)
    kinds = {
        issubclass(kind, str) if issubclass(kind, str | bytes) else None
        for kind in set(map(type, array.flat))
    }
    return None if None in kinds or len(kinds) > 1 else STRING if True in kinds else BYTES


def flat_values(array: np.ndarray, dtype: DType) -> Values:
    """An array's values in row-major order, in the physical form of `dtype`."""
    flat = array.reshape(-1)
    if dtype.is_text:
        return pa.array(flat.tolist(), dtype.physical)
    if flat.dtype.kind in "Mm":
        unit = "D" if dtype.family == "date" else dtype.logical.unit
        return flat.astype(f"{flat.dtype.kind}8[{unit}]").view(np.int64)
    return flat.astype(dtype.numpy, copy=False)


def stacked_column(feature: Feature, array: np.ndarray) -> pa.Array:
    """A dense column whose rows are the slices of `array` along its first axis."""
    rows, size = len(array), int(np.prod(array.shape[1:]))
    parts = Parts(flat_values(array, feature.dtype))
    if not feature.is_scalar:
        parts.offsets = [np.arange(rows + 1) * size]
        parts.shapes = np.tile(np.array(array.shape[1:], np.int64), (rows, 1))
    elif array.dtype.kind in "Mm":
        parts.valid[0] = ~np.isnat(array)
    return put_together(feature, parts)


def dense_column(feature: Feature, arrays: Sequence[np.ndarray | None]) -> pa.Array:
    """A dense column with one array, or None, for each row."""
    there = [array for array in arrays if array is not None]
    if not there:
        return pa.nulls(len(arrays), feature.column_type)
    values = flat_values(np.concatenate([array.reshape(-1) for array in there]), feature.dtype)
    parts = Parts(values)
    if not feature.is_scalar:
        parts.shapes = np.array([array.shape for array in there], np.int64)
        parts.offsets = [offsets_of(parts.shapes.prod(axis=1))]
    column = put_together(feature, parts)
    return with_gaps(column, np.array([array is not None for array in arrays]))


def with_gaps(column: pa.Array, valid: np.ndarray) -> pa.Array:
    """Spreads a column's rows over the positions that are `valid`, with null in the others."""
    return column if valid.all() else column.take(pa.array(offsets_of(valid)[:-1], mask=~valid))
