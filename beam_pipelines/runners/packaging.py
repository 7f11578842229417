"""Packs the Shardmill that is running as a wheel, for workers to install.

An installed package has no setup.py to build from, and a registry may have another version.
"""

import base64
import hashlib
import importlib.metadata
import importlib.util
import re
import sys
import zipfile
from collections.abc import Iterator
from pathlib import Path

from shardmill.schemas.errors import UsageError
from shardmill.schemas.libraries import DECISIVE, installed_version
from shardmill.schemas.packages import MOUNTED
from shardmill.schemas.version import VERSION
from shardmill.sources.format import Note

# The extras that a job may use. Workers get those that the driver has.
WORKER_EXTRAS = ("delta", "iceberg", "postgresql", "s3", "sqlite", "text", "tokenizers")
_WHEEL = "Wheel-Version: 1.0\nGenerator: shardmill\nRoot-Is-Purelib: true\nTag: py3-none-any\n"


def versions() -> dict[str, str | None]:
    python = f"{sys.version_info.major}.{sys.version_info.minor}"
    return {"Shardmill": VERSION, "Python": python} | {n: installed_version(n) for n in DECISIVE}


def compared_with(drivers: dict[str, str | None]) -> Iterator[Note]:
    """Compares this worker's `versions` with the driver's.

    Yields a warning if they differ, and raises if Shardmill's own version does.
    """
    own = versions()
    if not (other := [name for name in drivers if own.get(name) != drivers[name]]):
        return
    text = "; ".join(f"{name} {own.get(name)}, not {drivers[name]}" for name in other)
    if "Shardmill" in other:
        raise UsageError(
            f"The workers have other versions than this machine: {text}. Install the same on both."
        )
    yield Note(
        f"the workers have {text}, so the shards' bytes may differ from a local build's", True
    )


def write_wheel(folder: str) -> str:
    """Writes the running Shardmill as a wheel into `folder`, and returns its path.

    The wheel requires exactly the versions of its libraries that are installed here.
    """
    files = {}
    for package in ("shardmill", *(f"shardmill.{name}" for name in MOUNTED)):
        spec = importlib.util.find_spec(package)
        assert spec is not None and spec.origin is not None
        root = Path(spec.origin).parent
        for path in sorted(root.rglob("*")):
            if path.is_file() and "__pycache__" not in path.parts:
                files[f"{package.replace('.', '/')}/{path.relative_to(root)}"] = path.read_bytes()
    info = f"shardmill-{VERSION}.dist-info"
    metadata = ["Metadata-Version: 2.1", "Name: shardmill", f"Version: {VERSION}"]
    metadata += [f"Requires-Dist: {pin}" for pin in _pins()]
    files[f"{info}/METADATA"] = "\n".join([*metadata, ""]).encode()
    files[f"{info}/WHEEL"] = _WHEEL.encode()
    record = [f"{name},sha256={_digest(content)},{len(content)}" for name, content in files.items()]
    files[f"{info}/RECORD"] = "\n".join([*record, f"{info}/RECORD,,", ""]).encode()
    wheel = f"{folder}/shardmill-{VERSION}-py3-none-any.whl"
    with zipfile.ZipFile(wheel, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return wheel


def _pins() -> list[str]:
    """Each library that a worker may need, with its own extras, at the version that is here."""
    pins = set()
    for line in importlib.metadata.requires("shardmill") or []:
        with_extras = re.split(r"[<>=!~; ]", line)[0]
        version = installed_version(with_extras.partition("[")[0])
        needs_extra = re.search(r"extra == .([\w-]+)", line)
        if version and (not needs_extra or needs_extra[1] in WORKER_EXTRAS):
            pins.add(f"{with_extras}=={version}")
    return sorted(pins)


def _digest(content: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(content).digest()).decode().rstrip("=")
