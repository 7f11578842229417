"""The arithmetic of a read: which rows each training step takes, and how steps are fetched."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np

from shardmill.schemas.errors import UsageError

Remainder = Literal["keep", "drop", "pad"]


@dataclass(frozen=True)
class EpochPlan:
    """One worker's share of `total` rows, cut into training steps.

    A worker owns the same range of rows in every epoch, and all workers take the same number of
    steps. An unbatched read has a `batch_size` of 1.
    """

    total: int
    batch_size: int = 1
    remainder: Remainder = "keep"
    worker: int = 0
    workers: int = 1

    def __post_init__(self) -> None:
        if self.remainder == "keep" and self.total // self.workers < self.steps:
            fix = ", or a batch_size above 1" if self.total > self.workers else ", or fewer workers"
            raise UsageError(
                f"shard: {self.total:,} rows can't give {self.workers:,} workers the same number "
                f'of steps with remainder="keep".\nUse remainder="pad" or "drop"{fix}.'
            )

    @property
    def start(self) -> int:
        return self.worker * self.total // self.workers

    @property
    def stop(self) -> int:
        return (self.worker + 1) * self.total // self.workers

    @functools.cached_property
    def steps(self) -> int:
        """The number of steps in an epoch."""
        if self.remainder == "drop":
            return self.total // self.workers // self.batch_size
        return -(-self.total // (self.workers * self.batch_size))

    def firsts(self, steps: np.ndarray) -> np.ndarray:
        """The position in the epoch at which each step begins; each ends where the next begins."""
        rows = self.stop - self.start
        firsts = np.minimum(steps * self.batch_size, rows)
        if self.remainder == "keep" and rows == (self.steps - 1) * self.batch_size:
            # Another worker's extra row makes one more step, so this one halves its last batch.
            firsts[steps == self.steps - 1] -= self.batch_size // 2
        return firsts


@dataclass(frozen=True)
class Schedule:
    """The training steps that one iterator takes, grouped into numbered fetches.

    A fetch is a run of steps whose rows are read in one call. It never spans two epochs.

    Attributes:
      steps: The number of steps in an epoch.
      fetch_steps: The number of steps in a fetch. An epoch's last fetch may have fewer.
    """

    steps: int
    fetch_steps: int
    epochs: int | None = 1
    start_step: int = 0
    start_epoch: int = 0

    def __post_init__(self) -> None:
        if self.epochs is None and not self.steps:
            raise UsageError(
                "epochs=None can't repeat an epoch that has no steps.\n"
                'Select more rows, or use a smaller batch_size or remainder="pad".'
            )
        if self.epochs is not None and self.start_step > self.epochs * self.steps:
            raise UsageError(
                f"start_step={self.start_step:,} is past the end: with epochs={self.epochs} there "
                f"are {self.epochs * self.steps:,} steps.\nGive the same options as the run that "
                "is resumed, or more epochs."
            )

    @property
    def length(self) -> int | None:
        """How many steps an iterator yields; None if it never ends."""
        return None if self.epochs is None else self.epochs * self.steps - self.start_step

    @property
    def fetches(self) -> range:
        """The numbers of the fetches that an iterator makes."""
        if self.length == 0:
            return range(0)
        epoch, step = divmod(self.start_step, self.steps)
        stop = 1 << 62 if self.epochs is None else self.epochs * self._fetches_an_epoch
        return range(epoch * self._fetches_an_epoch + step // self.fetch_steps, stop)

    def first_epoch(self, iteration: int) -> int:
        """The epoch at which the n-th iterator starts. It continues where the last one ended."""
        return self.start_epoch + iteration * (self.epochs or 1)

    def fetch(self, number: int, first_epoch: int) -> tuple[int, np.ndarray]:
        """The epoch of the fetch with this number, and its steps within that epoch."""
        epoch, place = divmod(number, self._fetches_an_epoch)
        start = max(place * self.fetch_steps, self.start_step - epoch * self.steps)
        stop = min((place + 1) * self.fetch_steps, self.steps)
        return first_epoch + epoch, np.arange(start, stop)

    def dealt(
        self, first_epoch: int, reader: int, readers: int, *, in_runs: bool
    ) -> Iterator[tuple[int, np.ndarray]]:
        """The fetches of one of several readers, such as the workers of a PyTorch DataLoader.

        Taking one element from each reader in turn gives the steps in order. With `in_runs`, each
        reader gets a contiguous run of every epoch's steps instead, so that the readers don't all
        inflate the same shuffle windows.
        """
        if self.length == 0:
            return
        begun = self.start_step // self.steps
        for epoch in itertools.count(begun) if self.epochs is None else range(begun, self.epochs):
            offset = self.start_step - epoch * self.steps
            turn = (offset + reader) % readers
            steps = range(turn, self.steps, readers)
            if in_runs:
                first = turn * (self.steps // readers) + min(turn, self.steps % readers)
                steps = range(first, first + len(steps))
            steps = steps[len(range(turn, offset, readers)) :]
            while steps:
                stop = min((steps[0] // self.fetch_steps + 1) * self.fetch_steps, steps.stop)
                taken = np.arange(steps[0], stop, steps.step)
                yield first_epoch + epoch, taken
                steps = steps[len(taken) :]

    @property
    def _fetches_an_epoch(self) -> int:
        return -(-self.steps // self.fetch_steps)
