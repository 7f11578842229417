"""`windows`: sliding windows over each entity's rows in time order."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import ml_dtypes
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.rows.exchange.sorting import SortedRows
from shardmill.rows.operations.times import TIME, ticks_in, times_of
from shardmill.rows.operations.tracked_rows import (
    ENTITY,
    ORDER,
    SPLIT,
    KeyNumbers,
    TrackedRows,
    describe,
    exact_keys,
    features_of,
    group_numbers,
    require,
    time_feature,
)
from shardmill.schemas.columns.parts import contiguous, nest, unnest
from shardmill.schemas.dtypes import INT64
from shardmill.schemas.errors import DataError, UsageError, quoted
from shardmill.schemas.faults import Fault
from shardmill.schemas.features import Feature, RowSchema
from shardmill.schemas.spec.operations import Windows

TARGET = "_target"
# A bucket of up to this many parts is sorted in memory. Where blocks end depends on it.
_WHOLE_PARTS = 16


@dataclass(frozen=True)
class Windower:
    """Cuts each entity's rows into windows.

    A window takes its static features, and the place that errors give for it, from its last row.
    """

    spec: Windows
    where: str

    def schema(self, schema: RowSchema) -> RowSchema:
        spec = self.spec
        if spec.time:
            self._step(time_feature(schema, spec.time, self.where))
        targets = [
            replace(self._stacked(schema[n], spec.horizon), name=n + TARGET)
            for n in schema.resolve(spec.targets, self.where)
        ]
        if taken := [feature.name for feature in targets if feature.name in schema]:
            raise UsageError(f"{self.where}: the source already has {quoted(taken[0])}. Rename it.")
        return schema.updated(
            [*(self._stacked(schema[n], spec.length) for n in self._moving(schema)), *targets]
        )

    def check_columns(self, table: pa.Table, schema: RowSchema) -> None:
        entity = schema.resolve(self.spec.entity, self.where)
        require(table, [*entity, *filter(None, [self.spec.time])], self.where)

    def apply(
        self,
        tables: Iterable[pa.Table],
        account: TrackedRows,
        schema: RowSchema,
        piece_bytes: int,
        scratch: str,
    ) -> Iterator[pa.Table]:
        """Yields tables of windows, and counts in `account` the rows that end none.

        `tables` have whole entities, of one split of the source, in the source's order.
        """
        spec = self.spec
        span = spec.length + (spec.gap + spec.horizon if spec.targets else 0)
        numbered = self._numbered(tables, account, schema)
        # The last rows of each part come again with the next. `before` is the first one's position.
        carried, before = None, 0
        for part in SortedRows(numbered, [ENTITY, TIME], scratch, _WHOLE_PARTS):
            table = part if carried is None else pa.concat_tables([carried, part]).combine_chunks()
            old, same = len(table) - len(part), self._follows(table, schema)
            # A run is a stretch of one entity's rows, in one split, with no gap in it.
            starts = np.flatnonzero(np.append(True, ~same))
            lengths = np.diff(starts, append=len(table))
            starts[0] = -before
            position = np.arange(len(table)) - np.repeat(starts, lengths)
            lasts = np.flatnonzero(
                (position >= span - 1) & ((position - span + 1) % spec.stride == 0)
            )
            firsts = lasts[lasts >= old] - span + 1
            account.filtered["windows"] += len(part) - len(firsts)
            kept = max(0, len(table) - span)
            carried, before = table.take(np.arange(kept, len(table))), int(position[kept])
            table = table.drop_columns([ENTITY, TIME])
            count = max(1, piece_bytes * len(table) // max(features_of(table).nbytes * span, 1))
            for start in range(0, len(firsts), count):
                yield self._windows(table, firsts[start : start + count], schema)

    def _numbered(
        self, tables: Iterable[pa.Table], account: TrackedRows, schema: RowSchema
    ) -> Iterator[pa.Table]:
        """Adds what the rows are sorted by. Entities are numbered as they first occur."""
        time, numbers = self.spec.time, KeyNumbers()
        dtype = schema[time].dtype if time else INT64
        for table in tables:
            rows = TrackedRows(table, account.rejects)
            if time:
                rows.reject_missing(time, "the time is missing")
            table = rows.table.combine_chunks()
            keys = exact_keys(table, schema, schema.resolve(self.spec.entity, self.where))
            table = table.append_column(ENTITY, numbers.of(keys))
            yield table.append_column(TIME, pa.array(times_of(table[time or ORDER], dtype)))

    def _follows(self, table: pa.Table, schema: RowSchema) -> np.ndarray:
        """For each of the sorted rows but the first, whether it goes on from the one before."""
        spec, times = self.spec, table[TIME].to_numpy()
        dtype = schema[spec.time].dtype if spec.time else INT64
        same, steps = np.diff(table[ENTITY].to_numpy()) == 0, np.diff(times)
        if len(ties := np.flatnonzero(same & (steps == 0))):
            at = int(ties[0])
            first, second = describe(table, [Fault(row, spec.time, "") for row in (at, at + 1)])
            raise DataError(
                f"{second.place} has the same time as {first.place}, so their order is unclear.\n"
                "Remove one with `deduplicate`, or name what tells them apart in `windows.entity`."
            )
        if spec.time and (step := self._step(schema[spec.time])) is not None:
            if dtype.family == "float":
                # Times that were rounded to their dtype are not evenly spaced.
                step += 2 * np.abs(times[1:]) * float(ml_dtypes.finfo(dtype.numpy).eps)
            elif getattr(dtype.logical, "tz", None) and str(spec.step)[-1] in "dw":
                # The day on which the clocks go back has 25 hours.
                local = pc.local_timestamp(dtype.to_logical(contiguous(table[spec.time])))
                steps = np.minimum(steps, np.diff(local.cast(pa.int64())))
            same &= steps <= step
        return np.asarray(same & (np.diff(group_numbers(table[SPLIT])) == 0))

    def _windows(self, table: pa.Table, firsts: np.ndarray, schema: RowSchema) -> pa.Table:
        spec, moving = self.spec, self._moving(schema)

        def stack(name: str, offset: int, length: int) -> pa.Array:
            entries = contiguous(
                table[name].take((firsts[:, None] + offset + np.arange(length)).reshape(-1))
            )
            feature, size = schema[name], length
            if feature.rank and feature.kind == "dense":
                entries, size = unnest(entries)[1], length * (feature.size or 0)
            return nest(np.arange(len(firsts) + 1) * size, entries)

        columns = {
            name: stack(name, 0, spec.length)
            if name in moving
            else table[name].take(firsts + spec.length - 1)
            for name in table.column_names
        }
        for name in (n for n in schema.resolve(spec.targets, self.where) if n in columns):
            columns[name + TARGET] = stack(name, spec.length + spec.gap, spec.horizon)
        return pa.table(columns)

    def _moving(self, schema: RowSchema) -> list[str]:
        """The features that a window stacks: all but those of `entity` and `static`."""
        still = schema.resolve([*self.spec.entity, *self.spec.static], self.where)
        return [name for name in schema.names if name not in still]

    def _stacked(self, feature: Feature, length: int) -> Feature:
        shape = (length, *feature.shape)
        if feature.kind == "dense" and feature.is_static and not feature.nullable:
            return replace(feature, shape=shape)
        if feature.is_scalar or feature.kind == "ragged":
            return replace(
                feature, kind="ragged", shape=shape, nullable=tuple(n + 1 for n in feature.nullable)
            )
        raise UsageError(
            f"{self.where}: {quoted(feature.name)} is {feature.describe()}, which can't be "
            "stacked. Declare it as `ragged: true`, or name it in `static` or in `drop`."
        )

    def _step(self, time: Feature) -> Any:
        """The spec's step in the time feature's own unit."""
        if (step := self.spec.step) is None:
            return None
        ticks = ticks_in(step, time, "step", self.where)
        return int(ticks) if isinstance(step, str) else step
