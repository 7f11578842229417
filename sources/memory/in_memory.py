"""Data that a program hands over: DataFrames, Arrow, nests of arrays, and iterables of rows.

It is spooled piece by piece, so it may be larger than memory, and is then a source like any other.
"""

import itertools
import operator
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from dataclasses import replace
from typing import Any

import pyarrow as pa

from shardmill.schemas import nests
from shardmill.schemas.columns.arrow_tree import MAX_DEPTH
from shardmill.schemas.columns.python_columns import as_column, frame_columns
from shardmill.schemas.columns.sparse_values import is_scipy
from shardmill.schemas.errors import DataError, UsageError, listed, quoted
from shardmill.schemas.spec.model import FormatOptions
from shardmill.sources.format import Piece, SourceFile, Workspace, whole
from shardmill.sources.formats.writer_metadata import PandasIndex
from shardmill.sources.memory.columns import column_batches, with_fields
from shardmill.sources.memory.rows import is_nest, row_batches
from shardmill.sources.split_names import SPLIT_WORDS
from shardmill.sources.spooling import Batches, SpooledFormat, regrouped, spool


class InMemory(SpooledFormat):
    """The format of spooled data. `detail["structure"]` is a row's nest, unless it is a dict."""

    name = "memory"
    is_public = False
    has_header = False
    first_row = 0
    opens_itself = True

    def open(self, file: SourceFile, workspace: Workspace) -> list[Piece]:
        bare = replace(file, detail={"structure": file.detail["structure"]})
        return [
            Piece(bare, number, number + 1, size, spooled=path, scan=rows)
            for number, (path, size, rows) in enumerate(file.detail["spooled"])
        ]

    def scan(self, piece: Piece, workspace: Workspace) -> Iterator[Piece]:
        yield piece


def spool_data(
    data: Any, file: SourceFile, workspace: Workspace, advance: Callable[[int], None]
) -> SourceFile:
    """Reads `data` once, in order, into scratch files. Returns the SourceFile for those.

    `advance` is called with the number of rows in each batch.
    """
    spooled = []
    try:
        structure, batches = batches_of(data, workspace.piece_bytes)
        for tables, faults in batches:
            piece = spool(Piece(file, 0, 0, 0), tables, faults, workspace.scratch)
            spooled.append((piece.spooled, piece.size, piece.scan))
            advance(piece.scan)
    except RecursionError as error:
        raise file.error(
            f"a row nests over {MAX_DEPTH} levels deep, or contains itself."
        ) from error
    return replace(file, detail={"spooled": spooled, "structure": nests.to_json(structure)})


def memory_file(number: int, split: str, name: str) -> SourceFile:
    return SourceFile((number, 0), split, name, "", FormatOptions(), InMemory.name)


def splits_of_data(data: Any) -> dict[str, Any] | None:
    """The splits of a Hugging Face DatasetDict, or of a dict like one. None for any other `data`.

    A dict of DataFrames may be a nest of columns, so its keys must be the usual names of splits.
    """
    if not isinstance(data, Mapping) or not data:
        return None
    are_datasets = all(map(_is_dataset, data.values()))
    are_tables = all(is_frame(value) or _is_dataset(value) for value in data.values())
    is_named = len(data) > 1 and SPLIT_WORDS.issuperset(data)
    if are_datasets or (are_tables and is_named):
        return {str(name): rows for name, rows in data.items()}  # A key may be a `NamedSplit`.
    return None


def _is_dataset(value: Any) -> bool:
    kinds = [("datasets", "Dataset"), ("datasets", "IterableDataset"), ("tensorflow", "DatasetV2")]
    return any(_is_a(value, *kind) for kind in kinds)


def batches_of(data: Any, size: int) -> tuple[nests.Node, Batches]:
    """Converts any kind of `data` to batches of about `size` bytes.

    Also returns the structure of a row, which may be None if that is a plain dict of the columns.
    """
    if splits := splits_of_data(data):
        raise UsageError(
            f"The data for one split holds the splits {listed(splits)}. "
            f"Choose one, as in `data[{quoted(next(iter(splits)))}]`, or give it whole to `save`."
        )
    if _is_a(data, "tensorflow", "DatasetV2"):
        from shardmill.sources.memory import tf_datasets

        structure, tables = tf_datasets.tables_of(data, size)
        return structure, ((whole(table), []) for table in tables)
    if _is_a(data, "pandas", "DataFrame"):
        return None, column_batches(frame_columns(data), size)
    if isinstance(data, Mapping | tuple) or (_is_array(data) and not hasattr(data, "schema")):
        return _nest_of_columns(data, size)
    if hasattr(data, "__arrow_c_stream__"):
        is_batch = isinstance(data, pa.Table | pa.RecordBatch)
        stream = [_with_index(data)] if is_batch else pa.RecordBatchReader.from_stream(data)
        return None, ((whole(table), []) for table in regrouped(stream, size))
    if not isinstance(data, Iterable) and isinstance(data, Sized) and hasattr(data, "__getitem__"):
        data = map(data.__getitem__, range(len(data)))  # Such as PyTorch's map-style datasets.
    if isinstance(data, str | bytes | os.PathLike) or not isinstance(data, Iterable):
        raise UsageError(
            f"`data` can't be a {type(data).__name__}. Pass a tf.data.Dataset, a DataFrame, "
            "an Arrow table, a nest of arrays or an iterable of rows. For files, use `source`."
        )
    repeats = isinstance(data, itertools.repeat) and operator.length_hint(data, -1) < 0
    if repeats or isinstance(data, itertools.count | itertools.cycle):
        raise UsageError("`data` never ends. Limit it first, as with itertools.islice.")
    return _iterated(iter(data), size)


def _with_index(rows: pa.Table | pa.RecordBatch) -> pa.Table:
    """Arrow's rows, with the named RangeIndex of the DataFrame that they were made from."""
    table = pa.table(rows)
    if ranged := PandasIndex.of(table.schema, len(table)).ranged:
        return table.add_column(0, ranged[0], pa.array(ranged[1], pa.int64()))
    return table


def _is_a(value: Any, package: str, name: str) -> bool:
    """`isinstance` by the names of a package and a class.

    It doesn't touch the package, which another thread may be halfway through importing.
    """
    bases = type(value).__mro__
    return any((base.__module__.split(".")[0], base.__name__) == (package, name) for base in bases)


def _is_array(value: Any) -> bool:
    is_tensor = type(value).__name__ in ("RaggedTensor", "SparseTensor")
    return is_tensor or hasattr(value, "__array__") or is_scipy(value)


def is_frame(value: Any) -> bool:
    """Whether this is a DataFrame, of pandas or of any library that exports an Arrow stream."""
    return hasattr(value, "columns") and hasattr(value, "__arrow_c_stream__")


def _nest_of_columns(data: Any, size: int) -> tuple[nests.Node, Batches]:
    data = with_fields(data)
    structure, leaves = nests.describe(data, lambda item: item is not None and not is_nest(item))
    if any(type(leaf).__name__ in ("RaggedTensor", "SparseTensor") for leaf in leaves.values()):
        try:
            dataset = sys.modules["tensorflow"].data.Dataset.from_tensor_slices(data)
        except (ValueError, TypeError) as error:
            raise DataError(f"`data` can't be cut into rows: {error}") from None
        return batches_of(dataset, size)
    return structure, column_batches(
        {name: as_column(leaf, name) for name, leaf in leaves.items()}, size
    )


def _iterated(items: Iterator[Any], size: int) -> tuple[nests.Node, Batches]:
    """`batches_of` for an iterator, whose first item tells whether it gives tables or rows."""
    if not (first := list(itertools.islice(items, 1))):
        return None, iter(())
    if isinstance(first[0], pa.RecordBatch | pa.Table):
        tables = map(_with_index, itertools.chain(first, items))
        return None, ((whole(table), []) for table in regrouped(tables, size))
    if is_frame(first[0]):
        return None, _frames(itertools.chain(first, items), size)
    return row_batches(first[0], items, size)


def _frames(frames: Iterable[Any], size: int) -> Batches:
    for number, frame in enumerate(frames):
        if not is_frame(frame):
            raise DataError(
                f"`data` begins with a table, but its item {number} is a {type(frame).__name__}. "
                "Yield only tables, or only rows."
            )
        yield from batches_of(frame, size)[1]
