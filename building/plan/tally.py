"""What tasks counted and left in files. These are exact, where Beam's counters count retries."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import pyarrow as pa

from shardmill.graphs.description import GraphDescription
from shardmill.records.files import storage
from shardmill.records.files.payloads import Spilled
from shardmill.records.manifest import Ledger, Shard, Split
from shardmill.records.shards.runs import Run
from shardmill.rows import rejects
from shardmill.rows.operations.tracked_rows import TrackedRows
from shardmill.rows.rejects import Reject
from shardmill.rows.traits import Traits
from shardmill.rows.units import SplitKey, SpooledRows
from shardmill.schemas.columns.parts import take_apart
from shardmill.schemas.features import RowSchema


@dataclass(frozen=True)
class SavedGraph:
    """A build's transforms, saved in a scratch folder until the build is published.

    Attributes:
      made: The features that the transforms give, before any are dropped.
      code: The hash of each of the user's files that a `preprocessing_fn` loaded, by path.
    """

    folder: str
    description: GraphDescription
    made: RowSchema
    code: dict[str, str]


@dataclass
class SplitTally:
    """What was written of one split.

    Attributes:
      rows: How many rows were encoded, to check the shards against.
      missing: By feature, how many rows miss a value.
      shapes: For dense features with unknown dimensions, up to two of the shapes that rows have.
      runs: Its records, until they are copied into `shards`.
    """

    rows: int = 0
    features: set[str] = field(default_factory=set)
    missing: dict[str, int] = field(default_factory=dict)
    shapes: dict[str, list[tuple[int, ...]]] = field(default_factory=dict)
    runs: list[Run] = field(default_factory=list)
    shards: list[Shard] = field(default_factory=list)

    def as_split(self, shuffled: bool, absent: tuple[str, ...] = ()) -> Split:
        shards = tuple(sorted(self.shards, key=lambda shard: (len(shard.path), shard.path)))
        return Split(shards, shuffled, absent, dict(sorted(self.missing.items())))

    def absorb(self, other: "SplitTally") -> None:
        self.rows += other.rows
        self.features |= other.features
        self.missing = dict(Counter(self.missing) + Counter(other.missing))
        self.runs += other.runs
        self.shards += other.shards
        for feature, shapes in other.shapes.items():
            self.shapes[feature] = sorted({*self.shapes.get(feature, ()), *shapes})[:2]


@dataclass
class Tally:
    """The account of some tasks' work. Tallies merge in any order.

    Attributes:
      reject_files: For each file of rejected rows: its first row's order, and its path.
      filtered: How many rows each stage has left out.
      matched: For each join, by its place in the spec, how many rows had a match.
      spooled: The tables in which the row operations left their rows.
      summaries: Where the statistics lie, for each split and numbered group of its features.
      doubts: The steps' warnings.
      traits: What the raw values show about how a request may be cleaned.
    """

    splits: dict[SplitKey, SplitTally] = field(default_factory=dict)
    rejected: int = 0
    first_rejects: list[Reject] = field(default_factory=list)
    reject_files: list[tuple[tuple[int, ...], str]] = field(default_factory=list)
    filtered: Counter[str] = field(default_factory=Counter)
    added: int = 0
    matched: dict[str, int] = field(default_factory=dict)
    spooled: list[SpooledRows] = field(default_factory=list)
    summaries: dict[tuple[SplitKey, int], Spilled] = field(default_factory=dict)
    graph: SavedGraph | None = None
    doubts: set[str] = field(default_factory=set)
    traits: Traits = field(default_factory=Traits)

    def absorb(self, other: "Tally") -> None:
        for name, split in other.splits.items():
            self.splits.setdefault(name, SplitTally()).absorb(split)
        self.rejected += other.rejected
        self.first_rejects = rejects.earliest([*self.first_rejects, *other.first_rejects])
        self.reject_files += other.reject_files
        self.filtered = self.filtered + other.filtered
        self.added += other.added
        self.matched = dict(Counter(self.matched) + Counter(other.matched))
        self.spooled += other.spooled
        self.summaries |= other.summaries
        self.graph = self.graph or other.graph
        self.doubts |= other.doubts
        self.traits.absorb(other.traits)

    def by_split(self) -> dict[str, SplitTally]:
        """Each split's tally, added up over all partitions."""
        found: dict[str, SplitTally] = {}
        for key, split in self.splits.items():
            found.setdefault(key.split, SplitTally()).absorb(split)
        return found

    def ledger(self, read: int, written: int) -> Ledger:
        filtered = dict(sorted((+self.filtered).items()))
        return Ledger(read, written, self.rejected, self.filtered.total(), self.added, filtered)

    def check_rejects(self, budget: int) -> None:
        if self.rejected > budget:
            raise rejects.over_budget(self.first_rejects, self.rejected, budget)


def save_rejects(found: Sequence[Reject], scratch: str) -> Tally:
    """Writes rejected rows to a scratch file, and returns their tally."""
    if not found:
        return Tally()
    path, ordered = storage.unique(scratch, "rejects"), sorted(found, key=lambda r: r.order)
    storage.write(path, b"".join(reject.to_line() for reject in ordered))
    return Tally({}, len(found), rejects.earliest(found), [(ordered[0].order, path)])


def save_rejects_and_tally(rows: TrackedRows, scratch: str) -> Tally:
    """Writes the rejected rows to a scratch file, and returns the tally of `rows`."""
    tally = save_rejects(rows.rejects, scratch)
    return replace(tally, filtered=rows.filtered, added=rows.added, matched=rows.matched)


def tally_of(table: pa.Table, schema: RowSchema) -> SplitTally:
    """Counts a table's rows and missing values, and notes the shapes of its dense features."""
    tally = SplitTally(table.num_rows, set(table.column_names))
    for name in table.column_names:
        feature = schema[name]
        if feature.is_scalar:
            missing = table[name].null_count
        elif feature.nullable or not feature.is_static:
            parts = take_apart(feature, table[name])
            missing = parts.incomplete_rows()
            if (
                feature.kind == "dense"
                and parts.shapes is not None
                and len(there := parts.shapes[parts.is_valid(0)])
            ):
                tally.shapes[name] = list(
                    {tuple(there.min(0).tolist()), tuple(there.max(0).tolist())}
                )
        else:
            missing = 0
        if missing:
            tally.missing[name] = missing
    return tally
