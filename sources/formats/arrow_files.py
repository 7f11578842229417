"""Arrow's IPC files and streams, and the folders that Hugging Face's `save_to_disk` writes."""

import contextlib
import errno
import json
import os
from collections.abc import Collection, Iterator
from dataclasses import replace

import pyarrow as pa

from shardmill.records.files import storage
from shardmill.schemas.columns.arrow_tree import feature_names
from shardmill.schemas.errors import DataError
from shardmill.schemas.spec.sections import check_split_name
from shardmill.sources.format import Note, Piece, SourceFile, Workspace, whole
from shardmill.sources.formats import writer_metadata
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
        """The data files that `state.json` lists, in a folder that `save_to_disk` wrote.

        Other Arrow files there, such as the caches of `map`, would repeat the rows.
        """
        if _STATE not in names or "dataset_info.json" not in names:
            return None
        path = storage.join(folder, _STATE)
        try:
            state = json.loads(storage.read(path))
            return [storage.join(folder, entry["filename"]) for entry in state["_data_files"]]
        except (ValueError, LookupError, TypeError):
            raise DataError(
                f"{storage.shown(path)} doesn't list the folder's files. Save the dataset again."
            ) from None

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
            return feature_names(schema)

    def class_names(self, file: SourceFile) -> dict[str, list[str]]:
        with _opened(file) as (schema, _):
            return writer_metadata.class_names(schema)

    def open(self, file: SourceFile, workspace: Workspace) -> list[Piece]:
        size = storage.size(file.path)
        with _opened(file) as (schema, _):
            file = writer_metadata.with_metadata(file, schema)
        if not storage.read_range(file.path, max(0, size - 8), 8).endswith(
            (_FILE_MARK, _STREAM_END)
        ):
            text = "the stream has no end mark, so it may have been cut short"
            file = replace(file, notes=(*file.notes, Note(text, warning=True)))
        return [Piece(file, 0, 0, size)]

    def decode(self, piece: Piece, workspace: Workspace) -> Batches:
        with _opened(piece.file) as (schema, batches):
            kept = writer_metadata.data_columns(schema)
            for table in regrouped(
                (batch.select(kept) for batch in batches), workspace.piece_bytes
            ):
                yield whole(table.replace_schema_metadata()), []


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
