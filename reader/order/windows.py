"""Reads records in a shuffled order, holding a few shuffle windows in memory."""

import functools
import threading
from collections.abc import Sequence

import numpy as np

from shardmill.reader.blocks import BlockSource
from shardmill.reader.order.shuffling import ShuffledOrder, ShuffleWindow
from shardmill.reader.selection import Selection

# The current and the next window, for two iterators that are read side by side.
_HELD_WINDOWS = 4


class ShuffledRecords:
    """Reads a selection's records in shuffled order.

    It is thread-safe, and what `gather` returns depends on its arguments alone. With `takes_all`,
    the caller will ask for every row, so whole windows are read, and the next one ahead. Otherwise
    only the blocks that hold the requested rows are read.
    """

    def __init__(
        self, source: BlockSource, selection: Selection, key: int, *, takes_all: bool = True
    ) -> None:
        self._source, self._takes_all = source, takes_all
        self._rows = selection.rows
        self._shuffle = ShuffledOrder(selection, source.index, key, source.fetch_indexes)
        self._lock = threading.Lock()
        self._held = functools.lru_cache(_HELD_WINDOWS)(self._hold)

    def gather(self, epoch: int, positions: np.ndarray) -> np.ndarray:
        """The records at rising positions of an epoch's order."""
        found = np.empty(len(positions), self._source.item)
        done = 0
        while done < len(positions):
            held = self._window(epoch, int(positions[done]))
            window = held.window
            stop = int(np.searchsorted(positions, window.stop))
            places = positions[done:stop] - window.start
            rows = window.order[places]
            held.load(range(len(window.block_slices)) if self._takes_all else held.slices_of(rows))
            found[done:stop] = held.records.take(rows)
            done = stop
            if self._takes_all and window.stop < self._rows:
                # Each call loads its share of the next window, so no call waits for all of it.
                ahead = self._window(epoch, window.stop)
                count, size = len(ahead.window.block_slices), len(window.order)
                ahead.load(range(places[0] * count // size, (places[-1] + 1) * count // size))
        return found

    def release(self) -> None:
        self._held.cache_clear()

    def _window(self, epoch: int, position: int) -> "_HeldWindow":
        with self._lock:
            return self._held(epoch, *self._shuffle.locate(epoch, position))

    def _hold(self, epoch: int, group: int, number: int) -> "_HeldWindow":
        return _HeldWindow(self._source, self._shuffle.window(epoch, group, number))


class _HeldWindow:
    """A window's records, which several threads may load together."""

    def __init__(self, source: BlockSource, window: ShuffleWindow) -> None:
        self.window, self._source = window, source
        self.records = source.holder(window.block_slices)
        self._unread = {number: threading.Lock() for number in range(len(window.block_slices))}

    def slices_of(self, rows: np.ndarray) -> list[int]:
        """The numbers of the block slices that hold these rows of the window."""
        ends = np.cumsum([own.stop - own.start for own in self.window.block_slices])
        return list(np.unique(np.searchsorted(ends, rows, "right")).tolist())

    def load(self, block_slices: Sequence[int]) -> None:
        """Reads these slices into `records`, unless another thread does.

        It first reads those that no thread has begun, and then waits for the rest.
        """
        for wait in (False, True):
            if not self._unread:
                return
            unread = [number for number in block_slices if number in self._unread]
            self._source.for_each(functools.partial(self._read, wait), unread)

    def _read(self, wait: bool, number: int) -> None:
        lock = self._unread.get(number)
        if lock is not None and lock.acquire(wait):
            try:
                if number in self._unread:
                    self.records.fill(number)
                    del self._unread[number]
            finally:
                lock.release()
