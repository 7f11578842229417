"""Reads a work unit into a typed batch."""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa

from shardmill.records.files import storage
from shardmill.records.files.tables import load_table
from shardmill.rows import rejects
from shardmill.rows.operations.tracked_rows import describe as describe_rows
from shardmill.rows.operations.tracked_rows import features_of
from shardmill.rows.rejects import Reject
from shardmill.rows.units import SpooledRows, Unit
from shardmill.schemas.columns.coded import decode_dictionaries
from shardmill.schemas.columns.parts import offsets_of
from shardmill.schemas.convert.casts import CellRules
from shardmill.schemas.convert.conform import conform
from shardmill.schemas.dtypes import STRING
from shardmill.schemas.faults import Fault
from shardmill.schemas.spec.model import FormatOptions
from shardmill.sources import registry
from shardmill.sources.format import Chunk, Piece
from shardmill.sources.inference.columns import Column
from shardmill.sources.inference.evidence import spellings, tree_of
from shardmill.sources.inference.source_plan import SourcePlan


@dataclass
class Batch:
    """A unit's good rows. `rows` holds their positions in the unit, as do the `faults`."""

    table: pa.Table
    rows: np.ndarray
    describe: Callable[[Iterable[Fault], int | None], list[Reject]]
    faults: list[Fault] = field(default_factory=list)
    # For some of the unit's rows: each one's file, what that counts in, and its number there.
    locate: Callable[[np.ndarray], list[pa.Array]] = lambda rows: []

    def places(self) -> list[pa.Array]:
        return self.locate(self.rows)

    def keep(self, wanted: np.ndarray) -> None:
        if not wanted.all():
            self.table, self.rows = self.table.filter(wanted), self.rows[wanted]

    def reject(self, faults: Sequence[Fault]) -> None:
        """Takes out rows, given by their positions in `table`."""
        self.faults += [replace(fault, row=int(self.rows[fault.row])) for fault in faults]
        good = np.ones(len(self.rows), bool)
        good[[fault.row for fault in faults]] = False
        self.keep(good)


def cell_rules(column: Column, plan: SourcePlan, options: FormatOptions) -> CellRules:
    declared = plan.hints.of(column.route)
    dates = declared.date_format or column.dates
    return CellRules(
        spellings(declared, options), options.decimal or column.decimal, dates, declared.encoding
    )


def read_unit(unit: Unit, plan: SourcePlan) -> Batch:
    """Parses and types a unit. Each of its rows ends up in the batch's table or in its faults."""
    pieces = [counted.piece for counted in unit.pieces]
    chunks = [registry.read_piece(piece) for piece in pieces]
    for counted, chunk in zip(unit.pieces, chunks, strict=True):
        if chunk.rows != counted.rows:
            raise counted.piece.file.error("it changed during the build. Run the build again.")
    return typed_batch(pieces, chunks, unit.split, plan)


def typed_batch(pieces: list[Piece], chunks: list[Chunk], split: str, plan: SourcePlan) -> Batch:
    """Converts parsed chunks to the plan's features, as one batch in source order."""
    firsts = offsets_of(np.array([chunk.rows for chunk in chunks])).tolist()
    faults: list[Fault] = []
    # Consecutive tables that are read alike are typed together.
    runs: list[tuple[Piece, list[pa.Table], list[np.ndarray]]] = []
    for piece, chunk, first in zip(pieces, chunks, firsts, strict=False):
        faults += [replace(fault, row=first + fault.row) for fault in chunk.faults]
        for table, rows in chunk.tables:
            if plan.aliases:
                table = table.rename_columns([plan.aliases.get(n, n) for n in table.column_names])
            if not (
                runs and table.num_columns and runs[-1][1][0].schema.equals(table.schema, True)
            ):
                runs.append((piece, [], []))
            runs[-1][1].append(table)
            runs[-1][2].append(first + rows)
    columns = [c for c in plan.columns if c.feature.name not in plan.absent[split]]
    schema = pa.schema([(c.feature.name, c.feature.column_type) for c in columns])
    typed, positions = [schema.empty_table()], [np.empty(0, np.int64)]
    for piece, tables, some_rows in runs:
        positions.append(np.concatenate(some_rows))
        arrays, more = typed_columns(
            pa.concat_tables(tables), len(positions[-1]), piece, columns, plan
        )
        typed.append(pa.Table.from_arrays(arrays, schema=schema))
        faults += [replace(fault, row=int(positions[-1][fault.row])) for fault in more]
    table, rows = pa.concat_tables(typed[1:] or typed), np.concatenate(positions)
    if (np.diff(rows) < 0).any():
        table, rows = table.take(np.argsort(rows)), np.sort(rows)

    def describe(found: Iterable[Fault], limit: int | None) -> list[Reject]:
        return _describe(list(found), chunks, pieces, firsts, limit)

    # Nothing here may refer to the batch: a cycle would keep its rows until a collection.
    batch = Batch(table, rows, describe, faults, functools.partial(_places, chunks, pieces))
    batch.keep(~np.isin(rows, [fault.row for fault in faults]))
    return batch


def take_parsed(unit: Unit, plan: SourcePlan) -> pa.Table | None:
    """Types a unit from the cells that the survey saved, and removes their file.

    Returns None if the survey saved none, or if some row has a fault, since the fault's message
    needs the source.
    """
    path = unit.pieces[0].parsed if len(unit.pieces) == 1 else None
    if path is None or not storage.is_file(path):
        return None
    piece, table = unit.pieces[0].piece, load_table(path)
    storage.remove(path)
    names = [plan.aliases.get(name, name) for name in table.column_names]
    cells = dict(zip(names, table.columns, strict=True))
    columns = [c for c in plan.columns if c.feature.name not in plan.absent[unit.split]]
    typed = {}
    for column in columns:
        feature, own = column.feature, cells.get(column.route[0] or "")
        is_text = feature.dtype == STRING and feature.is_scalar and len(column.route) == 1
        fits = own is not None and (feature.optional or not own.null_count)
        if is_text and fits and not cell_rules(column, plan, piece.file.options).missing:
            typed[feature.name] = cells.pop(column.route[0] or "")
    others = [column for column in columns if column.feature.name not in typed]
    arrays, faults = typed_columns(
        decode_dictionaries(pa.table(cells)), unit.rows, piece, others, plan
    )
    typed |= {column.feature.name: array for column, array in zip(others, arrays, strict=True)}
    if faults or not columns:
        return None
    return pa.table({column.feature.name: typed[column.feature.name] for column in columns})


def read_spooled(spooled: SpooledRows) -> Batch:
    table = load_table(spooled.path)
    return Batch(features_of(table), np.arange(len(table)), functools.partial(describe_rows, table))


def _places(chunks: list[Chunk], pieces: list[Piece], rows: np.ndarray) -> list[pa.Array]:
    files: list[str] = []
    units, numbers = [], []
    for chunk, piece in zip(chunks, pieces, strict=True):
        first = chunk.locate(0)
        own = [chunk.locate(row).file or "" for row in range(chunk.rows)] if first.file else []
        files += own or [piece.file.name] * chunk.rows
        units += [first.unit] * chunk.rows
        numbers.append(chunk.numbers() if chunk.numbers else first.number + np.arange(chunk.rows))
    texts = (pa.array(values, pa.large_string()).dictionary_encode() for values in (files, units))
    return [column.take(rows) for column in (*texts, pa.array(np.concatenate(numbers)))]


def typed_columns(
    table: pa.Table, rows: int, piece: Piece, columns: Sequence[Column], plan: SourcePlan
) -> tuple[list[pa.Array], list[Fault]]:
    """Converts a table's cells to `columns`. Returns their arrays, and the rows' faults."""
    tree = tree_of(table, piece, plan.hints)
    tree.rows = rows  # A table without columns forgets its length.
    arrays, faults = [], []
    for column in columns:
        array, have, strays = tree.extract(column.route, column.feature.name, marker=column.marker)
        array, misfits = conform(
            array, have, column.feature, cell_rules(column, plan, piece.file.options)
        )
        arrays.append(array)
        faults += strays + misfits
    return arrays, faults


def _describe(
    faults: list[Fault],
    chunks: list[Chunk],
    pieces: list[Piece],
    firsts: list[int],
    limit: int | None,
) -> list[Reject]:
    found: list[Reject] = []
    for at, (chunk, piece) in enumerate(zip(chunks, pieces, strict=True)):
        own = [
            replace(f, row=f.row - firsts[at])
            for f in faults
            if firsts[at] <= f.row < firsts[at + 1]
        ]
        found += rejects.rejects_of(own, chunk, piece, limit)
    return found[:limit]
