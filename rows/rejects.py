"""Rows that a build refuses: how they are kept, counted and shown."""

import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass

from shardmill.schemas.errors import DataError, printable, quoted
from shardmill.schemas.faults import Fault
from shardmill.schemas.nests import is_under
from shardmill.sources.format import Chunk, Piece

SHOWN = 5


@dataclass(frozen=True)
class Reject:
    """A refused row. `line` is its number among its file's lines, rows, items or records.

    `unit` says which of those it counts, or is "file" where the whole file is one row.
    """

    order: tuple[int, ...]
    file: str
    unit: str
    line: int
    column: str | None
    reason: str
    fix: str
    raw: str | None

    @property
    def place(self) -> str:
        return printable(self.file) + ("" if self.unit == "file" else f", {self.unit} {self.line}")

    def __str__(self) -> str:
        noun = "column" if self.unit == "line" else "feature"
        column = "" if self.column is None else f", {noun} {quoted(self.column)}"
        return f"{self.place}{column}: {self.reason}."

    def to_line(self) -> bytes:
        kept = {key: value for key, value in asdict(self).items() if key not in ("order", "fix")}
        return json.dumps(kept).encode() + b"\n"


def without_values(line: bytes, hidden: Sequence[str]) -> bytes:
    """A line of `rejects.jsonl` without the row, and without a value of the `hidden` columns."""
    kept = json.loads(line) | {"raw": None}
    if kept["column"] is None:  # What follows a colon or a quote may come from any column.
        kept["reason"] = re.split("[:\"']", kept["reason"])[0].rstrip()
    elif is_under(kept["column"], hidden):
        kept["reason"] = "its value is not valid"
    return json.dumps(kept).encode() + b"\n"


def first_faults(faults: Iterable[Fault], limit: int | None = None) -> list[Fault]:
    """Each faulty row's first fault, in the order of the rows."""
    first = {fault.row: fault for fault in reversed(list(faults))}
    return [first[row] for row in sorted(first)[:limit]]


def rejects_of(
    faults: Iterable[Fault], chunk: Chunk, piece: Piece, limit: int | None = None
) -> list[Reject]:
    """A reject for each faulty row of a chunk, or for the first `limit` of them."""
    found = []
    for fault in first_faults(faults, limit):
        unit, number, raw, file = chunk.locate(fault.row)
        order, name = (*piece.order, fault.row), file or piece.file.name
        found.append(Reject(order, name, unit, number, fault.column, fault.reason, fault.fix, raw))
    return found


def earliest(rejects: Iterable[Reject]) -> list[Reject]:
    return sorted(rejects, key=lambda reject: reject.order)[:SHOWN]


def over_budget(
    first: Sequence[Reject], count: int, budget: int, *, in_side_table: bool = False
) -> DataError:
    """The error for too many rejects. `count` rows are known to be bad, and there may be more."""
    lines = [str(reject) for reject in first[:SHOWN]]
    if count > len(lines):
        lines.append(f"... and at least {count - len(lines):,} more.")
    fix = first[0].fix.replace(", or ", ", ")
    allow = "allow bad rows with `rejects: {max_rows: N}`"
    if in_side_table:
        allow = "take the row out, since a side table may have no bad one"
    elif budget:
        allow = f"raise the budget in `rejects`, which allows {budget:,} bad rows"
    return DataError("\n".join([*lines, f"{fix[0].upper()}{fix[1:]}, or {allow}."]))
