"""Finds the passwords in a spec's connections, so that they are never stored or shown."""

import re
from typing import Any
from urllib.parse import unquote

# A password may hold an `@` that should have been escaped, so it reaches to the last one.
_IN_USER = re.compile(r"^((?:[\w+.-]+://)?[^:/@?=]*):(?!//)((?:(?![?&]\w+=).)*)(?=@)", re.DOTALL)
_AS_OPTION = re.compile(
    r"(?<![^?&; ])\w*(?:password|passwd|pwd|token|secret)=('[^']*'|[^&; ]*)[&; ]?", re.IGNORECASE
)


def without_password(connection: str) -> str:
    bare = _AS_OPTION.sub("", _IN_USER.sub(r"\1", connection))
    return bare if bare == connection else bare.rstrip("?&; ")


def scrubbed(message: str, connection: str) -> str:
    """A driver's message, less the connection's passwords and any pieces of them."""
    found = [match[2] for match in _IN_USER.finditer(connection)] + _AS_OPTION.findall(connection)
    pieces = {piece for own in found for piece in (own, unquote(own), *re.split(r"[@/:?#]", own))}
    for piece in sorted(filter(None, pieces), key=len, reverse=True):
        message = re.sub(rf"(?<!\w){re.escape(piece)}(?!\w)", "***", message)
    return message


def without_passwords(data: dict[str, Any]) -> dict[str, Any]:
    """Of a whole spec."""

    def cleaned(value: Any, key: Any = None) -> Any:
        if isinstance(value, dict):
            return {own: cleaned(member, own) for own, member in value.items()}
        if isinstance(value, list):
            return list(map(cleaned, value))
        return without_password(value) if key == "connection" and isinstance(value, str) else value

    return data | {key: cleaned(data[key]) for key in ("source", "join") if key in data}
