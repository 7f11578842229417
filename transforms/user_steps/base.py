"""The public class `shardmill.extend.Step`."""

import copy
import typing
from typing import Any, ClassVar

import numpy as np
from pydantic import ConfigDict, TypeAdapter, ValidationError

from shardmill.schemas.errors import UsageError, quoted, suggestion
from shardmill.schemas.spec.file import explain
from shardmill.schemas.spec.objects import Code

Summary = dict[str, np.ndarray]


class Step(Code):
    """A feature transform of your own. Its annotated fields are its arguments in the spec.

    Define `apply`. To learn something from `train`, also define `summarize` and `merge`.

    All three see only the values that aren't missing, as an array of shape `[n, ...]`. The dots are
    the feature's last fixed dimensions, so single values and flat lists both come as `[n]`.
    """

    def __init__(self, **arguments: Any) -> None:
        fields = fields_of(type(self))
        if unknown := [name for name in arguments if name not in fields]:
            raise UsageError(
                f"`{type(self).__name__}` has no argument {quoted(unknown[0])}. "
                + suggestion(unknown[0], fields)
            )
        for name, kind in fields.items():
            if name in arguments:
                vars(self)[name] = _validated(arguments[name], kind, type(self), name)
            elif hasattr(self, name):
                vars(self)[name] = copy.copy(getattr(self, name))
            else:
                raise UsageError(f"`{type(self).__name__}` needs the argument {quoted(name)}.")

    def __repr__(self) -> str:
        given = (f"{name}={value!r}" for name, value in vars(self).items() if name[0] != "_")
        return f"{type(self).__name__}({', '.join(given)})"

    def summarize(self, values: np.ndarray) -> dict[str, Any]:
        """Describes a non-empty array of training values, as a dict of arrays or numbers."""
        raise NotImplementedError

    def merge(self, a: Summary, b: Summary) -> dict[str, Any]:
        """Joins two summaries into one. The values behind `a` come before those behind `b`."""
        raise NotImplementedError

    def apply(self, values: Any, summary: Summary | None) -> Any:
        """Transforms a tensor with TensorFlow's operations, to one result for each of the `n`.

        `summary` is that of all of `train`, or None for a step without `summarize`.
        """
        raise NotImplementedError


def fields_of(kind: type[Step]) -> dict[str, Any]:
    """The type of each of a step's arguments."""
    return {
        name: hint
        for name, hint in typing.get_type_hints(kind, include_extras=True).items()
        if name[0] != "_" and (typing.get_origin(hint) or hint) is not ClassVar
    }


def _validated(value: Any, kind: Any, step: type[Step], name: str) -> Any:
    # The type goes in a tuple, since pydantic refuses a config for a class that has its own.
    checker = TypeAdapter(tuple[kind], config=ConfigDict(arbitrary_types_allowed=True))
    try:
        return checker.validate_python((value,))[0]
    except ValidationError as error:
        raise UsageError(f"in `{step.__name__}.{name}`, {explain(error)[1]}") from None
