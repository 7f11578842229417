"""The `filter` language, on Arrow tables."""

import random

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from shardmill.schemas.dtypes import parse_dtype
from shardmill.schemas.errors import ShardmillError, UsageError
from shardmill.schemas.features import Feature, RowSchema
from shardmill.schemas.language.expression import Expression


def table_of(columns):
    """From `{name: (dtype, values)}`, where values are in the dtype's physical form."""
    features = [
        Feature(name, parse_dtype(dtype), shape=(None,) * (name == "tags"), nullable=(0,))
        for name, (dtype, _) in columns.items()
    ]
    features = [
        Feature("tags", f.dtype, "ragged", (None,), (0,)) if f.rank else f for f in features
    ]
    arrays = {f.name: pa.array(columns[f.name][1], f.column_type) for f in features}
    return pa.table(arrays), RowSchema(tuple(features))


SMALL = table_of({
    "n": ("int64", [1, -7, None, 2**60]),
    "x": ("float32", [0.1, float("nan"), None, 2.5]),
    "tiny": ("int8", [100, -128, 0, None]),
    "big": ("uint64", [2**64 - 1, 0, 1, None]),
    "half": ("bfloat16", [b"\x80\x3f", b"\xc0\x7f", None, b"\0\0"]),
    "price": ("decimal(6, 2)", [150, 1234, None, -1]),
    "ok": ("bool", [True, False, None, True]),
    "city": ("string", ["Oslo", "", None, "Zürich"]),
    "blob": ("bytes", [b"\xff", b"", None, b"ab"]),
    "day": ("date", [0, 31, None, 365]),
    "at": ("timestamp[s, Europe/Oslo]", [0, 3600, None, -3600]),
    "tags": ("string", [["a", "b"], [], None, ["c"]]),
    "odd name/1": ("int64", [1, 2, 3, 4]),
})  # fmt: skip


def kept(text, table, schema):
    expression = Expression(text, "filter")
    expression.check(schema)
    return np.flatnonzero(expression.evaluate(table, schema)).tolist()


@pytest.mark.parametrize(
    "text",
    [
        "a > 0 and not b < 0.5",
        "-3 <= a < 4 or c == 'x'",
        "a % 3 == 2",
        "a % -4 == -1",
        "a / 2 > 1.25",
        "(a + 1) * b - 2 >= abs(a)",
        "c in ['x', 'yy'] and a not in [1, 2, 3]",
        "c > 'x' or b != b",
        "b % 0.25 < 0.1",
    ],
)
def test_expressions_agree_with_pandas(text):
    draw = np.random.default_rng(0)
    frame = pd.DataFrame({"a": draw.integers(-9, 9, 300), "b": draw.normal(size=300)})
    frame["c"] = draw.choice(["x", "yy", "z"], 300)
    dtypes = {"a": "int64", "b": "float64", "c": "string"}
    table = table_of({name: (dtypes[name], frame[name].tolist()) for name in frame})
    expected = frame.query(text, engine="python").index.tolist()
    assert 0 < len(expected) < len(frame)
    assert kept(text, *table) == expected


@pytest.mark.parametrize(
    "text, rows",
    [
        ("n != 1", [1, 3]),
        ("not n == 1", [1, 3]),
        ("n is missing or n == 1", [0, 2]),
        ("n > 0 or `odd name/1` == 3", [0, 2, 3]),
        ("x == 0.1", [0]),
        ("x != 0.1", [3]),
        ("x is None", [1, 2]),
        ("half is not null and half < 0.5", [3]),
        ("n == 1152921504606846976", [3]),
        ("n == 1152921504606846977", []),
        ("n > 1.5", [3]),
        ("n > x", [0, 3]),
        ("x * 100000001 > 2e8", [3]),
        ("tiny * tiny > 9999", [0, 1]),
        ("tiny < 1000", [0, 1, 2]),
        ("5 % tiny == 5", [0]),
        ("big == 18446744073709551615", [0]),
        ("big > -1", [0, 1, 2]),
        ("big > n", [0, 1]),
        ("big > tiny", [0, 1, 2]),
        ("big > 1.5 and big > x", [0]),
        ("big > price", [0]),
        ("big in [-1, 1, 18446744073709551614]", [2]),
        ("big - 1 == 18446744073709551614", [0]),
        ("big - 1 < 0", [1]),
        ("big % 10 == 5", [0]),
        ("5 % big == 5", [0]),
        ("(big * 2 + 1) % 7 % 4 == 3", [0, 2]),
        ("-big % 10 == 9", [2]),
        ("abs(-big) / 2 > 9e18", [0]),
        ("big * x > 1e18", [0]),
        ("n < 9223372036854775808", [0, 1, 3]),
        ("n + 9223372036854775808 == 9223372036854775801", [1]),
        ("price == 12.34 or price < 0", [1, 3]),
        ("ok", [0, 3]),
        ("ok == false", [1]),
        ("len(city) == 6 or city == ''", [1, 3]),
        ("lower(city) == 'oslo' or endswith(upper(city), 'ÜRICH')", [0, 3]),
        ("matches(city, '^[A-O]') and contains(city, 'sl') and startswith(city, 'O')", [0]),
        ("city == '`n`'", []),
        (r"matches(city, '\bOslo\b')", [0]),
        ("tiny / tiny != 1", []),
        ("len(blob) == 1", [0]),
        ("day >= '1970-02-01'", [1, 3]),
        ("at == '1970-01-01 01:00'", [0]),
        ("len(tags) < 2", [1, 3]),
        ("tags is missing", [2]),
        ("n > 0\n and ok", [0, 3]),
    ],
)
def test_an_expression_keeps_the_rows_where_it_is_true_and_not_unknown(text, rows):
    assert kept(text, *SMALL) == rows


@pytest.mark.parametrize(
    "text, message",
    [
        ("cty == 'Oslo'", 'no feature "cty".*Did you mean "city"'),
        ("city == Oslo", "text goes in quotes"),
        ("n = 1", "can't be read"),
        ("city in ['Oslo' 'Bern']", "side by side"),
        ("city == 'O''Neil'", "side by side"),
        ("(n > 1) & ok", "Write `and`"),
        ("n", "is not true or false"),
        ("`odd name/1` + 1", "`odd name/1` \\+ 1"),
        ("n == None", "is missing"),
        ("n < 1" + "0" * 20, "has over 20 digits"),
        ("n == '1'", "Only text goes in quotes"),
        ("day > '31/31/2020'", "not a value of date"),
        ("city > 1", "`greater` can't take \\(string, int64\\)"),
        ("city / 2 > 1", "`/` can't take string"),
        ("tags == 'a'", "not a single value"),
        ("'a' in city", "use contains"),
        ("print('hello')", "no such call"),
        ("city.lower() == 'a'", "not part of the filter language"),
        ("[c for c in city]", "not part of the filter language"),
    ],
)
def test_a_wrong_expression_is_refused_without_any_data(text, message):
    with pytest.raises(UsageError, match=message):
        Expression(text, "filter").check(SMALL[1])


def test_a_whole_number_that_grows_too_large_is_an_error():
    with pytest.raises(ShardmillError, match="a result has over 20 digits"):
        kept("big * big > 0", *SMALL)


_ATOMS = [
    *(f"`{name}`" for name in SMALL[1].names), "n", "x", "nope", "0", "1", "-1", "2.5", "1e999", "1j",
    "9" * 25, "''", "'a'", "'('", "'1970-01-02'", "'\\ud800'", "b'a'", "None", "true", "missing", "...",
]  # fmt: skip
_OPERATORS = "+ - * / % ** // & == != < >= and or in is".split() + ["not in", "is not"]  # noqa: RUF005, SIM905
_CALLS = ["len", "abs", "lower", "upper", "contains", "matches", "startswith", "-", "not ", "", "n"]


def _random_expression(draw, depth):
    if depth == 0 or draw.random() < 0.2:
        return draw.choice(_ATOMS)
    parts = [_random_expression(draw, depth - 1) for _ in range(2)]
    some = ", ".join(parts[: draw.randrange(3)])
    binary = f" {draw.choice(_OPERATORS)} ".join(parts)
    return draw.choice(
        [binary, binary, f"({binary})", f"{draw.choice(_CALLS)}({some})", f"[{some}]"]
    )


def test_any_text_gives_a_mask_or_a_shardmill_error():
    draw, masks = random.Random(0), 0
    texts = [
        "",
        "\0",
        "(" * 500 + "n" + ")" * 500,
        "-" * 5000 + "n > 0",
        "n" + "+n" * 5000 + ">0",
        "not " * 4000 + "ok",
    ]
    for _ in range(4000):
        text = _random_expression(draw, draw.randrange(1, 4))
        text += draw.choice(["", " > 0", f" == {draw.choice(_ATOMS)}"])
        if draw.random() < 0.1:
            at = draw.randrange(len(text))
            text = text[:at] + draw.choice("`'\"\\()#\n.:é") + text[at + 1 :]
        texts.append(text)
    for text in texts:
        try:
            Expression(text, "filter").names()
            mask = Expression(text, "filter").evaluate(*SMALL)
        except ShardmillError as error:
            assert str(error).replace("\n", "").isprintable(), text
            continue
        assert (mask.dtype, mask.shape) == (bool, (4,)), text
        masks += 1
    assert masks > 100
