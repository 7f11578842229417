"""Runs a deletion, and publishes what is left as a new build."""

import contextlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from shardmill.beam_pipelines.runners.engine import Engine
from shardmill.beam_pipelines.runners.progress import Reporter
from shardmill.beam_pipelines.runtime.background import Background, Needs, tune_process
from shardmill.beam_pipelines.runtime.driver import Driver
from shardmill.beam_pipelines.stages.delete import DeleteRows
from shardmill.building.deleting.condition import Condition, condition_of
from shardmill.building.deleting.tasks import Deletion, Target
from shardmill.building.incremental.saved_files import saved_spec
from shardmill.building.plan.tally import SplitTally
from shardmill.building.tasks.measure import split_summary
from shardmill.graphs.description import description_of
from shardmill.records.files import storage
from shardmill.records.files.sharing import Shared
from shardmill.records.manifest import Ledger, Manifest, Segment, Split, Stored, Value
from shardmill.records.names import STATISTICS_FOLDER
from shardmill.records.versions import revisions, tags
from shardmill.records.versions.events import read_events, without_partitions, write_events
from shardmill.records.versions.opening import open_current
from shardmill.records.versions.partitions import with_shards, write_segments
from shardmill.records.versions.publish import (
    Draft,
    check_not_overtaken,
    drafting,
    overtaking_explained,
    publish,
)
from shardmill.rows.units import SplitKey
from shardmill.schemas.errors import DataError, UsageError
from shardmill.schemas.spec.expect import Expect
from shardmill.sources.format import PIECE_BYTES, Note
from shardmill.stats import files as statistics_files
from shardmill.stats.measure import Measurer
from shardmill.stats.summary import Statistics


@dataclass(frozen=True)
class Deleted:
    """The outcome of a deletion.

    Attributes:
      stored: The dataset's current build; a new one if `is_published`.
      shards: How many shards were rewritten or dropped.
      tags: The tags whose builds may still hold the rows, in shards that the current one lacks.
    """

    stored: Stored
    is_published: bool
    rows: int
    shards: int
    tags: list[str]


def delete(
    folder: str,
    where: str | None,
    keys: str | None,
    *,
    compares_stored: bool = False,
    max_loss: float | None = None,
    workers: int | None = None,
    beam_args: Sequence[str] = (),
    reporter: Reporter | None = None,
) -> Deleted:
    """Deletes the rows that match `where` and the file `keys`, and publishes the rest.

    If no row matches, nothing is published, unless the build has rejected rows, which might match.
    `max_loss` is by default that of the dataset's spec.
    """
    if where is None and keys is None:
        raise UsageError("Say which rows to delete, with --where EXPRESSION or --keys FILE.")
    root, engine, reporter = (
        storage.locate(folder),
        Engine(workers, beam_args),
        reporter or Reporter(),
    )
    with overtaking_explained(root):
        stored = with_shards(open_current(root))
        before = stored.manifest
        if before.adopted:
            raise UsageError(
                f"{storage.shown(root)} describes adopted files, which Shardmill never changes. "
                "Build a dataset from it, with a `filter`."
            )
        keys_path = keys if keys is None else storage.locate(keys)
        condition = condition_of(stored, where, keys_path, compares_stored=compares_stored)
        if max_loss is None:
            max_loss = _max_loss_of(stored)
        engine.check(root, ())
        with drafting(root, on_one_machine=not engine.cluster) as draft:
            dropped = _whole_segments(stored, condition)
            targets = [] if dropped is not None else list(_targets(stored, condition))
            deletion = _deletion(stored, condition, targets, max_loss, draft)
            if targets:
                deletion = _run_job(deletion, engine, reporter)
            rows = sum(count for count, _ in deletion.found.rows.values())
            rows += sum(segment.rows for segment in dropped or ())
            deletion.check_loss(rows)
            is_published = bool(rows or before.ledger.rejected)
            if is_published:
                manifest = _write_what_is_left(deletion, dropped or [], rows)
                stored = publish(
                    draft, manifest, lambda now: check_not_overtaken(root, before, now)
                )
    if condition.keys is not None and (unmatched := len(condition.keys) - len(deletion.found.keys)):
        reporter.note(Note(f"no row has {unmatched:,} of the {len(condition.keys):,} keys", True))
    stored = with_shards(stored)
    kept = {shard.path for shard in stored.manifest.shards}
    touched = sum(shard.path not in kept for shard in before.shards)
    return Deleted(stored, is_published, rows, touched, _tags_with_old_rows(root, kept))


def _max_loss_of(stored: Stored) -> float:
    expect = saved_spec(stored).get("expect") or {}
    return Expect.model_validate({"max_loss": expect.get("max_loss")}).max_loss


def _whole_segments(stored: Stored, condition: Condition) -> list[Segment] | None:
    """The segments to drop, if the partitions' values alone decide. Then no row is read."""
    if condition.stored_names or condition.keys is not None or not condition.schema.features:
        return None
    segments = stored.segments or ()
    chosen = condition.may_hold_in([segment.value for segment in segments])
    return [segment for segment, goes in zip(segments, chosen, strict=True) if goes]


def _targets(stored: Stored, condition: Condition) -> Iterator[Target]:
    """The shards to search: all but those of partitions that the condition rules out."""
    parts = [(segment.value, segment.splits) for segment in stored.segments or ()]
    parts = parts if stored.manifest.partitioning else [(None, stored.manifest.splits)]
    chosen = condition.may_hold_in([value for value, _ in parts])
    for at, (value, splits) in enumerate(parts):
        for name, split in splits.items() if chosen[at] else ():
            for number, shard in enumerate(split.shards):
                yield Target(SplitKey(name, at), number, shard, value)


def _deletion(
    stored: Stored, condition: Condition, targets: list[Target], max_loss: float, draft: Draft
) -> Deletion:
    manifest, scratch = stored.manifest, draft.scratch
    known = statistics_files.find_outline(stored) or Statistics({})
    measurer = Measurer(
        description_of(manifest).raw,
        manifest.schema,
        manifest.label,
        known.origins,
        known.unknown_ids,
        known.withheld,
    )
    return Deletion(
        draft,
        Shared(stored, scratch),
        Shared(condition, scratch),
        measurer,
        Shared(targets, scratch),
        max_loss,
    )


def _run_job(deletion: Deletion, engine: Engine, reporter: Reporter) -> Deletion:
    targets, scratch = deletion.targets.value, deletion.scratch
    is_small = len(targets) == 1 or sum(target.shard.bytes for target in targets) < PIECE_BYTES // 8
    tune_process(needs := Needs(processes=not is_small, tensorflow=False, accelerator=False))
    with contextlib.ExitStack() as held:
        engine = held.enter_context(engine.prepared(scratch))
        driver = held.enter_context(Driver(engine, scratch, reporter, is_small=is_small))
        held.enter_context(Background(driver, needs))
        done: Deletion = driver.apply(deletion, DeleteRows(driver.job))
    return done


def _write_what_is_left(deletion: Deletion, dropped: list[Segment], rows: int) -> Manifest:
    """Writes all of the new build but its shards, and returns its manifest."""
    stored, draft = deletion.stored.value, deletion.draft
    total = sum(stored.manifest.counts.values())
    manifest = revisions.revised(
        stored, draft, "delete", Ledger(total, total - rows, filtered=rows)
    )
    if stored.manifest.partitioning:
        gone = {(segment.value, segment.number) for segment in dropped}
        left = [
            _write_trimmed_segment(deletion, segment, at)
            for at, segment in enumerate(stored.segments or ())
            if (segment.value, segment.number) not in gone
        ]
        manifest = write_segments(manifest, _without_empty_segments(left), stored, draft)
        events = without_partitions(read_events(stored), {s.value for s in dropped}.__contains__)
        manifest = write_events(manifest, events, stored, draft)
        revisions.copy_files(stored, manifest, draft)
    else:
        manifest = replace(manifest, splits=_splits_left(deletion, manifest.splits, 0))
        statistics = _statistics_left(deletion, statistics_files.find(stored), manifest.splits, 0)
        statistics_files.write(folder := storage.unique(draft.scratch, "files"), statistics)
        draft.copy_in(folder)
        revisions.copy_files(stored, manifest, draft, (f"{STATISTICS_FOLDER}/",))
    if (left_rows := sum(manifest.counts.values())) != total - rows:
        raise DataError(
            f"{rows:,} of {total:,} rows were to be deleted, but {left_rows:,} are left. The "
            "runner lost or repeated work, so nothing was published. Run the command again."
        )
    return manifest


def _without_empty_segments(segments: list[Segment]) -> Iterator[Segment]:
    """Drops the segments that have no rows left.

    A dropped segment's count of deleted rows goes to another segment of its partition.
    """
    owed = Counter[Value]()
    for segment in (segment for segment in segments if not segment.rows):
        owed[segment.value] += segment.deleted
    for segment in (segment for segment in segments if segment.rows):
        yield replace(segment, deleted=segment.deleted + owed.pop(segment.value, 0))


def _write_trimmed_segment(deletion: Deletion, segment: Segment, at: int) -> Segment:
    """The segment without its deleted rows. Writes its new statistics into the draft."""
    stored = deletion.stored.value
    splits = _splits_left(deletion, segment.splits, at)
    if splits == segment.splits:
        return segment
    # A split that wasn't measured again misses every feature that was added after its segment.
    later = list(stored.manifest.schema.by_name)[segment.features :]
    for name, split in segment.splits.items():
        if splits[name] == split:
            splits[name] = replace(split, missing=split.missing | dict.fromkeys(later, split.rows))
    left = replace(
        segment,
        splits={name: split for name, split in splits.items() if split.rows},
        features=len(stored.manifest.schema.features),
    )
    left = replace(left, deleted=segment.deleted + segment.rows - left.rows)
    if not left.rows:
        return left
    statistics = _statistics_left(
        deletion, statistics_files.of_segments(stored, [segment]), splits, at
    )
    file = statistics_files.write_segment(statistics, at, deletion.draft)
    return replace(left, statistics=file)


def _splits_left(deletion: Deletion, splits: dict[str, Split], at: int) -> dict[str, Split]:
    """The splits of the segment numbered `at`, after the deletion.

    Each rewritten shard takes the place of the old one, and a shard with no rows left is dropped.
    """
    found, left = deletion.found.rows, dict(splits)
    for name, split in splits.items():
        if any(shard.path in found for shard in split.shards):
            measured = deletion.tally.splits.get(SplitKey(name, at), SplitTally()).as_split(False)
            new = iter(measured.shards)
            shards = tuple(
                next(new) if shard.path in found else shard
                for shard in split.shards
                if found.get(shard.path, [0])[0] < shard.rows
            )
            left[name] = replace(split, shards=shards, missing=measured.missing)
    return left


def _statistics_left(
    deletion: Deletion, old: Statistics | None, splits: dict[str, Split], at: int
) -> Statistics:
    """The statistics of what is left: new for the splits that lost rows, else the `old`."""
    measurer, summaries = deletion.measurer, {}
    for name in (name for name, split in splits.items() if split.rows):
        if (key := SplitKey(name, at)) in deletion.tally.splits:
            summaries[name] = split_summary(deletion.tally, key, measurer)
        elif old and name in old.splits:
            summaries[name] = old.splits[name]
    return measurer.statistics(summaries)


def _tags_with_old_rows(root: str, kept: set[str]) -> list[str]:
    builds = {
        name: with_shards(Stored.under(root, m)).manifest for name, m in tags.read_all(root).items()
    }
    return [
        name
        for name, manifest in builds.items()
        if manifest.ledger.rejected or any(shard.path not in kept for shard in manifest.shards)
    ]
