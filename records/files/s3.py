"""Amazon S3 and its likes, set up as the AWS tools are: AWS_PROFILE, AWS_ENDPOINT_URL and so on.

Without any credentials, requests go unsigned, which a public bucket answers.
`pyarrow.fs` reaches S3 too, but has no conditional write, on which publishing rests.
"""

import os
import threading
from collections.abc import Sequence
from typing import IO, Any

import boto3
import urllib3
from boto3.s3.transfer import TransferConfig
from botocore import UNSIGNED, exceptions
from botocore.config import Config

from shardmill.records.files.buckets import ANY, PART_BYTES, Condition, Listing
from shardmill.records.files.store import Status

# About a minute of retries. The "standard" mode would stop once a few dozen requests have failed.
_RETRIES = {"mode": "legacy", "total_max_attempts": 8}
_IN_PARTS = TransferConfig(
    multipart_threshold=PART_BYTES,
    multipart_chunksize=PART_BYTES,
    preferred_transfer_client="classic",
)
_BAD_BODY = (
    exceptions.ResponseStreamingError,
    exceptions.IncompleteReadError,
    exceptions.FlexibleChecksumError,
    urllib3.exceptions.HTTPError,
)
_BROKEN = (exceptions.ConnectionError, exceptions.HTTPClientError, *_BAD_BODY)
_NO_CREDENTIALS = (
    exceptions.NoCredentialsError,
    exceptions.PartialCredentialsError,
    exceptions.CredentialRetrievalError,
    exceptions.ProfileNotFound,
    exceptions.SSOError,
)


def _session() -> Any:
    """Unlike the other AWS tools, boto3 itself reads only AWS_DEFAULT_REGION."""
    return boto3.session.Session(region_name=os.environ.get("AWS_REGION") or None)


def object_store_options() -> dict[str, str]:
    """This module's region, endpoint and credentials, as Rust's `object_store` takes them."""
    session = _session()
    endpoint, credentials = session.client("s3").meta.endpoint_url, session.get_credentials()
    options = {"aws_region": session.region_name}
    if not endpoint.endswith(".amazonaws.com"):
        options |= {"aws_endpoint_url": endpoint, "allow_http": "true"}
    if credentials is None:
        options["aws_skip_signature"] = "true"
    else:
        keys = credentials.get_frozen_credentials()
        options["aws_access_key_id"] = keys.access_key
        options["aws_secret_access_key"] = keys.secret_key
        options["aws_session_token"] = keys.token
    return {name: value for name, value in options.items() if value}


class S3Client:
    """A `buckets.Client` for S3. It connects on first use."""

    keys_a_delete = 1000

    def __init__(self) -> None:
        self._made: Any = None
        self._is_unsigned = False
        self._making = threading.Lock()

    @property
    def _s3(self) -> Any:
        with self._making:
            if self._made is None:
                session = _session()
                self._is_unsigned = session.get_credentials() is None
                config = Config(
                    retries=dict(_RETRIES),
                    max_pool_connections=64,
                    signature_version=UNSIGNED if self._is_unsigned else None,
                )
                self._made = session.client("s3", config=config)
        return self._made

    def head(self, bucket: str, key: str) -> Status:
        found = self._s3.head_object(Bucket=bucket, Key=key)
        return Status(found["ContentLength"], found["LastModified"].timestamp(), found["ETag"])

    def get(self, bucket: str, key: str, offset: int, length: int | None) -> bytes:
        last = "" if length is None else offset + length - 1
        part = {"Range": f"bytes={offset}-{last}"} if offset or length else {}
        body = self._s3.get_object(Bucket=bucket, Key=key, **part)["Body"]
        try:
            content: bytes = body.read()
        except exceptions.ReadTimeoutError as error:  # The library retries only up to the headers.
            raise exceptions.ResponseStreamingError(error=error) from error
        return content

    def put(self, bucket: str, key: str, file: IO[bytes], size: int, only: Condition) -> None:
        if only is ANY and size > 2 * PART_BYTES:
            # The transfer closes what it is given, and a retry needs the file again.
            with open(file.fileno(), "rb", closefd=False) as view:
                view.seek(0)
                self._s3.upload_fileobj(view, bucket, key, Config=_IN_PARTS)
            return
        condition = {} if only is ANY else {"IfMatch": only} if only else {"IfNoneMatch": "*"}
        self._s3.put_object(Bucket=bucket, Key=key, Body=file, ContentLength=size, **condition)

    def listing(self, bucket: str, prefix: str, deep: bool, limit: int | None) -> Listing:
        objects, folders = dict[str, Status](), list[str]()
        for page in self._s3.get_paginator("list_objects_v2").paginate(
            Bucket=bucket,
            Prefix=prefix,
            PaginationConfig={"MaxItems": limit, "PageSize": min(limit or 1000, 1000)},
            **{} if deep else {"Delimiter": "/"},
        ):
            for item in page.get("Contents") or ():
                modified = item["LastModified"].timestamp()
                objects[item["Key"]] = Status(item["Size"], modified, item["ETag"])
            folders += [item["Prefix"] for item in page.get("CommonPrefixes") or ()]
        return objects, folders

    def delete(self, bucket: str, keys: Sequence[str]) -> None:
        listed = {"Objects": [{"Key": key} for key in keys], "Quiet": True}
        for failed in self._s3.delete_objects(Bucket=bucket, Delete=listed).get("Errors", ()):
            # Deleting the key alone either succeeds, or raises an error with an HTTP status.
            self._s3.delete_object(Bucket=bucket, Key=failed["Key"])

    def is_worth_repeating(self, error: BaseException) -> bool:
        # S3 no longer knows an upload that was completed, if its answer was lost and we ask again.
        is_lost = _error_code(error) == "NoSuchUpload"
        return is_lost or isinstance(error, (*_BAD_BODY, exceptions.CredentialRetrievalError))

    def http_status(self, error: Exception) -> int | None:
        if isinstance(error, exceptions.ClientError):
            status = int(error.response["ResponseMetadata"]["HTTPStatusCode"])
            if status == 403 and self._is_unsigned:  # It isn't this one object that is forbidden.
                return 401
            return 408 if _error_code(error) == "RequestTimeout" else status
        if isinstance(error, _BROKEN):
            return 503
        if isinstance(error, _NO_CREDENTIALS):
            return 401
        return 400 if isinstance(error, exceptions.BotoCoreError) else None


def _error_code(error: BaseException) -> str | None:
    is_answer = isinstance(error, exceptions.ClientError)
    return error.response.get("Error", {}).get("Code") if is_answer else None  # type: ignore[attr-defined]
