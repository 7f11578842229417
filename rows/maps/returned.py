"""Turns what one call of a map returned into Arrow tables."""

import contextlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from shardmill.records.files.tables import read_table, to_buffer
from shardmill.rows.maps.function import Call
from shardmill.schemas.columns.python_columns import as_column, columns_table, frame_columns
from shardmill.schemas.errors import quoted
from shardmill.schemas.faults import Fault
from shardmill.sources.spooling import Tables


@dataclass(frozen=True)
class Returned:
    """The columns that one call of a map returned.

    Attributes:
      names: The names of all the columns.
      tables: The columns that the call changed, in several tables if their values' types disagree.
      faults: For the rows with a value that can't be stored.
      unsure: The columns of whole numbers that pandas held as floats, so that they may be either.
    """

    names: tuple[str, ...]
    tables: Tables
    faults: list[Fault]
    unsure: frozenset[str] = frozenset()


class Misreturned(ValueError):
    """A map returned something unusable. The message is a clause to follow "the map"."""


def returned_by(call: Call, loaded: Collection[str]) -> Returned:
    """Converts what a call returned to Arrow. Raises `Misreturned` if it has the wrong form.

    The `loaded` columns count as changed, since the rows hold just their files' paths.
    """
    result, given, count = call.returned, call.given, len(call.rows)
    if result is given and not loaded:
        return Returned(tuple(given.column_names), [(pa.table({}), call.rows)], [])
    series: dict[str, Any] = {}
    if isinstance(result, Mapping):
        series = {str(n): _in_order(c) for n, c in result.items() if hasattr(c, "iloc")}
        columns = {str(n): as_column(series.get(str(n), c), str(n)) for n, c in result.items()}
    elif hasattr(result, "iloc") and result.ndim == 2:
        result = _in_order(result)
        series, columns = dict(result.items()), frame_columns(result)
    elif hasattr(result, "columns") and hasattr(result, "__arrow_c_stream__"):
        table = pa.table(result)
        if len(set(table.column_names)) < table.num_columns:
            twice = max(table.column_names, key=table.column_names.count)
            raise Misreturned(f"returned two columns named {quoted(twice)}. Use `set_column`")
        columns = dict(zip(table.column_names, table.columns, strict=True))
    else:
        what = "None" if result is None else f"a {type(result).__name__}"
        raise Misreturned(f"returned {what}. Return a table, a DataFrame or a dict of columns")
    if not columns:
        raise Misreturned("returned no column. Return those to add or to replace")
    for name, column in columns.items():
        if len(column) != count:
            raise Misreturned(
                f"got {count:,} rows, and returned {len(column):,} of {quoted(name)}. Return one "
                "for each, and use `filter` or `explode` to change their number"
            )
    own = {n: c for n, c in zip(given.column_names, given.columns, strict=True) if n not in loaded}
    unsure = set()
    for name in series.keys() & own.keys():
        if (restored := _before_pandas(series[name], own[name])) is not None:
            columns[name] = restored
            unsure |= {name} if _is_float_in_pandas(own[name]) else set()
    changed = {name: c for name, c in columns.items() if not _is_same(c, own.get(name))}
    tables, faults = columns_table(changed) if changed else ([(pa.table({}), np.arange(count))], [])
    return Returned(
        tuple(columns),
        # They are copied, since the function may fill the same arrays again in its next call.
        [(read_table(to_buffer(table)), call.rows[at]) for table, at in tables],
        [replace(fault, row=int(call.rows[fault.row])) for fault in faults],
        frozenset(unsure),
    )


def _in_order(data: Any) -> Any:
    """A DataFrame or Series in the given rows' order, if its index still says which each one is."""
    rows = data.index.get_level_values(-1)
    is_given = rows.name is None and rows.dtype.kind in "iu"
    if is_given and np.array_equal(np.sort(rows), np.arange(len(rows))):
        return data.iloc[np.argsort(rows)].reset_index(drop=True)
    return data


def _before_pandas(series: Any, given: pa.ChunkedArray) -> Any:
    """Undoes what pandas did to a given column's type. None if the function has changed it."""
    if series.reset_index(drop=True).equals(given.to_pandas()):
        return given
    if (
        _is_float_in_pandas(given)
        and series.dtype == np.float64
        and not (series.abs() > 2**53).any()
    ):
        with contextlib.suppress(pa.ArrowInvalid):
            return pa.array(series, from_pandas=True).cast(given.type)
    return None


def _is_float_in_pandas(column: pa.ChunkedArray) -> bool:
    return bool(pa.types.is_integer(column.type) and column.null_count)


def _is_same(column: Any, given: pa.ChunkedArray | None) -> bool:
    """Whether a column is the very memory that the function was given."""
    if given is None or getattr(column, "type", None) != given.type:
        return False
    chunks = getattr(column, "chunks", [column])
    return len(chunks) == given.num_chunks and all(map(_shares_memory, chunks, given.chunks))


def _shares_memory(one: pa.Array, other: pa.Array) -> bool:
    pairs = zip(one.buffers(), other.buffers(), strict=True)
    return one.offset == other.offset and all(
        a is b or (a is not None and b is not None and a.address == b.address) for a, b in pairs
    )
