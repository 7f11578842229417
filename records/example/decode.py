"""Decodes serialized tf.train.Example records of our own layout, without TensorFlow.

tfx-bsl has a batch decoder, but it took 11 µs a row on 40 scalar features and holds the GIL. Our
records have their keys in layout order, so here one cursor for each record advances through a whole
batch in lock step, one key at a time. NumPy's cost for each call makes that slow for a lone record,
which therefore has a plain Python path.
"""

import contextlib
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from shardmill.records.example.encode import FIELD_1, FIELD_2, LIST_TAGS, varint
from shardmill.records.example.lanes import Lane, from_lanes
from shardmill.records.example.layout import Layout, Slot, layout_of
from shardmill.records.example.wire import (
    WireBuffer,
    read_field,
    read_varint,
    read_varints,
    require,
    spread,
)
from shardmill.records.files import storage
from shardmill.records.manifest import Stored
from shardmill.schemas.columns.parts import Parts, offsets_of, text_buffers
from shardmill.schemas.dtypes import INT64
from shardmill.schemas.errors import DamagedError, quoted
from shardmill.schemas.features import Feature, RowSchema

_BAD_RECORD = (ValueError, IndexError, pa.ArrowException)
# The start of a Feature message that holds one integer, for each size of its varint in bytes.
_SMALL_INTEGERS = [
    bytes([FIELD_2, size + 4, LIST_TAGS["int64"], size + 2, FIELD_1, size]) for size in range(4)
]


class Decoder:
    """Decodes the named features. Records that don't fit the schema raise DamagedError.

    `origin` says in such an error where the records came from.
    """

    def __init__(
        self, schema: RowSchema, layout: Layout, names: Collection[str], origin: str = "the dataset"
    ) -> None:
        self._features = [schema[name] for name in names]
        self._layout = layout
        self._origin = origin
        self._keys = [(slot, _key_bytes(slot)) for slots in layout.values() for slot in slots]
        self._slack = max((len(key) for _, key in self._keys), default=0)
        self._wanted = {
            slot.key: feature
            for feature in self._features
            for slot in layout[feature.name]
            if slot.role != "rounded"
        }
        self._integers = {f.name for f in self._features if f.is_scalar and f.dtype == INT64}
        self._arrays = {feature.name for feature in self._features if _is_array(feature)}

    @staticmethod
    def of(stored: Stored, names: Collection[str]) -> "Decoder":
        schema = stored.manifest.schema
        return Decoder(schema, layout_of(schema), names, storage.shown(stored.directory))

    def decode(self, records: Any) -> dict[str, Parts]:
        """Each feature's parts, from a sequence of `bytes`."""
        return self.parts(self.lanes(records))

    def parts(self, lanes: dict[str, Lane]) -> dict[str, Parts]:
        """Assembles each feature's parts from the result of `lanes`, and checks them."""
        with self._refusing():
            return {feature.name: self._parts(feature, lanes) for feature in self._features}

    def lanes(self, records: Any) -> dict[str, Lane]:
        """The lane of each key that `from_lanes` needs for the features."""
        strings = list(records)
        bounds = offsets_of(np.fromiter(map(len, strings), np.int64, len(strings)))
        buffer = WireBuffer(strings, self._slack)
        with self._refusing():
            cursors, ends = buffer.enter(bounds[:-1], bounds[1:], FIELD_1), bounds[1:]
            lanes: dict[str, Lane] = {}
            complete = True
            for slot, key in self._keys:
                # A key can be called absent only once the whole record is accounted for.
                if complete and len(lanes) == len(self._wanted):
                    return lanes
                present, starts, stops = buffer.entries(cursors, ends, key)
                if slot.key in self._wanted:
                    rows = slice(None) if present is None else present.nonzero()[0]
                    lanes[slot.key] = self._lane(buffer, slot, starts[rows], stops[rows], present)
                    complete &= present is None
                cursors = stops if present is None else np.where(present, stops, cursors)
            require((cursors == ends).all(), "a key is unknown or out of order")
            return lanes

    def decode_one(self, record: bytes) -> dict[str, Any]:
        """Decodes one record, to the Parts of each feature.

        A scalar feature gives its bare value instead: a NumPy scalar of the physical dtype, `str`,
        `bytes`, or None if it is missing. A plain array of numbers gives that array.
        """
        try:
            lists, found = self._lists(record), {}
            for feature in self._features:
                data = lists.get(feature.name, b"") if feature.name in self._integers else b""
                if 6 < len(data) < 10 and data.startswith(_SMALL_INTEGERS[len(data) - 6]):
                    number, stop = read_varint(data, 6)
                    require(stop == len(data), "a scalar has several values")
                    found[feature.name] = np.int64(number)
                else:
                    found[feature.name] = self._one(feature, lists)
            return found
        except _BAD_RECORD as error:
            raise self._damaged(error) from error

    def _lists(self, record: bytes) -> dict[str, bytes]:
        """The Feature message at each wanted key that the record has."""
        at, end = read_field(record, 0, FIELD_1)
        require(end == len(record), "a record's length is wrong")
        lists = {}
        start, stop = read_field(record, at, FIELD_1) if at < end else (end, end)
        for slot, key in self._keys:
            if record.startswith(key, start, stop):
                if slot.key in self._wanted:
                    lists[slot.key] = record[start + len(key) - 1 : stop]
                at = stop
                start, stop = read_field(record, at, FIELD_1) if at < end else (end, end)
        require(at == end, "a key is unknown or out of order")
        return lists

    def _one(self, feature: Feature, lists: dict[str, bytes]) -> Any:
        """Decodes one feature of one record, given its `_lists`. See `decode_one` for the form."""
        slots = self._layout[feature.name]
        if feature.name in self._arrays and slots[0].key in lists:
            return _array(feature, slots[0], lists[slots[0].key])
        if not feature.is_scalar:
            lanes = {}
            for slot in slots:
                data = lists.get(slot.key, b"")
                stops = np.array([len(data)] if data else [], np.int64)
                present = None if data else np.zeros(1, bool)
                lanes[slot.key] = self._lane(WireBuffer([data]), slot, stops * 0, stops, present)
            return self._parts(feature, lanes)
        slot, dtype = slots[-1], feature.dtype
        if slot.key not in lists:
            require(feature.optional, f"{quoted(feature.name)} is missing")
            return None
        data, at = lists[slot.key], 0
        for tag in (FIELD_2, LIST_TAGS[slot.wire], FIELD_1):
            at, stop = read_field(data, at, tag)
            require(stop == len(data), "a field's length is wrong")
        if slot.wire == "int64":
            number, stop = read_varint(data, at)
            require(stop == len(data), "a scalar has several values")
            return np.uint64(number).astype(dtype.numpy)
        if dtype.is_text:
            return data[at:] if dtype.family == "bytes" else data[at:].decode()
        require(len(data) - at == dtype.numpy.itemsize, "a scalar's size is wrong")
        return np.frombuffer(data[at:], dtype.numpy)[0]

    def _lane(
        self,
        buffer: WireBuffer,
        slot: Slot,
        starts: np.ndarray,
        stops: np.ndarray,
        present: np.ndarray | None,
    ) -> Lane:
        """Decodes one key. `starts` and `stops` bound its value in the `present` records."""
        if self._wanted[slot.key].is_scalar or slot.role == "raw":
            values = buffer.singles(slot.wire, starts, stops, present)
            if slot.role == "raw":
                sizes = np.diff(text_buffers(values)[0])
                _check_raw(self._wanted[slot.key], sizes if present is None else sizes[present])
            return Lane(values, None, present)
        values, counts = buffer.lists(slot.wire, starts, stops)
        if slot.count is not None:
            require((counts == slot.count).all(), f"{quoted(slot.key)} has the wrong size")
        offsets = offsets_of(spread(counts, present))
        return Lane(values, offsets, present)

    def _parts(self, feature: Feature, lanes: dict[str, Lane]) -> Parts:
        parts = from_lanes(feature, self._layout[feature.name], lanes)
        name = quoted(feature.name)
        require(feature.optional or 0 not in parts.valid, f"{name} is missing")
        require(_is_consistent(feature, parts), f"the sizes of {name} contradict each other")
        is_utf8 = feature.dtype.is_text and feature.dtype.family != "bytes"
        if is_utf8 and text_buffers(parts.values)[1].max(initial=0) > 0x7F:
            parts.values.validate(full=True)
        return parts

    @contextlib.contextmanager
    def _refusing(self) -> Iterator[None]:
        """Turns the errors that a malformed record causes into DamagedError."""
        try:
            yield
        except _BAD_RECORD as error:
            raise self._damaged(error) from error

    def _damaged(self, error: Exception) -> DamagedError:
        return DamagedError(
            f"A record of {self._origin} doesn't fit its schema: {error}.\n"
            "Restore the dataset from a good copy, or build it again."
        )


def _is_array(feature: Feature) -> bool:
    """Whether a row is an array of numbers whose shape follows from their count."""
    is_plain = feature.size or (feature.kind == "dense" and feature.shape == (None,))
    return bool(feature.rank and is_plain and feature.dtype.is_number)


def _array(feature: Feature, slot: Slot, data: bytes) -> np.ndarray:
    """Decodes one Feature message to an array, for a feature of which `_is_array` is true."""
    at = 0
    for tag in (FIELD_2, LIST_TAGS[slot.wire], FIELD_1):
        if at < len(data):  # An empty list has no field for its values.
            at, stop = read_field(data, at, tag)
            require(stop == len(data), "a field's length is wrong")
    if slot.wire == "int64":
        values = read_varints(np.frombuffer(data, np.uint8, offset=at))
    else:
        values = np.frombuffer(data, feature.dtype.numpy, offset=at).copy()
    return values.astype(feature.dtype.numpy, copy=False).reshape([d or -1 for d in feature.shape])


def _key_bytes(slot: Slot) -> bytes:
    """How a map entry begins: its key, and the tag of its value."""
    name = slot.key.encode()
    return b"\x0a" + varint(len(name)) + name + b"\x12"


def _check_raw(feature: Feature, sizes: np.ndarray) -> None:
    width = feature.dtype.numpy.itemsize
    whole = sizes == width if feature.is_scalar else sizes % width == 0
    require(whole.all(), f"{quoted(feature.name)} has the wrong size")


def _is_consistent(feature: Feature, parts: Parts) -> bool:
    """Whether all offsets and shapes agree, so that nothing reads outside a buffer."""
    for level, offsets in enumerate(parts.offsets):
        if offsets[-1] != parts.entries(level + 1) or (offsets[1:] < offsets[:-1]).any():
            return False
    if parts.shapes is not None and (parts.shapes < 0).any():
        return False
    if feature.kind != "dense" or feature.is_scalar:
        return True
    sizes = feature.size if parts.shapes is None else parts.shapes.prod(axis=1)
    return bool((np.diff(parts.offsets[0]) == sizes * parts.is_valid(0)).all())
