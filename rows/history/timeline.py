"""Rows in the order of their entities and times, with sums and maxima over ranges of them."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import IO

import numpy as np
import pyarrow as pa

from shardmill.records.files import storage
from shardmill.records.files.tables import read_table, to_buffer
from shardmill.rows.exchange.parcels import by_group
from shardmill.rows.operations.times import LEAST, TIME, places_among
from shardmill.rows.operations.tracked_rows import ENTITY
from shardmill.schemas.columns.parts import contiguous, offsets_of

# A lane is a numbered column with an int64 for each row. The lane with this number is reduced to
# its maximum, and all others to their sums.
GREATEST = 200
Lanes = dict[int, np.ndarray]
LanesOf = Callable[[pa.Table], Lanes]
_PAGES_HELD = 4


class Timeline:
    """Rows sorted by entity and time, held as pages. Several pages wait in a temporary file.

    All positions and times that one call is given must be in order, as those of a page's rows are.
    So a call reads few pages, however many rows one entity has.
    """

    def __init__(self, pages: Iterable[pa.Table], scratch: str) -> None:
        self._file: IO[bytes] | None = None
        self._totals: dict[tuple[LanesOf, int], Lanes] = {}
        self._page = functools.lru_cache(_PAGES_HELD)(self._read)
        firsts, lengths, self._ends, self._last = [], list[int](), [0], pa.table({})
        for page in filter(len, pages):
            if lengths:
                self._file = self._file or storage.temporary_file(scratch)
                self._ends.append(self._ends[-1] + self._file.write(to_buffer(self._last)))
            self._last = page.combine_chunks()
            firsts.append((page[ENTITY][0].as_py(), page[TIME][0].as_py()))
            lengths.append(len(page))
        self._firsts = [np.array(own) for own in zip(*firsts, strict=True)]
        self._offsets = offsets_of(np.array(lengths, np.int64))

    def __iter__(self) -> Iterator[tuple[int, pa.Table]]:
        """Yields each page's first position and the page. Afterwards the timeline is closed."""
        try:
            for number, start in enumerate(self._offsets[:-1].tolist()):
                yield start, self._page(number)
        finally:
            self._page.cache_clear()
            self._last = pa.table({})
            if self._file:
                self._file.close()

    def places(self, entities: np.ndarray, times: np.ndarray) -> np.ndarray:
        """The position of each entity's first row that is not before the time beside it."""
        found = np.zeros(len(times), np.int64)
        numbers = places_among(self._firsts[0], self._firsts[1], entities, times) - 1
        cuts = [0, *(np.flatnonzero(np.diff(numbers)) + 1), len(times)]
        for some in itertools.starmap(slice, itertools.pairwise(cuts)):
            if (number := int(numbers[some.start])) >= 0:
                page = self._page(number)
                own = page[ENTITY].to_numpy(), page[TIME].to_numpy()
                found[some] = self._offsets[number] + places_among(
                    *own, entities[some], times[some]
                )
        return found

    def reduced(self, lanes_of: LanesOf, starts: np.ndarray, stops: np.ndarray) -> Lanes:
        """Each lane's sum or maximum over each range of positions.

        A lane that no row in any range has may be absent from the result.
        """
        found: Lanes = {}
        covered: dict[tuple[int, int], Lanes] = {}
        first = int(self._offsets.searchsorted(starts[0], "right")) - 1
        for number in range(first, int(self._offsets.searchsorted(stops[-1]))):
            low, high = self._offsets[number : number + 2].tolist()
            a, b = int(stops.searchsorted(low, "right")), int(starts.searchsorted(high))
            if a < b and starts[b - 1] <= low and stops[a] >= high:
                absorb(covered.setdefault((a, b), {}), self._total(lanes_of, number), 1)
            elif a < b:
                own = (np.clip(ends[a:b] - low, 0, high - low) for ends in (starts, stops))
                absorb(found, _over(lanes_of(self._page(number)), *own), len(starts), slice(a, b))
        for (a, b), lanes in covered.items():
            absorb(found, lanes, len(starts), slice(a, b))
        return found

    def take(self, name: str, positions: np.ndarray) -> pa.Array:
        """A column's values. These positions may be in any order."""
        if self._file is None or not len(positions):
            return contiguous(self._last[name]).take(positions)
        numbers = self._offsets.searchsorted(positions, "right") - 1
        taken = [
            contiguous(self._page(number)[name]).take(own["at"].to_numpy() - self._offsets[number])
            for number, own in by_group(pa.table({"at": positions}), numbers)
        ]
        places = np.empty(len(positions), np.int64)
        places[np.argsort(numbers, kind="stable")] = np.arange(len(positions))
        return pa.concat_arrays(taken).take(places)

    def _total(self, lanes_of: LanesOf, number: int) -> Lanes:
        if (lanes_of, number) not in self._totals:
            lanes = lanes_of(self._page(number)).items()
            totals = {lane: _reduction_of(lane).reduce(own, keepdims=True) for lane, own in lanes}
            self._totals[lanes_of, number] = totals
        return self._totals[lanes_of, number]

    def _read(self, number: int) -> pa.Table:
        if self._file is None or number == len(self._ends) - 1:
            return self._last
        self._file.seek(self._ends[number])
        return read_table(self._file.read(self._ends[number + 1] - self._ends[number]))


def absorb(total: Lanes, more: Lanes, count: int, rows: slice | np.ndarray = np.s_[:]) -> None:
    """Reduces `more` into some `rows` of lanes that have `count` rows."""
    for lane, values in more.items():
        if lane not in total:
            total[lane] = np.full(count, LEAST if lane == GREATEST else 0, np.int64)
        total[lane][rows] = _reduction_of(lane)(total[lane][rows], values)


def _reduction_of(lane: int) -> np.ufunc:
    return np.maximum if lane == GREATEST else np.add


def _over(lanes: Lanes, starts: np.ndarray, stops: np.ndarray) -> Lanes:
    found = {}
    for lane, values in lanes.items():
        if lane == GREATEST:
            found[lane] = _maxima(values, starts, stops)
        else:
            running = offsets_of(values)
            found[lane] = running[stops] - running[starts]
    return found


def _maxima(values: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    """The greatest value in each range from `starts` to `stops`.

    Any range is covered by two stretches whose length is the same power of two.
    """
    found, levels = np.full(len(starts), LEAST), np.frexp(stops - starts)[1] - 1
    for level in range(levels.max() + 1):
        width, own = 1 << level, np.flatnonzero(levels == level)
        found[own] = np.maximum(values[starts[own]], values[stops[own] - width])
        values = np.maximum(values[:-width], values[width:])
    return found
