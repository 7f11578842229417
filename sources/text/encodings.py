"""Tells a text file's encoding with charset-normalizer, held to UTF-8, -16, -32 and Windows-1252.

The library says which encodings can read a sample, and a fixed order of preference picks one. Its
own ranking is made for prose. Of generated tables, it took 3% of those in UTF-8 and 5% of those in
Windows-1252 for UTF-16, and refused a fifth of those in UTF-16 without a byte-order mark.
"""

import math
from collections.abc import Sequence

import charset_normalizer
import numpy as np

WINDOWS_1252 = "cp1252"
HEAD_BYTES = 400
_SAMPLE_BYTES = 64
_MARKED = ("utf_32", "utf_16")
_UNMARKED = ("utf_16_le", "utf_16_be")
_NARROW = ("utf_8", WINDOWS_1252)
# Half of a surrogate pair, as at the cut end of a sample, would rule UTF-16 out.
_WITHOUT_SURROGATES = bytes.maketrans(bytes(range(0xD8, 0xE0)), b"x" * 8)


def wide_encoding(start: bytes) -> str | None:
    """The form of UTF-16 or UTF-32 of a file that starts with these bytes, if it is in one."""
    head = start[: min(HEAD_BYTES, len(start) // 2 * 2)].translate(_WITHOUT_SURROGATES)
    if head.isascii() and b"\0" not in head:
        return None
    # A byte-order mark is shown alone, so that it counts even if the text behind it is damaged.
    return _detect(head[:4], _MARKED) or _detect(head, _UNMARKED)


def narrow_encoding(data: bytes) -> str:
    """UTF-8 if all of `data` is valid in it, and Windows-1252 otherwise."""
    return _detect(data, _NARROW) or WINDOWS_1252


def decode(data: bytes) -> str:
    """The text of one line, for use before the encoding of its whole file is known."""
    return data.decode("ascii" if data.isascii() else narrow_encoding(data), "replace")


def sample_of(data: bytes) -> bytes:
    """A few bytes of `data` that are enough for `narrow_encoding`; none if it is ASCII.

    If `data` has any valid UTF-8 beyond ASCII, the sample is taken from that, so that a few broken
    bytes don't turn a file into Windows-1252. Samples joined by line feeds can be sampled again.
    """
    if data.isascii():
        return b""
    intact = data.decode(errors="ignore").encode()
    if intact.isascii():
        return _from_first_non_ascii(data)
    return _from_first_non_ascii(intact).decode(errors="ignore").encode()


def header_sample(header: bytes) -> bytes:
    """As `sample_of`, but a header that isn't wholly UTF-8 always counts against UTF-8.

    A header can't be rejected as a row can, and `decode` has already read it as Windows-1252.
    """
    return sample_of(header) if narrow_encoding(header) != WINDOWS_1252 else b"\xff"


def _from_first_non_ascii(data: bytes) -> bytes:
    first = int(np.argmax(np.frombuffer(data, np.uint8) > 127))
    return data[first : first + _SAMPLE_BYTES]


def _detect(sample: bytes, candidates: Sequence[str]) -> str | None:
    """The first of `candidates` that can read `sample`, however messy the text."""
    matches = charset_normalizer.from_bytes(
        sample,
        cp_isolation=list(candidates),
        threshold=math.inf,
        preemptive_behaviour=False,
        steps=1,
        chunk_size=8,
    )
    possible = {match.encoding for match in matches if _is_credible(match)}
    return next((name.replace("_", "-") for name in candidates if name in possible), None)


def _is_credible(match: charset_normalizer.CharsetMatch) -> bool:
    """Almost any bytes decode as UTF-16, so without a mark the text must be mostly Latin."""
    if match.encoding not in _UNMARKED:
        return True
    text = str(match)
    latin = len(text.encode("latin-1", "ignore"))
    return len(text) > 1 and latin > 0.6 * len(text) and "\0" not in text
