"""Feeds: the records at any positions of an epoch, from one dataset or from a mixture."""

import copy
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from shardmill.reader.blocks import BlockSource
from shardmill.reader.number_rows import NumberSource, is_plain_number
from shardmill.reader.options import CheckedOptions
from shardmill.reader.order.mixing import MixedOrder
from shardmill.reader.order.randomness import key_of
from shardmill.reader.order.windows import ShuffledRecords
from shardmill.reader.selection import Selection
from shardmill.records.example.decode import Decoder
from shardmill.records.manifest import Stored
from shardmill.schemas.columns.parts import Parts, put_together, take_apart
from shardmill.schemas.features import RowSchema


class Feed:
    """Supplies one worker with the records of one dataset. It is thread-safe.

    The worker draws from its own share of the selection, or from all of it if there is a
    `global_batch_size`.
    """

    def __init__(self, stored: Stored, selection: Selection, options: CheckedOptions) -> None:
        worker, workers = shard = (0, 1) if options.global_batch_size else options.shard
        self._own = selection.cut(*(at * selection.rows // workers for at in (worker, worker + 1)))
        self._first_row, self._options = selection.cut(0, 1), options
        self.key, self.rows = key_of(options.seed, *shard), self._own.rows
        self.source = BlockSource(stored, options.cache)
        self.source.check_sizes(self._own)
        self.row_bytes = self.source.row_bytes(self._own)
        self._shuffled: ShuffledRecords | None = None
        self._decoders: dict[tuple[str, ...], Decoder] = {}

    def prefer_numbers(self, names: Collection[str]) -> None:
        """Switches to the faster NumberSource, if all these features are plain numbers.

        The first block's records must also be all of one length.
        """
        stored, first = self.source.stored, next(self.source.block_slices(self._own), None)
        features = [stored.manifest.schema[name] for name in names]
        if (
            first
            and features
            and all(map(is_plain_number, features))
            and not stored.manifest.adopted
        ):
            lengths = self.source.index(first.shard).block_lengths(first.block)
            if lengths.min() == lengths.max():
                self.source = NumberSource(stored, self._options.cache, names)

    @property
    def numbers(self) -> int:
        """How many numbers a row of `for_tensorflow` has; 0 if it is a serialized record."""
        return len(self.source.wires) if isinstance(self.source, NumberSource) else 0

    def opened(self) -> "Feed":
        """A copy that is ready to `gather`. It holds its own shuffle windows until `release`."""
        opened, options = copy.copy(self), self._options
        if options.shuffle:
            takes_all = not options.global_batch_size or options.shard[1] == 1
            opened._shuffled = ShuffledRecords(
                self.source, self._own, self.key, takes_all=takes_all
            )
        return opened

    def release(self, *, blocks_too: bool = False) -> None:
        if self._shuffled is not None:
            self._shuffled.release()
        if blocks_too:
            self.source.release()

    def gather(self, epoch: int, positions: np.ndarray) -> np.ndarray:
        """The records at rising positions of an epoch."""
        if self._shuffled is None:
            return self.source.gather(self._own, positions)
        return self._shuffled.gather(epoch, positions)

    def any_record(self) -> np.ndarray:
        """The selection's first record, in an array, to pad a batch that has no row of its own."""
        return self.source.gather(self._first_row, np.zeros(1, np.int64))

    def parts(self, records: np.ndarray, names: Collection[str]) -> dict[str, Parts]:
        """Decodes the named features of records that `gather` returned."""
        if (key := tuple(names)) not in self._decoders:
            self._decoders[key] = Decoder.of(self.source.stored, names)
        if isinstance(self.source, NumberSource):
            return self._decoders[key].parts(self.source.lanes(records))
        return self._decoders[key].decode(records)

    def for_tensorflow(self, records: np.ndarray) -> np.ndarray:
        """Gathered records as tf.data takes them: serialized, or as a matrix of numbers."""
        return self.source.matrix(records) if isinstance(self.source, NumberSource) else records


class MixedFeed:
    """Interleaves several feeds by their shares, behind the same interface as `Feed`.

    Each record that it returns is paired with the number of its feed. An epoch of the mixture is
    the next `epoch_rows` rows, while each feed goes through its own epochs.
    """

    numbers = 0
    _ITEM = np.dtype([("record", object), ("feed", np.int32)])

    def __init__(
        self, feeds: Sequence[Feed], shares: tuple[int, ...], schema: RowSchema, epoch_rows: int
    ) -> None:
        self._feeds, self._schema, self._epoch_rows = feeds, schema, epoch_rows
        self._order = MixedOrder(shares)
        self.key, self.row_bytes = feeds[0].key, max(feed.row_bytes for feed in feeds)

    def opened(self) -> "MixedFeed":
        opened = copy.copy(self)
        opened._feeds = [feed.opened() for feed in self._feeds]
        return opened

    def release(self, *, blocks_too: bool = False) -> None:
        for feed in self._feeds:
            feed.release(blocks_too=blocks_too)

    def gather(self, epoch: int, positions: np.ndarray) -> np.ndarray:
        found: Any = np.empty(len(positions), self._ITEM)
        found["feed"], turns = self._order.turns(positions + epoch * self._epoch_rows)
        for number, feed in enumerate(self._feeds):
            places = np.flatnonzero(found["feed"] == number)
            epochs, rows = np.divmod(turns[places], feed.rows)
            for own in np.unique(epochs).tolist():
                found["record"][places[epochs == own]] = feed.gather(own, rows[epochs == own])
        return np.asarray(found)

    def any_record(self) -> np.ndarray:
        return self.gather(0, np.zeros(1, np.int64))

    def parts(self, records: Any, names: Collection[str]) -> dict[str, Parts]:
        each = [
            feed.parts(records["record"][records["feed"] == number], names)
            for number, feed in enumerate(self._feeds)
        ]
        order, found = np.argsort(np.argsort(records["feed"], kind="stable")), {}
        for feature in (self._schema[name] for name in names):
            column = pa.concat_arrays([put_together(feature, own[feature.name]) for own in each])
            found[feature.name] = take_apart(feature, column.take(order))
        return found

    def for_tensorflow(self, records: Any) -> np.ndarray:
        return np.ascontiguousarray(records["record"])
