"""Stores the partitions that a build ends with: the old ones that stay, and its own."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from shardmill.building.incremental.held_files import HeldFile, write_held
from shardmill.building.incremental.retention import Retention
from shardmill.building.incremental.seen_files import SeenFile
from shardmill.building.inputs.context import BuildContext
from shardmill.building.plan.losses import check_losses
from shardmill.building.plan.partition_change import PartitionChange
from shardmill.records.manifest import (
    ListedFile,
    Manifest,
    Partitioning,
    Segment,
    Split,
    Value,
    order_of,
)
from shardmill.records.versions.partitions import texts_of, write_segments
from shardmill.records.versions.publish import Draft
from shardmill.rows.partitioning import in_order
from shardmill.schemas.errors import listed, quoted
from shardmill.sources.format import Note

# A file that has gone gets this, so that it counts as changed if it ever comes back.
_GONE = SeenFile(-1, "")
_SHOWN = 10


def write_partitions(
    manifest: Manifest,
    made: Mapping[int, tuple[dict[str, Split], ListedFile | None]],
    change: PartitionChange,
    context: BuildContext,
    draft: Draft,
) -> tuple[Manifest, list[Note]]:
    """Writes the lists of segments and input files, and returns the manifest with them.

    It applies `retain`. `made` has the splits and statistics of each new segment, by its position
    in `change.values`.
    """
    previous, spec = context.previous, context.spec.partition
    assert spec is not None
    earlier = previous.current if previous.partitioning else None
    old = earlier.segments or () if earlier else ()
    staying = [segment for segment in old if segment.value not in change.replaced]
    last = {segment.value: segment.number for segment in staying}
    texts, features = texts_of(change.values, change.feature), len(manifest.schema.features)
    new = [
        Segment(
            texts[at],
            value,
            last.get(value, -1) + 1,
            draft.build,
            features,
            *made[at],
            is_kept=value in change.kept,
        )
        for at, value in enumerate(change.values)
        if at in made
    ]
    there = {segment.value for segment in (*staying, *new)}
    retention = Retention.of(there, change.feature, spec.retain)
    # While there is room, the next append takes in what this one passed over.
    offered = {*there, *change.passed_over, *change.values}
    expired = in_order(value for value in offered if not retention.keeps(value))
    partitioning = previous.partitioning or Partitioning(change.feature)
    limit = max(in_order([partitioning.expired, *expired]), key=order_of, default=None)
    partitioning = replace(partitioning, expired=limit, is_natural=True)
    inputs = write_held(_held_files(change, partitioning, context), earlier, draft)
    manifest = replace(manifest, partitioning=replace(partitioning, inputs=inputs))
    segments = [segment for segment in (*staying, *new) if retention.keeps(segment.value)]
    check_losses(old, segments, filter(retention.keeps, change.replaced), change, context)
    notes = list(_notes_on_replaced([s for s in old if s.value in change.replaced], new))
    notes += _notes_on_deleted(change, context)
    if expired:
        names = listed(texts_of(expired, change.feature), 3)
        notes.append(Note(f"`retain` has no room for {names}, which expired"))
    if any(segment.value in change.replaced for segment in old):
        manifest = replace(manifest, origin=manifest.origin | {"action": "replace"})
    return write_segments(manifest, segments, earlier, draft), notes


def _held_files(
    change: PartitionChange, partitioning: Partitioning, context: BuildContext
) -> dict[str, HeldFile]:
    held, intake = dict(context.previous.held), context.inputs.intake
    if intake:
        for path in intake.lacking:
            rest = tuple(value for value in held[path].partitions if value not in change.replaced)
            held[path] = held[path]._replace(seen=_GONE, partitions=rest)
        for file in (file for file in intake.files if file.path in intake.fresh):
            stamp = context.inputs.stamps.get(file.path, (0, ""))
            seen = SeenFile.of(file.path, stamp, checksum=context.runner == "local")
            old = held[file.path].partitions if file.path in held else ()
            values = {*(change.of_files or {}).get(file.path, ()), *change.kept.intersection(old)}
            held[file.path] = HeldFile.of(file, seen, in_order(values))

    def is_needed(file: HeldFile) -> bool:
        """Whether to go on listing a file.

        An expired file has to be remembered only if its path doesn't show its partition.
        """
        if not file.partitions:
            return file.seen != _GONE
        is_named = partitioning.feature.name in file.columns or file.seen == _GONE
        return not (is_named and all(map(partitioning.has_expired, file.partitions)))

    return {path: file for path, file in held.items() if is_needed(file)}


def _notes_on_replaced(old: Sequence[Segment], new: Iterable[Segment]) -> Iterator[Note]:
    before, after = Counter[Value](), {segment.partition: segment.rows for segment in new}
    for segment in old:
        before[segment.partition] += segment.rows
    for name, rows in list(before.items())[:_SHOWN]:
        now = after.get(name, 0)
        yield Note(f"replaced the partition {quoted(name)}, of {rows:,} rows, by {now:,}")
    if len(before) > _SHOWN:
        yield Note(f"replaced {len(before) - _SHOWN:,} more partitions")


def _notes_on_deleted(change: PartitionChange, context: BuildContext) -> list[Note]:
    """Warns if replacing partitions may bring back rows that `delete` removed.

    A partition that has files and no segment may have been deleted whole.
    """
    previous = context.previous
    if not (change.replaced and previous.current and previous.current.manifest.last_delete):
        return []
    emptied = {v for file in previous.held.values() for v in file.partitions} - previous.partitions
    trimmed = {segment.value for segment in previous.current.segments or () if segment.deleted}
    if not (values := in_order(change.replaced & (emptied | trimmed))):
        return []
    names = listed(texts_of(values, change.feature), 3)
    text = f"if the source still has rows that were deleted from {names}, they are back"
    return [Note(f"{text}. Run `shardmill delete` again", warning=True)]
