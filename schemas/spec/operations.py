"""The sections of a spec that work on whole rows."""

import math
import re
from collections.abc import Callable, Iterable
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    StrictInt,
    field_validator,
    model_validator,
)

from shardmill.schemas.spec.sections import Name, Names, PathName, Section, SplitName, as_list
from shardmill.schemas.spec.source import Declared, Files

STEP = re.compile(r"([1-9][0-9]{0,11}) ?(ms|[smhdw])")
Count = Annotated[int, Field(ge=1, lt=1 << 31)]
SomeNames = Annotated[Names, Field(min_length=1)]


class AsOf(Section):
    time: Name
    side_time: Name | None = None

    @classmethod
    def expand(cls, data: Any) -> Any:
        return data if isinstance(data, dict) else {"time": data}

    @property
    def side_name(self) -> str:
        return self.side_time or self.time


class Join(Files):
    key: SomeNames
    side_key: SomeNames | None = None
    how: Literal["left", "inner"] = "left"
    prefix: str = ""
    as_of: AsOf | None = None
    many: Annotated[Name, Field(min_length=1)] | None = None
    features: dict[Name, Declared] = Field(default_factory=dict)

    @classmethod
    def expand(cls, data: Any) -> Any:
        if isinstance(data, dict) and data.keys() & {"on", "left_on", "right_on"}:
            raise ValueError("name the columns in `key`, and in `side_key` if they differ there.")
        return super().expand(data)

    @model_validator(mode="after")
    def _can_be_done(self) -> Self:
        if len(self.side_keys) != len(self.key):
            raise ValueError("give as many names in `side_key` as in `key`.")
        if self.as_of and self.many:
            raise ValueError("give `as_of` or `many`, not both. `history` lists earlier rows.")
        if any(declared.file for declared in self.features.values()):
            raise ValueError("only the source's columns can name files. Make this the source.")
        return self

    @property
    def side_keys(self) -> list[str]:
        return self.side_key or self.key

    def added(self, side_names: Iterable[str]) -> dict[str, str]:
        """For each side-table feature that the join adds to a row, its name in that row."""
        matched = [*self.side_keys]
        if self.as_of and self.prefix + self.as_of.side_name == self.as_of.time:
            matched.append(self.as_of.side_name)
        before = f"{self.many}/{self.prefix}" if self.many else self.prefix
        return {name: before + name for name in side_names if name not in matched}


class Map(Section):
    """A user's `function`, or a `tokenizer` that makes the ids `to` from the text `from`."""

    function: str | Callable[..., Any] | None = None
    features: SomeNames | None = None
    batch_size: Count | None = None
    tokenizer: PathName | None = None
    source: Annotated[Name, Field(alias="from")] = "text"
    to: Name = "ids"
    special_tokens: bool = True

    @classmethod
    def expand(cls, data: Any) -> Any:
        return data if isinstance(data, dict) else {"function": data}

    @model_validator(mode="after")
    def _is_one_kind(self) -> Self:
        if (self.function is None) == (self.tokenizer is None):
            raise ValueError("give a `function` or a `tokenizer`.")
        if self.tokenizer and self.features:
            raise ValueError("a `tokenizer` names its text in `from`, and not in `features`.")
        if self.function and self.model_fields_set & {"source", "to", "special_tokens"}:
            raise ValueError("`from`, `to` and `special_tokens` are for a `tokenizer`.")
        return self

    @property
    def names_read(self) -> list[str] | None:
        """The features that the map reads, or None if it reads all of them."""
        return [self.source] if self.tokenizer else self.features


class Pack(Section):
    """Packs the lists in `features`, such as token ids, into rows of a fixed `length`.

    `separator` is put after each source row. A single value is for the first feature, and the other
    features get 0 in that place.
    """

    features: SomeNames
    length: Annotated[int, Field(ge=1, le=1 << 24)]
    separator: StrictInt | dict[Name, bool | int | float] | None = None
    mode: Literal["concat", "fit"] = "concat"

    @model_validator(mode="after")
    def _separates_its_features(self) -> Self:
        if others := (self.separators or {}).keys() - set(self.features):
            raise ValueError(f'`separator` names "{min(others)}", which is not in `features`.')
        return self

    @property
    def separators(self) -> dict[str, Any] | None:
        given = self.separator
        return {self.features[0]: given} if isinstance(given, int) else given


class Deduplicate(Section):
    key: SomeNames | None = None

    @classmethod
    def expand(cls, data: Any) -> Any:
        return {} if data is True else data if isinstance(data, dict) else {"key": data}


class Splits(Section):
    """How rows are divided into splits: by `ratios`, by `time` with `until`, or `by` a column."""

    ratios: dict[SplitName, Annotated[float, Field(gt=0)]] = Field(default_factory=dict)
    key: SomeNames | None = None
    stratify: SomeNames | None = None
    time: Name | None = None
    until: dict[SplitName, Any] = Field(default_factory=dict)
    by: Name | None = None
    values: dict[SplitName, Annotated[list[Any], BeforeValidator(as_list)] | None] = Field(
        default_factory=dict
    )

    @field_validator("ratios")
    @classmethod
    def _sum_to_one(cls, ratios: dict[str, float]) -> dict[str, float]:
        if not math.isclose(total := math.fsum(ratios.values()), 1, abs_tol=1.01e-3):
            raise ValueError(f"the ratios add up to {total:g}. Make them add up to 1.")
        return ratios

    @model_validator(mode="after")
    def _one_way(self) -> Self:
        ways = [
            {"ratios"},
            {"ratios", "key"},
            {"ratios", "stratify"},
            {"time", "until"},
            {"by"},
            {"by", "values"},
        ]
        if {name for name in self.model_fields_set if getattr(self, name)} not in ways:
            raise ValueError(
                "give `ratios` (perhaps with `key` or `stratify`), or `time` with `until`, or `by` "
                "(perhaps with `values`)."
            )
        if None in list(self.until.values())[:-1] or list(self.values.values()).count(None) > 1:
            raise ValueError("only one split, in `until` the last, can take the rest with null.")
        return self

    @property
    def names(self) -> list[str]:
        """The names of the splits, or an empty list if a column's values name them."""
        return list(self.ratios or self.until or self.values)


class Sample(Section):
    fraction: Annotated[float, Field(gt=0, le=1)]
    where: str | None = None
    key: SomeNames | None = None
    weight: Name | None = None
    splits: SomeNames | None = None

    @classmethod
    def expand(cls, data: Any) -> Any:
        return data if isinstance(data, dict) else {"fraction": data}


class Group(Section):
    by: SomeNames
    order: Names = Field(default_factory=list)
    max: Count | None = None

    @classmethod
    def expand(cls, data: Any) -> Any:
        return data if isinstance(data, dict) else {"by": data}


class Windows(Section):
    length: Count
    time: Name | None = None
    entity: Names = Field(default_factory=list)
    stride: Count = 1
    targets: Names = Field(default_factory=list)
    horizon: Count = 1
    gap: Annotated[int, Field(ge=0, lt=1 << 31)] = 0
    static: Names = Field(default_factory=list)
    step: str | StrictInt | float | None = None

    @classmethod
    def expand(cls, data: Any) -> Any:
        return {"length": data} if type(data) is int else data

    @field_validator("step", mode="before")
    @classmethod
    def _is_a_distance(cls, step: Any) -> Any:
        is_number = type(step) in (int, float) and 0 < step < math.inf
        if not (step is None or is_number or (isinstance(step, str) and STEP.fullmatch(step))):
            raise ValueError(
                "give a number above 0, or a time such as 250ms, 30s, 15m, 1h, 1d, 1w."
            )
        return step

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        if self.model_fields_set & {"horizon", "gap"} and not self.targets:
            raise ValueError("name the features to forecast in `targets`.")
        if self.step is not None and self.time is None:
            raise ValueError("`step` needs `time`.")
        return self


class Explode(Section):
    features: SomeNames
    size: Annotated[list[Count], BeforeValidator(as_list), Field(min_length=1)] | None = None
    stride: Annotated[list[Count], BeforeValidator(as_list)] | None = None
    remainder: Literal["keep", "drop"] = "drop"
    by: Literal["character", "word"] | None = None
    index: Name | None = None

    @classmethod
    def expand(cls, data: Any) -> Any:
        return data if isinstance(data, dict) else {"features": data}

    @model_validator(mode="after")
    def _has_a_stride_for_each_size(self) -> Self:
        if self.stride and not (self.size and len(self.stride) in (1, len(self.size))):
            raise ValueError("give `size`, and one `stride` or one for each number in `size`.")
        return self
