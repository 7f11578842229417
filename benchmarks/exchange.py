"""How the exchange scales, with units so small that there are as many as in 10 GB to 1 TB.

python -m benchmarks.exchange [CASE ...] [--gigabytes 10 100 1000]

Small units cost more by themselves, so each case is taken against a plain build of the same rows,
which has no exchange. Neither takes statistics, whose cost would hide that of the exchange. A build
of 1,000 rows shows what start-up costs, and that is taken off both.
"""

import argparse
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv

import shardmill
from benchmarks.measuring import WITHOUT_STATISTICS, Cost, measure_build
from shardmill.sources.format import PIECE_BYTES

_SMALL_PIECE, _ROW_BYTES, _ENTITY_ROWS = 4096, 27, 20
# A short build is at the mercy of noise, so the median of several counts.
_FEW_ROWS, _REPEATS = 1_000_000, 3
_PRELUDE = f"""{WITHOUT_STATISTICS}
from shardmill.building.inputs import request
request.PIECE_BYTES = {_SMALL_PIECE}
"""
_CASES: dict[str, dict[str, Any]] = {
    "shuffle": {"output": {"shuffle": True}},
    "vocabulary": {"transforms": {"word": {"vocabulary": {"top_k": 1000}}}},
    "deduplicate": {"deduplicate": ["user", "word"]},
    "windows": {"windows": {"entity": "user", "time": "time", "length": 2}},
}


def _generate(path: Path, rows: int) -> tuple[Path, dict[str, int]]:
    """Writes the source. Returns its path, and the rows left by each case that drops some.

    The numbers of users and words grow with the rows.
    """
    random = np.random.default_rng(0)
    users, words = random.integers(0, rows // _ENTITY_ROWS, (2, rows))
    columns = {"user": users + 10**7, "time": np.arange(rows) + 10**7, "word": words + 10**6}
    table = pa.table(columns | {"word": np.char.add("w", columns["word"].astype("U7"))})
    pyarrow.csv.write_csv(table, path, pyarrow.csv.WriteOptions(quoting_style="none"))
    left = {
        "deduplicate": len(np.unique(users << 32 | words)),
        "windows": rows - len(np.unique(users)),
    }
    return path, left


def _costs(rows: int, names: list[str], folder: Path) -> Iterator[tuple[str, Cost]]:
    """The cost of the plain build, and then of each named case."""
    (source, left), output = _generate(folder / "rows.csv", rows), folder / "out"
    for name in ["plain", *names]:
        spec = {"source": str(source), **_CASES.get(name, {})}
        costs = []
        for _ in range(_REPEATS if rows < _FEW_ROWS else 1):
            costs.append(measure_build(spec, output, prelude=_PRELUDE))
            assert shardmill.open(output).splits == {"train": left.get(name, rows)}
            shutil.rmtree(output)
        yield name, sorted(costs, key=lambda cost: cost.cpu_seconds)[len(costs) // 2]


def compare(names: list[str], gigabytes: list[float], folder: Path) -> None:
    idle, firsts = dict(_costs(1000, names, folder)), dict[str, tuple[float, float]]()
    for size in gigabytes:
        units = round(size * 1e9 / PIECE_BYTES)
        rows = units * _SMALL_PIECE // _ROW_BYTES
        print(f"as {size:,g} GB: {units:,} units, {rows:,} rows", flush=True)
        for name, cost in _costs(rows, names, folder):
            cpu = (cost.cpu_seconds - idle[name].cpu_seconds) / rows * 1e6
            held = cost.driver_bytes / 1e6
            line = f"  {name:<12} {cpu:.0f} µs a row, driver {held:.0f} MB"
            if name == "plain":
                plain_cpu, plain_held = cpu, held
            else:
                ratio, more = firsts.setdefault(name, (cpu / plain_cpu, held - plain_held))
                line += f"; against plain, grown {cpu / plain_cpu / ratio:.2f} times"
                line += f" and by {held - plain_held - more:.0f} MB"
            print(line, flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of {', '.join(_CASES)}")
    parser.add_argument("--gigabytes", type=float, nargs="+", default=[10, 100, 1000])
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="shardmill-") as temporary:
        compare(arguments.cases or list(_CASES), arguments.gigabytes, Path(temporary))
