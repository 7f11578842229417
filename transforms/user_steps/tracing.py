"""Traces a user's `apply` as a graph, which builds and serving then both run."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from shardmill.graphs.tensorflow_import import tensorflow
from shardmill.graphs.values import Tensor, tf_dtype
from shardmill.schemas.dtypes import BYTES, FLOAT64, STRING, DType, from_numpy
from shardmill.schemas.errors import UsageError
from shardmill.transforms.python_ops import refuse_python_calls
from shardmill.transforms.step import StepError, as_float64
from shardmill.transforms.user_steps.base import Summary
from shardmill.transforms.user_steps.entries import Entries
from shardmill.transforms.user_steps.instance import StepInstance

_RANDOM = ("Random", "TruncatedNormal", "Multinomial")


@dataclass(frozen=True)
class Traced:
    """A traced `apply`: `function` maps each entry to a result of `dtype` and `shape`."""

    function: Callable[[Tensor], Tensor]
    dtype: DType
    shape: tuple[int, ...]


class _Unrounded(np.ndarray):
    """A summary's array that raises where TensorFlow would silently round it to integers."""

    def __tf_tensor__(self, dtype: Any = None, name: str | None = None) -> Tensor:
        tf, plain = tensorflow(), np.asarray(self)
        if dtype is not None and self.dtype.kind == "f" and tf.as_dtype(dtype).is_integer:
            # TensorFlow would catch a TypeError, and try other ways.
            raise RuntimeError("fractions from the summary meet integers. Use tf.cast on those")
        return tf.convert_to_tensor(plain, dtype, name=name)


def trace(instance: StepInstance, entries: Entries, summary: Summary | None) -> Traced:
    """Traces a user's `apply` for these entries and this summary.

    Raises StepError for a result that can't be stored, or a graph that can't be served.
    """
    tf, given = tensorflow(), entries.feature.dtype
    summary = summary and {name: array.view(_Unrounded) for name, array in summary.items()}

    def apply(values: Tensor) -> Tensor:
        with instance.blamed():
            result = instance.step.apply(values, summary)
        if not isinstance(result, tf.Tensor):
            raise StepError(f"must return a dense tensor, but returns {type(result).__name__}.")
        return result

    def graph_for(dtype: DType) -> Any:
        spec = tf.TensorSpec([None, *entries.shape], tf_dtype(dtype))
        return tf.function(apply, autograph=False).get_concrete_function(spec)

    graph, is_wide = _graph_in_best_dtype(graph_for, given)
    _check_graph(graph, instance)
    result = graph.structured_outputs
    if not result.shape.rank or result.shape[0] is not None or not all(result.shape[1:]):
        raise StepError(
            f"returns the shape {result.shape} for {graph.inputs[0].shape}. It must keep the first "
            "dimension, and the others must be fixed; `tf.ensure_shape` can fix them."
        )

    def function(values: Tensor) -> Tensor:
        values = as_float64(values, given) if is_wide else values
        try:
            results = graph(values)
        except tf.errors.OpError:
            apply(values)  # Outside a graph, the error has the user's line.
            raise
        if tf.executing_eagerly() and len(results) != len(values):
            raise StepError(f"gave {len(results):,} results for {len(values):,} values.")
        return results

    dtype = BYTES if given == BYTES else STRING
    if result.dtype != tf.string:
        is_plain = result.dtype.is_numpy_compatible and not result.dtype.is_quantized
        if not (found := is_plain and from_numpy(np.dtype(result.dtype.as_numpy_dtype))):
            raise StepError(f"returns {result.dtype.name}, which no feature can hold.")
        dtype = found
    return Traced(function, dtype, tuple(result.shape[1:]))


def _graph_in_best_dtype(graph_for: Callable[[DType], Any], dtype: DType) -> tuple[Any, bool]:
    """The step's graph, and whether it takes float64 in place of the feature's dtype.

    Decimals always come as float64. Whole numbers do if the step mixes them with fractions.
    TensorFlow raises for such a mix, except that it silently rounds down plain NumPy floats. So the
    step is traced in both dtypes, and the two graphs' constants are compared.
    """
    if dtype.is_text or dtype.family in ("float", "complex"):
        return graph_for(dtype), False
    if dtype.family == "decimal":
        return graph_for(FLOAT64), True
    try:
        wide = graph_for(FLOAT64)
    except UsageError:
        return graph_for(dtype), False
    try:
        whole = graph_for(dtype)
    except UsageError:
        return wide, True
    exact, rounded = _constants(wide), _constants(whole)
    is_rounded = any(
        rounded[name].dtype.kind in "iub" and not np.array_equal(rounded[name], exact[name])
        for name in rounded.keys() & exact.keys()
        if exact[name].dtype.kind == "f"
    )
    return (wide, True) if is_rounded else (whole, False)


def _constants(function: Any) -> dict[str, np.ndarray]:
    constants = (op for op in function.graph.get_operations() if op.type == "Const")
    return {op.name: np.asarray(tensorflow().get_static_value(op.outputs[0])) for op in constants}


def _check_graph(function: Any, instance: StepInstance) -> None:
    tf, code = tensorflow(), getattr(instance.step.apply, "__code__", None)
    refuse_python_calls(function.graph, code and code.co_filename, "step")
    if any(tensor.dtype == tf.resource for tensor in function.captured_inputs):
        raise StepError(
            "uses a variable or a lookup table, which can't be saved with it. Use constants, or "
            "a `preprocessing_fn`."
        )
    if any(operation.type.startswith(_RANDOM) for operation in function.graph.get_operations()):
        raise StepError(
            "draws random numbers, so serving would differ from the stored rows. Do that in the "
            "`map` option of `load`."
        )
