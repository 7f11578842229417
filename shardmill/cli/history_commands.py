"""The commands for a dataset over time: its log, its tags, rollbacks and deletions."""

import shlex
from typing import TYPE_CHECKING, Any

import click

from shardmill.cli.output import json_option, show, standard_error
from shardmill.cli.shared_options import PassesOptionsOn, quiet_option, workers_option
from shardmill.graphs.lean_imports import BESIDE_BEAM, lean
from shardmill.schemas.errors import UsageError, listed, printable, quoted

if TYPE_CHECKING:
    from shardmill.beam_pipelines.delete import Deleted


@click.command()
@click.argument("folder", metavar="DIR")
@json_option
def log(folder: str, as_json: bool) -> None:
    """List the builds that can be opened, newest first."""
    from shardmill.cli import display
    from shardmill.records.versions import history

    entries = history.log(folder)
    facts = [
        {
            "build": m.build,
            "created": m.created,
            "action": m.action,
            "splits": m.counts,
            "tags": tags,
        }
        for m, tags in ((entry.manifest, entry.tags) for entry in entries)
    ]
    rows = [["build", "action", "rows", "tags", ""]]
    for entry in entries:
        manifest, restored = entry.manifest, entry.manifest.origin.get("restored")
        count, tags = f"{sum(manifest.counts.values()):,}", ", ".join(entry.tags)
        rows.append(
            [manifest.build, manifest.action, count, tags, f"to {restored}" * bool(restored)]
        )
    show(as_json, facts, lambda: "\n".join(display.aligned(rows, right={2})))


@click.command()
@click.argument("folder", metavar="DIR")
@click.argument("name")
@click.option("--build", metavar="ID", help="The build to name. [default: the current one]")
@click.option("--remove", is_flag=True, help="Take the name away, so that gc may remove the build.")
def tag(folder: str, name: str, build: str | None, remove: bool) -> None:
    """Give a build a name by which it can be opened. gc keeps it whole."""
    from shardmill.records.versions import history, opening, tags

    if remove and build:
        raise UsageError(
            "--remove takes a name away from whichever build has it. Leave out --build."
        )
    if remove:
        had = tags.remove(opening.open_current(folder).root, name)
        click.echo(f"Removed the tag {quoted(name)} from {had.build}.")
        return
    stored = history.published_build(folder, build)
    before = tags.write(stored, name)
    moved = (
        f", and no longer {before.build}"
        if before and before.build != stored.manifest.build
        else ""
    )
    click.echo(f"{quoted(name)} now names {stored.manifest.build}{moved}.")


@click.command()
@click.argument("folder", metavar="DIR")
@click.option("--to", "version", metavar="ID_OR_TAG", help="The build. [default: the previous one]")
@json_option
def rollback(folder: str, version: str | None, as_json: bool) -> None:
    """Publish an earlier state of the dataset again, as a new build."""
    from shardmill.cli import display
    from shardmill.records.versions import history
    from shardmill.records.versions.partitions import with_shards

    stored, revives = history.roll_back(folder, version)
    stored, restored = with_shards(stored), stored.manifest.origin["restored"]
    if revives:
        click.echo("Warning: this undoes a `delete`, so its rows may be back.", err=True)
    title = f"Rolled back to {restored}, as the build {stored.manifest.build}."
    show(as_json, display.facts(stored), lambda: "\n".join([title, *display.splits(stored)]))


@click.command(cls=PassesOptionsOn)
@click.argument("folder", metavar="DIR")
@click.option("--where", metavar="EXPRESSION", help="Delete the rows for which this is true.")
@click.option(
    "--keys", metavar="FILE", help="Delete the rows that a CSV or Parquet table of features lists."
)
@click.option("--stored", is_flag=True, help="Compare the stored values, and not the raw ones.")
@click.option(
    "--max-loss",
    type=click.FloatRange(0, 1),
    metavar="SHARE",
    help="Fail if a greater share of the rows match. [default: the spec's, or 0.5]",
)
@workers_option
@json_option
@quiet_option
@click.pass_context
def delete(
    context: click.Context,
    folder: str,
    where: str | None,
    keys: str | None,
    stored: bool,
    max_loss: float | None,
    workers: int | None,
    as_json: bool,
    quiet: bool,
) -> None:
    """Remove rows, and publish the rest as a new build.

    Beam's own options, such as --runner, pass through.
    """
    beam_args = context.meta["beam_args"]
    with lean(() if beam_args else BESIDE_BEAM):
        from shardmill.beam_pipelines.delete import delete as delete_rows
        from shardmill.cli import display, progress

    reporter = progress.reporter_for(standard_error(), quiet=quiet)
    done = delete_rows(
        folder,
        where,
        keys,
        compares_stored=stored,
        max_loss=max_loss,
        workers=workers,
        beam_args=beam_args,
        reporter=reporter,
    )
    holders = _holders(done)
    result = {"built": done.is_published, "deleted": done.rows}
    show(
        as_json,
        display.facts(done.stored) | result | {"still_held_by": holders},
        lambda: "\n".join(map(printable, _lines(done, holders, folder))),
    )


def _holders(done: "Deleted") -> dict[str, Any]:
    """What may still hold the deleted rows' data, as `--json` prints it."""
    manifest = done.stored.manifest
    vocabularies = list(manifest.vocabularies)
    return {
        "tags": done.tags,
        "vocabularies": vocabularies,
        "sources": manifest.origin.get("sources", []),
    } | ({"history": True} if manifest.events else {})


def _lines(done: "Deleted", holders: dict[str, Any], folder: str) -> list[str]:
    from shardmill.cli import display

    title = f"Deleted {done.rows:,} row(s) from {done.shards:,} shard(s)."
    if not done.rows:
        rest = (
            "The rejected rows have been left out."
            if done.is_published
            else "Nothing was published."
        )
        title = f"No row matches. {rest}"
    gc = f"shardmill gc {shlex.quote(folder)} --older-than 0"
    places = [f"earlier builds and their rejected rows, until you run: {gc}"]
    if holders["tags"]:
        places.append(
            f"the builds tagged {listed(holders['tags'])}, which gc keeps until you remove the tags"
        )
    if holders["vocabularies"]:
        names = listed(holders["vocabularies"], 5)
        places.append(f"the vocabularies of {names}, which keep their tokens until you build anew")
    if "history" in holders:
        places.append(
            "later rows' `history`, and the events kept for appends, until you build anew"
        )
    places.append("the source, from which a new build or --replace would bring them back")
    return [
        title,
        *display.splits(done.stored),
        "These may still hold such rows:",
        *(f"  {p}" for p in places),
    ]


COMMANDS = (log, tag, rollback, delete)
