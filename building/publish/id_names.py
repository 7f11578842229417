"""Records what ids stand for where no step has a vocabulary: class names and tokenizers."""

import hashlib
import json
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from shardmill.building.inputs.context import BuildContext
from shardmill.building.plan.inherited import source_builds
from shardmill.building.plan.states import Prepared
from shardmill.building.plan.write_plan import WritePlan
from shardmill.reader.tokenizers import parsed_tokenizer, tokenized
from shardmill.records.files import storage
from shardmill.records.manifest import Manifest
from shardmill.records.names import tokenizer_path
from shardmill.rows.maps.tokenizing import TokenizerMap
from shardmill.schemas.errors import DataError, listed, quoted
from shardmill.sources.format import Note


def with_class_names(
    manifest: Manifest, plan: WritePlan, context: BuildContext, mapped: Collection[str]
) -> tuple[Manifest, list[Note]]:
    """Keeps the names that the source gave to class numbers, where those are stored unchanged."""
    given, earlier = (
        plan.reader.source.class_names,
        context.previous.fitted or context.previous.kept,
    )
    kept = dict(earlier.stored.manifest.origin.get("class_names", {})) if earlier else {}
    notes = []
    stored = {name: raw for name in plan.schema.names if (raw := _ids_of(name, plan)) in given}
    stored = {name: raw for name, raw in stored.items() if raw not in mapped}
    for name in (name for name in given if name in plan.schema and name not in stored.values()):
        notes.append(Note(f"the class names of {quoted(name)} aren't kept, as it is changed"))
    for name, names in ((name, given[str(raw)]) for name, raw in stored.items()):
        if kept.setdefault(name, names) != names:
            raise DataError(
                f"The source's numbers in {quoted(name)} stand for other classes than the earlier "
                "build's did. Write the new files with the same list of classes."
            )
        notes.append(Note(f"{quoted(name)} has the classes {listed(names, 5)}"))
    origin = manifest.origin | ({"class_names": kept} if kept else {})
    return replace(manifest, origin=origin), notes


def save_tokenizers(manifest: Manifest, plan: WritePlan, rows: Prepared, folder: str) -> Manifest:
    """Writes them into `folder`. The manifest that comes back says which features are their ids."""
    context, pack = rows.context, rows.context.spec.pack
    made = _save_source_tokenizers(context, folder)
    used = {own["tokens"]: own for own in made.values()}
    for at, (map_, types) in enumerate(zip(context.request.maps, rows.map_types, strict=True)):
        made = {name: own for name, own in made.items() if not (types and name in types.schema)}
        if isinstance(map_, TokenizerMap):
            storage.write(storage.join(folder, tokenizer_path(at)), map_.content.value)
            tokens = parsed_tokenizer(map_.content.value, map_.where).get_vocab()
            digest = hashlib.sha256(json.dumps(tokens, sort_keys=True).encode()).hexdigest()
            separator = ((pack and pack.separators) or {}).get(map_.spec.to, 0)
            count = max(*tokens.values(), int(separator)) + 1
            entry = {"file": tokenizer_path(at), "ids": count, "tokens": digest}
            made[map_.spec.to] = used[digest] = entry
    found = {name: made[raw] for name in plan.schema.names if (raw := _ids_of(name, plan)) in made}
    origin: dict[str, Any] = {"tokenizers": found, "tokenized_with": sorted(used)}
    if fitted := context.previous.fitted:  # Its steps are known only as a graph.
        for name, own in tokenized(fitted.stored).items():
            if now := used.get(own["tokens"]):
                found[name] = now | {"ids": max(own["ids"], now["ids"])}
    elif (kept := context.previous.kept) and not used:  # `save` adds a split of ids.
        origin = {key: kept.stored.manifest.origin.get(key) for key in origin}
        for own in tokenized(kept.stored).values():
            storage.write(storage.join(folder, own["file"]), kept.stored.read(own["file"]))
    return replace(manifest, origin=manifest.origin | {k: own for k, own in origin.items() if own})


def _save_source_tokenizers(context: BuildContext, folder: str) -> dict[str, dict[str, Any]]:
    """Copies the tokenizers that all of the source's datasets agree on. Returns their entries."""
    builds, made = source_builds(context), dict[str, dict[str, Any]]()
    for name, own in tokenized(builds[0]).items() if builds else ():
        if all(tokenized(build).get(name, {}).get("tokens") == own["tokens"] for build in builds):
            made[name] = own | {"file": tokenizer_path(len(context.request.maps) + len(made))}
            storage.write(storage.join(folder, made[name]["file"]), builds[0].read(own["file"]))
    return made


def _ids_of(name: str, plan: WritePlan) -> str | None:
    """The raw feature whose ids the stored feature `name` holds; None if none is known."""
    if plan.graph:
        return plan.graph.passed.get(name)
    chain = plan.program.by_name.get(name)
    if chain is None:
        return name
    is_kept = all(step.keeps_ids or step.name == "cast" for step in chain.steps)
    is_whole = plan.schema[name].dtype.family == "int"
    return chain.inputs[0] if is_kept and is_whole and not chain.upstream else None
