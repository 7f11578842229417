"""Calls a Keras 3 model inside a graph that is to be saved."""

from collections.abc import Iterable, Mapping
from typing import Any

from shardmill.graphs.tensorflow_import import tensorflow
from shardmill.graphs.values import Tensor
from shardmill.schemas import nests
from shardmill.schemas.errors import UsageError, listed


def check_model(model: Any) -> None:
    import keras

    if not isinstance(model, keras.Layer):
        raise UsageError(
            f"export takes a Keras 3 model, not a {type(model).__module__}.{type(model).__name__}."
        )
    if (backend := keras.backend.backend()) != "tensorflow":
        raise UsageError(
            f"export needs Keras to run on TensorFlow, but it runs on {backend}. Save the model as "
            "a .keras file, and load and export that with KERAS_BACKEND=tensorflow."
        )
    if not model.built:
        raise UsageError("export: the model has no weights yet. Train it, or load its weights.")


def model_inputs(model: Any, element: Any) -> Any:
    """What to call the model with: the members that its inputs name, or else the element."""
    declared = getattr(model, "inputs", None)
    if not declared or not isinstance(element, Mapping):
        return element
    structure = getattr(model, "input", None)
    if isinstance(structure, Mapping):
        return dict(zip(structure, _members(element, list(structure)), strict=True))
    names = [tensor.name for tensor in declared]
    leaves = tensorflow().nest.flatten(element)
    if len(names) == len(leaves) == 1:
        return leaves[0]
    members = _members(element, names)
    return members if len(members) > 1 else members[0]


def _members(element: Mapping[str, Any], names: list[str]) -> list[Any]:
    if lacking := [name for name in names if name not in element]:
        raise UsageError(
            f"export: the model takes {listed(lacking)}, but the dataset gives {listed(element)}.\n"
            "Name the model's inputs after features, or give `export` the `features`, `masks` and "
            "`map` that `load` had."
        )
    return [element[name] for name in names]


def named_outputs(outputs: Any) -> dict[str, Tensor]:
    """Names a model's outputs. A dict keeps its keys, and others are `output_0` and so on."""
    tf = tensorflow()
    if not isinstance(outputs, Mapping):
        outputs = {f"output_{at}": value for at, value in enumerate(tf.nest.flatten(outputs))}
    named = nests.describe(outputs, lambda item: not isinstance(item, Mapping | tuple))[1]
    if odd := [name for name, value in named.items() if not isinstance(value, tf.Tensor)]:
        raise UsageError(
            f"export: the model's outputs {listed(odd)} are not plain tensors, which a signature "
            "needs. Make ragged and sparse ones dense."
        )
    return named


def resources_of(model: Any, functions: Iterable[Any]) -> list[Any]:
    """The variables that the functions read, and the model's lookup tables; no optimizer state."""
    tf = tensorflow()
    variables = {id(v): v for function in functions for v in function.variables}
    parts = () if model is None else tf.train.TrackableView(model).descendants()
    kinds = (tf.saved_model.experimental.TrackableResource, tf.saved_model.Asset)
    return [*variables.values(), *(part for part in parts if isinstance(part, kinds))]
