"""Finds wrong names in a spec from the files' headers and schemas, before any row is read.

The stages check the same names again, against the typed features. So this lets pass whatever it
can't be sure of.
"""

from collections.abc import Iterable, Sequence

from shardmill.building.inputs.context import BuildContext
from shardmill.building.plan.splits import named_splits
from shardmill.reader.tokenizers import PACK_FEATURES
from shardmill.rows.operations.plan import names_read
from shardmill.schemas.errors import UsageError, quoted, suggestion
from shardmill.schemas.language.expression import Expression
from shardmill.schemas.nests import MARKER
from shardmill.schemas.spec.file import Location
from shardmill.sources import registry
from shardmill.sources.format import SourceFile
from shardmill.stats import expectations
from shardmill.transforms.binding import no_column


class _Names:
    """The features that rows may have at some stage."""

    def __init__(self, names: Iterable[str]) -> None:
        self.features = dict.fromkeys(names)

    def __contains__(self, name: object) -> bool:
        """True for a feature, for a group of features, and for a name that typing makes up."""
        if name in self.features or "~" in str(name) or str(name).endswith(MARKER):
            return True
        return any(feature.startswith(f"{name}/") for feature in self.features)

    def add(self, names: Iterable[str]) -> None:
        self.features |= dict.fromkeys(names)


def check_names(context: BuildContext) -> None:
    """Raises if the spec names a feature or a split that the source certainly lacks.

    It looks at the first file of each table, and at the others only if that file lacks a name.
    """
    spec, kept = context.spec, context.previous.kept
    if not spec.splits or spec.splits.names:  # Or else the data names the splits.
        splits = [*named_splits(context), *(kept.splits if kept else ())]
        expectations.check_splits(context.spec_file, splits)
    if spec.model_fields_set <= {"source", "output", "rejects"}:
        return
    tables = [context.inputs.files, *context.inputs.sides]
    try:
        _check(context, [files[:1] for files in tables])
    except UsageError:
        _check(context, tables)


def _check(context: BuildContext, tables: list[list[SourceFile]]) -> None:
    spec_file, spec, fitted = context.spec_file, context.spec, context.previous.fitted
    if (known := _columns(tables[0])) is None:
        return

    def require(names: Iterable[str], location: Location, among: _Names = known) -> None:
        if wrong := [name for name in names if name not in among]:
            advice = suggestion(wrong[0], among.features)
            raise spec_file.error(location, f"there is no feature {quoted(wrong[0])}. {advice}")

    if fitted:  # New files may lack what the earlier ones had.
        types, described = fitted.types(), fitted.description
        known.add([*described.raw.by_name, *(types.schema.by_name if types else ())])
    elif not spec.map and (
        wrong := [n for n in spec.features if n not in known and n not in spec.drop]
    ):
        message = (
            f"the source has no column {quoted(wrong[0])}. {suggestion(wrong[0], known.features)}"
        )
        raise spec_file.error(("features", wrong[0]), message)
    for at, join in enumerate(spec.join):
        require([*join.key, *([join.as_of.time] if join.as_of else [])], ("join", at))
        if (side := _columns(tables[1 + at])) is None:
            return
        matched = [*join.side_keys, *([join.as_of.side_name] if join.as_of else [])]
        if wrong := [name for name in matched if name not in side]:
            raise UsageError(
                f"{spec_file.where('join', at)}, in the side table: there is no feature "
                f"{quoted(wrong[0])}. {suggestion(wrong[0], side.features)}"
            )
        known.add(join.added(side.features).values())
    if spec.map:  # The columns that a map adds are unknown until it runs.
        first = spec.map[0]
        require(first.names_read or (), ("map", 0, "from" if first.tokenizer else "features"))
        return
    for at, history in enumerate(spec.history):
        require(history.names_read, ("history", at))
        known.add(history.features)
    for filter_ in context.request.filters:
        if isinstance(filter_, Expression):
            filter_.check_names(known, known.features)
    if spec.sample and spec.sample.where:
        Expression(spec.sample.where, spec_file.where("sample")).check_names(known, known.features)
    if spec.sample and spec.sample.weight:
        known.add([spec.sample.weight])
    for location, names in names_read(spec):
        require(names, location)
    if spec.windows:
        groups = tuple(f"{name}/" for name in spec.windows.targets)
        targets = [name for name in known.features if name.startswith(groups)]
        known.add(f"{name}_target" for name in (*spec.windows.targets, *targets))
    if spec.pack:
        known.add(PACK_FEATURES)
    if spec.explode and spec.explode.index:
        known.add([spec.explode.index])
    for chain in context.request.chains:
        made = {*chain.upstream, *chain.teachers}
        for name in (*chain.inputs, *(step.taught_by for step in chain.steps if step.taught_by)):
            if name not in made and name not in known:
                raise no_column(name, chain, spec.transforms, known.features)
    if context.request.function:  # Its outputs are unknown until it is traced.
        return
    known.add([*spec.transforms, *(fitted.description.output.by_name if fitted else ())])
    require(() if fitted else spec.drop, ("drop",))
    require(spec.label, ("label",))
    for name, location in expectations.features_named(spec_file).items():
        require([name], ("expect", *location))


def _columns(files: Sequence[SourceFile]) -> _Names | None:
    """The columns that the files' headers show, or None if some file's can't be told yet."""
    names = _Names(())
    for file in files:
        if (own := registry.column_names(file)) is None:
            return None
        names.add(own)
    return names if files else None
