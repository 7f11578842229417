"""Sorts more rows than fit in memory, by merging sorted runs from a temporary file."""

import contextlib
import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.records.files import storage
from shardmill.records.files.tables import read_table, to_buffer
from shardmill.schemas.columns import sizes

_ARRIVAL = "\0arrival"
# A merge holds up to a page of each of its runs.
_PAGES_A_PART, _RUNS_A_MERGE = 128, 512


class _Pages(NamedTuple):
    """Some rows of a run, in the file. Each page has its first row's keys in `least`."""

    least: pa.Table
    offsets: np.ndarray


class SortedRows:
    """Takes in all of `tables`, and can then be read once, in a stable order `by` some columns.

    Rows of up to `parts` parts' size come as one table. More come a part at a time, and are cut by
    their contents alone, however they arrived.

    Attributes:
      rows, bytes: The row count and the size of all the tables together.
      is_whole: The rows fit in memory, and come as one table.
    """

    def __init__(
        self,
        tables: Iterable[pa.Table],
        by: Sequence[str],
        scratch: str,
        parts: int = sizes.WHOLE_PARTS,
    ) -> None:
        self._by, self._scratch = list(by), scratch
        self._held: list[pa.Table] = []
        self._runs: list[list[_Pages]] = []
        self._file: IO[bytes] | None = None
        self._saved = self.rows = self.bytes = 0
        for table in filter(len, tables):
            self._held.append(table)
            self.rows += len(table)
            self.bytes += sizes.data_bytes(table)
            while self._held and self.bytes > parts * sizes.PART_BYTES:
                self._save_run(self._held.pop(0))
        self.is_whole = self._file is None

    def unsorted(self) -> Iterator[pa.Table]:
        """Yields the rows as one table in their order of arrival. Only for when `is_whole`."""
        held, self._held = self._held, []
        if self.rows:
            yield pa.concat_tables(held)

    def __iter__(self) -> Iterator[pa.Table]:
        if self._file is None:
            yield from [_sorted(table, self._by) for table in self.unsorted()]
            return
        with contextlib.closing(self._file):
            runs = self._runs
            while len(runs) > _RUNS_A_MERGE:
                groups = (runs[at:][:_RUNS_A_MERGE] for at in range(0, len(runs), _RUNS_A_MERGE))
                runs = [list(map(self._save, filter(len, self._merged(some)))) for some in groups]
            merged = (table.drop_columns(_ARRIVAL) for table in self._merged(runs))
            yield from _recut(merged, max(1, self.rows * sizes.PART_BYTES // self.bytes))

    def _save_run(self, table: pa.Table) -> None:
        arrival = pa.array(np.arange(self._saved, self._saved + len(table)))
        self._saved += len(table)
        self._runs.append([self._save(_sorted(table.append_column(_ARRIVAL, arrival), self._by))])

    def _save(self, table: pa.Table) -> _Pages:
        file = self._file = self._file or storage.temporary_file(self._scratch)
        step = max(
            1, len(table) * sizes.PART_BYTES // _PAGES_A_PART // max(1, sizes.data_bytes(table))
        )
        starts, offsets = np.arange(0, len(table), step), [file.seek(0, os.SEEK_END)]
        for start in starts.tolist():
            offsets.append(offsets[-1] + file.write(to_buffer(table.slice(start, step))))
        return _Pages(table.select([*self._by, _ARRIVAL]).take(starts), np.array(offsets))

    def _read(self, start: int, stop: int) -> pa.Table:
        assert self._file is not None
        self._file.seek(start)
        return read_table(self._file.read(stop - start))

    def _merged(self, runs: Iterable[list[_Pages]]) -> Iterator[pa.Table]:
        """Merges sorted runs into sorted tables.

        Pages are read in the order of their least keys. Rows before the next page's least key are
        then final.
        """
        by, saved = [*self._by, _ARRIVAL], [pages for run in runs for pages in run]
        least = pa.concat_tables(pages.least for pages in saved).combine_chunks()
        starts = np.concatenate([pages.offsets[:-1] for pages in saved])
        stops = np.concatenate([pages.offsets[1:] for pages in saved])
        held: list[pa.Table] = []
        size = carried = 0
        for page, following in itertools.pairwise(itertools.chain(_order(least, by), [-1])):
            held.append(self._read(starts[page], stops[page]))
            size += stops[page] - starts[page]
            if following < 0:
                yield _sorted(pa.concat_tables(held), by)
            elif size >= max(sizes.PART_BYTES, carried):
                table = pa.concat_tables(held).combine_chunks()
                order = _order(pa.concat_tables([table.select(by), least.slice(following, 1)]), by)
                final = int(order.argmax())
                held, size = [sizes.take_rows(table, order[final + 1 :])], 0
                carried = held[0].nbytes
                yield sizes.take_rows(table, order[:final])


def whole_groups(tables: Iterable[pa.Table], key: str, scratch: str) -> Iterator[pa.Table]:
    """Yields the rows in tables that share no value of `key`. A value's rows keep their order."""
    rows = SortedRows(tables, [key], scratch)
    if rows.is_whole:
        yield from rows.unsorted()
        return
    last: list[pa.Table] = []
    for part in rows:
        table = pa.concat_tables([*last, part])
        start = pc.index(table[key], table[key][-1]).as_py()
        last = [table.take(np.arange(start, len(table)))]
        if start:
            yield table.slice(0, start)
    yield from last


def _order(table: pa.Table, by: Sequence[str]) -> np.ndarray:
    keys = table.select(by).combine_chunks()
    order: np.ndarray = pc.sort_indices(keys, [(name, "ascending") for name in by]).to_numpy()
    return order


def _sorted(table: pa.Table, by: Sequence[str]) -> pa.Table:
    return sizes.take_rows(table, _order(table, by))


def _recut(tables: Iterable[pa.Table], rows: int) -> Iterator[pa.Table]:
    """Cuts a stream of tables into tables of `rows` rows.

    Each is serialized and read back, so that its size in bytes doesn't depend on how it arrived.
    """
    rest = None
    for table in tables:
        rest = table if rest is None else pa.concat_tables([rest, table])
        while len(rest) >= rows:
            yield read_table(to_buffer(rest.slice(0, rows).combine_chunks()))
            rest = rest.slice(rows)
    if rest is not None and len(rest):
        yield read_table(to_buffer(rest.combine_chunks()))
