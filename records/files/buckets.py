"""The five requests that an object store's client must make, and what their errors mean."""

import errno
import re
from collections.abc import Callable, Sequence
from typing import IO, Literal, Protocol, TypeVar

import tenacity

from shardmill.records.files.store import Status, StoreError
from shardmill.schemas.spec.connections import harmless_part

T = TypeVar("T")
FIRST_PAUSE_SECONDS = 0.25
# A large upload goes in parts of this size, each of which can be sent again alone.
PART_BYTES = 8 << 20
_MAX_ATTEMPTS = 5

# A write's precondition: the version that the object must have, None if it must be absent, or ANY.
Condition = str | Literal[False] | None
ANY: Condition = False
# A listing's objects by key, and the prefixes that stand for its folders.
Listing = tuple[dict[str, Status], list[str]]


class Client(Protocol):
    """The requests to an object store. Its library retries them, and raises its own errors."""

    keys_a_delete: int

    def head(self, bucket: str, key: str) -> Status: ...

    def get(self, bucket: str, key: str, offset: int, length: int | None) -> bytes: ...

    def put(self, bucket: str, key: str, file: IO[bytes], size: int, only: Condition) -> None: ...

    def listing(self, bucket: str, prefix: str, deep: bool, limit: int | None) -> Listing: ...

    def delete(self, bucket: str, keys: Sequence[str]) -> None: ...

    def is_worth_repeating(self, error: BaseException) -> bool:
        """Whether an error may be temporary, although the library doesn't retry it."""

    def http_status(self, error: Exception) -> int | None:
        """The HTTP status that an error stands for, or None if it isn't the store's.

        A broken connection counts as 503, and missing credentials as 401.
        """


class Refused(StoreError):
    """The store answered a request with an HTTP status that no retry will change."""

    status = 0


def requested(client: Client, url: str, request: Callable[[], T]) -> T:
    """Makes a request, with retries, and translates the client library's errors.

    A missing or forbidden object raises an OSError, and any other failure of the store a
    StoreError.
    """
    repeating = tenacity.Retrying(
        retry=tenacity.retry_if_exception(client.is_worth_repeating),
        wait=tenacity.wait_exponential(FIRST_PAUSE_SECONDS),
        stop=tenacity.stop_after_attempt(_MAX_ATTEMPTS),
        reraise=True,
    )
    try:
        return repeating(request)
    except Exception as error:
        if (status := client.http_status(error)) is None:
            raise
        raise _failure(status, url, _first_line(error)) from error


def is_temporary(status: int) -> bool:
    """Whether a request that got this HTTP status may succeed if it is made again."""
    return status >= 500 or status in (408, 429)


def _failure(status: int, url: str, cause: str) -> Exception:
    denied = f"Access is denied, so check the credentials ({cause})"
    if status == 404:
        return FileNotFoundError(errno.ENOENT, "No such object or bucket", url)
    if status == 403:
        return PermissionError(errno.EACCES, denied, url)
    if is_temporary(status):
        return StoreError(
            f"{url}: the store kept failing, last with: {cause}.\n"
            "This is an outage of the store or the network. Try again later."
        )
    refused = Refused(f"{url}: {denied if status == 401 else cause}.")
    refused.status = status
    return refused


def _first_line(error: Exception) -> str:
    line = (str(error).strip() or type(error).__name__).splitlines()[0]
    # An endpoint or a proxy may have a password, and a request's URL a token.
    return re.sub(r"https?://[^\s\"']+", lambda url: harmless_part(url[0]), line)[:300].rstrip(".")
