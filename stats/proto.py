"""Summaries as tensorflow-metadata's statistics, filled in as TensorFlow Data Validation does."""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np
from tensorflow_metadata.proto.v0 import statistics_pb2

from shardmill.stats.numbers import Numbers
from shardmill.stats.sketches import DISTINCT_ERROR
from shardmill.stats.summary import Summary
from shardmill.stats.values import has_few_values, top_values

_BUCKETS = 10
_TOP_VALUES = 20
# Data Validation infers a feature's domain, and finds new values, from the rank histogram.
_RANKED_VALUES = 1000
_Feature, _Histogram = statistics_pb2.FeatureNameStatistics, statistics_pb2.Histogram


def to_proto(split: str, rows: int, features: Mapping[str, Summary]) -> Any:
    """A DatasetFeatureStatisticsList with one dataset, as most of Data Validation requires."""
    result = statistics_pb2.DatasetFeatureStatisticsList()
    dataset = result.datasets.add(name=split, num_examples=rows)
    for name, summary in features.items():
        feature = dataset.features.add()
        feature.path.step.append(name)
        dtype = summary.feature.dtype
        if summary.numbers or not dtype.is_text:  # A feature that came after these rows has none.
            _numeric(feature, summary, summary.numbers or Numbers.of(np.empty(0)))
        else:
            _textual(feature, summary)
        _custom(feature.custom_stats, summary)
    return result


def _common(common: Any, summary: Summary) -> None:
    there = summary.rows - summary.missing
    common.SetInParent()
    common.num_non_missing, common.num_missing = there, summary.missing
    if not there:
        return
    sizes = summary.sizes or Numbers.counted(np.array([1]), np.array([there]))
    common.min_num_values, common.max_num_values = int(sizes.min), int(sizes.max)
    common.avg_num_values, common.tot_num_values = summary.values / there, summary.values
    _quantiles(common.num_values_histogram, sizes)


def _numeric(feature: Any, summary: Summary, numbers: Numbers) -> None:
    is_whole = summary.feature.dtype.family not in ("float", "complex", "decimal")
    feature.type, found = _Feature.INT if is_whole else _Feature.FLOAT, feature.num_stats
    _common(found.common_stats, summary)
    if not summary.values:
        return
    standard, quantiles = (found.histograms.add(num_nan=numbers.nan) for _ in range(2))
    quantiles.type = _Histogram.QUANTILES
    if not numbers.count:
        return
    found.mean, found.std_dev, found.num_zeros = numbers.mean, numbers.deviation, numbers.zeros
    found.min, found.max, found.median = numbers.min, numbers.max, numbers.ranks.quantiles([0.5])[0]
    _quantiles(quantiles, numbers)
    edges = even_edges(numbers.min, numbers.max, _BUCKETS if numbers.min < numbers.max else 1)
    for (low, high), count in zip(
        itertools.pairwise(edges), histogram(numbers, edges), strict=True
    ):
        standard.buckets.add(low_value=low, high_value=high, sample_count=count)


def even_edges(low: float, high: float, buckets: int) -> np.ndarray:
    # In halves, since the span of two floats may be more than a float holds.
    return np.linspace(low / 2, high / 2, buckets + 1) * 2


def histogram(numbers: Numbers, edges: np.ndarray) -> np.ndarray:
    """As `numpy.histogram`, but values beyond the edges count in the outer buckets."""
    below = numbers.ranks.up_to(edges[1:-1], inclusive=False)
    return np.diff(below, prepend=0, append=numbers.count)


def _quantiles(found: Any, numbers: Numbers) -> None:
    inner = numbers.ranks.quantiles(np.arange(1, _BUCKETS) / _BUCKETS).tolist()
    found.type = _Histogram.QUANTILES
    for low, high in itertools.pairwise([numbers.min, *inner, numbers.max]):
        found.buckets.add(low_value=low, high_value=high, sample_count=numbers.count / _BUCKETS)


def _textual(feature: Any, summary: Summary) -> None:
    is_bytes, lengths = summary.feature.dtype.family == "bytes", summary.lengths
    feature.type = _Feature.BYTES if is_bytes else _Feature.STRING
    found = feature.bytes_stats if is_bytes else feature.string_stats
    _common(found.common_stats, summary)
    found.unique = summary.distinct
    if not lengths or not lengths.count:
        return
    if is_bytes:
        found.avg_num_bytes, found.min_num_bytes = lengths.mean, lengths.min
        found.max_num_bytes = found.max_num_bytes_int = lengths.max
        return
    found.avg_length = lengths.mean
    ranked = top_values(summary, _RANKED_VALUES)
    _ranks(found.rank_histogram, ranked)
    for value, count in ranked[:_TOP_VALUES]:
        found.top_values.add(value=value, frequency=count)


def _ranks(found: Any, ranked: list[tuple[str, int]]) -> None:
    for rank, (label, count) in enumerate(ranked):
        found.buckets.add(low_rank=rank, high_rank=rank, label=label, sample_count=count)


def _custom(custom: Any, summary: Summary) -> None:
    """Adds custom statistics for what the proto has no field for, such as bounds on errors."""
    numbers, tokens = summary.numbers, summary.tokens
    found: dict[str, float | None] = {"missing_entries": summary.gaps or None}
    if numbers:
        found |= {"distinct": summary.distinct, "infinite": numbers.infinite or None}
        found["rank_error"] = numbers.ranks.error / numbers.count if numbers.ranks.error else None
        if has_few_values(summary) and numbers.count:
            _ranks(custom.add(name="top_values").rank_histogram, top_values(summary, _TOP_VALUES))
    if tokens and tokens.error:
        found["frequency_error"] = tokens.error
    if not summary.is_exact and summary.distinct:
        found["distinct_error"] = DISTINCT_ERROR
    if summary.unknown is not None and summary.values:
        found["out_of_vocabulary_rate"] = summary.unknown / summary.values
    for name, value in found.items():
        if value is not None:
            custom.add(name=name, num=value)
    if summary.shapes and (spans := [span for span in summary.shapes if span]):
        for name, dims in zip(("min_shape", "max_shape"), zip(*spans, strict=True), strict=True):
            custom.add(name=name, str=str(list(dims)))
