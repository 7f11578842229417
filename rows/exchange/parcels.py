"""The steps of an exchange: `send` rows, `address` what was sent, and `relay` it further.

A task saves all its parcels in one file, and hands on one element. So the runner's shuffle carries
an element for each task, whatever the size of the rows and however they are spread over the keys.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa

from shardmill.records.files import storage
from shardmill.records.files.payloads import (
    Payload,
    Spilled,
    part_of,
    read_payload,
    read_payloads,
    save_payloads,
)
from shardmill.records.files.sealing import Seal
from shardmill.rows.exchange.route import GATHER, Route
from shardmill.rows.exchange.wrapping import compressed, decompressed, unwrapped, wrapped
from shardmill.schemas.columns import sizes

# Makes fewer rows of a table, with the same meaning. It keeps columns that it doesn't know.
Combine = Callable[[pa.Table], pa.Table]
_BUCKET = "\0bucket"


class Cargo:
    """An element that passes between two steps of an exchange."""


@dataclass(frozen=True)
class Sent(Cargo):
    """One table, cut into parcels.

    Attributes:
      channel: Names the rows' kind or split. Rows of different channels never meet.
      first: The first of the buckets that the sender has rows for.
      order: The sender's number, and then whatever orders the tables that it sends.
      contents: The parcels, one after the other.
      directory: For each parcel, its first bucket and its size.
    """

    route: Route
    channel: Any
    level: int
    first: int
    order: tuple[int, ...]
    contents: Payload
    directory: Payload

    @property
    def meeting(self) -> tuple[Any, int, int]:
        """The key that groups the tables which one call of `address` must see together."""
        return self.channel, self.first, self.order[0] // self.route.fan_in(self.level)


@dataclass(frozen=True)
class _Parcels(Cargo):
    """The parcels of one level for the buckets from `number` on. `listing` says where they lie."""

    route: Route
    channel: Any
    number: int
    listing: Payload
    seal: Seal

    def parts(self, size: int = 1) -> Iterator[pa.Table]:
        """The rows in the order of their senders, `size` parts at a time."""
        contents = read_payloads(self.seal.loads(read_payload(self.listing)))
        plain = map(decompressed if _is_compressed(self.route) else pa.py_buffer, contents)
        return map(unwrapped, sizes.in_parts(plain, len, size))


@dataclass(frozen=True)
class Bucket(_Parcels):
    """All rows that were sent to one bucket. A bucket that got none doesn't exist."""

    order: ClassVar[tuple[int, ...]] = ()

    @property
    def meeting(self) -> tuple[Any, int]:
        """A key of the bucket's own, so that it passes any further levels unchanged."""
        return self.channel, self.number


@dataclass(frozen=True)
class Underway(_Parcels):
    """Parcels for a range of buckets, which `relay` must cut again.

    `sender` is that task's number among the senders of the next level.
    """

    level: int
    sender: int


def send(
    table: pa.Table, buckets: np.ndarray, route: Route, channel: Any, order: tuple[int, ...]
) -> Iterator[Sent]:
    """Saves the rows for their `buckets`.

    `order` begins with the sender's number. It ends with 0 for the sender's first table only.
    """
    buckets = buckets.astype(np.int32)
    if route.levels > 1:
        table = table.append_column(_BUCKET, pa.array(buckets))
    return _cut(table, buckets, route, channel, 1, 0, order)


def address(met: Sequence[Sent]) -> Iterator[Bucket | Underway]:
    """Gathers the parcels of one `meeting`, in order, by where they go."""
    listings: dict[int, list[Payload]] = {}
    for sent, directory in zip(met, read_payloads(s.directory for s in met), strict=True):
        offset = 0
        for first, size in np.frombuffer(directory, np.int64).reshape(-1, 2).tolist():
            listings.setdefault(first, []).append(part_of(sent.contents, offset, size))
            offset += size
    route, level, (channel, _, sender) = met[0].route, met[0].level, met[0].meeting
    seal = Seal()
    for first, payloads in listings.items():
        listing = pa.py_buffer(seal.dumps(payloads))
        if level == route.levels:
            yield Bucket(route, channel, first, listing, seal)
        else:
            yield Underway(route, channel, first, listing, seal, level, sender)


def relay(rows: Underway, combine: Combine | None) -> Iterator[Sent]:
    """Reads the parcels for a range of buckets, and cuts them for the next level."""
    route, level = rows.route, rows.level + 1

    def cut(table: pa.Table, at: int) -> list[Sent]:
        table = combine(table) if combine else table
        buckets = table[_BUCKET].to_numpy()
        if level == route.levels:
            table = table.drop_columns(_BUCKET)
        return list(
            _cut(table, buckets, route, rows.channel, level, rows.number, (rows.sender, at))
        )

    # A loop would hold each table until it has read the next.
    tables = map(pa.Table.combine_chunks, rows.parts(GATHER))
    return itertools.chain.from_iterable(map(cut, tables, itertools.count()))


def by_group(table: pa.Table, groups: np.ndarray) -> Iterator[tuple[int, pa.Table]]:
    """Cuts a table by a number for each row. Yields each number and its rows, in their order."""
    table, numbers, starts = _grouped(table, groups)
    for number, (start, stop) in zip(
        numbers, itertools.pairwise([*starts, len(table)]), strict=True
    ):
        yield number, table.slice(start, stop - start)


def _grouped(table: pa.Table, groups: np.ndarray) -> tuple[pa.Table, list[int], list[int]]:
    """The table in the order of the groups, their numbers, and where each starts."""
    if (groups[1:] < groups[:-1]).any():
        # NumPy sorts 16-bit numbers by counting, which is several times as quick.
        narrow = groups.astype(np.uint16) if 0 <= groups.min() <= groups.max() < 1 << 16 else groups
        order = np.argsort(narrow, kind="stable")
        table, groups = sizes.take_rows(table, order), groups[order]
    starts = [0, *(np.flatnonzero(groups[1:] != groups[:-1]) + 1).tolist()] if len(groups) else []
    return table, groups[starts].tolist(), starts


def _cut(
    table: pa.Table,
    buckets: np.ndarray,
    route: Route,
    channel: Any,
    level: int,
    first: int,
    order: tuple[int, ...],
) -> Iterator[Sent]:
    if not len(table):
        return
    width = route.width(level)
    table, numbers, starts = _grouped(table.combine_chunks(), (buckets - first) // width)
    parcels = [compressed(p) if _is_compressed(route) else p for p in wrapped(table, starts)]
    directory = [(first + n * width, len(p)) for n, p in zip(numbers, parcels, strict=True)]
    # Only a sender's first table may travel in its element, which bounds what one key receives.
    saved = save_payloads(parcels, route.scratch, by_file=order[-1] > 0)
    if isinstance(saved[0], Spilled):
        contents: Payload = Spilled(saved[0].path, 0, sum(map(len, parcels)))
    else:
        contents = pa.py_buffer(b"".join(parcels))
    listed = pa.py_buffer(np.array(directory, np.int64).tobytes())
    yield Sent(route, channel, level, first, order, contents, listed)


def _is_compressed(route: Route) -> bool:
    return route.levels > 1 or storage.is_remote(route.scratch)
