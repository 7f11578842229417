"""Runs a plan on tensors. Inside a `tf.function`, that traces it."""

import functools
import operator
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from shardmill.graphs.plan import Node, Plan
from shardmill.graphs.tensorflow_import import tensorflow
from shardmill.graphs.tf import arrays, lists, numbers, tables, text
from shardmill.graphs.values import Tensor, to_tensor
from shardmill.records.files import storage

OPERATIONS: dict[str, Callable[..., Any]] = {
    **{op: functools.partial(numbers.one_to_one, op) for op in numbers.ONE_TO_ONE},
    **{
        function.__name__: function
        for function in (
            numbers.where, numbers.cast, numbers.log, numbers.log1p,
            arrays.size, arrays.arange, arrays.tile, arrays.gather, arrays.sliced, arrays.reshape,
            arrays.transpose, arrays.concat, arrays.stack, arrays.nonzero, arrays.sort,
            arrays.search, arrays.unstack,
            lists.offsets_from, lists.owners, lists.ranges, lists.segment_sum,
            text.as_text, text.parse, text.hash_bucket, text.length, text.matches, text.substitute,
            text.change_case, text.join, text.split, text.characters,
        )
    },
}  # fmt: skip
# A constant with more values is made outside the traced functions, so that they share it.
_INLINE_VALUES = 1 << 12


class TensorFlowBackend:
    """Runs plans. `assets` is the folder of the files that their `lookup_file`s name.

    Parts of one plan share its tables and large constants.

    Attributes:
      resources: The tables and files that a saved graph must keep.
    """

    def __init__(self, assets: str | None = None) -> None:
        self._assets = assets
        self._made: dict[tuple[str, int], tuple[Node, Any]] = {}
        self.resources: list[Any] = []

    def function(self, plan: Plan) -> Callable[..., dict[str, Tensor]]:
        """A function from a plan's inputs to its outputs, or to those that it is asked for.

        It needs only the inputs that those are made from.
        """
        operations = []
        for node in plan.nodes:
            if (key := (node.op, id(node.attributes))) not in self._made:
                self._made[key] = node, self._operation(node)
            operations.append(self._made[key][1])

        def run(
            inputs: Mapping[str, Tensor], outputs: Collection[str] = plan.outputs
        ) -> dict[str, Tensor]:
            results: dict[int, Tensor] = {}
            for at in plan.behind(outputs):
                node = plan.nodes[at]
                operands = [inputs] if node.op == "input" else [results[arg] for arg in node.args]
                results[at] = operations[at](*operands)
            return {name: results[plan.outputs[name]] for name in outputs}

        return run

    def _operation(self, node: Node) -> Any:
        attributes = dict(node.attributes)
        match node.op:
            case "input" | "item":
                return operator.itemgetter(*attributes.values())
            case "constant":
                return _constant(attributes["value"])
            case "opaque":
                self.resources += attributes["resources"]
                return attributes["function"]
            case "lookup":
                table = tables.table_of(**attributes)
            case "lookup_file":
                folder = storage.local_copy(str(self._assets))
                table = tables.table_in(storage.join(folder, attributes.pop("file")), **attributes)
            case _:
                return functools.partial(OPERATIONS[node.op], **attributes)
        self.resources += table.resources
        return table.lookup


def _constant(value: Any) -> Callable[[], Tensor]:
    tf = tensorflow()
    if isinstance(value, pa.Scalar):
        return functools.partial(tf.constant, value.as_py())
    if not isinstance(value, np.ndarray) or value.size <= _INLINE_VALUES:
        return functools.partial(to_tensor, value)
    with tf.init_scope():
        shared = tf.constant(value)
    return lambda: shared
