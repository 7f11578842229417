"""One feature of a `history`: its type, and its values for ranges of a timeline."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from shardmill.rows.exchange.sorting import SortedRows
from shardmill.rows.history import exact_sums
from shardmill.rows.history.timeline import GREATEST, Lanes, Timeline, absorb
from shardmill.rows.operations.times import (
    LEAST,
    MOST,
    TIME,
    are_known,
    earlier,
    ticks_a_second,
)
from shardmill.rows.operations.tracked_rows import ENTITY, exact_keys, group_numbers
from shardmill.schemas.columns.listing import list_feature, lists_of
from shardmill.schemas.columns.parts import contiguous, nest, offsets_of, unnest
from shardmill.schemas.dtypes import FLOAT32, FLOAT64, INT64, DType, parse_dtype
from shardmill.schemas.errors import DataError, UsageError, quoted
from shardmill.schemas.features import Feature, RowSchema
from shardmill.schemas.spec.history import Take

# Marks the rows of a summary that are counted in the totals that one of them carries.
FOLDED = "\0folded"
# The number of the lane that counts rows.
_COUNT = 201
_DECIMAL_DIGITS = 18
_VALUE, _PLACE = "\0value", "\0place"


@dataclass(frozen=True)
class Taker:
    """Computes one feature of a `history`, such as a count or a sum of the feature `of`.

    `within` is the window's length in the unit of `time`. It is a float only if the time is one.
    """

    name: str
    spec: Take
    of: Feature | None
    time: DType
    within: float | None
    where: str

    @property
    def totals_column(self) -> str | None:
        """The column in which a summary carries this feature's totals.

        It is None unless the feature adds up all earlier rows.
        """
        is_total = self.spec.take not in ("list", "distinct")
        return f"\0totals {self.name}" if is_total and self.sees_all else None

    @property
    def sees_all(self) -> bool:
        return self.within is None and self.spec.last is None

    def feature(self) -> Feature:
        take, of = self.spec.take, self.of
        if take in ("count", "distinct"):
            return Feature(self.name, INT64)
        if take == "seconds_since" or of is None:
            return Feature(self.name, FLOAT64, nullable=(0,))
        if take == "list":
            return replace(list_feature(of, self.where), name=self.name)
        dtype, is_extreme = of.dtype, take in ("min", "max")
        is_number = dtype.is_number or (dtype.family == "decimal" and not dtype.is_text)
        if not of.is_scalar or not (is_number or (is_extreme and dtype.is_temporal)):
            raise UsageError(
                f"{self.where}: {quoted(of.name)} is {of.describe()}, which has no {take}. "
                "Name a feature with one number a row, or declare its dtype under `features`."
            )
        if is_extreme:
            return Feature(self.name, dtype, nullable=(0,))
        if dtype.family == "float" or take == "mean":
            is_narrow = dtype.family == "float" and dtype != FLOAT64
            return Feature(
                self.name, FLOAT32 if is_narrow else FLOAT64, nullable=(0,) * (take == "mean")
            )
        if dtype.family == "decimal":
            return Feature(
                self.name, parse_dtype(f"decimal({_DECIMAL_DIGITS}, {dtype.logical.scale})")
            )
        return Feature(self.name, INT64)

    def starts(
        self, timeline: Timeline, entities: np.ndarray, ends: np.ndarray, stops: np.ndarray
    ) -> np.ndarray:
        """Where each window begins, given the time and the position before which it ends."""
        times = _earliest_times(ends) if self.within is None else earlier(ends, self.within)
        starts = timeline.places(entities, times)
        return np.maximum(starts, stops - self.spec.last) if self.spec.last else starts

    def lists(self, timeline: Timeline, starts: np.ndarray, stops: np.ndarray) -> pa.Array:
        assert self.of is not None
        offsets = offsets_of(stops - starts)
        positions = np.repeat(starts - offsets[:-1], stops - starts) + np.arange(offsets[-1])
        return lists_of(self.of, timeline.take(self.of.name, positions), offsets)

    def numbers(
        self, timeline: Timeline, rows: pa.Table, starts: np.ndarray, stops: np.ndarray
    ) -> pa.Array:
        """The feature's value for each window from `starts` to `stops`. Not for a `list`."""
        take, dtype, count = self.spec.take, self.feature().dtype, len(starts)
        if take == "count" and self.of is None and not self.totals_column:
            return pa.array(stops - starts)
        if take == "distinct":
            firsts = timeline.places(
                rows[ENTITY].to_numpy(), _earliest_times(rows[TIME].to_numpy())
            )
            opened = timeline.reduced(self._opening, firsts, stops).get(_COUNT, 0)
            closed = timeline.reduced(self._closing, firsts, starts).get(_COUNT, 0)
            return pa.array(np.zeros(count, np.int64) + opened - closed)
        lanes = timeline.reduced(self.lanes, starts, stops)
        counts = lanes.pop(_COUNT, np.zeros(count, np.int64))
        if take == "count":
            return pa.array(counts)
        greatest = lanes.pop(GREATEST, np.zeros(count, np.int64))
        if take == "seconds_since":
            now = rows[TIME].to_numpy()
            span = now - _unranked(greatest, now.dtype)
            span = span.view(np.uint64) if span.dtype.kind == "i" else span
            unit = ticks_a_second(self.time)
            return pa.array(span * float(unit.denominator) / unit.numerator, mask=counts == 0)
        if take in ("min", "max"):
            extremes = _unranked(~greatest if take == "min" else greatest, dtype.numpy)
            return dtype.to_array(extremes, counts > 0)
        return self._summed(lanes, counts, dtype)

    def _summed(self, digits: Lanes, counts: np.ndarray, dtype: DType) -> pa.Array:
        assert self.of is not None
        if dtype.family == "float":
            sums = exact_sums.as_floats(digits, len(counts))
            if self.spec.take == "mean":
                sums /= np.maximum(counts, 1) * 10.0 ** getattr(self.of.dtype.logical, "scale", 0)
            with np.errstate(over="ignore"):
                return dtype.to_array(sums, counts > 0 if self.spec.take == "mean" else None)
        try:
            sums = exact_sums.as_int64(digits, len(counts))
            if dtype != INT64 and max(sums.max(), -int(sums.min())) >= 10**_DECIMAL_DIGITS:
                raise OverflowError
        except OverflowError:
            raise DataError(
                f"{self.where}: a sum of {quoted(self.of.name)} is beyond {dtype}. "
                "Declare that feature as float64 under `features`."
            ) from None
        return pa.array(sums)

    def lanes(self, page: pa.Table) -> Lanes:
        """The int64 columns of a page whose sums or maximum over a window give this feature."""
        take, known = self.spec.take, self._known(page)
        if self.totals_column:
            known = known & ~page[FOLDED].to_numpy()
        lanes = {_COUNT: known.astype(np.int64)}
        if take == "seconds_since":
            lanes[GREATEST] = np.where(known, _ranks(page[TIME].to_numpy()), LEAST)
        elif self.of and take != "count":
            values = self.of.dtype.to_values(contiguous(page[self.of.name]))
            if take in ("min", "max"):
                ranks = _ranks(values)
                lanes[GREATEST] = np.where(known, ~ranks if take == "min" else ranks, LEAST)
            else:
                lanes |= exact_sums.digits_of(np.where(known, values, values.dtype.type(0)))
        if self.totals_column:
            offsets, flat = unnest(contiguous(page[self.totals_column]))
            numbers, totals = flat.to_numpy().reshape(-1, 2).T
            rows = np.repeat(np.arange(len(page)), np.diff(offsets) // 2)
            for lane in np.unique(numbers).tolist():
                absorb(lanes, {lane: totals[numbers == lane]}, len(page), rows[numbers == lane])
        return lanes

    def _known(self, page: pa.Table) -> np.ndarray:
        if self.of is None:
            return np.ones(len(page), bool)
        column = page[self.of.name]
        return (
            are_known(column, self.of.dtype)
            if self.of.is_scalar
            else np.asarray(contiguous(column).is_valid())
        )

    def with_repeats_marked(self, pages: Iterable[pa.Table], scratch: str) -> Iterator[pa.Table]:
        """For `distinct`: marks each row that opens, and each that closes, a run of one value.

        Neighbours in a run are near enough to share a window, so no window lies between them. So a
        window has a value for each run that opens before its end and doesn't close before it.
        """
        by_value = SortedRows(self._with_values(pages), [ENTITY, _VALUE], scratch)
        for page in SortedRows(self._marked(by_value), [_PLACE], scratch):
            yield page.drop_columns([_VALUE, _PLACE])

    def opens(self, page: pa.Table) -> np.ndarray:
        return np.asarray(page[f"\0opens {self.name}"].to_numpy())

    def _opening(self, page: pa.Table) -> Lanes:
        return {_COUNT: self.opens(page).astype(np.int64)}

    def _closing(self, page: pa.Table) -> Lanes:
        return {_COUNT: page[f"\0closes {self.name}"].to_numpy().astype(np.int64)}

    def _with_values(self, pages: Iterable[pa.Table]) -> Iterator[pa.Table]:
        assert self.of is not None
        schema, start = RowSchema((self.of,)), 0
        for page in pages:
            page = page.append_column(_VALUE, exact_keys(page, schema, [self.of.name]))
            yield page.append_column(_PLACE, pa.array(np.arange(start, start := start + len(page))))

    def _marked(self, by_value: SortedRows) -> Iterator[pa.Table]:
        """Adds the marks of `with_repeats_marked` to rows sorted by entity and value.

        The last row of each part waits for the next, which tells whether it closes its run.
        """
        last: list[pa.Table] = []
        goes_on, seen = False, 0
        for part in by_value:
            table, seen = pa.concat_tables([*last, part]), seen + len(part)
            times = table[TIME].to_numpy()
            linked = np.diff(table[ENTITY].to_numpy()) == 0
            linked &= np.diff(group_numbers(table[_VALUE])) == 0
            if self.within is not None:
                linked &= times[:-1] >= earlier(times[1:], self.within)
            if self.spec.last:
                linked &= np.diff(table[_PLACE].to_numpy()) <= self.spec.last
            known, continues = self._known(table), np.append(goes_on, linked)
            last, goes_on = [table[-1:]], bool(continues[-1])
            table = table.append_column(f"\0opens {self.name}", pa.array(known & ~continues))
            closes = known & ~np.append(linked, False)
            table = table.append_column(f"\0closes {self.name}", pa.array(closes))
            yield table if seen == by_value.rows else table[:-1]


def carried(lanes: Lanes, rows: np.ndarray, count: int) -> pa.Array:
    """A `totals_column` of `count` rows, of which `rows` have the lanes' numbers and values."""
    pairs = [own for lane, values in lanes.items() for own in (np.full(len(rows), lane), values)]
    lengths = np.zeros(count, np.int64)
    lengths[rows] = len(pairs)
    return nest(offsets_of(lengths), pa.array(np.array(pairs, np.int64).T.reshape(-1)))


def _earliest_times(times: np.ndarray) -> np.ndarray:
    """For each of the times, one that no row is before."""
    return np.full(len(times), -np.inf if times.dtype.kind == "f" else LEAST)


def _ranks(values: np.ndarray) -> np.ndarray:
    """Maps values to int64 numbers that sort in the same order. `_unranked` is the inverse."""
    if values.dtype.kind in "bi":
        return values.astype(np.int64)
    if values.dtype.kind == "u":
        return values.astype(np.uint64).view(np.int64) ^ LEAST
    bits = values.astype(np.float64).view(np.int64)
    return np.asarray(bits ^ ((bits >> 63) & MOST))


def _unranked(ranks: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if dtype.kind in "bi":
        return ranks.astype(dtype)
    if dtype.kind == "u":
        return (ranks ^ LEAST).view(np.uint64).astype(dtype)
    with np.errstate(all="ignore"):
        return np.asarray((ranks ^ ((ranks >> 63) & MOST)).view(np.float64).astype(dtype))
