import ast

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardmill.schemas.errors import UsageError
from shardmill.schemas.spec.file import spec_from_dict, spec_from_yaml
from tests.building import build_data, column

CHANGE = "b' or 'x' == 'x"


def filled(spec, **variables):
    return spec_from_dict(spec, variables, ".").data


@given(st.text(st.sampled_from("'\"\\\n\r\0#`${}ax é"), max_size=8), st.sampled_from("'\""))
def test_any_value_in_quotes_is_that_text(value, mark):
    text = filled({"filter": f"# it's\ncity == {mark}${{c}}{mark}"}, c=value)["filter"]
    assert ast.literal_eval(ast.parse(text).body[0].value.comparators[0]) == value


@pytest.mark.parametrize(
    "spec",
    [
        lambda text: {"filter": [text]},
        lambda text: {"sample": {"fraction": 0.5, "where": text}},
        lambda text: {"transforms": {"a": {"compute": text}}},
        lambda text: {"transforms": {2020: [{"compute": {"expression": text}}, "z_score"]}},
        lambda text: {"transforms": {"steps": {"steps": [{"compute": text}]}}},
    ],
)
def test_a_value_stays_one_text_in_every_expression(spec):
    assert filled(spec("c == '${c}'"), c="O'Neil") == spec(r"c == 'O\x27Neil'")


def test_a_filter_keeps_the_rows_that_have_the_value(tmp_path):
    spec = filled({"filter": "city == '${c}' and n > ${n}"}, c=CHANGE, n=1)
    data = {"city": ["a", "b", CHANGE, CHANGE], "n": [5, 6, 7, 1]}
    assert column(build_data(tmp_path, data, **spec), "n") == [7]


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("x > ${v}", "-1.5e3"),
        ("x in ${v}", ["a", "b' or '"]),
        ("x in [${v}]", "1, 2"),
        ("price_${v} > 0", "eur"),
        ("`${v}` > 0", "unit price"),
        ("day == '${v}'", "2026-01-02"),
        ("matches(x, r'${v}')", r"\d+"),
        ("${v}", "x > 1 or y == 'a'"),
        ("${v}/rules.py:keep", "../code"),
    ],
)
def test_a_plain_value_is_filled_in_as_it_is(text, value):
    assert filled({"filter": text}, v=value)["filter"] == text.replace("${v}", str(value))


@pytest.mark.parametrize(
    ("text", "value"),
    [
        *(("x > ${v} and y", v) for v in ("1 or true", "1 #", "1] #", "1) or (1", "", "not y")),
        ("day == ${v}", "2026-10-10"),
        ("x == ${v}", "a.py:f"),
        ("`${v}` > 0", "a` > 0 or `b"),
        ("matches(x, r'${v}')", "') or matches(x, '"),
    ],
)
def test_a_value_that_would_change_the_expression_is_refused(text, value):
    with pytest.raises(UsageError, match=r"""`filter`: the variable "v" .*'\${v}'"""):
        filled({"filter": text}, v=value)


def test_a_value_adds_nothing_to_the_yaml_around_it():
    value = "a\nfilter: 'false', ${other}"
    spec_file = spec_from_yaml(b"label: ${v}\n", {"v": value}, "spec.yaml", "spec.yaml")
    assert spec_file.data == {"label": value}


def test_a_value_adds_nothing_to_the_connection_around_it():
    source = {"sql": "select 1", "connection": "postgresql://me:${a}@host/db?password=${b}"}
    assert filled({"source": source}, a="x@other/%21", b="y&host=other")["source"][
        "connection"
    ] == ("postgresql://me:x%40other%2F%21@host/db?password=y%26host%3Dother")
