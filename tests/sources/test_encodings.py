"""Text in each encoding that is detected gives the text that was written."""

import json
import re

import pytest

from shardmill.schemas.errors import DataError
from shardmill.sources.media import Loader
from tests.reading import Read, read
from tests.sources.advice import after_refusal, refusal_of
from tests.sources.sample_files import write

WIDE = ["utf-16", "utf-32", "utf-16-le", "utf-16-be"]
# Texts that charset-normalizer, left to its own ranking, refuses or takes for another encoding.
MISLEADING = ["a,a,a", "x_y\n", "€5\tid\tid", "$%&*# $%&*#\r\n$%&*# café", "“q”,$%&*#,“q”,“q”\n"]


def lines(folder, content, **options):
    return read(
        folder, content, "data.txt", source={"format": "lines"}, rejects={"max_rows": 1}, **options
    )


@pytest.mark.parametrize("encoding", ["utf-16", "utf-32", "utf-8", "utf-8-sig"])
@pytest.mark.parametrize("text", [*MISLEADING, "é\n", "charset=utf-7 é", "+/v8 é"])
def test_short_and_messy_text_is_read_as_written(tmp_path, text, encoding):
    assert lines(tmp_path, text.encode(encoding)).column("text") == text.splitlines()


@pytest.mark.parametrize("encoding", [*WIDE, "cp1252"])
@pytest.mark.parametrize("names", ["Zürich Köln", "Genève Noël", "España Málaga", "São João"])
def test_a_western_table_needs_no_option(tmp_path, names, encoding):
    text = "id,name\n" + "".join(f"{n},{name}\n" for n, name in enumerate(names.split() * 3))
    assert read(tmp_path, text.encode(encoding)).column("name") == names.split() * 3


@pytest.mark.parametrize("text", ["東京 23.5\r\n東京", "Ã©", "a\0b c d e f\n", "a\0", "\0\0\0\0"])
def test_valid_utf8_is_taken_for_nothing_else(tmp_path, text):
    found = lines(tmp_path, text.encode())
    assert (found.column("text"), found.notes) == (text.splitlines(), "")


@pytest.mark.parametrize("encoding", WIDE)
@pytest.mark.parametrize("before", [198, 199])
def test_a_surrogate_pair_may_lie_across_the_end_of_the_sample(tmp_path, encoding, before):
    text = "a" * before + "😁 and more"
    assert lines(tmp_path, text.encode(encoding)).column("text") == [text]


@pytest.mark.parametrize("encoding", WIDE)
def test_wide_text_that_is_cut_short_is_refused(tmp_path, encoding):
    with pytest.raises(DataError, match=f"this is not valid {encoding}"):
        lines(tmp_path, ("one\ntwo\n" * 4).encode(encoding)[:-1])


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_a_byte_order_mark_settles_text_that_is_not_latin(tmp_path, encoding):
    assert lines(tmp_path, "\ufeff東京".encode(encoding)).column("text") == ["東京"]


def test_windows_1252_is_found_in_the_last_of_many_pieces(tmp_path):
    content = ("id,city\n" + "1,Bern\n" * 20_000 + "2,Zürich\n").encode("cp1252")
    found = read(tmp_path, content, piece_bytes=10_000)
    assert found.pieces > 10
    assert found.column("city")[-1] == "Zürich"
    assert ["Windows-1252" in warning for warning in found.warnings] == [True]


@pytest.mark.parametrize("name", ["größe", "café"])
def test_a_header_alone_can_show_windows_1252(tmp_path, name):
    found = read(tmp_path, f"id,{name}\n1,2\n".encode("cp1252"))
    assert found.rows == [{"id": 1, name: 2}]
    assert "Windows-1252" in found.notes


@pytest.mark.parametrize("piece_bytes", [100, 1 << 20])
@pytest.mark.parametrize("order", [1, -1])
def test_broken_bytes_in_utf8_reject_only_their_row(tmp_path, piece_bytes, order):
    rows = [b"caf\xe9", *[b"plain"] * 100, "Zürich".encode()][::order]
    found = lines(tmp_path, b"\n".join(rows), piece_bytes=piece_bytes)
    assert set(found.column("text")) == {"plain", "Zürich"}
    assert (len(found.rejects), found.warnings) == (1, [])


def test_a_broken_row_that_holds_the_only_utf8_is_rejected(tmp_path):
    found = lines(tmp_path, b"plain\nZ\xc3\xbcrich \xff\n")
    assert (found.column("text"), len(found.rejects)) == (["plain"], 1)


def test_a_byte_that_windows_1252_lacks_rejects_only_its_row(tmp_path):
    found = lines(tmp_path, b"caf\xe9\n" * 20_000 + b"a\x81\n")
    assert (set(found.column("text")), len(found.rejects)) == ({"café"}, 1)


@pytest.mark.parametrize("encoding", WIDE)
def test_wide_json_is_recognised_without_an_extension(tmp_path, encoding):
    rows = [{"city": "Zürich"}, {"city": "Bern"}]
    assert read(tmp_path, json.dumps(rows).encode(encoding), "data").rows == rows


def test_a_document_is_unicode_unless_its_encoding_is_named(tmp_path):
    paths = [tmp_path / encoding for encoding in [*WIDE, "utf-8-sig", "cp1252"]]
    for path in paths:
        path.write_bytes("un café à la crème".encode(path.name))
    texts, faults = Loader("text").column("text", list(map(str, paths)))
    assert texts.to_pylist() == ["un café à la crème"] * 5 + [None]
    assert [fault.row for fault in faults] == [5]


FOREIGN = {
    "cp1251": ["город", "Москва", "Санкт-Петербург", "Нижний Новгород", "Казань"],
    "shift_jis": ["都市の名前", "東京タワー", "大阪のお城", "ソフト表示", "きょうと"],
    "gbk": ["城市名称", "北京市朝阳区", "联通", "上海市浦东新区", "我们的广州"],
}
LAYOUTS = {
    "a.csv": (lambda name, cells: "\n".join(f"{c},1" for c in [name, *cells]).replace("1", "n", 1), {}),
    "a.txt": (lambda name, cells: "\n".join(cells), {"format": "lines"}),
    "a.jsonl": (lambda name, cells: "\n".join(f'{{"{name}": "{c}"}}' for c in cells), {}),
    "a.json": (lambda name, cells: json.dumps([{name: c} for c in cells], ensure_ascii=False), {}),
}  # fmt: skip


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("encoding", FOREIGN)
def test_another_encoding_is_refused_with_a_guess_that_reads_it(tmp_path, encoding, layout):
    (name, *cells), (text_of, source) = FOREIGN[encoding], LAYOUTS[layout]
    found = after_refusal(tmp_path, text_of(name, cells).encode(encoding), layout, source)
    assert [next(iter(row.values())) for row in found.rows] == cells


@pytest.mark.parametrize("encoding", FOREIGN)
def test_another_encoding_is_refused_late_in_a_file_whatever_may_be_rejected(tmp_path, encoding):
    text = "\n".join(["plain"] * 20_000 + FOREIGN[encoding])
    with pytest.raises(DataError, match="not UTF-8, and may be .*`encoding: "):
        lines(tmp_path, text.encode(encoding), piece_bytes=50_000)


def test_documents_and_coco_name_the_guess_too(tmp_path):
    text = " ".join(FOREIGN["cp1251"])
    coco = f'{{"images": [], "categories": [{{"id": 1, "name": "{text}"}}]}}'
    for format_, content in [("documents", text), ("coco", " " * 70_000 + coco)]:
        folder = write(tmp_path / format_, {"a.txt": content.encode("cp1251")})
        with pytest.raises(DataError, match="`encoding: cp1251`"):
            Read(tmp_path, folder, source={"format": format_})


def test_a_character_may_lie_across_the_end_of_the_files_start(tmp_path):
    assert lines(tmp_path, ("ab" + "東" * 30_000).encode()).column("text") == ["ab" + "東" * 30_000]


def test_a_refusal_shows_a_word_in_the_guess_and_in_windows_1252(tmp_path):
    names = ["Goiânia", "São Paulo", "ação"] * 10
    text = "id,name,v\n" + "".join(f"{n},{name},{n * 3}\n" for n, name in enumerate(names))
    message = refusal_of(tmp_path, text.encode("cp1252"))
    ways = dict(re.findall(r'If "(.+?)" is[ a-z]*, set `encoding: (.+?)`', message))
    assert len(ways) == 2
    for word, encoding in ways.items():
        found = read(tmp_path, text.encode("cp1252"), source={"encoding": encoding})
        assert found.column("name")[0] == word
    assert ways["Goiânia"] == "cp1252"
