"""Parquet, read by row groups, in slices that are small however large a group is."""

import contextlib
import functools
import io
from collections.abc import Iterator
from typing import IO, ClassVar

import pyarrow as pa
import pyarrow.parquet as pq

from shardmill.records.files import storage
from shardmill.records.files.payloads import Spilled, read_payloads
from shardmill.schemas.columns.arrow_tree import feature_names
from shardmill.sources.format import Piece, SourceFile, Workspace, whole
from shardmill.sources.formats import writer_metadata
from shardmill.sources.formats.arrow_files import readable
from shardmill.sources.formats.parquet_int96 import Int96Columns, Opener
from shardmill.sources.formats.writer_metadata import PandasIndex
from shardmill.sources.spooling import Batches, SpooledFormat, regrouped

_PROBE_ROWS = 4
_MAX_SLICE_ROWS = 8192
_REQUEST_BYTES = 8 << 20
# Old writers recorded a column's size without a page's header, so Arrow reads a little further.
_PADDING_BYTES = 100


class Parquet(SpooledFormat):
    name = "parquet"
    extensions: ClassVar[tuple[str, ...]] = (".parquet", ".parq", ".pq")
    expansion = 10

    def recognises(self, start: bytes) -> bool:
        return start.startswith(b"PAR1\x15")

    def column_names(self, file: SourceFile, scratch: str) -> list[str]:
        schema = _schema(file)
        return feature_names(self._index(file, schema).schema(schema))

    def class_names(self, file: SourceFile) -> dict[str, list[str]]:
        return writer_metadata.class_names(_schema(file)) if "classes" in file.detail else {}

    def open(self, file: SourceFile, workspace: Workspace) -> list[Piece]:
        schema, metadata = _schema(file), _footer(file.path)
        file = writer_metadata.with_metadata(file, schema, self._index(file, schema))
        pieces, first, size = [], 0, 0
        for group in range(metadata.num_row_groups):
            size += metadata.row_group(group).total_byte_size
            if size >= workspace.piece_bytes or group == metadata.num_row_groups - 1:
                pieces.append(Piece(file, first, group + 1, size))
                first, size = group + 1, 0
        return pieces

    def decode(self, piece: Piece, workspace: Workspace) -> Batches:
        groups = range(piece.start, piece.stop)
        with (
            readable(piece.file, "Parquet"),
            _open_or_download(piece.file.path, groups, workspace) as source,
        ):
            opened = functools.cache(functools.partial(_opened, source, _footer(piece.file.path)))
            index = self._index(piece.file, opened("us").schema_arrow)
            slices = _slices(opened, piece, workspace.piece_bytes)
            slices = index.applied(slices, rows_before(piece) if index.ranged else 0)
            for table in regrouped(slices, workspace.piece_bytes):
                yield whole(table), []

    def _index(self, file: SourceFile, schema: pa.Schema) -> PandasIndex:
        if self.is_live:  # A lake table's own schema says which columns it has.
            return PandasIndex(dict(enumerate(schema.names)))
        return PandasIndex.of(schema, _footer(file.path).num_rows)


def rows_before(piece: Piece) -> int:
    """How many of its file's rows come before a piece that `open` gave."""
    footer = _footer(piece.file.path)
    return sum(footer.row_group(group).num_rows for group in range(piece.start))


def _slices(opened: Opener, piece: Piece, size: int) -> Iterator[pa.RecordBatch]:
    """Yields a piece's row groups in batches that are each well under `size` bytes."""
    groups, parquet = range(piece.start, piece.stop), opened("us")
    stamps = Int96Columns.of(opened, groups, piece.file)
    for group in groups:
        metadata = parquet.metadata.row_group(group)
        if not metadata.num_rows:
            continue
        # Dictionary encoding can hide gigabytes in a small group, so a few rows are measured too.
        probe = next(parquet.iter_batches(_PROBE_ROWS, [group], use_threads=False))
        row_bytes = max(metadata.total_byte_size / metadata.num_rows, probe.nbytes / len(probe), 1)
        rows = max(1, min(_MAX_SLICE_ROWS, int(size / row_bytes) // 4))
        yield from stamps.batches(opened, group, rows)


def _schema(file: SourceFile) -> pa.Schema:
    with readable(file, "Parquet"):
        return _opened(io.BytesIO(), _footer(file.path), "us").schema_arrow


def _opened(source: IO[bytes], footer: pq.FileMetaData, int96_unit: str) -> pq.ParquetFile:
    return pq.ParquetFile(
        source,
        metadata=footer,
        buffer_size=1 << 20,
        pre_buffer=False,
        coerce_int96_timestamp_unit=int96_unit,
        page_checksum_verification=True,
    )


def _footer(path: str) -> pq.FileMetaData:
    """A file's footer, cached. It grows with the file, so it is not read again for each piece."""
    return _read_footer(path, storage.status(path))


@functools.lru_cache(4)
def _read_footer(path: str, version: object) -> pq.FileMetaData:
    with storage.open_read(path) as source:
        return pq.ParquetFile(source).metadata


@contextlib.contextmanager
def _open_or_download(path: str, groups: range, workspace: Workspace) -> Iterator[IO[bytes]]:
    """Opens a local file, or downloads these row groups of a remote one and opens the copy.

    The copy is a sparse file with the groups at their own offsets, so they are fetched only once.
    """
    if not storage.is_remote(path):
        with storage.open_read(path) as source:
            yield source
        return
    footer, size = _footer(path), storage.size(path)
    start, stop = size, 0
    for group in (footer.row_group(number) for number in groups):
        for chunk in map(group.column, range(group.num_columns if group.num_rows else 0)):
            first = min(filter(None, (chunk.dictionary_page_offset, chunk.data_page_offset, size)))
            start = max(0, min(start, first))
            stop = min(size, max(stop, first + chunk.total_compressed_size + _PADDING_BYTES))
    cuts = range(start, stop, _REQUEST_BYTES)
    with storage.temporary_file(workspace.scratch) as copy:
        copy.seek(start)
        copy.writelines(read_payloads(Spilled(path, at, min(cuts.step, stop - at)) for at in cuts))
        copy.truncate(size)
        yield copy
