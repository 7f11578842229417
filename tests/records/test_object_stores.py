"""Sources, output and readers on s3:// and gs://, against real servers."""

import gzip
import io
import json
import multiprocessing
import threading
import zipfile

import numpy as np
import pandas as pd
import pytest

import shardmill
from shardmill.records.files import objects, storage
from shardmill.records.versions import gc as collecting
from shardmill.records.versions import publish as publishing
from shardmill.records.versions import verify as verifying
from tests.building import column, command, manifest_of, rows_of, shard_bytes, stored_of

pytestmark = pytest.mark.stores
TABLE = "x,word\n" + "".join(f"{n},w{n % 7}\n" for n in range(300))


def build(url, content=TABLE, name="a.csv", **options):
    storage.write(f"{url}/in/{name}", content.encode())
    return shardmill.build({"source": f"{url}/in/*.csv"}, f"{url}/out", **options)


def builds_in(url):
    return {name.split("/")[0] for name in storage.files_under(f"{url}/out")} - {"manifest.json"}


def test_a_build_has_the_bytes_of_a_local_one_and_every_reader_opens_it(url, tmp_path):
    spec = {
        "splits": {"ratios": {"train": 0.8, "test": 0.2}},
        "transforms": {"x": "z_score", "word": "vocabulary"},
        "output": {"shards": 3},
    }
    (tmp_path / "a.csv").write_text(TABLE)
    storage.write(f"{url}/a.csv", TABLE.encode())
    local = shardmill.build({"source": str(tmp_path / "a.csv"), **spec}, tmp_path / "out")
    shardmill.build({"source": f"{url}/a.csv", **spec}, f"{url}/out/")
    remote = shardmill.open(f"{url}/out")

    assert {s: [*map(storage.read, remote.files(s))] for s in remote.splits} == shard_bytes(local)
    assert rows_of(remote) == rows_of(local)
    assert remote.rows()[17] == local.rows()[17]
    expected = local.to_numpy()["x"].tolist()
    assert [x for b in remote.load(batch_size=50) for x in b["x"].numpy().tolist()] == expected
    assert [x for b in remote.batches(batch_size=50) for x in b["x"].tolist()] == expected
    assert remote.to_pandas().equals(local.to_pandas())
    assert remote.schema == local.schema
    assert remote.vocabulary("word") == local.vocabulary("word")
    assert remote.statistics("train") == local.statistics("train")
    raw = {"x": [5], "word": ["w3"]}
    assert remote.transform(raw)["word"].numpy() == local.transform(raw)["word"].numpy()
    assert shardmill.open(remote.directory).splits == local.splits
    assert verifying.verify(stored_of(remote))[1] == []
    assert not [name for name in storage.files_under(f"{url}/out") if "/_" in name]


def test_sources_of_each_kind_are_read_from_a_store(url, small_pieces):
    frame = pd.DataFrame({"x": range(200), "word": [f"w{n}" for n in range(200)]})
    text, sheet, arrays, archive = frame.to_csv(index=False), *(io.BytesIO() for _ in range(3))
    frame.to_excel(sheet, index=False)
    np.savez(arrays, x=frame.x.to_numpy())
    with zipfile.ZipFile(archive, "w") as packed:
        packed.writestr("inner.csv", text)
    contents = {
        "a.csv.gz": gzip.compress(text.encode()),
        "a.parquet": frame.to_parquet(),
        "a.jsonl": frame[:20].to_json(orient="records", lines=True).encode(),
        "a.xlsx": sheet.getvalue(),
        "a.npz": arrays.getvalue(),
        "a.zip": archive.getvalue(),
    }
    for name, content in contents.items():
        storage.write(f"{url}/{name}", content)
        built = shardmill.build(f"{url}/{name}", f"{url}/out")
        assert column(built, "x") == list(range(20 if name == "a.jsonl" else 200)), name
    assert column(shardmill.build(f"{url}/out", f"{url}/again"), "x") == list(range(200))


def test_a_listing_of_over_a_thousand_objects_is_read_whole(url, tmp_path):
    names = {f"{url}/in/day={n % 3}/part-{n}.txt": n for n in range(1030)}
    storage.for_each(lambda path: storage.write(path, b"x\n%d\n" % names[path]), names)
    storage.write(f"{url}/in/_SUCCESS", b"")
    store = storage.store_of(url)

    assert store.matching(f"{url}/in/**/*.txt") == dict.fromkeys(names, False)
    assert store.matching(f"{url}/in/day=[01]") == {f"{url}/in/day={n}": True for n in (0, 1)}
    assert store.names_in(f"{url}/in") == ["_SUCCESS", "day=0", "day=1", "day=2"]
    built = shardmill.build({"source": {"path": f"{url}/in", "format": "documents"}}, tmp_path)
    assert sorted(int(text.split()[1]) for text in column(built, "text")) == list(range(1030))
    storage.remove_tree(f"{url}/in")
    assert not storage.exists(f"{url}/in")


def test_passing_errors_are_retried(url, relay):
    relay.fail(r"(PUT|POST) .*tfrecord", 503, 2)
    relay.fail(r"(PUT|POST) .*\.index", "lost", 1)
    relay.fail(r"GET /(download/|test-).*a\.csv", "cut", 2)
    relay.fail(r"GET .*prefix=", 429, 2)
    assert column(build(url), "x") == list(range(300))
    assert relay.spoiled == 7


def test_a_swap_whose_answer_is_lost_counts_as_done(url, relay):
    build(url)
    relay.fail(r"(PUT|POST) .*manifest\.json", "lost", 1)
    assert build(url, "x,word\n300,w\n", "b.csv", append=True).splits == {"train": 301}
    assert relay.spoiled == 1
    assert len(rows_of(shardmill.open(f"{url}/out"))) == 301


def test_an_outage_that_begins_with_the_swap_leaves_the_outcome_open(url, relay):
    def answer_no_more():
        relay.fail(".", 503, 100_000)
        return "lost"

    build(url)
    relay.fail(r"(PUT|POST) .*manifest\.json", answer_no_more, 1)
    with pytest.raises(shardmill.ShardmillError, match="may have been published") as raised:
        build(url, "x,word\n300,w\n", "b.csv", append=True)
    assert "Nothing was published" not in str(raised.value)
    relay.faults.clear()
    assert shardmill.open(f"{url}/out").splits == {"train": 301}
    assert shardmill.build(f"{url}/in/*.csv", f"{url}/out", append=True).splits == {"train": 301}


def test_a_failed_upload_publishes_nothing_and_leaves_nothing(url, relay):
    before = build(url)
    relay.fail("(PUT|POST) .*tfrecord", 500, 100_000)
    with pytest.raises(shardmill.ShardmillError, match="tfrecord.*kept failing(.|\\n)*Nothing was"):
        build(url, "x,word\n1,a\n")
    assert shardmill.open(f"{url}/out").directory == before.directory
    assert builds_in(url) == {manifest_of(before)["build"]}


def test_a_failed_swap_leaves_its_build_until_another_is_published(url, relay):
    before = build(url)
    relay.fail("(PUT|POST) .*manifest.json", 500, 100_000)
    with pytest.raises(shardmill.ShardmillError, match="manifest.json.*failing(.|\\n)*may have"):
        build(url, "x,word\n1,a\n")
    assert shardmill.open(f"{url}/out").directory == before.directory
    relay.faults.clear()
    assert collecting.collect(f"{url}/out", 0).spared == 1
    after = build(url, "x,word\n1,a\n")
    collecting.collect(f"{url}/out", 0)
    assert builds_in(url) == {manifest_of(after)["build"]}


def test_denied_access_is_said_at_once(url, relay):
    relay.fail(".", 403, 1000)
    with pytest.raises(shardmill.ShardmillError, match="Access is denied"):
        shardmill.open(f"{url}/out")
    assert relay.spoiled == 1
    for spec, output in [(f"{url}/in", f"{url}/out"), (__file__, f"{url}/out")]:
        with pytest.raises(shardmill.ShardmillError, match=f"{url}.*Access is denied"):
            shardmill.build(spec, output)


def test_of_two_appends_that_swap_at_once_one_fails(url, relay):
    build(url)
    both, outcomes = threading.Barrier(2), {}
    relay.fail(r"(PUT|POST) .*manifest\.json", lambda: both.wait(120), 2)

    def append(x):
        storage.write(f"{url}/{x}.csv", b"x,word\n%d,w\n" % x)
        try:
            outcomes[x] = shardmill.build(f"{url}/{x}.csv", f"{url}/out", append=True)
        except shardmill.ShardmillError as error:
            outcomes[x] = str(error)

    threads = [threading.Thread(target=append, args=(x,)) for x in (1000, 2000)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    (winner,) = (x for x, outcome in outcomes.items() if not isinstance(outcome, str))
    assert "was written to while" in outcomes[3000 - winner]
    assert column(shardmill.open(f"{url}/out"), "x") == [*range(300), winner]


def test_gc_spares_a_running_build_and_takes_a_dead_one(url, monkeypatch):
    old = build(url)
    new = build(url, "x,word\n300,w\n", "b.csv", append=True)
    storage.write(foreign := f"{old.directory}/notes.txt", b"mine")
    with publishing.drafting(f"{url}/out", on_one_machine=False) as draft:
        storage.write(staged := f"{draft.scratch}/run", b"...")
        assert collecting.collect(f"{url}/out", 0).spared == 1
        assert storage.exists(staged)
        monkeypatch.setattr(objects, "BEAT_SECONDS", -1)
        assert collecting.collect(f"{url}/out", 0).files == 3
        assert not storage.exists(draft.directory)
    assert not storage.exists(f"{old.directory}/build.json")
    assert storage.exists(foreign)
    assert verifying.verify(stored_of(new))[1] == []


def test_a_damaged_shard_is_named(url):
    (shard,) = build(url).files()
    storage.write(shard, storage.read(shard)[:-9])
    with pytest.raises(shardmill.ShardmillError, match=f"{shard} is damaged"):
        rows_of(shardmill.open(f"{url}/out"))
    storage.remove(shard)
    with pytest.raises(shardmill.ShardmillError, match=f"{shard} is damaged"):
        shardmill.open(f"{url}/out").to_numpy()


def test_a_forked_reader_makes_its_own_connections(url):
    rows, context = build(url).rows(), multiprocessing.get_context("fork")
    parent, results = id(storage.store_of(url)), context.SimpleQueue()
    child = context.Process(
        target=lambda: results.put((int(rows[299]["x"]), id(storage.store_of(url)) != parent))
    )
    child.start()
    child.join(120)
    child.kill()
    assert not results.empty() and results.get() == (299, True)


def test_the_command_line_takes_urls(url):
    storage.write(f"{url}/2026-01-02/a.csv", TABLE.encode())
    storage.write(f"{url}/spec.yaml", b"source: ${day}/*.csv\nfilter: rules.py:keep\n")
    storage.write(f"{url}/rules.py", b"def keep(row):\n    return row['x'] < 10\n")
    arguments = [
        "build",
        f"{url}/spec.yaml",
        "-o",
        f"{url}/out",
        "--var",
        "day=2026-01-02",
        "--json",
    ]
    first, second = (json.loads(command(*arguments, check=True).stdout) for _ in range(2))
    assert (first["built"], second["built"]) == (True, False)
    assert first["splits"]["train"]["rows"] == 10
    assert first["directory"] == second["directory"] == shardmill.open(f"{url}/out").directory
