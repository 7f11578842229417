"""Turns the spec's paths, folders and patterns into a list of files in a fixed order."""

import itertools
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from shardmill.records.files import storage
from shardmill.records.names import SPLIT_PREFIX
from shardmill.schemas.errors import DataError, listed
from shardmill.schemas.spec.file import SpecFile
from shardmill.schemas.spec.model import TRAIN, FormatOptions, check_split_name
from shardmill.schemas.spec.source import QUERY
from shardmill.sources import path_patterns, registry
from shardmill.sources.finding import PathFinder, below
from shardmill.sources.format import Note, SourceFile
from shardmill.sources.options import Resolved, check_useful
from shardmill.sources.passed_over import check_passed_over, is_companion
from shardmill.sources.repeated_files import (
    check_no_label_files,
    check_not_in_train,
    check_not_repeated,
)

# Spark writes a part of no bytes for a task that had no rows.
_TEXT_PART = re.compile(r"/part-\d+[^/.]*(\.c\d+)?(\.(csv|tsv|jsonl?|txt))?$")


def list_files(
    spec_file: SpecFile, resolved: Mapping[str, Resolved], output: str
) -> tuple[list[SourceFile], list[Note]]:
    """The source's files, ready to be read; and notes on what was passed over."""
    files, notes = single_files(spec_file, resolved, output)
    return combined(files, spec_file), notes


def single_files(
    spec_file: SpecFile, resolved: Mapping[str, Resolved], output: str
) -> tuple[list[SourceFile], list[Note]]:
    """Lists the source's files one by one, with notes on what was passed over.

    Unlike `list_files`, it doesn't merge the files that a format reads together, so an append can
    choose among them before it calls `combined`. `resolved` has an entry for each of the splits
    under the source's `path`.
    """
    source = spec_file.spec.source
    assert source is not None
    files: list[SourceFile] = []
    finder, found_by = PathFinder(output), dict[tuple[str, str], str]()
    for split, entry in source.path.items():
        options = entry.over(source).with_values(format=resolved[split].format)
        by_path: dict[str, SourceFile] = {}
        if entry.path == [QUERY]:
            by_path[""] = SourceFile((), TRAIN, QUERY, "", options, str(options.format))
        else:
            for pattern in (storage.locate(own, spec_file.folder) for own in entry.path):
                for file in find(pattern, options, finder):
                    # Where paths overlap, the outer one has all the folders that give columns.
                    if len(file.relative) >= len(by_path.get(file.path, file).relative):
                        by_path[file.path], found_by[split, file.path] = file, pattern
        named = None if list(source.path) == [TRAIN] else split
        found = [
            each
            for file in by_path.values()
            for each in registry.format_of(file).divide(
                replace(file, resolved=resolved[split].values), named
            )
        ]
        for name in dict.fromkeys(file.split for file in found):
            files += registry.arrange([file for file in found if file.split == name])
    check_not_repeated(files, set(found_by.values()))
    check_no_label_files(files, set(found_by.values()))
    check_not_in_train(files, found_by)
    read = {path for _, path in found_by}
    passed_over = [path for path in dict.fromkeys(finder.passed_over) if path not in read]
    check_passed_over(passed_over, files)
    surprising = not all(map(is_companion, passed_over))
    names = [storage.shown(path) for path in (*passed_over, *(d.folder for d in finder.datasets))]
    text = f"passed over {listed(names, 5)}; a pattern or `format` chooses files"
    return files, [Note(text, surprising)] if names else []


def combined(single: Sequence[SourceFile], spec_file: SpecFile) -> list[SourceFile]:
    """Merges the files that their format reads together, and numbers them all."""
    source = spec_file.spec.source
    assert source is not None

    def group_of(file: SourceFile) -> tuple[str, str]:
        """A folder may name a partition, and each file's partitions must be known."""
        is_apart = spec_file.spec.partition and registry.format_of(file).media
        return file.split, os.path.dirname(file.path) if is_apart else ""

    splits = itertools.groupby(single, group_of)
    files = [file for _, own in splits for file in registry.combine(list(own))]
    for file in files:
        check_useful(file, source.path.get(file.split), spec_file)
    return [replace(file, order=(number, 0)) for number, file in enumerate(files)]


def find(pattern: str, options: FormatOptions, finder: PathFinder) -> Iterator[SourceFile]:
    """The files that an absolute path, folder or pattern stands for."""
    try:
        root, paths = finder.find(pattern, options)
    except OSError as error:
        name = storage.shown(str(error.filename or pattern))
        raise DataError(f"{name} can't be listed: {error.strerror}.") from None
    sizes = storage.sizes(filter(_TEXT_PART.search, paths))
    paths = {path: paths[path] for path in paths if sizes.get(path) != 0} or paths
    for path, of_folder in paths.items():
        if path.encode(errors="replace").decode() != path:
            shown = os.fsencode(storage.shown(path)).decode(errors="backslashreplace")
            raise DataError(f"{shown}: the name is not valid UTF-8. Rename the file.")
        if not storage.is_remote(path) and not os.access(path, os.R_OK):
            raise DataError(f"{storage.shown(path)} can't be read. Check its permissions.")
        folders = below(root, path)[:-1]
        partition = path_patterns.partition_of(folders)
        if options.pattern:
            partition |= path_patterns.matched(options.pattern, path, storage.shown(path))
        named = [f.removeprefix(SPLIT_PREFIX) for f in folders if f.startswith(SPLIT_PREFIX)]
        try:
            split = check_split_name(named[-1]) if named else TRAIN
        except ValueError as error:
            raise DataError(f"{storage.shown(path)}: {error}") from None
        format_ = of_folder or str(options.format or registry.by_extension(path) or "")
        relative = "/".join(below(root, path)) or os.path.basename(path)
        yield SourceFile(
            (), split, storage.shown(path), path, options, format_, partition, relative=relative
        )
