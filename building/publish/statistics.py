"""Checks a build's statistics against `expect`, and saves them."""

from collections.abc import Iterator

from shardmill.building.tasks.measure import split_summary
from shardmill.building.tasks.write import Written
from shardmill.records.files import storage
from shardmill.records.manifest import ListedFile, Manifest
from shardmill.rows.units import SplitKey
from shardmill.schemas.errors import DataError, quoted
from shardmill.sources.format import Note
from shardmill.stats import files
from shardmill.stats.findings import MANY_UNKNOWN, shared_rows
from shardmill.stats.measure import Measurer
from shardmill.stats.summary import SplitSummary, Statistics, merged_statistics
from shardmill.stats.values import percent

_RATES_SHOWN = 10
# The share of an append's rows that may be old ones, where a file has gone.
_RESTATED = 0.25


def judge_and_save_statistics(
    written: Written, manifest: Manifest, folder: str
) -> tuple[dict[int, ListedFile], list[Note]]:
    """Checks the new rows against `expect`, and writes the statistics into `folder`.

    Returns each new partition's file of statistics, by the partition's number, and notes.
    """
    measurer = written.plan.measurer
    previous, saved = written.rows.context.previous, dict[int, ListedFile]()
    splits = list(manifest.splits)
    empty = measurer.statistics({})

    def each_partition() -> Iterator[Statistics]:
        for at in sorted({key.partition for key in written.tally.splits}):
            own = _of_partition(written, at, splits, measurer)
            if written.rows.change:
                saved[at] = files.write_segment(own, at, written.plan.draft)
            yield own

    new = merged_statistics(each_partition(), empty, splits)
    written.rows.started.expectations.value.judge(new)
    if written.rows.change:
        old = previous.kept and files.find_outline(previous.kept.stored)
        files.write_outline(folder, old.joined(empty) if old else empty)
    elif previous.kept:
        old = files.find(previous.kept.stored)
        if previous.is_append:
            if old and written.rows.context.inputs.gone:
                _check_not_restated(old.total(), new.total(), written.rows.context.inputs.gone)
            files.write(folder, new, "added")
            if old:
                files.write(folder, old.joined(empty), "before")
        whole = previous.kept.joined_statistics(old or Statistics({}), new)
        files.write(folder, files.padded(whole, manifest))
    else:
        files.write(folder, new)
    return saved, _notes_on_unknown(new, written) if previous.is_append else []


def _check_not_restated(old: SplitSummary, new: SplitSummary, gone: str) -> None:
    """Raises if many new rows are old ones, so that a new file may be the `gone` one renamed."""
    (shared, _), (distinct, _) = shared_rows(old, new), shared_rows(new, new)
    # Rows that often repeat each other anyway prove nothing by it.
    by_chance = 2 * (1 - shared_rows(old, old)[0] / max(1, old.rows))
    if shared > (_RESTATED + by_chance) * distinct:
        raise DataError(
            f"{storage.shown(gone)} is gone, and {shared:,} of the new rows are in the dataset "
            "already, so they would count twice. Nothing was published.\nAdd --rebuild true to "
            "store just the files that are there now, or --keep true to add the rows all the same."
        )


def _of_partition(written: Written, at: int, splits: list[str], measurer: Measurer) -> Statistics:
    keys = (key for name in splits if (key := SplitKey(name, at)) in written.tally.splits)
    summaries = {key.split: split_summary(written.tally, key, measurer) for key in keys}
    return measurer.statistics(summaries)


def _notes_on_unknown(new: Statistics, written: Written) -> list[Note]:
    """Notes on the share of each feature's new values that are out of its vocabulary.

    A high share is a warning, unless `expect` has a limit for it.
    """
    expected, notes = written.rows.context.spec.expect.features, []
    bounded = {name for name, own in expected.items() if own.max_oov is not None}
    shares = sorted(new.unknown_shares().items(), key=lambda item: -item[1])
    for name, share in shares[:_RATES_SHOWN]:
        text = f"{percent(share)} of the new values of {quoted(name)} are out of its vocabulary"
        if share > MANY_UNKNOWN and bounded.isdisjoint([name, *new.origins.get(name, ())]):
            advice = "A vocabulary with `grow` takes in new tokens, and `max_oov` sets a limit"
            notes.append(Note(f"{text}. {advice}", warning=True))
        elif share:
            notes.append(Note(text))
    return notes
