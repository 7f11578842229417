"""A plan: transforms as plain data, a list of typed primitive operations with constants.

A step writes its operations into a `Builder`, and a backend (`numpy/` or `tf/`) runs them.
"""

import functools
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa

from shardmill.schemas.dtypes import BOOL, BYTES, FLOAT64, INT64, DType, from_numpy

# Operations that work on each value alone. Their operands broadcast, as NumPy's do.
ELEMENTWISE = frozenset({
    "add", "subtract", "multiply", "divide", "floor_divide", "modulo", "minimum", "negative",
    "absolute", "floor", "ceil", "sqrt", "log", "log1p", "is_nan", "equal", "not_equal", "less",
    "less_equal", "logical_and", "logical_or", "logical_not", "where", "cast",
})  # fmt: skip
# The dtype that each operation gives, where that isn't the dtype of its operands.
_RESULTS = {
    **dict.fromkeys(["is_nan", "equal", "not_equal", "less", "less_equal", "matches"], BOOL),
    **dict.fromkeys(["size", "nonzero", "search", "offsets_from", "length", "hash_bucket"], INT64),
    **dict.fromkeys(["lookup", "lookup_file"], INT64),
    "as_text": BYTES,
}
_OF_PYTHON = {bool: BOOL, int: INT64, float: FLOAT64, str: BYTES, bytes: BYTES}


@dataclass(frozen=True)
class Node:
    """One operation, on the results of the earlier nodes whose positions are in `args`.

    One that gives several arrays has no dtype, and each array is taken out by an `item`.
    """

    op: str
    dtype: DType | None
    args: tuple[int, ...] = ()
    attributes: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Plan:
    """Nodes in the order in which they can run, and the position of each named output."""

    nodes: tuple[Node, ...]
    outputs: Mapping[str, int]

    def behind(self, outputs: Iterable[str]) -> list[int]:
        """The positions of the nodes that these outputs are made from, in order."""
        needed = {self.outputs[name] for name in outputs}
        for at in range(max(needed, default=-1), -1, -1):
            if at in needed:
                needed.update(self.nodes[at].args)
        return sorted(needed)

    def transparent(self) -> list[str]:
        """The outputs that no opaque operation goes into."""
        hidden: set[int] = set()
        for at, node in enumerate(self.nodes):
            if node.op == "opaque" or not hidden.isdisjoint(node.args):
                hidden.add(at)
        return [name for name, at in self.outputs.items() if at not in hidden]

    def only(self, outputs: Collection[str]) -> "Plan":
        """The part of the plan that makes these outputs."""
        moved = {old: new for new, old in enumerate(self.behind(outputs))}
        kept = (self.nodes[at] for at in moved)
        nodes = tuple(replace(node, args=tuple(moved[at] for at in node.args)) for node in kept)
        return Plan(nodes, {name: moved[self.outputs[name]] for name in outputs})


def held_as(dtype: DType) -> DType:
    """The dtype in which a plan holds a feature's values: text as bytes, and times as counts."""
    if dtype.is_text:
        return BYTES
    return INT64 if dtype.is_temporal or dtype.family == "decimal" else dtype


def _operator(op: str, *, is_swapped: bool = False) -> Callable[..., "Value"]:
    def method(*operands: Any) -> "Value":
        builder: Builder = operands[0].builder
        return builder.apply(op, *(operands[::-1] if is_swapped else operands))

    return method


@dataclass(frozen=True, eq=False)
class Value:
    """The result of a node, while a plan is built. Its operators add nodes."""

    builder: "Builder"
    position: int
    dtype: DType

    __add__, __radd__ = _operator("add"), _operator("add", is_swapped=True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", is_swapped=True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", is_swapped=True)
    __truediv__, __floordiv__ = _operator("divide"), _operator("floor_divide")
    __mod__, __neg__, __abs__ = _operator("modulo"), _operator("negative"), _operator("absolute")
    __lt__, __gt__ = _operator("less"), _operator("less", is_swapped=True)
    __le__, __ge__ = _operator("less_equal"), _operator("less_equal", is_swapped=True)
    __eq__, __ne__ = _operator("equal"), _operator("not_equal")  # type: ignore[assignment]
    __and__, __or__ = _operator("logical_and"), _operator("logical_or")
    __invert__ = _operator("logical_not")

    def __getitem__(self, part: slice) -> "Value":
        return self.builder.apply("sliced", self, start=part.start, stop=part.stop)

    def __bool__(self) -> bool:
        raise TypeError("A value of a plan is not known until the plan runs. Use `where`.")


class Builder:
    """Collects a plan's nodes. `g.gather(values, places)` adds the operation of that name.

    Positional arguments are operands, and keyword arguments are attributes. An operand that is no
    `Value` becomes a constant. An operation that is asked for twice is added once.
    """

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self._positions: dict[Any, int] = {}

    def __getattr__(self, op: str) -> Callable[..., Value]:
        return functools.partial(self.apply, op)

    def plan(self, outputs: Mapping[str, Value]) -> Plan:
        positions = {name: value.position for name, value in outputs.items()}
        return Plan(tuple(self.nodes), positions).only(outputs)

    def input(self, name: str, dtype: DType) -> Value:
        return self._value("input", held_as(dtype), (), {"name": name})

    def constant(self, value: Any, dtype: DType | None = None) -> Value:
        """A constant from a NumPy array, an Arrow array of text, or one Python value."""
        if isinstance(value, pa.Array):
            return self._value("constant", BYTES, (), {"value": value.cast(BYTES.physical)})
        dtype = held_as(dtype or _OF_PYTHON.get(type(value)) or _dtype_of(value))
        if dtype.is_text:
            value = pa.scalar(value, BYTES.physical)
            return self._value("constant", dtype, (), {"value": value}, value.as_py())
        with np.errstate(over="ignore"):
            array = np.asarray(value, dtype.numpy)
        key = None if array.ndim else array.tobytes()
        return self._value("constant", dtype, (), {"value": array}, key)

    def cast(self, values: Value, dtype: DType) -> Value:
        if (dtype := held_as(dtype)) == values.dtype:
            return values
        return self.apply("cast", values, dtype=dtype.name)

    def apply(self, op: str, *operands: Any, **attributes: Any) -> Value:
        alike = operands[1:] if op == "where" else operands
        dtypes = (operand.dtype for operand in alike if isinstance(operand, Value))
        shared = next(dtypes, None) if op in ELEMENTWISE else None
        given = [o if isinstance(o, Value) else self.constant(o, shared) for o in operands]
        if "dtype" in attributes:
            dtype = _dtype_of(np.empty(0, attributes["dtype"]))
        else:
            dtype = _RESULTS.get(op) or given[op == "where"].dtype
        return self._value(op, dtype, given, attributes, tuple(attributes.items()))

    def several(
        self, op: str, dtypes: Iterable[DType], *operands: Value, **attributes: Any
    ) -> list[Value]:
        """Adds an operation that gives an array of each of `dtypes`."""
        self.nodes.append(Node(op, None, tuple(o.position for o in operands), attributes))
        whole = [Value(self, len(self.nodes) - 1, BOOL)]
        return [self._value("item", d, whole, {"index": at}) for at, d in enumerate(dtypes)]

    def _value(
        self,
        op: str,
        dtype: DType,
        operands: Iterable[Value],
        attributes: Mapping[str, Any],
        key: Any = None,
    ) -> Value:
        """Adds a node, unless it has a `key` for its attributes and an equal one is there."""
        args, position = tuple(operand.position for operand in operands), len(self.nodes)
        if key is not None and op != "lookup":
            position = self._positions.setdefault((op, dtype.name, args, key), position)
        if position == len(self.nodes):
            self.nodes.append(Node(op, dtype, args, attributes))
        return Value(self, position, dtype)


def _dtype_of(array: np.ndarray) -> DType:
    dtype = from_numpy(array.dtype)
    assert dtype is not None
    return dtype
