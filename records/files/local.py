"""A POSIX file system, local or mounted."""

import contextlib
import errno
import fcntl
import glob
import os
import shutil
from collections.abc import Collection, Iterable, Iterator
from typing import IO

from shardmill.records.files.store import Status
from shardmill.records.names import HEARTBEAT, LOCK, SCRATCH


class LocalStore:
    """The `Store` for local paths. Its locks are `flock`s on files.

    NFS keeps a lock on a folder to one host, and passes one on a file to its server.
    """

    def status(self, path: str) -> Status:
        return _status(os.stat(path))

    def sizes(self, paths: Collection[str]) -> dict[str, int]:
        found = {}
        for path in paths:
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                found[path] = os.path.getsize(path)
        return found

    def is_file(self, path: str) -> bool:
        return os.path.exists(path) and not os.path.isdir(path)

    def is_folder(self, path: str) -> bool:
        return os.path.isdir(path)

    def names_in(self, folder: str) -> list[str]:
        return os.listdir(folder)

    def walk(self, folder: str) -> Iterator[tuple[str, list[str], list[str]]]:
        return os.walk(folder, onerror=_raise_if_denied, followlinks=True)

    def statuses(self, folder: str) -> dict[str, Status]:
        found = {}
        for parent, _, names in os.walk(folder):
            for path in (os.path.join(parent, name) for name in names):
                with contextlib.suppress(FileNotFoundError):
                    found[os.path.relpath(path, folder)] = _status(os.lstat(path))
        return found

    def matching(self, pattern: str) -> dict[str, bool]:
        return {path: os.path.isdir(path) for path in glob.iglob(pattern, recursive=True)}

    def open_read(self, path: str) -> IO[bytes]:
        return open(path, "rb")

    def read_range(self, path: str, offset: int, length: int | None) -> bytes:
        with open(path, "rb") as file:
            file.seek(offset)
            return file.read(length)

    def create(self, path: str) -> IO[bytes]:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        return open(path, "wb")

    @contextlib.contextmanager
    def create_whole(self, path: str, pending: str, flushed: bool) -> Iterator[IO[bytes]]:
        with self.create(pending) as file:
            yield file
            if flushed:
                file.flush()
                os.fsync(file.fileno())
        os.makedirs(os.path.dirname(path), exist_ok=True)
        os.replace(pending, path)

    def swap(self, path: str, content: bytes, version: str | None, pending: str) -> bool:
        if (self.status(path).version if os.path.exists(path) else None) != version:
            return False
        with self.create_whole(path, pending, True) as file:
            file.write(content)
        return True

    def flush(self, path: str) -> None:
        with _descriptor(path) as descriptor:
            os.fsync(descriptor)

    def remove(self, paths: Iterable[str]) -> None:
        for path in paths:
            with contextlib.suppress(FileNotFoundError):
                os.remove(path)

    def remove_tree(self, folder: str) -> None:
        shutil.rmtree(folder, ignore_errors=True)

    def remove_if_empty(self, folder: str) -> None:
        for parent, _, _ in os.walk(folder, topdown=False):
            with contextlib.suppress(OSError):
                os.rmdir(parent)

    def locked(self, folder: str) -> contextlib.AbstractContextManager[None]:
        return _locked(os.path.join(folder, LOCK))

    @contextlib.contextmanager
    def occupying(self, folder: str) -> Iterator[None]:
        os.makedirs(parent := os.path.dirname(folder), exist_ok=True)
        with contextlib.ExitStack() as held:
            with self.locked(parent):  # So that `gc` never sees it made but not yet locked.
                os.makedirs(os.path.join(folder, SCRATCH))
                held.enter_context(_locked(os.path.join(folder, SCRATCH, HEARTBEAT)))
            yield

    def is_occupied(self, folder: str) -> bool:
        try:
            with _descriptor(os.path.join(folder, SCRATCH, HEARTBEAT)) as descriptor:
                fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False


@contextlib.contextmanager
def _locked(path: str) -> Iterator[None]:
    """Waits for and holds the lock on a file, which is there only meanwhile.

    The system frees the lock if the process dies, and the next holder then removes the file.
    """
    while True:
        with _descriptor(path, os.O_RDWR | os.O_CREAT) as descriptor:
            with contextlib.suppress(OSError):  # Whoever may write to the folder may take it next.
                os.fchmod(descriptor, 0o666)
            if _lock_if_still_there(descriptor, path):
                try:
                    yield
                finally:
                    with contextlib.suppress(OSError):
                        os.remove(path)
                return


def _lock_if_still_there(descriptor: int, path: str) -> bool:
    """Waits for a file's lock. False if the holder before has removed that file from `path`."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        with _descriptor(path) as now:  # NFS may answer a plain `stat` from its cache.
            return os.path.sameopenfile(descriptor, now)
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ESTALE):
            return False
        raise


@contextlib.contextmanager
def _descriptor(path: str, flags: int = os.O_RDONLY) -> Iterator[int]:
    descriptor = os.open(path, flags, 0o666)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _raise_if_denied(error: OSError) -> None:
    if isinstance(error, PermissionError):
        raise error


def _status(found: os.stat_result) -> Status:
    return Status(found.st_size, found.st_mtime, f"{found.st_mtime_ns}-{found.st_ctime_ns}")
