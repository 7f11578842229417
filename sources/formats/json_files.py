"""JSON Lines, JSON arrays, and files that each hold one object."""

import functools
import json
import math
import re
from dataclasses import replace
from typing import Annotated, Any, ClassVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json
from pydantic import Field

from shardmill.records.files import storage
from shardmill.schemas.columns.arrow_tree import MAX_COLUMNS, MAX_DEPTH
from shardmill.schemas.columns.python_rows import MAX_CELLS
from shardmill.schemas.errors import DataError, quoted
from shardmill.schemas.spec.sections import Name
from shardmill.sources import unpacking
from shardmill.sources.format import (
    Chunk,
    Piece,
    Place,
    SourceFile,
    Workspace,
    whole,
)
from shardmill.sources.parsed_rows import parsed_rows
from shardmill.sources.text import text_lines
from shardmill.sources.text.json_items import reason_of, spool_as_json_lines
from shardmill.sources.text.options import TextOptions

_KEY = re.compile(rb'"([^"]*)"\s*:')
_SAMPLE_BYTES = 1 << 16


class JsonOptions(TextOptions):
    records: Annotated[Name, Field(min_length=1)] | None = None


class JsonLines(text_lines.LineFormat):
    name = "jsonl"
    extensions: ClassVar[tuple[str, ...]] = (".jsonl", ".ndjson", ".jsonlines", ".jl")
    options = JsonOptions
    has_header = False
    traits = frozenset({"written_numbers"})

    def open(self, file: SourceFile, workspace: Workspace) -> list[Piece]:
        file, start = text_lines.spool_as_utf8(file, workspace)
        records = file.options.own(JsonOptions).records
        if records or _spans_lines(storage.read_range(file.path, start, 1 << 16), file):
            file, start = spool_as_json_lines(file, start, workspace, records), 0
        return text_lines.ranges(file, start, 1, workspace)

    def read(self, piece: Piece) -> Chunk:
        content = text_lines.read_text(piece)
        lines = content.splitlines()
        numbers = [at for at, line in enumerate(lines) if line and not line.isspace()]
        unit = "item" if piece.file.detail.get("items") else "line"

        def locate(row: int) -> Place:
            raw = lines[numbers[row]].decode(errors="backslashreplace")
            return Place(unit, piece.line + numbers[row], raw)

        def all_numbers() -> np.ndarray:
            return piece.line + np.array(numbers, np.int64)

        filled = [lines[at] for at in numbers]
        if (table := _parse_quickly(content, filled)) is not None:
            return Chunk(len(filled), whole(table), locate, numbers=all_numbers)
        try:
            tables, faults = parsed_rows(filled, parse_object, "fix the JSON", piece.file.needs)
        except DataError as error:
            raise piece.file.error(str(error), piece.line) from None
        # A COCO file that mixes polygons and masks is one faulty row. It leaves no evidence, so
        # `inference.misread_rows`, which recognises all other COCO files, never sees it.
        if len(filled) == 1 and faults and faults[0].column == "annotations/segmentation":
            faults = [replace(faults[0], fix="set `format: coco` for a row for each image")]
        return Chunk(len(filled), tables, locate, faults, numbers=all_numbers)


class Json(JsonLines):
    name = "json"
    extensions = (".json",)


def _parse_quickly(content: bytes, lines: list[bytes]) -> pa.Table | None:
    """Parses the lines with Arrow, or returns None if Arrow might fail or change a value."""
    if not lines or not text_lines.is_utf8(content) or not _plain_objects(lines):
        return None
    if _has_too_many_keys(content):
        return None
    options = pyarrow.json.ReadOptions(use_threads=False, block_size=len(content) + 1)
    parse = functools.partial(pyarrow.json.read_json, read_options=options)
    try:
        table = parse(pa.BufferReader(content))
        types = _without_dates(pa.struct(table.schema))
        # Arrow takes text that looks like a date for one. And while it is still inferring a
        # list's type it loses the nulls at the list's start, which a known type keeps.
        if types != pa.struct(table.schema) or re.search(rb"\[\s*null", content):
            explicit = pyarrow.json.ParseOptions(explicit_schema=pa.schema(types))
            table = parse(pa.BufferReader(content), parse_options=explicit)
        table.validate(full=True)
    except pa.ArrowException:
        return None
    exact = all(_is_exact(chunk) for column in table.columns for chunk in column.chunks)
    return table if exact and table.num_rows == len(lines) else None


def _has_too_many_keys(content: bytes) -> bool:
    """Whether Arrow might fill memory with columns. Keys are counted only if they look many."""
    early, late = (
        set(_KEY.findall(part)) for part in (content[:_SAMPLE_BYTES], content[-_SAMPLE_BYTES:])
    )
    if len(early | late) < 200 or early == late:
        return False
    keys = len(set(_KEY.findall(content)))
    return keys > MAX_COLUMNS or keys * content.count(b"{") > MAX_CELLS


def _plain_objects(lines: list[bytes]) -> bool:
    """Whether each line looks like one whole object, of a depth that Arrow's recursion survives."""
    if not all(line[:1] == b"{" and line[-1:] == b"}" for line in map(bytes.strip, lines)):
        return False
    for line in (line for line in lines if line.count(b"[") + line.count(b"{") > 500):
        bare = np.frombuffer(re.sub(rb'"(?:[^"\\]+|\\.)*+"', b"", line), np.uint8) | 0x20
        if np.cumsum((bare == ord("{")).astype(np.int8) - (bare == ord("}"))).max() > 2 * MAX_DEPTH:
            return False
    return True


def _without_dates(type_: pa.DataType) -> pa.DataType:
    """The type with string in place of every timestamp that Arrow inferred."""
    if pa.types.is_struct(type_):
        return pa.struct([(field.name, _without_dates(field.type)) for field in type_])
    if pa.types.is_list(type_):
        return pa.list_(_without_dates(type_.value_type))
    return pa.string() if pa.types.is_timestamp(type_) else type_


def _is_exact(array: pa.Array) -> bool:
    """False if a float might be a whole number that Arrow rounded, or text that it overflowed."""
    if pa.types.is_struct(array.type):
        return all(_is_exact(member) for member in array.flatten())
    if pa.types.is_list(array.type):
        return _is_exact(array.flatten())
    return not (
        pa.types.is_floating(array.type)
        and pc.any(pc.greater_equal(pc.abs(array), 2.0**53)).as_py()
    )


def parse_object(line: bytes) -> dict[str, Any]:
    if not isinstance(row := parse_value(line), dict):
        raise ValueError('a row must be an object, such as {"name": 1}')
    return row


def parse_value(line: bytes) -> Any:
    """Parses one JSON value.

    Raises ValueError, with the reason, for text that isn't JSON or whose parsing would lose data.
    """
    try:
        return json.loads(line.decode(), object_pairs_hook=_object, parse_float=_finite)
    except UnicodeDecodeError:
        raise ValueError("the line is not valid UTF-8") from None
    except json.JSONDecodeError as error:
        raise ValueError(
            f"this is not JSON: {reason_of(error)} at character {error.colno}"
        ) from None
    except RecursionError:
        raise ValueError(f"it nests over {MAX_DEPTH} levels deep") from None


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    keys = [key for key, _ in pairs]
    if len(members) < len(pairs):
        repeated = next(key for key in keys if keys.count(key) > 1)
        raise ValueError(f"the key {quoted(repeated)} occurs twice in one object")
    "".join(keys).encode()  # A lone surrogate can't name a feature.
    return members


def _finite(text: str) -> float:
    if math.isinf(number := float(text)):
        raise ValueError(f"{quoted(text)} is too large for a float64")
    return number


def _spans_lines(start: bytes, file: SourceFile) -> bool:
    """Whether the file is an array, or objects laid out over several lines."""
    first = start.lstrip().split(b"\n")[0].strip()
    if first.startswith(b"["):
        return file.format == "json" or first[1:].lstrip()[:1] in (b"", b"{")
    is_json = file.format == "json" or unpacking.plain_name(file.name).endswith(".json")
    return first == b"{" or (is_json and first[:1] == b"{" and first[-1:] != b"}")
