"""Reads records from shard files. Every reader goes through here, with or without TensorFlow."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from shardmill.reader.block_cache import FileCache
from shardmill.reader.holders import ObjectHolder, PackedHolder, RecordHolder
from shardmill.reader.selection import BlockSlice, Selection
from shardmill.records.example.foreign import transcode
from shardmill.records.files import storage
from shardmill.records.files.store import at_once
from shardmill.records.manifest import Shard, Stored
from shardmill.records.shards.framing import FRAME_BYTES, HEADER_BYTES
from shardmill.records.shards.index import BlockIndex
from shardmill.records.shards.shard_reader import Block, ShardReader, check_sizes
from shardmill.schemas.columns.parts import text_array

T = TypeVar("T")
# Block indexes take four bytes a row; those of about this many rows stay in memory.
_INDEXED_ROWS = 64_000_000
_RECENT_BLOCKS = 4


class BlockSource:
    """Reads a dataset's records block by block, and checks each block against its checksum.

    It is thread-safe, and a pickled copy starts with nothing in memory. `cache` is True to keep
    every block in memory, or a folder in which to keep them inflated.
    """

    # The dtype of the arrays of records that are returned.
    item = np.dtype(object)

    def __init__(self, stored: Stored, cache: bool | str = False) -> None:
        self.stored = stored
        self._cache = cache
        self._files = FileCache(cache) if isinstance(cache, str) else None
        largest = max((shard.rows for shard in stored.manifest.shards), default=0)
        self._reader = functools.lru_cache(max(8, _INDEXED_ROWS // (largest + 1000)))(self._open)
        self._recent = functools.lru_cache(None if cache is True else _RECENT_BLOCKS)(self._read)
        self._inflated = functools.lru_cache(_RECENT_BLOCKS)(self._inflate)

    def __reduce__(self) -> tuple[Any, ...]:
        return BlockSource, (self.stored, self._cache)

    def check_sizes(self, selection: Selection) -> None:
        """Raises DamagedError now for a shard that is missing or has changed its size."""
        check_sizes([self._open(span.shard) for span in selection.spans])

    def index(self, shard: Shard) -> BlockIndex:
        return self._reader(shard).index

    def fetch_indexes(self, shards: Sequence[Shard]) -> None:
        """Prefetches these shards' block indexes, concurrently if they are in an object store."""
        self.for_each(self.index, shards)

    def for_each(self, read: Callable[[T], object], items: Sequence[T]) -> None:
        """Calls `read` on each of the items: many at once, if the shards are in a store."""
        if len(items) > 1 and storage.is_remote(self.stored.root):
            at_once(read, items)
        else:
            for item in items:
                read(item)

    def read(self, block_slice: BlockSlice) -> np.ndarray:
        """A slice's records, as an array of `bytes` that the caller must not change."""
        return self._recent(block_slice.shard, block_slice.block)[
            block_slice.start : block_slice.stop
        ]

    def holder(self, block_slices: Sequence[BlockSlice]) -> RecordHolder:
        """An empty holder for these slices' records. `RecordHolder.fill` reads each slice."""
        # A cache has the records already, and adopted ones change their size as they are read.
        if self._cache is True or self.stored.manifest.adopted is not None:
            return ObjectHolder(block_slices, self.read, self.item)
        lengths = [
            self.index(p.shard).block_lengths(p.block)[p.start : p.stop] for p in block_slices
        ]
        return PackedHolder(block_slices, lengths, self._block)

    def gather(self, selection: Selection, positions: np.ndarray) -> np.ndarray:
        """The records at any positions of a selection. No block is read twice."""
        found = np.empty(len(positions), self.item)

        def gather_span(group: tuple[int, np.ndarray]) -> None:
            number, at = group
            shard, start, _ = selection.spans[number]
            rows = positions[at] + (start - selection.firsts[number])
            firsts = self.index(shard).first_rows
            for block, within in _grouped(firsts, rows):
                found[at[within]] = self._recent(shard, block)[rows[within] - firsts[block]]

        self.for_each(gather_span, list(_grouped(selection.firsts, positions)))
        return found

    def record(self, selection: Selection, position: int) -> bytes:
        """The record at one position of a selection, at little more than the cost of its block."""
        if self.stored.manifest.adopted is not None:
            return bytes(self.gather(selection, np.array([position]))[0])
        number = selection.firsts.searchsorted(position, "right") - 1
        shard, start, _ = selection.spans[number]
        row, index = position + start - int(selection.firsts[number]), self.index(shard)
        block = index.block_of(row)
        before = index.lengths[index.first_rows[block] : row]
        at = int(before.sum()) + FRAME_BYTES * len(before) + HEADER_BYTES
        return bytes(self._inflated(shard, block)[at : at + int(index.lengths[row])])

    def block_slices(self, selection: Selection) -> Iterator[BlockSlice]:
        """The slices of blocks that make up a selection, in order."""
        for shard, start, stop in selection.spans:
            index = self.index(shard)
            for block in range(index.block_of(start), index.block_of(stop - 1) + 1):
                first, end = index.first_rows[block : block + 2].tolist()
                yield BlockSlice(shard, block, max(start, first) - first, min(stop, end) - first)

    def row_bytes(self, selection: Selection) -> int:
        """A high estimate of a record's size, which costs reading only one shard's index."""
        if not selection.spans:
            return 1
        shard = max((span.shard for span in selection.spans), key=lambda s: s.bytes / s.rows)
        index = self.index(shard)
        return int((np.diff(index.plain_offsets) // np.diff(index.first_rows)).max())

    def release(self) -> None:
        """Frees the blocks and indexes that are held in memory."""
        self._reader.cache_clear()
        self._recent.cache_clear()
        self._inflated.cache_clear()

    def _open(self, shard: Shard) -> ShardReader:
        return ShardReader(shard, self.stored.path(shard.path), self.stored.path(shard.index))

    def _inflate(self, shard: Shard, number: int) -> bytes | bytearray:
        return self._reader(shard).inflated(number)

    def _block(self, shard: Shard, number: int) -> Block:
        reader = self._reader(shard)
        return (
            reader.block(number)
            if self._files is None
            else self._files.read_or_save(reader, number)
        )

    def _read(self, shard: Shard, number: int) -> np.ndarray:
        """A block's records. Those of adopted files are first re-encoded in our layout."""
        block, manifest = self._block(shard, number), self.stored.manifest
        if manifest.adopted is None:
            return records_in(block)
        absent = next(split.absent for split in manifest.splits.values() if shard in split.shards)
        name = storage.shown(self._reader(shard).path)
        return transcode(
            records_in(block).tolist(), manifest.schema, manifest.adopted, absent, name
        )


def _grouped(firsts: np.ndarray, positions: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Groups `positions` by the range that holds them. Range i starts at `firsts[i]`.

    Yields the number of each range that holds any, and their indexes in `positions`.
    """
    ranges = np.searchsorted(firsts, positions, "right") - 1
    order = np.argsort(ranges, kind="stable")
    ranges = ranges[order]
    cuts = [0, *(np.flatnonzero(ranges[1:] != ranges[:-1]) + 1).tolist()] if len(order) else []
    for start, stop in zip(cuts, [*cuts[1:], len(order)], strict=False):
        yield int(ranges[start]), order[start:stop]


def records_in(block: Block) -> np.ndarray:
    """A block's records without their frames, as an array of `bytes`."""
    # Arrow makes the records, and the frames between them, in a third of the time of a Python loop.
    bounds = np.stack([block.starts, block.starts + block.lengths], axis=1).reshape(-1)
    return (
        text_array(bounds, np.frombuffer(block.data, np.uint8))
        .to_numpy(zero_copy_only=False)[::2]
        .copy()
    )
