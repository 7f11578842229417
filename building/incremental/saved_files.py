"""The files in which a build keeps what a later one needs to continue it."""

import json
from collections.abc import Callable, Sequence
from typing import Any

import yaml

from shardmill.building.incremental.kept_types import SourceTypes
from shardmill.records.files import storage
from shardmill.records.manifest import Stored
from shardmill.records.names import SPEC_FILE, TYPES_FILE
from shardmill.schemas.errors import DamagedError
from shardmill.schemas.spec.file import SpecFile


def save_spec(spec_file: SpecFile, directory: str) -> None:
    if spec := spec_file.saved:
        text = yaml.safe_dump(spec, sort_keys=False, allow_unicode=True, default_flow_style=None)
        storage.write(storage.join(directory, SPEC_FILE), text.encode())


def save_types(
    tables: Sequence[SourceTypes],
    maps: Sequence[SourceTypes | None],
    sample_rate: int | None,
    directory: str,
) -> None:
    """Saves how the source, then each side table, and the results of each map were typed."""
    saved: dict[str, Any] = {"tables": [t.to_json() for t in tables], "sample_rate": sample_rate}
    if maps:
        saved["maps"] = [types and types.to_json() for types in maps]
    storage.write(storage.join(directory, TYPES_FILE), json.dumps(saved).encode())


def saved_spec(stored: Stored) -> dict[str, Any]:
    """A build's spec, with its variables filled in. It is empty if the build had none."""
    return _read_map(stored, SPEC_FILE, yaml.safe_load) or {}


def saved_json(stored: Stored, name: str) -> dict[str, Any] | None:
    """The content of one of a build's JSON files, or None if the build has no such file."""
    return _read_map(stored, name, json.loads)


def damaged(stored: Stored, name: str, reason: object) -> DamagedError:
    path = storage.shown(storage.join(stored.directory, name))
    return DamagedError(f"{path} can't be read: {reason}.\nRun `shardmill verify` on the dataset.")


def _read_map(stored: Stored, name: str, parse: Callable[[bytes], Any]) -> dict[str, Any] | None:
    if (content := stored.read(name)) is None:
        return None
    try:
        saved = parse(content)
    except (ValueError, yaml.YAMLError) as error:
        raise damaged(stored, name, str(error).split("\n")[0]) from None
    if not isinstance(saved, dict):
        raise damaged(stored, name, "it doesn't hold a map")
    return saved
