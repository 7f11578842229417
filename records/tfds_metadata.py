"""The two files that let `tfds.builder_from_directory` open an uncompressed build.

TensorFlow Datasets reads no GZIP. It is told of the features that it has a kind for: required
dense ones with at most one unknown dimension, the first.
"""

import json
from typing import Any

from shardmill.records.example.layout import Layout, Slot
from shardmill.records.manifest import Manifest, absent_from
from shardmill.records.names import SPLIT_PREFIX, TFDS_FEATURES_FILE, TFDS_INFO_FILE, shard_path
from shardmill.schemas.features import Feature

_FEATURES = "tensorflow_datasets.core.features"


def files_for(manifest: Manifest, layout: Layout) -> dict[str, bytes]:
    """Each file's name and content; none if TensorFlow Datasets couldn't read the shards."""
    absent = absent_from(manifest.splits.values())
    tree: dict[str, Any] = {}
    for feature in manifest.schema.features:
        if feature.name not in absent and (tensor := _tensor(feature, layout[feature.name][0])):
            _place(tree, feature.name.split("/"), tensor)
    if manifest.adopted or not tree or any(shard.packing != "plain" for shard in manifest.shards):
        return {}
    splits = []
    for name, split in manifest.splits.items():
        build, count = split.shards[0].path.split("/")[0] if split.shards else "", len(split.shards)
        stems = (f"{name}-{number:05d}-of-{count:05d}" for number in range(count))
        paths = [shard_path(build, name, stem, compressed=False) for stem in stems]
        if not paths or paths != [shard.path for shard in split.shards]:
            return {}  # After an append or a deletion, no one pattern names the split's shards.
        folder = "" if build == manifest.build else f"../{build}/"
        splits.append(
            {
                "name": name,
                "numBytes": str(split.bytes),
                "shardLengths": [str(shard.rows) for shard in split.shards],
                "filepathTemplate": folder
                + SPLIT_PREFIX
                + "{SPLIT}/{SPLIT}-{SHARD_X_OF_Y}.{FILEFORMAT}",
            }
        )
    info = {"name": "shardmill", "version": "1.0.0", "fileFormat": "tfrecord", "splits": splits}
    contents = {TFDS_INFO_FILE: info, TFDS_FEATURES_FILE: _group(tree)}
    return {name: json.dumps(content, indent=1).encode() for name, content in contents.items()}


def _tensor(feature: Feature, slot: Slot) -> dict[str, Any] | None:
    """A feature as TensorFlow Datasets describes it, or None if that has no kind for it."""
    is_raw = slot.role == "raw"
    if (
        feature.kind != "dense"
        or feature.nullable
        or None in feature.shape[1:]
        or 0 in feature.shape
    ):
        return None
    if is_raw and (
        not feature.is_static
        or feature.dtype.name == "bfloat16"
        or feature.dtype.family == "complex"
    ):
        return None
    dtype = "string" if feature.dtype.is_text else feature.dtype.numpy.name
    tensor = {
        "dtype": "float32" if slot.role == "rounded" else dtype,
        "encoding": "bytes" if is_raw else "none",
        "shape": {"dimensions": [str(-1 if dim is None else dim) for dim in feature.shape]},
    }
    return {"pythonClassName": f"{_FEATURES}.tensor_feature.Tensor", "tensor": tensor}


def _place(tree: dict[str, Any], path: list[str], tensor: dict[str, Any]) -> None:
    """Puts a tensor at its path in `tree`. TensorFlow Datasets joins paths with `/`, as we do."""
    for key in path[:-1]:
        if isinstance(tree := tree.setdefault(key, {}), tuple):
            return
    tree.setdefault(path[-1], (tensor,))


def _group(tree: dict[str, Any]) -> dict[str, Any]:
    members = {
        key: node[0] if isinstance(node, tuple) else _group(node) for key, node in tree.items()
    }
    return {
        "pythonClassName": f"{_FEATURES}.features_dict.FeaturesDict",
        "featuresDict": {"features": members},
    }
