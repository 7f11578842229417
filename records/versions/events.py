"""The files in which a dataset keeps the events that `history` needs in an append."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from shardmill.records.manifest import ListedFile, Manifest, Stored, Value
from shardmill.records.names import EVENTS_FOLDER
from shardmill.records.versions import pages
from shardmill.records.versions.publish import Draft


@dataclass(frozen=True)
class EventFile:
    """Some events of one entry of the spec's `history`, or a part of a summary of older ones.

    Attributes:
      entry: The entry's position in the spec.
      order: Sorts an entry's files into the order of the source.
      bytes: How large it is in memory.
      first, last: Its least and greatest time. A summary serves the rows from its `last` on.
      partitions: The partitions whose rows in it still count; None if the dataset has none.
      is_summarized: Whether the entry's summary covers this file's events.
    """

    entry: int
    order: tuple[int, ...]
    file: ListedFile
    bytes: int
    first: float
    last: float
    partitions: tuple[Value, ...] | None = None
    is_summary: bool = False
    is_summarized: bool = False

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {"file": vars(self.file)}

    @staticmethod
    def from_json(data: dict[str, Any]) -> "EventFile":
        partitions = None if data["partitions"] is None else tuple(data["partitions"])
        order, file = tuple(data["order"]), ListedFile.of(data["file"])
        return replace(EventFile(**data), order=order, file=file, partitions=partitions)


def read_events(stored: Stored, known: dict[str, pages.Page] | None = None) -> list[EventFile]:
    """The entries of a build's list of event files, in the order of the spec and the source."""
    listed = pages.values_in(pages.read_pages(stored, stored.manifest.events, known))
    return sorted(map(EventFile.from_json, listed), key=lambda own: (own.entry, own.order))


def event_files(stored: Stored, known: dict[str, pages.Page] | None = None) -> Iterator[ListedFile]:
    """All files that hold a build's events, and the pages that list those files."""
    yield from pages.files_of(pages.read_pages(stored, stored.manifest.events, known))
    yield from (own.file for own in read_events(stored, known))


def without_partitions(
    files: Sequence[EventFile], is_gone: Callable[[Value], bool]
) -> list[EventFile]:
    """The list of event files, once the partitions for which `is_gone` is true are removed.

    A file goes when none of its partitions is left. An entry's summary goes if it covers any row of
    a removed partition.
    """
    spoilt = {f.entry for f in files if f.is_summarized and any(map(is_gone, f.partitions or ()))}
    kept = []
    for own in files:
        if own.partitions is not None:
            own = replace(own, partitions=tuple(v for v in own.partitions if not is_gone(v)))
        if own.partitions != () and not (own.is_summary and own.entry in spoilt):
            kept.append(replace(own, is_summarized=own.is_summarized and own.entry not in spoilt))
    return kept


def write_events(
    manifest: Manifest, files: Iterable[EventFile], earlier: Stored | None, draft: Draft
) -> Manifest:
    """Writes the list of event files into the draft, and returns a manifest that links to it."""
    links = pages.write_pages(
        map(EventFile.to_json, files),
        pages.read_pages(earlier, earlier.manifest.events) if earlier else [],
        lambda number, content: draft.write(f"{EVENTS_FOLDER}/files-{number}.jsonl", content),
    )
    return replace(manifest, events=links)
