"""Runs: consecutive records in a scratch file, compressed as they will be in a shard.

A run's file has its blocks, and then their index.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import IO

import numpy as np
import pyarrow as pa

from shardmill.records.files import storage
from shardmill.records.files.payloads import Spilled
from shardmill.records.manifest import Compression
from shardmill.records.shards.shard_writer import BytesLike, ShardWriter
from shardmill.schemas.columns import sizes
from shardmill.schemas.columns.parts import offsets_of, text_buffers

# How many parts' size is held in memory. An ordinary bucket of the shuffle fits in that.
_HELD_PARTS = 5


@dataclass(frozen=True, slots=True)
class Run:
    """Consecutive records of a split, as finished blocks in the scratch file `path`.

    `rank` orders the runs of a split. `bytes` is the size of the blocks, which the index follows.
    """

    rank: int
    path: str
    rows: int
    bytes: int
    index_bytes: int

    @property
    def index(self) -> Spilled:
        return Spilled(self.path, self.bytes, self.index_bytes)


class HeldRecords:
    """Collects framed records in parts, so that they are cut into blocks as one batch.

    The blocks then don't depend on the parts. Past a few parts' size, the records are written to a
    temporary file.
    """

    def __init__(self, scratch: str, parts: Iterable[pa.Array] = ()) -> None:
        self._scratch, self._sizes = scratch, list[np.ndarray]()
        self._held: list[np.ndarray] = []
        self._file: IO[bytes] | None = None
        self.extend(parts)

    def extend(self, parts: Iterable[pa.Array]) -> None:
        for framed in parts:
            offsets, data = text_buffers(framed)
            self._sizes.append(np.diff(offsets))
            self._held.append(data)
            is_much = sum(map(len, self._held)) > _HELD_PARTS * sizes.PART_BYTES
            if self._file or (is_much and len(self._held) > 1):
                self._file = self._file or storage.temporary_file(self._scratch)
                self._file.writelines(data.data for data in self._held)
                self._held.clear()

    def move_to(self, writer: ShardWriter) -> None:
        writer.add_framed(offsets_of(np.concatenate(self._sizes)), self._read)
        if self._file:
            self._file.close()

    def _read(self, start: int, stop: int) -> BytesLike:
        if self._file:
            self._file.seek(start)
            return self._file.read(stop - start)
        found = []
        for data in self._held:
            if start < len(data) and stop > 0:
                found.append(data[max(start, 0) : stop].data)
            start, stop = start - len(data), stop - len(data)
        return found[0] if len(found) == 1 else b"".join(found)


def write_run(
    rank: int,
    batches: Iterable[HeldRecords],
    scratch: str,
    compression: Compression,
    block_bytes: int | None = None,
) -> Run:
    """Writes batches of records to a new scratch file. No block holds records of two batches."""
    with storage.create(path := storage.unique(scratch, "run")) as file:
        writer = ShardWriter(file, compression, block_bytes)
        for batch in batches:
            batch.move_to(writer)
        index = writer.index()
        file.write(content := index.to_bytes())
    return Run(rank, path, len(index.lengths), int(index.offsets[-1]), len(content))
