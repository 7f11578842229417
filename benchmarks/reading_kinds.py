"""Times the reader on other kinds of features than numbers, beside hand-tuned tf.data.

    python -m benchmarks.reading_kinds [KIND ...]

Every contender reads the same two shards, and the best of three turns counts.
"""

import io
import json
import sys
import tempfile
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import pyarrow as pa
from PIL import Image

import shardmill
from benchmarks.reading import Contender, best_seconds, hand_tuned
from shardmill.graphs.tensorflow_import import tensorflow

tf = tensorflow()
# The data, how TensorFlow parses it, and the size of a batch.
Kind = tuple[Any, dict[str, Any], int]


def tokens(random: np.random.Generator) -> Kind:
    offsets = np.cumsum(random.integers(1, 400, 200_000))
    ids = (50_000 ** random.random(offsets[-1])).astype(np.int64)
    table = pa.table({"ids": pa.LargeListArray.from_arrays(np.append(0, offsets), ids)})
    return table, {"ids": tf.io.RaggedFeature(tf.int64)}, 256


def embeddings(random: np.random.Generator) -> Kind:
    vectors = random.standard_normal((200_000, 384), np.float32)
    return {"vector": vectors}, {"vector": tf.io.FixedLenFeature([384], tf.float32)}, 256


def strings(random: np.random.Generator) -> Kind:
    words = pa.array([f"{word:08x}" for word in random.integers(1 << 32, size=10_000)])
    columns = {
        f"word_{n}": words.take(
            pa.array(random.zipf(1.2, 600_000) % len(words), mask=random.random(600_000) < 0.1)
        )
        for n in range(20)
    }
    return pa.table(columns), dict.fromkeys(columns, tf.io.FixedLenFeature([], tf.string, "")), 1024


def jpegs(random: np.random.Generator) -> Kind:
    files = []
    for _ in range(200):
        small = Image.fromarray(random.integers(0, 256, (120, 160, 3), np.uint8))
        small.resize((640, 480), Image.Resampling.BICUBIC).save(file := io.BytesIO(), "JPEG")
        files.append(file.getvalue())
    return pa.table({"image": files * 30}), {"image": tf.io.FixedLenFeature([], tf.string)}, 32


def _digest(batches: Iterable[Any]) -> tuple[int, int]:
    """How many values there are, and a sum of their bits or their hashes."""
    count = total = 0
    for value in (value for batch in batches for value in batch.values()):
        flat = np.asarray(getattr(value, "flat_values", value))
        if flat.dtype == object:
            flat = np.array([*map(hash, flat)]) if type(flat[0]) is bytes else np.concatenate(flat)
        count, total = count + flat.size, total + int(flat.view(np.uint32).sum(dtype=np.uint64))
    return count, total


def measure(kind: Callable[[np.random.Generator], Kind], folder: str) -> dict[str, Any]:
    data, features, batch = kind(np.random.default_rng(0))
    declared = {name: {"fill": ""} for name in features if kind is strings}
    dataset = shardmill.build({"output": {"shards": 2}, "features": declared}, folder, data=data)
    tuned = hand_tuned(dataset.files("train"), features, batch)
    ours: dict[str, Contender] = {
        "load": lambda: dataset.load(batch_size=batch),
        "batches": lambda: dataset.batches(batch_size=batch),
    }
    if len({_digest(make()) for make in [tuned["tf.data"], *ours.values()]}) > 1:
        raise AssertionError("The contenders read different rows.")
    seconds = best_seconds(tuned | ours, 3)
    best = min(seconds[name] for name in tuned)
    return {"tf.data seconds": round(best, 2)} | {n: round(best / seconds[n], 2) for n in ours}


if __name__ == "__main__":
    for own in (tokens, embeddings, strings, jpegs):
        if own.__name__ in (sys.argv[1:] or [own.__name__]):
            with tempfile.TemporaryDirectory() as temporary:
                print(own.__name__, json.dumps(measure(own, temporary)), flush=True)
