"""Joins the chains of one form into a matrix, so that many columns cost a handful of operations."""

from collections.abc import Container
from dataclasses import replace
from typing import Any

import numpy as np

from shardmill.graphs.plan import ELEMENTWISE, Node, Plan
from shardmill.schemas.dtypes import INT64


def fused(plan: Plan, columns: Container[str], least: int) -> Plan:
    """A plan with the same outputs, which runs `least` or more nodes of one form as one.

    `columns` names the inputs that have one value a row. An output then depends on all the inputs
    that it shares a matrix with.
    """
    fusing = _Fusing(plan)
    for group in _groups(plan, columns):
        if len(group) >= least and plan.nodes[group[0]].op in ELEMENTWISE:
            fusing.fuse(group)
        else:
            fusing.copy(group)
    fusing.copy([at for at in range(len(plan.nodes)) if at not in fusing.moved])
    outputs = {name: fusing.moved[at] for name, at in plan.outputs.items()}
    return Plan(tuple(fusing.nodes), outputs).only(outputs)


def _groups(plan: Plan, columns: Container[str]) -> list[list[int]]:
    """The nodes that work on numbers, from `columns` and single constants alone, by their form.

    Nodes have one form if they differ only in those columns and constants. Each group comes after
    the groups of its operands.
    """
    forms: dict[Any, int] = {}
    form_of: dict[int, int] = {}
    per_row: set[int] = set()
    groups: dict[int, list[int]] = {}
    for at, node in enumerate(plan.nodes):
        form: Any = None
        if node.dtype is None or node.dtype.is_text:
            continue
        if node.op == "constant" and not node.attributes["value"].ndim:
            form = node.op, node.dtype.name
        elif node.op == "input" and node.attributes["name"] in columns:
            form = node.op, node.dtype.name
            per_row.add(at)
        elif node.op in ELEMENTWISE and not per_row.isdisjoint(node.args):
            operands = tuple(map(form_of.get, node.args))
            if None not in operands:
                form = node.op, node.dtype.name, operands
                per_row.add(at)
        if form:
            form_of[at] = forms.setdefault(form, len(forms))
            groups.setdefault(form_of[at], []).append(at)
    return list(groups.values())


class _Fusing:
    """The new plan's `nodes`, and the position that each old node has `moved` to."""

    def __init__(self, plan: Plan) -> None:
        self._old = plan.nodes
        self.nodes: list[Node] = []
        self.moved: dict[int, int] = {}
        # The matrix that has these old nodes as its rows, and the matrix and row of each fused one.
        self._matrices: dict[tuple[int, ...], int] = {}
        self._rows: dict[int, tuple[int, int]] = {}

    def copy(self, group: list[int]) -> None:
        for at in group:
            args = tuple(self.moved[arg] for arg in self._old[at].args)
            self.moved[at] = self._added(replace(self._old[at], args=args))

    def fuse(self, group: list[int]) -> None:
        first = self._old[group[0]]
        operands = zip(*(self._old[at].args for at in group), strict=True)
        matrix = self._added(replace(first, args=tuple(map(self._matrix, operands))))
        self._matrices[tuple(group)] = matrix
        rows = self._added(Node("unstack", None, (matrix,), {"count": len(group)}))
        for row, at in enumerate(group):
            self._rows[at] = matrix, row
            self.moved[at] = self._added(Node("item", first.dtype, (rows,), {"index": row}))

    def _matrix(self, rows: tuple[int, ...]) -> int:
        """A node that has these old nodes, of one form, as its rows, or broadcasts as if it had."""
        if rows not in self._matrices:
            first = self._old[rows[0]]
            if first.op == "constant":
                values = np.array([[self._old[at].attributes["value"]] for at in rows])
                is_one = len(set(rows)) == 1
                node = first if is_one else replace(first, attributes={"value": values})
            elif rows[0] in self._rows:
                places = np.array([self._rows[at][1] for at in rows])
                index = self._added(Node("constant", INT64, (), {"value": places}))
                node = Node("gather", first.dtype, (self._rows[rows[0]][0], index))
            else:
                node = Node("stack", first.dtype, tuple(self.moved[at] for at in rows))
            self._matrices[rows] = self._added(node)
        return self._matrices[rows]

    def _added(self, node: Node) -> int:
        self.nodes.append(node)
        return len(self.nodes) - 1
