"""`shardmill diff`: how two builds differ in their features, their rows and their values."""

from collections.abc import Collection
from dataclasses import asdict, replace
from typing import Any

from shardmill.records.files import storage
from shardmill.records.manifest import Stored
from shardmill.schemas.errors import ShardmillError, UsageError, quoted, suggestion
from shardmill.schemas.spec.expect import DriftLimits
from shardmill.stats import files
from shardmill.stats.drift import drift_of
from shardmill.stats.summary import Statistics, Summary, comparable, standing_for


def read_sides(old: Stored | None, new: Stored, *, appended: bool) -> tuple[Statistics, Statistics]:
    """The two sets of statistics to compare, the older first.

    With `appended`, the newer is that of the rows that `new` added. The older is then that of
    `old`, or without `old` that of the rows that `new` had before.
    """
    if not appended:
        assert old is not None
        return files.read(old), files.read(new)
    added = files.find(new, "added")
    if added is None:
        raise ShardmillError(
            f"{storage.shown(new.directory)} was not made by --append, so it added no rows to "
            "earlier ones.\nGive two datasets, without --appended."
        )
    if not added.splits:
        raise ShardmillError(
            f"The append that made {storage.shown(new.directory)} added no rows, so there is "
            "nothing to compare.\n`shardmill inspect` shows how many were filtered or rejected."
        )
    before = files.read(old) if old else files.find(new, "before")
    if before is None or not before.splits:
        raise ShardmillError(
            f"The rows that {storage.shown(new.directory)} was appended to have no statistics.\n"
            "Give a dataset to compare with, or build this one again with --force."
        )
    return _comparable(before, added), added


def names_for(stored: Stored, column: str) -> list[str]:
    """`[column]` if the statistics cover it, as a stored feature or a step's input; else `[]`."""
    origins = (files.find_outline(stored) or Statistics({})).origins
    is_read = any(column in sources for sources in origins.values())
    return [column] if is_read or column in stored.manifest.schema else []


def _comparable(before: Statistics, added: Statistics) -> Statistics:
    """Drops from `before` the features that the splits with new rows never had.

    Otherwise an append to an unlabelled split alone would seem to have lost the label.
    """
    alike = [own for name, own in before.splits.items() if name in added.splits]
    held = {n for own in (*alike, *added.splits.values()) for n in (*own.written, *own.sources)}
    splits = {
        name: replace(
            own,
            written={n: summary for n, summary in own.written.items() if n in held},
            sources={n: summary for n, summary in own.sources.items() if n in held},
        )
        for name, own in before.splits.items()
    }
    return replace(before, splits=splits) if alike else before


def compare(
    old: Statistics,
    new: Statistics,
    limits: DriftLimits,
    *,
    split: str | None = None,
    ignore: Collection[str] = (),
    max_row_change: float | None = None,
) -> dict[str, Any]:
    """Compares two sets of statistics, and returns what `diff --json` prints.

    It compares raw values, since scaling would hide a shift.
    """
    origins = new.origins
    old, new = comparable(_narrowed(old, split), _narrowed(new, split))
    totals = old.total(), new.total()
    raw = old.raw(totals[0]), new.raw(totals[1])
    written = totals[0].written, totals[1].written
    names = list(dict.fromkeys([*raw[0], *written[0], *raw[1], *written[1]]))
    if unknown := [name for name in ignore if name not in (*names, *new.withheld)]:
        hint = suggestion(unknown[0], names)
        raise UsageError(f"--ignore: there is no feature {quoted(unknown[0])}. {hint}")
    features = {name: _feature(name, raw, written, limits) for name in names}
    for name in features.keys() & standing_for(ignore, origins, new):
        features[name] |= {"problems": [], "ignored": True}
    problems = [f"{quoted(n)}: {problem}" for n, f in features.items() for problem in f["problems"]]
    change = totals[1].rows / totals[0].rows - 1
    if max_row_change is not None and abs(change) > max_row_change + 1e-12:
        problems.insert(
            0, f"the row count changed by {change:+.1%}, over the limit of {max_row_change:.1%}"
        )
    counts = {
        name: {
            key: side.splits[name].rows if name in side.splits else 0
            for key, side in (("old", old), ("new", new))
        }
        for name in old.splits | new.splits
    }
    return {
        "passed": not problems,
        "problems": problems,
        "rows": {"old": totals[0].rows, "new": totals[1].rows},
        "splits": counts,
        **{
            kind: [name for name, feature in features.items() if feature["change"] == kind]
            for kind in ("added", "dropped", "retyped")
        },
        "features": features,
        "limits": limits.model_dump() | {"max_row_change": max_row_change},
    }


def _narrowed(statistics: Statistics, split: str | None) -> Statistics:
    if split is None:
        return statistics
    if split not in statistics.splits:
        raise UsageError(
            f"--split: one side has no {quoted(split)}. {suggestion(split, statistics.splits)}"
        )
    return replace(statistics, splits={split: statistics.splits[split]})


_Pair = tuple[dict[str, Summary], dict[str, Summary]]


def _feature(name: str, raw: _Pair, written: _Pair, limits: DriftLimits) -> dict[str, Any]:
    """One feature's entry in the result of `compare`: its change of type, and its drift."""
    views = [(view[0].get(name), view[1].get(name)) for view in (written, raw)]
    views = [(old, new) for old, new in views if old or new]
    change, problems, (old, new) = None, [], views[0]
    if old is None or new is None:
        change = "dropped" if old else "added"
        problems.append(f"was {change}")
    for pair in views:
        if not change and pair[0] and pair[1] and _type(pair[0]) != _type(pair[1]):
            change, (old, new) = "retyped", pair
            # A column in which no value was seen has no type of its own.
            if pair[0].values and pair[1].values:
                problems.append(f"was {_type(old)}, and is now {_type(new)}")
    if not change and all(views[-1]):
        old, new = views[-1]
    found: dict[str, Any] = {"change": change, "old_type": _type(old), "new_type": _type(new)}
    found |= dict.fromkeys(["distance", "measure", "old_missing", "new_missing", "new_share"])
    found |= {"new_values": [], "problems": [], "ignored": False}
    if name in raw[0] and name in raw[1]:
        found |= asdict(drift_of(raw[0][name], raw[1][name], limits))
    return found | {"problems": problems + found["problems"]}


def _type(summary: Summary | None) -> str | None:
    return summary.feature.describe() if summary else None
