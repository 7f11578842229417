"""Chooses the data among a folder's files, and makes sure that the rest hold none of its rows."""

import os
import re
from collections.abc import Sequence

from shardmill.records.files import storage
from shardmill.schemas.errors import DataError
from shardmill.schemas.spec.model import FormatOptions
from shardmill.sources import registry, unpacking
from shardmill.sources.format import SourceFile
from shardmill.sources.repeated_files import unpacked_at
from shardmill.sources.text.table_head import looks_like_rows

# Files that are still being written, and old copies.
_TRANSIENT = (".tmp", ".temp", ".part", ".partial", ".crdownload", "._copying_", ".bak", ".old")
# By format, the extensions of its near relatives, which give no format.
_RELATIVES = {
    "images": (".heic", ".heif", ".avif", ".jfif", ".jpe", ".jp2", ".jxl"),
    "audio": (".m4a", ".aac", ".opus", ".aif", ".aiff", ".au", ".wma"),
    "xlsx": (".xls", ".xlsb", ".ods"),
}
_FILES_OPENED, _START_BYTES = 100, 4096


def is_companion(path: str) -> bool:
    return bool(unpacking.COMPANIONS.fullmatch(os.path.basename(path)))


def data_files(paths: Sequence[str], options: FormatOptions) -> list[str]:
    """The files to read. Other kinds are left out where some are plainly of the kind wanted."""
    data = [path for path in paths if not is_companion(path)]
    formats = [registry.by_extension(path) for path in data]
    media = [
        n for n, f in registry.FORMATS.items() if f.media and formats.count(n) * 2 > len(formats)
    ]
    if (wanted := options.format or next(iter(media), None)) in formats and wanted:
        return [path for path, name in zip(data, formats, strict=True) if name == wanted]
    are_texts = sum(path.lower().endswith(".txt") for path in data) * 2 > len(data)
    if not options.format and any(formats) and not are_texts:
        return [path for path, name in zip(data, formats, strict=True) if name]
    return data


def check_passed_over(passed_over: Sequence[str], files: Sequence[SourceFile]) -> None:
    """Raises if a file that was left out is like the `files` that are read, so may hold rows."""
    if not passed_over:
        return
    by_format = {file.format: file for file in reversed(files) if file.format}
    unknown, paths = [], {file.path for file in files}
    stems = {os.path.splitext(path)[0] for path in paths}
    for path in (path for path in passed_over if not is_companion(path)):
        name, format_ = path.lower(), registry.by_extension(path)
        is_json = format_ in ("json", "jsonl")  # A file such as _schema.json may only describe.
        if format_ in by_format and not is_json:
            raise _may_hold_rows(path, by_format[format_])
        for kind in by_format.keys() & _RELATIVES:
            is_converted = os.path.splitext(path)[0] in stems
            if name.endswith(_RELATIVES[kind]) and not is_converted:
                raise _may_hold_rows(path, by_format[kind])
        if name.endswith(".zip") and paths.isdisjoint(members := unpacked_at(path)):
            if shared := by_format.keys() & map(registry.by_extension, members):
                raise _may_hold_rows(path, by_format[min(shared)])
        elif format_ in by_format or not (format_ or name.endswith(_TRANSIENT)):
            unknown.append(path)
    for file in by_format.values() if unknown else ():
        if not registry.format_of(file).opens_itself and (signs := _signs(file.path, file)):
            for path in unknown[:_FILES_OPENED]:
                if signs & _signs(path, file):
                    raise _may_hold_rows(path, file)


def _signs(path: str, like: SourceFile) -> set[object]:
    """What the files of one table share: a binary format, JSON's first key, a header or a width."""
    try:
        start = unpacking.first_bytes(SourceFile((), "", path, path, like.options), _START_BYTES)
    except (OSError, DataError):
        return set()
    if certain := {name for name, own in registry.FORMATS.items() if own.recognises(start)}:
        return {*certain}
    if key := re.match(rb'[\s\[]*\{\s*("[^"]*")', start):
        return {key[1]}
    line = next(iter(start.splitlines()), b"")
    is_table = b"\0" not in start and looks_like_rows(start)
    widths = {(mark, line.count(mark)) for mark in b",;|\t" if is_table and mark in line}
    return {line, *widths} if line else set()


def _may_hold_rows(path: str, like: SourceFile) -> DataError:
    extension = os.path.splitext(like.path)[1]
    return DataError(
        f"{storage.shown(path)} would be passed over, but it may hold rows as {like.name} does.\n"
        "To read it, add it to the list in `path`. To leave it out, give a pattern that doesn't "
        f'match it, such as "{"*/" * like.relative.count("/")}[!_]*{extension}" in the folder.'
    )
