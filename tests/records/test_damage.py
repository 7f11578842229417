"""Damaged shards and manifests, and what `verify` and `gc` do about them."""

import copy
import importlib.util
import json
import os
import pickle
import random
import shutil
import time
from pathlib import Path

import apache_beam as beam
import pytest

import shardmill
from shardmill import ShardmillError
from shardmill.beam_pipelines import ReadDataset
from shardmill.cli import display
from shardmill.records.shards.index import BlockIndex
from shardmill.records.versions import gc as collecting
from shardmill.records.versions import verify as verifying
from shardmill.records.versions.opening import open_stored
from tests import forked
from tests.building import manifest_of, stored_of
from tests.reader.samples import numbered


def through_beam(dataset):
    from apache_beam.runners.portability.fn_api_runner import FnApiRunner

    with beam.Pipeline(FnApiRunner()) as pipeline:
        _ = pipeline | ReadDataset(dataset.directory)


def through_torch(dataset):
    from shardmill.torch import StreamingDataset

    list(StreamingDataset(dataset, batch_size=8))


READS = {
    "load": lambda d: list(d.load(batch_size=8)),
    "load shuffled": lambda d: list(d.load(shuffle=True, features=["id"])),
    "load_tokens": lambda d: list(d.load_tokens("id", batch_size=2, length=4)),
    "batches": lambda d: list(d.batches(batch_size=8)),
    "batches shuffled": lambda d: list(d.batches(batch_size=8, shuffle=True)),
    "token_batches": lambda d: list(d.token_batches("id", batch_size=2, length=4)),
    "rows": lambda d: list(d.rows()),
    "row by number": lambda d: pickle.loads(pickle.dumps(d.rows()))[-1],
    "to_numpy": lambda d: d.to_numpy(),
    "to_arrow": lambda d: d.to_arrow(),
    "to_pandas": lambda d: d.to_pandas(),
    **({"torch": through_torch} if importlib.util.find_spec("torch") else {}),
    "beam": through_beam,
    "as a source": lambda d: shardmill.build(d.directory, Path(d.directory).parents[1] / "copy"),
}
# What becomes of a shard's bytes, given where its last block starts.
DAMAGES = {
    "emptied": lambda data, last: b"",
    "cut at a block's end": lambda data, last: data[:last],
    "cut inside a record": lambda data, last: data[:-40],
    "one bit flipped": lambda data, last: data[:-40] + bytes([data[-40] ^ 1]) + data[-39:],
    "end zeroed": lambda data, last: data[:last] + bytes(len(data) - last),
    "grown": lambda data, last: data + data,
}


def damaged(folder, damage, compression):
    """A dataset whose last shard is damaged, and that shard's name."""
    dataset = numbered(folder / "out", 40, width=30_000, shards=2, compression=compression)
    shard = manifest_of(dataset)["splits"]["train"]["shards"][-1]
    path, index = folder / "out" / shard["path"], folder / "out" / shard["index"]
    if damage in DAMAGES:
        last = BlockIndex.from_bytes(index.read_bytes()).offsets[-2]
        assert last > 0
        path.write_bytes(DAMAGES[damage](path.read_bytes(), last))
    elif damage == "swapped":
        shutil.copy(dataset.files()[0], path)
    else:
        (path if damage == "deleted" else index).unlink()
    return shardmill.open(folder / "out"), index.stem


@pytest.mark.parametrize("compression", ["gzip", "none"])
@pytest.mark.parametrize("damage", [*DAMAGES, "deleted", "swapped", "index deleted"])
@pytest.mark.slow
def test_every_reader_path_and_verify_name_a_damaged_shard(tmp_path, damage, compression):
    dataset, name = damaged(tmp_path, damage, compression)
    for how, read in READS.items():
        with pytest.raises(Exception, match=name) as caught:
            read(dataset)
        # TensorFlow and Beam wrap whatever is raised once their pipelines run.
        assert isinstance(caught.value, ShardmillError) or how.startswith(("load", "beam")), how
    (problem,) = verifying.verify(stored_of(dataset))[1]
    assert name in problem


def test_a_stray_file_beside_the_shards_is_never_read_or_removed(tmp_path):
    dataset = numbered(tmp_path, 10, shards=2)
    first = Path(dataset.files()[0])
    strays = [
        first.with_name(name) for name in (f"{first.name}.tmp", "train-00002-of-00003.tfrecord.gz")
    ]
    for stray in strays:
        shutil.copy(first, stray)
    reopened = shardmill.open(tmp_path)
    assert reopened.files() == dataset.files()
    assert [int(row["id"]) for row in reopened.load()] == list(range(10))
    assert reopened.to_numpy()["id"].tolist() == list(range(10))
    assert verifying.verify(stored_of(reopened))[1] == []
    numbered(tmp_path, 3)
    collecting.collect(str(tmp_path), 0)
    assert sorted(first.parent.iterdir()) == sorted(strays)


def test_gc_waits_for_its_age_and_touches_only_what_shardmill_wrote(tmp_path):
    out, outside = tmp_path / "out", tmp_path / "outside"
    old = Path(numbered(out, 5).directory)
    current = numbered(out, 6)
    killed = out / "20200101T000000Z-00000000"
    theirs = [
        out / "notes.txt",
        out / "x" / "schema.pbtxt",
        killed / "mine.csv",
        outside / "schema.pbtxt",
    ]
    for path in [*theirs, killed / "_scratch" / "run.0"]:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("text")
    (out / "20200101T000000Z-11111111").symlink_to(outside)
    (killed / "metadata").symlink_to(outside)
    assert collecting.collect(str(out), 3600) == collecting.Collected(0, 0, 2)
    for path in [old / "build.json", Path(current.directory, "build.json")]:
        os.utime(path, (time.time() - 7200,) * 2)
    assert collecting.collect(str(out), 3600).spared == 1
    assert not old.exists()
    assert collecting.collect(str(out), 0).files == 1
    assert [path.read_text() for path in theirs] == ["text"] * 4
    assert verifying.verify(stored_of(current))[1] == []


def test_gc_removes_nothing_where_the_manifest_is_lost(tmp_path):
    dataset = numbered(tmp_path, 5)
    (tmp_path / "manifest.json").unlink()
    with pytest.raises(ShardmillError, match="nothing was removed"):
        collecting.collect(str(tmp_path), 0)
    assert len(list(shardmill.open(dataset.directory).rows())) == 5


def test_a_build_leaves_another_programs_manifest_alone(tmp_path):
    (tmp_path / "manifest.json").write_text('{"name": "an app"}')
    with pytest.raises(ShardmillError, match="not a Shardmill manifest"):
        shardmill.save([{"n": 1}], tmp_path)
    assert os.listdir(tmp_path) == ["manifest.json"]


def edit_manifest(folder, change):
    data = json.loads((folder / "manifest.json").read_text())
    change(data)
    (folder / "manifest.json").write_text(json.dumps(data))


@pytest.mark.slow
def test_a_newer_format_asks_for_an_upgrade_and_is_left_alone(tmp_path):
    numbered(tmp_path, 5)
    edit_manifest(tmp_path, lambda data: data.update(format_version=4, splits="unknown"))
    for use in (
        shardmill.open,
        lambda out: shardmill.save([1], out),
        lambda out: collecting.collect(out, 0),
    ):
        with pytest.raises(ShardmillError, match=r"format version 4.*Upgrade Shardmill"):
            use(str(tmp_path))
    ended = forked.run("inspect", tmp_path)
    assert (ended.status, "Upgrade Shardmill" in ended.err) == (1, True)


@pytest.mark.parametrize(
    "path", ["../other", "{0}/../../other", "{1}/other", "other", "{0}//other"]
)
@pytest.mark.parametrize("key", ["path", "index", "files", "build"])
def test_a_path_in_a_manifest_cannot_leave_the_dataset(tmp_path, key, path):
    def change(data):
        outside = path.format(data["build"], tmp_path)
        if key in ("path", "index"):
            data["splits"]["train"]["shards"][0][key] = outside
        else:
            data[key] = outside if key == "build" else {outside: {"bytes": 0, "sha256": ""}}

    numbered(tmp_path / "out", 5)
    edit_manifest(tmp_path / "out", change)
    for use in (shardmill.open, lambda out: collecting.collect(out, 0)):
        with pytest.raises(ShardmillError, match=r"manifest\.json is damaged"):
            use(str(tmp_path / "out"))


@pytest.mark.parametrize("split", ["../up", "..", "a/b", "/abs", "", "a\0b", "a\\b", "x" * 300])
def test_a_split_name_cannot_leave_the_dataset(tmp_path, split):
    source = tmp_path / "a.csv"
    source.write_text("n\n1\n")
    builds = (
        lambda out: shardmill.save([1], out, split=split),
        lambda out: shardmill.build({"source": {"path": {split: source}}}, out),
        lambda out: shardmill.build({"source": source, "splits": {"ratios": {split: 1}}}, out),
    )
    for build in builds:
        with pytest.raises(ShardmillError, match="split"):
            build(tmp_path / "deep" / "out")
    assert os.listdir(tmp_path) == ["a.csv"]


def places_in(node):
    for key in node if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from places_in(node[key])


def test_any_value_in_a_manifest_gives_the_rows_or_a_shardmill_error(tmp_path):
    numbered(tmp_path, 6, width=2, shards=2)
    path, choose = tmp_path / "manifest.json", random.Random(0)
    whole, crashes, accepted = json.loads(path.read_text()), set(), 0
    for _ in range(600):
        data = copy.deepcopy(whole)
        node, key = choose.choice(list(places_in(data)))
        node[key] = choose.choice([None, -1, 2**70, 1.5, "", "x\0", [], [1], {}, {"a": 1}, True])
        path.write_text(json.dumps(data))
        try:
            dataset = shardmill.open(tmp_path)
            display.inspection(open_stored(tmp_path))
            verifying.verify(open_stored(tmp_path))
            assert [row["id"] for row in dataset.rows()] == list(range(6))
            accepted += 1
        except ShardmillError:
            pass
        except Exception as error:
            crashes.add(f"{key} = {node[key]!r}: {error!r}"[:150])
    assert not crashes, "\n".join(sorted(crashes))
    assert accepted >= 35


def test_verify_finds_a_block_that_was_bad_when_it_was_hashed(tmp_path, monkeypatch):
    from shardmill.records.shards import assembly

    class Spoiling(assembly.ShardWriter):
        def add_block(self, stored, checksum, lengths):
            super().add_block(stored[:-20], checksum, lengths)

    monkeypatch.setattr(assembly, "ShardWriter", Spoiling)
    (problem,) = verifying.verify(stored_of(numbered(tmp_path, 10, shards=1)))[1]
    assert "train-00000-of-00001" in problem and "block 0 doesn't decompress" in problem
