"""A batch of one feature inside a transform graph, and its conversion to and from Arrow."""

from collections.abc import Container, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa

from shardmill.graphs.lists import offsets_from
from shardmill.graphs.tensorflow_import import tensorflow
from shardmill.schemas.columns.parts import Parts, offsets_of, text_array, text_buffers
from shardmill.schemas.dtypes import DType, Values
from shardmill.schemas.features import Feature, RowSchema

Tensor = Any
# Longer strings are converted one by one, since their offsets would overflow `tf.strings.substr`.
_MAX_JOINED_BYTES = 1 << 30


@dataclass(frozen=True)
class Tensors:
    """A batch of one feature as flat tensors, with the same fields as `Parts`.

    Attributes:
      valid: A mask for each of the feature's nullable levels, even if nothing is missing.
      faults: For each (reason, fix) that a step may report, a mask of the rows that it applies to.
    """

    values: Tensor
    offsets: tuple[Tensor, ...] = ()
    valid: dict[int, Tensor] = field(default_factory=dict)
    shapes: Tensor | None = None
    indices: Tensor | None = None
    faults: dict[tuple[str, str], Tensor] = field(default_factory=dict)

    @property
    def rows(self) -> Tensor:
        tf = tensorflow()
        return (
            tf.size(self.offsets[0], tf.int64) - 1
            if self.offsets
            else tf.size(self.values, tf.int64)
        )

    @property
    def present(self) -> Tensor | None:
        """A mask of the `values` that are not missing, or None if none can be missing."""
        return self.valid.get(len(self.offsets))

    @property
    def row_offsets(self) -> Tensor:
        """Where each row starts among `values`."""
        tf = tensorflow()
        starts = self.offsets[0] if self.offsets else tf.range(self.rows + 1)
        for offsets in self.offsets[1:]:
            starts = tf.gather(offsets, starts)
        return starts

    def is_valid(self, level: int) -> Tensor:
        """A mask of a level's entries that are not missing."""
        if level in self.valid:
            return self.valid[level]
        tf = tensorflow()
        is_lists = level < len(self.offsets)
        entries = tf.size(self.offsets[level]) - 1 if is_lists else tf.size(self.values)
        return tf.ones([entries], tf.bool)

    def without_missing_values(self) -> "Tensors":
        """The lists with their missing single values left out."""
        if self.present is None:
            return self
        tf = tensorflow()
        offsets = (*self.offsets[:-1], tf.gather(offsets_from(self.present), self.offsets[-1]))
        values = tf.gather(self.values, tf.where(self.present)[:, 0])
        return replace(self.filled(values), offsets=offsets)

    def filled(self, values: Tensor) -> "Tensors":
        """A copy with these `values`, none of which is missing."""
        valid = {level: mask for level, mask in self.valid.items() if level != len(self.offsets)}
        return replace(self, values=values, valid=valid)

    def rows_with(self, marked: Tensor) -> Tensor:
        """A mask of the rows that hold a `marked` value. Missing values don't count."""
        marked = marked if self.present is None else marked & self.present
        if not self.offsets:
            return marked
        before = tensorflow().gather(offsets_from(marked), self.row_offsets)
        return before[1:] > before[:-1]

    def refusing(self, wrong: Tensor, reason: str, fix: str) -> "Tensors":
        """A copy with a fault for each row that holds a `wrong` value that isn't missing."""
        wrong = self.rows_with(wrong)
        if (reason, fix) in self.faults:
            wrong |= self.faults[reason, fix]
        return replace(self, faults=self.faults | {(reason, fix): wrong})

    def flat(self, prefix: str) -> dict[str, Tensor]:
        """The tensors by name, as the stored graph's `exact_fn` takes and returns them."""
        named = {"values": self.values, "shapes": self.shapes, "indices": self.indices}
        named |= {f"offsets_{level}": offsets for level, offsets in enumerate(self.offsets)}
        named |= {f"valid_{level}": valid for level, valid in self.valid.items()}
        return {f"{prefix}_{name}": tensor for name, tensor in named.items() if tensor is not None}

    @staticmethod
    def from_flat(flat: Mapping[str, Tensor], prefix: str, feature: Feature) -> "Tensors":
        return Tensors(
            flat[f"{prefix}_values"],
            tuple(flat[f"{prefix}_offsets_{level}"] for level in range(list_levels(feature))),
            {level: flat[f"{prefix}_valid_{level}"] for level in feature.nullable},
            flat.get(f"{prefix}_shapes"),
            flat.get(f"{prefix}_indices"),
        )


def list_levels(feature: Feature) -> int:
    """How many levels of offsets a feature's `Tensors` have."""
    return feature.rank if feature.kind == "ragged" else int(not feature.is_scalar)


def tf_dtype(dtype: DType) -> Any:
    tf = tensorflow()
    return tf.string if dtype.is_text else tf.as_dtype(dtype.numpy)


def specs_of(feature: Feature) -> Tensors:
    """The `Tensors` of a feature, with a TensorSpec in the place of each tensor."""
    tf = tensorflow()
    table = tf.TensorSpec([None, feature.rank], tf.int64)
    return Tensors(
        tf.TensorSpec([None], tf_dtype(feature.dtype)),
        (tf.TensorSpec([None], tf.int64),) * list_levels(feature),
        {level: tf.TensorSpec([None], tf.bool) for level in feature.nullable},
        table if feature.has_shapes else None,
        table if feature.kind == "sparse" else None,
    )


def input_signature(raw: RowSchema, names: Container[str]) -> dict[str, Any]:
    """The specs of the inputs of the stored graph's `exact_fn`, for the named raw features."""
    signature: dict[str, Any] = {}
    for at, feature in enumerate(raw.features):
        if feature.name in names:
            signature |= specs_of(feature).flat(f"in{at}")
    return signature


def to_tensors(feature: Feature, parts: Parts) -> Tensors:
    constant = tensorflow().constant
    return Tensors(
        to_tensor(parts.values, feature.dtype),
        tuple(constant(offsets) for offsets in parts.offsets),
        {level: constant(parts.is_valid(level)) for level in feature.nullable},
        None if parts.shapes is None else constant(parts.shapes),
        None if parts.indices is None else constant(parts.indices),
    )


def to_parts(feature: Feature, tensors: Tensors) -> Parts:
    masks = {level: mask.numpy() for level, mask in tensors.valid.items()}
    return Parts(
        to_text(tensors.values, feature.dtype) if feature.dtype.is_text else tensors.values.numpy(),
        [offsets.numpy() for offsets in tensors.offsets],
        {level: mask for level, mask in masks.items() if not mask.all()},
        None if tensors.shapes is None else tensors.shapes.numpy(),
        None if tensors.indices is None else tensors.indices.numpy(),
    )


def to_tensor(values: Values, dtype: DType) -> Tensor:
    """Converts flat values to a tensor.

    Text is passed as one buffer that TensorFlow cuts up, to avoid a Python object for each value.
    """
    tf = tensorflow()
    if not dtype.is_text:
        return tf.constant(values)
    offsets, data = text_buffers(values)
    if not 0 < len(data) < _MAX_JOINED_BYTES:
        return tf.constant(values.view(pa.large_binary()).to_pylist(), tf.string)
    # `substr` refuses a position at the very end, where an empty last string starts.
    return tf.strings.substr(data.tobytes() + b" ", offsets[:-1], np.diff(offsets))


def to_text(tensor: Tensor, dtype: DType) -> pa.Array:
    strings = tensorflow().strings
    offsets = offsets_of(strings.length(tensor).numpy())
    return text_array(offsets, strings.reduce_join(tensor).numpy(), dtype.physical)
