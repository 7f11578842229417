"""Notices a JSON file that was read as one row, and seems to hold many."""

from collections.abc import Sequence

from shardmill.schemas.errors import quoted
from shardmill.sources.format import Note, SourceFile
from shardmill.sources.inference.evidence import Evidence

# Among many files that are each one row, only a list of such a name is likely to hold the rows.
_USUAL_KEYS = {"data", "records", "rows", "items", "results", "examples", "value", "hits"}


def notes_on_wrapped_rows(
    evidence: Sequence[Evidence], files: Sequence[SourceFile], rows: int
) -> list[Note]:
    """`files` has the file of each piece that was read."""
    if any(file.format != "json" or file.detail.get("is_list") for file in files):
        return []
    if rows != len({file.order for file in files}):
        return []
    advice = _advice(evidence, is_alone=rows == len({file.split for file in files}))
    text = f"{files[0].name} is one JSON object, and is read as one row"
    return [Note(f"{text}. {advice}", warning=True)] if advice else []


def _advice(evidence: Sequence[Evidence], *, is_alone: bool) -> str | None:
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
    if not is_alone or len(tops) < 2:
        return None
    is_split = {("columns",), ("data",)} <= set(tops)
    if (
        not is_split
        and len(lists) == len(tops)
        and len({own.longest for own in lists.values()}) == 1
    ):
        return f"If its lists are columns, add `explode: [{', '.join(lists)}]`"
    members = {frozenset(r[1] for r in kinds if r[:1] == top and r[1:]) for top in tops}
    is_keyed = len(members) == 1 and all(kinds[top] == "object" for top in tops)
    if is_keyed or is_split:
        return 'If it holds a table, write it as a list of rows, as with pandas\'s orient="records"'
    return None
