"""Reads a table of plain numbers block by block, without making an object for each record."""

from collections.abc import Collection, Sequence

import numpy as np

from shardmill.reader.blocks import BlockSource, records_in
from shardmill.reader.holders import ObjectHolder, RecordHolder
from shardmill.reader.selection import BlockSlice
from shardmill.records.example.decode import Decoder
from shardmill.records.example.lanes import Lane
from shardmill.records.example.layout import is_raw, wire_of
from shardmill.records.example.uniform import UniformDecoder
from shardmill.records.manifest import Shard, Stored
from shardmill.schemas.features import Feature


def is_plain_number(feature: Feature) -> bool:
    """Whether every record holds the feature as one int64 or one float, under its own name."""
    is_single = feature.is_scalar and not feature.optional
    return is_single and not is_raw(feature) and not feature.dtype.is_text


class NumberSource(BlockSource):
    """A BlockSource that returns records already decoded, for features that are plain numbers.

    Each item of its arrays is one row: an int64 for each feature, which for a float holds its bits.
    """

    def __init__(self, stored: Stored, cache: bool | str, names: Collection[str]) -> None:
        super().__init__(stored, cache)
        self.wires = {name: wire_of(stored.manifest.schema[name]) for name in names}
        self.item = np.dtype(f"V{8 * len(names)}")
        self._uniform, self._decoder = UniformDecoder(self.wires), Decoder.of(stored, names)

    def __reduce__(self) -> tuple[object, ...]:
        return NumberSource, (self.stored, self._cache, list(self.wires))

    def holder(self, block_slices: Sequence[BlockSlice]) -> RecordHolder:
        return ObjectHolder(block_slices, self.read, self.item)

    def matrix(self, items: np.ndarray) -> np.ndarray:
        """Views this source's items as an int64 matrix of [rows, features]."""
        return items.view(np.int64).reshape(len(items), len(self.wires))

    def lanes(self, items: np.ndarray) -> dict[str, Lane]:
        """Converts this source's items to one lane for each feature, for `Decoder.parts`."""
        return {
            name: Lane(bits.astype(np.int32).view(np.float32) if wire == "float" else bits)
            for (name, wire), bits in zip(
                self.wires.items(), self.matrix(items).T.copy(), strict=True
            )
        }

    def _read(self, shard: Shard, number: int) -> np.ndarray:
        block = self._block(shard, number)
        if (matrix := self._uniform.decode(block)) is None:
            lanes = self._decoder.lanes(records_in(block))
            self._decoder.parts(lanes)  # Raises if a record lacks one of the features.
            columns = (lanes[name].values for name in self.wires)
            matrix = np.stack([column.view(f"i{column.itemsize}") for column in columns], axis=1)
        return np.ascontiguousarray(matrix, np.int64).view(self.item).reshape(-1)
