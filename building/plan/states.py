"""The elements that pass from one stage of a build to the next.

They stay small: what grows with the input is `Shared` by a file in the scratch folder.
"""

from dataclasses import dataclass, field

from shardmill.building.incremental.kept_types import SourceTypes
from shardmill.building.inputs.context import BuildContext
from shardmill.building.plan.expectations import Expectations
from shardmill.building.plan.partition_change import PartitionChange
from shardmill.building.plan.tally import SavedGraph, Tally
from shardmill.records.files.sharing import Shared
from shardmill.records.manifest import Stored
from shardmill.records.versions.events import EventFile
from shardmill.records.versions.publish import Draft
from shardmill.rows.operations.joining import SideTable
from shardmill.rows.unit_reader import UnitReader
from shardmill.rows.units import Unit
from shardmill.schemas.spec.model import TRAIN
from shardmill.sources.format import Note, SourceFile
from shardmill.transforms.program import Program
from shardmill.transforms.tft.phase import Phase


@dataclass(frozen=True)
class Spooled:
    """A draft that holds the rows of a user's PCollections, with a file for each split."""

    draft: Draft
    files: Shared[list[SourceFile]]


@dataclass(frozen=True)
class Started:
    """A build that has a folder of its own, and knows its inputs."""

    draft: Draft
    shared_context: Shared[BuildContext]
    expectations: Shared[Expectations]

    @property
    def context(self) -> BuildContext:
        return self.shared_context.value

    @property
    def scratch(self) -> str:
        return self.draft.scratch


@dataclass(frozen=True)
class NoNewRows:
    """The outcome of an append that found no row to add.

    `current` stays as it is, unless the build is `removing` partitions that are empty or expired.
    """

    draft: Draft
    current: Stored
    removing: Started | None = None


@dataclass(frozen=True)
class Surveyed:
    """A build whose source is typed, and cut into units.

    Attributes:
      columns: All columns that the source's files have, including those that were never typed.
      sides: The side tables that have been surveyed so far.
      map_types: How the results of each map so far were typed; None for one that changed nothing.
      contents: The `file` features that a map has replaced, so that they no longer hold paths.
      tally: What joins, maps and the other row operations have rejected, filtered and added.
      change: With a `partition`, the partitions that get rows and that lose them.
      events: What the entries of `history` that have run so far keep for the next append.
    """

    started: Started
    reader: UnitReader
    units: Shared[list[Unit]]
    rows_read: int
    columns: frozenset[str]
    notes: Shared[list[Note]]
    sides: tuple[SideTable, ...] = ()
    map_types: tuple[SourceTypes | None, ...] = ()
    contents: frozenset[str] = frozenset()
    tally: Tally = field(default_factory=Tally)
    change: Shared[PartitionChange] | None = None
    events: tuple[Shared[list[EventFile]], ...] = ()

    @property
    def scratch(self) -> str:
        return self.started.scratch

    @property
    def context(self) -> BuildContext:
        return self.started.context


@dataclass(frozen=True, kw_only=True)
class Prepared(Surveyed):
    """A build whose rows are ready for the transforms. `reader` and `units` give those rows.

    Attributes:
      types: How the source and each side table were typed.
      program: The built-in steps, with what has been fitted so far.
      graph: The saved transforms, once a `preprocessing_fn` has been analyzed.
      phase: The analyzers of a `preprocessing_fn` that are to be fitted, in place of `program`.
      sizes: By its key, how many tokens each vocabulary that an append has grown now has.
    """

    splits: list[str]
    types: list[SourceTypes]
    program: Program
    graph: SavedGraph | None = None
    phase: Shared[Phase] | None = None
    sizes: dict[str, int] = field(default_factory=dict)

    @property
    def train_units(self) -> list[Unit]:
        return [unit for unit in self.units.value if unit.split == TRAIN]

    @property
    def fitted_program(self) -> Program:
        unfitted = self.program.requests()  # Raises for steps that wait for each other.
        assert not unfitted, "a step's `may_be_fitted` is wrongly False"
        return self.program
