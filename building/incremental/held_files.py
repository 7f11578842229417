"""The input files that a partitioned dataset holds, and the partitions that each has rows of."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from shardmill.building.incremental.seen_files import SeenFile
from shardmill.records.files import storage
from shardmill.records.manifest import Stored, Value
from shardmill.records.versions import pages
from shardmill.records.versions.partitions import write_list
from shardmill.records.versions.publish import Draft
from shardmill.sources.format import SourceFile


class HeldFile(NamedTuple):
    """The record of an input file that a partitioned dataset has taken in.

    It is enough to read the file again, even if the source's path no longer matches it. `columns`
    has the values that the file's path gives to its rows.
    """

    seen: SeenFile
    partitions: tuple[Value, ...]
    split: str
    format: str
    relative: str
    columns: dict[str, str | None]

    @staticmethod
    def of(file: SourceFile, seen: SeenFile, partitions: tuple[Value, ...]) -> "HeldFile":
        return HeldFile(seen, partitions, file.split, file.format, file.relative, file.partition)

    def as_listed(self, path: str, like: SourceFile) -> SourceFile:
        """The file at `path` as a `SourceFile`, with the options of the file `like`."""
        own: dict[str, Any] = {
            "split": self.split,
            "format": self.format,
            "relative": self.relative,
        }
        return replace(
            like, name=storage.shown(path), path=path, partition=self.columns, notes=(), **own
        )


def read_held(stored: Stored) -> dict[str, HeldFile]:
    return {
        path: HeldFile(SeenFile(*seen), tuple(partitions), *rest)
        for path, seen, partitions, *rest in pages.values_in(_pages(stored))
    }


def write_held(
    files: Mapping[str, HeldFile], earlier: Stored | None, draft: Draft
) -> tuple[dict[str, Any], ...]:
    """Writes the list of held files as pages, and returns their entries for the manifest."""
    lines = ([path, *held] for path, held in files.items())
    return write_list("inputs", lines, _pages(earlier) if earlier else [], draft)


def _pages(stored: Stored) -> list[pages.Page]:
    partitioning = stored.manifest.partitioning
    return pages.read_pages(stored, partitioning.inputs) if partitioning else []
