"""Lists a summary's values, and formats them for people to read."""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pyarrow.compute as pc

from shardmill.schemas.dtypes import DType
from shardmill.stats.sketches import LABEL_BYTES, Tokens
from shardmill.stats.summary import Summary

# Whole numbers with no more distinct values than this are taken for categories.
_FEW = 20


def is_categorical(summary: Summary) -> bool:
    """Whether the order of the values says nothing, so that only their shares matter."""
    feature = summary.feature
    return bool(summary.tokens or feature.ids or feature.dtype.family == "bool")


def has_few_values(summary: Summary) -> bool:
    is_whole = summary.feature.dtype.family == "int"
    return is_categorical(summary) or (is_whole and (summary.distinct or math.inf) <= _FEW)


def counts_of(summary: Summary) -> dict[Any, int]:
    """The count of each listed value, greatest first. A token's key is its hash."""
    if summary.tokens:
        keys, counts = summary.tokens.keys, summary.tokens.counts
        order = _by_count(summary.tokens)
    elif summary.numbers:
        keys, counts = summary.numbers.ranks.values, summary.numbers.ranks.counts
        order = np.argsort(-counts, kind="stable")
    else:
        return {}
    return dict(zip(keys[order].tolist(), counts[order].tolist(), strict=True))


def labels_of(summary: Summary, keys: Iterable[Any]) -> list[str]:
    """The text of some of the keys of `counts_of`."""
    if not summary.tokens:
        return [number_text(key, summary.feature.dtype, exact=True) for key in keys]
    tokens = dict(zip(summary.tokens.keys.tolist(), summary.tokens.labels.to_pylist(), strict=True))
    errors = "ignore" if summary.feature.dtype.family == "string" else "backslashreplace"
    return [
        token[:LABEL_BYTES].decode(errors=errors) + "…" * (len(token) > LABEL_BYTES)
        for token in map(tokens.__getitem__, keys)
    ]


def top_values(summary: Summary, count: int) -> list[tuple[str, int]]:
    top = dict(itertools.islice(counts_of(summary).items(), count))
    return list(zip(labels_of(summary, top), top.values(), strict=True))


def _by_count(tokens: Tokens) -> np.ndarray:
    ties = pc.array_sort_indices(tokens.labels).to_numpy()
    return ties[np.argsort(-tokens.counts[ties], kind="stable")]


def number_text(value: float, dtype: DType | None = None, *, exact: bool = False) -> str:
    """Formats a value by its dtype. A number is rounded to a few digits, unless `exact`."""
    if dtype and dtype.is_temporal and abs(value) < 2**63:
        moment = dtype.to_natural(np.array([round(value)], np.int64))[0]
        if dtype.family == "time":
            return str(np.datetime64(0, "s") + moment).partition("T")[2]
        text = str(moment).replace("T", " ", dtype.family == "timestamp")
        return text if exact or dtype.family == "duration" else text.partition(".")[0]
    if dtype and dtype.family == "bool" and value in (0, 1):
        return "true" if value else "false"
    if exact:
        is_narrow = dtype and dtype.family == "float" and dtype.numpy.itemsize < 8
        return str(np.float32(value) if is_narrow else value)
    if isinstance(value, int) or 1000 <= abs(value) < 1e15:
        return f"{round(value):,}" if abs(value) >= 10_000 else str(round(value))
    return f"{value:.4g}"


def id_text(number: int, tokens: Sequence[Any]) -> str:
    return f"{number} · {tokens[number] if 0 <= number < len(tokens) else '(unknown)'}"


def percent(share: float) -> str:
    """Formats a share as a percentage, and shows 0% or 100% only when it is exactly that."""
    if 0 < share < 0.0005 or 0.9995 <= share < 1:
        return "<0.1%" if share < 0.5 else ">99.9%"
    return f"{share:.1%}".replace(".0%", "%")
