"""Reads a tf.data.Dataset into Arrow tables that keep its element_spec exactly."""

import ast
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import tensorflow as tf

from shardmill.graphs.tensorflow_internals import (
    input_datasets,
    may_end_early,
    optional_element_spec,
)
from shardmill.schemas import nests
from shardmill.schemas.columns.parts import Parts, offsets_of, put_together
from shardmill.schemas.columns.tensor_columns import field_for, flat_values
from shardmill.schemas.dtypes import BYTES, from_numpy
from shardmill.schemas.errors import DataError, UsageError, quoted
from shardmill.schemas.features import Feature

# How many rows are fetched at once where their size isn't known beforehand.
_CAUTIOUS_ROWS = 32
_MAX_ROWS = 1 << 16

# Part name -> values, for one feature.
Flat = dict[str, Any]


def tables_of(dataset: tf.data.Dataset, size: int) -> tuple[nests.Node, Iterator[pa.Table]]:
    """The element's nest, and its values in tables of about `size` bytes, one column a leaf."""
    if _never_ends(dataset):
        raise UsageError(
            "This tf.data.Dataset is infinite. Save it before `.repeat()`, or add `.take(N)`."
        )
    structure, specs = nests.describe(dataset.element_spec, _is_spec)
    if not specs:
        raise UsageError("This tf.data.Dataset's elements hold no tensor.")
    return structure, _tables(dataset, [_feature(*item) for item in specs.items()], size)


def _is_spec(item: Any) -> bool:
    return isinstance(item, tf.TypeSpec) and not isinstance(item, tf.NoneTensorSpec)


def _never_ends(dataset: Any) -> bool:
    """Whether a dataset is infinite, even if an operation such as `filter` hides that."""
    count = int(dataset.cardinality())
    if count != tf.data.UNKNOWN_CARDINALITY or may_end_early(dataset):
        return bool(count == tf.data.INFINITE_CARDINALITY)
    return any(_never_ends(source) for source in input_datasets(dataset))


def _feature(name: str, spec: Any) -> Feature:
    if isinstance(spec, tf.OptionalSpec) and isinstance(optional_element_spec(spec), tf.TensorSpec):
        return replace(_feature(name, optional_element_spec(spec)), nullable=(0,))
    known = isinstance(spec, tf.TensorSpec | tf.RaggedTensorSpec | tf.SparseTensorSpec)
    dtype = None
    if known and spec.dtype.is_numpy_compatible and not spec.dtype.is_quantized:
        dtype = (
            BYTES if spec.dtype == tf.string else from_numpy(np.dtype(spec.dtype.as_numpy_dtype))
        )
    if dtype is None:
        raise UsageError(
            f"The feature {quoted(name)} is a {spec}, which can't be stored. Map it to tensors."
        )
    if spec.shape.rank is None:
        raise UsageError(
            f"The feature {quoted(name)} has an unknown rank. "
            "Give it one with `tf.ensure_shape`; its dimensions may stay None."
        )
    feature = Feature(name, dtype, shape=tuple(spec.shape.as_list()))
    if isinstance(spec, tf.RaggedTensorSpec):
        inner_dims = feature.rank - 1 - spec.ragged_rank
        return replace(
            feature, kind="ragged", inner_dims=inner_dims, splits_dtype=spec.row_splits_dtype.name
        )
    return replace(feature, kind="sparse") if isinstance(spec, tf.SparseTensorSpec) else feature


def _stacks(feature: Feature) -> bool:
    """Whether a feature's rows all have one shape, so that plain `Dataset.batch` takes them."""
    return feature.size is not None and not feature.optional


def _tables(dataset: tf.data.Dataset, features: list[Feature], size: int) -> Iterator[pa.Table]:
    def flatten(*members: Any) -> tuple[Flat, ...]:
        element = members if type(dataset.element_spec) is tuple else members[0]
        leaves = nests.describe(element, lambda v: not isinstance(v, dict | tuple | None))[1]
        return tuple(_take_apart(feature, leaves[feature.name]) for feature in features)

    stacks = all(map(_stacks, features))
    rows = _CAUTIOUS_ROWS
    if stacks and not any(feature.dtype.is_text for feature in features):
        row_bytes = sum((f.size or 0) * f.dtype.numpy.itemsize for f in features)
        rows = max(1, min(_MAX_ROWS, size // max(row_bytes, 1)))
    plain = tf.autograph.experimental.do_not_convert(flatten)
    batches = dataset.batch(rows).map(plain) if stacks else dataset.map(plain).ragged_batch(rows)
    held: list[list[Flat]] = []
    done = held_rows = held_bytes = 0
    try:
        for batch in batches:
            held.append([{key: _fetched(value) for key, value in flat.items()} for flat in batch])
            held_rows += len(held[-1][0]["values"][1])
            held_bytes += sum(_bytes(values) for flat in held[-1] for values, _ in flat.values())
            if held_bytes >= size * 0.9 or held_rows >= 2 * _MAX_ROWS:
                yield _table(features, held, done)
                held, done, held_rows, held_bytes = [], done + held_rows, 0, 0
    except tf.errors.OpError as error:
        raise _broken_row(dataset, done + held_rows, rows, error) from None
    if held:
        yield _table(features, held, done)


def _take_apart(feature: Feature, value: Any) -> Flat:
    """One row as tensors that are either of a fixed shape or flat, and so can be batched."""
    if _stacks(feature):
        return {"values": value}
    flat: Flat = {}
    if feature.optional:
        nothing = tf.zeros([dim or 0 for dim in feature.shape], value.element_spec.dtype)
        flat["valid"] = value.has_value()
        value = tf.cond(flat["valid"], value.get_value, lambda: nothing)
    if feature.kind == "sparse":
        flat |= {"shape": value.dense_shape, "indices": value.indices}
        value = value.values
    else:
        if isinstance(value, tf.RaggedTensor):
            flat |= {f"lengths_{n + 1}": v for n, v in enumerate(value.nested_row_lengths())}
            value = value.flat_values
        flat["shape"] = tf.shape(value, tf.int64)
    # A length that TensorFlow can't know makes `ragged_batch` treat every part alike.
    unknown = tf.compat.v1.placeholder_with_default(-1, [])
    return {key: tf.reshape(part, [unknown]) for key, part in (flat | {"values": value}).items()}


def _fetched(batched: Any) -> tuple[np.ndarray, np.ndarray]:
    """A batched part's flat values, and how many belong to each row."""
    if isinstance(batched, tf.RaggedTensor):
        return batched.values.numpy(), np.diff(batched.row_splits.numpy())
    values = batched.numpy()
    return values.reshape(-1), np.full(len(values), np.prod(values.shape[1:], dtype=np.int64))


def _bytes(values: np.ndarray) -> int:
    return values.nbytes + (sum(map(len, values)) if values.dtype == object else 0)


def _table(features: list[Feature], held: list[list[Flat]], first_row: int) -> pa.Table:
    columns = []
    for at, feature in enumerate(features):
        flat = {
            key: [np.concatenate([batch[at][key][side] for batch in held]) for side in (0, 1)]
            for key in held[0][at]
        }
        columns.append(put_together(feature, _parts(feature, flat, first_row)))
    return pa.Table.from_arrays(columns, schema=pa.schema([field_for(f, f.name) for f in features]))


def _parts(feature: Feature, flat: Flat, first_row: int) -> Parts:
    """Assembles a feature's `Parts` from the batched tensors that `_take_apart` made."""
    values, counts = flat["values"]
    if "valid" in flat and not feature.is_scalar:
        values, counts = values[np.repeat(flat["valid"][0], counts)], counts * flat["valid"][0]
    parts = Parts(
        flat_values(values, feature.dtype), [] if feature.is_scalar else [offsets_of(counts)]
    )
    if "valid" in flat:
        parts.valid[0] = flat["valid"][0]
    if "shape" not in flat:
        return parts
    ragged_rank = sum(key.startswith("lengths") for key in flat)
    parts.shapes = flat["shape"][0].reshape(len(counts), feature.rank - ragged_rank)
    if feature.kind == "sparse":
        parts.indices = flat["indices"][0].reshape(len(values), feature.rank)
    if feature.kind == "ragged":
        lengths = [flat[f"lengths_{level}"][0] for level in range(1, ragged_rank + 1)]
        lengths.insert(0, flat["lengths_1"][1] if ragged_rank else parts.shapes[:, 0])
        entries = parts.shapes[:, 0]
        for dims in parts.shapes.T[1:]:
            lengths.append(np.repeat(dims, entries))
            entries = entries * dims
        return Parts(parts.values, [offsets_of(level) for level in lengths])
    expected = np.array([-1 if dim is None else dim for dim in feature.shape])
    if (wrong := ((parts.shapes != expected) & (expected >= 0)).any(axis=1)).any():
        row = int(wrong.argmax())
        raise DataError(
            f"data, row {first_row + row}, feature {quoted(feature.name)}: its shape is "
            f"{parts.shapes[row].tolist()}, but the element_spec says {feature.describe()}."
        )
    return parts


def _broken_row(dataset: tf.data.Dataset, start: int, span: int, error: Exception) -> DataError:
    """The error for a batch that failed. It is read again row by row, to name row and feature."""
    place, row = f"rows {start} to {start + span - 1}", start
    suspects: list[str] = []
    reason = _reason(error)
    specs = nests.describe(dataset.element_spec, _is_spec)[1]
    try:
        for element in dataset.skip(start).take(span):
            leaves = nests.describe(element, lambda v: not isinstance(v, dict | tuple | None))[1]
            if odd := [
                name for name, spec in specs.items() if not spec.is_compatible_with(leaves[name])
            ]:
                place, suspects = f"row {row}", odd[:1]
                reason = f"its shape is {leaves[odd[0]].shape}, but the spec is {specs[odd[0]]}"
                break
            row += 1
    except tf.errors.OpError as again:
        place, reason = f"row {row}", _reason(again)
        suspects = _suspects(reason, specs)
    named = f", feature {' or '.join(map(quoted, suspects))}" if suspects else ""
    return DataError(
        f"data, {place}{named}: {reason[:600].rstrip('.')}.\n"
        "Fix the row, or loosen the dataset's element_spec: None stands for a length that varies."
    )


def _reason(error: Exception) -> str:
    text = str(getattr(error, "message", error)).split("Traceback (most recent")[0].split("[[")[0]
    text = re.sub(r"\{\{function_node \S+\}\}|TypeError: ", "", text)
    return " ".join(text.split())


def _suspects(reason: str, specs: dict[str, Any]) -> list[str]:
    """The features that TensorFlow's error may be about. It gives specs and shapes, not names."""
    if shape := re.search(r"where an element of shape (\(.*?\)) was expected", reason):
        return [name for name, spec in specs.items() if str(spec.shape) == shape[1]]
    if pair := re.search(r"an element of (.*) where an element of .* was expected", reason):
        shapes = re.findall(r"(?:shape=|TensorShape\()([(\[][^)\]]*[)\]])", pair[1])
        found = [tf.TensorShape(ast.literal_eval(shape)) for shape in shapes]
        return [
            n for n, spec in specs.items() if not any(map(spec.shape.is_compatible_with, found))
        ]
    return list(specs) if len(specs) == 1 else []
