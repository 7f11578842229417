"""Records what a build was made from: in its manifest, and in files for later builds."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from shardmill.building.incremental.previous_build import Mode
from shardmill.building.incremental.saved_files import save_spec
from shardmill.building.incremental.seen_files import SeenFiles
from shardmill.building.inputs.context import BuildContext
from shardmill.building.inputs.live_tables import recorded
from shardmill.building.plan.splits import sampled_splits
from shardmill.records.manifest import Manifest
from shardmill.schemas.libraries import DECISIVE, installed_version
from shardmill.schemas.version import VERSION
from shardmill.sources.format import Note

_SOURCES_LISTED = 100


def save_spec_and_inputs(context: BuildContext, directory: str) -> None:
    """Writes the spec and the list of input files, which a later append needs.

    `save` keeps splits whose files it doesn't know, so it leaves no such list. A partitioned
    dataset has the list among its pages.
    """
    save_spec(context.spec_file, directory)
    if context.previous.mode is not Mode.KEEP_SPLITS and not context.spec.partition:
        files = (
            () if context.request.data_splits or context.inputs.versions else context.inputs.files
        )
        added = {p: context.inputs.stamps.get(p, (0, "")) for f in files for p in f.paths}
        seen = context.previous.seen or SeenFiles({})
        seen.save(directory, added, checksums=context.runner == "local")


def origin_of(context: BuildContext, code: dict[str, str], notes: Sequence[Note]) -> dict[str, Any]:
    """The manifest's `origin`."""
    files, spec_file, previous = context.inputs.files, context.spec_file, context.previous
    appended_to = previous.current if previous.is_append else None
    tables = recorded(previous, context.inputs.versions) | context.inputs.versions
    versions = {"tables": tables, "side_tables": context.inputs.side_versions}
    known = versions | {"sampled_splits": sampled_splits(context)}
    return {key: own for key, own in known.items() if own} | {
        "shardmill": VERSION,
        "libraries": {name: installed_version(name) for name in DECISIVE},
        "runner": context.runner,
        "spec": spec_file.name if spec_file.lines else None,
        "source_files": sum(len(file.paths) for file in files),
        "source_bytes": sum(stamp[0] for stamp in context.inputs.stamps.values()),
        "sources": list(dict.fromkeys(file.name for file in files))[:_SOURCES_LISTED],
        "fingerprint": context.fingerprint,
        "code": code,
        "appended_to": appended_to.manifest.build if appended_to else None,
        "appends": context.request.mode is Mode.APPEND,
        "notes": _texts(notes),
    }


def with_notes(manifest: Manifest, notes: Sequence[Note]) -> Manifest:
    more = [*manifest.origin.get("notes", ()), *_texts(notes)]
    return replace(manifest, origin=manifest.origin | {"notes": more})


def _texts(notes: Sequence[Note]) -> list[str]:
    return [("warning: " if note.warning else "") + note.text for note in notes]
