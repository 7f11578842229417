import gzip

import pytest

import shardmill
from tests.building import column
from tests.reading import read
from tests.sources.sample_files import write

LENIENT = {"max_fraction": 1}
LINES = {"format": "lines"}


@pytest.mark.parametrize("piece_bytes", [5, 1000])
@pytest.mark.parametrize(
    "encoding, end", [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r")]
)
def test_each_line_is_a_row_as_it_was_written(tmp_path, encoding, end, piece_bytes):
    lines = ["007", "", ' "a", b\t', "NA", "é\u2028\x0b\x85😀", "last"]
    for ending in ("", end):
        content = (end.join(lines) + ending).encode(encoding)
        found = read(tmp_path, content, "a.txt", source=LINES, piece_bytes=piece_bytes)
        assert (found.column("text"), found.types) == (lines, {"text": "string"})


def test_a_line_that_is_not_utf8_is_rejected_by_its_number(tmp_path):
    content = gzip.compress("é\nb\n".encode() + b"\xff\nd\n")
    found = read(
        tmp_path, content, "a.gz", source={**LINES, "columns": "l"}, rejects=LENIENT, piece_bytes=3
    )
    assert found.column("l") == ["é", "b", "d"]
    assert [reject.line for reject in found.rejects] == [3]


def test_aligned_files_give_one_row_for_each_line_number(tmp_path, small_pieces):
    english, german = [f"line {n}" for n in range(50)], ["Käse " * (n % 7) for n in range(50)]
    write(
        tmp_path,
        {
            "en": "\n".join(english),
            "de.gz": gzip.compress("\r\n".join([*german, ""]).encode("cp1252")),
        },
    )
    write(
        tmp_path,
        {
            "spec.yaml": "source:\n  path:\n    train: {aligned: {en: en, de: de.gz}}\n    test: {aligned: {en: en}}"
        },
    )
    with pytest.warns(shardmill.ShardmillWarning, match="Windows-1252"):
        built = shardmill.build(tmp_path / "spec.yaml", tmp_path / "out")
    assert (column(built, "en"), column(built, "de")) == (english, german)
    assert column(built, "en", "test") == english


def test_aligned_files_of_different_lengths_are_an_error(tmp_path):
    write(
        tmp_path, {"a": "1\n2\n3\n", "b": "1\n2\n", "spec.yaml": "source: {aligned: {x: a, y: b}}"}
    )
    with pytest.raises(shardmill.ShardmillError, match="line 3: .*b has ended"):
        shardmill.build(tmp_path / "spec.yaml", tmp_path / "out")
