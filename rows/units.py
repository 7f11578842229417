"""Work units: the parts of a source that one worker takes at a time."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from shardmill.records.manifest import Value
from shardmill.rows.survey import SurveyedPiece

# A unit gathers small files up to this many, so that fixed costs are paid once for all of them.
_MAX_PIECES = 256


class SplitKey(NamedTuple):
    """A split, within the partition of this number. No shard has rows of two."""

    split: str
    partition: int = 0


@dataclass(frozen=True)
class SpooledRows:
    """A table of one split's typed rows, which the row operations left in a file."""

    order: tuple[int, ...]
    split: str
    path: str
    rows: int
    bytes: int
    partition: int = 0

    @property
    def unit(self) -> int:
        """The unit that its rows came from, as long as no operation has regrouped them."""
        return self.order[0]


@dataclass(frozen=True)
class Unit:
    """Consecutive pieces of one split, or else a table that the row operations spooled.

    Attributes:
      first_row: Counts from the start of the split, within the partition.
      partition: The number of its rows' partition, once the row operations have sorted that out.
      matches: For a join's position and a slice of these rows, the file of side rows that it needs.
        Only large side tables have such files.
    """

    number: int
    split: str
    first_row: int
    pieces: tuple[SurveyedPiece, ...]
    spooled: SpooledRows | None = None
    matches: dict[tuple[int, int], str] | None = None
    partition: int = 0

    @property
    def values(self) -> set[Value]:
        """The values that its pieces have in the partition's column."""
        return {value for counted in self.pieces for value in counted.values}

    @property
    def rows(self) -> int:
        return self.spooled.rows if self.spooled else sum(counted.rows for counted in self.pieces)

    @property
    def bytes(self) -> int:
        return self.spooled.bytes if self.spooled else sum(counted.bytes for counted in self.pieces)


def units_of(pieces: Sequence[SurveyedPiece], unit_bytes: int) -> list[Unit]:
    """Gathers consecutive pieces into units of up to `unit_bytes`, leaving out empty pieces."""
    groups: list[list[SurveyedPiece]] = []
    size = 0
    for counted in (counted for counted in pieces if counted.rows):
        size += counted.piece.size
        fits = groups and size <= unit_bytes and len(groups[-1]) < _MAX_PIECES
        if not fits or not _belong_together(groups[-1][0], counted):
            groups.append([])
            size = counted.piece.size
        groups[-1].append(counted)
    return renumbered(Unit(0, group[0].piece.file.split, 0, tuple(group)) for group in groups)


def _belong_together(first: SurveyedPiece, other: SurveyedPiece) -> bool:
    """Whether two pieces may share a unit.

    A piece of one partition stays apart from those of others, which saves regrouping its rows.
    """
    are_mixed = len(first.values) > 1 and len(other.values) > 1
    is_same_split = first.piece.file.split == other.piece.file.split
    return is_same_split and (are_mixed or first.values == other.values)


def spooled_units(spooled: Iterable[SpooledRows]) -> list[Unit]:
    tables = sorted((t for t in spooled if t.rows), key=lambda t: (t.order, t.split))
    return renumbered(Unit(0, t.split, 0, (), t, partition=t.partition) for t in tables)


def renumbered(units: Iterable[Unit]) -> list[Unit]:
    """Sorts units by partition, and gives each its number and first row."""
    found: list[Unit] = []
    first_rows = Counter[SplitKey]()
    for unit in sorted(units, key=lambda unit: unit.partition):
        key = SplitKey(unit.split, unit.partition)
        found.append(replace(unit, number=len(found), first_row=first_rows[key]))
        first_rows[key] += unit.rows
    return found
