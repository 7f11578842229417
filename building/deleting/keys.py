"""Reads the file of `--keys`: a CSV or Parquet table whose columns name features."""

from collections.abc import Container

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

from shardmill.records.files import storage
from shardmill.rows.operations.tracked_rows import one_value
from shardmill.schemas.columns.parts import contiguous
from shardmill.schemas.convert.casts import CellRules
from shardmill.schemas.convert.conform import conform
from shardmill.schemas.dtypes import STRING
from shardmill.schemas.errors import DataError, UsageError, printable, quoted, suggestion
from shardmill.schemas.features import Feature, RowSchema


def read_cells(path: str) -> pa.Table:
    """Reads a CSV or Parquet file, with every column as text."""
    try:
        content = pa.py_buffer(storage.read(path))
        if path.lower().endswith(".parquet"):
            table = pyarrow.parquet.read_table(pa.BufferReader(content))
            return table.cast(pa.schema((name, pa.large_string()) for name in table.column_names))
        options = (
            pyarrow.csv.ReadOptions(use_threads=False),
            pyarrow.csv.ParseOptions(newlines_in_values=True),
        )
        names = pyarrow.csv.read_csv(pa.BufferReader(content), *options).column_names
        as_text = pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.large_string()))
        return pyarrow.csv.read_csv(pa.BufferReader(content), *options, as_text)
    except (OSError, ValueError, pa.ArrowException) as error:
        reason = printable(str(getattr(error, "strerror", None) or error).split("\n")[0])
        raise DataError(
            f"{storage.shown(path)} can't be read: {reason.rstrip('.')}.\nGive a Parquet file, or "
            "a UTF-8 CSV file whose first line names the features."
        ) from None


def check_columns(cells: pa.Table, path: str, schema: RowSchema) -> None:
    """Raises unless each column names a different scalar feature of `schema`."""
    names, where = cells.column_names, storage.shown(path)
    if unknown := [name for name in names if name not in schema]:
        raise UsageError(
            f"{where}: its first line must name features, with commas between them, and there is "
            f"no {quoted(unknown[0])}. {suggestion(unknown[0], schema.names)}"
        )
    if len(set(names)) < len(names):
        raise UsageError(f"{where}: its first line names a feature twice. Keep one.")
    for name in names:
        one_value(schema, name, where)


def typed_keys(cells: pa.Table, path: str, schema: RowSchema, stripped: Container[str]) -> pa.Table:
    """Converts the cells to their features' dtypes. Raises for a value that doesn't fit.

    The `stripped` features lose the spaces around their text, as they did in the source.
    """
    columns = {}
    for name in cells.column_names:
        have, wanted = Feature(name, STRING, nullable=(0,)), Feature(name, schema[name].dtype)
        rules = CellRules((), strip_spaces=name in stripped)
        columns[name], faults = conform(contiguous(cells[name]), have, wanted, rules)
        if faults:
            fault = min(faults, key=lambda fault: fault.row)
            raise DataError(
                f"{storage.shown(path)}, key {fault.row + 1}, column {quoted(name)}: "
                f"{fault.reason}.\nFix it, or take it out. Nothing was deleted."
            )
    return pa.table(columns)
