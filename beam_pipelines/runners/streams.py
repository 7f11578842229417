"""Standard error, for processes whose work must not fail because nobody can read it."""

import io
import os
from typing import Any, TextIO


class _ErrorIgnoringFile(io.FileIO):
    def write(self, data: Any) -> int:
        try:
            return super().write(data) or len(data)
        except OSError:
            return len(data)


def forgiving_copy(descriptor: int) -> TextIO:
    """A text stream on a copy of the descriptor. It drops what a full disk or a pipe refuses."""
    file = io.BufferedWriter(_ErrorIgnoringFile(os.dup(descriptor), "w"))
    return io.TextIOWrapper(file, errors="backslashreplace", line_buffering=True)
