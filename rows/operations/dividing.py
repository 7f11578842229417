"""Splits that depend on more than a hash: by time, or by a column's value."""

import itertools
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.rows.operations.tracked_rows import (
    SPLIT,
    TrackedRows,
    one_value,
    require,
    time_feature,
)
from shardmill.rows.splitting import SplitRule
from shardmill.schemas.columns.parts import contiguous
from shardmill.schemas.convert.fills import physical_values
from shardmill.schemas.errors import DataError, UsageError, listed, quoted
from shardmill.schemas.faults import Fault
from shardmill.schemas.features import Feature, RowSchema
from shardmill.schemas.spec.model import TRAIN, check_split_name
from shardmill.schemas.spec.operations import Splits

MAX_SPLITS = 100


@dataclass(frozen=True)
class Divider:
    """Gives each of the source's `train` rows its split, unless the splits are stratified."""

    spec: Splits | None
    rule: SplitRule
    where: str

    def check(self, schema: RowSchema) -> None:
        if self.spec is not None and (self.spec.time or self.spec.by):
            self._marks(self._feature(schema))

    def apply(self, rows: TrackedRows, schema: RowSchema, source_split: str) -> None:
        spec = self.spec
        if spec is None or source_split != TRAIN or spec.stratify:
            return
        if spec.ratios:
            chosen = self.rule.assign(rows.table, schema, TRAIN)
            rows.put(SPLIT, pa.array(spec.names, pa.large_string()).take(chosen))
            return
        feature = self._feature(schema)
        require(rows.table, [feature.name], self.where)
        rows.reject_missing(feature.name, "the value that chooses the split is missing")
        column = contiguous(rows.table[feature.name])
        marks, owners = self._marks(feature)
        if spec.time:
            ends, times = map(feature.dtype.to_values, (marks, column))
            chosen = np.searchsorted(ends, times, side="right")
            rows.put(SPLIT, pa.array([*spec.names, None], pa.large_string()).take(chosen))
            rows.keep(chosen < len(spec.names), "splits")
        elif spec.values:
            rest = next((name for name, values in spec.values.items() if values is None), None)
            names = pa.array([*owners, rest], pa.large_string()).take(
                pc.index_in(column, marks).fill_null(len(owners))
            )
            self._put(rows, names, feature, "is not listed under `splits.values`")
        else:
            names = feature.dtype.to_logical(column).cast(pa.large_string())
            self.check_made(names.unique().to_pylist())
            unusable = [name for name in names.unique().to_pylist() if not _can_name_a_split(name)]
            names = pc.if_else(pc.is_in(names, pa.array(unusable, names.type)), None, names)
            self._put(rows, names, feature, "can't name a split")

    def check_made(self, names: Collection[str]) -> None:
        """Raises if the data names too many splits, or two that differ only in letter case."""
        if len(names) > MAX_SPLITS:
            raise DataError(
                f"{self.where}: `by` gives over {MAX_SPLITS} splits. Group its values under "
                "`values`, or use `ratios` with it as the `key`."
            )
        folded = Counter(name.casefold() for name in names)
        if alike := sorted(name for name in names if folded[name.casefold()] > 1):
            raise DataError(
                f"{self.where}: the splits {listed(alike)} differ only in letter case. "
                "Group them under `values`."
            )

    def _put(self, rows: TrackedRows, names: pa.Array, feature: Feature, problem: str) -> None:
        wrong = np.flatnonzero(np.asarray(names.is_null()))
        values = feature.dtype.to_logical(
            contiguous(rows.table[feature.name]).take(wrong)
        ).to_pylist()
        rows.put(SPLIT, names)
        fix = "list it under `splits.values`"
        rows.reject(
            [
                Fault(int(row), feature.name, f"{quoted(value)} {problem}", fix)
                for row, value in zip(wrong, values, strict=True)
            ]
        )

    def _feature(self, schema: RowSchema) -> Feature:
        assert self.spec is not None
        if self.spec.time:
            return time_feature(schema, self.spec.time, self.where)
        feature = one_value(schema, self.spec.by or "", self.where)
        if feature.dtype.family in ("complex", "bytes") or feature.dtype.name.endswith("float16"):
            raise UsageError(
                f"{self.where}: {quoted(feature.name)} is {feature.dtype}, which can't name a "
                "split. Declare it as string."
            )
        return feature

    def _marks(self, feature: Feature) -> tuple[pa.Array, list[str]]:
        """The cut-offs or listed values in the feature's dtype, and the split that each is for."""
        assert self.spec is not None
        pairs: list[tuple[str, Any]] = [
            (n, end) for n, end in self.spec.until.items() if end is not None
        ]
        pairs += [
            (name, value) for name, values in self.spec.values.items() for value in values or ()
        ]
        marks = physical_values([value for _, value in pairs], feature.dtype)
        for (_, value), mark in zip(pairs, marks, strict=True):
            if not mark.is_valid:
                raise UsageError(
                    f"{self.where}: {quoted(value)} is not a value of {feature.dtype}."
                )
        times = feature.dtype.to_values(marks) if self.spec.time else ()
        if not all(a < b for a, b in itertools.pairwise(times)):
            raise UsageError(f"{self.where}: the times in `until` must rise.")
        if len(marks.unique()) < len(marks):
            raise UsageError(f"{self.where}: a value is listed twice. Keep one.")
        return marks, [name for name, _ in pairs]


def _can_name_a_split(name: str) -> bool:
    try:
        return bool(check_split_name(name))
    except ValueError:
        return False
