"""The tasks of a deletion: they find the rows, and rewrite the shards that hold them."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa

from shardmill.building.deleting.condition import Condition
from shardmill.building.plan.tally import SplitTally, Tally, tally_of
from shardmill.building.tasks.events import Began, Count, Ended
from shardmill.building.tasks.measure import AT_ONCE, merged, save_summaries
from shardmill.building.tasks.work import Part, Work
from shardmill.reader.blocks import records_in
from shardmill.records.example.decode import Decoder
from shardmill.records.files import storage
from shardmill.records.files.sharing import Shared
from shardmill.records.manifest import Compression, Shard, Stored, Value
from shardmill.records.shards import assembly
from shardmill.records.shards.framing import frame
from shardmill.records.shards.shard_reader import ShardReader
from shardmill.records.shards.shard_writer import ShardWriter
from shardmill.records.versions.publish import Draft
from shardmill.rows.units import SplitKey
from shardmill.schemas.columns.parts import put_together
from shardmill.schemas.errors import DataError, quoted
from shardmill.sources.format import PIECE_BYTES
from shardmill.stats.measure import Measurer
from shardmill.stats.summary import SplitSummary

_SEARCHED, _MEASURED = "rows_searched", "rows_measured"


@dataclass(frozen=True)
class Target:
    """A shard that may hold rows to delete. In `key`, the partition's number is its segment's.

    Attributes:
      number: Its place among the shards of `key`.
      value: Its partition's value, if the dataset has partitions.
      name: If it is to be rewritten, the new shard's number and how many its split gets.
    """

    key: SplitKey
    number: int
    shard: Shard
    value: Value = None
    name: tuple[int, int] | None = None


@dataclass
class Found:
    """What the first pass found.

    Attributes:
      rows: By shard: how many rows go, and the scratch file of their numbers.
      undecided: How many more rows may match, for all that is stored of them.
      keys: The places of the keys that some row has.
    """

    rows: dict[str, tuple[int, str]] = field(default_factory=dict)
    undecided: int = 0
    keys: set[int] = field(default_factory=set)

    def absorb(self, other: "Found") -> None:
        self.rows |= other.rows
        self.undecided += other.undecided
        self.keys |= other.keys


@dataclass(frozen=True)
class Deletion:
    """The state of the job. `targets` are the shards of the pass that comes next, or came last."""

    draft: Draft
    stored: Shared[Stored]
    condition: Shared[Condition]
    measurer: Measurer
    targets: Shared[list[Target]]
    max_loss: float
    found: Found = field(default_factory=Found)
    tally: Tally = field(default_factory=Tally)

    @property
    def scratch(self) -> str:
        return self.draft.scratch

    def check_loss(self, rows: int) -> None:
        """Raises if deleting this many rows is past `max_loss`."""
        total = sum(self.stored.value.manifest.counts.values())
        if rows > self.max_loss * total:
            raise DataError(
                f"{rows:,} of the dataset's {total:,} rows match, and `max_loss` is "
                f"{self.max_loss:g}. Nothing was deleted.\nMend the condition, or add --max-loss 1."
            )


def deal_search(deletion: Deletion) -> Work:
    targets = deletion.targets.value
    return Work(deletion, deletion, targets, Began("Searching", _SEARCHED, _rows(targets)))


def find_rows(target: Target, deletion: Deletion) -> Iterator[Found | Count]:
    condition, found = deletion.condition.value, Found()
    rows, first = [np.empty(0, np.int64)], 0
    for blocks in _block_batches(target, deletion):
        records = np.concatenate([records for _, _, records in blocks])
        columns = _decoded(records, condition.stored_names, target, deletion)
        matches = condition.matches(columns, len(records), target.value)
        rows.append(first + np.flatnonzero(matches.rows))
        found.absorb(Found({}, int(matches.undecided.sum()), set(matches.keys.tolist())))
        first += len(records)
        yield Count(_SEARCHED, len(records))
    if len(numbers := np.concatenate(rows)):
        storage.write(path := storage.unique(deletion.scratch, "rows"), numbers.tobytes())
        found.rows[target.shard.path] = len(numbers), path
    yield found


def choose_shards(deletion: Deletion, found: Found) -> Iterator[Deletion | Ended]:
    """Chooses the shards for the second pass, and names those that are to be rewritten.

    They are the shards that keep any row, in each split and segment that loses any.
    """
    targets = deletion.targets.value
    yield Ended(_SEARCHED, _rows(targets))
    if found.undecided:
        raise _undecided(deletion.condition.value, found.undecided)
    deletion.check_loss(sum(count for count, _ in found.rows.values()))
    keys = {target.key for target in targets if target.shard.path in found.rows}
    left = [
        t for t in targets if t.key in keys and found.rows.get(t.shard.path, [0])[0] < t.shard.rows
    ]
    counts = Counter(target.key.split for target in left if target.shard.path in found.rows)
    numbers = Counter[str]()
    for at, target in enumerate(left):
        if target.shard.path in found.rows:
            split = target.key.split
            left[at] = replace(target, name=(numbers[split], counts[split]))
            numbers[split] += 1
    yield replace(deletion, targets=Shared(left, deletion.scratch), found=found)


def _undecided(condition: Condition, rows: int) -> DataError:
    causes = []
    for name, raw in condition.values.items():
        if name in condition.asks_for_unseen or raw.may_miss:
            causes.append(f"a value of {quoted(name)} that was out of the vocabulary isn't stored")
        if raw.imputed is not None:
            causes.append(f"a missing {quoted(name)} is stored as {quoted(raw.imputed)}")
    return DataError(
        f"There is no telling whether {rows:,} row(s) match: {', and '.join(causes)}. Nothing was "
        "deleted.\nName another feature, add --stored to compare the stored values, or take the "
        "rows out of the source and build again."
    )


def deal_rewrites(deletion: Deletion) -> Work:
    targets = deletion.targets.value
    began = Began("Rewriting", _MEASURED, _rows(targets)) if targets else None
    return Work(deletion, deletion, targets, began)


def rewrite_and_measure(target: Target, deletion: Deletion) -> Iterator[Tally | Part | Count]:
    tally, summaries, draft = SplitTally(), list[SplitSummary](), deletion.draft
    measurer, reader = deletion.measurer, _reader(target, deletion)
    wanted = np.ones(target.shard.rows, bool)
    if target.name:
        wanted[np.frombuffer(storage.read(deletion.found.rows[target.shard.path][1]), np.int64)] = (
            False
        )

    def copy_and_measure(writer: ShardWriter | None) -> None:
        for blocks in _block_batches(target, deletion, reader):
            kept = []
            for number, stored, records in blocks:
                own = wanted[slice(*reader.index.first_rows[number : number + 2])]
                kept.append(records[own])
                if writer and own.all():
                    index = reader.index
                    writer.add_block(
                        stored, int(index.checksums[number]), index.block_lengths(number)
                    )
                elif writer and own.any():
                    writer.add_records(frame(pa.array(kept[-1], pa.large_binary())))
            if len(left := np.concatenate(kept)):
                table = pa.table(_decoded(left, list(measurer.written.by_name), target, deletion))
                tally.absorb(tally_of(table, measurer.written))
                summaries.append(measurer.measure_stored(table))
                summaries[:] = summaries if len(summaries) < AT_ONCE else [merged(summaries)]

    if target.name:
        compression: Compression = "none" if target.shard.packing == "plain" else "gzip"
        name = assembly.ShardName(target.key.split, *target.name)
        tally.shards.append(assembly.write_blocks(name, draft, compression, copy_and_measure))
    else:
        copy_and_measure(None)
    yield Count(_MEASURED, target.shard.rows)
    yield from save_summaries(
        measurer, {target.key: merged(summaries)}, target.number, draft.scratch
    )
    yield Tally({target.key: tally})


def add_up(deletion: Deletion, tally: Tally) -> Iterator[Deletion | Ended]:
    yield Ended(_MEASURED, _rows(deletion.targets.value))
    yield replace(deletion, tally=tally)


def _rows(targets: list[Target]) -> int:
    return sum(target.shard.rows for target in targets)


def _reader(target: Target, deletion: Deletion) -> ShardReader:
    stored, shard = deletion.stored.value, target.shard
    return ShardReader(shard, stored.path(shard.path), stored.path(shard.index))


def _block_batches(
    target: Target, deletion: Deletion, reader: ShardReader | None = None
) -> Iterator[list[tuple[int, bytes, np.ndarray]]]:
    """Reads a shard's blocks, about a piece's worth at a time.

    Each block comes as its number, its stored bytes and its records.
    """
    held, size = [], 0
    for number, (stored, block) in enumerate((reader or _reader(target, deletion)).blocks()):
        held.append((number, stored, records_in(block)))
        if (size := size + len(block.data)) >= PIECE_BYTES:
            yield held
            held, size = [], 0
    yield from [held] if held else ()


def _decoded(
    records: np.ndarray, names: list[str], target: Target, deletion: Deletion
) -> dict[str, pa.Array]:
    stored = deletion.stored.value
    absent, schema = stored.manifest.splits[target.key.split].absent, stored.manifest.schema
    names = [name for name in names if name not in absent]
    parts = Decoder.of(stored, names).decode(records) if names else {}
    return {name: put_together(schema[name], own) for name, own in parts.items()}
