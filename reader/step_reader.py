"""Reads the serialized records of training steps, which TensorFlow or NumPy code then decodes."""

import copy
import hashlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from shardmill.reader.feeds import Feed, MixedFeed
from shardmill.reader.options import CheckedOptions
from shardmill.reader.order.bucketing import Bucketing
from shardmill.reader.order.plan import EpochPlan, Schedule
from shardmill.reader.order.randomness import key_of, seeds_of
from shardmill.reader.projection import Projection, check_missing, project
from shardmill.reader.selection import Selection, select
from shardmill.records.example.layout import layout_of
from shardmill.records.manifest import Manifest, Split, Stored
from shardmill.schemas.columns.parts import Parts, offsets_of, positions_in
from shardmill.schemas.errors import UsageError

# A fetch is large enough to hide the cost of a call, and small enough for a processor's cache.
_FETCH_BYTES = 4 << 20
_FETCH_ROWS = 4096


class FetchedRows(NamedTuple):
    """The rows of several training steps, read in one call.

    Step i has `records[bounds[i] : bounds[i + 1]]` and `seeds[i]`. A row's weight is 0 if it only
    pads a batch, and otherwise 1.
    """

    records: np.ndarray
    weights: np.ndarray
    bounds: np.ndarray
    seeds: np.ndarray


class Readable(NamedTuple):
    """The rows that a `StepReader` reads, from one dataset or from a mixture.

    Attributes:
      manifest, splits: The description of the rows.
      plan: How an epoch of `feed` is cut into steps. With a `global_batch_size`, these are the
        steps of all workers together.
      identity: A hash that is the same for any copy of these rows, and for no other rows.
    """

    manifest: Manifest
    splits: Mapping[str, Split]
    projection: Projection
    feed: Feed | MixedFeed
    plan: EpochPlan
    identity: str


def identity_of(selections: Sequence[Selection], *more: object) -> str:
    """A hash of the selected rows, by their shards' contents, and of anything in `more`."""
    spans = [[(span.shard.sha256, *span[1:]) for span in own.spans] for own in selections]
    return hashlib.sha256(repr([spans, more]).encode()).hexdigest()[:16]


class StepReader:
    """Reads the rows of one worker's training steps.

    Every mistake in the options is raised at construction. `read` is thread-safe, and what it
    returns depends on its arguments alone.
    """

    def __init__(self, rows: Readable, options: CheckedOptions) -> None:
        manifest, splits, self.projection, self.feed, self.plan, self.identity = rows
        self.options, self.layout = options, layout_of(manifest.schema)
        # Which part of each of the plan's steps this worker takes, and how many parts there are.
        self._part = options.shard if options.global_batch_size else (0, 1)
        last = self.plan.total % self.plan.batch_size
        if options.remainder == "keep" and 0 < last < self._part[1]:
            raise UsageError(
                f"global_batch_size: an epoch's last step has {last} row(s), for "
                f'{self._part[1]} workers.\nUse remainder="pad" or "drop".'
            )
        row_bytes = self.feed.row_bytes
        fetch_steps = min(_FETCH_ROWS, _FETCH_BYTES // row_bytes) // (options.batch_size or 1)
        self._bucketing = None
        if options.bucket_by is not None:
            self._bucketing = Bucketing(manifest.schema, splits, options.bucket_by)
            fetch_steps = Bucketing.pool_steps(row_bytes * self.plan.batch_size)
        self.schedule = Schedule(
            self.plan.steps,
            max(fetch_steps, 1),
            options.epochs,
            options.start_step,
            options.start_epoch,
        )
        check_missing(self.projection, splits)

    @staticmethod
    def of(stored: Stored, split: str, given: Mapping[str, Any]) -> "StepReader":
        options = CheckedOptions.of(given)
        if options.steps is not None:
            raise UsageError("steps is for a mixture. For one dataset, give epochs.")
        selection = select(stored.manifest, split)
        projection = project(stored.manifest, selection.splits, options)
        shard = (0, 1) if options.global_batch_size else options.shard
        size = options.global_batch_size or options.batch_size or 1
        plan = EpochPlan(selection.rows, size, options.remainder, *shard)
        feed = Feed(stored, selection, options)
        if not options.bucket_by:
            feed.prefer_numbers(projection.forms)
        identity = identity_of([selection])
        rows = Readable(stored.manifest, selection.splits, projection, feed, plan, identity)
        return StepReader(rows, options)

    def parts(self, records: np.ndarray) -> dict[str, Parts]:
        """Decodes the `records` that `read` returned."""
        return self.feed.parts(records, self.projection.forms)

    def opened(self) -> "StepReader":
        """A copy that is ready to `read`. It holds its own shuffle windows until `release`."""
        opened = copy.copy(self)
        opened.feed = self.feed.opened()
        return opened

    def read(self, epoch: int, steps: np.ndarray) -> FetchedRows:
        """The rows of these steps, which must ascend and lie in one fetch of the schedule."""
        firsts = self.plan.firsts(steps)
        if self._bucketing is None:
            starts, stops = self._own_rows(self.plan.firsts(steps + 1) - firsts)
            records, bounds = self._gather(epoch, firsts + starts, stops - starts)
        else:
            batches = self._bucketed(epoch, steps)
            starts, stops = self._own_rows(np.array([*map(len, batches)]))
            batches = [batch[a:b] for batch, a, b in zip(batches, starts, stops, strict=True)]
            records, bounds = np.concatenate(batches), offsets_of(stops - starts)
        key = key_of("map", key_of(self.options.seed, *self.options.shard), epoch)
        weights = np.ones(len(records), np.float32)
        lacking = len(steps) * (self.options.batch_size or 1) - len(records)
        if lacking and self.options.remainder == "pad":
            # Copies of a real row are valid input to any model; zeros or NaN may not be.
            spare = records[-1:] if len(records) else self.feed.any_record()
            records = np.concatenate([records, spare.repeat(lacking)])
            weights = np.concatenate([weights, np.zeros(lacking, np.float32)])
            bounds[-1] += lacking
        return FetchedRows(records, weights, bounds, seeds_of(key, steps))

    def _own_rows(self, sizes: np.ndarray) -> list[np.ndarray]:
        """Where this worker's part of steps of these sizes starts and stops."""
        index, count = self._part
        padded = self.plan.batch_size if self.options.remainder == "pad" else sizes
        return [np.minimum(at * padded // count, sizes) for at in (index, index + 1)]

    def _gather(
        self, epoch: int, firsts: np.ndarray, sizes: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        bounds = offsets_of(sizes)
        return self.feed.gather(epoch, np.repeat(firsts, sizes) + positions_in(bounds)), bounds

    def _bucketed(self, epoch: int, steps: np.ndarray) -> list[np.ndarray]:
        """Each step's records, after the rows of the whole fetch are regrouped by length."""
        assert self._bucketing is not None
        size, name = self.schedule.fetch_steps, str(self.options.bucket_by)
        first = int(steps[0]) // size * size
        firsts = self.plan.firsts(np.arange(first, min(first + size, self.plan.steps) + 1))
        records, bounds = self._gather(epoch, firsts[:-1], np.diff(firsts))
        key = key_of("buckets", self.feed.key, epoch, first) if self.options.shuffle else None
        parts = self.feed.parts(records, [name])[name]
        batches = self._bucketing.regroup(records, parts, bounds, key)
        return [batches[step - first] for step in steps]
