"""Mergeable sketches: tables of values and counts that stay small however many rows there are.

Each is exact up to `EXACT_VALUES` distinct values. Past that it carries a bound on its own error,
which adds up as tables merge. Sketching libraries either take one value a call, or merge with
random choices, which would make statistics differ from run to run.
"""

import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from crc32c import crc32c

from shardmill.schemas.columns.parts import text_buffers
from shardmill.schemas.hashing import hash_text, mix

EXACT_VALUES = 2048
# How many values a table keeps once it is no longer exact.
_KEPT = 1024
# The standard error of a distinct count that is estimated, as a share of it.
DISTINCT_ERROR = 1 / math.sqrt(EXACT_VALUES - 2)
# A value is known by its hash, and shown by this many of its bytes.
LABEL_BYTES = 120
# Past this length a native checksum of each value beats hashing the column word by word.
_LONG_BYTES = 512


def hash_bytes(array: pa.Array) -> np.ndarray:
    """One uint64 for each value of a large string or binary array without nulls."""
    offsets, data = text_buffers(array)
    is_long = np.diff(offsets) > _LONG_BYTES
    if not is_long.any():
        return hash_text(array)
    hashes, long, view = np.empty(len(array), np.uint64), np.flatnonzero(is_long), data.data
    hashes[~is_long] = hash_text(array.filter(~is_long))
    spans = zip(offsets[long].tolist(), offsets[long + 1].tolist(), strict=True)
    sums = [crc32c(view[start:stop]) << 32 | zlib.crc32(view[start:stop]) for start, stop in spans]
    hashes[long] = mix(np.array(sums, np.uint64))
    return hashes


def smallest(hashes: np.ndarray, count: int = EXACT_VALUES) -> np.ndarray:
    """The `count` least distinct hashes, in order.

    This is a k-minimum-values sketch: it merges, and estimates the number of distinct values.
    """
    ordered = np.sort(hashes)
    return ordered[run_starts(ordered)[:count]]


def run_starts(ordered: np.ndarray) -> np.ndarray:
    """Where each run of equal values starts in a sorted array."""
    changes = np.ones(len(ordered), bool)
    np.not_equal(ordered[1:], ordered[:-1], out=changes[1:])
    return np.flatnonzero(changes)


def run_lengths(starts: np.ndarray, total: int) -> np.ndarray:
    lengths = np.empty_like(starts)
    np.subtract(starts[1:], starts[:-1], out=lengths[:-1])
    lengths[-1:] = total - starts[-1:]
    return lengths


def _distinct(hashes: np.ndarray) -> int:
    """Estimates the number of distinct values from their `smallest` hashes."""
    if len(hashes) < EXACT_VALUES:
        return len(hashes)
    return max(EXACT_VALUES + 1, round((EXACT_VALUES - 1) * 2.0**64 / float(hashes[-1])))


def key_totals(keys: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each distinct key, in sorted order: one index of it, and the sum of its counts."""
    order = np.argsort(keys)
    starts = run_starts(keys[order])
    return order[starts], np.add.reduceat(counts[order], starts) if len(keys) else counts


@dataclass(frozen=True)
class Ranks:
    """A quantile sketch: sorted finite numbers, each with its count.

    Attributes:
      error: The count of the values up to any number is wrong by at most this.
      hashes: The `smallest` hashes of the distinct values, from which their number is estimated.
        None if the table is exact, or was made from a sample.
    """

    values: np.ndarray
    counts: np.ndarray
    error: float = 0.0
    hashes: np.ndarray | None = None

    @property
    def is_exact(self) -> bool:
        return not self.error

    @property
    def distinct(self) -> int | None:
        if self.is_exact:
            return len(self.values)
        return None if self.hashes is None else _distinct(self.hashes)

    def thinned(self) -> Self:
        """Shrinks a table of over `EXACT_VALUES` values, and adds to its `error`.

        The values are cut into ranges of equal count, and each range is replaced by its median.
        """
        if len(self.values) <= EXACT_VALUES:
            return self
        ends = np.cumsum(self.counts)
        total = int(ends[-1])
        edges = np.linspace(0, total, _KEPT + 1).astype(np.int64)
        middles = np.searchsorted(ends, (edges[:-1] + edges[1:]) // 2, side="right")
        starts = run_starts(middles)
        return replace(
            self,
            values=self.values[middles[starts]],
            counts=run_lengths(edges[starts], total),
            error=self.error + int(np.diff(edges).max()) // 2,
            hashes=self._hashes(),
        )

    @staticmethod
    def merged(parts: Sequence["Ranks"]) -> "Ranks":
        values = np.concatenate([part.values for part in parts])
        first, counts = key_totals(values, np.concatenate([part.counts for part in parts]))
        error, hashes = sum(part.error for part in parts), None
        if error:
            known = [own for part in parts if (own := part._hashes()) is not None]
            hashes = smallest(np.concatenate(known)) if len(known) == len(parts) else None
        return Ranks(values[first], counts, error, hashes).thinned()

    def up_to(self, limits: np.ndarray, *, inclusive: bool = True) -> np.ndarray:
        """How many values are at most each limit, or below it."""
        found = np.searchsorted(self.values, limits, "right" if inclusive else "left")
        return np.concatenate([[0], np.cumsum(self.counts)])[found]

    def quantiles(self, shares: Sequence[float] | np.ndarray) -> np.ndarray:
        """The values at these shares of the count, interpolated as NumPy and pandas do."""
        ends = np.cumsum(self.counts)
        places = np.asarray(shares) * (ends[-1] - 1)
        low, high = (
            self.values[np.searchsorted(ends, rank, side="right")].astype(np.float64)
            for rank in (np.floor(places), np.ceil(places))
        )
        return np.where(low == high, low, low * (1 - places % 1) + high * (places % 1))

    def _hashes(self) -> np.ndarray | None:
        return smallest(mix(self.values.view(np.uint64))) if self.is_exact else self.hashes


@dataclass(frozen=True)
class Tokens:
    """A sketch of the most frequent byte strings: their hashes as `keys`, their text and counts.

    Attributes:
      error: Any count is too low by at most this. A token that isn't listed has the count zero.
      hashes: The `smallest` hashes of all distinct tokens, once some are left out.
    """

    keys: np.ndarray
    labels: pa.Array
    counts: np.ndarray
    error: int = 0
    hashes: np.ndarray = field(default_factory=lambda: np.empty(0, np.uint64))

    @property
    def is_exact(self) -> bool:
        return not self.error

    @property
    def distinct(self) -> int:
        return len(self.keys) if self.is_exact else _distinct(self.hashes)

    @staticmethod
    def of(keys: np.ndarray, texts: pa.Array, places: np.ndarray, counts: np.ndarray) -> "Tokens":
        """Summarizes the distinct `texts[places]`, whose hashes are `keys`."""
        kept, error = _most_frequent(counts)
        labels = texts.view(pa.large_binary()).take(places[kept])
        if np.diff(text_buffers(labels)[0]).max(initial=0) > LABEL_BYTES:
            labels = pc.binary_slice(labels, 0, LABEL_BYTES + 1)
        hashes = smallest(keys) if error else keys[:0]
        return Tokens(keys[kept], labels, counts[kept], error, hashes)

    @staticmethod
    def merged(parts: Sequence["Tokens"]) -> "Tokens":
        keys = np.concatenate([part.keys for part in parts])
        first, counts = key_totals(keys, np.concatenate([part.counts for part in parts]))
        kept, error = _most_frequent(counts)
        labels = pa.concat_arrays([part.labels for part in parts]).take(first[kept])
        hashes = keys[:0]
        if error := error + sum(part.error for part in parts):
            hashes = smallest(np.concatenate([p.keys if p.is_exact else p.hashes for p in parts]))
        return Tokens(keys[first[kept]], labels, counts[kept], error, hashes)


def _most_frequent(counts: np.ndarray) -> tuple[np.ndarray | slice, int]:
    """The indexes of the counts that a sketch keeps, and the greatest count that it drops."""
    if len(counts) <= EXACT_VALUES:
        return slice(None), 0
    cutoff = np.sort(counts)[-_KEPT - 1]
    above = np.flatnonzero(counts > cutoff)
    ties = np.flatnonzero(counts == cutoff)[: _KEPT - len(above)]
    return np.concatenate([above, ties]), int(cutoff)
