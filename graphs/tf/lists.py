"""Arithmetic on lists that are held as flat values and offsets.

tf.RaggedTensor would add assertions to a graph, which tie one feature's operations to another's.
"""

from typing import Any

from shardmill.graphs.tensorflow_import import tensorflow


def offsets_from(lengths: Any) -> Any:
    tf = tensorflow()
    return tf.pad(tf.cumsum(tf.cast(lengths, tf.int64)), [[1, 0]])


def lengths_of(offsets: Any) -> Any:
    return offsets[1:] - offsets[:-1]


def owners(offsets: Any) -> Any:
    """For each entry of the lists with these offsets, the number of its list."""
    tf = tensorflow()
    ends = offsets[1:]
    return tf.cumsum(tf.math.unsorted_segment_sum(tf.ones_like(ends), ends, offsets[-1] + 1))[:-1]


def ranges(starts: Any, lengths: Any) -> Any:
    """`lengths[i]` positions from each `starts[i]`, one run after the other."""
    tf = tensorflow()
    return tf.raw_ops.RaggedRange(
        starts=starts, limits=starts + lengths, deltas=tf.constant(1, tf.int64)
    ).rt_dense_values


def segment_sum(values: Any, segments: Any, count: Any) -> Any:
    return tensorflow().math.unsorted_segment_sum(values, segments, count)
