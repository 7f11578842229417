"""Fills in a spec's `${NAME}`s, so that each value stays one value in the text around it."""

import ast
import re
import warnings
from collections.abc import Mapping
from typing import Any

from shardmill.schemas.errors import quoted
from shardmill.schemas.spec.places import Place

# With a second `$`, it is a literal `${NAME}`.
VARIABLE = re.compile(r"\$(\$?)\{([^{}]*)\}")
_NAMES_CODE = re.compile(r"([^'\"]+\.py|[\w.]+):\w+")
# The parts of an expression in which signs have no meaning: texts, names in backticks, comments.
_ENCLOSED = re.compile(r"""("(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'|`[^`]*`|#.*)""")
_OF_A_VALUE = (ast.Constant, ast.Name, ast.List, ast.Tuple, ast.Set, ast.Load, ast.USub, ast.UAdd)


def names_in(text: str) -> list[str]:
    return [match[2] for match in VARIABLE.finditer(text) if not match[1]]


def filled(text: str, variables: Mapping[str, Any], place: Place | None) -> str:
    """The text with its variables' values. Raises ValueError for one that it can't take."""
    for name in names_in(text):
        if place is Place.QUERY:
            raise ValueError(
                "a variable in a query could change what it does. Put the database's placeholder "
                f'there, and add `parameters: ["${{{name}}}"]`.'
            )
        if name not in variables:
            raise ValueError(
                f"the variable {quoted(name)} has no value. Pass `--var {name}=VALUE`."
            )
    # A variable that is the whole of an expression is meant to give it.
    is_expression = place is Place.EXPRESSION and not (
        VARIABLE.fullmatch(text.strip()) or _NAMES_CODE.fullmatch(VARIABLE.sub("x", text))
    )

    def replacement(match: re.Match[str]) -> str:
        if match[1]:
            return match[0][1:]
        value = str(variables[match[2]])
        if is_expression:
            return _in_expression(value, match)
        return _in_connection(value, match) if place is Place.CONNECTION else value

    return VARIABLE.sub(replacement, text)


def _in_expression(value: str, variable: re.Match[str]) -> str:
    text, name = variable.string, quoted(variable[2])
    parts = _ENCLOSED.finditer(text)
    around = next((part for part in parts if part.start() < variable.start() < part.end()), None)
    if around is None:
        if not _is_one_value(value):
            raise ValueError(
                f"the variable {name} must be one number, name or list here, since anything else "
                f"would change the expression. For a text, write '{variable[0]}' in quotes. To "
                f'pass a whole expression, give "{variable[0]}" alone.'
            )
        return value
    mark = around[0][0]
    is_raw = re.search(r"\b(rb?|br)\Z", text[: around.start()], re.IGNORECASE)
    if mark in "'\"" and not is_raw:
        return re.sub(rf"[\\\0\n\r{mark}]", lambda sign: f"\\x{ord(sign[0]):02x}", value)
    if re.search(rf"[\n\r{mark}]|\\\Z", value):
        raise ValueError(
            f"the variable {name} would end the text that it stands in. Only plain quotes, as in "
            f"'{variable[0]}', can hold any value."
        )
    return value


def _is_one_value(text: str) -> bool:
    """Whether this is a literal, a name, or a list of those, with or without its brackets."""
    if re.fullmatch(r"\w+|`[^`]*`", text):
        return True
    try:
        with warnings.catch_warnings(action="ignore"):
            ast.parse(f"[{text}]")  # A comment would hide the bracket, as it would what follows.
            nodes = ast.walk(ast.parse(text.strip(), mode="eval").body)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return False
    return all(isinstance(node, (*_OF_A_VALUE, ast.UnaryOp)) for node in nodes)


def _in_connection(value: str, variable: re.Match[str]) -> str:
    """Percent-encodes the signs that would end a password or a parameter's value."""
    before, after = variable.string[: variable.start()], variable.string[variable.end() :]
    is_password = re.search(r"://[^/]*:\Z", before) and after.startswith("@")
    if is_password or re.search(r"[?&][\w.-]+=\Z", before):
        signs = r"[@/?#&;=\s]" if is_password else r"[?#&;=\s]"
        return re.sub(signs, lambda sign: "%" + sign[0].encode().hex("%").upper(), value)
    return value
