"""Tables that replace each value by its position among some keys."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from shardmill.graphs.tensorflow_import import tensorflow
from shardmill.graphs.values import Tensor, to_tensor
from shardmill.schemas.dtypes import Values


@dataclass(frozen=True)
class Table:
    """A lookup, and what a saved graph must keep for it."""

    lookup: Callable[[Tensor], Tensor]
    resources: tuple[Any, ...] = ()


def table_of(keys: Values, first: int = 0, default: int = -1) -> Table:
    """Gives `first` plus each value's position among the distinct `keys`, or else `default`."""
    tf = tensorflow()
    if not len(keys):  # TensorFlow has no empty table.
        return Table(lambda values: tf.ones_like(values, tf.int64) * default)

    class Pairs(tf.lookup.KeyValueTensorInitializer):  # type: ignore[name-defined]
        """Makes the keys inside the graph. Saving a tensor of strings takes a call for each."""

        def initialize(self, table: Any) -> Any:
            return tf.raw_ops.LookupTableImportV2(
                table_handle=table.resource_handle,
                keys=to_tensor(keys),
                values=tf.range(first, first + len(keys), dtype=tf.int64),
            )

    with tf.init_scope():
        pairs = Pairs([], [], tf.int64 if isinstance(keys, np.ndarray) else tf.string, tf.int64)
        table = tf.lookup.StaticHashTable(pairs, default)
    return Table(table.lookup, (table,))


def table_in(path: str, first: int, most: int, default: int) -> Table:
    """As `table_of`, with keys that the graph reads from a vocabulary's file.

    The file's `first` entries are skipped, and up to `most` keys follow them.
    """
    tf = tensorflow()

    class Lines(tf.lookup.KeyValueTensorInitializer):  # type: ignore[name-defined]
        def initialize(self, table: Any) -> Any:
            # TensorFlow has no empty table, so with no token this last key stays, as the default.
            records = tf.data.TFRecordDataset(asset.asset_path, "GZIP").skip(first)
            keys = records.concatenate(tf.data.Dataset.from_tensors(b"")).batch(most + 1)
            keys = keys.get_single_element()
            size = tf.size(keys, tf.int64) - 1
            ids = tf.where(size > 0, tf.range(tf.maximum(size, 1)) + first, np.int64(default))
            return tf.raw_ops.LookupTableImportV2(
                table_handle=table.resource_handle, keys=keys[: tf.size(ids)], values=ids
            )

    with tf.init_scope():
        asset = tf.saved_model.Asset(path)
        table = tf.lookup.StaticHashTable(Lines([], [], tf.string, tf.int64), default)
    return Table(table.lookup, (asset, table))
