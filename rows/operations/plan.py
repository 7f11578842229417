"""The row operations of one build, checked against the source's features."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from shardmill.rows.operations.dividing import Divider
from shardmill.rows.operations.exploding import Exploder
from shardmill.rows.operations.filtering import Filter, apply_filter
from shardmill.rows.operations.grouping import Grouper
from shardmill.rows.operations.loading import check_not_measured, load_files, loaders_of
from shardmill.rows.operations.sampling import Sampler
from shardmill.rows.operations.tracked_rows import LOADED_FROM, TrackedRows
from shardmill.rows.operations.windowing import Windower
from shardmill.rows.splitting import SplitRule
from shardmill.schemas.dtypes import BYTES
from shardmill.schemas.features import RowSchema
from shardmill.schemas.language.expression import Expression
from shardmill.schemas.spec.file import Location, SpecFile
from shardmill.schemas.spec.model import Spec
from shardmill.sources.media import Loader


@dataclass(frozen=True)
class Operations:
    """What happens to whole rows between their typing and the transforms.

    Attributes:
      joined, loaded, result: The features before `filter`, once files are loaded, and last.
      unique: The features by which rows are deduplicated, if they are.
      strata: The features whose values are each divided by the exact ratios, if any.
      loaders: The features that hold the paths of files, to be replaced by their contents.
      keyed: For `deduplicate`, `stratify` and `windows`, the features that no split may lack, and
        their place in the spec.
      folder: What the names of source files are relative to.
    """

    filters: tuple[Filter, ...]
    unique: tuple[str, ...] | None
    divider: Divider
    strata: tuple[str, ...]
    loaders: dict[str, Loader]
    sampler: Sampler | None
    windower: Windower | None
    grouper: Grouper | None
    exploder: Exploder | None
    joined: RowSchema
    loaded: RowSchema
    result: RowSchema
    folder: str
    keyed: dict[str, tuple[tuple[str, ...], str]]

    def filter(self, rows: TrackedRows) -> None:
        for filter_ in self.filters:
            apply_filter(filter_, rows, self.joined)

    def finish(self, rows: TrackedRows, piece_bytes: int) -> Iterator[pa.Table]:
        """Loads the files that rows name, and explodes the rows, into tables of about a piece."""
        for name in (name for name in self.loaders if name in rows.table.schema.names):
            self._load(rows, name)
        yield from (
            self.exploder.apply(rows, self.loaded, piece_bytes) if self.exploder else [rows.table]
        )

    def _load(self, rows: TrackedRows, name: str) -> None:
        column, faults = load_files(rows.table, name, self.loaders[name], self.folder)
        if rows.table[name].type != BYTES.physical:
            rows.put(LOADED_FROM + name, rows.table[name])
        rows.reject(faults)
        good = np.delete(np.arange(len(column)), [fault.row for fault in faults])
        rows.put(name, column.take(good) if faults else column)


def has_operations(spec: Spec) -> bool:
    by_hash = spec.splits is None or (spec.splits.ratios and not spec.splits.stratify)
    loads = any(declared.file for declared in spec.features.values())
    return bool(
        spec.join
        or spec.history
        or spec.filter
        or spec.sample
        or spec.group
        or spec.pack
        or spec.deduplicate
        or spec.windows
        or spec.explode
        or loads
        or not by_hash
    )


def names_used(spec: Spec, filters: tuple[Filter, ...]) -> set[str] | None:
    """The features that splits and row operations read; None if that may be any."""
    if (
        not all(isinstance(filter_, Expression) for filter_ in filters)
        or not all(entry.names_read for entry in spec.map)
        or (spec.deduplicate and not spec.deduplicate.key)
        or (spec.sample and not spec.sample.key)
    ):
        return None
    used = {
        name for filter_ in filters if isinstance(filter_, Expression) for name in filter_.names()
    }
    used.update(*(join.key for join in spec.join), *(entry.names_read or () for entry in spec.map))
    if spec.sample and spec.sample.where:
        used |= Expression(spec.sample.where, "sample").names()
    used.update(join.as_of.time for join in spec.join if join.as_of)
    used.update(*(history.names_read for history in spec.history))
    return used.union(*(names for _, names in names_read(spec)))


def names_read(spec: Spec) -> Iterator[tuple[Location, list[str]]]:
    """Yields each place in the spec after `filter` that names features, and their names."""
    if spec.partition:
        yield ("partition",), [spec.partition.by]
    if spec.deduplicate:
        yield ("deduplicate",), spec.deduplicate.key or []
    if splits := spec.splits:
        yield ("splits", "key"), splits.key or []
        yield ("splits", "stratify"), splits.stratify or []
        yield ("splits",), [name for name in (splits.time, splits.by) if name]
    if sample := spec.sample:
        yield ("sample", "key"), sample.key or []
    if windows := spec.windows:
        times = [windows.time] if windows.time else []
        yield ("windows",), [*windows.entity, *times, *windows.targets, *windows.static]
    if spec.explode:
        yield ("explode",), spec.explode.features
    if spec.group:
        yield ("group",), [*spec.group.by, *spec.group.order]
    if spec.pack:
        yield ("pack", "features"), spec.pack.features


def plan_operations(
    spec_file: SpecFile,
    joined: RowSchema,
    filters: tuple[Filter, ...],
    rule: SplitRule,
    row_key: Sequence[str],
    decoded: set[str],
    contents: frozenset[str],
    folder: str,
) -> Operations:
    """Checks the spec's operations.

    `row_key` is what a sample goes by if it names no key. `decoded` names the images that a step
    will check anyway, and `contents` the `file` features that a map has loaded and replaced.
    """
    spec, where = spec_file.spec, spec_file.where
    for filter_ in filters:
        if isinstance(filter_, Expression):
            filter_.check(joined)
    unique = None
    if spec.deduplicate:
        unique = tuple(joined.resolve(spec.deduplicate.key or joined.by_name, where("deduplicate")))
    divider = Divider(spec.splits, rule, where("splits"))
    divider.check(joined)
    strata = joined.resolve(
        (spec.splits and spec.splits.stratify) or (), where("splits", "stratify")
    )
    loaders = loaders_of(spec_file, joined, joined.by_name.keys() - contents, decoded)
    conditions = [filter_ for filter_ in filters if isinstance(filter_, Expression)]
    if spec.sample and spec.sample.where:
        conditions.append(Expression(spec.sample.where, where("sample", "where")))
    for condition in conditions:
        check_not_measured(condition, loaders, joined)
    sampler = None
    if spec.sample:
        key = joined.resolve(spec.sample.key or row_key, where("sample", "key"))
        sampler = Sampler(spec.sample, tuple(key), where("sample"))
    loaded = (sampler.schema(joined) if sampler else joined).updated(
        replace(loader.feature(n), nullable=joined[n].nullable) for n, loader in loaders.items()
    )
    windower = Windower(spec.windows, where("windows")) if spec.windows else None
    exploder = Exploder(spec.explode, where("explode")) if spec.explode else None
    grouper = Grouper(spec.group, where("group")) if spec.group else None
    last = windower or exploder or grouper
    result = last.schema(loaded) if last else loaded
    keyed = {
        "deduplicate": (
            unique if unique and spec.deduplicate and spec.deduplicate.key else (),
            where("deduplicate"),
        ),
        "stratify": (tuple(strata), where("splits", "stratify")),
        "windows": (
            tuple(joined.resolve(spec.windows.entity if spec.windows else (), where("windows"))),
            where("windows"),
        ),
    }
    return Operations(
        filters,
        unique,
        divider,
        tuple(strata),
        loaders,
        sampler,
        windower,
        grouper,
        exploder,
        joined,
        loaded,
        result,
        folder,
        keyed,
    )
