"""Runs a map on some rows of a unit, and spools its results in pieces of bounded size."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from shardmill.reader.numpy.tables import logical_column
from shardmill.rows import rejects
from shardmill.rows.maps.findings import Findings, Results, Witness, forms_in
from shardmill.rows.maps.function import Call, MapFunction
from shardmill.rows.maps.returned import Misreturned, Returned, returned_by
from shardmill.rows.maps.tokenizing import TokenizerMap
from shardmill.rows.operations.loading import load_files
from shardmill.rows.operations.tracked_rows import ORDER, describe, place_of
from shardmill.rows.units import Unit
from shardmill.schemas.columns.coded import decode_dictionaries
from shardmill.schemas.columns.parts import take_apart
from shardmill.schemas.errors import DataError, printable
from shardmill.schemas.faults import Fault
from shardmill.schemas.features import Feature, RowSchema
from shardmill.sources.format import Chunk, Piece, Place, Workspace
from shardmill.sources.inference.evidence import Evidence, Hints, observe
from shardmill.sources.media import Loader
from shardmill.sources.memory.in_memory import memory_file
from shardmill.sources.spooling import Tables, spool


@dataclass(frozen=True)
class Mapper:
    """A map, bound to the features of the rows that reach it.

    Attributes:
      names: The features that it gets.
      loaders: A loader for each of `names` that holds paths, whose files it gets loaded.
      folder: What the names of source files are relative to.
      hints: How to type its results.
      budget: How many rows the whole build may reject.
      workspace: Results are spooled there whenever they have grown to its `piece_bytes`.
    """

    function: MapFunction | TokenizerMap
    schema: RowSchema
    names: tuple[str, ...]
    loaders: dict[str, Loader]
    folder: str
    batch_size: int
    hints: Hints
    budget: int
    workspace: Workspace

    def run(self, unit: Unit, table: pa.Table, first: int) -> Iterator[Findings]:
        """Calls the map on `table` in batches, spools its results, and yields their findings.

        `table` has tracked rows of the unit, from the unit's row `first` on.
        """
        given, total = self.given(table), Findings()
        held: list[Returned] = []
        start = size = failed = 0
        for at in range(0, len(table), self.batch_size):
            stop = min(at + self.batch_size, len(table))
            for found in self._returned(table, given, at, stop):
                held.append(found)
                size += sum(part.nbytes for part, _ in found.tables)
                if (failed := failed + len({f.row for f in found.faults})) > self.budget:
                    faults = [fault for each in held for fault in each.faults]
                    shown = describe(table, faults, rejects.SHOWN)
                    raise rejects.over_budget(shown, failed, self.budget)
            if size >= self.workspace.piece_bytes or stop == len(table):
                found_here = self._spool_results(
                    held, unit, table, given, range(start, stop), first
                )
                total.absorb(replace(found_here, results=[], evidence=[]))
                total.check_agreement(self.hints, self.function.where)
                yield found_here
                held, start, size = [], stop, 0

    def given(self, table: pa.Table) -> pa.Table:
        """The columns that the function gets, as `Dataset.to_arrow` would give them."""
        there = set(table.column_names)
        table = decode_dictionaries(table.select([name for name in self.names if name in there]))
        for at, name in enumerate(table.column_names):
            if not _is_logical(feature := self.schema[name]):
                table = table.set_column(at, name, _logical(feature, table[name]))
        return table

    def _returned(
        self, table: pa.Table, given: pa.Table, start: int, stop: int
    ) -> Iterator[Returned]:
        rows, batch = np.arange(start, stop), given.slice(start, stop - start)
        loaded = self.loaders.keys() & set(batch.column_names)
        faults: list[Fault] = []
        for name in sorted(loaded):
            loader = self.loaders[name]
            column, more = load_files(table.slice(start, len(rows)), name, loader, self.folder)
            faults += [_with_path(f, batch[name][f.row].as_py(), start) for f in more]
            at = batch.column_names.index(name)
            batch = batch.set_column(at, name, _logical(loader.feature(name), column))
        if faults:
            yield Returned((), [], faults)
            good = ~np.isin(rows, [fault.row for fault in faults])
            batch, rows = batch.filter(good), rows[good]
        for call in self.function.calls(batch, rows) if len(rows) else ():
            if not isinstance(call, Call):
                yield Returned((), [], [call])
                continue
            try:
                yield returned_by(call, loaded)
            except (DataError, ValueError, TypeError, RuntimeError) as error:
                raise DataError(
                    f"{self.function.where}: for the batch at {place_of(table, call.rows[0])}, "
                    f"the map {_as_clause(error)}."
                ) from None

    def _spool_results(
        self,
        held: list[Returned],
        unit: Unit,
        table: pa.Table,
        given: pa.Table,
        rows: range,
        first: int,
    ) -> Findings:
        """Writes the results of some calls to a scratch file, and returns their findings.

        Columns that came back as they were given count as evidence of types, but are not written.
        """
        file = memory_file(unit.number, unit.split, self.function.where)
        piece, found = Piece(file, first + rows.start, first + rows.stop, 0), Findings()
        tables: Tables = []
        for names, unsure, changed, at in _joined(held):
            witness = _witness(table, int(at[0]))
            own = set(changed.column_names)
            # Single values that came back as they were given show no more than their type does.
            kept = [n for n in names if n not in own and _is_logical(self.schema[n])]
            whole = with_given(changed, [n for n in names if n not in kept], given, at)
            chunk = Chunk(len(at), [(whole, at)], lambda row: Place("row", row, None))
            seen = observe(chunk, piece, self.hints)
            for name, column in zip(
                kept, with_given(changed, kept, given, at).columns, strict=True
            ):
                count = len(column) - column.null_count
                typed = [(Feature("", self.schema[name].dtype), count)]
                seen.append(
                    Evidence(
                        (name,),
                        "value",
                        piece.order,
                        {unit.split: count},
                        typed=typed,
                        traits={"named"},
                    )
                )
            sure = [item for item in seen if item.route[0] not in unsure]
            forms = {(item.route, form): witness for item in sure for form in forms_in(item)}
            columns = {(unit.split, frozenset(names)): witness}
            counts = Counter({unit.split: len(at)})
            found.absorb(Findings([], seen, counts, 0, own, columns, forms))
            tables.append((_with_length(changed, len(at)), at - rows.start))
        faults = [replace(f, row=f.row - rows.start) for each in held for f in each.faults]
        piece = spool(piece, tables, faults, self.workspace.scratch)
        found.results = [Results(unit.number, piece.start, piece.stop, piece)]
        found.faults = len(rows) - found.rows.total()
        return found


def with_given(
    changed: pa.Table, names: Iterable[str], given: pa.Table, rows: np.ndarray
) -> pa.Table:
    """The named columns: from `changed` if it has them, or else these rows of `given`."""
    is_run = rows[-1] - rows[0] + 1 == len(rows) and (np.diff(rows) > 0).all()
    fields, columns, own = [], [], set(changed.column_names)
    for name in names:
        source = changed if name in own else given
        column = source[name]
        if source is given:
            column = column.slice(rows[0], len(rows)) if is_run else column.take(rows)
        fields.append(source.schema.field(name))
        columns.append(column)
    return pa.Table.from_arrays(columns, schema=pa.schema(fields))


def _joined(
    held: list[Returned],
) -> Iterator[tuple[tuple[str, ...], frozenset[str], pa.Table, np.ndarray]]:
    """Joins consecutive tables of the same columns and types."""
    each = ((r.names, r.unsure, table, rows) for r in held for table, rows in r.tables)
    for _, run in itertools.groupby(each, lambda e: (*e[:2], _layout(e[2]))):
        names, unsure, tables, rows = zip(*run, strict=True)
        yield names[0], unsure[0], pa.concat_tables(tables), np.concatenate(rows)


def _with_length(table: pa.Table, rows: int) -> pa.Table:
    """The table, with a column of nulls if it has none, since it would forget its length."""
    return table if table.num_columns else pa.table({ORDER: pa.nulls(rows)})


def _layout(table: pa.Table) -> list[Any]:
    return [(field, field.metadata) for field in table.schema]


def _is_logical(feature: Feature) -> bool:
    dtype = feature.dtype
    is_plain = dtype.is_number or dtype.family in ("string", "bytes")
    return feature.is_scalar and is_plain and dtype.name != "bfloat16"


def _logical(feature: Feature, column: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    return column if _is_logical(feature) else logical_column(feature, take_apart(feature, column))


def _with_path(fault: Fault, file: str | bytes, start: int) -> Fault:
    path = f"{printable(file)}: " if isinstance(file, str) else ""
    return replace(fault, row=start + fault.row, reason=path + fault.reason)


def _as_clause(error: Exception) -> str:
    text = str(error).rstrip(".")
    return text if isinstance(error, Misreturned) else f"returned what can't be stored: {text}"


def _witness(table: pa.Table, row: int) -> Witness:
    return table[ORDER][row].as_py(), place_of(table, row)
