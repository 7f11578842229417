"""`--append`: new files join a dataset, and nothing that it held changes."""

import json
import os
import shutil
import threading
from pathlib import Path

import pytest

import shardmill
from shardmill.building.publish import commit as publishing
from shardmill.records.versions import gc as collecting
from shardmill.records.versions import verify as verifying
from shardmill.schemas.spec.expect import DriftLimits
from shardmill.stats import diff as comparing
from tests.building import column, command, rows_of, shard_bytes, types_of

SPLITS = {"ratios": {"train": 0.7, "test": 0.3}, "key": "id"}


def write_day(folder, day, ids, word="a"):
    (folder / "in").mkdir(exist_ok=True)
    path = folder / "in" / f"{day}.csv"
    path.write_text("id,x,word\n" + "".join(f"{n},{n / 2},{word}{n % 3}\n" for n in ids))
    return path


def append(folder, **spec):
    return shardmill.build({"source": str(folder / "in"), **spec}, folder / "out", append=True)


@pytest.mark.slow
def test_new_rows_follow_the_split_rule_and_old_shards_stay(tmp_path):
    write_day(tmp_path, 1, range(100))
    first = append(tmp_path, splits=SPLITS)
    write_day(tmp_path, 2, range(100, 160))
    second = append(tmp_path, splits=SPLITS)
    whole = shardmill.build({"source": str(tmp_path / "in"), "splits": SPLITS}, tmp_path / "all")

    assert second.splits == whole.splits
    assert second._stored.manifest.ledger.read == 60
    for split in ("train", "test"):
        assert second.files(split)[:-1] == first.files(split)
        assert sorted(column(second, "id", split)) == sorted(column(whole, "id", split))
        assert second.statistics(split).datasets[0].num_examples == whole.splits[split]
    assert len(list(second.load(shuffle=True))) == whole.splits["train"]
    assert verifying.verify(second._stored)[1] == []
    assert sum(shardmill.open(first.directory).splits.values()) == 100


@pytest.mark.slow
def test_fitted_transforms_are_kept_even_with_no_spec(tmp_path):
    write_day(tmp_path, 1, range(10))
    first = append(tmp_path, transforms={"x": "min_max", "word": "vocabulary"}, label="id")
    late = write_day(tmp_path, 2, [18], word="new")
    second = shardmill.build(late, tmp_path / "out", append=True)

    assert rows_of(second) == [*rows_of(first), {"id": 18, "x": 2.0, "word": 3}]
    assert second.vocabulary("word") == first.vocabulary("word")
    assert second._stored.manifest.label == ("id",)
    collecting.collect(tmp_path / "out", 0)
    assert not os.path.exists(f"{first.directory}/transform_fn")
    assert second.transform({"x": [9.0], "word": ["a1"]})["x"].numpy().tolist() == [2.0]
    assert len(rows_of(shardmill.open(tmp_path / "out"))) == 11


@pytest.mark.slow
def test_a_retry_adds_nothing_and_says_so_in_json(tmp_path):
    (tmp_path / "spec.yaml").write_text("source: in/${day}.csv\n")
    results = []
    for day in (1, 2, 2, 1):
        path = tmp_path / "in" / f"{day}.csv"
        path.touch() if path.exists() else write_day(tmp_path, day, range(day * 10, day * 10 + 5))
        arguments = ["spec.yaml", "-o", "out", "--append", "--json", "--var", f"day={day}"]
        results.append(json.loads(command("build", *arguments, cwd=tmp_path, check=True).stdout))

    assert [r["built"] for r in results] == [True, True, False, False]
    assert [r["splits"]["train"]["rows"] for r in results] == [5, 10, 10, 10]
    assert results[1]["origin"]["appended_to"] == results[0]["build"]
    assert results[3]["directory"] == results[1]["directory"]


def test_old_files_that_moved_are_not_added_again(tmp_path):
    (old := tmp_path / "old").mkdir()
    write_day(old, 1, range(5))
    append(old)
    shutil.copytree(old, new := tmp_path / "new")
    shutil.rmtree(old)
    write_day(new, 2, [5])
    assert column(append(new), "id") == list(range(6))
    write_day(new, 3, [6])
    assert column(append(new), "id") == list(range(7))


def test_a_day_may_leave_splits_and_optional_columns_empty(tmp_path):
    (tmp_path / "in").mkdir()
    rows = [{"id": n, "note": "hi" if n % 2 else None, "n": n} for n in range(20)]
    (tmp_path / "in" / "1.jsonl").write_text("\n".join(map(json.dumps, rows)))
    append(tmp_path, splits=SPLITS)
    (tmp_path / "in" / "2.jsonl").write_text('{"id": 20, "n": null}')
    both = append(tmp_path, splits=SPLITS)

    found = [row for split in both.splits for row in rows_of(both, split)]
    assert sorted(found, key=lambda r: r["id"]) == [*rows, {"id": 20, "note": None, "n": None}]
    assert types_of(both) == {"id": "int64", "note": "string?", "n": "int64?"}
    assert sum(s.missing.get("note", 0) for s in both._stored.manifest.splits.values()) == 11


def test_rows_in_memory_and_the_compression_of_the_old_shards(tmp_path):
    shardmill.build({"output": {"compression": "none"}}, tmp_path, data={"x": [1, 2]})
    both = shardmill.build({}, tmp_path, data={"x": [3]}, append=True)
    assert column(both, "x") == [1, 2, 3]
    assert all(path.endswith(".tfrecord") for path in both.files())


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    write_day(folder, 1, range(10))
    return folder, shard_bytes(append(folder, drop=[]))


@pytest.mark.parametrize(
    ("content", "spec", "message"),
    [
        ("id,x,word,more\n1,2,a,3\n", {}, 'new rows have "more", which .* lacks'),
        ("id,word\n1,a\n", {}, 'new rows lack "x"'),
        ("id,x,word\nabc,2,a\n", {}, '2.csv, line 2, column "id": "abc" is not an int64'),
        ("id,x,word\n1,2,a\n", {"splits": SPLITS}, "`splits`: this differs from the spec of"),
        ("id,x,word\n1,2,a\n", {"transforms": {"x": "z_score"}}, "`transforms`: this differs"),
        ("id,x,word\n1,2,a\n", {"fitted_from": "other"}, "`fitted_from`: this differs"),
        ("id,x,word\n1,2,a\n", {"expect": {"rows": {"min": 5}}}, "expect.rows"),
    ],
)
def test_a_conflict_is_an_error_and_changes_nothing(base, content, spec, message):
    folder, before = base
    (folder / "in" / "2.csv").write_text(content)
    with pytest.raises(shardmill.ShardmillError, match=message):
        append(folder, **spec)
    assert shard_bytes(shardmill.open(folder / "out")) == before
    assert len(os.listdir(folder / "out")) == 2


def test_a_changed_old_file_is_an_error(tmp_path):
    write_day(tmp_path, 1, [1, 3])
    append(tmp_path)
    write_day(tmp_path, 1, [1, 5])
    with pytest.raises(shardmill.ShardmillError, match=r"1.csv has changed.*\n.*--rebuild true"):
        append(tmp_path)


@pytest.mark.parametrize("name", ["spec.yaml", "inputs.json", "source_types.json"])
@pytest.mark.parametrize("content", ["", "{", None])
def test_a_damaged_record_of_the_earlier_build_is_named(base, tmp_path, name, content):
    out = shutil.copytree(base[0] / "out", tmp_path / "out")
    path = Path(shardmill.open(out).directory, name)
    path.unlink() if content is None else path.write_text(content)
    write_day(tmp_path, 2, [10])
    with pytest.raises(
        shardmill.ShardmillError, match=f"{name} (can't be read|doesn't match).*\n.*--force"
    ):
        append(tmp_path)


def test_what_cannot_be_appended_to_is_refused(tmp_path):
    write_day(tmp_path, 1, [1])
    shardmill.save({"id": [0]}, tmp_path / "out")
    with pytest.raises(shardmill.ShardmillError, match="no telling which files it holds"):
        append(tmp_path)
    with pytest.raises(shardmill.ShardmillError, match="--force builds everything again"):
        shardmill.build({}, tmp_path / "out", data={"id": [1]}, append=True, force=True)


@pytest.mark.slow
def test_of_two_appends_at_once_one_fails_and_gc_harms_neither(tmp_path, monkeypatch):
    write_day(tmp_path, 1, [1])
    append(tmp_path)
    collected, outcomes, publish = [], {}, publishing.publish
    both = threading.Barrier(2, lambda: collected.append(collecting.collect(tmp_path / "out", 0)))
    monkeypatch.setattr(publishing, "publish", lambda *a: (both.wait(120), publish(*a))[1])

    def add(day):
        try:
            path = write_day(tmp_path, day, [day])
            outcomes[day] = shardmill.build(path, tmp_path / "out", append=True)
        except shardmill.ShardmillError as error:
            outcomes[day] = str(error)

    threads = [threading.Thread(target=add, args=(day,)) for day in (2, 3)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    monkeypatch.undo()

    (winner,) = (day for day, outcome in outcomes.items() if not isinstance(outcome, str))
    assert "was written to while this ran" in outcomes[5 - winner]
    assert (collected[0].files, collected[0].spared) == (0, 2)
    assert collecting.collect(tmp_path / "out", 0).files
    assert column(append(tmp_path), "id") == [1, winner, 5 - winner]


@pytest.mark.slow
def test_gc_takes_appended_shards_only_once_a_rebuild_has_replaced_them(tmp_path):
    for day in (1, 2, 3):
        write_day(tmp_path, day, [day])
        appended = append(tmp_path)
        collecting.collect(tmp_path / "out", 0)
        assert verifying.verify(appended._stored)[1] == []
    rebuilt = shardmill.build(tmp_path / "in", tmp_path / "out")
    collecting.collect(tmp_path / "out", 0)
    assert sorted(os.listdir(tmp_path / "out")) == [rebuilt._stored.manifest.build, "manifest.json"]


def test_a_label_keeps_its_type_through_a_day_that_has_none(tmp_path):
    spec = {"source": {"path": {s: str(tmp_path / s) for s in ("train", "test")}}, "label": "y"}
    for files in (
        {"train/1.csv": "a,y\n1,007\n", "test/1.csv": "a\n2\n"},
        {"test/2.csv": "a\n3\n"},
        {"train/2.csv": "a,y\n4,8\n"},
    ):
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(content)
        grown = append(tmp_path, **spec)
        if "test/2.csv" in files:
            sides = comparing.read_sides(None, grown._stored, appended=True)
            assert comparing.compare(*sides, DriftLimits())["problems"] == []
    assert rows_of(grown, "train") == [{"a": 1, "y": "007"}, {"a": 4, "y": "8"}]
    assert column(grown, "a", "test") == [2, 3]


@pytest.mark.slow
def test_a_source_dataset_that_has_grown_is_not_added_whole(tmp_path):
    shardmill.save({"id": [1]}, tmp_path / "in")
    append(tmp_path)
    shardmill.save({"id": [2]}, tmp_path / "in", split="test")
    with pytest.raises(shardmill.ShardmillError, match="old rows would be added again"):
        append(tmp_path)


def test_a_link_leads_to_old_files_but_another_partition_is_new(tmp_path):
    (day := tmp_path / "in" / "day=1").mkdir(parents=True)
    (day / "part.csv").write_text("id\n7\n")
    append(tmp_path)
    (tmp_path / "link").symlink_to(tmp_path / "in")
    assert append(tmp_path, source=str(tmp_path / "link")).splits == {"train": 1}
    day.rename(day.with_name("day=2"))
    assert column(append(tmp_path), "day") == [1, 2]


def test_a_day_that_adds_no_rows(tmp_path):
    spec = {"filter": "id < 5", "expect": {"drift": True}}
    write_day(tmp_path, 1, [1])
    append(tmp_path, **spec)
    write_day(tmp_path, 2, [7])
    grown = append(tmp_path, **spec)
    ledger = grown._stored.manifest.ledger
    assert (grown.splits, ledger.filtered, ledger.written) == ({"train": 1}, 1, 0)
    with pytest.raises(shardmill.ShardmillError, match="added no rows"):
        comparing.read_sides(None, grown._stored, appended=True)


def test_a_new_split_must_differ_in_more_than_letter_case(tmp_path):
    write_day(tmp_path, 1, [1])
    append(tmp_path, splits={"by": "word"})
    write_day(tmp_path, 2, [1], word="A")
    with pytest.raises(shardmill.ShardmillError, match='"A1" differs only in letter case'):
        append(tmp_path)


def test_a_build_that_is_replaced_the_moment_it_is_published_stays(tmp_path, monkeypatch):
    publish = publishing.publish

    def overtaken(*args):
        stored = publish(*args)
        monkeypatch.undo()
        shardmill.save({"id": [2]}, tmp_path, split="test")
        return stored

    monkeypatch.setattr(publishing, "publish", overtaken)
    assert column(shardmill.save({"id": [1]}, tmp_path), "id") == [1]
    assert verifying.verify(shardmill.open(tmp_path)._stored)[1] == []


def test_a_file_with_only_a_header_changes_nothing(tmp_path):
    write_day(tmp_path, 1, [1])
    first = append(tmp_path)
    write_day(tmp_path, 2, [])
    assert append(tmp_path).directory == first.directory
    write_day(tmp_path, 3, [3])
    assert column(append(tmp_path), "id") == [1, 3]


def test_one_new_document_is_read_as_the_old_ones_were(tmp_path):
    def add(*names):
        for name in names:
            (path := tmp_path / "in" / f"{name}.txt").parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"about {name}")
        source = {"path": [str(tmp_path / "in" / n) for n in ("cat", "dog")], "format": "documents"}
        with pytest.warns(shardmill.ShardmillWarning, match="one document a file"):
            guessed = append(tmp_path)
        return guessed, shardmill.build({"source": source}, tmp_path / "listed", append=True)

    add("cat/1", "cat/2", "dog/1")
    for dataset in add("cat/3"):
        assert column(dataset, "label") == ["cat", "cat", "dog", "cat"]


def test_an_expectation_may_name_a_split_that_gets_no_new_rows(tmp_path):
    spec = {"splits": {"by": "word"}, "expect": {"splits": {"a1": {"max": 5}}}}
    write_day(tmp_path, 1, [0, 1])
    append(tmp_path, **spec)
    write_day(tmp_path, 2, [3])
    assert append(tmp_path, **spec).splits == {"a0": 2, "a1": 1}
