"""Tells what the text at a place in a spec is, where that decides how it is filled in or stored."""

import enum
from typing import Any

from shardmill.schemas.spec.objects import is_code

Location = tuple[Any, ...]


class Place(enum.Enum):
    PATH = enum.auto()
    EXPRESSION = enum.auto()
    QUERY = enum.auto()
    # Shardmill only hands these on, to a database or to a user's code.
    CONNECTION = enum.auto()
    PARAMETER = enum.auto()
    FORMAT_OPTION = enum.auto()
    STEP_ARGUMENT = enum.auto()


_OF_A_TABLE = {
    "path": Place.PATH,
    "aligned": Place.PATH,
    "format": Place.PATH,
    "sql": Place.QUERY,
    "connection": Place.CONNECTION,
    "parameters": Place.PARAMETER,
    "options": Place.FORMAT_OPTION,
}


def place_of(at: Location) -> Place | None:
    """The kind of a value, by the keys and list positions that lead to it."""
    # A feature may be named by a number, which is no position in a list.
    named = 2 if at[:1] == ("transforms",) else 0
    match [*at[:named], *(key for key in at[named:] if not isinstance(key, int))]:
        case ["source", "path", _, key, *_] | ["source" | "join", key, *_]:
            return _OF_A_TABLE.get(key)
        case ["source" | "join" | "map" | "preprocessing_fn" | "fitted_from"]:
            return Place.PATH
        case ["map", "function" | "tokenizer"]:
            return Place.PATH
        case ["filter"] | ["sample", "where"]:
            return Place.EXPRESSION
        case ["transforms", _, "steps", step, *_] | ["transforms", _, step, *_]:
            if step == "compute":
                return Place.EXPRESSION
            return Place.STEP_ARGUMENT if is_code(step) or ":" in str(step) else None
    return None
