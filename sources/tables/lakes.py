"""What the Delta and Iceberg formats share."""

import contextlib
import functools
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any, TypeVar

from shardmill.records.files import storage
from shardmill.records.files.sealing import Seal
from shardmill.records.files.store import StoreError
from shardmill.schemas.errors import ShardmillError
from shardmill.schemas.spec.model import Section
from shardmill.sources.format import SourceFile

DELTA_LOG, ICEBERG_METADATA = "_delta_log", "metadata"
T = TypeVar("T")


class TableOptions(Section):
    version: int | None = None


def pinned(
    table: SourceFile, name: str, version: int, split: str | None, **more: Any
) -> SourceFile:
    """A table's SourceFile, fixed to one version, with `more` added to its `detail`."""
    detail = {"name": name, "version": version, **more}
    return replace(table, split=split or table.split, detail=detail)


def data_file(table: SourceFile, path: str, size: int, **detail: Any) -> SourceFile:
    """The SourceFile for one of a table's data files."""
    return replace(table, name=storage.shown(path), path=path, detail={"bytes": size, **detail})


def check_only_added(table: SourceFile, old: Mapping[str, T], new: Mapping[str, T]) -> None:
    """Raises unless a table has only gained rows since the version that an append starts from.

    `old` and `new` say what is deleted from each data file, in that version and now.
    """
    if any(path not in new or new[path] != deleted for path, deleted in old.items()):
        raise table.error(
            f"rows have been deleted, changed or compacted since version {table.detail['since']}, "
            "which the dataset took in, and --append can only add rows.\nBuild again without "
            "--append. If that build has a `partition`, --replace can take in such changes."
        )


def check_supported(table: SourceFile, used: Collection[str]) -> None:
    """Raises if `used`, the features of a table that Shardmill can't read, isn't empty."""
    if used:
        raise table.error(
            f"this table uses {', '.join(sorted(used))}, which Shardmill can't read. "
            "Export its rows to Parquet."
        )


@contextlib.contextmanager
def explained(table: SourceFile, what: str) -> Iterator[None]:
    """Turns an error of deltalake or pyiceberg into one that says `what` can't be read.

    It catches Exception, since the libraries' errors share no other base class.
    """
    try:
        yield
    except (ShardmillError, StoreError):
        raise
    except Exception as error:
        reason = " ".join(str(error).split()).rstrip(".") or type(error).__name__
        raise table.error(
            f"{what} can't be read: {reason}.\nCheck the path, the `version` and the credentials."
        ) from None


def write_plan(value: Any, scratch: str) -> tuple[str, Seal]:
    """Pickles a table's plan to a scratch file, and returns what `read_plan` needs."""
    path, seal = storage.unique(scratch, "table"), Seal()
    storage.write(path, seal.dumps(value))
    return path, seal


@functools.lru_cache(2)
def read_plan(written: tuple[str, Seal]) -> Any:
    """Reads what `write_plan` wrote, once in each process.

    A plan grows with the table's files, and each file's task needs it. `Shared` would drop it
    between tasks, and so read it again for each file.
    """
    path, seal = written
    return seal.loads(storage.read(path))
