"""Refuses rows that hold less than they seem to: many rows as one, or paths in place of files."""

import re
from collections.abc import Sequence

from shardmill.schemas.columns.arrow_tree import path_of
from shardmill.schemas.dtypes import BYTES
from shardmill.schemas.errors import DataError, quoted
from shardmill.sources.format import SourceFile
from shardmill.sources.inference.evidence import Evidence, Hints

# Usual names of a list of rows. Where a split has many one-object files, no other list counts.
_USUAL_KEYS = {"data", "records", "rows", "items", "results", "examples", "value", "hits"}
_KEYS_COMPARED = 20
# An object with an id of its own, such as an order with its items, is a row and not a page.
_ID_KEY = re.compile(r"(?!request)(.*_)?(id|ID)|(?!request).*[a-z]Id")


def check_wrapped_rows(
    evidence: Sequence[Evidence], files: Sequence[SourceFile], rows: int
) -> None:
    """Raises if each JSON file was read as one row, but seems to hold many.

    `files` has the file of each piece that was read.
    """
    if any(file.format != "json" or file.detail.get("is_list") for file in files):
        return
    if rows != len({file.order for file in files}):
        return
    if advice := _advice(evidence, is_alone=rows == len({file.split for file in files})):
        raise files[0].error(
            f"it is one JSON object, but seems to hold many rows.\n{advice}. "
            "If the object is one row, set `format: jsonl`."
        )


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
    tops = [route for route in kinds if len(route) == 1]
    has_pictures = any(("images", None, key) in kinds for key in ("file_name", "coco_url"))
    if has_pictures and ("annotations",) in kinds:
        return "For a row for each image, set `format: coco`"
    if not is_alone and any(_ID_KEY.fullmatch(str(top[0])) for top in tops):
        return None
    if likely := [name for name in of_objects if is_alone or name.split("/")[-1] in _USUAL_KEYS]:
        name = max(
            likely, key=lambda name: (name.split("/")[-1] in _USUAL_KEYS, lists[name].entries)
        )
        return f"For a row for each of its {quoted(name)}, set `records: {name}` under `source`"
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


def check_embedded_files(evidence: Sequence[Evidence], hints: Hints) -> None:
    """Raises if some of a Hugging Face column's images or sounds are stored only by their path."""
    values = [item for item in evidence if item.route[1:] and item.route[-1] in ("bytes", "path")]
    for parent in dict.fromkeys(item.route[:-1] for item in values):
        contents, paths = (
            [item for item in values if item.route == (*parent, key)] for key in ("bytes", "path")
        )
        if not any(own.dtype == BYTES for item in contents for own, _ in item.typed):
            continue
        name = "/".join(path_of(parent))
        is_settled = hints.of((*parent, "path")).file or hints.of((*parent, "bytes")).optional
        is_lacking = sum(item.count for item in contents) < sum(item.count for item in paths)
        if is_lacking and not is_settled and f"{name}/bytes" not in hints.unused:
            raise DataError(
                f"Some rows of {quoted(name)} have a path and no bytes.\nTo read those files, "
                f"declare `{name}/path: {{file: bytes}}` under `features`. To count them as "
                f"missing, declare `{name}/bytes: {{optional: true}}`."
            )
