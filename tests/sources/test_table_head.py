"""Finding a table's header, its title and its delimiter."""

import pandas as pd
import pytest

from shardmill import ShardmillError
from tests.reading import Read, read
from tests.sources.advice import after_refusal, refusal_of, ways_on
from tests.sources.sample_files import write


def test_a_file_without_a_header_keeps_its_first_row(tmp_path):
    found = read(tmp_path, "5,a\n7,b\n")
    assert found.rows == [{"column_1": 5, "column_2": "a"}, {"column_1": 7, "column_2": "b"}]
    assert "`header`" in found.warnings[0]
    assert list(read(tmp_path, "land,2019,2020\nx,5,6\n").types) == ["land", "2019", "2020"]


def test_files_may_order_and_capitalise_their_columns_differently(tmp_path):
    folder = tmp_path / "parts"
    folder.mkdir()
    contents = {
        "2.csv": "a,b\n1,x\n",
        "10.CSV": "B;A\ny;2\n",
        "11.csv": "a\n3\n",
        "_SUCCESS": "",
        ".DS_Store": "\0",
        "README.md": "#",
    }
    for name, content in contents.items():
        (folder / name).write_text(content)
    found = Read(tmp_path, str(folder))
    assert found.rows == [{"a": 1, "b": "x"}, {"a": 2, "b": "y"}, {"a": 3, "b": None}]
    assert '11.csv lacks "b"' in found.warnings[0]


def test_files_that_each_have_a_column_of_their_own_are_refused(tmp_path):
    folder = write(tmp_path / "d", {"1.csv": "id,amount\n1,5\n", "2.csv": "id,amt\n2,6\n"})
    with pytest.raises(ShardmillError, match=r'(?s)"amount".*"amt" instead.*`optional: true`'):
        Read(tmp_path, folder)
    found = Read(
        tmp_path, folder, features={"amount": {"optional": True}, "amt": {"optional": True}}
    )
    assert (found.column("amount"), found.column("amt")) == ([5, None], [None, 6])


@pytest.mark.parametrize(
    "cells",
    [
        ["good; cheap", "bad; dear", "fine; fair"],
        ["plain", "good, cheap", "bad, dear", "one, two, three"],
        ["a;b;c", "d;e;f", "g;h;i"],
        ["a|b|c", "a|d", "e", "f|g|h"],
    ],
)
@pytest.mark.parametrize("name", ["text", "review text"])
def test_one_column_of_text_may_hold_delimiters(tmp_path, name, cells):
    text, source = "\n".join([name, *cells]), None
    if (name, cells[0]) == ("review text", "a;b;c"):  # This is just what a title looks like.
        assert "`skip_rows`" in read(tmp_path, text).warnings[0]
        source = {"skip_rows": 0}
    elif cells[0] == "a;b;c":
        as_title, source = ways_on(refusal_of(tmp_path, text))
        assert read(tmp_path, text, source=as_title).column("a") == ["d", "g"]
    found = read(tmp_path, text, source=source)
    assert found.rows == [{name: cell} for cell in cells]


@pytest.mark.parametrize("index", [True, False])
@pytest.mark.parametrize("width", [1, 2, 3])
def test_the_header_that_pandas_makes_up_is_not_a_row(tmp_path, width, index):
    text = pd.DataFrame([[0.5] * width, [2.5] * width]).to_csv(index=index)
    found = (read if index or width > 2 else after_refusal)(tmp_path, text)
    assert (found.column("0"), found.warnings) == ([0.5, 2.5], [])


def test_a_header_with_gaps_above_rows_of_text_is_still_the_header(tmp_path):
    found = read(tmp_path, ",,word,other\nx,y,a,b\nz,y,c,d\n")
    assert found.column("word") == ["a", "c"]


def test_a_remark_above_rows_without_a_header_is_a_title(tmp_path, data):
    text = b"".join((data / "adult" / "adult.test").read_bytes().splitlines(True)[:50])
    found = read(tmp_path, text)
    assert (len(found.types), len(found.rows)) == (15, 49)
    assert read(tmp_path, "amount\n1,234,567\n2,345,678\n").column("amount") == [1234567, 2345678]


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("tags;all,id\na;b,1\n", ["tags;all", "id"]),
        ("price, net;id\n1,5;2\n", ["price, net", "id"]),
    ],
)
def test_where_two_delimiters_fit_the_numbers_decide_with_a_warning(tmp_path, text, names):
    found = read(tmp_path, text)
    assert list(found.types) == names
    assert "`delimiter` settles this" in found.warnings[0]


def test_where_two_delimiters_fit_and_no_number_decides_the_file_is_refused(tmp_path):
    text = "name;first,city\nLee;Ann,Bern\n"
    assert '`delimiter: ";"` or `delimiter: ","`' in refusal_of(tmp_path, text)
    assert after_refusal(tmp_path, text).column("name") == ["Lee"]


def test_a_name_that_the_spec_declares_settles_the_header(tmp_path):
    text = "user1,user2\nuser7,user8\nuser3,user9\n"
    assert "names or data" in refusal_of(tmp_path, text)
    assert read(tmp_path, text, features={"user1": "string"}).column("user2") == ["user8", "user9"]
