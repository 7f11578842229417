"""Cuts a text file into pieces that each start at a line, and finds its encoding.

A byte offset tells neither the line number nor the encoding. So ranges are first scanned in
parallel, and what they report is then chained from the start of the file.
"""

import codecs
import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from shardmill.records.files import storage
from shardmill.sources.format import (
    MAX_RECORD_BYTES,
    Format,
    Note,
    Piece,
    SourceFile,
    Workspace,
)
from shardmill.sources.text import encodings
from shardmill.sources.text.options import TextOptions

LINE_END = re.compile(rb"\r\n?|\n")
_SEARCH_BYTES = 1 << 16
_SAMPLE_LINES = 200


class LineFormat(Format):
    """A format in which no row spans lines. Its `open` must return the result of `ranges`."""

    def scan(self, piece: Piece, workspace: Workspace) -> Iterator[Piece]:
        yield scan_range(piece)[0]

    def settle(self, pieces: Sequence[Piece]) -> list[Piece]:
        return [replace(piece, scan=None) for piece in numbered(pieces)]


def spool_as_utf8(file: SourceFile, workspace: Workspace) -> tuple[SourceFile, int]:
    """Writes a UTF-8 copy of a file in UTF-16, UTF-32 or a declared encoding.

    Returns the copy, or else the file itself, and the offset of its text after any byte-order mark.
    Windows-1252 isn't known until every range is scanned, so `read_text` converts that.
    """
    start = storage.read_range(file.path, 0, _SEARCH_BYTES)
    declared = file.options.own(TextOptions).encoding
    encoding = declared or encodings.wide_encoding(start)
    if encoding in (None, "utf-8", "utf-8-sig"):
        marked = start.startswith(codecs.BOM_UTF8)
        certain = marked or encoding is not None
        detail = {"utf8": certain}
        # Text in another encoding is refused now, before its header is misread. A NUL is for the
        # format to explain, since the file may not be text at all.
        if not certain and b"\0" not in start:
            is_whole = len(start) < _SEARCH_BYTES
            found = _beyond_ascii(start if is_whole else encodings.without_cut_character(start))
            detail["starts_in_1252"] = _is_windows_1252([found], file)
        return replace(file, detail=file.detail | detail), 3 if marked else 0
    assert encoding is not None
    path = storage.unique(workspace.scratch, "utf8")
    decoder = codecs.getincrementaldecoder(encoding)()
    line = 1
    with storage.open_read(file.path) as source, storage.create(path) as copy:
        while True:
            data = source.read(1 << 20)
            try:
                text = decoder.decode(data, final=not data)
            except UnicodeError as error:
                before = getattr(error, "object", b"")[: getattr(error, "start", 0)]
                raise file.error(
                    f"this is not valid {encoding}. Set `encoding` to the file's own.",
                    line + before.count(b"\n"),
                ) from None
            line += text.count("\n")
            copy.write((text if copy.tell() else text.removeprefix("\ufeff")).encode())
            if not data:
                break
    notes = () if declared else (Note(f"read as {encoding.upper()}"),)
    return replace(
        file, path=path, detail=file.detail | {"utf8": True}, notes=file.notes + notes
    ), 0


def end_of(file: SourceFile) -> int:
    """The offset at which a file's rows end: before a table's footer, or else at its end."""
    return int(file.detail["end"]) if "end" in file.detail else storage.size(file.path)


def ranges(file: SourceFile, start: int, line: int, workspace: Workspace) -> list[Piece]:
    """Equal byte ranges from `start`, which is the start of line `line`, to the end of the rows."""
    length = end_of(file) - start
    count = max(1, -(-length // workspace.piece_bytes))
    cuts = [start + length * number // count for number in range(count + 1)]
    return [Piece(file, cuts[n], cuts[n + 1], 0, line, scan=n == 0) for n in range(count)]


def scan_range(piece: Piece) -> tuple[Piece, bytes]:
    """Moves both ends of a range on to the next line start. Returns the piece and its bytes.

    The piece's `scan` has its number of lines, and what `_beyond_ascii` found.
    """
    # One read has the range, and as a rule also the ends of the lines that it begins and ends in.
    first, path = max(piece.start - 1, 0), piece.file.path
    near = storage.read_range(path, first, piece.stop - first + _SEARCH_BYTES)

    def line_start(offset: int) -> int:
        end = LINE_END.search(near, max(offset - 1, 0) - first)
        return (
            first + end.end() if end and end.end() < len(near) else _line_start(piece.file, offset)
        )

    start = piece.start if piece.scan else line_start(piece.start)
    stop = max(start, line_start(piece.stop))
    data = near[start - first : stop - first]
    if len(data) < stop - start:
        data = storage.read_exactly(path, start, stop - start)
    scan = {"lines": count_lines(data), **_beyond_ascii(b"" if piece.file.detail["utf8"] else data)}
    return replace(piece, start=start, stop=stop, scan=scan), data


def numbered(pieces: Sequence[Piece]) -> Iterator[Piece]:
    """Gives a file's scanned ranges their first line numbers, and settles the file's encoding."""
    file, line = pieces[0].file, pieces[0].line
    if _is_windows_1252([piece.scan for piece in pieces], file):
        note = Note("not UTF-8, so read as Windows-1252; `encoding` names another", warning=True)
        file = replace(file, detail=file.detail | {"cp1252": True}, notes=(*file.notes, note))
    for piece in pieces:
        if piece.stop > piece.start or piece is pieces[0]:
            yield replace(piece, file=file, line=line, size=piece.stop - piece.start)
        line += piece.scan["lines"]


def _beyond_ascii(data: bytes) -> dict[str, Any]:
    """Counts the bytes beyond ASCII that are valid UTF-8 and those that aren't, with a sample."""
    if data.isascii():
        return {"valid": 0, "invalid": 0}
    invalid = 0 if is_utf8(data) else len(data) - len(data.decode(errors="ignore").encode())
    valid = int(np.count_nonzero(np.frombuffer(data, np.uint8) > 127)) - invalid
    lines = itertools.filterfalse(is_utf8, data.splitlines() if invalid else ())
    sample = encodings.sample_of(b"\n".join(itertools.islice(lines, _SAMPLE_LINES)))
    return {"valid": valid, "invalid": invalid, "sample": sample.hex()}


def _is_windows_1252(scans: Sequence[dict[str, Any]], file: SourceFile) -> bool:
    """Whether a file is in Windows-1252 and not in UTF-8. Raises if it is in neither.

    A few bad bytes in UTF-8 are only damage, which rejects their rows.
    """
    is_known = file.detail.get(
        "starts_in_1252", False
    )  # Perhaps from a header, which no range has.
    valid, invalid = (sum(scan[key] for scan in scans) for key in ("valid", "invalid"))
    if 2 * invalid <= valid:
        return is_known and not valid
    if not is_known:
        samples = (bytes.fromhex(scan["sample"]) for scan in scans if scan["invalid"])
        sample = encodings.sample_of(b"\n".join(itertools.islice(samples, _SAMPLE_LINES)))
        if (guessed := encodings.guess(sample)) != encodings.WINDOWS_1252:
            raise file.error(
                f"{encodings.not_utf8(sample, guessed)}. If only some rows are damaged, "
                "`encoding: utf-8` rejects just those."
            )
    return not valid


def head_text(line: bytes) -> str:
    """One of a file's first lines, which `spool_as_utf8` has left in UTF-8 or Windows-1252."""
    return line.decode("utf-8" if is_utf8(line) else encodings.WINDOWS_1252, "replace")


def read_text(piece: Piece) -> bytes:
    """A piece's bytes in UTF-8. Invalid bytes are kept, so that their rows can be rejected."""
    data = storage.read_exactly(piece.file.path, piece.start, piece.stop - piece.start)
    if piece.file.detail.get("cp1252"):
        text = data.decode(encodings.WINDOWS_1252, "surrogateescape")
        return text.encode("utf-8", "surrogateescape")
    return data


def is_utf8(data: bytes) -> bool:
    try:
        return data.isascii() or bool(data.decode())
    except UnicodeDecodeError:
        return False


def count_lines(data: bytes) -> int:
    returns = data.count(b"\r") - data.count(b"\r\n") if b"\r" in data else 0
    return int(np.count_nonzero(np.frombuffer(data, np.uint8) == 10)) + returns


def line_ends(data: np.ndarray) -> np.ndarray:
    """The position of the last byte of each line end."""
    feeds, returns = data == 10, data == 13
    returns[:-1] &= ~feeds[1:]
    return np.flatnonzero(feeds | returns)


def too_long(file: SourceFile, line: int | None = None) -> Exception:
    return file.error(
        f"a record is over {MAX_RECORD_BYTES >> 20} MiB long. "
        "Look for a quote that is never closed, and check that `format` is right.",
        line,
    )


def _line_start(file: SourceFile, offset: int) -> int:
    """The first line start at or after `offset`; the file's end if there is none."""
    position = max(offset - 1, 0)
    while position - offset < MAX_RECORD_BYTES:
        # One byte more shows whether a carriage return at the end has its line feed.
        data = storage.read_range(file.path, position, _SEARCH_BYTES + 1)
        if (end := LINE_END.search(data)) and end.start() < _SEARCH_BYTES:
            return position + end.end()
        if len(data) <= _SEARCH_BYTES:
            return position + len(data)
        position += _SEARCH_BYTES
    raise too_long(file)
