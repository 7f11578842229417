"""Whole splits in memory: as NumPy arrays, an Arrow table or a DataFrame."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from shardmill.reader.blocks import BlockSource
from shardmill.reader.numpy.arrays import ArrayColumn
from shardmill.reader.options import CheckedOptions, Names
from shardmill.reader.projection import check_missing, chosen_features, project
from shardmill.reader.row_values import known_shapes, natural_rows
from shardmill.reader.selection import Selection, select
from shardmill.records.example.decode import Decoder
from shardmill.records.manifest import Stored
from shardmill.schemas.columns.parts import Parts, dense_offsets, nest, put_together, take_apart
from shardmill.schemas.errors import UsageError, listed, quoted
from shardmill.schemas.features import Feature

_ARRAY_OPTIONS = ("features", "label", "weight", "masks", "pad", "pad_value")
_DECODED_BYTES = 4 << 20


def to_numpy(stored: Stored, split: str, given: Mapping[str, Any]) -> Any:
    if unknown := [name for name in given if name not in _ARRAY_OPTIONS]:
        raise UsageError(
            f"to_numpy has no option {quoted(unknown[0])}. It takes {listed(_ARRAY_OPTIONS)}; for "
            "the others use batches."
        )
    selection = select(stored.manifest, split)
    projection = project(stored.manifest, selection.splits, CheckedOptions(batch_size=1, **given))
    check_missing(projection, selection.splits)
    arrays: dict[str, Any] = {}
    for feature, parts in _columns(stored, selection, list(projection.forms)):
        found = ArrayColumn(projection.forms[feature.name], parts).batches([0, selection.rows])
        arrays |= {key: batches[0] for key, batches in found.items()}
    return projection.pack(arrays)


def to_arrow(stored: Stored, split: str, features: Names | None) -> pa.Table:
    return arrow_table(_chosen_columns(stored, split, features))


def arrow_table(columns: Iterable[tuple[Feature, Parts]]) -> pa.Table:
    return pa.table({feature.name: logical_column(feature, parts) for feature, parts in columns})


def to_pandas(stored: Stored, split: str, features: Names | None) -> Any:
    return data_frame(_chosen_columns(stored, split, features))


def data_frame(decoded: Iterable[tuple[Feature, Parts]]) -> Any:
    import pandas as pd

    columns = {}
    for feature, parts in decoded:
        if not feature.is_scalar:
            cells = np.fromiter(natural_rows(feature, parts), object, parts.rows)
            columns[feature.name] = pd.Series(cells, dtype=object)
        elif feature.optional and feature.dtype.family in ("int", "bool"):
            # pandas would otherwise make floats of them, and lose large integers.
            masked = (
                pd.arrays.IntegerArray if feature.dtype.family == "int" else pd.arrays.BooleanArray
            )
            columns[feature.name] = pd.Series(masked(parts.values, ~parts.is_valid(0), copy=True))
        elif feature.dtype.family == "complex":
            columns[feature.name] = pd.Series(parts.values).where(parts.is_valid(0))
        else:
            columns[feature.name] = logical_column(feature, parts).to_pandas()
    return pd.DataFrame(columns)


def _chosen_columns(stored: Stored, split: str, features: Any) -> Iterator[tuple[Feature, Parts]]:
    selection = select(stored.manifest, split)
    return _columns(
        stored, selection, chosen_features(stored.manifest.schema, selection.splits, features)
    )


def _columns(
    stored: Stored, selection: Selection, names: list[str]
) -> Iterator[tuple[Feature, Parts]]:
    schema = stored.manifest.schema
    decoder = Decoder.of(stored, names)
    source = BlockSource(stored)
    source.check_sizes(selection)
    stride = max(_DECODED_BYTES // source.row_bytes(selection), 1)
    arrays: dict[str, list[pa.Array]] = {name: [] for name in names}
    for start in range(0, selection.rows, stride):
        records = source.gather(selection, np.arange(start, min(start + stride, selection.rows)))
        for name, parts in decoder.decode(records).items():
            arrays[name].append(put_together(schema[name], parts))
    for name in names:
        column = pa.chunked_array(arrays.pop(name), schema[name].column_type)
        yield schema[name], take_apart(schema[name], column)


def logical_column(feature: Feature, parts: Parts) -> pa.Array:
    """A feature as an Arrow column of its logical type.

    Tensors become nested lists, and sparse ones a struct of indices, values and dense_shape.
    """
    array = _logical_values(feature, parts)
    if feature.is_scalar:
        return array
    offsets = parts.offsets
    if feature.kind == "dense":
        offsets = dense_offsets(known_shapes(feature, parts) * parts.is_valid(0)[:, None])
    if feature.kind == "sparse":
        assert parts.indices is not None
        members = {
            "indices": nest(offsets[0], _lists(parts.indices)),
            "values": nest(offsets[0], array),
            "dense_shape": _lists(known_shapes(feature, parts)),
        }
        missing = pa.array(~parts.is_valid(0))
        return pa.StructArray.from_arrays(list(members.values()), list(members), mask=missing)
    for level in reversed(range(len(offsets))):
        array = nest(offsets[level], array, parts.valid.get(level))
    return array


def _logical_values(feature: Feature, parts: Parts) -> pa.Array:
    """The flat values as Arrow. It lacks bfloat16 and complex, which become float32 and structs."""
    dtype, valid = feature.dtype, parts.present
    missing = None if valid is None else pa.array(~valid)
    if dtype.name == "bfloat16":
        return pa.array(parts.values.astype(np.float32), mask=None if valid is None else ~valid)
    if dtype.family == "complex":
        members = [pa.array(parts.values.real), pa.array(parts.values.imag)]
        return pa.StructArray.from_arrays(members, ["real", "imag"], mask=missing)
    return dtype.to_logical(dtype.to_array(parts.values, valid))


def _lists(matrix: np.ndarray) -> pa.Array:
    return nest(np.arange(len(matrix) + 1) * matrix.shape[1], pa.array(matrix.reshape(-1)))
