"""The spec's `history`."""

import math
import re
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, StrictInt, model_validator

from shardmill.schemas.spec.operations import STEP, Count, SomeNames
from shardmill.schemas.spec.sections import Name, Section


def _span(span: Any) -> Any:
    if isinstance(span, str) and re.fullmatch(r"0 ?(ms|[smhdw])?", span):
        return 0
    is_number = type(span) in (int, float) and 0 <= span < math.inf
    if not (is_number or (isinstance(span, str) and STEP.fullmatch(span))):
        raise ValueError("give a time such as 250ms, 30s, 15m, 1h, 7d or 4w, or a number.")
    return span


Span = Annotated[str | StrictInt | float, BeforeValidator(_span)]


class Take(Section):
    """One feature of an entity's earlier rows: those `within` a time, at most the `last` few."""

    take: Literal["list", "count", "sum", "mean", "min", "max", "distinct", "seconds_since"]
    of: Name | None = None
    within: Span | None = None
    last: Count | None = None

    @classmethod
    def expand(cls, data: Any) -> Any:
        return data if isinstance(data, dict) else {"take": data}

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        if self.of is None and self.take not in ("count", "seconds_since"):
            raise ValueError(f"name the feature to take the {self.take} of, in `of`.")
        if self.within == 0:
            raise ValueError("no row lies `within` 0. Give a longer time.")
        return self


class History(Section):
    entity: SomeNames
    time: Name
    delay: Span = 0
    features: Annotated[dict[Name, Take], Field(min_length=1)]

    @property
    def names_read(self) -> list[str]:
        taken = (take.of for take in self.features.values() if take.of)
        return list(dict.fromkeys([*self.entity, self.time, *taken]))
