"""Arrow tables as bytes and as files, in Arrow's stream format."""

from typing import IO

import pyarrow as pa

from shardmill.records.files import storage

_PLAIN = pa.ipc.IpcWriteOptions(use_threads=False)
_COMPRESSED = pa.ipc.IpcWriteOptions(compression="zstd", use_threads=False)


def write_table(
    table: pa.Table, sink: IO[bytes] | pa.NativeFile, *, compressed: bool = False
) -> None:
    with pa.ipc.new_stream(
        sink, table.schema, options=_COMPRESSED if compressed else _PLAIN
    ) as writer:
        writer.write_table(table)


def read_table(source: bytes | pa.Buffer | pa.NativeFile) -> pa.Table:
    """Reads one table. An open file is left at the position after it."""
    file = source if isinstance(source, pa.NativeFile) else pa.BufferReader(source)
    return pa.ipc.open_stream(file).read_all()


def to_buffer(table: pa.Table, *, compressed: bool = False) -> pa.Buffer:
    write_table(table, sink := pa.BufferOutputStream(), compressed=compressed)
    return sink.getvalue()


def save_table(table: pa.Table, path: str, scratch: str) -> None:
    """Writes a table to a file that appears whole or not at all, by way of `scratch`."""
    with storage.create_whole(path, scratch, flushed=False) as file:
        write_table(table, file)


def load_table(path: str) -> pa.Table:
    return read_table(storage.read(path))
