"""Refuses a traced function that calls back into Python, which a saved graph can't do."""

from collections.abc import Iterable, Iterator
from typing import Any

from shardmill.records.files import storage
from shardmill.schemas.errors import UsageError

_CALLS = {
    "PyFunc": "tf.numpy_function",
    "PyFuncStateless": "tf.numpy_function",
    "EagerPyFunc": "tf.py_function",
}


def refuse_python_calls(graph: Any, path: str | None, role: str) -> None:
    """Raises UsageError if a graph calls Python, even in a branch, a loop or a function.

    `path` is the user's source file, and `role` says in the message what was traced.
    """
    definition = graph.as_graph_def()
    bodies = {f.signature.name: f.node_def for f in definition.library.function}
    seen: set[str] = set()

    def calls_in(nodes: Iterable[Any]) -> Iterator[str]:
        for node in nodes:
            if node.op in _CALLS:
                yield _CALLS[node.op]
            for name in _functions_named(node):
                if name in bodies and name not in seen:
                    seen.add(name)
                    yield from calls_in(bodies[name])

    for node in definition.node:
        if call := next(calls_in([node]), None):
            stack = graph.get_operation_by_name(node.name).traceback or ()
            lines = [frame.lineno for frame in stack if frame.filename == path]
            place = f"{storage.shown(path)}, line {lines[-1]}: the" if path and lines else "The"
            raise UsageError(
                f"{place} {role} uses `{call}`, but it is saved as a graph, which can't "
                "hold Python code. Write that part with TensorFlow's operations, or move it to "
                "the spec's `map`."
            )


def _functions_named(node: Any) -> Iterator[str]:
    """The names of the functions that a node may call: its op, and those in its attributes."""
    yield node.op
    for value in node.attr.values():
        yield value.func.name
        yield from (function.name for function in value.list.func)
