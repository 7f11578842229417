"""A query's result. The process that starts the build streams it into scratch files."""

import contextlib
import errno
import hashlib
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Annotated, Any

import pyarrow as pa
from pydantic import BeforeValidator

from shardmill.records.files import storage
from shardmill.schemas.errors import UsageError, printable
from shardmill.schemas.spec.connections import Connection, harmless_part
from shardmill.schemas.spec.model import FormatOptions, Scalar, Section, as_list
from shardmill.sources.format import Chunk, Piece, SourceFile, Workspace
from shardmill.sources.memory.in_memory import InMemory, spool_data
from shardmill.sources.tables.databases import SQLITE, Database, connected
from shardmill.sources.tables.postgres import with_decimals
from shardmill.user_code.references import CodeFinder

_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class QueryOptions(Section):
    sql: str | None = None
    parameters: Annotated[list[Scalar | None], BeforeValidator(as_list)] | None = None
    connection: str | None = None


class Query(InMemory):
    name = "sql"
    options = QueryOptions
    has_header = True
    first_row = 1
    is_live = True

    def is_implied(self, options: FormatOptions) -> bool:
        return "sql" in options.given

    def resolve(self, options: FormatOptions, finder: CodeFinder, where: str) -> Any:
        if not self.is_implied(options):
            return None
        own = options.own(QueryOptions)
        if not own.sql or not own.connection:
            raise UsageError(
                f"{where.replace('.format`', '`')}: give the query in `sql`, and the database in "
                '`connection`, as in "sqlite:///shop.db" or "postgresql://user@host/shop".'
            )
        if own.connection.startswith(SQLITE):
            path = storage.locate(own.connection.removeprefix(SQLITE), finder.spec_file.folder)
            return Connection(SQLITE + path, finder.spec_file.hidden)
        return Connection(own.connection, finder.spec_file.hidden)

    def divide(self, file: SourceFile, split: str | None) -> list[SourceFile]:
        """Names the query by a hash of its text, its database and its parameters.

        It gets no version, since nothing tells whether a query's result has changed.
        """
        own, connection = file.options.own(QueryOptions), file.resolved[self.name]
        place = harmless_part(connection.text)
        values = [str(value) for value in own.parameters or ()]  # A variable gives them as text.
        # A file goes by its path in the spec, so that the two can move together.
        database = own.connection if place.startswith(SQLITE) else connection.identity
        text = [database, _statement(own).split()]
        detail = {"name": f"query {_hash([values, split])} {_hash(text)}", "version": None}
        shown = storage.shown(place.removeprefix(SQLITE)) if place.startswith(SQLITE) else place
        name = f"the query{f' for {split}' if split else ''} on {printable(shown)}"
        return [replace(file, split=split or file.split, name=name, detail=detail)]

    def take_snapshot(
        self, tables: Sequence[SourceFile], workspace: Workspace, rows: int | None
    ) -> list[list[SourceFile]]:
        """Runs the queries and spools their rows. Those on one connection share a transaction."""
        found, databases = [], dict[str, Database]()
        with contextlib.ExitStack() as held:
            for file in tables:
                own, connection = file.options.own(QueryOptions), file.resolved[self.name].text
                with _explained(file):
                    if connection not in databases:
                        databases[connection] = held.enter_context(connected(connection))
                    database = databases[connection]
                    batches = database.batches(_statement(own), own.parameters or [])
                    with contextlib.closing(batches):
                        limit = rows if file.detail.get("is_source") else None
                        spooled = spool_data(
                            _first(batches, limit), file, workspace, lambda _: None
                        )
                detail = spooled.detail | {"decimals": database.decimals()}
                found.append([replace(spooled, detail=detail, resolved={})])
        return found

    def open(self, file: SourceFile, workspace: Workspace) -> list[Piece]:
        bare = replace(file, detail={key: file.detail[key] for key in ("structure", "decimals")})
        return [replace(piece, file=bare) for piece in super().open(file, workspace)]

    def read(self, piece: Piece) -> Chunk:
        chunk = super().read(piece)
        decimals = piece.file.detail["decimals"]
        return replace(
            chunk, tables=[(with_decimals(t, decimals), rows) for t, rows in chunk.tables]
        )


def _statement(options: QueryOptions) -> str:
    """The query without its final semicolon, so that it can stand inside another statement."""
    return re.sub(r";\s*(--[^\n']*\s*)*$", "", str(options.sql).strip())


def _hash(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:12]


def _first(batches: Iterator[pa.RecordBatch], rows: int | None) -> Iterator[pa.RecordBatch]:
    for batch in batches:
        yield batch
        if rows is not None and (rows := rows - len(batch)) <= 0:
            return


@contextlib.contextmanager
def _explained(file: SourceFile) -> Iterator[None]:
    """Turns a database's error into one that names the query and shows no password."""
    try:
        yield
    except Exception as error:
        is_drivers = type(error).__module__.startswith(("adbc", "pyarrow"))
        is_scratch = getattr(error, "errno", None) in _DISK_ERRORS
        if is_scratch or not (is_drivers or type(error) in (OSError, ValueError)):
            raise
        message = file.resolved[Query.name].scrubbed(str(error))
        reason = printable(" ".join(message.split()).rstrip("."))
        if type(error) is not ValueError:  # A ValueError is our own, and has its advice.
            reason += ".\nCheck the query, its `parameters` and the `connection`"
        raise file.error(f"{reason}.") from None
