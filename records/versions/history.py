"""A dataset's builds over time: the log, and going back to an earlier one."""

from dataclasses import dataclass, replace

from shardmill.records.files import storage
from shardmill.records.manifest import Ledger, Manifest, Stored, build_folders, read_build
from shardmill.records.names import BUILD_MANIFEST
from shardmill.records.versions import revisions, tags
from shardmill.records.versions.opening import open_current, open_stored
from shardmill.records.versions.publish import (
    check_not_overtaken,
    drafting,
    overtaking_explained,
    publish,
)
from shardmill.schemas.errors import ShardmillError, quoted


@dataclass(frozen=True)
class LogEntry:
    manifest: Manifest
    tags: list[str]


def log(folder: str) -> list[LogEntry]:
    """The builds that were published and are still there, newest first.

    A killed build may have left a manifest too, so only those count that lie behind the current
    build or a tagged one.
    """
    current = open_current(folder)
    root, tagged = current.root, tags.read_all(current.root)
    found = storage.for_each(read_build, build_folders(root).values())
    there = {manifest.build: manifest for manifest in found if manifest}
    newest = sorted(tagged.values(), key=lambda m: (m.number, m.build), reverse=True)
    builds: dict[str, Manifest] = {}
    for start in (current.manifest, *newest):
        manifest: Manifest | None = start
        while manifest and manifest.build not in builds:
            builds[manifest.build] = manifest
            manifest = there.get(manifest.previous or "")
    return [
        LogEntry(manifest, [name for name, own in tagged.items() if own.build == build])
        for build, manifest in builds.items()
    ]


def published_build(folder: str, version: str | None) -> Stored:
    """The build with this id or tag, which must be in the log; by default the current one."""
    root = open_current(folder).root
    stored = open_stored(root, version)
    if version and stored.manifest.build not in (entry.manifest.build for entry in log(root)):
        raise ShardmillError(
            f"The build {quoted(version)} is not in the log of {storage.shown(root)}. "
            "Choose one that `shardmill log` lists."
        )
    return stored


def roll_back(folder: str, version: str | None) -> tuple[Stored, bool]:
    """Publishes the state of an earlier build again; by default that of the previous one.

    Returns the new build, and whether `delete` has removed any rows since that state.
    """
    current = open_current(folder)
    root, before = current.root, current.manifest
    if version is None and not (before.previous and read_build(f"{root}/{before.previous}")):
        why = (
            "`gc` has removed the build before" if before.previous else "there was no build before"
        )
        raise ShardmillError(
            f"{storage.shown(root)} can't be rolled back: {why} the current one.\n"
            "`shardmill log` lists the builds that --to can name."
        )
    target = published_build(root, version or before.previous)
    rows = sum(target.manifest.counts.values())
    with overtaking_explained(root), drafting(root) as draft:
        manifest = revisions.revised(target, draft, "rollback", Ledger(rows, rows))
        origin = manifest.origin | {"restored": target.manifest.build}
        manifest = replace(manifest, origin=origin, previous=before.build)
        # `gc` retires a build first, and then keeps the files that any manifest lists. So it
        # either sees this manifest, or has retired the target by the time that is checked.
        draft.write(BUILD_MANIFEST, manifest.to_bytes())
        target.check_kept()
        revisions.copy_files(target, manifest, draft)
        stored = publish(draft, manifest, lambda now: check_not_overtaken(root, before, now))
    return stored, before.last_delete > target.manifest.number
