"""Python objects in a spec that is a dict, and the names that stand for them when it is saved."""

import re
from typing import Any

_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")


class Code:
    """Base class of objects that count as a user's code although they aren't callable."""


def is_code(value: Any) -> bool:
    return callable(value) or isinstance(value, Code)


def has_code(value: Any) -> bool:
    members = [*value, *value.values()] if isinstance(value, dict) else value
    return any(map(has_code, members)) if isinstance(members, list) else is_code(value)


def with_code_named(value: Any) -> Any:
    """A copy of nested lists and dicts, with each function or other code replaced by its name.

    The name is the same in every run, so it never holds a memory address.
    """
    if isinstance(value, dict):
        return {with_code_named(key): with_code_named(member) for key, member in value.items()}
    if isinstance(value, list):
        return [with_code_named(member) for member in value]
    if not is_code(value):
        return value
    return getattr(value, "__qualname__", None) or _ADDRESS.sub("", str(value))
