"""The lowered steps with their arguments, and awkward values of every dtype and shape for them."""

import itertools
from dataclasses import replace

import ml_dtypes
import numpy as np
import pyarrow as pa

from shardmill.schemas.columns.parts import Parts, offsets_of
from shardmill.schemas.dtypes import FLOAT32, parse_dtype
from shardmill.schemas.features import Feature
from shardmill.transforms.step import StepError, StepInput
from shardmill.transforms.steps import STEPS

_NUMBERS = [
    "bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64", "float16",
    "bfloat16", "float32", "float64",
]  # fmt: skip
DTYPES = [
    *_NUMBERS, "complex64", "string", "bytes", "date", "time[ms]", "duration[s]", "timestamp[ns]",
    "timestamp[ms, Europe/Paris]", "decimal(10, 2)", "decimal(30, 2)",
]  # fmt: skip
_PARTS = ["year", "quarter", "month", "week", "day", "day_of_year", "day_of_week", "is_weekend"]
CASES = {
    "add_tokens": [{"start": 1}, {"start": 1, "end": 0}, {"end": "]"}],
    "bucketize": [3, [-1, 0, 0.1, 1e30], {"buckets": 2, "per": "channel"}],
    "cast": [*_NUMBERS, "string", "bytes"],
    "clip": [[0, 3], {"max": 2.5}],
    "compute": [
        "a + b", "a - b", "a * b", "a / b", "a % b", "a / 3 + 0.1", "-a", "abs(a)", "log(a)",
        "sqrt(a)", "floor(a)", "min(a, b)", "a < b or a == b", "a != b and a > 0", "len(a)",
        "coalesce(a, b)", "a is missing", "upper(a)", "lower(a)", "contains(a, '.')",
        "endswith(a, 'c')", "matches(a, '^.b|ß')", "days_between(a, b)",
    ],
    "concat": ["float32", "float64", "int64"],
    "count_encode": [{}],
    "cross": [{}, 1000],
    "date_part": [_PARTS, ["hour", "minute", "second"], "week", "hour"],
    "hash_bucket": [7, 2**61 - 1],
    "impute": [0, 0.5, {"value": "?"}, "mean", "median", "mode", {"strategy": "mean", "per": "channel"}],
    "log1p": [{}],
    "map_values": [{1: 2, 0: None}, {"mapping": {1: "x"}, "default": "y"}, {"1": 0.5}, {"1": "é"}],
    "min_max": [{}, [-1, 1]],
    "multi_hot": [4, {"width": 4, "counts": True}],
    "ngrams": [2, [1, 3]],
    "one_hot": [4, {"width": 2, "dtype": "bool"}],
    "pad": [3, {"length": 5, "side": "start"}],
    "rescale": [1e-30, {"scale": 1 / 3, "offset": 0.1}],
    "target_encode": ["y"],
    "tf_idf": [{"width": 4}, {"width": 4, "norm": "l1", "sublinear_tf": True, "sparse": True}],
    "tokenize": ["word", "character", {"separator": "."}],
    "truncate": [1, {"length": 2, "side": "start"}],
    "vocabulary": [{}, {"top_k": 2, "oov_buckets": 3}, {"top_k": 2, "oov_buckets": 0}],
    "z_score": [{}, {"per": "channel"}],
}  # fmt: skip
_TEXT = [
    "", "1", "1", "-0", "+7", "1.5e3", ".5", "1e999", "1e-320", "9223372036854775808",
    "-9223372036854775808", "007", " a  b\tc\u00a0d\n", "a.b\nc", "..", "a|b\\", "Straße İ ΟΔΟΣ",
    "a\0b", "x" * 70, "1\n", "\U0001f600",
]  # fmt: skip
_COUNT = 48


def awkward_values(dtype, seed):
    """Values at the dtype's limits, around zero and between, in a seeded order."""
    random = np.random.default_rng(seed)
    if dtype.is_text:
        words = ["1.00", "-25.10"] if dtype.family == "decimal" else [w.encode() for w in _TEXT]
        words += [b"\xff|\xc3"] * (dtype.family == "bytes")
        return pa.array(words, dtype.physical).take(random.permutation(_COUNT) % len(words))
    if dtype.family == "float":
        info = ml_dtypes.finfo(dtype.numpy)
        edges = [
            min(float(info.max), 1e100),
            float(info.smallest_subnormal),
            float(info.tiny),
            1e-40,
        ]
        edges += [0, 1, 0.1, np.inf, 2.0**63, 255.5, 65520, 1 + 2.0**-11 + 2.0**-30, 3e-9]
        values = [*edges, *(-edge for edge in edges), np.nan, *random.lognormal(0, 3, 21)]
    elif dtype.family == "int":
        info = np.iinfo(dtype.numpy)
        values = [info.min, info.max, info.max // 2, max(info.min, -1), 0, 1, 1, 2, 3, 3, 100]
    else:
        values = [0, 1, 1, 3, -1, 35, 86_399, -719_468, 1_711_846_800]
        values += [1_711_846_800_000, -(2**62)] * (dtype.family == "timestamp")
    with np.errstate(all="ignore"):
        return np.array(values, dtype.numpy)[random.permutation(_COUNT) % len(values)]


def columns(dtype, name, seed):
    """The values as single ones, lists and tensors, with something missing at every level."""
    values, there = awkward_values(dtype, seed), np.arange(seed, seed + _COUNT) % 5 > 0
    rows = np.array([True, False, True, True, True, True, True])
    lengths = np.array([4, 0, 0, 2, 30, 6, 6])
    yield Feature(name, dtype), Parts(values)
    yield Feature(name, dtype, nullable=(0,)), Parts(values, valid={0: there})
    yield Feature(name, dtype), Parts(values[:0])
    lists = Feature(name, dtype, "ragged", (None,), (0, 1))
    yield lists, Parts(values, [offsets_of(lengths)], {0: rows, 1: there})
    yield lists, Parts(values[:0], [offsets_of(lengths * 0)], {0: rows})
    fixed = Feature(name, dtype, shape=(4, 2), nullable=(0,))
    yield fixed, Parts(values, [offsets_of(rows * 8)], {0: rows})
    yield replace(fixed, nullable=()), Parts(values, [np.arange(7) * 8])
    shapes = np.stack([lengths // 2, rows * 2], 1)
    yield replace(fixed, shape=(None, 2)), Parts(values, [offsets_of(lengths)], {0: rows}, shapes)


def fitted(step, given, parts):
    if (accumulator := step.accumulator(given)) is None:
        return given
    if step.taught_by:
        targets = Parts(np.arange(parts.rows, dtype=np.float32))
        summary = accumulator.of_targets(parts, targets, np.arange(parts.rows))
    else:
        summary = accumulator.of_rows(parts)
    given = replace(
        given, summary=accumulator.finish(accumulator.trim(accumulator.combine(summary)))
    )
    step.check_fitted(given)
    return given


def suited(name, dtypes):
    """Yields the step, its fitted input and the inputs' parts, wherever the step takes them."""
    for arguments, dtype in itertools.product(CASES[name], map(parse_dtype, dtypes)):
        step = STEPS[name].model_validate(arguments)
        count = len(step.inputs) or 1 + step.combines
        for pairs in zip(*(columns(dtype, "ab"[at], at) for at in range(count)), strict=True):
            (feature, *others), parts = zip(*pairs, strict=True)
            given = StepInput(feature, others=tuple(others), target=Feature("y", FLOAT32))
            try:
                step.output(given)
                given = fitted(step, given, parts[0])
                step.output(given)
            except StepError:
                continue
            yield step, given, parts
