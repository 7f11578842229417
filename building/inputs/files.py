"""The files that a build reads, as they were when it began."""

import itertools
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from shardmill.building.incremental import append
from shardmill.building.incremental.previous_build import PreviousBuild
from shardmill.building.incremental.seen_files import SeenFiles
from shardmill.building.inputs import live_tables
from shardmill.building.inputs.file_splits import split_by_names
from shardmill.building.inputs.intake import Intake, take_in
from shardmill.building.inputs.request import BuildRequest
from shardmill.records.files import storage
from shardmill.schemas.errors import DataError, quoted
from shardmill.schemas.spec.file import SpecFile
from shardmill.schemas.spec.model import TRAIN, Declared, Spec
from shardmill.schemas.spec.operations import Join
from shardmill.schemas.spec.source import Files, Source
from shardmill.sources import listing
from shardmill.sources.format import Note, SourceFile
from shardmill.sources.memory.in_memory import memory_file
from shardmill.sources.stamps import Stamp, likely_bytes, stamps_at, stamps_of


@dataclass(frozen=True)
class Inputs:
    """The source's files, and those of each side table. An append has only the new ones.

    Attributes:
      stamps: The size and version of each file, by path.
      folder: What the files' names are relative to.
      intake: With a `partition`, why these are the files to read.
      gone: Without one, an old file that has left the folder of a new one.
      versions, side_versions: The versions of the queries and lake tables in `files` and `sides`.
    """

    files: list[SourceFile]
    sides: list[list[SourceFile]]
    stamps: dict[str, Stamp]
    notes: list[Note]
    folder: str
    intake: Intake | None = None
    gone: str | None = None
    versions: live_tables.Versions = field(default_factory=dict)
    side_versions: live_tables.Versions = field(default_factory=dict)

    def taking(self, intake: Intake, request: BuildRequest) -> "Inputs":
        """The inputs with the files of `intake`. Files already listed keep their stamps."""
        files = listing.combined(intake.files, request.spec_file)
        return replace(self, files=files, stamps=stamps_of(files) | self.stamps, intake=intake)

    @property
    def all_files(self) -> list[SourceFile]:
        """The source's files, and then those of each side table."""
        return list(itertools.chain(self.files, *self.sides))

    @property
    def listed(self) -> list[SourceFile]:
        """All files that workers must reach. Data from a program is not among them."""
        return [file for file in self.all_files if file.path]

    @property
    def has_queries(self) -> bool:
        return not all((self.versions | self.side_versions).values())

    def likely_bytes(self, file: SourceFile) -> float:
        return likely_bytes(file, self.stamps)

    def check_unchanged(self) -> None:
        for path, stamp in stamps_at(self.stamps).items():
            if stamp != self.stamps[path]:
                raise DataError(
                    f"{storage.shown(path)} changed during the build, so nothing was published.\n"
                    "Build again once it is complete."
                )


def list_inputs(request: BuildRequest, previous: PreviousBuild) -> Inputs:
    """Lists the files of the source and of each side table. An append lists only new ones."""
    spec_file = request.spec_file
    notes, intake, gone = _cautions(request, previous), None, list[str]()
    if request.data_splits:
        files, folder = memory_files(request.data_splits), request.folder
    else:
        files, more = listing.single_files(spec_file, request.sources, request.output)
        files, on_splits = split_by_names(files, spec_file, previous)
        notes += on_splits
        if live_tables.are_live(files, request):
            files, more = live_tables.unread(files, request, previous)
        elif spec_file.spec.partition:
            files = (intake := take_in(files, request, previous)).files
        elif previous.seen:
            is_kept = bool(request.appending.for_whole.kept)
            files = _new_files(files, previous.seen, is_kept=is_kept)
            gone = [] if is_kept else previous.seen.gone_beside(file.path for file in files)
        notes += [*more, *_notes_on_moved(previous.seen)]
        files, folder = listing.combined(files, spec_file), os.getcwd()
    sides = [
        listing.list_files(side_spec(spec_file, join, {}), {TRAIN: resolved}, request.output)[0]
        for join, resolved in zip(spec_file.spec.join, request.sides, strict=True)
    ]
    versions = map(live_tables.versions_of, (files, list(itertools.chain(*sides))))
    inputs = Inputs(files, sides, {}, notes, folder, intake, max(gone, default=None), *versions)
    return replace(inputs, stamps=stamps_of(inputs.listed))


def decoded_images(request: BuildRequest, previous: PreviousBuild) -> set[str]:
    """The images that a step will decode, which checks them."""
    chains = (chain for chain in request.chains if any(step.decodes for step in chain.steps))
    earlier = previous.fitted.description.images if previous.fitted else []
    return {*earlier, *(name for chain in chains for name in chain.sources)}


def side_spec(spec_file: SpecFile, join: Join, keys: Mapping[str, Declared]) -> SpecFile:
    """A spec that reads a join's side table, with its keys typed as the main table's are."""
    options = Files.model_construct(path=join.path, **join.given)
    source = Source.model_construct(path={TRAIN: options})
    return replace(
        spec_file,
        spec=Spec.model_construct(source=source, features={**join.features, **keys}),
        lines={},
    )


def _cautions(request: BuildRequest, previous: PreviousBuild) -> list[Note]:
    if previous.is_append and previous.current and not previous.keeps_rows:
        text = "if the source still has rows that were deleted, they are back"
        revives = previous.current.manifest.last_delete
        return [Note(f"{text}. Run `shardmill delete` again", warning=True)] if revives else []
    if previous.is_append and previous.current:
        return append.cautions(request.spec_file, request.code, previous.current)
    if previous.fitted and previous.fitted.maps and "map" not in request.spec_file.data:
        text = "the build in `fitted_from` had a `map`, which isn't carried over"
        return [Note(f"{text}. Repeat it, unless these rows have been through it", warning=True)]
    return []


def _new_files(files: list[SourceFile], seen: SeenFiles, *, is_kept: bool) -> list[SourceFile]:
    new, changed = seen.compare(files)
    if changed and not is_kept:
        raise DataError(
            f"{storage.shown(min(changed))} has changed since the dataset took it in, and --append "
            "can only add rows.\nRestore the file and put new rows in a new one. Or add "
            "--rebuild true to read all files again, or --keep true to pass over the change."
        )
    return [file for file in files if file.path in new]


def _notes_on_moved(seen: SeenFiles | None) -> list[Note]:
    if not seen or not seen.moved:
        return []
    path, former = map(storage.shown, next(iter(seen.moved.items())))
    text = f"{len(seen.moved):,} old file(s) have moved, such as {former} to {path}"
    return [Note(f"{text}; they aren't read again")]


def memory_files(splits: tuple[str, ...]) -> list[SourceFile]:
    return [
        memory_file(number, split, "data" if splits == (TRAIN,) else f"data of {quoted(split)}")
        for number, split in enumerate(splits)
    ]
