"""Whatever happens to a build, readers see the previous whole dataset or the new one."""

import copy
import os
import random
import shutil
import signal
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest

import shardmill
from shardmill.beam_pipelines.runtime import tasks
from shardmill.records.versions import gc as collecting
from shardmill.records.versions import verify as verifying
from tests import forked
from tests.building import column, shard_bytes

SPEC = """
source: {path: "*.csv"}
features: {n: int64}
splits: {ratios: {train: 0.7, test: 0.3}}
output: {shards: SHARDS}
rejects: {max_rows: 3}
"""


def write_source(folder):
    words = random.Random(0)
    for part in range(3):
        rows = [f"{n},w{words.getrandbits(64):x}\n" for n in range(500 * part, 500 * part + 500)]
        (folder / f"{part}.csv").write_text("".join(["n,word\n", *rows, "bad,row\n"]))
    for name, shards in (("old", 4), ("new", 2)):
        (folder / f"{name}.yaml").write_text(SPEC.replace("SHARDS", str(shards)))


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    """A dataset of 4 shards a split, and what happens when one of 2 replaces it."""
    folder = tmp_path_factory.mktemp("unbroken")
    write_source(folder)
    old = shardmill.build(folder / "old.yaml", folder / "old")
    out = shutil.copytree(folder / "old", folder / "new")
    ended = forked.run("build", folder / "new.yaml", "-o", out, "--workers", 2, watch=out)
    assert ended.status == 0, ended.err
    commit = next(at for at, e in enumerate(ended.events) if e[-1] == f"{out}/manifest.json")
    return SimpleNamespace(
        folder=folder,
        spec=folder / "new.yaml",
        old=shard_bytes(old),
        new=shard_bytes(shardmill.open(out)),
        events=ended.events,
        commit=commit,
    )


@pytest.fixture
def out(unbroken, tmp_path):
    return shutil.copytree(unbroken.folder / "old", tmp_path / "out")


def rebuild(unbroken, out, **options):
    return forked.Started("build", unbroken.spec, "-o", out, "--workers", 2, watch=out, **options)


def verified(out):
    dataset = shardmill.open(out)
    assert verifying.verify(dataset._stored)[1] == []
    assert sorted(column(dataset, "n", "train+test")) == list(range(1500))
    return shard_bytes(dataset)


def files_in(folder):
    return {str(path.relative_to(folder)) for path in Path(folder).rglob("*") if path.is_file()}


def point(unbroken, number, of):
    """A seeded event from the `number`-th of equal stretches before the commit."""
    low, high = (n * unbroken.commit // of for n in (number, number + 1))
    return random.Random(number).randrange(low, max(high, low + 1))


def points(count):
    """Every fifth is tried by default, and the others with the slow tests."""
    return [pytest.param(n, marks=pytest.mark.slow if n % 5 else ()) for n in range(count)]


@pytest.mark.parametrize("number", [*points(20), "commit", "after"])
@pytest.mark.slow
def test_a_killed_build_leaves_a_whole_dataset_and_a_rerun_gives_the_same_bytes(
    unbroken, out, number
):
    ends = {"commit": unbroken.commit, "after": unbroken.commit + 1}
    at = ends.get(number) or point(unbroken, number, 20)
    ended = rebuild(unbroken, out, fault=partial(forked.send, signal.SIGKILL, at)).wait()
    assert ended.status == -signal.SIGKILL
    assert verified(out) == (unbroken.new if number == "after" else unbroken.old)
    dataset = shardmill.build(unbroken.spec, out)
    assert verified(out) == unbroken.new
    collecting.collect(str(out), 0)
    assert sorted(os.listdir(out)) == [os.path.basename(dataset.directory), "manifest.json"]
    assert not list(out.glob("*/_*"))
    assert verified(out) == unbroken.new


def test_a_first_build_that_is_killed_leaves_no_dataset(unbroken, tmp_path):
    out = tmp_path / "out"
    rebuild(unbroken, out, fault=partial(forked.send, signal.SIGKILL, unbroken.commit - 2)).wait()
    assert any(name.endswith(".tfrecord.gz") for name in files_in(out))
    with pytest.raises(shardmill.ShardmillError, match="not a Shardmill dataset"):
        shardmill.open(out)
    shardmill.build(unbroken.spec, out)
    assert verified(out) == unbroken.new


@pytest.mark.parametrize("number", points(6))
def test_ctrl_c_and_sigterm_stop_the_build_and_leave_nothing_behind(unbroken, out, number):
    before = sorted(os.listdir(out))
    sent = (signal.SIGINT, signal.SIGTERM)[number % 2]
    ended = rebuild(
        unbroken, out, fault=partial(forked.send, sent, point(unbroken, number, 6))
    ).wait()
    assert (ended.status, ended.err.splitlines()[-1]) == (1, "Stopped.")
    assert "Traceback" not in ended.err
    assert sorted(os.listdir(out)) == before
    assert verified(out) == unbroken.old


def assert_failed_cleanly(ended, unbroken, out, reason):
    assert ended.status == 1
    assert reason in ended.err
    assert "Nothing was published" in ended.err
    assert "Traceback" not in ended.err
    assert "[while running" not in ended.err
    assert sorted(os.listdir(out)) == sorted(os.listdir(unbroken.folder / "old"))
    assert verified(out) == unbroken.old


@pytest.mark.parametrize("number", points(6))
def test_a_full_disk_fails_the_build_and_frees_its_space(unbroken, out, number):
    ended = rebuild(
        unbroken, out, fault=partial(forked.fill_disk, point(unbroken, number, 6))
    ).wait()
    assert_failed_cleanly(ended, unbroken, out, "No space left on device")


def test_a_write_that_stops_halfway_fails_the_build(unbroken, out):
    ended = forked.run("build", unbroken.spec, "-o", out, file_size=8000)
    assert_failed_cleanly(ended, unbroken, out, "File too large")


def test_a_failure_after_the_commit_does_not_claim_that_nothing_was_published(unbroken, out):
    ended = rebuild(unbroken, out, fault=partial(forked.fill_disk, unbroken.commit + 1)).wait()
    assert verified(out) == unbroken.new
    assert ended.status == 1
    assert "Nothing was published" not in ended.err


@pytest.mark.parametrize(
    "target", ["train-00001-of-00002.tfrecord.gz", "00002.index", "build.json", "manifest.json"]
)
@pytest.mark.slow
def test_a_failed_rename_fails_the_build(unbroken, out, target):
    ended = rebuild(unbroken, out, fault=partial(forked.fail_rename, target)).wait()
    assert_failed_cleanly(ended, unbroken, out, "Input/output error")


def test_work_that_fails_after_writing_and_is_retried_gives_each_row_once(
    unbroken, out, monkeypatch
):
    call, attempts = tasks._call, []

    def retried(task, element, *args):
        copies = [copy.deepcopy(element) for _ in range(2)]  # A runner decodes it anew each time.
        next(call(task, copies[0], *args), None)  # Lost part of the way through,
        attempts.append(list(call(task, copies[1], *args)))  # then with its results.
        yield from call(task, element, *args)

    monkeypatch.setattr(tasks, "_call", retried)
    dataset = shardmill.build(unbroken.spec, out)
    assert len(attempts) > 10
    assert verified(out) == unbroken.new
    assert len(Path(dataset.directory, "rejects.jsonl").read_text().splitlines()) == 3
    assert files_in(dataset.directory) == files_in(
        shardmill.open(unbroken.folder / "new").directory
    )


def test_everything_is_on_the_disk_before_the_manifest_that_names_it(unbroken):
    out = unbroken.folder / "new"
    build = Path(shardmill.open(out).directory)
    made, flushed, listed = set(), set(), set()
    for what, path, *target in unbroken.events[: unbroken.commit + 1]:
        if what == "flush":
            flushed.add(path)
            listed |= {name for name in made if os.path.dirname(name) == path}
        elif what == "create":
            flushed.discard(path)
        elif what == "rename" and path in flushed:
            flushed.add(target[0])
        made.add((target or [path])[0])
    paths = {str(path) for path in [build, *build.rglob("*")]}
    assert {*paths, f"{out}/manifest.json"} <= flushed
    assert paths <= listed
    assert ("flush", str(out)) in unbroken.events[unbroken.commit + 1 :]


def paused(unbroken, out, spec):
    reached, resume = forked.gate(), forked.gate()
    fault = partial(forked.pause, "train-00000-of-00002.tfrecord.gz", reached, resume)
    started = forked.Started("build", spec, "-o", out, watch=out, fault=fault)
    assert reached.wait(300)
    return started, resume


def test_of_two_builds_into_one_folder_the_last_to_finish_stays_and_gc_spares_it(unbroken, out):
    slow, resume = paused(unbroken, out, unbroken.spec)
    quick = shardmill.build(unbroken.folder / "old.yaml", out, force=True)
    assert collecting.collect(str(out), 0).spared == 1
    assert verified(out) == unbroken.old
    resume.set()
    assert slow.wait().status == 0
    assert verified(out) == unbroken.new
    assert verified(quick.directory) == unbroken.old


def test_builds_that_commit_at_the_same_moment_all_succeed(unbroken, out):
    specs = [unbroken.spec, unbroken.folder / "old.yaml", unbroken.spec]
    builds = [forked.Started("build", spec, "-o", out, "--force") for spec in specs]
    assert [build.wait().status for build in builds] == [0, 0, 0]
    assert verified(out) in (unbroken.old, unbroken.new)
    chain = [shardmill.open(out)._stored.manifest]
    while chain[-1].previous:
        chain.append(shardmill.open(out / chain[-1].previous)._stored.manifest)
    assert len(chain) == 4


@pytest.mark.parametrize("change", ["appended", "same size", "removed"])
def test_an_input_that_changes_during_the_build_fails_it(unbroken, out, tmp_path, change):
    write_source(tmp_path)
    build, resume = paused(unbroken, out, tmp_path / "new.yaml")
    path = tmp_path / "1.csv"
    text, stat = path.read_text(), path.stat()
    path.write_text(text + "1,a\n" if change == "appended" else text.replace("w", "v"))
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    if change == "removed":
        path.unlink()
    resume.set()
    ended = build.wait()
    assert ended.status == 1
    assert "1.csv changed during the build" in ended.err
    assert verified(out) == unbroken.old


def test_a_reader_in_mid_epoch_survives_a_rebuild_and_gc(unbroken, out):
    dataset = shardmill.open(out)
    expected = column(shardmill.open(unbroken.folder / "old"), "n")
    readers = [iter(dataset.rows()), iter(dataset.batches()), iter(dataset.load())]
    assert [int(next(reader)["n"]) for reader in readers] == expected[:1] * 3
    shardmill.build(unbroken.spec, out)
    assert collecting.collect(str(out), collecting.parse_age("24h")).files == 0
    assert [[int(row["n"]) for row in reader] for reader in readers] == [expected[1:]] * 3


@pytest.mark.slow
def test_a_rerun_builds_only_if_something_has_changed(tmp_path):
    write_source(tmp_path)
    spec, out = tmp_path / "new.yaml", tmp_path / "out"
    builds = [shardmill.build(spec, out).directory]

    def builds_again(**options):
        builds.append(shardmill.build(spec, out, **options).directory)
        return builds[-1] != builds[-2]

    ended = forked.run("build", spec, "-o", out, watch=out)
    assert (ended.status, ended.events) == (0, [])
    assert "is up to date" in ended.out
    assert builds_again(force=True)
    spec.write_text("# A comment changes nothing.\n" + spec.read_text())
    assert not builds_again()
    (tmp_path / "3.csv").write_text("n,word\n1,a\n")
    assert builds_again()
    (tmp_path / "3.csv").write_text("n,word\n2,a\n")
    assert builds_again()
    os.truncate(shardmill.open(out).files()[0], 10)
    assert builds_again()
    (tmp_path / "keep.py").write_text("def keep(row):\n    return row['n'] > 5\n")
    spec.write_text(spec.read_text() + "filter: keep.py:keep\n")
    assert builds_again()
    assert not builds_again()
    (tmp_path / "keep.py").write_text("def keep(row):\n    return row['n'] > 99\n")
    assert builds_again()
    assert sum(shardmill.open(out).splits.values()) == 1400
