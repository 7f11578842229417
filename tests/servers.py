"""Real object stores on loopback, each behind a relay that can be told to fail."""

import contextlib
import http.client
import http.server
import os
import re
import secrets
import select
import shutil
import socket
import subprocess
import tempfile
import threading
import time
from pathlib import Path

import pytest

from shardmill.records.files import storage


def program(name):
    """The path of a program that .ci/programs installs. Without it the test is skipped."""
    if found := shutil.which(name):
        return found
    reason = f"{name} is not on the PATH; .ci/programs installs it"
    return (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)


def free_ports(count):
    with contextlib.ExitStack() as held:
        probes = [held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [probe.getsockname()[1] for probe in probes]


class Relay(http.server.ThreadingHTTPServer):
    """Passes requests on to a port. `fail` spoils those that match a pattern."""

    daemon_threads = True
    request_queue_size = 128

    def __init__(self, target):
        super().__init__(("127.0.0.1", 0), _Relaying)
        self.target, self.faults, self.spoiled = target, [], 0
        # Seconds added to each request; and each one's line, and its bytes in and out.
        self.delay, self.log = 0, []
        self.lock = threading.Lock()
        self.url = f"http://127.0.0.1:{self.server_port}"

    def fail(self, pattern, how, times):
        """`how` is a status, "cut" (half an answer), "lost" (done, but no answer), "short"
        (half an answer that claims to be whole), "stalled" (not done, and no answer) or a function.

        The pattern is sought in the method, the path and the start of the body.
        """
        self.faults.append([re.compile(pattern, re.DOTALL), how, times])

    def fault_for(self, request):
        with self.lock:
            for fault in self.faults:
                if fault[2] and fault[0].search(request):
                    fault[2] -= 1
                    self.spoiled += 1
                    return fault[1]


class _Relaying(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def relay(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        fault = self.server.fault_for(f"{self.command} {self.path} {body[:400].decode('latin1')}")
        time.sleep(self.server.delay)
        entry = [f"{self.command} {self.path}", len(body), 0]
        self.server.log.append(entry)
        if callable(fault) and isinstance(then := fault(), str):
            fault = then
        if fault == "stalled":
            self.close_connection = True
            return select.select([self.connection], [], [], 5)
        if isinstance(fault, int):
            return self.answer(fault, [("Content-Length", "0")], b"")
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.server.target)) as to:
            headers = {k: v for k, v in self.headers.items() if k.lower() != "expect"}
            if self.path.startswith("/batch/"):  # fake-gcs-server skips the parts that have no id.
                body = body.replace(b"application/http\n", b"application/http\nContent-ID: <1>\n")
                headers["Content-Length"] = str(len(body))
            to.request(self.command, self.path, body, headers)
            answer = to.getresponse()
            content = answer.read()
        content = content[: len(content) // 2] if fault == "short" else content
        entry[2], dropped = len(content), ("transfer-encoding", "content-length")
        # A resumable upload goes on at the address that the answer gives.
        own = f"http://127.0.0.1:{self.server.target}", self.server.url
        headers = [(k, v.replace(*own)) for k, v in answer.getheaders() if k.lower() not in dropped]
        claimed = answer.getheader("Content-Length") if self.command == "HEAD" else None
        headers.append(("Content-Length", claimed or str(len(content))))
        self.close_connection = fault in ("cut", "lost")
        if fault != "lost":
            self.answer(answer.status, headers, content[: len(content) // (1 + (fault == "cut"))])

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

    def answer(self, status, headers, content):
        self.send_response_only(status)
        for header in headers:
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *args):
        pass


def seaweed_command(folder, address, ports):
    """An S3 server whose keys are both "test". `ports` are by the names of its options."""
    keys = '{"accessKey": "test", "secretKey": "test"}'
    (folder / "s3.json").write_text(
        f'{{"identities": [{{"name": "test", "credentials": [{keys}], "actions": ["Admin"]}}]}}'
    )
    command = [program("weed"), "server", "-s3", f"-dir={folder}", f"-s3.config={folder}/s3.json"]
    command += [f"-ip={address}", f"-ip.bind={address}", "-master.telemetry=false"]
    command += ["-s3.port.iceberg=0", "-master.volumeSizeLimitMB=200", "-volume.max=20"]
    return [*command, "-volume.minFreeSpace=100MiB", *(f"-{k}={port}" for k, port in ports.items())]


@contextlib.contextmanager
def s3_server(folder):
    """SeaweedFS. Yields its relay and a bucket's URL."""
    names = ["master.port", "volume.port", "filer.port", "s3.port"]
    names += [f"{name}.grpc" for name in names]
    ports = dict(zip(names, free_ports(len(names)), strict=True))
    command = seaweed_command(folder, "127.0.0.1", ports)
    with _serving(command, folder, ports["s3.port"]) as (relay, settings):
        settings.setenv("AWS_ENDPOINT_URL", relay.url)
        settings.setenv("AWS_ACCESS_KEY_ID", "test")
        settings.setenv("AWS_SECRET_ACCESS_KEY", "test")
        import boto3

        client, bucket = boto3.session.Session().client("s3"), f"test-{secrets.token_hex(3)}"
        client.create_bucket(Bucket=bucket)
        storage.write(f"s3://{bucket}/ready", b"Retried until the server has a volume.")
        yield relay, f"s3://{bucket}"


@contextlib.contextmanager
def gcs_server(folder):
    """fake-gcs-server. Yields its relay and a bucket's URL."""
    (port,) = free_ports(1)
    command = [program("fake-gcs-server"), "-scheme=http", "-host=127.0.0.1", f"-port={port}"]
    command += ["-backend=memory", "-log-level=error", f"-external-url=http://127.0.0.1:{port}"]
    with _serving(command, folder, port) as (relay, settings):
        settings.setenv("STORAGE_EMULATOR_HOST", relay.url)
        from google.cloud.storage import Client

        Client(project="test").create_bucket("test-bucket")
        yield relay, "gs://test-bucket"


@contextlib.contextmanager
def postgres_server(password):
    """Debian's PostgreSQL, with the user "shop". Yields its port."""
    found = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
    programs, (port,) = Path(found[-1] if found else program("initdb")).parent, free_ports(1)
    with tempfile.TemporaryDirectory() as folder:
        # It refuses to run as root.
        user = {"user": "nobody"} if os.getuid() == 0 else {}
        Path(folder, "password").write_text(password)
        if user:
            shutil.chown(folder, **user)

        def run(name, *args):
            command = [programs / name, f"--pgdata={folder}/data", *args]
            subprocess.run(command, cwd=folder, check=True, stdout=subprocess.DEVNULL, **user)

        run(
            "initdb", "-Ushop", "-Ascram-sha-256", "--pwfile=password", "-EUTF8", "--locale=C", "-N"
        )
        options = f"-p {port} -h 127.0.0.1 -k {folder} -F"
        run("pg_ctl", "start", "--wait", "--log=log", f"--options={options}")
        try:
            yield port
        finally:
            run("pg_ctl", "stop", "--mode=immediate")


@contextlib.contextmanager
def _serving(command, folder, port):
    with open(folder / "log", "wb") as log:
        process = subprocess.Popen(command, stdout=log, stderr=log, cwd=folder)
    try:
        deadline = time.monotonic() + 180
        while not _is_open(port):
            alive = process.poll() is None and time.monotonic() < deadline
            assert alive, (folder / "log").read_text()[-2000:]
            time.sleep(0.1)
        with Relay(port) as relay, pytest.MonkeyPatch.context() as settings:
            threading.Thread(target=relay.serve_forever, daemon=True).start()
            storage._object_store.cache_clear()
            yield relay, settings
            relay.shutdown()
    finally:
        storage._object_store.cache_clear()
        process.kill()
        process.wait()


def _is_open(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
