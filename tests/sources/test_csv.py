"""Cutting CSV text into pieces, rows and cells."""

import contextlib
import csv
import io

import pandas as pd
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from shardmill import ShardmillError
from tests.reading import Read, read

ANY = {"max_fraction": 1}


def test_a_blank_line_in_a_file_of_one_column_is_a_missing_value(tmp_path):
    assert read(tmp_path, "id\n1\n\n9007199254740993\n\n").column("id") == [1, None, 2**53 + 1]


def test_each_bad_row_is_kept_with_its_line_and_text(tmp_path):
    text = b'a,b\n1,"two\nlines"\n\n2\n,\n3,"x"y\nfour,\xc3\xa9\n5,\xff\n6,ok,more\n7,fine\n'
    for piece_bytes in (1 << 20, 7):
        found = read(tmp_path, text, piece_bytes=piece_bytes, features={"a": "int64"}, rejects=ANY)
        assert found.column("a") == [1, 7]
        assert found.types == {"a": "int64", "b": "string"}
        assert [(r.line, r.column, r.reason, r.raw) for r in found.rejects] == [
            (5, None, "the row has 1 cells, not 2", "2"),
            (7, None, "text follows a cell's closing quote", '3,"x"y'),
            (8, "a", '"four" is not an int64', "four,é"),
            (9, None, "the row is not valid UTF-8", "5,\\xff"),
            (10, None, "the row has 3 cells, not 2", "6,ok,more"),
        ]


def test_real_files_read_as_pandas_reads_them(tmp_path, data):
    path = data / "chicago_taxi" / "data.csv"
    found, expected = (
        Read(tmp_path, str(path), 300_000),
        pd.read_csv(path, float_precision="round_trip"),
    )
    pd.testing.assert_frame_equal(
        pd.DataFrame(found.rows).fillna(-1), expected.fillna(-1), check_dtype=False, rtol=1e-7
    )
    reviews = Read(tmp_path, str(data / "imdb" / "imdb_small_with_labels.txt"), 5000)
    assert (
        reviews.column("text")
        == pd.read_csv(data / "imdb" / "imdb_small_with_labels.txt")["text"].tolist()
    )


CELL = st.text('ab,"\n\r é', max_size=6).map(lambda text: f"x{text}y")


@settings(max_examples=60)
@given(rows=st.lists(st.tuples(CELL, CELL), min_size=1, max_size=8), piece_bytes=st.integers(1, 60))
def test_cutting_anywhere_keeps_the_cells_that_pythons_csv_wrote(
    tmp_path_factory, rows, piece_bytes
):
    text = io.StringIO()
    csv.writer(text).writerows([("a", "b"), *rows])
    found = read(tmp_path_factory.mktemp("cut"), text.getvalue(), piece_bytes=piece_bytes)
    assert [tuple(row.values()) for row in found.rows] == rows


BYTES = st.sampled_from([*(c.encode() for c in '",,; \n\n\r1a.'), b'""', b"\xff", b"\0"])


@pytest.mark.slow
def test_any_bytes_give_the_same_rows_however_they_are_cut_or_else_a_clear_error(tmp_path_factory):
    with_rows = []

    @settings(max_examples=250)
    @given(body=st.lists(BYTES, max_size=30), piece_bytes=st.integers(1, 20))
    @example(body=[b"\xff\n\xff\0"], piece_bytes=1)
    def check(body, piece_bytes):
        outcomes, content = [], b"a,b\n" + b"".join(body)
        for size in (1 << 20, piece_bytes):
            outcomes.append(None)
            with contextlib.suppress(ShardmillError):
                found = read(
                    tmp_path_factory.mktemp("fuzz"), content, piece_bytes=size, rejects=ANY
                )
                outcomes[-1] = (found.rows, [(reject.line, reject.raw) for reject in found.rejects])
        assert outcomes[0] == outcomes[1]
        with_rows.append(bool(outcomes[0] and outcomes[0][0]))

    check()
    assert sum(with_rows) >= 25


def test_a_row_of_bare_separators_is_passed_over_with_a_warning(tmp_path):
    for piece_bytes in (1 << 20, 4):
        found = read(tmp_path, "a,b\n1,2\n\n,\n3,4\n,\n", piece_bytes=piece_bytes)
        assert found.column("a") == [1, 3]
        assert "data.csv: line 4 has only separators" in found.warnings[0]
    assert not read(tmp_path, "a,b\n1,2\n\n3,4\n").warnings


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("block_bytes", [7, 16, 17, 18, 64])
def test_the_parsers_blocks_may_end_anywhere(tmp_path, monkeypatch, end, block_bytes):
    samples = [
        ["x", "ab", "", "cd", "", "", "a record that is longer than a block", "e"] * 4,
        ["x", *["ab", "", "cd", "", "", "e"] * 9],
        ["x,y", *['1,"a', "", 'b"', "2,", '3,""""'] * 9],
    ]
    source = {"header": True}
    whole = [read(tmp_path, end.join(lines), source=source).rows for lines in samples]
    monkeypatch.setattr("shardmill.sources.formats.csv_files._BLOCK_BYTES", block_bytes)
    assert [read(tmp_path, end.join(lines), source=source).rows for lines in samples] == whole
