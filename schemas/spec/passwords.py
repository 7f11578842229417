"""Finds the passwords in a spec's connections, so that they are never stored or shown."""

import re
from typing import Any
from urllib.parse import unquote

_KEY = r"\w*(?:password|passwd|pwd|token|secret)"
_IN_QUERY = re.compile(rf"(?<=[?&]){_KEY}=([^&]*)&?", re.IGNORECASE)
_AS_KEYWORD = re.compile(rf"(?<![^\s;]){_KEY}\s*=\s*('(?:\\.|[^'])*'|\S*)\s*", re.IGNORECASE)
# A host, perhaps a port and a path, and then the query, whose values may hold an `@`.
_AFTER_USER = re.compile(r"[^/@:?]*(:\d*)?(/[^@?]*)?(\?.*)?", re.DOTALL)


def without_password(connection: str) -> str:
    return _split_passwords(connection)[0]


def scrubbed(message: str, connection: str) -> str:
    """A database driver's message with the connection's passwords, and pieces of them, masked."""
    found = _split_passwords(connection)[1]
    pieces = {piece for own in found for piece in (own, unquote(own), *re.split(r"[@/:?#&=]", own))}
    for piece in sorted(filter(None, pieces), key=len, reverse=True):
        message = re.sub(rf"(?<!\w){re.escape(piece)}(?!\w)", "***", message)
    return message


def _split_passwords(connection: str) -> tuple[str, list[str]]:
    """Splits a connection string into the string without its passwords, and those passwords.

    A password may hold any character, whether or not it is percent-encoded.
    """
    scheme, mark, rest = connection.partition("://")
    if not mark and (found := _AS_KEYWORD.findall(connection)):
        return _AS_KEYWORD.sub("", connection).rstrip("; "), found
    start, rest, found = (scheme + mark, rest, []) if mark else ("", connection, [])
    has_no_user = "@" not in rest.partition("/")[0] and _AFTER_USER.fullmatch(rest)
    signs = [] if has_no_user else [at for at, letter in enumerate(rest) if letter == "@"]
    last_in_host = rest.partition("/")[0].rfind("@")
    ends = [at for at in signs if at >= last_in_host and _AFTER_USER.fullmatch(rest, at + 1)]
    if signs and ":" in (user := rest[: (end := ends[0] if ends else signs[-1])]):
        name, _, password = user.partition(":")
        start, rest, found = start + name, rest[end:], [password]
    if more := _IN_QUERY.findall(rest):
        rest = _IN_QUERY.sub("", rest).rstrip("?&")
    return start + rest, [*found, *more]


def may_hold_password(value: Any) -> bool:
    """Whether an invalid spec value might hold a password, so that an error must not show it."""
    if isinstance(value, dict):
        return bool({"connection", "password"} & value.keys()) or may_hold_password(
            [*value.values()]
        )
    if isinstance(value, list):
        return any(map(may_hold_password, value))
    return isinstance(value, str) and without_password(value) != value


def without_passwords(data: dict[str, Any]) -> dict[str, Any]:
    """A copy of a spec's data in which no `connection` of `source` or `join` has a password."""

    def cleaned(value: Any, key: Any = None) -> Any:
        if isinstance(value, dict):
            return {own: cleaned(member, own) for own, member in value.items()}
        if isinstance(value, list):
            return list(map(cleaned, value))
        return without_password(value) if key == "connection" and isinstance(value, str) else value

    return data | {key: cleaned(data[key]) for key in ("source", "join") if key in data}
