"""What a dataset costs as it ages, and what a restated day costs.

python -m benchmarks.over_time [CASE ...] [--rows N]

`year` appends 365 days of 1,000 rows. `restate` has 30 days of clicks, with --rows in all.
"""

import datetime
import shutil
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd

import shardmill
from benchmarks import clicks
from benchmarks.measuring import measure_build, run_cases

_EARLY, _LATE, _DAY_ROWS, _PAIRS, _OPENS = 10, 365, 1000, 9, 200
_RESTATED_DAYS = 30


def _folder(root: Path, number: int) -> Path:
    day = datetime.date(2026, 1, 1) + datetime.timedelta(number)
    (folder := root / "in" / f"day={day}").mkdir(parents=True, exist_ok=True)
    return folder


def _spec(root: Path) -> dict[str, object]:
    splits = {"ratios": {"train": 0.9, "test": 0.1}, "key": "user"}
    return {"source": str(root / "in"), "partition": "day", "splits": splits}


def _write_day(root: Path, number: int) -> None:
    random = np.random.default_rng(number)
    users, items = random.integers(0, 100_000, (2, _DAY_ROWS))
    rows = {"user": users, "item": [f"i{n}" for n in items], "x": random.normal(size=_DAY_ROWS)}
    pd.DataFrame(rows).to_csv(_folder(root, number) / "a.csv", index=False)


def _append(root: Path) -> int:
    """Appends the new days. Returns the bytes stored besides shards and their indexes."""
    build = Path(shardmill.build(_spec(root), root / "out", append=True).directory)
    files = (path for path in build.rglob("*") if path.is_file())
    others = (p for p in files if p.suffix != ".index" and ".tfrecord" not in p.name)
    return sum(path.stat().st_size for path in (*others, root / "out" / "manifest.json"))


def _seconds(work: Callable[[], object], times: int = 1) -> float:
    started = time.perf_counter()
    for _ in range(times):
        work()
    return (time.perf_counter() - started) / times


def year(folder: Path, rows: int) -> None:
    """Compares opening and appending after 10 days and after 365.

    The source keeps all its days, so each append lists them all.
    """
    roots, stored = {_EARLY: folder / "early", _LATE: folder / "late"}, dict[int, list[int]]()
    for days, root in roots.items():
        for number in range(days):
            _write_day(root, number)
            stored.setdefault(days, []).append(_append(root))
        _write_day(root, days)

    def appending(root: Path, work: Callable[[], object]) -> float:
        """It takes the new day out again, so that each append finds the same dataset."""
        before = (manifest := root / "out" / "manifest.json").read_bytes()
        seconds = _seconds(work)
        shutil.rmtree(shardmill.open(root / "out").directory)
        manifest.write_bytes(before)
        return seconds

    ways: dict[str, Callable[[Path], float]] = {
        "open": lambda r: _seconds(lambda: shardmill.open(r / "out").splits, _OPENS),
        "open and list the shards": lambda r: _seconds(
            lambda: shardmill.open(r / "out").files(), 9
        ),
        "append, from Python": lambda r: appending(r, lambda: _append(r)),
        "append, by the command": lambda r: appending(
            r, lambda: measure_build(_spec(r), r / "out", "--append")
        ),
    }
    for name, way in ways.items():
        pairs = [[way(root) for root in roots.values()] for _ in range(_PAIRS)]
        early, late = (statistics.median(times) * 1000 for times in zip(*pairs, strict=True))
        ratio = statistics.median(b / a for a, b in pairs)
        print(f"{name}: {early:.2f} ms at {_EARLY} days, {late:.2f} at {_LATE}; {ratio:.2f} times")
    for first in (_EARLY, _LATE - 16):
        some = stored[_LATE][first : first + 16]
        print(f"stored besides shards from day {first + 1}: {min(some):,} to {max(some):,} bytes")
    print(f"the most on any day: {max(stored[_LATE]):,} bytes")


def restate(folder: Path, rows: int) -> None:
    each = rows // _RESTATED_DAYS
    for number in range(_RESTATED_DAYS):
        clicks.generate(_folder(folder, number) / "a.csv", each, number)
    spec = clicks.spec(folder / "in", rows) | {"partition": "day"}
    whole, costs = measure_build(spec, folder / "out"), []
    for number in (5, 15, 25):
        clicks.generate(_folder(folder, number) / "a.csv", each, _RESTATED_DAYS + number)
        costs.append(measure_build(spec, folder / "out", "--append", "--replace"))
    assert sum(shardmill.open(folder / "out").splits.values()) == each * _RESTATED_DAYS
    day = sorted(costs, key=lambda cost: cost.seconds)[1]
    print(f"a rebuild: {whole}; one day: {day}; {day.seconds / whole.seconds:.3f} of the time")


if __name__ == "__main__":
    run_cases(__doc__, {"year": year, "restate": restate})
