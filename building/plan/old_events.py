"""Which of a dataset's events an append reads for its `history`, and which it keeps.

A window of a limited length needs only the recent files. For the other features, each append sums
up all the old events that it reads, and the next reads that summary and this one's own events. So
a row that is a day late, or a restated last day, still finds the summary fit for use.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from shardmill.building.plan.states import Surveyed
from shardmill.records.versions.events import EventFile, without_partitions
from shardmill.rows.history.looking import Looker


@dataclass(frozen=True)
class OldEvents:
    """The earlier builds' event files for one entry of `history`.

    Attributes:
      kept: The files that the dataset goes on to list, unless there is a new summary.
      needed: The files to read, in order.
      summary_time: If a summary is to be made of `needed`, the time from which it serves.
      are_overtaken: Some old event is later than a new row.
    """

    kept: list[EventFile]
    needed: list[EventFile]
    summary_time: float | None = None
    are_overtaken: bool = False

    def after(self, summary: Sequence[EventFile]) -> list[EventFile]:
        """The files that the dataset lists after this build, given any new `summary` files."""
        if self.summary_time is None:
            return self.kept
        rows = (replace(own, is_summarized=True) for own in self.kept if not own.is_summary)
        return [*rows, *sorted(summary, key=lambda own: own.order)]


def old_events(rows: Surveyed, looker: Looker) -> OldEvents:
    """Chooses the old event files for the entry whose new events are last in `rows.events`."""
    entry, new = len(rows.events) - 1, rows.events[-1].value
    previous, partition = rows.context.previous, rows.context.spec.partition
    kept = [own for own in previous.events if own.entry == entry]
    if rows.change:
        kept = without_partitions(kept, rows.change.value.replaced.__contains__)
    files = [own for own in kept if not own.is_summary]
    if not new or not files:
        return OldEvents(kept, [])
    first, last = min(own.first for own in new), max(own.last for own in files)
    if looker.is_bounded:
        oldest, newest = looker.oldest_seen(first), max(own.last for own in new)
        needed = [own for own in files if own.last >= oldest and own.first < newest]
        return OldEvents(kept, needed, are_overtaken=first < last)
    summary = [own for own in kept if own.is_summary]
    if summary and summary[0].last <= first:
        files = [*summary, *(own for own in files if not own.is_summarized)]
    # A summary that covers a partition which is about to expire would be dropped with it.
    is_lasting = not (
        partition and partition.retain and len(previous.partitions) >= partition.retain
    )
    return OldEvents(kept, files, min(first, last) if is_lasting else None, first < last)
