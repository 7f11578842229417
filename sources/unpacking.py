"""Recognises compressed files by their content, and spools them unpacked.

A compressed stream has one reader. Unpacked once, it can be cut into pieces like any other file.
"""

import bz2
import contextlib
import errno
import gzip
import io
import lzma
import posixpath
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import IO, Any

import pyarrow as pa

from shardmill.records.files import storage
from shardmill.records.shards.framing import is_frame
from shardmill.schemas.errors import listed, quoted
from shardmill.schemas.ordering import natural_order
from shardmill.sources.format import MAX_RECORD_BYTES, Note, SourceFile
from shardmill.sources.path_patterns import partition_of
from shardmill.sources.split_names import marks_of, patterns_of
from shardmill.sources.text.table_head import looks_like_rows
from shardmill.sources.tool_marks import managed_among

EXTENSIONS = (".gz", ".gzip", ".bz2", ".zst", ".zstd", ".xz", ".zip", ".zlib", ".zz")
# Past this many bytes, a file may not have grown to more than MAX_RATIO times its packed size.
FREE_BYTES = 1 << 30
MAX_RATIO = 500
DAMAGE = (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, pa.ArrowException)
# What often lies beside data without being data.
COMPANIONS = re.compile(
    r"(readme|licen[cs]e|notice)(\.\w+)?|(dataset_(infos?|dict)|features)\.json|.*\.(md|ya?ml|py|pbtxt|crc)",
    re.IGNORECASE,
)
UNPACK = "Unpack the archive, and give its folder as the `path`."
# Folders that tools leave beside data, with files like it.
_WORK_FOLDERS = ("_temporary", "_tmp", "_temp", "_staging", "_scratch", "__macosx", "__pycache__")
_READ_BYTES = 1 << 20


class _Zlib(io.RawIOBase):
    """Inflates a zlib stream, such as TFRecordWriter's ZLIB option writes, as a readable file."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._inflater = zlib.decompressobj()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = b""
        while not data and not self._inflater.eof:
            packed = self._inflater.unconsumed_tail or self._file.read(1 << 16)
            data = self._inflater.decompress(packed, len(buffer))
            if not packed and not data:
                raise EOFError("the stream ends early")
        buffer[: len(data)] = data
        return len(data)


CODECS: dict[str, Callable[[IO[bytes]], Any]] = {
    "gzip": lambda file: gzip.GzipFile(fileobj=file),
    "bzip2": bz2.BZ2File,
    "xz": lzma.LZMAFile,
    "zstd": lambda file: pa.CompressedInputStream(file, "zstd"),
    "zlib": lambda file: io.BufferedReader(_Zlib(file)),
}


def codec_of(start: bytes) -> str | None:
    """A file's compression, told from its first 4 KiB."""
    if is_frame(start):
        return None
    if start[:3] == b"BZh" and start[4:10] in (b"1AY&SY", b"\x17rE8P\x90"):
        return "bzip2"
    if start[:1] == b"\x78" or start[:1] == b"\x48":
        try:
            return "zlib" if is_frame(zlib.decompressobj().decompress(start, 12)) else None
        except zlib.error:
            return None
    magics = {
        b"\x1f\x8b": "gzip",
        b"\xfd7zXZ\0": "xz",
        b"\x28\xb5\x2f\xfd": "zstd",
        b"PK\3\4": "zip",
    }
    return next((name for magic, name in magics.items() if start.startswith(magic)), None)


def spool_unpacked(
    file: SourceFile, scratch: str, *, keep_zip: bool, is_known: Callable[[str], Any] = bool
) -> Iterator[SourceFile]:
    """The file itself if it is plain; else a plain copy, or one for each member of an archive.

    Where `is_known` holds for some members' names, the other members are passed over.
    """
    codec = codec_of(storage.read_range(file.path, 0, 4096))
    if codec is None or (codec == "zip" and keep_zip):
        yield file
        return
    with storage.open_read(file.path) as packed:
        if codec != "zip":
            yield replace(file, path=spool_stream(CODECS[codec](packed), file, scratch))
            return
        with unzipping(file):
            archive = zipfile.ZipFile(packed)
            names, notes = _data_members(archive, file, is_known)
            if not names:
                raise file.error("the archive holds no data file.")
            total = sum(archive.getinfo(name).file_size for name in names)
            check_growth(file, total, storage.size(file.path))
            for number, name in enumerate(names):
                member = replace(file, order=(*file.order[:1], number), name=f"{file.name}/{name}")
                stream = archive.open(name)
                if inner := CODECS.get(codec_of(archive.open(name).read(4096)) or ""):
                    stream = inner(stream)
                told = member.notes + (() if number else notes)
                yield replace(member, path=spool_stream(stream, member, scratch), notes=told)


def unpacked(content: bytes) -> bytes:
    """A small file's content, with any compression but zip's undone.

    Raises ValueError if it is damaged, or unpacks to more than a row may hold.
    """
    if (codec := CODECS.get(codec_of(content[:4096]) or "")) is None:
        return content
    plain = io.BytesIO()
    try:
        stream = codec(io.BytesIO(content))
        while plain.write(stream.read(_READ_BYTES)):
            if plain.tell() > MAX_RECORD_BYTES:
                raise ValueError(f"it unpacks to over {MAX_RECORD_BYTES >> 20} MiB")
    except DAMAGE as error:
        raise ValueError(f"it is cut short or damaged ({error})") from None
    return plain.getvalue()


def plain_name(name: str) -> str:
    """A file's name in lower case, without the extension of its compression."""
    stem, extension = posixpath.splitext(name.lower())
    return stem if extension in EXTENSIONS else name.lower()


def first_bytes(file: SourceFile, count: int) -> bytes:
    """The start of a file's content, with any compression but zip's undone."""
    codec = CODECS.get(codec_of(storage.read_range(file.path, 0, 4096)) or "")
    if codec is None:
        return storage.read_range(file.path, 0, count)
    with storage.open_read(file.path) as packed:
        try:
            return bytes(codec(packed).read(count))
        except DAMAGE as error:
            raise damaged(file, error) from None


@contextlib.contextmanager
def unzipping(file: SourceFile) -> Iterator[None]:
    """Turns the errors that `zipfile` raises into DataErrors that name the file."""
    try:
        yield
    except (*DAMAGE, RuntimeError, UnicodeDecodeError) as error:
        # A damaged offset makes a seek fail; other failures of the system are not the file's.
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
            raise
        raise file.error(f"the archive can't be read: {error}. Unpack it first.") from None


def spool_stream(stream: IO[bytes], file: SourceFile, scratch: str) -> str:
    """Spools what `stream` unpacks from `file`, and returns the copy's path."""
    path, packed = storage.unique(scratch, "unpacked"), storage.size(file.path)
    with storage.create(path) as copy:
        while True:
            try:
                data = stream.read(_READ_BYTES)
            except DAMAGE as error:
                raise damaged(file, error) from None
            if not data:
                return path
            copy.write(data)
            check_growth(file, copy.tell(), packed)


def check_growth(file: SourceFile, unpacked_bytes: int, packed_bytes: int) -> None:
    if unpacked_bytes > max(FREE_BYTES, MAX_RATIO * packed_bytes):
        raise file.error(
            f"it unpacks to over {MAX_RATIO} times its size. "
            "If that is intended, unpack it yourself and build from the result."
        )


def damaged(file: SourceFile, error: Exception) -> Exception:
    return file.error(f"it is cut short or damaged: {str(error).rstrip('.')}. Copy it again.")


def is_hidden(name: str) -> bool:
    """Whether a file or folder is one that systems leave beside tables: .DS_Store, _SUCCESS."""
    if name == "_annotations.coco.json":  # As Roboflow names it.
        return False
    return is_litter(name) or (name.startswith("_") and "=" not in name)


def is_litter(name: str) -> bool:
    """Whether a name is hidden even among pictures, whose own names may begin with `_`."""
    is_known = name.lower() in ("thumbs.db", "desktop.ini", *_WORK_FOLDERS)
    return is_known or name.endswith(("_$folder$", "~")) or name.startswith((".", "~$"))


def _data_members(
    archive: zipfile.ZipFile, file: SourceFile, is_known: Callable[[str], Any]
) -> tuple[list[str], tuple[Note, ...]]:
    """The members to read, with `part-2` before `part-10`; and a note on the others.

    Raises if their paths say more than is read, or if one of the others looks like a table too.
    """
    names = sorted(filter(_is_data, archive.namelist()), key=natural_order)
    likely = [name for name in names if not COMPANIONS.fullmatch(posixpath.basename(name))]
    chosen = list(filter(is_known, likely)) or likely
    if content := managed_among(archive.namelist()) or _layout(chosen, archive, file, is_known):
        raise file.error(f"it holds {content}. {UNPACK}")
    for name in sorted(set(likely) - set(chosen)):
        start = archive.open(name).read(4096)
        if b"\0" not in start and looks_like_rows(start):
            raise file.error(
                f"its {quoted(name)} may hold rows too, beside {quoted(chosen[0])}. "
                "Unpack the archive, and name the files to read in `path`."
            )
    if file.refuses_splits and (splits := patterns_of(marks_of(chosen))):
        raise file.error(
            f"it holds files for the splits {listed(splits)}. {UNPACK} "
            "To merge them, list it under `path: {train: ...}`."
        )
    others = sorted(set(names) - set(chosen))
    text = f"passed over the archive's {listed(others, 5)}; unpack it to choose its files"
    return chosen, (Note(text, warning=len(chosen) < len(likely)),) if others else ()


def _layout(
    members: list[str], archive: zipfile.ZipFile, file: SourceFile, is_known: Callable[[str], Any]
) -> str | None:
    """What an archive holds, if only a folder of the same files can be read as that."""
    folders = {posixpath.dirname(member) for member in members}
    if keys := {key for folder in folders for key in partition_of(folder.split("/"))}:
        return f"folders that give the column {quoted(min(keys))}"
    if file.options.format:
        return None
    if media := {"images", "audio"}.intersection(map(is_known, members)):
        return f"{min(media)}, with a row for each file"
    are_texts = len(folders) > 1 and all(plain_name(name).endswith(".txt") for name in members)
    if are_texts and not looks_like_rows(archive.open(members[0]).read(4096)):
        return "folders of documents, with a row for each file"
    return None


def _is_data(member: str) -> bool:
    parts = posixpath.normpath(member).split("/")
    return not member.endswith("/") and not any(map(is_hidden, parts))
