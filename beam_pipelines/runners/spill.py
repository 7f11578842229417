"""Keeps the Arrow buffers of a local job's elements on disk, out of the engine's memory."""

import copyreg
import io
import pickle
from typing import IO, Any

import pyarrow as pa

from shardmill.records.files import storage
from shardmill.records.files.payloads import Spilled


class Spill:
    """Pickles elements, and appends the Arrow buffers in them to one local file."""

    def __init__(self, scratch: str) -> None:
        self._scratch, self._path = scratch, ""
        self._file: IO[bytes] | None = None

    def dumps(self, element: Any) -> bytes:
        """Pickles an element, with references to the file in place of its Arrow buffers.

        The buffers can be read once the spill is flushed or closed.
        """
        pickler = pickle.Pickler(pickled := io.BytesIO(), pickle.HIGHEST_PROTOCOL)
        pickler.dispatch_table = copyreg.dispatch_table | {pa.Buffer: self._write}
        pickler.dump(element)
        return pickled.getvalue()

    def flush(self) -> None:
        if self._file:
            self._file.flush()

    def close(self) -> None:
        file, self._file = self._file, None
        if file:
            file.close()

    def _write(self, buffer: pa.Buffer) -> tuple[Any, ...]:
        if self._file is None:
            self._path = storage.unique(self._scratch, "exchange")
            self._file = storage.create(self._path)
        offset = self._file.tell()
        self._file.write(buffer)
        return Spilled, (self._path, offset, len(buffer))
