"""WebDataset shards: tar archives in which the files of one row share a name and lie together."""

import io
import itertools
import re
import sys
import tarfile
from collections.abc import Iterator
from typing import IO, Any

import numpy as np

from shardmill.records.files import storage
from shardmill.schemas.columns.sizes import group_by_size
from shardmill.schemas.errors import quoted
from shardmill.sources.format import MAX_RECORD_BYTES, Needs, Piece, SourceFile, Workspace
from shardmill.sources.formats.class_folders import Audio, Images
from shardmill.sources.formats.json_files import parse_value
from shardmill.sources.media import GROUP_FILES, Loader, with_decoding_cost
from shardmill.sources.parsed_rows import parsed_rows
from shardmill.sources.spooling import Batches, SpooledFormat
from shardmill.sources.unpacking import damaged, plain_name, unpacked

KEY = "__key__"
# A member's key, and its extension, which begins at the first dot of the file's own name.
_NAME = re.compile(r"((?:.*/)?[^./]+)\.([^/]+)")
_WHOLE_NUMBERS = (".cls", ".cls2", ".class", ".count", ".index", ".inx", ".id")
_TEXTS = (".txt", ".text", ".transcript")
# A row's key, and the content of each of its files by extension.
Sample = tuple[str, dict[str, bytes]]


class WebDataset(SpooledFormat):
    """WebDataset shards. One worker reads a whole shard, and many then decode its images."""

    name = "webdataset"
    extensions = (".tar", ".tgz")
    has_header = False
    traits = frozenset({"written_numbers"})
    unit = "sample"

    def recognises(self, start: bytes) -> bool:
        return start[257:265] in (tarfile.POSIX_MAGIC, tarfile.GNU_MAGIC)

    def open(self, file: SourceFile, workspace: Workspace) -> list[Piece]:
        with storage.open_read(file.path) as source:
            first = [] if file.options.format else list(itertools.islice(_samples(source, file), 2))
        if first and not _looks_like_webdataset(first):
            raise file.error(
                "this tar archive doesn't look like a WebDataset shard. Unpack it to read its "
                "files, or set `format: webdataset` for a row for each file's name."
            )
        return [Piece(file, 0, 0, storage.size(file.path))]

    def scan(self, piece: Piece, workspace: Workspace) -> Iterator[Piece]:
        pieces = super().scan(piece, workspace)
        return (
            with_decoding_cost(own, workspace) if own.file.needs.decoded else own for own in pieces
        )

    def decode(self, piece: Piece, workspace: Workspace) -> Batches:
        file = piece.file
        most = GROUP_FILES if file.needs.decoded else None
        with storage.open_read(file.path) as source:
            samples = _samples(source, file)
            for batch in group_by_size(samples, _sample_bytes, workspace.piece_bytes, most):
                yield parsed_rows(
                    batch, lambda own: _row(own, file.needs), "replace the file", file.needs
                )


def _looks_like_webdataset(first: list[Sample]) -> bool:
    """Whether an archive's first samples look like a WebDataset's.

    They do if all their files are images or sounds, or if a sample has several files and some
    extension is a usual one.
    """
    kinds = {plain_name(f"x.{extension}")[1:] for _, files in first for extension in files}
    media = (*Images.extensions, *Audio.extensions)
    is_usual = any(kind in (*media, *_WHOLE_NUMBERS, *_TEXTS, ".json", ".npy") for kind in kinds)
    return kinds <= set(media) or (is_usual and any(len(files) > 1 for _, files in first))


def _sample_bytes(sample: Sample) -> int:
    return 64 + sum(map(len, sample[1].values()))


def _samples(source: IO[bytes], file: SourceFile) -> Iterator[Sample]:
    """Groups consecutive files by key. A key that comes again starts another sample.

    Raises if a sample has an extension twice, or if a key comes again with only other extensions,
    since the files of one sample then lie apart.
    """
    seen: dict[str, tuple[str, ...]] = {}
    for key, members in itertools.groupby(_members(source, file), lambda member: member[0]):
        files: dict[str, bytes] = {}
        for _, extension, content in members:
            if extension in files:
                name = quoted(f"{key}.{extension}")
                raise file.error(f"it has {name} twice in a row. Give each row a name of its own.")
            files[extension] = content
        if key in seen and files.keys().isdisjoint(seen[key]):
            raise file.error(
                f"the files named {quoted(key)} lie apart, so each part would be a row. "
                "Pack a row's files one after the other, as `tar --sort=name` does."
            )
        seen[key] = tuple(map(sys.intern, files))
        yield key, files


def _members(source: IO[bytes], file: SourceFile) -> Iterator[tuple[str, str, bytes]]:
    """Each file's key, extension and content. A file without an extension is in no sample."""
    try:
        with tarfile.open(fileobj=source, mode="r:") as archive:
            for member in archive:
                name = member.name.removeprefix("./")
                parts = None if _is_litter(name) else _NAME.fullmatch(name)
                if parts is None or (content := archive.extractfile(member)) is None:
                    continue
                if member.size > MAX_RECORD_BYTES:
                    raise file.error(
                        f"{quoted(name)} is over {MAX_RECORD_BYTES >> 20} MiB, which is too much "
                        "for a row. Pack the shard without it."
                    )
                yield parts[1], parts[2].lower(), content.read()
            # `tarfile` takes a damaged or missing header for the end.
            source.seek(archive.offset)
            if source.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                raise tarfile.ReadError(f"no file begins at byte {archive.offset:,}")
    except (tarfile.TarError, KeyError) as error:  # A KeyError is for a link that leads nowhere.
        raise damaged(file, error) from None


def _is_litter(name: str) -> bool:
    """Whether a member is a hidden or metadata file, which belongs to no sample.

    `unpacking.is_hidden` is too wide: a key may begin with one underscore, as YouTube's ids do.
    """
    top, own = name.partition("/")[0], name.rpartition("/")[2]
    return own.startswith(".") or top == "__MACOSX" or bool(re.fullmatch("__.*__", top))


def _row(sample: Sample, needs: Needs) -> dict[str, Any]:
    key, files = sample
    row: dict[str, Any] = {KEY: key}
    for name, content in files.items():
        try:
            is_checked = name not in needs.decoded
            row[name] = None if name in needs.unused else _value(f".{name}", content, is_checked)
        except (ValueError, EOFError) as error:
            raise ValueError(f"{quoted(f'{key}.{name}')} can't be read: {error}") from None
    return row


def _value(extension: str, content: bytes, is_checked: bool) -> Any:
    """Decodes a file by its extension, as the `webdataset` library does.

    Unlike there, images stay encoded and pickles stay bytes.
    """
    if extension.endswith(".gz"):
        content, extension = unpacked(content), extension.removesuffix(".gz")
    if extension.endswith(Images.extensions):
        return Loader("image", is_checked).value(content)
    if extension.endswith(_WHOLE_NUMBERS):
        return int(content)
    if extension.endswith(_TEXTS):
        return content.decode()
    if extension.endswith((".json", ".jsn")):
        return parse_value(content)
    return np.lib.format.read_array(io.BytesIO(content)) if extension.endswith(".npy") else content
