"""What the survey tells of a source's partitions, and so what a build changes in the dataset."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from shardmill.beam_pipelines.partitions.folder_values import folder_values
from shardmill.beam_pipelines.partitions.intake import check_none_took_a_place
from shardmill.beam_pipelines.plan.context import BuildContext
from shardmill.beam_pipelines.plan.live_tables import replaces_all
from shardmill.beam_pipelines.previous.kept_types import SourceTypes
from shardmill.records.files.tables import read_table
from shardmill.records.manifest import Value
from shardmill.records.partitions import texts_of
from shardmill.rows.partitioning import greatest, in_order, typed_values
from shardmill.rows.survey import MOST_PARTITIONS, SurveyedPiece
from shardmill.rows.units import Unit
from shardmill.schemas.errors import DataError, quoted, suggestion
from shardmill.schemas.features import Feature
from shardmill.sources.inference.source_plan import SourcePlan

_FAMILIES = ("int", "string", "date", "timestamp", "bool")


@dataclass(frozen=True)
class PartitionChange:
    """Which partitions get rows, and which lose theirs.

    Attributes:
      values: The partitions that get rows from the source, in order. `Unit.partition` indexes it.
      replaced: The partitions whose old rows go.
      passed_over: The partitions whose files weren't read, since `retain` has no room for them.
      of_files: By path, all the values that each fresh file has.
    """

    feature: Feature
    values: tuple[Value, ...] = ()
    replaced: frozenset[Value] = frozenset()
    passed_over: tuple[Value, ...] = ()
    of_files: dict[str, tuple[Value, ...]] | None = None

    def retained(self, units: Sequence[Unit], context: BuildContext) -> list[Unit]:
        """The units whose partitions `retain` has room for, beside the old ones that stay."""
        assert context.spec.partition is not None
        staying = context.previous.partitions - self.replaced
        made = (self.values[unit.partition] for unit in units)
        kept = greatest([*staying, *made], context.spec.partition.retain)
        return [unit for unit in units if self.values[unit.partition] in kept]


def with_values(
    pieces: Sequence[SurveyedPiece], plan: SourcePlan, context: BuildContext
) -> list[SurveyedPiece]:
    """Types the distinct cells that the survey found in each piece's partition column."""
    name, typed = _feature(plan, context).name, dict[tuple[object, ...], tuple[Value, ...]]()
    found = []
    for counted in pieces:
        if (key := (counted.piece.file.split, counted.cells)) not in typed:
            values = {
                value
                for cells in counted.cells
                for value in (
                    typed_values(read_table(cells), counted.piece, name, plan) if cells else [None]
                )
            }
            typed[key] = (*in_order(values), *[None] * (None in values))
        found.append(replace(counted, cells=(), values=typed[key]))
    return found


def change_of(
    pieces: Sequence[SurveyedPiece], plan: SourcePlan, context: BuildContext
) -> PartitionChange:
    """Works out which partitions the build adds to and replaces.

    `pieces` come from `with_values`. Raises if a new file can't simply be added.
    """
    feature, intake, before = _feature(plan, context), context.inputs.intake, context.previous
    old = before.partitioning
    found = in_order(value for counted in pieces for value in counted.values)
    values = tuple(value for value in found if not (old and old.has_expired(value)))
    if len(values) > MOST_PARTITIONS:
        raise DataError(
            f"{context.spec_file.where('partition')}: {quoted(feature.name)} has {len(values):,} "
            f"values, and one build takes {MOST_PARTITIONS:,} partitions. Choose a coarser column, "
            "such as a day."
        )
    if context.request.replaces:
        _check_not_target_encoded(
            [v for v in values if not intake or v in intake.replaced], feature, context
        )
    if intake is None:  # The rows come from a program, a query or a lake table.
        gone = before.partitions if replaces_all(context.inputs.versions, before) else ()
        replaced = frozenset([*values, *gone] if context.request.replaces else ())
        return PartitionChange(feature, values, replaced)
    types = SourceTypes.of(plan, context.inputs.files[0].options)
    of_files = _values_of_files(pieces, types, feature, context)
    if old and context.request.replaces:
        values = tuple(value for value in values if value in intake.replaced)
    elif old:
        check_none_took_a_place(of_files, before.held, old)
    passed_over = in_order(folder_values(intake.passed_over, context.spec, types).values())
    return PartitionChange(feature, values, intake.replaced, passed_over, of_files)


def _check_not_target_encoded(
    values: Sequence[Value], feature: Feature, context: BuildContext
) -> None:
    """Raises if `target_encode` was fitted on one of the partitions that are being replaced."""
    fitted = context.previous.fitted if context.previous.is_append else None
    if fitted and (seen := set(fitted.description.taught_by) & {*texts_of(values, feature)}):
        raise DataError(
            f"`target_encode` was fitted on the partition {quoted(min(seen))}, so its restated "
            "rows would see their own targets.\nBuild again without --append."
        )


def _values_of_files(
    pieces: Sequence[SurveyedPiece], types: SourceTypes, feature: Feature, context: BuildContext
) -> dict[str, tuple[Value, ...]]:
    """The partitions that each fresh file has rows of, by path.

    Raises if a file's own column contradicts its `key=value` folder.
    """
    intake, found = context.inputs.intake, dict[str, set[Value]]()
    assert intake is not None
    named = folder_values(intake.files, context.spec, types)
    found |= {path: {named[path]} for path in intake.fresh & named.keys()}
    for counted in pieces:
        file = context.inputs.files[counted.piece.file.order[0]]
        own = [named[path] for path in file.paths if path in named]
        if len(own) == len(file.paths) and (strays := set(counted.values) - {*own, None}):
            raise file.error(
                f"its folder says that {quoted(feature.name)} is "
                f"{quoted(texts_of(own[:1], feature)[0])}, but its own column has "
                f"{quoted(texts_of([min(strays)], feature)[0])}. Move such rows to their own "
                "folder, or rename the folders' key."
            )
        for path in intake.fresh.intersection(file.paths) - named.keys():
            found.setdefault(path, set()).update(counted.values)
    return {path: in_order(values) for path, values in found.items()}


def _feature(plan: SourcePlan, context: BuildContext) -> Feature:
    """The feature that the spec partitions by. Raises if it can't serve as one."""
    spec_file, partition, windows = context.spec_file, context.spec.partition, context.spec.windows
    assert partition is not None
    name, old = partition.by, context.previous.partitioning
    columns = {c.feature.name: c for c in plan.columns if c.path == (c.feature.name,)}
    if name not in columns or any(name in absent for absent in plan.absent.values()):
        raise spec_file.error(
            ("partition",),
            f"{quoted(name)} must be a `key=value` folder, or a top-level column in every split of "
            "the source. A join or a map can't add it. "
            + ("" if name in columns else suggestion(name, columns)),
        )
    feature = columns[name].feature
    if not feature.is_scalar or feature.dtype.family not in _FAMILIES:
        raise spec_file.error(
            ("partition",),
            f"{quoted(name)} is {feature.describe()}. Name a date, a timestamp, text, a whole "
            "number or a bool.",
        )
    if windows and name not in windows.entity:
        raise spec_file.error(
            ("partition",),
            f"a window would span several partitions. List {quoted(name)} in `windows.entity`, "
            "or remove `partition`.",
        )
    return old.feature if old else Feature(name, feature.dtype)
