"""Folders in which each file is one row, and the folder that holds it is its label."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from string import digits
from typing import ClassVar

import numpy as np
import pyarrow as pa

from shardmill.records.files import storage
from shardmill.records.names import SPLIT_PREFIX
from shardmill.schemas.columns.tensor_columns import field_for
from shardmill.schemas.dtypes import STRING
from shardmill.schemas.errors import quoted
from shardmill.schemas.faults import Fault
from shardmill.schemas.features import Feature
from shardmill.schemas.spec.source import SoundOptions
from shardmill.sources import unpacking
from shardmill.sources.format import Chunk, Note, Piece, Place, SourceFile, Workspace
from shardmill.sources.formats.annotated_images import annotations_of
from shardmill.sources.media import GROUP_FILES, Loader, sample_rate_of, with_decoding_cost
from shardmill.sources.split_names import SPLIT_WORDS
from shardmill.sources.spooling import SpooledFormat, spool
from shardmill.sources.text.options import TextOptions
from shardmill.sources.text.table_head import looks_like_rows

LABEL = "label"
_GROUP_BYTES = 8 << 20


class ClassFolders(SpooledFormat):
    """A format in which each file is one row.

    `combine` groups the files, so that one SourceFile stands for many. Its `detail["members"]` has
    the relative path and the partition columns of each.
    """

    media: ClassVar[str]
    label = LABEL
    has_header = False
    opens_itself = True

    def arrange(self, files: Sequence[SourceFile]) -> Sequence[SourceFile]:
        """Keeps each file's folder as its label if the spec lists the class folders one by one.

        If it is unclear which folders are the classes, `detail["label_error"]` says so.
        """
        if archive := next((file for file in files if file.path.lower().endswith(".zip")), None):
            raise archive.error(f"in this format each file is one row. {unpacking.UNPACK}")
        is_flat = not any("/" in file.relative for file in files)
        if is_flat and len({os.path.dirname(file.path) for file in files}) > 1:
            files = [replace(file, relative="/".join(file.path.split("/")[-2:])) for file in files]
        if error := _label_error(files):
            return [replace(file, detail=file.detail | {"label_error": error}) for file in files]
        return files

    def combine(self, files: Sequence[SourceFile]) -> list[SourceFile]:
        groups: list[list[SourceFile]] = [[]]
        size = 0
        sizes = storage.sizes(file.path for file in files)
        for file in files:
            own = sizes.get(file.path, 0)  # A file that has gone is named when it is read.
            if len(groups[-1]) >= GROUP_FILES or size >= _GROUP_BYTES:
                groups.append([])
                size = 0
            groups[-1].append(file)
            size += own
        if self.media in files[0].partition or "path" in files[0].partition:
            raise files[0].error(
                f'its path names "{self.media}" or "path", which each row has already. '
                "Use another name in `pattern`."
            )
        labelled = any(_label(file.relative) and "annotated" not in file.detail for file in files)
        return [
            replace(
                group[0],
                partition={},
                notes=() if number else files[0].notes,
                detail={
                    "labelled": labelled,
                    "label_error": group[0].detail.get("label_error"),
                    "paths": {file.name: file.path for file in group},
                    "members": [[file.relative, file.partition] for file in group],
                },
            )
            for number, group in enumerate(groups)
        ]

    def loader(self, file: SourceFile) -> Loader:
        check = self.media not in file.needs.decoded
        return Loader(self.media, check, encoding=file.options.own(TextOptions).encoding)

    def column_names(self, file: SourceFile, scratch: str) -> list[str] | None:
        if "members" not in file.detail:
            return None
        keys = [key for _, partition in file.detail["members"] for key in partition]
        label = [LABEL] if file.detail["labelled"] else []
        return [self.media, *label, "path", *keys]

    def known_features(self, file: SourceFile) -> list[Feature]:
        is_grouped = "members" in file.detail
        return (
            [self.loader(file).feature(self.media), Feature("path", STRING)] if is_grouped else []
        )

    def open(self, file: SourceFile, workspace: Workspace) -> list[Piece]:
        if "members" not in file.detail:
            raise file.error(
                f"it can't be read along with files of other kinds. Set `format: {self.name}`."
            )
        if (error := file.detail["label_error"]) and LABEL not in file.needs.unused:
            raise file.error(error)
        return [Piece(file, 0, 0, 0)]

    def scan(self, piece: Piece, workspace: Workspace) -> Iterator[Piece]:
        table, faults = self._load(piece.file, self.loader(piece.file))
        good = np.delete(np.arange(len(table)), [fault.row for fault in faults])
        spooled = spool(
            piece, [(table.take(good) if faults else table, good)], faults, workspace.scratch
        )
        yield with_decoding_cost(spooled, workspace)

    def read(self, piece: Piece) -> Chunk:
        names, members = list(piece.file.detail["paths"]), piece.file.detail["members"]
        chunk = super().read(piece)
        cells = frozenset(key for _, partition in members for key in partition)
        return replace(chunk, cells=cells, locate=lambda row: Place("file", 0, None, names[row]))

    def _load(self, file: SourceFile, loader: Loader) -> tuple[pa.Table, list[Fault]]:
        relatives, partitions = zip(*file.detail["members"], strict=True)
        column, faults = loader.column(self.media, list(file.detail["paths"].values()))
        texts = {LABEL: [_label(path) for path in relatives]}
        texts = (texts if file.detail["labelled"] else {}) | {"path": list(relatives)}
        for key in dict.fromkeys(key for partition in partitions for key in partition):
            texts[key] = [partition.get(key) for partition in partitions]
        fields = [
            field_for(loader.feature(""), self.media),
            *((name, pa.large_string()) for name in texts),
        ]
        return pa.table([column, *texts.values()], schema=pa.schema(fields)), faults


def _label(relative: str) -> str | None:
    """A file's label: the innermost folder that is neither `Split-...` nor `key=value`."""
    folders = reversed(relative.split("/")[:-1])
    return next((f for f in folders if not f.startswith(SPLIT_PREFIX) and "=" not in f[1:]), None)


def _label_error(files: Sequence[SourceFile]) -> str | None:
    """The message if the outer folders, and not the innermost ones, seem to name the classes."""
    if LABEL in files[0].partition:
        return None
    folders = {tuple(file.relative.split("/")[:-1]) for file in files if _label(file.relative)}
    plain = {path for path in folders if _label(f"{path[-1]}/")}
    labels = {path[-1] for path in plain}
    outer = {name for path in plain for name in path[:-1] if _label(f"{name}/")} - SPLIT_WORDS
    inner = sorted(path for path in plain if any(path[:end] in plain for end in range(len(path))))
    if inner:
        doubt = f"the folder {quoted('/'.join(inner[0]))} lies in another class's, and is a class"
    elif len(labels) == 1 and len(outer) > 1 and len(plain) > 1:
        doubt = f"every label is {quoted(min(labels))}, the innermost folder's name"
    else:
        return None
    root = files[0].path.removesuffix(files[0].relative).split("/")[-2]
    levels = enumerate(map(set, zip(*plain, strict=False)))
    above = next((at for at, names in levels if len(names) > 1 and names - SPLIT_WORDS), 0)
    pattern = f"{{{LABEL}}}" + "/*" * (len(min(plain)) - above)
    if len(set(map(len, plain))) > 1:
        pattern = f".*/{re.escape(root)}/{'[^/]+/' * above}(?P<{LABEL}>[^/]+)/"
    return (
        f"{doubt}.\nTo take the outer folders as the classes, set `pattern: '{pattern}'` under "
        f"`source`; for the innermost, `pattern: '{{{LABEL}}}/*'`. For no label, add `drop: label`."
    )


class Images(ClassFolders):
    name, media = "images", "image"
    extensions = (".jpg", ".jpeg", ".png", ".gif", ".webp", ".bmp", ".tif", ".tiff", ".ppm", ".pgm")

    def arrange(self, files: Sequence[SourceFile]) -> Sequence[SourceFile]:
        """Pictures that have annotations, and no classes, need `format` and get no label."""
        labels = {_label(file.relative) or "" for file in files}
        classes = {label for label in labels if label.lower().rstrip(digits) not in SPLIT_WORDS}
        if len(classes) > 1 or LABEL in files[0].partition:
            return super().arrange(files)
        if not (annotations := annotations_of(files[0])):
            return super().arrange(files)
        if not files[0].options.format:
            raise files[0].error(f"{annotations}.\nFor the pictures alone, set `format: images`.")
        return [replace(file, detail=file.detail | {"annotated": True}) for file in files]


class Documents(ClassFolders):
    name, media = "documents", "text"
    options = TextOptions

    def recognises_layout(self, files: Sequence[SourceFile]) -> Note | None:
        are_nested = all(
            unpacking.plain_name(file.path).endswith(".txt")
            and "/" in file.relative
            and not file.partition
            for file in files
        )
        if are_nested and len(files) > len({os.path.dirname(f.path) for f in files}) > 1:
            if all(looks_like_rows(unpacking.first_bytes(file, 4096)) for file in files[:3]):
                raise files[0].error(
                    "its folders look like classes of documents, and its lines like rows.\n"
                    "Set `format: documents` for a row for each file, or else `format: csv` or "
                    "`format: jsonl`."
                )
            return Note("read as one document a file; `format` settles this", warning=True)
        return None


class Audio(ClassFolders):
    name, media = "audio", "audio"
    extensions = (".wav", ".flac", ".ogg", ".mp3")
    options = SoundOptions

    def combine(self, files: Sequence[SourceFile]) -> list[SourceFile]:
        given = files[0].options.sample_rate
        rate = given or sample_rate_of([file.path for file in files])
        notes = () if given or not rate else (Note(f"sampled at {rate} Hz"),)
        groups = [replace(f, detail=f.detail | {"rate": rate}) for f in super().combine(files)]
        return [replace(groups[0], notes=groups[0].notes + notes), *groups[1:]]

    def loader(self, file: SourceFile) -> Loader:
        options = file.options
        return Loader(
            self.media, True, file.detail["rate"], bool(options.sample_rate), options.channels
        )
