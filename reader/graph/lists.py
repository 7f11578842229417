"""Arithmetic on lists that are held as flat values and offsets.

tf.RaggedTensor would add assertions to a graph, which tie one feature's operations to another's.
"""

from dataclasses import replace

from shardmill.reader.graph.values import Tensor, Tensors
from shardmill.reader.tensorflow_import import tensorflow


def offsets_from(lengths: Tensor) -> Tensor:
    tf = tensorflow()
    return tf.pad(tf.cumsum(tf.cast(lengths, tf.int64)), [[1, 0]])


def lengths_of(offsets: Tensor) -> Tensor:
    return offsets[1:] - offsets[:-1]


def owners(offsets: Tensor) -> Tensor:
    """For each entry of the lists with these offsets, the number of its list."""
    tf = tensorflow()
    ends = offsets[1:]
    return tf.cumsum(tf.math.unsorted_segment_sum(tf.ones_like(ends), ends, offsets[-1] + 1))[:-1]


def ranges(starts: Tensor, lengths: Tensor) -> Tensor:
    """`lengths[i]` positions from each `starts[i]`, one run after the other."""
    tf = tensorflow()
    return tf.raw_ops.RaggedRange(
        starts=starts, limits=starts + lengths, deltas=tf.constant(1, tf.int64)
    ).rt_dense_values


def row_offsets(batch: Tensors) -> Tensor:
    """Where each row starts among the batch's values."""
    tf = tensorflow()
    starts = batch.offsets[0] if batch.offsets else tf.range(batch.rows + 1)
    for offsets in batch.offsets[1:]:
        starts = tf.gather(offsets, starts)
    return starts


def without_missing_values(batch: Tensors) -> Tensors:
    """A batch of lists with the missing single values left out."""
    if batch.present is None:
        return batch
    tf = tensorflow()
    offsets = (*batch.offsets[:-1], tf.gather(offsets_from(batch.present), batch.offsets[-1]))
    values = tf.gather(batch.values, tf.where(batch.present)[:, 0])
    return replace(batch.filled(values), offsets=offsets)
