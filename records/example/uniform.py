"""Decodes a block whose records differ only in their numbers, as a matrix of bytes.

`encode` writes such records for a table of floats and small whole numbers. Reading them this way
takes a fraction of the time of any parser, TensorFlow's included.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from shardmill.records.example.encode import FIELD_1, FIELD_2, LIST_TAGS, PADDED_BYTES
from shardmill.records.example.layout import Wire
from shardmill.records.example.wire import read_field, require
from shardmill.records.shards.framing import FRAME_BYTES, HEADER_BYTES
from shardmill.records.shards.shard_reader import Block


@dataclass(frozen=True)
class _Pattern:
    """The byte layout that all records of a uniform block share.

    Attributes:
      constant: A mask of the bits that make up a record's structure.
      expected: The values of those bits.
      starts: The offset of each wanted number.
      masks: For each number, which of the four bytes from its offset belong to it.
    """

    constant: np.ndarray
    expected: np.ndarray
    starts: np.ndarray
    masks: np.ndarray

    def fits(self, records: np.ndarray) -> bool:
        """Whether every row of a byte matrix has this layout."""
        return records.shape[1] == len(self.constant) and all(
            np.array_equal(bits.reduce(records) & self.constant, self.expected)
            for bits in (np.bitwise_and, np.bitwise_or)
        )


class UniformDecoder:
    """Decodes the `wanted` keys, which each hold one int64 or one float. It is thread-safe."""

    def __init__(self, wanted: Mapping[str, Wire]) -> None:
        self._wanted = wanted
        self._is_float = np.array([wire == "float" for wire in wanted.values()])
        self._last: _Pattern | None = None

    def decode(self, block: Block) -> np.ndarray | None:
        """The numbers as int32 [records, keys], floats as their bits. None if not uniform."""
        rows, length = len(block.lengths), int(block.lengths[0])
        if (block.lengths != length).any():
            return None
        stride = length + FRAME_BYTES
        records: np.ndarray = np.ndarray(
            (rows, length), np.uint8, block.data, HEADER_BYTES, (stride, 1)
        )
        pattern = self._last
        if pattern is None or not pattern.fits(records):
            try:
                pattern = self._last = _pattern_of(records[0].tobytes(), self._wanted)
            except (ValueError, IndexError):
                return None
            if not pattern.fits(records):
                return None
        # Item i is the four bytes from byte i on. The last ones reach into the frame.
        words: np.ndarray = np.ndarray((rows, length), "<i4", block.data, HEADER_BYTES, (stride, 1))
        found = words[:, pattern.starts] & pattern.masks
        whole = found & 0x7F | found >> 1 & 0x7F << 7 | found >> 2 & 0x7F << 14
        return np.where(self._is_float, found, whole)


def _pattern_of(record: bytes, wanted: Mapping[str, Wire]) -> _Pattern:
    """The layout of one record. Raises ValueError unless each wanted key holds one number."""
    constant, places = np.full(len(record), 0xFF, np.uint8), {}
    at, end = read_field(record, 0, FIELD_1)
    while at < end:
        entry, at = read_field(record, at, FIELD_1)
        start, stop = read_field(record, entry, FIELD_1)
        key = record[start:stop].decode()
        start, stop = read_field(record, stop, FIELD_2)
        if wire := wanted.get(key):
            for tag in (LIST_TAGS[wire], FIELD_1):
                require(stop == at, "a field's length is wrong")
                start, stop = read_field(record, start, tag)
            require(key not in places and _is_one(record[start:stop], wire), "not one number")
            places[key] = start, (1 << 8 * (stop - start)) - 1
        require(stop == at, "a field's length is wrong")
        constant[start:stop] = 0x80 if wire == "int64" else 0
    require(at == end == len(record) and len(places) == len(wanted), "a key is missing")
    starts, masks = np.array([places[key] for key in wanted]).T
    return _Pattern(
        constant, np.frombuffer(record, np.uint8) & constant, starts, masks.astype(np.int32)
    )


def _is_one(content: bytes, wire: Wire) -> bool:
    if wire == "float":
        return len(content) == 4
    return len(content) <= PADDED_BYTES and content[-1] < 0x80 <= min(content[:-1], default=0x80)
