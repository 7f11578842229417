"""Rows that a program hands over one by one, gathered into tables."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from shardmill.schemas import nests
from shardmill.schemas.columns.python_columns import without_nan
from shardmill.schemas.columns.python_rows import is_structured
from shardmill.schemas.columns.sizes import group_by_size
from shardmill.schemas.columns.sparse_values import SparseValue, is_scipy, is_sparse, sparse_value
from shardmill.schemas.columns.tensor_columns import as_numpy
from shardmill.schemas.faults import Fault
from shardmill.sources.parsed_rows import parsed_rows
from shardmill.sources.spooling import Batches, Tables

MAX_PIECE_ROWS = 1 << 17


def row_batches(first: Any, rest: Iterator[Any], size: int) -> tuple[nests.Node, Batches]:
    """The structure of the first row, and all rows as tables of about `size` bytes."""
    structure = _structure(_snapshot(first))
    rows = (_snapshot(row) for row in itertools.chain([first], rest))
    groups = group_by_size(rows, size_of, size, MAX_PIECE_ROWS)
    return structure, (_table(group, structure) for group in groups)


def is_nest(value: Any) -> bool:
    return isinstance(value, Mapping | tuple) and not is_scipy(value)


def map_members(nest: Any, change: Callable[[Any], Any]) -> Any:
    """A dict, tuple or namedtuple with `change` applied to each of its direct members."""
    if isinstance(nest, Mapping):
        return {key: change(member) for key, member in nest.items()}
    return nest._make(map(change, nest)) if hasattr(nest, "_make") else tuple(map(change, nest))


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


def _snapshot(value: Any) -> Any:
    """Copies a row, since a generator may fill the same dict or array again for its next one.

    A structured array, a DataFrame or a labelled Series comes back as a dict.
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
    elif hasattr(value, "getbands") or hasattr(value, "detach"):  # Of Pillow, or of PyTorch.
        value = as_numpy(value)
    if isinstance(value, Mapping | tuple):
        return map_members(value, _snapshot)
    if isinstance(value, list):
        plain = value and isinstance(value[0], int | float | str)
        return value.copy() if plain else [_snapshot(member) for member in value]
    return value.copy() if isinstance(value, np.ndarray) or hasattr(value, "iloc") else value


def _structure(row: Any) -> nests.Node:
    """The part of a row's nest that Arrow can't express; None for plain nested dicts."""

    def is_plain(item: Any) -> bool:
        if isinstance(item, Mapping):
            return all(isinstance(key, str) and is_plain(member) for key, member in item.items())
        return not isinstance(item, tuple)

    return None if isinstance(row, Mapping) and is_plain(row) else nests.describe(row, is_plain)[0]


def _table(rows: list[Any], structure: nests.Node) -> tuple[Tables, list[Fault]]:
    def flat(row: Any) -> Mapping[Any, Any]:
        if structure is not None:
            return dict(_flatten(structure, row))
        if not isinstance(row, Mapping):
            raise ValueError(f"this is a {type(row).__name__}, but the first row is a dict")
        return row

    return parsed_rows(rows, flat, "give every row the same structure")


def _flatten(node: nests.Node, value: Any) -> Iterator[tuple[str, Any]]:
    """Yields a row's values by feature name. Raises ValueError if it isn't shaped like `node`."""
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
