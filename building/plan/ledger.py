"""Checks that every row that was read is accounted for, and describes the rows written."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from shardmill.building.plan.tally import Tally
from shardmill.records.manifest import Manifest
from shardmill.records.versions.publish import Draft
from shardmill.schemas.errors import DataError, quoted
from shardmill.schemas.features import RowSchema


def manifest_of(
    draft: Draft,
    tally: Tally,
    schema: RowSchema,
    splits: Sequence[str],
    shuffled: Collection[str],
    rows_read: int,
) -> Manifest:
    """The manifest of the new rows. Raises if any row is lost, or if a split has none."""
    written, tallies = {}, tally.by_split()
    for name in splits:
        if name not in tallies:
            raise empty_split(name, rows_read, tally)
        absent = tuple(f for f in schema.by_name if f not in tallies[name].features)
        written[name] = tallies[name].as_split(name in shuffled, absent)
    ledger = tally.ledger(rows_read, sum(split.rows for split in written.values()))
    encoded = sum(split.rows for split in tally.splits.values())
    if (
        not ledger.read + ledger.added - ledger.rejected - ledger.filtered
        == encoded
        == ledger.written
    ):
        raise DataError(
            f"{ledger.read:,} rows were read and {ledger.rejected:,} rejected, but "
            f"{ledger.written:,} were written. The runner lost or repeated work, so nothing was "
            "published. Run the build again."
        )
    for feature in schema.features:
        shapes = {
            shape for split in tally.splits.values() for shape in split.shapes.get(feature.name, ())
        }
        if shapes or feature.stored_shape:
            schema = schema.updated(
                [replace(feature, stored_shape=shapes.pop() if len(shapes) == 1 else None)]
            )
    return Manifest(draft.build, draft.created, schema, written, ledger)


def empty_split(name: str, rows_read: int, tally: Tally) -> DataError:
    lost = (
        f" ({tally.rejected:,} rejected, {tally.filtered.total():,} filtered)"
        if tally.rejected or tally.filtered.total()
        else ""
    )
    return DataError(
        f"The split {quoted(name)} got no rows out of the {rows_read:,} read{lost}.\n"
        "Give it more data or a larger share, or remove the split."
    )
