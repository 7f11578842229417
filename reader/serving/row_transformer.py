"""`Dataset.transformer`: raw values in, NumPy out, with little cost for a single row.

A column of plain values takes a shortcut, straight to the stored plan. Any other column is typed by
Arrow, as is a whole request that has new keys, or that the transforms refuse.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from shardmill.graphs.running import Function, is_tensorflow_error
from shardmill.graphs.values import Tensors, input_prefixes, to_arrays, to_parts
from shardmill.reader.forms import form_of
from shardmill.reader.numpy.arrays import ArrayColumn
from shardmill.reader.options import Names
from shardmill.reader.projection import chosen_features
from shardmill.reader.row_values import natural_rows
from shardmill.reader.serving.plain_values import Converter, converter_for
from shardmill.reader.serving.transforming import Transformer
from shardmill.records.manifest import Stored
from shardmill.schemas import nests
from shardmill.schemas.columns.parts import Parts, take_apart
from shardmill.schemas.convert.casts import CellRules
from shardmill.schemas.errors import UsageError
from shardmill.schemas.features import Feature, RowSchema

_Taker = Callable[[Mapping[str, Any]], Any]
_MAX_SHORTCUTS = 256


@dataclass(frozen=True)
class _Shortcut:
    """How requests with certain keys are transformed.

    Attributes:
      raw: Each raw feature's name, its converter, and the names of its values and its mask.
      row, batch: Each output's name, and what takes it from all the arrays.
      structure: How the outputs are nested, or None if they are a plain dict.
    """

    raw: list[tuple[str, Converter, str, str]]
    function: Function
    faults: list[str]
    row: list[tuple[str, _Taker]]
    batch: list[tuple[str, _Taker]]
    structure: nests.Node


class RowTransformer:
    """Transforms one raw row, or a batch, to NumPy values. Any thread may call it."""

    def __init__(self, stored: Stored, features: Names | None) -> None:
        only = None if features is None else chosen_features(stored.manifest.schema, {}, features)
        self._transformer = Transformer(stored, only)
        self._raw = self._transformer.described.raw
        sources = self._transformer.sources
        self._read = [f for f in self._raw.features if sources is None or f.name in sources]
        self._prefixes = input_prefixes(self._raw)
        self._shortcuts: dict[frozenset[str], _Shortcut] = {}

    def __call__(self, raw: Any) -> Any:
        if hasattr(raw, "iloc") and raw.ndim == 1:
            raw = raw.to_dict()
        is_row = isinstance(raw, Mapping) and self._is_row(raw)
        if is_row:
            raw = {key: [value] for key, value in raw.items()}
        elif isinstance(raw, list):
            raw = _as_columns(raw)
        shortcut = self._shortcuts.get(frozenset(raw)) if type(raw) is dict else None
        found = shortcut and self._by_shortcut(raw, shortcut, is_row)
        return self._by_arrow(raw, is_row) if found is None else found

    def _is_row(self, raw: Mapping[str, Any]) -> bool:
        """Whether `raw` is one row, and not a batch of columns.

        A batch has one more level of lists than its feature. The first feature whose values show
        that decides.
        """
        for feature in self._read:
            depth = _depth(raw, feature.name)
            if depth is not None and (depth[0] > feature.rank or depth[1]):
                return depth[0] <= feature.rank
        return True

    def _by_arrow(self, raw: Any, is_row: bool) -> Any:
        """Transforms a request by way of Arrow, and prepares a shortcut for those with its keys."""
        schema, table = self._transformer.to_table(raw)
        if type(raw) is dict and frozenset(raw) not in self._shortcuts:
            self._prepare_shortcut(raw, schema)
        values = {}
        for feature in (schema[name] for name in (table.column_names if is_row else schema.names)):
            parts = take_apart(feature, table[feature.name])
            values[feature.name] = (
                natural_rows(feature, parts)[0] if is_row else self._batch(feature, parts)
            )
        return nests.pack(schema.structure, values)

    def _batch(self, feature: Feature, parts: Parts) -> Any:
        column = ArrayColumn(form_of(self._transformer.batchable(feature, parts)), parts)
        return column.batches([0, parts.rows])[feature.name][0]

    def _prepare_shortcut(self, columns: dict[str, Any], schema: RowSchema) -> None:
        described, graph = self._transformer.described, self._transformer.graph
        typed = self._transformer.typed(columns).column_names
        if any("/" in name and name not in columns for name in typed):
            return
        if len(self._shortcuts) >= _MAX_SHORTCUTS:
            self._shortcuts = {}
        names, inputs, keys = graph.call_for(set(typed))
        prefixes = {name: f"out{at}" for at, name in enumerate(described.output.by_name)}
        prefixes |= {name: self._prefixes[source] for name, source in described.passed.items()}
        takers = {name: self._takers(described.output[name], prefixes[name]) for name in names}
        nest = nests.pack(schema.structure, {name: name for name in names})
        is_plain = isinstance(nest, dict) and list(nest.items()) == [(n, n) for n in names]
        self._shortcuts[frozenset(columns)] = _Shortcut(
            raw=[
                (
                    name,
                    converter_for(self._raw[name], described.rules.get(name, CellRules())),
                    f"{self._prefixes[name]}_values",
                    f"{self._prefixes[name]}_valid_0",
                )
                for name in typed
            ],
            function=graph.function(inputs, keys),
            faults=[key for key in keys if key.startswith("fault")],
            row=[(name, takers[name][0]) for name in names],
            batch=[(name, takers[name][1]) for name in schema.names],
            structure=None if is_plain else schema.structure,
        )

    def _takers(self, feature: Feature, prefix: str) -> tuple[_Taker, _Taker]:
        """Functions that take a feature from the arrays, as `rows` and `batches` would give it."""
        key, mask, shape = f"{prefix}_values", f"{prefix}_valid_0", feature.shape

        def parts(flat: Mapping[str, Any]) -> Parts:
            found = to_parts(feature, Tensors.from_flat(flat, prefix, feature))
            return found if feature.dtype.is_text else replace(found, values=found.values.copy())

        def row(flat: Mapping[str, Any]) -> Any:
            return natural_rows(feature, parts(flat))[0]

        def batch(flat: Mapping[str, Any]) -> Any:
            return self._batch(feature, parts(flat))

        if feature.dtype.is_number and feature.is_scalar:
            if feature.optional:
                return lambda flat: flat[key][0] if flat[mask][0] else None, batch
            return lambda flat: flat[key][0], lambda flat: flat[key].copy()
        if (
            feature.dtype.is_number
            and feature.kind == "dense"
            and feature.size
            and not feature.nullable
        ):
            return lambda flat: flat[key].reshape(shape).copy(), batch
        return row, batch

    def _by_shortcut(self, columns: dict[str, Any], shortcut: _Shortcut, is_row: bool) -> Any:
        """Transforms a request by its shortcut. Returns None if something is wrong with it.

        The caller then tries `_by_arrow`, which says what.
        """
        rows = 1 if is_row else _length_of(columns)
        if not rows:
            return None
        flat, unfit, absent = dict[str, Any](), [], [None] * rows
        for name, convert, values, mask in shortcut.raw:
            if converted := convert(columns.get(name, absent)):
                flat[values], flat[mask] = converted
            else:
                unfit.append(name)
        if unfit:
            table = self._transformer.typed(columns, only=unfit)
            for feature in (self._raw[name] for name in unfit):
                arrays = to_arrays(feature, take_apart(feature, table[feature.name]))
                flat |= arrays.flat(self._prefixes[feature.name])
        try:
            flat |= shortcut.function(flat)
        except Exception as error:
            if not is_tensorflow_error(error):
                raise
            return None
        for key in shortcut.faults:
            if np.count_nonzero(flat[key]):
                return None
        made = {name: take(flat) for name, take in (shortcut.row if is_row else shortcut.batch)}
        return made if shortcut.structure is None else nests.pack(shortcut.structure, made)


def _length_of(columns: Mapping[str, Any]) -> int | None:
    """How many rows a batch has. None unless its columns are lists or arrays of one length."""
    lengths = {
        len(column)
        if type(column) is list or (type(column) is np.ndarray and column.ndim)
        else None
        for column in columns.values()
    }
    return lengths.pop() if len(lengths) == 1 else None


def _depth(value: Any, name: str) -> tuple[int, bool] | None:
    """How many lists lie around a feature's values, and whether a value was there to show it."""
    if type(value) in (str, int, float):
        return 0, True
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
    if not all(issubclass(kind, Mapping) for kind in set(map(type, rows))):
        raise UsageError("A list of rows must hold dicts, with a value for each raw feature.")
    keys = dict.fromkeys(itertools.chain.from_iterable(rows))
    return {key: [row.get(key) for row in rows] for key in keys}
