"""A user's own format: a function that gets an open file, and yields tables or rows."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from pydantic import Field

from shardmill.records.files import storage
from shardmill.records.files.sharing import Shared
from shardmill.records.files.store import StoreError
from shardmill.schemas import nests
from shardmill.schemas.errors import ShardmillError, UsageError
from shardmill.schemas.spec.model import FormatOptions, Section
from shardmill.sources.format import Piece, SourceFile, Workspace
from shardmill.sources.memory.in_memory import batches_of
from shardmill.sources.spooling import SpooledFormat, spool
from shardmill.user_code.code import UserCode
from shardmill.user_code.references import CodeFinder, is_reference

_GIVES = "It must yield Arrow tables, DataFrames or rows."


class FunctionOptions(Section):
    options: dict[str, Any] = Field(default_factory=dict)


class _FunctionError(Exception):
    """Wraps an error of the user's function, to tell it from errors in converting its rows."""


class UserFunction(SpooledFormat):
    """Files that a user's function reads. One worker reads a whole file, and spools its rows."""

    name = "a function's"
    options = FunctionOptions
    is_public = False
    has_header = False
    opens_itself = True
    runs_user_code = True

    def is_implied(self, options: FormatOptions) -> bool:
        return is_reference(options.format)

    def resolve(self, options: FormatOptions, finder: CodeFinder, where: str) -> Any:
        if not self.is_implied(options):
            return None
        code = finder.shared(options.format, where, "format function")
        return code, Shared(options.own(FunctionOptions).options)

    def open(self, file: SourceFile, workspace: Workspace) -> list[Piece]:
        return [Piece(file, 0, 0, 0)]

    def scan(self, piece: Piece, workspace: Workspace) -> Iterator[Piece]:
        file = piece.file
        code, options = (shared.value for shared in file.resolved[self.name])
        function = code.load_callable()
        with storage.open_read(file.path) as opened, code.importable(), _blaming(code, file):
            structure, batches = batches_of(_call(function, opened, options), workspace.piece_bytes)
            file = replace(file, detail={"structure": nests.to_json(structure)}, resolved={})
            for number, (tables, faults) in enumerate(batches):
                yield spool(Piece(file, 0, 0, 0, number), tables, faults, workspace.scratch)


def _call(function: Any, opened: Any, options: dict[str, Any]) -> Any:
    """Calls the user's function. Its errors, now or during iteration, become `_FunctionError`."""
    with _wrapping_errors():
        result = function(opened, **options)
    if result is None or isinstance(result, str | bytes):
        raise UsageError(f"it returned {type(result).__name__}")
    return _guarded(result) if isinstance(result, Iterator) else result


def _guarded(items: Iterator[Any]) -> Iterator[Any]:
    with _wrapping_errors():
        yield from items


@contextlib.contextmanager
def _wrapping_errors() -> Iterator[None]:
    try:
        yield
    except StoreError:
        raise
    except (Exception, SystemExit) as error:
        raise _FunctionError(error) from None


@contextlib.contextmanager
def _blaming(code: UserCode, file: SourceFile) -> Iterator[None]:
    """Turns an error of the user's function, or of its result, into one that names the file."""
    try:
        yield
    except StoreError:
        raise
    except _FunctionError as raised:
        raise file.error(
            f"{code.blame(raised.args[0])}\nMend the function or its `options`, or leave the "
            "file out."
        ) from None
    except (ShardmillError, TypeError, ValueError) as error:
        reason = str(error).replace("`data`", "its result").rstrip(".")
        raise file.error(
            f"what the format function gave can't be stored: {reason}. {_GIVES}"
        ) from None
