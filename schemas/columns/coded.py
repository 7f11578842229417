"""Dictionary-encodes columns of short text, which we call coded columns.

Hashing, counting and looking up then cost once for each distinct word, not once for each row.
`take_apart` accepts such a column, so only code that wants the saving need know of it.
"""

from collections.abc import Container
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.schemas.columns.parts import contiguous

# Longer text seldom repeats.
_WORD_BYTES = 64


class Codes(NamedTuple):
    """A coded column as its dictionary and its indices.

    Row i holds `entries[codes[i]]`. An entry may be null, and may be unused.
    """

    entries: pa.Array
    codes: np.ndarray


def coded(table: pa.Table, only: Container[str | None] | None = None) -> pa.Table:
    """The table with its columns of short text dictionary-encoded: all, or those in `only`."""

    def code(name: str, column: pa.ChunkedArray) -> pa.ChunkedArray | pa.Array:
        if column.type != pa.large_string() or (only is not None and name not in only):
            return column
        is_words = len(column) and column.nbytes <= _WORD_BYTES * len(column)
        return pc.dictionary_encode(contiguous(column)) if is_words else column

    if pa.large_string() not in table.schema.types:
        return table
    return pa.table(list(map(code, table.column_names, table.columns)), table.column_names)


def decode_dictionaries(table: pa.Table) -> pa.Table:
    """The table with every coded column decoded. This undoes `coded`."""
    if not any(map(pa.types.is_dictionary, table.schema.types)):
        return table
    columns = [contiguous(c).dictionary_decode() if _is_coded(c) else c for c in table.columns]
    return pa.table(columns, table.column_names)


def codes_of(column: pa.Array | pa.ChunkedArray) -> Codes | None:
    """The dictionary and indices of a coded column, or None for any other column."""
    if not _is_coded(column):
        return None
    array = contiguous(column)
    entries, codes = array.dictionary, array.indices
    if array.null_count:
        codes = pc.fill_null(codes, pa.scalar(len(entries), codes.type))
        entries = pa.concat_arrays([entries, pa.nulls(1, entries.type)])
    return Codes(entries, codes.to_numpy().astype(np.intp))


def _is_coded(column: pa.Array | pa.ChunkedArray) -> bool:
    return bool(pa.types.is_dictionary(column.type))
