"""Mixup (Zhang et al., 2018) as a function for the `map` option."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from shardmill.graphs.tensorflow_import import tensorflow
from shardmill.graphs.tensorflow_internals import without_autograph
from shardmill.reader.options import option_error, whole_number
from shardmill.schemas import nests
from shardmill.schemas.errors import DataError, UsageError, quoted, suggestion

_FLOATS = ("float16", "bfloat16", "float32", "float64")
_NO_BATCH = "Mixup works on batches. Give the reader a batch_size."


@without_autograph
class Mixup:
    """Blends each row of a `(features, label)` batch, and its label, with another row of the batch.

    It works on tensors and on NumPy arrays, each with its own framework's random numbers, drawn
    from the seed alone. Weights are left as they are.

    Args:
      alpha: Each row's share is drawn from Beta(alpha, alpha).
      classes: Makes class ids one-hot, of this width, before they are blended. Without it a label
        is blended as the number that it is, which suits regression and 0/1 labels.
      features: The features to blend; by default all, which must then be floats or uint8 pixels.
        Integers come back as float32.
    """

    def __init__(
        self,
        alpha: float = 0.2,
        *,
        classes: int | None = None,
        features: str | Sequence[str] | None = None,
    ) -> None:
        if not (isinstance(alpha, int | float | np.floating) and 0 < alpha < np.inf):
            raise option_error("Mixup's alpha", "a number above 0", alpha)
        self._alpha = float(alpha)
        self._classes = None if classes is None else whole_number("Mixup's classes", classes, 2)
        self._features = [features] if isinstance(features, str) else features

    def __call__(self, element: Any, seed: Any) -> Any:
        if not isinstance(element, tuple) or len(element) not in (2, 3):
            raise UsageError(
                "Mixup needs (features, label) elements. Pass label=... to the reader."
            )
        (inputs, values), (label, targets) = map(_taken_apart, element[:2])
        for name in self._features or ():
            if name not in values:
                hint = suggestion(name, values)
                raise UsageError(f"Mixup: there is no feature {quoted(name)}. {hint}")
        chosen = {name: values[name] for name in self._features or values}
        for name, value in chosen.items():
            _check_blendable(name, value, any_number=self._features is not None)
        for name, value in targets.items():
            _check_blendable(name, value, any_number=True)
        sizes = {value.shape[0] for value in (*chosen.values(), *targets.values())}
        if len(sizes - {None}) > 1:
            raise UsageError(_NO_BATCH)
        engine = _NumPyBlender if isinstance(seed, np.ndarray) else _TensorFlowBlender
        blender = engine(next(iter(targets.values())), self._alpha, seed)
        if self._classes is not None:
            targets = {name: blender.one_hot(ids, self._classes) for name, ids in targets.items()}
        values |= {name: blender.blend(value) for name, value in chosen.items()}
        targets = {name: blender.blend(value) for name, value in targets.items()}
        return nests.pack(inputs, values), nests.pack(label, targets), *element[2:]


def _taken_apart(nest: Any) -> tuple[nests.Node, dict[str, Any]]:
    return nests.describe(nest, lambda item: not isinstance(item, Mapping | tuple | None))


def _dtype(value: Any) -> str:
    return str(value.dtype.name)


def _check_blendable(name: str, value: Any, *, any_number: bool) -> None:
    if not len(value.shape):
        raise UsageError(_NO_BATCH)
    dtype = _dtype(value)
    is_whole = dtype == "bool" or "int" in dtype
    is_dense = not hasattr(value, "values")
    if not is_dense or not (dtype in (*_FLOATS, "uint8") or (any_number and is_whole)):
        raise UsageError(
            f"Mixup can't blend {quoted(name)}, which is {dtype if is_dense else 'not dense'}. "
            "Name the dense numbers to blend with Mixup(features=[...])."
        )


class _NumPyBlender:
    def __init__(self, batch: np.ndarray, alpha: float, seed: np.ndarray) -> None:
        random = np.random.default_rng(seed)
        self._shares = random.beta(alpha, alpha, len(batch))
        self._partners = random.permutation(len(batch))

    def one_hot(self, ids: np.ndarray, classes: int) -> np.ndarray:
        hot = ids[..., None] == np.arange(classes)
        if not hot.any(axis=-1).all():
            raise DataError(_bad_class_message(classes))
        return hot

    def blend(self, value: np.ndarray) -> np.ndarray:
        value = value if _dtype(value) in _FLOATS else value.astype(np.float32)
        shares = self._shares.astype(value.dtype).reshape(-1, *[1] * (value.ndim - 1))
        return (shares * value + (1 - shares) * value[self._partners]).astype(value.dtype)


class _TensorFlowBlender:
    def __init__(self, batch: Any, alpha: float, seed: Any) -> None:
        tf = self._tf = tensorflow()
        rows = tf.shape(batch)[0]
        seeds = tf.random.split(seed, 2)
        draws = tf.random.stateless_gamma([2, rows], seeds[0], alpha, dtype=tf.float64)
        self._shares = tf.math.divide_no_nan(draws[0], draws[0] + draws[1])
        self._partners = tf.argsort(tf.random.stateless_uniform([rows], seeds[1]), stable=True)

    def one_hot(self, ids: Any, classes: int) -> Any:
        tf = self._tf
        hot = tf.cast(ids, tf.float64)[..., None] == np.arange(classes, dtype=np.float64)
        known = tf.reduce_all(tf.reduce_any(hot, axis=-1))
        with tf.control_dependencies([tf.debugging.Assert(known, [_bad_class_message(classes)])]):
            return tf.identity(hot)

    def blend(self, value: Any) -> Any:
        tf = self._tf
        value = value if _dtype(value) in _FLOATS else tf.cast(value, tf.float32)
        shares = tf.reshape(tf.cast(self._shares, value.dtype), [-1, *[1] * (len(value.shape) - 1)])
        blended = shares * value + (1 - shares) * tf.gather(value, self._partners)
        return tf.ensure_shape(blended, value.shape)


def _bad_class_message(classes: int) -> str:
    return f"Mixup: a label is not a class id from 0 to {classes - 1}. Raise `classes`, or omit it."
