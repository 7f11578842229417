"""One table, saved in every way that programs save tables."""

import bz2
import csv
import datetime
import gzip
import io
import lzma

import pyarrow as pa
import pytest

from shardmill import ShardmillError
from tests.reading import read
from tests.sources.sample_files import workbook, zipped

CLEAN = 'id,name,price,ok,day\n1,Zoë,12.5,true,2020-01-31\n2,"b, c",1234.25,false,2020-03-04\n3,d,,true,2021-12-25\n'
TYPES = {"id": "int64", "name": "string", "price": "float32?", "ok": "bool", "day": "date"}
ROWS = [
    {"id": 1, "name": "Zoë", "price": 12.5, "ok": True, "day": datetime.date(2020, 1, 31)},
    {"id": 2, "name": "b, c", "price": 1234.25, "ok": False, "day": datetime.date(2020, 3, 4)},
    {"id": 3, "name": "d", "price": None, "ok": True, "day": datetime.date(2021, 12, 25)},
]


def rewritten(delimiter=",", change=lambda cell: cell, **options):
    text = io.StringIO()
    rows = [[change(cell) for cell in row] for row in csv.reader(io.StringIO(CLEAN))]
    csv.writer(text, delimiter=delimiter, lineterminator="\n", **options).writerows(rows)
    return text.getvalue()


def swapped(cells, delimiter=","):
    return rewritten(delimiter, lambda cell: cells.get(cell, cell))


def dated(*days):
    return swapped(dict(zip(["2020-01-31", "2020-03-04", "2021-12-25"], days, strict=True)))


CELLS = [list(TYPES), *(list(row.values()) for row in ROWS)]
FORMS = {
    "clean.csv": CLEAN,
    "semicolons.csv": rewritten(";"),
    "tabs.tsv": rewritten("\t"),
    "tabs-named-csv.csv": rewritten("\t"),
    "pipes.txt": rewritten("|"),
    "excel-hint.csv": "sep=;\n" + rewritten(";"),
    "quote-all.csv": rewritten(quoting=csv.QUOTE_ALL),
    "decimal-commas.csv": swapped({"12.5": "12,5", "1234.25": "1234,25"}, ";"),
    "thousands-commas.csv": swapped({"1234.25": "1,234.25"}),
    "thousands-points.csv": swapped({"12.5": "12,5", "1234.25": "1.234,25"}, ";"),
    "thousands-spaces.csv": swapped({"12.5": "12,5", "1234.25": "1\u00a0234,25"}, ";"),
    "exponents.csv": swapped({"12.5": "1.25E+01"}),
    "bom.csv": "\ufeff" + CLEAN,
    "utf-16.csv": CLEAN.encode("utf-16"),
    "utf-16-unmarked.csv": CLEAN.encode("utf-16-le"),
    "windows-1252.csv": CLEAN.encode("cp1252"),
    "crlf.csv": CLEAN.replace("\n", "\r\n"),
    "cr.csv": CLEAN.replace("\n", "\r"),
    "mixed-line-ends.csv": CLEAN.replace("\n", "\r\n", 2),
    "no-final-line-end.csv": CLEAN.rstrip(),
    "spaces.csv": CLEAN.replace("b, c", "b|c").replace(",", " , ").replace("b|c", "b, c"),
    "title.csv": "Prices for March\n\n" + CLEAN,
    "padded-title.csv": "Prices for March,,,,\n,,,,\n" + CLEAN,
    "export-details.csv": "Exported by:,someone\nRows:,3\n\n" + CLEAN,
    "group-names.csv": "Item,,Details,,\n" + CLEAN,
    "empty-rows.csv": CLEAN.replace("\n2,", "\n\n,,,,\n   \n2,") + ",,,,\n\n",
    "empty-columns.csv": "".join(f",{line},\n" for line in CLEAN.splitlines()),
    "trailing-separators.csv": CLEAN.replace("\n", ",\n").replace("day,", "day"),
    **{f"missing-{n}.csv": swapped({"": word}) for n, word in enumerate(["NA", "n/a", "NULL", "NaN", "#N/A", "None"])},
    "truth-case.csv": swapped({"true": "TRUE", "false": "False"}),
    "day-first.csv": dated("31/01/2020", "04/03/2020", "25/12/2021"),
    "month-first.csv": dated("1/31/2020", "3/4/2020", "12/25/2021"),
    "dots.csv": dated("31.01.2020", "04.03.2020", "25.12.2021"),
    "year-slashes.csv": dated("2020/01/31", "2020/03/04", "2021/12/25"),
    "month-names.csv": dated("31 Jan 2020", "4-Mar-2020", "25 December 2021"),
    "names-first.csv": dated("Jan 31, 2020", "March 4, 2020", "Dec. 25 2021"),
    "CAPITALS.CSV": CLEAN,
    "packed.csv.gz": gzip.compress(CLEAN.encode()),
    "gzip-unnamed.csv": gzip.compress(CLEAN.encode()),
    "packed.csv.bz2": bz2.compress(CLEAN.encode()),
    "packed.csv.xz": lzma.compress(CLEAN.encode()),
    "packed.csv.zst": pa.compress(CLEAN.encode(), "zstd", asbytes=True),
    "packed.zip": zipped({"__MACOSX/._a.csv": "junk", "a.csv": CLEAN}),
    "with-readme.zip": zipped({"README.txt": "a\nb", "a.csv.gz": gzip.compress(CLEAN.encode()), "paper.pdf": "%PDF"}),
    "parts.zip": zipped({"10.csv": "".join(CLEAN.splitlines(True)[::3]), "9.csv": "".join(CLEAN.splitlines(True)[:3])}),
    "book.xlsx": workbook({"Sheet": CELLS}),
    "export-details.xlsx": workbook({"Sheet": [["Exported by", "someone"], ["Rows", 3], *CELLS]}),
    "with-notes.xlsx": workbook({"Read me": [["About this"]], "Data": CELLS}),
    "titled.XLSX": workbook({"Empty": [], "Data": [["Prices"], [], *([None, *row] for row in CELLS), []]}),
}  # fmt: skip


@pytest.mark.parametrize("piece_bytes", [1 << 20, 16])
@pytest.mark.parametrize("name", FORMS)
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, name, piece_bytes):
    found = read(tmp_path, FORMS[name], name, piece_bytes=piece_bytes)
    assert (found.types, found.rows) == (TYPES, ROWS)


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("semicolons.csv", "separated by semicolons"),
        ("decimal-commas.csv", "decimal commas"),
        ("thousands-commas.csv", "thousands marks"),
        ("utf-16.csv", "UTF-16"),
        ("windows-1252.csv", "Windows-1252"),
        ("title.csv", '"Prices for March"; `skip_rows`'),
        ("day-first.csv", "day-first"),
        ("with-readme.zip", '"README.txt", "paper.pdf"'),
        ("with-notes.xlsx", 'the sheet "Data"'),
        ("empty-rows.csv", "2 empty row"),
    ],
)
def test_what_was_detected_is_said(tmp_path, name, said):
    assert said in read(tmp_path, FORMS[name], name).notes
    assert read(tmp_path, CLEAN).notes == ""


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", 'a,b\n1,2\n3,"open\n4,5\n', "a.csv, line 3: a quote opens here"),
        ("a.csv", "a,a\n1,2\n", 'two columns are named "a".*`columns`'),
        ("a.csv", "", "the file is empty"),
        ("a.csv", "a,b\n", '"train" has no rows'),
        ("a.csv", bytes(range(256)) + bytes(100), "not a text file"),
        ("a.csv.gz", gzip.compress(CLEAN.encode())[:-12], "cut short or damaged"),
        ("a.csv.zst", FORMS["packed.csv.zst"][:-5], "cut short or damaged"),
        ("a.xlsx", workbook({"A": CELLS, "B": CELLS}), "Choose one with `sheet`"),
        ("a.xlsx", workbook({"A": [["a"], ["=1+1"]]}), "formula in A2 has no stored result"),
        ("a.xlsx", FORMS["book.xlsx"][:-100], "can't be read"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_cannot_be_read_says_why(tmp_path, name, content, message):
    with pytest.raises(ShardmillError, match=message):
        read(tmp_path, content, name)
