"""Parquet, read by row groups, in slices that are small however large a group is."""

import contextlib
import errno
import functools
import io
from collections.abc import Iterator
from typing import IO, ClassVar

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from shardmill.records.files import storage
from shardmill.records.files.payloads import Spilled, read_payloads
from shardmill.schemas.columns.arrow_tree import Tree, feature_names
from shardmill.sources.format import Piece, SourceFile, Workspace, whole
from shardmill.sources.spooling import Batches, SpooledFormat, regrouped

_PROBE_ROWS = 4
_MAX_SLICE_ROWS = 8192
# How pandas names an index that had no name: row labels, not data.
_PANDAS_INDEX = "__index_level_"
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
        with _readable(file):
            return feature_names(_opened(io.BytesIO(), _footer(file.path), "us").schema_arrow)

    def open(self, file: SourceFile, workspace: Workspace) -> list[Piece]:
        with _readable(file):
            metadata = _footer(file.path)
        pieces, first, size = [], 0, 0
        for group in range(metadata.num_row_groups):
            size += metadata.row_group(group).total_byte_size
            if size >= workspace.piece_bytes or group == metadata.num_row_groups - 1:
                pieces.append(Piece(file, first, group + 1, size))
                first, size = group + 1, 0
        return pieces

    def decode(self, piece: Piece, workspace: Workspace) -> Batches:
        groups = range(piece.start, piece.stop)
        with _readable(piece.file), _on_this_machine(piece.file.path, groups, workspace) as source:
            footer = _footer(piece.file.path)
            parquet = _opened(source, footer, _int96_unit(source, footer, groups))
            names = [n for n in parquet.schema_arrow.names if not n.startswith(_PANDAS_INDEX)]
            slices = (
                part.select(names) for part in _slices(parquet, groups, workspace.piece_bytes)
            )
            for table in regrouped(slices, workspace.piece_bytes):
                yield whole(table), []


def rows_before(piece: Piece) -> int:
    """How many of its file's rows come before a piece that `open` gave."""
    footer = _footer(piece.file.path)
    return sum(footer.row_group(group).num_rows for group in range(piece.start))


def _slices(parquet: pq.ParquetFile, groups: range, size: int) -> Iterator[pa.RecordBatch]:
    for group in groups:
        metadata = parquet.metadata.row_group(group)
        if not metadata.num_rows:
            continue
        # Dictionary encoding can hide gigabytes in a small group, so a few rows are measured too.
        probe = next(parquet.iter_batches(_PROBE_ROWS, [group], use_threads=False))
        row_bytes = max(metadata.total_byte_size / metadata.num_rows, probe.nbytes / len(probe), 1)
        rows = max(1, min(_MAX_SLICE_ROWS, int(size / row_bytes) // 4))
        yield from parquet.iter_batches(rows, [group], use_threads=False)


def _int96_unit(source: IO[bytes], footer: pq.FileMetaData, groups: range) -> str:
    """The unit in which to read INT96 timestamps: microseconds, unless some have finer digits.

    Arrow's default of nanoseconds silently wraps around outside the years 1678 to 2261.
    """
    columns = (footer.schema.column(at) for at in range(len(footer.schema)))
    if not (paths := [column.path for column in columns if column.physical_type == "INT96"]):
        return "us"
    readers = (
        _opened(source, footer, unit).iter_batches(
            _MAX_SLICE_ROWS, groups, paths, use_threads=False
        )
        for unit in ("ns", "us")
    )
    for batches in zip(*readers, strict=True):
        trees = (Tree(pa.table(batch)).nodes.values() for batch in batches)
        for nanos, micros in zip(*trees, strict=True):
            if nanos.kind == "value":
                rest = pc.subtract(nanos.array, pc.multiply(micros.array, 1000))
                if pc.any(pc.not_equal(rest, 0)).as_py():
                    return "ns"
    return "us"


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
    """It grows with the file, so it isn't read again for each piece."""
    return _read_footer(path, storage.status(path))


@functools.lru_cache(4)
def _read_footer(path: str, version: object) -> pq.FileMetaData:
    with storage.open_read(path) as source:
        return pq.ParquetFile(source).metadata


@contextlib.contextmanager
def _on_this_machine(path: str, groups: range, workspace: Workspace) -> Iterator[IO[bytes]]:
    """The file. From a store, it is a sparse copy that has these groups, fetched once."""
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


@contextlib.contextmanager
def _readable(file: SourceFile) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError) as error:
        if isinstance(error, OSError) and error.errno and error.errno != errno.EINVAL:
            raise
        reason = str(error).split("\n")[0].rstrip(". ")
        raise file.error(f"this Parquet file can't be read: {reason}. Write it again.") from None
