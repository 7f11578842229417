"""Fits a step separately for each element or each channel of a tensor.

A lane is one element, or one channel, of all rows. With n lanes, flat value i is in lane i % n.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pyarrow as pa

from shardmill.graphs.plan import Value
from shardmill.schemas.columns.parts import Parts
from shardmill.schemas.dtypes import FLOAT64
from shardmill.schemas.features import Feature
from shardmill.stats.moments import mean_and_squares
from shardmill.transforms.accumulators import MOMENT_COLUMNS, Accumulator, Quantiles
from shardmill.transforms.step import StepError

Per = Literal["all", "element", "channel"]


def lanes_of(feature: Feature, per: Per) -> int:
    """How many lanes `per` gives a feature. Raises StepError if its shape doesn't fix that."""
    if per == "all" or feature.is_scalar:
        return 1
    lanes = feature.size if per == "element" else feature.kind != "sparse" and feature.shape[-1]
    if not lanes:
        needed = "a fixed shape" if per == "element" else "a fixed last dimension"
        raise StepError(
            f"with `per: {per}` needs {needed}, but gets {feature.describe()}. "
            "Declare its `shape` under `features`, or leave `per` out."
        )
    return lanes


def by_lane(function: Callable[[Value], Value], values: Value, lanes: int) -> Value:
    """Applies `function` to flat values, reshaped to [n, lanes] if there are several lanes."""
    if lanes == 1:
        return function(values)
    g = values.builder
    return g.reshape(function(g.reshape(values, shape=(-1, lanes))), shape=(-1,))


def split_lanes(summary: pa.Table, lanes: int) -> list[pa.Table]:
    """Each lane's `Quantiles` summary."""
    if lanes == 1:
        return [summary]
    summary = summary.sort_by("lane")
    starts = np.searchsorted(summary["lane"].to_numpy(), np.arange(lanes + 1))
    values = summary.drop_columns("lane")
    return [values.slice(start, n) for start, n in zip(starts, np.diff(starts), strict=False)]


@dataclass(frozen=True)
class _Lanes(Accumulator):
    lanes: int

    def _numbers(self, parts: Parts) -> np.ndarray:
        """The values as float64 [n, lanes], with NaN for those that are missing."""
        numbers: np.ndarray = parts.values.astype(np.float64)
        if self.dtype.family == "decimal":
            numbers /= 10.0 ** int(self.dtype.logical.scale)
        if (there := parts.present) is not None:
            numbers[~there] = np.nan
        return numbers.reshape(-1, self.lanes)


class LaneMoments(_Lanes):
    """The columns of `Moments`, with one row for each lane."""

    def of_rows(self, parts: Parts) -> pa.Table:
        numbers = self._numbers(parts)
        return self._pooled(np.isfinite(numbers), numbers, 0.0, numbers, numbers)

    def combine(self, summaries: pa.Table) -> pa.Table:
        count, mean, squares, low, high = (
            summaries[name].to_numpy().reshape(-1, self.lanes) for name in MOMENT_COLUMNS
        )
        return self._pooled(count, mean, squares.sum(0), low, high)

    def lacks_values(self, summary: pa.Table) -> bool:
        return not summary["count"].to_numpy().all()

    def _pooled(
        self,
        counts: np.ndarray,
        means: np.ndarray,
        squares: np.ndarray | float,
        lows: np.ndarray,
        highs: np.ndarray,
    ) -> pa.Table:
        seen, count = counts > 0, counts.sum(0, dtype=np.float64)
        low = lows.min(0, where=seen, initial=np.inf)
        high = highs.max(0, where=seen, initial=-np.inf)
        mean, between = mean_and_squares(means, counts, np.where(count, low, 0.0), where=seen)
        with np.errstate(over="ignore"):
            return pa.table([count, mean, squares + between, low, high], MOMENT_COLUMNS)


class LaneQuantiles(_Lanes):
    """The columns of `Quantiles`, and the `lane` that each row belongs to."""

    def of_rows(self, parts: Parts) -> pa.Table:
        return _joined([Quantiles(FLOAT64).summarize(lane) for lane in self._numbers(parts).T])

    def combine(self, summaries: pa.Table) -> pa.Table:
        return _joined(list(map(Quantiles(FLOAT64).combine, split_lanes(summaries, self.lanes))))

    def lacks_values(self, summary: pa.Table) -> bool:
        return len(summary["lane"].unique()) < self.lanes


def _joined(summaries: list[pa.Table]) -> pa.Table:
    lanes = np.repeat(np.arange(len(summaries)), [summary.num_rows for summary in summaries])
    return pa.concat_tables(summaries).combine_chunks().append_column("lane", pa.array(lanes))
