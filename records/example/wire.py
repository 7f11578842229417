"""Reads protobuf's wire format as `encode` writes it: at one position, or at many in lock step."""

import itertools
from typing import Any

import numpy as np
import pyarrow as pa

from shardmill.records.example.encode import FIELD_1, FIELD_2, LIST_TAGS
from shardmill.records.example.layout import Wire
from shardmill.schemas.columns.parts import offsets_of, text_array, text_buffers

# The low n bytes of a word, for n from 0 to the 10 of the longest varint.
_LOW_BYTES = np.array([(1 << 8 * min(n, 8)) - 1 for n in range(11)], np.uint64).view(np.int64)
# With fewer unfinished lists than this, a Python loop beats another round of NumPy calls.
_FEW_LISTS = 24
# Lists of numbers are decoded about this much at a time, which stays in the processor's cache.
_CACHED_BYTES = 128 << 10


def require(condition: Any, problem: str) -> None:
    if not condition:
        raise ValueError(problem)


def spread(values: np.ndarray, present: np.ndarray | None) -> np.ndarray:
    """Spreads the values of the `present` records over all records, with zero for the others."""
    if present is None:
        return values
    found = np.zeros(len(present), values.dtype)
    found[present] = values
    return found


def read_varint(data: bytes, at: int) -> tuple[int, int]:
    """A varint's low 64 bits, and where it ends."""
    number = 0
    for shift in range(0, 70, 7):
        byte = data[at]
        at += 1
        number |= (byte & 0x7F) << shift
        if byte < 0x80:
            return number & 0xFFFF_FFFF_FFFF_FFFF, at
    raise ValueError("a number is too long")


def read_varints(data: np.ndarray) -> np.ndarray:
    """The int64 values of packed varints. It takes one pass for each byte of the longest."""
    ends = (data < 0x80).nonzero()[0]
    if len(ends) == len(data):
        return data.astype(np.int64)
    require(data[-1] < 0x80, "a list of numbers is cut short")
    # A number's last byte has its highest bits. The byte before the very first is the very last.
    values, places = data[ends].astype(np.int64), ends - 1
    earlier = data[places]
    longer = (earlier > 0x7F).nonzero()[0]
    for _ in range(9):
        places = places[earlier > 0x7F]
        values[longer] = values[longer] << 7 | data[places] & 0x7F
        places -= 1
        earlier = data[places]
        if not len(longer := longer[earlier > 0x7F]):
            return values
    raise ValueError("a number is too long")


def _read_short_varints(data: np.ndarray, out: np.ndarray) -> np.ndarray:
    """Decodes packed varints into `out`, and returns the position of each one's last byte.

    It is quicker than `read_varints` if no varint has over four bytes.
    """
    ends = (data < 0x80).nonzero()[0]
    # Item i is the four bytes up to byte i. So a number's bytes are the top ones of its end's.
    padded = np.concatenate([np.zeros(3, np.uint8), data])
    words = np.ndarray(len(data), "<u4", padded.data, strides=(1,)).copy().take(ends)
    sizes = np.diff(ends, prepend=-1).astype(np.uint32)
    if sizes.max() > 4:
        out[: len(ends)] = read_varints(data)
        return ends
    words >>= 32 - (sizes << 3)
    words = words & 0x007F_007F | (words & 0x7F00_7F00) >> 1
    out[: len(ends)] = words & 0x3FFF | words >> 16 << 14
    return ends


def read_field(data: bytes, at: int, tag: int) -> tuple[int, int]:
    """Where the contents of one length-delimited field start and stop."""
    require(data[at] == tag, "a field has the wrong tag")
    size = data[at + 1]
    size, start = (size, at + 2) if size < 0x80 else read_varint(data, at + 1)
    return start, start + size


class WireBuffer:
    """Concatenated protobuf messages, read at many positions at once.

    Only the canonical form that `encode` writes is accepted; anything else raises ValueError or
    IndexError. A word may be read up to `slack` bytes past the last string.
    """

    def __init__(self, strings: list[Any], slack: int = 0) -> None:
        self._data = b"".join([*strings, bytes(slack + 32)])
        self._bytes = np.frombuffer(self._data, np.uint8)
        # Item i is the eight bytes that start at byte i.
        self._words: np.ndarray = np.ndarray(len(self._data) - 7, "<i8", self._data, strides=(1,))

    def enter(self, starts: np.ndarray, stops: np.ndarray, tag: int) -> np.ndarray:
        """Where the contents of these fields start. Each must have `tag` and fill its bounds."""
        tagged, inner, ends = self._fields(starts, tag)
        require((tagged & (ends == stops)).all(), "a field has the wrong tag or length")
        return inner

    def entries(
        self, cursors: np.ndarray, ends: np.ndarray, key: bytes
    ) -> tuple[np.ndarray | None, np.ndarray, np.ndarray]:
        """Looks for a map entry with this key at each cursor.

        Returns a mask of the cursors that have one (None if all do), and the bounds of the values.
        """
        found, starts, stops = self._fields(cursors, FIELD_1)
        found &= stops <= ends
        for at in range(0, len(key), 8):
            part = key[at : at + 8]
            words = self._words[starts + at if at else starts]
            if len(part) < 8:
                words &= _LOW_BYTES[len(part)]
            found &= words == int.from_bytes(part, "little", signed=len(part) == 8)
        return None if found.all() else found, starts + (len(key) - 1), stops

    def singles(
        self, wire: Wire, starts: np.ndarray, stops: np.ndarray, present: np.ndarray | None = None
    ) -> Any:
        """The values of Feature messages that each hold exactly one value.

        With the mask `present`, the result has an entry for every record: zero or empty where the
        mask is false.
        """
        # Where all three nested lengths take one byte, one comparison checks them and their tags.
        sizes = stops - starts - 6
        tags = FIELD_2 | 4 << 8 | LIST_TAGS[wire] << 16 | 2 << 24 | FIELD_1 << 32
        heads = self._words[starts] & _LOW_BYTES[6]
        short = (heads == sizes * (1 << 8 | 1 << 24 | 1 << 40) + tags) & (sizes < 124)
        if short.all():
            starts = starts + 6
        else:
            for tag in (FIELD_2, LIST_TAGS[wire], FIELD_1):
                starts = self.enter(starts, stops, tag)
            sizes = stops - starts
        if wire == "bytes":
            values = self._slices(starts, stops)
            if present is None:
                return values
            return text_array(offsets_of(spread(sizes, present)), text_buffers(values)[1])
        if wire == "int64":
            return spread(self._varints(starts, sizes), present)
        require((sizes == 4).all(), "a scalar's size is wrong")
        return spread(self._words[starts].astype(np.int32).view(np.float32), present)

    def lists(self, wire: Wire, starts: np.ndarray, stops: np.ndarray) -> tuple[Any, np.ndarray]:
        """The values of Feature messages, flat, and how many each holds."""
        starts = self.enter(self.enter(starts, stops, FIELD_2), stops, LIST_TAGS[wire])
        if wire == "bytes":
            return self._strings(starts, stops)
        filled = starts < stops
        starts[filled] = self.enter(starts[filled], stops[filled], FIELD_1)
        offsets, data = text_buffers(self._slices(starts, stops))
        if wire == "float":
            require(not (offsets % 4).any(), "a list of floats is cut short")
            return data.view(np.float32), np.diff(offsets) // 4
        if data.max(initial=0) < 0x80:
            return data.astype(np.int64), np.diff(offsets)
        require((self._bytes[stops[filled] - 1] < 0x80).all(), "a list of numbers is cut short")
        cuts = np.unique(offsets[offsets.searchsorted(np.arange(0, len(data), _CACHED_BYTES))])
        values, firsts, done = np.empty(np.count_nonzero(data < 0x80), np.int64), [], 0
        for start, stop in itertools.pairwise(np.union1d(cuts, [len(data)]).tolist()):
            ends = _read_short_varints(data[start:stop], values[done:])
            own = offsets[offsets.searchsorted(start) : offsets.searchsorted(stop)]
            firsts.append(done + ends.searchsorted(own - start))
            done += len(ends)
        firsts.append(np.full(len(offsets) - offsets.searchsorted(len(data)), done))
        return values, np.diff(np.concatenate(firsts))

    def _fields(self, at: np.ndarray, tag: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Whether the field at each position has this tag, and the bounds of its contents."""
        words = self._words[at]
        tagged = words & 0x80FF == tag
        sizes, starts = words >> 8 & 0x7F, at + 2
        if not tagged.all():
            tagged = words & 0xFF == tag
            more = tagged
            for place in range(1, 5):
                more = more & (words >> 8 * place & 0x80 != 0)
                if not more.any():
                    break
                sizes |= (words >> 8 * place + 8 & 0x7F) * more << 7 * place
                starts += more
        return tagged, starts, starts + sizes

    def _varints(self, starts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        longest = sizes.max(initial=1)
        require(sizes.min(initial=1) >= 1 and longest <= 10, "a number's size is wrong")
        masks = _LOW_BYTES[sizes]
        words = self._words[starts] & masks
        # Every byte but a number's last has its top bit set.
        tops = words & -0x7F7F_7F7F_7F7F_7F80
        continued = _LOW_BYTES[sizes - 1] & -0x7F7F_7F7F_7F7F_7F80
        require((tops == continued).all(), "a scalar has several values")
        # Closes the gaps between the 7-bit digits: in pairs, then in fours, then all eight.
        words = words & 0x007F_007F_007F_007F | (words & 0x7F00_7F00_7F00_7F00) >> 1
        if longest > 2:
            words = words & 0x0000_3FFF_0000_3FFF | (words & 0x3FFF_0000_3FFF_0000) >> 2
        if longest > 4:
            words = words & 0x0FFF_FFFF | words >> 32 << 28
        if longest > 8:
            high = self._words[starts + 8] & _LOW_BYTES[np.maximum(sizes - 8, 0)]
            words |= (high & 0x7F) << 56 | high >> 8 << 63
        return words

    def _strings(self, starts: np.ndarray, stops: np.ndarray) -> tuple[pa.Array, np.ndarray]:
        """Walks lists of byte strings in step, one item of every unfinished list at a time."""
        found = [np.empty((2, 0), np.int64)]
        cursors, ends = starts[starts < stops], stops[starts < stops]
        while len(cursors) >= _FEW_LISTS:
            tagged, firsts, cursors = self._fields(cursors, FIELD_1)
            require((tagged & (cursors <= ends)).all(), "a string has the wrong tag or length")
            found.append(np.stack([firsts, cursors]))
            unfinished = cursors < ends
            cursors, ends = cursors[unfinished], ends[unfinished]
        rest = []
        for at, end in zip(cursors.tolist(), ends.tolist(), strict=True):
            while at < end:
                first, at = read_field(self._data, at, FIELD_1)
                rest.append((first, at))
            require(at == end, "a string has the wrong length")
        found.append(np.array(rest, np.int64).reshape(-1, 2).T)
        firsts, lasts = np.sort(np.concatenate(found, axis=1))
        counts = np.searchsorted(lasts, stops, "right") - np.searchsorted(lasts, starts, "right")
        return self._slices(firsts, lasts), counts

    def _slices(self, starts: np.ndarray, stops: np.ndarray) -> pa.Array:
        """Copies of rising, disjoint ranges, as a large binary array."""
        bounds = np.zeros(2 * len(starts) + 1, np.int64)
        bounds[1::2], bounds[2::2] = starts, stops
        require((bounds[1:] >= bounds[:-1]).all(), "fields overlap")
        return text_array(bounds, self._data).take(np.arange(1, len(bounds), 2))
