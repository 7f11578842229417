"""Value types, and the three forms that each takes.

A dtype has a *logical* Arrow type (what a user sees: a timestamp), a *physical* Arrow type (what
batches hold: int64 counts of its unit) and the NumPy dtype of the physical form, which is also the
dtype of its tensors.
"""

import functools
import re
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import ml_dtypes
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic_core import core_schema

from shardmill.schemas.errors import UsageError, quoted, suggestion

Family = Literal[
    "bool", "int", "float", "complex", "string", "bytes",
    "date", "time", "timestamp", "duration", "decimal",
]  # fmt: skip

# Flat values without nulls: a NumPy array, or an Arrow array where the physical form is text.
Values: TypeAlias = Any

_INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
_PLAIN: dict[str, tuple[Family, pa.DataType, Any]] = {
    "bool": ("bool", pa.bool_(), np.bool_),
    **{name: ("int", pa.type_for_alias(name), name) for name in _INTEGERS},
    "float16": ("float", pa.float16(), np.float16),
    "bfloat16": ("float", pa.binary(2), ml_dtypes.bfloat16),
    "float32": ("float", pa.float32(), np.float32),
    "float64": ("float", pa.float64(), np.float64),
    "complex64": ("complex", pa.binary(8), np.complex64),
    "complex128": ("complex", pa.binary(16), np.complex128),
    "string": ("string", pa.large_string(), object),
    "bytes": ("bytes", pa.large_binary(), object),
    "date": ("date", pa.date32(), np.int64),
}
_ALIASES = {
    "int": "int64", "float": "float32", "double": "float64", "str": "string", "text": "string",
    "binary": "bytes", "boolean": "bool", "timestamp": "timestamp[us]", "time": "time[us]",
    "duration": "duration[us]", "datetime": "timestamp[us]",
}  # fmt: skip
_TEMPORAL = re.compile(r"(timestamp|time|duration)\[(s|ms|us|ns)(?:, *(?:tz=)?([^\]]+))?\]")
_DECIMAL = re.compile(r"decimal\((\d+), *(-?\d+)\)")
# The most decimal digits that always fit an int64.
_INT64_DIGITS = 18


@dataclass(frozen=True)
class DType:
    """A value type. Get one from `parse_dtype`, `from_arrow` or `from_numpy`."""

    name: str
    family: Family
    logical: pa.DataType
    numpy: np.dtype[Any]

    def __str__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        return parse_dtype, (self.name,)

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: Any) -> Any:
        """Makes pydantic read and write a dtype as its name."""
        return core_schema.no_info_plain_validator_function(
            lambda name: parse_dtype(str(name)), serialization=core_schema.to_string_ser_schema()
        )

    @property
    def is_text(self) -> bool:
        """Whether values are byte strings in tensors: text, bytes, and very long decimals."""
        return self.numpy.kind == "O"

    @property
    def is_number(self) -> bool:
        return self.family in ("int", "float", "bool")

    @property
    def is_temporal(self) -> bool:
        return self.family in ("date", "time", "timestamp", "duration")

    @property
    def physical(self) -> pa.DataType:
        if self.family == "decimal":
            return pa.large_string() if self.is_text else pa.int64()
        return pa.int64() if self.is_temporal else self.logical

    def to_physical(self, array: pa.Array) -> pa.Array:
        """Converts an Arrow array of the logical type, keeping its nulls."""
        array = array.cast(self.logical)
        if self.family == "decimal" and not self.is_text:
            return array.view(pa.decimal128(self.logical.precision, 0)).cast(pa.int64())
        if self.is_temporal and self.logical.bit_width == 32:
            array = array.view(pa.int32())
        return array.cast(self.physical)

    def to_logical(self, array: pa.Array) -> pa.Array:
        """The inverse of `to_physical`."""
        if self.family == "decimal" and not self.is_text:
            return array.cast(pa.decimal128(38, 0)).view(self.logical)
        if self.is_temporal and self.logical.bit_width == 32:
            array = array.cast(pa.int32())
        return array.cast(self.logical)

    def to_values(self, array: pa.Array) -> Values:
        """The values of a physical array, with zero or empty in place of each null."""
        if self.is_text:
            return pc.fill_null(array, pa.scalar("", array.type)) if array.null_count else array
        if self.family == "bool":
            return pc.fill_null(array, False).to_numpy(zero_copy_only=False)
        if not len(array):
            return np.empty(0, self.numpy)
        start = array.offset * self.numpy.itemsize
        values = np.frombuffer(array.buffers()[1], self.numpy, len(array), start)
        if array.null_count:
            values = values.copy()
            values[array.is_null().to_numpy(zero_copy_only=False)] = 0
        return values

    def to_array(self, values: Values, valid: np.ndarray | None = None) -> pa.Array:
        """A physical array of `values`, bit for bit, that is null where `valid` is false."""
        if self.is_text:
            return values if valid is None else pc.if_else(valid, values, None)
        if self.family == "bool":
            return pa.array(values, pa.bool_(), mask=None if valid is None else ~valid)
        data = np.ascontiguousarray(values, self.numpy).view(np.uint8)
        bitmap = None if valid is None else pa.py_buffer(np.packbits(valid, bitorder="little"))
        return pa.Array.from_buffers(self.physical, len(values), [bitmap, pa.py_buffer(data)])

    def to_natural(self, values: Values) -> np.ndarray:
        """Converts physical values to str, bytes, datetime64, timedelta64 or Decimal, as suits."""
        if self.is_text or self.family == "decimal":
            return self.to_logical(self.to_array(values)).to_numpy(zero_copy_only=False)
        if self.family == "date":
            return values.view("datetime64[D]")
        if self.is_temporal:
            kind = "datetime64" if self.family == "timestamp" else "timedelta64"
            return values.view(f"{kind}[{self.logical.unit}]")
        return values


@functools.cache
def parse_dtype(text: str) -> DType:
    """The dtype with this name, such as `int64`, `timestamp[ms, UTC]` or `decimal(10, 2)`."""
    name = _ALIASES.get(text, text)
    if name in _PLAIN:
        family, logical, numpy = _PLAIN[name]
        return DType(name, family, logical, np.dtype(numpy))
    counts = np.dtype(np.int64)
    if (match := _TEMPORAL.fullmatch(name)) and (match[1] == "timestamp" or not match[3]):
        kind, unit, zone = match.groups()
        if kind == "timestamp":
            name = f"timestamp[{unit}, {zone}]" if zone else name
            return DType(name, "timestamp", pa.timestamp(unit, zone), counts)
        if kind == "duration":
            return DType(name, "duration", pa.duration(unit), counts)
        return DType(name, "time", (pa.time32 if unit in ("s", "ms") else pa.time64)(unit), counts)
    if (match := _DECIMAL.fullmatch(name)) and 1 <= int(match[1]) <= 76:
        precision, scale = int(match[1]), int(match[2])
        logical = decimal_type(precision, scale)
        held = counts if precision <= _INT64_DIGITS else np.dtype(object)
        return DType(f"decimal({precision}, {scale})", "decimal", logical, held)
    known = [*_PLAIN, "timestamp[us, UTC]", "time[us]", "duration[us]", "decimal(10, 2)"]
    raise UsageError(f"{quoted(text)} is not a dtype. {suggestion(text, known)}")


def decimal_type(precision: int, scale: int) -> pa.DataType:
    """Arrow's 128-bit decimal type if it holds this many digits, or else its 256-bit one."""
    return (pa.decimal128 if precision <= 38 else pa.decimal256)(precision, scale)


def from_arrow(type_: pa.DataType) -> DType | None:
    """The dtype that holds an Arrow leaf type without loss, or None if there is none."""
    types = pa.types
    if types.is_string(type_) or types.is_large_string(type_) or types.is_string_view(type_):
        return STRING
    if type_ in (pa.binary(), pa.large_binary(), pa.binary_view()):
        return BYTES
    if types.is_fixed_size_binary(type_):
        return BYTES
    if types.is_decimal(type_):
        return parse_dtype(f"decimal({type_.precision}, {type_.scale})")
    if types.is_date(type_):
        return parse_dtype("date")
    if types.is_timestamp(type_):
        return parse_dtype(f"timestamp[{type_.unit}{f', {type_.tz}' if type_.tz else ''}]")
    if types.is_time(type_) or types.is_duration(type_):
        return parse_dtype(f"{'time' if types.is_time(type_) else 'duration'}[{type_.unit}]")
    return next((parse_dtype(name) for name, entry in _PLAIN.items() if entry[1] == type_), None)


def from_numpy(dtype: np.dtype[Any]) -> DType | None:
    """The dtype that holds a NumPy dtype without loss, or None if there is none."""
    if dtype.kind in "UT":
        return STRING
    if dtype.kind == "S":
        return BYTES
    if dtype.kind in "Mm":
        unit = np.datetime_data(dtype)[0]
        if dtype.kind == "M" and unit in ("Y", "M", "W", "D"):
            return parse_dtype("date")
        unit = "s" if unit in ("W", "D", "h", "m") else unit
        kind = "timestamp" if dtype.kind == "M" else "duration"
        return parse_dtype(f"{kind}[{unit}]") if unit in ("s", "ms", "us", "ns") else None
    return parse_dtype(dtype.name) if dtype.name in _PLAIN else None


BOOL = parse_dtype("bool")
INT64 = parse_dtype("int64")
UINT64 = parse_dtype("uint64")
FLOAT32 = parse_dtype("float32")
FLOAT64 = parse_dtype("float64")
STRING = parse_dtype("string")
BYTES = parse_dtype("bytes")
