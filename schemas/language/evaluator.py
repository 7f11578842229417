"""Evaluates an expression's syntax tree on Arrow columns."""

import ast
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.schemas import nests
from shardmill.schemas.columns.parts import contiguous, shapes_of, take_apart
from shardmill.schemas.errors import quoted, suggestion
from shardmill.schemas.features import Feature, RowSchema
from shardmill.schemas.language import functions, operands

WORDS = {"true": True, "false": False, "null": None, "missing": None}
_INSTEAD = {
    ast.BitAnd: ". Write `and`",
    ast.BitOr: ". Write `or`",
    ast.Invert: ". Write `not`",
    ast.Attribute: ". Write a nested name in backticks, as in `meta/score`",
    ast.IfExp: ". Write `where(condition, a, b)`",
}


@dataclass
class Evaluator:
    """Evaluates expressions on the rows of one table.

    The `compute` step overrides the first four methods, to do the same in a TensorFlow graph.

    Attributes:
      escaped: Each name that stood in backticks, by its placeholder in the tree.
    """

    table: pa.Table
    schema: RowSchema
    escaped: dict[str, str] = field(default_factory=dict)

    def apply(self, function: Callable[..., Any], *values: Any) -> Any:
        """Calls `function` on `values`. All operations go through here, so a subclass sees them."""
        return function(*values)

    def scalars(self, feature: Feature) -> Any:
        """The values of a scalar feature, with NaN as missing."""
        column = self._column(feature)
        if feature.dtype.family == "float":
            values = feature.dtype.to_values(column)
            values = values.astype(np.float32) if values.itemsize < 4 else values
            return pa.array(values, mask=np.asarray(column.is_null()) | np.isnan(values))
        return feature.dtype.to_logical(column)

    def is_missing(self, feature: Feature) -> Any:
        is_float = feature.is_scalar and feature.dtype.family == "float"
        return (self.scalars(feature) if is_float else self._column(feature)).is_null()

    def lengths(self, feature: Feature) -> Any:
        """The first dimension of a list or tensor."""
        parts = take_apart(feature, self._column(feature))
        is_ragged = feature.kind == "ragged"
        lengths = np.diff(parts.offsets[0]) if is_ragged else shapes_of(feature, parts)[:, 0]
        return pa.array(lengths, mask=~parts.is_valid(0))

    def truth(self, node: ast.expr) -> Any:
        """Evaluates a node that must be a condition. Raises ValueError if it isn't boolean."""
        result = self.value(node)
        result = pa.scalar(result) if isinstance(result, bool) else result
        if getattr(result, "type", None) != pa.bool_():
            raise ValueError(
                f"{quoted(ast.unparse(node))} is not true or false. Compare it with something"
            )
        return result

    def value(self, node: ast.expr) -> Any:
        """Evaluates a node.

        A literal is returned as a Python value. It gets its type later, from the other operand.
        """
        match node:
            case ast.Constant(bool() | int() | float() | str() | None as literal):
                return literal
            case ast.Name(word) if word in WORDS and word not in self.schema:
                return WORDS[word]
            case ast.Name():
                feature = self._feature(node)
                if not feature.is_scalar or feature.dtype.family == "complex":
                    what = f"{quoted(feature.name)} is {feature.describe()}"
                    raise ValueError(f"{what}, not a single value")
                return self.scalars(feature)
            case ast.BoolOp(op, [first, *others]):
                result = self.truth(first)
                join = pc.and_kleene if isinstance(op, ast.And) else pc.or_kleene
                for other in others:
                    result = self.apply(join, result, self.truth(other))
                return result
            case ast.UnaryOp(ast.Not(), operand):
                return self.apply(pc.invert, self.truth(operand))
            case ast.UnaryOp(ast.USub(), operand):
                return self.apply(operands.negated, self.value(operand))
            case ast.BinOp(left, sign, right) if type(sign) in operands.ARITHMETIC:
                return self.apply(operands.calculate, self.value(left), sign, self.value(right))
            case ast.Compare(left, tests, rights):
                result = pa.scalar(True)
                for first, test, second in zip([left, *rights], tests, rights, strict=False):
                    result = self.apply(pc.and_kleene, result, self._compare(first, test, second))
                return result
            case ast.Call(ast.Name(name), args, []):
                return self._call(name, args)
        advice = _INSTEAD.get(type(getattr(node, "op", node)), "")
        raise ValueError(f"{quoted(ast.unparse(node))} is not part of the filter language{advice}")

    def _compare(self, left: ast.expr, op: ast.cmpop, right: ast.expr) -> Any:
        if isinstance(op, ast.Is | ast.IsNot):
            if not isinstance(left, ast.Name) or self.value(right) is not None:
                raise ValueError("`is` is only for `NAME is missing` and `NAME is not missing`")
            found = self.is_missing(self._feature(left))
            return found if isinstance(op, ast.Is) else self.apply(pc.invert, found)
        if isinstance(op, ast.In | ast.NotIn):
            if not isinstance(right, ast.List | ast.Tuple | ast.Set):
                raise ValueError(
                    "`in` needs a list, such as [1, 2]. For text, use contains(NAME, 'text')"
                )
            found, value = pa.scalar(False), self.value(left)
            for item in right.elts:
                is_equal = self.apply(operands.compare, value, ast.Eq(), self.value(item))
                found = self.apply(pc.or_kleene, found, is_equal)
            return found if isinstance(op, ast.In) else self.apply(pc.invert, found)
        return self.apply(operands.compare, self.value(left), op, self.value(right))

    def _call(self, name: str, args: list[ast.expr]) -> Any:
        match name, args:
            case "len", [ast.Name() as node] if not self._feature(node).is_scalar:
                return self.lengths(self._feature(node))
            case "where", [condition, a, b]:
                return self.apply(functions.where, self.truth(condition), *map(self.value, (a, b)))
            case _, [only] if name in functions.OF_ONE:
                return self.apply(functions.OF_ONE[name], self.value(only))
            case _, [_, _, *_] if name in functions.OF_MANY:
                return self.apply(functions.OF_MANY[name], *map(self.value, args))
            case "days_between", [_, _]:
                return self.apply(functions.days_between, *map(self.value, args))
            case _, [text, ast.Constant(str(pattern))] if name in functions.OF_TEXT:
                if name == "matches":  # Python read a word boundary as a backspace.
                    pattern = pattern.replace("\b", r"\b")
                return self.apply(functions.OF_TEXT[name], self.value(text), pattern)
        raise ValueError(f"there is no such call of {quoted(name)}. There are {functions.LISTED}")

    def _feature(self, node: ast.Name) -> Feature:
        if (name := self.escaped.get(node.id, node.id)) not in self.schema:
            if members := nests.leaves(nests.find(self.schema.structure, name)):
                raise ValueError(f"{quoted(name)} is a group. Name a member, as in `{members[0]}`")
            raise ValueError(unknown_name(name, self.schema.names))
        return self.schema[name]

    def _column(self, feature: Feature) -> pa.Array:
        if feature.name not in self.table.schema.names:
            return pa.nulls(len(self.table), feature.column_type)
        return contiguous(self.table[feature.name])


def unknown_name(name: str, known: Iterable[str]) -> str:
    """The message for a name that is no feature's."""
    return f"there is no feature {quoted(name)}; text goes in quotes. {suggestion(name, known)}"
