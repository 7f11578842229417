"""Folders that a tool manages, such as a Delta table's, in which not every file holds live rows.

Such a folder is read by its tool's rules or refused, wherever a source's path enters it.
"""

import contextlib
import os
import re
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple
from urllib.parse import unquote

from shardmill.records.files import storage
from shardmill.records.files.buckets import Refused
from shardmill.records.names import BUILD_ID, BUILD_MANIFEST, MANIFEST, TAGS_FOLDER
from shardmill.schemas.errors import DataError
from shardmill.sources import registry
from shardmill.sources.tables.iceberg import METADATA_FILE
from shardmill.sources.tables.lakes import DELTA_LOG, ICEBERG_METADATA
from shardmill.sources.tool_marks import (
    DATASET,
    READABLE,
    SAVED_DATASET,
    SAVED_STATE,
    SPARK_LOG,
    SPARK_OUTPUT,
    UNREADABLE,
    UNREADABLE_PATHS,
)

_FORMAT_MARKS = (f"{DELTA_LOG}/", f"{ICEBERG_METADATA}/", MANIFEST, BUILD_MANIFEST)
_MARKS = (*_FORMAT_MARKS, *UNREADABLE, SPARK_LOG, SAVED_STATE)


class Managed(NamedTuple):
    """A managed folder.

    Attributes:
      kind: What messages call it.
      format: The format that reads it as a whole, if there is one.
      live: If its files are read one by one, the names of those that its tool would read.
    """

    folder: str
    kind: str
    format: str | None = None
    live: frozenset[str] | None = None

    def covers(self, path: str) -> bool:
        """Whether a path below the folder is the tool's. Raw files may lie beside a dataset's."""
        top = path.removeprefix(self.folder).lstrip("/").partition("/")[0]
        if self.format != DATASET or BUILD_ID.fullmatch(os.path.basename(self.folder)):
            return True
        return top in (MANIFEST, TAGS_FOLDER) or bool(BUILD_ID.fullmatch(top))

    def refusal(self, path: str) -> DataError:
        """The error for a source that enters the folder at `path`, or takes it for mere files."""
        folder = storage.shown(self.folder)
        what = f"{folder} is {self.kind}"
        if path != self.folder:
            what = f"{storage.shown(path)} lies in {folder}, which is {self.kind}"
        if self.live is not None:
            return DataError(f"{what}, and isn't among its data files.\nName that folder itself.")
        if self.format is None:
            return DataError(
                f"{what}. Shardmill can't read that, and its files alone aren't its rows.\n"
                "Export it with its own tool, as Parquet or .npy files, and build from those."
            )
        return DataError(
            f"{what}, so its files alone aren't its current rows.\n"
            "Name that folder itself in the path. To read a part of it, add a `filter`."
        )


class ManagedFolders:
    """Finds the managed folders around a source's files. It examines each folder once."""

    def __init__(self, output: str) -> None:
        self._output = output
        self._found: dict[str, Managed | None] = {}
        self._around: dict[str, list[Managed]] = {}
        self._real: dict[str, str] = {}

    def at(self, folder: str, names: Collection[str] | None = None) -> Managed | None:
        """What manages this very folder. Its `names`, if they are known, spare requests."""
        if folder not in self._found:
            tried = [mark for mark in _MARKS if names is None or mark.split("/")[0] in names]
            there = storage.for_each(_exists, [storage.join(folder, mark) for mark in tried])
            marks = [mark for mark, exists in zip(tried, there, strict=True) if exists]
            self._found[folder] = _managed(folder, marks)
        return self._found[folder]

    def examine_below(self, root: str, folders: Iterable[str]) -> None:
        """Examines these folders and those between them and `root`, with one listing for each."""
        below = {own for f in set(folders) for own in _upwards(f) if own.startswith(f"{root}/")}
        store = storage.store_of(root)
        storage.for_each(lambda own: self.at(own, store.names_in(own)), below - self._found.keys())

    def is_live(self, path: str, *, is_named: bool) -> bool:
        """Whether to read a file, or a folder that is one source. Raises if it is never right to.

        A path that `is_named` stands in the spec, and wasn't found by a pattern or in a folder.
        """
        for pattern, kind in UNREADABLE_PATHS.items():
            if pattern.search(path):
                raise Managed(os.path.dirname(path), kind).refusal(path)
        for place in self._places(path):
            name = os.path.basename(place)
            for managed in self._managing(os.path.dirname(place)):
                if not managed.covers(place) or name in (managed.live or ()):
                    continue
                if is_named and _is_version(name, managed):
                    return True
                if not is_named and (managed.live is not None or managed.folder == self._output):
                    return False
                raise managed.refusal(path)
        return True

    def _managing(self, folder: str) -> list[Managed]:
        """The managed folders at and above this one, from the outermost in."""
        if folder not in self._around:
            found = [self.at(own) for own in _upwards(folder)]
            self._around[folder] = [managed for managed in reversed(found) if managed]
        return self._around[folder]

    def _places(self, path: str) -> list[str]:
        """A path, and where it leads if it has a symbolic link."""
        if storage.is_remote(path):
            return [path]
        folder, name = os.path.split(path)
        if folder not in self._real:
            self._real[folder] = os.path.realpath(folder)
        real = os.path.join(self._real[folder], name)
        real = os.path.realpath(real) if os.path.islink(real) else real
        return [path] if real == path else [path, real]


def _is_version(name: str, managed: Managed) -> bool:
    """Whether a name stands for one whole version of a table or a dataset."""
    pattern = {DATASET: BUILD_ID, "iceberg": METADATA_FILE}.get(managed.format or "")
    return bool(pattern and pattern.fullmatch(name))


def _managed(folder: str, marks: list[str]) -> Managed | None:
    if any(mark in _FORMAT_MARKS for mark in marks) and (name := registry.by_folder(folder)):
        return Managed(folder, READABLE[name], name)
    if kind := next((UNREADABLE[mark] for mark in marks if mark in UNREADABLE), None):
        return Managed(folder, kind)
    if SPARK_LOG in marks:
        return Managed(folder, SPARK_OUTPUT, live=_committed(folder))
    if SAVED_STATE in marks:
        files = registry.files_in(folder, storage.store_of(folder).names_in(folder))
        if files:
            names = frozenset(map(os.path.basename, files))
            return Managed(folder, SAVED_DATASET, live=names)
    return None


def _committed(folder: str) -> frozenset[str]:
    """The files in a Spark stream's log. Any others are from attempts that failed."""
    log = storage.join(folder, SPARK_LOG.rstrip("/"))
    names = storage.store_of(log).names_in(log)
    batches = {name: int(name.partition(".")[0]) for name in names if name[0].isdigit()}
    # A compacted file repeats all that came before it.
    first = max((batches[name] for name in batches if name.endswith(".compact")), default=0)
    paths = [storage.join(log, name) for name in batches if batches[name] >= first]
    text = b"".join(storage.for_each(storage.read, paths)).decode()
    return frozenset(unquote(name) for name in re.findall(r'"path":\s*"[^"]*?([^"/]+)"', text))


def _exists(mark: str) -> bool:
    with contextlib.suppress(PermissionError, Refused):  # A user's rights may end at the source.
        return storage.is_folder(mark[:-1]) if mark.endswith("/") else storage.is_file(mark)
    return False


def _upwards(folder: str) -> Iterator[str]:
    """A folder and all above it, up to the root or the bucket."""
    yield folder
    while (parent := os.path.dirname(folder)) != folder and not parent.endswith(":"):
        yield (folder := parent)
