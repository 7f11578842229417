"""Finds what is harmless in a connection or a URL. Nothing else of one is stored or shown."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote

MASK = "***"
# The parameters that say where a database is and how to talk to it. Most are libpq's.
_HARMLESS_KEYS = frozenset((
    "application_name", "catalog", "channel_binding", "client_encoding", "connect_timeout",
    "database", "dataset", "db", "dbname", "fallback_application_name", "gssdelegation",
    "gssencmode", "gsslib", "host", "hostaddr", "keepalives", "keepalives_count", "keepalives_idle",
    "keepalives_interval", "krbsrvname", "load_balance_hosts", "passfile", "port", "project",
    "require_auth", "requirepeer", "role", "schema", "service", "ssl_max_protocol_version",
    "ssl_min_protocol_version", "sslcert", "sslcertmode", "sslcompression", "sslcrl", "sslcrldir",
    "sslkey", "sslmode", "sslnegotiation", "sslrootcert", "sslsni", "target_session_attrs",
    "tcp_user_timeout", "user", "warehouse",
))  # fmt: skip
_HARMLESS_SETTINGS = re.compile(
    r"options=(-c[ +]?(search_path|statement_timeout|timezone|role)=[\w,./]+[ +]?)+", re.IGNORECASE
)
_CREDENTIAL_KEY = re.compile(r".*(password|passwd|pwd|token|secret|[_-]key|(api|private)key)", re.I)
_SCHEME = re.compile(r"\s*[a-zA-Z][\w+.:-]*://")
# Other services take a token in place of the user's name.
_HAS_PLAIN_USERS = re.compile(r"\s*postgres(ql)?(\+\w+)?://", re.IGNORECASE)
# A host, perhaps a port and a path, and then the parameters, whose values may hold an `@`.
_AFTER_USER = re.compile(r"[^/@:?;]*(:\d*)?(/[^@?;]*)?([?;].*)?", re.DOTALL)
_VARIABLE = r"\$\{[^{}]*\}"
_HOST = rf"(\[[\w:.%]*\]|([\w.%-]|{_VARIABLE})*)(:(\d*|{_VARIABLE}))?"
_PLACE = re.compile(rf"({_HOST}(,{_HOST})*(/[^?;&#]*)?)([?;&#].*)?", re.DOTALL)
_PARAMETER = re.compile(r"""[?;&#]((?:=\{[^}]*\}|='[^']*'|="[^"]*"|[^?;&#])*)""")


@dataclass(frozen=True, repr=False)
class Connection:
    """A connection string that loses its secrets when it is pickled.

    So neither a scratch file nor a job's graph can hold them. `hidden` is as for `masked`, and has
    the other secrets that the database may repeat in an error.
    """

    text: str
    hidden: Mapping[str, str] = field(default_factory=dict)

    def __reduce__(self) -> tuple[Any, ...]:
        return Connection, (harmless_part(self.text), self.hidden)

    def reduce_whole(self) -> tuple[Any, ...]:
        """Takes the place of `__reduce__` in a pickle that only a child process reads."""
        return Connection, (self.text, self.hidden)

    @property
    def identity(self) -> str:
        """What tells one database from another, to be hashed. A new password doesn't change it.

        An unknown parameter stays, since it may choose other rows.
        """
        return _divide(self.text, keeps_unknown=True)[0]

    def scrubbed(self, message: str) -> str:
        """A database driver's message, with the secrets and any pieces of them masked."""
        secrets = _divide(self.text)[1]
        pieces = {piece for secret in secrets for piece in re.split(r"[@/:?#&=;\s]", secret)}
        every = filter(None, {*secrets, *map(unquote, secrets), *pieces})
        return masked(message, {**dict.fromkeys(every, MASK), **self.hidden})


def masked(message: str, hidden: Mapping[str, str]) -> str:
    """Replaces each key of `hidden` in a message by its value, unless it is a part of a word."""
    if not hidden:
        return message
    longest_first = "|".join(map(re.escape, sorted(hidden, key=len, reverse=True)))
    return re.sub(rf"(?<!\w)(?:{longest_first})(?!\w)", lambda match: hidden[match[0]], message)


def is_url(text: str) -> bool:
    return _SCHEME.match(text) is not None


def harmless_part(connection: str) -> str:
    """The scheme, host, path and known parameters, and each `${NAME}` that stands for a secret."""
    return _divide(connection)[0]


def _divide(connection: str, *, keeps_unknown: bool = False) -> tuple[str, list[str]]:
    """Divides a connection string into its harmless part, and the texts that this leaves out."""
    if not (scheme := _SCHEME.match(connection)):
        return MASK, [connection]
    rest = connection[scheme.end() :]
    if rest.startswith("/"):  # A file's name may hold any character.
        user, place = "", re.split(r"[?;](?=[\w.-]+=)", rest)[0]
    else:
        user, rest = _split_user(rest)
        if not (found := _PLACE.fullmatch(rest)):
            return scheme[0] + MASK, [user, rest]
        place = found[1]
    name, _, password = user.partition(":")
    is_plain = keeps_unknown or _HAS_PLAIN_USERS.match(connection)
    kept_name = name if is_plain or _is_variable(name) else ""
    kept_user = kept_name + (f":{password}" if _is_variable(password) else "")
    secrets, kept = [password, "" if kept_name else name], []
    for parameter in _PARAMETER.findall(rest[len(place) :]):
        key, equals, value = parameter.partition("=")
        is_known = key.lower() in _HARMLESS_KEYS or _HARMLESS_SETTINGS.fullmatch(unquote(parameter))
        is_kept = is_known or (keeps_unknown and not _CREDENTIAL_KEY.fullmatch(key))
        if equals and (is_kept or _is_variable(value)):
            kept.append(parameter)
        else:
            secrets.append(value if equals else key)
    mark, separator = (";", ";") if rest[len(place) :].startswith(";") else ("?", "&")
    parameters = mark + separator.join(kept) if kept else ""
    return scheme[0] + (f"{kept_user}@" if kept_user else "") + place + parameters, secrets


def _split_user(rest: str) -> tuple[str, str]:
    """Splits what follows a URL's scheme at the `@` that ends the user and the password.

    A password may hold any character, whether or not it is percent-encoded.
    """
    authority = rest.partition("/")[0]
    if "@" not in re.split(r"[?;]\w+=", authority)[0] and _AFTER_USER.fullmatch(rest):
        return "", rest
    signs = [at for at, letter in enumerate(rest) if letter == "@"]
    if not signs:
        return "", rest
    last_in_host = re.split(r";\w+=", authority)[0].rfind("@")
    ends = (at for at in signs if at >= last_in_host and _AFTER_USER.fullmatch(rest, at + 1))
    end = next(ends, signs[-1])
    return rest[:end], rest[end + 1 :]


def _is_variable(text: str) -> bool:
    return re.fullmatch(_VARIABLE, text) is not None
