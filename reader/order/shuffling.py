"""A shuffled order that needs bounded memory, and that can be entered at any position.

An epoch is shuffled at three levels. Shards are dealt into *groups*, so that few block indexes are
needed at a time. A group's blocks are permuted and cut into *windows*, which fit in memory. A
window's rows are permuted. A selection that fits one window is shuffled uniformly.

Users resume runs on these orders: a change to anything here changes what a seed means.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from shardmill.reader.order.randomness import key_of, permutation
from shardmill.reader.selection import BlockSlice, Selection, Span
from shardmill.records.manifest import Shard
from shardmill.records.shards.index import BlockIndex
from shardmill.schemas.columns.parts import offsets_of

WINDOW_BYTES = 32 << 20
# Large blocks get a window of this many, as long as it stays within four times the usual size.
_WINDOW_BLOCKS = 32
GROUP_SHARDS = 256
GROUP_ROWS = 32_000_000
# Shards of very many rows still mix with this many others.
_LEAST_GROUP_SHARDS = 4


@dataclass(frozen=True)
class ShuffleWindow:
    """Blocks whose rows are shuffled together in memory.

    Position `start + i` of the epoch is row `order[i]` of `block_slices` laid end to end.
    """

    start: int
    block_slices: tuple[BlockSlice, ...]
    order: np.ndarray

    @property
    def stop(self) -> int:
        return self.start + len(self.order)


class _ShardGroup(NamedTuple):
    spans: list[Span]
    # One line for each block, in shuffled order: its span, its number, its first and last row.
    blocks: np.ndarray
    # Each window's first line in `blocks` and its first position in the epoch, and their ends.
    cuts: np.ndarray
    firsts: np.ndarray


class ShuffledOrder:
    """The shuffled order of a selection's rows in every epoch, for one random key."""

    def __init__(
        self,
        selection: Selection,
        index_of: Callable[[Shard], BlockIndex],
        key: int,
        fetch_indexes: Callable[[list[Shard]], None] = lambda _: None,
    ) -> None:
        self._fetch_indexes = fetch_indexes
        self._selection = selection
        self._index_of = index_of
        self._key = key
        self._deal = functools.lru_cache(4)(self._deal_shards)
        self._group = functools.lru_cache(4)(self._lay_out_group)

    def locate(self, epoch: int, position: int) -> tuple[int, int]:
        """The group that holds a position of the epoch, and the window in that group."""
        group = int(np.searchsorted(self._deal(epoch)[1], position, "right")) - 1
        return group, int(np.searchsorted(self._group(epoch, group).firsts, position, "right")) - 1

    def window(self, epoch: int, group: int, number: int) -> ShuffleWindow:
        spans, blocks, cuts, firsts = self._group(epoch, group)
        lines = blocks[cuts[number] : cuts[number + 1]].tolist()
        block_slices = tuple(BlockSlice(spans[span].shard, *rest) for span, *rest in lines)
        start, stop = firsts[number : number + 2].tolist()
        order = permutation(key_of("rows", self._key, epoch, group, number), stop - start)
        return ShuffleWindow(start, block_slices, order)

    def _deal_shards(self, epoch: int) -> tuple[list[np.ndarray], np.ndarray]:
        """Deals the shards into groups. Returns each group's spans and its first position."""
        count = len(self._selection.spans)
        by_rows = min(-(-self._selection.rows // GROUP_ROWS), count // _LEAST_GROUP_SHARDS)
        order = permutation(key_of("shards", self._key, epoch), count)
        groups = np.array_split(order, max(-(-count // GROUP_SHARDS), by_rows))
        rows = np.diff(self._selection.firsts)
        return groups, offsets_of(np.array([rows[group].sum() for group in groups]))

    def _lay_out_group(self, epoch: int, number: int) -> _ShardGroup:
        """Permutes one group's blocks, and cuts them into windows of about equal size."""
        groups, firsts = self._deal(epoch)
        spans = [self._selection.spans[at] for at in groups[number]]
        self._fetch_indexes([span.shard for span in spans])
        table = np.concatenate([self._blocks(at, span) for at, span in enumerate(spans)])
        table = table[permutation(key_of("blocks", self._key, epoch, number), len(table))]
        filled = offsets_of(table[:, 4])
        total = int(filled[-1])
        size = min(max(WINDOW_BYTES, _WINDOW_BLOCKS * total // len(table)), 4 * WINDOW_BYTES)
        windows = -(-total // size)
        cuts = np.unique(np.searchsorted(filled, np.arange(windows + 1) * total // windows))
        positions = offsets_of(table[:, 3] - table[:, 2])[cuts] + firsts[number]
        return _ShardGroup(spans, table[:, :4], cuts, positions)

    def _blocks(self, at: int, span: Span) -> np.ndarray:
        """The lines of `_ShardGroup.blocks` for one span, each followed by the block's size."""
        index = self._index_of(span.shard)
        blocks = np.arange(index.block_of(span.start), index.block_of(span.stop - 1) + 1)
        firsts = index.first_rows[blocks]
        starts = np.maximum(firsts, span.start) - firsts
        stops = np.minimum(index.first_rows[blocks + 1], span.stop) - firsts
        sizes = np.diff(index.plain_offsets)[blocks]
        return np.stack([np.full(len(blocks), at), blocks, starts, stops, sizes], axis=1)
