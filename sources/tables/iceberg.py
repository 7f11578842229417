"""Iceberg tables, read by pyiceberg from their metadata files, with a worker for each data file."""

import collections
import os
import re
from collections.abc import Sequence
from typing import Any

from shardmill.records.files import storage
from shardmill.schemas.extras import import_optional
from shardmill.sources.format import Piece, SourceFile, Workspace, whole
from shardmill.sources.spooling import Batches, SpooledFormat, regrouped
from shardmill.sources.tables import lakes, pyiceberg_internals

METADATA_FILE = re.compile(r"v?(\d+)(-.*|\.gz)?\.metadata\.json")
_HINT = "version-hint.text"
_ASK_THE_CATALOG = "Give the path of the .metadata.json file that your catalog names."


class Iceberg(SpooledFormat):
    name = "iceberg"
    options = lakes.TableOptions
    opens_itself = True
    is_live = True
    expansion = 10

    def owns_folder(self, folder: str) -> bool:
        return bool(_metadata_files(folder))

    def divide(self, file: SourceFile, split: str | None) -> list[SourceFile]:
        path = _current_metadata(file)
        table, version = _opened(file, path), file.options.own(lakes.TableOptions).version
        snapshot = table.current_snapshot() if version is None else table.snapshot_by_id(version)
        if snapshot is None:
            ids = ", ".join(str(own.snapshot_id) for own in table.snapshots()[-3:])
            raise file.error(
                f"this table has no snapshot {version}. Give an id, such as one of {ids}."
                if ids
                else "this table has no rows yet."
            )
        name, uuid = _folder_of(path), str(table.metadata.table_uuid)
        return [lakes.pinned(file, name, snapshot.snapshot_id, split, id=uuid, metadata=path)]

    def take_snapshot(
        self, tables: Sequence[SourceFile], workspace: Workspace, rows: int | None
    ) -> list[list[SourceFile]]:
        return [_spool_snapshot(table, workspace.scratch) for table in tables]

    def open(self, file: SourceFile, workspace: Workspace) -> list[Piece]:
        return [Piece(file, 0, 0, file.detail["bytes"])]

    def decode(self, piece: Piece, workspace: Workspace) -> Batches:
        file = piece.file
        import_optional("pyiceberg.table", "iceberg", "Each worker")
        metadata, io, schema, tasks = lakes.read_plan(file.detail["plan"])
        with lakes.explained(file, "this file of an Iceberg table"):
            task = tasks[file.detail["number"]]
            batches = pyiceberg_internals.batches_of(metadata, io, schema, task)
            for table in regrouped(batches, workspace.piece_bytes):
                yield whole(table), []


def _metadata_files(folder: str) -> dict[str, int]:
    """The version number of each of a table's metadata files, by its path."""
    folder = storage.join(folder, lakes.ICEBERG_METADATA)
    names = storage.store_of(folder).names_in(folder) if storage.is_folder(folder) else []
    matches = filter(None, map(METADATA_FILE.fullmatch, names))
    return {storage.join(folder, match[0]): int(match[1]) for match in matches}


def _folder_of(metadata: str) -> str:
    return os.path.dirname(os.path.dirname(metadata))


def _current_metadata(file: SourceFile) -> str:
    """The path of a table's current metadata file: the one named, or else the newest.

    Only a catalog knows which is current, so this raises wherever the folder leaves a doubt.
    """
    if storage.is_file(file.path):
        return file.path
    found = _metadata_files(file.path)
    newest = max(found.values(), default=0)
    if len(paths := [path for path in found if found[path] == newest]) != 1:
        raise file.error(
            f"this folder has {len(paths)} files that may be an Iceberg table's current metadata. "
            f"{_ASK_THE_CATALOG}"
        )
    _check_one_table(file, found, paths[0])
    _check_hint(file, paths[0], newest)
    return paths[0]


def _check_one_table(file: SourceFile, numbers: dict[str, int], newest: str) -> None:
    """Raises if a folder has the metadata of two tables.

    Each table counts its versions from the start, so another table has the lowest number, or one
    that comes twice.
    """
    counts = collections.Counter(numbers.values())
    lowest, own = min(counts), _opened(file, newest).metadata.table_uuid
    for path, number in sorted(numbers.items()):
        may_differ = number == lowest or counts[number] > 1
        if may_differ and _opened(file, path).metadata.table_uuid != own:
            raise file.error(
                "this folder has the metadata of two Iceberg tables, as after one was dropped and "
                f"created again. {_ASK_THE_CATALOG}"
            )


def _check_hint(file: SourceFile, newest: str, number: int) -> None:
    """Raises if `version-hint.text` contradicts the newest metadata file.

    A file named `v3.metadata.json` is committed once it exists, and the hint may lag behind it.
    """
    path, name = storage.join(os.path.dirname(newest), _HINT), os.path.basename(newest)
    hint = re.search(rb"\d+", storage.read(path)) if storage.is_file(path) else None
    hinted = int(hint[0]) if hint else number
    if hinted > number or (hinted < number and not name.startswith("v")):
        raise file.error(
            f"its {_HINT} names version {hinted}, but its newest metadata file is {name}. "
            f"{_ASK_THE_CATALOG}"
        )


def _opened(file: SourceFile, metadata: str) -> Any:
    import_optional("pyiceberg.table", "iceberg", f"{file.name} is an Iceberg table, and")
    from shardmill.sources.tables.iceberg_io import open_table

    with lakes.explained(file, "this Iceberg table"):
        return open_table(metadata, _folder_of(metadata))


def _spool_snapshot(file: SourceFile, scratch: str) -> list[SourceFile]:
    """Lists the data files to read, oldest first, and writes their scan plan to `scratch`."""
    table, version = _opened(file, file.detail["metadata"]), file.detail["version"]
    with lakes.explained(file, "this Iceberg table"):
        # A column may have been renamed since the last snapshot.
        is_current = file.options.own(lakes.TableOptions).version is None
        scan, ages = table.scan(snapshot_id=None if is_current else version), dict[str, int]()
        for manifest in table.snapshot_by_id(version).manifests(table.io):
            entries = manifest.fetch_manifest_entry(table.io)
            ages |= {entry.data_file.file_path: entry.sequence_number or 0 for entry in entries}
            kinds = {entry.data_file.content.name for entry in entries}
            if "EQUALITY_DELETES" in kinds:
                lakes.check_supported(file, ["equality deletes"])
        tasks = sorted(scan.plan_files(), key=lambda t: (ages[t.file.file_path], t.file.file_path))
        if (since := file.detail.get("since")) is not None:
            is_kept = table.snapshot_by_id(since) is not None
            old = _deletes(table.scan(snapshot_id=since).plan_files()) if is_kept else {"": set()}
            lakes.check_only_added(file, old, _deletes(tasks))
            tasks = [task for task in tasks if task.file.file_path not in old]
        plan = lakes.write_plan((table.metadata, table.io, scan.projection(), tasks), scratch)
    return [
        lakes.data_file(
            file,
            table.io.locate(task.file.file_path),
            task.file.file_size_in_bytes,
            plan=plan,
            number=number,
        )
        for number, task in enumerate(tasks)
    ]


def _deletes(tasks: Any) -> dict[str, set[str]]:
    """The delete files that apply to each task's data file, by the data file's path."""
    return {task.file.file_path: {own.file_path for own in task.delete_files} for task in tasks}
