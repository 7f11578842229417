"""What the report says of each feature: a panel before its transform, and one after."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import yaml

from shardmill.reader.vocabularies import read_vocabulary
from shardmill.records.manifest import Stored
from shardmill.records.names import SPEC_FILE
from shardmill.report.charts import Bar, Histogram, chart_of
from shardmill.stats.summary import SplitSummary, Statistics, Summary
from shardmill.stats.values import number_text, percent

# Longer vocabularies take too long to read for the sake of a few labels.
_MAX_TOKENS = 50_000
# A cross of many features would otherwise fill a page.
_MAX_SOURCES = 3


@dataclass(frozen=True)
class Panel:
    """A feature's chart and table of statistics, either before or after its transform.

    `facts` has a row for each statistic, with a cell for each of `splits`.
    """

    name: str
    type: str
    chart: Histogram | list[Bar] | None
    splits: list[str]
    facts: dict[str, list[str]]


@dataclass(frozen=True)
class Card:
    """The report's section on one feature. `before` is empty if it has no transform."""

    name: str
    sources: list[str]
    steps: list[str]
    before: list[Panel]
    after: Panel


def cards_of(
    stored: Stored, statistics: Statistics, total: SplitSummary, tokens: Mapping[str, Sequence[Any]]
) -> list[Card]:
    raw = {name: statistics.raw(split) for name, split in statistics.splits.items()}
    written = {name: split.written for name, split in statistics.splits.items()}
    all_raw, spec = statistics.raw(total), yaml.safe_load(stored.read(SPEC_FILE) or b"{}")
    cards = []
    for name, summary in total.written.items():
        sources = statistics.origins.get(name, [])
        before = [_panel(n, raw, all_raw[n]) for n in sources[:_MAX_SOURCES] if n in all_raw]
        after = _panel(name, written, summary, tokens[name])
        cards.append(Card(name, sources, _steps(spec, name) if sources else [], before, after))
    return cards


def tokens_of(stored: Stored, summary: Summary) -> list[Any]:
    """What a feature's values stand for, if they are a vocabulary's ids."""
    feature = summary.feature
    entry = stored.manifest.vocabularies.get(feature.name, {})
    is_ids = entry and feature.ids and entry.get("ids") == feature.ids
    return read_vocabulary(stored, feature.name) if is_ids and entry["size"] <= _MAX_TOKENS else []


def _panel(
    name: str,
    view: Mapping[str, Mapping[str, Summary]],
    total: Summary,
    tokens: Sequence[Any] = (),
) -> Panel:
    splits = {split: features[name] for split, features in view.items() if name in features}
    each = [dict(_facts(summary)) for summary in splits.values()]
    facts = {title: [own.get(title, "") for own in each] for title, _ in _facts(total)}
    chart = chart_of(splits, total, tokens)
    return Panel(name, total.feature.describe(), chart, list(splits), facts)


def _facts(summary: Summary) -> Iterator[tuple[str, str]]:
    feature, numbers = summary.feature, summary.numbers
    about = "" if summary.is_exact else "≈"
    yield "missing", percent(summary.missing / summary.rows)
    if not summary.values:
        return
    if summary.distinct is not None:
        yield "distinct", f"{about}{min(summary.distinct, summary.values):,}"
    if summary.unknown is not None:
        yield "out of vocabulary", percent(summary.unknown / summary.values)
    if numbers and numbers.count and not feature.ids and feature.dtype.family != "bool":
        dtype = feature.dtype
        if not dtype.is_temporal:
            # What is left of a standardized mean is rounding.
            is_zero = abs(numbers.mean) < 1e-6 * numbers.deviation
            yield "mean", number_text(0 if is_zero else numbers.mean)
            yield "deviation", number_text(numbers.deviation)
        yield "min", number_text(numbers.min, dtype)
        yield "median", about + number_text(float(numbers.ranks.quantiles([0.5])[0]), dtype)
        yield "max", number_text(numbers.max, dtype)
    if numbers and numbers.nan:
        yield "NaN", f"{numbers.nan:,}"
    if numbers and numbers.infinite:
        yield "infinite", f"{numbers.infinite:,}"
    if summary.lengths:
        yield "bytes", _span(summary.lengths.min, summary.lengths.max)
    if not feature.is_static:
        dims = (_span(*span) if span else "?" for span in summary.shapes)
        yield "shape", " \N{MULTIPLICATION SIGN} ".join(dims)
    if summary.gaps:
        yield "missing entries", f"{summary.gaps:,}"


def _span(low: float, high: float) -> str:
    return f"{low:,}" if low == high else f"{low:,}\N{EN DASH}{high:,}"


def _steps(spec: Mapping[str, Any], name: str) -> list[str]:
    entry = {str(key): value for key, value in (spec.get("transforms") or {}).items()}.get(name)
    if isinstance(entry, dict) and entry.keys() & {"from", "from_transformed", "steps"}:
        entry = entry.get("steps")
    found = []
    for step in entry if isinstance(entry, list) else [entry] if entry else []:
        ((kind, given),) = step.items() if isinstance(step, dict) else [(step, None)]
        found.append(kind if given in (None, {}) else f"{kind} {_arguments(given)}")
    return found + ["preprocessing_fn"] * bool(spec.get("preprocessing_fn"))


def _arguments(given: Any) -> str:
    """A step's arguments as one line of YAML, without the outer braces of a map."""
    listed = yaml.safe_dump(
        [given], default_flow_style=True, sort_keys=False, allow_unicode=True, width=math.inf
    ).strip()
    return listed[2:-2] if isinstance(given, dict) else listed[1:-1]
