"""Tables as the bytes of parcels.

A parcel is the length of its head, and then an Arrow stream that begins with that head: the schema
and any dictionaries. Those cost several times as much to write and read as a few rows do. So small
parcels get their head from one writer, and neighbours with the same head are read as one stream.
"""

import itertools
from collections.abc import Iterator, Sequence

import pyarrow as pa

from shardmill.records.files.tables import read_table, write_table
from shardmill.schemas.columns.parts import contiguous

_CODEC, _SIZE_BYTES = pa.Codec("lz4"), 8
_SMALL_BYTES = 32 << 10


def wrapped(table: pa.Table, starts: Sequence[int]) -> Iterator[bytes | pa.Buffer]:
    """Cuts a table at `starts`, and yields each slice as a parcel.

    Each column of `table` must be one chunk.
    """
    lengths = [stop - start for start, stop in itertools.pairwise([*starts, len(table)])]
    coded = [
        at
        for at, kind in enumerate(table.schema.types)
        if pa.types.is_dictionary(kind) and len(contiguous(table.column(at)).dictionary) > 1
    ]
    if coded or table.get_total_buffer_size() > _SMALL_BYTES * len(starts):
        for start, length in zip(starts, lengths, strict=True):
            (sink := pa.BufferOutputStream()).write(_size(0))
            write_table(_without_unused_words(table.slice(start, length), coded), sink)
            yield sink.getvalue()
        return
    (batch,), sink, ends = table.to_batches(), pa.BufferOutputStream(), []
    with pa.ipc.new_stream(sink, table.schema) as writer:
        for start, length in zip(starts, lengths, strict=True):
            writer.write_batch(batch.slice(start, length))
            ends.append(sink.tell())
    stream = sink.getvalue().to_pybytes()
    first = ends[0] - pa.ipc.get_record_batch_size(batch.slice(0, lengths[0]))
    head = _size(first) + stream[:first]
    yield from (head + stream[start:stop] for start, stop in itertools.pairwise([first, *ends]))


def unwrapped(parcels: list[pa.Buffer]) -> pa.Table:
    """Reads parcels as one table.

    It empties the list, so that the table alone keeps the parcels in memory.
    """
    tables = []
    for head, alike in itertools.groupby(parcels, _head_of):
        if head:
            bodies = (memoryview(parcel)[_SIZE_BYTES + len(head) :] for parcel in alike)
            tables.append(read_table(b"".join([head, *bodies])))
        else:
            tables += (read_table(parcel.slice(_SIZE_BYTES)) for parcel in alike)
    parcels.clear()
    return pa.concat_tables(tables)


def compressed(parcel: bytes | pa.Buffer) -> bytes:
    return _size(len(parcel)) + bytes(_CODEC.compress(parcel, asbytes=True))


def decompressed(content: bytes | pa.Buffer) -> pa.Buffer:
    view = memoryview(content)
    return _CODEC.decompress(view[_SIZE_BYTES:], int.from_bytes(view[:_SIZE_BYTES], "little"))


def _size(size: int) -> bytes:
    return size.to_bytes(_SIZE_BYTES, "little")


def _head_of(parcel: pa.Buffer) -> bytes:
    view = memoryview(parcel)
    return bytes(view[_SIZE_BYTES:][: int.from_bytes(view[:_SIZE_BYTES], "little")])


def _without_unused_words(part: pa.Table, coded: Sequence[int]) -> pa.Table:
    """Drops the dictionary entries that no row uses, in the columns at `coded`.

    Each parcel would otherwise carry the words of all the senders that its rows have met.
    """
    for at in coded:
        used = (column := contiguous(part.column(at))).indices.dictionary_encode()
        words = column.dictionary.take(used.dictionary)
        part = part.set_column(
            at, part.field(at), pa.DictionaryArray.from_arrays(used.indices, words)
        )
    return part
