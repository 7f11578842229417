"""The options that the formats of text share."""

import codecs
import string
from typing import Annotated

from pydantic import Field, field_validator

from shardmill.schemas.errors import quoted
from shardmill.schemas.spec.sections import Names, Section

# As a `delimiter`: any run of spaces and tabs.
WHITESPACE = "whitespace"


class TextOptions(Section):
    encoding: str | None = None

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, value: str | None) -> str | None:
        try:
            return value and ("".encode(value), codecs.lookup(value).name)[1]
        except LookupError:
            raise ValueError(
                f"{quoted(value)} is not an encoding, such as utf-8, utf-16 or windows-1252."
            ) from None


class TableOptions(Section):
    """For rows of cells, perhaps under a header."""

    strip_spaces: bool = True
    header: bool | None = None
    columns: Names | None = None
    skip_rows: Annotated[int, Field(ge=0)] | None = None
    skip_footer: Annotated[int, Field(ge=0)] | None = None


class CsvOptions(TextOptions, TableOptions):
    delimiter: str | None = None
    quote: bool | None = None
    escape: str | None = None
    comment: str | None = None

    @field_validator("delimiter")
    @classmethod
    def _usual_spelling(cls, value: str | None) -> str | None:
        spellings = {"\\t": "\t", "tab": "\t", ", ": ",", "; ": ";", "\\s+": WHITESPACE}
        return spellings.get(value or "", value)

    @field_validator("delimiter", "comment", "escape")
    @classmethod
    def _within_a_line(cls, value: str | None) -> str | None:
        if value is not None and (not value or set(value) & set('"\r\n')):
            raise ValueError(
                f"{quoted(value)} must be one or more characters, without a quote or a line end."
            )
        return value

    @field_validator("escape")
    @classmethod
    def _one_character(cls, value: str | None) -> str | None:
        if value is not None and (len(value) > 1 or value not in string.punctuation):
            raise ValueError(f"{quoted(value)} is not one punctuation mark, such as '\\'.")
        return value
