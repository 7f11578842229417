"""Checks the types of a manifest's values, so that a damaged one is refused as it is opened.

Pydantic could do this, but a training job doesn't otherwise load it. Importing it and building a
validator for the manifest adds about 0.12 s to a first `shardmill.open` of 1 s.
"""

from typing import TYPE_CHECKING, Any

from shardmill.schemas import nests
from shardmill.schemas.errors import quoted

if TYPE_CHECKING:
    from shardmill.records.manifest import Manifest


def check_types(manifest: "Manifest") -> None:
    """Checks each value's type. Raises ValueError, TypeError, KeyError or AttributeError."""
    _require(dict, manifest.origin, manifest.files)
    _require(dict | None, manifest.transform, manifest.adopted)
    _require(str, manifest.created, *manifest.label)
    _require(int, *manifest.ledger.totals.values(), *manifest.ledger.filtered_by.values())
    if manifest.adopted is not None:
        _require(list, manifest.adopted["feature_lists"])
    partitioning = manifest.partitioning
    links = [*partitioning.segments, *partitioning.inputs] if partitioning else []
    links += manifest.events
    _require(int, *manifest.counts.values(), *(link["level"] for link in links))
    _require(str, *(link["path"] for link in links))
    for entry in [*manifest.files.values(), *links]:
        _require(int, entry["bytes"])
        _require(str, entry["sha256"])
    for split in manifest.splits.values():
        _require(int, *split.missing.values())
        _require(str, *split.absent)
        for shard in split.shards:
            _require(int, shard.rows, shard.bytes)
            _require(str, shard.path, shard.sha256, shard.index, shard.index_sha256, shard.packing)
    for feature in manifest.schema.features:
        _require(str, feature.name, feature.kind)
        _require(int | None, *feature.shape, *feature.nullable, feature.ids, feature.inner_dims)
    for name in [*manifest.schema.names, *nests.markers(manifest.schema.structure)]:
        if name not in manifest.schema:
            raise KeyError(name)


def _require(kind: Any, *values: Any) -> None:
    for value in values:
        if not isinstance(value, kind):
            raise ValueError(f"{quoted(value)} is of the wrong type")
