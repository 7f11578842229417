"""Builds clicks with Shardmill and with other tools, checks that they agree, and compares them.

python -m benchmarks.building [CASE ...] [--rows N]
"""

import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import pyarrow.csv
import pyarrow.feather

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


def polars(folder: Path, rows: int) -> None:
    """Built-in steps against the best script. The figures are the medians of three pairs."""
    csv = clicks.generate(folder / "clicks.csv", rows)
    script = [sys.executable, "-m", "benchmarks.polars_script", csv]
    theirs, ours = _medians(
        lambda n: measure([*script, folder / f"theirs{n}"]),
        lambda n: measure_build(clicks.spec(csv, rows), folder / f"ours{n}"),
    )
    files = sorted(map(str, folder.glob("theirs0/*.gz")))
    written = (dataset := shardmill.open(folder / "ours0")).files("train+test")
    words = {name: (folder / "theirs0" / name).read_bytes().split() for name in clicks.TOKENS}
    found = agreement.transformed(written, str(dataset.directory))
    expected = agreement.Transformed(agreement.transformed_columns(files), words)
    agreement.check_transformed(found, expected, rows, dataset.splits["test"])
    print(f"clicks, {rows:,} rows\n  the Polars script  {theirs}, {_megabytes(files):.0f} MB")
    print(f"  shardmill          {ours}, {_megabytes(written):.0f} MB: {_times(theirs, ours)}")


def python(folder: Path, rows: int) -> None:
    """`shardmill.build` and `save` in a script without a `__main__` guard, against the command."""
    csv = clicks.generate(folder / "clicks.csv", rows)
    spec, arrow = clicks.spec(csv, rows), folder / "clicks.arrow"
    pyarrow.feather.write_feather(pyarrow.csv.read_csv(csv), arrow, "uncompressed")
    table = f"pyarrow.feather.read_table({str(arrow)!r}, memory_map=True)"
    calls = {"build": (repr(spec), spec), "save": (table, {"source": str(arrow)})}
    for name, (argument, same) in calls.items():
        (script := folder / f"{name}.py").write_text(
            f"import sys, pyarrow.feather, shardmill\nshardmill.{name}({argument}, sys.argv[1])\n"
        )
        command, called = _medians(
            lambda n: measure_build(same, folder / f"{name}-command{n}"),  # noqa: B023
            lambda n: measure([sys.executable, script, folder / f"{name}-called{n}"]),  # noqa: B023
        )
        both = (shardmill.open(folder / f"{name}-{side}0") for side in ("command", "called"))
        assert next(both).to_arrow().equals(next(both).to_arrow())
        ratio = called.seconds / command.seconds
        print(f"shardmill.{name}: {called}, {ratio:.2f} times the command's {command}")
    plain, drafted = _medians(
        lambda n: measure_build({"source": str(csv)}, folder / f"plain{n}"),
        lambda n: measure(
            [sys.executable, "-m", "shardmill", "init", csv, "-o", folder / f"{n}.yml"]
        ),
    )
    print(
        f"shardmill init: {drafted}, {drafted.seconds / plain.seconds:.2f} times a build's {plain}"
    )


def wide(folder: Path, rows: int) -> None:
    """The same cells as 40 columns and as 2,000, without transforms and with them."""
    narrow, copies = clicks.generate(folder / "narrow.csv", rows), 50
    header, *lines = narrow.read_text().splitlines()
    names = [f"{name}_{n}" for n in range(copies) for name in header.split(",")]
    joined = (",".join(lines[at : at + copies]) for at in range(0, rows - copies + 1, copies))
    (folder / "wide.csv").write_text("\n".join([",".join(names), *joined, ""]))
    spec = clicks.spec(narrow, rows)
    steps = {f"{name}_{n}": own for n in range(copies) for name, own in spec["transforms"].items()}
    widened = spec | {"source": str(folder / "wide.csv"), "transforms": steps, "label": "label_0"}
    cases: dict[str, dict[str, object]] = {"plain": {"transforms": {}}, "transformed": {}}
    for name, more in cases.items():
        few = measure_build(spec | more, folder / f"narrow-{name}")
        many = measure_build(widened | more, folder / f"wide-{name}")
        assert sum(shardmill.open(folder / f"wide-{name}").splits.values()) == rows // copies
        print(f"{name}: 40 columns {few}; 2,000 {many}: {many.seconds / few.seconds:.2f} times")


def _medians(*contenders: Callable[[int], Cost]) -> list[Cost]:
    """Each contender's median of three runs. They take turns, and get the turn's number."""
    turns = [[contender(n) for contender in contenders] for n in range(3)]
    return [sorted(own, key=lambda cost: cost.seconds)[1] for own in zip(*turns, strict=True)]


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
    run_cases(
        __doc__, {case.__name__: case for case in (guide, small, polars, python, wide, loop, tfds)}
    )
