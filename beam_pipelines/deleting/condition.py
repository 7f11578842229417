"""Which stored rows a deletion is about."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.beam_pipelines.deleting import keys as key_files
from shardmill.beam_pipelines.previous.saved_files import saved_spec
from shardmill.graphs.description import description_of
from shardmill.reader.vocabularies import read_vocabulary
from shardmill.records.manifest import Stored, Value
from shardmill.records.partitions import column_of
from shardmill.rows.operations.tracked_rows import exact_keys
from shardmill.schemas.columns.parts import contiguous
from shardmill.schemas.dtypes import parse_dtype
from shardmill.schemas.features import Feature, RowSchema
from shardmill.schemas.language.expression import Expression
from shardmill.schemas.spec.sections import as_list
from shardmill.stats import files as statistics_files


class Matches(NamedTuple):
    """How some rows compare with a `Condition`.

    `rows` marks the rows to delete. `hidden` marks those that may match, but whose value is stored
    as the id for unseen tokens. `keys` has the positions in `Condition.keys` of the keys found.
    """

    rows: np.ndarray
    hidden: np.ndarray
    keys: np.ndarray


@dataclass(frozen=True)
class Condition:
    """A row is deleted if the expression is true for it and it has one of the keys.

    Attributes:
      schema: The features that are named, as they are compared.
      tokens: For each feature compared by raw values: its tokens by id, with null for unseen ones.
      certain: The features of `tokens` for which no row with an unseen token can match.
      keys: The distinct keys, as `exact_keys` gives them for `key_names`.
      partition: The partition's column, whose value is known for a whole shard.
    """

    expression: Expression | None
    schema: RowSchema
    tokens: dict[str, pa.Array]
    certain: frozenset[str]
    key_names: tuple[str, ...]
    keys: pa.Array | None
    partition: Feature | None

    @property
    def stored_names(self) -> list[str]:
        """The features that must be read from the records."""
        return [n for n in self.schema.by_name if not self.partition or n != self.partition.name]

    def may_hold_in(self, values: Sequence[Value]) -> np.ndarray:
        """For each partition's value, whether any row of that partition may match."""
        if not (self.partition and self.partition.name in self.schema and self.expression):
            return np.ones(len(values), bool)
        table = pa.table({self.partition.name: column_of(values, self.partition)})
        return self.expression.may_hold(table, self.schema)

    def matches(self, stored: dict[str, pa.Array], count: int, value: Value) -> Matches:
        """Tests `count` rows of the partition `value`.

        `stored` has their columns, less those that their split lacks.
        """
        columns = {f.name: pa.nulls(count, f.column_type) for f in self.schema.features} | stored
        if self.partition and self.partition.name in self.schema:
            columns[self.partition.name] = pa.repeat(column_of([value], self.partition)[0], count)
        unseen = {}
        for name in self.tokens.keys() & stored.keys():
            last = len(self.tokens[name]) - 1
            ids = pc.min_element_wise(stored[name], last, skip_nulls=False)
            columns[name] = self.tokens[name].take(ids)
            unseen[name] = np.asarray(columns[name].is_null()) & np.asarray(ids.is_valid())
        table = pa.table(columns | {"\0": pa.nulls(count)})
        rows, maybe = np.ones(count, bool), np.ones(count, bool)
        if self.expression:
            rows = self.expression.evaluate(table, self.schema)
            maybe = self.expression.may_hold(table.drop_columns(list(unseen)), self.schema)
            # An unseen token is not missing, though it looks so here.
            for name in unseen.keys() & self.expression.tested_for_missing():
                rows = rows & ~unseen[name]
        found = np.empty(0, np.int64)
        if self.keys is not None:
            places = pc.index_in(exact_keys(table, self.schema, self.key_names), self.keys)
            rows = rows & np.asarray(places.is_valid())
            found = np.unique(places.filter(pa.array(rows)).to_numpy())
        hidden = np.any(
            [np.zeros(count, bool), *(unseen[n] for n in unseen.keys() - self.certain)], 0
        )
        for name in unseen.keys() & self.certain:
            maybe = maybe & ~unseen[name]
        return Matches(rows, hidden & maybe & ~rows, found)


def condition_of(stored: Stored, where: str | None, keys_path: str | None) -> Condition:
    """The condition that `--where` and `--keys` give.

    A mistake in either raises here, before any row is read.
    """
    manifest = stored.manifest
    partition = manifest.partitioning.feature if manifest.partitioning else None
    raw = {n: f for n, f in _raw_features(stored).items() if not partition or n != partition.name}
    whole = manifest.schema.updated([*raw.values(), *filter(None, [partition])])
    expression, names, keys = (
        Expression(where, "--where") if where is not None else None,
        set(),
        None,
    )
    if expression:
        expression.check(whole)
        names |= expression.names()
    if keys_path is not None:
        key_files.check_columns(cells := key_files.read_cells(keys_path), keys_path, whole)
        keys = key_files.typed_keys(cells, keys_path, whole)
        names |= set(keys.column_names)
    schema = RowSchema(tuple(feature for feature in whole.features if feature.name in names))
    tokens = {name: _tokens(stored, raw[name]) for name in raw.keys() & names}
    certain = (
        n
        for n in tokens
        if _asks_only_for_fitted_tokens(stored, raw[n], tokens[n], expression, keys)
    )
    key_names = tuple(keys.column_names) if keys is not None else ()
    exact = None if keys is None else pc.unique(exact_keys(keys, schema, key_names))
    return Condition(expression, schema, tokens, frozenset(certain), key_names, exact, partition)


def _raw_features(stored: Stored) -> dict[str, Feature]:
    """The scalars whose only step is `vocabulary`, as they were before it."""
    schema, found = stored.manifest.schema, {}
    transforms = saved_spec(stored).get("transforms") or {}
    for name, entry in description_of(stored.manifest).vocabularies.items():
        is_ids = (
            name in schema and schema[name].is_scalar and schema[name].ids == entry.get("ids", 0)
        )
        # The first release didn't record this, so its spec must tell.
        if is_ids and entry.get("is_raw", _is_only_vocabulary(transforms.get(name))):
            found[name] = Feature(name, parse_dtype(entry["dtype"]), nullable=(0,))
    return found


def _is_only_vocabulary(entry: Any) -> bool:
    if isinstance(entry, dict) and "steps" in entry and "from_transformed" not in entry:
        entry = entry["steps"]
    steps = as_list(entry) or []
    return len(steps) == 1 and (steps[0] == "vocabulary" or list(steps[0]) == ["vocabulary"])


def _tokens(stored: Stored, feature: Feature) -> pa.Array:
    """A feature's vocabulary, indexed by id, with null for ids that stand for no token.

    The last entry is null, and stands for all later ids too.
    """
    tokens: list[Any] = read_vocabulary(stored, feature.name)
    known = statistics_files.find_outline(stored)
    unknown: Collection[int] = range(*known.unknown_ids.get(feature.name, [0])) if known else ()
    is_padded = description_of(stored.manifest).vocabularies[feature.name].get("padded")
    tokens = [None if at in unknown or (is_padded and not at) else t for at, t in enumerate(tokens)]
    return feature.dtype.to_physical(pa.array([*tokens, None], feature.dtype.logical))


def _asks_only_for_fitted_tokens(
    stored: Stored,
    feature: Feature,
    tokens: pa.Array,
    expression: Expression | None,
    keys: pa.Table | None,
) -> bool:
    """Whether every value that the condition asks for is in the vocabulary as first fitted."""
    described = description_of(stored.manifest)
    if growing := described.growing.get(described.vocabularies[feature.name].get("grows", "")):
        tokens = tokens[: growing.fitted]
    if keys is not None and feature.name in keys.column_names:
        return not pc.index_in(contiguous(keys[feature.name]), tokens).null_count
    listed = expression.only_values(feature.name) if expression else None
    return listed is not None and set(listed) <= set(tokens.to_pylist())
