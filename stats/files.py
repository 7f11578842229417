"""A build's `statistics` folder.

`written/<split>.pb` and `raw/<split>.pb` are for other tools. The `.arrow` files hold summaries,
which merge: of all rows, and after an append also of the rows added and of those before them.

A partitioned dataset has summaries for each segment instead, which are merged as they are read.
So what an append stores doesn't grow, and rows that go take their summaries with them.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

from shardmill.records.files import storage
from shardmill.records.files.store import REQUESTS_AT_ONCE
from shardmill.records.manifest import ListedFile, Manifest, Segment, Stored
from shardmill.records.names import PARTITIONS_FOLDER, STATISTICS_FOLDER
from shardmill.records.versions.partitions import with_shards
from shardmill.records.versions.publish import Draft
from shardmill.schemas.errors import ShardmillError, UsageError, listed, quoted, suggestion
from shardmill.stats.packing import pack, unpack
from shardmill.stats.summary import Statistics, merged_statistics

Part = Literal["all", "added", "before"]
_OUTLINE = f"{STATISTICS_FOLDER}/outline.arrow"


def write(directory: str, statistics: Statistics, part: Part = "all") -> None:
    """Writes a build's summaries and, for the part `all`, each split's protos for other tools."""
    from shardmill.stats.proto import to_proto

    folder, statistics = storage.join(directory, STATISTICS_FOLDER), statistics.to_store()
    storage.write(storage.join(folder, f"{part}.arrow"), pack(statistics, compressed=True))
    if part != "all":
        return
    for name, split in statistics.splits.items():
        views = {"written": split.written}
        views |= {"raw": statistics.raw(split)} if statistics.origins else {}
        for view, features in views.items():
            content = to_proto(name, split.rows, features).SerializeToString(deterministic=True)
            storage.write(storage.join(folder, view, f"{name}.pb"), content)


def write_outline(directory: str, outline: Statistics) -> None:
    """Writes what a partitioned build's segments share: how its features are made."""
    storage.write(storage.join(directory, _OUTLINE), pack(outline, compressed=True))


def write_segment(statistics: Statistics, number: int, draft: Draft) -> ListedFile:
    content = pack(Statistics(statistics.to_store().splits), compressed=True)
    return draft.write(f"{PARTITIONS_FOLDER}/statistics-{number}.arrow", content)


def find_outline(stored: Stored) -> Statistics | None:
    """A build's `Statistics` without its `splits`; None if it has none."""
    name = _OUTLINE if stored.manifest.partitioning else f"{STATISTICS_FOLDER}/all.arrow"
    content = stored.read(name)
    return None if content is None else replace(_unpacked(content, stored), splits={})


def find(stored: Stored, part: Part = "all") -> Statistics | None:
    """A build's statistics, or None. They may cover only some of its splits."""
    manifest = stored.manifest
    if manifest.partitioning is None:
        content = stored.read(f"{STATISTICS_FOLDER}/{part}.arrow")
        return None if content is None else _unpacked(content, stored)
    if part != "all" and not manifest.origin.get("appended_to"):
        return None
    segments = with_shards(stored).segments or ()
    chosen = [
        s for s in segments if part == "all" or (s.build == manifest.build) == (part == "added")
    ]
    return of_segments(stored, chosen)


def of_segments(stored: Stored, segments: Sequence[Segment]) -> Statistics:
    """Reads the summaries of these segments, and merges them."""
    manifest = stored.manifest
    files = {stored.path(s.statistics.path): s.statistics for s in segments if s.statistics}
    paths = list(files)
    contents = (
        content
        for at in range(0, len(paths), REQUESTS_AT_ONCE)
        for content in storage.for_each(
            lambda path: stored.read_listed(files[path]), paths[at : at + REQUESTS_AT_ONCE]
        )
    )
    parts = (_unpacked(content, stored) for content in contents)
    found = merged_statistics(parts, find_outline(stored) or Statistics({}), manifest.splits)
    return padded(found, manifest)


def padded(statistics: Statistics, manifest: Manifest) -> Statistics:
    """Counts the features that an append has added as missing in the earlier rows."""
    schema = manifest.schema
    splits = {
        name: split.padded(schema[n] for n in schema.names if n not in manifest.splits[name].absent)
        for name, split in statistics.splits.items()
    }
    return replace(statistics, splits=splits)


def _unpacked(content: bytes, stored: Stored) -> Statistics:
    try:
        found: Statistics = unpack(content)
    except ValueError as error:
        raise ShardmillError(
            f"The statistics of {storage.shown(stored.directory)} can't be read: {error}. "
            "Upgrade Shardmill."
        ) from error
    return found


def read(stored: Stored) -> Statistics:
    """The statistics of every split that has rows."""
    found = find(stored) or Statistics({})
    if lacking := [
        n for n, rows in stored.manifest.counts.items() if rows and n not in found.splits
    ]:
        raise _none(stored, lacking)
    if not found.splits:
        raise ShardmillError(
            f"{storage.shown(stored.directory)} has no rows, and so no statistics."
        )
    return found


def read_proto(stored: Stored, split: str, raw: bool) -> tuple[Any, int]:
    """A split's statistics as a proto, and the number of the split's rows that it leaves out.

    Only `raw` statistics can leave rows out, after a `delete`.
    """
    from tensorflow_metadata.proto.v0 import statistics_pb2

    from shardmill.stats.proto import to_proto

    if not isinstance(split, str) or split not in stored.manifest.splits:
        raise UsageError(
            f"There are statistics for whole splits only, and no split is called {quoted(split)}. "
            + suggestion(split, stored.manifest.splits)
        )
    if not stored.manifest.counts[split]:
        return to_proto(split, 0, {}), 0
    if not raw and (content := stored.read(f"{STATISTICS_FOLDER}/written/{split}.pb")) is not None:
        return statistics_pb2.DatasetFeatureStatisticsList.FromString(content), 0
    if (found := find(stored)) is None or (own := found.splits.get(split)) is None:
        raise _none(stored, [split])
    proto = to_proto(split, own.rows, found.raw(own) if raw else own.written)
    return proto, found.rows_without_raw(own) if raw else 0


def _none(stored: Stored, splits: list[str]) -> ShardmillError:
    fix = "Build it again with --force."
    if stored.manifest.adopted:
        fix = "Adopted files have none: give them to `shardmill build` instead."
    return ShardmillError(
        f"{storage.shown(stored.directory)} has no statistics for {listed(splits)}.\n{fix}"
    )
