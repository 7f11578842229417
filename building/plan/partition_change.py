"""What the survey tells of a source's partitions, and so what a build changes in the dataset."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from shardmill.building.incremental.folder_values import folder_values
from shardmill.building.incremental.kept_types import SourceTypes
from shardmill.building.incremental.retention import Retention
from shardmill.building.inputs.context import BuildContext
from shardmill.building.inputs.intake import Intake, check_none_took_a_place
from shardmill.building.inputs.live_tables import replaces_all
from shardmill.records.files.tables import read_table
from shardmill.records.manifest import Value
from shardmill.records.versions.partitions import texts_of
from shardmill.rows.partitioning import in_order, typed_values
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
      rebuilt, kept: The old partitions that --rebuild and --keep name.
      incomplete: The replaced partitions that had rows from a file that is gone, or from no file.
      spilled: Those of them whose gone file has rows in another partition too, which stay.
      taken: As for `Partitioner`.
      passed_over: The partitions whose files weren't read, since `retain` has no room for them.
      of_files: By path, all the values that each fresh file has.
    """

    feature: Feature
    values: tuple[Value, ...] = ()
    replaced: frozenset[Value] = frozenset()
    rebuilt: frozenset[Value] = frozenset()
    kept: frozenset[Value] = frozenset()
    incomplete: frozenset[Value] = frozenset()
    spilled: frozenset[Value] = frozenset()
    taken: dict[str, tuple[Value, ...]] = field(default_factory=dict)
    passed_over: tuple[Value, ...] = ()
    of_files: dict[str, tuple[Value, ...]] | None = None

    def retained(self, units: Sequence[Unit], context: BuildContext) -> list[Unit]:
        """The units whose partitions `retain` has room for, beside the old ones that stay."""
        assert context.spec.partition is not None
        staying = context.previous.partitions - self.replaced
        made = (self.values[unit.partition] for unit in units)
        retention = Retention.of([*staying, *made], self.feature, context.spec.partition.retain)
        return [unit for unit in units if retention.keeps(self.values[unit.partition])]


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
    if intake is None:
        change = _change_without_files(values, feature, context)
    else:
        types = SourceTypes.of(plan, context.inputs.files[0].options)
        of_files = _values_of_files(pieces, types, feature, context)
        passed_over = folder_values(intake.passed_over, context.spec, types).by_path
        change = intake_change(intake, feature, context, of_files)
        change = _with_new_rows(change, values, pieces, context)
        change = replace(change, passed_over=in_order(passed_over.values()))
        if old:
            settled = change.replaced | change.kept
            added = {path: set(own) - settled for path, own in of_files.items()}
            check_none_took_a_place(added, before.held, old)
    _check_not_target_encoded([v for v in change.values if v in change.replaced], feature, context)
    return change


def intake_change(
    intake: Intake, feature: Feature, context: BuildContext, of_files: dict[str, tuple[Value, ...]]
) -> PartitionChange:
    """The change that the choice of files makes, before any partition gets a row."""
    held = context.previous.held
    rebuilt, kept = context.request.appending.chosen(context.previous.known_partitions, feature)
    gone = [set(held[path].partitions) for path in intake.lacking]
    incomplete = frozenset().union(*gone)
    spilled = frozenset().union(*(values for values in gone if values - intake.replaced))
    return PartitionChange(
        feature, (), intake.replaced, rebuilt, kept, incomplete, spilled, of_files=of_files
    )


def _with_new_rows(
    change: PartitionChange,
    values: Sequence[Value],
    pieces: Sequence[SurveyedPiece],
    context: BuildContext,
) -> PartitionChange:
    """Adds those of `values` that get rows.

    An old file gives rows only to partitions that are replaced, or that have none of its rows yet.
    """
    held, wanted, taken = context.previous.held, set[Value](), dict[str, set[Value]]()
    for counted in pieces:
        old = held.get(context.inputs.files[counted.piece.file.order[0]].path)
        stored = set(old.partitions) - change.replaced if old else set()
        wanted |= set(counted.values) - stored
        taken.setdefault(counted.piece.file.name, set()).update(stored)
    return replace(
        change,
        values=tuple(value for value in values if value in wanted),
        taken={name: in_order(own & wanted) for name, own in taken.items() if own & wanted},
    )


def _change_without_files(
    values: tuple[Value, ...], feature: Feature, context: BuildContext
) -> PartitionChange:
    """The change if the rows come from a program, a query or a lake table.

    A table that is read whole doesn't show which rows are new, so it adds to no stored partition.
    """
    options, before = context.request.appending, context.previous
    rebuilt, kept = options.chosen(before.known_partitions, feature)
    is_whole_table = bool(context.inputs.versions and context.request.replaces)
    gone = before.partitions if replaces_all(context.inputs.versions, before) else ()
    replaced = rebuilt | ({*values, *gone} - kept if options.replace or is_whole_table else set())
    values = tuple(value for value in values if not (is_whole_table and value in kept))
    return PartitionChange(feature, values, replaced, rebuilt, kept, incomplete=replaced)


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
    named = folder_values(intake.files, context.spec, types).by_path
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
