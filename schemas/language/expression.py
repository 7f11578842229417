"""An expression: Python's syntax for a few operations, run on whole columns.

The text is parsed into a tree and never executed. A name with odd characters goes in backticks.
"""

import ast
import contextlib
import re
import warnings
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from shardmill.schemas.errors import DataError, UsageError, printable, quoted
from shardmill.schemas.features import RowSchema
from shardmill.schemas.language.evaluator import WORDS, Evaluator, unknown_name

_MAX_CHARACTERS = 20_000
_QUOTED = re.compile(r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'|`([^`]*)`""")


@dataclass(frozen=True)
class Expression:
    """A condition of `filter`, or a formula of `compute`.

    As in SQL, an operation on a missing value has an unknown result. `where` is the expression's
    place in the spec, for messages.
    """

    text: str
    where: str

    def names(self) -> set[str]:
        """Every name in the text, including those of functions and words such as `true`."""
        return _names(*self._parse())

    def features(self) -> list[str]:
        """The names that can only be features, in the order of the text.

        Functions are left out, and so are words such as `true`, whose meaning depends on the
        schema.
        """
        tree, escaped = self._parse()
        called = {node.func for node in ast.walk(tree) if isinstance(node, ast.Call)}
        nodes = [n for n in ast.walk(tree) if isinstance(n, ast.Name) and n not in called]
        nodes.sort(key=lambda node: (node.lineno, node.col_offset))
        return list(dict.fromkeys(escaped.get(n.id, n.id) for n in nodes if n.id not in WORDS))

    def check_names(self, known: Container[str], offered: Iterable[str]) -> None:
        """Raises UsageError for a feature that isn't `known`, and suggests one of `offered`.

        Unlike `check`, this can run before the features' types are settled.
        """
        if any(isinstance(node, ast.Attribute) for node in ast.walk(self._parse()[0])):
            return  # `check` has better advice for that.
        if wrong := [name for name in self.features() if name not in known]:
            problem = unknown_name(wrong[0], offered)
            raise UsageError(f"{self.where}: in {quoted(self.text)}, {problem}")

    def value(self, evaluator: Evaluator, failure: type[Exception] = DataError) -> Any:
        """Evaluates the expression. The result is in the evaluator's own form, such as Arrow."""
        tree, evaluator.escaped = self._parse()
        with self._explained(evaluator.escaped, failure):
            return evaluator.value(tree)

    def check(self, schema: RowSchema) -> None:
        """Raises UsageError unless the expression suits these features."""
        empty = pa.table({f.name: pa.nulls(1, f.column_type) for f in schema.features})
        self.evaluate(empty, schema, UsageError)

    def evaluate(
        self, table: pa.Table, schema: RowSchema, failure: type[Exception] = DataError
    ) -> np.ndarray:
        """For each row, whether the condition is true. An unknown result counts as false."""
        return self._holds(*self._parse(), table, schema, failure)

    def may_hold(self, table: pa.Table, schema: RowSchema) -> np.ndarray:
        """For each row, whether the condition can be true, given only some of its columns.

        It is false where the table's columns rule a row out, whatever the absent columns hold.
        """
        tree, escaped = self._parse()
        found, lacking = np.ones(len(table), bool), schema.by_name.keys() - set(table.column_names)
        for term in _terms(tree):
            if lacking.isdisjoint(_names(term, escaped)):
                found &= self._holds(term, escaped, table, schema, DataError)
        return found

    def arguments_of(self, *functions: str) -> set[str]:
        """The names that occur in the calls of these functions."""
        tree, escaped = self._parse()
        calls = (node for node in ast.walk(tree) if isinstance(node, ast.Call))
        chosen = (call for call in calls if getattr(call.func, "id", None) in functions)
        return {name for call in chosen for own in call.args for name in _names(own, escaped)}

    def values_compared(self, name: str) -> list[Any] | None:
        """The literals that a feature is tested against, by `==`, `!=`, `in` and `not in`.

        None if it is used in any other way, but for `is missing`.
        """
        tree, escaped = self._parse()
        names = (node for node in ast.walk(tree) if isinstance(node, ast.Name))
        uses: set[ast.expr] = {node for node in names if escaped.get(node.id, node.id) == name}
        values: list[Any] = []
        for node in ast.walk(tree):
            match node:
                case ast.Compare(left, [ast.Is() | ast.IsNot()]):
                    uses -= {left}
                case ast.Compare(left, [ast.Eq() | ast.NotEq() | ast.In() | ast.NotIn()], [right]):
                    left, right = (right, left) if right in uses else (left, right)
                    with contextlib.suppress(ValueError):  # It is no literal.
                        if left in uses:
                            values += map(ast.literal_eval, getattr(right, "elts", [right]))
                            uses -= {left}
        return None if uses else values

    def _holds(
        self,
        tree: ast.expr,
        escaped: dict[str, str],
        table: pa.Table,
        schema: RowSchema,
        failure: type[Exception],
    ) -> np.ndarray:
        with self._explained(escaped, failure):
            result = Evaluator(table, schema, escaped).truth(tree)
        if isinstance(result, pa.Scalar):
            return np.full(len(table), bool(result.as_py()))
        return np.asarray(result.fill_null(False))

    @contextlib.contextmanager
    def _explained(self, escaped: dict[str, str], failure: type[Exception]) -> Iterator[None]:
        """Turns an evaluation's error into a `failure` that speaks of the expression as written."""
        try:
            yield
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

    def _parse(self) -> tuple[ast.expr, dict[str, str]]:
        """The syntax tree, and each name that stood in backticks by its placeholder in the tree."""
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
