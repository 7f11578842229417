"""Which stored rows a deletion is about."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.building.deleting import keys as key_files
from shardmill.building.deleting.raw_values import RawFeatures, RawValues
from shardmill.graphs.description import description_of
from shardmill.records.manifest import Stored, Value
from shardmill.records.versions.partitions import column_of
from shardmill.rows.operations.tracked_rows import exact_keys
from shardmill.schemas.columns.parts import contiguous
from shardmill.schemas.features import Feature, RowSchema
from shardmill.schemas.language.expression import Expression


class Matches(NamedTuple):
    """How some rows compare with a `Condition`.

    `rows` marks the rows to delete. `undecided` marks those that match or not, depending on a raw
    value that isn't stored. `keys` has the positions in `Condition.keys` of the keys found.
    """

    rows: np.ndarray
    undecided: np.ndarray
    keys: np.ndarray


@dataclass(frozen=True)
class Condition:
    """A row is deleted if the expression is true for it and it has one of the keys.

    Attributes:
      schema: The features that are named, as they are compared.
      values: How each of them, but for the partition's column, comes from a stored one.
      asks_for_unseen: The features for which it matters which token an unseen one was.
      keys: The distinct keys, as `exact_keys` gives them for `key_names`.
      partition: The partition's column, if it is named. Its value is known for a whole shard.
    """

    expression: Expression | None
    schema: RowSchema
    values: dict[str, RawValues]
    asks_for_unseen: frozenset[str]
    key_names: tuple[str, ...]
    keys: pa.Array | None
    partition: Feature | None

    @property
    def stored_names(self) -> list[str]:
        """The features that must be read from the records."""
        return list(dict.fromkeys(raw.stored for raw in self.values.values()))

    def may_hold_in(self, values: Sequence[Value]) -> np.ndarray:
        """For each partition's value, whether any row of that partition may match."""
        if not (self.partition and self.expression):
            return np.ones(len(values), bool)
        table = pa.table({self.partition.name: column_of(values, self.partition)})
        return self.expression.may_hold(table, self.schema)

    def matches(self, stored: dict[str, pa.Array], count: int, value: Value) -> Matches:
        """Tests `count` rows of the partition `value`, in each way that they can be read.

        `stored` has their columns, less those that their split lacks.
        """
        readings = {f.name: [pa.nulls(count, f.column_type)] for f in self.schema.features}
        if self.partition:
            readings[self.partition.name] = [
                pa.repeat(column_of([value], self.partition)[0], count)
            ]
        unknown = np.zeros(count, bool)
        for name, raw in self.values.items():
            if raw.stored in stored:
                readings[name], unseen = raw.readings(stored[raw.stored])
                unknown |= unseen & (name in self.asks_for_unseen)
        always, ever, possible = np.ones(count, bool), np.zeros(count, bool), np.zeros(count, bool)
        for columns in itertools.product(*readings.values()):
            table = pa.table([*columns, pa.nulls(count)], [*readings, "\0"])
            holds, places = self._holds(table)
            always, ever = always & holds, ever | holds
            known = table.drop_columns(list(self.asks_for_unseen))
            possible |= self.expression.may_hold(known, self.schema) if self.expression else True
        undecided = np.where(unknown, possible, ever & ~always)
        rows = always & ~undecided
        return Matches(rows, undecided, np.unique(places[rows]))

    def _holds(self, table: pa.Table) -> tuple[np.ndarray, np.ndarray]:
        """For each row, whether it matches, and the position of its key."""
        holds, places = np.ones(len(table), bool), np.zeros(len(table), np.int64)
        if self.expression:
            holds = self.expression.evaluate(table, self.schema)
        if self.keys is not None:
            found = pc.index_in(exact_keys(table, self.schema, self.key_names), self.keys)
            places = np.asarray(found.fill_null(-1))
        return holds & (places >= 0), places


def condition_of(
    stored: Stored, where: str | None, keys_path: str | None, *, compares_stored: bool
) -> Condition:
    """The condition that `--where` and `--keys` give.

    A mistake in either raises here, before any row is read.
    """
    manifest = stored.manifest
    expression = Expression(where, "--where") if where is not None else None
    cells = key_files.read_cells(keys_path) if keys_path is not None else None
    key_names = tuple(cells.column_names) if cells is not None else ()
    names = {*key_names, *(expression.names() if expression else ())}
    partition = manifest.partitioning.feature if manifest.partitioning else None
    if compares_stored:
        changed = description_of(manifest).needs.keys() & manifest.schema.by_name.keys()
        partition = partition if partition and partition.name not in changed else None
    others = names - {partition.name} if partition else names
    if compares_stored:
        values = {
            f.name: RawValues(f.name, f) for f in manifest.schema.features if f.name in others
        }
    else:
        raw = RawFeatures(stored)
        values = {name: raw.of(name) for name in sorted(others & raw.names)}
    whole = manifest.schema.updated(
        [*(v.feature for v in values.values()), *filter(None, [partition])]
    )
    schema = RowSchema(tuple(feature for feature in whole.features if feature.name in names))
    keys = None
    if expression:
        expression.check(whole)
    if keys_path is not None:
        key_files.check_columns(cells, keys_path, whole)
        stripped = [n for n, own in description_of(manifest).rules.items() if own.strip_spaces]
        keys = key_files.typed_keys(cells, keys_path, whole, stripped)
    return Condition(
        expression,
        schema,
        values,
        frozenset(name for name, own in values.items() if _asks_for_unseen(own, expression, keys)),
        key_names,
        None if keys is None else pc.unique(exact_keys(keys, schema, key_names)),
        partition if partition and partition.name in names else None,
    )


def _asks_for_unseen(raw: RawValues, expression: Expression | None, keys: pa.Table | None) -> bool:
    """Whether the condition tells tokens apart that the vocabulary lacked as first fitted."""
    if raw.fitted is None:
        return False
    name = raw.feature.name
    listed = keys[name] if keys is not None and name in keys.column_names else None
    if listed is not None and pc.index_in(contiguous(listed), raw.fitted).null_count:
        return True
    asked = expression.values_compared(name) if expression else []
    return asked is None or not set(asked) <= set(raw.fitted.to_pylist())
