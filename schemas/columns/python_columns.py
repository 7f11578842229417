"""Turns columns that a program holds (arrays, lists, Series) into Arrow tables."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from shardmill.schemas.columns.python_rows import tables_of
from shardmill.schemas.columns.sparse_values import SparseRows, is_scipy
from shardmill.schemas.columns.tensor_columns import as_numpy, dtype_of, field_for, stacked_column
from shardmill.schemas.dtypes import from_numpy
from shardmill.schemas.errors import DataError, quoted
from shardmill.schemas.faults import Fault
from shardmill.schemas.features import Feature


def as_column(values: Any, name: str) -> Any:
    """Converts one feature's values to a sliceable column that `columns_table` accepts."""
    masked = isinstance(values, np.ma.MaskedArray) and np.ma.is_masked(values)
    if masked or isinstance(values, pa.Array | pa.ChunkedArray | list):
        column = values
    elif is_scipy(values):
        column = SparseRows(values) if values.ndim == 2 else values.toarray()
    elif isinstance(values, range | tuple):
        column = list(values)
    elif type(values).__module__.startswith("pandas") and values.ndim == 1:
        column = _series(values)
    elif type(values).__name__ == "RaggedTensor":
        column = list(values)
    else:
        column = as_numpy(values)
    if getattr(column, "ndim", 1) == 0:
        raise DataError(
            f"{quoted(name)} is a single value, but each entry of a dict or tuple must hold all "
            "rows. For one row, put it in a list."
        )
    return column


def frame_columns(frame: Any) -> dict[str, Any]:
    """A DataFrame's columns by name, including its index unless that is unnamed integers."""
    columns = []
    if any(frame.index.names) or frame.index.dtype.kind not in "iu":
        columns += list(frame.index.to_frame(index=False).items())
        columns = [("index", columns[0][1])] if frame.index.names == [None] else columns
    found = {}
    for key, series in [*columns, *frame.items()]:
        name = "/".join(map(str, key)) if isinstance(key, tuple) else str(key)
        if name in found and not (
            key in frame.index.names
            and series.tolist() == frame.index.get_level_values(key).tolist()
        ):
            raise DataError(f"The DataFrame has two columns named {quoted(name)}. Rename one.")
        found[name] = _series(series)
    return found


def columns_table(
    columns: Mapping[str, Any],
) -> tuple[list[tuple[pa.Table, np.ndarray]], list[Fault]]:
    """Converts columns of equal length to tables, each with its rows' positions, and faults.

    As in `python_rows.tables_of`, rows whose types disagree go into separate tables.
    """
    typed: dict[str, tuple[pa.Field, Any]] = {}
    loose: dict[str, Any] = {}
    for name, column in columns.items():
        if isinstance(column, np.ma.MaskedArray):
            loose[name] = column
        elif isinstance(column, SparseRows):
            if (held := from_numpy(column.dtype)) is None:
                raise DataError(f"{quoted(name)} is {column.dtype}, which no tensor holds.")
            feature = Feature(name, held, "sparse", column.shape[1:])
            typed[name] = (field_for(feature, name), column.column(feature))
        elif isinstance(column, pa.Array | pa.ChunkedArray):
            typed[name] = (pa.field(name, column.type), column)
        elif isinstance(column, np.ndarray) and (dtype := dtype_of(column)):
            feature = Feature(name, dtype, shape=column.shape[1:])
            typed[name] = (field_for(feature, name), stacked_column(feature, column))
        else:
            loose[name] = column
    rows = len(next(iter(columns.values())))
    tables = [(pa.table({}), np.arange(rows))]
    faults: list[Fault] = []
    if loose:
        tables, faults = tables_of(
            [dict(zip(loose, row, strict=True)) for row in zip(*loose.values(), strict=True)]
        )
    joined = []
    for table, positions in tables:
        members = {
            name: (field, column if len(positions) == rows else column.take(positions))
            for name, (field, column) in typed.items()
        } | {field.name: (field, table[field.name]) for field in table.schema}
        fields, arrays = zip(*(members[name] for name in columns), strict=True)
        joined.append((pa.Table.from_arrays(list(arrays), schema=pa.schema(fields)), positions))
    return joined, faults


def without_nan(objects: Any) -> list[Any]:
    """The objects as a list, with None for NaN, which is how pandas marks a missing object."""
    return [None if isinstance(v, float) and v != v else v for v in objects.tolist()]


def _series(series: Any) -> Any:
    """Converts a pandas Series to a NumPy array, an Arrow array or a list, losing no value."""
    if type(series.dtype).__name__ == "SparseDtype":
        series = np.asarray(series)
    if isinstance(series.dtype, np.dtype):
        return without_nan(series) if series.dtype == object else np.asarray(series)
    array = getattr(series, "array", series)
    if hasattr(array, "categories"):
        categories = _series(array.categories)
        if isinstance(categories, list):
            return [None if code < 0 else categories[code] for code in array.codes.tolist()]
        values = pa.array(categories) if isinstance(categories, np.ndarray) else categories
        return values.take(pa.array(array.codes, mask=array.codes < 0))
    try:
        return pa.array(array)
    except (pa.ArrowException, TypeError):
        return without_nan(array.astype(object))
