"""Expands a path, a folder or a pattern to the paths of the data that it stands for."""

import itertools
import os
import re
from collections.abc import Callable, Collection

from braceexpand import braceexpand

from shardmill.records.files import storage
from shardmill.records.names import BUILD_ID, MANIFEST
from shardmill.schemas.errors import DataError, suggestion
from shardmill.schemas.ordering import natural_order
from shardmill.schemas.spec.model import FormatOptions
from shardmill.sources import registry
from shardmill.sources.managed_folders import Managed, ManagedFolders
from shardmill.sources.passed_over import data_files, is_companion
from shardmill.sources.tables.iceberg import METADATA_FILE, Iceberg
from shardmill.sources.tables.lakes import ICEBERG_METADATA
from shardmill.sources.tool_marks import DATASET
from shardmill.sources.unpacking import is_hidden, is_litter, plain_name

_WILDCARD = re.compile(r"[*?[]")
_MOST_EXPANSIONS = 1_000_000


class PathFinder:
    """Finds the paths of one source.

    Attributes:
      passed_over: The files that a folder or a pattern had, and that were left out.
      datasets: The Shardmill datasets that lay in a folder, and were left out.
    """

    def __init__(self, output: str) -> None:
        self.passed_over: list[str] = []
        self.datasets: list[Managed] = []
        self._output, self._managed = output, ManagedFolders(output)

    def find(self, pattern: str, options: FormatOptions) -> tuple[str, dict[str, str | None]]:
        """Returns the folder that relative paths start at, and the paths found, in order.

        Each path maps to its format if it is a table or a dataset as a whole, and else to None.
        """
        root, paths = pattern, dict[str, str | None]()
        if storage.is_file(pattern):
            paths[pattern] = None if options.format else _table_format(pattern)
            if _is_users_format(options):  # It may be the way to read a managed folder.
                return root, paths
        elif storage.is_folder(pattern):
            paths = self._in_folder(pattern, options)
        elif file := registry.file_for(pattern):
            return file, {file: None}
        else:
            root, matches = _matches(pattern)
            paths = self._among(matches, root, pattern, options)
        live = {p: paths[p] for p in paths if self._managed.is_live(p, is_named=p == pattern)}
        if not live and self.datasets:
            raise self.datasets[-1].refusal(self.datasets[-1].folder)
        if not live:
            raise _nothing_at(pattern)
        return root, live

    def _among(
        self, matches: dict[str, bool], root: str, pattern: str, options: FormatOptions
    ) -> dict[str, str | None]:
        """The data among a pattern's matches, of which those that are folders map to True."""
        wants_underscore = os.path.basename(pattern).startswith("_")
        visible, hidden = [], {}
        for match in sorted(matches.keys() - {self._output}, key=natural_order):
            parts = below(root, match)
            if any(map(is_hidden, parts[:-1] if wants_underscore else parts)):
                hidden[match] = matches[match]
            elif pattern.endswith("*") and not matches[match] and is_companion(match):
                self.passed_over.append(match)
            else:
                visible.append(match)
        self._managed.examine_below(
            root, (m if matches[m] else os.path.dirname(m) for m in visible)
        )
        paths: dict[str, str | None] = {}
        for match in visible:
            paths |= self._in_folder(match, options) if matches[match] else {match: None}
        if rows := self._rows_among(hidden, paths, root, options):
            return {path: paths.get(path) for path in sorted([*paths, *rows], key=natural_order)}
        return paths

    def _in_folder(self, path: str, options: FormatOptions) -> dict[str, str | None]:
        """A folder as one source, or else the data files in and below it."""
        managed, asked = self._managed.at(path), registry.FORMATS.get(str(options.format))
        if managed and managed.format:
            return {path: managed.format}
        if asked and asked.is_live:
            return {path: asked.name}
        if file := registry.file_for(path):
            return {file: None}
        found, hidden = self._walk(path, is_hidden)
        data = data_files(found, options)
        self.passed_over += sorted(set(found) - set(data))
        data += self._rows_among(hidden, data, path, options)
        return dict.fromkeys(sorted(data, key=natural_order))

    def _rows_among(
        self, hidden: dict[str, bool], data: Collection[str], root: str, options: FormatOptions
    ) -> list[str]:
        """Where each file is a row, the files like `data` in paths that only a `_` hides.

        The `hidden` paths that are folders map to True.
        """
        hidden = {p: hidden[p] for p in hidden if not any(map(is_litter, below(root, p)))}
        if not hidden:
            return []
        in_view = (p for p in hidden if not any(map(is_hidden, below(root, p)[:-1])))
        self.passed_over += sorted(filter(_may_be_data, in_view))
        formats = {options.format or _row_format(root, path) for path in data}
        formats = formats or ({options.format} if options.format else {"images", "audio"})
        if not formats <= {name for name, format_ in registry.FORMATS.items() if format_.media}:
            return []
        files = [path for path in hidden if not hidden[path]]
        for folder in sorted(hidden.keys() - {*files, self._output}):
            files += self._walk(folder, is_litter)[0]
        return [path for path in files if _row_format(root, path) in formats]

    def _walk(self, path: str, hides: Callable[[str], bool]) -> tuple[list[str], dict[str, bool]]:
        """The files in and below a folder; and the hidden paths, with whether each is a folder."""
        found, hidden = [], {}
        for folder, children, names in storage.store_of(path).walk(path):
            managed = self._managed.at(folder, {*children, *names})
            # A dataset inside the folder, above all this build's own output, is not part of it.
            if folder != path and folder == self._output:
                children.clear()
            elif managed and managed.format == DATASET:
                self.datasets.append(managed)
                children.clear()
            elif managed and managed.live is None:
                raise managed.refusal(folder)
            elif own_files := registry.files_in(folder, names):
                found += own_files
                children.clear()
            else:
                for name in filter(hides, (*children, *names)):
                    hidden[storage.join(folder, name)] = name in children
                children[:] = [n for n in children if not (hides(n) or BUILD_ID.fullmatch(n))]
                own = MANIFEST if folder == self._output else None
                found += [storage.join(folder, n) for n in names if not hides(n) and n != own]
        return found, hidden


def below(root: str, path: str) -> list[str]:
    return [part for part in path.removeprefix(root).split("/") if part]


def _matches(pattern: str) -> tuple[str, dict[str, bool]]:
    """The folder above a pattern's wildcards; and its matches, with whether each is a folder.

    A name may have braces, so they are expanded only if the pattern matches nothing as it stands.
    """
    found = _globbed(pattern)
    if found or (expansions := _expansions(pattern)) == [pattern]:
        return os.path.dirname(_WILDCARD.split(pattern)[0]), found
    for matches in storage.for_each(_expanded, expansions):
        found |= matches
    shared = os.path.commonprefix(expansions)  # noqa: RUF071 (`commonpath` would break a URL)
    return os.path.dirname(_WILDCARD.split(shared)[0]), found


def _globbed(pattern: str) -> dict[str, bool]:
    found = storage.store_of(pattern).matching(pattern) if _WILDCARD.search(pattern) else {}
    return {path.rstrip("/"): is_folder for path, is_folder in found.items()}


def _expansions(pattern: str) -> list[str]:
    try:
        found = list(itertools.islice(braceexpand(pattern, escape=False), _MOST_EXPANSIONS + 1))
    except ValueError:  # The braces are unbalanced.
        return [pattern]
    if len(found) > _MOST_EXPANSIONS:
        raise DataError(
            f"{storage.shown(pattern)} names over {_MOST_EXPANSIONS:,} files. Write * instead."
        )
    return found


def _expanded(path: str) -> dict[str, bool]:
    """The matches of one expansion of braces. Without a wildcard, it must exist."""
    if (is_file := storage.is_file(path)) or storage.is_folder(path):
        return {path: not is_file}
    if not _WILDCARD.search(path):
        raise _nothing_at(path)
    return _globbed(path)


def _table_format(path: str) -> str | None:
    folder, name = os.path.split(path)
    is_metadata = os.path.basename(folder) == ICEBERG_METADATA and METADATA_FILE.fullmatch(name)
    return Iceberg.name if is_metadata else None


def _is_users_format(options: FormatOptions) -> bool:
    asked = registry.FORMATS.get(str(options.format))
    return bool(asked and asked.runs_user_code)


def _row_format(root: str, path: str) -> str | None:
    """The format that a path suggests. A text file in a class folder may be a document."""
    folders = below(root, path)[:-1]
    is_document = folders and "=" not in folders[-1] and plain_name(path).endswith(".txt")
    return "documents" if is_document else registry.by_extension(path)


def _may_be_data(hidden: str) -> bool:
    """Whether a hidden file may hold rows, as `_b.csv` may and `_SUCCESS` doesn't."""
    return registry.by_extension(hidden) is not None


def _nothing_at(pattern: str) -> DataError:
    name, folder = storage.shown(pattern), os.path.dirname(pattern)
    if storage.is_folder(pattern):
        return DataError(f"{name}: this folder holds no data file. Check the path.")
    if _WILDCARD.search(pattern):
        return DataError(
            f"{name}: no file matches this pattern. Check it, and the folder it is in."
        )
    names = storage.store_of(folder).names_in(folder) if storage.is_folder(folder) else []
    near = suggestion(os.path.basename(pattern), names)
    advice = near if near.startswith("Did") else "Paths in a spec are relative to the spec's file."
    return DataError(f"{name}: there is no such file. {advice}")
