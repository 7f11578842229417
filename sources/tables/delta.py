"""Delta tables. deltalake reads the log, and workers read the Parquet files that it lists.

Its own scan runs in one process, in an order that differs from run to run.
"""

import functools
import json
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
from shardmill.sources.tables.deletion_vectors import deleted_rows

_READER_FEATURES = {
    "columnMapping", "deletionVectors", "timestampNtz", "typeWidening", "typeWidening-preview",
    "v2Checkpoint", "vacuumProtocolCheck", "variantType", "variantType-preview",
}  # fmt: skip
_STORED_NAME = b"delta.columnMapping.physicalName"


class _Layout(NamedTuple):
    """What a worker needs to turn a data file's rows into the table's.

    `is_mapped` says that the files use Delta's physical column names. `partitions` has a row for
    each data file, with the partition columns, which the file itself lacks, by their names
    in the schema.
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
    options = None
    if file.path.startswith("s3://"):
        from shardmill.records.files.s3 import object_store_options

        options = object_store_options()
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
        actions, vectors = _actions(table, file.path)
        if (since := file.detail.get("since")) is not None:
            old = _actions(_opened(file, since), file.path)[1]
            lakes.check_only_added(file, old, vectors)
        schema = pa.schema(table.schema().to_arrow())
    has_partitions = "partition" in actions.schema.names
    partitions = (
        pa.Table.from_struct_array(actions["partition"]) if has_partitions else pa.table({})
    )
    layout = lakes.write_plan(_Layout(schema, mapping == "name", partitions), scratch)

    def spool_deleted(path: str) -> str:
        with lakes.explained(file, "this Delta table"):
            rows = deleted_rows(vectors[path], functools.partial(_located, root=file.path))
        storage.write(spooled := storage.unique(scratch, "deleted"), rows.tobytes())
        return spooled

    with_vectors = [path for path in vectors if vectors[path] and path not in old]
    deleted = dict(zip(with_vectors, storage.for_each(spool_deleted, with_vectors), strict=True))
    sizes = zip(vectors, actions["size_bytes"].to_pylist(), strict=True)
    return [
        lakes.data_file(file, path, size, layout=layout, number=number, deleted=deleted.get(path))
        for number, (path, size) in enumerate(sizes)
        if path not in old
    ]


def _actions(table: Any, root: str) -> tuple[pa.Table, dict[str, Any]]:
    """The log's entries for the live files, oldest first; and by path, each's deletion vector."""
    actions = pa.table(table.get_add_actions())
    if not len(actions):
        return actions, {}
    actions = actions.sort_by([("modification_time", "ascending"), ("path", "ascending")])
    paths = (_located(path, root) for path in actions["path"].to_pylist())
    if "deletionVectors" not in (table.protocol().reader_features or ()):
        return actions, dict.fromkeys(paths)
    return actions, dict(zip(paths, actions["deletion_vector"].to_pylist(), strict=True))


def _located(path: str, root: str) -> str:
    return storage.locate(unquote(path), root)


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
        if (at := _position(column.name, layout.partitions.schema)) is not None:
            values = pa.repeat(layout.partitions[at][number], len(stored)).cast(column.type)
        elif (at := _position(own.name, stored.schema)) is not None:
            values = stored[at].combine_chunks().view(_respelled(stored.field(at), own).type)
            values = values.cast(own.type).view(column.type)
        else:
            values = pa.nulls(len(stored), column.type)
        columns[column.name] = values
    return pa.table(columns)


def _position(name: str, fields: pa.Schema | pa.StructType) -> int | None:
    """Where the field with this name is. Delta ignores the letter case of names."""
    names = [own.lower() for own in fields.names]
    return names.index(name.lower()) if name.lower() in names else None


def _respelled(stored: pa.Field, wanted: pa.Field) -> pa.Field:
    """A data file's field, with its name and its members' in the letter case of `wanted`."""
    type_, other = stored.type, wanted.type
    if pa.types.is_struct(type_) and pa.types.is_struct(other):
        places = ((member, _position(member.name, other)) for member in type_)
        type_ = pa.struct(own if at is None else _respelled(own, other[at]) for own, at in places)
    elif pa.types.is_map(type_) and pa.types.is_map(other):
        key = _respelled(type_.key_field, other.key_field)
        type_ = pa.map_(key, _respelled(type_.item_field, other.item_field))
    elif pa.types.is_list(type_) or pa.types.is_large_list(type_):
        make = pa.list_ if pa.types.is_list(type_) else pa.large_list
        type_ = make(_respelled(type_.value_field, other.value_field))
    return stored.with_name(wanted.name).with_type(type_)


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
