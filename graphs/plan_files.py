"""A plan as it is stored: its nodes as JSON, and its constants as Arrow. See docs/format.md."""

import hashlib
import json
import math
from typing import Any

import numpy as np
import pyarrow as pa

from shardmill.graphs.plan import Node, Plan
from shardmill.records.files import storage
from shardmill.records.files.tables import read_table, to_buffer
from shardmill.schemas.columns.parts import nest
from shardmill.schemas.dtypes import BYTES, parse_dtype
from shardmill.schemas.errors import DamagedError

# In the graph's folder.
_FILES = ("assets.extra/plan.json", "assets.extra/plan.arrow")
# The attributes that hold arrays.
_ARRAYS = ("value", "keys")


def save_plan(plan: Plan, directory: str) -> str:
    """Writes a plan that has no opaque operation, and returns the hash of its files."""
    columns: dict[str, list[pa.Array]] = {}
    sizes: dict[str, int] = {}

    def placed(value: Any) -> dict[str, Any]:
        if isinstance(value, np.ndarray):
            name, shape = value.dtype.name, list(value.shape)
            array = parse_dtype(name).to_array(value.ravel())
        elif isinstance(value, pa.Scalar):
            name, shape, array = BYTES.name, [], pa.array([value], value.type)
        else:
            name, shape, array = BYTES.name, [len(value)], value
        columns.setdefault(name, []).append(array)
        sizes[name] = sizes.get(name, 0) + len(array)
        return {"column": name, "start": sizes[name] - len(array), "shape": shape}

    nodes = [
        {"op": node.op, "type": node.dtype and node.dtype.name, "args": node.args}
        | {key: placed(own) if key in _ARRAYS else own for key, own in node.attributes.items()}
        for node in plan.nodes
    ]
    lists = {n: nest(np.array([0, sizes[n]]), pa.concat_arrays(own)) for n, own in columns.items()}
    contents = [
        json.dumps({"nodes": nodes, "outputs": plan.outputs}).encode(),
        to_buffer(pa.table(lists), compressed=True).to_pybytes(),
    ]
    for name, content in zip(_FILES, contents, strict=True):
        storage.write(storage.join(directory, name), content)
    return _hash_of(contents)


def load_plan(directory: str, expected_hash: str) -> Plan:
    """Reads what `save_plan` wrote. Raises DamagedError unless it has that hash."""
    try:
        contents = [storage.read(storage.join(directory, name)) for name in _FILES]
        problem = None if _hash_of(contents) == expected_hash else "doesn't match its hash"
    except OSError as error:
        problem = f"can't be read ({error.strerror})"
    if problem:
        raise DamagedError(
            f"The plan of the transforms in {storage.shown(directory)} {problem}.\n"
            "Restore it from a good copy, or build with --force."
        )
    data, table = json.loads(contents[0]), read_table(contents[1])
    columns = {name: table[name][0].values for name in table.column_names}

    def array(column: str, start: int, shape: list[int]) -> Any:
        dtype, values = parse_dtype(column), columns[column].slice(start, math.prod(shape))
        if dtype.is_text:
            return values if shape else values[0]
        return dtype.to_values(values).reshape(shape)

    nodes = []
    for node in data["nodes"]:
        op, dtype, args = node.pop("op"), node.pop("type"), tuple(node.pop("args"))
        attributes = {key: array(**own) if key in _ARRAYS else own for key, own in node.items()}
        nodes.append(Node(op, dtype and parse_dtype(dtype), args, attributes))
    return Plan(tuple(nodes), data["outputs"])


def _hash_of(contents: list[bytes]) -> str:
    return hashlib.sha256(b"".join(contents)).hexdigest()
