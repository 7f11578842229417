"""A mergeable summary of numbers: exact moments and extremes, and a quantile sketch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from shardmill.schemas.hashing import mix
from shardmill.stats.moments import mean_and_squares
from shardmill.stats.sketches import Ranks, run_lengths, run_starts

# Values are sorted this many at a time, since sorting needs a few copies of them.
_SLICE = 1 << 20
# Of a batch of float tensors with many more values, only this many are ranked.
_SAMPLE = 1 << 16
# How far such a sample's ranks are off, at most, in 999 cases of 1,000.
_SAMPLE_ERROR = math.sqrt(math.log(2 / 0.001) / (2 * _SAMPLE))


@dataclass(frozen=True)
class Numbers:
    """A mergeable summary of numbers.

    Attributes:
      ranks, count, mean, min, max, zeros: Of the finite values only.
      squares: The sum of their squared distances from the mean.
      nan, minus_infinite, plus_infinite: How many other values there are.
    """

    ranks: Ranks
    count: int = 0
    mean: float = 0.0
    squares: float = 0.0
    min: int | float = math.inf
    max: int | float = -math.inf
    zeros: int = 0
    nan: int = 0
    minus_infinite: int = 0
    plus_infinite: int = 0

    @property
    def deviation(self) -> float:
        """The population standard deviation, as in `z_score` and TensorFlow Data Validation."""
        return math.sqrt(self.squares / self.count) if self.count else 0.0

    @property
    def infinite(self) -> int:
        return self.minus_infinite + self.plus_infinite

    @staticmethod
    def of(values: np.ndarray, *, may_sample: bool = False) -> "Numbers":
        """Summarizes a flat array of booleans, integers or floats."""
        if values.dtype.itemsize == 1:
            return _of_bytes(values)
        if values.dtype.kind not in "iu" and values.dtype.itemsize == 2:
            values = values.astype(np.float32)
        if may_sample and values.dtype.kind == "f" and len(values) > 2 * _SAMPLE:
            return _sampled(values)
        starts = range(0, len(values) or 1, _SLICE)
        return Numbers.merged([_sorted(values[at : at + _SLICE]) for at in starts])

    @staticmethod
    def counted(values: np.ndarray, counts: np.ndarray) -> "Numbers":
        """Summarizes sorted, distinct, finite 64-bit values, each with its count."""
        if not len(values):
            return Numbers(Ranks(values, counts))
        count, low, high = int(counts.sum()), values[0].item(), values[-1].item()
        at = np.searchsorted(values, 0)
        zeros = int(counts[at]) if at < len(values) and values[at] == 0 else 0
        mean, squares = _moments(values.astype(np.float64, copy=False), counts.astype(np.float64))
        return Numbers(Ranks(values, counts).thinned(), count, mean, squares, low, high, zeros)

    @staticmethod
    def merged(parts: Sequence["Numbers"]) -> "Numbers":
        if len(parts) == 1:
            return parts[0]
        some = [part for part in parts if part.count] or parts[:1]
        counts = np.array([part.count or 1 for part in some], np.float64)
        mean, between = _moments(np.array([part.mean for part in some]), counts)
        return Numbers(
            Ranks.merged([part.ranks for part in some]),
            sum(part.count for part in some),
            mean,
            between + sum(part.squares for part in some),
            min(part.min for part in some),
            max(part.max for part in some),
            sum(part.zeros for part in parts),
            sum(part.nan for part in parts),
            sum(part.minus_infinite for part in parts),
            sum(part.plus_infinite for part in parts),
        )


def _moments(values: np.ndarray, weights: np.ndarray) -> tuple[float, float]:
    mean, squares = mean_and_squares(values, weights, origin=values[len(values) // 2])
    return float(mean), float(squares)


def _of_bytes(values: np.ndarray) -> Numbers:
    """Summarizes one-byte values. Counting them in pairs halves the cost for pixels."""
    octets = np.ascontiguousarray(values).view(np.uint8)
    paired = len(octets) // _SAMPLE * _SAMPLE
    counts = np.bincount(octets[paired:], minlength=256)
    for at in range(0, paired, _SLICE):
        pairs = octets[at : min(at + _SLICE, paired)].view(np.uint16)
        grid = np.bincount(pairs, minlength=1 << 16).reshape(256, 256)
        counts += grid.sum(0) + grid.sum(1)
    lowest = -128 if values.dtype.kind == "i" else 0
    counts = np.roll(counts, -lowest)
    found = np.flatnonzero(counts)
    return Numbers.counted(found + lowest, counts[found])


def _of_integers(values: np.ndarray) -> Numbers:
    wide = np.uint64 if values.dtype == np.uint64 else np.int64
    low, high = (int(values.min()), int(values.max())) if len(values) else (0, 0)
    if low >= 0 and high < len(values):  # Ids and counts, for which a tally beats a sort.
        counts = np.bincount(values.astype(np.intp, copy=False))
        found = np.flatnonzero(counts != 0)
        return Numbers.counted(found.astype(wide, copy=False), counts[found])
    ordered = values.astype(np.int32 if low >= -(1 << 31) and high < 1 << 31 else wide)
    ordered.sort()
    starts = run_starts(ordered)
    return Numbers.counted(ordered[starts].astype(wide), run_lengths(starts, len(ordered)))


def _sorted(values: np.ndarray) -> Numbers:
    if values.dtype.kind != "f":
        return _of_integers(values)
    ordered = np.sort(values)
    ends = np.array([-np.inf, np.inf], values.dtype)
    (low, nan), high = ordered.searchsorted(ends, "right").tolist(), ordered.searchsorted(ends[1])
    starts = run_starts(finite := ordered[low:high])
    # Adding zero makes one value of 0.0 and -0.0.
    distinct = finite[starts].astype(np.float64) + 0.0
    found = Numbers.counted(distinct, run_lengths(starts, len(finite)))
    if len(finite) == len(values):
        return found
    return replace(found, nan=len(values) - nan, minus_infinite=low, plus_infinite=int(nan - high))


def _sampled(values: np.ndarray) -> Numbers:
    """Summarizes many floats, with ranks from a sample. Everything else is exact."""
    parts = []
    for at in range(0, len(values), _SAMPLE):
        some = values[at : at + _SAMPLE].astype(np.float64)
        low, high = float(some.min()), float(some.max())
        if not math.isfinite(high - low):
            return Numbers.of(values)
        zeros = len(some) - int(np.count_nonzero(some != 0))
        with np.errstate(over="ignore", invalid="ignore"):
            mean = min(max(float(some.mean()), low), high)
            some -= mean
            squares = float(np.einsum("i,i", some, some))
        parts.append(
            Numbers(Ranks(some[:0], np.empty(0, int)), len(some), mean, squares, low, high, zeros)
        )
    # The places differ from batch to batch, or batches of one length would all err alike.
    seed = mix(np.array([parts[0].mean]).view(np.uint64))
    places = mix(np.arange(_SAMPLE, dtype=np.uint64) + seed) % np.uint64(len(values))
    sample, scale = _sorted(values[places]).ranks, len(values) / _SAMPLE
    counts = np.diff(np.round(np.cumsum(sample.counts) * scale).astype(np.int64), prepend=0)
    error = sample.error * scale + _SAMPLE_ERROR * len(values)
    return replace(Numbers.merged(parts), ranks=Ranks(sample.values, counts, error))
