"""The `filter` language: Python's syntax for a few operations, run on whole Arrow columns.

The text is parsed into a tree and never executed. A name with odd characters goes in backticks.
"""

import ast
import re
import warnings
from collections.abc import Container, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.schemas import nests, operands
from shardmill.schemas.columns.parts import contiguous, shapes_of, take_apart
from shardmill.schemas.errors import DataError, UsageError, printable, quoted, suggestion
from shardmill.schemas.features import RowSchema

_MAX_CHARACTERS = 20_000
_QUOTED = re.compile(r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'|`([^`]*)`""")
_WORDS = {"true": True, "false": False, "null": None, "missing": None}
_COMPARISONS = {
    ast.Eq: pc.equal, ast.NotEq: pc.not_equal, ast.Lt: pc.less, ast.LtE: pc.less_equal,
    ast.Gt: pc.greater, ast.GtE: pc.greater_equal,
}  # fmt: skip
_INSTEAD = {
    ast.BitAnd: ". Write `and`",
    ast.BitOr: ". Write `or`",
    ast.Invert: ". Write `not`",
    ast.Attribute: ". Write a nested name in backticks, as in `meta/score`",
}
_OF_ONE = {"abs": pc.abs_checked, "lower": pc.utf8_lower, "upper": pc.utf8_upper}
_OF_TEXT = {
    "contains": pc.match_substring, "startswith": pc.starts_with, "endswith": pc.ends_with,
    "matches": pc.match_substring_regex,
}  # fmt: skip


@dataclass(frozen=True)
class Expression:
    """A filter that keeps the rows for which it is true. With a missing value it is unknown."""

    text: str
    where: str

    def names(self) -> set[str]:
        return _names(*self._parse())

    def check_names(self, known: Container[str], offered: Iterable[str]) -> None:
        """The part of `check` that needs no types."""
        tree, escaped = self._parse()
        called = {node.func for node in ast.walk(tree) if isinstance(node, ast.Call)}
        for node in ast.walk(tree):
            if isinstance(node, ast.Attribute):  # `check` has better advice for that.
                return
            if not isinstance(node, ast.Name) or node in called or node.id in _WORDS:
                continue
            if (name := escaped.get(node.id, node.id)) not in known:
                raise UsageError(f"{self.where}: in {quoted(self.text)}, {_unknown(name, offered)}")

    def check(self, schema: RowSchema) -> None:
        """Raises UsageError unless the expression suits these features."""
        empty = pa.table({f.name: pa.nulls(1, f.column_type) for f in schema.features})
        self.evaluate(empty, schema, UsageError)

    def evaluate(
        self, table: pa.Table, schema: RowSchema, failure: type[Exception] = DataError
    ) -> np.ndarray:
        return self._holds(*self._parse(), table, schema, failure)

    def may_hold(self, table: pa.Table, schema: RowSchema) -> np.ndarray:
        """False for the rows that the table's own columns rule out, whatever the others hold."""
        tree, escaped = self._parse()
        found, lacking = np.ones(len(table), bool), schema.by_name.keys() - set(table.column_names)
        for term in _terms(tree):
            if lacking.isdisjoint(_names(term, escaped)):
                found &= self._holds(term, escaped, table, schema, DataError)
        return found

    def only_values(self, name: str) -> list[Any] | None:
        """The literals of a condition `name == ...` or `name in [...]` that must hold, if any."""
        tree, escaped = self._parse()
        for term in _terms(tree):
            match term:
                case ast.Compare(ast.Name(left), [ast.Eq() | ast.In()], [right]):
                    items = getattr(right, "elts", [right])
                    values = [item.value for item in items if isinstance(item, ast.Constant)]
                    if escaped.get(left, left) == name and len(values) == len(items):
                        return values
        return None

    def tested_for_missing(self) -> set[str]:
        tree, escaped = self._parse()
        tests = (node for node in ast.walk(tree) if isinstance(node, ast.Compare))
        of_missing = (t for t in tests if any(isinstance(op, ast.Is | ast.IsNot) for op in t.ops))
        return {name for test in of_missing for name in _names(test, escaped)}

    def _holds(
        self,
        tree: ast.expr,
        escaped: dict[str, str],
        table: pa.Table,
        schema: RowSchema,
        failure: type[Exception],
    ) -> np.ndarray:
        try:
            result = _Evaluator(table, schema, escaped).truth(tree)
        except (ValueError, TypeError, OverflowError, RecursionError, pa.ArrowException) as error:
            reason = str(error).split("\n")[0].rstrip(".")
            reason = re.sub(
                r"Function '(\w+?)(_checked|_kleene)?' has no kernel matching input types",
                r"`\1` can't take",
                reason,
            )
            reason = re.sub(r"_name_\d+_", lambda m: f"`{escaped.get(m[0], m[0])}`", reason)
            reason = printable(re.sub(r"\blarge_(?=string|binary)", "", reason))
            raise failure(f"{self.where}: in {quoted(self.text)}, {reason}.") from None
        if isinstance(result, pa.Scalar):
            return np.full(len(table), bool(result.as_py()))
        return np.asarray(result.fill_null(False))

    def _parse(self) -> tuple[ast.expr, dict[str, str]]:
        escaped: dict[str, str] = {}

        def escape(match: re.Match[str]) -> str:
            if match[1] is None:
                # Python would join the two, which is never what a list or SQL's 'O''Neil' means.
                if self.text[match.end() :].lstrip().startswith(("'", '"')):
                    raise ValueError(
                        "two quoted texts stand side by side. Put a comma between them, or a "
                        "backslash before a quote that is part of the text"
                    )
                return match[0]
            escaped[name := f"_name_{len(escaped)}_"] = match[1]
            return f" {name} "

        try:
            if len(self.text) > _MAX_CHARACTERS:
                raise ValueError(f"it is over {_MAX_CHARACTERS:,} characters long")
            with warnings.catch_warnings(action="ignore"):
                return ast.parse(f"({_QUOTED.sub(escape, self.text)}\n)", mode="eval").body, escaped
        except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
            reason = printable(str(getattr(error, "msg", error)).rstrip(".?"))
            raise UsageError(
                f"{self.where}: {quoted(self.text)} can't be read: {reason}.\n"
                "Write something like `age >= 18 and city in ['Oslo', 'Bern']`, with backticks "
                "around a name that has spaces or signs in it."
            ) from None


def _names(tree: ast.expr, escaped: dict[str, str]) -> set[str]:
    found = (node.id for node in ast.walk(tree) if isinstance(node, ast.Name))
    return {escaped.get(name, name) for name in found}


def _terms(tree: ast.expr) -> list[ast.expr]:
    """The conditions that `and` joins at the top."""
    if isinstance(tree, ast.BoolOp) and isinstance(tree.op, ast.And):
        return [term for value in tree.values for term in _terms(value)]
    return [tree]


@dataclass
class _Evaluator:
    table: pa.Table
    schema: RowSchema
    escaped: dict[str, str]

    def truth(self, node: ast.expr) -> Any:
        result = self.value(node)
        result = pa.scalar(result) if isinstance(result, bool) else result
        if getattr(result, "type", None) != pa.bool_():
            raise ValueError(
                f"{quoted(ast.unparse(node))} is not true or false. Compare it with something"
            )
        return result

    def value(self, node: ast.expr) -> Any:
        """Evaluates a node to Arrow. A literal stays as it is until its neighbour types it."""
        if isinstance(node, ast.Constant) and isinstance(
            node.value, bool | int | float | str | None
        ):
            return node.value
        if isinstance(node, ast.Name):
            return (
                _WORDS[node.id]
                if node.id in _WORDS and node.id not in self.schema
                else self._scalars(node)
            )
        if isinstance(node, ast.BoolOp):
            result, join = (
                self.truth(node.values[0]),
                pc.and_kleene if isinstance(node.op, ast.And) else pc.or_kleene,
            )
            for other in node.values[1:]:
                result = join(result, self.truth(other))
            return result
        if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
            return pc.invert(self.truth(node.operand))
        if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
            return operands.negated(self.value(node.operand))
        if isinstance(node, ast.BinOp) and type(node.op) in operands.ARITHMETIC:
            return operands.calculate(self.value(node.left), node.op, self.value(node.right))
        if isinstance(node, ast.Compare):
            result = pa.scalar(True)
            for first, op, second in zip(
                [node.left, *node.comparators], node.ops, node.comparators, strict=False
            ):
                result = pc.and_kleene(result, self._compare(first, op, second))
            return result
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and not node.keywords:
            return self._call(node.func.id, node.args)
        advice = _INSTEAD.get(type(getattr(node, "op", node)), "")
        raise ValueError(f"{quoted(ast.unparse(node))} is not part of the filter language{advice}")

    def _compare(self, left: ast.expr, op: ast.cmpop, right: ast.expr) -> Any:
        if isinstance(op, ast.Is | ast.IsNot):
            if not isinstance(left, ast.Name) or self.value(right) is not None:
                raise ValueError("`is` is only for `NAME is missing` and `NAME is not missing`")
            feature = self.schema[self._name(left)]
            is_float = feature.is_scalar and feature.dtype.family == "float"
            column = self._scalars(left) if is_float else self._column(left)
            return column.is_null() if isinstance(op, ast.Is) else column.is_valid()
        if isinstance(op, ast.In | ast.NotIn):
            if not isinstance(right, ast.List | ast.Tuple | ast.Set):
                raise ValueError(
                    "`in` needs a list, such as [1, 2]. For text, use contains(NAME, 'text')"
                )
            found, value = pa.scalar(False), self.value(left)
            for item in right.elts:
                found = pc.or_kleene(found, pc.equal(*operands.alike(value, self.value(item))))
            return found if isinstance(op, ast.In) else pc.invert(found)
        return _COMPARISONS[type(op)](*operands.alike(self.value(left), self.value(right)))

    def _call(self, name: str, args: list[ast.expr]) -> Any:
        if name == "len" and len(args) == 1:
            if (
                isinstance(args[0], ast.Name)
                and not (feature := self.schema[self._name(args[0])]).is_scalar
            ):
                parts = take_apart(feature, self._column(args[0]))
                lengths = (
                    np.diff(parts.offsets[0])
                    if feature.kind == "ragged"
                    else shapes_of(feature, parts)[:, 0]
                )
                return pa.array(lengths, mask=~parts.is_valid(0))
            text = self.value(args[0])
            return (
                pc.binary_length(text)
                if getattr(text, "type", None) == pa.large_binary()
                else pc.utf8_length(text)
            )
        if name in _OF_ONE and len(args) == 1:
            return _OF_ONE[name](self.value(args[0]))
        if name in _OF_TEXT and len(args) == 2 and isinstance(pattern := self.value(args[1]), str):
            if name == "matches":
                pattern = pattern.replace("\b", r"\b")  # Python read a word boundary as backspace.
            return _OF_TEXT[name](self.value(args[0]), pattern)
        raise ValueError(
            f"there is no such call of {quoted(name)}. There are len(x), abs(x), lower(x), "
            "upper(x), and contains, startswith, endswith and matches(x, 'text')"
        )

    def _name(self, node: ast.Name) -> str:
        if (name := self.escaped.get(node.id, node.id)) not in self.schema:
            if members := nests.leaves(nests.find(self.schema.structure, name)):
                raise ValueError(f"{quoted(name)} is a group. Name a member, as in `{members[0]}`")
            raise ValueError(_unknown(name, self.schema.names))
        return name

    def _column(self, node: ast.Name) -> pa.Array:
        name = self._name(node)
        if name not in self.table.schema.names:
            return pa.nulls(len(self.table), self.schema[name].column_type)
        return contiguous(self.table[name])

    def _scalars(self, node: ast.Name) -> pa.Array:
        feature, column = self.schema[self._name(node)], self._column(node)
        if not feature.is_scalar or feature.dtype.family == "complex":
            raise ValueError(f"{quoted(feature.name)} is {feature.describe()}, not a single value")
        if feature.dtype.family == "float":
            values = feature.dtype.to_values(column)
            values = values.astype(np.float32) if values.itemsize < 4 else values
            return pa.array(values, mask=np.asarray(column.is_null()) | np.isnan(values))
        return feature.dtype.to_logical(column)


def _unknown(name: str, known: Iterable[str]) -> str:
    return f"there is no feature {quoted(name)}; text goes in quotes. {suggestion(name, known)}"
