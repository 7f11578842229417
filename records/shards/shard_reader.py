"""Reads one shard block by block, and refuses any byte that its manifest doesn't vouch for.

TensorFlow's own reader accepts a GZIP shard that is empty or cut between members, which would
silently shorten an epoch.
"""

import hashlib
import threading
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import deflate
import numpy as np
from crc32c import crc32c

from shardmill.records.files import storage
from shardmill.records.manifest import Shard
from shardmill.records.shards.framing import FRAME_BYTES, HEADER_BYTES
from shardmill.records.shards.index import BlockIndex
from shardmill.schemas.columns.parts import offsets_of
from shardmill.schemas.errors import DamagedError, ShardmillError


class Block(NamedTuple):
    """Framed records: record i is `data[starts[i] : starts[i] + lengths[i]]`."""

    data: bytes | bytearray
    starts: np.ndarray
    lengths: np.ndarray

    @staticmethod
    def of(data: bytes | bytearray, index: BlockIndex, number: int) -> "Block":
        """The block with this number in `index`, given its uncompressed bytes."""
        lengths = index.block_lengths(number).astype(np.int64)
        return Block(data, offsets_of(lengths + FRAME_BYTES)[:-1] + HEADER_BYTES, lengths)


class ShardReader:
    """Reads and checks one shard's blocks. It is thread-safe, picklable, and opens files lazily."""

    def __init__(self, shard: Shard, path: str, index_path: str) -> None:
        self.shard = shard
        self.path = path
        self._index_path = index_path
        self._index: BlockIndex | None = None
        self._lock = threading.Lock()
        self._stream = _Stream(path) if shard.packing == "stream" else None

    def __reduce__(self) -> tuple[Any, ...]:
        return ShardReader, (self.shard, self.path, self._index_path)

    @property
    def index(self) -> BlockIndex:
        # On Python 3.11, `cached_property` would let only one reader at a time fetch its index.
        with self._lock:
            if self._index is None:
                self._index = self._read_index()
            return self._index

    def _read_index(self) -> BlockIndex:
        check_sizes([self])
        name = storage.shown(self._index_path)
        try:
            data = storage.read(self._index_path)
            if hashlib.sha256(data).hexdigest() != self.shard.index_sha256:
                raise ValueError("it doesn't match its hash")
            index = BlockIndex.from_bytes(data)
            if len(index.lengths) != self.shard.rows:
                raise ValueError(f"it doesn't have the manifest's {self.shard.rows:,} rows")
        except PermissionError as error:
            raise _forbidden(error) from error
        except (OSError, ValueError) as error:
            reason = getattr(error, "strerror", error)
            raise self._damaged(f"its index {name} can't be read ({reason})") from error
        return index

    def stored(self, block: int) -> bytes:
        """A block's bytes as they lie in the file, unchecked."""
        start, stop = self.index.offsets[block : block + 2].tolist()
        return storage.read_range(self.path, start, stop - start)

    def block(self, block: int, stored: bytes | None = None) -> Block:
        """Reads and checks one block. Pass its `stored` bytes if they have been read already."""
        return Block.of(self.inflated(block, stored), self.index, block)

    def inflated(self, block: int, stored: bytes | None = None) -> bytes | bytearray:
        """A block's decompressed bytes. Raises DamagedError unless they match the checksum."""
        index = self.index
        start, stop = index.plain_offsets[block : block + 2].tolist()
        data: bytes | bytearray
        try:
            if self._stream is not None:
                data = self._stream.read(block, index.plain_offsets)
            else:
                data = self.stored(block) if stored is None else stored
                if self.shard.packing == "members":
                    data = deflate.gzip_decompress(data, stop - start)
        except PermissionError as error:
            raise _forbidden(error) from error
        except OSError as error:
            raise self._damaged(f"it can't be read ({error.strerror})") from error
        except (deflate.DeflateError, zlib.error, ValueError) as error:
            raise self._damaged(f"block {block} doesn't decompress") from error
        if len(data) != stop - start or crc32c(data) != index.checksums[block]:
            raise self._damaged(f"block {block} doesn't match its checksum")
        return data

    def blocks(self) -> Iterator[tuple[bytes, Block]]:
        """Yields each block's stored bytes and its records, reading the file in few requests.

        It is only for shards that Shardmill wrote.
        """
        sizes = np.diff(self.index.offsets).tolist()
        with storage.open_read(self.path) as file:
            for number, size in enumerate(sizes):
                stored = file.read(size)
                yield stored, self.block(number, stored)

    def check(self) -> None:
        """Raises DamagedError unless the file's hash and every block are right."""
        index, digest = self.index, hashlib.sha256()
        with storage.open_read(self.path) as file:
            if self._stream is None:
                for block, size in enumerate(np.diff(index.offsets).tolist()):
                    digest.update(stored := file.read(size))
                    self.block(block, stored)
            else:
                for block in range(len(index.checksums)):
                    self.block(block)
            while rest := file.read(1 << 20):
                digest.update(rest)
        if digest.hexdigest() != self.shard.sha256:
            raise self._damaged("it doesn't match its hash")

    def _damaged(self, problem: str) -> DamagedError:
        return DamagedError(
            f"The shard {storage.shown(self.path)} is damaged: {problem}.\n"
            "Restore it from a good copy, or build the dataset again."
        )


def check_sizes(readers: Sequence[ShardReader]) -> None:
    """Raises DamagedError for a file that is missing, or not of the size that was written."""
    try:
        sizes = storage.sizes(reader.path for reader in readers)
    except OSError as error:
        raise _forbidden(error) from error
    for reader in readers:
        if (size := sizes.get(reader.path)) is None:
            raise reader._damaged("it can't be read (there is no such file)")
        if size != (written := reader.shard.bytes):
            raise reader._damaged(f"it has {size:,} bytes, but {written:,} were written")


def _forbidden(error: OSError) -> ShardmillError:
    return ShardmillError(f"{storage.shown(str(error.filename))} can't be read: {error.strerror}.")


class _Stream:
    """Random access to another tool's gzip file, which can only be inflated from its start.

    The inflater's state is kept at the start of each block that has been passed, so only the
    first visit to a block costs more than the block itself.
    """

    _READ_BYTES = 1 << 16
    _GZIP = 32 + zlib.MAX_WBITS  # Takes a zlib header too.

    def __init__(self, path: str) -> None:
        self._path = path
        self._lock = threading.Lock()
        self._states: list[tuple[int, Any]] = [(0, zlib.decompressobj(self._GZIP))]

    def read(self, block: int, plain_offsets: np.ndarray) -> bytes:
        sizes = np.diff(plain_offsets).tolist()
        with self._lock:
            while (known := len(self._states) - 1) <= block:
                data, state = self._inflate(self._states[known], sizes[known])
                self._states.append(state)
                if known == block:
                    return data
        return self._inflate(self._states[block], sizes[block])[0]

    def _inflate(self, state: tuple[int, Any], size: int) -> tuple[bytes, tuple[int, Any]]:
        offset, inflater = state[0], state[1].copy()
        inflated = []
        while size:
            if inflater.eof:
                inflater = zlib.decompressobj(self._GZIP)
            packed = storage.read_range(self._path, offset, self._READ_BYTES)
            inflated.append(inflater.decompress(packed, size))
            if not packed and not inflated[-1]:
                raise ValueError("the stream ends early")
            size -= len(inflated[-1])
            left = inflater.unused_data if inflater.eof else inflater.unconsumed_tail
            offset += len(packed) - len(left)
        return b"".join(inflated), (offset, inflater)
