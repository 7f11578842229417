"""How far one feature's values have moved between two sets of rows.

Every measure is a share of the rows, from 0 to 1. One counts as drift only if it is past its limit
and also more than chance would give, so that small samples raise no false alarm.
"""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from shardmill.schemas.errors import listed
from shardmill.schemas.spec.expect import DriftLimits
from shardmill.stats import values
from shardmill.stats.numbers import Numbers
from shardmill.stats.summary import Summary

# Chance exceeds these in about one comparison of 10,000: in standard deviations, and in the units
# of the Kolmogorov-Smirnov statistic.
_SIGMAS = 3.9
_KOLMOGOROV = 2.23
# Categories past this many are compared as one, since rare ones only add noise.
_CATEGORIES = 30


@dataclass(frozen=True)
class Drift:
    """How far one feature has moved, and which limits that exceeds.

    Attributes:
      measure: `ks`, `total_variation`, `ks_of_lengths` or `ks_of_sizes`; None with no values.
      new_share: The share of the new values that the old rows never had, if that can be told.
      problems: A phrase for each limit that is exceeded.
    """

    distance: float | None
    measure: str | None
    old_missing: float
    new_missing: float
    new_share: float | None = None
    new_values: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)


def drift_of(
    old: Summary, new: Summary, limits: DriftLimits, max_distance: float | None = None
) -> Drift:
    """Measures a feature's drift from `old` to `new`.

    `max_distance` is the feature's own limit. Dates move on by nature, so their distance is limited
    only if it is given.
    """
    if max_distance is None:
        is_date = new.feature.dtype.family in ("date", "timestamp")
        max_distance = 1 if is_date else limits.max_distance
    problems = []
    found = _distances(old, new) if _are_comparable(old, new) else []
    past = [item for item in found if item[0] > max(max_distance, item[1])]
    distance, _, measure = max(past or found, default=(None, 0, None))
    if past:
        of = {"ks_of_lengths": " in length", "ks_of_sizes": " in the number of values"}
        problems.append(
            f"moved{of.get(measure or '', '')} by a distance of {distance:.3f}, "
            f"over the limit of {max_distance:g}"
        )
    change = abs(new.blank_share - old.blank_share)
    pooled = (old.blank + new.blank) / (old.rows + new.rows)
    chance = _SIGMAS * math.sqrt(pooled * (1 - pooled) * (1 / old.rows + 1 / new.rows))
    if change > max(limits.max_missing_change + 1e-12, chance):
        problems.append(
            f"missing went from {values.percent(old.blank_share)} to "
            f"{values.percent(new.blank_share)}, a change over the limit of "
            f"{values.percent(limits.max_missing_change)}"
        )
    share, chance, unseen = _new_categories(old, new) if found else (None, 0.0, [])
    if share is not None and share > max(limits.max_new_categories, chance):
        problems.append(
            f"{values.percent(share)} of its values are new ({listed(unseen, 3)}), over the limit "
            f"of {values.percent(limits.max_new_categories)}"
        )
    return Drift(distance, measure, old.blank_share, new.blank_share, share, unseen[:10], problems)


def _are_comparable(old: Summary, new: Summary) -> bool:
    before, after = old.feature.dtype, new.feature.dtype
    if before.is_temporal or after.is_temporal:
        return before == after
    return (old.numbers is None) == (new.numbers is None)


def _distances(old: Summary, new: Summary) -> list[tuple[float, float, str]]:
    """Each distance that applies, as (distance, the most that chance would give, measure)."""
    found = []
    if values.is_categorical(old) and values.is_categorical(new) and old.values and new.values:
        found.append((*_total_variation(old, new), "total_variation"))
        # Where values hardly repeat, as in free text and files, only their lengths can be compared.
        if (old.distinct or 0) > old.values / 2:
            found += _kolmogorov(old.lengths, new.lengths, "ks_of_lengths", old, new)
    else:
        found += _kolmogorov(old.numbers, new.numbers, "ks", old, new)
    return found + _kolmogorov(old.sizes, new.sizes, "ks_of_sizes", old, new)


def _noise(old: Summary, new: Summary) -> float:
    """The scale of sampling noise. It counts rows, since one row's values aren't independent."""
    return math.sqrt(sum(1 / max(1, min(s.rows - s.blank, s.values or s.rows)) for s in (old, new)))


def _kolmogorov(
    first: Numbers | None, second: Numbers | None, measure: str, old: Summary, new: Summary
) -> list[tuple[float, float, str]]:
    """The Kolmogorov-Smirnov distance as a list for `_distances`, empty if a side has no values.

    It is the widest gap between the two sides' shares of values up to any one number.
    """
    if not first or not second or not first.count or not second.count:
        return []
    ranks = [first.ranks, second.ranks]
    points = [own.values for own in ranks]
    if measure == "ks" and old.feature.dtype != new.feature.dtype:
        points = [_coarse(own) for own in points] if _has_float32(old, new) else points
    limits = np.concatenate(points)
    shares = [
        replace(own, values=at).up_to(limits) / own.counts.sum()
        for own, at in zip(ranks, points, strict=True)
    ]
    error = first.ranks.error / first.count + second.ranks.error / second.count
    chance = _KOLMOGOROV * _noise(old, new) + error
    return [(float(np.abs(shares[0] - shares[1]).max()), chance, measure)]


def _has_float32(*summaries: Summary) -> bool:
    return any(summary.feature.dtype.name == "float32" for summary in summaries)


def _coarse(numbers: np.ndarray) -> np.ndarray:
    """Rounds to float32, so that 0.1 as a float32 and as a float64 compare equal."""
    with np.errstate(over="ignore"):
        return numbers.astype(np.float32)


def _total_variation(old: Summary, new: Summary) -> tuple[float, float]:
    """The total variation distance, and the most that chance would give.

    The distance is the share of the values that would have to change category.
    """
    before, after = values.counts_of(old), values.counts_of(new)
    pooled = {key: before.get(key, 0) + after.get(key, 0) for key in before | after}
    # A value that was seen only once has to be on one side alone, so it shows no drift.
    top = [k for k in sorted(pooled, key=pooled.__getitem__, reverse=True) if pooled[k] > 1]
    listed_counts = np.array(
        [[side.get(k, 0) for k in top[:_CATEGORIES]] for side in (before, after)]
    )
    totals = np.array([[old.values], [new.values]])
    counts = np.hstack([listed_counts, totals - listed_counts.sum(1, keepdims=True)])
    shares, both = counts / totals, counts.sum(0) / totals.sum()
    spread = np.sqrt(both * (1 - both)) * _noise(old, new)
    # Half a sum of folded normal variables: its mean, and some deviations.
    chance = (0.8 * spread.sum() + _SIGMAS * 0.85 * math.hypot(*spread)) / 2
    return float(np.abs(shares[0] - shares[1]).sum() / 2), float(chance)


def _new_categories(old: Summary, new: Summary) -> tuple[float | None, float, list[str]]:
    """Finds the values that the old rows never had.

    Returns their share of the new values (None if it can't be told), the most that chance would
    give, and their labels, commonest first.
    """
    if not (old.is_exact and old.values and new.values and values.has_few_values(old)):
        return None, 0.0, []
    before, after = values.counts_of(old), values.counts_of(new)
    if old.numbers and not new.is_exact:
        return None, 0.0, []
    unseen: list[Any] = [key for key in after if key not in before]
    known = sum(count for key, count in after.items() if key in before)
    # Values that the old rows have just once tell how often a new one is due (Good and Turing).
    once = sum(count == 1 for count in before.values())
    due = (once + 1) / old.values
    chance = due + _SIGMAS * math.sqrt(due * (1 / old.values + 1 / new.values))
    return 1 - known / new.values, chance, values.labels_of(new, unseen)
