"""`compute`, and the functions that it shares with `filter`."""

import datetime
import math
import random

import pyarrow as pa
import pytest
import tensorflow as tf

from shardmill.graphs.values import Tensors, specs_of, to_parts, to_tensors
from shardmill.schemas.columns.parts import put_together, take_apart
from shardmill.schemas.errors import DataError, UsageError
from shardmill.schemas.language.evaluator import Evaluator
from shardmill.schemas.language.expression import Expression
from shardmill.transforms.step import StepError, StepInput
from shardmill.transforms.steps.compute import Compute
from tests.building import build_file, column, types_of
from tests.rows.test_expressions import table_of

_VALUES = {
    "n": ("int64", [0, 1, -1, 7, -7, 2**62, -(2**63), 2**63 - 1, 2**53 + 1, 3_037_000_500]),
    "m": ("int64", [0, -1, 2, 3, -5, 3_037_000_500]),
    "tiny": ("int8", [0, -128, 127, 3]),
    "x": ("float32", [0.0, -0.0, 0.1, -2.5, 3e38, math.inf, math.nan, 7.0]),
    "y": ("float64", [0.0, 0.1, -7.25, 1e150, -math.inf, math.nan, 3.0]),
    "price": ("decimal(6, 2)", [0, 35, -1, 700, 999_999]),
    "ok": ("bool", [True, False]),
    "s": ("string", ["", "Straße", "İx", "ΟΔΟΣ", "a.b\nc", "ab"]),
    "day": ("date", [0, -1, 31, 20_000]),
    "t": ("timestamp[ms]", [0, -1, 86_400_000, 1_700_000_000_123]),
    "u": ("timestamp[s]", [0, 86_400, 1_700_000_000]),
    "tags": ("string", [[], ["a", "b"]]),
}
_rows = random.Random(0)
TABLE, SCHEMA = table_of(
    {
        name: (dtype, _rows.choices([*values, None], k=60))
        for name, (dtype, values) in _VALUES.items()
    }
)
_FORMS = {
    "N": [
        "(N + N)", "(N - N)", "(N * N)", "(N / N)", "(N % N)", "(-N)", "abs(N)", "log(N)", "sqrt(N)",
        "floor(N)", "min(N, N)", "max(N, N, N)", "coalesce(N, N)", "where(B, N, N)",
        "where(B, N, missing)", "len(S)", "len(tags)", "days_between(T, T)",
    ],
    "B": [
        "(N < N)", "(N == N)", "(N >= N > N)", "(B and B)", "(B or B)", "(not B)", "(B != B)",
        "(N in [0, 7, 0.1])", "(S not in ['', 'ab'])", "(S == S)", "(T <= T)", "(x is missing)",
        "(tags is not missing)", "contains(S, '.')", "startswith(S, 'a')", "endswith(S, 'ße')",
        "matches(S, '^.b|c$')",
    ],
    "S": ["lower(S)", "upper(S)", "coalesce(S, 'none')", "where(B, S, S)"],
    "T": ["max(T, T)", "coalesce(T, '1970-01-02')", "(t + (t - u))"],
}  # fmt: skip
_LEAVES = {
    "N": ["n", "m", "tiny", "x", "y", "price", "n", "m", "x", "y", "0", "1", "3", "0.1", "0.0"],
    "B": ["ok", "ok", "true"], "S": ["s"], "T": ["day", "t", "u"],
}  # fmt: skip


def made_up(kind, depth, choose):
    if not depth:
        return choose.choice(_LEAVES[kind])
    form = choose.choice(_FORMS[kind])
    return "".join(made_up(c, choose.randrange(depth), choose) if c in _FORMS else c for c in form)


def by_filter(text):
    """Each row's value, or "overflow"."""

    def values(table):
        try:
            return Expression(text, "").value(Evaluator(table, SCHEMA)).to_pylist()
        except DataError:
            half = len(table) // 2
            return values(table[:half]) + values(table[half:]) if half else ["overflow"]

    return values(TABLE)


def by_compute(text, *, traced):
    step = Compute(expression=text)
    first, *others = features = [SCHEMA[name] for name in step.inputs]
    given = StepInput(first, others=tuple(others))
    result, apply = step.output(given), step.kernel(given).apply

    def run(flats):
        made = apply(
            *(Tensors.from_flat(flat, "", f) for flat, f in zip(flats, features, strict=True))
        )
        return made.flat(""), list(made.faults.values())

    if traced:  # TensorFlow then rewrites the arithmetic.
        run = tf.function(run, [[specs_of(f).flat("") for f in features]], autograph=False)
    flat, faults = run([to_tensors(f, take_apart(f, TABLE[f.name])).flat("") for f in features])
    stored = put_together(result, to_parts(result, Tensors.from_flat(flat, "", result)))
    wrong = pa.array(faults[0].numpy() if faults else [False] * len(TABLE))
    values = result.dtype.to_logical(pa.compute.if_else(wrong, None, stored)).to_pylist()
    return [
        "overflow" if bad else value for value, bad in zip(values, wrong.to_pylist(), strict=True)
    ]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.slow
def test_filter_and_compute_agree_on_every_value(seed):
    choose, compared, overflows = random.Random(seed), 0, 0
    for number in range(80):
        text = made_up(choose.choice("NNNBBST"), 3, choose)
        if not Compute(expression=text).inputs:
            continue
        try:
            found = by_compute(text, traced=number % 4 == 0)
        except StepError as error:
            if "only `filter`" not in str(error):
                assert set(by_filter(text)) == {"overflow"}, (text, error)
            continue
        wanted = by_filter(text)
        if "price" in text:  # In a graph, a decimal has 18 digits.
            wanted = [a if a == "overflow" else b for a, b in zip(found, wanted, strict=True)]
        assert found == wanted, text
        compared, overflows = compared + 1, overflows + ("overflow" in found)
    assert compared > 50
    assert overflows


ROWS = "a,b,day,seen\n6,4,2026-01-01,2026-01-03 12:00:00\n0,0,2026-01-05,\n-1,,2026-01-02,2026-01-01 00:00:00\n5,0,2026-01-01,\n"


@pytest.mark.slow
def test_the_functions_mean_what_the_manual_says(tmp_path):
    wanted = {
        "a / b": [1.5, None, None, math.inf],
        "a % b": [2, None, None, None],
        "where(b > 0, 'some', 'none')": ["some", "none", "none", "none"],
        "coalesce(b, a)": [4, 0, -1, 0],
        "min(a, b)": [4, 0, None, 0],
        "max(a, 0.5)": [6, 0.5, 0.5, 5],
        "floor(sqrt(a))": [2, 0, None, 2],
        "log(a - 5)": [0, None, None, -math.inf],
        "days_between(day, seen)": [2.5, None, -1, None],
        "days_between('2026-01-02', day)": [-1, 3, 0, -1],
        "max(day, '2026-01-02')": [datetime.date(2026, 1, n) for n in (2, 5, 2, 2)],
    }
    transforms = {f"f{at}": {"compute": text} for at, text in enumerate(wanted)}
    built = build_file(tmp_path, ROWS, transforms=transforms, filter="coalesce(b, 1) >= min(0, a)")
    assert {text: column(built, f"f{at}") for at, text in enumerate(wanted)} == wanted
    assert [types_of(built)[name] for name in ("f0", "f3", "f7")] == [
        "float64?",
        "int64",
        "float32?",
    ]


def test_it_reads_raw_values_and_is_served_with_its_later_steps(tmp_path):
    transforms = {"a": "z_score", "twice": {"compute": "2 * a + 2", "steps": ["log1p"]}}
    built = build_file(tmp_path, ROWS, transforms=transforms, drop=["a", "b", "day", "seen"])
    assert column(built, "twice") == pytest.approx([math.log(n) for n in (15, 3, 1, 13)])
    assert float(built.transform({"a": [6]})["twice"][0]) == column(built, "twice")[0]


@pytest.mark.parametrize(
    ("entry", "error", "message"),
    [
        ({"compute": "a * 9223372036854775807"}, DataError, "line 2.* overflows in `a \\* 9223"),
        ({"compute": "a +"}, UsageError, "can't be read"),
        ({"compute": "aa + 1"}, UsageError, 'no column "aa"'),
        ({"compute": "1 + 1"}, UsageError, "names no feature"),
        ({"compute": "a + day"}, UsageError, "`add` can't take"),
        ({"compute": "a", "from": "b"}, UsageError, "names its own raw features"),
        (
            {"compute": "where(a > 0, 'x', 'y') < 'y'"},
            UsageError,
            "only `filter` can put text in order",
        ),
    ],
)
def test_mistakes_are_explained(tmp_path, entry, error, message):
    with pytest.raises(error, match=message):
        build_file(tmp_path, ROWS, transforms={"made": entry})
