"""Checks a build's new rows against the spec's `expect`."""

import math
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from shardmill.schemas.convert.casts import CellRules
from shardmill.schemas.convert.conform import conform
from shardmill.schemas.convert.number_cells import spelling_of
from shardmill.schemas.dtypes import STRING
from shardmill.schemas.errors import DataError, listed, quoted, suggestion
from shardmill.schemas.features import Feature
from shardmill.schemas.spec.expect import Bounds, Expected
from shardmill.schemas.spec.file import Location, SpecFile
from shardmill.stats import values
from shardmill.stats.drift import drift_of
from shardmill.stats.numbers import Numbers
from shardmill.stats.sketches import hash_bytes
from shardmill.stats.summary import Statistics, Summary, comparable, standing_for

_SHOWN = 20


def check_splits(spec_file: SpecFile, splits: Collection[str]) -> None:
    for name in spec_file.spec.expect.splits:
        if name not in splits:
            message = f"there is no split {quoted(name)}. {suggestion(name, splits)}"
            raise spec_file.error(("expect", "splits", name), message)


def features_named(spec_file: SpecFile) -> dict[str, Location]:
    """Each feature that `expect` names, and its place there."""
    expect = spec_file.spec.expect
    named: dict[str, Location] = {name: ("features", name) for name in expect.features}
    return named | dict.fromkeys(expect.drift.ignore if expect.drift else (), ("drift", "ignore"))


def check_names(
    spec_file: SpecFile,
    features: Mapping[str, Feature],
    splits: Collection[str],
    with_unknown_ids: Collection[str],
) -> None:
    """Raises if an expectation names an unknown split or feature, or a value of the wrong type."""
    expect = spec_file.spec.expect
    check_splits(spec_file, splits)
    for name, location in features_named(spec_file).items():
        if name not in features:
            problem = f"there is no feature {quoted(name)}. {suggestion(name, features)}"
            if name in spec_file.spec.drop:
                problem = (
                    f"{quoted(name)} is dropped, so it isn't measured. Keep it, or expect less."
                )
            raise spec_file.error(("expect", *location), problem)
    for name, expected in expect.features.items():
        feature, where = features[name], ("expect", "features", name)
        try:
            if expected.max_oov is not None and name not in with_unknown_ids:
                raise ValueError(
                    "`max_oov` counts the ids that a `vocabulary` gives to unseen tokens, and no "
                    "stored feature has them for this one. Remove it, or store the ids"
                )
            for given in (expected.min, expected.max):
                if given is not None and feature.dtype.family in ("string", "bytes"):
                    raise ValueError(f"it is {feature.dtype}, which has no range. List `values`")
            for given in (expected.min, expected.max, *(expected.values or ())):
                _summary_key(given, feature)
        except ValueError as error:
            raise spec_file.error(where, f"{error}.") from None


def judge(spec_file: SpecFile, new: Statistics, earlier: Statistics | None) -> None:
    """Raises DataError, naming every expectation that fails and by how much."""
    failures = [
        f"{spec_file.where('expect', *location)}: {problem}."
        for location, problem in _failures(spec_file, new, earlier)
    ]
    if failures:
        count = "An expectation" if len(failures) == 1 else f"{len(failures):,} expectations"
        more = [f"... and {len(failures) - _SHOWN:,} more."] if len(failures) > _SHOWN else []
        lines = [f"{count} failed, so nothing was published.", *failures[:_SHOWN], *more]
        raise DataError("\n".join([*lines, "Fix the data, or change `expect`."]))


def _failures(
    spec_file: SpecFile, new: Statistics, earlier: Statistics | None
) -> Iterator[tuple[Location, str]]:
    """Each failed expectation, as its place under `expect` and what is wrong."""
    expect = spec_file.spec.expect
    rows = {name: split.rows for name, split in new.splits.items()}
    yield from _rows(("rows",), expect.rows, sum(rows.values()))
    for name, bounds in expect.splits.items():
        yield from _rows(("splits", name), bounds, rows.get(name, 0))
    if not new.splits or not (expect.features or earlier):
        return
    total = new.total()
    raw = new.raw(total)
    for name, expected in expect.features.items():
        if (summary := raw.get(name) or total.written.get(name)) is None:
            yield ("features", name), "these rows lack the feature"
            continue
        for key, problem in _feature(summary, expected):
            yield ("features", name, key), problem
        if expected.max_oov is None:
            continue
        for made, share in new.unknown_shares().items():
            if name in (made, *new.origins.get(made, ())) and share > expected.max_oov:
                text = f"{values.percent(share)} of its values are out of the vocabulary"
                yield ("features", name, "max_oov"), f"{text}, over {expected.max_oov:g}"
    if earlier and expect.drift:
        # Each partition has a value of its own, which is no drift.
        origins, partition = new.origins, spec_file.spec.partition
        by = [partition.by] if partition else []
        earlier, new = comparable(earlier, new)
        raw, ignore = new.raw(new.total()), standing_for([*expect.drift.ignore, *by], origins, new)
        limits = {
            name: expected.max_drift
            for source, expected in expect.features.items()
            for name in standing_for([source], origins, new)
            if expected.max_drift is not None
        }
        # Rows that only an unlabelled split gains haven't lost their label.
        alike = [earlier.raw(own) for name, own in earlier.splits.items() if name in new.splits]
        for name, old in earlier.raw(earlier.total()).items():
            if name in ignore:
                continue
            problems = ["is gone"] if not alike or any(name in own for own in alike) else []
            if name in raw:
                problems = drift_of(old, raw[name], expect.drift, limits.get(name)).problems
            for problem in problems:
                yield ("drift",), f"{quoted(name)}: {problem}"


def _rows(location: Location, bounds: Bounds, rows: int) -> Iterator[tuple[Location, str]]:
    if bounds.min is not None and rows < bounds.min:
        yield location, f"{rows:,} rows are {bounds.min - rows:,} short of {bounds.min:,}"
    if bounds.max is not None and rows > bounds.max:
        yield location, f"{rows:,} rows are {rows - bounds.max:,} over {bounds.max:,}"


def _feature(summary: Summary, expected: Expected) -> Iterator[tuple[str, str]]:
    if expected.max_missing is not None and summary.blank_share > expected.max_missing:
        allowed = math.floor(expected.max_missing * summary.rows + 1e-9)
        yield (
            "max_missing",
            f"{summary.blank:,} of {summary.rows:,} rows ({values.percent(summary.blank_share)}) "
            f"miss it, {summary.blank - allowed:,} more than {expected.max_missing:g} allows",
        )
    if summary.numbers:
        yield from _range(summary.feature, summary.numbers, expected)
    if expected.values is not None and (problem := _strays(summary, expected.values)):
        yield "values", problem


def _range(feature: Feature, numbers: Numbers, expected: Expected) -> Iterator[tuple[str, str]]:
    about = "" if numbers.ranks.is_exact else "about "
    listed_counts = list(zip(numbers.ranks.values.tolist(), numbers.ranks.counts, strict=True))
    for key, sign, given, extreme, infinite in (
        ("min", -1, expected.min, numbers.min, numbers.minus_infinite),
        ("max", 1, expected.max, numbers.max, numbers.plus_infinite),
    ):
        extreme = sign * math.inf if infinite else extreme
        if given is None or sign * extreme <= sign * (limit := _summary_key(given, feature)):
            continue
        count = infinite + sum(int(n) for value, n in listed_counts if sign * value > sign * limit)
        side, end = ("below", "least") if sign < 0 else ("above", "greatest")
        yield (
            key,
            f"{about}{_values_are(max(count, 1))} {side} {given}; the {end} is "
            f"{values.number_text(extreme, feature.dtype, exact=True)}",
        )


def _strays(summary: Summary, allowed: list[Any]) -> str | None:
    """Describes the values that are not `allowed`, or returns None if there are none.

    An inexact summary always has such values, since it takes more distinct values to make a summary
    inexact than a spec may list.
    """
    keys = {_summary_key(value, summary.feature) for value in allowed}
    strays = {key: count for key, count in values.counts_of(summary).items() if key not in keys}
    infinite = summary.numbers.infinite if summary.numbers else 0
    if not strays and not infinite and (summary.is_exact or summary.distinct is None):
        return None
    labels = values.labels_of(summary, strays) + ["inf"] * bool(infinite)
    if not summary.is_exact:
        return f"it has far more values than are listed, such as {listed(labels[:5])}"
    count = sum(strays.values()) + infinite
    share = values.percent(count / summary.values)
    return f"{_values_are(count)} not in the list ({share}): {listed(labels, 5)}"


def _values_are(count: int) -> str:
    return "1 value is" if count == 1 else f"{count:,} values are"


def _summary_key(given: Any, feature: Feature) -> Any:
    """Converts a value from the spec to its key in a summary. Raises ValueError if it can't."""
    dtype = feature.dtype
    if given is None:
        return None
    if dtype.family in ("string", "bytes"):
        return int(hash_bytes(pa.array([spelling_of(given)], pa.large_string()))[0])
    if not isinstance(given, str) and not dtype.is_temporal:
        # 0.1 as a float32 is a little over 0.1, and must still pass `max: 0.1`.
        with np.errstate(over="ignore"):
            return float(dtype.numpy.type(given)) if dtype.family == "float" else given
    cells, wanted = pa.array([str(given)], pa.large_string()), Feature(feature.name, dtype)
    typed, faults = conform(cells, Feature(feature.name, STRING), wanted, CellRules(()))
    if faults:
        raise ValueError(f"{quoted(given)} is not a {dtype}. Write it as the data would")
    value = (dtype.to_logical(typed) if dtype.family == "decimal" else typed)[0].as_py()
    return float(value) if dtype.family == "decimal" else value
