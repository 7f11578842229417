"""Summaries of a feature's training values, from which steps get their constants.

A summary is an Arrow table. Summaries are always merged in the same order, whatever the runner
and the number of workers, so that even floating-point results come out the same.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.schemas.columns.coded import Codes
from shardmill.schemas.columns.parts import Parts, contiguous
from shardmill.schemas.dtypes import DType, Values
from shardmill.stats.moments import mean_and_squares

MOMENT_COLUMNS = ("count", "mean", "squares", "min", "max")
_TARGET_SUMS = ("count", "sum", "squares")
# Merging starts once this many rows wait, which bounds a merge's memory.
_PENDING_ROWS = 1 << 20


def as_floats(values: Values, dtype: DType) -> np.ndarray:
    """The finite values as float64. NaN and infinities say nothing about the others' scale."""
    numbers: np.ndarray = values.astype(np.float64)
    if dtype.family == "decimal":
        return numbers / 10.0 ** int(dtype.logical.scale)
    return numbers[np.isfinite(numbers)] if dtype.family == "float" else numbers


@dataclass(frozen=True)
class Accumulator:
    """Computes one kind of summary, much as a Beam CombineFn does.

    Each unit's rows go through `of_rows`. `merge` combines the summaries of each group of units,
    and then the groups'. `finish` turns the total into what the step uses.
    """

    dtype: DType

    def of_rows(self, parts: Parts) -> pa.Table:
        """The summary of one unit's rows."""
        there = parts.present
        if there is None:
            return self.summarize(parts.values)
        values = parts.values
        return self.summarize(values.filter(there) if self.dtype.is_text else values[there])

    def of_codes(self, words: Codes) -> pa.Table | None:
        """A faster `of_rows` for a dictionary-encoded column, or None if there is none."""
        return None

    def summarize(self, values: Values) -> pa.Table:
        """The summary of one unit's values, none of which is missing."""
        raise NotImplementedError

    def combine(self, summaries: pa.Table) -> pa.Table:
        """Combines several summaries, concatenated into one table, into one summary."""
        raise NotImplementedError

    def trim(self, summary: pa.Table) -> pa.Table:
        """Drops from a merged summary whatever can't affect the final result."""
        return summary

    def finish(self, summary: pa.Table) -> pa.Table:
        """Turns the summary of all of `train` into what the step uses. It runs once."""
        return summary

    def lacks_values(self, summary: pa.Table) -> bool:
        """Whether a finished summary saw no value, so that a step can learn nothing from it."""
        return not len(summary)

    def merge(self, summaries: Iterable[pa.Table]) -> pa.Table:
        """Combines and trims any number of summaries, in order, and in bounded memory."""
        held: list[pa.Table] = []
        rows = merged = 0
        for summary in summaries:
            held.append(summary)
            rows += summary.num_rows
            if rows > max(_PENDING_ROWS, 2 * merged):
                held = [self.trim(self.combine(pa.concat_tables(held)))]
                rows = merged = held[0].num_rows
        return self.trim(self.combine(pa.concat_tables(held)))


class Moments(Accumulator):
    """Summarizes numbers as one row of `count`, `mean`, `squares`, `min` and `max`.

    `squares` is the sum of squared distances from the mean. With no values, the table is empty.
    """

    def summarize(self, values: Values) -> pa.Table:
        numbers = as_floats(values, self.dtype)
        return _moments(np.ones(len(numbers)), numbers, 0.0, numbers, numbers)

    def combine(self, summaries: pa.Table) -> pa.Table:
        count, mean, squares, low, high = (column.to_numpy() for column in summaries.columns)
        return _moments(count, mean, squares.sum(), low, high)


def _moments(
    counts: np.ndarray, means: np.ndarray, squares: float, lows: np.ndarray, highs: np.ndarray
) -> pa.Table:
    if not len(counts):
        return pa.table(dict.fromkeys(MOMENT_COLUMNS, np.empty(0)))
    mean, between = mean_and_squares(means, counts, origin=means[0])
    found = [counts.sum(), mean, float(squares) + float(between), lows.min(), highs.max()]
    return pa.table([[float(number)] for number in found], MOMENT_COLUMNS)


class Quantiles(Accumulator):
    """Summarizes numbers as a sorted table of `value` and `count`.

    It is exact while no unit has over 65,536 distinct values and the split no more than about two
    million. Past that, neighbours are merged, which moves a rank by under 0.01% of the rows.
    """

    _UNIT_POINTS = 1 << 16
    _MERGED_POINTS = 1 << 21

    def summarize(self, values: Values) -> pa.Table:
        distinct, counts = np.unique(as_floats(values, self.dtype) + 0.0, return_counts=True)
        return _thinned(distinct, counts, self._UNIT_POINTS)

    def combine(self, summaries: pa.Table) -> pa.Table:
        distinct, which = np.unique(summaries["value"].to_numpy(), return_inverse=True)
        counts = np.bincount(which, summaries["count"].to_numpy(), len(distinct)).astype(np.int64)
        return _thinned(distinct, counts, self._MERGED_POINTS)


def _thinned(values: np.ndarray, counts: np.ndarray, points: int) -> pa.Table:
    """A `Quantiles` summary of at most `points` rows, made by merging neighbouring values."""
    if len(values) > points:
        ranks = np.cumsum(counts)
        steps = np.searchsorted(ranks, np.linspace(0, ranks[-1], points // 2 + 1)[1:])
        # Each kept value's predecessor is kept too, so that a frequent value gains no weight.
        kept = np.unique(np.concatenate([steps, np.maximum(steps - 1, 0)]))
        values, counts = values[kept], np.diff(ranks[kept], prepend=0)
    return pa.table({"value": values, "count": counts})


def at_ranks(summary: pa.Table, ranks: Iterable[int]) -> np.ndarray:
    """The values of a `Quantiles` summary at these positions, from 0, in sorted order."""
    ends = np.cumsum(summary["count"].to_numpy())
    return np.asarray(summary["value"].to_numpy()[np.searchsorted(ends, list(ranks), side="right")])


@dataclass(frozen=True)
class Counts(Accumulator):
    """Counts each distinct `value` exactly. The result is sorted by falling `count`, then text.

    `merge` applies `top_k` and `min_count`. So the summaries must be grouped by value first: a
    value's count must not be divided between two of the summaries that are merged.
    """

    top_k: int | None = None
    min_count: int = 1
    left_out: tuple[str, ...] = ()

    def of_codes(self, words: Codes) -> pa.Table:
        counts = np.bincount(words.codes, minlength=len(words.entries))
        return pa.table({"value": words.entries, "count": counts}).filter(counts > 0).drop_null()

    def summarize(self, values: Values) -> pa.Table:
        if self.dtype.family == "float":
            values = values[~np.isnan(values)].astype(np.float64) + 0.0
        counted = pc.value_counts(values if self.dtype.is_text else pa.array(values))
        return pa.table({"value": counted.field("values"), "count": counted.field("counts")})

    @property
    def value_type(self) -> pa.DataType:
        if self.dtype.is_text:
            return self.dtype.physical
        is_float = self.dtype.family == "float"
        return pa.float64() if is_float else pa.from_numpy_dtype(self.dtype.numpy)

    def combine(self, summaries: pa.Table) -> pa.Table:
        # Arrow's `group_by` takes five times as long on large strings.
        coded = pc.dictionary_encode(contiguous(summaries["value"]))
        counts = np.zeros(len(coded.dictionary), np.int64)
        np.add.at(counts, coded.indices.to_numpy(), summaries["count"].to_numpy())
        return pa.table({"value": coded.dictionary, "count": counts})

    def trim(self, summary: pa.Table) -> pa.Table:
        summary = summary.filter(pc.greater_equal(summary["count"], self.min_count))
        if self.left_out:
            unwanted = pa.array(self.left_out, summary["value"].type)
            summary = summary.filter(pc.invert(pc.is_in(summary["value"], unwanted)))
        text = summary["value"] if self.dtype.is_text else summary["value"].cast(pa.large_string())
        keys = pa.table({"count": summary["count"], "text": text})
        order = [("count", "descending"), ("text", "ascending")]
        if self.top_k and 8 * self.top_k < len(keys):
            return summary.take(pc.select_k_unstable(keys, self.top_k, order))
        return summary.take(pc.sort_indices(keys, order)[: self.top_k])


@dataclass(frozen=True)
class TargetSums(Accumulator):
    """The targets' `count`, `sum` and `squares`, by `value` and `fold`. A value may be null."""

    target: DType
    folds: int

    def lacks_values(self, summary: pa.Table) -> bool:
        return bool(summary["value"].null_count == len(summary))

    @staticmethod
    def hides_all(summary: pa.Table) -> bool:
        """Whether each value lies in one fold, though its rows aren't all repeats of one."""
        counts, sums, squares = (summary[name].to_numpy() for name in _TARGET_SUMS)
        with np.errstate(over="ignore", invalid="ignore"):
            differ = sums * sums < counts * squares * (1 - 1e-9)
        return bool(differ.any()) and len(summary["value"].unique()) == len(summary)

    def of_targets(self, values: Parts, targets: Parts, hashes: np.ndarray) -> pa.Table:
        """Summarizes one unit's rows, less those whose hash is -1 or that have no finite target."""
        good = (hashes >= 0) & targets.is_valid(0) & np.isfinite(targets.values.astype(float))
        numbers = as_floats(targets.values[good], self.target)
        with np.errstate(over="ignore"):
            sums = np.ones(len(numbers)), numbers, numbers * numbers
        rows = {
            "value": self.dtype.to_array(values.values, values.valid.get(0)).filter(good),
            "fold": hashes[good] % self.folds,
        }
        return self.combine(pa.table(rows | dict(zip(_TARGET_SUMS, sums, strict=True))))

    def combine(self, summaries: pa.Table) -> pa.Table:
        coded = pc.dictionary_encode(contiguous(summaries["value"]), null_encoding="encode")
        cells = (
            coded.indices.to_numpy().astype(np.int64) * self.folds + summaries["fold"].to_numpy()
        )
        cells, which = np.unique(cells, return_inverse=True)
        columns = {"value": coded.dictionary.take(cells // self.folds), "fold": cells % self.folds}
        for name in _TARGET_SUMS:
            columns[name] = np.bincount(which, summaries[name].to_numpy()).astype(np.float64)
        return pa.table(columns)


class DistinctHashes(Accumulator):
    """The sorted, distinct `hash`es of rows. Past `MOST` of them, the summary is just -1."""

    MOST = 1 << 22

    def summarize(self, values: Values) -> pa.Table:
        hashes = np.unique(values)
        is_full = len(hashes) > self.MOST or (hashes[:1] < 0).any()
        return pa.table({"hash": np.array([-1], np.int64) if is_full else hashes})

    def combine(self, summaries: pa.Table) -> pa.Table:
        return self.summarize(summaries["hash"].to_numpy())
