"""Cuts a feature's batch into the entries that a user's step sees, and puts its results back.

An entry is a single value, or a tensor of the feature's last fixed dimensions.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from shardmill.graphs.tensorflow_import import tensorflow
from shardmill.graphs.tf.lists import offsets_from
from shardmill.graphs.values import Tensor, Tensors
from shardmill.schemas.columns.parts import Parts
from shardmill.schemas.dtypes import DType
from shardmill.schemas.features import Feature
from shardmill.transforms.step import StepError, retyped


@dataclass(frozen=True)
class Entries:
    """How `feature` is cut into entries: its first `depth` dimensions are flattened into one."""

    feature: Feature
    depth: int

    @staticmethod
    def of(feature: Feature) -> "Entries":
        varying = [at + 1 for at, dim in enumerate(feature.shape) if not dim]
        if feature.kind == "ragged":  # Nothing inside an entry may be missing.
            varying += [1, *feature.nullable]
        return Entries(
            feature, feature.rank if feature.kind == "sparse" else max(varying, default=0)
        )

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(dim or 0 for dim in self.feature.shape[self.depth :])

    def result(self, dtype: DType, shape: tuple[int, ...]) -> Feature:
        """The feature whose entries have this dtype and shape."""
        feature = self.feature
        if feature.kind == "sparse" and shape:
            raise StepError(f"can't add dimensions to {feature.describe()}. Return single values.")
        is_even = feature.kind == "ragged" and self.depth not in feature.nullable
        return replace(
            retyped(feature, dtype),
            shape=(*feature.shape[: self.depth], *shape),
            inner_dims=(feature.inner_dims if shape == self.shape else len(shape)) * is_even,
            stored_shape=feature.stored_shape if shape == self.shape else None,
        )

    def array(self, parts: Parts) -> np.ndarray:
        """The entries that aren't missing, in an array that the user may change."""
        values, there = parts.values, parts.present
        if self.feature.dtype.is_text:
            values = values.to_numpy(zero_copy_only=False)
        return np.array(values if there is None else values[there]).reshape(-1, *self.shape)

    def tensor(self, batch: Tensors) -> Tensor:
        """The entries that aren't missing, as a tensor of shape `[n, *shape]`."""
        tf, values = tensorflow(), batch.values
        if batch.present is not None:
            values = tf.gather(values, tf.where(batch.present)[:, 0])
        return tf.reshape(values, [-1, *self.shape])

    def replaced(self, batch: Tensors, results: Tensor, shape: tuple[int, ...]) -> Tensors:
        """The batch with its entries replaced by `results`, each of which has `shape`."""
        tf, feature, depth = tensorflow(), self.feature, self.depth
        values, size = tf.reshape(results, [-1]), math.prod(shape)
        if depth and feature.kind != "ragged":
            offsets, shapes = batch.offsets[0] // math.prod(self.shape) * size, batch.shapes
            if shapes is not None and feature.kind == "dense":
                there = tf.cast(batch.is_valid(0), tf.int64)[:, None]
                tail = there * tf.constant([shape], tf.int64, [1, len(shape)])
                shapes = tf.concat([shapes[:, :depth], tail], 1)
            return replace(batch, values=values, offsets=(offsets,), shapes=shapes)
        there = batch.is_valid(depth)
        inner: list[Tensor] = []
        if not shape and depth in batch.valid:  # A missing single value has a placeholder.
            places = offsets_from(there)[1:] * tf.cast(there, tf.int64)
            values = tf.gather(tf.concat([tf.zeros([1], values.dtype), values], 0), places)
        for dim in shape if feature.kind == "ragged" or not shape else (size,):
            inner.append(tf.range(inner[-1][-1] + 1) * dim if inner else offsets_from(there) * dim)
        return replace(batch, values=values, offsets=(*batch.offsets[:depth], *inner))
