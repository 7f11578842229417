"""A batch of one feature inside the transforms, and its conversion to and from Arrow."""

from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, field, replace
from types import SimpleNamespace
from typing import Any

import numpy as np
import pyarrow as pa

from shardmill.graphs.plan import Value, held_as
from shardmill.graphs.tensorflow_import import tensorflow
from shardmill.graphs.tf import arrays, lists
from shardmill.schemas.columns.parts import Parts, offsets_of, text_array, text_buffers
from shardmill.schemas.dtypes import BOOL, BYTES, INT64, DType, Values
from shardmill.schemas.features import Feature, RowSchema

Tensor = Any
# Longer strings are converted one by one, since their offsets would overflow `tf.strings.substr`.
_MAX_JOINED_BYTES = 1 << 30
_ON_TENSORS = SimpleNamespace(**vars(arrays) | vars(lists))


@dataclass(frozen=True)
class Tensors:
    """A batch of one feature as flat tensors, with the same fields as `Parts`.

    The tensors are a plan's values, or TensorFlow's. A batch of NumPy arrays is only passed around.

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
        g = self._operations
        return g.size(self.offsets[0]) - 1 if self.offsets else g.size(self.values)

    @property
    def present(self) -> Tensor | None:
        """A mask of the `values` that are not missing, or None if none can be missing."""
        return self.valid.get(len(self.offsets))

    @property
    def row_offsets(self) -> Tensor:
        """Where each row starts among `values`."""
        g = self._operations
        starts = self.offsets[0] if self.offsets else g.arange(self.rows + 1)
        for offsets in self.offsets[1:]:
            starts = g.gather(offsets, starts)
        return starts

    def is_valid(self, level: int) -> Tensor:
        """A mask of a level's entries that are not missing."""
        if level in self.valid:
            return self.valid[level]
        g = self._operations
        is_lists = level < len(self.offsets)
        entries = g.size(self.offsets[level]) - 1 if is_lists else g.size(self.values)
        return g.tile(np.ones(1, bool), entries)

    def without_missing_values(self) -> "Tensors":
        """The lists with their missing single values left out."""
        if self.present is None:
            return self
        g = self._operations
        offsets = (*self.offsets[:-1], g.gather(g.offsets_from(self.present), self.offsets[-1]))
        values = g.gather(self.values, g.nonzero(self.present))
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
        g = self._operations
        before = g.gather(g.offsets_from(marked), self.row_offsets)
        return before[1:] > before[:-1]

    def refusing(self, wrong: Tensor, reason: str, fix: str) -> "Tensors":
        """A copy with a fault for each row that holds a `wrong` value that isn't missing."""
        return self.refusing_rows(self.rows_with(wrong), reason, fix)

    def refusing_rows(self, wrong: Tensor, reason: str, fix: str) -> "Tensors":
        if (reason, fix) in self.faults:
            wrong |= self.faults[reason, fix]
        return replace(self, faults=self.faults | {(reason, fix): wrong})

    def map(self, function: Callable[[Any], Any]) -> "Tensors":
        """A copy with `function` applied to each tensor, and no faults."""
        return Tensors(
            function(self.values),
            tuple(map(function, self.offsets)),
            {level: function(mask) for level, mask in self.valid.items()},
            None if self.shapes is None else function(self.shapes),
            None if self.indices is None else function(self.indices),
        )

    def flat(self, prefix: str) -> dict[str, Tensor]:
        """The tensors by name, as a plan or a stored graph takes and returns them."""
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

    @property
    def _operations(self) -> Any:
        return self.values.builder if isinstance(self.values, Value) else _ON_TENSORS


def list_levels(feature: Feature) -> int:
    """How many levels of offsets a feature's `Tensors` have."""
    return feature.rank if feature.kind == "ragged" else int(not feature.is_scalar)


def tf_dtype(dtype: DType) -> Any:
    tf = tensorflow()
    return tf.string if dtype.is_text else tf.as_dtype(dtype.numpy)


def dtypes_of(feature: Feature) -> Tensors:
    """The `Tensors` of a feature, with a dtype in the place of each tensor."""
    return Tensors(
        held_as(feature.dtype),
        (INT64,) * list_levels(feature),
        dict.fromkeys(feature.nullable, BOOL),
        INT64 if feature.has_shapes else None,
        INT64 if feature.kind == "sparse" else None,
    )


def specs_of(feature: Feature) -> Tensors:
    """The `Tensors` of a feature, with a TensorSpec in the place of each tensor."""
    tf = tensorflow()
    specs = dtypes_of(feature).map(lambda dtype: tf.TensorSpec([None], tf_dtype(dtype)))
    table = tf.TensorSpec([None, feature.rank], tf.int64)
    return replace(specs, shapes=specs.shapes and table, indices=specs.indices and table)


def input_prefixes(raw: RowSchema) -> dict[str, str]:
    """The prefix of each raw feature's tensors among the stored graph's inputs."""
    return {name: f"in{at}" for at, name in enumerate(raw.by_name)}


def input_signature(raw: RowSchema, names: Container[str]) -> dict[str, Any]:
    """The specs of the inputs of the stored graph's `exact_fn`, for the named raw features."""
    signature: dict[str, Any] = {}
    for name, prefix in input_prefixes(raw).items():
        if name in names:
            signature |= specs_of(raw[name]).flat(prefix)
    return signature


def column_inputs(raw: RowSchema) -> set[str]:
    """The names of a stored plan's inputs that have one value a row."""
    prefixes = input_prefixes(raw)
    return {key for f in raw.features if f.is_scalar for key in dtypes_of(f).flat(prefixes[f.name])}


def to_arrays(feature: Feature, parts: Parts) -> Tensors:
    """A batch as the NumPy backend takes it."""
    return Tensors(
        parts.values.view(BYTES.physical) if feature.dtype.is_text else parts.values,
        tuple(parts.offsets),
        {level: parts.is_valid(level) for level in feature.nullable},
        parts.shapes,
        parts.indices,
    )


def to_tensors(feature: Feature, parts: Parts) -> Tensors:
    return to_arrays(feature, parts).map(to_tensor)


def to_parts(feature: Feature, tensors: Tensors) -> Parts:
    """The parts of a batch that either backend has made."""
    batch = tensors.map(to_array)
    return Parts(
        batch.values.view(feature.dtype.physical) if feature.dtype.is_text else batch.values,
        list(batch.offsets),
        {level: mask for level, mask in batch.valid.items() if not mask.all()},
        batch.shapes,
        batch.indices,
    )


def to_tensor(values: Values) -> Tensor:
    """Converts a NumPy array, or text in an Arrow array or a list, to a tensor.

    Text is passed as one buffer that TensorFlow cuts up, to avoid a Python object for each value.
    """
    tf = tensorflow()
    if not isinstance(values, pa.Array):
        return tf.constant(values)
    offsets, data = text_buffers(values)
    if not 0 < len(data) < _MAX_JOINED_BYTES:
        return tf.constant(values.view(pa.large_binary()).to_pylist(), tf.string)
    # `substr` refuses a position at the very end, where an empty last string starts.
    return tf.strings.substr(data.tobytes() + b" ", offsets[:-1], np.diff(offsets))


def to_array(tensor: Tensor) -> Values:
    """The inverse of `to_tensor`, with text as bytes. What is an array already stays as it is."""
    if isinstance(tensor, np.ndarray | pa.Array):
        return tensor
    if isinstance(tensor, list):
        return pa.array(tensor, BYTES.physical)
    tf = tensorflow()
    if tensor.dtype != tf.string:
        return tensor.numpy()
    offsets = offsets_of(tf.strings.length(tensor).numpy())
    return text_array(offsets, tf.strings.reduce_join(tensor).numpy())
