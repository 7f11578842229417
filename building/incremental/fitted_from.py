"""`fitted_from`: an earlier build's transforms and types, applied to new data as they are."""

import functools
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

from shardmill.building.incremental.kept_types import SourceTypes
from shardmill.building.incremental.saved_files import saved_json, saved_spec
from shardmill.graphs.description import GraphDescription, description_of
from shardmill.records.files import storage
from shardmill.records.manifest import Stored
from shardmill.records.names import GRAPH_FOLDERS, TYPES_FILE, tokenizer_path
from shardmill.records.versions.opening import open_stored
from shardmill.records.versions.publish import Draft
from shardmill.schemas.errors import DataError, ShardmillError, listed, quoted
from shardmill.schemas.features import RowSchema
from shardmill.schemas.spec.file import SpecFile
from shardmill.schemas.spec.model import Declared
from shardmill.schemas.spec.operations import Map
from shardmill.schemas.spec.sections import as_list
from shardmill.stats import files as statistics_files


@dataclass(frozen=True)
class FittedBuild:
    """A build whose types and transforms a new one takes over.

    It holds all that planning needs, so that only the process that opens it must reach it.

    Attributes:
      saved_types: The content of its file of source types.
      unknown_ids: As in its statistics; None if it has none.
      maps: Its spec's `map`, as `map_identities` gives it.
      passes_on_graph: Its transforms are those of the dataset that was its source, and this is an
        append. New rows come from there too, and so are transformed already.
    """

    stored: Stored
    saved_types: dict[str, Any]
    unknown_ids: dict[str, list[int]] | None
    maps: list[Any]
    passes_on_graph: bool = False

    @staticmethod
    def of(stored: Stored, *, is_continued: bool = False) -> "FittedBuild":
        """Reads what planning needs of a build. An append to that build `is_continued`."""
        known, inherits = (
            statistics_files.find_outline(stored),
            "inherits" in stored.manifest.origin,
        )
        if inherits and not is_continued:  # Its own source's types aren't those of raw values.
            return FittedBuild(stored, {}, None, [])
        types = saved_json(stored, TYPES_FILE) or {}
        maps = map_identities(saved_spec(stored))
        return FittedBuild(stored, types, known.unknown_ids if known else None, maps, inherits)

    @functools.cached_property
    def description(self) -> GraphDescription:
        manifest = self.stored.manifest
        return description_of(
            replace(manifest, transform=None) if self.passes_on_graph else manifest
        )

    @property
    def sample_rate(self) -> int | None:
        rate: int | None = self.saved_types.get("sample_rate")
        return rate

    @property
    def labels(self) -> set[str]:
        """The label's features, and the raw ones that nothing but the label is made from."""
        described, label = self.description, self.stored.manifest.label
        made_from = described.needs | {name: [raw] for name, raw in described.passed.items()}
        others = {raw for name, raws in made_from.items() if name not in label for raw in raws}
        return {*label, *(raw for name in label for raw in made_from.get(name, ()))} - others

    def types(self, table: int = 0) -> SourceTypes | None:
        """How it typed its source (0) or a side table (from 1). None for an adopted dataset."""
        tables = self.saved_types.get("tables", [])
        return SourceTypes.from_json(tables[table]) if table < len(tables) else None

    def map_types(self, at: int) -> SourceTypes | None:
        """How it typed the results of one of its maps. None if that changed no column."""
        saved = self.saved_types["maps"][at]
        return SourceTypes.from_json(saved) if saved else None

    @property
    def mapped_columns(self) -> set[str]:
        """The source's columns that one of its maps has changed."""
        source, count = self.types(), len(self.saved_types.get("maps", ()))
        made = (types.schema.names for at in range(count) if (types := self.map_types(at)))
        return {name for names in made for name in names if source and name in source.schema}

    def tokenizer(self, name: str) -> bytes | None:
        """The build's copy of the tokenizer that its spec calls `name`, or None."""
        at = next((at for at, own in enumerate(self.maps) if own["tokenizer"] == name), None)
        return None if at is None else self.stored.read(tokenizer_path(at))

    def declared(self) -> dict[str, Declared]:
        """Declarations that make new cells be typed as the old were, whatever they suggest."""
        if types := self.types():
            return types.declared
        return {f.name: Declared(dtype=f.dtype.name) for f in self.description.raw.features}

    def adapted(
        self, source: RowSchema, optional: Collection[str] = ()
    ) -> tuple[GraphDescription, RowSchema]:
        """Its graph's description for a new source, and the features that the graph then gives.

        A feature that only passes through may now miss values where the new source does. Those of
        the `optional` columns that are new pass through too.
        """
        described, label, types = self.description, self.stored.manifest.label, self.types()
        known = {*described.raw.by_name, *(types.schema.by_name if types else ())}
        new = [f for f in source.features if f.name in optional and f.name not in known]
        if taken := [feature.name for feature in new if feature.name in described.output]:
            raise DataError(
                f"The new column {listed(taken[:1])} has the name of a feature that the transforms "
                f"in {storage.shown(self.stored.directory)} make. Rename it."
            )
        described = described.passing(new)
        needed = {name for names in described.needs.values() for name in names}
        wanted = {s for name, names in described.needs.items() if name not in label for s in names}
        required = (f.name for f in described.raw.features if not f.optional)
        if lacking := [name for name in required if name in wanted and name not in source]:
            raise DataError(
                f"The transforms in {storage.shown(self.stored.directory)} need {listed(lacking)}, "
                "which this source lacks. Add it."
            )
        unhashed = [name for name in described.fold_key or () if name not in source]
        if unhashed and self.labels <= source.by_name.keys():
            raise DataError(
                f"`target_encode` in {storage.shown(self.stored.directory)} knows the rows that it "
                f"was fitted on by {listed(unhashed)}, which this source lacks, so they would see "
                "their own targets.\nAdd that, or leave the label out."
            )
        widened = {
            f.name: f.with_nullable_levels(source[f.name].nullable)
            for f in described.raw.features
            if f.name in source and f.name not in needed
        }
        output = described.output.updated(
            replace(widened[raw], name=name)
            for name, raw in described.passed.items()
            if raw in widened
        )
        described = replace(described, raw=described.raw.updated(widened.values()), output=output)
        if not (available := described.available({*source.by_name, *wanted})):
            raise DataError(
                f"This source has none of the features that {storage.shown(self.stored.directory)} "
                f"was made from: {listed(described.raw.names)}. Check its header, or set `columns`."
            )
        return described, output.select(available)


def map_identities(saved: dict[str, Any]) -> list[Any]:
    """What decides the results of a saved spec's maps, which their `batch_size` doesn't."""
    entries = map(Map.model_validate, as_list(saved.get("map") or []))
    return [entry.model_copy(update={"batch_size": None}).model_dump() for entry in entries]


def open_fitted_from(spec_file: SpecFile) -> FittedBuild:
    """Opens the build in `fitted_from`. Raises unless the spec suits its transforms."""
    try:
        stored = open_stored(storage.locate(spec_file.spec.fitted_from, spec_file.folder))
    except ShardmillError as error:
        raise type(error)(f"{spec_file.where('fitted_from')}: {error}") from None
    before = saved_spec(stored)
    for key in ("transforms", "preprocessing_fn"):
        if spec_file.data.get(key) and spec_file.differs(key, before):
            message = (
                "this differs from the build in `fitted_from`, whose own is applied. Remove it."
            )
            raise spec_file.error((key,), message)
    fitted = FittedBuild.of(stored)
    if (changed := fitted.mapped_columns) and "map" not in spec_file.data:
        raise spec_file.error(
            ("fitted_from",),
            f"that build's `map` changed {listed(sorted(changed))}, and isn't carried over. Repeat "
            "it, or add `map: []` if these rows have been through it.",
        )
    for name, declared in (before.get("features") or {}).items():
        if Declared.model_validate(declared).file and name not in spec_file.spec.features:
            raise spec_file.error(
                ("fitted_from",),
                f"that build loaded {quoted(name)} from files. Repeat its `file` under `features`, "
                "or declare its dtype there if these rows hold the content.",
            )
    return fitted


def copy_graph(stored: Stored, draft: Draft) -> None:
    """Copies any saved transforms of a build into a new one, and checks their hashes."""
    names = (path.partition("/")[2] for path in stored.manifest.files)
    paths = {
        stored.path(f"{stored.manifest.build}/{name}"): name
        for name in names
        if name.split("/")[0] in GRAPH_FOLDERS
    }
    storage.for_each(lambda path: draft.write(paths[path], stored.read(paths[path]) or b""), paths)
