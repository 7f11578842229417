"""`sample`: keeps a share of the rows, by a hash of their values."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.rows.operations.tracked_rows import SPLIT, TrackedRows, require
from shardmill.rows.splitting import row_hashes
from shardmill.schemas.dtypes import FLOAT32
from shardmill.schemas.errors import UsageError, quoted
from shardmill.schemas.features import Feature, RowSchema
from shardmill.schemas.hashing import mix
from shardmill.schemas.language.expression import Expression
from shardmill.schemas.spec.operations import Sample

# With the hash that chooses the splits, a sample would take all its rows from one of them.
_SALT = np.uint64(int.from_bytes(b"sample", "big"))


@dataclass(frozen=True)
class Sampler:
    """Keeps the `fraction` of rows that a hash of their `key` features chooses.

    A row that is in the sample of one `fraction` is in the samples of all greater ones. Only the
    `splits` are sampled, or all if that is None.
    """

    spec: Sample
    key: tuple[str, ...]
    where: str
    splits: list[str] | None = None

    @property
    def _condition(self) -> Expression | None:
        return Expression(self.spec.where, self.where) if self.spec.where else None

    def schema(self, schema: RowSchema) -> RowSchema:
        if self._condition:
            self._condition.check(schema)
        if (name := self.spec.weight) is not None and name in schema:
            raise UsageError(
                f"{self.where}: the rows already have {quoted(name)}. Give `weight` a new name."
            )
        return schema if name is None else schema.updated([Feature(name, FLOAT32)])

    def apply(self, rows: TrackedRows, schema: RowSchema) -> None:
        spec, table = self.spec, rows.table
        sampled = np.ones(len(table), bool)
        if self.splits:
            sampled &= np.asarray(pc.is_in(table[SPLIT], pa.array(self.splits, pa.large_string())))
        if self._condition and sampled.any():
            sampled[sampled] = self._condition.evaluate(table.filter(sampled), schema)
        if spec.key and sampled.any():
            require(table, self.key, self.where)
        draws = mix(row_hashes(table, schema, self.key) ^ _SALT) >> np.uint64(11)
        if spec.weight is not None:
            rows.put(spec.weight, pa.array(np.where(sampled, 1 / spec.fraction, 1), pa.float32()))
        rows.keep(~sampled | (draws < int(spec.fraction * (1 << 53))), "sample")
