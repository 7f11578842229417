"""Lets pyiceberg read through Shardmill's file layer. Importing this module needs pyiceberg.

So a table is reached with the same endpoint and credentials as every other file, and can be read
in another place than the one that its metadata name.
"""

import re
from typing import Any, NoReturn

from pyiceberg.catalog.noop import NoopCatalog
from pyiceberg.io import FileIO, InputFile
from pyiceberg.serializers import FromInputFile
from pyiceberg.table import StaticTable

from shardmill.records.files import storage

_LOCAL = re.compile(r"^file:(//)?(?=/)")


class TableIO(FileIO):
    """Reads the files that the metadata place under `written_at` from under `folder`."""

    def __init__(self, written_at: str = "", folder: str = "") -> None:
        super().__init__()
        self._written_at, self._folder = _LOCAL.sub("", written_at).rstrip("/"), folder

    def locate(self, uri: str) -> str:
        path = _LOCAL.sub("", uri)
        if self._folder and path.startswith(f"{self._written_at}/"):
            path = self._folder + path.removeprefix(self._written_at)
        return storage.locate(path)

    def new_input(self, location: str) -> InputFile:
        return _Input(self.locate(location))

    def new_output(self, location: str) -> NoReturn:
        raise NotImplementedError

    def delete(self, location: Any) -> NoReturn:
        raise NotImplementedError


class _Input(InputFile):
    def __len__(self) -> int:
        return storage.size(self.location)

    def exists(self) -> bool:
        return storage.is_file(self.location)

    def open(self, seekable: bool = True) -> Any:
        return storage.open_read(self.location)


def open_table(path: str, folder: str) -> StaticTable:
    """The table that the metadata file at `path` describes.

    If `folder` has the table's latest list of manifests, all of the table is read from there.
    """
    metadata = FromInputFile.table_metadata(_Input(path))
    io, snapshot = TableIO(metadata.location, folder), metadata.current_snapshot()
    if snapshot and not io.new_input(snapshot.manifest_list).exists():
        io = TableIO()
    return StaticTable(("static", path), metadata, path, io, NoopCatalog("static"))
