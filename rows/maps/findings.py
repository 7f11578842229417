"""What the calls of a map have shown: where their results lie, and whether their types agree."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from shardmill.schemas.columns.arrow_tree import Route, path_of
from shardmill.schemas.errors import DataError, quoted
from shardmill.sources.format import Piece
from shardmill.sources.inference import evidence
from shardmill.sources.inference.evidence import Evidence, Hints

# The number of a row in the source, and what messages call that row.
Witness = tuple[int, str]
# Python's values give these a unit or a precision that suits each batch, and any two can be joined.
_BY_FAMILY = ("decimal", "timestamp", "time", "duration")


@dataclass(frozen=True)
class Results:
    """The spooled results for the rows of one unit from `start` to `stop`."""

    unit: int
    start: int
    stop: int
    piece: Piece


@dataclass
class Findings:
    """What some calls of a map returned. Findings merge in any order.

    Attributes:
      rows: For each split, how many rows have a result.
      faults: How many rows have none.
      changed: The columns that some call didn't return just as it got them.
      names: For each split and each set of columns that was returned, its first row.
      forms: For each route and each type that was found there, its first row.
    """

    results: list[Results] = field(default_factory=list)
    evidence: list[Evidence] = field(default_factory=list)
    rows: Counter[str] = field(default_factory=Counter)
    faults: int = 0
    changed: set[str] = field(default_factory=set)
    names: dict[tuple[str, frozenset[str]], Witness] = field(default_factory=dict)
    forms: dict[tuple[Route, str], Witness] = field(default_factory=dict)

    def absorb(self, other: "Findings") -> None:
        self.results += other.results
        self.evidence = evidence.merge([self.evidence, other.evidence])
        self.rows.update(other.rows)
        self.faults += other.faults
        self.changed |= other.changed
        self.names = _earliest(self.names, other.names)
        self.forms = _earliest(self.forms, other.forms)

    def check_agreement(self, hints: Hints, where: str) -> None:
        """Raises if calls differ in their columns, or in the type of one that isn't declared."""
        first: dict[Any, tuple[Any, str]] = {}
        for (split, names), (_, row) in sorted(self.names.items(), key=lambda item: item[1]):
            expected, other = first.setdefault(split, (names, row))
            if name := min(names ^ expected, default=None):
                has, lacks = (row, other) if name in names else (other, row)
                raise DataError(
                    f"{where}: the map returned the column {quoted(name)} for the batch at {has}, "
                    f"but not for that at {lacks}.\nReturn the same columns every time, with None "
                    "for a missing value."
                )
        for (route, form), (_, row) in sorted(self.forms.items(), key=lambda i: (i[1], i[0][1])):
            expected, other = first.setdefault(route, (form, row))
            if form != expected and not hints.of(route).dtype:
                name = "/".join(path_of(route))
                raise DataError(
                    f"{where}: the map's column {quoted(name)} is {expected} in the batch at "
                    f"{other}, but {form} in that at {row}.\nReturn one type every time. If "
                    f"the column is new, `features` can declare it, as in `{name}: float32`."
                )


def forms_in(item: Evidence) -> list[str]:
    """The types that some evidence shows, in words. Missing values show none."""
    if not item.count:
        return []
    if item.kind != "value":
        return ["a list" if item.kind == "list" else "an object"]
    return [
        (f.dtype.family if f.dtype.family in _BY_FAMILY else f.dtype.name)
        + (f" of rank {f.rank}" if f.rank else "")
        for f, _ in item.typed
    ]


def _earliest(a: dict[Any, Witness], b: dict[Any, Witness]) -> dict[Any, Witness]:
    return a | {key: min(row, a.get(key, row)) for key, row in b.items()}
