"""Times a command from start to exit, and watches the memory of all its processes."""

import argparse
import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

# No cloud client may look for a metadata server.
OFFLINE = {"NO_GCE_CHECK": "true", "AWS_EC2_METADATA_DISABLED": "true", "AWS_REGION": "us-east-1"}
# Preludes for `measure_build`: the second takes the statistics out of a build, and the first only
# makes the same imports.
WITH_STATISTICS = """
from shardmill.graphs.lean_imports import lean
with lean():
    from shardmill.building.publish import commit
    from shardmill.building.tasks import encode
    from shardmill.stats.measure import Measurer
"""
WITHOUT_STATISTICS = f"""{WITH_STATISTICS}
Measurer.measure = encode.merged = lambda *_: None
encode.save_summaries = lambda *_: []
commit.judge_and_save_statistics = lambda *_: (dict(), [])
"""


@dataclass(frozen=True)
class Cost:
    """What a command took.

    Attributes:
      peak_bytes: The largest sum of memory over its processes.
      driver_bytes: The most resident memory of its first process.
      cpu_seconds: The CPU time of all its processes.
    """

    seconds: float
    peak_bytes: int
    driver_bytes: int
    cpu_seconds: float

    def __str__(self) -> str:
        return f"{self.seconds:.1f} s, {self.peak_bytes / 1e9:.2f} GB"


def run_cases(description: str | None, cases: Mapping[str, Callable[[Path, int], None]]) -> None:
    """A benchmark's command line. Each case gets an empty folder and the number of rows."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of {', '.join(cases)}")
    parser.add_argument("--rows", type=int, default=1_000_000)
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - cases.keys():
        parser.error(f"there is no case {unknown.pop()}")
    for name in arguments.cases or cases:
        folder = tempfile.mkdtemp(prefix="shardmill-")  # It stays if the case fails.
        cases[name](Path(folder), arguments.rows)
        shutil.rmtree(folder)
        sys.stdout.flush()


def measure_build(
    spec: Mapping[str, Any],
    output: Path,
    *args: object,
    prelude: str = "",
    shared_once: bool = False,
    url: str | None = None,
) -> Cost:
    """Writes the spec beside `output`, and measures `shardmill build` of it.

    `prelude` is Python that runs first. With a `url`, the build goes there in place of `output`.
    """
    (path := output.with_suffix(".yaml")).write_text(json.dumps(spec))
    program = f"{prelude}\nfrom shardmill.cli import main\nmain()"
    return measure(
        [sys.executable, "-c", program, "build", path, "--output", url or output, *args],
        shared_once,
    )


def measure(command: Sequence[object], shared_once: bool = False) -> Cost:
    """Runs a command, and returns its time and memory. Raises if it fails.

    With `shared_once`, pages that processes share are divided among them, which is slower to
    measure.
    """
    peak = driver = 0
    os.sync()  # Otherwise this command would pay for flushing the previous one's files.
    with tempfile.TemporaryFile() as log:
        started, cpu = time.perf_counter(), _cpu_of_children()
        child = subprocess.Popen(
            list(map(str, command)), stdout=log, stderr=log, env=os.environ | OFFLINE
        )
        watched = psutil.Process(child.pid)
        while child.poll() is None:
            with contextlib.suppress(psutil.Error):
                family = [watched, *watched.children(recursive=True)]
                sizes = [
                    p.memory_full_info().pss if shared_once else p.memory_info().rss for p in family
                ]
                peak, driver = max(peak, sum(sizes)), max(driver, sizes[0])
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(0.1)
        seconds = time.perf_counter() - started
        if child.returncode:
            log.seek(0)
            raise RuntimeError(f"{command} failed:\n{log.read().decode(errors='replace')[-3000:]}")
    return Cost(seconds, peak, driver, _cpu_of_children() - cpu)


def _cpu_of_children() -> float:
    times = os.times()
    return times.children_user + times.children_system
