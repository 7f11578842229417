"""Features as tensorflow-transform sees them: three dtypes, and dense, sparse or ragged tensors.

That form of a feature is called its view.

A required feature of a fixed shape is dense. An optional scalar or a flat list is a sparse
[batch, n], as VarLenFeature gives. Anything else with lists is ragged, and sparse stays sparse.
"""

from dataclasses import replace
from typing import Any, Literal

from tensorflow_metadata.proto.v0 import schema_pb2

from shardmill.graphs.tensorflow_import import tensorflow
from shardmill.graphs.tf.lists import lengths_of, offsets_from
from shardmill.graphs.values import Tensor, Tensors, tf_dtype
from shardmill.records import schema_proto
from shardmill.records.example.layout import layout_of
from shardmill.schemas.dtypes import BYTES, FLOAT32, INT64, DType
from shardmill.schemas.features import Feature, RowSchema

Form = Literal["fixed", "varlen", "ragged", "sparse"]


def form_of(feature: Feature) -> Form:
    if feature.kind != "dense":
        return feature.kind
    if feature.is_static and not feature.optional:
        return "fixed"
    return "varlen" if feature.rank <= 1 else "ragged"


def has_view(feature: Feature) -> bool:
    return feature.dtype.family != "complex"


def view_dtype(dtype: DType) -> DType:
    return BYTES if dtype.is_text else FLOAT32 if dtype.family == "float" else INT64


def view_feature(feature: Feature) -> Feature:
    """The feature whose Example keys tensorflow-transform would parse into this one's view."""
    form, dtype = form_of(feature), view_dtype(feature.dtype)
    if form == "varlen":
        return Feature(
            feature.name, dtype, shape=(None,)[: feature.rank], nullable=(0,), ids=feature.ids
        )
    if form == "ragged":
        return Feature(feature.name, dtype, "ragged", (None,) * feature.rank, ids=feature.ids)
    return Feature(feature.name, dtype, feature.kind, feature.shape, ids=feature.ids)


def view_proto(schema: RowSchema) -> schema_pb2.Schema:
    """The views of all features that have one, with the Example keys that hold their tensors."""
    views = RowSchema(tuple(view_feature(f) for f in schema.features if has_view(f)))
    layout = {
        name: tuple(slot for slot in slots if slot.role not in ("shape", "missing"))
        for name, slots in layout_of(views).items()
    }
    return schema_proto.to_proto(views, layout)


def view_spec(feature: Feature, *, is_wide: bool = False) -> Any:
    """The type spec of a feature's view. If `is_wide`, it keeps the feature's own dtype."""
    tf, form = tensorflow(), form_of(feature)
    dtype = tf_dtype(feature.dtype if is_wide else view_dtype(feature.dtype))
    if form == "fixed":
        return tf.TensorSpec([None, *feature.shape], dtype)
    if form == "ragged":
        return tf.RaggedTensorSpec([None] * (feature.rank + 1), dtype)
    return tf.SparseTensorSpec([None, *(feature.shape if form == "sparse" else [None])], dtype)


def to_view(batch: Tensors, feature: Feature, values: Tensor | None = None) -> Any:
    """A batch as a dense, sparse or ragged tensor.

    Its values are cast to the view's dtype, unless `values` gives others to use in their place.
    """
    tf, form = tensorflow(), form_of(feature)
    if values is None:
        values = batch.values
        if not feature.dtype.is_text:
            values = tf.cast(values, tf_dtype(view_dtype(feature.dtype)))
    if form == "fixed":
        return tf.reshape(values, [batch.rows, *feature.shape] if feature.rank else [-1])
    if feature.is_scalar:
        rows = tf.where(batch.valid[0])
        return tf.SparseTensor(
            tf.pad(rows, [[0, 0], [0, 1]]), tf.gather_nd(values, rows), [batch.rows, 1]
        )
    if form == "ragged":
        if batch.present is not None:
            nothing = (
                "" if feature.dtype.is_text else float("nan") if values.dtype.is_floating else 0
            )
            values = tf.where(batch.present, values, tf.constant(nothing, values.dtype))
        offsets = batch.offsets if feature.kind == "ragged" else _dense_offsets(batch, feature)
        return tf.RaggedTensor.from_nested_row_splits(values, offsets, validate=False)
    lengths = lengths_of(batch.offsets[0])
    rows = tf.repeat(tf.range(batch.rows), lengths)
    if form == "varlen":
        within = (tf.range(tf.size(rows, tf.int64)) - tf.gather(batch.offsets[0], rows))[:, None]
        shapes = lengths[:, None]
    else:
        within, shapes = batch.indices, _row_shapes(batch, feature)
    largest = tf.reduce_max(tf.pad(shapes, [[1, 0], [0, 0]]), 0)
    return tf.SparseTensor(
        tf.concat([rows[:, None], within], 1), values, tf.concat([[batch.rows], largest], 0)
    )


def from_view(value: Any, feature: Feature) -> Tensors:
    """The inverse of `to_view`, but the values keep their dtype. Only empty rows are missing."""
    tf, form = tensorflow(), form_of(feature)
    if form == "fixed" and not feature.rank:
        return Tensors(value if value.shape.rank == 1 else tf.reshape(value, [-1]))
    if form == "fixed":
        offsets = (tf.range(tf.shape(value, tf.int64)[0] + 1) * feature.size,)
        return Tensors(tf.reshape(value, [-1]), offsets)
    batch = _from_ragged(value, feature) if form == "ragged" else _from_sparse(value, feature)
    if feature.is_scalar:
        return batch
    valid = {level: batch.is_valid(level) for level in feature.nullable}
    if feature.optional:
        valid[0] = batch.offsets[0][1:] > batch.offsets[0][:-1]
    return replace(batch, valid=valid, shapes=batch.shapes if feature.has_shapes else None)


def _from_sparse(value: Any, feature: Feature) -> Tensors:
    tf = tensorflow()
    count = value.dense_shape[0]
    if feature.is_scalar:
        # Each row's first value. Tracing the general way below would take most of a short build.
        size, rows = tf.size(value.values), tf.gather(value.indices, 0, axis=1)
        firsts = tf.raw_ops.UnsortedSegmentMin(
            data=tf.range(size), segment_ids=rows, num_segments=count
        )
        nothing = tf.zeros([1], value.values.dtype)
        values = tf.gather(tf.concat([value.values, nothing], 0), tf.minimum(firsts, size))
        return Tensors(values, valid={0: tf.less(firsts, size)})
    order = tf.argsort(value.indices[:, 0], stable=True)
    indices, values = tf.gather(value.indices, order), tf.gather(value.values, order)
    offsets = tf.searchsorted(indices[:, 0], tf.range(count + 1), out_type=tf.int64)
    lengths = lengths_of(offsets)
    if feature.kind != "sparse":
        return Tensors(values, (offsets,), shapes=lengths[:, None])
    shapes = tf.tile(value.dense_shape[None, 1:], [count, 1])
    return Tensors(values, (offsets,), shapes=shapes, indices=indices[:, 1:])


def _from_ragged(value: Any, feature: Feature) -> Tensors:
    tf = tensorflow()
    value = value.with_row_splits_dtype(tf.int64)
    offsets, flat = list(value.nested_row_splits), value.flat_values
    entries, *inner = tf.unstack(tf.shape(flat, tf.int64))
    for dim in inner:
        offsets.append(tf.range(entries + 1) * dim)
        entries *= dim
    if feature.kind == "ragged":
        return Tensors(tf.reshape(flat, [-1]), tuple(offsets))
    starts, dims = offsets[0], [lengths_of(offsets[0])]
    for level in offsets[1:]:
        first = tf.gather(tf.pad(lengths_of(level), [[0, 1]]), starts[:-1])
        dims.append(tf.where(starts[1:] > starts[:-1], first, tf.zeros_like(first)))
        starts = tf.gather(level, starts)
    return Tensors(tf.reshape(flat, [-1]), (starts,), shapes=tf.stack(dims, 1))


def _row_shapes(batch: Tensors, feature: Feature) -> Tensor:
    tf = tensorflow()
    if batch.shapes is not None:
        return batch.shapes
    there = batch.valid.get(0) if feature.kind == "dense" else None
    there = tf.ones([batch.rows], tf.bool) if there is None else there
    return tf.constant([feature.shape], tf.int64) * tf.cast(there, tf.int64)[:, None]


def _dense_offsets(batch: Tensors, feature: Feature) -> list[Tensor]:
    """The row splits that make a batch of dense tensors into a ragged tensor."""
    tf = tensorflow()
    counts, levels = tf.ones([batch.rows], tf.int64), []
    for dims in tf.unstack(_row_shapes(batch, feature), feature.rank, axis=1):
        levels.append(offsets_from(tf.repeat(dims, counts)))
        counts *= dims
    return levels
