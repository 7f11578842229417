"""The cost of one row, served and read at random: `python -m benchmarks.single_rows`.

Each figure is the median of several rounds, in which the two sides take turns.
"""

import json
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from array_record.python.array_record_module import ArrayRecordReader, ArrayRecordWriter

import shardmill

_ROUNDS = 7


def serving(folder: Path) -> dict[str, dict[str, float]]:
    """Times `transformer` against the same ten features by hand, for one row and for 500."""
    random = np.random.default_rng(0)
    numbers = {f"x{n}": random.normal(size=500).tolist() for n in range(5)}
    words = {f"w{n}": [f"w{w}" for w in random.integers(0, 99, 500)] for n in range(5)}
    steps = dict.fromkeys(numbers, "z_score") | dict.fromkeys(words, "vocabulary")
    columns: dict[str, Any] = numbers | words
    dataset = shardmill.build({"transforms": steps}, folder / "served", data=columns)
    matrix = np.array(list(numbers.values()))
    means, factors = matrix.mean(1, keepdims=True), 1 / matrix.std(1, keepdims=True)
    ids = {name: {word: at for at, word in enumerate(dataset.vocabulary(name))} for name in words}

    def by_hand(batch: dict[str, Any]) -> dict[str, Any]:
        scaled = ((np.array([batch[name] for name in numbers]) - means) * factors).astype("float32")
        found = {n: np.array([own.get(w, len(own)) for w in batch[n]]) for n, own in ids.items()}
        return dict(zip(numbers, scaled, strict=True)) | found

    def row_by_hand(row: dict[str, Any]) -> dict[str, Any]:
        found = by_hand({name: [value] for name, value in row.items()})
        return {name: values[0] for name, values in found.items()}

    rows = [{name: own[at] for name, own in columns.items()} for at in range(500)]
    return {
        "one_row": _compared(dataset.transformer(), row_by_hand, rows),
        "500_rows": _compared(dataset.transformer(), by_hand, [columns] * 100),
    }


def random_rows(folder: Path, name: str, columns: dict[str, np.ndarray]) -> dict[str, float]:
    """Times `rows` against ArrayRecord with the same Examples, one a chunk, parsed by protobuf."""
    dataset = shardmill.build({"output": {"block_size": "16KiB"}}, folder / name, data=columns)
    writer = ArrayRecordWriter(path := str(folder / f"{name}.array_record"), "group_size:1")
    for record in tf.data.TFRecordDataset(dataset.files(), "GZIP").as_numpy_iterator():
        writer.write(record)
    writer.close()
    reader = ArrayRecordReader(path, "readahead_buffer_size:0,max_parallelism:0")

    def parsed(row: int) -> dict[str, Any]:
        features = tf.train.Example.FromString(reader.read([row])[0]).features.feature
        return {
            key: np.array(features[key].float_list.value, np.float32)
            if own.dtype.kind == "f"
            else np.array(features[key].int64_list.value, np.int64)
            for key, own in columns.items()
        }

    rows = np.random.default_rng(0).integers(0, dataset.splits["train"], 2000).tolist()
    found = _compared(dataset.rows().__getitem__, parsed, rows)
    return found | {"their_bytes_alone": _microseconds(lambda row: reader.read([row]), rows)}


def _compared(
    ours: Callable[[Any], Any], theirs: Callable[[Any], Any], items: Sequence[Any]
) -> dict[str, float]:
    for item in items:
        one, other = ours(item), theirs(item)
        if one.keys() != other.keys() or not all(
            np.allclose(one[k], other[k], 0, 1e-6) for k in one
        ):
            raise AssertionError(f"The two sides differ for {item}.")
    rounds = [[_microseconds(side, items) for side in (ours, theirs)] for _ in range(_ROUNDS)]
    own, other = map(statistics.median, zip(*rounds, strict=True))
    return {"microseconds": own, "theirs": other, "times_as_long": round(own / other, 2)}


def _microseconds(call: Callable[[Any], Any], items: Sequence[Any]) -> float:
    started = time.perf_counter()
    for item in items:
        call(item)
    return round((time.perf_counter() - started) / len(items) * 1e6, 1)


def main() -> None:
    random = np.random.default_rng(0)
    kinds: dict[str, Any] = {
        "tokens": {"ids": random.zipf(1.2, (20_000, 1024)) % 50_257},
        "embeddings": {"vector": random.normal(size=(50_000, 384)).astype(np.float32)},
        "numbers": {f"n{at}": random.integers(0, 1000, 200_000) for at in range(10)},
    }
    with tempfile.TemporaryDirectory() as folder:
        found = {name: random_rows(Path(folder), name, own) for name, own in kinds.items()}
        print(json.dumps(found | {"serving": serving(Path(folder))}, indent=2))


if __name__ == "__main__":
    main()
