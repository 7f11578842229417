"""Rows that were decoded once and kept as Arrow files until the build ends.

A build reads its source up to three times. Spooling makes those passes cheap and parallel for
formats that are slow to decode or that can only be read from the start.
"""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, replace
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa

from shardmill.records.files import storage
from shardmill.records.files.tables import read_table, write_table
from shardmill.schemas.faults import Fault
from shardmill.sources.format import Chunk, Format, Piece, Place, Workspace, whole

Tables = list[tuple[pa.Table, np.ndarray]]
Batches = Iterator[tuple[Tables, list[Fault]]]
_RAW_CHARACTERS = 2000


class SpooledFormat(Format):
    """A format whose rows are decoded once, in `scan`, and read back from scratch files.

    Subclasses implement `open` and `decode`. A spooled piece's `scan` field holds its row count.
    """

    unit: ClassVar[str] = "row"
    first_row: ClassVar[int] = 1

    def decode(self, piece: Piece, workspace: Workspace) -> Batches:
        """The piece's rows in batches of about `workspace.piece_bytes`."""
        raise NotImplementedError

    def scan(self, piece: Piece, workspace: Workspace) -> Iterator[Piece]:
        for number, (tables, faults) in enumerate(self.decode(piece, workspace)):
            yield replace(spool(piece, tables, faults, workspace.scratch), line=number)

    def settle(self, pieces: Sequence[Piece]) -> list[Piece]:
        settled, line = [], self.first_row
        for piece in pieces:
            settled.append(replace(piece, line=line))
            line += piece.scan
        return settled

    def read(self, piece: Piece) -> Chunk:
        assert piece.spooled is not None
        tables = []
        with pa.BufferReader(storage.read(piece.spooled)) as file:
            head = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            for positions in head["positions"]:
                table = read_table(file)
                tables += whole(table) if positions is None else [(table, np.array(positions))]

        def locate(row: int) -> Place:
            return Place(self.unit, piece.line + row, row_text(tables, row))

        return Chunk(piece.scan, tables, locate, [Fault(**fault) for fault in head["faults"]])


def spool(piece: Piece, tables: Tables, faults: Sequence[Fault], scratch: str) -> Piece:
    """Writes rows to a scratch file, and returns the piece that reads them back."""
    path = storage.unique(scratch, "rows")
    tables, faults = _validated(tables, list(faults))
    all_there = len(tables) == 1 and not faults
    positions = [None if all_there else rows.tolist() for _, rows in tables]
    head = json.dumps({"positions": positions, "faults": [asdict(f) for f in faults]}).encode()
    head += b" " * (-len(head) % 8)  # Arrow's buffers must stay aligned.
    with storage.create(path) as file:
        file.write(len(head).to_bytes(8, "little") + head)
        for table, _ in tables:
            write_table(table, file)
    rows = sum(len(rows) for _, rows in tables) + len({fault.row for fault in faults})
    return replace(piece, spooled=path, size=sum(t.nbytes for t, _ in tables), scan=rows)


def _validated(tables: Tables, faults: list[Fault]) -> tuple[Tables, list[Fault]]:
    """Turns rows with an invalid value, such as broken UTF-8, into faults.

    Arrow's readers don't check for those.
    """
    kept = []
    for table, rows in tables:
        bad = {
            at: name
            for name, column in zip(table.column_names, table.columns, strict=True)
            for at in _invalid(column)
        }
        reason = "the value is out of its type's range, or is text that is not UTF-8"
        faults += [Fault(int(rows[at]), name, reason) for at, name in bad.items()]
        good = np.delete(np.arange(len(rows)), list(bad))
        kept.append((table.take(good), rows[good]) if bad else (table, rows))
    return kept, faults


def _invalid(column: pa.ChunkedArray) -> list[int]:
    """The positions of the values that fail Arrow's validation, found by halving the column."""
    try:
        column.validate(full=True)
        return []
    except pa.ArrowInvalid:
        if len(column) <= 1:
            return list(range(len(column)))
    # A slice of lists would still hold all their entries.
    halves = np.array_split(np.arange(len(column)), 2)
    return [int(half[at]) for half in halves for at in _invalid(column.take(half))]


def regrouped(batches: Iterable[pa.Table | pa.RecordBatch], size: int) -> Iterator[pa.Table]:
    """The same rows in tables of about `size` bytes. The cuts depend on the batches alone."""
    held: list[pa.Table] = []
    total = 0
    for batch in batches:
        table = pa.table(batch)
        stride = max(1, size * table.num_rows // max(table.nbytes, 1))
        for start in range(0, table.num_rows, stride):
            some = table.slice(start, stride)
            if held and (total + some.nbytes > size or some.schema != held[0].schema):
                yield pa.concat_tables(held)
                held, total = [], 0
            held.append(some)
            total += some.nbytes
    if held:
        yield pa.concat_tables(held)


def row_text(tables: Tables, row: int) -> str | None:
    """A typed row as JSON, cut short if long, to stand for its raw text."""
    for table, positions in tables:
        for at in np.flatnonzero(positions == row):
            values = {
                name: _shown(column[at])
                for name, column in zip(table.column_names, table.columns, strict=True)
            }
            return json.dumps(values, default=str, ensure_ascii=False)[:_RAW_CHARACTERS]
    return None


def _shown(value: pa.Scalar) -> Any:
    try:
        return value.as_py()
    except (ValueError, OverflowError):
        return f"<{value.type}>"
