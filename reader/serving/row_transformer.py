"""`Dataset.transformer`: raw values in, NumPy out, with little cost for a single row.

Typing one row as a build does takes Arrow a millisecond for each feature. So a plain value that
already has its feature's type takes a shortcut, straight to the graph. Any other value, and any row
that the graph refuses, goes through Arrow.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from shardmill.graphs.tensorflow_import import tensorflow
from shardmill.graphs.values import Tensors, to_parts, to_tensors
from shardmill.reader.forms import form_of
from shardmill.reader.numpy.arrays import ArrayColumn
from shardmill.reader.options import Names
from shardmill.reader.projection import chosen_features
from shardmill.reader.row_values import natural_rows
from shardmill.reader.serving.transforming import Transformer
from shardmill.records.manifest import Stored
from shardmill.schemas import nests
from shardmill.schemas.columns.parts import take_apart
from shardmill.schemas.convert.casts import CellRules
from shardmill.schemas.errors import UsageError
from shardmill.schemas.features import Feature, RowSchema

# What a `_Converter` gives for a value that must be typed by Arrow.
_UNFIT = object()
_Converter = Callable[[Any], Any]
_MAX_SHORTCUTS = 256
_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True)
class _Shortcut:
    """How rows with certain keys are transformed.

    Attributes:
      raw: Each raw feature, its converter, and its prefix if the graph takes it.
      made: Each output, and its prefix if the graph makes it, or else None and its raw feature.
    """

    raw: list[tuple[Feature, _Converter, str | None]]
    function: Any
    faults: list[str]
    made: list[tuple[Feature, str | None, str]]
    structure: nests.Node


class RowTransformer:
    """Transforms one raw row, or a batch, to NumPy values. Any thread may call it."""

    def __init__(self, stored: Stored, features: Names | None) -> None:
        only = None if features is None else chosen_features(stored.manifest.schema, {}, features)
        self._transformer = Transformer(stored, only)
        self._raw = self._transformer.described.raw
        self._tf = tensorflow()
        self._shortcuts: dict[frozenset[str], _Shortcut] = {}

    def __call__(self, raw: Any) -> Any:
        if hasattr(raw, "iloc") and raw.ndim == 1:
            raw = raw.to_dict()
        if isinstance(raw, Mapping) and self._is_row(raw):
            shortcut = self._shortcuts.get(frozenset(raw))
            found = shortcut and self._by_shortcut(raw, shortcut)
            return self._by_arrow(raw) if found is None else found
        schema, table = self._transformer.to_batch(
            _as_columns(raw) if isinstance(raw, list) else raw
        )
        arrays = {}
        for feature in (schema[name] for name in schema.names):
            column = ArrayColumn(form_of(feature), take_apart(feature, table[feature.name]))
            arrays[feature.name] = column.batches([0, len(table)])[feature.name][0]
        return nests.pack(schema.structure, arrays)

    def _is_row(self, raw: Mapping[str, Any]) -> bool:
        """Whether `raw` is one row, and not a batch of columns.

        A batch has one more level of lists than its feature. The first feature whose values show
        that decides.
        """
        sources = self._transformer.sources
        for feature in (f for f in self._raw.features if sources is None or f.name in sources):
            depth = _depth(raw, feature.name)
            if depth is not None and (depth[0] > feature.rank or depth[1]):
                return depth[0] <= feature.rank
        return True

    def _by_arrow(self, row: Mapping[str, Any]) -> Any:
        """Transforms a row by way of Arrow, and prepares a shortcut for rows with the same keys."""
        columns = _as_columns([row])
        schema, table = self._transformer.to_table(columns)
        typed = self._transformer.typed(columns).column_names
        if not any("/" in name and name not in row for name in typed):
            if len(self._shortcuts) >= _MAX_SHORTCUTS:
                self._shortcuts = {}
            self._shortcuts[frozenset(row)] = self._make_shortcut(typed, schema)
        values = {
            f.name: natural_rows(f, take_apart(f, table[f.name]))[0]
            for f in schema.features
            if f.name in table.schema.names
        }
        return nests.pack(schema.structure, values)

    def _make_shortcut(self, typed: list[str], schema: RowSchema) -> _Shortcut:
        described, graph = self._transformer.described, self._transformer.graph
        names, inputs, keys = graph.call_for(set(typed))
        return _Shortcut(
            raw=[
                (
                    f,
                    _converter_for(f, described.rules.get(f.name)),
                    f"in{at}" if f.name in inputs else None,
                )
                for at, f in enumerate(described.raw.features)
                if f.name in typed
            ],
            function=graph.function(inputs, keys) if keys else None,
            faults=[key for key in keys if key.startswith("fault")],
            made=[
                (
                    f,
                    f"out{at}" if f.name in described.needs else None,
                    described.passed.get(f.name, ""),
                )
                for at, f in enumerate(described.output.features)
                if f.name in names
            ],
            structure=schema.structure,
        )

    def _by_shortcut(self, row: Mapping[str, Any], shortcut: _Shortcut) -> Any:
        """Transforms a row by its shortcut. Returns None if the graph refuses it.

        The caller then tries `_by_arrow`, which says what is wrong with the row.
        """
        given = {feature.name: quick(row.get(feature.name)) for feature, quick, _ in shortcut.raw}
        unfit = [name for name, value in given.items() if value is _UNFIT]
        table = self._transformer.typed(_as_columns([row]), only=unfit) if unfit else None
        flat: dict[str, Any] = {}
        for feature, _, prefix in shortcut.raw:
            if table is not None and given[feature.name] is _UNFIT:
                parts = take_apart(feature, table[feature.name])
                given[feature.name] = natural_rows(feature, parts)[0]
                flat |= to_tensors(feature, parts).flat(prefix) if prefix else {}
            elif prefix:
                value, is_text = given[feature.name], feature.dtype.is_text
                filled = (b"" if is_text else 0) if value is None else value
                flat[f"{prefix}_values"] = np.array([filled], feature.dtype.numpy)
                if feature.optional:
                    flat[f"{prefix}_valid_0"] = np.array([value is not None])
        try:
            results = shortcut.function(flat) if shortcut.function else {}
        except self._tf.errors.OpError:
            return None
        if any(results[key].numpy()[0] for key in shortcut.faults):
            return None
        values = {
            feature.name: _row_value(feature, results, prefix) if prefix else given[source]
            for feature, prefix, source in shortcut.made
        }
        return nests.pack(shortcut.structure, values)


def _converter_for(feature: Feature, rules: CellRules | None) -> _Converter:
    """A function that converts a plain value to what `rows` would give for it.

    It returns `_UNFIT` for a value that needs more than a change of type.
    """
    dtype, words = feature.dtype, {str(word) for word in (rules and rules.missing) or ()}
    family = dtype.family if feature.is_scalar and not (rules and rules.encoding) else None
    words -= set() if dtype.is_text else {""}  # No number is blank.
    family = None if words and family != "string" else family
    typed, strips = dtype.numpy.type, bool(rules and rules.strip_spaces)
    limits: Any = np.iinfo(typed) if family == "int" else None
    most = float(np.finfo(typed).max) if dtype.name in ("float32", "float64") else -1

    def quick(value: Any) -> Any:
        kind = type(value)
        if value is None:
            return None if feature.optional and feature.is_scalar else _UNFIT
        if family == "string":
            value = value.strip(" ") if strips and kind is str else value
            return value if kind is str and value not in words and _is_unicode(value) else _UNFIT
        if family == "bytes":
            return value if kind is bytes else _UNFIT
        if family == "int" and kind in (int, typed):
            return typed(value) if limits.min <= value <= limits.max else _UNFIT
        if family == "float" and (kind in (float, typed) or (kind is int and abs(value) < 1 << 24)):
            return typed(value) if abs(value) <= most else _UNFIT
        return typed(value) if family == "bool" and kind in (bool, typed) else _UNFIT

    return quick


def _is_unicode(text: str) -> bool:
    return text.isascii() or not _SURROGATE.search(text)


def _row_value(feature: Feature, results: Mapping[str, Any], prefix: str) -> Any:
    """One output of the graph's `results` for a single row, as `rows` would give it."""
    if feature.dtype.is_number and feature.size is not None and not feature.nullable:
        return results[f"{prefix}_values"].numpy().reshape(feature.shape)[()]
    return natural_rows(feature, to_parts(feature, Tensors.from_flat(results, prefix, feature)))[0]


def _depth(value: Any, name: str) -> tuple[int, bool] | None:
    """How many lists lie around a feature's values, and whether a value was there to show it."""
    if isinstance(value, Mapping) and name:
        key = name if name in value else next((k for k in value if name.startswith(f"{k}/")), None)
        return None if key is None else _depth(value[key], name[len(key) + 1 :])
    if isinstance(value, list | tuple) or getattr(value, "shape", ()) != ():
        inner = (_depth(entry, name) for entry in value if entry is not None)
        found = next((own for own in inner if own and own[1]), None)
        found = found or next((_depth(entry, name) for entry in value if entry is not None), None)
        return (1 + found[0], found[1]) if found else (1, False)
    return 0, value is not None


def _as_columns(rows: Sequence[Any]) -> dict[str, list[Any]]:
    if not all(isinstance(row, Mapping) for row in rows):
        raise UsageError("A list of rows must hold dicts, with a value for each raw feature.")
    keys = dict.fromkeys(key for row in rows for key in row)
    return {key: [row.get(key) for row in rows] for key in keys}
