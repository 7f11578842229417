"""Stamps: the sizes and versions by which a build tells whether an input file has changed."""

import math
from collections.abc import Iterable, Mapping, Sequence

from shardmill.records.files import storage
from shardmill.schemas.errors import DataError
from shardmill.sources.format import SourceFile
from shardmill.sources.registry import format_of
from shardmill.sources.unpacking import EXTENSIONS

# A file's size and version.
Stamp = tuple[int, str]
_USUAL_RATIO = 10


def stamps_of(files: Sequence[SourceFile]) -> dict[str, Stamp]:
    """For each input file, its size and version, which any change to it alters."""
    paths, patterns = [], set()
    for file in files:
        format_ = format_of(file)
        paths += [] if format_.is_immutable or format_.is_live else file.paths
        patterns.update(format_.companions(file))
    paths += [
        p for pattern in sorted(patterns) for p in storage.store_of(pattern).matching(pattern)
    ]
    return stamps_at(paths)


def likely_bytes(file: SourceFile, stamps: Mapping[str, Stamp]) -> float:
    """A guess at a file's size once decoded. It only decides how work is shared out."""
    if not file.path:  # A program handed it over.
        return sum(size for _, size, _ in file.detail.get("spooled", ()))
    expansion = format_of(file).expansion
    if "bytes" in file.detail:
        return float(file.detail["bytes"] * expansion)
    if math.isinf(expansion) or not stamps.keys() >= set(file.paths):
        return math.inf
    return sum(
        stamps[path][0] * (_USUAL_RATIO if path.lower().endswith(EXTENSIONS) else expansion)
        for path in file.paths
    )


def stamps_at(paths: Iterable[str]) -> dict[str, Stamp]:
    """The stamp of each path. A file that doesn't exist has the stamp `(0, "")`."""
    return dict(storage.for_each(lambda path: (path, _stamp(path)), paths))


def _stamp(path: str) -> Stamp:
    try:
        status = storage.status(path)
    except (FileNotFoundError, NotADirectoryError):
        return (0, "")
    except OSError as error:
        raise DataError(f"{storage.shown(path)} can't be read: {error.strerror}.") from None
    return (status.size, status.version)
