"""Gives exact types to the PostgreSQL columns that its ADBC driver leaves as text or bytes."""

from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.schemas.columns.parts import contiguous, text_array, text_buffers
from shardmill.schemas.dtypes import decimal_type
from shardmill.schemas.errors import quoted

_TYPE, _MODIFIER = b"POSTGRESQL:type", b"POSTGRESQL:typmod"
# The driver turns an infinite date or timestamp into a value below these.
_LEAST_DAY, _LEAST_MICROSECOND = -(1 << 30), -(1 << 62)
_PRECISIONS = (18, 38, 76)
_FETCH_BYTES, _FETCH_ROWS = 2 << 20, 20_000
_UUID_DASHES = (8, 12, 16, 20)


def next_count(count: int, fetched: pa.Table) -> int:
    """How many rows to fetch next. It grows slowly, as the first rows may be short by chance."""
    return max(1, min(4 * count, _FETCH_ROWS, count * _FETCH_BYTES // max(1, fetched.nbytes)))


class ResultConverter:
    """Converts the batches of one query's result, and tracks the digits of its `numeric` columns.

    A `numeric` with no declared precision gets one that holds all of the result's values.
    """

    def __init__(self) -> None:
        self._digits: dict[str, tuple[int, int]] = {}
        self._declared: dict[str, tuple[int, int]] = {}

    def typed(self, table: pa.Table) -> pa.Table:
        """A batch with UUIDs and numerics as text. Raises ValueError for what no dtype holds."""
        columns = (
            self._column(f, contiguous(c)) for f, c in zip(table.schema, table.columns, strict=True)
        )
        return pa.Table.from_arrays(list(columns), table.column_names)

    def decimals(self) -> dict[str, tuple[int, int]]:
        """The precision and scale for each `numeric` column of the batches so far."""
        found = {}
        for name, (whole, scale) in self._digits.items():
            if whole + scale > _PRECISIONS[-1]:
                raise ValueError(_cast_advice(name, "has over 76 digits", "float8"))
            found[name] = next(own for own in _PRECISIONS if own >= whole + scale), scale
        return found | self._declared

    def _column(self, field: pa.Field, column: pa.Array) -> pa.Array:
        told = field.metadata or {}
        _check_known(field.name, field, column)
        column = column.storage if isinstance(column, pa.ExtensionArray) else column
        if told.get(_TYPE) == b"numeric":
            precision, scale = divmod(int(told.get(_MODIFIER, -1)) - 4, 1 << 16)
            if 0 <= scale <= precision <= _PRECISIONS[-1]:
                self._declared[field.name] = precision, scale
            return self._numeric(field.name, column)
        return _uuids(column) if told.get(_TYPE) == b"uuid" else column

    def _numeric(self, name: str, column: pa.Array) -> pa.Array:
        column = pc.if_else(pc.equal(pc.utf8_lower(column), "nan"), None, column)
        if pc.any(pc.match_substring(column, "inf", ignore_case=True)).as_py():
            raise ValueError(
                _cast_advice(name, "has an infinity, which no decimal holds", "float8")
            )
        parts = pc.extract_regex(
            column.drop_null(), r"(?P<whole>\d*)\.?(?P<fraction>\d*)$"
        ).flatten()
        whole, scale = (pc.max(pc.binary_length(part)).as_py() or 0 for part in parts)
        before = self._digits.get(name, (0, 0))
        self._digits[name] = max(whole, before[0]), max(scale, before[1])
        return column


def with_decimals(table: pa.Table, decimals: Mapping[str, Sequence[int]]) -> pa.Table:
    """Casts text columns to decimals of the precision and scale that `ResultConverter` found."""
    for name, (precision, scale) in decimals.items():
        type_ = decimal_type(precision, scale)
        table = table.set_column(table.column_names.index(name), name, table[name].cast(type_))
    return table


def _check_known(name: str, field: pa.Field, values: pa.Array) -> None:
    """Raises ValueError for a column whose type no dtype holds, or that has an infinite time.

    The driver gives a type that it doesn't know as the bytes that the server sent.
    """
    kind, type_ = (field.metadata or {}).get(_TYPE, b"").decode(), field.type
    is_opaque = isinstance(type_, pa.OpaqueType) and type_.storage_type == pa.binary()
    if pa.types.is_list(type_):
        _check_known(name, type_.value_field, values.flatten())
    elif is_opaque or kind in ("interval", "money"):
        advice = "numeric" if kind == "money" else "text"
        raise ValueError(_cast_advice(name, f"is {kind}, which no dtype holds", advice))
    elif kind in ("date", "timestamp", "timestamptz"):
        least = pc.min(values.view(pa.int32() if kind == "date" else pa.int64())).as_py() or 0
        if least < (_LEAST_DAY if kind == "date" else _LEAST_MICROSECOND):
            raise ValueError(
                f"the column {quoted(name)} has an infinite time. Make that missing in the query, "
                "as in `nullif(x, 'infinity')`"
            )


def _cast_advice(name: str, problem: str, type_: str) -> str:
    return f"the column {quoted(name)} {problem}. Cast it in the query, as in `x::{type_}`"


def _uuids(column: pa.Array) -> pa.Array:
    filled = column.cast(pa.large_binary()).fill_null(bytes(16))
    digits = np.frombuffer(text_buffers(filled)[1].tobytes().hex().encode(), np.uint8)
    texts = np.insert(digits.reshape(-1, 32), _UUID_DASHES, ord("-"), axis=1)
    made = text_array(np.arange(len(column) + 1) * 36, texts.reshape(-1), pa.large_string())
    return pc.if_else(column.is_valid(), made, None)
