"""Writes shards: ordinary TFRecord files made of blocks that each decompress alone."""

import itertools
from collections.abc import Callable
from typing import IO, TypeAlias

import deflate
import numpy as np
import pyarrow as pa
from crc32c import crc32c

from shardmill.records.manifest import Compression
from shardmill.records.shards.framing import FRAME_BYTES
from shardmill.records.shards.index import BlockIndex
from shardmill.schemas.columns.parts import offsets_of, text_buffers

# Small enough to inflate for one random row in under a millisecond; large enough to cost only
# about 1% in size against one unbroken gzip stream.
BLOCK_BYTES = 384 << 10
# On tables, level 4 saves 4% in size for a quarter more time.
_GZIP_LEVEL = 3
# Long records are mostly pixels or samples. On pixels the quickest level loses under 1%.
_LONG_RECORD_BYTES = 16 << 10
# A block that would keep more than this share of its size is not deflated, nor ever inflated.
_WORTHWHILE = 0.97
# With long records, that is judged beforehand from this many samples of this size.
_SAMPLES, _SAMPLE_BYTES = 12, 1 << 10

BytesLike: TypeAlias = bytes | bytearray | memoryview


class ShardWriter:
    """Appends blocks to a file and keeps its index. The same calls give the same bytes."""

    def __init__(
        self, file: IO[bytes], compression: Compression, block_bytes: int | None = None
    ) -> None:
        self._block_bytes = block_bytes or BLOCK_BYTES
        self._file = file
        self._compression = compression
        self._sizes: list[int] = []
        self._checksums: list[int] = []
        self._lengths: list[np.ndarray] = []

    def add_records(self, framed: pa.Array) -> None:
        offsets, data = text_buffers(framed)
        self.add_framed(offsets, lambda start, stop: data[start:stop].data)

    def add_framed(self, offsets: np.ndarray, read: Callable[[int, int], BytesLike]) -> None:
        """Writes framed records, as blocks of about equal size.

        `offsets` are the records' bounds, and `read(start, stop)` returns a range of their bytes.
        """
        blocks = max(1, round(offsets[-1] / self._block_bytes))
        cuts = np.unique(np.searchsorted(offsets, np.arange(blocks + 1) * offsets[-1] // blocks))
        lengths = np.diff(offsets) - FRAME_BYTES
        is_long = offsets[-1] > _LONG_RECORD_BYTES * len(lengths)
        for start, stop in itertools.pairwise(cuts):
            plain = read(offsets[start], offsets[stop])
            packed = self._compression == "gzip"
            stored = _gzipped(plain, is_long) if packed else plain
            self.add_block(stored, crc32c(plain), lengths[start:stop])

    def add_block(self, stored: BytesLike, checksum: int, lengths: np.ndarray) -> None:
        """Appends a block that is already in its stored form."""
        self._file.write(stored)
        self._sizes.append(len(stored))
        self._checksums.append(checksum)
        self._lengths.append(lengths.astype(np.uint32))

    def index(self) -> BlockIndex:
        return BlockIndex(
            offsets=offsets_of(np.array(self._sizes, np.int64)),
            first_rows=offsets_of(np.array([len(block) for block in self._lengths], np.int64)),
            checksums=np.array(self._checksums, np.uint32),
            lengths=np.concatenate([np.empty(0, np.uint32), *self._lengths]),
        )


def _gzipped(plain: BytesLike, is_long: bool) -> BytesLike:
    """A block as one gzip member, which is left uncompressed if deflating saves too little."""

    def shrinks(data: BytesLike, packed: BytesLike) -> bool:
        return len(packed) < _WORTHWHILE * len(data)

    if is_long:
        step = len(plain) // _SAMPLES + 1
        starts = range(step // 2, len(plain), step)
        sample = b"".join(plain[at : at + _SAMPLE_BYTES] for at in starts)
        if not shrinks(sample, deflate.gzip_compress(sample, 1)):
            return deflate.gzip_compress(plain, 0)
    packed: BytesLike = deflate.gzip_compress(plain, 1 if is_long else _GZIP_LEVEL)
    return packed if shrinks(plain, packed) else deflate.gzip_compress(plain, 0)
