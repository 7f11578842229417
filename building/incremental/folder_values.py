"""The partitions that files' paths name, which are known before any file is read."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import pyarrow as pa

from shardmill.building.incremental.kept_types import SourceTypes
from shardmill.records.manifest import Value
from shardmill.rows.partitioning import typed_values
from shardmill.rows.survey import survey_of
from shardmill.schemas.features import Feature, RowSchema
from shardmill.schemas.spec.model import Spec
from shardmill.sources.format import Chunk, Piece, Place, SourceFile, whole
from shardmill.sources.inference.columns import Resolver
from shardmill.sources.inference.evidence import Hints
from shardmill.sources.inference.source_plan import SourcePlan
from shardmill.sources.path_patterns import partition_of


def with_key(file: SourceFile, key: str) -> SourceFile:
    """The file, with the value that its `key=value` folder gives the partition's column.

    That folder counts even if it is part of the source's own path.
    """
    if key in file.partition or f"/{key}=" not in file.path:
        return file
    found = partition_of(file.path.split("/")[:-1])
    return replace(file, partition=file.partition | {key: found[key]}) if key in found else file


class FolderValues(NamedTuple):
    """The partition that each file's folder names, by path; and the feature, if any does."""

    by_path: dict[str, Value]
    feature: Feature | None = None


def folder_values(
    files: Sequence[SourceFile], spec: Spec, types: SourceTypes | None
) -> FolderValues:
    """The partitions that these files' folders name.

    A file whose path has no valid value is left out. Without `types`, the values' type is inferred.
    """
    assert spec.partition is not None
    key = spec.partition.by
    named = [file for file in files if file.partition.get(key) is not None]
    if not named:
        return FolderValues({})
    texts = list(dict.fromkeys(file.partition[key] for file in named))
    cells, hints = (
        pa.table({key: pa.array(texts, pa.large_string())}),
        Hints(spec.features, frozenset()),
    )
    piece = Piece(replace(named[0], format="csv"), 0, 0, 0)
    if types:
        columns: Iterable = types.columns
    else:
        chunk = Chunk(len(texts), whole(cells), lambda _: Place("file", 0, None))
        evidence = survey_of(replace(chunk, cells=frozenset([key])), piece, hints).evidence
        resolver = Resolver(evidence, hints, piece.file.options, {})
        columns = (column for column, _ in resolver.columns({piece.file.split: len(texts)}))
    own = tuple(column for column in columns if column.feature.name == key)
    if not own or not own[0].feature.is_scalar:  # The survey says what is wrong with it.
        return FolderValues({})
    plan = SourcePlan(hints, own, RowSchema((own[0].feature,)), {}, {})
    values = dict(zip(texts, typed_values(cells, piece, key, plan), strict=True))
    found = {f.path: value for f in named if (value := values[f.partition[key]]) is not None}
    return FolderValues(found, own[0].feature)
