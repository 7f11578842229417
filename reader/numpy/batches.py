"""Reads a dataset as an iterable of NumPy batches, without TensorFlow."""

import collections
import itertools
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np

from shardmill.reader.numpy.arrays import ArrayColumn
from shardmill.reader.order.plan import Schedule
from shardmill.reader.projection import WEIGHT
from shardmill.reader.step_reader import StepReader
from shardmill.schemas.errors import ShardmillError

# More threads would only wait for the GIL.
_THREADS = 2
_FETCHES_AHEAD = 3

Fetches = Iterable[tuple[int, np.ndarray]]


class EndlessError(ShardmillError, TypeError):
    """Raised by `len` for a read that never ends.

    It is a TypeError too, so that `list`, `zip` and progress bars carry on without a length.
    """


class Batches:
    """An iterable of NumPy elements, read ahead in the background. It can be iterated again."""

    def __init__(self, schedule: Schedule, read: Callable[[Fetches], Iterator[Any]]) -> None:
        self._schedule = schedule
        self._read = read
        self._iterations = 0

    def __repr__(self) -> str:
        length = self._schedule.length
        return f"<Batches: {'endless' if length is None else format(length, ',')} steps>"

    def __len__(self) -> int:
        return length_of(self._schedule)

    def __bool__(self) -> bool:
        return self._schedule.length != 0

    def __iter__(self) -> Iterator[Any]:
        schedule = self._schedule
        first_epoch = schedule.first_epoch(self._iterations)
        self._iterations += 1
        yield from self._read(schedule.fetch(number, first_epoch) for number in schedule.fetches)


def length_of(schedule: Schedule) -> int:
    if schedule.length is None:
        raise EndlessError(
            "With epochs=None there is no length. Use epochs=1 to count an epoch, or give a "
            "mixture its steps."
        )
    return schedule.length


def read_elements(step_reader: StepReader, fetches: Fetches) -> Iterator[Any]:
    """Yields the elements of these fetches. A `map` function runs in the caller's thread."""
    step_reader, function = step_reader.opened(), step_reader.options.map
    try:
        for element, seed in prefetched(lambda *fetch: _decoded(step_reader, *fetch), fetches):
            yield element if function is None else function(element, seed)
    finally:
        step_reader.feed.release()


def prefetched(read: Callable[[int, np.ndarray], Iterable[Any]], fetches: Fetches) -> Iterator[Any]:
    """Yields all that `read` returns for each fetch, in order, while threads read a few ahead."""
    pool = ThreadPoolExecutor(_THREADS, "shardmill-reader")
    try:
        futures = (pool.submit(read, *fetch) for fetch in fetches)
        pending: collections.deque[Future[Any]] = collections.deque(itertools.islice(futures, 1))
        while pending:
            items = pending.popleft().result()
            pending.extend(itertools.islice(futures, _FETCHES_AHEAD - len(pending)))
            yield from items
    finally:
        # The garbage collector may get here on one of the pool's own threads, so it can't wait.
        pool.shutdown(wait=False, cancel_futures=True)


def _decoded(
    step_reader: StepReader, epoch: int, numbers: np.ndarray
) -> Iterator[tuple[Any, np.ndarray]]:
    """Reads and decodes one fetch. Returns each step's element, with its seed for `map`."""
    fetched = step_reader.read(epoch, numbers)
    parts = step_reader.parts(fetched.records)
    batched = step_reader.options.batch_size is not None
    bounds = fetched.bounds.tolist()
    columns: dict[str, Any] = {}
    if step_reader.options.remainder == "pad" or step_reader.projection.weight:
        columns[WEIGHT] = np.split(fetched.weights, bounds[1:-1]) if batched else fetched.weights
    for name, form in step_reader.projection.forms.items():
        column = ArrayColumn(form, parts[name])
        columns |= column.batches(bounds) if batched else column.rows()
    values = (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))
    return zip(map(step_reader.projection.pack, values), fetched.seeds, strict=True)
