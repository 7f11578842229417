"""Checks a dataset's files against its manifest."""

from concurrent.futures import ThreadPoolExecutor

from shardmill.records.files import storage
from shardmill.records.files.store import StoreError
from shardmill.records.manifest import Shard, Stored, read_build
from shardmill.records.names import BUILD_MANIFEST, MANIFEST
from shardmill.records.shards.shard_reader import ShardReader
from shardmill.records.versions.partitions import other_files
from shardmill.schemas.errors import DamagedError, ShardmillError


def verify(stored: Stored) -> tuple[int, list[str]]:
    """Checks every file of a build. Returns their number, and a line for each damaged one."""
    manifest = stored.manifest
    expected: dict[str, tuple[int | None, str]] = {
        file.path: (file.bytes, file.sha256) for file in other_files(stored)
    }
    expected |= {shard.index: (None, shard.index_sha256) for shard in manifest.shards}

    def problem(listed: str) -> str | None:
        return _problem(stored.path(listed), *expected[listed])

    def shard_problem(shard: Shard) -> str | None:
        path = stored.path(shard.path)
        if found[shard.index]:  # Without a sound index, only the whole file can be checked.
            return _problem(path, shard.bytes, shard.sha256)
        try:
            ShardReader(shard, path, stored.path(shard.index)).check()
        except (DamagedError, OSError) as error:
            # A file that matches its hash was bad when it was written.
            return _problem(path, shard.bytes, shard.sha256) or str(error).partition(".\n")[0]
        return None

    with ThreadPoolExecutor() as pool:
        found = dict(zip(expected, pool.map(problem, expected), strict=True))
        lines = list(pool.map(shard_problem, manifest.shards))
    found |= {shard.path: line for shard, line in zip(manifest.shards, lines, strict=True)}
    problems = [line for _, line in sorted(found.items()) if line]
    copy = storage.join(stored.directory, BUILD_MANIFEST)
    try:
        is_same = (own := read_build(stored.directory)) and own.to_bytes() == manifest.to_bytes()
    except StoreError:
        raise
    except ShardmillError:
        is_same = False
    if not is_same:
        problems.append(f"{storage.shown(copy)}: is missing, or differs from {MANIFEST}")
    return len(found) + 1, problems


def _problem(path: str, size: int | None, digest: str) -> str | None:
    try:
        if size is not None and (found := storage.size(path)) != size:
            return f"{storage.shown(path)}: has {found:,} bytes, but {size:,} were written"
        if storage.sha256(path) != digest:
            return f"{storage.shown(path)}: doesn't match its hash"
    except OSError as error:
        return f"{storage.shown(path)}: can't be read ({error.strerror})"
    return None
