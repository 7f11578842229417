"""What the writer of a Parquet or Arrow file recorded beside its columns."""

import functools
import json
import operator
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from shardmill.schemas.errors import listed, quoted
from shardmill.sources.format import Note, SourceFile

# How pandas names the levels of an index that had no name.
_PANDAS_INDEX = "__index_level_"
# Keys that say how a file was written, or repeat its types.
_ROUTINE = (
    "ARROW:", "PARQUET:", "pandas", "huggingface", "content_defined_chunking", "org.apache.spark.",
    "com.databricks.", "parquet.avro.", "avro.", "iceberg.", "delta.", "writer.", "_PL_",
    "shardmill",
)  # fmt: skip


@dataclass(frozen=True)
class PandasIndex:
    """What becomes of a DataFrame's index in a file: a column, unless it is unnamed integers.

    Attributes:
      kept: The position and the name of each stored column that is read.
      ranged: The name and the values of a named RangeIndex, of which a file holds only the ends.
    """

    kept: dict[int, str]
    ranged: tuple[str, range] | None = None

    @classmethod
    def of(cls, schema: pa.Schema, rows: int | None) -> "PandasIndex":
        """The index of a file with this many rows, or with any number if `rows` is None.

        A range of another length is left over from a table that was cut or joined before it was
        written. pandas ignores it too.
        """
        levels = [field for field in schema if field.name.startswith(_PANDAS_INDEX)]
        kept = dict(enumerate(schema.names))
        for field in levels:
            at, level = schema.names.index(field.name), field.name.removeprefix(_PANDAS_INDEX)
            name = "index" if level == "0__" and len(levels) == 1 else level.rstrip("_")
            if all(pa.types.is_integer(each.type) for each in levels):
                del kept[at]
            elif name not in schema.names:
                kept[at] = name
        ranged = _named_range(schema)
        return cls(kept, ranged if ranged and rows in (None, len(ranged[1])) else None)

    def schema(self, stored: pa.Schema) -> pa.Schema:
        fields = [stored.field(at).with_name(name) for at, name in self.kept.items()]
        return pa.schema([(self.ranged[0], pa.int64()), *fields] if self.ranged else fields)

    def applied(self, batches: Iterable[pa.RecordBatch], start: int) -> Iterator[pa.RecordBatch]:
        """Consecutive batches with the index as columns. `start` rows of the file precede them."""
        for batch in batches:
            if not self.ranged and list(self.kept.values()) == batch.schema.names:
                yield batch
                continue
            columns = [batch.column(at) for at in self.kept]
            if self.ranged:
                labels = self.ranged[1][start : start + len(batch)]
                columns.insert(0, pa.array(np.arange(labels.start, labels.stop, labels.step)))
            start += len(batch)
            yield pa.RecordBatch.from_arrays(columns, schema=self.schema(batch.schema))


def _named_range(schema: pa.Schema) -> tuple[str, range] | None:
    for index in _recorded(schema, b"pandas", "index_columns") or ():
        if isinstance(index, dict) and index.get("name") not in (None, *schema.names):
            return str(index["name"]), range(index["start"], index["stop"], index["step"])
    return None


def class_names(schema: pa.Schema) -> dict[str, list[str]]:
    """The class names of each Hugging Face ClassLabel feature that the metadata describes."""
    return dict(_classes(_recorded(schema, b"huggingface", "info", "features"), ()))


def with_metadata(file: SourceFile, schema: pa.Schema, index: PandasIndex) -> SourceFile:
    """The file with notes on what isn't kept, and a checksum of its class names."""
    keys = (key for owner in (schema, *schema) for key in owner.metadata or ())
    texts = dict.fromkeys(key.decode(errors="replace") for key in keys)
    notes = []
    if others := [key for key in texts if not key.startswith(_ROUTINE)]:
        notes.append(Note(f"its writer's metadata {listed(others, 5)} isn't kept"))
    if not index.ranged and (stale := _named_range(schema)):
        notes.append(Note(f"it doesn't hold the values of pandas's index {quoted(stale[0])}"))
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
