"""Warns of rows that hold less than they seem to: many rows as one, or paths in place of files."""

import re
from collections import Counter
from collections.abc import Sequence

from shardmill.schemas.columns.arrow_tree import Route, path_of
from shardmill.schemas.errors import quoted
from shardmill.sources.format import Note, SourceFile
from shardmill.sources.inference.evidence import Evidence

# Usual names of a list of rows. Where a split has many one-object files, no other list counts.
_USUAL_KEYS = {"data", "records", "rows", "items", "results", "examples", "value", "hits"}
_KEYS_COMPARED = 20


def notes_on_wrapped_rows(
    evidence: Sequence[Evidence], files: Sequence[SourceFile], rows: int
) -> list[Note]:
    """A warning if each JSON file was read as one row, but seems to hold many.

    `files` has the file of each piece that was read.
    """
    if any(file.format != "json" or file.detail.get("is_list") for file in files):
        return []
    if rows != len({file.order for file in files}):
        return []
    advice = _advice(evidence, is_alone=rows == len({file.split for file in files}))
    text = f"{files[0].name} is one JSON object, and is read as one row"
    return [Note(f"{text}. {advice}", warning=True)] if advice else []


def _advice(evidence: Sequence[Evidence], *, is_alone: bool) -> str | None:
    """How to get the rows out of a JSON object, or None if it doesn't seem to hold any.

    `is_alone` says that each split has just one such object.
    """
    kinds = {item.route: item.kind for item in evidence}
    lists = {
        "/".join(map(str, item.route)): item
        for item in evidence
        if item.kind == "list" and None not in item.route and item.longest > 1
    }
    of_objects = [name for name, own in lists.items() if kinds.get((*own.route, None)) == "object"]
    if is_alone and kinds.get(("images", None, "file_name")) and ("annotations",) in kinds:
        return "For a row for each image, set `format: coco`"
    if likely := [name for name in of_objects if is_alone or name.split("/")[-1] in _USUAL_KEYS]:
        name = max(
            likely, key=lambda name: (name.split("/")[-1] in _USUAL_KEYS, lists[name].entries)
        )
        return f"For a row for each of its {quoted(name)}, set `records: {name}` under `source`"
    tops = [route for route in kinds if len(route) == 1]
    if not is_alone:
        return None
    has_matrix = any(kinds.get((*own.route, None)) == "list" for own in lists.values())
    is_split = {("columns",), ("data",)} <= set(tops)
    if (
        len(lists) == len(tops) > 1
        and not is_split
        and len({n.longest for n in lists.values()}) == 1
    ):
        return f"If its lists are columns, add `explode: [{', '.join(lists)}]`"
    # Keys that are data have digits, or hold objects of much the same members.
    members = [{r[1] for r in kinds if r[:1] == top and r[1:]} for top in tops[:_KEYS_COMPARED]]
    are_ids = len(tops) > 2 and all(re.search(r"\d", str(top[0])) for top in tops)
    if has_matrix or is_split or are_ids or (len(tops) > 1 and set.intersection(*members) - {None}):
        return 'If it holds a table, write it as a list of rows, as with pandas\'s orient="records"'
    return None


def notes_on_absent_files(evidence: Sequence[Evidence]) -> list[Note]:
    """A warning for each Hugging Face image or sound column with rows that have only a path.

    Such a value holds either its `bytes`, or just a `path`.
    """
    counts = Counter[Route]()
    for item in evidence:
        counts[item.route] += item.count
    return [
        Note(
            f"some rows of {quoted(name := '/'.join(path_of(route[:-1])))} have a path and no "
            f"bytes, which count as missing. Declare `{name}/path` as a `file` to read those",
            warning=True,
        )
        for route, count in counts.items()
        if route[1:] and route[-1] == "bytes" and count < counts[(*route[:-1], "path")]
    ]
