"""The block index that lies beside each shard and makes it seekable."""

import functools
import struct
import zlib
from dataclasses import dataclass

import numpy as np

from shardmill.records.shards.framing import FRAME_BYTES
from shardmill.schemas.columns.parts import offsets_of

_MAGIC = b"SHMLIDX1"
_HEAD = struct.Struct("<8sQQ")


@dataclass(frozen=True, eq=False)
class BlockIndex:
    """A shard as a series of blocks, each a run of whole records.

    Attributes:
      offsets: Where each block starts in the file, and where the last one ends.
      first_rows: Each block's first row, and the shard's row count.
      checksums: The CRC32C of each block's uncompressed bytes.
      lengths: Each record's length without its frame.
    """

    offsets: np.ndarray
    first_rows: np.ndarray
    checksums: np.ndarray
    lengths: np.ndarray

    @property
    def blocks(self) -> int:
        return len(self.checksums)

    @functools.cached_property
    def plain_offsets(self) -> np.ndarray:
        """`offsets` as they are once the shard is decompressed."""
        starts = self.first_rows[:-1]
        sizes = np.add.reduceat(self.lengths, starts, dtype=np.int64) if self.blocks else starts
        return offsets_of(sizes + FRAME_BYTES * np.diff(self.first_rows))

    def block_lengths(self, block: int) -> np.ndarray:
        return self.lengths[self.first_rows[block] : self.first_rows[block + 1]]

    def block_of(self, row: int) -> int:
        return int(self.first_rows.searchsorted(row, "right")) - 1

    def to_bytes(self) -> bytes:
        tables = [self.offsets.astype("<i8"), self.first_rows.astype("<i8")]
        tables += [self.checksums.astype("<u4"), self.lengths.astype("<u4")]
        body = zlib.compress(b"".join(table.tobytes() for table in tables), 1)
        return _HEAD.pack(_MAGIC, self.blocks, len(self.lengths)) + body

    @staticmethod
    def from_bytes(data: bytes) -> "BlockIndex":
        """Raises ValueError for anything but a whole index."""
        try:
            magic, blocks, rows = _HEAD.unpack_from(data)
            body = zlib.decompress(data[_HEAD.size :])
        except (struct.error, zlib.error) as error:
            raise ValueError(str(error)) from error
        wide = 2 * (blocks + 1)
        if magic != _MAGIC or len(body) != 8 * wide + 4 * (blocks + rows):
            raise ValueError("not a block index")
        offsets, first_rows = np.frombuffer(body, "<i8", wide).reshape(2, -1)
        narrow = np.frombuffer(body, "<u4", offset=8 * wide)
        return BlockIndex(offsets, first_rows, narrow[:blocks], narrow[blocks:])
