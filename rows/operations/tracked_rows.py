"""A batch of typed rows on its way through the row operations."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.records.example.encode import encode
from shardmill.records.example.layout import layout_of
from shardmill.rows.rejects import Reject, first_faults
from shardmill.schemas.errors import DataError, UsageError, printable, quoted
from shardmill.schemas.faults import Fault
from shardmill.schemas.features import Feature, RowSchema
from shardmill.sources.spooling import row_text

# Columns that travel with each row, under names that no feature can have: where it came from, its
# number in the source, and its split.
FILE, UNIT, LINE, ORDER, SPLIT = BOOKKEEPING = tuple(
    f"\0{name}" for name in ("file", "unit", "line", "order", "split")
)
# In a partitioned build, the number of each row's partition travels too.
PARTITION = "\0partition"
# The column with the `KeyNumbers` of rows that are sorted by their keys.
ENTITY = "\0entity"
# Begins the name of the column that keeps the paths which a feature's values were loaded from.
LOADED_FROM = "\0from "


@dataclass
class TrackedRows:
    """A table in the row operations, and the account of the rows that have left or joined it."""

    table: pa.Table
    rejects: list[Reject] = field(default_factory=list)
    # By the stage that left them out.
    filtered: Counter[str] = field(default_factory=Counter)
    added: int = 0
    # For each join, by its place in the spec, how many rows it found a match for.
    matched: dict[str, int] = field(default_factory=dict)

    def keep(self, wanted: np.ndarray, stage: str) -> None:
        self.filtered[stage] += len(wanted) - int(wanted.sum())
        self.table = self.table.filter(pa.array(wanted, pa.bool_()))

    def reject(self, faults: Sequence[Fault]) -> None:
        if faults:
            self.rejects += describe(self.table, faults)
            self.table = self.table.take(
                np.delete(np.arange(len(self.table)), [fault.row for fault in faults])
            )

    def reject_missing(self, name: str, reason: str) -> None:
        missing = np.flatnonzero(np.asarray(self.table[name].is_null(nan_is_null=True)))
        self.reject([Fault(row, name, reason, "fill it in") for row in missing.tolist()])

    def put(self, name: str, column: pa.Array) -> None:
        at = self.table.schema.get_field_index(name)
        self.table = (
            self.table.append_column(name, column)
            if at < 0
            else self.table.set_column(at, name, column)
        )


def features_of(table: pa.Table) -> pa.Table:
    """The table without the bookkeeping columns that travel with its rows."""
    names = (name for name in table.column_names if name not in (*BOOKKEEPING, PARTITION))
    return table.select([name for name in names if not name.startswith(LOADED_FROM)])


def one_value(schema: RowSchema, name: str, where: str) -> Feature:
    """The feature of this name, which must be neither a list nor a group."""
    schema.resolve([name], where)
    if name not in schema or not schema[name].is_scalar:
        what = schema[name].describe() if name in schema else "a group of features"
        raise UsageError(f"{where}: {quoted(name)} is {what}. Name a feature with one value a row.")
    return schema[name]


def time_feature(schema: RowSchema, name: str, where: str) -> Feature:
    feature = one_value(schema, name, where)
    if not feature.dtype.is_temporal and feature.dtype.family not in ("int", "float"):
        raise UsageError(
            f"{where}: {quoted(name)} is {feature.describe()}, which has no time order. "
            "For dates, declare its dtype or its `date_format` under `features`."
        )
    return feature


def require(table: pa.Table, names: Iterable[str], where: str) -> None:
    """Raises if the rows' split lacks one of these features altogether."""
    for name in names:
        if name not in table.schema.names and len(table):
            raise DataError(
                f"{where}: {table[FILE][0].as_py()} lacks the column {quoted(name)}. Add it there."
            )


def place_of(table: pa.Table, row: int) -> str:
    """Where a row is in the source, as messages say it."""
    return describe(table, [Fault(int(row), None, "")])[0].place


def describe(table: pa.Table, faults: Iterable[Fault], limit: int | None = None) -> list[Reject]:
    """Makes rejects of faults. The source's text is gone by now, so each shows its row's values."""
    found = []
    for fault in first_faults(faults, limit):
        row = fault.row
        file, unit, line, order = (table[name][row].as_py() for name in (FILE, UNIT, LINE, ORDER))
        raw = row_text([(features_of(table.slice(row, 1)), np.zeros(1))], 0)
        reason, paths = fault.reason, f"{LOADED_FROM}{fault.column}"
        if paths in table.schema.names and (path := table[paths][row].as_py()):
            reason = f"{printable(path)}: {reason}"
        found.append(Reject((order,), file, unit, line, fault.column, reason, fault.fix, raw))
    return found


def exact_keys(table: pa.Table, schema: RowSchema, names: Iterable[str]) -> pa.Array:
    """For each row, bytes that are equal just when the named features' values are, in any table."""
    kept = [name for name in names if name in table.schema.names]
    keyed = RowSchema(
        tuple(
            replace(schema[name], name=str(at), nullable=schema[name].levels)
            for at, name in enumerate(kept)
        )
    )
    values = {str(at): _canonical(table[name]) for at, name in enumerate(kept)}
    columns = pa.table({**values, "": pa.nulls(len(table))})
    return encode(keyed, layout_of(keyed), columns, widths=1)


def _canonical(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """The column with -0.0 as 0.0 and NaN as missing, so that equal values have equal bytes."""
    if column.type not in (pa.float32(), pa.float64()):
        return column
    return pc.if_else(pc.is_nan(column), None, pc.add(column, pa.scalar(0, column.type)))


def group_numbers(keys: pa.Array | pa.ChunkedArray) -> np.ndarray:
    """Numbers equal keys alike, from 0, in the order in which they first occur."""
    keys = keys.combine_chunks() if isinstance(keys, pa.ChunkedArray) else keys
    return np.asarray(keys.dictionary_encode().indices, np.int64)


class KeyNumbers:
    """As `group_numbers`, for keys that come in several arrays."""

    def __init__(self) -> None:
        self._known = pa.array([], pa.large_binary())

    def of(self, keys: pa.Array) -> pa.Array:
        coded, before = pa.concat_arrays([self._known, keys]).dictionary_encode(), len(self._known)
        self._known = coded.dictionary
        return coded.indices[before:]


def first_of_each(groups: np.ndarray) -> np.ndarray:
    """Where each of the numbers that `group_numbers` gave occurs first."""
    return np.flatnonzero(np.diff(np.maximum.accumulate(groups), prepend=-1))
