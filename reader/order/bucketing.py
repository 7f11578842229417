"""Length bucketing that keeps the count of steps, so that cardinality and resume stay exact.

The rows of a pool of consecutive batches are sorted by length and cut into batches again.
"""

from collections.abc import Mapping

import numpy as np

from shardmill.reader.order.randomness import permutation
from shardmill.reader.projection import require_present
from shardmill.records.manifest import Split
from shardmill.schemas.columns.parts import Parts
from shardmill.schemas.errors import UsageError, listed, quoted
from shardmill.schemas.features import RowSchema

_POOL_BATCHES = 64
_POOL_BYTES = 64 << 20


class Bucketing:
    """Groups rows by a feature's length: that of its first dimension that varies."""

    def __init__(self, schema: RowSchema, splits: Mapping[str, Split], name: str) -> None:
        schema.resolve([name], "bucket_by")
        if name not in schema or schema[name].is_static:
            varying = [feature.name for feature in schema.features if not feature.is_static]
            fix = f"Choose from {listed(varying)}." if varying else "No feature here has one."
            raise UsageError(f"bucket_by: {quoted(name)} has no length that varies. {fix}")
        require_present([name], splits, "bucket_by")
        self._feature = schema[name]

    @staticmethod
    def pool_steps(batch_bytes: int) -> int:
        """How many consecutive batches of this size are sorted together."""
        return min(max(_POOL_BYTES // batch_bytes, 2), _POOL_BATCHES)

    def regroup(
        self, records: np.ndarray, parts: Parts, bounds: np.ndarray, key: int | None
    ) -> list[np.ndarray]:
        """Sorts a pool's records by their `parts`' length, and cuts them at `bounds`.

        The batches come shortest first, or in a random order if there is a `key`.
        """
        order = np.argsort(self._lengths(parts), kind="stable")
        batches = np.split(records[order], bounds[1:-1])
        if key is not None:
            # Only an epoch's last batches are smaller, and they stay last.
            full = int((np.diff(bounds) == bounds[1]).sum())
            batches[:full] = [batches[at] for at in permutation(key, full)]
        return batches

    def _lengths(self, parts: Parts) -> np.ndarray:
        level = self._feature.shape.index(None)
        if parts.shapes is not None:
            return parts.shapes[:, level]
        return np.diff(parts.row_offsets(level + 1))
