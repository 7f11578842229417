"""Tags: names for builds. A tag's file is a copy of its build's manifest."""

import re

from shardmill.records.files import storage
from shardmill.records.manifest import Manifest, Stored, read_manifest
from shardmill.records.names import BUILD_ID, TAGS_FOLDER
from shardmill.schemas.errors import ShardmillError, UsageError, quoted, suggestion

_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,99}")
_SUFFIX = ".json"


def read(root: str, name: str) -> Manifest | None:
    return read_manifest(_path(root, name)) if _NAME.fullmatch(name) else None


def read_all(root: str) -> dict[str, Manifest]:
    files = storage.files_under(storage.join(root, TAGS_FOLDER))
    names = (file.removesuffix(_SUFFIX) for file in files if file.endswith(_SUFFIX))
    return {name: manifest for name in names if (manifest := read(root, name))}


def write(stored: Stored, name: str) -> Manifest | None:
    """Writes a tag for a build. Returns the manifest that the tag named before, if any."""
    if not _NAME.fullmatch(name) or BUILD_ID.fullmatch(name):
        raise UsageError(
            f"{quoted(name)} can't be a tag. Use letters, digits, `_`, `-` and `.` only, "
            "and no build's id."
        )
    root = stored.root
    with storage.store_of(root).locked(root):
        before = read(root, name)
        _write(root, name, stored.manifest)
        try:
            stored.check_kept()  # Only now, since `gc` retires a build before it looks for tags.
        except ShardmillError:
            if before:
                _write(root, name, before)
            else:
                storage.remove(_path(root, name))
            raise
    return before


def remove(root: str, name: str) -> Manifest:
    """Removes a tag, and returns the manifest of the build that it named."""
    if (manifest := read(root, name)) is None:
        advice = suggestion(name, read_all(root))
        raise ShardmillError(f"{storage.shown(root)} has no tag {quoted(name)}. {advice}")
    storage.remove(_path(root, name))
    return manifest


def _write(root: str, name: str, manifest: Manifest) -> None:
    folder = storage.join(root, TAGS_FOLDER)
    with storage.create_whole(_path(root, name), folder) as file:
        file.write(manifest.to_bytes())
    for each in (folder, root):
        storage.store_of(root).flush(each)


def _path(root: str, name: str) -> str:
    return storage.join(root, TAGS_FOLDER, name + _SUFFIX)
