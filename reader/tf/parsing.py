"""Parses batches of records into tensors, in pure TensorFlow ops."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from shardmill.graphs.tensorflow_import import tensorflow
from shardmill.graphs.tf.lists import lengths_of, offsets_from
from shardmill.reader.forms import BatchForm, form_of
from shardmill.reader.tf.tensors import (
    TensorColumn,
    batch_tensors,
    dtype_of,
    nest_dense,
    per_row,
    repeated,
)
from shardmill.records.example.layout import Layout, Slot, wire_of
from shardmill.schemas.features import RowSchema

tf = tensorflow()

_WIRE_TYPES = {"int64": tf.int64, "float": tf.float32, "bytes": tf.string}


class _List(NamedTuple):
    """One key's values in all records, flat, and where each record's begin."""

    values: Any
    splits: Any


def parse_features(
    schema: RowSchema, layout: Layout, names: Sequence[str], serialized: Any
) -> dict[str, Any]:
    """The named features of a vector of records, filled, as the batches of `load` hold them."""
    forms = {name: form_of(schema[name]) for name in names}
    return batch_tensors(parse_columns(forms, layout, serialized))


def parse_columns(
    forms: Mapping[str, BatchForm], layout: Layout, serialized: Any
) -> list[TensorColumn]:
    """Parses a vector of records in our layout, with one ParseExample op for all features."""
    serialized = tf.convert_to_tensor(serialized, tf.string)
    rows = serialized.shape[0] if serialized.shape.rank else None
    rows = tf.size(serialized, out_type=tf.int64) if rows is None else rows
    needed = {name: _needed(form, layout[name]) for name, form in forms.items()}
    direct = {name: needed[name][0] for name, form in forms.items() if _is_direct(form)}
    listed = [slot for name in forms if name not in direct for slot in needed[name]]
    # The raw op, because tf.io.parse_example takes several times as long to trace.
    parsed = tf.raw_ops.ParseExampleV2(
        serialized=serialized,
        names=_strings([]),
        sparse_keys=_strings([]),
        dense_keys=_strings([slot.key for slot in direct.values()]),
        ragged_keys=_strings([slot.key for slot in listed]),
        dense_defaults=_defaults([(forms[name], slot) for name, slot in direct.items()]),
        num_sparse=0,
        sparse_types=[],
        ragged_value_types=[_WIRE_TYPES[slot.wire] for slot in listed],
        ragged_split_types=[tf.int64] * len(listed),
        dense_shapes=[() if s.role == "raw" else forms[name].inner for name, s in direct.items()],
    )
    dense = dict(zip(direct, parsed.dense_values, strict=True))
    found = map(_List, parsed.ragged_values, parsed.ragged_row_splits)
    lists = dict(zip(listed, found, strict=True))
    return [
        _direct(form, direct[name], dense[name], rows)
        if name in direct
        else _assembled(form, {(s.role, s.level): lists[s] for s in needed[name]}, rows)
        for name, form in forms.items()
    ]


def number_columns(forms: Mapping[str, BatchForm], matrix: Any) -> list[TensorColumn]:
    """The columns of a NumberSource's `matrix`, whose records are decoded already."""
    rows = tf.shape(matrix, tf.int64)[0] if matrix.shape[0] is None else matrix.shape[0]
    # Not transposed: without AVX-512, TensorFlow logs an error as it transposes an int64.
    wires = [wire_of(form.feature) for form in forms.values()]
    found: dict[int, Any] = {}
    for wire in dict.fromkeys(wires):
        places = [at for at, own in enumerate(wires) if own == wire]
        some = tf.gather(matrix, places, axis=1)
        some = tf.bitcast(tf.cast(some, tf.int32), tf.float32) if wire == "float" else some
        found |= dict(zip(places, tf.unstack(some, len(places), axis=1), strict=True))
    return [
        TensorColumn(form, rows, _typed(form, found[at])) for at, form in enumerate(forms.values())
    ]


def parse_adopted(
    forms: Mapping[str, BatchForm], feature_lists: Collection[str], serialized: Any
) -> list[TensorColumn]:
    """As `parse_columns`, for another tool's records, where each feature has just one key.

    TensorFlow's parser can't tell an empty list from a missing one, so both count as missing.
    """
    specs = {
        name: tf.io.RaggedFeature(_WIRE_TYPES[wire_of(form.feature)], row_splits_dtype=tf.int64)
        for name, form in forms.items()
    }
    context, sequences, _ = tf.io.parse_sequence_example(
        serialized,
        {name: spec for name, spec in specs.items() if name not in feature_lists},
        {name: spec for name, spec in specs.items() if name in feature_lists},
    )
    columns = []
    for name, found in (context | sequences).items():
        feature, steps = forms[name].feature, found.row_lengths()
        flat = found.merge_dims(1, -1)
        lists = {("values", 0): _List(flat.values, flat.row_splits)}
        if feature.kind == "ragged" and name in feature_lists:
            lists["lengths", 1] = _List(found.values.row_lengths(), found.row_splits)
        elif feature.has_shapes:
            inner = tf.tile(tf.constant([feature.shape[1:]], tf.int64), [found.nrows(), 1])
            shapes = tf.concat([steps[:, None], inner], 1)
            shapes = tf.boolean_mask(shapes, steps > 0) if feature.optional else shapes
            lists["shape", 0] = _List(tf.reshape(shapes, [-1]), None)
        none = _List(tf.zeros([0], tf.int64), tf.zeros_like(found.row_splits))
        lists |= {("missing", level): none for level in feature.nullable if level}
        columns.append(_assembled(forms[name], lists, found.nrows()))
    return columns


def _needed(form: BatchForm, slots: Sequence[Slot]) -> list[Slot]:
    unused = ("rounded", "shape") if form.kind == "fixed" else ()
    return [slot for slot in slots if slot.role not in unused]


def _is_direct(form: BatchForm) -> bool:
    """Whether ParseExample can return the finished dense tensor, which is its fastest path."""
    if form.kind != "fixed" or 0 in form.inner:
        return False
    return not form.feature.optional or (form.feature.is_scalar and not form.masks)


def _strings(texts: list[str]) -> Any:
    return tf.constant([text.encode() for text in texts], tf.string)


def _defaults(direct: list[tuple[BatchForm, Slot]]) -> list[Any]:
    """ParseExample's default for each dense key. An empty tensor makes the key required."""
    required = {wire: tf.constant([], dtype) for wire, dtype in _WIRE_TYPES.items()}
    defaults = []
    for form, slot in direct:
        if not form.feature.optional:
            defaults.append(required[slot.wire])
        elif slot.role == "raw":
            defaults.append(tf.constant(form.fill.tobytes()))
        else:
            fill = form.fill.astype(np.int64) if slot.wire == "int64" else form.fill
            defaults.append(tf.constant(fill, _WIRE_TYPES[slot.wire]))
    return defaults


def _direct(form: BatchForm, slot: Slot, tensor: Any, rows: Any) -> TensorColumn:
    if slot.role != "raw":
        return TensorColumn(form, rows, _typed(form, tensor))
    values = tf.io.decode_raw(tensor, dtype_of(form.feature))
    return TensorColumn(form, rows, tf.reshape(values, [rows, *form.inner]))


def _typed(form: BatchForm, values: Any) -> Any:
    dtype = dtype_of(form.feature)
    if values.dtype == dtype:
        return values
    return tf.bitcast(values, dtype) if dtype == tf.uint64 else tf.cast(values, dtype)


def _assembled(form: BatchForm, lists: Mapping[tuple[str, int], _List], rows: Any) -> TensorColumn:
    """Builds a feature's column from its keys' parsed lists, given by (role, level)."""
    feature = form.feature
    main = lists.get(("raw", 0)) or lists["values", 0]
    if ("raw", 0) in lists:
        dtype = dtype_of(feature)
        values = tf.io.decode_raw(tf.strings.reduce_join(main.values), dtype)
        sizes = tf.cast(tf.strings.length(main.values), tf.int64) // dtype.size
        column = TensorColumn(form, rows, values, tf.gather(offsets_from(sizes), main.splits))
    else:
        column = TensorColumn(form, rows, _typed(form, main.values), main.splits)
    if feature.optional:
        lacking = None if feature.is_late else lists.get(("missing", 0))
        there = lists.get(("there", 0), main)
        column.valid[0] = (
            lengths_of(lacking.splits) < 1 if lacking else lengths_of(there.splits) > 0
        )
    if form.kind == "fixed":
        column.values = per_row(column, column.values, form.inner, form.fill)
    elif feature.kind == "ragged":
        _nest_ragged(column, lists)
    else:
        column.shapes = _shapes(column, lists.get(("shape", 0)))
        if feature.kind == "dense":
            nest_dense(column)
        else:
            dims = [lists["indices", at].values for at in range(feature.rank)]
            none = [] if dims else tf.zeros([tf.size(column.values), 0], tf.int64)
            column.indices = tf.stack(dims, axis=1) if dims else none
    return column


def _shapes(column: TensorColumn, stored: _List | None) -> Any:
    """Each row's shape, as [rows, rank]. A missing row has 0 in the dimensions that vary."""
    shape = column.form.feature.shape
    known = tf.constant([dim or 0 for dim in shape], tf.int64)
    if stored is None:
        return tf.tile(known[None], [column.rows, 1])
    return tf.maximum(per_row(column, stored.values, (len(shape),), 0), known)


def _nest_ragged(column: TensorColumn, lists: Mapping[tuple[str, int], _List]) -> None:
    """Sets a ragged column's `splits` and inner `valid` masks, and fills its missing values."""
    form = column.form
    feature = form.feature
    # Where each row starts among the entries of each level.
    starts = {feature.rank: column.starts}
    for level in reversed(range(1, feature.rank)):
        lengths, dim = lists.get(("lengths", level)), feature.shape[level]
        starts[level] = lengths.splits if lengths else starts[level + 1] // dim
        if level < form.depth:
            implied = None if lengths else tf.range(starts[level][-1] + 1) * dim
            column.splits.insert(0, offsets_from(lengths.values) if lengths else implied)
    column.splits.insert(0, starts[1])
    for level in filter(None, feature.nullable):
        missing = lists["missing", level]
        places = repeated(starts[level][:-1], missing.splits) + missing.values
        column.valid[level] = (
            tf.scatter_nd(places[:, None], tf.ones_like(places), [starts[level][-1]]) < 1
        )
    if feature.rank in column.valid:
        fill = tf.constant(form.fill, column.values.dtype)
        column.values = tf.where(column.valid[feature.rank], column.values, fill)
    if form.inner:
        column.values = tf.reshape(column.values, [starts[form.depth][-1], *form.inner])
