"""Reads a spec from YAML or a dict, and says where in it a mistake lies."""

import copy
import json
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import yaml
from pydantic import ValidationError

from shardmill.schemas.errors import UsageError, printable, quoted
from shardmill.schemas.spec.escaping import escaped
from shardmill.schemas.spec.model import Spec, UnknownKeyError
from shardmill.schemas.spec.objects import has_code, with_code_named
from shardmill.schemas.spec.passwords import may_hold_password, without_passwords
from shardmill.schemas.spec.yaml_internals import UntypedLoader

MAX_SPEC_BYTES = 4 << 20
# Counted with aliases expanded, which is what keeps a small file from filling memory.
MAX_SPEC_NODES = 1_000_000
MAX_SPEC_DEPTH = 64

Location = tuple[str | int, ...]
_VARIABLE = re.compile(r"\$(\$?)\{([^{}]*)\}")


@dataclass(frozen=True)
class SpecFile:
    """A validated spec, and where it came from.

    Attributes:
      data: The spec as it was written, with its variables filled in.
      folder: What its paths are relative to.
      name: What messages call it.
      lines: The line of each key, if it was read from YAML.
    """

    spec: Spec
    data: dict[str, Any]
    folder: str
    name: str = "spec"
    lines: dict[Location, int] = field(default_factory=dict)

    @property
    def text(self) -> str:
        """`data` as JSON, in which a function is its name, and no connection has a password."""
        return json.dumps(with_code_named(without_passwords(self.data)), default=str)

    @property
    def has_password(self) -> bool:
        return without_passwords(self.data) != self.data

    @property
    def saved(self) -> dict[str, Any]:
        """`data` in the form in which a build saves it, and a later build reads it back."""
        return dict(json.loads(self.text))

    def for_workers(self) -> "SpecFile":
        """A copy with the same `text`, and with no password and none of the user's objects."""
        if not has_code(self.data) and not self.has_password:
            return self
        return self.with_data(with_code_named(without_passwords(self.data)))

    def with_data(self, data: dict[str, Any]) -> "SpecFile":
        """Validates `data` as a spec that comes from the same place as this one.

        Variables have been filled in already, so any `${NAME}` in `data` is kept as text.
        """
        return spec_from_dict(escaped(data), {}, self.folder, self.name, self.lines)

    def where(self, *location: str | int) -> str:
        """A key's place as messages show it: the spec's name, the line and the key's path."""
        return _where(self.name, self.lines, location)

    def error(self, location: Location, message: str) -> UsageError:
        return UsageError(f"{self.where(*location)}: {message}")


def spec_from_dict(
    data: Mapping[str, Any],
    variables: Mapping[str, Any],
    folder: str,
    name: str = "spec",
    lines: dict[Location, int] | None = None,
) -> SpecFile:
    lines = lines or {}
    resolved = _substitute(data, variables, (), name, lines)
    try:
        return SpecFile(Spec.model_validate(resolved), resolved, folder, name, lines)
    except ValidationError as error:
        location, message = explain(error)
        raise UsageError(f"{_where(name, lines, location)}: {message}") from None


def spec_from_yaml(content: bytes, variables: Mapping[str, Any], path: str, name: str) -> SpecFile:
    if len(content) > MAX_SPEC_BYTES:
        raise UsageError(f"{name}: a spec may be {MAX_SPEC_BYTES >> 20} MiB at most.")
    lines: dict[Location, int] = {}
    try:
        loader = _Loader(content)
        root = loader.get_single_node()
        if not isinstance(root, yaml.MappingNode):
            raise UsageError(f"{name}: a spec is a map of keys, such as `source: data.csv`.")
        _note_lines(root, (), lines, name, [0])
        data = loader.construct_document(root)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        place = f", line {mark.line + 1}, column {mark.column + 1}" if mark else ""
        problem = printable(str(getattr(error, "problem", None) or error).split("\n")[0])
        raise UsageError(
            f"{name}{place}: this is not valid YAML: {problem}.\n"
            "Check the indentation, and put values that hold `:`, `*`, `?` or `${...}` in quotes."
        ) from None
    except RecursionError:
        raise UsageError(f"{name}: it nests more than {MAX_SPEC_DEPTH} levels deep.") from None
    return spec_from_dict(data, variables, os.path.dirname(path), name, lines)


def explain(error: ValidationError) -> tuple[Location, str]:
    """Where pydantic's first complaint lies, and what it means in a sentence."""
    first = error.errors()[0]
    # Pydantic names the branch of a union that it tried, as `str` or `list[int]`.
    branch = re.compile(r"\[key\]|(bool|int|float|str|callable|constrained-\w+)$|[\w-]+\[")
    location = tuple(part for part in first["loc"] if not branch.match(str(part)))
    cause = first.get("ctx", {}).get("error")
    if isinstance(cause, UnknownKeyError):
        return (*location, cause.key), str(cause)
    if cause is not None:
        return location, str(cause)
    if first["type"] == "missing":
        return location[:-1], f"`{location[-1]}` is required."
    wanted = re.sub(r"(a valid )?dictionary( or instance of \w+)?", "a map", first["msg"])
    wanted = wanted.replace("Input should", "this should").split(", unable to")[0]
    given = first["input"]
    shown = f"a {type(given).__name__}" if may_hold_password(given) else quoted(given)
    return location, f"{wanted[0].lower()}{wanted[1:]}, but it is {shown}."


class _Loader(UntypedLoader):
    """Reads scalars as YAML 1.2 does: `yes`, `NO`, `007` and `2020-01-31` are text."""


for _tag, _pattern in {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9][0-9_]*)",
    "float": r"[-+]?((0|[1-9][0-9]*)(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?|[-+]?\.inf|\.nan",
    "merge": r"<<",
}.items():
    _Loader.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(f"({_pattern})$"), None)


def _note_lines(
    node: yaml.Node, location: Location, lines: dict[Location, int], name: str, seen: list[int]
) -> None:
    """Records each key's line, refusing repeated keys and aliases that expand without bound."""
    seen[0] += 1
    if seen[0] > MAX_SPEC_NODES or len(location) > MAX_SPEC_DEPTH:
        raise UsageError(
            f"{name}: with its aliases expanded it has over {MAX_SPEC_NODES:,} entries or "
            f"{MAX_SPEC_DEPTH} levels. Write it with fewer aliases."
        )
    children: list[tuple[str | int, yaml.Node, yaml.Node]] = []
    if isinstance(node, yaml.MappingNode):
        children = [(str(key.value), key, value) for key, value in node.value]
    elif isinstance(node, yaml.SequenceNode):
        children = [(number, item, item) for number, item in enumerate(node.value)]
    for key, start, child in children:
        line = start.start_mark.line + 1
        if (*location, key) in lines and key != "<<":
            raise UsageError(
                f"{name}, line {line}: {quoted(key)} is also on line {lines[*location, key]}. "
                "Keep one of them."
            )
        lines[*location, key] = line
        _note_lines(child, (*location, key), lines, name, seen)


def _substitute(
    value: Any, variables: Mapping[str, Any], at: Location, name: str, lines: dict[Location, int]
) -> Any:
    """A copy of part of a spec, with each `${NAME}` replaced by that variable's value."""

    def replacement(match: re.Match[str]) -> str:
        if match[1]:
            return match[0][1:]
        if at[-1] == "sql" and at[0] in ("source", "join") and "options" not in at:
            raise UsageError(
                f"{_where(name, lines, at)}: a variable in a query could change what it does. Put "
                f'the database\'s placeholder there, and add `parameters: ["{match[0]}"]`.'
            )
        if match[2] not in variables:
            raise UsageError(
                f"{_where(name, lines, at)}: the variable {quoted(match[2])} has no value. "
                f"Pass `--var {match[2]}=VALUE`."
            )
        return str(variables[match[2]])

    if isinstance(value, Mapping):
        return {k: _substitute(v, variables, (*at, k), name, lines) for k, v in value.items()}
    if isinstance(value, list | tuple):
        return [_substitute(v, variables, (*at, i), name, lines) for i, v in enumerate(value)]
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    return _VARIABLE.sub(replacement, value) if isinstance(value, str) else copy.copy(value)


def _where(name: str, lines: Mapping[Location, int], location: Sequence[str | int]) -> str:
    if lines:
        # Short forms leave out levels that the model has.
        written: Location = ()
        for part in location:
            written = (*written, part) if (*written, part) in lines else written
        location = written or location
    line = f", line {lines[tuple(location)]}" if tuple(location) in lines else ""
    keys = printable(".".join(str(part) for part in location if not isinstance(part, int)))
    return f"{name}{line}" + (f", `{keys}`" if keys else "")
