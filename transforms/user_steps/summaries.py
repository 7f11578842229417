"""Fits a user's step, whose summaries are dicts of NumPy arrays."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from shardmill.schemas.columns.parts import Parts
from shardmill.schemas.errors import UsageError
from shardmill.transforms.accumulators import Accumulator, as_floats
from shardmill.transforms.user_steps.base import Summary
from shardmill.transforms.user_steps.entries import Entries
from shardmill.transforms.user_steps.instance import StepInstance


@dataclass(frozen=True)
class UserAccumulator(Accumulator):
    """Fits a user's step by calling its `summarize` and `merge`.

    Its table has one row for each pickled summary, and no row if there were no values.
    """

    instance: StepInstance
    entries: Entries

    def of_rows(self, parts: Parts) -> pa.Table:
        values = self.entries.array(parts)
        if self.dtype.family == "decimal" and not self.dtype.is_text:
            values = as_floats(values, self.dtype)
        elif self.dtype.family == "float" and self.dtype.numpy.itemsize == 2:
            values = values.astype(np.float32)  # A sum would overflow.
        return self._table(self._call("summarize", values) if len(values) else None)

    def combine(self, summaries: pa.Table) -> pa.Table:
        if len(summaries) < 2:
            return summaries
        each = (self.instance.seal.loads(row.as_py()) for row in summaries["summary"])
        return self._table(functools.reduce(functools.partial(self._call, "merge"), each))

    def _call(self, method: str, *args: Any) -> Summary:
        with self.instance.blamed():
            found = getattr(self.instance.step, method)(*args)
            is_dict = isinstance(found, Mapping)
            arrays = {key: np.asarray(value) for key, value in found.items()} if is_dict else {}
        if not is_dict or any(a.dtype == object and not a.ndim for a in arrays.values()):
            raise UsageError(
                f"{self.instance.where}: `{method}` must return a dict of arrays or numbers, such "
                'as {"count": len(values)}.'
            )
        return arrays

    def _table(self, summary: Summary | None) -> pa.Table:
        rows = [] if summary is None else [self.instance.seal.dumps(summary)]
        return pa.table({"summary": pa.array(rows, pa.large_binary())})


def summary_in(table: pa.Table, instance: StepInstance) -> Summary | None:
    return instance.seal.loads(table["summary"][0].as_py()) if len(table) else None
