"""From parsed columns to the tensors of batches and of single rows, and their type specs."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from shardmill.graphs.assertions import assertion
from shardmill.graphs.tensorflow_import import tensorflow
from shardmill.graphs.tf.lists import lengths_of, offsets_from, owners
from shardmill.graphs.values import tf_dtype
from shardmill.reader.forms import BatchForm, form_of
from shardmill.schemas import nests
from shardmill.schemas.features import Feature, RowSchema

tf = tensorflow()


@dataclass
class TensorColumn:
    """One feature of a parsed batch, in plain tensors and with fills applied.

    Attributes:
      rows: An int where the batch's size is static, else a tensor.
      values: [rows, *shape] in a fixed form, flat in a sparse one, else [entries, *form.inner].
      starts: Where each row's single values begin.
      splits: The row splits of each level of lists.
      valid: For each level that may miss something, which of its entries are there.
      shapes: [rows, rank], for a sparse feature or a dense one that isn't fixed.
      indices: [len(values), rank], for a sparse feature.
    """

    form: BatchForm
    rows: Any
    values: Any
    starts: Any = None
    splits: list[Any] = field(default_factory=list)
    valid: dict[int, Any] = field(default_factory=dict)
    shapes: Any = None
    indices: Any = None


def dtype_of(feature: Feature) -> Any:
    return tf_dtype(feature.dtype)


def repeated(values: Any, offsets: Any) -> Any:
    """Repeats `values[i]` once for each entry of list i.

    `tf.repeat` would take as much memory for every list as for the longest.
    """
    return tf.gather(values, owners(offsets))


def per_row(column: TensorColumn, values: Any, shape: tuple[int, ...], fill: Any) -> Any:
    """Reshapes flat values to [rows, *shape], with `fill` in the rows that are missing."""
    if 0 not in column.valid or 0 in shape:
        return tf.reshape(values, [column.rows, *shape])
    present = tf.cast(column.valid[0], tf.int64)
    filler = tf.fill([math.prod(shape)], tf.constant(fill, values.dtype))
    table = tf.reshape(tf.concat([filler, values], 0), [-1, *shape])
    return tf.gather(table, tf.cumsum(present) * present)


def nest_dense(column: TensorColumn) -> None:
    """Turns a dense feature of varying shape into nested lists, by setting `splits` and `values`.

    The column must have its `shapes`, and flat `values`.
    """
    counts = None
    for dims in tf.unstack(column.shapes, column.form.feature.rank, axis=1)[: column.form.depth]:
        column.splits.append(
            offsets_from(dims if counts is None else repeated(dims, offsets_from(counts)))
        )
        counts = dims if counts is None else counts * dims
    column.values = tf.reshape(column.values, [column.splits[-1][-1], *column.form.inner])


def row_spec(form: BatchForm) -> Any:
    """The type spec of one feature in an unbatched element."""
    feature, dtype = form.feature, dtype_of(form.feature)
    if form.kind == "padded":
        return tf.TensorSpec(form.shape, dtype)
    if feature.kind == "dense":
        return tf.TensorSpec(feature.shape, dtype)
    if feature.kind == "sparse":
        return tf.SparseTensorSpec(feature.shape, dtype)
    return tf.RaggedTensorSpec(form.shape, dtype, _ragged_rank(feature), feature.splits_dtype)


def element_spec(schema: RowSchema) -> Any:
    specs = {name: row_spec(form_of(schema[name])) for name in schema.names}
    return with_none_specs(nests.pack(schema.structure, specs))


def with_none_specs(specs: Any) -> Any:
    """Replaces each None in a nest of specs by the spec that tf.data has for it."""
    return tf.nest.map_structure(lambda s: tf.type_spec_from_value(s) if s is None else s, specs)


def batch_tensors(columns: Iterable[TensorColumn]) -> dict[str, Any]:
    """Each feature's tensor by its name, and each mask by its key."""
    tensors = {}
    for column in columns:
        tensors[column.form.feature.name] = _tensor(column)
        tensors |= _masks(column)
    return tensors


def needs_finishing(form: BatchForm) -> bool:
    """Whether slicing a batch's tensor would lose something of a row's own shape."""
    feature = form.feature
    if form.kind != "ragged":
        return form.kind == "sparse"
    return feature.kind == "dense" or form.depth > _ragged_rank(feature) + 1


def sliceable_tensors(columns: Iterable[TensorColumn]) -> dict[str, Any]:
    """Like `batch_tensors`, but in a form whose slices `finish_row` can make exact."""
    tensors = {}
    for column in columns:
        form = column.form
        if needs_finishing(form) and form.feature.kind != "ragged":
            flat = [tf.reshape(column.values, [-1])]
            flat += [column.indices] if form.kind == "sparse" else []
            lists = (
                tf.RaggedTensor.from_row_splits(f, column.starts, validate=False) for f in flat
            )
            # The extra dimension keeps a shape of rank 0 from being empty, which can't be sliced.
            tensors[form.feature.name] = (tf.pad(column.shapes, [[0, 0], [1, 0]]), *lists)
        else:
            tensors[form.feature.name] = _tensor(column)
        tensors |= _masks(column)
    return tensors


def finish_row(form: BatchForm, sliced: Any) -> Any:
    """Gives one slice of `sliceable_tensors` the shape and kind of its `row_spec`."""
    feature = form.feature
    if not needs_finishing(form):
        return sliced
    if feature.kind == "sparse":
        shape, values, indices = sliced
        return tf.SparseTensor(indices, values, shape[1:])
    if feature.kind == "dense":
        shape, values = sliced
        return tf.ensure_shape(tf.reshape(values, shape[1:]), feature.shape)
    outer = sliced.nested_row_splits[: _ragged_rank(feature)]
    for _ in outer:
        sliced = sliced.values
    flat = sliced.to_tensor(shape=[None, *feature.shape[len(outer) + 1 :]])
    return tf.RaggedTensor.from_nested_row_splits(flat, outer, validate=False)


def _ragged_rank(feature: Feature) -> int:
    return max(feature.rank - 1 - feature.inner_dims, 0)


def _tensor(column: TensorColumn) -> Any:
    form = column.form
    if form.kind == "fixed":
        return _sized(column, column.values)
    if form.kind != "sparse":
        return _nested(column, column.values, form.depth, form.pad_value)
    largest = tf.maximum(tf.reduce_max(column.shapes, axis=0), 0)
    dims = [largest[at] if dim is None else dim for at, dim in enumerate(form.shape)]
    shape = tf.stack([tf.cast(dim, tf.int64) for dim in [column.rows, *dims]])
    indices = tf.concat([owners(column.starts)[:, None], column.indices], axis=1)
    return tf.SparseTensor(indices, column.values, shape)


def _masks(column: TensorColumn) -> dict[str, Any]:
    form, masks = column.form, {}
    for key, level in form.masks.items():
        depth = min(level, form.depth)
        entries = column.splits[depth - 1][-1] if depth else column.rows
        shape = [entries, *form.shape[depth:level]]
        valid = column.valid.get(level)
        flat = tf.ones(shape, tf.bool) if valid is None else tf.reshape(valid, shape)
        masks[key] = _nested(column, flat, depth, padding=False) if depth else _sized(column, flat)
    return masks


def _nested(column: TensorColumn, values: Any, depth: int, padding: Any) -> Any:
    """The entries of a level as a ragged tensor, or as a dense one if the form is padded."""
    form = column.form
    if form.kind == "padded":
        return _padded(column, values, depth, padding)
    for level in reversed(range(depth)):
        splits, dim = column.splits[level], form.shape[level]
        if not level and isinstance(column.rows, int):
            splits = tf.ensure_shape(splits, [column.rows + 1])
        splits = tf.cast(splits, form.feature.splits_dtype)
        if dim is None:
            values = tf.RaggedTensor.from_row_splits(values, splits, validate=False)
        else:
            count = tf.cast(tf.size(splits) - 1 if level else column.rows, splits.dtype)
            length = tf.constant(dim, splits.dtype)
            values = tf.RaggedTensor.from_uniform_row_length(values, length, count, validate=False)
    return values


def _padded(column: TensorColumn, values: Any, depth: int, padding: Any) -> Any:
    form, inner = column.form, values.shape[1:].as_list()
    dims, checks = [column.rows], []
    for level, splits in enumerate(column.splits[:depth]):
        longest = tf.maximum(tf.reduce_max(lengths_of(splits)), 0)
        dim = form.shape[level]
        if (limit := form.limit(level)) is not None:
            checks.append(assertion(longest <= limit, form.too_long(level), longest))
        if dim is None and form.boundaries:
            cuts = tf.constant(form.boundaries, longest.dtype)
            longest = tf.reduce_min(tf.where(cuts >= longest, cuts, cuts[-1]))
        dims.append(longest if dim is None else dim)
    with tf.control_dependencies([check for check in checks if check is not None]):
        dense = tf.raw_ops.RaggedTensorToTensor(
            shape=tf.stack([tf.cast(dim, tf.int64) for dim in [*dims, *inner]]),
            values=values,
            default_value=tf.constant(padding, values.dtype),
            row_partition_tensors=column.splits[:depth],
            row_partition_types=["ROW_SPLITS"] * depth,
        )
    return _sized(column, tf.ensure_shape(dense, [None, *form.shape[:depth], *inner]))


def _sized(column: TensorColumn, tensor: Any) -> Any:
    """Sets a tensor's static batch size, if that is known."""
    if isinstance(column.rows, int) and tensor.shape[0] is None:
        return tf.ensure_shape(tensor, [column.rows, *tensor.shape[1:]])
    return tensor
