"""A build inside a user's program leaves that process as it was, and works in its forks."""

import gc
import logging
import multiprocessing
import os
import subprocess
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import cloudpickle
import pytest

import shardmill
from tests import forked
from tests.building import column, shard_bytes

SPLITS = {"splits": {"ratios": {"train": 0.5, "test": 0.5}}}
TEXT = "n,word\n" + "".join(f"{n},w{n % 7}\n" for n in range(200))


@pytest.fixture
def source(tmp_path, small_pieces):
    (tmp_path / "data.csv").write_text(TEXT)
    return str(tmp_path / "data.csv")


def state_of_the_process():
    return {
        "switch interval": sys.getswitchinterval(),
        "Beam's log level": logging.getLogger("apache_beam").level,
        "handlers": list(logging.root.handlers),
        "filters": list(logging.getLogger("apache_beam.runners.common").filters),
        "collector": (gc.isenabled(), gc.get_threshold()),
        "standard error": os.fstat(2)[:3],
        "import hooks": list(sys.meta_path),
        "pickled by value": cloudpickle.list_registry_pickle_by_value(),
    }


def test_overlapping_builds_change_nothing_in_the_process_even_while_they_run(source, tmp_path):
    # The first to begin is the first to end, which defeats settings that are merely put back.
    second_began, first_ended, seen = threading.Event(), threading.Event(), []

    def rows(begun, awaited):
        begun.set()
        assert awaited.wait(120)
        seen.append(state_of_the_process())
        yield from ({"n": n} for n in range(20))

    def first():
        shardmill.build(SPLITS, tmp_path / "a", data=rows(first_began, second_began))
        first_ended.set()

    before, first_began = state_of_the_process(), threading.Event()
    with ThreadPoolExecutor() as pool:
        running = pool.submit(first)
        assert first_began.wait(120)
        shardmill.build(SPLITS, tmp_path / "b", data=rows(second_began, first_ended))
        running.result()
    assert [*seen, state_of_the_process()] == [before] * 3


def test_a_filter_function_runs_as_the_very_object_and_sees_the_process_unchanged(source, tmp_path):
    seen, before = [], state_of_the_process()
    spec = {"source": source, "filter": lambda row: not seen.append(sys.getswitchinterval())}
    shardmill.build(spec, tmp_path / "out", workers=2)
    assert seen == [before["switch interval"]] * 200
    assert state_of_the_process() == before


@pytest.mark.slow
def test_a_large_build_is_driven_by_a_child_with_the_same_result(
    source, tmp_path, monkeypatch, caplog
):
    spec = {"source": source, **SPLITS, "transforms": {"word": "vocabulary"}}
    here = shardmill.build(spec, tmp_path / "here", workers=2)
    monkeypatch.setattr("shardmill.beam_pipelines.launch.CHILD_BYTES", 0)
    monkeypatch.setattr("shardmill.beam_pipelines.build.run_build", None)
    monkeypatch.setattr("shardmill.beam_pipelines.launch.usable_cores", lambda: 2)
    with caplog.at_level(logging.INFO, "shardmill"):
        there = shardmill.build(spec, tmp_path / "there")
    assert shard_bytes(there) == shard_bytes(here)
    assert "Writing" in caplog.messages
    assert column(shardmill.save({"n": [1, 2]}, tmp_path / "saved"), "n") == [1, 2]
    # One bad row, since of several the worker that is first to find one reports it.
    (bad := tmp_path / "bad.csv").write_text(TEXT.replace("\n150,", "\nx,"))
    with pytest.raises(shardmill.ShardmillError, match=r"line 152.*is not an int64"):
        shardmill.build({"source": str(bad), "features": {"n": "int64"}}, tmp_path / "bad")
    assert not (tmp_path / "bad").exists()


def test_a_large_build_stays_in_the_program_that_has_its_filter(source, tmp_path, monkeypatch):
    monkeypatch.setattr("shardmill.beam_pipelines.launch.CHILD_BYTES", 0)
    seen = []
    shardmill.build(
        {"source": source, "filter": lambda row: not seen.append(1)}, tmp_path, workers=2
    )
    assert len(seen) == 200


def build_and_count(spec, output):
    return sum(shardmill.build(spec, output, workers=2).splits.values())


@pytest.mark.slow
@pytest.mark.parametrize(
    "more",
    [{}, {"transforms": {"n": "z_score", "word": "vocabulary"}}],
)
def test_a_process_that_has_built_can_build_again_in_a_pool_of_forks(source, tmp_path, more):
    spec = {"source": source, **SPLITS, **more}
    assert build_and_count(spec, tmp_path / "here") == 200
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(build_and_count, (spec, tmp_path / "there")).get(240) == 200
    here, there = (shardmill.open(tmp_path / name) for name in ("here", "there"))
    assert column(here, "n") == column(there, "n")


@pytest.mark.slow
def test_failed_builds_leave_nothing_in_memory(tmp_path):
    (tmp_path / "data.csv").write_text("n,text\n" + f"1,{'x' * 1000}\n" * 2000 + "bad,row\n")
    spec = {"source": str(tmp_path / "data.csv"), "features": {"n": "int64"}}

    def held_after_failing(times):
        for _ in range(times):
            with pytest.raises(shardmill.ShardmillError, match="line 2002"):
                shardmill.build(spec, tmp_path / "out", workers=2)
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        first = held_after_failing(1)
        # Each build that stayed would hold its 2 MB of source, and more.
        assert held_after_failing(2) - first < 1_000_000
    finally:
        tracemalloc.stop()


def full_standard_error():
    os.dup2(os.open("/dev/full", os.O_WRONLY), 2)


def standard_error_that_nobody_reads():
    read, write = os.pipe()
    os.dup2(write, 2)
    os.close(read)


def closed_standard_error():
    os.close(2)
    sys.stderr = sys.__stderr__ = None


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="this system has no /dev/full")
@pytest.mark.parametrize(
    "prepare", [full_standard_error, standard_error_that_nobody_reads, closed_standard_error]
)
def test_the_command_builds_without_a_standard_error(tmp_path, prepare):
    (tmp_path / "data.csv").write_text(TEXT.replace(",", ";"))
    (tmp_path / "loud.py").write_text(
        "import sys\ndef keep(row):\n    print(row, file=sys.stderr)\n    return True\n"
    )
    (tmp_path / "spec.yaml").write_text("source: data.csv\nfilter: loud.py:keep\n")
    ended = forked.run("build", tmp_path / "spec.yaml", "-o", tmp_path / "out", prepare=prepare)
    assert ended.status == 0
    assert shardmill.open(tmp_path / "out").splits == {"train": 200}


@pytest.mark.slow
@pytest.mark.parametrize("redirection", ["2>/dev/full", "2>&-"])
def test_a_function_that_prints_builds_without_a_standard_error(tmp_path, redirection):
    (tmp_path / "data.csv").write_text(TEXT)
    (tmp_path / "loud.py").write_text(
        "def preprocessing_fn(inputs):\n    print('tracing')\n    return {'n': inputs['n'] + 1}\n"
    )
    (tmp_path / "spec.yaml").write_text("source: data.csv\npreprocessing_fn: loud.py\n")
    script = f'"$0" -m shardmill build spec.yaml -o out {redirection}'
    subprocess.run(["sh", "-c", script, sys.executable], cwd=tmp_path, check=True)
    assert column(shardmill.open(tmp_path / "out"), "n") == list(range(1, 201))
