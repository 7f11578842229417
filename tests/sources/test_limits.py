"""Each stated limit on input, and files whose bytes are damaged at random."""

import bz2
import gzip
import io
import json
import random
import tracemalloc
import zipfile

import fastavro
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import shardmill
from shardmill import ShardmillError
from tests.reading import Read, read
from tests.sources.sample_files import zipped

SOURCES = "shardmill.sources"
FRAME = pd.DataFrame({"n": range(30), "x": np.arange(30) / 8, "word": list("aé,") * 10})


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("a.csv.bz2", lambda: bz2.compress(b"a\n" * 2_000_000)),
        ("a.zip", lambda: zipped({f"{n}.csv": b"a\n" * 400_000 for n in range(4)})),
        ("a.xlsx", lambda: zipped({"xl/workbook.xml": b" " * 4_000_000})),
    ],
)
def test_a_file_that_unpacks_to_too_much_is_refused(tmp_path, monkeypatch, name, make):
    monkeypatch.setattr(f"{SOURCES}.unpacking.FREE_BYTES", 1_000_000)
    with pytest.raises(ShardmillError, match="over 500 times its size"):
        read(tmp_path, make(), name)
    assert sum(path.stat().st_size for path in tmp_path.glob(".scratch/*")) < 1_100_000


@pytest.mark.parametrize(
    ("name", "start", "end"),
    [
        ("a.csv", "a,b\n" + "1,2\n" * 20, "\n"),
        ("a.csv", "", "\n1\n"),
        ("a.jsonl", '{"a": "', '"}'),
        ("a.json", '[{"a": "', '"}]'),
    ],
    ids=["row", "header", "line", "item"],
)
def test_a_huge_record_is_refused_without_being_held(tmp_path, monkeypatch, name, start, end):
    for module in ("text.text_lines", "text.csv_dialect", "formats.csv_files", "text.json_items"):
        monkeypatch.setattr(f"{SOURCES}.{module}.MAX_RECORD_BYTES", 100_000)
    content = (start + "x" * 30_000_000 + end).encode()
    tracemalloc.start()
    try:
        with pytest.raises(ShardmillError, match="a record is over"):
            read(tmp_path, content, name, piece_bytes=100_000)
        assert tracemalloc.get_traced_memory()[1] < len(content) / 2
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("name", "make", "message"),
    [
        ("a.csv", lambda: ",".join(f"c{n}" for n in range(100_001)) + "\n", "limit is 100,000"),
        ("a.csv", lambda: "a," * 3_000_000 + "\n", "limit is 100,000"),
        ("a.json", lambda: json.dumps(dict.fromkeys(range(100_001), 1)), "100,001 different keys"),
        ("a.jsonl", lambda: "".join(f'{{"by": {{"id{n}": 1}}}}\n' for n in range(20_000)), "20,000 different keys"),
        ("a.jsonl", lambda: '{"a":' + "[" * 40 + "]" * 40 + "}", "nests over 32 levels"),
        ("a.jsonl", lambda: '{"a":' * 99_999 + "1" + "}" * 99_999, "nests over 32 levels"),
        ("a.json", lambda: "[" * 99_999, "nests over 32 levels"),
    ],
)  # fmt: skip
def test_too_many_columns_or_levels_are_refused(tmp_path, name, make, message):
    with pytest.raises(ShardmillError, match=f"{name}.*{message}"):
        read(tmp_path, make(), name)


def test_a_row_that_contains_itself_is_refused(tmp_path):
    row = {"n": 1}
    row["self"] = [row]
    for data in ([row], {"column": [row]}):
        with pytest.raises(ShardmillError, match="nests over 32 levels"):
            shardmill.save(data, tmp_path / "out")


def test_a_row_too_large_for_a_record_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("shardmill.building.tasks.encode.MAX_RECORD_BYTES", 1000)
    with pytest.raises(ShardmillError, match="over 2 GiB"):
        shardmill.save([bytes(1000)], tmp_path / "out")


def written(write):
    file = io.BytesIO()
    write(file)
    return file.getvalue()


def workbook():
    """Uncompressed, so that damage reaches the XML."""
    with zipfile.ZipFile(io.BytesIO(written(lambda f: FRAME.to_excel(f, index=False)))) as book:
        names = [name for name in book.namelist() if "theme" not in name and "docProps" not in name]
        return zipped({name: book.read(name) for name in names}, zipfile.ZIP_STORED)


AVRO_FIELDS = [
    {"name": n, "type": t} for n, t in zip(FRAME, ["long", "double", "string"], strict=True)
]
AVRO = {"type": "record", "name": "Row", "fields": AVRO_FIELDS}
CSV = FRAME.to_csv(index=False)
FILES = {
    "a.csv": CSV.encode,
    "wide.csv": lambda: CSV.replace(",", ";").encode("utf-16"),
    "a.csv.gz": lambda: gzip.compress(CSV.encode(), mtime=0),
    "a.csv.zst": lambda: pa.compress(CSV.encode(), "zstd", asbytes=True),
    "a.zip": lambda: zipped({"a.csv": CSV}),
    "a.jsonl": lambda: FRAME.to_json(orient="records", lines=True).encode(),
    "a.json": lambda: FRAME.to_json(orient="records", indent=1).encode(),
    "a.xlsx": workbook,
    "a.parquet": lambda: written(FRAME.to_parquet),
    "a.avro": lambda: written(lambda f: fastavro.writer(f, AVRO, FRAME.to_dict("records"), sync_marker=bytes(16))),
    "a.npy": lambda: written(lambda f: np.save(f, np.zeros(3, "i2, U1"))),
    "a.npz": lambda: zipped({"x.npy": written(lambda f: np.save(f, np.eye(3)))}),
}  # fmt: skip


def damaged_copies(content):
    choose = random.Random(0)
    for trial in range(150):
        data = bytearray(content)
        at = choose.randrange(len(data))
        data[at : at + 1 if trial % 8 else None] = choose.choice(
            [b'"', b"\n", b"\xff", choose.randbytes(1)]
        )
        yield bytes(data)


@pytest.mark.parametrize(
    "trials",
    [range(110, 150), pytest.param(range(110), marks=pytest.mark.slow)],
    ids=["some", "the rest"],
)
@pytest.mark.parametrize("name", FILES)
def test_a_file_with_random_damage_gives_rows_or_a_shardmill_error(tmp_path, name, trials):
    content = FILES[name]()
    assert read(tmp_path, content, name).rows
    copies, accepted, noticed, crashes = list(damaged_copies(content)), 0, 0, set()
    for trial in trials:
        try:
            found = read(tmp_path, copies[trial], name, rejects={"max_fraction": 1})
            accepted += bool(found.rows)
            noticed += bool(found.rejects)
        except ShardmillError:
            noticed += 1
        except Exception as error:
            crashes.add(f"{trial}: {error!r}"[:200])
    assert not crashes, "\n".join(sorted(crashes))
    assert noticed
    # In a gzip file, only a few bytes of the header escape the checksum.
    assert accepted >= (1 if name.endswith(".gz") else len(trials) // 20)


@pytest.mark.parametrize("name", ["a.parquet", "a.avro", "a.npy", "a.npz", "a.tfrecord"])
def test_a_damaged_file_is_named(tmp_path, name):
    (tmp_path / name).write_bytes(b"these are not the bytes of that format")
    with pytest.raises(ShardmillError, match=name):
        Read(tmp_path, str(tmp_path / name))
