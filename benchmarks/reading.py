"""Times the reader beside hand-tuned tf.data pipelines: `python -m benchmarks.reading DIR`.

DIR is a built clicks dataset, or any other whose features are required float32 and int64 scalars.
Contenders take turns, each time includes making the pipeline, and the best of the repeats counts.
"""

import argparse
import functools
import json
import os
import time
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

import shardmill
from shardmill.graphs.tensorflow_import import tensorflow

BATCH = 1024
_RANDOM_ROWS = 1000

Contender = Callable[[], Iterable[Any]]


def measure(path: str, split: str = "train", repeats: int = 3) -> dict[str, Any]:
    """Rows a second for each contender, and our ratios to the best hand-tuned pipeline."""
    dataset = shardmill.open(path)
    rows = dataset.splits[split]
    tf = tensorflow()
    specs = dataset.element_spec.items()
    features = {name: tf.io.FixedLenFeature([], spec.dtype) for name, spec in specs}
    tuned = hand_tuned(dataset.files(split), features, BATCH)
    ours: dict[str, Contender] = {
        "load": lambda: dataset.load(split, batch_size=BATCH),
        "load shuffled": lambda: dataset.load(split, batch_size=BATCH, shuffle=True),
        "batches": lambda: dataset.batches(split, batch_size=BATCH),
    }
    contenders = tuned | ours
    digests = {name: _digest(make()) for name, make in contenders.items()}
    digests["load unbatched"] = _digest(dataset.load(split).batch(BATCH))
    if len(set(digests.values())) > 1:
        raise AssertionError(f"The contenders read different rows: {digests}")

    seconds = best_seconds(contenders, repeats)
    best = min(seconds[name] for name in tuned)
    return {
        "rows": rows,
        "rows_a_second": {name: round(rows / taken) for name, taken in seconds.items()},
        "times_best_hand_tuned": {name: round(best / seconds[name], 2) for name in ours},
        "random_row_ms": round(_random_row_seconds(dataset, split) * 1000, 3),
        "resume_share": {
            "in order": _resume_share(dataset, split, repeats, shuffle=False),
            "shuffled": _resume_share(dataset, split, repeats, shuffle=True),
        },
    }


def hand_tuned(files: list[str], features: dict[str, Any], batch: int) -> dict[str, Contender]:
    """Plain TensorFlow: batches are made inside the interleave, and parsed in parallel."""
    tf = tensorflow()
    auto = tf.data.AUTOTUNE

    def parse(records: Any) -> Any:
        return tf.io.parse_example(records, features)

    def pipeline(parse_inside: bool, buffer_size: int | None) -> Any:
        def shard(path: Any) -> Any:
            batches = tf.data.TFRecordDataset(path, "GZIP", buffer_size).batch(batch)
            return batches.map(parse, auto) if parse_inside else batches

        paths = tf.data.Dataset.from_tensor_slices(files)
        found = paths.interleave(
            shard, os.cpu_count(), num_parallel_calls=auto, deterministic=False
        )
        return (found if parse_inside else found.map(parse, auto, deterministic=False)).prefetch(
            auto
        )

    return {
        "tf.data": functools.partial(pipeline, False, None),
        "tf.data, 8 MB buffers": functools.partial(pipeline, False, 8 << 20),
        "tf.data, parsed in the interleave": functools.partial(pipeline, True, None),
    }


def _digest(batches: Iterable[Any]) -> tuple[int, int]:
    """The number of rows and a hash of their values, whatever their order."""
    rows = total = 0
    for batch in batches:
        hashes: Any = np.uint64(0)
        for name in sorted(batch):
            values = np.asarray(batch[name])
            hashes = (hashes ^ values.view(f"u{values.itemsize}")) * np.uint64(0x9E3779B97F4A7C15)
            hashes ^= hashes >> 29
        rows, total = rows + len(hashes), (total + int(hashes.sum())) % 2**64
    return rows, total


def best_seconds(contenders: dict[str, Contender], repeats: int) -> dict[str, float]:
    """Each contender's least time from making its pipeline to the end of its last batch.

    Freeing the iterator is left out. With autotuning on, TensorFlow may then pause for as long
    again as the read took, in any pipeline.
    """
    best = dict.fromkeys(contenders, float("inf"))
    for _ in range(repeats):
        for name, make in contenders.items():
            start = time.perf_counter()
            for _batch in (iterator := iter(make())):
                pass
            best[name] = min(best[name], time.perf_counter() - start)
            del iterator
    return best


def _random_row_seconds(dataset: shardmill.Dataset, split: str) -> float:
    """The mean time to read a random row from a fresh `rows`, block indexes included."""
    numbers = np.random.default_rng(0).integers(0, dataset.splits[split], _RANDOM_ROWS)
    start = time.perf_counter()
    rows = dataset.rows(split)
    found = [rows[number] for number in numbers]
    seconds = (time.perf_counter() - start) / len(numbers)
    columns = dataset.to_numpy(split)
    for name, column in columns.items():
        np.testing.assert_array_equal([row[name] for row in found], column[numbers])
    return seconds


def _resume_share(dataset: shardmill.Dataset, split: str, repeats: int, *, shuffle: bool) -> float:
    """The time to the batch at 90% of an epoch with `start_step`, over that of reading to it."""
    step = dataset.splits[split] * 9 // 10 // BATCH
    load = functools.partial(dataset.load, split, batch_size=BATCH, shuffle=shuffle)
    contenders: dict[str, Contender] = {
        "resumed": lambda: load(start_step=step).take(1),
        "read": lambda: load().take(step + 1),
    }
    if _digest(contenders["resumed"]()) != _digest(contenders["read"]().skip(step)):  # type: ignore[attr-defined]
        raise AssertionError("The resumed read gave another batch.")
    seconds = best_seconds(contenders, repeats)
    return round(seconds["resumed"] / seconds["read"], 3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory")
    parser.add_argument("--split", default="train")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    print(json.dumps(measure(arguments.directory, arguments.split, arguments.repeats), indent=2))


if __name__ == "__main__":
    main()
