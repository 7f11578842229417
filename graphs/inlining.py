"""Copies just the needed part of a stored function into the graph being traced.

Calling a stored function needs all of its inputs, and makes each output depend on each of them.
Serving has no label, so it needs the real dependencies, and must not run the label's operations.
"""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from shardmill.graphs.tensorflow_import import tensorflow

_HASHING = re.compile("StringToHashBucket|SparseCross|RaggedCross|Fingerprint")


class Inliner:
    """Takes apart a traced function from one dict of dense, sparse or ragged tensors to another.

    It edits the function's GraphDef; tests/graphs/test_inlining.py checks what that assumes.
    """

    def __init__(self, function: Any) -> None:
        self._function = getattr(function, "concrete_functions", [function])[0]
        graph = self._function.graph
        self.input_specs: dict[str, Any] = self._function.structured_input_signature[0][0]
        self.output_specs: dict[str, Any] = graph.structured_outputs
        self._inputs = _names_by_key(self.input_specs, graph.inputs)
        self._outputs = _names_by_key(self.output_specs, graph.outputs)
        self._definition = graph.as_graph_def()
        self._nodes = {node.name: node for node in self._definition.node}
        for node in self._nodes.values():
            # tf.function ties every output to a NoOp that waits for all stateful operations.
            kept = [name for name in node.input if not name.startswith("^NoOp")]
            node.input[:] = kept

    def needs(self, *outputs: str, by_value: bool = False) -> set[str]:
        """The keys of the inputs that these outputs depend on.

        With `by_value`, an input that only a control dependency reads, such as an assertion, is
        left out.
        """
        reached = self._reach(outputs, by_value)
        return {key for key, names in self._inputs.items() if reached & set(map(_node, names))}

    def hashes(self, output: str) -> bool:
        """Whether an output is hashed, other than for the tokens that a vocabulary lacks."""
        ops = {self._nodes[name].op for name in self._reach([output], by_value=True)}
        return any(map(_HASHING.match, ops)) and not any("LookupTableFind" in op for op in ops)

    def __call__(self, inputs: Mapping[str, Any], outputs: Iterable[str]) -> dict[str, Any]:
        """Adds the operations behind `outputs` to the current graph, and returns their tensors."""
        tf = tensorflow()
        wanted = list(outputs)
        reached = self._reach(wanted)
        part = tf.compat.v1.GraphDef(
            library=self._definition.library, versions=self._definition.versions
        )
        part.node.extend(node for name, node in self._nodes.items() if name in reached)
        feeds = {
            name: tensor
            for key in inputs.keys() & self._inputs.keys()
            for name, tensor in zip(
                self._inputs[key], tf.nest.flatten(inputs[key], True), strict=True
            )
        }
        captured = self._function.captured_inputs
        for inner, outer in zip(
            reversed(self._function.graph.inputs), reversed(captured), strict=False
        ):
            if _node(inner.name) in reached:
                feeds[inner.name] = tf.compat.v1.get_default_graph().capture(outer)
        fetched = [name for key in wanted for name in self._outputs[key]]
        # A placeholder left in the copy would have to be fed, though nothing reads it any more.
        used = {name: tensor for name, tensor in feeds.items() if _node(name) in reached}
        for node in part.node:
            if f"{node.name}:0" in used:
                dtype = node.attr["dtype"].type
                node.ClearField("attr")
                node.op = "Identity"
                node.attr["T"].type = dtype
                node.input.append(f"shardmill_feed_{node.name}")
        mapped = {f"shardmill_feed_{name}": tensor for name, tensor in used.items()}
        found = iter(
            tf.graph_util.import_graph_def(part, mapped, fetched, name="stored") if fetched else ()
        )
        return {
            key: tf.nest.pack_sequence_as(
                self.output_specs[key], [next(found) for _ in self._outputs[key]], True
            )
            for key in wanted
        }

    def _reach(self, outputs: Iterable[str], by_value: bool = False) -> set[str]:
        reached: set[str] = set()
        pending = [_node(name) for key in outputs for name in self._outputs[key]]
        while pending:
            if (name := pending.pop()) not in reached:
                reached.add(name)
                feeds = self._nodes[name].input
                pending += (_node(feed) for feed in feeds if not (by_value and feed[0] == "^"))
        return reached


def _node(tensor_name: str) -> str:
    return tensor_name.lstrip("^").partition(":")[0]


def _names_by_key(structure: Mapping[str, Any], tensors: Iterable[Any]) -> dict[str, list[str]]:
    """The names of each key's tensors. A function lists them flat, in the order of sorted keys."""
    flatten, remaining = tensorflow().nest.flatten, iter(tensors)
    return {
        key: [next(remaining).name for _ in flatten(structure[key], True)]
        for key in sorted(structure)
    }
