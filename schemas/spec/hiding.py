"""Decides what of a spec is stored and shown: only what is known to be harmless.

Shardmill knows what its own keys mean. What it merely hands to a database or to a user's code may
be a secret, whatever its name.
"""

import hashlib
import re
from collections.abc import Mapping
from typing import Any

from shardmill.schemas.spec.connections import MASK, harmless_part, is_url
from shardmill.schemas.spec.places import Location, Place, place_of
from shardmill.schemas.spec.variables import VARIABLE, names_in

_NUMBER_OR_TIME = re.compile(
    r"[-+]?\d{0,10}\.?\d{1,10}([eE][-+]?\d+)?|true|false|\d{4}-\d\d(-\d\d([T ][\d:.+Z-]+)?)?"
)
# To mask anything shorter would garble messages, and hide nothing that can't be guessed.
_SHORTEST_SECRET = 4


def stored_form(at: Location, written: Any, value: Any) -> Any:
    """What stands for a value wherever its spec is stored or shown.

    `written` is the value before its variables were filled in.
    """
    place = place_of(at)
    if place is Place.FORMAT_OPTION and not isinstance(value, bool | None):
        return _variables_only(written) if isinstance(written, str) else MASK
    if not isinstance(value, str):
        return value
    if place is Place.CONNECTION and harmless_part(value) != value:
        return harmless_part(written) if is_url(written) else _variables_only(written)
    if place is Place.PATH:
        return harmless_path(value)
    if names_in(written) and not _NUMBER_OR_TIME.fullmatch(value):
        if place is Place.PARAMETER:
            return written
        if place is Place.STEP_ARGUMENT:  # By the hash, an append notices another value.
            return f"{written} #{slow_hash(value, written)[:8]}"
    return value


def hidden_texts(at: Location, written: Any, variables: Mapping[str, Any]) -> dict[str, str]:
    """The texts in a value that isn't stored, each with what a message shows in its place."""
    given = {str(variables[name]): f"${{{name}}}" for name in names_in(str(written))}
    hidden = given or {str(written): f"<{[key for key in at if isinstance(key, str)][-1]}>"}
    return {text: label for text, label in hidden.items() if len(text) >= _SHORTEST_SECRET}


def harmless_path(path: str) -> str:
    """A path, less the credentials and parameters that it has if it is a URL."""
    if not is_url(path) or path.startswith("file://"):
        return path
    # An object's name may hold any sign, and in a pattern `?` is any one letter.
    is_object = re.match(r"(s3a?|gc?s)://[^/@:]*(/|$)", path, re.IGNORECASE)
    return re.split(r"\?[\w-]{3,}=", path)[0] if is_object else harmless_part(path)


def slow_hash(secret: str, salt: str) -> str:
    """A hash that is made for passwords, so that storing it doesn't make guessing one cheap."""
    secret_bytes, salt_bytes = (text.encode(errors="surrogatepass") for text in (secret, salt))
    return hashlib.scrypt(secret_bytes, salt=salt_bytes, n=1 << 14, r=8, p=1).hex()


def _variables_only(text: str) -> str:
    """Masks all of a text but its `${NAME}`s."""
    variable_or_other = rf"({VARIABLE.pattern})|(?s:(?!{VARIABLE.pattern}).)+"
    return re.sub(variable_or_other, lambda match: match[1] or MASK, text)
