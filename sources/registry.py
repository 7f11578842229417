"""The source formats, and how a file's format is chosen."""

import contextlib
import os
import pkgutil
import re
import tempfile
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

import pyarrow as pa

from shardmill.records.files import storage
from shardmill.schemas.errors import ShardmillError
from shardmill.sources import unpacking
from shardmill.sources.format import Chunk, Format, Piece, SourceFile, Workspace
from shardmill.sources.text.encodings import wide_encoding

_CLASSES = (
    "formats.csv_files:Csv",
    "formats.csv_files:Tsv",
    "formats.json_files:JsonLines",
    "formats.json_files:Json",
    "formats.parquet_files:Parquet",
    "formats.arrow_files:Arrow",
    "formats.avro_files:Avro",
    "formats.webdataset_files:WebDataset",
    "formats.coco_files:Coco",
    "formats.numpy_files:Npy",
    "formats.numpy_files:Npz",
    "formats.checkpoint_files:Checkpoint",
    "formats.tfrecord_files:TFRecord",
    "formats.xlsx_files:Xlsx",
    "formats.line_files:Lines",
    "formats.line_files:AlignedLines",
    "formats.class_folders:Documents",
    "formats.class_folders:Images",
    "formats.class_folders:Audio",
    "formats.dataset_files:StoredDataset",
    "tables.delta:Delta",
    "tables.iceberg:Iceberg",
    "tables.sql:Query",
    "formats.user_function:UserFunction",
    "memory.in_memory:InMemory",
)
FORMATS: dict[str, Format] = {
    kind.name: kind() for kind in (pkgutil.resolve_name(f"{__package__}.{n}") for n in _CLASSES)
}
# What stands for the format of a file until its content has been seen.
_UNKNOWN = Format()
_SHARD_NUMBER = re.compile(r"-\d+-of-\d+$")
_START_BYTES = 4096


def format_of(file: SourceFile) -> Format:
    return FORMATS.get(file.format, _UNKNOWN)


def by_extension(path: str) -> str | None:
    stem, extension = os.path.splitext(os.path.basename(path).lower())
    if extension in unpacking.EXTENSIONS:
        extension = os.path.splitext(stem)[1]
    extension = _SHARD_NUMBER.sub("", extension)
    return next((name for name, f in FORMATS.items() if extension in f.extensions), None)


def by_folder(folder: str) -> str | None:
    """The format in which a folder is one source, if there is one."""
    return next((name for name, f in FORMATS.items() if f.owns_folder(folder)), None)


def file_for(path: str) -> str | None:
    return next(filter(None, (format_.file_for(path) for format_ in FORMATS.values())), None)


def files_in(folder: str, names: Collection[str]) -> list[str] | None:
    return next(filter(None, (f.files_in(folder, names) for f in FORMATS.values())), None)


def arrange(files: Sequence[SourceFile]) -> Sequence[SourceFile]:
    """Settles what depends on all of a split's files, such as whether they are class folders."""
    for name, candidate in FORMATS.items():
        if not any(file.format for file in files) and (note := candidate.recognises_layout(files)):
            files = [replace(file, format=name, notes=(note,)) for file in files]
    return _only_format(files).arrange(files)


def combine(files: Sequence[SourceFile]) -> list[SourceFile]:
    return _only_format(files).combine(files)


def _only_format(files: Sequence[SourceFile]) -> Format:
    """The format that all the files have, or the base `Format` if they differ."""
    return format_of(files[0]) if len({file.format for file in files}) == 1 else _UNKNOWN


def column_names(file: SourceFile) -> Collection[str] | None:
    """The names of a file's features, or None if only reading the file can tell.

    A damaged file also gives None, so that the error is reported when the file is read.
    """
    with contextlib.suppress(ShardmillError, OSError), tempfile.TemporaryDirectory() as scratch:
        if not format_of(file).opens_itself:
            start = unpacking.first_bytes(file, _START_BYTES)
            file = replace(file, format=_format_name(file, start))
            if unpacking.codec_of(start) and not format_of(file).is_zip:
                return None
        names = format_of(file).column_names(file, scratch)
        return None if names is None else [*names, *file.partition]
    return None


def open_file(file: SourceFile, workspace: Workspace) -> Iterator[Piece]:
    """Unpacks a file if need be, settles its format and cuts it into its first pieces."""
    with _readable(file):
        if (format_ := format_of(file)).opens_itself:
            yield from format_.open(file, workspace)
            return
        if not storage.size(file.path) and not format_.may_be_empty:
            raise file.error("the file is empty. Export it again, or remove it.")
        keep_zip = FORMATS[file.format or _format_name(file)].is_zip
        plains = unpacking.spool_unpacked(
            file, workspace.scratch, keep_zip=keep_zip, is_known=by_extension
        )
        for plain in plains:
            name = _format_name(plain)
            yield from FORMATS[name].open(replace(plain, format=name), workspace)


def read_piece(piece: Piece) -> Chunk:
    """A piece's rows, with the columns that its folders give them."""
    with _readable(piece.file):
        chunk = format_of(piece.file).read(piece)
    chunk = chunk if piece.limit is None else chunk.first(piece.limit)
    for key, value in piece.file.partition.items():
        cell = pa.scalar(value, pa.large_string())
        if not any(key in table.column_names for table, _ in chunk.tables):
            chunk.tables = [
                (t.append_column(key, pa.repeat(cell, len(r))), r) for t, r in chunk.tables
            ]
            chunk.cells |= {key}
    return chunk


def _format_name(file: SourceFile, start: bytes | None = None) -> str:
    """The name of a file's format: from the spec, or else its first bytes, or else its name."""
    if file.options.format:
        return str(file.options.format)
    start = start or storage.read_range(file.path, 0, _START_BYTES)
    if certain := next((name for name, f in FORMATS.items() if f.recognises(start)), None):
        return certain
    if start.startswith(b"\xd0\xcf\x11\xe0"):
        raise file.error("this is an .xls or a locked workbook. Save it as .xlsx or CSV.")
    if named := by_extension(file.name):
        return named
    text = start.decode(wide_encoding(start) or "utf-8", "ignore").lstrip("\ufeff \t\r\n")
    return "json" if re.match(r'\[\s*\{|\{\s*["}]', text) else "csv"


@contextlib.contextmanager
def _readable(file: SourceFile) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.filename != file.path:
            raise
        raise file.error(f"it can't be read: {error.strerror}.") from None
