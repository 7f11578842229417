"""The commands that look at a stored dataset, or tidy its folder."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import click

from shardmill.cli.output import json_option, show, write_text
from shardmill.schemas.errors import ShardmillError, UsageError, printable


@click.command()
@click.argument("folder", metavar="DIR")
@json_option
def inspect(folder: str, as_json: bool) -> None:
    """Show a dataset's splits, counts, sizes, features and origin."""
    from shardmill.cli import display
    from shardmill.records.versions.opening import open_stored

    stored = open_stored(folder)
    show(as_json, display.facts(stored), lambda: display.inspection(stored))


@click.command()
@click.argument("folder", metavar="DIR")
@click.option("--split", help="The split, or a slice of it. [default: train, or else the first]")
@click.option(
    "-n",
    "count",
    type=click.IntRange(min=0),
    default=10,
    metavar="N",
    help="How many rows. [default: 10]",
)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object a line.")
def head(folder: str, split: str | None, count: int, as_json: bool) -> None:
    """Show a dataset's first rows."""
    from shardmill.cli import row_display
    from shardmill.reader.dataset import open as open_dataset

    dataset = open_dataset(folder)
    split = split or ("train" if "train" in dataset.splits else next(iter(dataset.splits)))
    for line in (row_display.json_lines if as_json else row_display.table)(dataset, split, count):
        click.echo(line)


@click.command()
@click.argument("folder", metavar="DIR")
@click.option(
    "--output", "-o", default="report.html", show_default=True, metavar="FILE", help="The page."
)
def report(folder: str, output: str) -> None:
    """Write a dataset's statistics, warnings and sample rows as one HTML page."""
    from shardmill.records.files import storage
    from shardmill.records.versions.opening import open_stored
    from shardmill.report.page import report_of

    path = storage.locate(output)
    if not path.lower().endswith((".html", ".htm")) and storage.is_file(path):
        raise UsageError(f"{storage.shown(path)} exists, and is not a page. Name a FILE.html.")
    click.echo(f"Wrote {write_text(path, report_of(open_stored(folder)))}.")


def _limit_option(name: str, what: str) -> Callable[..., Any]:
    return click.option(name, type=click.FloatRange(0, 1), metavar="SHARE", help=what)


@click.command()
@click.argument("folders", metavar="OLD NEW", nargs=-1, required=True)
@click.option(
    "--appended",
    is_flag=True,
    help="Take only the rows that NEW's append added. Without OLD, compare them with the rest.",
)
@click.option("--split", help="Compare only this split. [default: all rows]")
@click.option("--ignore", multiple=True, metavar="FEATURE", help="Never fail on this feature.")
@_limit_option("--max-distance", "How far a feature's values may move. [default: 0.1]")
@_limit_option("--max-missing-change", "How far the missing share may move. [default: 0.05]")
@_limit_option("--max-new-categories", "The share that new categories may have. [default: 0.01]")
@click.option(
    "--max-row-change",
    type=click.FloatRange(min=0),
    metavar="SHARE",
    help="How far the row count may move. [default: any]",
)
@json_option
def diff(
    folders: Sequence[str],
    appended: bool,
    split: str | None,
    ignore: Sequence[str],
    max_row_change: float | None,
    as_json: bool,
    **limits: float | None,
) -> int:
    """Compare two datasets or builds, and exit with 1 if features changed or values drifted."""
    if len(folders) != 2 and not (appended and len(folders) == 1):
        raise UsageError("Give two datasets, OLD and NEW, or one with --appended.")
    if any(share and math.isnan(share) for share in (*limits.values(), max_row_change)):
        raise UsageError("A limit is nan. Give a share, such as 0.1.")
    from shardmill.cli import display
    from shardmill.records.versions.opening import open_stored
    from shardmill.schemas.spec.expect import DriftLimits
    from shardmill.stats import diff as comparing

    *old, new = map(open_stored, folders)
    if appended and (partitioning := new.manifest.partitioning):  # Its values differ by nature.
        ignore = [*ignore, *comparing.names_for(new, partitioning.feature.name)]
    result = comparing.compare(
        *comparing.read_sides(old[0] if old else None, new, appended=appended),
        DriftLimits(**{name: share for name, share in limits.items() if share is not None}),
        split=split,
        ignore=ignore,
        max_row_change=max_row_change,
    )
    result |= {"old": old[0].directory if old else None, "new": new.directory}
    show(as_json, result, lambda: display.differences(result))
    return 0 if result["passed"] else 1


@click.command()
@click.argument("folder", metavar="DIR")
def verify(folder: str) -> None:
    """Check every file against the manifest, and name each damaged one."""
    from shardmill.records.versions.opening import open_stored
    from shardmill.records.versions.verify import verify as verify_files

    checked, problems = verify_files(open_stored(folder))
    for problem in problems:
        click.echo(printable(problem))
    if problems:
        raise ShardmillError(
            f"{len(problems):,} of {checked:,} files are damaged. "
            "Restore them from a good copy, or build again with --force."
        )
    click.echo(f"All {checked:,} files match the manifest.")


@click.command()
@click.argument("folder", metavar="DIR")
@click.option(
    "--older-than",
    default="24h",
    show_default=True,
    metavar="AGE",
    help="Spare what was in use more recently, for readers in mid-epoch: 0, 30m, 24h, 7d.",
)
def gc(folder: str, older_than: str) -> None:
    """Remove what killed runs and superseded builds left behind."""
    from shardmill.cli import display
    from shardmill.records.versions.gc import collect, parse_age

    click.echo(display.collected(collect(folder, parse_age(older_than))))


COMMANDS = (inspect, head, report, diff, verify, gc)
