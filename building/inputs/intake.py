"""Decides which of the source's files a build reads, and which partitions it replaces."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from shardmill.building.incremental.folder_values import folder_values, with_key
from shardmill.building.incremental.held_files import HeldFile
from shardmill.building.incremental.previous_build import PreviousBuild
from shardmill.building.incremental.retention import Retention
from shardmill.building.inputs.request import BuildRequest
from shardmill.records.files import storage
from shardmill.records.manifest import Partitioning, Value
from shardmill.records.versions.partitions import texts_of
from shardmill.schemas.errors import DataError, quoted
from shardmill.sources.format import SourceFile


@dataclass(frozen=True)
class Intake:
    """The files that a build of a partitioned dataset reads.

    Attributes:
      files: The files to read, in source order.
      fresh: The paths of the files that are new, or have changed.
      named: By path, the values that the folders of the fresh files give.
      passed_over: Files that are too old for `retain`: one for each partition.
      replaced: The partitions whose old rows go.
      lacking: The files that those partitions had, and that are gone.
      listed: Set while `replaced` waits for the values in fresh files: all the source's files.
    """

    files: list[SourceFile]
    fresh: frozenset[str]
    named: dict[str, Value]
    passed_over: list[SourceFile]
    replaced: frozenset[Value] = frozenset()
    lacking: frozenset[str] = frozenset()
    listed: list[SourceFile] | None = None

    def replacing(
        self, values: Iterable[Value], request: BuildRequest, previous: PreviousBuild
    ) -> "Intake":
        """Settles which partitions to rebuild, and adds their old files to those to read.

        `values` are the partitions that the fresh files have rows of. A file that is merely gone
        causes no rebuild.
        """
        assert self.listed is not None
        held, before = previous.held, previous.partitioning
        assert before is not None
        there, options = {file.path for file in self.listed}, request.appending
        touched = {*values, *_values_of(self.fresh, held)} if options.replace else set()
        rebuilt, kept = options.chosen(previous.known_partitions | touched, before.feature)
        replaced = {value for value in rebuilt | (touched - kept) if not before.has_expired(value)}
        unlisted = [p for p in held if p not in there and replaced.intersection(held[p].partitions)]
        lacking = _gone(unlisted)

        def is_needed(path: str) -> bool:
            return path in self.fresh or not replaced.isdisjoint(_values_of([path], held))

        files = [file for file in self.listed if is_needed(file.path)]
        like = {file.split: file for file in self.listed}
        others = [path for path in sorted(unlisted) if path not in lacking]
        old = [held[p].as_listed(p, like.get(held[p].split, self.listed[0])) for p in others]
        if previous.seen and (altered := previous.seen.compare(old).changed):
            raise DataError(
                f"{storage.shown(min(altered))} has changed, and holds rows of a partition that "
                "this run rebuilds.\nGive a source that has this file too."
            )
        return replace(
            self,
            files=[*old, *files],
            replaced=frozenset(replaced),
            lacking=frozenset(lacking),
            listed=None,
        )


def take_in(listed: Sequence[SourceFile], request: BuildRequest, previous: PreviousBuild) -> Intake:
    """Chooses the files to read from `listed`, which has all that the source's paths match."""
    spec, held, before = request.spec_file.spec, previous.held, previous.partitioning
    assert spec.partition is not None
    listed = [with_key(file, spec.partition.by) for file in listed]
    types = previous.fitted.types() if previous.fitted else None
    retain, options = spec.partition.retain, request.appending
    named, feature = folder_values(listed if before or retain else [], spec, types)
    coming = (value for path, value in named.items() if path not in held)
    retention = Retention.of(
        [*previous.partitions, *coming], before.feature if before else feature, retain
    )
    expired = {path for path, value in named.items() if before and before.has_expired(value)}
    # A new folder may turn out to have no rows, so an old one isn't certain to expire.
    skippable = named.keys() - expired - (held.keys() if request.replaces else set())
    too_old = {path for path in skippable if not retention.keeps(named[path])}
    passed_over = {named[f.path]: f for f in listed if f.path in too_old and f.path not in held}
    listed = [file for file in listed if file.path not in expired and file.path not in too_old]
    fresh = {file.path for file in listed}
    if previous.seen:
        fresh, changed = previous.seen.compare(listed)
        if before and not options.replace:
            settled = set().union(*options.chosen(previous.known_partitions, before.feature))
            if wrong := [
                path for path in changed if not _values_of([path], previous.held) <= settled
            ]:
                raise DataError(
                    f"{storage.shown(min(wrong))} has changed since the dataset took it in.\n"
                    "Add --replace to rebuild its partition from the files that it has now."
                )
        fresh |= changed
    if before:
        added = [file for file in listed if file.path in fresh]
        _check_no_namesakes(added, {file.path for file in listed}, named, request, previous)
    intake = Intake(
        [file for file in listed if file.path in fresh],
        frozenset(fresh),
        {path: named[path] for path in fresh if path in named},
        list(passed_over.values()),
    )
    if not (request.replaces and before):
        return intake
    intake = replace(intake, listed=listed)
    if options.replace and not fresh <= named.keys():
        return intake
    return intake.replacing(intake.named.values(), request, previous)


def _check_no_namesakes(
    fresh: Sequence[SourceFile],
    listed: Collection[str],
    named: Mapping[str, Value],
    request: BuildRequest,
    previous: PreviousBuild,
) -> None:
    """Raises if a new file has an old one's place in a partition, below another source folder.

    It may be a corrected copy, and the old file's rows would stay beside its own.
    """
    held, before = previous.held, previous.partitioning
    assert before is not None
    kept = request.appending.chosen(previous.known_partitions, before.feature).kept
    old = {(f.relative, *f.columns.items()): path for path, f in held.items() if path not in listed}
    for file in (file for file in fresh if file.path in named and file.path not in held):
        twin = old.get((file.relative, *file.partition.items()))
        if twin and named[file.path] not in kept and storage.is_file(twin):
            raise DataError(
                f"{file.name} may be a copy of {storage.shown(twin)}, whose rows would then count "
                "twice.\nIf it is, remove the old file. If not, give both folders in the source."
            )


def check_none_took_a_place(
    values: Mapping[str, Collection[Value]], held: Mapping[str, HeldFile], before: Partitioning
) -> None:
    """Raises if a new file has rows of a partition that has lost a file.

    The new file may be the lost one under another name. `values` has each new file's partitions.
    """
    newcomers = {v: path for path in values for v in values[path] if not before.has_expired(v)}
    siblings = [path for path in held if not newcomers.keys().isdisjoint(held[path].partitions)]
    if gone := sorted(_gone(siblings)):
        value = next(value for value in held[gone[0]].partitions if value in newcomers)
        raise DataError(
            f"{storage.shown(newcomers[value])} seems to take the place of "
            f"{storage.shown(gone[0])}, which is gone, so the partition "
            f"{quoted(texts_of([value], before.feature)[0])} might count twice.\n"
            "Add --replace to rebuild it from the files that it has now, or name it in --keep to "
            "add to its rows."
        )


def _values_of(paths: Iterable[str], held: Mapping[str, HeldFile]) -> set[Value]:
    return {value for path in paths if path in held for value in held[path].partitions}


def _gone(paths: Sequence[str]) -> set[str]:
    found = storage.for_each(storage.exists, paths)
    return {path for path, exists in zip(paths, found, strict=True) if not exists}
