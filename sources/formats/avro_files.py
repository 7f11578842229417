"""Avro container files, typed by their own schema."""

import contextlib
import io
import itertools
import json
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import fastavro
import numpy as np
import pyarrow as pa

from shardmill.records.files import storage
from shardmill.schemas.columns.arrow_tree import feature_names
from shardmill.schemas.dtypes import decimal_type
from shardmill.schemas.errors import ShardmillError, printable, quoted
from shardmill.schemas.faults import Fault
from shardmill.schemas.nests import BARE_NAME
from shardmill.sources.format import Piece, SourceFile, Workspace, whole
from shardmill.sources.formats.fastavro_internals import block_bytes
from shardmill.sources.parsed_rows import (
    AS_TEXT_OR_DROPPED,
    spelled,
    stand_in,
    with_feature_changed,
)
from shardmill.sources.spooling import Batches, SpooledFormat, Tables, regrouped

_PRIMITIVES = {
    "null": pa.null(), "boolean": pa.bool_(), "int": pa.int32(), "long": pa.int64(),
    "float": pa.float32(), "double": pa.float64(), "bytes": pa.large_binary(),
    "string": pa.large_string(), "enum": pa.large_string(), "fixed": pa.large_binary(),
}  # fmt: skip
_LOGICAL = {
    "date": pa.date32(), "time-millis": pa.time32("ms"), "time-micros": pa.time64("us"),
    **{
        f"{local}timestamp-{word}": pa.timestamp(unit, None if local else "UTC")
        for local in ("", "local-")
        for word, unit in (("millis", "ms"), ("micros", "us"), ("nanos", "ns"))
    },
}  # fmt: skip
_MOST_DIGITS = 76
_BAD_VALUE = (ValueError, ArithmeticError, IndexError, pa.ArrowException)


class Avro(SpooledFormat):
    """Avro container files. A piece is a range of bytes, and holds the blocks that start in it."""

    name = "avro"
    extensions = (".avro",)

    def recognises(self, start: bytes) -> bool:
        return start.startswith(b"Obj\x01")

    def column_names(self, file: SourceFile, scratch: str) -> list[str]:
        with _readable(file), storage.open_read(file.path) as source:
            type_ = _TypeConverter(file).of(fastavro.block_reader(source).writer_schema)
        return feature_names(pa.schema(type_ if pa.types.is_struct(type_) else {BARE_NAME: type_}))

    def open(self, file: SourceFile, workspace: Workspace) -> list[Piece]:
        with _readable(file), storage.open_read(file.path) as source:
            blocks = fastavro.block_reader(source)
            _TypeConverter(file).of(blocks.writer_schema)
            cuts = [source.tell()]
            for block in blocks:
                if block.offset - cuts[-1] >= workspace.piece_bytes // 2:
                    cuts.append(block.offset)
        cuts.append(storage.size(file.path))
        return [Piece(file, start, stop, stop - start) for start, stop in itertools.pairwise(cuts)]

    def decode(self, piece: Piece, workspace: Workspace) -> Batches:
        for is_clean, run in itertools.groupby(_blocks(piece), lambda block: not block[1]):
            if is_clean:
                tables = regrouped((found[0][0][0] for found in run), workspace.piece_bytes)
                yield from ((whole(table), []) for table in tables)
            else:
                yield from run


def _blocks(piece: Piece) -> Batches:
    """Yields the tables and faults of each Avro block that starts in the piece."""
    with _readable(piece.file), storage.open_read(piece.file.path) as source:
        blocks = fastavro.block_reader(source)
        types = _TypeConverter(piece.file)
        type_ = types.of(blocks.writer_schema)

        def table_of(rows: Iterable[Any]) -> pa.Table:
            rows = list(map(_uuids_as_text, rows) if types.has_uuids else rows)
            for name, change in types.stand_ins.items():
                rows = [with_feature_changed(row, name, change) for row in rows]
            array = pa.array(rows, type_)
            is_record = pa.types.is_struct(type_)
            return pa.Table.from_struct_array(array) if is_record else pa.table({BARE_NAME: array})

        source.seek(piece.start)
        for block in itertools.takewhile(lambda block: block.offset < piece.stop, blocks):
            try:
                found: tuple[Tables, list[Fault]] = whole(table_of(block)), []
            except _BAD_VALUE:
                found = _one_by_one(block, json.loads(blocks.metadata["avro.schema"]), table_of)
            yield found


def _one_by_one(
    block: Any, schema: Any, table_of: Callable[[Iterable[Any]], pa.Table]
) -> tuple[Tables, list[Fault]]:
    """Reads a block that has a bad value row by row, and returns its good rows and its faults.

    Each row is first read with the `_bare` schema, to find where it ends.
    """
    data = block_bytes(block)
    stream, rows, faults = io.BytesIO(data), {}, []
    typed, bare = fastavro.parse_schema(schema), fastavro.parse_schema(_bare(schema))
    for at in range(block.num_records):
        start = stream.tell()
        fastavro.schemaless_reader(stream, bare, handle_unicode_errors="ignore")
        try:
            row = fastavro.schemaless_reader(io.BytesIO(data[start : stream.tell()]), typed)
            table_of([row])
            rows[at] = row
        except _BAD_VALUE as error:
            faults.append(Fault(at, None, f"a value can't be read: {printable(str(error)[:200])}"))
    if stream.tell() != len(data):
        raise ValueError("a block's rows don't fill it")
    return [(table_of(rows.values()), np.array(list(rows)))] if rows else [], faults


def _bare(schema: Any) -> Any:
    """A schema with the same binary encoding but no logical types or enums, so no value fails."""
    if isinstance(schema, list):
        return list(map(_bare, schema))
    if not isinstance(schema, dict):
        return schema
    if schema.get("type") == "enum":
        return schema | {"type": "record", "fields": [{"name": "symbol", "type": "long"}]}
    inner = {
        key: _bare(schema[key]) for key in ("type", "fields", "items", "values") if key in schema
    }
    return {k: v for k, v in (schema | inner).items() if k not in ("logicalType", "default")}


class _UnsupportedType(Exception):
    """Raised for an Avro type that no tensor holds. The message describes the type."""


class _TypeConverter:
    """Converts an Avro schema to an Arrow type.

    A field that no tensor holds is allowed if it is dropped or declared as text. It then becomes a
    string, and `stand_ins` has the function that converts its values.
    """

    def __init__(self, file: SourceFile) -> None:
        self._file = file
        self._named: dict[str, Any] = {}
        self._open: set[str] = set()
        self.has_uuids = False
        self.stand_ins: dict[str, Callable[[Any], Any]] = {}

    def of(self, schema: Any) -> pa.DataType:
        try:
            return self._type(schema, "")
        except _UnsupportedType as what:
            raise self._file.error(f"each row {what}. Write records instead.") from None

    def _field(self, schema: Any, name: str) -> pa.DataType:
        try:
            return self._type(schema, f"{name}/")
        except _UnsupportedType as what:
            if (change := stand_in(name, self._file.needs)) is None:
                advice = AS_TEXT_OR_DROPPED.capitalize()
                raise self._file.error(f"the field {quoted(name)} {what}. {advice}.") from None
            self.stand_ins[name] = lambda value: spelled(change(value))
            return pa.large_string()

    def _type(self, schema: Any, prefix: str) -> pa.DataType:
        if isinstance(schema, list):
            return _union([self._type(branch, prefix) for branch in schema])
        if isinstance(schema, str):
            if (name := schema.rpartition(".")[2]) in self._open:
                raise _UnsupportedType("contains itself")
            return _PRIMITIVES.get(schema) or self._type(self._named[name], prefix)
        if name := schema.get("name", "").rpartition(".")[2]:
            self._named[name] = schema
            self._open.add(name)
        try:
            return self._complex(schema, prefix)
        finally:
            self._open.discard(name)

    def _complex(self, schema: dict[str, Any], prefix: str) -> pa.DataType:
        logical = schema.get("logicalType")
        self.has_uuids |= logical == "uuid"
        if logical == "decimal":
            if schema["precision"] > _MOST_DIGITS:
                raise _UnsupportedType(
                    f"has {schema['precision']} digits, and a decimal holds {_MOST_DIGITS}"
                )
            return decimal_type(schema["precision"], schema.get("scale", 0))
        if logical in _LOGICAL:
            return _LOGICAL[logical]
        if schema["type"] == "record":
            fields = [(field["name"], field["type"]) for field in schema["fields"]]
            return pa.struct([(name, self._field(own, prefix + name)) for name, own in fields])
        if schema["type"] == "array":
            return pa.large_list(self._type(schema["items"], prefix))
        if schema["type"] == "map":
            return pa.map_(pa.large_string(), self._type(schema["values"], f"{prefix}value/"))
        return self._type(schema["type"], prefix)


def _union(branches: list[pa.DataType]) -> pa.DataType:
    """The one Arrow type that holds all branches of an Avro union."""
    kinds = set(branches) - {pa.null()}
    if len(kinds) <= 1:
        return kinds.pop() if kinds else pa.null()
    if kinds == {pa.int32(), pa.int64()}:
        return pa.int64()
    if kinds <= {pa.int32(), pa.int64(), pa.float32(), pa.float64()}:
        return pa.float64()
    raise _UnsupportedType(
        f"is a union of {' and '.join(sorted(map(str, kinds)))}, which no one tensor holds"
    )


def _uuids_as_text(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _uuids_as_text(member) for key, member in value.items()}
    if isinstance(value, list):
        return [_uuids_as_text(member) for member in value]
    return str(value) if type(value).__name__ == "UUID" else value


@contextlib.contextmanager
def _readable(file: SourceFile) -> Iterator[None]:
    try:
        yield
    except ShardmillError:
        raise
    except Exception as error:  # fastavro passes on whatever its codecs and readers raise.
        raise file.error(
            f"this Avro file can't be read: {str(error) or type(error).__name__}."
        ) from None
