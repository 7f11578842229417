"""Data that a program hands over: DataFrames, Arrow, nests of arrays, and iterables of rows.

It is staged piece by piece, so it may be larger than memory, and is then a source like any other.
"""

import itertools
import operator
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from shardmill.beam_pipelines.sources.format import Piece, SourceFile, Workspace, whole
from shardmill.beam_pipelines.sources.parsed_rows import parsed_rows
from shardmill.beam_pipelines.sources.staged import StagedFormat, Tables, regrouped, stage
from shardmill.schemas import nests
from shardmill.schemas.arrow_tree import MAX_DEPTH
from shardmill.schemas.errors import DataError, UsageError, quoted
from shardmill.schemas.faults import Fault
from shardmill.schemas.python_columns import as_column, columns_table, frame_columns, without_nan
from shardmill.schemas.python_rows import is_structured
from shardmill.schemas.sparse_values import SparseValue, is_scipy, is_sparse, sparse_value
from shardmill.schemas.spec import FormatOptions

Batches = Iterator[tuple[Tables, list[Fault]]]
_MAX_PIECE_ROWS = 1 << 17


class InMemory(StagedFormat):
    """`detail["structure"]` is the nest that the tables' columns stand in, if not a plain dict."""

    name = "memory"
    has_header = False
    first_row = 0
    opens_itself = True

    def open(self, file: SourceFile, workspace: Workspace) -> list[Piece]:
        bare = replace(file, detail={"structure": file.detail["structure"]})
        return [
            Piece(bare, number, number + 1, size, staged=path, scan=rows)
            for number, (path, size, rows) in enumerate(file.detail["staged"])
        ]

    def scan(self, piece: Piece, workspace: Workspace) -> Iterator[Piece]:
        yield piece


def stage_data(
    data: Any, file: SourceFile, workspace: Workspace, advance: Callable[[int], None]
) -> SourceFile:
    """Reads `data` once, in order, and returns the file that stands for it."""
    staged = []
    try:
        structure, batches = batches_of(data, workspace.piece_bytes)
        for tables, faults in batches:
            piece = stage(Piece(file, 0, 0, 0), tables, faults, workspace.scratch)
            staged.append((piece.staged, piece.size, piece.scan))
            advance(piece.scan)
    except RecursionError as error:
        raise file.error(
            f"a row nests over {MAX_DEPTH} levels deep, or contains itself."
        ) from error
    return replace(file, detail={"staged": staged, "structure": nests.to_json(structure)})


def memory_file(number: int, split: str, name: str) -> SourceFile:
    return SourceFile((number, 0), split, name, "", FormatOptions(), InMemory.name)


def batches_of(data: Any, size: int) -> tuple[nests.Node, Batches]:
    """The nest of a row, where that isn't simply the columns; and the rows, `size` bytes a time."""
    if _is_a(data, "tensorflow", "DatasetV2"):
        from shardmill.beam_pipelines.sources import tf_datasets

        structure, tables = tf_datasets.tables_of(data, size)
        return structure, ((whole(table), []) for table in tables)
    if _is_a(data, "pandas", "DataFrame"):
        return None, _sliced(frame_columns(data), size)
    if isinstance(data, Mapping | tuple) or (_is_array(data) and not hasattr(data, "schema")):
        return _nest_of_columns(data, size)
    if hasattr(data, "__arrow_c_stream__"):
        is_batch = isinstance(data, pa.Table | pa.RecordBatch)
        stream = [data] if is_batch else pa.RecordBatchReader.from_stream(data)
        return None, ((whole(table), []) for table in regrouped(stream, size))
    if isinstance(data, str | bytes | os.PathLike) or not isinstance(data, Iterable):
        raise UsageError(
            f"`data` can't be a {type(data).__name__}. Pass a tf.data.Dataset, a DataFrame, "
            "an Arrow table, a nest of arrays or an iterable of rows. For files, use `source`."
        )
    repeats = isinstance(data, itertools.repeat) and operator.length_hint(data, -1) < 0
    if repeats or isinstance(data, itertools.count | itertools.cycle):
        raise UsageError("`data` never ends. Limit it first, as with itertools.islice.")
    return _rows(iter(data), size)


def _is_a(value: Any, package: str, name: str) -> bool:
    """`isinstance` without the package, which another thread may be halfway through importing."""
    bases = type(value).__mro__
    return any((base.__module__.split(".")[0], base.__name__) == (package, name) for base in bases)


def _is_array(value: Any) -> bool:
    is_tensor = type(value).__name__ in ("RaggedTensor", "SparseTensor")
    return is_tensor or hasattr(value, "__array__") or is_scipy(value)


def _is_frame(value: Any) -> bool:
    """Whether this is a table of many rows, of pandas or of a library that speaks Arrow."""
    return hasattr(value, "columns") and hasattr(value, "__arrow_c_stream__")


def _with_fields(value: Any) -> Any:
    """A nest with each structured array in it as a dict of its fields."""
    if is_structured(value):
        value = {name: value[name] for name in value.dtype.names}
    return _mapped(value, _with_fields) if _is_nest(value) else value


def _is_nest(value: Any) -> bool:
    return isinstance(value, Mapping | tuple) and not is_scipy(value)


def _mapped(nest: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(nest, Mapping):
        return {key: change(member) for key, member in nest.items()}
    return nest._make(map(change, nest)) if hasattr(nest, "_make") else tuple(map(change, nest))


def _nest_of_columns(data: Any, size: int) -> tuple[nests.Node, Batches]:
    data = _with_fields(data)
    structure, leaves = nests.describe(data, lambda item: item is not None and not _is_nest(item))
    if any(type(leaf).__name__ in ("RaggedTensor", "SparseTensor") for leaf in leaves.values()):
        try:
            dataset = sys.modules["tensorflow"].data.Dataset.from_tensor_slices(data)
        except (ValueError, TypeError) as error:
            raise DataError(f"`data` can't be cut into rows: {error}") from None
        return batches_of(dataset, size)
    return structure, _sliced({name: as_column(leaf, name) for name, leaf in leaves.items()}, size)


def _sliced(columns: dict[str, Any], size: int) -> Batches:
    lengths = {name: len(column) for name, column in columns.items()}
    if len(set(lengths.values())) != 1:
        found = ", ".join(f"{quoted(name)} has {rows:,}" for name, rows in lengths.items())
        raise DataError(
            f"The arrays in `data` need one number of rows, but {found or 'there are none'}."
        )
    rows, start = max(lengths.values()), 0
    while start < rows:
        row_bytes = sum(_column_row_bytes(column, start) for column in columns.values())
        stop = start + max(1, min(_MAX_PIECE_ROWS, size // max(row_bytes, 1)))
        yield columns_table({name: column[start:stop] for name, column in columns.items()})
        start = stop


def _column_row_bytes(column: Any, start: int) -> int:
    some = column[start : start + 16]
    typed = hasattr(some, "nbytes") and getattr(some, "dtype", None) != np.dtype(object)
    return int((some.nbytes if typed else size_of(list(some))) // len(some))


def size_of(value: Any) -> int:
    """Roughly how many bytes a Python value takes, which bounds a batch of them."""
    if isinstance(value, str | bytes):
        return len(value) + 8
    if isinstance(value, list) and value and isinstance(value[0], int | float):
        return 8 * len(value)
    if isinstance(value, Mapping | list | tuple):
        return 8 + sum(map(size_of, value.values() if isinstance(value, Mapping) else value))
    if isinstance(value, pa.Table | pa.RecordBatch):
        return int(value.nbytes)
    if isinstance(value, SparseValue):
        return 8 + value.indices.nbytes + value.values.nbytes
    if hasattr(value, "shape") and not isinstance(value, np.generic):
        return 8 + int(getattr(value, "nbytes", 4 * np.prod([dim or 1 for dim in value.shape])))
    return size_of(value._asdict()) if hasattr(value, "_asdict") else 8


def _rows(rows: Iterator[Any], size: int) -> tuple[nests.Node, Batches]:
    first = list(itertools.islice(rows, 1))
    if first and isinstance(first[0], pa.RecordBatch | pa.Table):
        return None, ((whole(t), []) for t in regrouped(itertools.chain(first, rows), size))
    if first and _is_frame(first[0]):
        return None, _frames(itertools.chain(first, rows), size)
    structure = row_structure(_snapshot(first[0])) if first else None

    def batches() -> Batches:
        batch, held = [], 0
        for row in itertools.chain(first, rows):
            batch.append(_snapshot(row))
            held += size_of(batch[-1])
            if held >= size or len(batch) >= _MAX_PIECE_ROWS:
                yield rows_table(batch, structure)
                batch, held = [], 0
        if batch:
            yield rows_table(batch, structure)

    return structure, batches()


def _frames(frames: Iterable[Any], size: int) -> Batches:
    for number, frame in enumerate(frames):
        if not _is_frame(frame):
            raise DataError(
                f"`data` begins with a table, but its item {number} is a {type(frame).__name__}. "
                "Yield only tables, or only rows."
            )
        yield from batches_of(frame, size)[1]


def _snapshot(value: Any) -> Any:
    """A copy, since a generator may fill the same dict or array again for its next row.

    Whatever has named members comes back as a dict.
    """
    if value is None or isinstance(value, int | float | str | bytes):
        return value
    if type(value) is not dict and is_sparse(value):
        return sparse_value(value)
    if is_structured(value):
        value = {name: value[name] for name in value.dtype.names}
    elif hasattr(value, "iloc") and value.ndim == 2:
        value = {str(name): series.to_numpy() for name, series in value.items()}
    elif hasattr(value, "iloc") and value.index.inferred_type in ("string", "mixed-integer"):
        members = without_nan(value) if value.dtype.kind == "O" else value.array
        value = dict(zip(map(str, value.index), members, strict=True))
    if isinstance(value, Mapping | tuple):
        return _mapped(value, _snapshot)
    if isinstance(value, list):
        plain = value and isinstance(value[0], int | float | str)
        return value.copy() if plain else [_snapshot(member) for member in value]
    return value.copy() if isinstance(value, np.ndarray) or hasattr(value, "iloc") else value


def row_structure(row: Any) -> nests.Node:
    """The part of a row's nest that Arrow can't express; None for plain nested dicts."""

    def is_plain(item: Any) -> bool:
        if isinstance(item, Mapping):
            return all(isinstance(key, str) and is_plain(member) for key, member in item.items())
        return not isinstance(item, tuple)

    return None if isinstance(row, Mapping) and is_plain(row) else nests.describe(row, is_plain)[0]


def rows_table(rows: list[Any], structure: nests.Node) -> tuple[Tables, list[Fault]]:
    def flat(row: Any) -> Mapping[Any, Any]:
        if structure is not None:
            return dict(_flatten(structure, row))
        if not isinstance(row, Mapping):
            raise ValueError(f"this is a {type(row).__name__}, but the first row is a dict")
        return row

    return parsed_rows(rows, flat, "give every row the same structure")


def _flatten(node: nests.Node, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(node, str):
        yield node, value
    elif node is not None:
        keys = tuple(value) if isinstance(value, Mapping) else None
        if node.kind == "dict" and keys is not None and set(keys) <= set(node.keys):
            members = [value.get(key) for key in node.keys]
        elif node.kind != "dict" and isinstance(value, tuple) and len(value) == len(node.keys):
            members = list(value)
        else:
            raise ValueError(
                f"the first row has a {node.kind} of {list(node.keys)}, and this one doesn't"
            )
        for child, member in zip(node.children, members, strict=True):
            yield from _flatten(child, member)
