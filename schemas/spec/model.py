"""The spec: what a build reads, and what it does to it. docs/spec.md is its manual."""

import math
from collections.abc import Callable
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    ByteSize,
    Field,
    field_validator,
    model_validator,
)

from shardmill.schemas.errors import quoted
from shardmill.schemas.spec.expect import Expect
from shardmill.schemas.spec.history import History
from shardmill.schemas.spec.operations import (
    Deduplicate,
    Explode,
    Group,
    Join,
    Map,
    Pack,
    Sample,
    Splits,
    Windows,
)
from shardmill.schemas.spec.sections import (
    TRAIN,
    Name,
    Names,
    PathName,
    Scalar,
    Section,
    UnknownKeyError,
    as_list,
    check_split_name,
    without_unset,
)
from shardmill.schemas.spec.source import Declared, FormatOptions, Source

__all__ = [
    "TRAIN", "Declared", "FormatOptions", "Name", "Names", "PathName", "Scalar", "Section", "Spec",
    "UnknownKeyError", "as_list", "check_split_name",
]  # fmt: skip


class Output(Section):
    shards: Annotated[int, Field(ge=1, le=99_999)] | None = None
    compression: Literal["gzip", "none"] = "gzip"
    shuffle: bool | list[Name] | None = None
    seed: Annotated[int, Field(ge=-(1 << 63), lt=1 << 64)] = 0
    block_size: Annotated[ByteSize, Field(ge=1 << 10, le=8 << 20)] | None = None
    transform_fn: bool = True

    @field_validator("compression", mode="before")
    @classmethod
    def _any_case(cls, value: Any) -> Any:
        return "none" if value is None else str(value).lower()

    @field_validator("shuffle", mode="before")
    @classmethod
    def _one_split(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value


class Partition(Section):
    """`by` is a column of the source, or the key of its `key=value` folders."""

    by: Name
    retain: Annotated[int, Field(ge=1)] | None = None

    @classmethod
    def expand(cls, data: Any) -> Any:
        return data if isinstance(data, dict) else {"by": data}


class Rejects(Section):
    max_rows: Annotated[int, Field(ge=0)] | None = None
    max_fraction: Annotated[float, Field(ge=0, le=1)] | None = None

    def budget(self, rows_read: int) -> int:
        """The most rows that may be rejected. Where both limits are given, both hold."""
        limits = [self.max_rows] if self.max_rows is not None else []
        if self.max_fraction is not None:
            limits.append(math.floor(self.max_fraction * rows_read + 1e-9))
        return min(limits, default=0)


class Spec(Section):
    source: Source | None = None
    features: dict[Name, Declared] = {}
    join: Annotated[list[Join], BeforeValidator(as_list)] = []
    map: Annotated[list[Map], BeforeValidator(as_list)] = []
    history: Annotated[list[History], BeforeValidator(as_list)] = []
    filter: Annotated[list[str | Callable[..., Any]], BeforeValidator(as_list)] = []
    deduplicate: Deduplicate | None = None
    splits: Splits | None = None
    sample: Sample | None = None
    windows: Windows | None = None
    explode: Explode | None = None
    group: Group | None = None
    pack: Pack | None = None
    # `transforms.chains` reads the entries.
    transforms: dict[Name, Any] = {}
    fitted_from: PathName | None = None
    preprocessing_fn: str | Callable[..., Any] | None = None
    drop: Names = []
    label: Names = []
    partition: Partition | None = None
    output: Output = Field(default_factory=Output)
    rejects: Rejects = Field(default_factory=Rejects)
    expect: Expect = Field(default_factory=Expect)

    @classmethod
    def expand(cls, data: Any) -> Any:
        return without_unset(data)

    @model_validator(mode="after")
    def _agrees_with_itself(self) -> Self:
        if both := [name for name in self.label if name in self.drop]:
            raise ValueError(f"{quoted(both[0])} is both the label and in `drop`. Keep one.")
        reshaping = ("windows", "explode", "group", "pack")
        if (given := [key for key in reshaping if getattr(self, key)])[1:]:
            raise ValueError(f"give `{given[0]}` or `{given[1]}`, not both.")
        return self

    @property
    def shuffled(self) -> bool | list[str]:
        """The splits that are written in a random order; True for all."""
        if self.output.shuffle is None:
            return [TRAIN] if self.splits else []
        return self.output.shuffle

    def shuffles(self, split: str) -> bool:
        return self.shuffled if isinstance(self.shuffled, bool) else split in self.shuffled
