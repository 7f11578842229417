"""`Dataset.transform`: raw values in, the tensors that `load` would give for them out."""

import difflib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from shardmill.graphs.description import description_of
from shardmill.graphs.running import StoredGraph
from shardmill.graphs.values import to_tensor
from shardmill.reader.projection import warn
from shardmill.records.example.encode import encode
from shardmill.records.example.layout import layout_of
from shardmill.records.manifest import Stored
from shardmill.records.names import TRANSFORM_FN
from shardmill.schemas import nests
from shardmill.schemas.columns.arrow_tree import Route, Tree, path_of
from shardmill.schemas.columns.parts import Parts, shapes_of, take_apart
from shardmill.schemas.columns.python_columns import as_column, columns_table, frame_columns
from shardmill.schemas.convert.casts import CellRules
from shardmill.schemas.convert.conform import conform
from shardmill.schemas.errors import DataError, UsageError, listed, quoted
from shardmill.schemas.faults import Fault
from shardmill.schemas.features import Feature, RowSchema

# An unknown key that is this similar to the name of an absent feature is reported as a typo.
_MISSPELT = 0.8


class RefusedRowError(DataError):
    """A raw row can't be transformed. `fault` says which and why."""

    fault: Fault


class Transformer:
    """Types raw values as the build typed its source, and runs the stored transforms on them.

    With `only`, it makes just those features, and ignores whatever they aren't made from.
    """

    def __init__(self, stored: Stored, only: Sequence[str] | None = None) -> None:
        manifest = stored.manifest
        self.described = description_of(manifest)
        self._label = manifest.label
        self._stored_shapes = {f.name: f.stored_shape for f in manifest.schema.features}
        self.graph = StoredGraph(stored.checked(TRANSFORM_FN), self.described, only)
        made_from = self.described.needs | {n: [raw] for n, raw in self.described.passed.items()}
        self.sources = None if only is None else {raw for n in only for raw in made_from[n]}

    def __call__(self, raw: Any) -> Any:
        from shardmill.reader.tf.parsing import parse_features  # It imports TensorFlow.

        schema, table = self.to_batch(raw)
        # Going through records makes the result what `load` gives, by construction.
        layout = layout_of(schema)
        records = to_tensor(encode(schema, layout, table))
        return nests.pack(schema.structure, parse_features(schema, layout, schema.names, records))

    def to_batch(self, raw: Any) -> tuple[RowSchema, pa.Table]:
        """As `to_table`, with the features in the form that they take in a batch of these rows."""
        schema, table = self.to_table(raw)
        parts = ((schema[n], take_apart(schema[n], table[n])) for n in table.column_names)
        return schema.updated(self.batchable(*pair) for pair in parts), table

    def to_table(self, raw: Any, *, fills_in: bool = False) -> tuple[RowSchema, pa.Table]:
        """Transforms `raw`. Returns the schema and table of the features that it is enough for.

        With `fills_in`, any optional feature that `raw` lacks counts as missing, except a label.
        """
        table, faults = self.graph.apply(self.typed(raw, fills_in=fills_in))
        _raise_first_fault(faults)
        return self.described.output.select(table.column_names), table

    def typed(self, raw: Any, *, fills_in: bool = False, only: Collection[str] = ()) -> pa.Table:
        """Converts raw values to the types that the build gave its source.

        The table has a column for each raw feature that is given or needed, or just for those in
        `only`.
        """
        columns = _columns(raw)
        if self.sources and not only:
            self._check_spelling(columns, self.sources)
        if only := only or self.sources or ():
            used = {
                n: c for n, c in columns.items() if any(f"{s}/".startswith(f"{n}/") for s in only)
            }
            columns = used or {"": [None] * len(next(iter(columns.values())))}
        tables, faults = columns_table(columns)
        _raise_first_fault(faults)
        trees = [(Tree(table), rows) for table, rows in tables]
        routes: dict[str, Route] = {}
        for tree, _ in trees:
            for route in tree.nodes:
                name = "/".join(path_of(route))
                routes[name] = max(routes.get(name, ()), route, key=len)
        implied = _implied_routes(self.described.raw, routes) if fills_in or only else {}
        routes, typed = routes | implied, {}
        for feature in (
            self._named_features(routes, only)
            if only
            else self._given_and_read_features(routes, fills_in)
        ):
            rules = self.described.rules.get(feature.name, CellRules())
            route, arrays = routes.get(feature.name, (feature.name,)), []
            is_marker = feature.name in implied and route[-1] == nests.MARKER
            route = route[:-1] if is_marker else route
            for tree, rows in trees:
                column, have, strays = tree.extract(route, feature.name, marker=is_marker)
                if have.dtype.family == "string" and not feature.dtype.is_text:
                    rules = replace(rules, strip_spaces=True)  # They are no part of a number.
                column, misfits = conform(column, have, feature, rules)
                _raise_first_fault(
                    [replace(fault, row=int(rows[fault.row])) for fault in strays + misfits]
                )
                arrays.append(column)
            order = np.argsort(np.concatenate([rows for _, rows in trees]))
            typed[feature.name] = pa.concat_arrays(arrays).take(order)
        return pa.table(typed)

    def batchable(self, feature: Feature, parts: Parts) -> Feature:
        """The feature, with its `stored_shape` only if the new rows have that shape too.

        That shape is what makes `load` give dense batches, and not ragged ones.
        """
        shape = self._stored_shapes.get(feature.name)
        if shape is not None:
            shape = shape if (shapes_of(feature, parts)[parts.is_valid(0)] == shape).all() else None
        return replace(feature, stored_shape=shape)

    def _named_features(self, given: Mapping[str, Route], names: Collection[str]) -> list[Feature]:
        features = [feature for feature in self.described.raw.features if feature.name in names]
        _require(features, given)
        return features

    def _given_and_read_features(self, given: Mapping[str, Route], fills_in: bool) -> list[Feature]:
        """The raw features to type: those given, and absent optional ones that steps read."""
        described = self.described
        needed = {
            s
            for name, sources in described.needs.items()
            if name not in self._label
            for s in sources
        }
        needed |= {
            name for name in described.raw.names if fills_in and described.raw[name].optional
        }
        labels = {
            s
            for name in self._label
            for s in described.needs.get(name, [described.passed.get(name, "")])
        }
        features = [
            f for f in described.raw.features if f.name in given or f.name in needed - labels
        ]
        unknown = [n for n in given if not nests.find(described.raw.structure, n)]
        self._check_spelling(given, described.raw.names)
        _require(features, given)
        if not given.keys() & described.raw.by_name.keys():
            raise UsageError(
                f"`raw` has none of the source's features: {listed(described.raw.names)}."
            )
        if unknown and (assumed := [f.name for f in features if f.name not in given]):
            warn(
                f"`raw` has the unknown {listed(unknown)}, and lacks {listed(assumed)}, "
                "whose values count as missing."
            )
        return features

    def _check_spelling(self, given: Collection[str], wanted: Collection[str]) -> None:
        absent = {name.lower(): name for name in wanted if name not in given}
        for name in (n for n in given if not nests.find(self.described.raw.structure, n)):
            if near := difflib.get_close_matches(name.lower(), absent, 1, _MISSPELT):
                raise UsageError(
                    f"`raw` has {quoted(name)}, which the source hadn't. "
                    f"Did you mean {quoted(absent[near[0]])}? If not, leave it out."
                )


def _require(features: Sequence[Feature], given: Mapping[str, Route]) -> None:
    if lacking := [f.name for f in features if f.name not in given and not f.optional]:
        raise UsageError(f"The transforms need {listed(lacking)}, which `raw` lacks. Add it.")


def _implied_routes(raw: RowSchema, routes: Mapping[str, Route]) -> dict[str, Route]:
    """Routes to the features that no key names, but whose values follow from a parent's.

    Those are the members of a list's objects, even if it is empty, and the markers of objects.
    """
    implied = {}
    for name in (name for name in raw.names if name not in routes):
        keys = name.split("/")
        for depth in range(len(keys) - 1, 0, -1):
            if parent := routes.get("/".join(keys[:depth])):
                if None in parent or (keys[depth:] == [nests.MARKER] and raw[name].is_scalar):
                    implied[name] = (*parent, *keys[depth:])
                break
    return implied


def _columns(raw: Any) -> dict[str, Any]:
    if hasattr(raw, "iloc") and raw.ndim == 2:
        columns = frame_columns(raw)
    elif isinstance(raw, pa.Table | pa.RecordBatch):
        columns = dict(zip(raw.column_names, raw.columns, strict=True))
    elif isinstance(raw, Mapping | tuple) or hasattr(raw, "__array__"):
        whole = nests.describe(raw, lambda item: not isinstance(item, Mapping | tuple))[1]
        columns = {name: as_column(values, name) for name, values in whole.items()}
    else:
        raise UsageError(
            f"`raw` can't be a {type(raw).__name__}. Pass a dict with a list or array for each "
            "feature, or a DataFrame."
        )
    lengths = {name: len(column) for name, column in columns.items()}
    if len(set(lengths.values())) != 1 or not max(lengths.values()):
        found = ", ".join(f"{quoted(name)} has {rows}" for name, rows in lengths.items())
        raise UsageError(
            f"Give each feature in `raw` the same number of values, at least 1: {found}."
        )
    return columns


def _raise_first_fault(faults: Sequence[Fault]) -> None:
    if faults:
        fault = min(faults, key=lambda fault: fault.row)
        named = f", feature {quoted(fault.column)}" if fault.column else ""
        error = RefusedRowError(f"raw, row {fault.row}{named}: {fault.reason}.")
        error.fault = fault
        raise error
