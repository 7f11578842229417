"""The commands that make a dataset, or make or try a spec."""

import contextlib
import dataclasses
import json
import os
import shlex
import sys
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

import click

from shardmill.cli.output import json_option, show, standard_error, write_text
from shardmill.cli.shared_options import PassesOptionsOn, quiet_option, workers_option
from shardmill.graphs.lean_imports import BESIDE_BEAM, lean
from shardmill.schemas.errors import UsageError, quoted

if TYPE_CHECKING:
    from shardmill.schemas.spec.file import SpecFile

_output_option = click.option(
    "--output", "-o", required=True, metavar="DIR", help="The dataset's folder."
)
_variables_option = click.option(
    "--var", "variables", multiple=True, metavar="NAME=VALUE", help="Sets ${NAME} in the spec."
)


@click.command(cls=PassesOptionsOn)
@click.argument("source", metavar="SPEC_OR_DATA", nargs=-1, required=True)
@_output_option
@workers_option
@_variables_option
@click.option(
    "--force",
    is_flag=True,
    help="Build even if nothing has changed, or if that loses appended rows.",
)
@click.option("--append", is_flag=True, help="Add the input files that the dataset hasn't seen.")
@click.option(
    "--replace",
    is_flag=True,
    help="With --append, rebuild the partitions whose files have changed.",
)
@click.option(
    "--rebuild", metavar="EXPRESSION", help="With --append, rebuild these partitions in any case."
)
@click.option(
    "--keep", metavar="EXPRESSION", help="With --append, keep these partitions' stored rows."
)
@click.option(
    "--expect", metavar="JSON", help='Keys for the spec\'s `expect` that it lacks: {"drift": true}.'
)
@json_option
@quiet_option
@click.pass_context
def build(
    context: click.Context,
    source: Sequence[str],
    output: str,
    workers: int | None,
    variables: Sequence[str],
    force: bool,
    append: bool,
    replace: bool,
    rebuild: str | None,
    keep: str | None,
    expect: str | None,
    as_json: bool,
    quiet: bool,
) -> None:
    """Build a dataset from a YAML spec, or straight from data files.

    Beam's own options, such as --runner, pass through.
    """
    started = time.monotonic()
    with lean():
        from shardmill.beam_pipelines.api import build_if_changed
        from shardmill.building.incremental.append_options import AppendOptions
        from shardmill.building.incremental.previous_build import Mode
        from shardmill.building.inputs.request import read_spec
        from shardmill.cli import display, progress
        from shardmill.records.versions.partitions import with_shards

    with _stdout_to_stderr():
        stored, built = build_if_changed(
            _with_expect(read_spec(source, _by_name(variables)), expect),
            output,
            Mode.APPEND if append else Mode.REPLACE,
            workers=workers,
            beam_args=context.meta["beam_args"],
            force=force,
            appending=AppendOptions.of(replace, rebuild, keep),
            reporter=progress.reporter_for(standard_error(), quiet=quiet),
        )
    stored, seconds = with_shards(stored), time.monotonic() - started
    result = display.facts(stored) | {"built": built, "seconds": round(seconds, 2)}
    show(as_json, result, lambda: display.build_summary(stored, seconds if built else None))


@click.command()
@click.argument("source", metavar="SPEC_OR_DATA", nargs=-1, required=True)
@click.option(
    "-n",
    "count",
    type=click.IntRange(min=1),
    default=1000,
    metavar="N",
    help="Rows to take from each of the source's splits. [default: 1000]",
)
@_variables_option
@json_option
def preview(source: Sequence[str], count: int, variables: Sequence[str], as_json: bool) -> None:
    """Run a spec on its first rows, and show them before and after. Nothing is written."""
    with lean():
        from shardmill.building.inputs.request import read_spec

    spec_file = read_spec(source, _by_name(variables))
    with lean(BESIDE_BEAM):
        from shardmill.beam_pipelines.preview import preview as run_on_sample
        from shardmill.cli import preview_display, progress

    reporter = progress.reporter_for(standard_error(), quiet=True)
    with _stdout_to_stderr():
        found = run_on_sample(spec_file, count, reporter)
    show(
        as_json,
        preview_display.facts(found) if as_json else {},
        lambda: preview_display.text(found),
    )


def _stdout_to_stderr() -> contextlib.AbstractContextManager[object]:
    """Sends what a user's code prints to standard error, so that it can't break `--json`."""
    return contextlib.redirect_stdout(sys.stderr)


def _with_expect(spec_file: "SpecFile", text: str | None) -> "SpecFile":
    """Adds the keys in the JSON `text` of `--expect` that the spec's own `expect` lacks."""
    if text is None:
        return spec_file
    try:
        more = {**json.loads(text)}
    except (ValueError, TypeError):
        raise UsageError(
            f"--expect {quoted(text)} is no JSON object. Write one such as '{{\"drift\": true}}'."
        ) from None
    from shardmill.schemas.spec.expect import Expect

    own = spec_file.data.get("expect") or {}
    added = spec_file.with_data(spec_file.data | {"expect": more | own})
    if "max_loss" not in more or "max_loss" in own:
        return added
    # A later `delete` or append goes by the stored limit, and this one is for one run.
    stored_as = added.stored_as | {("expect", "max_loss"): Expect().max_loss}
    return dataclasses.replace(added, stored_as=stored_as)


def _by_name(variables: Sequence[str]) -> dict[str, str]:
    if bad := [variable for variable in variables if "=" not in variable]:
        raise UsageError(f"--var {quoted(bad[0])} has no value. Write `--var NAME=VALUE`.")
    return dict(variable.split("=", 1) for variable in variables)


@click.command()
@click.argument("files", nargs=-1, required=True)
@_output_option
@click.option("--schema", metavar="FILE", help="A schema.pbtxt that describes the records.")
@workers_option
@json_option
@quiet_option
def adopt(
    files: Sequence[str],
    output: str,
    schema: str | None,
    workers: int | None,
    as_json: bool,
    quiet: bool,
) -> None:
    """Type and count existing TFRecord files where they lie, so that they can be loaded.

    FILES are files, folders or patterns, each perhaps as SPLIT=FILES. Folders named Split-<name>
    are splits too.
    """
    started = time.monotonic()
    from shardmill.beam_pipelines.adopt import adopt as adopt_files
    from shardmill.cli import display, progress

    reporter = progress.reporter_for(standard_error(), quiet=quiet)
    stored = adopt_files(files, output, schema, workers, reporter)
    show(
        as_json,
        display.facts(stored),
        lambda: display.build_summary(stored, time.monotonic() - started),
    )


@click.command()
@click.argument("data", nargs=-1, required=True)
@click.option(
    "--output", "-o", metavar="FILE", help="Where to write it. [default: standard output]"
)
@click.option("--force", is_flag=True, help="Replace FILE if it exists.")
@workers_option
@quiet_option
def init(
    data: Sequence[str], output: str | None, force: bool, workers: int | None, quiet: bool
) -> None:
    """Write a commented spec for DATA, with its types pinned and transforms suggested."""
    from shardmill.cli import progress
    from shardmill.records.files import storage

    path = storage.locate(output or "spec.yaml")
    if not path.lower().endswith((".yaml", ".yml")):
        raise UsageError(f"--output {quoted(output)}: a spec's name must end in .yaml or .yml.")
    if output and storage.exists(path) and not force:
        raise UsageError(f"{storage.shown(path)} exists. Choose another name, or pass --force.")
    from shardmill.beam_pipelines.init import draft_spec

    reporter = progress.reporter_for(standard_error(), quiet=quiet)
    text = draft_spec(data, os.path.dirname(path), workers, reporter)
    if output:
        shown = write_text(path, text)
        text = f"Wrote {shown}. Build it with: shardmill build {shlex.quote(shown)} --output out\n"
    click.echo(text, nl=False)


@click.command()
def schema() -> None:
    """Print the JSON Schema of a spec, for editors."""
    from shardmill.cli.spec_schema import spec_schema

    click.echo(json.dumps(spec_schema(), indent=1))


COMMANDS = (build, preview, adopt, init, schema)
