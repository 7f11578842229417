"""Gives exact types to the PostgreSQL columns that its ADBC driver leaves as text or bytes."""

import json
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
# The name of a column, and those of the members that lead to a value in it.
Path = tuple[str, ...]


def next_count(count: int, fetched: pa.Table) -> int:
    """How many rows to fetch next. It grows slowly, as the first rows may be short by chance."""
    return max(1, min(4 * count, _FETCH_ROWS, count * _FETCH_BYTES // max(1, fetched.nbytes)))


class ResultConverter:
    """Converts the batches of one query's result, and tracks the digits of its `numeric` values.

    Entries of arrays and members of composite types are converted as columns are.
    A `numeric` with no declared precision gets one that holds all of the result's values.
    """

    def __init__(self) -> None:
        self._digits: dict[Path, tuple[int, int]] = {}
        self._declared: dict[Path, tuple[int, int]] = {}

    def typed(self, table: pa.Table) -> pa.Table:
        """A batch with UUIDs and numerics as text. Raises ValueError for what no dtype holds."""
        columns = (
            self._converted((field.name,), field, contiguous(column))
            for field, column in zip(table.schema, table.columns, strict=True)
        )
        return pa.Table.from_arrays(list(columns), table.column_names)

    def decimals(self) -> dict[str, tuple[int, int]]:
        """The precision and scale of each `numeric` in the batches so far, by its path as JSON."""
        found = {}
        for path, (whole, scale) in self._digits.items():
            if whole + scale > _PRECISIONS[-1]:
                raise ValueError(_cast_advice(path, "has over 76 digits", "float8"))
            found[path] = next(own for own in _PRECISIONS if own >= whole + scale), scale
        return {json.dumps(path): own for path, own in (found | self._declared).items()}

    def _converted(self, path: Path, field: pa.Field, values: pa.Array) -> pa.Array:
        type_ = field.type
        if pa.types.is_list(type_):
            entries = self._converted(path, type_.value_field, values.values)
            return pa.ListArray.from_arrays(values.offsets, entries, mask=values.is_null())
        if pa.types.is_struct(type_):
            members = [
                self._converted((*path, member.name), member, own)
                for member, own in zip(type_, values.flatten(), strict=True)
            ]
            return pa.StructArray.from_arrays(members, type_.names, mask=values.is_null())
        _check_known(path, field, values)
        values = values.storage if isinstance(values, pa.ExtensionArray) else values
        if isinstance(type_, pa.OpaqueType):  # Only `numeric` and its domains pass the check so.
            modifier = int((field.metadata or {}).get(_MODIFIER, -1))
            precision, scale = divmod(modifier - 4, 1 << 16)
            if 0 <= scale <= precision <= _PRECISIONS[-1]:
                self._declared[path] = precision, scale
            return self._numeric(path, values)
        return _uuids(values) if isinstance(type_, pa.UuidType) else values

    def _numeric(self, path: Path, column: pa.Array) -> pa.Array:
        column = pc.if_else(pc.equal(pc.utf8_lower(column), "nan"), None, column)
        if pc.any(pc.match_substring(column, "inf", ignore_case=True)).as_py():
            raise ValueError(
                _cast_advice(path, "has an infinity, which no decimal holds", "float8")
            )
        parts = pc.extract_regex(
            column.drop_null(), r"(?P<whole>\d*)\.?(?P<fraction>\d*)$"
        ).flatten()
        whole, scale = (pc.max(pc.binary_length(part)).as_py() or 0 for part in parts)
        before = self._digits.get(path, (0, 0))
        self._digits[path] = max(whole, before[0]), max(scale, before[1])
        return column


def with_decimals(table: pa.Table, decimals: Mapping[str, Sequence[int]]) -> pa.Table:
    """Casts text to decimals of the precision and scale that `ResultConverter` found."""

    def typed(path: Path, field: pa.Field) -> pa.Field:
        if pa.types.is_list(field.type):
            return field.with_type(pa.list_(typed(path, field.type.value_field)))
        if pa.types.is_struct(field.type):
            return field.with_type(pa.struct(typed((*path, own.name), own) for own in field.type))
        digits = decimals.get(json.dumps(path))
        return field.with_type(decimal_type(*digits)) if digits else field

    if not decimals:
        return table
    return table.cast(pa.schema(typed((field.name,), field) for field in table.schema))


def _check_known(path: Path, field: pa.Field, values: pa.Array) -> None:
    """Raises ValueError for values whose type no dtype holds, or among which is an infinite time.

    The driver gives a type that it doesn't know as the bytes that the server sent.
    """
    kind, type_ = (field.metadata or {}).get(_TYPE, b"").decode(), field.type
    is_opaque = isinstance(type_, pa.OpaqueType) and type_.storage_type == pa.binary()
    if is_opaque or pa.types.is_interval(type_) or kind == "money":
        advice = "numeric" if kind == "money" else "text"
        raise ValueError(_cast_advice(path, f"is {kind}, which no dtype holds", advice))
    if (is_date := pa.types.is_date(type_)) or pa.types.is_timestamp(type_):
        least = pc.min(values.view(pa.int32() if is_date else pa.int64())).as_py() or 0
        if least < (_LEAST_DAY if is_date else _LEAST_MICROSECOND):
            raise ValueError(
                f"the column {quoted('/'.join(path))} has an infinite time. Make that missing in "
                "the query, as in `nullif(x, 'infinity')`"
            )


def _cast_advice(path: Path, problem: str, type_: str) -> str:
    value = f"(x).{path[-1]}" if len(path) > 1 else "x"
    name = quoted("/".join(path))
    return f"the column {name} {problem}. Cast it in the query, as in `{value}::{type_}`"


def _uuids(column: pa.Array) -> pa.Array:
    filled = column.cast(pa.large_binary()).fill_null(bytes(16))
    digits = np.frombuffer(text_buffers(filled)[1].tobytes().hex().encode(), np.uint8)
    texts = np.insert(digits.reshape(-1, 32), _UUID_DASHES, ord("-"), axis=1)
    made = text_array(np.arange(len(column) + 1) * 36, texts.reshape(-1), pa.large_string())
    return pc.if_else(column.is_valid(), made, None)
