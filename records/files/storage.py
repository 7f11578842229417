"""The file layer: every dataset and source file is read and written through here.

A path is a plain string: absolute, or an `s3://` or `gs://` URL.
A failure is an OSError, or a StoreError if an object store itself fails.
"""

import contextlib
import errno
import functools
import hashlib
import os
import posixpath
import re
import secrets
import shutil
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import IO, Any, TypeVar

from shardmill.records.files.local import LocalStore
from shardmill.records.files.store import Status, Store, at_once, whole
from shardmill.schemas.errors import UsageError, quoted
from shardmill.schemas.spec.hiding import harmless_path

T = TypeVar("T")
_URL = re.compile(r"([a-zA-Z][a-zA-Z0-9+.-]+)://([^/]*)(.*)", re.DOTALL)
_SCHEMES = {"s3": "s3", "s3a": "s3", "gs": "gs", "gcs": "gs"}
_LOCAL = LocalStore()
_copying = threading.Lock()


def locate(path: Any, base: str | None = None) -> str:
    """The absolute form of a path that a user gave, taken as relative to `base`."""
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise UsageError(f"Expected a path, but got {quoted(path)}.")
    given = os.fsdecode(path)
    if re.match(r"(s3|gs):/[^/]", given):
        raise UsageError(f"{given}: a slash is lacking. Give a URL as text, not as a pathlib.Path.")
    text = os.path.expanduser(given.removeprefix("file://"))
    text = text if _URL.match(text) else join(base or "", text)
    if (url := _URL.match(text)) is None:
        return os.path.abspath(text)
    if url[1].lower() not in _SCHEMES or not url[2]:
        raise UsageError(
            f"{harmless_path(text)}: give a local path, s3://BUCKET/... or gs://BUCKET/.... "
            "Copy or mount files that lie elsewhere. For a database, give `sql` and `connection`."
        )
    if harmless_path(text) != text:
        raise UsageError(
            f"{harmless_path(text)}: a store's URL takes no credentials or parameters. Give just "
            "the bucket and the path, and the credentials as the cloud's own tools take them."
        )
    bucket = f"{_SCHEMES[url[1].lower()]}://{url[2]}"
    # Two slashes are mostly a slip, but a key may really hold them.
    if "//" in (key := url[3].rstrip("/")):
        fixed, *pattern = re.split(r"[*?[]", key)
        if exists(bucket + key) or (pattern and is_folder(bucket + fixed.rpartition("/")[0])):
            return bucket + key
    return bucket + posixpath.normpath(url[3] or "/").rstrip("/")


def is_remote(path: str) -> bool:
    return path.startswith(("s3://", "gs://"))


def store_of(path: str) -> Store:
    # A forked process, such as a PyTorch loader's, must not share its parent's connections.
    return _object_store(path[:2], os.getpid()) if is_remote(path) else _LOCAL


def shown(path: str) -> str:
    """A path as messages give it: relative, where it lies under the working directory."""
    with contextlib.suppress(OSError):
        return path.removeprefix(os.getcwd().rstrip("/") + "/")
    return path


def join(folder: str, *names: str) -> str:
    if is_remote(folder) and not any(map(os.path.isabs, names)):
        return "/".join([folder, *filter(None, names)])  # A name may be empty.
    return os.path.join(folder, *names)


def unique(folder: str, stem: str) -> str:
    """A path that no other attempt at the same work will use."""
    return join(folder, f"{stem}.{secrets.token_hex(6)}")


def exists(path: str) -> bool:
    return is_file(path) or is_folder(path)


def is_file(path: str) -> bool:
    return store_of(path).is_file(path)


def is_folder(path: str) -> bool:
    return store_of(path).is_folder(path)


def status(path: str) -> Status:
    return store_of(path).status(path)


def size(path: str) -> int:
    return status(path).size


def sizes(paths: Iterable[str]) -> dict[str, int]:
    """The sizes of those of the files that exist, in few requests."""
    by_store: dict[Store, list[str]] = {}
    for path in paths:
        by_store.setdefault(store_of(path), []).append(path)
    return {p: n for store, own in by_store.items() for p, n in store.sizes(own).items()}


def open_read(path: str) -> IO[bytes]:
    return store_of(path).open_read(path)


def read(path: str) -> bytes:
    return store_of(path).read_range(path, 0, None)


def read_range(path: str, offset: int, length: int) -> bytes:
    """Reads up to `length` bytes. It keeps no handle, so it is safe across threads and forks."""
    return store_of(path).read_range(path, offset, length)


def read_exactly(path: str, offset: int, length: int) -> bytes:
    return whole(read_range(path, offset, length), length, path)


def sha256(path: str) -> str:
    digest = hashlib.sha256()
    with open_read(path) as file:
        while part := file.read(8 << 20):  # On a store, each read is a request.
            digest.update(part)
    return digest.hexdigest()


def create(path: str) -> IO[bytes]:
    """Opens a file for writing in a `with` block, making its folders as needed."""
    return store_of(path).create(path)


def write(path: str, data: Any) -> None:
    with create(path) as file:
        file.write(data)


def create_whole(
    path: str, scratch: str, *, flushed: bool = True
) -> contextlib.AbstractContextManager[IO[bytes]]:
    """Opens a file for writing that appears at `path` complete, or not at all.

    On a file system it is first written in the folder `scratch`, which must be on the same file
    system.
    """
    return store_of(path).create_whole(path, unique(scratch, os.path.basename(path)), flushed)


def temporary_file(scratch: str) -> IO[bytes]:
    """Opens an unnamed local file: in `scratch` if that is local, and else under TMPDIR."""
    return tempfile.TemporaryFile(dir=None if is_remote(scratch) else scratch)


def copy(source: str, target: str) -> None:
    with open_read(source) as original, create(target) as file:
        shutil.copyfileobj(original, file)


def files_under(folder: str) -> list[str]:
    """The relative paths of all files below a folder, sorted."""
    return sorted(store_of(folder).statuses(folder))


def remove(path: str) -> None:
    store_of(path).remove([path])


def remove_tree(folder: str) -> None:
    store_of(folder).remove_tree(folder)


def for_each(function: Callable[[str], T], paths: Iterable[str]) -> Sequence[T]:
    """Calls `function` on each path: many at once where each call waits for a network."""
    paths = list(paths)
    if not any(map(is_remote, paths)):
        return [function(path) for path in paths]
    return at_once(function, paths)


def local_copy(path: str) -> str:
    """The path of a local copy of a file or folder, for libraries that can't read URLs.

    A local path is returned as it is. A remote one is downloaded once for each version, and kept
    until the process ends.
    """
    if not is_remote(path):
        return path
    store = store_of(path)
    files = {"": store.status(path)} if store.is_file(path) else store.statuses(path)
    if not files:
        raise FileNotFoundError(errno.ENOENT, "No such object or folder", path)
    versions = sorted((name, found.version) for name, found in files.items())
    with _copying:
        return _download_once(path, tuple(versions), os.getpid())


@contextlib.contextmanager
def local_folder(path: str) -> Iterator[str]:
    """Gives a local folder to write into, whose files are under `path` when the block ends.

    For a remote `path` it is a temporary folder, which is uploaded.
    """
    if not is_remote(path):
        yield path
        return
    with tempfile.TemporaryDirectory(prefix="shardmill-") as folder:
        yield folder
        targets = {join(path, name): join(folder, name) for name in files_under(folder)}
        for_each(lambda target: copy(targets[target], target), targets)


@functools.cache
def _object_store(scheme: str, process: int) -> Store:
    from shardmill.records.files.objects import ObjectStore

    if scheme == "s3":
        from shardmill.records.files.s3 import S3Client

        return ObjectStore(S3Client())
    from shardmill.records.files.gcs import GcsClient

    return ObjectStore(GcsClient())


@functools.cache
def _download_folder(process: int) -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="shardmill-", ignore_cleanup_errors=True)


@functools.cache
def _download_once(path: str, versions: tuple[tuple[str, str], ...], process: int) -> str:
    """Downloads a file or folder. `versions` and `process` make the cache's key."""
    target = join(unique(_download_folder(process).name, "copy"), os.path.basename(path))
    names = [name for name, _ in versions if ".." not in name.split("/")]
    targets = {f"{path}/{name}".rstrip("/"): f"{target}/{name}".rstrip("/") for name in names}
    for_each(lambda source: copy(source, targets[source]), targets)
    return target
