"""COCO's annotation files: a row for each image, with its picture and its objects.

A file lists images and annotations apart, and may be larger than memory, so SQLite pairs them.
"""

import contextlib
import itertools
import json
import math
import os
import sqlite3
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from shardmill.records.files import storage
from shardmill.schemas.errors import quoted
from shardmill.schemas.spec.model import FormatOptions, PathName
from shardmill.sources import unpacking
from shardmill.sources.format import Piece, SourceFile, Workspace
from shardmill.sources.formats.coco_rows import IMAGE, row_of, typed
from shardmill.sources.media import GROUP_FILES, Loader, with_decoding_cost
from shardmill.sources.parsed_rows import parsed_rows
from shardmill.sources.spooling import Batches, SpooledFormat
from shardmill.sources.text import encodings, text_lines
from shardmill.sources.text.json_items import Items, on_one_line
from shardmill.sources.text.options import TextOptions
from shardmill.user_code.references import CodeFinder

_LISTS = ("images", "annotations", "categories")


class CocoOptions(TextOptions):
    images: PathName | None = None


class Coco(SpooledFormat):
    """COCO annotation files.

    `open` writes a scratch file with a line for each image, which holds the image's entry and its
    annotations. A piece is a range of those lines.
    """

    name = "coco"
    options = CocoOptions
    has_header = False
    names_files = True
    expansion = math.inf
    traits = frozenset({"written_numbers"})
    unit = "image"

    def resolve(self, options: FormatOptions, finder: CodeFinder, where: str) -> Any:
        folder = options.own(CocoOptions).images
        return folder and storage.locate(folder, finder.spec_file.folder)

    def arrange(self, files: Sequence[SourceFile]) -> Sequence[SourceFile]:
        """Leaves out the pictures that lie in a folder with their annotations."""
        return [f for f in files if unpacking.plain_name(f.path).endswith(".json")] or files

    def open(self, file: SourceFile, workspace: Workspace) -> list[Piece]:
        folder = file.resolved.get(self.name) or os.path.dirname(storage.locate(file.name))
        file, start = text_lines.spool_as_utf8(file, workspace)
        path, cuts = storage.unique(workspace.scratch, "images"), [0]
        # With no name, SQLite keeps what outgrows its cache in a temporary file.
        with contextlib.closing(sqlite3.connect("")) as database, storage.create(path) as copy:
            keys = _load_tables(database, file, start)
            categories = database.execute("select id, entry from categories")
            names = {key: json.loads(entry).get("name") for key, entry in categories}
            for number, line in enumerate(_image_lines(database, file), 1):
                copy.write(line)
                if number % GROUP_FILES == 0:
                    cuts.append(copy.tell())
            if copy.tell() > cuts[-1]:
                cuts.append(copy.tell())
        detail = {"folder": folder, "categories": names, "keys": keys}
        file = replace(file, path=path, detail=detail)
        return [Piece(file, start, stop, stop - start) for start, stop in itertools.pairwise(cuts)]

    def scan(self, piece: Piece, workspace: Workspace) -> Iterator[Piece]:
        return (with_decoding_cost(own, workspace) for own in super().scan(piece, workspace))

    def decode(self, piece: Piece, workspace: Workspace) -> Batches:
        file, needs = piece.file, piece.file.needs
        loader = None if IMAGE in needs.unused else Loader("image", IMAGE not in needs.decoded)
        lines = storage.read_exactly(file.path, piece.start, piece.stop - piece.start).splitlines()
        size, fix = 0, "fix it"

        def parse(line: bytes) -> dict[str, Any]:
            nonlocal size
            row = row_of(line, loader, file.detail["folder"], file.detail["categories"])
            size += len(line) + len(row[IMAGE] or b"")
            return row

        def until_full() -> Iterator[bytes]:
            while lines and size < workspace.piece_bytes:
                yield lines.pop(0)

        while lines:
            size = 0
            tables, faults = parsed_rows(until_full(), parse, fix, needs)
            yield [(typed(table, file.detail["keys"]), rows) for table, rows in tables], faults


def _load_tables(database: sqlite3.Connection, file: SourceFile, start: int) -> list[str]:
    """Loads the file's images, annotations and categories into a database table each.

    A table holds each entry's JSON text, and the id by which the entry is looked up.

    Returns all keys that annotations have.
    """
    for name in _LISTS:
        database.execute(f"create table {name} (id text, entry blob)")
    found, keys = [], dict[str, None]()

    def keyed(text: str, name: str) -> tuple[str, bytes]:
        entry, key = json.loads(text), "image_id" if name == "annotations" else "id"
        if not isinstance(entry, dict) or key not in entry:
            raise file.error(f'an entry of "{name}" has no "{key}": {quoted(text)}. Give it one.')
        keys.update(dict.fromkeys(entry if name == "annotations" else ()))
        if not text_lines.is_utf8(line := on_one_line(text)):
            sample = encodings.sample_of(line)
            raise file.error(f"{encodings.not_utf8(sample, encodings.guess(sample))}.")
        return str(entry[key]), line

    with storage.open_read(file.path) as source:
        source.seek(start)
        items = Items(source, file)
        for name in items.lists() if items.peek() == "{" else ():
            found.append(name)
            if name in _LISTS:
                entries = (keyed(text, name) for text in items.entries())
                database.executemany(f"insert into {name} values (?, ?)", entries)
        if "images" not in found or items.peek():
            raise file.error(
                'this is not one JSON object with a list of "images", as COCO\'s files are. '
                "Check the path, or remove `format`."
            )
    for name in _LISTS:
        database.execute(f"create index {name}_ids on {name} (id)")
    return list(keys) or ["id", "category_id"]


def _image_lines(database: sqlite3.Connection, file: SourceFile) -> Iterator[bytes]:
    """For each image in order, a line with its entry and its annotations."""
    for name in ("images", "categories"):
        repeated = f"select id from {name} group by id having count(*) > 1"
        if first := database.execute(repeated).fetchone():
            raise file.error(f'two of its "{name}" have the id {first[0]}. Give each its own.')
    lost = "select id from annotations where id not in (select id from images)"
    if first := database.execute(lost).fetchone():
        raise file.error(
            f"an annotation is for the image {first[0]}, which it doesn't list. "
            "List the image, or remove its annotations."
        )
    for key, image in database.execute("select id, entry from images order by rowid"):
        query = "select entry from annotations where id = ? order by rowid"
        texts = [text for (text,) in database.execute(query, [key])]
        yield b"[%b, [%b]]\n" % (image, b", ".join(texts))
