"""The types that columns of text cells get."""

import datetime

import pytest

from shardmill import ShardmillError
from tests.reading import Read, read


@pytest.mark.parametrize(
    ("cells", "described", "values"),
    [
        (["1", "", "9007199254740993"], "int64?", [1, None, 9007199254740993]),
        (["007", "7"], "string", ["007", "7"]),
        (["0x10", "7"], "string", ["0x10", "7"]),
        (["+4915112345678", "7"], "string", ["+4915112345678", "7"]),
        (["-5", "+6", "0"], "int64", [-5, 6, 0]),
        (["18446744073709551615", "1"], "uint64", [2**64 - 1, 1]),
        (["18446744073709551616", "1"], "string", ["18446744073709551616", "1"]),
        (["0.5", "2", "inf"], "float32", [0.5, 2, float("inf")]),
        (["0.1", "16777217"], "float64", [0.1, 16777217]),
        (["41.899602111", "1"], "float64", [41.899602111, 1]),
        (["1e300", "1e-300"], "float64", [1e300, 1e-300]),
        (["0.5", "9007199254740993"], "string", ["0.5", "9007199254740993"]),
        (["NA", "US", '""', ""], "string?", ["NA", "US", "", None]),
        (['" a "', " b "], "string", [" a ", "b"]),
        (['5" nail', '"say ""hi"""'], "string", ['5" nail', 'say "hi"']),
        (["yes", "no"], "string", ["yes", "no"]),
        (["2021-02-28", "2021-02-30"], "string", ["2021-02-28", "2021-02-30"]),
        (["2020-01-01 01:02:03", "2020-01-02"], "timestamp[s]", [datetime.datetime(2020, 1, 1, 1, 2, 3), datetime.datetime(2020, 1, 2)]),
        (["2020-01-01T01:00:00.5+01:00"], "timestamp[ms, UTC]", [datetime.datetime(2020, 1, 1, 0, 0, 0, 500_000)]),
    ],
)  # fmt: skip
def test_a_column_gets_the_narrowest_type_that_keeps_every_cell(tmp_path, cells, described, values):
    text = "x,n\n" + "".join(f"{cell},{n}\n" for n, cell in enumerate(cells))
    for piece_bytes in (1 << 20, 4):
        found = read(tmp_path, text, piece_bytes=piece_bytes)
        assert (found.types["x"], found.column("x")) == (described, values)


def test_types_come_from_all_rows(tmp_path):
    found = read(tmp_path, "a,b\n" + "1,1\n" * 5000 + "1.5,x\n", piece_bytes=2000)
    assert found.types == {"a": "float32", "b": "string"}
    assert found.pieces > 5
    assert 'all but 1 of its 5,001 cells are numbers: "x" at' in found.warnings[0]
    assert "line 5002" in found.warnings[0]


def test_declared_types_and_spellings_of_missing_apply(tmp_path):
    found = read(
        tmp_path,
        'zip,n,t,v,ok,when,cost\n123,-999.0,?,"[1, 2]",yes,31.12.99,12.30\n456,007,NA,"[3, 4]",N,01.02.03,?\n',
        source={"missing": ["?", -999]},
        features={
            "zip": "string",
            "n": "int16",
            "v": {"dtype": "uint8", "shape": [2]},
            "ok": "bool",
            "when": {"date_format": "%d.%m.%y"},
            "cost": "decimal(6, 2)",
        },
    )
    assert [[str(value) for value in row.values()] for row in found.rows] == [
        ["123", "None", "None", "[1, 2]", "True", "1999-12-31", "12.30"],
        ["456", "7", "NA", "[3, 4]", "False", "2003-02-01", "None"],
    ]


@pytest.mark.parametrize(
    ("text", "option", "settled"),
    [
        ("x,n\n03/04/2020,1\n", {"date_format": "%d/%m/%Y"}, datetime.date(2020, 4, 3)),
        ("x,n\n1/31/20,1\n", {"date_format": "%m/%d/%y"}, datetime.date(2020, 1, 31)),
        ('x,n\n"1,234",1\n', {"decimal": "."}, 1234),
        ("x;n\n1.250;1\n", {"decimal": "."}, 1.25),
    ],
)
def test_an_ambiguous_column_stays_text_until_the_named_option_settles_it(
    tmp_path, text, option, settled
):
    found = read(tmp_path, text)
    assert found.types["x"] == "string"
    assert f"`{next(iter(option))}:" in found.warnings[0]
    assert read(tmp_path, text, source=option).column("x") == [settled]
    if "/20," not in text:  # Declared as dates, two-digit years are rejected rows.
        with pytest.raises(ShardmillError, match=next(iter(option))):
            read(tmp_path, text, features={"x": "date" if "/" in text else "float64"})


def read_files(folder, *contents, **options):
    for number, content in enumerate(contents):
        (folder / f"{number}.csv").write_text(content)
    return Read(folder, str(folder / "*.csv"), **options)


@pytest.mark.parametrize(
    ("contents", "values", "warns"),
    [
        (['x,y\n1.250,1\n"2,5",1\n'], [1250, 2.5], True),
        (["x,y\n1.250,1\n", "x;y\n2;1,5\n"], [1.25, 2], False),
        (["x,y\n1.250,1\n", "x;y\n2,5;1\n"], ["1.250", "2,5"], True),
        (["x;y\n1,250;1\n", "x,y\n2,1.5\n"], ["1,250", "2"], True),
        (["x;y\n1,250;1\n", "x,y\n2.5,1\n"], ["1,250", "2.5"], True),
        (["x;y\n1.250;1,5\n"], [1250], False),
        (["x;y\n1,250;1,5\n"], [1.25], False),
        (["x;y\n1.250;1.5\n"], [1.25], False),
        (['x,y\n"1,250",1.5\n'], [1250], False),
    ],
)
def test_a_mark_groups_thousands_only_where_such_files_show_it(tmp_path, contents, values, warns):
    for piece_bytes in (1 << 20, 4):
        found = read_files(tmp_path, *contents, piece_bytes=piece_bytes)
        assert found.column("x") == values
        assert any("`decimal:" in warning for warning in found.warnings) == warns


def test_a_point_beside_another_columns_decimal_commas_is_refused(tmp_path):
    text = 'x,y\n1.250,"1,5"\n'
    with pytest.raises(ShardmillError, match="`decimal: "):
        read(tmp_path, text)
    values = [read(tmp_path, text, source={"decimal": mark}).column("x") for mark in ".,"]
    assert values == [[1.25], [1250]]


@pytest.mark.parametrize(
    ("last", "said"),
    [
        ("d,\uff14\n", '"\uff14" at'),
        ("d,#DIV/0!", "#DIV/0!"),
    ],
)
def test_a_row_that_is_unlike_the_rest_is_kept_with_a_warning(tmp_path, last, said):
    found = read(tmp_path, "name,n\na,1\nb,2\nc,3\n" + last)
    assert len(found.rows) == 4
    assert said in found.warnings[0]
