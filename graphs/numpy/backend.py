"""Runs a plan on NumPy arrays. It imports TensorFlow only for an opaque operation."""

import functools
import operator
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import ml_dtypes
import numpy as np
import pyarrow as pa

from shardmill.graphs.numpy import arrays, lists, numbers, text
from shardmill.graphs.numpy.tables import Table
from shardmill.graphs.plan import ELEMENTWISE, Node, Plan
from shardmill.graphs.values import to_array, to_tensor
from shardmill.records.files import storage
from shardmill.records.shards.token_files import tokens_in
from shardmill.schemas.dtypes import BYTES, FLOAT64, DType

OPERATIONS: dict[str, Any] = {
    **numbers.ONE_TO_ONE,
    **{
        function.__name__: function
        for function in (
            numbers.cast, numbers.log,
            arrays.size, arrays.arange, arrays.tile, arrays.gather, arrays.sliced, arrays.reshape,
            arrays.transpose, arrays.concat, arrays.stack, arrays.nonzero, arrays.sort,
            arrays.search, arrays.unstack,
            lists.offsets_from, lists.owners, lists.ranges, lists.segment_sum,
            text.as_text, text.parse, text.hash_bucket, text.length, text.matches, text.substitute,
            text.change_case, text.join, text.split, text.characters,
        )
    },
}  # fmt: skip
# These read a subnormal float as zero. The others only move its bits, or its sign.
_COMPUTING = (ELEMENTWISE | {"search"}) - {"where", "is_nan", "negative", "absolute"}
_ARITHMETIC = ("add", "subtract", "multiply", "divide")


class NumpyBackend:
    """Runs plans. `assets` is the folder of the files that their `lookup_file`s name.

    Parts of one plan share its tables.
    """

    def __init__(self, assets: str | None = None) -> None:
        self._assets = assets
        self._tables: dict[int, tuple[Node, Table]] = {}

    def function(self, plan: Plan) -> Callable[[Mapping[str, Any]], dict[str, Any]]:
        """A thread-safe function from a plan's inputs to its outputs.

        An output may share its memory with an input, a constant or another output.
        """
        plan = _with_flushes(plan)
        names: list[tuple[int, str]] = []
        constants: list[Any] = [None] * len(plan.nodes)
        # Each result is let go after the last node that reads it.
        last_reader = {arg: at for at, node in enumerate(plan.nodes) for arg in node.args}
        last_reader |= dict.fromkeys(plan.outputs.values(), -1)
        steps = []
        for at, node in enumerate(plan.nodes):
            if node.op == "input":
                names.append((at, node.attributes["name"]))
            elif node.op == "constant":
                constants[at] = node.attributes["value"]
            else:
                operation = self._operation(node, plan.nodes[node.args[-1]].dtype)
                spent = [arg for arg in node.args if last_reader[arg] == at]
                operands = operator.itemgetter(*node.args)
                steps.append((at, operation, operands, len(node.args) == 1, spent))

        @np.errstate(all="ignore")
        def run(inputs: Mapping[str, Any]) -> dict[str, Any]:
            results = constants.copy()
            for at, name in names:
                results[at] = inputs[name]
            for at, operation, operands, is_unary, spent in steps:
                given = operands(results)
                results[at] = operation(given) if is_unary else operation(*given)
                for arg in spent:
                    results[arg] = None
            return {name: results[at] for name, at in plan.outputs.items()}

        return run

    def _operation(self, node: Node, operand: DType | None) -> Any:
        attributes = node.attributes
        match node.op:
            case "opaque":
                run = attributes["function"]
                return lambda *given: list(map(to_array, run(*map(to_tensor, given))))
            case "lookup" | "lookup_file":
                if id(attributes) not in self._tables:
                    self._tables[id(attributes)] = node, self._table(**attributes)
                return self._tables[id(attributes)][1]
            case "item":
                return operator.itemgetter(attributes["index"])
            case "flushed":
                return functools.partial(numbers.flushed, **attributes)
        function = (operand == BYTES and numbers.ON_TEXT.get(node.op)) or OPERATIONS[node.op]
        return functools.partial(function, **attributes) if attributes else function

    def _table(
        self, first: int, default: int, keys: Any = None, file: str = "", most: int = 0
    ) -> Table:
        if file:
            tokens = tokens_in(storage.join(str(self._assets), file))
            keys = pa.array(tokens[first : first + most], BYTES.physical)
        return Table(keys, first, default)


def _with_flushes(plan: Plan) -> Plan:
    """The plan, with subnormal floats turned to zero where TensorFlow's processor mode does that.

    Steps round their float64 arithmetic with constants to float32, so it needs no flush of its own.
    """
    nodes: list[Node] = []
    moved: list[int] = []
    normal: dict[int, int] = {}

    def flushed(at: int) -> int:
        node, dtype = nodes[at], nodes[at].dtype
        if at in normal or not dtype or dtype.name not in ("bfloat16", "float32", "float64"):
            return normal.get(at, at)
        least = np.asarray(ml_dtypes.finfo(dtype.numpy).smallest_normal)
        if node.op == "constant":
            with np.errstate(all="ignore"):
                value = np.asarray(numbers.flushed(node.attributes["value"], least=least))
            nodes.append(replace(node, attributes={"value": value}))
        else:
            nodes.append(Node("flushed", dtype, (at,), {"least": least}))
        normal[at] = normal[len(nodes) - 1] = len(nodes) - 1
        return normal[at]

    for node in plan.nodes:
        given = [plan.nodes[arg] for arg in node.args]
        is_narrowing = node.op == "cast" and given[0].dtype == FLOAT64
        # A bfloat16 is the first half of a float32, and is moved without computing.
        is_moved = node.op == "cast" and {str(node.dtype), str(given[0].dtype)} == {
            "bfloat16",
            "float32",
        }
        computes = node.op in _COMPUTING and not is_moved
        args = (flushed(moved[arg]) if computes else moved[arg] for arg in node.args)
        nodes.append(replace(node, args=tuple(args)))
        at = len(nodes) - 1
        if is_narrowing or (node.op in _ARITHMETIC and all(g.op != "constant" for g in given)):
            at = flushed(at)
        elif computes:
            normal[at] = at
        moved.append(at)
    return Plan(tuple(nodes), {name: moved[at] for name, at in plan.outputs.items()})
