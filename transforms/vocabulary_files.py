"""Saves a build's vocabularies among its graph's assets, where tensorflow-transform looks."""

import json
import os
from collections.abc import Mapping
from typing import Any

from shardmill.reader import vocabularies
from shardmill.records.files import storage
from shardmill.records.names import ASSET_MAP, TRANSFORM_FN, TRANSFORMED_METADATA
from shardmill.records.shards.token_files import tokens_in
from shardmill.transforms.binding import summary_keys
from shardmill.transforms.chains import Chain
from shardmill.transforms.program import Program
from shardmill.transforms.step import SavedVocabulary, StepInput, TokenFacts
from shardmill.transforms.steps.vocabulary import Vocabulary


def save_vocabularies(
    program: Program, directory: str, users_files: Mapping[str, str]
) -> dict[str, dict[str, Any]]:
    """Writes every vocabulary, and returns the manifest's entry for each.

    The entries are keyed by feature name, and also by the name of each shared vocabulary.
    """
    assets = storage.join(directory, TRANSFORM_FN, "assets")
    found = _users_vocabularies(users_files, assets)
    shared: dict[str, dict[str, Any]] = {}
    keys = summary_keys(program.chains)
    for chain in program.chains:
        inputs = program.step_inputs[chain.name]
        for at, (step, step_input) in enumerate(zip(chain.steps, inputs, strict=False)):
            if (listing := step.listing(step_input)) is None:
                continue
            file = vocabularies.file_name(chain.name)
            while any(v["file"].casefold() == file.casefold() for v in found.values()):
                file = f"_{file}"
            entry = _write_vocabulary(
                listing, step_input, step.facts(step_input), storage.join(assets, file)
            )
            is_alone = len(chain.steps) == 1 and not chain.upstream
            entry |= {"is_raw": is_alone and isinstance(step, Vocabulary)}
            entry |= {"grows": keys[chain.name, at]} if listing.room else {}
            found[chain.name] = entry | {"file": file, "ids": step.output(step_input).ids}
            if step.group:
                shared.setdefault(step.group, found[chain.name])
    for chain in program.chains:
        origin = chain
        while origin.name not in found and _hands_on_ids(origin):
            origin = program.by_name[origin.upstream[0]]
        if origin.name in found:
            found[chain.name] = found[origin.name]
    found = shared | found
    if found:
        names = json.dumps({name: entry["file"] for name, entry in found.items()})
        storage.write(storage.join(directory, TRANSFORMED_METADATA, ASSET_MAP), names.encode())
    return found


def _hands_on_ids(chain: Chain) -> bool:
    return bool(chain.upstream) and all(step.keeps_ids for step in chain.steps)


def _write_vocabulary(
    listing: SavedVocabulary, step_input: StepInput, facts: TokenFacts, path: str
) -> dict[str, Any]:
    """Writes one vocabulary's file, and returns its entry for the manifest."""
    tokens = listing.stored
    storage.write(path, vocabularies.file_content(tokens))
    return {
        "dtype": step_input.feature.dtype.name,
        "size": len(tokens),
        "reserved": len(listing.reserved),
        "padded": facts.padded,
        "separator": facts.separator,
        "pieces": listing.are_subwords,
    }


def _users_vocabularies(paths: Mapping[str, str], assets: str) -> dict[str, dict[str, Any]]:
    """Describes a `preprocessing_fn`'s files, which have been saved with the graph."""
    found = {}
    for name, path in paths.items():
        # TensorFlow numbers the files that have one name.
        alike = [
            own for own in storage.files_under(assets) if own.startswith(os.path.basename(path))
        ]
        digest = storage.sha256(path) if alike[1:] else None
        file = next(
            own
            for own in sorted(alike)
            if digest is None or storage.sha256(storage.join(assets, own)) == digest
        )
        source = storage.join(assets, file)
        tokens = tokens_in(source)
        is_text = all(token.decode(errors="replace").encode() == token for token in tokens)
        found[name] = {"file": file, "dtype": "string" if is_text else "bytes", "size": len(tokens)}
    return found
