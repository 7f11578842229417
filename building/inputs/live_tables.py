"""Sources that aren't files, but queries and lake tables: what an append reads of them.

The manifest's `origin` has the version of each under `tables`. A query has none, and is known by a
hash of its parameters and one of its text and connection.
"""

import itertools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any

from shardmill.building.incremental.previous_build import PreviousBuild
from shardmill.building.inputs.request import BuildRequest
from shardmill.schemas.errors import DataError
from shardmill.sources.format import Note, SourceFile, Workspace
from shardmill.sources.registry import FORMATS, format_of

# For each table by name, its `version` and its `id`.
Versions = dict[str, dict[str, Any]]
_SEVERAL_VERSIONS = "several_versions"


def are_live(files: Sequence[SourceFile], request: BuildRequest) -> bool:
    """Whether the source is queries or lake tables. Raises if it mixes those with files."""
    kinds = {format_of(file).is_live for file in files}
    if len(kinds) > 1:
        raise request.spec_file.error(
            ("source",), "this has both files and a query or a lake table. Give one kind."
        )
    return kinds == {True}


def versions_of(tables: Sequence[SourceFile]) -> Versions:
    """Each query's or lake table's entry. One that is named at several versions is marked so."""
    found: Versions = {}
    for detail in (table.detail for table in tables if format_of(table).is_live):
        own = {key: detail[key] for key in ("version", "id") if detail.get(key) is not None}
        is_alike = found.get(detail["name"], own) == own
        found[detail["name"]] = own if is_alike else own | {_SEVERAL_VERSIONS: True}
    return found


def recorded(previous: PreviousBuild, now: Versions) -> Versions:
    """The versions of the tables that an append's dataset has taken in.

    A table that has moved is known by its id, and is listed under the name that it has in `now`.
    """
    stored = previous.current if previous.keeps_rows else None
    names = {own["id"]: name for name, own in now.items() if "id" in own}
    before = stored.manifest.origin.get("tables", {}) if stored else {}
    return {names.get(own.get("id"), name): own for name, own in before.items()}


def replaces_all(now: Versions, previous: PreviousBuild) -> bool:
    """Whether --replace rebuilds the whole dataset.

    It does if `now` has only lake tables, and the dataset has taken in nothing but those.
    """
    before = recorded(previous, now)
    return bool(
        before and now and all(now.values()) and before.keys() <= now.keys() and not previous.held
    )


def with_query_partitions(
    tables: Versions, now: Versions, partitions: Sequence[str], *, replaced: bool
) -> tuple[Versions, list[Note]]:
    """Adds to `tables` the partitions that the queries in `now` gave rows to.

    An earlier query is forgotten once all of its partitions have been replaced.
    """
    tables = tables | {name: {"partitions": partitions} for name in now if not now[name]}
    others = (name for name in tables if name not in now and replaced)
    gone = [name for name in others if {*partitions} & {*tables[name].get("partitions", ())}]
    text = (
        f"the replaced partitions had rows of {len(gone):,} other query(s) or parameters. Append "
        "those again if you want them back"
    )
    whole = [name for name in gone if {*tables[name]["partitions"]} <= {*partitions}]
    kept = {name: own for name, own in tables.items() if name not in whole}
    text += "" if whole == gone else ", with --replace if they fed further partitions"
    return kept, [Note(text, warning=True)] if gone else []


def unread(
    tables: Sequence[SourceFile], request: BuildRequest, previous: PreviousBuild
) -> tuple[list[SourceFile], list[Note]]:
    """The tables that may have rows which the dataset lacks."""
    before, found, notes = recorded(previous, now := versions_of(tables)), [], list[Note]()
    for table in tables:
        old, new = before.get(name := table.detail["name"]), now[name]
        if previous.is_append and versions_of([table])[name] != new:
            raise table.error(
                "the source names this table at two versions, and an append follows only one.\n"
                "Name one version, or build without --append."
            )
        if old is None and not request.replaces:
            _check_new(table, before, request, previous)
        if old is None or (request.replaces and (old != new or not new)):
            found.append(table)
        elif not new:
            text = f"{table.name} has been taken in with these parameters, so it isn't run again"
            notes.append(Note(text))
        elif old.get("id") != new["id"]:
            raise table.error(
                "this is another table than the one that the dataset took in from there.\n"
                "Build again without --append."
            )
        elif old.get(_SEVERAL_VERSIONS):
            raise table.error(
                "the dataset took in this table at two versions, and an append follows only one.\n"
                "Build again without --append, or add --replace if the dataset has partitions."
            )
        elif old != new:
            found.append(replace(table, detail=table.detail | {"since": old["version"]}))
    # Each partition is rebuilt from all of them.
    if request.appending.rebuild or (found and request.replaces):
        return list(tables), []
    return found, notes


def check_not_repeated(tables: Versions, now: Versions, partitions: Collection[str]) -> None:
    """Raises if one of these partitions has rows of another query with the same parameters."""
    for name in (name for name in now if not now[name]):
        for other in _rivals(name, tables.keys() - now.keys()):
            if not set(tables[other].get("partitions", ())).isdisjoint(partitions):
                raise _repeated("--replace to rebuild their partitions")


def _rivals(name: str, names: Collection[str]) -> list[str]:
    """The queries that have this one's parameters and split."""
    return [other for other in names if other.split()[:2] == name.split()[:2]]


def _repeated(remedy: str) -> DataError:
    return DataError(
        "The dataset took in these parameters with another query or connection, so rows that both "
        f"give would count twice.\nAdd {remedy}, or --keep true if these are other rows."
    )


def _check_new(
    table: SourceFile, before: Versions, request: BuildRequest, previous: PreviousBuild
) -> None:
    """Raises if the dataset may already have the rows of a table that seems new.

    With partitions, only a query's rows can tell, so `check_not_repeated` does that later.
    """
    name, seen = table.detail["name"], previous.seen.files if previous.seen else ()
    if table.path and any(path.startswith(f"{name}/") for path in seen):
        raise table.error(
            "the dataset took in this table's files as plain Parquet, so its rows would count "
            "twice.\nBuild once without --append."
        )
    if table.path or request.spec_file.spec.partition or request.appending.for_whole.kept:
        return
    if _rivals(name, before):
        raise _repeated("--rebuild true to store only this query's rows")


def notes_on_versions(*files: Sequence[SourceFile]) -> Iterator[Note]:
    for table in itertools.chain(*files):
        if format_of(table).is_live and (version := table.detail["version"]) is not None:
            since = table.detail.get("since")
            added = "" if since is None else f", less what it had in version {since}"
            yield Note(f"{table.name}: read version {version}{added}")


def snapshot_tables(
    tables: Sequence[Sequence[SourceFile]],
    workspace: Workspace,
    rows: int | None,
    *,
    may_be_empty: bool,
) -> list[list[SourceFile]]:
    """Replaces each query or lake table by the files that hold its rows now.

    `tables` has the source's files and then each side table's, and so does the result.
    """
    taken: dict[tuple[int, int], list[SourceFile]] = {}
    for format_ in (format_ for format_ in FORMATS.values() if format_.is_live):
        own = {
            (at, number): replace(file, detail=file.detail | {"is_source": not at})
            for at, files in enumerate(tables)
            for number, file in enumerate(files)
            if format_of(file) is format_
        }
        if own:
            taken |= zip(own, format_.take_snapshot([*own.values()], workspace, rows), strict=True)
    for (at, number), files in taken.items():
        if not files and (at or not may_be_empty):
            raise tables[at][number].error("this table has no rows. Check its `version`.")
    every = (
        [each for number, file in enumerate(files) for each in taken.get((at, number), [file])]
        for at, files in enumerate(tables)
    )
    return [[replace(f, order=(number, 0)) for number, f in enumerate(files)] for files in every]
