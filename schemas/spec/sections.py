"""What the sections of a spec are made of."""

import re
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    StrictBool,
    StrictInt,
    model_validator,
)

from shardmill.schemas.errors import quoted, suggestion

TRAIN = "train"
_SPLIT_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,99}")

Scalar = StrictBool | StrictInt | float | str


def as_list(value: Any) -> Any:
    """Lets one item stand for a list of one."""
    return value if value is None or isinstance(value, list | tuple) else [value]


def without_unset(data: Any) -> Any:
    """Drops the keys whose value is false or null, as when all of a section is commented out."""
    if not isinstance(data, dict):
        return data
    return {key: value for key, value in data.items() if value is not None and value is not False}


def check_split_name(name: str) -> str:
    if not isinstance(name, str) or not _SPLIT_NAME.fullmatch(name):
        raise ValueError(
            f"{quoted(name)} can't name a split. Use letters, digits, `_`, `-` and `.` only."
        )
    return name


def _name(value: Any) -> Any:
    """Turns a whole number into text, since YAML reads a column name such as 2020 as a number."""
    return str(value) if isinstance(value, int) and not isinstance(value, bool) else value


def _path(value: Any) -> Any:
    return value.__fspath__() if hasattr(value, "__fspath__") else value


Name = Annotated[str, BeforeValidator(_name)]
Names = Annotated[list[Name], BeforeValidator(as_list)]
PathName = Annotated[str, BeforeValidator(_path), Field(min_length=1)]
SplitName = Annotated[Name, AfterValidator(check_split_name)]
Missing = Annotated[list[Scalar] | None, BeforeValidator(as_list)]


class Section(BaseModel):
    """A part of the spec. An unknown key is an error that suggests the nearest one."""

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, data: Any) -> Any:
        data = cls.expand(data)
        if not isinstance(data, dict) or cls.model_config.get("extra") == "allow":
            return data
        for key in data:
            if key not in cls.spec_keys():
                raise UnknownKeyError(key, suggestion(key, cls.spec_keys()))
        return data

    @classmethod
    def spec_keys(cls) -> list[str]:
        return [field.alias or name for name, field in cls.model_fields.items()]

    @classmethod
    def expand(cls, data: Any) -> Any:
        """Turns the section's short form, if it has one, into a map."""
        return data


class UnknownKeyError(ValueError):
    def __init__(self, key: Any, advice: str) -> None:
        super().__init__(f"unknown key {quoted(key)}. {advice}")
        self.key = key
