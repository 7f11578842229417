"""Applies a build's stored transforms: its plan on NumPy, and the rest in TensorFlow."""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from shardmill.graphs.description import (
    FITTED_ROWS,
    FOLD_HASH,
    NO_FOLD,
    GraphDescription,
    GraphFault,
)
from shardmill.graphs.fusing import fused
from shardmill.graphs.inlining import Inliner
from shardmill.graphs.loading import load_graph
from shardmill.graphs.numpy.backend import NumpyBackend
from shardmill.graphs.plan import Plan
from shardmill.graphs.plan_files import load_plan
from shardmill.graphs.slices import Applied, applied_in_parts, joined
from shardmill.graphs.tensorflow_import import tensorflow
from shardmill.graphs.tf.backend import TensorFlowBackend
from shardmill.graphs.values import (
    Tensors,
    column_inputs,
    dtypes_of,
    input_signature,
    to_array,
    to_arrays,
    to_parts,
    to_tensor,
)
from shardmill.records.files import storage
from shardmill.records.files.tables import load_table
from shardmill.schemas.columns.parts import put_together, take_apart
from shardmill.schemas.errors import DataError, listed, quoted
from shardmill.schemas.faults import Fault
from shardmill.schemas.features import Feature

Function = Callable[[Mapping[str, Any]], dict[str, Any]]
# Stacking two columns costs as much as it saves.
_LEAST_FUSED = 3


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
        self._numpy = NumpyBackend(storage.join(directory, "assets"))
        self._functions: dict[tuple[frozenset[str], tuple[str, ...]], Function] = {}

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
            keys += dtypes_of(feature).flat(f"out{at}") if feature.name in computed else []
        return names, inputs, keys

    def function(self, inputs: set[str], keys: list[str]) -> Function:
        """A function from the arrays of these raw features to those of these outputs."""
        with self._lock:
            if (key := (frozenset(inputs), tuple(keys))) not in self._functions:
                self._functions[key] = self._on_arrays(inputs, keys)
        return self._functions[key]

    def on_tensors(self, keys: list[str]) -> tuple[Function, list[Any]]:
        """As `function`, for a graph that is being traced; and what a saved one must keep."""
        tf, backend = tensorflow(), TensorFlowBackend(storage.join(self._directory, "assets"))
        planned, rest = self._divided(keys)
        run, kept = backend.function(self._fused(planned)), [self._loaded] if rest else []

        def traced(flat: Mapping[str, Any]) -> dict[str, Any]:
            results = run({**flat, FOLD_HASH: tf.constant(NO_FOLD)})
            return results | Inliner(self._loaded.exact_fn)(flat, rest) if rest else results

        return traced, [*backend.resources, *kept]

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

    def array(self, key: str, inputs: Iterable[str], table: pa.Table) -> Any:
        """One output, which is made from the raw features `inputs`."""
        return self._call(table, set(inputs), [key])[key]

    def _call(self, table: pa.Table, inputs: set[str], keys: list[str]) -> dict[str, Any]:
        flat: dict[str, Any] = {}
        for at, feature in enumerate(self._description.raw.features):
            if feature.name in inputs:
                parts = take_apart(feature, table[feature.name])
                flat |= to_arrays(feature, parts).flat(f"in{at}")
        if FOLD_HASH in table.schema.names:
            flat[FOLD_HASH], inputs = table[FOLD_HASH].to_numpy(), inputs | {FOLD_HASH}
        return self.function(inputs, keys)(flat)

    @functools.cached_property
    def _plan(self) -> Plan:
        expected = self._description.plan
        return load_plan(self._directory, expected) if expected else Plan((), {})

    @functools.cached_property
    def _loaded(self) -> Any:
        return load_graph(self._directory)

    def _divided(self, keys: list[str]) -> tuple[Plan, list[str]]:
        """The part of the plan that makes some of these outputs, and those that it can't make."""
        planned = self._plan.only([key for key in keys if key in self._plan.outputs])
        return planned, [key for key in keys if key not in planned.outputs]

    def _fused(self, plan: Plan) -> Plan:
        return fused(plan, column_inputs(self._description.raw), _LEAST_FUSED)

    def _on_arrays(self, inputs: set[str], keys: list[str]) -> Function:
        planned, rest = self._divided(keys)
        run = self._numpy.function(self._fused(planned))
        if not rest and self._description.fold_key is None:
            return run
        traced = self._trace(inputs, rest) if rest else None

        def both(flat: Mapping[str, Any]) -> dict[str, Any]:
            results = run({FOLD_HASH: NO_FOLD, **flat})
            if traced:
                taken = traced.structured_input_signature[0][0]
                made = traced({name: to_tensor(flat[name]) for name in taken})
                results |= {key: to_array(tensor) for key, tensor in made.items()}
            return results

        return both

    def _trace(self, inputs: set[str], keys: list[str]) -> Any:
        tf, described = tensorflow(), self._description
        inliner = Inliner(
            self._loaded.held_out_fn if FOLD_HASH in inputs else self._loaded.exact_fn
        )
        signature = input_signature(described.raw, inputs)
        needed = inliner.needs(*keys)
        signature = {name: spec for name, spec in signature.items() if name in needed}
        signature |= {FOLD_HASH: tf.TensorSpec([None], tf.int64)} if FOLD_HASH in inputs else {}
        traced = tf.function(lambda flat: inliner(flat, keys), autograph=False)
        return traced.get_concrete_function(signature)


def is_tensorflow_error(error: Exception) -> bool:
    """Whether one of TensorFlow's operations raised this. Asking doesn't import TensorFlow."""
    return bool(sys.modules.get("tensorflow")) and isinstance(error, tensorflow().errors.OpError)


@contextlib.contextmanager
def failures_explained() -> Iterator[None]:
    """Turns a TensorFlow error into a DataError, around a graph with a user's operations."""
    try:
        yield
    except Exception as error:
        if not is_tensorflow_error(error):
            raise
        message = getattr(error, "message", "")
        lines = [line.strip() for line in message.split("[[")[0].splitlines()]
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
