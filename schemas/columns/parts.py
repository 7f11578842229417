"""A column taken apart into flat arrays: the form that codecs, tensors and hashes all work on."""

from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.schemas.dtypes import Values
from shardmill.schemas.features import Feature


@dataclass
class Parts:
    """One feature's values for a batch of rows.

    A missing single value holds a placeholder (zero or empty) in `values`. A missing list or
    tensor holds nothing, and its shape is all zeros.

    Attributes:
      values: The single values of all rows, flat and in row-major order.
      offsets: For each level of lists, where each entry starts in the level below; each begins at
        0. A scalar has none, a ragged feature one for each dimension, any other feature one.
      valid: For each level that misses something, which of its entries are there.
      shapes: [rows, rank], where the feature `has_shapes`.
      indices: [len(values), rank], for a sparse feature.
    """

    values: Values
    offsets: list[np.ndarray] = field(default_factory=list)
    valid: dict[int, np.ndarray] = field(default_factory=dict)
    shapes: np.ndarray | None = None
    indices: np.ndarray | None = None

    @property
    def rows(self) -> int:
        return self.entries(0)

    def entries(self, level: int) -> int:
        """How many entries a level has. Level 0 is the rows, and the last the values."""
        return len(self.offsets[level]) - 1 if level < len(self.offsets) else len(self.values)

    def row_offsets(self, level: int | None = None) -> np.ndarray:
        """Where each row starts among the entries of a level (by default, among `values`)."""
        above = self.offsets[:level]
        starts = above[0] if above else np.arange(self.rows + 1)
        for offsets in above[1:]:
            starts = offsets[starts]
        return starts

    def rows_of(self, entries: np.ndarray, level: int | None = None) -> np.ndarray:
        """The row that holds each of the given entries of a level."""
        return np.searchsorted(self.row_offsets(level), entries, side="right") - 1

    @property
    def present(self) -> np.ndarray | None:
        """A mask of the `values` that are not missing, or None if the parts have no such mask."""
        return self.valid.get(len(self.offsets))

    def is_valid(self, level: int) -> np.ndarray:
        """Which entries of a level are not missing."""
        found = self.valid.get(level)
        return np.ones(self.entries(level), bool) if found is None else found

    def incomplete_rows(self) -> int:
        """How many rows miss something, at any level."""
        incomplete = np.zeros(self.rows, bool)
        for level, valid in self.valid.items():
            incomplete[self.rows_of(np.flatnonzero(~valid), level)] = True
        return int(incomplete.sum())


def offsets_of(lengths: np.ndarray) -> np.ndarray:
    """Where each list of these lengths starts, followed by the total length."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def positions_in(offsets: np.ndarray) -> np.ndarray:
    """For each entry of the lists with these offsets, its position in its own list."""
    return np.arange(offsets[-1]) - np.repeat(offsets[:-1], np.diff(offsets))


def contiguous(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    """A column as one Arrow array. It is copied only if it has several chunks."""
    if not isinstance(column, pa.ChunkedArray):
        return column
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def validity(array: pa.Array) -> np.ndarray | None:
    """Which entries are not null; None if all are there."""
    return array.is_valid().to_numpy(zero_copy_only=False) if array.null_count else None


def unnest(lists: pa.Array) -> tuple[np.ndarray, pa.Array]:
    """The offsets and entries of any Arrow list array, where a null list is an empty one."""
    lengths = pc.fill_null(pc.list_value_length(lists), 0).to_numpy()
    return offsets_of(lengths), pc.list_flatten(lists)


def nest(offsets: np.ndarray, entries: pa.Array, valid: np.ndarray | None = None) -> pa.Array:
    """A list array of `entries`, null where `valid` is false. This is the inverse of `unnest`."""
    mask = None if valid is None else pa.array(~valid)
    return pa.LargeListArray.from_arrays(offsets, entries, mask=mask)


def text_buffers(array: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """The offsets, from 0, and the bytes of a large string or large binary array."""
    _, offsets_buffer, data = array.buffers()
    if not len(array):
        return np.zeros(1, np.int64), np.empty(0, np.uint8)
    offsets = np.frombuffer(offsets_buffer, np.int64, len(array) + 1, array.offset * 8)
    content = np.frombuffer(data or b"", np.uint8)[offsets[0] : offsets[-1]]
    return (offsets - offsets[0] if offsets[0] else offsets), content


def text_array(
    offsets: np.ndarray, data: np.ndarray | bytes, type_: pa.DataType | None = None
) -> pa.Array:
    """The inverse of `text_buffers`; large binary unless `type_` says otherwise."""
    buffers = [None, pa.py_buffer(np.ascontiguousarray(offsets, np.int64)), pa.py_buffer(data)]
    return pa.Array.from_buffers(type_ or pa.large_binary(), len(offsets) - 1, buffers)


def take_apart(feature: Feature, column: pa.Array | pa.ChunkedArray) -> Parts:
    """The parts of a column of type `feature.column_type`."""
    array = contiguous(column)
    if pa.types.is_dictionary(array.type):
        array = array.dictionary_decode()
    members = {}
    if pa.types.is_struct(array.type):
        members = dict(zip(array.type.names, array.flatten(), strict=True))
        array = members["values"]
    parts = Parts(None)
    while True:
        if (valid := validity(array)) is not None:
            parts.valid[len(parts.offsets)] = valid
        if not pa.types.is_large_list(array.type):
            break
        offsets, array = unnest(array)
        parts.offsets.append(offsets)
    parts.values = feature.dtype.to_values(array)
    if "shape" in members:
        parts.shapes = np.zeros((parts.rows, feature.rank), np.int64)
        dims = pc.list_flatten(members["shape"]).to_numpy()
        parts.shapes[parts.is_valid(0)] = dims.reshape(-1, feature.rank)
    if "indices" in members:
        indices = pc.list_flatten(members["indices"]).to_numpy()
        parts.indices = indices.reshape(len(parts.values), feature.rank)
    return parts


def put_together(feature: Feature, parts: Parts) -> pa.Array:
    """The inverse of `take_apart`."""
    depth = len(parts.offsets)
    array = feature.dtype.to_array(parts.values, parts.valid.get(depth))
    for level in reversed(range(depth)):
        array = nest(parts.offsets[level], array, parts.valid.get(level))
    members = {"values": array}
    if feature.has_shapes:
        assert parts.shapes is not None
        steps = np.arange(parts.rows + 1) * feature.rank
        members["shape"] = nest(steps, pa.array(parts.shapes.reshape(-1), pa.int64()))
    if feature.kind == "sparse":
        assert parts.indices is not None
        indices = pa.array(parts.indices.reshape(-1), pa.int64())
        members["indices"] = nest(parts.offsets[0] * feature.rank, indices)
    if len(members) == 1:
        return array
    mask = pa.array(~parts.valid[0]) if 0 in parts.valid else None
    return pa.StructArray.from_arrays(list(members.values()), list(members), mask=mask)


def shapes_of(feature: Feature, parts: Parts) -> np.ndarray:
    """Each row's shape, as [rows, rank], for a dense or sparse feature."""
    if parts.shapes is not None:
        return parts.shapes
    return np.array(feature.shape, np.int64) * parts.is_valid(0)[:, None]


def dense_offsets(shapes: np.ndarray) -> list[np.ndarray]:
    """The offsets of every level when dense rows of these shapes are seen as nested lists."""
    counts = np.ones(len(shapes), np.int64)
    levels = []
    for dims in shapes.T:
        levels.append(offsets_of(np.repeat(dims, counts)))
        counts = counts * dims
    return levels
