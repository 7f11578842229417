"""Features that a file's path gives to each of its rows."""

import re
import urllib.parse

from shardmill.schemas.errors import DataError, UsageError, quoted

_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


def partition_of(folders: list[str]) -> dict[str, str | None]:
    """The columns that Hive-style `key=value` folders give to the files in them."""
    pairs = (
        map(urllib.parse.unquote, folder.split("=", 1)) for folder in folders if "=" in folder[1:]
    )
    return {key: None if value in ("", _HIVE_NULL) else value for key, value in pairs}


def matched(pattern: str, path: str, name: str) -> dict[str, str | None]:
    """The values that a path gives to the fields of a `pattern`. Raises if it doesn't match.

    A pattern is a template such as `{label}_{take}.wav`, or a regular expression with named groups.
    `name` is what messages call the file.
    """
    expression = pattern
    if "(?P<" not in pattern:
        parts = re.split(r"(\{\w+\}|\*+)", pattern)
        wild = {
            part: f"(?P<{part[1:-1]}>[^/]+?)" if part[0] == "{" else "[^/]*" for part in parts[1::2]
        }
        expression = "(?:^|/)" + "".join(wild.get(part) or re.escape(part) for part in parts) + "$"
    try:
        compiled = re.compile(expression)
    except re.error as error:
        raise UsageError(
            f"`source.pattern`: {quoted(pattern)} can't be read: {error.msg}."
        ) from None
    if not compiled.groupindex:
        raise UsageError(
            "`source.pattern` names no feature. Write one such as `{label}_{take}.wav`."
        )
    if (match := compiled.search(path)) is None:
        raise DataError(
            f"{name} doesn't match the pattern {quoted(pattern)}. Change either of them."
        )
    return match.groupdict()
