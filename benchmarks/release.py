"""Builds clicks with HEAD and with an earlier commit, and compares bytes and times.

python -m benchmarks.release COMMIT [--rows N] [--pairs N]
"""

import argparse
import io
import shutil
import statistics
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import shardmill
from benchmarks import clicks
from benchmarks.measuring import measure_build
from shardmill.schemas.packages import MOUNTED

_ROOT = Path(__file__).parent.parent


def unpack_commit(commit: str, folder: Path) -> Path:
    """Writes a commit's package into a folder as it would be installed, to put on `sys.path`."""
    archive = subprocess.run(["git", "archive", commit], cwd=_ROOT, check=True, capture_output=True)
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    for name in (name for name in MOUNTED if (folder / name).is_dir()):
        (folder / name).rename(folder / "shardmill" / name)
    subprocess.run([sys.executable, "-m", "compileall", "-q", folder / "shardmill"], check=True)
    return folder


def shards(output: Path) -> list[bytes]:
    return [Path(path).read_bytes() for path in shardmill.open(output).files("train+test")]


def compare(commit: str, rows: int, pairs: int, folder: Path) -> None:
    spec = clicks.spec(clicks.generate(folder / "clicks.csv", rows), rows)
    # Both are unpacked alike, so that neither pays for compiling its modules.
    homes = {
        name: unpack_commit(name, folder / f"code-{n}") for n, name in enumerate([commit, "HEAD"])
    }
    seconds: dict[str, list[float]] = {name: [] for name in homes}
    for pair in range(pairs):
        written = []
        for name in list(homes)[:: 1 if pair % 2 else -1]:
            prelude = f"import sys; sys.path.insert(0, {str(homes[name])!r})"
            seconds[name].append(measure_build(spec, folder / "out", prelude=prelude).seconds)
            written.append(shards(folder / "out"))
            shutil.rmtree(folder / "out")
        if written[0] != written[1]:
            raise SystemExit("The shards differ.")
    ratios = sorted(new / old for old, new in zip(seconds[commit], seconds["HEAD"], strict=True))
    print(f"clicks, {rows:,} rows, {pairs} pairs, the same bytes")
    for name, times in seconds.items():
        print(f"  {name:<10} {statistics.median(times):.1f} s")
    spread = f"from {ratios[0]:.2f} to {ratios[-1]:.2f}"
    print(f"  {statistics.median(ratios):.2f} times the time, {spread}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--pairs", type=int, default=8)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="shardmill-") as temporary:
        compare(arguments.commit, arguments.rows, arguments.pairs, Path(temporary))
