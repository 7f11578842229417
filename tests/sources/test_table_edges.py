"""What lies above and below a table's rows: second headers, footnotes and totals."""

import pandas as pd
import pytest
from scipy.io import arff

from shardmill import ShardmillError
from tests.reading import Read, read
from tests.sources.advice import after_refusal, refusal_of, ways_on
from tests.sources.sample_files import workbook, zipped

BODY = "a,1,5\nb,2,6\nc,3,7\n"
TABLE = "name,n,m\n" + BODY
ROWS = [{"name": name, "n": n, "m": n + 4} for n, name in enumerate("abc", 1)]


def readings(folder, text, name="data.csv", source=None):
    """The rows that each way on gives, in the order in which the refusal names them."""
    ways = ways_on(refusal_of(folder, text, name, source=source))
    return [read(folder, text, name, source=(source or {}) | way).rows for way in ways]


def test_a_workbook_with_notes_above_and_below_is_read_with_the_first_advice(tmp_path):
    top = [["Staff"], ["draft", "not checked", "for the board"], list(ROWS[0])]
    cells = [*top, *(list(row.values()) for row in ROWS), [None, "as of March"]]
    assert readings(tmp_path, workbook({"Sheet": cells}), "a.xlsx")[0] == ROWS


def test_a_row_of_units_is_no_row(tmp_path):
    _, as_units, as_data = readings(tmp_path, "name,n,m\n,kg,cm\n" + BODY)
    assert (as_units, len(as_data)) == (ROWS, 4)


@pytest.mark.parametrize("piece_bytes", [1 << 20, 5])
@pytest.mark.parametrize(
    "footer",
    [",as of March,\n", "Source: the census,,\n,,\n", ",,\nMade by us,,\nAll rights kept,,"],
)
def test_footnotes_are_passed_over(tmp_path, footer, piece_bytes):
    assert read(tmp_path, TABLE + footer, piece_bytes=piece_bytes).rows == ROWS
    assert len(read(tmp_path, TABLE + footer, source={"skip_footer": 0}).rows) > 3


def test_a_short_last_line_is_refused_with_the_option_that_skips_it(tmp_path):
    assert after_refusal(tmp_path, TABLE + "\n(3 rows)\n").rows == ROWS


def test_a_footer_may_be_long_or_all_there_is(tmp_path):
    assert read(tmp_path, TABLE + "remark\n" * 2000, source={"skip_footer": 2000}).rows == ROWS
    with pytest.raises(ShardmillError, match="has no rows"):
        read(tmp_path, TABLE, source={"skip_footer": 9})


@pytest.mark.parametrize("footer", ["Total,6,18\n,,\n", "Sum:,6,\nSource: the census,,\n"])
def test_a_row_of_totals_is_refused_until_it_is_skipped_or_kept(tmp_path, footer):
    skipped, kept = readings(tmp_path, TABLE + footer)
    assert (skipped, [row["n"] for row in kept]) == (ROWS, [1, 2, 3, 6])


@pytest.mark.parametrize(
    ("footer", "summaries"),
    [
        ("Total,$6.00,18 kg", 1),
        ("Total,100%,100%", 1),
        ("Total,2,6", 1),
        ("Total,6,18\nAverage,2,6", 2),
        ("Total,6,18\n\nSource: ONS", 1),
        ("Total,6,18\nMean,2,6\nProvisional\nSource: ONS, 2020, table 4", 2),
    ],
)
def test_totals_of_any_form_are_refused_with_the_lines_to_skip(tmp_path, footer, summaries):
    skipped, kept = readings(tmp_path, TABLE + footer)
    assert (skipped, len(kept)) == (ROWS, 3 + summaries)


@pytest.mark.parametrize(
    "last",
    [
        "New York City,,",
        "Total Recall,6,18",
        "Average,2,6",
        "Total,9,9\nd,1,1\nTotal,2,6",
        '"two\n\nlast words, here",4,8',
    ],
)
def test_a_last_row_that_is_data_is_kept(tmp_path, last):
    found = read(tmp_path, TABLE + last)
    assert (len(found.rows), found.warnings) == (4 + last.count("\nd,") * 2, [])


@pytest.mark.parametrize("mark", ["", "\ufeff"])
def test_the_headers_of_concatenated_files_are_no_rows(tmp_path, mark):
    assert read(tmp_path, (mark + TABLE) * 3, piece_bytes=20).rows == ROWS * 3


def test_a_header_that_columns_replaces_is_not_taken_for_data(tmp_path):
    as_header, as_data = readings(tmp_path, "x,y,z\n" + BODY, source={"columns": list(ROWS[0])})
    assert (as_header, len(as_data)) == (ROWS, 4)


def test_a_first_row_with_a_question_mark_is_data(tmp_path):
    assert len(read(tmp_path, "a,?,4\n" + BODY).rows) == 4


@pytest.mark.parametrize("text", ["name,400,410,420\na,7,3,9\nb,2,8,1\n", "0,1,2\n3,4,5\n6,7,8\n"])
def test_numbers_that_may_be_names_are_refused(tmp_path, text):
    assert list(map(len, readings(tmp_path, text))) == [2, 3]


def test_sparse_first_rows_are_not_taken_for_a_title(tmp_path):
    text = "word,form\nrun,ran,verb,common\nsee,saw,verb,rare\ngo,went,verb,usual\n"
    assert [way["skip_rows"] for way in ways_on(refusal_of(tmp_path, text))] == [1, 0]


@pytest.mark.parametrize(
    "text",
    [
        '"a","b"\n"r1",1,2\n"r2",3,4\n',
        '"a" "b"\n"1" 1 "x y"\n"2" 3 "z"\n',
        '"a"\n"r1",1\n"r2",3\n',
        "a\tb\ngene1\t1\t2\ngene2\t3\t4\n",
    ],
)
def test_a_header_without_a_name_for_rs_row_names_is_told_what_reads_it(tmp_path, text):
    (way,) = ways_on(refusal_of(tmp_path, text, "a.txt"))
    expected = pd.read_csv(tmp_path / "a.txt", sep=way["delimiter"]).reset_index(names="row_name")
    assert read(tmp_path, text, "a.txt", source=way).rows == expected.to_dict("records")


def test_arff_is_told_what_reads_it(tmp_path):
    head = "% Plants\n@RELATION p\n\n@ATTRIBUTE 'leaf size' REAL\n@attribute kind {a,b}\n@DATA\n"
    (rows,) = readings(tmp_path, head + "1.5,a\n% more\n2.5,b\n", "a.arff")
    expected, meta = arff.loadarff(tmp_path / "a.arff")
    assert rows == [dict(zip(meta.names(), (n, k.decode()), strict=True)) for n, k in expected]
    assert "FILE.py:NAME" in refusal_of(tmp_path, head + "{0 1.5, 1 b}\n", "a.arff")


def test_a_longer_sheet_of_one_column_is_not_passed_over(tmp_path):
    book = workbook({"About": [["by", "us"]], "Words": [["word"], ["a"], ["b"]]})
    assert "Choose one with `sheet`" in refusal_of(tmp_path, book, "a.xlsx")
    assert read(tmp_path, book, "a.xlsx", source={"sheet": "Words"}).column("word") == ["a", "b"]


def test_a_table_in_an_archive_is_not_passed_over_for_its_name(tmp_path):
    archive = zipped({"a.csv": TABLE, "b.dat": TABLE})
    assert '"b.dat" may hold rows too' in refusal_of(tmp_path, archive, "a.zip")
    (tmp_path / "a.zip").write_bytes(zipped({"a.csv": TABLE, "about.txt": "Made, by us.\nIn May"}))
    assert Read(tmp_path, str(tmp_path / "a.zip")).rows == ROWS
