"""What `--append` asks of a spec: that new rows are made just as the dataset's old ones were."""

from collections import Counter
from collections.abc import Container, Iterator, Sequence
from dataclasses import replace
from typing import Any

from shardmill.building.incremental.fitted_from import FittedBuild, map_identities
from shardmill.building.incremental.kept_types import SourceTypes
from shardmill.building.incremental.saved_files import saved_spec
from shardmill.records.example.layout import layout_of
from shardmill.records.files import storage
from shardmill.records.manifest import Split, Stored
from shardmill.rows.operations.filtering import is_function
from shardmill.schemas import nests
from shardmill.schemas.errors import DataError, UsageError, listed, quoted
from shardmill.schemas.features import RowSchema
from shardmill.schemas.spec.file import SpecFile
from shardmill.schemas.spec.model import Declared, Partition, Spec, as_list
from shardmill.schemas.spec.objects import with_code_named
from shardmill.sources.format import Note
from shardmill.user_code.references import is_reference

# Rows made under other values of these wouldn't belong with the old ones.
_FIXED = (
    "features", "map", "history", "splits", "sample", "windows", "explode", "group", "pack",
    "transforms", "preprocessing_fn", "fitted_from", "drop", "label", "partition",
)  # fmt: skip


def continued(spec_file: SpecFile, stored: Stored) -> SpecFile:
    """The spec of an append, completed from the one that the dataset was built with.

    Data that is given with no spec takes the whole of the dataset's. Raises if the two specs differ
    in a key that must stay the same, or if code would run that only the dataset's names.
    """
    if stored.manifest.adopted:
        raise UsageError(
            f"{storage.shown(stored.root)} describes adopted files, and can't be appended to. "
            "Adopt the old and the new files together."
        )
    before, given = saved_spec(stored), spec_file.saved
    # More columns may be dropped, so long as the dataset doesn't hold them.
    dropped = spec_file.spec.drop
    if set(as_list(before.get("drop") or [])) <= set(dropped):
        held = stored.manifest.schema.structure
        given = given if any(nests.find(held, name) for name in dropped) else given | {"drop": []}
    if map_identities(given) == map_identities(before):
        given["map"] = []
    if _partition_column(given) == _partition_column(before):  # `retain` may change.
        given["partition"] = None
    features = _joint_features(given.get("features") or {}, before.get("features") or {}, stored)
    if features is not None:
        given["features"] = None
    if changed := [key for key in _FIXED if given.get(key) and spec_file.differs(key, before)]:
        raise spec_file.error(
            (changed[0],),
            f"this differs from the spec of {storage.shown(stored.root)}, which --append keeps. "
            "Undo the change, or build again without --append.",
        )
    is_bare = not spec_file.lines and spec_file.data.keys() <= {"source"}
    data = {key: value for key, value in before.items() if key in _FIXED or is_bare}
    data |= {key: value for key, value in spec_file.data.items() if value or key not in data}
    data |= {"features": features} if features else {}
    if is_bare and _is_paths(data.get("source")) and isinstance(before.get("source"), dict):
        data["source"] = before["source"] | data["source"]
    whole = spec_file.with_data(data)
    named = set(_code_in(spec_file))
    for key, reference in (own for own in _code_in(whole) if own not in named):
        raise UsageError(
            f"{storage.shown(stored.root)} was built with {quoted(reference)} in its `{key}`, and "
            f"code runs only if your own spec names it.\nAppend with a spec that has this `{key}`."
        )
    return whole


def _code_in(spec_file: SpecFile) -> Iterator[tuple[str, Any]]:
    """Each piece of a user's code that an append runs, with the key that names it."""
    spec, source = spec_file.spec, spec_file.spec.source
    tables: dict[str, Sequence[Any]] = {
        "source": [source, *source.path.values()] if source else [],
        "join": spec.join,
    }
    found = [
        *(("map", entry.function) for entry in spec.map if entry.function),
        *(("filter", entry) for entry in spec.filter if is_function(entry)),
        *((key, t.format) for key in tables for t in tables[key] if is_reference(t.format)),
    ]
    return ((key, with_code_named(reference)) for key, reference in found)


def _partition_column(saved: dict[str, Any]) -> str | None:
    return Partition.model_validate(saved["partition"]).by if saved.get("partition") else None


def _joint_features(
    given: dict[str, Any], before: dict[str, Any], stored: Stored
) -> dict[str, Any] | None:
    """Merges the new spec's `features` with the dataset's.

    Returns None unless they differ only in optional columns that one of them lacks.
    """
    joint = before | given
    alone = given.keys() ^ before.keys()
    if any(before[name] != joint[name] for name in before) or not given:
        return None
    if not all(Declared.model_validate(joint[name]).optional for name in alone):
        return None
    added = given.keys() - before.keys()
    types = FittedBuild.of(stored, is_continued=True).types() if added else None
    return None if types and any(name in types.schema for name in added) else joint


def check_columns(
    source: RowSchema, known: Container[str], spec: Spec, fitted: FittedBuild
) -> None:
    """Refuses a column that the dataset lacks, unless it is declared as optional."""
    optional = {
        name for name, declared in spec.features.items() if declared.optional and "/" not in name
    }
    if new := [name for name in source.names if name not in known and name not in optional]:
        raise DataError(
            f"The new rows have {listed(new)}, which {storage.shown(fitted.stored.root)} lacks.\n"
            "Declare that as `optional: true` under `features` if it is a top-level column, add it "
            "to `drop`, or build again without --append."
        )


def with_late_features(schema: RowSchema, old: RowSchema) -> RowSchema:
    """The features to write, marked and ordered so that old and new records parse alike."""
    features = (
        replace(f, is_late=old[f.name].is_late if f.name in old else not f.is_scalar)
        for f in schema.features
    )
    places = {name: at for at, name in enumerate(old.by_name)}
    ordered = sorted(features, key=lambda feature: places.get(feature.name, len(places)))
    whole, before = layout_of(old.updated(ordered)), layout_of(old)
    if taken := [s.key for name in before for s in before[name] if s not in whole[name]]:
        raise DataError(
            f"The new column {quoted(taken[0])} is also a key of the old records. Rename it."
        )
    return replace(schema, features=tuple(ordered))


def old_split(name: str, schema: RowSchema, stored: Stored) -> Split:
    """A split of the earlier build, with the features that `schema` adds counted as missing."""
    split = stored.manifest.splits[name]
    added = {
        n: split.rows for n in schema.by_name if n not in stored.manifest.schema and split.rows
    }
    return replace(split, missing=dict(sorted((split.missing | added).items())))


def with_old_columns(new: SourceTypes, old: SourceTypes | None) -> SourceTypes:
    """Adds the types of the columns that only the old rows have, such as a label of `train`."""
    if old is None or all(name in new.schema for name in old.schema.names):
        return new
    schema = old.schema.updated(new.schema.features)
    columns = {column.feature.name: column for column in (*old.columns, *new.columns)}
    ordered = tuple(columns[feature.name] for feature in schema.features)
    return SourceTypes(schema, ordered, old.declared | new.declared)


def grown_split(
    name: str, new: Split, written: RowSchema, schema: RowSchema, stored: Stored
) -> Split:
    """A split's old shards and then its new ones, which must hold the same features.

    `written` has the features of the new rows, and `schema` those of the whole dataset.
    """
    absent = tuple(n for n in schema.by_name if n in new.absent or n not in written)
    if name not in stored.manifest.splits:
        return replace(new, absent=absent)
    old = old_split(name, schema, stored)
    if differing := [n for n in schema.by_name if (n in absent) != (n in old.absent)]:
        have, has = ("lack", "has") if differing[0] in absent else ("have", "lacks")
        raise DataError(
            f"The new rows {have} {quoted(differing[0])}, which the split {quoted(name)} of "
            f"{storage.shown(stored.root)} {has}.\nMake the files agree, or build again without "
            "--append."
        )
    missing = dict(sorted((Counter(old.missing) + Counter(new.missing)).items()))
    return Split(old.shards + new.shards, old.shuffled and new.shuffled, absent, missing)


def cautions(spec_file: SpecFile, code: dict[str, str], stored: Stored) -> list[Note]:
    """Warnings about operations that see only the new rows, and about `code` that has changed."""
    spec = spec_file.spec
    said: dict[str, object] = {
        "`deduplicate` compares the new rows with each other, not with the old": spec.deduplicate,
        "no window reaches from the old rows into the new": spec.windows and not spec.partition,
        "a key that old rows have too makes a second group": spec.group and not spec.partition,
    }
    text = "the rows are stored as they come, since the dataset's transforms are its source's"
    said[f"{text}. Give rows that have been through them"] = "inherits" in stored.manifest.origin
    before = stored.manifest.origin.get("code") or {}
    for path, digest in code.items():
        text = f"the old rows stay as they are, though {storage.shown(path)} has changed since"
        said[text] = before.get(path, digest) != digest
    return [Note(f"with --append, {text}", warning=True) for text, used in said.items() if used]


def _is_paths(source: Any) -> bool:
    return isinstance(source, dict) and source.keys() == {"path"}
