"""The input files that a dataset holds, by which `--append` tells new ones from old."""

import contextlib
import functools
import json
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from shardmill.building.incremental.saved_files import damaged, saved_json
from shardmill.records.files import storage
from shardmill.records.manifest import Stored
from shardmill.records.names import BUILD_ID, INPUTS_FILE
from shardmill.schemas.errors import DataError
from shardmill.sources import unpacking
from shardmill.sources.format import SourceFile
from shardmill.sources.path_patterns import matched, partition_of
from shardmill.sources.registry import format_of
from shardmill.sources.repeated_files import checksum_of, ends_of, size_and_checksum


class SeenFile(NamedTuple):
    """An input file as it was read. `checksum` is its CRC32C, taken only by a local build."""

    size: int
    version: str
    checksum: int | None = None

    @staticmethod
    def of(path: str, stamp: tuple[int, str], *, checksum: bool) -> "SeenFile":
        can_read = checksum and stamp[1] and not storage.is_remote(path)
        return SeenFile(*stamp, checksum_of(path) if can_read else None)


class Compared(NamedTuple):
    """The paths of the files that a dataset hasn't seen, and of those that have changed since."""

    new: set[str]
    changed: set[str]


@dataclass
class SeenFiles:
    """A dataset's input files by path.

    By their new paths, `moved` has the former path of each that has moved, and `copies` that of
    each that has been copied. `repacked` has the record of each that was compressed as it moved.
    """

    files: dict[str, SeenFile]
    moved: dict[str, str] = field(default_factory=dict)
    copies: dict[str, str] = field(default_factory=dict)
    repacked: dict[str, SeenFile] = field(default_factory=dict)

    @staticmethod
    def of(stored: Stored) -> "SeenFiles | None":
        if (saved := saved_json(stored, INPUTS_FILE)) is None:
            return None
        try:
            return SeenFiles({path: SeenFile(*seen) for path, seen in saved.items()})
        except TypeError as error:
            raise damaged(stored, INPUTS_FILE, error) from None

    def compare(self, files: Sequence[SourceFile]) -> Compared:
        """Finds which `files` are new or changed, and records any `moved` ones and `copies`."""
        builds = {file.path for file in files if format_of(file).is_immutable}
        patterns = {file.path: file.options.pattern for file in files}
        paths, changed = list(patterns), set[str]()
        # Where a file is one row, its name tells it from an equal one.
        by_name = {file.path for file in files if format_of(file).media}
        of_size = dict[tuple[int, str | None], list[str]]()
        for path, seen in self.files.items():
            for name in (None, os.path.basename(path)):
                of_size.setdefault((seen.size, name), []).append(path)
        names = {os.path.basename(path) for path in self.files}
        checksum, ends = functools.cache(checksum_of), functools.cache(ends_of)
        datasets = {
            os.path.dirname(path)
            for path in self.files
            if BUILD_ID.fullmatch(os.path.basename(path))
        }

        def is_new(path: str) -> bool:
            if path in builds:  # Another dataset's build, which never changes.
                if path not in self.files and (root := os.path.dirname(path)) in datasets:
                    raise DataError(
                        f"{storage.shown(root)} has been written to since the dataset took it in, "
                        "so its old rows would be added again.\nAppend the new files themselves, "
                        "or build again without --append."
                    )
                return path not in self.files
            now = SeenFile(*storage.status(path)[::2])
            if path in self.files:
                changed.update([] if _is_same(path, now, self.files[path]) else [path])
                return False
            name = os.path.basename(path) if path in by_name else None
            for former in of_size.get((now.size, name), ()):
                before = self.files[former]
                if before.checksum is not None and before.checksum != checksum(path):
                    continue
                if not _have_same_columns(former, path, patterns[path]):
                    continue
                if _has_moved(former, path, now, before, is_gone=ends(former) is None):
                    self.moved[path] = former
                    self.copies.pop(path, None)
                    return False
                if ends(former) == ends(path) and checksum(former) == checksum(path):
                    self.copies.setdefault(path, former)
            stem, suffix = os.path.splitext(os.path.basename(path))
            if suffix.lower() in unpacking.EXTENSIONS and stem in names:
                content = _unpacked(path)
                for former in of_size.get((content.size, stem), ()):
                    if _have_same_columns(former, path, patterns[path]):
                        self._note_if_repacked(former, path, content, now)
            return path not in self.moved

        found = storage.for_each(is_new, paths)
        return Compared({path for path, new in zip(paths, found, strict=True) if new}, changed)

    def _note_if_repacked(self, former: str, path: str, content: SeenFile, now: SeenFile) -> None:
        """Records a compressed file as moved or copied if its `content` is an old file's."""
        checksum = self.files[former].checksum
        is_beside = os.path.dirname(former) == os.path.dirname(path)
        if not (is_beside if checksum is None else checksum == content.checksum):
            return
        if storage.exists(former):
            self.copies[path] = former
        else:
            self.moved[path] = former
            self.repacked[path] = SeenFile.of(path, now[:2], checksum=checksum is not None)

    def check_no_copies(self, paths: Iterable[str]) -> None:
        """Raises if one of these files, which have rows, is a copy of an old one."""
        if path := min(self.copies.keys() & paths if self.copies else (), default=None):
            raise DataError(
                f"{storage.shown(path)} is a copy of {storage.shown(self.copies[path])}, which the "
                "dataset holds, so its rows would count twice.\nLeave it out of the source. If the "
                "files are moving, remove the old ones first."
            )

    def gone_beside(self, paths: Iterable[str]) -> list[str]:
        """The files that have vanished from the folders of these paths."""
        folders, moved = set(map(os.path.dirname, paths)), set(self.moved.values())
        near = [p for p in self.files if os.path.dirname(p) in folders and p not in moved]
        there = storage.sizes(near)
        return [path for path in near if path not in there and self.files[path].version]

    def save(
        self, directory: str, added: Mapping[str, tuple[int, str]], *, checksums: bool
    ) -> None:
        files = self.files | {path: self.files[former] for path, former in self.moved.items()}
        files |= self.repacked
        files |= {path: SeenFile.of(path, added[path], checksum=checksums) for path in added}
        storage.write(storage.join(directory, INPUTS_FILE), json.dumps(files).encode())


def _have_same_columns(former: str, path: str, pattern: str | None) -> bool:
    """Whether two paths give their rows the same values.

    Under other `key=value` folders, or other fields of a pattern, a file makes other rows.
    """
    if partition_of(former.split("/")[:-1]) != partition_of(path.split("/")[:-1]):
        return False
    with contextlib.suppress(DataError):  # The former path is from before the pattern.
        return not pattern or matched(pattern, former, "") == matched(pattern, path, "")
    return True


def _has_moved(former: str, path: str, now: SeenFile, before: SeenFile, *, is_gone: bool) -> bool:
    """Whether an old file has a new path, given one size and, if there was one, one checksum."""
    if not is_gone:
        return not storage.is_remote(path) and os.path.realpath(path) == os.path.realpath(former)
    is_namesake = os.path.basename(former) == os.path.basename(path)
    if before.checksum is None:
        return is_namesake and now.version == before.version
    # A local file's version begins with the time of its last write, which a rename keeps.
    return is_namesake or now.version.partition("-")[0] == before.version.partition("-")[0]


def _is_same(path: str, now: SeenFile, before: SeenFile) -> bool:
    """Whether a file has the content that it had when it was read.

    A file that was copied again, or only touched, has a new version but is the same.
    """
    if now.size != before.size or now.version == before.version:
        return now.size == before.size
    return before.checksum is not None and before.checksum == checksum_of(path)


def _unpacked(path: str) -> SeenFile:
    """The size and checksum of what a compressed file holds. An archive's size is -1."""
    codec = unpacking.CODECS.get(unpacking.codec_of(storage.read_range(path, 0, 4096)) or "")
    with storage.open_read(path) as file, contextlib.suppress(*unpacking.DAMAGE):
        if codec:
            size, checksum = size_and_checksum(codec(file))
            return SeenFile(size, "", checksum)
    return SeenFile(-1, "")
