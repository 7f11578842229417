"""What every pass after the survey does to a unit before its own work: type it and split it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from shardmill.records.files import storage
from shardmill.records.files.tables import load_table, save_table
from shardmill.rows import rejects
from shardmill.rows.batches import Batch, read_spooled, read_unit, take_parsed
from shardmill.rows.partitioning import Partitioner
from shardmill.rows.splitting import SplitRule
from shardmill.rows.units import Unit
from shardmill.schemas.columns.coded import coded
from shardmill.schemas.features import RowSchema
from shardmill.schemas.spec.model import TRAIN
from shardmill.sources.inference.source_plan import SourcePlan


@dataclass(frozen=True)
class UnitReader:
    """Reads any unit of a source as a typed batch, and tells each row's split.

    Attributes:
      budget: How many rows the whole build may reject.
      operated: The features that the row operations left, once those have run.
      cache: A folder in which `read_coded` keeps typed units from one pass for the next.
      partitioner: Tells each row's partition, in the row operations.
    """

    source: SourcePlan
    rule: SplitRule
    budget: int
    operated: RowSchema | None = None
    cache: str | None = None
    partitioner: Partitioner | None = None
    is_side_table: bool = False

    @property
    def schema(self) -> RowSchema:
        """The features of the batches that `read` gives."""
        return self.operated or self.source.schema

    def read(self, unit: Unit) -> tuple[Batch, np.ndarray]:
        """The unit's good rows, and each one's position in `rule.targets(unit.split)`."""
        batch = self._typed(unit)
        return batch, self.rule.assign(batch.table, self.schema, unit.split)

    def read_coded(self, unit: Unit, *, is_last: bool = False) -> tuple[Batch, np.ndarray]:
        """As `read`, with text columns dictionary-encoded. The last pass empties the cache."""
        path = self.cache and storage.join(self.cache, f"typed-{unit.number}")
        if path and storage.is_file(path):
            table = load_table(path)
            if is_last:
                storage.remove(path)
            if unit.spooled:
                batch = self._typed(unit)
                return replace(batch, table=coded(batch.table)), table.column(0).to_numpy()
            return self._faultless(table.remove_column(0), unit), table.column(0).to_numpy()
        table = take_parsed(unit, self.source)
        batch = self._typed(unit) if table is None else self._faultless(table, unit)
        batch.table = coded(batch.table)
        splits = self.rule.assign(batch.table, self.schema, unit.split)
        if self.cache and path and not is_last and not batch.faults and batch.table.num_columns:
            # Spooled rows are typed already, so only their splits are worth keeping.
            kept = batch.table.select([]) if unit.spooled else batch.table
            save_table(kept.add_column(0, "$split", pa.array(splits)), path, self.cache)
        return batch, splits

    def read_train(self, unit: Unit) -> Batch:
        batch, splits = self.read_coded(unit)
        batch.keep(splits == self.rule.targets(unit.split).index(TRAIN))
        return batch

    def _typed(self, unit: Unit) -> Batch:
        batch = read_spooled(unit.spooled) if unit.spooled else read_unit(unit, self.source)
        self.check_budget(batch)
        return batch

    def _faultless(self, table: pa.Table, unit: Unit) -> Batch:
        """A batch of cached rows. It reads the source again only to describe a rejected row."""
        return Batch(
            table,
            np.arange(unit.rows),
            lambda faults, limit: self._typed(unit).describe(faults, limit) if faults else [],
        )

    def check_rejects(self, found: Sequence[rejects.Reject]) -> None:
        if len(found) > self.budget:
            raise rejects.over_budget(rejects.earliest(found), len(found), self.budget)

    def check_budget(self, batch: Batch) -> None:
        """Raises if one batch alone has more rejects than the build allows.

        The build then fails at once, and not at the end of a long job.
        """
        if (count := len({fault.row for fault in batch.faults})) > self.budget:
            raise rejects.over_budget(
                batch.describe(batch.faults, rejects.SHOWN),
                count,
                self.budget,
                in_side_table=self.is_side_table,
            )
