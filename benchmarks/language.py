"""JSON Lines to packed GPT-2 ids, beside Hugging Face Datasets: `python -m benchmarks.language`.

Both sides run as commands on all cores, and must write the same tokens in the same order. The text
is generated, unless `--corpus` names a JSON Lines file with the key `text`.
"""

import argparse
import itertools
import json
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from benchmarks.measuring import measure, measure_build

MODEL, END, LENGTH = "openai-community/gpt2", 50256, 1024
_LEXICON = 2_000_000


def generate(path: Path, megabytes: int, mean_words: int) -> None:
    """Writes a JSON Lines corpus, whose two million words follow Zipf's law.

    The rarer words are several tokens long.
    """
    random, tokenizer = np.random.default_rng(0), Tokenizer.from_pretrained(MODEL)
    tokens = [tokenizer.decode([number]) for number in range(END)]
    starts = [token for token in tokens if token[0] == " " and token[1:].isalpha()]
    ends = [token for token in tokens if token.isalpha() and token.isascii()]
    shares = np.cumsum(1 / np.arange(3, _LEXICON + 3))
    marks = np.array([""] * 34 + [",", ",", ",", ".", ".", ".\n"], object)
    with path.open("w") as file:
        while file.tell() < megabytes * 10**6:
            ranks = shares.searchsorted(
                random.random(1 + int(random.exponential(mean_words))) * shares[-1]
            )
            rare, common = (own.tolist() for own in np.divmod(ranks, len(starts)))
            words = (
                starts[c] + (ends[r * 7 + c % 50] if r else "")
                for r, c in zip(rare, common, strict=True)
            )
            text = "".join(map(str.__add__, words, random.choice(marks, len(ranks))))
            file.write(json.dumps({"text": text.lstrip()}) + "\n")


def with_datasets(corpus: str, tokenizer_file: str, output: str) -> None:
    """The contender: one Datasets `map` that tokenizes and packs, with the quickest call."""
    import datasets

    tokenizer = Tokenizer.from_file(tokenizer_file)

    def packed(batch: dict[str, list[str]]) -> dict[str, list[np.ndarray]]:
        lists = ([*own.ids, END] for own in tokenizer.encode_batch_fast(batch["text"]))
        ids = np.fromiter(itertools.chain.from_iterable(lists), np.int32)
        return {"ids": np.split(ids, range(LENGTH, len(ids), LENGTH))}

    rows = datasets.Dataset.from_json(corpus, cache_dir=f"{output}-cache")
    rows = rows.map(packed, batched=True, num_proc=os.cpu_count(), remove_columns=rows.column_names)
    rows.save_to_disk(output)


def run(folder: Path, megabytes: int, corpus: Path | None) -> dict[str, Any]:
    import datasets

    import shardmill

    if corpus is None:
        generate(corpus := folder / "long.jsonl", megabytes, 600)
    generate(short := folder / "short.jsonl", 5, 60)
    tokenizer = hf_hub_download(MODEL, "tokenizer.json")
    pack = {"features": ["ids"], "length": LENGTH, "separator": END}
    spec = {"source": str(corpus), "map": {"tokenizer": tokenizer}, "pack": pack}
    ours = measure_build(spec, folder / "ours")
    command = ["-m", "benchmarks.language", "--datasets", corpus, tokenizer, folder / "theirs"]
    theirs = measure(
        ["env", "HF_HUB_OFFLINE=1", "TOKENIZERS_PARALLELISM=false", sys.executable, *command]
    )
    rows = shardmill.open(folder / "ours").to_numpy()
    expected = datasets.load_from_disk(folder / "theirs").data["ids"].combine_chunks().flatten()
    if not np.array_equal(rows["ids"][rows["segment_ids"] > 0], expected):
        raise AssertionError("The two sides wrote different tokens.")
    fit = {"source": str(short), "pack": pack | {"mode": "fit"}, "filter": f"len(ids) < {LENGTH}"}
    measure_build(spec | fit, folder / "fit")
    filled = shardmill.open(folder / "fit").to_numpy()["segment_ids"] > 0
    return {
        "megabytes": corpus.stat().st_size // 10**6,
        "tokens": len(expected),
        "seconds": {"shardmill": round(ours.seconds, 1), "datasets": round(theirs.seconds, 1)},
        "times_as_fast": round(theirs.seconds / ours.seconds, 2),
        "peak_gb": round(ours.peak_bytes / 1e9, 2),
        "share_that_fit_fills": round(float(filled.mean()), 4),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=100)
    parser.add_argument("--corpus", type=Path)
    parser.add_argument("--datasets", nargs=3, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.datasets:
        with_datasets(*arguments.datasets)
        return
    with tempfile.TemporaryDirectory() as folder:
        print(json.dumps(run(Path(folder), arguments.megabytes, arguments.corpus), indent=2))


if __name__ == "__main__":
    main()
