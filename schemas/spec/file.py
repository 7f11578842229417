"""Reads a spec from YAML or a dict, and says where in it a mistake lies."""

import copy
import json
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import yaml
from pydantic import ValidationError

from shardmill.schemas.errors import UsageError, printable, quoted
from shardmill.schemas.spec.connections import harmless_part
from shardmill.schemas.spec.escaping import escaped
from shardmill.schemas.spec.hiding import harmless_path, hidden_texts, slow_hash, stored_form
from shardmill.schemas.spec.model import Spec, UnknownKeyError
from shardmill.schemas.spec.objects import has_code, with_code_named
from shardmill.schemas.spec.places import Location, Place, place_of
from shardmill.schemas.spec.variables import filled, names_in
from shardmill.schemas.spec.yaml_internals import UntypedLoader

MAX_SPEC_BYTES = 4 << 20
# Counted with aliases expanded, which is what keeps a small file from filling memory.
MAX_SPEC_NODES = 1_000_000
MAX_SPEC_DEPTH = 64


@dataclass(frozen=True, repr=False)
class SpecFile:
    """A validated spec, and where it came from.

    Attributes:
      data: The spec as it was written, with its variables filled in.
      folder: What its paths are relative to.
      name: What messages call it.
      lines: The line of each key, if it was read from YAML.
      stored_as: What is stored and shown for each value that may be a secret.
      hidden: Such texts, each with what an error shows in its place. A connection's aren't here.
      unfilled: The variables that a query from a saved spec has, and that weren't given again.
    """

    spec: Spec
    data: dict[str, Any]
    folder: str
    name: str = "spec"
    lines: dict[Location, int] = field(default_factory=dict)
    variables: Mapping[str, Any] = field(default_factory=dict)
    stored_as: dict[Location, Any] = field(default_factory=dict)
    hidden: dict[str, str] = field(default_factory=dict)
    unfilled: dict[Location, str] = field(default_factory=dict)

    @property
    def text(self) -> str:
        """The spec as JSON that may be stored or shown. A function is there by its name."""
        return _as_json(_mapped(with_code_named(self.data), self.stored_as.get))

    @property
    def saved(self) -> dict[str, Any]:
        """`data` in the form in which a build saves it, and a later build reads it back."""
        return dict(json.loads(self.text))

    @property
    def identity(self) -> str:
        """A text that differs if the spec does, even in a value that `text` hides."""
        text = self.text
        return text + slow_hash(_as_json(self.data), text) if self.stored_as else text

    @property
    def has_password(self) -> bool:
        """Whether a connection has more than is known to be harmless."""
        return bool(self._changed_for_workers())

    def differs(self, key: str, saved: Mapping[str, Any]) -> bool:
        """Whether a section is other than in a build's saved spec, which may hide nothing."""
        return saved.get(key) not in (self.saved.get(key), json.loads(_as_json(self.data)).get(key))

    def for_workers(self) -> "SpecFile":
        """A copy with the same `text`, and with no password and none of the user's objects."""
        changed, copied = self._changed_for_workers(), self
        if changed or has_code(self.data):
            copied = self.with_data(_mapped(with_code_named(self.data), changed.get))
        return replace(copied, variables={})

    def with_data(self, data: dict[str, Any]) -> "SpecFile":
        """Validates `data` as a spec that comes from the same place as this one.

        Variables have been filled in already, so any `${NAME}` in `data` is kept as text. Only a
        query from a saved spec takes them again, since their values weren't saved.
        """
        unfilled = dict(self.unfilled)

        def as_written(at: Location, value: Any) -> Any:
            if at[0] in self.data or place_of(at) not in (Place.CONNECTION, Place.PARAMETER):
                return escaped(value)
            if lacking := set(names_in(str(value))) - self.variables.keys():
                unfilled[at] = min(lacking)
                return escaped(value)
            return value

        written = _mapped(data, as_written)
        new = spec_from_dict(written, self.variables, self.folder, self.name, self.lines)
        stored_as, hidden = new.stored_as | self.stored_as, new.hidden | self.hidden
        return replace(new, stored_as=stored_as, hidden=hidden, unfilled=unfilled)

    def check_filled(self, section: str) -> None:
        """Raises if a section is from a saved spec, and a variable of it wasn't given again."""
        for at, name in self.unfilled.items():
            if at[0] == section:
                raise self.error(
                    at,
                    f"the dataset's spec has the variable {quoted(name)} here, and its value is "
                    f"never stored. Pass `--var {name}=VALUE`.",
                )

    def _changed_for_workers(self) -> dict[Location, str]:
        """The harmless part of each connection that has more."""
        changed = {}

        def note(at: Location, value: Any) -> None:
            is_connection = place_of(at) is Place.CONNECTION and isinstance(value, str)
            if is_connection and harmless_part(value) != value:
                changed[at] = harmless_part(value)

        _mapped(self.data, note)
        return changed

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
    lines, stored_as, hidden = lines or {}, {}, {}

    def resolve(at: Location, written: Any) -> Any:
        written = os.fspath(written) if isinstance(written, os.PathLike) else written
        place = place_of(at)
        try:
            value = filled(written, variables, place) if isinstance(written, str) else written
        except ValueError as error:
            raise UsageError(f"{_where(name, lines, at)}: {error}") from None
        stored = stored_form(at, written, value)
        if stored is not value and not (isinstance(value, str) and stored == value):
            stored_as[tuple(map(with_code_named, at))] = stored
            if place is not Place.CONNECTION:
                hidden.update(hidden_texts(at, written, variables))
        return copy.copy(value)

    resolved = _mapped(data, resolve)
    try:
        spec = Spec.model_validate(resolved)
    except ValidationError as error:
        location, message = explain(error)
        raise UsageError(f"{_where(name, lines, location)}: {message}") from None
    return SpecFile(spec, resolved, folder, name, lines, variables, stored_as, hidden)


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
        # A password that begins with `*` or `!` is taken for one of these.
        problem = re.sub(r"\b(alias|tag|handle) ['\"].*", r"\1", problem)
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
    is_handed_on = not {"connection", "parameters", "options"}.isdisjoint(location)
    if is_handed_on or isinstance(given, Mapping | list | tuple):  # It may hold a secret.
        shown = "text" if isinstance(given, str) else f"a {type(given).__name__}"
    else:
        shown = quoted(harmless_path(given) if isinstance(given, str) else given)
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


def _mapped(value: Any, change: Callable[[Location, Any], Any], at: Location = ()) -> Any:
    """A copy of nested dicts and lists, with `change(location, value)` for each value in them."""
    if isinstance(value, Mapping):
        return {key: _mapped(member, change, (*at, key)) for key, member in value.items()}
    if isinstance(value, list | tuple):
        return [_mapped(item, change, (*at, number)) for number, item in enumerate(value)]
    return change(at, value)


def _as_json(data: dict[str, Any]) -> str:
    return json.dumps(with_code_named(data), default=str)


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
