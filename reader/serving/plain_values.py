"""Converts a request's plain values straight to arrays, where only their type has to change.

Typing a column as a build does takes Arrow about a millisecond, however few its values.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from shardmill.schemas.convert.casts import CellRules
from shardmill.schemas.features import Feature

# Gives a column's values and its mask if optional, or None if the column must be typed by Arrow.
Converter = Callable[[Any], tuple[Any, np.ndarray | None] | None]
# A float32 holds every whole number up to this.
_EXACT = 1 << 24


def converter_for(feature: Feature, rules: CellRules) -> Converter:
    """A function from a list or an array of a feature's values to the inputs of a plan."""
    dtype, is_optional = feature.dtype, feature.optional
    kinds, convert = _kinds_of(feature, rules), _plain_converter(feature, rules)

    def converted(column: Any) -> tuple[Any, np.ndarray | None] | None:
        if type(column) is not list:
            if (
                type(column) is not np.ndarray
                or column.ndim != 1
                or column.dtype.kind not in "biufUO"
            ):
                return None
            column = column.tolist()
        try:
            if kinds.issuperset(map(type, column)):
                return convert(column), np.ones(len(column), bool) if is_optional else None
            given = [value for value in column if value is not None]
            if not (is_optional and kinds and kinds.issuperset(map(type, given))):
                return None
            values = convert(given)
        except (OverflowError, ValueError):
            return None
        valid = np.array([value is not None for value in column])
        if dtype.is_text:
            rest = iter(values)
            return [b"" if value is None else next(rest) for value in column], valid
        filled = np.zeros(len(column), dtype.numpy)
        filled[valid] = values
        return filled, valid

    return converted


def _kinds_of(feature: Feature, rules: CellRules) -> set[type]:
    """The types of a feature's plain values."""
    dtype, typed = feature.dtype, feature.dtype.numpy.type
    # No number is blank.
    words = {str(word) for word in rules.missing or ()} - (set() if dtype.is_text else {""})
    if not feature.is_scalar or rules.encoding or (words and dtype.family != "string"):
        return set()
    if dtype.name in ("float32", "float64"):
        return {float, int, typed}
    kinds: dict[str, set[type]] = {
        "string": {str},
        "bytes": {bytes},
        "bool": {bool, typed},
        "int": {int, typed},
    }
    return kinds.get(dtype.family, set())


def _plain_converter(feature: Feature, rules: CellRules) -> Callable[[list[Any]], Any]:
    """Converts values of those types. It raises ValueError or OverflowError if one isn't plain."""
    dtype, strips = feature.dtype.numpy, rules.strip_spaces
    words = {str(word) for word in rules.missing or ()}

    def strings(values: list[str]) -> list[bytes]:
        if strips and " " in "".join(values):
            values = [value.strip(" ") for value in values]
        if words and not words.isdisjoint(values):
            raise ValueError
        return list(map(str.encode, values))

    def floats(values: list[float]) -> np.ndarray:
        size = math.hypot(*values)  # At least the greatest size, and not finite if a value isn't.
        if not size < _EXACT:
            is_rounded = any(type(value) is int and abs(value) >= _EXACT for value in values)
            if is_rounded or not size <= float(np.finfo(dtype).max):
                raise ValueError
        return np.array(values, dtype)

    own: dict[str, Callable[[list[Any]], Any]] = {"string": strings, "float": floats, "bytes": list}
    return own.get(feature.dtype.family, lambda values: np.array(values, dtype))
