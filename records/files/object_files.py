"""File objects for libraries that read from and write to an object store as if to a disk."""

import io
import tempfile
from collections.abc import Callable
from types import TracebackType
from typing import IO, Any

from shardmill.records.files.store import whole

# Reading ahead starts small, for a look at a header, and grows while reads follow each other.
_FIRST_AHEAD_BYTES, _MOST_AHEAD_BYTES, _GROWTH = 32 << 10, 8 << 20, 4
_IN_MEMORY_BYTES = 16 << 20


def ranged_reader(name: str, size: int, read_range: Callable[[int, int], bytes]) -> IO[bytes]:
    """A seekable file of `size` bytes that reads through `read_range(offset, length)`."""
    return io.BufferedReader(_RangeReader(name, size, read_range))


class _RangeReader(io.RawIOBase):
    def __init__(self, name: str, size: int, read_range: Callable[[int, int], bytes]) -> None:
        self.name = name
        self._size, self._read_range, self._position = size, read_range, 0
        self._held, self._start, self._ahead = b"", -1, _FIRST_AHEAD_BYTES

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if (position := offset + (0, self._position, self._size)[whence]) < 0:
            raise OSError("can't seek before the start of a file")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        if not 0 <= self._position - self._start < len(self._held):
            follows = self._position == self._start + len(self._held)
            self._ahead = (
                min(self._ahead * _GROWTH, _MOST_AHEAD_BYTES) if follows else _FIRST_AHEAD_BYTES
            )
            self._held, self._start = self._fetch(max(len(buffer), self._ahead)), self._position
        data = memoryview(self._held)[self._position - self._start :][: len(buffer)]
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def readall(self) -> bytes:
        data = self._fetch(self._size)
        self._position += len(data)
        return data

    def _fetch(self, limit: int) -> bytes:
        if (length := min(limit, self._size - self._position)) <= 0:
            return b""
        return whole(self._read_range(self._position, length), length, self.name)


class Upload(tempfile.SpooledTemporaryFile[bytes]):
    """A file that is buffered locally, and uploaded when its `with` block ends.

    Buffering lets a failed upload be retried. Nothing is sent if the block raises.
    """

    def __init__(self, send: Callable[[IO[bytes]], None]) -> None:
        super().__init__(_IN_MEMORY_BYTES)
        self._send = send

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        try:
            if kind is None:
                self._send(self)
        finally:
            self.close()
