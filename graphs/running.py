"""Applies a build's stored transform graph to Arrow batches."""

import contextlib
import functools
import threading
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from shardmill.graphs.description import FITTED_ROWS, FOLD_HASH, GraphDescription, GraphFault
from shardmill.graphs.inlining import Inliner
from shardmill.graphs.loading import load_graph
from shardmill.graphs.slices import Applied, applied_in_parts, joined
from shardmill.graphs.tensorflow_import import tensorflow
from shardmill.graphs.values import Tensors, input_signature, specs_of, to_parts, to_tensors
from shardmill.records.files import storage
from shardmill.records.files.tables import load_table
from shardmill.schemas.columns.parts import put_together, take_apart
from shardmill.schemas.errors import DataError, listed, quoted
from shardmill.schemas.faults import Fault
from shardmill.schemas.features import Feature


class StoredGraph:
    """A build's saved transforms, loaded on first use. It is thread-safe.

    With `only`, it makes no other outputs, and checks nothing for their sake.
    """

    def __init__(
        self, directory: str, description: GraphDescription, only: Collection[str] | None = None
    ) -> None:
        self._only = only
        self._directory = directory
        self._description = description
        self._lock = threading.Lock()
        self._loaded: Any = None
        self._functions: dict[tuple[frozenset[str], tuple[str, ...]], Any] = {}

    @functools.cached_property
    def fitted_rows(self) -> np.ndarray | None:
        """The sorted fold hashes of the rows that it was fitted on; None if they were too many."""
        path = storage.join(self._directory, FITTED_ROWS)
        return load_table(path).column(0).to_numpy() if storage.is_file(path) else None

    def apply(self, table: pa.Table) -> tuple[pa.Table, list[Fault]]:
        """Every output that the table has the raw features for, and the rows that steps refuse."""
        return joined(self.apply_in_parts(table))

    def apply_in_parts(self, table: pa.Table) -> Iterator[Applied]:
        """As `apply`, but yields the results a range of rows at a time, to bound memory."""
        described = self._description
        if not described.needs:
            yield self._apply(table)
            return
        made = [feature for feature in described.output.features if feature.name in described.needs]
        with failures_explained():
            yield from applied_in_parts(
                self._apply, table, described.slice_rows, described.images, made
            )

    def call_for(self, given: set[str]) -> tuple[list[str], set[str], list[str]]:
        """Plans a call of the graph on the `given` raw features.

        Returns the names of the outputs that can be made, and the `inputs` and `keys` to pass to
        `function` for them.
        """
        described, only = self._description, self._only
        names = [name for name in described.available(given) if only is None or name in only]
        computed = [name for name in names if name in described.needs]
        faults = {
            f"fault{at}": fault
            for at, fault in enumerate(described.faults)
            if fault.sources <= given and (only is None or set(fault.outputs) & set(names))
        }
        inputs = {source for name in computed for source in described.needs[name]}
        inputs, keys = inputs.union(*(fault.sources for fault in faults.values())), list(faults)
        for at, feature in enumerate(described.output.features):
            keys += specs_of(feature).flat(f"out{at}") if feature.name in computed else []
        return names, inputs, keys

    def function(self, inputs: set[str], keys: list[str]) -> Any:
        """The part of `exact_fn` that makes these outputs from these raw features."""
        with self._lock:
            if (key := (frozenset(inputs), tuple(keys))) not in self._functions:
                self._functions[key] = self._trace(inputs, keys)
        return self._functions[key]

    def _apply(self, table: pa.Table) -> tuple[pa.Table, list[Fault]]:
        described = self._description
        names, inputs, keys = self.call_for(set(table.column_names))
        computed = [name for name in names if name in described.needs]
        results = self._call(table, inputs, keys) if computed else {}
        columns = {
            name: table[described.passed[name]] for name in names if name in described.passed
        }
        for at, feature in enumerate(described.output.features):
            if feature.name in computed:
                parts = to_parts(feature, Tensors.from_flat(results, f"out{at}", feature))
                if parts.rows != table.num_rows:
                    raise DataError(
                        f"The preprocessing_fn gave {parts.rows:,} rows of {quoted(feature.name)} "
                        f"for {table.num_rows:,} rows of input. Return one value for each row."
                    )
                columns[feature.name] = put_together(feature, parts)
        faults = [
            found
            for at, fault in enumerate(described.faults)
            if f"fault{at}" in results
            for found in faults_of(fault, results[f"fault{at}"], described.raw[fault.source], table)
        ]
        return pa.table({name: columns[name] for name in names}), faults

    def tensor(self, key: str, inputs: Iterable[str], table: pa.Table) -> Any:
        """One output of `exact_fn`, which is made from the raw features `inputs`."""
        return self._call(table, set(inputs), [key])[key]

    def _call(self, table: pa.Table, inputs: set[str], keys: list[str]) -> dict[str, Any]:
        flat: dict[str, Any] = {}
        for at, feature in enumerate(self._description.raw.features):
            if feature.name in inputs:
                parts = take_apart(feature, table[feature.name])
                flat |= to_tensors(feature, parts).flat(f"in{at}")
        if FOLD_HASH in table.schema.names:
            flat[FOLD_HASH], inputs = table[FOLD_HASH].to_numpy(), inputs | {FOLD_HASH}
        results: dict[str, Any] = self.function(inputs, keys)(flat)
        return results

    def _trace(self, inputs: set[str], keys: list[str]) -> Any:
        tf, described = tensorflow(), self._description
        self._loaded = self._loaded or load_graph(self._directory)
        inliner = Inliner(
            self._loaded.held_out_fn if FOLD_HASH in inputs else self._loaded.exact_fn
        )
        signature = input_signature(described.raw, inputs)
        signature |= {FOLD_HASH: tf.TensorSpec([None], tf.int64)} if FOLD_HASH in inputs else {}
        traced = tf.function(lambda flat: inliner(flat, keys), autograph=False)
        return traced.get_concrete_function(signature)


@contextlib.contextmanager
def failures_explained() -> Iterator[None]:
    """Turns a TensorFlow error into a DataError, around a graph with a user's operations."""
    try:
        yield
    except tensorflow().errors.OpError as error:
        lines = [line.strip() for line in error.message.split("[[")[0].splitlines()]
        reason = next((line for line in reversed(lines) if line), type(error).__name__)
        raise DataError(
            f"Your step or preprocessing_fn failed on some rows: {reason}\n"
            "Make it handle such values, or clean them with `missing` or `transforms`."
        ) from None


def faults_of(fault: GraphFault, rows: Any, source: Feature, table: pa.Table) -> Iterable[Fault]:
    """A fault for each row that is true in `rows`, showing the raw value."""
    wrong = np.flatnonzero(rows)
    shown = ["a value in it"] * len(wrong)
    if fault.others:
        shown = [f"a value made from it and {listed(fault.others)}"] * len(wrong)
    elif source.is_scalar and len(wrong):
        parts = take_apart(source, table[source.name].take(wrong))
        values = zip(source.dtype.to_natural(parts.values), parts.is_valid(0), strict=True)
        shown = [
            _shown(value) if there else "the value put in for a missing one"
            for value, there in values
        ]
    for row, value in zip(wrong.tolist(), shown, strict=True):
        yield Fault(row, source.name, f"{value} {fault.reason}", fault.fix)


def _shown(value: Any) -> str:
    """A value for a message. Long or binary content, such as an image file, is left out."""
    is_opaque = isinstance(value, bytes) and not (0 < len(value) <= 80 and value.isascii())
    return "the content" if is_opaque else quoted(value)
