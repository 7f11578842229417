import importlib.util
import os
import subprocess
import sys

import pytest

from shardmill.records.shards.shard_reader import ShardReader


@pytest.fixture
def blocks_read(monkeypatch):
    """Every `(shard, block)` that is read from disk, in order."""
    read, original = [], ShardReader.inflated

    def inflated(self, number, stored=None):
        read.append((self.path, number))
        return original(self, number, stored)

    monkeypatch.setattr(ShardReader, "inflated", inflated)
    return read


@pytest.fixture(scope="session")
def needs():
    """Skips a test whose optional library is not installed, except in CI."""

    def check(name):
        if importlib.util.find_spec(name) is None:
            (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"{name} is missing")

    return check


@pytest.fixture
def python(tmp_path):
    """Runs Python in a new process with no log level set, and returns the finished process."""

    def run(*arguments):
        environment = {k: v for k, v in os.environ.items() if k != "TF_CPP_MIN_LOG_LEVEL"}
        done = subprocess.run(
            [sys.executable, *map(str, arguments)],
            capture_output=True,
            text=True,
            timeout=240,
            cwd=tmp_path,
            env=environment,
            check=False,
        )
        assert done.returncode == 0, done.stderr
        return done

    return run
