"""Tar shards, as the `webdataset` library writes them."""

import gzip
import io
import tarfile

import numpy as np
import pytest
import webdataset

import shardmill
from shardmill import ShardmillError
from tests.building import column, shard_bytes
from tests.reading import Read
from tests.sources.sample_files import picture, write


def shard(path, samples):
    with webdataset.TarWriter(str(path)) as writer:
        for number, sample in enumerate(samples):
            writer.write({"__key__": f"a.b/_{number}", **sample})
    return str(path)


def packed(path, files):
    with tarfile.open(path, "w") as archive:
        for name, content in files:
            (member := tarfile.TarInfo(name)).size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return str(path)


@pytest.mark.parametrize("name", ["a.tar", "a.tar.gz"])
def test_each_extension_is_a_feature_of_its_own_type(tmp_path, name):
    first = {"jpg": picture(), "cls": 3, "txt": "é\n", "json": {"size": [1, 2]}, "pyd": {1}}
    second = {"jpg": picture(seed=1), "cls": 4, "depth.npy": np.eye(2, dtype=np.uint8)}
    found = Read(tmp_path, shard(tmp_path / name, [first, second]), piece_bytes=100)
    assert found.column("__key__") == ["a.b/_0", "a.b/_1"]
    assert (found.column("jpg"), found.column("cls")) == ([picture(), picture(seed=1)], [3, 4])
    assert (found.column("txt"), found.column("json")) == (["é\n", None], [{"size": [1, 2]}, None])
    assert (found.types["depth.npy"], found.types["pyd"]) == ("uint8 [2, 2]?", "bytes?")


@pytest.mark.slow
def test_shards_give_the_bytes_that_folders_give(tmp_path):
    pictures = [picture(seed=seed) for seed in range(5)]
    write(tmp_path / "folder", {f"{n}.jpg": content for n, content in enumerate(pictures)})
    built = []
    for source, raw, others in [
        (shard(tmp_path / "a.tar", [{"jpg": own} for own in pictures]), "jpg", ["__key__", "jpg"]),
        (str(tmp_path / "folder"), "image", ["path", "image"]),
    ]:
        transforms = {"pixels": {"from": raw, "steps": [{"decode_image": 8}]}}
        built.append(
            shardmill.build(
                {"source": source, "transforms": transforms, "drop": others}, tmp_path / raw
            )
        )
    assert shard_bytes(built[0]) == shard_bytes(built[1])
    assert len(column(built[0], "pixels")) == 5


def test_a_file_that_cannot_be_decoded_rejects_its_row(tmp_path):
    files = [("a.cls", b"1"), ("a.jpg", picture()[:300]), ("b.cls", b"x"), ("c.cls", b"2")]
    found = Read(tmp_path, packed(tmp_path / "a.tar", files), rejects={"max_rows": 2})
    assert found.column("cls") == [2]
    assert [reject.reason[:7] for reject in found.rejects] == ['"a.jpg"', '"b.cls"']


@pytest.mark.parametrize("size", [700, 2048, 3072])
def test_a_shard_that_is_cut_short_is_refused(tmp_path, size):
    path = packed(tmp_path / "a.tar", [(f"{n // 2}.{n % 2}.txt", b"x" * 400) for n in range(6)])
    (tmp_path / "a.tar").write_bytes((tmp_path / "a.tar").read_bytes()[:size])
    with pytest.raises(ShardmillError, match="cut short or damaged"):
        Read(tmp_path, path)


def test_a_row_whose_files_lie_apart_is_refused(tmp_path):
    files = [("a.cls", b"1"), ("b.cls", b"2"), ("a.txt", b"x")]
    with pytest.raises(ShardmillError, match="tar --sort=name"):
        Read(tmp_path, packed(tmp_path / "a.tar", files), source={"format": "webdataset"})


def test_odd_members_are_grouped_as_the_library_groups_them(tmp_path):
    files = [("LICENSE", b"x"), ("a.cls", b"1"), ("a.txt.gz", gzip.compress(b"one"))]
    files += [("b.cls", b"2"), ("d/notes", b"x"), ("b.txt.gz", gzip.compress(b"two"))]
    files += [("a.cls", b"3"), ("a.txt.gz", gzip.compress(b"three"))]
    path = packed(tmp_path / "a.tar", files)
    samples = list(webdataset.WebDataset(path, shardshuffle=False).decode())
    assert len(samples) == 3
    keys = ("__key__", "cls", "txt.gz")
    assert Read(tmp_path, path).rows == [{key: own[key] for key in keys} for own in samples]


def test_an_archive_of_tables_is_not_taken_for_a_shard(tmp_path):
    with pytest.raises(ShardmillError, match="Unpack it.*`format: webdataset`"):
        Read(tmp_path, packed(tmp_path / "a.tar", [("a.csv", b"x\n1\n"), ("b.csv", b"x\n2\n")]))


@pytest.mark.parametrize("names", [["cat.1.jpg", "cat.2.jpg"], ["adult.data", "adult.names"]])
def test_files_that_only_share_a_stem_are_not_taken_for_a_row(tmp_path, names):
    with pytest.raises(ShardmillError, match="doesn't look like a WebDataset shard"):
        Read(tmp_path, packed(tmp_path / "a.tar", [(name, picture()) for name in names]))


def test_a_summary_beside_the_shards_is_refused(tmp_path):
    folder = write(tmp_path / "d", {"0_stats.json": '{"count": 1}'})
    shard(f"{folder}/0.tar", [{"jpg": picture(), "cls": 1}])
    with pytest.raises(ShardmillError, match="leave it out of `path`"):
        Read(tmp_path, folder)
    assert Read(tmp_path, f"{folder}/*.tar").column("cls") == [1]
