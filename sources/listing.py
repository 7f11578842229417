"""Turns the spec's paths, folders and patterns into a list of files in a fixed order."""

import itertools
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from shardmill.records.files import storage
from shardmill.records.names import BUILD_ID, BUILD_MANIFEST, MANIFEST, SPLIT_PREFIX
from shardmill.schemas.errors import DataError, listed, suggestion
from shardmill.schemas.ordering import natural_order
from shardmill.schemas.spec.file import SpecFile
from shardmill.schemas.spec.model import TRAIN, FormatOptions, check_split_name
from shardmill.schemas.spec.source import QUERY
from shardmill.sources import path_patterns, registry
from shardmill.sources.format import Note, SourceFile
from shardmill.sources.options import Resolved, check_useful
from shardmill.sources.split_names import paths_by_split
from shardmill.sources.tables.lakes import TABLE_FOLDERS
from shardmill.sources.unpacking import COMPANIONS, is_hidden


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
    passed_over: list[str] = []
    for split, entry in source.path.items():
        options = entry.over(source).with_values(format=resolved[split].format)
        if entry.path == [QUERY]:
            found = [SourceFile((), TRAIN, QUERY, "", options, str(options.format))]
        else:
            patterns = (storage.locate(pattern, spec_file.folder) for pattern in entry.path)
            found = [f for pattern in patterns for f in find(pattern, options, output, passed_over)]
        named = None if list(source.path) == [TRAIN] else split
        found = [
            each
            for file in {file.path: file for file in found}.values()
            for each in registry.format_of(file).divide(
                replace(file, resolved=resolved[split].values), named
            )
        ]
        for name in dict.fromkeys(file.split for file in found):
            files += registry.arrange([file for file in found if file.split == name])
    surprising = not all(COMPANIONS.fullmatch(os.path.basename(name)) for name in passed_over)
    text = f"passed over {listed(passed_over, 5)}; a pattern or `format` chooses files"
    notes = [Note(text, surprising)] if passed_over else []
    is_one_path = list(source.path) == [TRAIN] and len(source.path[TRAIN].path) == 1
    if is_one_path and not spec_file.spec.splits and (splits := splits_of(files)[0]):
        entries = (f"{name}: {_as_written(own, spec_file.folder)}" for name, own in splits.items())
        text = f'the files for {listed(splits)} are all read as the split "{TRAIN}"'
        advice = f"To keep them apart, write `path: {{{', '.join(entries)}}}`."
        notes.append(Note(f"{text}. {advice}", warning=True))
    return files, notes


def splits_of(files: Sequence[SourceFile]) -> tuple[dict[str, list[str]], bool]:
    """The splits that the files' paths suggest, as `paths_by_split` returns them.

    There are none if any file has a split other than `train`, a `pattern`, or no path.
    """
    if any(file.split != TRAIN or file.options.pattern or not file.path for file in files):
        return {}, False
    return paths_by_split([file.path for file in files])


def _as_written(paths: list[str], folder: str) -> str:
    texts = [json.dumps(path.removeprefix(f"{folder}/"), ensure_ascii=False) for path in paths]
    return texts[0] if len(texts) == 1 else f"[{', '.join(texts)}]"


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


def find(
    pattern: str, options: FormatOptions, output: str, passed_over: list[str]
) -> Iterator[SourceFile]:
    """The files that an absolute path, folder or pattern stands for."""
    try:
        root, paths = _paths(pattern, options, output, passed_over)
    except OSError as error:
        name = storage.shown(str(error.filename or pattern))
        raise DataError(f"{name} can't be listed: {error.strerror}.") from None
    for path, of_folder in paths.items():
        if path.encode(errors="replace").decode() != path:
            shown = os.fsencode(storage.shown(path)).decode(errors="backslashreplace")
            raise DataError(f"{shown}: the name is not valid UTF-8. Rename the file.")
        if not storage.is_remote(path) and not os.access(path, os.R_OK):
            raise DataError(f"{storage.shown(path)} can't be read. Check its permissions.")
        folders = _below(root, path)[:-1]
        partition = path_patterns.partition_of(folders)
        if options.pattern:
            partition |= path_patterns.matched(options.pattern, path, storage.shown(path))
        named = [f.removeprefix(SPLIT_PREFIX) for f in folders if f.startswith(SPLIT_PREFIX)]
        try:
            split = check_split_name(named[-1]) if named else TRAIN
        except ValueError as error:
            raise DataError(f"{storage.shown(path)}: {error}") from None
        format_ = of_folder or str(options.format or registry.by_extension(path) or "")
        relative = "/".join(_below(root, path)) or os.path.basename(path)
        yield SourceFile(
            (), split, storage.shown(path), path, options, format_, partition, relative=relative
        )


def _paths(
    pattern: str, options: FormatOptions, output: str, passed_over: list[str]
) -> tuple[str, dict[str, str | None]]:
    """Expands a path, folder or pattern, and appends what it skips to `passed_over`.

    Returns the folder that relative paths start at, and a dict of the paths found. A folder that is
    one source maps to its format, and a file to None.
    """
    if storage.is_file(pattern):
        return pattern, {pattern: None}
    root, matches = pattern, {pattern: True}
    if not storage.is_folder(pattern):
        if file := registry.file_for(pattern):
            return file, {file: None}
        root = os.path.dirname(re.split(r"[*?[]", pattern)[0])
        matches = storage.store_of(pattern).matching(pattern)
    paths: dict[str, str | None] = {}
    for match in sorted(matches, key=natural_order):
        if any(map(is_hidden, _below(root, match))):
            passed_over += [storage.shown(match)] if _may_be_data(match) else []
        elif not matches[match]:
            paths[match] = None
        elif format_ := registry.by_folder(match) or _live_format(options):
            paths[match] = format_
        else:
            paths |= dict.fromkeys(_in_folder(match, options, output, passed_over))
    if not paths:
        raise _nothing_at(pattern)
    return root, paths


def _live_format(options: FormatOptions) -> str | None:
    """The format that was asked for, if it takes a folder as a whole."""
    asked = registry.FORMATS.get(str(options.format))
    return asked.name if asked and asked.is_live else None


def _in_folder(path: str, options: FormatOptions, output: str, passed_over: list[str]) -> list[str]:
    """The data files in and below a folder, in order. Others are appended to `passed_over`."""
    if file := registry.file_for(path):
        return [file]
    found = []
    for folder, children, names in storage.store_of(path).walk(path):
        # A dataset inside the folder, above all this build's own output, is not part of it.
        marked = {MANIFEST, BUILD_MANIFEST}.intersection(names)
        if folder != path and (folder == output or (marked and registry.by_folder(folder))):
            children.clear()
            continue
        if TABLE_FOLDERS.intersection(children) and (table := registry.by_folder(folder)):
            raise DataError(
                f"{storage.shown(folder)} is a table in the format {table}, so some of its files "
                "may hold old rows. Name that folder itself in the path."
            )
        if own_files := registry.files_in(folder, names):
            found += own_files
            children.clear()
            continue
        children[:] = [n for n in children if not (is_hidden(n) or BUILD_ID.fullmatch(n))]
        own = MANIFEST if folder == output else None
        found += [storage.join(folder, n) for n in names if not is_hidden(n) and n != own]
        hidden = (storage.join(folder, name) for name in sorted(names) if is_hidden(name))
        passed_over += [storage.shown(file) for file in hidden if _may_be_data(file)]
    data = [path for path in found if not COMPANIONS.fullmatch(os.path.basename(path))]
    formats = [registry.by_extension(path) for path in data]
    media = [
        n for n, f in registry.FORMATS.items() if f.media and formats.count(n) * 2 > len(formats)
    ]
    # Files of other kinds are passed over where some are plainly of the kind that is wanted.
    if (wanted := options.format or next(iter(media), None)) in formats and wanted:
        data = [path for path, name in zip(data, formats, strict=True) if name == wanted]
    elif (
        not options.format
        and any(formats)
        and sum(p.lower().endswith(".txt") for p in data) * 2 <= len(data)
    ):
        data = [path for path, name in zip(data, formats, strict=True) if name]
    passed_over += [storage.shown(path) for path in sorted(set(found) - set(data))]
    return sorted(data, key=natural_order)


def _may_be_data(hidden: str) -> bool:
    """Whether a hidden file is worth a warning, as `_b.csv` is and `_SUCCESS` isn't."""
    return os.path.basename(hidden).startswith("_") and registry.by_extension(hidden) is not None


def _below(root: str, path: str) -> list[str]:
    return [part for part in path.removeprefix(root).split("/") if part]


def _nothing_at(pattern: str) -> DataError:
    name, folder = storage.shown(pattern), os.path.dirname(pattern)
    if storage.is_folder(pattern):
        return DataError(f"{name}: this folder holds no data file. Check the path.")
    if re.search(r"[*?[]", pattern):
        return DataError(
            f"{name}: no file matches this pattern. Check it, and the folder it is in."
        )
    names = storage.store_of(folder).names_in(folder) if storage.is_folder(folder) else []
    near = suggestion(os.path.basename(pattern), names)
    advice = near if near.startswith("Did") else "Paths in a spec are relative to the spec's file."
    return DataError(f"{name}: there is no such file. {advice}")
