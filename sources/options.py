"""Checks the options that a spec gives beside a path against the formats that own them."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from pydantic import ValidationError

from shardmill.schemas.errors import UsageError, quoted, suggestion
from shardmill.schemas.spec.file import SpecFile, explain
from shardmill.schemas.spec.places import Location
from shardmill.schemas.spec.source import FormatOptions, SoundOptions
from shardmill.sources.format import SourceFile
from shardmill.sources.registry import FORMATS, format_of
from shardmill.user_code.references import CodeFinder, is_reference

_FOR_ANY_FORMAT = FormatOptions.model_fields.keys() - SoundOptions.model_fields.keys()


@dataclass(frozen=True)
class Resolved:
    """The options of one split or side table, as resolved on the caller's machine.

    Attributes:
      format: The name of the format that the options ask for, if any.
      values: As `SourceFile.resolved`.
    """

    format: str | None = None
    values: dict[str, Any] = field(default_factory=dict)


def check_keys(spec_file: SpecFile) -> None:
    """Raises for an option that no format has, or with a value that none accepts."""
    for location, entry in _entries(spec_file):
        for key, value in (entry.model_extra or {}).items():
            kinds = [f.options for f in FORMATS.values() if key in f.options.spec_keys()]
            if not kinds:
                known = [
                    *entry.spec_keys(),
                    *(k for f in FORMATS.values() for k in f.options.spec_keys()),
                ]
                advice = suggestion(key, known)
                if is_reference(entry.format) and not advice.startswith("Did"):
                    advice = "Put your function's own arguments under `options`."
                message = f"unknown key {quoted(key)}. {advice}"
                raise spec_file.error((*location, key), message)
            problems = [_problem(kind, {key: value}) for kind in dict.fromkeys(kinds)]
            if all(problems):
                raise spec_file.error((*location, key), problems[0])


def resolve(options: FormatOptions, finder: CodeFinder, location: Location) -> Resolved:
    """Settles the format that options ask for, and loads the code or files that they name."""
    finder.spec_file.check_filled(location[0])
    where = finder.spec_file.where(*location, "format")
    name = next((n for n, f in FORMATS.items() if f.is_implied(options)), None)
    if name is None and options.format is not None:
        check_name(name := str(options.format), where)
    values = {n: format_.resolve(options, finder, where) for n, format_ in FORMATS.items()}
    return Resolved(name, {n: value for n, value in values.items() if value is not None})


def check_name(name: str, where: str) -> None:
    if name not in (known := [n for n, format_ in FORMATS.items() if format_.is_public]):
        raise UsageError(
            f"{where}: {quoted(name)} is not a format. {suggestion(name, known)} "
            "For a function of your own, write `FILE.py:NAME`."
        )


def check_useful(file: SourceFile, own: FormatOptions | None, spec_file: SpecFile) -> None:
    """Refuses an option that would silently do nothing for the source's only format."""
    source = spec_file.spec.source
    assert source is not None
    given = (file.options if len(source.path) == 1 or own is None else own).given.keys()
    usable = {*_FOR_ANY_FORMAT, *format_of(file).options.spec_keys()}
    if any(declared.file == "audio" for declared in spec_file.spec.features.values()):
        usable |= SoundOptions.model_fields.keys()
    if file.format and (key := min(given - usable, default=None)):
        message = f"this option means nothing for {file.name}, which is {file.format}. Remove it."
        raise spec_file.error(("source", key), message)


def _entries(spec_file: SpecFile) -> Iterator[tuple[Location, FormatOptions]]:
    if source := spec_file.spec.source:
        yield ("source",), source
        yield from ((("source", "path", split), own) for split, own in source.path.items())
    yield from ((("join", at), join) for at, join in enumerate(spec_file.spec.join))


def _problem(kind: Any, given: dict[str, Any]) -> str:
    try:
        kind.model_validate(given)
    except ValidationError as error:
        return explain(error)[1]
    return ""
