"""How a build of clicks changes with workers, statistics, an append and more rows.

python -m benchmarks.scaling [CASE ...] [--rows N]
"""

import itertools
import shutil
from pathlib import Path

import numpy as np

import shardmill
from benchmarks import clicks
from benchmarks.measuring import WITH_STATISTICS, WITHOUT_STATISTICS, measure_build, run_cases


def workers(folder: Path, rows: int) -> None:
    """Compares one worker with two, by the best of three builds each, taken in turns.

    Start-up, which is what a build of 1,000 rows takes, is subtracted.
    """
    specs = {n: clicks.spec(clicks.generate(folder / f"{n}.csv", n), n) for n in (1000, rows)}
    best: dict[tuple[int, int], float] = {}
    for _, size, count in itertools.product(range(3), specs, (1, 2)):
        cost = measure_build(specs[size], folder / f"{size}-{count}", "--force", "--workers", count)
        best[size, count] = min(best.get((size, count), cost.seconds), cost.seconds)
    assert hashes(folder / f"{rows}-1") == hashes(folder / f"{rows}-2")
    for count in (1, 2):
        times = f"{best[rows, count]:.1f} s, of which start-up {best[1000, count]:.1f} s"
        print(f"clicks, {rows:,} rows, {count} worker(s): {times}")
    one, two = (best[rows, count] - best[1000, count] for count in (1, 2))
    print(f"  two workers are {one / two:.2f} times as fast as one")


def statistics(folder: Path, rows: int) -> None:
    """Compares builds with and without statistics.

    It takes the median of many pairs, since the difference is less than a single build's noise.
    """
    spec = clicks.spec(clicks.generate(folder / "clicks.csv", rows), rows)
    times: dict[bool, list[float]] = {True: [], False: []}
    for wanted in (True, False, False, True) * 7:
        prelude = WITH_STATISTICS if wanted else WITHOUT_STATISTICS
        cost = measure_build(spec, folder / str(wanted), "--force", prelude=prelude)
        times[wanted].append(cost.seconds)
    assert hashes(folder / "True") == hashes(folder / "False")
    on, off = np.median(times[True]), np.median(times[False])
    low, middle, high = np.quantile(np.divide(times[True], times[False]) - 1, [0.25, 0.5, 0.75])
    print(f"clicks, {rows:,} rows: {on:.1f} s with statistics, {off:.1f} s without")
    print(f"  statistics add {middle:.0%}; the middle half of the pairs, {low:.0%} to {high:.0%}")


def append(folder: Path, rows: int) -> None:
    (days := folder / "days").mkdir()
    clicks.generate(days / "0.csv", rows)
    measure_build(spec := clicks.spec(days, rows), folder / "appended")
    clicks.generate(days / "1.csv", rows // 10, day=1)
    appended = measure_build(spec, folder / "appended", "--append")
    rebuilt = measure_build(spec, folder / "rebuilt")
    counts = [shardmill.open(folder / name).splits for name in ("appended", "rebuilt")]
    assert counts[0] == counts[1] and sum(counts[0].values()) == rows + rows // 10
    print(f"clicks, {rows:,} rows and 10% more: append {appended}; rebuild {rebuilt}")
    print(f"  the append costs {appended.seconds / rebuilt.seconds:.2f} of the rebuild")


def growth(folder: Path, rows: int) -> None:
    costs = []
    for count in (rows, 10 * rows):
        csv = clicks.generate(folder / "clicks.csv", count)
        costs.append(measure_build(clicks.spec(csv, count), folder / str(count)))
        assert sum(shardmill.open(folder / str(count)).splits.values()) == count
    one, ten = costs
    print(f"clicks, shuffled: {rows:,} rows {one}; {10 * rows:,} rows {ten}")
    time, memory = ten.seconds / one.seconds, ten.peak_bytes / one.peak_bytes
    print(f"  {time:.1f} times the time, and {memory:.2f} times the memory")


def large(folder: Path, rows: int) -> None:
    """Ten and fifty times the rows. The sources are links to one file, to spare the disk."""
    csv, costs = clicks.generate(folder / "clicks.csv", 2 * rows), {}
    for count in (10 * rows, 50 * rows):
        (source := folder / f"in{count}").mkdir()
        for number in range(count // (2 * rows)):
            (source / f"{number}.csv").hardlink_to(csv)
        costs[count] = measure_build(clicks.spec(source, count), output := folder / str(count))
        assert sum(shardmill.open(output).splits.values()) == count
        cpu = costs[count].cpu_seconds / count * 1e6
        print(f"clicks, shuffled, {count:,} rows: {costs[count]}, {cpu:.1f} µs of CPU a row")
        shutil.rmtree(output)
    ten, fifty = (cost.seconds / count for count, cost in costs.items())
    print(f"  {fifty / ten:.2f} times the time for a row")


def hashes(dataset: Path | str) -> list[str]:
    splits = shardmill.open(dataset)._stored.manifest.splits.values()
    return [shard.sha256 for split in splits for shard in split.shards]


if __name__ == "__main__":
    run_cases(
        __doc__, {case.__name__: case for case in (workers, statistics, append, growth, large)}
    )
