"""`expect.max_loss`: refuses an append that would take away much of what the dataset holds."""

import shlex
from collections import Counter
from collections.abc import Iterable, Sequence

from shardmill.building.inputs.context import BuildContext
from shardmill.building.plan.partition_change import PartitionChange
from shardmill.records.manifest import Segment, Value
from shardmill.records.versions.partitions import texts_of
from shardmill.rows.partitioning import in_order
from shardmill.schemas.errors import DataError, quoted
from shardmill.schemas.features import Feature

_NAMED = 20


def rows_by_partition(segments: Iterable[Segment]) -> Counter[Value]:
    rows = Counter[Value]()
    for segment in segments:
        rows[segment.value] += segment.rows
    return rows


def check_losses(
    old: Sequence[Segment],
    new: Sequence[Segment],
    replaced: Iterable[Value],
    change: PartitionChange,
    context: BuildContext,
) -> None:
    """Raises if going from the `old` segments to the `new` loses too much, or empties a split.

    `replaced` are the partitions that were rebuilt, and that `retain` has room for.
    """
    before, after, share = *map(rows_by_partition, (old, new)), context.spec.expect.max_loss
    limit = f"`expect.max_loss` is {share:g}"
    unasked = in_order(value for value in replaced if value not in change.rebuilt)
    if shrunk := [
        value for value in unasked if before[value] - after[value] > share * before[value]
    ]:
        problem = f"would go from {before[shrunk[0]]:,} rows to {after[shrunk[0]]:,}, and {limit}"
        raise _partitions_lose(shrunk, problem, change.feature, context)
    kept = {segment.value for segment in old if segment.is_kept} & change.incomplete
    if lost := [value for value in unasked if value in kept]:
        problem = "would lose the rows that --keep has kept"
        raise _partitions_lose(lost, problem, change.feature, context)
    if lost := [value for value in unasked if value in change.spilled and before[value]]:
        problem = "would lose the rows of a file that is gone, whose other rows stay"
        raise _partitions_lose(lost, problem, change.feature, context)
    total = sum(min(n, after[v]) if v in change.rebuilt else n for v, n in before.items())
    if total - after.total() > share * total:
        raise DataError(
            f"The dataset would go from {before.total():,} rows to {after.total():,}, and {limit}. "
            "Nothing was published.\nCheck `retain` and the new rows. If this is meant, raise "
            """`max_loss` in the spec; or if that has none, add --expect '{"max_loss": 1}'."""
        )
    had, has = ({n for s in own for n in s.splits if s.splits[n].rows} for own in (old, new))
    if emptied := sorted(had - has):
        raise DataError(
            f"The split {quoted(emptied[0])} would be left with no rows. Nothing was published.\n"
            "Raise `retain`, or build again without --append, with `splits` that suit the "
            "partitions that remain."
        )


def _partitions_lose(
    values: Sequence[Value], problem: str, feature: Feature, context: BuildContext
) -> DataError:
    name, named = quoted(texts_of(values[:1], feature)[0]), _naming(values[:_NAMED], feature)
    others = f" So it is with {len(values) - 1:,} more." if values[1:] else ""
    keeps = "pass over the table's" if context.inputs.versions else "add the new ones"
    return DataError(
        f"The partition {name} {problem}.{others} Nothing was published.\n"
        f"To keep the stored rows and {keeps}, add --keep {named}. To store just what the source "
        f"has now, add --rebuild {named}."
    )


def _naming(values: Sequence[Value], feature: Feature) -> str:
    """An expression that names these partitions, quoted for a shell."""
    texts = texts_of(values, feature)
    literals = texts if feature.dtype.family in ("int", "bool") else list(map(repr, texts))
    column = feature.name if feature.name.isidentifier() else f"`{feature.name}`"
    text = f"{column} in [{', '.join(literals)}]" if values[1:] else f"{column} == {literals[0]}"
    return shlex.quote(text) if set(text) & set('"`$\\!') else f'"{text}"'
