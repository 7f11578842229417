"""The shards of a partitioned dataset, which its manifest lists in pages."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import pyarrow as pa

from shardmill.records.files import storage
from shardmill.records.manifest import ListedFile, Manifest, Segment, Split, Stored, Value, order_of
from shardmill.records.names import PARTITIONS_FOLDER
from shardmill.records.versions import pages
from shardmill.records.versions.events import event_files
from shardmill.records.versions.publish import Draft
from shardmill.schemas.errors import DamagedError
from shardmill.schemas.features import Feature


def with_shards(stored: Stored, known: dict[str, pages.Page] | None = None) -> Stored:
    """The build with its segments read, so that its splits list their shards."""
    manifest = stored.manifest
    if manifest.partitioning is None or stored.segments is not None:
        return stored
    listed = pages.values_in(pages.read_pages(stored, manifest.partitioning.segments, known))
    try:
        whole = narrowed(stored, map(Segment.from_json, listed))
        whole.manifest.check()
        if whole.manifest.counts != manifest.counts:
            raise ValueError("they don't have the manifest's rows")
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise DamagedError(
            f"The partitions of {storage.shown(stored.directory)} are damaged: {error}.\n"
            "Restore the dataset from a good copy, or build it again."
        ) from error
    return whole


def narrowed(stored: Stored, segments: Iterable[Segment]) -> Stored:
    """The build as if it had just these segments."""
    ordered = _in_order(segments, stored.manifest)
    return replace(stored, manifest=_with_segments(stored.manifest, ordered), segments=ordered)


def _in_order(segments: Iterable[Segment], manifest: Manifest) -> tuple[Segment, ...]:
    is_natural = manifest.partitioning and manifest.partitioning.is_natural
    return tuple(
        sorted(segments, key=lambda s: (order_of(s.value) if is_natural else s.value, s.number))
    )


def _with_segments(manifest: Manifest, segments: Sequence[Segment]) -> Manifest:
    """The manifest with just these segments' shards in its splits. An empty split is kept."""
    assert manifest.partitioning is not None
    names, splits = list(manifest.schema.by_name), {}
    for name, split in manifest.splits.items():
        parts = [(s.splits[name], names[s.features :]) for s in segments if name in s.splits]
        missing = Counter[str]()
        for part, later in parts:
            missing.update(part.missing)
            missing.update({n: part.rows for n in later if n not in split.absent})
        splits[name] = Split(
            tuple(shard for part, _ in parts for shard in part.shards),
            all(part.shuffled for part, _ in parts) if parts else split.shuffled,
            split.absent,
            dict(sorted(missing.items())),
        )
    rows = {name: split.rows for name, split in splits.items()}
    return replace(manifest, splits=splits, partitioning=replace(manifest.partitioning, rows=rows))


def counts_of(stored: Stored) -> dict[str, dict[str, int]]:
    """For each partition, in order, the rows of each split that has any there."""
    found: dict[str, Counter[str]] = {}
    for segment in stored.segments or ():
        counts = {name: split.rows for name, split in segment.splits.items()}
        found.setdefault(segment.partition, Counter()).update(counts)
    order = stored.manifest.splits
    return {name: {s: own[s] for s in order if s in own} for name, own in found.items()}


def column_of(values: Iterable[Value], feature: Feature) -> pa.Array:
    return pa.array(list(values), feature.dtype.physical)


def texts_of(values: Iterable[Value], feature: Feature) -> list[str]:
    logical = feature.dtype.to_logical(column_of(values, feature))
    return list(logical.cast(pa.large_string()).to_pylist())


def write_list(
    kind: str, values: Iterable[Any], old: Sequence[pages.Page], draft: Draft
) -> tuple[dict[str, Any], ...]:
    """Stores the "segments" or the "inputs" of a build, and returns the links to their pages."""
    return pages.write_pages(
        values, old, lambda n, data: draft.write(f"{PARTITIONS_FOLDER}/{kind}-{n}.jsonl", data)
    )


def write_segments(
    manifest: Manifest, segments: Iterable[Segment], earlier: Stored | None, draft: Draft
) -> Manifest:
    """Stores the list of segments, and returns the manifest that has them."""
    assert manifest.partitioning is not None
    before, ordered = earlier and earlier.manifest.partitioning, _in_order(segments, manifest)
    old = pages.read_pages(earlier, before.segments) if earlier and before else []
    links = write_list("segments", map(Segment.to_json, ordered), old, draft)
    listed = replace(manifest.partitioning, segments=links)
    return _with_segments(replace(manifest, partitioning=listed), ordered)


def other_files(stored: Stored, known: dict[str, pages.Page] | None = None) -> Iterator[ListedFile]:
    """Every file that a build lists, except its shards and their indexes."""
    manifest = stored.manifest
    yield from (ListedFile.of(entry | {"path": path}) for path, entry in manifest.files.items())
    yield from event_files(stored, known)
    if partitioning := manifest.partitioning:
        links = [*partitioning.segments, *partitioning.inputs]
        yield from pages.files_of(pages.read_pages(stored, links, known))
        yield from (s.statistics for s in with_shards(stored, known).segments or () if s.statistics)
