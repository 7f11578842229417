"""Finds a build: the current one of a dataset's folder, or one by its id, tag or own folder."""

import os
from typing import Any

from shardmill.records.files import storage
from shardmill.records.manifest import Stored, read_build, read_current
from shardmill.records.names import BUILD_ID, MANIFEST
from shardmill.records.versions import tags
from shardmill.records.versions.partitions import with_shards
from shardmill.schemas.errors import ShardmillError, UsageError, quoted, suggestion


def open_stored(path: Any, version: str | None = None) -> Stored:
    """Opens a dataset's folder at its current build or at `version`, or one build's folder."""
    return with_shards(open_manifest(path, version))


def open_manifest(path: Any, version: str | None = None) -> Stored:
    """As `open_stored`, but a partitioned build's shards aren't listed until `with_shards`."""
    folder = storage.locate(path)
    if manifest := read_build(folder):
        stored = Stored(manifest, os.path.dirname(folder), folder)
    elif manifest := read_current(folder):
        stored = Stored.under(folder, manifest)
    else:
        problem = f"it has no {MANIFEST}" if storage.exists(folder) else "there is no such folder"
        raise ShardmillError(
            f"{storage.shown(folder)} is not a Shardmill dataset: {problem}.\n"
            "Give the folder that was the --output of `shardmill build` or `shardmill adopt`."
        )
    return stored if version is None else _at_version(stored.root, version)


def open_current(path: Any) -> Stored:
    """Opens a dataset's current build, and refuses the folder of a single build.

    It is for commands that work on the whole dataset. Shards are listed as by `open_manifest`.
    """
    stored = open_manifest(path)
    if stored.root != storage.locate(path):
        raise UsageError(
            f"{storage.shown(stored.directory)} is one build of a dataset, and never changes. "
            "Give the folder above it."
        )
    return stored


def _at_version(root: str, version: str) -> Stored:
    if not isinstance(version, str):
        raise UsageError(f"A version is a build's id or a tag, as text, but got {quoted(version)}.")
    is_id = BUILD_ID.fullmatch(version)
    if manifest := read_build(storage.join(root, version)) if is_id else tags.read(root, version):
        return Stored.under(root, manifest)
    advice = "`gc` may have removed it." if is_id else suggestion(version, tags.read_all(root))
    raise ShardmillError(
        f"{storage.shown(root)} has no {'build' if is_id else 'tag'} {quoted(version)}. {advice}\n"
        "`shardmill log` lists the builds and their tags."
    )
