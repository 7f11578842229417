"""Turns rows of Python values into Arrow tables without changing any value.

`pyarrow.array` would round a large integer that stands beside a float, and refuses a whole batch
for one odd value. Here rows whose types disagree go into separate tables instead.
"""

import datetime
import decimal
import itertools
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from shardmill.schemas.columns.arrow_tree import MAX_COLUMNS, MAX_DEPTH
from shardmill.schemas.columns.parts import offsets_of
from shardmill.schemas.columns.sparse_values import (
    SparseValue,
    is_sparse,
    sparse_column,
    sparse_value,
)
from shardmill.schemas.columns.tensor_columns import (
    as_numpy,
    dense_column,
    dtype_of,
    field_for,
    is_array,
)
from shardmill.schemas.dtypes import from_numpy
from shardmill.schemas.errors import DataError, quoted
from shardmill.schemas.faults import Fault
from shardmill.schemas.features import Feature

# The limit on a batch's objects times their distinct keys. A key takes memory in every object,
# even in those that lack it.
MAX_CELLS = 100_000_000
MIXED_LIST = "one list holds values of different types"
_SCALARS: dict[type, pa.DataType | None] = {
    bool: pa.bool_(),
    int: pa.int64(),
    float: pa.float64(),
    str: pa.large_string(),
    bytes: pa.large_binary(),
    bytearray: pa.large_binary(),
    datetime.datetime: None,
    datetime.date: pa.date32(),
    datetime.time: pa.time64("us"),
    datetime.timedelta: pa.duration("us"),
    decimal.Decimal: None,
}


class _Disagreement(Exception):
    """Raised for the `entries` whose type doesn't fit the rest of their column.

    Without a `reason` they can go into a table of their own. With one, they are faults.
    """

    def __init__(self, entries: Sequence[int] | np.ndarray, reason: str | None = None) -> None:
        self.entries = np.asarray(entries)
        self.reason = reason
        self.path: list[str] = []


def tables_of(
    rows: Sequence[Mapping[Any, Any]],
) -> tuple[list[tuple[pa.Table, np.ndarray]], list[Fault]]:
    """Converts rows to tables, each with its rows' positions, and faults for the other rows."""
    tables, faults = [], []
    pending = [np.arange(len(rows))]
    while pending:
        positions = pending.pop()
        if not len(positions):
            continue
        try:
            fields, columns = _members([rows[at] for at in positions.tolist()], 0, in_list=False)
        except _Disagreement as odd:
            apart = np.zeros(len(positions), bool)
            apart[odd.entries] = True
            if odd.reason is None and apart.all():
                # The types disagree inside single rows.
                odd.reason = MIXED_LIST
            pending.append(positions[~apart])
            if odd.reason is None:
                pending.append(positions[apart])
            else:
                column = "/".join(reversed(odd.path))
                faults += [Fault(int(row), column, odd.reason) for row in positions[apart]]
            continue
        struct = pa.StructArray.from_arrays(columns, fields=fields) if fields else None
        struct = pa.array([{}] * len(positions)) if struct is None else struct
        tables.append((pa.Table.from_struct_array(struct), positions))
    return tables, faults


def _members(
    groups: Sequence[Any], depth: int, *, in_list: bool
) -> tuple[list[pa.Field], list[pa.Array]]:
    """Converts dicts or tuples to an Arrow field and a column for each key that any of them has."""
    groups = [_as_mapping(group) for group in groups]
    fields, columns = [], []
    keys = dict.fromkeys(itertools.chain.from_iterable(groups))
    if len(keys) > MAX_COLUMNS or len(keys) * len(groups) > MAX_CELLS:
        raise DataError(
            f"{len(groups):,} object(s) have {len(keys):,} different keys, such as "
            f"{quoted(next(reversed(keys)))}. Each key is a column, so that is too many.\n"
            "If the keys are data, such as ids, write them as a list of key and value objects."
        )
    for key in keys:
        try:
            field, column = _column(str(key), [group.get(key) for group in groups], depth, in_list)
        except _Disagreement as odd:
            odd.path.append(str(key))
            raise
        fields.append(field)
        columns.append(column)
    return fields, columns


def _as_mapping(group: Any) -> Mapping[Any, Any]:
    if isinstance(group, tuple):
        return dict(zip(getattr(group, "_fields", range(len(group))), group, strict=True))
    return group or {}


def _column(name: str, values: list[Any], depth: int, in_list: bool) -> tuple[pa.Field, pa.Array]:
    """Converts one key's values to an Arrow field and column, or raises `_Disagreement`."""
    types = set(map(type, values)) - {type(None)}
    if not types <= {bool, int, float, str, bytes, list, dict}:
        values = [_unwrapped(value, in_list) for value in values]
        if any(isinstance(value, list) for value in values):  # Arrays among lists are lists too.
            values = [_unwrapped(value, True) for value in values]
        types = set(map(type, values)) - {type(None)}
    if not types:
        return pa.field(name, pa.null()), pa.nulls(len(values))
    if len(types) == 1 and types <= {bool, float, str, bytes, list, dict}:
        kind: Hashable = types.pop()
    else:
        kind = _common_kind(values)
    there = np.array([value is not None for value in values])
    if depth >= MAX_DEPTH:
        raise _Disagreement(np.flatnonzero(there), f"it nests over {MAX_DEPTH} levels deep")
    if isinstance(kind, Feature):
        shapes = np.array([value.shape for value in values if value is not None])
        same = (shapes == shapes[0]).all(axis=0)
        shape = tuple(
            int(dim) if fixed else None for dim, fixed in zip(shapes[0], same, strict=True)
        )
        feature = Feature("", kind.dtype, kind.kind, shape)
        if kind.kind == "sparse":
            if in_list:
                raise _Disagreement(np.flatnonzero(there), "a list can't hold sparse tensors")
            return field_for(feature, name), sparse_column(feature, values)
        arrays = [None if value is None else np.asarray(value) for value in values]
        return field_for(feature, name), dense_column(feature, arrays)
    if kind is dict:
        fields, columns = _members(values, depth + 1, in_list=in_list)
        array = pa.array([{} if value else None for value in there], pa.struct([]))
        if fields:
            array = pa.StructArray.from_arrays(columns, fields=fields, mask=pa.array(~there))
    elif kind is list:
        offsets = offsets_of(np.array([len(value or ()) for value in values]))
        entries = list(itertools.chain.from_iterable(value or () for value in values))
        try:
            inner, column = _column("item", entries, depth + 1, True)
        except _Disagreement as odd:
            odd.entries = np.searchsorted(offsets, odd.entries, side="right") - 1
            raise
        type_ = pa.large_list(inner)
        array = pa.LargeListArray.from_arrays(offsets, column, type_, mask=pa.array(~there))
    else:
        array = _scalars(values, kind)
    return pa.field(name, array.type), array


def is_structured(value: Any) -> bool:
    """Whether this is a NumPy array or record with named fields."""
    return isinstance(value, np.ndarray | np.void) and value.dtype.names is not None


def _unwrapped(value: Any, in_list: bool) -> Any:
    """Converts a value of any framework to NumPy or plain Python.

    A tensor becomes a list if it is ragged, or is itself inside a list.
    """
    if type(value).__name__ in ("NAType", "NaTType") or value is np.ma.masked:
        return None
    if type(value).__name__ == "Period":
        return str(value)
    if type(value).__name__ == "Interval":
        return {"left": value.left, "right": value.right}
    if is_sparse(value):
        return sparse_value(value)
    if is_structured(value):
        return {name: value[name] for name in value.dtype.names}
    if isinstance(value, np.ma.MaskedArray):
        # Always a list, so that rows with and without a masked entry are of one kind.
        return list(value) if value.ndim else _unwrapped(value[()], in_list)
    if type(value).__name__ == "RaggedTensor":
        return [_unwrapped(row, True) for row in value]
    if isinstance(value, np.str_ | np.bytes_):
        return value.item()
    if isinstance(value, complex) or (is_array(value) and not isinstance(value, np.generic)):
        value = as_numpy(value)
        if value.ndim == 0:
            return _unwrapped(value[()], in_list) if value.dtype.kind in "OUSMm" else value[()]
        if in_list or (dtype_of(value) is None and value.dtype.kind == "O"):
            return list(value)
    is_time = isinstance(value, np.datetime64 | np.timedelta64)
    return None if is_time and np.isnat(value) else value


def _kind(value: Any) -> Hashable:
    """A key that is equal for values that can share a column, or None if no column holds this."""
    if isinstance(value, np.ndarray | np.generic):
        dtype = dtype_of(value) if isinstance(value, np.ndarray) else from_numpy(value.dtype)
        return dtype and Feature("", dtype, shape=(None,) * value.ndim)
    if isinstance(value, SparseValue):
        dtype = dtype_of(value.values)
        return dtype and Feature("", dtype, "sparse", (None,) * len(value.shape))
    if isinstance(value, Mapping | tuple):
        return dict
    if isinstance(value, list):
        return list
    if isinstance(value, int) and not isinstance(value, bool):
        if abs(value) <= 1 << 53:
            return int
        if -(1 << 63) <= value < 1 << 63:
            return "int64"
        return "uint64" if 0 < value < 1 << 64 else "huge"
    if isinstance(value, datetime.datetime):
        return datetime.datetime, value.tzinfo is None
    return next((kind for kind in _SCALARS if isinstance(value, kind)), None)


def _common_kind(values: list[Any]) -> Hashable:
    """The `_kind` that holds all the values. Raises `_Disagreement` if there is none."""
    kinds = {at: _kind(value) for at, value in enumerate(values) if value is not None}
    counts = Counter(kinds.values())
    if None in counts:
        entries = [at for at, kind in kinds.items() if kind is None]
        odd = values[entries[0]]
        what = f"{odd.dtype} array" if isinstance(odd, np.ndarray) else type(odd).__name__
        raise _Disagreement(entries, f"a value of type {quoted(what)} can't be stored")
    if counts.keys() == {int, float}:
        return float
    for whole in ("huge", "uint64", "int64"):
        if whole in counts and counts.keys() <= {int, "int64", "uint64", "huge"}:
            negative = whole == "uint64" and min(values[at] for at in kinds) < 0
            return "huge" if negative else whole
    commonest = counts.most_common(1)[0][0]
    if len(counts) > 1:
        raise _Disagreement([at for at, kind in kinds.items() if kind != commonest])
    return commonest


def _scalars(values: list[Any], kind: Any) -> pa.Array:
    """Converts scalars of one `_kind` to Arrow. Raises `_Disagreement` for any that don't fit."""
    type_ = _SCALARS.get(kind)
    if kind is datetime.time and (zoned := [at for at, v in enumerate(values) if v and v.tzinfo]):
        raise _Disagreement(zoned, "no dtype holds a time of day with a zone; give it a date")
    if kind == "huge":
        digits = max(len(str(abs(value))) for value in values if value is not None)
        type_ = pa.decimal256(76, 0) if digits > 38 else pa.decimal128(38, 0)
    elif isinstance(kind, str):
        type_ = pa.type_for_alias(kind)
    elif kind is datetime.timedelta or isinstance(kind, tuple):
        fine = any(getattr(v, "nanosecond", 0) or getattr(v, "nanoseconds", 0) for v in values)
        by_zone = {str(getattr(v, "tzinfo", None)): v for v in values if v is not None}
        zone = getattr(pa.infer_type(values), "tz", None) if len(by_zone) == 1 else "UTC"
        unit = "ns" if fine else "us"
        type_ = pa.timestamp(unit, zone) if isinstance(kind, tuple) else pa.duration(unit)
    try:
        return pa.array(values, type_)
    except (ValueError, TypeError, OverflowError):
        failed = []
        for at, value in enumerate(values):
            try:
                pa.array([value], type_)
            except (ValueError, TypeError, OverflowError):
                failed.append(at)
        reason = "the text is not valid Unicode" if kind is str else "the value is out of range"
        raise _Disagreement(failed or range(len(values)), reason) from None
