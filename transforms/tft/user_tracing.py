"""Wraps a user's `preprocessing_fn` for tensorflow-transform, and records what it returns."""

import contextlib
import random
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from shardmill.graphs.tensorflow_import import tensorflow
from shardmill.schemas.dtypes import BYTES, STRING, DType, from_numpy
from shardmill.schemas.errors import UsageError, quoted, suggestion
from shardmill.schemas.features import Feature, RowSchema
from shardmill.transforms.python_ops import refuse_python_calls
from shardmill.transforms.tft import tft_view


class Untouchable:
    """Stands for a complex feature, which the function can return but not compute with."""


class _Inputs(dict[str, Any]):
    def __missing__(self, name: str) -> Any:
        raise KeyError(f"there is no feature {quoted(name)}. {suggestion(name, self)}")


@contextlib.contextmanager
def _seeded() -> Iterator[None]:
    """Makes each trace draw the same random weights. Random operations in the graph stay free."""
    tf = tensorflow()
    random.seed(0)
    np.random.seed(0)
    with tf.init_scope():
        tf.random.set_seed(0)
    try:
        yield
    finally:
        with tf.init_scope():
            tf.random.set_seed(None)


class Adapter:
    """Calls a user's function while it is traced, and checks and records what it returns.

    `wide` names the inputs that the function sees as float64.

    Attributes:
      outputs: The features that the function returns, once it has been traced.
      passed: For each output that is an input returned untouched, that input's name.
    """

    def __init__(self, user: Callable[..., Any], schema: RowSchema, wide: tuple[str, ...]) -> None:
        self._user, self._schema, self.wide = user, schema, wide
        self.outputs: list[Feature] = []
        self.passed: dict[str, str] = {}

    @property
    def specs(self) -> dict[str, Any]:
        return {
            feature.name: tft_view.view_spec(feature, is_wide=feature.name in self.wide)
            for feature in self._schema.features
            if tft_view.has_view(feature)
        }

    def function(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """The function to trace. It returns only the outputs that the user's function computes.

        Inputs that are returned untouched are recorded in `passed`, and bypass the graph.
        """
        seen = {name: inputs.get(name, Untouchable()) for name in self._schema.names}
        with _seeded():
            results = self._user(_Inputs(seen))
        if not self.outputs:
            path = getattr(getattr(self._user, "__code__", None), "co_filename", None)
            refuse_python_calls(
                tensorflow().compat.v1.get_default_graph(), path, "preprocessing_fn"
            )
        if (
            not isinstance(results, Mapping)
            or not results
            or not all(isinstance(k, str) for k in results)
        ):
            raise UsageError(
                f"The preprocessing_fn returned {quoted(results)}. "
                "Return a dict from feature names to tensors."
            )
        features, passed, outputs = [], {}, {}
        for name, value in results.items():
            if source := next((key for key, given in seen.items() if given is value), None):
                features.append(replace(self._schema[source], name=name))
                passed[name] = source
            else:
                features.append(self._feature(name, value, seen))
                outputs[name] = value
        if not self.outputs:
            self.outputs, self.passed = features, passed
        return outputs

    def _feature(self, name: str, value: Any, seen: Mapping[str, Any]) -> Feature:
        """The feature that describes one computed output. `seen` has the function's inputs."""
        tf = tensorflow()
        is_tensor = isinstance(value, tf.Tensor | tf.SparseTensor | tf.RaggedTensor)
        if not is_tensor or not value.shape.rank:
            raise UsageError(
                f"The preprocessing_fn's output {quoted(name)} is {quoted(value)}. Each output "
                "must be a tensor of known rank whose first dimension is the batch."
            )
        feature = Feature(name, self._dtype(name, value), shape=tuple(value.shape.as_list()[1:]))
        if isinstance(value, tf.RaggedTensor):
            return replace(feature, kind="ragged", inner_dims=feature.rank - value.ragged_rank)
        if isinstance(value, tf.Tensor):
            if not feature.is_static:
                raise UsageError(
                    f"The preprocessing_fn's output {quoted(name)} has the shape {value.shape}, "
                    "which would depend on the batch. Fix it with `tf.ensure_shape`, or return a "
                    "ragged tensor."
                )
            return feature
        indices = _origin(value.indices)
        for source, given in seen.items():
            if isinstance(given, tf.SparseTensor) and _origin(given.indices) is indices:
                like = self._schema[source]
                if tft_view.form_of(like) == "varlen" and like.is_scalar:
                    return replace(feature, shape=(), nullable=(0,))
                if like.kind == "sparse":
                    return replace(feature, kind="sparse", shape=like.shape)
        # tensorflow-transform takes a sparse matrix of unknown width for lists.
        return feature if feature.shape == (None,) else replace(feature, kind="sparse")

    def _dtype(self, name: str, value: Any) -> DType:
        if value.dtype == tensorflow().string:
            has_bytes = any(feature.dtype == BYTES for feature in self._schema.features)
            return BYTES if has_bytes else STRING
        dtype = from_numpy(np.dtype(value.dtype.as_numpy_dtype))
        if dtype is None or dtype.family == "complex":
            raise UsageError(
                f"The preprocessing_fn's output {quoted(name)} is {value.dtype.name}, which "
                "tensorflow-transform can't carry. Return real numbers or strings."
            )
        return dtype


def _origin(tensor: Any) -> Any:
    """The tensor that a chain of Identity operations starts from."""
    while tensor.op.type == "Identity":
        tensor = tensor.op.inputs[0]
    return tensor
