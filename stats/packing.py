"""Serializes summaries, as an Arrow column of a JSON tree and then the arrays that it names."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from shardmill.records.files.tables import read_table, to_buffer
from shardmill.schemas.columns.parts import text_array, text_buffers
from shardmill.schemas.features import Feature
from shardmill.stats.numbers import Numbers
from shardmill.stats.sketches import Ranks, Tokens
from shardmill.stats.summary import SplitSummary, Statistics, Summary

# Members are stored by position, so any change to a kind but a last field with a default needs a
# new version.
_VERSION = 1
_SIMPLE = (int, float, str, type(None))
_KINDS = {
    "statistics": Statistics, "split": SplitSummary, "summary": Summary, "numbers": Numbers,
    "ranks": Ranks, "tokens": Tokens,
}  # fmt: skip
_NAMES = {kind: name for name, kind in _KINDS.items()}
_DTYPES = {np.dtype(name): name for name in ("int64", "uint64", "float64", "uint8")}


def pack(value: Statistics | SplitSummary, *, compressed: bool = False) -> bytes:
    arrays: list[bytes] = []
    head = json.dumps([_VERSION, _to_tree(value, arrays)]).encode()
    table = pa.table({"part": pa.array([head, *arrays], pa.large_binary())})
    return to_buffer(table, compressed=compressed).to_pybytes()


def unpack(content: bytes) -> Any:
    """The inverse of `pack`. Raises ValueError for content of another version."""
    head, *arrays = read_table(content)["part"].to_pylist()
    version, tree = json.loads(head)
    if version != _VERSION:
        raise ValueError(f"its version is {version}, and this Shardmill reads version {_VERSION}")
    return _from_tree(tree, arrays)


def _to_tree(value: Any, arrays: list[bytes]) -> Any:
    """Converts a value to a JSON tree, and appends the bytes of its arrays to `arrays`.

    Anything but a number, a string or None becomes a pair of its kind and its content.
    """
    if isinstance(value, _SIMPLE):
        return value
    if isinstance(value, np.ndarray):
        arrays.append(value.tobytes())
        return [_DTYPES[value.dtype], len(arrays) - 1]
    if type(value) in _NAMES:
        return [_NAMES[type(value)], [_to_tree(member, arrays) for member in vars(value).values()]]
    if isinstance(value, Feature):
        return ["feature", value.to_json()]
    if isinstance(value, dict):
        return ["map", {key: _to_tree(member, arrays) for key, member in value.items()}]
    if isinstance(value, pa.Array):
        return ["text", [_to_tree(member, arrays) for member in text_buffers(value)]]
    return [type(value).__name__, [_to_tree(member, arrays) for member in value]]


def _from_tree(tree: Any, arrays: Sequence[bytes]) -> Any:
    if not isinstance(tree, list):
        return tree
    kind, held = tree
    if kind in _DTYPES.values():
        return np.frombuffer(arrays[held], kind)
    if kind == "feature":
        return Feature.from_json(held)
    if kind == "map":
        return {key: _from_tree(member, arrays) for key, member in held.items()}
    members = [_from_tree(member, arrays) for member in held]
    if kind in ("list", "tuple"):
        return members if kind == "list" else tuple(members)
    return text_array(*members) if kind == "text" else _KINDS[kind](*members)
