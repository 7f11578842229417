"""Runs a plan on tensors. Inside a `tf.function`, that traces it."""

import functools
from collections.abc import Callable, Iterable, Mapping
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
            arrays.search,
            lists.offsets_from, lists.owners, lists.ranges, lists.segment_sum,
            text.as_text, text.parse, text.hash_bucket, text.length, text.matches, text.substitute,
            text.change_case, text.join, text.split, text.characters,
        )
    },
    "item": lambda several, index: several[index],
}  # fmt: skip
# A constant with more values is made outside the traced functions, so that they share it.
_INLINE_VALUES = 1 << 12


class TensorFlowBackend:
    """Runs a plan. `assets` is the folder of the files that its `lookup_file`s name.

    Attributes:
      resources: The tables and files that a saved graph must keep.
    """

    def __init__(self, plan: Plan, assets: str | None = None) -> None:
        self._plan, self._assets = plan, assets
        self.resources: list[Any] = []
        self._functions = list(map(self._function, plan.nodes))

    def __call__(
        self, inputs: Mapping[str, Tensor], outputs: Iterable[str] | None = None
    ) -> dict[str, Tensor]:
        """Makes the named outputs, or all. It needs only the inputs that they are made from."""
        plan, results = self._plan, dict[int, Tensor]()
        wanted = list(plan.outputs if outputs is None else outputs)
        for at in plan.behind(wanted):
            node = plan.nodes[at]
            if node.op == "input":
                results[at] = inputs[node.attributes["name"]]
            else:
                results[at] = self._functions[at](*(results[arg] for arg in node.args))
        return {name: results[plan.outputs[name]] for name in wanted}

    def _function(self, node: Node) -> Any:
        attributes = dict(node.attributes)
        match node.op:
            case "input":
                return None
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
