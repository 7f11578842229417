"""Rows as `shardmill head` and `shardmill preview` print them."""

import base64
import itertools
import json
import math
import shutil
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from rich.cells import cell_len

from shardmill.cli import display
from shardmill.reader.dataset import Dataset
from shardmill.schemas import nests
from shardmill.schemas.dtypes import DType
from shardmill.schemas.features import RowSchema

_CELL_CHARACTERS = 40
_SHOWN_VALUES = 64


def json_lines(dataset: Dataset, split: str, count: int) -> Iterator[str]:
    for row in _rows(dataset, split, count):
        plain = json_value(row)
        if not isinstance(dataset._stored.manifest.schema.structure, nests.Group):
            plain = {nests.BARE_NAME: plain}
        yield json.dumps(dict(enumerate(plain)) if isinstance(plain, list) else plain)


def table(dataset: Dataset, split: str, count: int) -> Iterator[str]:
    """Yields a split's first rows as lines of a table.

    A table too wide for the terminal is folded into blocks of columns.
    """
    structure = dataset._stored.manifest.schema.structure
    rows = [dict(_cells(structure, row)) for row in _rows(dataset, split, count)]
    names = list(dict.fromkeys(name for row in rows for name in row))
    limit = shutil.get_terminal_size().columns if sys.stdout.isatty() else math.inf
    blocks: list[list[list[str]]] = [[]]
    for name in names:
        column = [name, *(row.get(name, "null") for row in rows)]
        if blocks[-1] and sum(max(map(cell_len, c)) + 2 for c in [*blocks[-1], column]) > limit:
            blocks.append([])
        blocks[-1].append(column)
    for number, block in enumerate(blocks):
        yield from [""] if number else []
        yield from display.aligned(list(zip(*block, strict=True)))


def _rows(dataset: Dataset, split: str, count: int) -> Iterator[Any]:
    schema = dataset._stored.manifest.schema
    for row in itertools.islice(dataset.rows(split), count):
        yield with_clocks(schema.structure, row, schema)


def with_clocks(node: nests.Node, value: Any, schema: RowSchema) -> Any:
    """The row with zoned timestamps and times of day as text, since NumPy has no such types."""
    if isinstance(node, nests.Group) and value is not None:
        children = dict(zip(map(str, node.keys), node.children, strict=True))
        if isinstance(value, Mapping):
            return {k: with_clocks(children.get(str(k)), v, schema) for k, v in value.items()}
        members = [with_clocks(*pair, schema) for pair in zip(node.children, value, strict=True)]
        return value._make(members) if hasattr(value, "_make") else members
    dtype = schema[node].dtype if isinstance(node, str) else None
    if dtype and (dtype.family == "time" or getattr(dtype.logical, "tz", None)):
        return _clock_text(value, dtype)
    return value


def _clock_text(value: Any, dtype: DType) -> Any:
    if isinstance(value, np.ndarray | list):
        return [_clock_text(member, dtype) for member in value]
    if hasattr(value, "dense_shape"):
        return value._replace(values=_clock_text(value.values, dtype))
    if value is None:
        return None
    return str(np.datetime64(0, "s") + value)[11:] if dtype.family == "time" else f"{value}Z"


def _cells(node: nests.Node, value: Any) -> Iterator[tuple[str, str]]:
    if isinstance(node, nests.Group):
        for at, (key, child) in enumerate(zip(node.keys, node.children, strict=True)):
            if value is not None and (not isinstance(value, Mapping) or key in value):
                yield from _cells(child, value[key if isinstance(value, Mapping) else at])
    elif node is not None:
        yield node, cell_text(value)


def cell_text(value: Any) -> str:
    if isinstance(value, np.ndarray) and value.size > _SHOWN_VALUES and value.ndim > 1:
        text = f"<{value.dtype} {list(value.shape)}>"
    elif isinstance(value, bytes) and len(value) > _CELL_CHARACTERS:
        text = f"<{len(value):,} bytes>"
    else:
        plain = json_value(value[:_SHOWN_VALUES] if isinstance(value, np.ndarray | list) else value)
        text = plain if isinstance(plain, str) and plain else json.dumps(plain, ensure_ascii=False)
    return text if len(text) <= _CELL_CHARACTERS else text[: _CELL_CHARACTERS - 3] + "..."


def json_value(value: Any) -> Any:
    """A value in JSON's types. Floats keep their shortest digits; what JSON lacks is text."""
    if hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, Mapping):
        return {str(key): json_value(member) for key, member in value.items()}
    if isinstance(value, np.ndarray | list | tuple):
        return [json_value(member) for member in value]
    if value is None or value is np.ma.masked:
        return None
    if isinstance(value, str):
        return value
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            return {"base64": base64.b64encode(value).decode()}
    if isinstance(value, np.bool_ | np.integer) and not isinstance(value, np.timedelta64):
        return value.item()
    is_float = isinstance(value, np.floating) or type(value).__name__ == "bfloat16"
    return float(str(value)) if is_float and math.isfinite(value) else str(value)
