"""Tells whether making a build again would change anything."""

import hashlib
import json
from dataclasses import replace

from shardmill.building.inputs.context import BuildContext
from shardmill.records.files import storage
from shardmill.records.manifest import Stored, read_current
from shardmill.records.versions.opening import open_stored
from shardmill.records.versions.partitions import other_files
from shardmill.schemas.errors import DamagedError
from shardmill.schemas.version import VERSION
from shardmill.sources.stamps import stamps_at


def fingerprinted(context: BuildContext) -> BuildContext:
    """Adds the stamps of the request's own files, and the fingerprint where there can be one.

    There is none for what a program hands over, for a query, or for files that a column names.
    """
    request, fitted = context.request, context.previous.fitted
    stamps = context.inputs.stamps | stamps_at(request.own_files)
    context = replace(context, inputs=replace(context.inputs, stamps=stamps))
    may_differ = request.data_splits or request.has_callables or context.inputs.has_queries
    if context.previous.is_append or may_differ or context.loads_files:
        return context
    files = [(file.split, file.path, file.partition, file.detail) for file in context.inputs.files]
    files += [
        (file.split, file.path, {}, file.detail)
        for side in context.inputs.sides
        for file in side
        if context.inputs.side_versions
    ]
    earlier = fitted and fitted.stored.manifest.build
    facts = json.dumps([VERSION, context.spec_file.identity, request.code, earlier, files, stamps])
    return replace(context, fingerprint=hashlib.sha256(facts.encode()).hexdigest())


def up_to_date(context: BuildContext) -> Stored | None:
    """The current build, if it came from this very spec, input and code, and is all there."""
    if context.previous.is_append:
        return context.previous.current if context.is_idle_append else None
    current = read_current(context.request.output)
    if current is None or not context.fingerprint:
        return None
    if current.origin.get("fingerprint") != context.fingerprint:
        return None
    try:
        stored = open_stored(context.request.output)
        shards = stored.manifest.shards
        sizes = {shard.path: shard.bytes for shard in shards}
        sizes |= {file.path: file.bytes for file in other_files(stored)}
        same_code = all(
            storage.sha256(path) == digest for path, digest in current.origin["code"].items()
        )
        found = storage.sizes(map(stored.path, [*sizes, *(shard.index for shard in shards)]))
    except (OSError, DamagedError):
        return None
    whole = all(found.get(stored.path(path)) == size for path, size in sizes.items())
    indexed = all(stored.path(shard.index) in found for shard in shards)
    return stored if same_code and whole and indexed else None
