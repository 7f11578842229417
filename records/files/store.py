"""The interface of a file system or an object store.

Every method raises OSError for a fault of a file, with the path as its `filename`, and StoreError
for one of the store.
"""

import errno
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from typing import IO, NamedTuple, Protocol, TypeVar

from shardmill.schemas.errors import ShardmillError

T = TypeVar("T")
R = TypeVar("R")


class StoreError(ShardmillError):
    """An object store failed. It isn't an OSError, so nothing mistakes it for a bad file or row."""


# The errors to suppress around work that may fail without harm, such as cleaning up.
FAILURES = (OSError, StoreError)


# How many requests one task has open at a store.
REQUESTS_AT_ONCE = 16


def at_once(request: Callable[[T], R], subjects: Iterable[T]) -> list[R]:
    """Makes a request for each subject, many at a time. After a failure no more are begun."""
    pool = ThreadPoolExecutor(REQUESTS_AT_ONCE)
    try:
        return list(pool.map(request, subjects))
    finally:
        pool.shutdown(cancel_futures=True)


class Status(NamedTuple):
    """A file's size and modification time, and a `version` that changes whenever it does."""

    size: int
    modified: float
    version: str


def whole(data: bytes, length: int, path: str) -> bytes:
    """Returns `data`, or raises OSError if it isn't the `length` bytes that were asked for."""
    if len(data) != length:
        raise OSError(errno.EIO, f"Only {len(data):,} of {length:,} bytes could be read", path)
    return data


class Store(Protocol):
    def status(self, path: str) -> Status: ...

    def sizes(self, paths: Collection[str]) -> dict[str, int]:
        """The sizes of those of the files that exist."""

    def is_file(self, path: str) -> bool: ...

    def is_folder(self, path: str) -> bool: ...

    def names_in(self, folder: str) -> list[str]:
        """The files and folders directly in a folder."""

    def walk(self, folder: str) -> Iterator[tuple[str, list[str], list[str]]]:
        """As `os.walk`, following links."""

    def statuses(self, folder: str) -> dict[str, Status]:
        """Every file below a folder, by relative path. Links to folders aren't followed."""

    def matching(self, pattern: str) -> dict[str, bool]:
        """The paths that a glob pattern matches, and whether each is a folder."""

    def open_read(self, path: str) -> IO[bytes]: ...

    def read_range(self, path: str, offset: int, length: int | None) -> bytes: ...

    def create(self, path: str) -> IO[bytes]: ...

    def create_whole(
        self, path: str, pending: str, flushed: bool
    ) -> AbstractContextManager[IO[bytes]]:
        """Opens a file that appears at `path` complete or not at all.

        A store that does this by renaming writes to the path `pending` first.
        """

    def swap(self, path: str, content: bytes, version: str | None, pending: str) -> bool:
        """Writes a file only if it still has `version`, and returns whether it did.

        A `version` of None means that it must not exist. On a file system this is atomic only under
        `locked`.
        """

    def flush(self, path: str) -> None: ...

    def remove(self, paths: Iterable[str]) -> None:
        """Removes files, and ignores those that are already gone."""

    def remove_tree(self, folder: str) -> None: ...

    def remove_if_empty(self, folder: str) -> None:
        """Removes a folder that holds nothing but empty folders, and any such below it."""

    def locked(self, folder: str) -> AbstractContextManager[None]:
        """Waits for and holds a folder's lock, where the store has locks."""

    def occupying(self, folder: str) -> AbstractContextManager[None]:
        """Makes a folder, and marks it as in use until the block ends or the process dies."""

    def is_occupied(self, folder: str) -> bool: ...
