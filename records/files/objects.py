"""An object store seen as files. A folder is a prefix that some key has."""

import collections
import contextlib
import errno
import fnmatch
import functools
import io
import itertools
import re
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import IO, Any, TypeVar

from shardmill.records.files.buckets import ANY, Client, Condition, Listing, Refused, requested
from shardmill.records.files.object_files import Upload, ranged_reader
from shardmill.records.files.store import FAILURES, Status, at_once
from shardmill.records.names import HEARTBEAT

T = TypeVar("T")
# Object stores have no locks, so a build shows that it is running by rewriting HEARTBEAT.
BEAT_SECONDS = 60.0
_SILENT_BEATS = 15
# `sizes` lists a folder if it is asked for more than _FEW_FILES in it. It stops listing after
# _LISTED_SHARE times as many objects as it was asked for.
_FEW_FILES, _LISTED_SHARE = 16, 20


class ObjectStore:
    """The `Store` for `s3://` or `gs://` URLs, on top of that store's client."""

    def __init__(self, client: Client) -> None:
        self._client = client

    def status(self, path: str) -> Status:
        if not _key(path):
            raise FileNotFoundError(errno.ENOENT, "This is a bucket, not an object", path)
        return self._call(self._client.head, path)

    def sizes(self, paths: Collection[str]) -> dict[str, int]:
        counts = collections.Counter(path.rpartition("/")[0] for path in paths)
        found: dict[str, int] = {}

        def list_folder(folder: str) -> None:
            with contextlib.suppress(OSError):  # A reader may have no right to list.
                objects, _ = self._listing(f"{folder}/", False, _LISTED_SHARE * counts[folder])
                root = f"{folder}/".removesuffix(_key(f"{folder}/"))
                found.update({root + key: status.size for key, status in objects.items()})

        def ask(path: str) -> None:
            with contextlib.suppress(FileNotFoundError):
                found[path] = self.status(path).size

        at_once(list_folder, [folder for folder in counts if counts[folder] > _FEW_FILES])
        at_once(ask, [path for path in paths if path not in found])
        return {path: found[path] for path in paths if path in found}

    def is_file(self, path: str) -> bool:
        with contextlib.suppress(FileNotFoundError):
            return bool(self.status(path))
        return False

    def is_folder(self, path: str) -> bool:
        with contextlib.suppress(FileNotFoundError):
            return bool(self._listing(f"{path}/", True, 1)[0]) or not _key(path)
        return False

    def names_in(self, folder: str) -> list[str]:
        (objects, folders), start = self._listing(f"{folder}/", False), len(_key(f"{folder}/"))
        return sorted({key[start:].rstrip("/") for key in (*objects, *folders)} - {""})

    def walk(self, folder: str) -> Iterator[tuple[str, list[str], list[str]]]:
        tree: dict[str, tuple[dict[str, None], list[str]]] = {folder: ({}, [])}
        for path in self.statuses(folder):
            *folders, name = path.split("/")
            parent = folder
            for child in folders:
                tree[parent][0][child] = None
                tree.setdefault(parent := f"{parent}/{child}", ({}, []))
            tree[parent][1].append(name)
        waiting = [folder]
        while waiting:
            children = list(tree[parent := waiting.pop()][0])
            yield parent, children, tree[parent][1]
            waiting += [f"{parent}/{child}" for child in children]

    def statuses(self, folder: str) -> dict[str, Status]:
        start = len(_key(f"{folder}/"))
        return {key[start:]: status for key, status in self._objects(f"{folder}/")}

    def matching(self, pattern: str) -> dict[str, bool]:
        bucket, wanted = pattern.removesuffix(_key(pattern)), _key(pattern).split("/")
        found = {}
        for key, _ in self._objects(re.split(r"[*?[]", pattern)[0]):
            parts = key.split("/")
            for depth in (n for n in range(1, len(parts) + 1) if _matches(parts[:n], wanted)):
                found[bucket + "/".join(parts[:depth])] = depth < len(parts)
        return found

    def open_read(self, path: str) -> IO[bytes]:
        return ranged_reader(path, self.status(path).size, functools.partial(self.read_range, path))

    def read_range(self, path: str, offset: int, length: int | None) -> bytes:
        try:
            return b"" if length == 0 else self._call(self._client.get, path, offset, length)
        except Refused as error:
            if error.status == 416:  # The range begins past the end.
                return b""
            raise

    def create(self, path: str) -> IO[bytes]:
        return Upload(functools.partial(self._put, path))

    def create_whole(self, path: str, pending: str, flushed: bool) -> IO[bytes]:
        return self.create(path)

    def swap(self, path: str, content: bytes, version: str | None, pending: str) -> bool:
        try:
            self._put(path, io.BytesIO(content), version)
        except Refused as error:
            if error.status in (409, 412):  # S3 answers 409 if another write is under way.
                return False
            raise
        return True

    def flush(self, path: str) -> None:
        """Does nothing, since an object is durable once its upload has been answered."""

    def remove(self, paths: Iterable[str]) -> None:
        def delete(some: list[str]) -> None:
            keys = list(map(_key, some))
            requested(self._client, some[0], lambda: self._client.delete(_bucket(some[0]), keys))

        groups = (list(group) for _, group in itertools.groupby(paths, _bucket))
        most = self._client.keys_a_delete
        at_once(delete, [g[at : at + most] for g in groups for at in range(0, len(g), most)])

    def remove_tree(self, folder: str) -> None:
        with contextlib.suppress(*FAILURES):  # What stays is left to `gc`.
            self.remove(f"{folder}/{path}" for path in self.statuses(folder))

    def remove_if_empty(self, folder: str) -> None:
        """Does nothing, since a prefix disappears with its last object."""

    def locked(self, folder: str) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    @contextlib.contextmanager
    def occupying(self, folder: str) -> Iterator[None]:
        path, ended = f"{folder}/{HEARTBEAT}", threading.Event()

        def beat() -> None:
            while not ended.wait(BEAT_SECONDS):
                with contextlib.suppress(*FAILURES):
                    self._put(path, io.BytesIO(b"."))

        self._put(path, io.BytesIO(b"."))
        thread = threading.Thread(target=beat, daemon=True)
        thread.start()
        try:
            yield
        finally:
            ended.set()
            thread.join()
            with contextlib.suppress(*FAILURES):
                self.remove([path])

    def is_occupied(self, folder: str) -> bool:
        with contextlib.suppress(FileNotFoundError):
            silence = time.time() - self.status(f"{folder}/{HEARTBEAT}").modified
            return silence < _SILENT_BEATS * BEAT_SECONDS
        return False

    def _put(self, path: str, file: IO[bytes], only: Condition = ANY) -> None:
        size = file.seek(0, io.SEEK_END)

        def put(bucket: str, key: str) -> None:
            file.seek(0)
            self._client.put(bucket, key, file, size, only)

        self._call(put, path)

    def _objects(self, prefix: str) -> Iterator[tuple[str, Status]]:
        with contextlib.suppress(FileNotFoundError):
            objects, _ = self._listing(prefix, True)
            # Consoles make an empty object whose key ends in a slash to show a folder.
            yield from (item for item in objects.items() if not item[0].endswith("/"))

    def _listing(self, prefix: str, deep: bool, limit: int | None = None) -> Listing:
        return self._call(self._client.listing, prefix, deep, limit)

    def _call(self, request: Callable[..., T], path: str, *args: Any) -> T:
        return requested(self._client, path, lambda: request(_bucket(path), _key(path), *args))


def _bucket(path: str) -> str:
    return path.split("/")[2]


def _key(path: str) -> str:
    return "".join(path.split("/", 3)[3:])


def _matches(parts: Sequence[str], pattern: Sequence[str]) -> bool:
    """Whether a key's parts match those of a glob pattern, in which `**` is any number of parts."""
    if not pattern:
        return not parts
    if pattern[0] == "**":
        return any(_matches(parts[at:], pattern[1:]) for at in range(len(parts) + 1))
    first = bool(parts) and fnmatch.fnmatchcase(parts[0], pattern[0])
    return first and _matches(parts[1:], pattern[1:])
