"""The one object that says how a new build relates to an earlier one."""

import enum
from collections.abc import Collection
from dataclasses import dataclass, field, replace

from shardmill.building.incremental import append
from shardmill.building.incremental.append_options import AppendOptions
from shardmill.building.incremental.fitted_from import FittedBuild, open_fitted_from
from shardmill.building.incremental.held_files import HeldFile, read_held
from shardmill.building.incremental.kept_splits import KeptSplits
from shardmill.building.incremental.seen_files import SeenFiles
from shardmill.records.files import storage
from shardmill.records.manifest import Manifest, Partitioning, Stored, Value, read_current
from shardmill.records.versions.events import EventFile, read_events
from shardmill.records.versions.opening import open_stored
from shardmill.records.versions.publish import check_not_overtaken
from shardmill.rows.unit_reader import UnitReader
from shardmill.schemas.errors import UsageError
from shardmill.schemas.spec.file import SpecFile
from shardmill.schemas.spec.model import Spec


class Mode(enum.Enum):
    """What a new build takes from an earlier one."""

    REPLACE = "replace"  # Nothing.
    FITTED_FROM = "fitted_from"  # Types and transforms, from the dataset that the spec names.
    APPEND = "append"  # Types, transforms and all rows, from the current build.
    KEEP_SPLITS = "keep splits"  # The current build's other splits, as `save` does.


@dataclass(frozen=True)
class PreviousBuild:
    """The earlier build, as it was when the new one began.

    Attributes:
      current: For APPEND and KEEP_SPLITS, the build that must still be current at the end.
      fitted: For APPEND and FITTED_FROM, the build whose types and transforms are used.
      kept: For APPEND and KEEP_SPLITS, the splits that stay, if there are any.
      seen: For APPEND, the input files that the dataset holds.
      is_first_append: An append was asked for and found no dataset, so there must still be none.
      held_files: For APPEND to a partitioned dataset, its input files by path.
      events: For APPEND, what `history` has kept of the old rows.
    """

    mode: Mode
    current: Stored | None = None
    fitted: FittedBuild | None = None
    kept: KeptSplits | None = None
    seen: SeenFiles | None = None
    is_first_append: bool = False
    held_files: dict[str, HeldFile] = field(default_factory=dict)
    events: tuple[EventFile, ...] = ()

    @property
    def grows(self) -> bool:
        """Whether this is an append to a dataset that has a vocabulary with `grow`."""
        return bool(self.is_append and self.fitted and self.fitted.description.growing)

    @property
    def partitioning(self) -> Partitioning | None:
        return self.current.manifest.partitioning if self.is_append and self.current else None

    @property
    def partitions(self) -> set[Value]:
        """The values of the partitions that an append begins with."""
        segments = self.current.segments if self.is_append and self.current else None
        return {segment.value for segment in segments or ()}

    @property
    def known_partitions(self) -> set[Value]:
        """`partitions`, and those whose files gave no row that is still stored."""
        return self.partitions.union(*(file.partitions for file in self.held_files.values()))

    @property
    def held(self) -> dict[str, HeldFile]:
        """`held_files`, with any that have moved under their new paths."""
        seen = self.seen or SeenFiles({})
        moved = {former: path for path, former in seen.moved.items()}
        held = {moved.get(path, path): file for path, file in self.held_files.items()}
        return held | {
            path: held[path]._replace(seen=own)
            for path, own in seen.repacked.items()
            if path in held
        }

    @property
    def is_append(self) -> bool:
        return self.mode is Mode.APPEND

    @property
    def keeps_rows(self) -> bool:
        """Whether this is an append that doesn't rebuild a whole dataset without partitions."""
        return self.is_append and self.kept is not None

    def aligned(self, reader: UnitReader, spec: Spec) -> UnitReader:
        """A reader of the new rows that suits the old ones. Raises if there can be none."""
        if self.is_append and self.fitted:
            types = self.fitted.types()
            known = types.schema if types else self.fitted.description.raw
            append.check_columns(reader.source.schema, known, spec, self.fitted)
            return reader
        return self.kept.aligned(reader) if self.kept else reader

    def joined(self, new: Manifest) -> Manifest:
        """The manifest of the whole dataset, given that of the new rows."""
        if self.kept is None:
            return new
        self.kept.check_names(new)
        stored = self.kept.stored
        if not self.is_append:
            return replace(self.kept.joined(new), transform=stored.manifest.transform)
        schema = stored.manifest.schema.updated(new.schema.features)
        splits = {
            name: append.grown_split(name, split, new.schema, schema, stored)
            for name, split in new.splits.items()
        }
        for name in stored.manifest.splits.keys() - splits.keys():
            splits[name] = append.old_split(name, schema, stored)
        return self.kept.joined(replace(new, schema=schema, splits=splits))

    def check_not_overtaken(self, root: str, now: Manifest | None) -> None:
        """Raises if replacing the manifest `now` would lose rows that this build never saw."""
        if self.mode not in (Mode.APPEND, Mode.KEEP_SPLITS) and not self.is_first_append:
            return
        check_not_overtaken(root, self.current.manifest if self.current else None, now)


def find_previous(
    spec_file: SpecFile,
    root: str,
    asked: Mode,
    data_splits: Collection[str],
    options: AppendOptions,
) -> tuple[PreviousBuild, SpecFile]:
    """Finds the earlier build. Returns it, and the spec as completed from that build's.

    An append to a folder that holds no dataset yet is an ordinary build. `data_splits` are the
    splits that a program hands over in place of files.
    """
    continues = asked in (Mode.APPEND, Mode.KEEP_SPLITS) and read_current(root)
    current = open_stored(root) if continues else None
    if asked is Mode.KEEP_SPLITS:
        return PreviousBuild(asked, current, kept=_other_splits(current, data_splits)), spec_file
    if current:
        spec_file, held = append.continued(spec_file, current), read_held(current)
        seen, fitted = SeenFiles.of(current), FittedBuild.of(current, is_continued=True)
        if not current.manifest.partitioning and options.for_whole.rebuilt:
            return PreviousBuild(Mode.APPEND, current, fitted), spec_file
        if current.manifest.partitioning:
            seen = SeenFiles({path: file.seen for path, file in held.items()})
        if seen is None and not data_splits:
            raise UsageError(
                f"{storage.shown(root)} was last written by `save` or WriteDataset, so there is "
                "no telling which files it holds. Build it again without --append."
            )
        kept = KeptSplits(current, current.manifest.splits)
        seen = seen or SeenFiles({})
        previous = PreviousBuild(Mode.APPEND, current, fitted, kept, seen, held_files=held)
        return replace(previous, events=tuple(read_events(current))), spec_file
    first = PreviousBuild(Mode.REPLACE, is_first_append=asked is Mode.APPEND)
    if spec_file.spec.fitted_from is not None:
        first = replace(first, mode=Mode.FITTED_FROM, fitted=open_fitted_from(spec_file))
    return first, spec_file


def _other_splits(current: Stored | None, replaced: Collection[str]) -> KeptSplits | None:
    splits = current.manifest.splits if current else {}
    if current is None or not (kept := {n: s for n, s in splits.items() if n not in replaced}):
        return None
    if current.manifest.adopted:
        raise UsageError(
            f"{storage.shown(current.root)} describes adopted files, and takes no other split."
        )
    if current.manifest.partitioning:
        raise UsageError(
            f"{storage.shown(current.root)} has partitions, so one split can't be saved into it. "
            "Use `build` with `append=True`, or another folder."
        )
    return KeptSplits(current, kept)
