"""Builds whose shard bytes are pinned. `python -m tests.records.pinned_shards` renews the hashes.

It refuses to change a hash unless Shardmill's version has been raised too.
"""

import json
import sys
import tempfile
from pathlib import Path
from unittest import mock

import shardmill
from shardmill.records.files import storage

PINS = Path(__file__).with_suffix(".json")
_RATIOS = {"train": 0.8, "test": 0.2}
SPECS = {
    "plain": {"output": {"compression": "none", "shards": 2}},
    "steps": {
        "splits": {"ratios": _RATIOS},
        "transforms": {
            "price": [{"impute": "median"}, "z_score"],
            "city": ["vocabulary"],
            "tags": [{"vocabulary": {"top_k": 3}}],
            "bucket": {"from": "at", "steps": [{"bucketize": 4}]},
        },
    },
    "operations": {
        "history": {"entity": "user", "time": "at", "features": {"seen": {"take": "count"}}},
        "filter": "at % 7 != 0",
        "deduplicate": ["user", "city"],
        "splits": {"ratios": _RATIOS, "stratify": "city"},
        "partition": "day",
    },
    "encodings": {
        "features": {"day": "date"},
        "splits": {"ratios": _RATIOS, "key": "at"},
        "sample": {"fraction": 0.5, "where": "user < 100", "weight": "weight"},
        "transforms": {
            "rate": {"from": "city", "steps": [{"target_encode": {"target": "user"}}]},
            "day": [{"date_part": "day"}],
            "city": [{"hash_bucket": 16}],
            "half": {"compute": "log(at + 1) / 2"},
        },
    },
    "windows": {"windows": {"entity": "user", "time": "at", "length": 2}, "drop": ["tags"]},
}


def _row(n):
    return {
        "at": n,
        "user": n * 31 % 150,
        "day": f"2026-03-0{1 + n // 200}",
        "price": None if n % 11 == 0 else n * 37 % 101 / 8,
        "city": f"city{n % 7}",
        "tags": [f"tag{n * k % 5}" for k in range(n % 4)],
    }


def hashes_of(name, folder):
    """Builds one spec in small pieces, so that rows go through several units and buckets."""
    (source := folder / "rows.jsonl").write_text(
        "".join(json.dumps(_row(n)) + "\n" for n in range(600))
    )
    with mock.patch("shardmill.building.inputs.request.PIECE_BYTES", 8000):
        dataset = shardmill.build({"source": str(source), **SPECS[name]}, folder / name)
    return {split: list(map(storage.sha256, dataset.files(split))) for split in dataset.splits}


def renew(pins=PINS):
    with tempfile.TemporaryDirectory() as folder:
        shards = {name: hashes_of(name, Path(folder)) for name in SPECS}
    old = json.loads(pins.read_text())
    changed = [name for name in shards if old["shards"].get(name, shards[name]) != shards[name]]
    if changed and old["version"] == shardmill.__version__:
        sys.exit(
            f"The shards of {', '.join(changed)} have changed. If that is meant, raise the version "
            "in schemas/version.py, say what changes in CHANGELOG.md, and run this again."
        )
    pins.write_text(json.dumps({"version": shardmill.__version__, "shards": shards}, indent=1))


if __name__ == "__main__":
    renew()
