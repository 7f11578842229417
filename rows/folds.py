"""The hashes by which steps that are fitted on a target divide rows into folds."""

from collections.abc import Collection

import numpy as np
import pyarrow as pa

from shardmill.rows.splitting import row_hashes
from shardmill.schemas.features import RowSchema
from shardmill.schemas.hashing import mix

# With the hash that chooses the splits, the folds would depend on the ratios.
_SALT = np.uint64(int.from_bytes(b"folds", "big"))


def fold_hashes(table: pa.Table, schema: RowSchema, key: Collection[str]) -> np.ndarray:
    """A hash of 48 bits for each row. Stored graphs rely on it, so it never changes."""
    return (mix(row_hashes(table, schema, key) ^ _SALT) >> np.uint64(16)).astype(np.int64)


def were_fitted(hashes: np.ndarray, fitted: np.ndarray) -> np.ndarray:
    """Which of the hashes are among the sorted ones in `fitted`."""
    return np.asarray(fitted.take(np.searchsorted(fitted, hashes), mode="clip") == hashes)
