"""Builds clicks with Shardmill and with other tools, checks that they agree, and compares them.

python -m benchmarks.building [CASE ...] [--rows N]
"""

import os
import sys
from collections.abc import Sequence
from pathlib import Path

import shardmill
from benchmarks import agreement, clicks
from benchmarks.measuring import Cost, measure, measure_build, run_cases

_FUNCTION = f"{Path(__file__).parent}/clicks_function.py:preprocessing_fn"


def guide(folder: Path, rows: int) -> None:
    """Built-in steps, and the baseline's own `preprocessing_fn`, against the baseline."""
    csv = clicks.generate(folder / "clicks.csv", rows)
    # Below this size a second process only costs the baseline its start-up.
    workers = os.cpu_count() if rows >= 50_000 else 1
    cost = measure([sys.executable, "-m", "benchmarks.tft_guide", csv, folder / "guide", workers])
    files = sorted(map(str, folder.glob("guide/train*.gz")))
    expected, steps = agreement.transformed(files, f"{folder}/guide"), clicks.spec(csv, rows)
    print(f"clicks, {rows:,} rows, {csv.stat().st_size / 1e6:.1f} MB, {os.cpu_count()} cores")
    print(f"  the guide's pipeline  {cost}, {_megabytes(files):.1f} MB of shards")
    function = steps | {"transforms": {}, "preprocessing_fn": _FUNCTION}
    for name, spec in {"built-in steps": steps, "preprocessing_fn": function}.items():
        ours = measure_build(spec, output := folder / name)
        written = (dataset := shardmill.open(output)).files("train+test")
        found = agreement.transformed(written, str(dataset.directory))
        agreement.check_transformed(found, expected, rows, dataset.splits["test"])
        ratios = (
            f"{_times(cost, ours)}, {_megabytes(written) / _megabytes(files):.2f} times the size"
        )
        print(f"  {name:<20}  {ours}: {ratios}")


def small(folder: Path, rows: int) -> None:
    guide(folder, 1000)
    spec = clicks.spec(folder / "clicks.csv", 1000)
    spec["transforms"] = {}
    pairs = [
        (
            measure([sys.executable, "-c", "import apache_beam"]),
            measure_build(spec, folder / f"{n}"),
        )
        for n in range(5)
    ]
    beam, ours = (sorted(cost.seconds for cost in costs)[2] for costs in zip(*pairs, strict=True))
    assert sum(shardmill.open(folder / "0").splits.values()) == 1000
    print(f"  no transforms         {ours:.1f} s: {ours / beam:.2f} times `import apache_beam`")


def loop(folder: Path, rows: int) -> None:
    _without_transforms(folder, rows, "writer_loop", "train.gz")


def tfds(folder: Path, rows: int) -> None:
    _without_transforms(folder, rows, "tfds_builder", "**/*.tfrecord-*")


def _without_transforms(folder: Path, rows: int, contender: str, shards: str) -> None:
    csv = clicks.generate(folder / "clicks.csv", rows)
    cost = measure([sys.executable, "-m", f"benchmarks.{contender}", csv, folder / "theirs"])
    ours = measure_build(clicks.spec(csv, rows) | {"transforms": {}}, folder / "ours")
    written = shardmill.open(folder / "ours").files("train+test")
    expected = agreement.raw(sorted(map(str, folder.glob(f"theirs/{shards}"))))
    agreement.check_same_rows(agreement.raw(written), expected, rows)
    print(f"clicks with no transforms, {rows:,} rows")
    print(f"  {contender:<12}  {cost}\n  shardmill     {ours}: {_times(cost, ours)}")


def _times(theirs: Cost, ours: Cost) -> str:
    return f"{theirs.seconds / ours.seconds:.1f} times as fast"


def _megabytes(files: Sequence[str]) -> float:
    return sum(map(os.path.getsize, files)) / 1e6


if __name__ == "__main__":
    run_cases(__doc__, {case.__name__: case for case in (guide, small, loop, tfds)})
