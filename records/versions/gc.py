"""Removes what killed runs and superseded builds left in a dataset's folder."""

import contextlib
import math
import os
import re
import time
from dataclasses import dataclass

from shardmill.records.files import storage
from shardmill.records.manifest import Manifest, Stored, build_folders, read_build, read_current
from shardmill.records.names import (
    BUILD_MANIFEST,
    DRAFT_MARK,
    MANIFEST,
    SCRATCH,
    TAGS_FOLDER,
    TEMPORARY,
    WRITTEN,
)
from shardmill.records.versions import tags
from shardmill.records.versions.pages import Page
from shardmill.records.versions.partitions import other_files, with_shards
from shardmill.records.versions.publish import may_yet_be_published
from shardmill.schemas.errors import DamagedError, ShardmillError, UsageError, quoted

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}


@dataclass
class Collected:
    """What `gc` removed.

    Attributes:
      spared: How many builds are running, or too recent to touch.
      tagged: How many more are kept for their tags.
    """

    files: int = 0
    bytes: int = 0
    spared: int = 0
    tagged: int = 0


def parse_age(text: str) -> float:
    """The seconds in an age such as `30m` or `7d`."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?)([smhdw])|0", text.strip().lower())
    if match is None:
        raise UsageError(f"--older-than: {quoted(text)} is not an age, such as 0, 30m, 24h or 7d.")
    return float(match[1]) * _SECONDS[match[2]] if match[1] else 0.0


def collect(folder: str, age: float) -> Collected:
    """Removes the files of builds that were killed, or superseded, over `age` seconds ago."""
    root = storage.locate(folder)
    store = storage.store_of(root)
    try:
        if not store.is_folder(root) or store.is_file(storage.join(root, BUILD_MANIFEST)):
            raise ShardmillError(
                f"{storage.shown(root)} is not a dataset's folder. Give a build's --output."
            )
        with store.locked(root):
            return _collect(root, time.time() - age if age else math.inf)
    except OSError as error:
        raise ShardmillError(
            f"{storage.shown(str(error.filename or root))}: {error.strerror or error}. "
            "Mend that, and run `gc` again."
        ) from error


def _collect(root: str, cutoff: float) -> Collected:
    """Retires unused builds by removing their manifests, then removes files that no build lists.

    An object store has no locks. In this order, a concurrent tag or rollback either finds its build
    retired, or is seen here and keeps its files. A draft's mark does the same for a build that no
    process holds.
    """
    store, result = storage.store_of(root), Collected()
    folders = {name: path for name, path in build_folders(root).items() if not os.path.islink(path)}
    # Asked before the manifest is read: a build that has ended by now is in it, or never will be.
    running = {name for name, path in folders.items() if store.is_occupied(path)}
    current = read_current(root)
    builds = {name: read_build(path) for name, path in folders.items()}
    if current is None and any(builds[name] for name in builds.keys() - running):
        raise ShardmillError(
            f"{storage.shown(root)} has finished builds but no {MANIFEST}, so nothing was "
            f"removed. Copy the newest build's {BUILD_MANIFEST} to {MANIFEST}, or build again."
        )
    # Links to folders aren't followed here, since they lead to someone else's files.
    files = {name: store.statuses(path) for name, path in folders.items()}
    builds = {name: m if BUILD_MANIFEST in files[name] else None for name, m in builds.items()}
    published = {name: files[name][BUILD_MANIFEST].modified for name, m in builds.items() if m}
    # A build was last in use when its successor was published, or at the latest any later build.
    ended = {m.previous: published[name] for name, m in sorted(builds.items()) if m}
    latest = store.status(storage.join(root, MANIFEST)).modified if current else 0.0
    tagged = {manifest.build for manifest in tags.read_all(root).values()}
    unneeded, finished, retired = set(), [], []
    for name, manifest in builds.items():
        if name in tagged or (current and name == current.build):
            result.tagged += not current or name != current.build
            if name not in running:  # It may have been killed before it removed its scratch files.
                unneeded |= {f"{name}/{p}" for p in files[name] if p.startswith(f"{SCRATCH}/")}
                finished.append(name)
            continue
        if manifest is None:
            made = [] if storage.is_remote(root) else [store.status(folders[name])]
            last_used = max((found.modified for found in [*made, *files[name].values()]), default=0)
        else:
            later = (moment for moment in published.values() if moment > published[name])
            last_used = ended.get(name) or min(later, default=max(latest, published[name]))
        if last_used > cutoff or name in running or may_yet_be_published(root, manifest, current):
            result.spared += 1
            continue
        finished.append(name)
        ours = TEMPORARY if manifest and not (manifest.partitioning or manifest.events) else WRITTEN
        unneeded |= {f"{name}/{path}" for path in files[name] if ours.fullmatch(path)}
        if manifest:
            retired.append(name)
            unneeded |= {*manifest.own_paths(), f"{name}/{BUILD_MANIFEST}"}
    if current and retired:  # If it is damaged, the others must stay, to go back to.
        list(other_files(Stored.under(root, current)))
    drafts = [name for name in finished if DRAFT_MARK in files[name]]
    for name in drafts:
        storage.remove(storage.join(folders[name], DRAFT_MARK))
    # Until now, a draft that had lost one swap could begin another.
    changed = {name for name in drafts if read_build(folders[name]) != builds[name]}
    store.remove(storage.join(folders[n], BUILD_MANIFEST) for n in retired if n not in changed)
    sizes = {f"{name}/{p}": found.size for name in files for p, found in files[name].items()}
    doomed = (unneeded - _needed(root)) & sizes.keys()
    # A build may have been tagged just as it was retired, by this run or by one that was killed.
    for manifest in tags.read_all(root).values():
        path = storage.join(root, manifest.build, BUILD_MANIFEST)
        is_whole = manifest.files.keys() <= sizes.keys() and doomed.isdisjoint(manifest.files)
        if is_whole and not store.is_file(path):
            with storage.create_whole(path, storage.join(root, TAGS_FOLDER)) as file:
                file.write(manifest.to_bytes())
    store.remove(storage.join(root, path) for path in sorted(doomed))
    for name in finished:
        store.remove_if_empty(folders[name])
    result.files, result.bytes = len(doomed), sum(sizes[path] for path in doomed)
    return result


def _needed(root: str) -> set[str]:
    """The files of every build that isn't retired."""
    needed: set[str] = set()
    known: dict[str, Page] = {}

    def add(manifest: Manifest) -> None:
        needed.update([f"{manifest.build}/{BUILD_MANIFEST}", *manifest.files])
        stored = with_shards(Stored.under(root, manifest), known)
        needed.update(stored.manifest.own_paths(), (f.path for f in other_files(stored, known)))

    for manifest in filter(None, storage.for_each(read_build, build_folders(root).values())):
        with contextlib.suppress(DamagedError):  # A killed build's may list what is long gone.
            add(manifest)
    for manifest in filter(None, [*tags.read_all(root).values(), read_current(root)]):
        add(manifest)
    return needed
