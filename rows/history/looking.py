"""One entry of the spec's `history`: what it needs of each row, and what it makes of that.

An event is a row with just the features that the entry names. Events go to their entities' buckets,
where they are sorted into a timeline.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.rows.exchange.sorting import SortedRows
from shardmill.rows.history.takes import FOLDED, Taker, carried
from shardmill.rows.history.timeline import Timeline
from shardmill.rows.operations.side_rows import KEY
from shardmill.rows.operations.times import TIME, are_known, earlier, ticks_in, times_of
from shardmill.rows.operations.tracked_rows import (
    ENTITY,
    KeyNumbers,
    exact_keys,
    one_value,
    require,
    time_feature,
)
from shardmill.schemas import nests
from shardmill.schemas.columns import sizes
from shardmill.schemas.columns.coded import decode_dictionaries
from shardmill.schemas.errors import UsageError, quoted
from shardmill.schemas.features import RowSchema
from shardmill.schemas.hashing import hash_text, mix
from shardmill.schemas.spec.file import SpecFile
from shardmill.schemas.spec.history import History

# A row's number among those that the build reads. The events of earlier builds have -1.
ROW = "\0row"
# Results are made and sent this many parts at a time.
_RESULT_PARTS = 4
# About how many entries a list has, where only the data can tell.
_LIKELY_ENTRIES = 32


@dataclass(frozen=True)
class Looker:
    """Computes the features of one entry of `history`.

    `schema` has the rows' features without the new ones. `delay` is in the unit of the rows' time.
    """

    spec: History
    schema: RowSchema
    delay: float
    takers: tuple[Taker, ...]
    where: str

    @staticmethod
    def of(spec_file: SpecFile, at: int, schema: RowSchema) -> "Looker":
        spec, where = spec_file.spec.history[at], spec_file.where("history", at)
        time = time_feature(schema, spec.time, where)
        for name in spec.entity:
            one_value(schema, name, where)
        # Whole-number times differ by whole numbers, so for them a span can be rounded down.
        rounded = float if time.dtype.family == "float" else math.floor
        delay, takers = ticks_in(spec.delay, time, "delay", where), []
        for name, take in spec.features.items():
            own = spec_file.where("history", at, "features", name)
            if nests.find(schema.structure, name):
                raise UsageError(f"{own}: the rows already have {quoted(name)}. Give a new name.")
            if take.of and (members := schema.resolve([take.of], own)) != [take.of]:
                raise UsageError(
                    f"{own}: {quoted(take.of)} is a group. Name a member, such as "
                    f"{quoted(members[0])}."
                )
            within = None
            if take.within is not None:
                within = rounded(delay + ticks_in(take.within, time, "within", own)) - rounded(
                    delay
                )
            of = schema[take.of] if take.of else None
            takers.append(Taker(name, take, of, time.dtype, within, own))
        return Looker(spec, schema, rounded(delay), tuple(takers), where)

    @property
    def result(self) -> RowSchema:
        return self.schema.updated(taker.feature() for taker in self.takers)

    @property
    def is_bounded(self) -> bool:
        """Whether no feature looks further back than `oldest_seen`."""
        return all(taker.within is not None for taker in self.takers)

    def oldest_seen(self, time: float) -> float:
        """The least time in any window of a limited length, for the rows from `time` on."""
        longest = max(taker.within or type(self.delay)() for taker in self.takers)
        oldest: float = earlier(earlier(np.array(time), self.delay), longest).item()
        return oldest

    def likely_row_bytes(self) -> int:
        """About how many bytes the new features add to a row."""
        lists = (
            taker.spec.last or _LIKELY_ENTRIES for taker in self.takers if taker.spec.take == "list"
        )
        return 8 * len(self.takers) + 8 * sum(lists)

    def events(self, rows: pa.Table) -> tuple[pa.Table, np.ndarray]:
        """The events of tracked rows, and a mask of those with both an entity and a time."""
        spec, schema = self.spec, self.schema
        require(rows, [*spec.entity, spec.time], self.where)
        table = decode_dictionaries(
            rows.select([name for name in spec.names_read if name in rows.schema.names])
        )
        for name in (name for name in spec.names_read if name not in rows.schema.names):
            if not schema[name].optional:  # Its split lacks it.
                require(rows, [name], self.where)
            table = table.append_column(name, pa.nulls(len(rows), schema[name].column_type))
        known = [are_known(table[name], schema[name].dtype) for name in (*spec.entity, spec.time)]
        return table.select(spec.names_read), np.all(known, axis=0)

    def keyed(
        self, events: pa.Table, rows: np.ndarray, counted: np.ndarray
    ) -> tuple[pa.Table, np.ndarray]:
        """The events as they travel, and a hash of each one's entity.

        Those that aren't `counted` all get one key and one time, so that they see nothing.
        """
        keys = exact_keys(events, self.schema, self.spec.entity)
        times = times_of(events[self.spec.time], self.schema[self.spec.time].dtype)
        hashes = np.where(counted, hash_text(keys), mix(rows.astype(np.uint64)))
        columns = {
            KEY: pc.if_else(counted, keys, pa.scalar(b"", keys.type)),
            TIME: np.where(counted, times, 0),
            ROW: rows,
        }
        columns |= {taker.of.name: events[taker.of.name] for taker in self.takers if taker.of}
        if totals := [taker.totals_column for taker in self.takers if taker.totals_column]:
            columns[FOLDED] = np.zeros(len(events), bool)
            columns |= dict.fromkeys(totals, carried({}, np.empty(0, np.int64), len(events)))
        return pa.table(columns), hashes

    def results(self, tables: Iterable[pa.Table], scratch: str) -> Iterator[pa.Table]:
        """Computes the new features for a bucket's `keyed` events, and yields them with ROW.

        Events of earlier builds, whose ROW is -1, are only looked back on.
        """
        timeline = self._timeline(tables, scratch)
        for _, page in timeline:
            rows = page.select([ENTITY, TIME, ROW]).filter(pc.greater_equal(page[ROW], 0))
            if not len(rows):
                continue
            entities, ends = rows[ENTITY].to_numpy(), earlier(rows[TIME].to_numpy(), self.delay)
            stops, each = timeline.places(entities, ends), np.full(len(rows), 8 * len(self.takers))
            made, lists = rows.select([ROW]), []
            for taker in self.takers:
                starts = taker.starts(timeline, entities, ends, stops)
                if taker.spec.take == "list":
                    lists.append((taker, starts))
                    entry_bytes = sizes.data_bytes(page.select([taker.spec.of])) // len(page)
                    each += (stops - starts) * max(8, entry_bytes)
                else:
                    made = made.append_column(
                        taker.name, taker.numbers(timeline, rows, starts, stops)
                    )
            for some in sizes.part_slices(each // _RESULT_PARTS):
                part = made[some]
                for taker, starts in lists:
                    part = part.append_column(
                        taker.name, taker.lists(timeline, starts[some], stops[some])
                    )
                yield part

    def summary(self, tables: Iterable[pa.Table], time: float, scratch: str) -> Iterator[pa.Table]:
        """Fewer `keyed` events that give the same features to all rows from `time` on.

        Of an entity's events before any limited window, only the last few stay, and the first with
        each value for `distinct`. The very last carries the totals of them all.
        """
        timeline, cut = self._timeline(tables, scratch), self.oldest_seen(time)
        unlimited = [taker for taker in self.takers if taker.within is None]
        has_all = any(taker.sees_all and taker.spec.take == "list" for taker in unlimited)
        last = max(taker.spec.last or 1 for taker in unlimited)
        for start, page in timeline:
            entities, cuts = page[ENTITY].to_numpy(), np.full(len(page), cut)
            stops = timeline.places(entities, cuts)
            before_cut = stops - np.arange(start, start + len(page))
            kept, carriers = has_all | (before_cut <= last), np.flatnonzero(before_cut == 1)
            columns = {name: page[name] for name in page.column_names if name != ENTITY}
            for taker in (taker for taker in unlimited if taker.sees_all):
                if taker.spec.take == "distinct":
                    kept |= taker.opens(page)
                elif taker.totals_column:
                    lanes, ends = {}, stops[carriers]
                    if len(carriers):
                        starts = taker.starts(timeline, entities[carriers], cuts[carriers], ends)
                        lanes = timeline.reduced(taker.lanes, starts, ends)
                    columns[taker.totals_column] = carried(lanes, carriers, len(page))
                    columns[FOLDED] = before_cut > 0
            marks = ("\0opens ", "\0closes ")
            yield pa.table({n: c for n, c in columns.items() if not n.startswith(marks)}).filter(
                kept
            )

    def _timeline(self, tables: Iterable[pa.Table], scratch: str) -> Timeline:
        numbers = KeyNumbers()
        numbered = (
            table.append_column(ENTITY, numbers.of(table[KEY].combine_chunks())) for table in tables
        )
        pages: Iterable[pa.Table] = SortedRows(numbered, [ENTITY, TIME], scratch)
        for taker in self.takers:
            if taker.spec.take == "distinct":
                pages = taker.with_repeats_marked(pages, scratch)
        return Timeline(pages, scratch)
