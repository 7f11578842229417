"""Records what ids stand for where no step has a vocabulary: class names and tokenizers."""

import hashlib
import json
from collections.abc import Collection
from dataclasses import replace

from shardmill.beam_pipelines.plan.build_plan import WritePlan
from shardmill.beam_pipelines.plan.context import BuildContext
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
    given, fitted = plan.reader.source.class_names, context.previous.fitted
    kept = dict(fitted.stored.manifest.origin.get("class_names", {})) if fitted else {}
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


def save_tokenizers(
    manifest: Manifest, plan: WritePlan, context: BuildContext, folder: str
) -> Manifest:
    """Writes them into `folder`. The manifest that comes back says which features are their ids."""
    made = {}
    for at, map_ in enumerate(context.request.maps):
        if isinstance(map_, TokenizerMap):
            storage.write(storage.join(folder, tokenizer_path(at)), map_.content.value)
            tokens = parsed_tokenizer(map_.content.value, map_.where).get_vocab()
            digest = hashlib.sha256(json.dumps(tokens, sort_keys=True).encode()).hexdigest()
            count = max(tokens.values()) + 1
            made[map_.spec.to] = {"file": tokenizer_path(at), "ids": count, "tokens": digest}
    found = {name: made[raw] for name in plan.schema.names if (raw := _ids_of(name, plan)) in made}
    if fitted := context.previous.fitted:  # Its steps are known only as a graph.
        by_tokens = {own["tokens"]: own for own in made.values()}
        before = tokenized(fitted.stored).items()
        found |= {n: by_tokens[own["tokens"]] for n, own in before if own["tokens"] in by_tokens}
    return replace(manifest, origin=manifest.origin | {"tokenizers": found}) if found else manifest


def _ids_of(name: str, plan: WritePlan) -> str | None:
    """The raw feature whose ids a stored one holds, if it is known to hold any's."""
    if plan.graph:
        return plan.graph.passed.get(name)
    chain = plan.program.by_name.get(name)
    if chain is None:
        return name
    is_kept = not chain.upstream and all(step.keeps_ids for step in chain.steps)
    return chain.inputs[0] if is_kept else None
