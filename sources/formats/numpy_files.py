"""NumPy's .npy and .npz files, read by ranges of rows."""

import contextlib
import io
import math
import os
import re
import struct
import tokenize
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import IO, Any

import numpy as np

from shardmill.records.files import storage
from shardmill.schemas.errors import listed, quoted
from shardmill.schemas.nests import BARE_NAME
from shardmill.sources import unpacking
from shardmill.sources.format import (
    Chunk,
    Format,
    Piece,
    Place,
    SourceFile,
    Workspace,
    whole,
)
from shardmill.sources.formats.named_arrays import (
    ArrayOptions,
    array_table,
    chosen_arrays,
    rows_and_stride,
    wanted_arrays,
)

_HEADER_BYTES = 1 << 16


class Npy(Format):
    """NumPy's .npy files. `detail["arrays"]` maps each array's name to its (path, offset)."""

    name = "npy"
    extensions = (".npy",)
    options = ArrayOptions

    def recognises(self, start: bytes) -> bool:
        return start.startswith(b"\x93NUMPY")

    def combine(self, files: Sequence[SourceFile]) -> list[SourceFile]:
        """Groups the files that hold different features of the same rows.

        `x.npy` and `y.npy` are two features, while `x-0.npy` and `x-1.npy` are two parts of one.
        """
        parts: dict[tuple[str, str], dict[str, SourceFile]] = {}
        for file in files:
            folder, name = os.path.dirname(file.path), os.path.basename(file.relative)
            stem = name[: name.lower().rfind(".npy")] if ".npy" in name.lower() else name
            numbered = re.fullmatch(r"(?:(.*?)[-_.])?(\d+(?:-of-\d+)?)", stem)
            key, number = (
                (numbered[1] or BARE_NAME, numbered[2]) if numbered else (stem or BARE_NAME, "")
            )
            if (rival := parts.setdefault((folder, number), {}).setdefault(key, file)) is not file:
                raise file.error(
                    f"both it and {rival.name} name the same rows of {quoted(key)}. "
                    "Rename or remove one."
                )
        combined = []
        for members in parts.values():
            first, *others = members.values()
            name = first.name + (f" (with {listed(f.name for f in others)})" if others else "")
            paths = {key: file.path for key, file in members.items()}
            combined.append(replace(first, name=name, detail={"paths": paths, "own": first.path}))
        return combined

    def column_names(self, file: SourceFile, scratch: str) -> list[str]:
        with _readable(file):
            starts = chosen_arrays(self._first_bytes(file), file)
            dtypes = {name: _header(io.BytesIO(start))[2] for name, start in starts.items()}
        return list(_columns({name: np.zeros(0, dtype) for name, dtype in dtypes.items()}))

    def open(self, file: SourceFile, workspace: Workspace) -> list[Piece]:
        with _readable(file):
            places = chosen_arrays(self._spool_and_locate(file, workspace), file)
            arrays = _columns({name: _StoredArray(*at).outline() for name, at in places.items()})
        file = replace(file, detail={"arrays": places})
        rows, stride = rows_and_stride(arrays, file, workspace)
        size = sum(array.nbytes for array in arrays.values()) // max(rows, 1)
        stops = [(start, min(start + stride, rows)) for start in range(0, rows, stride)]
        return [Piece(file, start, stop, (stop - start) * size, start + 1) for start, stop in stops]

    def read(self, piece: Piece) -> Chunk:
        places = piece.file.detail["arrays"]
        with _readable(piece.file):
            rows = {n: _StoredArray(*at).rows(piece.start, piece.stop) for n, at in places.items()}
        table = array_table(_columns(rows), piece.file)
        return Chunk(len(table), whole(table), lambda row: Place("row", piece.line + row, None))

    def _spool_and_locate(
        self, file: SourceFile, workspace: Workspace
    ) -> dict[str, tuple[str, int]]:
        """The path and offset of each array's .npy header. Compressed arrays are spooled first."""
        places = {}
        for key, path in file.detail.get("paths", {BARE_NAME: None}).items():
            member = file if path in (None, file.detail.get("own")) else replace(file, path=path)
            plain = next(unpacking.spool_unpacked(member, workspace.scratch, keep_zip=True))
            places[key] = (plain.path, 0)
        return places

    def _first_bytes(self, file: SourceFile) -> dict[str, bytes]:
        """The first bytes of each array, which hold its .npy header."""
        paths = file.detail.get("paths", {BARE_NAME: file.path})
        return {
            key: unpacking.first_bytes(replace(file, path=path), _HEADER_BYTES)
            for key, path in paths.items()
        }


class Npz(Npy):
    name = "npz"
    extensions = (".npz",)
    is_zip = True

    def recognises(self, start: bytes) -> bool:
        return start.startswith(b"PK\3\4") and b".npy" in start[30:286] and b"\x93NUMPY" in start

    def combine(self, files: Sequence[SourceFile]) -> list[SourceFile]:
        return list(files)

    def _first_bytes(self, file: SourceFile) -> dict[str, bytes]:
        with unpacking.unzipping(file), storage.open_read(file.path) as source:
            archive = zipfile.ZipFile(source)
            names = archive.namelist()
            return {n.removesuffix(".npy"): archive.open(n).read(_HEADER_BYTES) for n in names}

    def _spool_and_locate(
        self, file: SourceFile, workspace: Workspace
    ) -> dict[str, tuple[str, int]]:
        places = {}
        wanted = wanted_arrays(file).values()
        with (
            unpacking.unzipping(file),
            storage.open_read(file.path) as source,
            zipfile.ZipFile(source) as archive,
        ):
            for member in archive.infolist():
                name = member.filename.removesuffix(".npy")
                if member.compress_type == zipfile.ZIP_STORED or (wanted and name not in wanted):
                    lengths = struct.unpack(
                        "<HH", storage.read_range(file.path, member.header_offset + 26, 4)
                    )
                    places[name] = (file.path, member.header_offset + 30 + sum(lengths))
                else:
                    stream: IO[bytes] = archive.open(member)
                    places[name] = (unpacking.spool_stream(stream, file, workspace.scratch), 0)
        return places


class _StoredArray:
    """The array whose .npy header lies at an offset of a file."""

    def __init__(self, path: str, offset: int) -> None:
        with storage.open_read(path) as source:
            source.seek(offset)
            self._shape, self._is_fortran, self._dtype = _header(source)
            self._path, self._start = path, source.tell()
        if self._dtype.hasobject:
            raise ValueError("it holds pickled objects, which are never loaded")
        if self._start + math.prod(self._shape) * self._dtype.itemsize > storage.size(path):
            raise ValueError("it is cut short")

    def outline(self) -> np.ndarray:
        """An array of the same dtype and shape that takes no memory."""
        return np.broadcast_to(np.zeros((), self._dtype), self._shape)

    def rows(self, start: int, stop: int) -> np.ndarray:
        shape = (stop - start, *self._shape[1:])
        if not (width := math.prod(shape[1:]) * self._dtype.itemsize):
            return np.zeros(shape, self._dtype)
        if self._is_fortran:  # Each row is strewn over the whole file.
            path = storage.local_copy(self._path)
            return np.memmap(path, self._dtype, "r", self._start, self._shape, "F")[start:stop]
        data = storage.read_range(self._path, self._start + start * width, shape[0] * width)
        return np.frombuffer(data, self._dtype).reshape(shape)


def _header(source: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    major, _ = np.lib.format.read_magic(source)
    is_first = major == 1
    read = np.lib.format.read_array_header_1_0 if is_first else np.lib.format.read_array_header_2_0
    return read(source)


def _columns(arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Splits each structured array into one array for each of its fields."""
    columns: dict[str, np.ndarray] = {}
    for name, array in arrays.items():
        prefix = f"{name}/" if len(arrays) > 1 else ""
        fields = {f"{prefix}{field}": array[field] for field in array.dtype.names or ()}
        columns |= fields or {name: array}
    return columns


@contextlib.contextmanager
def _readable(file: SourceFile) -> Iterator[None]:
    try:
        yield
    except (
        ValueError,
        EOFError,
        SyntaxError,
        TypeError,
        tokenize.TokenError,
        struct.error,
    ) as error:
        raise file.error(f"this NumPy file can't be read: {error}. Save it again.") from None
