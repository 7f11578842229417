"""The clicks workload: a CSV shaped like an advertising log, and the spec that prepares it.

A 0/1 label; 13 log-normal integer columns, 0 to 20% blank; and 26 columns of 8-digit hex tokens,
Zipf(1.2) over 10 to 100,000 values, half of them 5% blank. A million rows are about 263 MB.
"""

from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv

LABEL = "label"
INTEGERS = [f"int_{number}" for number in range(13)]
TOKENS = [f"cat_{number}" for number in range(26)]
_ROWS_AT_ONCE = 100_000


def generate(path: Path, rows: int, day: int = 0) -> Path:
    """Writes the CSV file, and returns its path. Each `day` has other rows, of the same tokens."""
    random = np.random.default_rng(0)
    words, odds = [], []
    for size in map(round, np.geomspace(10, 100_000, len(TOKENS)).tolist()):
        words.append(
            pa.array([f"{word:08x}" for word in random.choice(1 << 32, size, replace=False)])
        )
        weights = np.arange(1, size + 1) ** -1.2
        odds.append(weights / weights.sum())
    random = np.random.default_rng([1, day])
    options = pyarrow.csv.WriteOptions(include_header=False, quoting_style="none")
    with path.open("wb") as file:
        file.write(",".join([LABEL, *INTEGERS, *TOKENS]).encode() + b"\n")
        for start in range(0, rows, _ROWS_AT_ONCE):
            count = min(_ROWS_AT_ONCE, rows - start)
            columns = {LABEL: pa.array((random.random(count) < 0.25).astype(np.int64))}
            for name, blank in zip(INTEGERS, np.linspace(0, 0.2, len(INTEGERS)), strict=True):
                values = random.lognormal(2, 1.5, count).astype(np.int64)
                columns[name] = pa.array(values, mask=random.random(count) < blank)
            for number, name in enumerate(TOKENS):
                chosen = random.choice(len(words[number]), count, p=odds[number])
                blanks = random.random(count) < 0.05 * (number % 2)
                columns[name] = words[number].take(pa.array(chosen, mask=blanks))
            pyarrow.csv.write_csv(pa.table(columns), file, options)
    return path


def spec(path: Path, rows: int) -> dict[str, Any]:
    """The spec that prepares clicks. Unlike the baseline, it splits and shuffles the rows.

    `test` gets about ten rows. The transforms are then fitted on nearly the baseline's rows, so
    that the values can be compared.
    """
    steps = {name: [{"impute": 0}, "log1p", "z_score"] for name in INTEGERS}
    return {
        "source": str(path),
        "transforms": steps | {name: ["vocabulary"] for name in TOKENS},
        "label": LABEL,
        "splits": {"ratios": {"train": 1 - 10 / rows, "test": 10 / rows}},
    }
