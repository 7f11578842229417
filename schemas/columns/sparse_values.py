"""Columns made from sparse values: TensorFlow's, SciPy's, and those that `Dataset.rows` gives."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from shardmill.schemas.columns.parts import Parts, offsets_of, put_together
from shardmill.schemas.columns.tensor_columns import flat_values, with_gaps
from shardmill.schemas.features import Feature


@dataclass(frozen=True)
class SparseValue:
    """One row's sparse tensor. `values[i]` lies at `indices[i]`."""

    indices: np.ndarray
    values: np.ndarray
    shape: tuple[int, ...]


class SparseRows:
    """A SciPy matrix as a column: it has a length, and slices of it are columns too."""

    def __init__(self, matrix: Any) -> None:
        self._matrix = matrix.tocsr()
        self.dtype, self.shape = matrix.dtype, matrix.shape
        self.nbytes = 8 * len(self) + (8 + self.dtype.itemsize) * self._matrix.nnz

    def __len__(self) -> int:
        return int(self.shape[0])

    def __getitem__(self, rows: slice) -> "SparseRows":
        return SparseRows(self._matrix[rows])

    def column(self, feature: Feature) -> pa.Array:
        matrix = self._matrix.copy()
        matrix.sum_duplicates()
        parts = Parts(flat_values(matrix.data, feature.dtype), [matrix.indptr.astype(np.int64)])
        parts.indices = matrix.indices.astype(np.int64)[:, None]
        return put_together(feature, parts)


def is_scipy(value: Any) -> bool:
    return hasattr(value, "tocsr") and hasattr(value, "nnz")


def is_sparse(value: Any) -> bool:
    return is_scipy(value) or type(value).__name__ in (
        "SparseTensor",
        "SparseTensorValue",
        "Sparse",
    )


def sparse_value(value: Any) -> SparseValue:
    """Copies a value for which `is_sparse` is true into a SparseValue."""
    if not is_scipy(value):
        shape = tuple(np.asarray(value.dense_shape).tolist())
        return SparseValue(np.array(value.indices, np.int64), np.array(value.values), shape)
    entries = value.tocoo(copy=True)
    entries.sum_duplicates()
    return SparseValue(np.stack(entries.coords, 1).astype(np.int64), entries.data, entries.shape)


def sparse_column(feature: Feature, rows: Sequence[SparseValue | None]) -> pa.Array:
    """A sparse column with one value, or None, for each row."""
    there = [row for row in rows if row is not None]
    valid = np.array([row is not None for row in rows])
    parts = Parts(
        flat_values(np.concatenate([row.values for row in there]), feature.dtype),
        [offsets_of(np.array([len(row.values) for row in there]))],
        shapes=np.array([row.shape for row in there], np.int64),
        indices=np.concatenate([row.indices for row in there]),
    )
    return with_gaps(put_together(feature, parts), valid)
