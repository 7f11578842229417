"""Delta tables. deltalake reads the log, and workers read the Parquet files that it lists.

Its own scan runs in one process, in an order that differs from run to run.
"""

import json
import os
from collections.abc import Sequence
from typing import Any, NamedTuple
from urllib.parse import unquote

import numpy as np
import pyarrow as pa

from shardmill.records.files import storage
from shardmill.schemas.extras import import_optional
from shardmill.sources.format import Piece, SourceFile, Workspace, whole
from shardmill.sources.formats.parquet_files import Parquet, rows_before
from shardmill.sources.spooling import Batches
from shardmill.sources.tables import lakes

_READER_FEATURES = {
    "columnMapping", "deletionVectors", "timestampNtz", "typeWidening", "typeWidening-preview",
    "v2Checkpoint", "vacuumProtocolCheck", "variantType", "variantType-preview",
}  # fmt: skip
_STORED_NAME = b"delta.columnMapping.physicalName"


class _Layout(NamedTuple):
    """What a worker needs to turn a data file's rows into the table's.

    `is_mapped` says that the files use Delta's physical column names. `partitions` has a row for
    each data file, with the partition columns, which the file itself lacks.
    """

    schema: pa.Schema
    is_mapped: bool
    partitions: pa.Table


class Delta(Parquet):
    name = "delta"
    extensions = ()
    options = lakes.TableOptions
    opens_itself = True
    is_live = True

    def recognises(self, start: bytes) -> bool:
        return False

    def owns_folder(self, folder: str) -> bool:
        return storage.is_folder(storage.join(folder, lakes.DELTA_LOG))

    def column_names(self, file: SourceFile, scratch: str) -> None:  # type: ignore[override]
        return None

    def divide(self, file: SourceFile, split: str | None) -> list[SourceFile]:
        table = _opened(file, file.options.own(lakes.TableOptions).version)
        return [lakes.pinned(file, file.path, table.version(), split, id=table.metadata().id)]

    def take_snapshot(
        self, tables: Sequence[SourceFile], workspace: Workspace, rows: int | None
    ) -> list[list[SourceFile]]:
        return [_spool_snapshot(table, workspace.scratch) for table in tables]

    def decode(self, piece: Piece, workspace: Workspace) -> Batches:
        detail = piece.file.detail
        layout, start = lakes.read_plan(detail["layout"]), rows_before(piece)
        deleted = np.frombuffer(
            storage.read(detail["deleted"]) if detail["deleted"] else b"", np.int64
        )
        for ((stored, _),), _ in super().decode(piece, workspace):
            live = ~np.isin(np.arange(start, start := start + len(stored)), deleted)
            with lakes.explained(piece.file, "this file of a Delta table"):
                table = _as_table(stored, layout, detail["number"])
            if live.any():
                yield whole(table if live.all() else table.filter(live)), []


def _opened(file: SourceFile, version: int | None) -> Any:
    deltalake = import_optional("deltalake", "delta", f"{file.name} is a Delta table, and")
    is_plain = os.environ.get("AWS_ENDPOINT_URL", "").startswith("http://")
    options = {"allow_http": "true"} if is_plain and storage.is_remote(file.path) else None
    with lakes.explained(file, "this Delta table"):
        return deltalake.DeltaTable(file.path, version, options)


def _spool_snapshot(file: SourceFile, scratch: str) -> list[SourceFile]:
    """Lists the data files to read, and writes their layout and deleted rows to `scratch`."""
    table, old = _opened(file, file.detail["version"]), {}
    mapping = table.metadata().configuration.get("delta.columnMapping.mode", "none")
    unknown = set(table.protocol().reader_features or ()) - _READER_FEATURES
    unknown |= {"column mapping by id"} if mapping == "id" else set()
    unknown |= {"a variant column"} if _has_variant(json.loads(table.schema().to_json())) else set()
    lakes.check_supported(file, unknown)
    with lakes.explained(file, "this Delta table"):
        actions, deleted = _actions(table, file.path)
        if (since := file.detail.get("since")) is not None:
            old = _actions(_opened(file, since), file.path)[1]
            lakes.check_only_added(file, old, deleted)
        schema = pa.schema(table.schema().to_arrow())
    has_partitions = "partition" in actions.schema.names
    partitions = (
        pa.Table.from_struct_array(actions["partition"]) if has_partitions else pa.table({})
    )
    layout = lakes.write_plan(_Layout(schema, mapping == "name", partitions), scratch)
    files = []
    for number, (path, size) in enumerate(
        zip(deleted, actions["size_bytes"].to_pylist(), strict=True)
    ):
        if path not in old:
            rows = storage.unique(scratch, "deleted") if deleted[path] else None
            if rows:
                storage.write(rows, deleted[path])
            files.append(
                lakes.data_file(file, path, size, layout=layout, number=number, deleted=rows)
            )
    return files


def _actions(table: Any, root: str) -> tuple[pa.Table, dict[str, bytes]]:
    """The log's entries for the live files, oldest first; and by path, each file's deleted rows."""
    actions = pa.table(table.get_add_actions())
    actions = actions.sort_by([("modification_time", "ascending"), ("path", "ascending")])
    deleted = dict.fromkeys((_located(path, root) for path in actions["path"].to_pylist()), b"")
    by_name = {os.path.basename(path): path for path in deleted}
    for batch in pa.RecordBatchReader.from_stream(table.deletion_vectors()):
        for uri, kept in zip(batch["filepath"].to_pylist(), batch["selection_vector"], strict=True):
            path = _located(uri, root)
            # The library resolves links in the table's own path.
            path = path if path in deleted else by_name[os.path.basename(path)]
            deleted[path] = np.flatnonzero(~np.asarray(kept.values)).tobytes()
    return actions, deleted


def _located(path: str, root: str) -> str:
    return storage.locate(unquote(path).replace("s3a://", "s3://", 1), root)


def _has_variant(type_: Any) -> bool:
    if isinstance(type_, dict):
        members = [type_.get(key) for key in ("type", "elementType", "keyType", "valueType")]
        return any(map(_has_variant, [*members, *type_.get("fields", ())]))
    return bool(type_ == "variant")


def _as_table(stored: pa.Table, layout: _Layout, number: int) -> pa.Table:
    """A data file's rows with the column names and types of the table's current schema."""
    columns = {}
    for column in layout.schema:
        own = _as_stored(column) if layout.is_mapped else column
        if name := next(
            (n for n in (column.name, own.name) if n in layout.partitions.schema.names), None
        ):
            values = pa.repeat(layout.partitions[name][number], len(stored)).cast(column.type)
        elif own.name in stored.schema.names:
            values = stored[own.name].combine_chunks().cast(own.type).view(column.type)
        else:
            values = pa.nulls(len(stored), column.type)
        columns[column.name] = values
    return pa.table(columns)


def _as_stored(field: pa.Field) -> pa.Field:
    """A field under the physical names that data files use, which a rename doesn't change."""
    type_ = field.type
    if pa.types.is_struct(type_):
        type_ = pa.struct(map(_as_stored, type_))
    elif pa.types.is_map(type_):
        type_ = pa.map_(_as_stored(type_.key_field), _as_stored(type_.item_field))
    elif pa.types.is_list(type_):
        type_ = pa.list_(_as_stored(type_.value_field))
    name = (field.metadata or {}).get(_STORED_NAME, field.name.encode()).decode()
    return field.with_name(name).with_type(type_)
