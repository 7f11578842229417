"""Encodes whole columns as serialized tf.train.Example records.

tfx-bsl has a batch encoder, but it takes three times as long and orders a record's keys
differently from call to call, so its bytes are not reproducible and compress worse. Here each key
becomes two byte-string columns, a header and a payload, and Arrow joins them all in one pass.

Keys whose entries have one size in all records are written straight into a matrix, at a tenth of
that cost. Small whole numbers are made so by padding their varints, which protobuf's wire format
allows; the constant headers around them then compress better too.
"""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.records.example.lanes import Lane, to_lane
from shardmill.records.example.layout import Layout, Slot
from shardmill.schemas.columns.parts import offsets_of, take_apart, text_array, text_buffers
from shardmill.schemas.features import RowSchema

# The tag of each list inside a Feature message.
LIST_TAGS = {"bytes": 0x0A, "float": 0x12, "int64": 0x1A}
FIELD_1 = 0x0A
FIELD_2 = 0x12
# Single whole numbers that take up to this many bytes are all written as wide as a batch's largest.
PADDED_BYTES = 3
# Records are filled in about this much at a time, which stays in the processor's cache.
_CACHED_BYTES = 2 << 20
# Segments that average up to this many bytes are joined by one gather, and longer ones by Arrow.
_SHORT_BYTES = 48
_NOTHING = pa.scalar(b"", pa.large_binary())


def encode(
    schema: RowSchema, layout: Layout, batch: pa.Table, widths: np.ndarray | int | None = None
) -> pa.Array:
    """One record for each row. A feature that the batch has no column for is left out.

    A record's bytes depend on the rest of its batch, unless `widths` says how far to pad whole
    numbers: 1 for not at all, or what `widths_of` gives.
    """
    entries: list[Any] = []
    total, numbers = np.zeros(batch.num_rows, np.int64), itertools.count()
    for slot, lane in _lanes(schema, layout, batch):
        least: Any = 1
        if _is_one_integer(slot, lane):
            least = widths[next(numbers)] if isinstance(widths, np.ndarray) else widths
            least = _width(lane) if least is None else least
        entries += [fixed] if (fixed := _fixed(slot, lane, least)) else _entry(slot, lane, least)
    if batch.num_rows and all(isinstance(entry, _Fixed) for entry in entries):
        size = sum(entry.width for entry in entries)
        return _side_by_side([_Fixed(_opening(FIELD_1, size), []), *entries], batch.num_rows)
    segments: list[_Segment] = []
    for is_fixed, group in itertools.groupby(entries, lambda entry: isinstance(entry, _Fixed)):
        some = list(group)
        segments += [_Segment(_side_by_side(some, batch.num_rows))] if is_fixed else some
    for segment in segments:
        total += segment.lengths
    return _joined([_prefixes(total), *segments], total)


def widths_of(schema: RowSchema, layout: Layout, batch: pa.Table) -> np.ndarray:
    """To how many bytes `encode` pads each of a batch's single whole numbers."""
    lanes = _lanes(schema, layout, batch)
    return np.array([_width(lane) for slot, lane in lanes if _is_one_integer(slot, lane)], np.uint8)


def _lanes(schema: RowSchema, layout: Layout, batch: pa.Table) -> Iterator[tuple[Slot, Lane]]:
    columns = dict(zip(batch.column_names, batch.columns, strict=True))
    for feature in (feature for feature in schema.features if feature.name in columns):
        parts = take_apart(feature, columns[feature.name])
        yield from ((slot, to_lane(feature, parts, slot)) for slot in layout[feature.name])


def _is_one_integer(slot: Slot, lane: Lane) -> bool:
    return slot.wire == "int64" and lane.offsets is None


def _width(lane: Lane) -> int:
    if lane.present is not None or not len(lane.values) or lane.values.min() < 0:
        return 1
    width = len(varint(int(lane.values.max())))
    return width if width <= PADDED_BYTES else 1


def join(*columns: pa.Array) -> pa.Array:
    """Concatenates byte-string columns row by row."""
    return pc.binary_join_element_wise(*columns, _NOTHING)


def varint(number: int) -> bytes:
    out = bytearray()
    while number > 0x7F:
        out.append(number & 0x7F | 0x80)
        number >>= 7
    out.append(number)
    return bytes(out)


def _opening(tag: int, size: int) -> bytes:
    return bytes([tag]) + varint(size)


class _Segment(NamedTuple):
    """One stretch of bytes in each record: `entries[which[i]]`, or `entries[i]` without `which`."""

    entries: pa.Array
    which: np.ndarray | None = None

    @property
    def lengths(self) -> np.ndarray:
        return _lengths(self.entries)[slice(None) if self.which is None else self.which]

    @property
    def column(self) -> pa.Array:
        return self.entries if self.which is None else self.entries.take(self.which)


def _joined(segments: list[_Segment], sizes: np.ndarray) -> pa.Array:
    """Concatenates each record's segments. `sizes` are the records' lengths."""
    if sizes.sum() > _SHORT_BYTES * len(segments) * len(sizes):
        return join(*(segment.column for segment in segments))
    pool = pa.concat_arrays([segment.entries for segment in segments])
    places = np.empty((len(segments), len(sizes)), np.int32 if len(pool) < 1 << 31 else np.int64)
    first, rows = 0, np.arange(len(sizes))
    for own, segment in zip(places, segments, strict=True):
        np.add(rows if segment.which is None else segment.which, first, out=own, casting="unsafe")
        first += len(segment.entries)
    offsets, data = text_buffers(pool.take(places.T.reshape(-1)))
    return text_array(offsets[:: len(segments)], data)


@dataclass(frozen=True)
class _Fixed:
    """A map entry of the same size in all records: `header`, then one item of each field."""

    header: bytes
    fields: list[np.ndarray]

    @property
    def width(self) -> int:
        return len(self.header) + sum(field.itemsize for field in self.fields)


def _fixed(slot: Slot, lane: Lane, least: Any) -> _Fixed | None:
    """A key's entry as a `_Fixed`, or None if its size differs between records.

    It is fixed for a single small whole number, or for the same number of floats in every record.
    """
    values, offsets = lane.values, lane.offsets
    if lane.present is not None or slot.wire == "bytes" or not len(values):
        return None
    if slot.wire == "float":
        count = 1 if offsets is None else int(offsets[1])
        if count > _CACHED_BYTES or (offsets is not None and (np.diff(offsets) != count).any()):
            return None
        fields = [np.ascontiguousarray(values, "<f4").view(f"V{4 * count}" if count > 1 else "<u4")]
    elif offsets is None and 0 <= values.min() <= values.max() < 1 << 7 * int(np.min(least)):
        small, last = values.astype(np.uint32), int(np.max(least)) - 1
        if last >= np.min(least):
            return None
        fields = [(small >> 7 * at).astype(np.uint8) | np.uint8(0x80) for at in range(last)]
        fields.append((small >> 7 * last).astype(np.uint8))
    else:
        return None
    size = sum(field.itemsize for field in fields)
    return _Fixed(_header(slot.key, slot.wire, offsets is None, size), fields)


def _side_by_side(entries: list[_Fixed], rows: int) -> pa.Array:
    template = b"".join(entry.header.ljust(entry.width, b"\0") for entry in entries)
    width = len(template)
    data, targets, at = np.empty((rows, width), np.uint8), [], 0
    for entry in entries:
        at += len(entry.header)
        for field in entry.fields:
            targets.append((np.ndarray(rows, field.dtype, data.data, at, (width,)), field))
            at += field.itemsize
    stride = max(1024, _CACHED_BYTES // width)
    for some in (slice(start, start + stride) for start in range(0, rows, stride)):
        data[some] = np.frombuffer(template, np.uint8)
        for target, field in targets:
            target[some] = field[some]
    return text_array(np.arange(rows + 1) * width, data.reshape(-1))


def _entry(slot: Slot, lane: Lane, least: Any) -> tuple[_Segment, _Segment]:
    """The header and payload of one key's map entry in each record; both empty if it's absent."""
    values, offsets = lane.values, lane.offsets
    if slot.wire == "float":
        starts = np.arange(len(values) + 1) * 4
        data = np.ascontiguousarray(values, "<f4").view(np.uint8)
    elif slot.wire == "int64":
        starts, data = _varints(values, least)
    else:
        values = values.view(pa.large_binary())
        if offsets is not None:
            values = join(_prefixes(_lengths(values)).column, values)
        starts, data = text_buffers(values)
    starts = starts if offsets is None else starts[offsets]
    payload, sizes = _Segment(text_array(starts, data)), np.diff(starts)
    if lane.present is not None:
        if sizes[~lane.present].any():  # Placeholders give way to one more, empty entry.
            chosen = np.where(lane.present, np.arange(len(sizes)), len(sizes))
            payload = _Segment(text_array(np.append(starts, starts[-1]), data), chosen)
        sizes = np.where(lane.present, sizes, -1)
    distinct, which = _distinct(sizes)
    headers = [_header(slot.key, slot.wire, offsets is None, size) for size in distinct]
    return _Segment(pa.array(headers, pa.large_binary()), which), payload


@functools.lru_cache(maxsize=1 << 16)
def _header(key: str, wire: str, single: bool, size: int) -> bytes:
    """All of a map entry that comes before a payload of `size` bytes; nothing for size -1."""
    if size < 0:
        return b""
    # Numbers are packed into one field, which an empty list leaves out. The items of a list of
    # byte strings carry their own prefixes.
    wrapped = single if wire == "bytes" else size > 0
    head = _opening(FIELD_1, size) if wrapped else b""
    head = _opening(LIST_TAGS[wire], len(head) + size) + head
    head = _opening(FIELD_2, len(head) + size) + head
    name = key.encode()
    head = _opening(FIELD_1, len(name)) + name + head
    return _opening(FIELD_1, len(head) + size) + head


def _prefixes(sizes: np.ndarray) -> _Segment:
    """The tag and length that start field 1 of a message, for contents of each size."""
    distinct, which = _distinct(sizes)
    return _Segment(pa.array([_opening(FIELD_1, n) for n in distinct], pa.large_binary()), which)


def _distinct(sizes: np.ndarray) -> tuple[list[int], np.ndarray]:
    """A short list that includes every size, and each size's position in it."""
    low, high = (int(sizes.min()), int(sizes.max())) if len(sizes) else (0, 0)
    if high - low < 64:
        return list(range(low, high + 1)), sizes - low
    distinct, which = np.unique(sizes, return_inverse=True)
    return distinct.tolist(), which


def _lengths(column: pa.Array) -> np.ndarray:
    return np.diff(text_buffers(column)[0])


def _varints(values: np.ndarray, least: Any) -> tuple[np.ndarray, np.ndarray]:
    """Where each value's varint starts, and the bytes of all. Each has `least` bytes or more."""
    numbers: np.ndarray = np.ascontiguousarray(values, np.int64).view(np.uint64)
    width = max(len(varint(int(numbers.max(initial=0)))), int(np.max(least)))
    if width == 1:
        return np.arange(len(numbers) + 1), numbers.astype(np.uint8)
    if width <= 4:
        numbers = numbers.astype(np.uint32)
    digits = np.empty((len(numbers), width), np.uint8)
    used = np.ones((len(numbers), width), bool)
    sizes = np.ones(len(numbers), np.uint8)
    for place in range(width - 1):
        low = numbers.astype(np.uint8) & 0x7F
        numbers = numbers >> 7
        more = numbers > 0
        if np.max(least) > place + 1:
            more |= least > place + 1
        digits[:, place] = low | more.view(np.uint8) * np.uint8(0x80)
        used[:, place + 1] = more
        sizes += more
    digits[:, -1] = numbers
    return offsets_of(sizes), np.compress(used.reshape(-1), digits.reshape(-1))
