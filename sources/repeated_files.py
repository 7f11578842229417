"""Refuses a source that holds the same rows twice, as its paths and links show."""

import contextlib
import os
import zipfile
from collections.abc import Collection, Iterator, Sequence

from shardmill.records.files import storage
from shardmill.schemas.errors import DataError, quoted
from shardmill.schemas.spec.model import TRAIN
from shardmill.sources import unpacking
from shardmill.sources.format import SourceFile
from shardmill.sources.registry import format_of

_TABLES = (".csv", ".tsv", ".json", ".jsonl", ".parquet", ".arrow", ".feather", ".avro", ".xlsx")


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
    format_, (folder, name) = format_of(file), os.path.split(file.path)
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
