"""Gives a source's files the splits that their names say, as `train.csv` and `test.csv` do."""

import json
from collections.abc import Collection, Sequence
from dataclasses import replace

from shardmill.building.incremental.previous_build import PreviousBuild
from shardmill.building.inputs.live_tables import recorded, versions_of
from shardmill.schemas.errors import UsageError, listed, quoted
from shardmill.schemas.spec.file import SpecFile
from shardmill.schemas.spec.model import TRAIN
from shardmill.sources import split_names
from shardmill.sources.format import Note, SourceFile
from shardmill.sources.registry import format_of
from shardmill.sources.split_names import Mark


def split_by_names(
    files: list[SourceFile], spec_file: SpecFile, previous: PreviousBuild
) -> tuple[list[SourceFile], list[Note]]:
    """The files in their splits, `train` first. Raises if only some of the names say a split."""
    if _has_splits(spec_file) or any(file.split != TRAIN or not file.path for file in files):
        return files, []
    splits = spec_file.spec.splits
    made = set(splits.names if splits else ()) - {TRAIN}
    stored = previous.current.manifest.splits if previous.is_append and previous.current else {}
    pools_test = splits and (not splits.names or "test" in made)
    if not pools_test and list(stored) != [TRAIN]:  # An archive's members aren't listed yet.
        files = [f if format_of(f).opens_itself else replace(f, refuses_splits=True) for f in files]
    marks = _marks(files, stored)
    names = list(dict.fromkeys(mark.split for mark in marks if mark))
    if set(names) <= {TRAIN} or any(map(_is_a_column, files, marks)):
        return files, []
    pooled = [n for n in names if splits and (n in (TRAIN, *made) or not splits.names)]
    pooling = Note(f"the files for {listed(pooled)} are pooled, and `splits` divides them")
    if pooled == names:
        return files, [pooling]
    if previous.keeps_rows and stored and _were_merged(files, marks, previous):
        text = (
            f'the files for {listed(names)} are all read as "{TRAIN}", as those that the dataset '
            "holds were. To keep them apart, build once without --append"
        )
        return files, [Note(text, warning=True)]
    marks = [m._replace(split=TRAIN) if m and m.split in pooled else m for m in marks]
    if None in marks and not stored:
        raise _unmarked(files, marks, spec_file)
    divided = [_in_split(file, mark) for file, mark in zip(files, marks, strict=True)]
    divided.sort(key=lambda file: (file.split != TRAIN, file.split))
    notes = [Note(f"the files' names give the splits {listed(names)}")]
    return divided, [*notes, pooling] if made.intersection(names) else notes


def _has_splits(spec_file: SpecFile) -> bool:
    """Whether the spec itself says which split each path is for."""
    source = spec_file.data["source"]
    return isinstance(source, dict) and (
        isinstance(source.get("path"), dict) or "aligned" in source
    )


def _marks(files: Sequence[SourceFile], stored: Collection[str]) -> list[Mark | None]:
    """Each file's mark. In an append, a lone file may name one of the `stored` splits."""
    are_rows = all(format_of(file).media for file in files)
    return split_names.marks_of([file.path for file in files], are_rows=are_rows) or [
        split_names.mark_among(file.path, file.relative, stored, is_row=are_rows) for file in files
    ]


def _is_a_column(file: SourceFile, mark: Mark | None) -> bool:
    """Whether the spec's `pattern` takes the split's name as a feature's value."""
    return bool(mark and file.options.pattern and mark.word in file.partition.values())


def _were_merged(
    files: list[SourceFile], marks: list[Mark | None], previous: PreviousBuild
) -> bool:
    """Whether an append's dataset holds the files of several splits as `train`.

    Raises if it holds only a `test.csv` or the like so, since `train` would now get both kinds.
    """
    assert previous.current is not None and previous.seen is not None
    lacking = {mark.split for mark in marks if mark} - previous.current.manifest.splits.keys()
    if not lacking:
        return False
    if tables := recorded(previous, versions_of(files)):
        new = {file.path for file in files if file.detail["name"] not in tables}
    else:
        new = previous.seen.compare(files).new
    old = {mark.split for f, mark in zip(files, marks, strict=True) if mark and f.path not in new}
    if old & lacking and len(old) == 1:
        raise UsageError(
            f'The dataset holds the files for {listed(old)} as "{TRAIN}", and now there are files '
            "for another split.\nBuild again without --append, or list them all under "
            "`path: {train: ...}` to merge them."
        )
    return bool(old & lacking)


def _in_split(file: SourceFile, mark: Mark | None) -> SourceFile:
    """The file in its split, whose name mustn't become a class or a part of an array's name."""
    if mark is None:
        return file
    *folders, name = file.relative.split("/")
    if format_of(file).media and folders[-1:] == [mark.parts[-1]]:
        folders.pop()
    elif file.format == "npy" and name == mark.parts[-1]:
        name = mark.rest
    return replace(file, split=mark.split, relative="/".join([*folders, name]))


def _unmarked(files: list[SourceFile], marks: list[Mark | None], spec_file: SpecFile) -> UsageError:
    def written(paths: list[str]) -> str:
        own = [path.removeprefix(f"{spec_file.folder}/") for path in paths]
        return json.dumps(own[0] if len(own) == 1 else own, ensure_ascii=False)

    splits = split_names.patterns_of(marks)
    entries = ", ".join(f"{name}: {written(paths)}" for name, paths in splits.items())
    stray = files[marks.index(None)].name
    return spec_file.error(
        ("source",),
        f"it has files for the splits {listed(splits)}, and {quoted(stray, len(stray))} "
        f"is for none of them.\nSay which files each split has, as in `path: {{{entries}}}`. To "
        "merge them all, list them under `path: {train: ...}`.",
    )
