"""Times `shardmill preview` of a small and a large CSV file against importing Beam.

python -m benchmarks.preview [--gigabytes N] [--rounds N]
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import clicks

_SMALL_BYTES = 10_000_000


def write_repeated(source: Path, target: Path, size: float) -> Path:
    """Writes a file of at least `size` bytes, with the rows of `source` over and over."""
    header, _, rows = source.read_bytes().partition(b"\n")
    with target.open("wb") as file:
        file.write(header + b"\n")
        while file.tell() < size:
            file.write(rows)
    return target


def compare(gigabytes: float, rounds: int, folder: Path) -> None:
    rows, preview = clicks.generate(folder / "rows.csv", 5000), ["-m", "shardmill", "preview"]
    sizes = {"10 MB": _SMALL_BYTES, f"{gigabytes:g} GB": gigabytes * 1e9}
    commands = {"import apache_beam": ["-c", "import apache_beam"]}
    for name, size in sizes.items():
        commands[name] = [*preview, str(write_repeated(rows, folder / f"{name}.csv", size))]
    subprocess.run(["sync"], check=True)
    seconds: dict[str, list[float]] = {name: [] for name in commands}
    for _ in range(rounds):
        for name, arguments in commands.items():
            began = time.perf_counter()
            subprocess.run([sys.executable, *arguments], check=True, capture_output=True)
            seconds[name].append(time.perf_counter() - began)
    base = statistics.median(seconds["import apache_beam"])
    for name, times in seconds.items():
        median = statistics.median(times)
        spread = f"from {min(times):.2f} to {max(times):.2f}"
        print(f"{name:<20} {median:.2f} s ({spread}), {median / base:.2f} times the import")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=10)
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="shardmill-") as temporary:
        compare(options.gigabytes, options.rounds, Path(temporary))
