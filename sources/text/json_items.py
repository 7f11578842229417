"""Rewrites a JSON array, or values that span lines, as JSON Lines.

The `json` module parses only whole documents, and the file may be larger than memory.
"""

import codecs
import collections
import json
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import IO

from shardmill.records.files import storage
from shardmill.schemas.columns.arrow_tree import MAX_DEPTH
from shardmill.schemas.errors import quoted, suggestion
from shardmill.sources.format import (
    MAX_RECORD_BYTES,
    SourceFile,
    Workspace,
)

_SPACE = re.compile(r"\s*")


def spool_as_json_lines(
    file: SourceFile, start: int, workspace: Workspace, records: str | None = None
) -> SourceFile:
    """Spools the file as JSON Lines, holding one item in memory at a time.

    `records` is the path to the list of rows in each of the file's objects.
    """
    path = storage.unique(workspace.scratch, "items")
    with storage.open_read(file.path) as source, storage.create(path) as copy:
        source.seek(start)
        items = Items(source, file)
        is_list = bool(records) or items.peek() == "["
        for item in items.under(records) if records else items:
            copy.write(on_one_line(item) + b"\n")
    return replace(file, path=path, detail=file.detail | {"items": True, "is_list": is_list})


def on_one_line(item: str) -> bytes:
    """The text of a value from `Items` as the file's own bytes, with spaces for its line ends."""
    return item.replace("\n", " ").replace("\r", " ").encode(errors="surrogateescape")


def reason_of(error: json.JSONDecodeError) -> str:
    return error.msg[0].lower() + error.msg[1:].removesuffix(" at").removesuffix(" starting")


class Items:
    """A streaming reader of JSON, which yields values as their unparsed text.

    Iterating gives each item of a top-level array, or each of a series of top-level values.
    """

    def __init__(self, source: IO[bytes], file: SourceFile) -> None:
        self._source, self._file = source, file
        self._decode = codecs.getincrementaldecoder("utf-8")("surrogateescape").decode
        self._parser = json.JSONDecoder(parse_int=str, parse_float=str)
        self._text, self._at, self._line = "", 0, 1

    def __iter__(self) -> Iterator[str]:
        if self.peek() != "[":
            while self.peek():
                yield self._item()
            return
        yield from self.entries()
        if self.peek():
            raise self._error("text follows the end of the array", self._at)

    def under(self, records: str) -> Iterator[str]:
        """The entries of the list at this path, in each of the file's objects."""
        while self.peek():
            paths, line = [], self._line + self._text.count("\n", 0, self._at)
            for path in self.lists() if self.peek() == "{" else ():
                paths.append(path)
                yield from self.entries() if path == records else ()
            if records not in paths:
                advice = suggestion(records, paths) if paths else "Leave `records` out."
                raise self._file.error(
                    f"`records`: there is no list {quoted(records)}. {advice}", line
                )

    def lists(self, prefix: str = "") -> Iterator[str]:
        """Walks an object, and yields the path of each list. The caller may take its `entries`."""
        if prefix.count("/") > MAX_DEPTH:
            raise self._error(f"it nests over {MAX_DEPTH} levels deep", self._at)
        for _ in self._members("{", "}"):
            if self.peek() != '"':
                raise self._error("expecting a key", self._at)
            path = prefix + json.loads(self._item())
            if not self._take(":"):
                raise self._error("expecting `:`", self._at)
            if self.peek() == "{":
                yield from self.lists(f"{path}/")
            elif self.peek() == "[":
                yield path
                collections.deque(self.entries() if self.peek() == "[" else (), 0)
            else:
                self._item()

    def entries(self) -> Iterator[str]:
        """The text of each entry of the list that comes next."""
        return (self._item() for _ in self._members("[", "]"))

    def _members(self, opening: str, closing: str) -> Iterator[None]:
        """Stops at each member of a list or an object, for the caller to take it."""
        self._take(opening)
        more = not self._take(closing)
        while more:
            yield
            more = self._take(",")
            if not more and not self._take(closing):
                raise self._error(f"expecting `,` or `{closing}`", self._at)

    def _item(self) -> str:
        """Takes the next whole value, and returns its text."""
        self.peek()
        while True:
            try:
                end = self._parser.raw_decode(self._text, self._at)[1]
                if end < len(self._text) or not self._read():
                    item, self._at = self._text[self._at : end], end
                    return item
            except json.JSONDecodeError as error:
                cut_short = error.pos > len(self._text) - 16 or "Unterminated" in error.msg
                if not (cut_short and self._read()):
                    raise self._error(reason_of(error), error.pos) from None
            except RecursionError:
                raise self._error(f"it nests over {MAX_DEPTH} levels deep", self._at) from None

    def peek(self) -> str:
        """Skips whitespace, and returns the next character without taking it; "" at the end."""
        while True:
            self._at = _SPACE.match(self._text, self._at).end()  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._read():
                return self._text[self._at : self._at + 1]

    def _take(self, mark: str) -> bool:
        found = self.peek() == mark
        self._at += found
        return found

    def _read(self) -> bool:
        """Reads more of the file into the buffer. Returns False at the end of the file."""
        held = len(self._text) - self._at
        if held > MAX_RECORD_BYTES:
            raise self._file.error(
                f"a record is over {MAX_RECORD_BYTES >> 20} MiB long. If it is an object that "
                "holds the rows, name their key in `records`.",
                self._line,
            )
        if not (data := self._source.read(max(1 << 20, held))):
            return False
        self._line += self._text.count("\n", 0, self._at)
        self._text, self._at = self._text[self._at :] + self._decode(data), 0
        return True

    def _error(self, reason: str, position: int) -> Exception:
        line = self._line + self._text.count("\n", 0, position)
        return self._file.error(f"this is not JSON: {reason}. Fix it there.", line)
