"""Short ways to build and read small datasets in tests."""

import itertools
import json
import re
import subprocess
import sys

import numpy as np

import shardmill
from shardmill.records.files import storage
from shardmill.records.versions.opening import open_stored
from shardmill.schemas.features import RowSchema

_numbers = itertools.count()


def build_file(folder, content, name="data.csv", source=None, workers=None, **spec):
    """Builds one file with the given content; other keywords are the spec's keys."""
    path = folder / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    spec = {"source": {"path": str(path), **(source or {})}, **spec}
    return shardmill.build(spec, new_output(folder), workers=workers)


def build_data(folder, data, **spec):
    return shardmill.build(spec, new_output(folder), data=data)


def new_output(folder):
    return folder / f"out-{next(_numbers)}"


def plain(value):
    """NumPy values and nests of them as Python values, for comparing with literals."""
    if isinstance(value, dict):
        return {key: plain(member) for key, member in value.items()}
    if isinstance(value, list | tuple):
        return [plain(member) for member in value]
    if isinstance(value, np.ndarray) and value.dtype == object:
        return plain(value.tolist())
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


def rows_of(dataset, split="train"):
    return [plain(row) for row in dataset.rows(split)]


def column(dataset, name, split="train"):
    return [row[name] for row in rows_of(dataset, split)]


def manifest_of(dataset):
    """A build's manifest, with the keys that docs/format.md lists."""
    return json.loads(storage.read(f"{dataset.directory}/build.json"))


def stored_of(dataset):
    """The same build, as the functions behind the commands take it."""
    return open_stored(dataset.directory)


def schema_of(dataset):
    return RowSchema.from_json(manifest_of(dataset)["schema"])


def types_of(dataset):
    schema = schema_of(dataset)
    return {name: schema[name].describe() + "?" * schema[name].optional for name in schema.names}


def shard_bytes(dataset):
    return {
        split: [open(path, "rb").read() for path in dataset.files(split)]
        for split in dataset.splits
    }


def without_tensorflows_log(text):
    """Less TensorFlow's notes, its warnings and its search for a GPU. Its other errors stay."""
    lines = r"[IW]\d{4} |E\d{4} .* cuda_\w+\.cc:|WARNING: All log messages|To enable the following"
    return re.sub(rf"(?m)^({lines}).*\n", "", text)


def command(*args, **options):
    """Runs the command line in a process of its own."""
    arguments = [sys.executable, "-m", "shardmill", *map(str, args)]
    return subprocess.run(arguments, capture_output=True, text=True, **options)
