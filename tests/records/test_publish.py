"""A build is published whole or not at all, whatever `gc`, a store or another host does."""

import fcntl
import os
import stat
import threading

import apache_beam as beam
import pytest

import shardmill
from shardmill.beam_pipelines import WriteDataset
from shardmill.records.files import storage
from shardmill.records.files.local import LocalStore
from shardmill.records.files.objects import ObjectStore
from shardmill.records.files.store import StoreError
from shardmill.records.versions import gc, publish
from tests.building import column
from tests.pipelines import pipeline
from tests.verifying import problems_of


def write_two(output):
    with pipeline() as graph:
        _ = graph | beam.Create([{"n": 2}]) | WriteDataset(output)


def collect_after(monkeypatch, owner, name, output):
    function = getattr(owner, name)

    def then_collect(*args):
        result = function(*args)
        gc.collect(output, 0)
        return result

    monkeypatch.setattr(owner, name, then_collect)


def check_holds(output, numbers):
    dataset = shardmill.open(output)
    assert (column(dataset, "n"), problems_of(dataset)) == (numbers, [])


def check_gc_before_the_swap_fails_the_write(output, monkeypatch):
    shardmill.save({"n": [1]}, output)
    collect_after(monkeypatch, publish, "_flush_and_list_files", output)
    with pytest.raises(Exception, match="`gc` took .* for a dead build"):
        write_two(output)
    check_holds(output, [1])


def test_a_build_that_gc_removed_after_its_check_is_not_published(tmp_path, monkeypatch):
    check_gc_before_the_swap_fails_the_write(str(tmp_path), monkeypatch)


@pytest.mark.stores
def test_nor_is_it_in_a_store(url, monkeypatch):
    check_gc_before_the_swap_fails_the_write(url, monkeypatch)


@pytest.mark.stores
def test_gc_spares_a_build_whose_swap_is_under_way(url, monkeypatch):
    shardmill.save({"n": [1]}, url)
    swap = ObjectStore.swap
    monkeypatch.setattr(ObjectStore, "swap", lambda *args: gc.collect(url, 0) and swap(*args))
    write_two(url)
    check_holds(url, [2])


@pytest.mark.stores
@pytest.mark.parametrize("is_overtaken", [False, True])
def test_a_swap_that_a_store_carries_out_late_finds_its_build_or_fails(
    url, monkeypatch, is_overtaken
):
    shardmill.save({"n": [1]}, url)
    late = []

    def time_out(*args):
        late.extend(args)
        raise StoreError("It timed out.")

    with monkeypatch.context() as patch:
        patch.setattr(ObjectStore, "swap", time_out)
        with pytest.raises(shardmill.ShardmillError, match="may have been published"):
            shardmill.save({"n": [2]}, url)
    if is_overtaken:
        shardmill.save({"n": [3]}, url)
    gc.collect(url, 0)
    assert ObjectStore.swap(*late) is not is_overtaken
    check_holds(url, [3 if is_overtaken else 2])
    gc.collect(url, 0)
    assert len({name.split("/")[0] for name in storage.files_under(url)} - {"manifest.json"}) == 1


def test_every_lock_is_one_that_nfs_passes_to_its_server(tmp_path, monkeypatch):
    flock, locks = fcntl.flock, []

    def as_on_nfs(descriptor, how):
        is_writable = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE != os.O_RDONLY
        is_file = stat.S_ISREG(os.fstat(descriptor).st_mode)
        locks.append(is_file and (is_writable or bool(how & fcntl.LOCK_SH)))
        flock(descriptor, how)

    monkeypatch.setattr(fcntl, "flock", as_on_nfs)
    with publish.drafting(str(tmp_path)):
        shardmill.save({"n": [1]}, tmp_path)
        assert gc.collect(str(tmp_path), 0).spared == 1
    assert set(locks) == {True}
    assert not list(tmp_path.rglob("_*"))


def test_a_lock_has_one_holder_though_each_removes_its_file(tmp_path):
    (count := tmp_path / "count").write_text("0")

    def add():
        for _ in range(50):
            with LocalStore().locked(str(tmp_path)):
                count.write_text(str(int(count.read_text()) + 1))

    threads = [threading.Thread(target=add) for _ in range(4)]
    for method in (threading.Thread.start, threading.Thread.join):
        list(map(method, threads))
    assert count.read_text() == "200"


def test_a_build_that_is_overtaken_and_retired_as_it_ends_leaves_its_shards(tmp_path, monkeypatch):
    clean_up = publish._clean_up

    def late(*args):
        monkeypatch.setattr(publish, "_clean_up", clean_up)
        shardmill.build(None, tmp_path, data={"n": [2]}, append=True)
        gc.collect(str(tmp_path), 0)
        clean_up(*args)

    monkeypatch.setattr(publish, "_clean_up", late)
    shardmill.build(None, tmp_path, data={"n": [1]})
    check_holds(tmp_path, [1, 2])


@pytest.mark.stores
def test_an_append_is_refused_by_a_store_that_ignores_conditions(url, monkeypatch):
    shardmill.build(None, url, data={"n": [1]})
    before, put = storage.files_under(url), ObjectStore._put
    monkeypatch.setattr(ObjectStore, "_put", lambda store, path, file, *_: put(store, path, file))
    with pytest.raises(shardmill.ShardmillError, match="ignores `If-Match`"):
        shardmill.build(None, url, data={"n": [2]}, append=True)
    assert storage.files_under(url) == before
