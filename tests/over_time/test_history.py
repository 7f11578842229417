"""The log, tags, rollbacks, and what `gc` keeps for them."""

import json
import os
import shutil
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shardmill
from shardmill.beam_pipelines import build as building
from shardmill.records.files.local import LocalStore
from shardmill.records.manifest import Stored
from shardmill.records.versions import gc as collecting
from shardmill.records.versions import history, pages, publish, tags
from shardmill.records.versions import verify as verifying
from tests.building import column, manifest_of, rows_of
from tests.over_time.days import ids_of, run

FORMAT_1 = Path(__file__).parents[1] / "records" / "format_1"


def log(days):
    return json.loads(run("log", days.out, "--json"))


def id_of(dataset):
    return os.path.basename(dataset.directory)


@pytest.fixture(params=[{"partition": "day"}, {}], ids=["partitioned", "plain"])
def builds(days, request):
    days.spec, found = request.param, []
    for number in (1, 2, 3):
        days.write(number, [number])
        found.append(days.append())
    return found


def test_the_log_lists_published_builds_newest_first(days, builds):
    run("tag", days.out, "first", "--build", id_of(builds[0]))
    killed = shutil.copytree(builds[2].directory, days.out / "20990101T000000Z-00000000")
    (killed / "build.json").write_text(
        (killed / "build.json").read_text().replace(id_of(builds[2]), killed.name)
    )
    assert [(e["build"], e["action"], e["splits"], e["tags"]) for e in log(days)] == [
        (id_of(builds[2]), "append", {"train": 3}, []),
        (id_of(builds[1]), "append", {"train": 2}, []),
        (id_of(builds[0]), "build", {"train": 1}, ["first"]),
    ]
    assert log(days)[0]["created"] == manifest_of(builds[2])["created"]
    assert ids_of(days.open(id_of(builds[1]))) == [1, 2]
    with pytest.raises(shardmill.ShardmillError, match="is not in the log"):
        run("rollback", days.out, "--to", killed.name)


def test_gc_keeps_a_tagged_build_whole_until_the_tag_goes(days, builds):
    run("tag", days.out, "model", "--build", id_of(builds[0]))
    assert "no longer" in run("tag", days.out, "model", "--build", id_of(builds[1]))
    shardmill.build({}, days.out, data={"id": [9]}, force=True)
    days.collect()
    assert [entry["tags"] for entry in log(days)] == [[], ["model"]]
    assert ids_of(kept := days.open("model")) == [1, 2]
    assert verifying.verify(kept._stored)[1] == []
    for version, message in (
        ("modle", 'Did you mean "model"'),
        (id_of(builds[0]), "may have removed"),
    ):
        with pytest.raises(shardmill.ShardmillError, match=message):
            days.open(version)
    with pytest.raises(shardmill.ShardmillError, match="`gc` has removed the build before"):
        run("rollback", days.out)
    run("tag", days.out, "model", "--remove")
    days.collect()
    assert not Path(kept.files()[0]).exists()


def test_a_rollback_is_a_new_build_that_survives_gc_and_takes_appends(days, builds):
    run("rollback", days.out)
    assert [(e["action"], e["splits"]["train"]) for e in log(days)[:2]] == [
        ("rollback", 2),
        ("append", 3),
    ]
    days.collect()
    assert days.open().files() == builds[1].files()
    assert days.open().statistics().datasets[0].num_examples == 2
    days.write(3, [4])
    assert ids_of(days.append()) == [1, 2, 4]


@pytest.mark.parametrize(
    ("args", "message"),
    [(["tag", "../x"], "can't be a tag"), (["tag", "x", "--remove"], "has no tag"),
     (["rollback"], "there was no build before"), (["rollback", "--to", "x"], "has no tag")],
)  # fmt: skip
def test_mistakes_are_refused(tmp_path, args, message):
    shutil.copytree(FORMAT_1 / "transformed", out := tmp_path / "out")
    (out / "manifest.json").write_text(
        json.dumps(json.loads((out / "manifest.json").read_text()) | {"previous": None})
    )
    with pytest.raises(shardmill.ShardmillError, match=message):
        run(args[0], out, *args[1:])


def test_a_dataset_of_format_1_takes_appends_deletions_and_rollbacks(tmp_path):
    shutil.copytree(FORMAT_1 / "transformed", out := tmp_path / "out")
    before = rows_of(shardmill.open(out))
    run("tag", out, "released")
    shardmill.build(
        {},
        out,
        data={"x": [2.0], "word": ["a"], "y": [shardmill.open(out).vocabulary("y")[0]]},
        append=True,
    )
    assert column(shardmill.open(out), "word") == [0, 1, 0, 2, 1]
    run("delete", out, "--where", "word == 'a'")
    assert column(shardmill.open(out), "word") == [0, 0, 2]
    assert "undoes a `delete`" in run("rollback", out, "--to", "released")
    run("tag", out, "released", "--remove")
    collecting.collect(out, 0)
    assert rows_of(last := shardmill.open(out)) == before
    assert last.transform({"word": ["c"], "x": [0.0]})["word"].numpy().tolist() == [2]
    assert (verifying.verify(last._stored)[1], manifest_of(last)["format_version"]) == ([], 3)


def test_an_append_that_is_overtaken_while_gc_runs_says_to_run_it_again(days, builds, monkeypatch):
    start = building.start_build

    def overtaken(*args):
        monkeypatch.undo()
        run("rollback", days.out)
        days.collect()
        return start(*args)

    monkeypatch.setattr(building, "start_build", overtaken)
    days.write(4, [4])
    with pytest.raises(shardmill.ShardmillError, match="Nothing was published; run it again"):
        days.append()


@pytest.mark.parametrize("act", ["tag", "rollback"])
@pytest.mark.parametrize("moment", ["before", "after"])
def test_without_locks_gc_never_takes_a_build_that_is_being_revived(
    days, builds, monkeypatch, act, moment
):
    """It happens just before or after `gc` retires the build, as it may in an object store."""
    shardmill.build({}, days.out, data={"id": [9]}, force=True)
    target, remove, errors = (
        history.published_build(days.out, id_of(builds[1])),
        LocalStore.remove,
        [],
    )
    monkeypatch.setattr(LocalStore, "locked", lambda *_: open(os.devnull))  # noqa: SIM115
    monkeypatch.setattr(history, "published_build", lambda *_: target)

    def revive():
        try:
            tags.write(target, "x") if act == "tag" else history.roll_back(days.out, "x")
        except shardmill.ShardmillError as error:
            errors.append(str(error))

    def removing(store, paths):
        monkeypatch.setattr(LocalStore, "remove", remove)
        steps = [revive, lambda: remove(store, paths)]
        for step in steps if moment == "before" else reversed(steps):
            step()

    monkeypatch.setattr(LocalStore, "remove", removing)
    days.collect()
    if moment == "after":
        assert "`gc` has removed it" in errors[0]
        assert (ids_of(days.open()), tags.read_all(str(days.out))) == ([9], {})
    else:
        assert ids_of(revived := days.open("x" if act == "tag" else None)) == [1, 2]
        assert verifying.verify(revived._stored)[1] == []


@settings(max_examples=30)
@given(
    st.lists(st.tuples(st.integers(0, 90), st.sets(st.integers(0, 200), max_size=3)), max_size=8)
)
def test_pages_hold_exactly_their_values_and_a_change_writes_few(tmp_path_factory, changes):
    root, values, old, count = str(tmp_path_factory.mktemp("pages")), set(), [], 0
    manifest = shardmill.open(FORMAT_1 / "transformed")._stored.manifest
    for added, removed in changes:
        values, count = (values | set(range(count, count + added))) - removed, count + added
        draft = publish.new_draft(root)
        links = pages.write_pages(values, old, lambda n, data, to=draft: to.write(str(n), data))
        old = pages.read_pages(Stored.under(root, manifest), links)
        assert sorted(pages.values_in(old)) == sorted(values)
        written = [file for file in pages.files_of(old) if file.path.startswith(draft.build)]
        assert len(written) <= 3 + added // 7 + 3 * len(removed)
        assert len(links) <= 22


def test_a_build_whose_tag_is_removed_goes_though_appends_go_on(days, builds):
    (shard,) = builds[0].files()
    run("tag", days.out, "a", "--build", id_of(builds[0]))
    run("delete", days.out, "--where", "id == 1")
    days.write(4, [4])
    days.append()
    days.collect()
    assert "undoes a `delete`" in run("rollback", days.out, "--to", "a")
    run("rollback", days.out)
    run("tag", days.out, "a", "--remove")
    for path in days.out.rglob("*"):
        os.utime(path, (0, path.stat().st_mtime - 86_400))
    days.write(5, [5])
    days.append()
    collecting.collect(days.out, 3600)
    assert not Path(shard).exists()


def test_gc_gives_a_tagged_build_its_manifest_back(days, builds):
    run("tag", days.out, "a", "--build", id_of(builds[0]))
    os.remove(f"{builds[0].directory}/build.json")
    days.collect()
    run("rollback", days.out, "--to", "a")
    assert ids_of(days.open()) == [1]
