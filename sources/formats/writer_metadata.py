"""What the writer of a Parquet or Arrow file recorded beside its columns."""

import functools
import json
import operator
import zlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import pyarrow as pa

from shardmill.schemas.errors import listed, quoted
from shardmill.sources.format import Note, SourceFile

# How pandas names an index that had no name: row labels, not data.
_PANDAS_INDEX = "__index_level_"
# Keys that say how a file was written, or repeat its types.
_ROUTINE = (
    "ARROW:", "PARQUET:", "pandas", "huggingface", "content_defined_chunking", "org.apache.spark.",
    "com.databricks.", "parquet.avro.", "avro.", "iceberg.", "delta.", "writer.", "_PL_",
    "shardmill",
)  # fmt: skip


def data_columns(schema: pa.Schema) -> list[int]:
    """The positions of all columns but those of an unnamed pandas index."""
    return [at for at, name in enumerate(schema.names) if not name.startswith(_PANDAS_INDEX)]


def class_names(schema: pa.Schema) -> dict[str, list[str]]:
    """The class names of each Hugging Face ClassLabel feature that the metadata describes."""
    return dict(_classes(_recorded(schema, b"huggingface", "info", "features"), ()))


def with_metadata(file: SourceFile, schema: pa.Schema) -> SourceFile:
    """The file with notes on what isn't kept, and a checksum of its class names."""
    keys = (key for owner in (schema, *schema) for key in owner.metadata or ())
    texts = dict.fromkeys(key.decode(errors="replace") for key in keys)
    notes = []
    if others := [key for key in texts if not key.startswith(_ROUTINE)]:
        notes.append(Note(f"its writer's metadata {listed(others, 5)} isn't kept"))
    for index in _recorded(schema, b"pandas", "index_columns") or ():
        if isinstance(index, dict):  # A range, which is stored as its ends alone.
            is_data, name = index.get("name") is not None, f" {quoted(index.get('name'))}"
        else:
            is_unnamed = index.startswith(_PANDAS_INDEX) and index in schema.names
            is_data, name = is_unnamed and not pa.types.is_integer(schema.field(index).type), ""
        if is_data:
            notes.append(
                Note(f"pandas's index{name} isn't kept; `reset_index()` makes it a column")
            )
    detail = file.detail
    if names := class_names(schema):
        detail = detail | {"classes": zlib.crc32(json.dumps(names, sort_keys=True).encode())}
    return replace(file, notes=(*file.notes, *notes), detail=detail)


def _recorded(schema: pa.Schema, key: bytes, *path: str) -> Any:
    """The value at `path` in the JSON that the schema's metadata holds under `key`.

    It is None if there is no such value, as when a writer has used the key for something else.
    """
    try:
        return functools.reduce(operator.getitem, path, json.loads(schema.metadata[key]))
    except (ValueError, LookupError, TypeError):
        return None


def _classes(described: Any, path: tuple[str, ...]) -> Iterator[tuple[str, list[str]]]:
    """Yields the name and class names of each ClassLabel in Hugging Face's feature tree."""
    if isinstance(described, list):
        for entry in described:
            yield from _classes(entry, path)
    elif isinstance(described, dict) and not isinstance(described.get("_type"), str):
        for name, member in described.items():
            yield from _classes(member, (*path, name))
    elif isinstance(described, dict):
        if described["_type"] == "ClassLabel" and described.get("names"):
            yield "/".join(path), list(map(str, described["names"]))
        yield from _classes(described.get("feature"), path)
