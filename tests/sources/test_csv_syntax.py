"""Escapes, comments and unusual delimiters; and text that isn't the table that it was taken for."""

import csv
import io
import sqlite3

import h5py
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardmill import ShardmillError
from tests.reading import Read, read
from tests.sources.advice import advised, after_refusal, refusal_of, ways_on

CELLS = st.text('ab,"\n\\#: é', max_size=5).map(lambda text: f"x{text}y")
ROWS = st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=6)
MOVIES = (
    "10::Blue Door (1990)::Drama\n11::Red Hat: The Return (1991)::Comedy|War\n12::Hill, The::War\n"
)


@settings(max_examples=60)
@given(rows=ROWS, piece_bytes=st.integers(1, 60), quoting=st.sampled_from([0, 1, 3]))
def test_cutting_anywhere_keeps_what_python_escaped(tmp_path_factory, rows, piece_bytes, quoting):
    options = {"escapechar": "\\", "doublequote": False, "quoting": quoting}
    csv.writer(text := io.StringIO(), **options).writerows([("a", "b"), *rows])
    source = {"escape": "\\", "delimiter": ",", "header": True}
    found = read(
        tmp_path_factory.mktemp("t"), text.getvalue(), piece_bytes=piece_bytes, source=source
    )
    assert [tuple(row.values()) for row in found.rows] == rows


@settings(max_examples=60)
@given(
    rows=ROWS,
    piece_bytes=st.integers(1, 60),
    delimiter=st.sampled_from(["::", " | ", "§", "whitespace", ","]),
    comment=st.sampled_from(["#", '# a,"b', '#"', "# c\\"]),
    end=st.sampled_from(["\n", "\r\n", "\r"]),
)
def test_cutting_anywhere_keeps_quoted_cells_among_comments(
    tmp_path_factory, rows, piece_bytes, delimiter, comment, end
):
    gap = " \t " if delimiter == "whitespace" else delimiter
    lines = (gap.join('"' + cell.replace('"', '""') + '"' for cell in row) for row in rows)
    text = f"{comment}{end}a{gap}b{end}" + "".join(f"{line}{end}{comment}{end}" for line in lines)
    source = {"delimiter": delimiter, "comment": "#", "header": True}
    found = read(tmp_path_factory.mktemp("t"), text, piece_bytes=piece_bytes, source=source)
    assert [tuple(row.values()) for row in found.rows] == rows


def test_an_escape_before_an_ordinary_character_stays(tmp_path):
    found = read(tmp_path, "a,b\nC:\\temp,1\nx\\,y,\\N\n", source={"escape": "\\"})
    assert found.rows == [{"a": "C:\\temp", "b": 1}, {"a": "x,y", "b": None}]


def test_a_comment_in_one_column_is_no_row_and_line_numbers_count_it(tmp_path):
    options = {"source": {"comment": "//"}, "features": {"n": "int64"}, "rejects": {"max_rows": 1}}
    found = read(tmp_path, "n\n1\n// gap\n\nx\n2\n// end", **options)
    assert found.column("n") == [1, None, 2]
    assert [(reject.line, reject.raw) for reject in found.rejects] == [(5, "x")]


@pytest.mark.parametrize(
    ("text", "second"),
    [
        ("1::10::5\n1::11::3\n2::10::4\n", [1, 11, 3]),
        (MOVIES, [11, "Red Hat: The Return (1991)", "Comedy|War"]),
        (" 1.50   10  3\n12.25    7  1\n 3.00  120  2 \n", [12.25, 7, 1]),
        ("1\x01a b\n2\x01c\n3\x01d\n", [2, "c"]),
    ],
)
def test_a_rare_delimiter_that_fits_every_row_is_found(tmp_path, text, second):
    found = read(tmp_path, text, "table.dat")
    assert len(found.rows) == 3
    assert list(found.rows[1].values()) == second
    assert "separated by" in found.notes


def test_a_long_delimiter_that_holds_a_usual_one_is_refused(tmp_path):
    found = after_refusal(tmp_path, "a~|~b~|~c\nx~|~y~|~z\nu~|~v~|~w\n")
    assert found.rows[0] == {"a": "x", "b": "y", "c": "z"}


@pytest.mark.parametrize(
    "text",
    [
        "It was a dark night.\nThe rain fell.\n",
        '<?xml version="1.0"?>\n<a>\n</a>\n',
        "[INFO] started\n[WARN] the disk is full\n",
        "1 3:0.5 7:1\n0 2:0.1\n",
        "and then, it stopped\na, b, c\nd\ne\nf, g, h, i\n",
    ],
)
def test_text_that_is_no_table_is_refused_with_the_format_that_reads_it(tmp_path, text):
    assert after_refusal(tmp_path, text, "notes.txt").column("text") == text.splitlines()


def test_a_list_of_words_with_no_sign_of_a_header_is_refused(tmp_path):
    assert after_refusal(tmp_path, "apple\npear\n", "words.txt").column("text") == ["apple", "pear"]


@pytest.mark.parametrize(
    "text",
    [
        "ham\tSee you\nspam\tWin\nham\tOn my way\n",
        "pos\tI liked it a lot\nneg\tIt was far too long\n",
        "c0.mp3\tyes\nc1.mp3\tno\nc2.mp3\tmaybe\n",
        "ann@a.org\tAnn\nbob@b.org\tBob\n",
    ],
)
def test_a_first_row_like_the_others_is_refused(tmp_path, text):
    ways = ways_on(refusal_of(tmp_path, text, "data.tsv"))
    counts = [len(read(tmp_path, text, "data.tsv", source=way).rows) for way in ways]
    assert counts == [text.count("\n") - 1, text.count("\n")]
    found = read(tmp_path, text, "data.tsv", source={"columns": ["a", "b"]})
    assert (len(found.rows), found.warnings) == (text.count("\n"), [])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", "label,text\nham,See you at five\nham,Call me later\n"),
        ("a.csv", "col1,col2\nval1,val2\nval3,val4\n"),
        ("a.csv", "id,What did you think of it?\n1,It was far too long\n2,I liked it a lot\n"),
        ("a.csv", "start time\n2020-01-01 10:00\n2020-01-02 11:00\n"),
        ("a.csv", "room no\nRoom 12\nRoom 13\n"),
        ("a.csv", "# of items,name\n1,a\n2,b\n"),
        ("a.csv", 'id,text\n1,"two\nlines, here"\n2,x\n'),
        ("a.tsv", 'id\ttext\n1\t"two\nlines"\n2\tx\n'),
        ("a.csv", "Date of birth\n12 Jan 1990\n3 Feb 1985\n"),
        ("a.csv", "size in cm\n10 x 20\n30 x 40\n"),
        ("a.csv", "# of rooms,price\n1,2\n3,4\n"),
        ("a.csv", "review text here,label\nIt was far too long,bad\nI liked it a lot,good\n"),
        ("a.txt", "Temperature [C]\n1.5\n2.5\n"),
        ("a.txt", "id\n17\n18\n"),
        ("a.csv", '"tract","payment"\n"17","Credit Card"\n"18","No Charge"\n'),
        ("a.csv", "PM2.5,PM10\n1.5,2.5\n3.5,4.5\n"),
        ("a.csv", "land,2019,2020,2021\nx,5,6,1\ny,7,8,2\n"),
        ("a.csv", "Day on which it was sold (local)\n2020-01-01\n2020-01-02\n"),
        ("a.txt", "text\nIt was far too long\nI liked it a lot\n"),
    ],
)
def test_a_clean_file_gets_no_warning(tmp_path, name, text):
    found = read(tmp_path, text, name)
    assert (len(found.rows), found.warnings) == (2, [])
    assert "separated" not in found.notes


@pytest.mark.parametrize(
    ("name", "text", "first"),
    [
        ("a.csv", "a~b~c\n1~2~3\n4~5~6\n", [1, 2, 3]),
        ("a.csv", "name city job\nAnn London cook\nBob Paris vet\n", ["Ann", "London", "cook"]),
        ("a.csv", "a.jpg cat\nb.jpg dog\n", ["a.jpg cat"]),
        ("a.csv", "<html>\n<p>Not found</p>\n", ["<html>"]),
        ("a.csv", "# exported today, by me\nname,age\nAnn,7\n", ["Ann", 7]),
        ("a.txt", "Hello, world\nThis is it, my friend\n", ["Hello, world"]),
    ],
)
def test_a_doubtful_header_is_refused_with_an_option_that_works(tmp_path, name, text, first):
    found = read(tmp_path, text, name, source=advised(refusal_of(tmp_path, text, name)))
    assert list(found.rows[0].values()) == first


def test_names_may_be_in_a_comment_or_in_the_row_below_it(tmp_path):
    text, source = "# name,city\nAnn,London\nBob,Paris\n", {"comment": "#"}
    ways = ways_on(refusal_of(tmp_path, text, source=source))
    assert [len(read(tmp_path, text, source=source | way).rows) for way in ways] == [1, 2]


def test_json_lines_and_single_quotes_are_named_as_the_cause(tmp_path):
    assert after_refusal(tmp_path, '{"a": 1, "b": "x"}\n').rows == [{"a": 1, "b": "x"}]
    with pytest.raises(ShardmillError, match="Write it with double quotes"):
        read(tmp_path, "id,text\n1,'a, b'\n2,'c, d'\n")


@pytest.mark.parametrize(("rows", "at", "mark"), [(8, 1, "\t"), (8000, 6000, "\t"), (8, 1, ",")])
def test_quotes_that_swallow_rows_are_refused(tmp_path, rows, at, mark):
    texts = [f"Sentence {number}." for number in range(rows)]
    texts[at], texts[at + 3] = '"Come here.', 'And go home."'
    lines = ["path,text,votes", *(f"c{n}.mp3,{text},2" for n, text in enumerate(texts))]
    assert after_refusal(tmp_path, "\n".join(lines).replace(",", mark)).column("text") == texts


@pytest.mark.parametrize(
    ("text", "cells"),
    [
        ('id\ttext\n1\t"say \\"no\\" now"\n2\tx\n', ['say "no" now', "x"]),
        ('"id"\t"text"\n1\t"a" b\n2\t"x"\n', ["x"]),
    ],
)
def test_quotes_in_tab_separated_text_are_not_kept_if_its_writer_quotes(tmp_path, text, cells):
    source = advised(refusal_of(tmp_path, text, "a.tsv"))
    found = read(tmp_path, text, "a.tsv", source=source, rejects={"max_rows": 1})
    assert found.column("text") == cells


def test_comments_among_rows_are_named_as_the_cause(tmp_path):
    text = "# station: North, unit: mm\n# made 2020\nday,rain\n1,0.5\n# gap\n3,1.5\n"
    found = after_refusal(tmp_path, text)
    assert found.rows == pd.read_csv(io.StringIO(text), comment="#").to_dict("records")
    assert not found.warnings


@pytest.mark.parametrize("delimiter", [",", " "])
def test_the_names_that_numpy_writes_as_a_comment_are_kept(tmp_path, delimiter):
    np.savetxt(
        text := io.StringIO(), [[1, 2], [3, 4]], delimiter=delimiter, header=f"a{delimiter}b"
    )
    assert after_refusal(tmp_path, text.getvalue(), "a.txt").rows == [
        {"a": 1, "b": 2},
        {"a": 3, "b": 4},
    ]


@pytest.mark.parametrize("texts", [['said "no" twice', 'a 5" nail'], ["a, b", 'ends with "']])
def test_backslashes_are_named_as_the_cause(tmp_path, texts):
    frame = pd.DataFrame({"id": [1, 2], "text": texts})
    text = frame.to_csv(
        index=False, escapechar="\\", doublequote=False, quoting=csv.QUOTE_NONNUMERIC
    )
    assert after_refusal(tmp_path, text).column("text") == texts


@pytest.mark.parametrize(
    ("text", "source"),
    [
        (" 1.50   10  3\n12.25    7  1\n", {"delimiter": " ", "columns": ["a", "b", "c"]}),
        ("a b c\n1 2 3\n4  5 6\n", {"delimiter": " "}),
        ("1::x::3\n2::y: z::4\n", {"delimiter": ":", "columns": ["a", "b", "c"]}),
        ('a,b,c\n1,"x" y,3\n2,z,4\n', {}),
    ],
)
def test_the_advice_for_rows_that_do_not_fit_works(tmp_path, text, source):
    assert [list(row) for row in after_refusal(tmp_path, text, source=source).rows] == [
        list("abc")
    ] * 2


def test_an_option_that_would_break_other_rows_is_not_advised(tmp_path):
    with pytest.raises(ShardmillError, match="Double each quote inside a quoted cell, or allow"):
        read(tmp_path, 'a,b\n1,"x, y"\n2,"z" w\n3,"u, v"\n')


def test_a_file_that_no_format_reads_is_told_what_does(tmp_path):
    with sqlite3.connect(tmp_path / "a.db") as database:
        database.execute("create table t as select 1 as x")
    with pytest.raises(ShardmillError, match="SQLite database.*sql: .*connection: "):
        Read(tmp_path, str(tmp_path / "a.db"))
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["x"] = np.arange(9)
    (tmp_path / "a.mp4").write_bytes(b"\0\0\0\x20ftypisom" + np.random.default_rng(0).bytes(99_999))
    for name in ("a.h5", "a.mp4"):
        with pytest.raises(ShardmillError, match="`format: FILE.py:NAME`"):
            Read(tmp_path, str(tmp_path / name))


def test_amounts_of_money_stay_text_with_a_note(tmp_path):
    found = read(tmp_path, 'price,share\n$1234.50,5%\n"$1,200.00",7.5%\n')
    assert (found.types, found.warnings) == ({"price": "string", "share": "string"}, [])
    assert found.notes.count("stays text") == 2
