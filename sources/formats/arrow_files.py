"""Arrow's IPC files and streams, and the folders that Hugging Face's `save_to_disk` writes."""

import contextlib
import errno
import json
import os
from collections.abc import Collection, Iterator
from typing import Any

import pyarrow as pa

from shardmill.records.files import storage
from shardmill.schemas.columns.arrow_tree import feature_names
from shardmill.schemas.errors import DataError
from shardmill.schemas.spec.sections import check_split_name
from shardmill.sources.format import Piece, SourceFile, Workspace, whole
from shardmill.sources.formats import writer_metadata
from shardmill.sources.formats.writer_metadata import PandasIndex
from shardmill.sources.spooling import Batches, SpooledFormat, regrouped

_FILE_MARK, _STREAM_MARK = b"ARROW1", b"\xff" * 4
_STREAM_END = _STREAM_MARK + bytes(4)
_STATE, _SPLITS = "state.json", "dataset_dict.json"


class Arrow(SpooledFormat):
    """Arrow IPC files and streams. One worker reads a whole file, a record batch at a time."""

    name = "arrow"
    extensions = (".arrow", ".arrows", ".feather", ".ipc")

    def recognises(self, start: bytes) -> bool:
        return start.startswith((_FILE_MARK + b"\0\0", _STREAM_MARK)) and 0 in start[:8]

    def files_in(self, folder: str, names: Collection[str]) -> list[str] | None:
        """The data files of a folder that `save_to_disk` wrote, as its JSON files list them.

        Other files there are the caches of `map`, or the splits and shards of an earlier save.
        """
        if _SPLITS in names:
            splits = [storage.join(folder, name) for name in _listed_in(folder, _SPLITS, "splits")]
            return [path for split in splits for path in _data_files(split)]
        return _data_files(folder) if _STATE in names and "dataset_info.json" in names else None

    def divide(self, file: SourceFile, split: str | None) -> list[SourceFile]:
        """Gives a file of a saved DatasetDict the split that its folder is named for."""
        above, name = os.path.split(os.path.dirname(file.path))
        if split is None and "/" in file.relative and storage.is_file(storage.join(above, _SPLITS)):
            try:
                split = check_split_name(name)
            except ValueError as error:
                raise file.error(str(error)) from None
        return super().divide(file, split)

    def column_names(self, file: SourceFile, scratch: str) -> list[str]:
        with _opened(file) as (schema, _):
            return feature_names(PandasIndex.of(schema, None).schema(schema))

    def class_names(self, file: SourceFile) -> dict[str, list[str]]:
        with _opened(file) as (schema, _):
            return writer_metadata.class_names(schema)

    def open(self, file: SourceFile, workspace: Workspace) -> list[Piece]:
        size = storage.size(file.path)
        with _opened(file) as (schema, _):
            file = writer_metadata.with_metadata(file, schema, _index_of(file))
        if not storage.read_range(file.path, max(0, size - 8), 8).endswith(
            (_FILE_MARK, _STREAM_END)
        ):
            raise file.error(
                "the stream has no end mark, so it may be cut short or still be written.\n"
                "Copy it again, or close its writer. If you know it to be whole, save what "
                "`pyarrow.ipc.open_stream(PATH).read_all()` gives as Parquet, and build from that."
            )
        return [Piece(file, 0, 0, size)]

    def decode(self, piece: Piece, workspace: Workspace) -> Batches:
        index = _index_of(piece.file)
        with _opened(piece.file) as (_, batches):
            for table in regrouped(index.applied(batches, 0), workspace.piece_bytes):
                yield whole(table.replace_schema_metadata()), []


def _index_of(file: SourceFile) -> PandasIndex:
    """A file doesn't say how many rows it has, so they are counted if its index needs that."""
    with _opened(file) as (schema, batches):
        index = PandasIndex.of(schema, None)
        return PandasIndex.of(schema, sum(map(len, batches))) if index.ranged else index


def _data_files(folder: str) -> list[str]:
    entries = _listed_in(folder, _STATE, "_data_files")
    return [storage.join(folder, entry["filename"]) for entry in entries]


def _listed_in(folder: str, name: str, key: str) -> list[Any]:
    path = storage.join(folder, name)
    try:
        return list(json.loads(storage.read(path))[key])
    except (FileNotFoundError, ValueError, LookupError, TypeError):
        raise DataError(
            f"{storage.shown(path)} doesn't list the folder's files. Save the dataset again."
        ) from None


@contextlib.contextmanager
def _opened(file: SourceFile) -> Iterator[tuple[pa.Schema, Iterator[pa.RecordBatch]]]:
    options = pa.ipc.IpcReadOptions(use_threads=False)
    is_file = storage.read_range(file.path, 0, len(_FILE_MARK)) == _FILE_MARK
    with storage.open_read(file.path) as source, readable(file, "Arrow"):
        if is_file:
            reader = pa.ipc.open_file(source, options=options)
            yield reader.schema, map(reader.get_batch, range(reader.num_record_batches))
        else:
            reader = pa.ipc.open_stream(source, options=options)
            yield reader.schema, reader


@contextlib.contextmanager
def readable(file: SourceFile, kind: str) -> Iterator[None]:
    """Turns Arrow's errors into ones that name the file."""
    try:
        yield
    except (pa.ArrowException, OSError) as error:
        if isinstance(error, OSError) and error.errno and error.errno != errno.EINVAL:
            raise
        reason = str(error).split("\n")[0].rstrip(". ")
        raise file.error(f"this {kind} file can't be read: {reason}. Write it again.") from None
