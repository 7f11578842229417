"""`explode`: one row into many, each with one entry, sub-sequence or patch of some features."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.graphs.tensorflow_import import tensorflow
from shardmill.reader.augment.images import decode_image
from shardmill.rows.operations.tracked_rows import TrackedRows, features_of, require
from shardmill.schemas.columns.parts import (
    Parts,
    contiguous,
    nest,
    offsets_of,
    positions_in,
    put_together,
    shapes_of,
    take_apart,
    text_array,
    text_buffers,
    unnest,
)
from shardmill.schemas.columns.tensor_columns import dense_column
from shardmill.schemas.dtypes import BYTES, INT64, STRING, parse_dtype
from shardmill.schemas.errors import UsageError, quoted
from shardmill.schemas.faults import Fault
from shardmill.schemas.features import Feature, RowSchema
from shardmill.schemas.spec.operations import Explode

_MAX_PIXELS = 25_000_000


@dataclass(frozen=True)
class Exploder:
    """Makes several rows of each: the named features are cut alike, and the others repeated."""

    spec: Explode
    where: str

    @property
    def _sizes(self) -> np.ndarray:
        return np.array(self.spec.size or [1])

    def schema(self, schema: RowSchema) -> RowSchema:
        index = [Feature(self.spec.index, INT64)] if self.spec.index else []
        if self.spec.index in schema:
            raise UsageError(f"{self.where}: the source already has {quoted(self.spec.index)}.")
        pieces = [
            replace(schema[f.name], nullable=()) if _is_text(schema[f.name]) else self._piece(f)
            for f in self._features(schema)
        ]
        if self.spec.by and not any(_is_text(schema[piece.name]) for piece in pieces):
            raise UsageError(f"{self.where}: `by` is for cutting text. Remove it.")
        return schema.updated([*pieces, *index])

    def apply(self, rows: TrackedRows, schema: RowSchema, piece_bytes: int) -> Iterator[pa.Table]:
        features = [f for f in self._features(schema) if f.name in rows.table.schema.names]
        for feature in (f for f in features if schema[f.name].is_scalar):
            if feature.dtype == STRING:
                rows.put(feature.name, self._split(contiguous(rows.table[feature.name])))
            else:
                self._decode(rows, feature)
        if not features:
            require(rows.table, schema.resolve(self.spec.features, self.where), self.where)
        if not len(rows.table):
            return
        extents = [self._extents(feature, rows.table) for feature in features]
        uneven = np.flatnonzero(
            np.any([(other != extents[0]).any(axis=1) for other in extents], axis=0)
        )
        reason = "the features to explode differ in length"
        rows.reject(
            [Fault(row, features[-1].name, reason, "make them agree") for row in uneven.tolist()]
        )
        table, extent = rows.table.combine_chunks(), np.delete(extents[0], uneven, axis=0)
        strides = np.broadcast_to(self.spec.stride or self._sizes, self._sizes.shape)
        grid = self._grid(extent, strides)
        counts = grid.prod(axis=1)
        rows.filtered["explode"] += int((counts == 0).sum())
        rows.added += int(np.maximum(counts - 1, 0).sum())
        parents, numbers = (
            np.repeat(np.arange(len(table)), counts),
            positions_in(offsets_of(counts)),
        )
        cut = sum(table[feature.name].nbytes for feature in features)
        repeated = (features_of(table).nbytes - cut) / max(len(table), 1)
        each = repeated + cut * self._sizes.prod() / max(extent.prod(axis=1).sum(), 1)
        step = max(1, int(piece_bytes / max(each, 8) / 4))
        parts = {f.name: take_apart(f, table[f.name]) for f in features if f.kind == "dense"}
        for start in range(0, len(parents), step):
            own, number = parents[start : start + step], numbers[start : start + step]
            corners = _unravel(number, grid[own]) * strides
            lengths = np.minimum(self._sizes, extent[own] - corners)
            columns = {
                feature.name: self._cut_dense(feature, parts[feature.name], own, corners, lengths)
                if feature.kind == "dense"
                else self._cut_ragged(contiguous(table[feature.name]), own, corners, lengths)
                for feature in features
            }
            if self.spec.size:
                joint = pa.scalar(" " if self.spec.by == "word" else "", pa.large_string())
                texts = (name for name in columns if _is_text(schema[name]))
                columns |= {name: pc.binary_join(columns[name], joint) for name in texts}
            kept = {
                name: columns[name] if name in columns else table[name].take(own)
                for name in table.column_names
            }
            yield pa.table(kept | ({self.spec.index: number} if self.spec.index else {}))

    def _grid(self, extent: np.ndarray, strides: np.ndarray) -> np.ndarray:
        """How many parts each row gives along each dimension."""
        beyond = extent - self._sizes
        if self.spec.remainder == "drop":
            return np.where(beyond < 0, 0, beyond // strides + 1)
        covering = np.minimum(np.maximum(-(-beyond // strides), 0) + 1, -(-extent // strides))
        return np.where(extent > 0, covering, 0)

    def _features(self, schema: RowSchema) -> list[Feature]:
        """The features to cut. An encoded image counts as its RGB pixels, and text as a list."""
        features = [schema[name] for name in schema.resolve(self.spec.features, self.where)]
        pixels = Feature("", parse_dtype("uint8"), shape=(None, None, 3))
        is_patches = len(self._sizes) == 2
        features = [
            replace(pixels, name=f.name) if is_patches and f.is_scalar and f.dtype == BYTES else f
            for f in features
        ]
        if self.spec.by:
            features = [
                replace(f, kind="ragged", shape=(None,)) if _is_text(f) else f for f in features
            ]
        for feature in features:
            most = {"dense": feature.rank, "ragged": 1, "sparse": 0}[feature.kind]
            if len(self._sizes) > most:
                raise UsageError(
                    f"{self.where}: {quoted(feature.name)} is {feature.describe()}, which can't be "
                    f"cut along {len(self._sizes)} dimension(s). "
                    + (
                        "To cut text, add `by: word` or `by: character`."
                        if _is_text(feature)
                        else "Name a list or a dense tensor."
                    )
                )
        return features

    def _piece(self, feature: Feature) -> Feature:
        """The feature that one entry, sub-sequence or patch of `feature` is."""
        inner = tuple(level for level in feature.nullable if level)
        if self.spec.size:
            dims = self.spec.size if self.spec.remainder == "drop" else [None] * len(self.spec.size)
            return replace(
                feature,
                shape=(*dims, *feature.shape[len(dims) :]),
                nullable=inner,
                stored_shape=None,
            )
        shape, nullable = feature.shape[1:], tuple(level - 1 for level in inner)
        inner_dims = min(feature.inner_dims, max(len(shape) - 1, 0))
        return replace(
            feature,
            kind=feature.kind if shape else "dense",
            shape=shape,
            nullable=nullable,
            inner_dims=inner_dims,
            stored_shape=None,
        )

    def _extents(self, feature: Feature, table: pa.Table) -> np.ndarray:
        parts = take_apart(feature, table[feature.name])
        if feature.kind == "ragged":
            return np.diff(parts.offsets[0])[:, None]
        return shapes_of(feature, parts)[:, : len(self._sizes)]

    def _cut_ragged(
        self,
        column: pa.Array,
        own: np.ndarray,
        corners: np.ndarray,
        lengths: np.ndarray,
    ) -> pa.Array:
        starts, entries = unnest(column)
        taken = entries.take(_ranges(starts[own] + corners[:, 0], lengths[:, 0]))
        return nest(offsets_of(lengths[:, 0]), taken) if self.spec.size else taken

    def _cut_dense(
        self,
        feature: Feature,
        parts: Parts,
        own: np.ndarray,
        corners: np.ndarray,
        lengths: np.ndarray,
    ) -> pa.Array:
        whole = shapes_of(feature, parts)[own]
        shapes = np.concatenate([lengths, whole[:, lengths.shape[1] :]], axis=1)
        # Along the last dimension that is cut, and all after it, a piece's values lie together.
        last = lengths.shape[1] - 1
        runs = lengths[:, :last].prod(axis=1)
        piece = np.repeat(np.arange(len(own)), runs)
        coordinates = corners[piece]
        coordinates[:, :last] += _unravel(positions_in(offsets_of(runs)), lengths[piece, :last])
        starts = np.zeros(len(piece), np.int64)
        for axis in range(last + 1):
            starts = starts * whole[piece, axis] + coordinates[:, axis]
        starts = starts * whole[piece, last + 1 :].prod(axis=1) + parts.offsets[0][own[piece]]
        values = parts.values.take(_ranges(starts, shapes[piece, last:].prod(axis=1)))
        result, offsets = self._piece(feature), offsets_of(shapes.prod(axis=1))
        shapes = shapes if self.spec.size else shapes[:, 1:]
        return put_together(result, Parts(values, [offsets] if result.rank else [], {}, shapes))

    def _split(self, texts: pa.Array) -> pa.Array:
        if self.spec.by == "word":
            offsets, pieces = unnest(pc.utf8_split_whitespace(texts))
            is_word = np.asarray(pc.binary_length(pieces)) > 0
            return nest(offsets_of(is_word)[offsets], pieces.filter(is_word))
        offsets, data = text_buffers(STRING.to_values(texts))
        is_first = data & 0xC0 != 0x80
        starts = np.append(np.flatnonzero(is_first), len(data))
        return nest(offsets_of(is_first)[offsets], text_array(starts, data, pa.large_string()))

    def _decode(self, rows: TrackedRows, feature: Feature) -> None:
        images: list[np.ndarray | None] = []
        faults = []
        for row, data in enumerate(rows.table[feature.name].to_pylist()):
            images.append(None)
            try:
                if data is not None:
                    images[-1] = decode_image(data, max_pixels=_MAX_PIXELS).numpy()
            except tensorflow().errors.OpError:
                reason = f"the image can't be decoded, or has over {_MAX_PIXELS:,} pixels"
                faults.append(Fault(row, feature.name, reason, "replace or remove the file"))
        rows.put(feature.name, dense_column(feature, images))
        rows.reject(faults)


def _is_text(feature: Feature) -> bool:
    return feature.is_scalar and feature.dtype == STRING


def _ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """The numbers of each range, one range after another."""
    offsets = offsets_of(lengths)
    numbers: np.ndarray = np.repeat(starts - offsets[:-1], lengths) + np.arange(offsets[-1])
    return numbers


def _unravel(numbers: np.ndarray, shapes: np.ndarray) -> np.ndarray:
    """Each number as coordinates within its own shape."""
    coordinates = np.empty(shapes.shape, np.int64)
    for axis in reversed(range(shapes.shape[1])):
        numbers, coordinates[:, axis] = np.divmod(numbers, shapes[:, axis])
    return coordinates
