"""What a dataset's statistics suggest is wrong with it."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from shardmill.schemas.errors import quoted
from shardmill.schemas.spec.expect import DriftLimits
from shardmill.schemas.spec.model import TRAIN
from shardmill.stats import values
from shardmill.stats.drift import drift_of
from shardmill.stats.sketches import DISTINCT_ERROR
from shardmill.stats.summary import ROW_HASHES, SplitSummary, Statistics, Summary

# Fewer values than this are often all different by chance.
_ENOUGH = 40
# A greater share of values that a vocabulary lacks is worth a warning.
MANY_UNKNOWN = 0.05
# Text that is longer on average is prose, not an id.
PROSE_BYTES = 64


@dataclass(frozen=True)
class Finding:
    """One likely problem. `subject` names a feature, or two splits if `kind` is `identical`."""

    kind: str
    subject: str
    text: str


# Each kind's title, and why it matters; the gravest first.
KINDS = {
    "identical": (
        "Identical rows in two splits",
        "Scores on rows seen in training flatter a model.",
    ),
    "skew": ("Skew between splits", "A model is judged on other data than it learns from."),
    "label": ("Unbalanced label", "Always guessing one class will look accurate."),
    "unknown": ("Many tokens out of vocabulary", "They all look the same to a model."),
    "infinite": ("Infinite values", "One of them can turn a loss into NaN."),
    "missing": ("Mostly missing", "There is little here to learn from."),
    "constant": ("Constant", "There is nothing here to learn from."),
    "id": ("Looks like an id", "A model can memorize rows by it."),
}


def findings_of(statistics: Statistics, total: SplitSummary, label: list[str]) -> list[Finding]:
    """All likely problems, the gravest first. `total` is the summary of all splits together."""
    found = [*_identical(statistics), *_skew(statistics), *_unknown(statistics)]
    for name, summary in statistics.raw(total).items():
        if flaw := flaw_of(summary):
            found.append(Finding(flaw[0], name, flaw[1]))
    for name, summary in total.written.items():
        if summary.numbers and summary.numbers.infinite:
            found.append(Finding("infinite", name, f"{summary.numbers.infinite:,} of its values"))
        is_class = name in label and summary.feature.is_scalar and values.has_few_values(summary)
        if is_class and len(counts := list(values.counts_of(summary).values())) > 1:
            share = counts[0] / summary.values
            text = f"{values.percent(share)} of the rows have one class"
            found += [Finding("label", name, text)] if share >= 0.9 else []
    return sorted(found, key=lambda finding: list(KINDS).index(finding.kind))


def flaw_of(summary: Summary) -> tuple[str, str] | None:
    """Why a model would hardly learn from the feature: a kind of finding, and its text."""
    if summary.blank_share > 0.5:
        return "missing", f"missing in {values.percent(summary.blank_share)} of the rows"
    is_uniform = not summary.sizes or summary.sizes.min == summary.sizes.max
    odd = summary.gaps + (summary.numbers.nan + summary.numbers.infinite if summary.numbers else 0)
    if summary.distinct == 1 and summary.rows > 1 and is_uniform and not odd:
        value = values.top_values(summary, 1)[0][0]
        shown = quoted(value, 40) if summary.tokens else value
        return "constant", f"always {shown}" + ", or missing" * bool(summary.missing)
    family = summary.feature.dtype.family
    is_short = not summary.lengths or summary.lengths.mean <= PROSE_BYTES
    if summary.feature.is_scalar and family in ("int", "string") and is_short:
        least = 0.98 if summary.is_exact else 0.98 - 2 * DISTINCT_ERROR
        if summary.values >= _ENOUGH and (summary.distinct or 0) >= least * summary.values:
            every = (
                "every"
                if summary.is_exact and summary.distinct == summary.values
                else "nearly every"
            )
            return "id", f"{every} row has a value of its own"
    return None


def shared_rows(first: SplitSummary, second: SplitSummary) -> tuple[int, bool]:
    """How many distinct rows both have, and whether that is a count or an estimate."""
    hashes = first.row_hashes, second.row_hashes
    both = np.intersect1d(*hashes, assume_unique=True)
    ends = [int(own[-1]) for own in hashes if len(own) == ROW_HASHES]
    return (round(len(both) * 2**64 / min(ends)), False) if ends else (len(both), True)


def _identical(statistics: Statistics) -> Iterator[Finding]:
    for (name, split), (other, theirs) in itertools.combinations(statistics.splits.items(), 2):
        count, is_exact = shared_rows(split, theirs)
        if count:
            rows = f"{'' if is_exact else 'about '}{count:,} row{'s' * (count > 1)}"
            yield Finding("identical", f"{name} and {other}", f"share {rows}, apart from any label")


def _skew(statistics: Statistics) -> Iterator[Finding]:
    first = TRAIN if TRAIN in statistics.splits else next(iter(statistics.splits))
    base, limits = statistics.splits[first], DriftLimits()
    made: dict[str, list[str]] = {}
    for name in base.written:
        for source in statistics.origins.get(name, [name]):
            made.setdefault(source, []).append(name)
    before = statistics.raw(base)
    for split, own in ((name, own) for name, own in statistics.splits.items() if name != first):
        for name, summary in statistics.raw(own).items():
            problems = drift_of(before[name], summary, limits).problems if name in before else []
            results = (
                drift_of(base.written[result], own.written[result], limits).problems
                for result in made.get(name, ())
                if result in own.written
            )
            # Two spellings that a transform makes one are no skew.
            if problems and summary.tokens and not any(results):
                continue
            for problem in problems:
                yield Finding(
                    "skew", name, f"from {first} to {split}, {problem.rpartition(', ')[0]}"
                )


def _unknown(statistics: Statistics) -> Iterator[Finding]:
    for split, own in statistics.splits.items():
        for name, summary in own.written.items():
            if summary.unknown and (share := summary.unknown / summary.values) > MANY_UNKNOWN:
                yield Finding("unknown", name, f"{values.percent(share)} in {split}")
