"""Raw features from serialized tf.train.Examples, as a client of an exported model writes them."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from shardmill.graphs.tensorflow_import import tensorflow
from shardmill.graphs.tf.lists import lengths_of, offsets_from, ranges
from shardmill.graphs.values import Tensor, Tensors, tf_dtype
from shardmill.reader.serving.inputs import ServingInput, checked, spelled
from shardmill.records.example.layout import wire_of
from shardmill.schemas.errors import quoted
from shardmill.schemas.features import Feature

Lists = dict[str, Any]


def read_examples(serialized: Tensor, inputs: Sequence[ServingInput]) -> dict[str, Tensors]:
    """Parses the raw features from a batch of Examples.

    A feature whose key is absent is missing. If it is required, the call fails and names it.
    """
    tf = tensorflow()
    types = {"int64": tf.int64, "float": tf.float32, "bytes": tf.string}
    wires = {key: wire for given in inputs for key, wire in _keys(given.feature).items()}
    parsed = tf.io.parse_example(
        serialized,
        {key: tf.io.RaggedFeature(types[w], row_splits_dtype=tf.int64) for key, w in wires.items()},
    )
    varies = any(given.feature.size in (None, 0) for given in inputs)
    keys = _keys_in(serialized) if varies else None
    return {
        given.feature.name: spelled(
            _read(given.feature, parsed, keys), given.feature, given.rules, nan_is_missing=True
        )
        for given in inputs
    }


def _value_keys(feature: Feature) -> list[str]:
    """The feature's own name, and the key that tensorflow-transform's convention gives it."""
    if feature.size is not None:
        return [feature.name]
    return [
        feature.name,
        f"{feature.name}${'sparse' if feature.kind == 'sparse' else 'ragged'}_values",
    ]


def _keys(feature: Feature) -> dict[str, str]:
    """Every Example key that a feature may use, and the kind of list under each."""
    name = feature.name
    keys: dict[str, str] = dict.fromkeys(_value_keys(feature), wire_of(feature))
    if feature.dtype.name == "float64":
        keys[f"{name}$bytes"] = "bytes"
    if feature.has_shapes:
        keys[f"{name}$shape"] = "int64"
    for level in range(feature.rank):
        if feature.kind == "sparse":
            keys[f"{name}$sparse_indices_{level}"] = "int64"
        elif feature.kind == "ragged" and level:
            keys[f"{name}$row_lengths_{level}"] = "int64"
    return keys


def _keys_in(serialized: Tensor) -> Tensor:
    """The keys that each Example has, as [rows, most keys].

    They are needed because TensorFlow's parser can't tell an absent key from an empty list.
    """
    tf = tensorflow()

    def field(messages: Tensor, message: str, name: str) -> Tensor:
        return tf.io.decode_proto(messages, f"tensorflow.{message}", [name], [tf.string])[1][0]

    features = tf.strings.reduce_join(field(serialized, "Example", "features"), 1)
    entries = field(features, "Features", "feature")
    return field(entries, "Features.FeatureEntry", "key")[:, :, 0]


def _read(feature: Feature, parsed: Lists, keys: Tensor | None) -> Tensors:
    """One raw feature's batch, from the `parsed` lists. `keys` is the result of `_keys_in`."""
    tf, name = tensorflow(), quoted(feature.name)
    values, counts = _values(feature, parsed)
    there = counts > 0
    if not feature.size:  # An empty list is a value, so the key alone shows that it is there.
        for key in _value_keys(feature):
            there |= tf.reduce_any(tf.equal(keys, key.encode()), 1)
    if not feature.optional:
        counts = checked(counts, ~there, f"The required feature {name} is missing")
    batch = Tensors(values, (offsets_from(counts),), {0: there})
    if feature.size is not None:
        wrong = there & (counts != feature.size)
    elif feature.kind == "ragged":
        batch, wrong = _with_ragged_levels(batch, feature, parsed)
    else:
        batch, wrong = _with_shapes(batch, feature, parsed)
    values = checked(values, wrong, f"The values of {name} don't make up {feature.describe()}")
    if not feature.is_scalar:
        return replace(batch, values=values)
    padded = tf.concat([tf.zeros([1], values.dtype), values], 0)
    return Tensors(tf.gather(padded, batch.offsets[0][1:] * counts), valid={0: there})


def _values(feature: Feature, parsed: Lists) -> tuple[Tensor, Tensor]:
    """All rows' values in the feature's dtype, and how many each row has."""
    tf, dtype = tensorflow(), tf_dtype(feature.dtype)
    options = []
    for lists in map(parsed.__getitem__, _value_keys(feature)):
        values = (
            tf.bitcast(lists.values, dtype) if dtype == tf.uint64 else tf.cast(lists.values, dtype)
        )
        if feature.dtype.family in ("int", "bool") and dtype.size < 8:
            changed = tf.cast(values, tf.int64) != lists.values
            wrong = Tensors(values, (lists.row_splits,)).rows_with(changed)
            values = checked(values, wrong, f"{quoted(feature.name)} doesn't fit {feature.dtype}")
        options.append((values, lists.row_splits))
    if dtype == tf.float64:
        exact = parsed[f"{feature.name}$bytes"]
        sizes = offsets_from(tf.strings.length(exact.values) // 8)
        values = tf.io.decode_raw(tf.strings.reduce_join(exact.values), dtype)
        options.append((values, tf.gather(sizes, exact.row_splits)))
    values, offsets = options[0]
    counts = lengths_of(offsets)
    for more, splits in options[1:]:
        is_given = lengths_of(splits) > 0
        starts = tf.where(is_given, splits[:-1] + offsets[-1], offsets[:-1])
        counts = tf.where(is_given, lengths_of(splits), counts)
        values = tf.gather(tf.concat([values, more], 0), ranges(starts, counts))
        offsets = offsets_from(counts)
    return values, counts


def _with_ragged_levels(batch: Tensors, feature: Feature, parsed: Lists) -> tuple[Tensors, Tensor]:
    """Adds a ragged feature's levels of lists. Also returns the rows whose lengths disagree."""
    tf = tensorflow()
    starts, levels, wrong = batch.offsets[0], [], tf.zeros_like(batch.valid[0])
    for level in reversed(range(1, feature.rank)):
        if dim := feature.shape[level]:
            wrong |= lengths_of(starts) % dim != 0
            starts //= dim
            levels.append(tf.range(starts[-1] + 1) * dim)
        else:
            lengths = parsed[f"{feature.name}$row_lengths_{level}"]
            levels.append(offsets_from(lengths.values))
            wrong |= lengths_of(tf.gather(levels[-1], lengths.row_splits)) != lengths_of(starts)
            wrong |= tf.reduce_min(lengths, 1) < 0
            starts = lengths.row_splits
    if feature.shape[0] is not None:
        wrong |= batch.valid[0] & (lengths_of(starts) != feature.shape[0])
    return replace(batch, offsets=(starts, *reversed(levels))), wrong


def _with_shapes(batch: Tensors, feature: Feature, parsed: Lists) -> tuple[Tensors, Tensor]:
    """Adds shapes and sparse indices. Also returns the rows whose values don't fit them.

    A dense feature with only one unknown dimension needs no `$shape` key.
    """
    tf, there, counts = tensorflow(), batch.valid[0], lengths_of(batch.offsets[0])
    known = tf.constant([[dim or 0 for dim in feature.shape]], tf.int64)
    shapes = known * tf.ones_like(counts)[:, None]
    if feature.has_shapes:
        given = parsed[f"{feature.name}$shape"].to_tensor(shape=[None, feature.rank])
        if feature.kind == "dense" and feature.shape.count(None) == 1:
            given = (counts // math.prod(dim or 1 for dim in feature.shape))[:, None]
        shapes = tf.where(known > 0, known, given)
    shapes *= tf.cast(there, tf.int64)[:, None]
    batch = replace(batch, shapes=shapes if feature.has_shapes else None)
    if feature.kind == "dense":
        return batch, tf.reduce_prod(shapes, 1) != counts
    wrong, columns = tf.zeros_like(there), []
    for level in range(feature.rank):
        lists = parsed[f"{feature.name}$sparse_indices_{level}"]
        wrong |= (lists.row_lengths() != counts) | (tf.reduce_min(lists, 1) < 0)
        wrong |= tf.reduce_max(lists, 1) >= shapes[:, level]
        columns.append(lists.values)
    message = f"The indices of {quoted(feature.name)} don't fit its values and shape"
    indices = tf.stack([checked(column, wrong, message) for column in columns], 1)
    return replace(batch, indices=indices), wrong
