"""Reads a dataset as a tf.data pipeline.

A pipeline counts through the fetches of its schedule, and reads each through a stateless call into
Python. So an iterator's whole state is a counter and a few buffered elements, which
tf.train.Checkpoint can save.
"""

import contextlib
import functools
import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from shardmill.graphs.tensorflow_import import tensorflow
from shardmill.reader.cores import usable_cores
from shardmill.reader.framework_internals import keras_divides
from shardmill.reader.options import CheckedOptions
from shardmill.reader.order.plan import Schedule
from shardmill.reader.projection import WEIGHT, Projection
from shardmill.reader.step_reader import FetchedRows, StepReader
from shardmill.reader.tf import tensors
from shardmill.reader.tf.parsing import number_columns, parse_adopted, parse_columns
from shardmill.reader.token_lanes import TokenLanes
from shardmill.records.example.layout import layout_of
from shardmill.records.manifest import Manifest
from shardmill.schemas import nests
from shardmill.schemas.errors import UsageError

tf = tensorflow()
# AutoGraph would rewrite our functions and all that they call, which costs seconds.
no_autograph = tf.autograph.experimental.do_not_convert

# Fixed, because tf.data's autotuner may fill half of the machine's memory with buffers.
_FETCHERS = min(usable_cores(), 4)
_PARSERS = min(usable_cores(), 8) + 1
_PREFETCH = 2

# The `release` functions of collected datasets, which `_release_with` calls once more.
_released: list[Callable[[], None]] = []


def load(step_reader: StepReader) -> Any:
    step_reader = step_reader.opened()
    options, feed = step_reader.options, step_reader.feed
    records = tf.TensorSpec([None], tf.string)
    if feed.numbers:
        records = tf.TensorSpec([None, feed.numbers], tf.int64)

    def read(epoch: int, numbers: np.ndarray) -> FetchedRows:
        fetched = step_reader.read(epoch, numbers)
        return fetched._replace(records=feed.for_tensorflow(fetched.records))

    types, shapes = [tf.float32, tf.int64, tf.int32], [[None], [None], [None, 2]]
    specs = [records, *map(tf.TensorSpec, shapes, types)]
    varies = options.shuffle or options.map is not None
    fetches = _fetched(step_reader.schedule, read, specs, options, varies=varies)
    _release_with(fetches, functools.partial(feed.release, blocks_too=True))
    dataset = _batches(fetches, step_reader) if options.batch_size else _rows(fetches, step_reader)
    if options.map is not None:
        dataset = dataset.map(options.map, _PARSERS, deterministic=True)
    if options.batch_size or options.map is not None:
        dataset = dataset.prefetch(_PREFETCH)
    return _finished(dataset, step_reader.schedule, options)


def load_tokens(lanes: TokenLanes) -> Any:
    shape = [None, lanes.batch_size, lanes.length]
    ids = tf.TensorSpec(shape, tensors.dtype_of(lanes.feature))
    specs = [ids, tf.TensorSpec(shape[:2], tf.bool), ids, tf.TensorSpec(shape, tf.float32)]
    fetches = _fetched(lanes.schedule, lanes.read, specs, lanes.options, varies=False)
    _release_with(fetches, lanes.release)
    return _finished(fetches.map(no_autograph(lanes.pack)).unbatch(), lanes.schedule, lanes.options)


def _release_with(dataset: Any, release: Callable[[], None]) -> None:
    """Calls `release`, which empties caches, when `dataset` is garbage collected.

    TensorFlow never frees the Python functions that a dataset calls. Fetches still under way may
    fill the caches again, so they are emptied once more when the next pipeline is made.
    """
    with contextlib.suppress(IndexError):
        while True:
            _released.pop()()
    weakref.finalize(dataset, release)
    weakref.finalize(dataset, _released.append, release)


def _fetched(
    schedule: Schedule,
    read: Callable[[int, np.ndarray], Sequence[Any]],
    specs: Sequence[Any],
    options: CheckedOptions,
    *,
    varies: bool,
) -> Any:
    """A dataset of `read(epoch, steps)` for each fetch of the schedule.

    If `varies`, epochs differ from one another, and each new iterator continues with later ones.
    """
    iterations, is_divided_again = itertools.count(), keras_divides()

    def check_divided_once() -> None:
        if options.shard[1] > 1 and is_divided_again():
            raise UsageError(
                "`shard` has divided the rows, and Keras' distribution would divide them again.\n"
                "Set `distribution.auto_shard_dataset = False` before you load them."
            )

    check_divided_once()

    def begin() -> np.int64:
        return np.int64(schedule.first_epoch(next(iterations)))

    def call(number: np.int64, first_epoch: np.int64) -> list[Any]:
        check_divided_once()  # The distribution may be set after the pipeline is made.
        return list(read(*schedule.fetch(int(number), int(first_epoch))))

    @no_autograph
    def fetch(number: Any, first_epoch: Any = schedule.start_epoch) -> tuple[Any, ...]:
        types = [spec.dtype for spec in specs]
        found = tf.numpy_function(call, [number, first_epoch], types, stateful=False)
        for tensor, spec in zip(found, specs, strict=True):
            tensor.set_shape(spec.shape)
        return tuple(found)

    numbers = tf.data.Dataset.range(schedule.fetches.start, schedule.fetches.stop)
    if varies:
        # The epoch is drawn once and then travels as data, so a checkpoint restores it. The call
        # claims to be stateless for that checkpoint's sake; its argument prevents constant folding.
        draw = no_autograph(
            lambda zero: tf.numpy_function(lambda _: begin(), [zero], tf.int64, False)
        )
        epochs = tf.data.Dataset.range(1).map(draw).flat_map(no_autograph(_for_ever))
        numbers = tf.data.Dataset.zip(numbers, epochs)
    return numbers.map(fetch, _FETCHERS, deterministic=True)


def _finished(dataset: Any, schedule: Schedule, options: CheckedOptions) -> Any:
    """Declares the cardinality, and turns auto-sharding off if `shard` has divided the rows."""
    length = tf.data.INFINITE_CARDINALITY if schedule.length is None else schedule.length
    policy = tf.data.experimental.AutoShardPolicy
    settings = tf.data.Options()
    divided = options.shard[1] > 1
    settings.experimental_distribute.auto_shard_policy = policy.OFF if divided else policy.DATA
    return dataset.apply(tf.data.experimental.assert_cardinality(length)).with_options(settings)


def parse(projection: Projection, manifest: Manifest, serialized: Any) -> Any:
    """The element for a vector of records, or the unbatched element for a single one."""
    try:
        serialized = tf.convert_to_tensor(serialized, tf.string)
    except (TypeError, ValueError) as error:
        raise UsageError("parse takes serialized records: bytes, or a string tensor.") from error
    if (serialized.shape.rank or 0) > 1:
        raise UsageError(
            f"parse takes one record or a vector of them, but got the shape {serialized.shape}. "
            "Flatten it with tf.reshape(serialized, [-1])."
        )
    records = _as_vector(serialized)
    if manifest.adopted is None:
        columns = parse_columns(projection.forms, layout_of(manifest.schema), records)
    else:
        columns = parse_adopted(projection.forms, manifest.adopted["feature_lists"], records)
    if serialized.shape.rank != 0:
        return projection.pack(tensors.batch_tensors(columns))
    row = tf.nest.map_structure(lambda tensor: tensor[0], tensors.sliceable_tensors(columns))
    return projection.pack(_finished_row(projection, row))


def _as_vector(serialized: Any) -> Any:
    return serialized if serialized.shape.rank else tf.reshape(serialized, [-1])


def _for_ever(epoch: Any) -> Any:
    return tf.data.Dataset.from_tensors(tf.reshape(epoch, [])).repeat()


def _columns(step_reader: StepReader, records: Any) -> list[tensors.TensorColumn]:
    if step_reader.feed.numbers:
        return number_columns(step_reader.projection.forms, records)
    return parse_columns(step_reader.projection.forms, step_reader.layout, records)


def _batches(fetches: Any, step_reader: StepReader) -> Any:
    """A dataset of batches: each fetch is cut into its steps, which are parsed in parallel."""
    options, projection = step_reader.options, step_reader.projection
    size = None if options.remainder == "keep" else options.batch_size

    @no_autograph
    def cut(records: Any, weights: Any, bounds: Any, seeds: Any) -> Any:
        slices = tf.data.Dataset.from_tensor_slices((bounds[:-1], bounds[1:], seeds))
        return slices.map(no_autograph(lambda a, b, seed: (records[a:b], weights[a:b], seed)))

    @no_autograph
    def parse_batch(records: Any, weights: Any, seed: Any) -> Any:
        records.set_shape([size, *records.shape[1:]])
        weights.set_shape([size])
        values = tensors.batch_tensors(_columns(step_reader, records))
        element = projection.pack(values | {WEIGHT: weights})
        return element if options.map is None else (element, seed)

    return fetches.flat_map(cut).map(parse_batch, _PARSERS, deterministic=True)


def _rows(fetches: Any, step_reader: StepReader) -> Any:
    """A dataset of single rows. It parses whole fetches and slices them, which is faster."""
    projection, seeded = step_reader.projection, step_reader.options.map is not None
    finishing = any(tensors.needs_finishing(f) or 0 in f.shape for f in projection.forms.values())
    specs: dict[str, Any] = {}
    # tf.data's unbatch crashes on rows of no size, so those are made afresh afterwards. Their
    # shapes are the parsed ones: a row's spec may leave open a dimension that all rows share.
    hollow: dict[str, Any] = {}

    def arranged(values: dict[str, Any], seed: Any) -> Any:
        return (projection.pack(values), seed) if seeded else projection.pack(values)

    @no_autograph
    def parse_fetch(records: Any, weights: Any, _: Any, seeds: Any) -> Any:
        columns = _columns(step_reader, records)
        values = tensors.sliceable_tensors(columns)
        specs.update({key: _sliced_spec(values[key]) for c in columns for key in c.form.masks})
        for key, value in values.items():
            if isinstance(value, tf.Tensor) and 0 in value.shape[1:]:
                hollow[key] = _sliced_spec(value)
        values = {WEIGHT: weights} | values | dict.fromkeys(hollow, weights)
        return (values, seeds) if finishing else arranged(values, seeds)

    @no_autograph
    def finish(sliced: dict[str, Any], seed: Any) -> Any:
        row = _finished_row(projection, sliced)
        row |= {key: tf.zeros(spec.shape, spec.dtype) for key, spec in hollow.items()}
        return arranged({key: _encoded(value, specs[key]) for key, value in row.items()}, seed)

    rows = fetches.map(parse_fetch, _FETCHERS, deterministic=True).unbatch()
    specs[WEIGHT] = tf.TensorSpec([], tf.float32)
    specs |= {name: tensors.row_spec(form) for name, form in projection.forms.items()}
    rows = rows.map(finish) if finishing else rows
    # What tracing infers may say more or less than the spec that was saved, so that is declared.
    spec = nests.pack(projection.nest, specs)
    declared = tensors.with_none_specs((spec, tf.TensorSpec([2], tf.int32)) if seeded else spec)
    exact = tf.data.experimental.from_variant(tf.data.experimental.to_variant(rows), declared)
    exact.undeclared = rows  # Keeps the caches alive for as long as the result.
    return exact


def _finished_row(projection: Projection, sliced: dict[str, Any]) -> dict[str, Any]:
    forms = projection.forms
    return sliced | {name: tensors.finish_row(form, sliced[name]) for name, form in forms.items()}


def _sliced_spec(batch: Any) -> Any:
    if isinstance(batch, tf.RaggedTensor):
        rank, splits = batch.ragged_rank - 1, batch.row_splits.dtype
        return tf.RaggedTensorSpec(batch.shape[1:], batch.dtype, rank, splits)
    return tf.TensorSpec(batch.shape[1:], batch.dtype)


def _encoded(value: Any, spec: Any) -> Any:
    """Encodes a ragged row of ragged rank 0 as a variant, since `map` would leave it dense."""
    if not isinstance(spec, tf.RaggedTensorSpec) or spec.ragged_rank:
        return value
    return tf.raw_ops.RaggedTensorToVariant(
        rt_nested_splits=[], rt_dense_values=value, batched_input=False
    )
