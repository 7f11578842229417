"""From runs to finished shards.

Once the true size of a split is known, it is cut into shards of equal row counts, and each shard is
copied together from the runs. Only a block that a cut falls inside is compressed twice.
"""

import errno
import hashlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import IO, Any, NamedTuple

import deflate
import numpy as np
from crc32c import crc32c

from shardmill.records import names
from shardmill.records.files import storage
from shardmill.records.files.payloads import Spilled, read_payloads
from shardmill.records.manifest import Compression, Shard
from shardmill.records.shards.framing import FRAME_BYTES
from shardmill.records.shards.index import BlockIndex
from shardmill.records.shards.runs import Run
from shardmill.records.shards.shard_writer import ShardWriter
from shardmill.records.versions.publish import Draft
from shardmill.schemas.columns.parts import offsets_of, text_array

# The stored size that no shard much exceeds, unless the spec gives a shard count.
SHARD_BYTES = 128 << 20
# Consecutive blocks of about this size are fetched in one request.
_REQUEST_BYTES = 8 << 20


@dataclass(frozen=True)
class ShardPlan:
    """A shard that is yet to be written: its place in its split, and the rows that it takes.

    Each entry of `takes` is a run, and a start and a stop among that run's rows.
    """

    split: str
    number: int
    count: int
    takes: tuple[tuple[Run, int, int], ...]


def plan_shards(split: str, runs: Sequence[Run], count: int | None) -> list[ShardPlan]:
    """Cuts the runs, in order, into shards whose row counts differ by one at most, none empty."""
    firsts = list(itertools.accumulate((run.rows for run in runs), initial=0))
    count = min(firsts[-1], count or -(-sum(run.bytes for run in runs) // SHARD_BYTES))
    plans, first_run = [], 0
    for number in range(count):
        start, stop = number * firsts[-1] // count, (number + 1) * firsts[-1] // count
        while firsts[first_run + 1] <= start:
            first_run += 1
        takes = []
        for at in range(first_run, len(runs)):
            if firsts[at] >= stop:
                break
            low, high = max(start, firsts[at]), min(stop, firsts[at + 1])
            takes.append((runs[at], low - firsts[at], high - firsts[at]))
        plans.append(ShardPlan(split, number, count, tuple(takes)))
    return plans


class ShardName(NamedTuple):
    """The parts of a shard's name: `train-00001-of-00004` is ("train", 1, 4)."""

    split: str
    number: int
    of: int


def write_shard(plan: ShardPlan, draft: Draft, compression: Compression) -> Shard:
    """Writes one shard and its index into a build. A retry writes the same bytes again."""

    def copy_runs(writer: ShardWriter) -> None:
        wanted, fetched = itertools.tee(_stretches(plan))
        for stretch, data in zip(wanted, read_payloads(s.place for s in fetched), strict=True):
            _copy_rows(stretch, memoryview(data), writer, compression)

    return write_blocks(
        ShardName(plan.split, plan.number, plan.count), draft, compression, copy_runs
    )


def write_blocks(
    name: ShardName, draft: Draft, compression: Compression, fill: Callable[[ShardWriter], None]
) -> Shard:
    """Writes a shard and its index into a build. `fill` adds the blocks to the shard's writer."""
    root, scratch = draft.root, draft.scratch
    stem = f"{name.split}-{name.number:05d}-of-{name.of:05d}"
    path = names.shard_path(draft.build, name.split, stem, compressed=compression == "gzip")
    index_path = names.index_path(draft.build, stem)
    with storage.create_whole(storage.join(root, path), scratch) as file:
        hashed = _Hashing(file)
        fill(writer := ShardWriter(hashed, compression))  # type: ignore[arg-type]
    index = writer.index()
    content = index.to_bytes()
    with storage.create_whole(storage.join(root, index_path), scratch) as file:
        file.write(content)
    return Shard(
        path=path,
        rows=len(index.lengths),
        bytes=int(index.offsets[-1]),
        sha256=hashed.digest.hexdigest(),
        index=index_path,
        index_sha256=hashlib.sha256(content).hexdigest(),
        packing="members" if compression == "gzip" else "plain",
    )


class _Stretch(NamedTuple):
    """Consecutive blocks of a run, and the run's rows that a shard takes."""

    place: Spilled
    of: BlockIndex
    blocks: range
    rows: range


def _stretches(plan: ShardPlan) -> Iterator[_Stretch]:
    """Cuts the blocks that a shard needs into ranges that are each read in one request."""
    contents = read_payloads(run.index for run, _, _ in plan.takes)
    for (run, start, stop), content in zip(plan.takes, contents, strict=True):
        index = BlockIndex.from_bytes(content)
        low, end = index.block_of(start), index.block_of(stop - 1) + 1
        while low < end:
            high = min(end, int(index.offsets.searchsorted(index.offsets[low] + _REQUEST_BYTES)))
            first, last = index.offsets[[low, high]].tolist()
            place = Spilled(run.path, first, last - first)
            yield _Stretch(place, index, range(low, high), range(start, stop))
            low = high


def _copy_rows(
    stretch: _Stretch, data: memoryview, writer: ShardWriter, compression: Compression
) -> None:
    """Adds a stretch's wanted rows to a shard. Whole blocks are copied without recompression."""
    place, index, blocks, rows = stretch
    for number in blocks:
        first, end = index.first_rows[number : number + 2].tolist()
        stored = data[slice(*(index.offsets[number : number + 2] - place.offset))]
        checksum, lengths = int(index.checksums[number]), index.block_lengths(number)
        if rows.start <= first and end <= rows.stop:
            writer.add_block(stored, checksum, lengths)
            continue
        offsets = offsets_of(lengths.astype(np.int64) + FRAME_BYTES)
        plain = deflate.gzip_decompress(stored, offsets[-1]) if compression == "gzip" else stored
        if crc32c(plain) != checksum:
            raise OSError(errno.EIO, f"Block {number} doesn't match its checksum", place.path)
        framed = text_array(offsets, bytes(plain))
        writer.add_records(framed[max(rows.start - first, 0) : rows.stop - first])


class _Hashing:
    """Hashes what is written to a file on its way there."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.digest = hashlib.sha256()

    def write(self, data: Any) -> None:
        self.digest.update(data)
        self._file.write(data)
