"""Records what a build was made from: in its manifest, and in files for later builds."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from shardmill.beam_pipelines.plan.build_plan import WritePlan
from shardmill.beam_pipelines.plan.context import BuildContext
from shardmill.beam_pipelines.plan.live_tables import recorded
from shardmill.beam_pipelines.previous.previous_build import Mode
from shardmill.beam_pipelines.previous.saved_files import save_spec
from shardmill.beam_pipelines.previous.seen_files import SeenFiles
from shardmill.beam_pipelines.runtime.packaging import DECISIVE, installed_version
from shardmill.records.manifest import Manifest
from shardmill.schemas.errors import DataError, listed, quoted
from shardmill.schemas.version import VERSION
from shardmill.sources.format import Note

_SOURCES_LISTED = 100


def save_spec_and_inputs(context: BuildContext, directory: str) -> None:
    """`save` keeps splits whose files it doesn't know, so it leaves no list of inputs.

    A partitioned dataset has that list among its pages.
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
    return {key: own for key, own in versions.items() if own} | {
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
        "notes": _texts(notes),
    }


def with_class_names(
    manifest: Manifest, plan: WritePlan, context: BuildContext, mapped: Collection[str]
) -> tuple[Manifest, list[Note]]:
    """Keeps the names that the source gave to class numbers, where those are stored unchanged."""
    given, fitted = plan.reader.source.class_names, context.previous.fitted
    kept = dict(fitted.stored.manifest.origin.get("class_names", {})) if fitted else {}
    notes = []
    for name in (name for name in given if name in plan.schema):
        is_same = (
            plan.graph.passed.get(name) == name if plan.graph else name not in plan.program.by_name
        )
        if not is_same or name in mapped:
            notes.append(Note(f"the class names of {quoted(name)} aren't kept, as it is changed"))
        elif kept.setdefault(name, given[name]) != given[name]:
            raise DataError(
                f"The source's numbers in {quoted(name)} stand for other classes than the earlier "
                "build's did. Write the new files with the same list of classes."
            )
        else:
            notes.append(Note(f"{quoted(name)} has the classes {listed(given[name], 5)}"))
    origin = manifest.origin | ({"class_names": kept} if kept else {})
    return replace(manifest, origin=origin), notes


def with_notes(manifest: Manifest, notes: Sequence[Note]) -> Manifest:
    more = [*manifest.origin.get("notes", ()), *_texts(notes)]
    return replace(manifest, origin=manifest.origin | {"notes": more})


def _texts(notes: Sequence[Note]) -> list[str]:
    return [("warning: " if note.warning else "") + note.text for note in notes]
