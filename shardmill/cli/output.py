"""Where the commands' results and messages go."""

import functools
import json
from collections.abc import Callable
from typing import Any, TextIO

import click

from shardmill.beam_pipelines.runners.streams import forgiving_copy
from shardmill.schemas.errors import ShardmillError, printable

json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")


def show(as_json: bool, result: Any, text: Callable[[], str]) -> None:
    click.echo(json.dumps(result) if as_json else text())


def write_text(path: str, text: str) -> str:
    """Writes a file, and returns its path as messages give it."""
    from shardmill.records.files import storage

    try:
        storage.write(path, text.encode(errors="backslashreplace"))
    except OSError as error:
        problem = error.strerror or error
        raise ShardmillError(f"{storage.shown(path)} can't be written: {problem}.") from None
    return printable(storage.shown(path))


@functools.cache
def standard_error() -> TextIO:
    """A stream to standard error that never fails, and works while TensorFlow is muted."""
    return forgiving_copy(2)
