"""Which region and credentials the clients of object stores use, as a server sees it."""

import http.server
import threading

import pytest
from google.auth.exceptions import DefaultCredentialsError
from google.cloud.storage import Client

from shardmill.records.files import gcs, storage
from shardmill.records.files.s3 import object_store_options
from shardmill.records.files.store import StoreError


class Echo(http.server.BaseHTTPRequestHandler):
    """Every object holds the signature of the request for it. Private ones are forbidden."""

    def do_GET(self):
        content = self.headers.get("Authorization", "unsigned").encode()
        self.send_response_only(403 if "private" in self.path else 200)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)


@pytest.fixture(autouse=True)
def server(tmp_path, monkeypatch):
    with http.server.HTTPServer(("127.0.0.1", 0), Echo) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        for name in ("AWS_ENDPOINT_URL", "STORAGE_EMULATOR_HOST"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{server.server_port}")
        for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG"):
            monkeypatch.setenv(name, str(tmp_path / "absent"))
        for name in (
            "AWS_ACCESS_KEY_ID",
            "AWS_SECRET_ACCESS_KEY",
            "AWS_WEB_IDENTITY_TOKEN_FILE",
            "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",
            "AWS_CONTAINER_CREDENTIALS_FULL_URI",
            "GOOGLE_APPLICATION_CREDENTIALS",
        ):
            monkeypatch.delenv(name, raising=False)
        storage._object_store.cache_clear()
        yield
        storage._object_store.cache_clear()
        server.shutdown()


def test_aws_region_goes_before_the_default_region(monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "test")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "test")
    monkeypatch.setenv("AWS_DEFAULT_REGION", "us-west-1")
    monkeypatch.setenv("AWS_REGION", "eu-north-1")
    assert b"/eu-north-1/s3/" in storage.read("s3://bucket/a")
    assert object_store_options()["aws_region"] == "eu-north-1"


def test_without_credentials_a_public_s3_bucket_is_read_and_a_private_one_asks_for_them():
    assert storage.read("s3://bucket/a") == b"unsigned"
    assert object_store_options()["aws_skip_signature"] == "true"
    with pytest.raises(StoreError, match="check the credentials"):
        storage.read("s3://private/a")


def test_without_credentials_a_public_google_bucket_is_read(monkeypatch):
    class WithoutDefaults(Client):
        def __init__(self, credentials=None, **options):
            if credentials is None:  # Given an emulator, the library doesn't look for any.
                raise DefaultCredentialsError("Your default credentials were not found.")
            super().__init__(credentials=credentials, **options)

    monkeypatch.setattr(gcs, "Client", WithoutDefaults)
    assert storage.read("gs://bucket/a") == b"unsigned"
