"""Connects to a database through its ADBC driver, and streams queries' results as Arrow.

A value that can't be given exactly raises ValueError.
"""

import contextlib
import hashlib
import importlib
import os
import re
from collections.abc import Generator, Iterator, Sequence
from typing import Any
from urllib.parse import quote

import pyarrow as pa

from shardmill.schemas.errors import UsageError, quoted
from shardmill.schemas.extras import import_optional
from shardmill.sources.tables import postgres

SQLITE = "sqlite:///"
Batches = Generator[pa.RecordBatch]
# A value of each of SQLite's types.
_SAMPLES = {"integer": "0", "real": "0.0", "text": "''", "blob": "x''"}
_EXACT_IN_FLOAT64 = 1 << 53
# Digits after a leading zero are a code.
_NUMBER = re.compile(r"[-+]?((0|[1-9]\d*)(\.\d*)?|\.\d+)(e[-+]?\d+)?", re.IGNORECASE)


class Database:
    """A connection with one open transaction."""

    def __init__(self, connection: Any) -> None:
        self._connection = connection

    def batches(self, sql: str, parameters: Sequence[Any]) -> Batches:
        """Runs a query, and yields its result as record batches."""
        with self._connection.cursor() as cursor:
            cursor.execute(sql, tuple(parameters) or None)
            yield from cursor.fetch_record_batch()

    def decimals(self) -> dict[str, tuple[int, int]]:
        """The precision and scale of each decimal column that the last result gave as text."""
        return {}

    def _table(self, sql: str, parameters: Sequence[Any] = ()) -> pa.Table:
        with self._connection.cursor() as cursor:
            cursor.execute(sql, tuple(parameters) or None)
            return cursor.fetch_arrow_table()


class _Sqlite(Database):
    """An SQLite database, in which each value has its own type.

    The driver types a column by its first rows, and converts or refuses later values. So a first
    query finds each column's types, and the second begins with a made-up row that shows them to the
    driver.
    """

    def batches(self, sql: str, parameters: Sequence[Any]) -> Batches:
        rows = f"(select * from ({sql}\n) limit -1)"
        names = self._table(f"select * from {rows} limit 0", parameters).column_names
        for name, _, number in (name.rpartition(":") for name in names):
            if number.isdigit() and name in names:  # SQLite renames a second `x` to `x:1`.
                raise ValueError(f"two columns are named {quoted(name)}. Rename one with `as`")
        columns = ['"{}"'.format(name.replace('"', '""')) for name in names]
        self._check_parameters(rows, columns, parameters)
        limit = _EXACT_IN_FLOAT64
        kinds = (
            f"coalesce(group_concat(distinct typeof({own}) || iif(typeof({own}) = 'integer' and "
            f"{own} not between -{limit} and {limit}, ',long', '')), '')"
            for own in columns
        )
        found = self._table(f"select {', '.join(kinds)} from {rows}", parameters).columns
        samples = (
            f"{_sample_literal(name, set(kind[0].as_py().split(',')))} as {own}"
            for name, own, kind in zip(names, columns, found, strict=True)
        )
        led = super().batches(
            f"select {', '.join(samples)} union all select * from {rows}", parameters
        )
        with contextlib.closing(led):
            for number, batch in enumerate(led):
                # A column with no value has no type, and mustn't pass for one of numbers.
                arrays = [
                    pa.nulls(len(batch)) if kind[0].as_py() == "null" else own
                    for own, kind in zip(batch.columns, found, strict=True)
                ]
                yield pa.record_batch(arrays, names).slice(0 if number else 1)

    def _check_parameters(self, rows: str, columns: list[str], parameters: Sequence[Any]) -> None:
        """Raises if the rows depend on whether a parameter such as "50" is text or a number.

        A variable is always text. SQLite converts that to compare it with a numeric column, but
        takes it to be greater than any number that an expression gives.
        """
        texts = {at: text.strip() for at, text in enumerate(parameters) if isinstance(text, str)}
        numbers = {
            at: int(text) if text.lstrip("+-").isdigit() and len(text) < 19 else float(text)
            for at, text in texts.items()
            if _NUMBER.fullmatch(text)
        }
        casts = re.findall(r"cast\s*\(\s*\?\d*\s+as\b", rows, re.IGNORECASE)
        if not numbers or 0 < len(casts) == rows.count("?"):
            return
        # `hex` gives a number and its text alike, so a parameter may be selected as a column.
        spelled = f"select {', '.join(f'hex({own})' for own in columns)} from {rows}"
        as_text = self._digest(spelled, parameters)
        for some in dict.fromkeys([*((at,) for at in numbers), tuple(numbers)]):
            trial = [numbers[at] if at in some else own for at, own in enumerate(parameters)]
            if self._digest(spelled, trial) != as_text:
                raise ValueError(
                    f"the parameter {quoted(parameters[some[0]])} is text, and as a number it "
                    "would give other rows. Say which it is in the query, with "
                    "`cast(? as numeric)` or `cast(? as text)`"
                )

    def _digest(self, sql: str, parameters: Sequence[Any]) -> bytes:
        digest = hashlib.sha256()
        for batch in super().batches(sql, parameters):
            digest.update(batch.serialize())
        return digest.digest()


def _sample_literal(name: str, kinds: set[str]) -> str:
    """An SQL literal of the type that holds a column whose values have these SQLite types."""
    kinds -= {"null", ""}
    if kinds == {"integer", "real"} or not kinds:
        return _SAMPLES["real"]
    if len(types := sorted(kinds - {"long"})) > 1:
        raise ValueError(
            f"the column {quoted(name)} has values of the types {' and '.join(types)}, which no "
            "dtype holds exactly. Cast it in the query, as in `cast(x as text)`, or make its "
            "blanks missing with `nullif(x, '')`"
        )
    return _SAMPLES[types[0]]


class _Postgres(Database):
    """A PostgreSQL database.

    The rows come through a server-side cursor, since the driver would hold the whole result of a
    query with parameters in memory.
    """

    def __init__(self, connection: Any) -> None:
        super().__init__(connection)
        self._converter, self._cursors = postgres.ResultConverter(), 0
        self._table("set transaction isolation level repeatable read, read only")
        self._table("set local cursor_tuple_fraction = 1")
        # Otherwise a scan joins any running scan midway, and the rows' order differs by chance.
        self._table("set local synchronize_seqscans = off")

    def batches(self, sql: str, parameters: Sequence[Any]) -> Batches:
        self._converter, self._cursors = postgres.ResultConverter(), self._cursors + 1
        self._table(f"declare rows_{self._cursors} no scroll cursor for {sql}", parameters)
        count = 1
        while len(table := self._table(f"fetch {count} from rows_{self._cursors}")):
            yield from self._converter.typed(table).to_batches()
            count = postgres.next_count(count, table)

    def decimals(self) -> dict[str, tuple[int, int]]:
        return self._converter.decimals()

    def _table(self, sql: str, parameters: Sequence[Any] = ()) -> pa.Table:
        with self._connection.cursor() as cursor:
            cursor.adbc_statement.set_options(**{"adbc.postgresql.use_copy": "false"})
            cursor.execute(sql, tuple(parameters) or None)
            return cursor.fetch_arrow_table()


def _other_driver(scheme: str) -> Any:
    """The ADBC driver of this name, if it is installed and takes a URL. DuckDB's takes a path."""
    if scheme != "duckdb":
        with contextlib.suppress(ImportError):
            return importlib.import_module(f"adbc_driver_{scheme}.dbapi")
    raise UsageError(
        f"A connection to {scheme}:// isn't supported; sqlite:// and postgresql:// are. Export the "
        "query's rows to Parquet, or give them to `shardmill.build` as `data=`."
    )


@contextlib.contextmanager
def connected(text: str) -> Iterator[Database]:
    """Opens the database at a URL, in a transaction that is never committed."""
    scheme = match[1].lower() if (match := re.match(r"(\w+)(\+\w+)?://", text)) else ""
    kind, place = Database, text
    if text.startswith(SQLITE):
        if not os.path.isfile(path := text.removeprefix(SQLITE)):
            raise ValueError("there is no such file. Its path is relative to the spec's file")
        module = import_optional("adbc_driver_sqlite.dbapi", "sqlite", "A query on SQLite")
        kind, place = _Sqlite, f"file:{quote(path)}?mode=ro"
    elif scheme in ("postgres", "postgresql"):
        module = import_optional(
            "adbc_driver_postgresql.dbapi", "postgresql", "A query on PostgreSQL"
        )
        kind, place = _Postgres, f"postgresql://{text.partition('://')[2]}"
    elif scheme in ("", "sqlite"):
        raise ValueError(
            'a `connection` is a URL, such as "sqlite:///shop.db" or "postgresql://user@host/shop"'
        )
    else:
        module = _other_driver(scheme)
    with module.connect(place) as connection:
        yield kind(connection)
