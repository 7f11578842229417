"""A set of JSON values that a build can change without writing all of it again.

The values lie in pages, one a line. A page of a higher level lists pages of the level below. Pages
never change: a build writes anew the few that it touches, and lists the others where they lie. So
what it stores grows only with the logarithm of the set's size.
"""

import functools
import itertools
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from shardmill.records.files import storage
from shardmill.records.manifest import ListedFile, Stored

# A page is full with this many lines, or this many bytes.
_LINES, _BYTES = 8, 64 << 10


@dataclass(frozen=True)
class Page:
    """One file of JSON lines. At level 0 they are values, and above it links to `children`."""

    file: ListedFile
    level: int
    lines: tuple[str, ...]
    children: tuple["Page", ...] = ()

    @property
    def link(self) -> dict[str, Any]:
        """The entry that refers to this page, in a manifest or in the page above."""
        return {**vars(self.file), "level": self.level}

    @functools.cached_property
    def values(self) -> tuple[str, ...]:
        """The lines of all pages of level 0 at or below it."""
        below = (line for child in self.children for line in child.values)
        return tuple(below) if self.level else self.lines


def read_pages(
    stored: Stored, links: Sequence[dict[str, Any]], known: dict[str, Page] | None = None
) -> list[Page]:
    """Reads the linked pages and all pages below them. `known` caches pages by their path."""
    known = {} if known is None else known
    new = {stored.path(link["path"]): link for link in links if link["path"] not in known}

    def read(path: str) -> tuple[str, ...]:
        return tuple(stored.read_listed(ListedFile.of(new[path])).decode().splitlines())

    lines = dict(zip(new, storage.for_each(read, new), strict=True))
    below = {path: list(map(json.loads, lines[path])) for path in new if new[path]["level"]}
    if below:
        read_pages(stored, list(itertools.chain(*below.values())), known)
    for path, link in new.items():
        children = tuple(known[child["path"]] for child in below.get(path, ()))
        known[link["path"]] = Page(ListedFile.of(link), link["level"], lines[path], children)
    return [known[link["path"]] for link in links]


def values_in(pages: Iterable[Page]) -> list[Any]:
    """The parsed values in these pages and all pages below them, in no particular order."""
    return list(json.loads(f"[{','.join(line for page in pages for line in page.values)}]"))


def files_of(pages: Iterable[Page]) -> Iterator[ListedFile]:
    for page in pages:
        yield page.file
        yield from files_of(page.children)


def write_pages(
    values: Iterable[Any], old: Sequence[Page], write: Callable[[int, bytes], ListedFile]
) -> tuple[dict[str, Any], ...]:
    """Stores exactly `values`, and returns the links to the top pages.

    Pages of `old` are reused where possible. `write` is called for each new page, with a unique
    number and the page's content.
    """
    numbers = itertools.count()

    def write_page(level: int, lines: Sequence[str], children: Sequence[Page] = ()) -> Page:
        file = write(next(numbers), "".join(f"{line}\n" for line in lines).encode())
        return Page(file, level, tuple(lines), tuple(children))

    wanted = dict.fromkeys(map(_line, values))
    kept = [page for page in _intact(old, wanted) if _is_full(page.lines)]
    held = {line for page in kept for line in page.values}
    last: list[str] = []
    for line in (line for line in wanted if line not in held):
        last.append(line)
        if _is_full(last):
            kept.append(write_page(0, last))
            last = []
    top, level = [write_page(0, last)] if last else [], 0
    while kept:
        alike = [page for page in kept if page.level == level]
        kept = [page for page in kept if page.level > level]
        level, grouped = level + 1, len(alike) // _LINES * _LINES
        for some in (alike[at : at + _LINES] for at in range(0, grouped, _LINES)):
            kept.append(write_page(level, [_line(page.link) for page in some], some))
        top = alike[grouped:] + top
    return tuple(page.link for page in top)


def _intact(pages: Iterable[Page], wanted: dict[str, None]) -> Iterator[Page]:
    """The highest pages, among these and those below them, whose values are all still wanted."""
    for page in pages:
        is_intact = all(line in wanted for line in page.values)
        yield from [page] if is_intact else _intact(page.children, wanted)


def _is_full(lines: Sequence[str]) -> bool:
    return len(lines) >= _LINES or sum(map(len, lines)) >= _BYTES


def _line(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"))
