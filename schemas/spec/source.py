"""The sections of a spec that say what is read: `source` and `features`."""

from collections.abc import Callable
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import (
    BeforeValidator,
    ConfigDict,
    Field,
    StrictInt,
    field_validator,
    model_validator,
)

from shardmill.schemas.dtypes import parse_dtype
from shardmill.schemas.spec.sections import (
    TRAIN,
    Missing,
    PathName,
    Scalar,
    Section,
    SplitName,
    as_list,
)

Options = TypeVar("Options", bound=Section)
# What stands for the path of a table that is a query's result.
QUERY = "the query"


class SoundOptions(Section):
    """How sound is decoded, whether a format reads it or a `file` feature names it."""

    sample_rate: Annotated[int, Field(ge=1, le=768_000)] | None = None
    channels: Literal[1, 2] = 1


class FormatOptions(SoundOptions):
    """How to read a file. Whatever is None is detected.

    Its other keys belong to the formats. `sources/registry.py` checks those.
    """

    model_config = ConfigDict(extra="allow")

    format: str | Callable[..., Any] | None = None
    decimal: Literal[".", ","] | None = None
    date_format: str | None = None
    missing: Missing = None
    pattern: str | None = None

    @property
    def given(self) -> dict[str, Any]:
        """The options that the spec sets, the formats' own included."""
        general = self.model_fields_set & FormatOptions.model_fields.keys()
        return {name: getattr(self, name) for name in sorted(general)} | (self.model_extra or {})

    def over(self, base: "FormatOptions") -> "FormatOptions":
        """These options, with those of `base` wherever none is given here."""
        return FormatOptions.model_construct(**base.given | self.given)

    def with_values(self, **values: Any) -> "FormatOptions":
        return FormatOptions.model_construct(**self.given | values)

    def own(self, kind: type[Options]) -> Options:
        """The options that belong to one format, validated as its options class `kind`."""
        keys = kind.spec_keys()
        return kind.model_validate({k: value for k, value in self.given.items() if k in keys})


class Files(FormatOptions):
    path: Annotated[list[PathName], BeforeValidator(as_list), Field(min_length=1)]

    @classmethod
    def expand(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return {"path": data}
        if isinstance(data.get("aligned"), dict):  # `aligned` takes the place of `path`.
            if data.keys() & {"path", "columns"}:
                raise ValueError(
                    "`aligned` names the features and their files, so leave out `path` and "
                    "`columns`. For splits, write `path: {train: {aligned: ...}, test: ...}`."
                )
            return {**data, "path": list(data["aligned"].values())}
        if "sql" in data:  # `sql` does too.
            if data.get("path", [QUERY]) != [QUERY]:
                raise ValueError(
                    "give `sql` or `path`, not both. For splits, write "
                    "`path: {train: {sql: ...}, test: {sql: ...}}`."
                )
            return {**data, "path": [QUERY]}
        return data


class Source(FormatOptions):
    path: Annotated[dict[SplitName, Files], Field(min_length=1)]

    @classmethod
    def expand(cls, data: Any) -> Any:
        data = Files.expand(data)
        if isinstance(aligned := data.get("aligned"), dict):
            rest = {key: value for key, value in data.items() if key != "aligned"}
            return {**rest, "path": {TRAIN: {"aligned": aligned}}}
        if "path" in data and not isinstance(data["path"], dict):
            return {**data, "path": {TRAIN: data["path"]}}
        return data


class Declared(Section):
    """What the spec says of one feature. Whatever is None is inferred."""

    dtype: str | None = None
    shape: tuple[Annotated[StrictInt, Field(ge=0)] | None, ...] | None = None
    ragged: bool | None = None
    optional: bool | None = None
    fill: Scalar | None = None
    missing: Missing = None
    date_format: str | None = None
    encoding: Literal["raw", "tensor"] | None = None
    file: Literal["image", "audio", "text", "bytes"] | None = None
    root: PathName | None = None
    suffix: str | None = None

    @model_validator(mode="after")
    def _completes_a_path(self) -> Self:
        if not self.file and (self.root or self.suffix):
            raise ValueError("`root` and `suffix` complete a file's path, so give `file` too.")
        return self

    @classmethod
    def expand(cls, data: Any) -> Any:
        return {"dtype": data} if isinstance(data, str) else data

    @field_validator("dtype")
    @classmethod
    def _known_dtype(cls, value: str | None) -> str | None:
        return value and parse_dtype(value).name

    @field_validator("shape", mode="before")
    @classmethod
    def _minus_one_is_unknown(cls, value: Any) -> Any:
        return value if value is None else [None if dim == -1 else dim for dim in as_list(value)]
