"""Reads Parquet's INT96 timestamps exactly.

They hold a day and its nanoseconds, which is more than 64 bits do. Arrow reads them in any unit
that it is asked for, and silently wraps around where that doesn't fit.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from shardmill.schemas.columns.arrow_tree import Tree
from shardmill.schemas.errors import quoted
from shardmill.sources.format import SourceFile

Opener = Callable[[str], pq.ParquetFile]
_BATCH_ROWS = 8192
# Spark overflows when it writes a time past the year 287,000, and stores a negative day and
# negative nanoseconds, from which it reads the time back. Arrow takes both as unsigned: in seconds
# it then gives more than this, and in microseconds it is off by `_SPARK_ERROR`.
_SPARK_SECONDS = 86_400 << 30
_SPARK_ERROR = np.uint64(((86_400_000_000 << 32) + (1 << 64) // 1000) % (1 << 64))
_NANOSECOND_SECONDS = (1 << 63) // 10**9


@dataclass(frozen=True)
class Int96Columns:
    """The top-level INT96 columns that Arrow would misread in microseconds.

    Attributes:
      fine: The columns that have finer digits, and are read in nanoseconds.
      wrapped: The columns that have values on which Spark overflowed.
    """

    fine: list[str]
    wrapped: list[str]

    @staticmethod
    def of(opened: Opener, groups: range, file: SourceFile) -> "Int96Columns":
        """Scans the row groups for such columns, and raises if one fits no 64-bit timestamp.

        `opened(unit)` opens the file with its INT96 timestamps in that unit.
        """
        schema, fine, far, wrapped = opened("us").schema, set(), set(), set()
        columns = map(schema.column, range(len(schema)))
        paths = [column.path for column in columns if column.physical_type == "INT96"]
        readers = [
            opened(unit).iter_batches(_BATCH_ROWS, groups, paths, use_threads=False)
            for unit in (("s", "us", "ns") if paths else ())
        ]
        for batches in zip(*readers, strict=True):
            trees = (Tree(pa.table(batch)).nodes.values() for batch in batches)
            for nodes in (own for own in zip(*trees, strict=True) if own[0].kind == "value"):
                seconds, micros, nanos = (node.array.drop_null().to_numpy() for node in nodes)
                name, is_wrapped = str(nodes[0].route[0]), seconds > _SPARK_SECONDS
                if ((nanos != micros * 1000) & ~is_wrapped).any():
                    fine.add(name)
                if (np.abs(seconds) >= _NANOSECOND_SECONDS).any():
                    far.add(name)
                if is_wrapped.any():
                    wrapped.add(name)
        nested = {n for n in wrapped if pa.types.is_nested(opened("us").schema_arrow.field(n).type)}
        if unheld := (fine & far | nested) - file.needs.unused:
            raise file.error(
                f"no timestamp of 64 bits holds all of {quoted(min(unheld))}: it has nanoseconds "
                "and years outside 1678 to 2261, or values that overflowed. Write it in "
                "microseconds, or name it in `drop`."
            )
        return Int96Columns(sorted(fine), sorted(wrapped - nested - fine))

    def batches(self, opened: Opener, group: int, rows: int) -> Iterator[pa.RecordBatch]:
        """Reads a row group in batches of `rows`, with these columns corrected."""

        def read(unit: str, names: list[str] | None) -> Iterator[pa.RecordBatch]:
            return opened(unit).iter_batches(rows, [group], names, use_threads=False)

        nanos = read("ns", self.fine) if self.fine else iter(())
        seconds = read("s", self.wrapped) if self.wrapped else iter(())
        for batch in read("us", None):
            in_nanos, in_seconds = next(nanos, None), next(seconds, None)
            for name in (*self.fine, *self.wrapped):
                if name in self.fine:
                    column = in_nanos[name]  # type: ignore[index]
                else:
                    column = _unwrapped(batch[name], in_seconds[name])  # type: ignore[index]
                batch = batch.set_column(batch.schema.get_field_index(name), name, column)
            yield batch


def _unwrapped(micros: pa.Array, seconds: pa.Array) -> pa.Array:
    """Corrects the microsecond values on which Spark overflowed, which `seconds` reveals."""
    values, whole = (each.view(pa.int64()).fill_null(0).to_numpy() for each in (micros, seconds))
    mended = (values.view(np.uint64) - (whole > _SPARK_SECONDS) * _SPARK_ERROR).view(np.int64)
    return pa.array(mended, mask=np.asarray(micros.is_null())).view(micros.type)
