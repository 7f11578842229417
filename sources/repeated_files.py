"""Refuses a source that holds the same rows twice, as its paths, links and bytes show."""

import contextlib
import hashlib
import os
import re
import zipfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import IO

from crc32c import crc32c

from shardmill.records.files import storage
from shardmill.schemas.errors import DataError, quoted
from shardmill.schemas.spec.model import TRAIN
from shardmill.sources import unpacking
from shardmill.sources.format import SourceFile
from shardmill.sources.registry import format_of
from shardmill.sources.stamps import Stamp

_TABLES = (".csv", ".tsv", ".json", ".jsonl", ".parquet", ".arrow", ".feather", ".avro", ".xlsx")
_LABELS = re.compile(r"(.+?)[-_.](labels?|targets?|answers|solutions?)", re.IGNORECASE)
_END_BYTES = 4096


def check_not_repeated(files: Sequence[SourceFile], named: Collection[str]) -> None:
    """Raises if two of a split's files are one, or one is packed or converted from another.

    `named` has the paths that stand in the spec, and weren't found by a pattern or in a folder.
    """
    first: dict[object, SourceFile] = {}
    for file in files:
        for key, relation in _identities(file, file.path in named):
            if (other := first.setdefault((file.split, relation, key), file)) is not file:
                raise _twice(file, relation, other.name)
    archives = [f.path for f in files if f.path.lower().endswith(".zip")]
    if len(archives) < len(files):
        by_path = {file.path: file for file in files}
        for archive, paths in zip(archives, storage.for_each(unpacked_at, archives), strict=True):
            if twin := min(by_path.keys() & paths, default=None):
                raise _twice(by_path[twin], "seems to be unpacked from", by_path[archive].name)


def check_no_copies(files: Sequence[SourceFile], stamps: Mapping[str, Stamp]) -> None:
    """Raises if two of these files, which have rows, would give a split the same ones.

    Only tables of one size are compared: by their ends, and by their checksums if those are equal.
    """
    tables = [file for file in files if file.path in stamps and not format_of(file).opens_itself]
    alike = _sharing(tables, [(f.split, stamps[f.path][0], *f.partition.items()) for f in tables])
    for summary in (ends_of, checksum_of):
        paths = [file.path for group in alike for file in group]
        summaries = dict(zip(paths, storage.for_each(summary, paths), strict=True))
        alike = [g for group in alike for g in _sharing(group, [summaries[f.path] for f in group])]
    if alike:
        raise DataError(
            f"{alike[0][1].name} has the same bytes as {alike[0][0].name}, so its rows would count "
            "twice.\nRemove one, or leave it out of `path`. If both are meant, tell their rows "
            "apart with `pattern: '{folder}/{file}'` under `source`."
        )


def _sharing(files: Sequence[SourceFile], keys: Sequence[object]) -> list[list[SourceFile]]:
    """The groups of several files that have one key."""
    groups: dict[object, list[SourceFile]] = {}
    for file, key in zip(files, keys, strict=True):
        groups.setdefault(key, []).append(file)
    return [group for group in groups.values() if len(group) > 1]


def ends_of(path: str) -> bytes | None:
    """A hash of a file's two ends, which tell most files apart unread; None if it is gone."""
    if not storage.is_file(path):
        return None
    offsets = {0, max(0, storage.size(path) - _END_BYTES)}
    ends = b"".join(storage.read_range(path, offset, _END_BYTES) for offset in sorted(offsets))
    return hashlib.sha256(ends).digest()


def checksum_of(path: str) -> int:
    with storage.open_read(path) as file:
        return size_and_checksum(file)[1]


def size_and_checksum(file: IO[bytes]) -> tuple[int, int]:
    size = total = 0
    while data := file.read(1 << 20):
        size, total = size + len(data), crc32c(data, total)
    return size, total


def check_no_label_files(files: Sequence[SourceFile], named: Collection[str]) -> None:
    """Raises if a table such as `test_labels.csv`, unless `named`, would add rows to `test.csv`."""
    plain = {file.path[: len(unpacking.plain_name(file.path))]: file for file in files}
    tables = {os.path.splitext(p)[0]: f for p, f in plain.items() if p.lower().endswith(_TABLES)}
    for stem, file in tables.items():
        match = _LABELS.fullmatch(stem)
        other = tables.get(match[1]) if match and file.path not in named else None
        if other and other.split == file.split:
            raise DataError(
                f"{file.name} seems to hold more columns for the rows of {other.name}.\n"
                "List the other files in `path`, and add this one with `join`. If it does "
                "hold more rows, list it in `path` too."
            )


def check_not_in_train(files: Sequence[SourceFile], patterns: dict[tuple[str, str], str]) -> None:
    """Raises if a folder or a pattern of `train` takes in a file of another split as well.

    `patterns` has what found each file, by its split and path. One path in two splits is meant.
    """
    in_train = {file.path: file for file in files if file.split == TRAIN}
    for file in (file for file in files if file.split != TRAIN and file.path in in_train):
        twin = in_train[file.path]
        is_alike = twin.options.given == file.options.given and twin.detail == file.detail
        if is_alike and patterns.get((TRAIN, file.path)) != patterns.get((file.split, file.path)):
            raise file.error(
                f'it is in both "{TRAIN}" and {quoted(file.split)}, so a model would be judged on '
                "rows that it was trained on.\nGive the splits paths that don't overlap."
            )


def unpacked_at(archive: str) -> set[str]:
    """Where a zip's members would lie once unpacked: beside it, or in a folder of its name."""
    with contextlib.suppress(*unpacking.DAMAGE), storage.open_read(archive) as packed:
        names = zipfile.ZipFile(packed).namelist()
        folders = os.path.dirname(archive), os.path.splitext(archive)[0]
        return {f"{folder}/{name}" for folder in folders for name in names}
    return set()  # The damage is reported when the archive is read.


def _identities(file: SourceFile, is_named: bool) -> Iterator[tuple[object, str]]:
    """Keys that two files share if they hold the same rows, each with what sharing it means."""
    format_, (folder, _, name) = format_of(file), file.path.rpartition("/")
    if not file.path or format_.is_immutable:
        return
    plain = name[: len(unpacking.plain_name(name))]
    yield (folder, plain), "is packed or unpacked from"
    if plain.lower().endswith(_TABLES) and not is_named:
        yield (folder, os.path.splitext(plain)[0]), "seems to be converted from"
    if not storage.is_remote(file.path) and (status := os.stat(file.path)).st_size:
        # A cache links equal pictures to one file, and each is still a row of its own.
        label = file.relative.split("/")[-2:] if format_.media else ()
        yield (status.st_dev, status.st_ino, *file.partition.items(), *label), "is the same file as"


def _twice(file: SourceFile, relation: str, other: str) -> DataError:
    return DataError(
        f"{file.name} {relation} {other}, so its rows would count twice.\n"
        "Remove one, or give a pattern that matches only one. If their rows differ, rename one."
    )
