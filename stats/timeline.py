"""A dataset's partitions one after the other: their rows, and how far their values have moved."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from shardmill.records.manifest import Stored
from shardmill.records.versions.partitions import counts_of
from shardmill.schemas.spec.expect import DriftLimits
from shardmill.stats import files
from shardmill.stats.drift import drift_of
from shardmill.stats.summary import Statistics, comparable


@dataclass(frozen=True)
class Shift:
    """The drift between two partitions.

    `feature` has moved furthest, by `distance`. `problems` has each feature that is past the
    default limits.
    """

    feature: str | None
    distance: float
    problems: dict[str, list[str]]


@dataclass(frozen=True)
class Point:
    """One partition. `unknown` is the highest share of ids for unseen tokens in any feature."""

    partition: str
    rows: dict[str, int]
    from_previous: Shift | None
    from_first: Shift | None
    unknown: float | None

    @property
    def total(self) -> int:
        return sum(self.rows.values())

    @property
    def distance(self) -> float:
        return self.from_previous.distance if self.from_previous else 0.0


def timeline(stored: Stored) -> Iterator[Point]:
    """Yields a point for each partition, in order.

    It holds the statistics of three partitions at a time.
    """
    if (partitioning := stored.manifest.partitioning) is None:
        return
    counts, key = counts_of(stored), partitioning.feature.name
    first = previous = None
    for name, segments in itertools.groupby(stored.segments or (), lambda s: s.partition):
        own = files.of_segments(stored, list(segments))
        unknown = max(own.unknown_shares().values(), default=None)
        yield Point(
            name, counts[name], _shift(previous, own, key), _shift(first, own, key), unknown
        )
        first, previous = first or own, own


def _shift(old: Statistics | None, new: Statistics, key: str) -> Shift | None:
    """The drift from `old` to `new`, or None if either has no rows.

    The partition's column `key` is left out, with the features made from it, since they always
    differ.
    """
    if old is None or not old.splits or not new.splits:
        return None
    left_out = {key, *(name for name, sources in new.origins.items() if key in sources)}
    before, after = (side.raw(side.total()) for side in comparable(old, new))
    drifts = {
        name: drift_of(before[name], own, DriftLimits())
        for name, own in after.items()
        if name in before and name not in left_out
    }
    distances = {
        name: drift.distance
        for name, drift in drifts.items()
        if drift.distance is not None
        and after[name].feature.dtype.family not in ("date", "timestamp")
    }
    furthest = max(distances, key=distances.__getitem__, default=None)
    problems = {name: drift.problems for name, drift in drifts.items() if drift.problems}
    return Shift(furthest, distances.get(furthest or "", 0.0), problems)
