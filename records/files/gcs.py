"""Google Cloud Storage, with the application default credentials or STORAGE_EMULATOR_HOST.

Without any credentials, requests go unsigned, which a public bucket answers.
"""

import contextlib
import http.client
import os
import threading
from collections.abc import Sequence
from typing import IO, Any

import requests
import urllib3
from google.api_core.exceptions import GoogleAPICallError, RetryError
from google.api_core.retry import Retry
from google.auth.exceptions import (
    DefaultCredentialsError,
    GoogleAuthError,
    RefreshError,
    TransportError,
)
from google.cloud.storage import Client
from google.cloud.storage.exceptions import DataCorruption, InvalidResponse

from shardmill.records.files import buckets
from shardmill.records.files.buckets import ANY, Condition, Listing
from shardmill.records.files.store import Status

# How long a request or a part is retried, and how long one attempt at a part may take.
RETRY_SECONDS, PART_SECONDS = 120.0, 100.0
_BROKEN = (
    ConnectionError,
    DataCorruption,
    RetryError,
    TransportError,
    http.client.HTTPException,
    requests.ConnectionError,
    requests.Timeout,
    requests.exceptions.ChunkedEncodingError,
    urllib3.exceptions.HTTPError,
)


class GcsClient:
    """A `buckets.Client` for Google Cloud Storage. It connects on first use."""

    keys_a_delete = 100

    def __init__(self) -> None:
        self._made: Any = None
        self._making = threading.Lock()

    def _bucket(self, name: str) -> Any:
        with self._making:
            self._made = self._made or _connect()
        return self._made.bucket(name)

    @property
    def _retry(self) -> Retry:
        return Retry(self._is_retryable, buckets.FIRST_PAUSE_SECONDS, 20, timeout=RETRY_SECONDS)

    def head(self, bucket: str, key: str) -> Status:
        blob = self._bucket(bucket).blob(key)
        blob.reload(retry=self._retry)
        return _status(blob)

    def get(self, bucket: str, key: str, offset: int, length: int | None) -> bytes:
        # Raw, or an object whose content encoding is gzip would arrive inflated, and whole.
        content: bytes = (
            self._bucket(bucket)
            .blob(key)
            .download_as_bytes(
                start=offset if offset or length else None,
                end=None if length is None else offset + length - 1,
                raw_download=True,
                retry=self._retry,
            )
        )
        return content

    def put(self, bucket: str, key: str, file: IO[bytes], size: int, only: Condition) -> None:
        generation = None if only is ANY else int(only or 0)
        blob = self._bucket(bucket).blob(key, chunk_size=buckets.PART_BYTES)
        blob.upload_from_file(
            file, size=size, if_generation_match=generation, retry=self._retry, timeout=PART_SECONDS
        )

    def listing(self, bucket: str, prefix: str, deep: bool, limit: int | None) -> Listing:
        blobs = self._bucket(bucket).list_blobs(
            prefix=prefix, delimiter=None if deep else "/", max_results=limit, retry=self._retry
        )
        return {blob.name: _status(blob) for blob in blobs}, list(blobs.prefixes)

    def delete(self, bucket: str, keys: Sequence[str]) -> None:
        own = self._bucket(bucket)
        # A batch isn't retried, and reports only one failure. If it fails, keys are deleted singly.
        with contextlib.suppress(GoogleAPICallError, ValueError, *_BROKEN):
            with own.client.batch():
                own.delete_blobs(keys)
            return
        own.delete_blobs(keys, on_error=lambda _: None, retry=self._retry)

    def is_worth_repeating(self, error: BaseException) -> bool:
        return isinstance(error, DataCorruption | RefreshError)

    def _is_retryable(self, error: Exception) -> bool:
        if isinstance(error, RefreshError):
            return bool(error.retryable) or isinstance(error.__cause__, TransportError)
        status = self.http_status(error) or 0
        return buckets.is_temporary(status) and not isinstance(error, DataCorruption)

    def http_status(self, error: Exception) -> int | None:
        if isinstance(error, GoogleAPICallError):
            return int(error.code or 500)
        if isinstance(error, InvalidResponse):
            return int(error.response.status_code)
        if isinstance(error, _BROKEN):
            return 503
        return 401 if isinstance(error, GoogleAuthError) else None


def _connect() -> Client:
    try:
        return Client(project=None)  # Objects belong to no project.
    except DefaultCredentialsError:
        if os.environ.get("GOOGLE_APPLICATION_CREDENTIALS"):  # The file that it names is at fault.
            raise
        return Client.create_anonymous_client()


def _status(blob: Any) -> Status:
    return Status(blob.size or 0, blob.updated.timestamp(), str(blob.generation))
