"""The splits of a dataset that stay when new rows join it, in `save` or in an append."""

from dataclasses import dataclass, replace

from shardmill.records.files import storage
from shardmill.records.manifest import Compression, Manifest, Split, Stored
from shardmill.rows.unit_reader import UnitReader
from shardmill.schemas.errors import DataError, listed, quoted
from shardmill.schemas.features import Feature, RowSchema
from shardmill.stats.summary import SplitSummary, Statistics


@dataclass(frozen=True)
class KeptSplits:
    """One or more splits of the build `stored`. Their shards stay where they are."""

    stored: Stored
    splits: dict[str, Split]

    @property
    def compression(self) -> Compression | None:
        """The kept shards' compression.

        New shards get the same, so that one reader's settings open all of them.
        """
        packings = {shard.packing for split in self.splits.values() for shard in split.shards}
        return None if not packings else "none" if packings == {"plain"} else "gzip"

    def aligned(self, reader: UnitReader) -> UnitReader:
        """A reader that types a new split's rows as the features of the kept splits."""
        old, new = self.stored.manifest.schema, reader.source.schema
        used = {n for split in self.splits.values() for n in old.by_name if n not in split.absent}
        if not (used <= new.by_name.keys() or new.by_name.keys() <= old.by_name.keys()):
            raise self._conflict(f"the features {listed(old.names)}", listed(new.names))
        sizes = {column.feature.name: column.bytes for column in reader.source.columns}
        agreed = {
            f.name: self._agreed(f, old[f.name], sizes[f.name])
            for f in new.features
            if f.name in old
        }
        wider = old if new.by_name.keys() <= old.by_name.keys() else new
        features = (old.by_name | new.by_name | agreed).values()
        schema = RowSchema(tuple(f for f in features if f.name in wider), wider.structure)
        columns = tuple(replace(c, feature=schema[c.feature.name]) for c in reader.source.columns)
        return replace(reader, source=replace(reader.source, columns=columns, schema=schema))

    def check_names(self, new: Manifest) -> None:
        kept = {name.casefold(): name for name in self.splits}
        if alike := [name for name in new.splits if kept.get(name.casefold(), name) != name]:
            raise DataError(
                f"The split {quoted(alike[0])} differs only in letter case from "
                f"{quoted(kept[alike[0].casefold()])} of {storage.shown(self.stored.root)}. "
                "Spell them alike."
            )

    def joined(self, manifest: Manifest) -> Manifest:
        """The new manifest, with the kept splits that it doesn't list itself."""
        old, schema = self.stored.manifest, manifest.schema
        splits = {
            name: replace(
                split,
                absent=tuple(n for n in schema.by_name if n in split.absent or n not in old.schema),
            )
            for name, split in self.splits.items()
        }
        for feature in (f for f in schema.features if f.name in old.schema):
            before = old.schema[feature.name].stored_shape
            in_new = any(feature.name not in split.absent for split in manifest.splits.values())
            shape = before if not in_new or before == feature.stored_shape else None
            schema = schema.updated([replace(feature, stored_shape=shape)])
        everything = splits | manifest.splits
        ordered = {name: everything[name] for name in [*old.splits, *manifest.splits]}
        return replace(manifest, schema=schema, splits=ordered, label=old.label)

    def joined_statistics(self, old: Statistics, new: Statistics) -> Statistics:
        """Merges the kept splits' statistics with those of the new rows.

        A split whose kept rows have no statistics gets none, rather than those of only a part.
        """
        splits: dict[str, SplitSummary] = {}
        for name in dict.fromkeys([*self.stored.manifest.splits, *new.splits]):
            is_kept = name in self.splits and self.splits[name].rows
            if not is_kept or name in old.splits:
                parts = [old.splits[name]] if is_kept else []
                parts += [new.splits[name]] if name in new.splits else []
                splits |= {name: SplitSummary.merged(parts)} if parts else {}
        return replace(old.joined(new), splits=splits)

    def _agreed(self, new: Feature, old: Feature, size: int) -> Feature:
        # A column in which no value was seen has no type of its own to disagree with.
        if size and (new.dtype != old.dtype or new.rank != old.rank):
            raise self._conflict(f"{quoted(old.name)} as {old.describe()}", new.describe())
        return old.with_nullable_levels(new.nullable)

    def _conflict(self, kept: str, new: str) -> DataError:
        return DataError(
            f"The splits {listed(self.splits)} in {storage.shown(self.stored.root)} have {kept}, "
            f"but the new data has {new}.\n"
            "Make them agree, or save all splits at once with `save_splits`."
        )
