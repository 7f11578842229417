"""Named arrays whose first axis is the row, as NumPy files and checkpoints hold them."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
from pydantic import field_validator

from shardmill.schemas.columns.tensor_columns import dtype_of, field_for, stacked_column
from shardmill.schemas.errors import quoted, suggestion
from shardmill.schemas.features import Feature
from shardmill.schemas.spec.sections import Name, Section, as_list
from shardmill.sources.format import (
    SourceFile,
    Workspace,
)


class ArrayOptions(Section):
    arrays: dict[Name, Name] | None = None

    @field_validator("arrays", mode="before")
    @classmethod
    def _keep_their_names(cls, value: Any) -> Any:
        return value if isinstance(value, dict | None) else {name: name for name in as_list(value)}


def wanted_arrays(file: SourceFile) -> dict[str, str]:
    """The name of the array that the spec chooses for each feature. Empty means all arrays."""
    return file.options.own(ArrayOptions).arrays or {}


def chosen_arrays(available: Mapping[str, Any], file: SourceFile) -> dict[str, Any]:
    """The entries of `available` that the spec chooses, by feature name."""
    for name in wanted_arrays(file).values():
        if name not in available:
            raise file.error(f"it has no array {quoted(name)}. {suggestion(name, available)}")
    wanted = wanted_arrays(file) or {name: name for name in available}
    return {feature: available[name] for feature, name in wanted.items()}


def rows_and_stride(
    arrays: Mapping[str, np.ndarray], file: SourceFile, workspace: Workspace
) -> tuple[int, int]:
    """The arrays' row count, and how many rows make a piece."""
    lengths = {array.shape[:1] for array in arrays.values()}
    if len(lengths) != 1 or () in lengths:
        shapes = ", ".join(
            f"{quoted(name)} {list(a.shape)}" for name, a in list(arrays.items())[:12]
        )
        raise file.error(
            f"its arrays don't share a first dimension: {shapes or 'there are none'}.\n"
            "Choose those that hold the rows, as in `arrays: {image: x_train, label: y_train}`."
        )
    (rows,) = lengths.pop()
    row_bytes = sum(array.nbytes for array in arrays.values()) // max(rows, 1)
    return rows, max(1, workspace.piece_bytes // max(row_bytes, 32))


def array_table(arrays: Mapping[str, np.ndarray], file: SourceFile) -> pa.Table:
    fields, columns = [], []
    for name, array in arrays.items():
        rows = np.asarray(array)
        if (dtype := dtype_of(rows)) is None:
            raise file.error(f"the array {quoted(name)} is {array.dtype}, which no tensor holds.")
        if rows.dtype.kind == "U" and rows.size and not _is_unicode(rows):
            raise file.error(f"the array {quoted(name)} holds text that is not valid Unicode.")
        feature = Feature(name, dtype, shape=array.shape[1:])
        fields.append(field_for(feature, name))
        columns.append(stacked_column(feature, rows))
    return pa.Table.from_arrays(columns, schema=pa.schema(fields))


def _is_unicode(text: np.ndarray) -> bool:
    points = np.frombuffer(text.tobytes(), f"{text.dtype.byteorder}u4")
    return not ((points > 0x10FFFF) | (points >> 11 == 0xD800 >> 11)).any()
