"""What an ordinary build may do to the dataset that it replaces only with --force."""

import contextlib
from dataclasses import replace

from shardmill.building.incremental.fitted_from import FittedBuild
from shardmill.building.incremental.held_files import read_held
from shardmill.building.incremental.saved_files import saved_spec
from shardmill.building.incremental.seen_files import SeenFiles
from shardmill.building.inputs.context import BuildContext
from shardmill.building.inputs.files import Inputs
from shardmill.building.plan.losses import rows_by_partition
from shardmill.records.files import storage
from shardmill.records.manifest import Manifest, Stored, read_current
from shardmill.records.versions.partitions import texts_of, with_shards
from shardmill.rows.partitioning import in_order
from shardmill.rows.splitting import SplitRule
from shardmill.schemas.dtypes import DType
from shardmill.schemas.errors import DamagedError, DataError, quoted
from shardmill.schemas.features import RowSchema
from shardmill.schemas.nests import is_under
from shardmill.sources.registry import format_of


def check_no_rows_lost(context: BuildContext, new: Manifest) -> None:
    """Raises if the output holds rows that this build's source no longer gives.

    That is what a nightly job would lose if it left out --append once.
    """
    old = _overwritten(context)
    if old is None or not (old.manifest.origin.get("appends") or old.manifest.partitioning):
        return
    with contextlib.suppress(DamagedError):  # Building again is the way to mend that.
        if problem := _loss(old, new, context):
            raise DataError(
                f"{storage.shown(old.root)} {problem}, so nothing was published.\nAdd --append to "
                "add to the dataset, or --force (`force=True`) to replace it."
            )


def _loss(old: Stored, new: Manifest, context: BuildContext) -> str | None:
    inputs, origin = context.inputs, old.manifest.origin
    before, after, held = old.manifest.partitioning, new.partitioning, read_held(old)
    is_alike = before and after and before.feature == after.feature
    seen = {
        path: file.seen
        for path, file in held.items()
        if not (after and is_alike and all(map(after.has_expired, file.partitions)))
    }
    seen = seen if held else (SeenFiles.of(old) or SeenFiles({})).files
    unread = _unread(SeenFiles(seen), inputs)
    tables = origin.get("tables", {}).keys()
    reads_all = bool(seen or tables) and not unread and tables <= inputs.versions.keys()
    if not origin.get("appends") and all(storage.for_each(storage.exists, unread)):
        return None
    if not (before and after and is_alike) or (unread and origin.get("appends")):
        what = storage.shown(min(unread)) if unread else "earlier runs"
        return None if reads_all else f"has rows from {what}, which this build doesn't read"
    if reads_all and not inputs.has_queries:
        return None
    had, has = (
        rows_by_partition(with_shards(own).segments or ())
        for own in (old, Stored.under(old.root, new))
    )
    for value in (value for value in in_order(had) if not after.has_expired(value)):
        if had[value] - has[value] > context.spec.expect.max_loss * had[value]:
            name = quoted(texts_of([value], before.feature)[0])
            return f"has {had[value]:,} rows in the partition {name}, and would have {has[value]:,}"
    return None


def _unread(seen: SeenFiles, inputs: Inputs) -> list[str]:
    """The files that a dataset holds, and that aren't among the inputs under any path."""
    if seen.files.keys() <= inputs.stamps.keys():
        return []
    files = (file for file in inputs.files if file.path and not format_of(file).is_immutable)
    seen.compare([replace(file, path=path) for file in files for path in file.paths])
    paths = {*inputs.stamps, *seen.moved.values(), *seen.copies.values()}
    # A file that has moved is listed under both of its paths.
    read = {seen.files[path] for path in paths & seen.files.keys()}
    return [path for path, file in seen.files.items() if file not in read and file.size >= 0]


def check_splits_stay(
    context: BuildContext, rule: SplitRule, schema: RowSchema, source: RowSchema
) -> None:
    """Raises if the same `splits` would now put the old rows into other splits.

    `schema` has the features that `rule` hashes, and `source` those before any join or map.
    """
    splits = context.spec.splits
    if not (splits and rule.ratios and not splits.stratify and (old := _overwritten(context))):
        return
    with contextlib.suppress(DamagedError):
        before, now, build = saved_spec(old), context.spec_file.saved, FittedBuild.of(old)
        if before.get("splits") != now.get("splits") or (types := build.types()) is None:
            return
        known = types.schema.by_name | build.description.raw.by_name
        missing = [split.missing for split in old.manifest.splits.values()]
        for name in (name for name in rule.key if name in known):
            has_values = sum(own.get(name, 0) for own in missing) < sum(
                old.manifest.counts.values()
            )
            if has_values and _hashed_as(known[name].dtype) != _hashed_as(schema[name].dtype):
                raise _moves_rows(
                    context,
                    f"{quoted(name)} was {known[name].dtype} and is now {schema[name].dtype}",
                    f"Declare it as {known[name].dtype} under `features`, with `missing` for the "
                    "values that don't fit",
                )
        is_whole_row = not (splits.key or context.spec.group or context.spec.windows)
        if is_whole_row and all(before.get(key) == now.get(key) for key in ("drop", "map")):
            changed = types.schema.by_name.keys() ^ source.by_name.keys()
            for name in sorted(n for n in changed if not is_under(n, context.spec.drop)):
                raise _moves_rows(
                    context,
                    f"rows are divided by all their columns, and {quoted(name)} is "
                    f"{'new' if name in source else 'gone'}",
                    "Name the old columns in `splits.key`" if name in source else "Restore it",
                )


def _moves_rows(context: BuildContext, cause: str, advice: str) -> DataError:
    return DataError(
        f"{context.spec_file.where('splits')}: {cause}, so the rows of "
        f"{storage.shown(context.request.output)} would move between the splits.\n"
        f"{advice}, or add --force to divide the rows anew."
    )


def _hashed_as(dtype: DType) -> str:
    """Equal values of two dtypes have one hash if this is the same for both."""
    if dtype.family in ("string", "bytes"):
        return "text"
    return "number" if dtype.family in ("bool", "int", "float") else dtype.name


def _overwritten(context: BuildContext) -> Stored | None:
    """The dataset that an ordinary build without --force replaces, if there is one."""
    request = context.request
    current = None if request.force or context.previous.is_append else read_current(request.output)
    if context.previous.kept and context.previous.kept.splits.keys() == (
        current and current.splits.keys()
    ):
        return None  # It only gains a split.
    return Stored.under(request.output, current) if current else None
