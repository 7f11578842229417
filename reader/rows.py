"""Random access to rows through the block indexes, without TensorFlow."""

import copy
import operator
import zlib
from collections.abc import Iterable, Iterator, Sequence
from decimal import Decimal
from typing import Any

import numpy as np

from shardmill.reader.blocks import BlockSource
from shardmill.reader.grain_internals import GrainBatchedReads
from shardmill.reader.numpy.torch_values import DTYPES_TO_CONVERT, for_torch
from shardmill.reader.options import CheckedOptions, Names
from shardmill.reader.projection import project
from shardmill.reader.row_values import natural_rows
from shardmill.reader.selection import select
from shardmill.records.example.decode import Decoder
from shardmill.records.manifest import Stored, absent_from
from shardmill.schemas import nests
from shardmill.schemas.errors import ShardmillError, UsageError, quoted
from shardmill.schemas.features import Feature

# Up to this many records are decoded faster one by one than in lock step.
_FEW_ROWS = 8


class RowIndexError(UsageError, IndexError):
    """A row number is out of range. It is an IndexError, as the sequence protocol requires."""


class RowTypeError(ShardmillError, TypeError):
    """A row was asked for by something other than its number."""


class Rows(GrainBatchedReads, Sequence[Any]):
    """A split's rows: NumPy values, `str` for text and None for whatever is missing.

    It is picklable and thread-safe, and serves as a PyTorch map-style dataset or a Grain source.
    A slice is another Rows, and a list of numbers gives a list of rows.
    """

    def __init__(
        self, stored: Stored, split: str, features: Names | None, label: Names | bool | None
    ) -> None:
        schema = stored.manifest.schema
        self._selection = select(stored.manifest, split)
        options = CheckedOptions(features=features, label=label)
        projection = project(stored.manifest, self._selection.splits, options)
        self._nest = projection.nest
        absent = absent_from(self._selection.splits.values())
        markers = [name for name in nests.markers(self._nest) if name not in absent]
        self._features = [schema[name] for name in dict.fromkeys([*projection.forms, *markers])]
        self._unnatural = [f for f in self._features if not (f.is_scalar and f.dtype.is_number)]
        self._decoder = Decoder.of(stored, [feature.name for feature in self._features])
        self._source = BlockSource(stored)
        self._source.check_sizes(self._selection)
        self._positions = range(self._selection.rows)
        self._name = f"{stored.directory!r}, {split!r}"
        if stored.segments is not None:  # `where` may have left some out.
            names = "\n".join(segment.partition for segment in stored.segments)
            self._name += f", partitions {zlib.crc32(names.encode()):08x}"

    def __repr__(self) -> str:
        # Grain compares this text to tell whether a checkpoint belongs to a source.
        return f"Rows({self._name}, {self._positions})"

    def __len__(self) -> int:
        return len(self._positions)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            view = copy.copy(self)
            view._positions = self._positions[index]
            return view
        if isinstance(index, list | range) or getattr(index, "ndim", 0) == 1:
            return self._rows_at(index)
        record = self._source.record(self._selection, self._position(index))
        return nests.pack(self._nest, self._one(record))

    def __getitems__(self, indices: Iterable[Any]) -> list[Any]:
        """The rows with these numbers, reading no block twice. PyTorch's DataLoader calls this."""
        rows = self._rows_at(indices)
        converts = any(feature.dtype.name in DTYPES_TO_CONVERT for feature in self._features)
        return list(map(for_torch, rows)) if converts else rows

    def _rows_at(self, indices: Iterable[Any]) -> list[Any]:
        positions = np.array([self._position(index) for index in indices], np.int64)
        return self._decoded(self._source.gather(self._selection, positions))

    def __iter__(self) -> Iterator[Any]:
        positions = self._positions
        if positions.step != 1:
            yield from map(self.__getitem__, range(len(self)))
            return
        for block_slice in self._source.block_slices(
            self._selection.cut(positions.start, positions.stop)
        ):
            yield from self._decoded(self._source.read(block_slice))

    def _position(self, index: Any) -> int:
        try:
            if isinstance(index, bool):
                raise TypeError
            return self._positions[operator.index(index)]
        except IndexError:
            raise RowIndexError(f"There is no row {index}: there are {len(self):,} rows.") from None
        except TypeError:
            raise RowTypeError(
                f"Rows are found by number, but got {quoted(index)}. For a whole column, use "
                "to_numpy(split, features=[...])."
            ) from None

    def _decoded(self, records: np.ndarray) -> list[Any]:
        if len(records) <= _FEW_ROWS:
            return [nests.pack(self._nest, self._one(record)) for record in records]
        parts = self._decoder.decode(records)
        columns = [natural_rows(feature, parts[feature.name]) for feature in self._features]
        rows = (dict(zip(parts, values, strict=True)) for values in zip(*columns, strict=True))
        return [nests.pack(self._nest, row) for row in rows]

    def _one(self, record: bytes) -> dict[str, Any]:
        values = self._decoder.decode_one(record)
        for feature in self._unnatural:
            values[feature.name] = _natural(feature, values[feature.name])
        return values


def _natural(feature: Feature, value: Any) -> Any:
    """Converts a value from `Decoder.decode_one` to the form that `Rows` returns."""
    dtype = feature.dtype
    if not feature.is_scalar:
        return value if isinstance(value, np.ndarray) else natural_rows(feature, value)[0]
    if value is None or not (dtype.is_temporal or dtype.family == "decimal"):
        return value
    return Decimal(value) if dtype.is_text else dtype.to_natural(np.array([value]))[0]
