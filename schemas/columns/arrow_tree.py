"""Finds the flat features inside nested Arrow data.

Objects become nested dicts, a list of objects a dict of aligned lists, and a map its `key` and
`value` lists. A *route* leads from a row to a node of the tree: each item is a field's name, or
None to go inside a list.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.schemas.columns.parts import Parts, contiguous, nest, unnest, validity
from shardmill.schemas.columns.tensor_columns import feature_in
from shardmill.schemas.dtypes import BOOL, STRING, from_arrow
from shardmill.schemas.errors import DataError, quoted
from shardmill.schemas.faults import Fault
from shardmill.schemas.features import Feature
from shardmill.schemas.nests import Path

Route: TypeAlias = tuple[str | None, ...]
NodeKind = Literal["object", "list", "value", "null"]
MAX_DEPTH = 32
MAX_COLUMNS = 100_000
_WORDS = {"object": "an object", "list": "a list", "value": "a single value"}


@dataclass(frozen=True)
class Node:
    """All of a batch's entries at one route.

    Attributes:
      array: For a value, a column of `feature`; else Arrow's own struct, list or null array.
      size: The length of each list, where the type fixes it.
    """

    route: Route
    kind: NodeKind
    array: pa.Array
    feature: Feature | None = None
    size: int | None = None


def path_of(route: Route) -> Path:
    """The field names of a route, without its steps into lists."""
    return tuple(key for key in route if key is not None)


def feature_names(schema: pa.Schema) -> list[str]:
    """The paths of all values and groups that a table of this schema holds."""
    return list(dict.fromkeys("/".join(path_of(r)) for r in Tree(schema.empty_table()).nodes))


class Tree:
    """One batch as a tree of nodes, parents first."""

    def __init__(self, table: pa.Table) -> None:
        self.rows = table.num_rows
        self.nodes: dict[Route, Node] = {}
        for field, column in zip(table.schema, table.columns, strict=True):
            for node in _walk((field.name,), field, contiguous(column)):
                if node.route in self.nodes:
                    raise DataError(f"two columns are named {_name(node.route)}. Rename one.")
                self.nodes[node.route] = node

    def extract(
        self, route: Route, name: str, *, marker: bool = False
    ) -> tuple[pa.Array, Feature, list[Fault]]:
        """The column at a route, its feature, and faults for rows that are nested differently.

        Whatever the batch lacks comes back as missing. With `marker`, the column is a bool that
        says whether each object at the route is present.
        """
        skeleton = Parts(None)
        entries, faults = self.rows, []
        node: Node | None = None
        for depth in range(1, len(route) + 1):
            following = route[depth] if depth < len(route) else ""
            expected = "list" if following is None else "object"
            expected = "value" if depth == len(route) and not marker else expected
            node = self.nodes.get(route[:depth])
            if node is not None and node.kind != expected:
                skeleton.values = node.array
                strays = skeleton.rows_of(np.flatnonzero(np.asarray(node.array.is_valid())))
                why = f"this is {_WORDS.get(node.kind)} here, but {_WORDS[expected]} in most rows"
                faults += [Fault(int(row), "/".join(path_of(node.route)), why) for row in strays]
                node = None
            if expected == "list":
                lists = pa.nulls(entries, pa.list_(pa.null())) if node is None else node.array
                if (valid := validity(lists)) is not None:
                    skeleton.valid[len(skeleton.offsets)] = valid
                skeleton.offsets.append(unnest(lists)[0])
                entries = int(skeleton.offsets[-1][-1])
        if marker:
            leaf = Feature(name, BOOL)
            column = pa.array(np.zeros(entries, bool)) if node is None else node.array.is_valid()
        elif node is None or node.feature is None:
            leaf, column = Feature(name, STRING), pa.nulls(entries, STRING.physical)
        else:
            leaf, column = replace(node.feature, name=name), node.array
        for level in reversed(range(len(skeleton.offsets))):
            column = nest(skeleton.offsets[level], column, skeleton.valid.get(level))
        if skeleton.offsets:
            leaf = replace(leaf, kind="ragged", shape=(None,) * len(skeleton.offsets))
        return column, leaf, faults


def _walk(route: Route, field: pa.Field, array: pa.Array) -> Iterator[Node]:
    """Yields the node at a route and every node below it, parents first."""
    if len(route) > MAX_DEPTH:
        raise DataError(f"{_name(route)} nests over {MAX_DEPTH} levels deep. Flatten it first.")
    if feature := feature_in(field):
        yield Node(route, "value", array, feature)
        return
    if isinstance(array.type, pa.FixedShapeTensorType) and None not in route:
        yield _tensors(route, array)
        return
    described = field.metadata or {}
    if described.get(b"ARROW:extension:name") == b"pandas.period" and array.type == pa.int64():
        # Arrow knows pandas's types only in a process where pandas has already used them.
        array = _periods(array, json.loads(described[b"ARROW:extension:metadata"])["freq"])
    array = _plain(array)
    type_ = array.type
    if pa.types.is_null(type_):
        yield Node(route, "null", array)
    elif pa.types.is_struct(type_):
        yield Node(route, "object", array)
        for member, column in zip(type_, array.flatten(), strict=True):
            yield from _walk((*route, member.name), member, column)
    elif hasattr(type_, "value_field"):
        yield Node(route, "list", array, size=getattr(type_, "list_size", None))
        yield from _walk((*route, None), type_.value_field, unnest(array)[1])
    elif dtype := from_arrow(type_):
        yield Node(route, "value", dtype.to_physical(array), Feature("", dtype))
    else:
        raise DataError(
            f"the column {_name(route)} has the type {type_}, which no tensor holds. "
            "Convert it first, or name it in `drop`."
        )


def _plain(array: pa.Array) -> pa.Array:
    """Undoes the encodings that only save space, and sees a map as a list of pairs."""
    type_ = array.type
    if isinstance(type_, pa.BaseExtensionType):
        if type_.extension_name == "pandas.period":
            return _periods(array.storage, type_.freq)
        is_bool = type_.extension_name == "arrow.bool8"
        return _plain(array.storage.cast(pa.bool_()) if is_bool else array.storage)
    if pa.types.is_dictionary(type_):
        return _plain(_plain(array.dictionary).take(array.indices))
    if pa.types.is_run_end_encoded(type_):
        return _plain(pc.run_end_decode(array))
    if pa.types.is_map(type_):
        pair = pa.struct([pa.field("key", type_.key_type, False), ("value", type_.item_type)])
        pairs = pa.StructArray.from_arrays([array.keys, array.items], fields=list(pair))
        offsets = np.asarray(array.offsets, np.int64)
        return nest(offsets, pairs, validity(array))
    if dtype := from_arrow(type_):
        return array.cast(dtype.logical)
    return array


def _periods(ordinals: pa.Array, frequency: str) -> pa.Array:
    """Converts pandas periods to the text that pandas shows, such as `2020-01` or `2020Q1`."""
    import pandas as pd

    distinct = ordinals.dictionary_encode()
    periods = pd.PeriodIndex.from_ordinals(distinct.dictionary.to_numpy(), freq=frequency)
    return pa.array(map(str, periods), pa.large_string()).take(distinct.indices)


def _tensors(route: Route, array: pa.Array) -> Node:
    """The node for a column of Arrow's fixed-shape tensors, with their axes in logical order."""
    type_ = array.type
    dtype = from_arrow(type_.value_type)
    offsets, flat = unnest(array.storage)
    if dtype is None or flat.null_count:
        raise DataError(f"the tensors in {_name(route)} must be whole, and of a plain type.")
    axes = type_.permutation or range(len(type_.shape))
    order = np.arange(len(flat)).reshape(len(array) - array.null_count, *type_.shape)
    order = order.transpose(0, *(axis + 1 for axis in axes))
    feature = Feature("", dtype, shape=order.shape[1:])
    column = nest(offsets, dtype.to_physical(flat).take(order.reshape(-1)), validity(array))
    return Node(route, "value", column, feature)


def _name(route: Route) -> str:
    return quoted("/".join(path_of(route)))
