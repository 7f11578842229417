"""The command's workers are processes once the input is large enough."""

import json
import os
import resource
import signal
import sys
import time
from pathlib import Path

import psutil
import pytest
from PIL import Image

import shardmill
from shardmill.beam_pipelines import build as graph
from shardmill.building.inputs import request
from tests import forked
from tests.building import shard_bytes

TEXT = "id,x,word\n" + "".join(f"{n},{n * 0.37:.2f},w{n * n % 13}\n" for n in range(400))
SPLITS = {"splits": {"ratios": {"train": 0.7, "test": 0.3}}, "output": {"shards": 3}}
SCALE = """
import tensorflow_transform as tft

def scale(inputs):
    return {"x": tft.scale_to_0_1(inputs["x"]), "word": tft.hash_strings(inputs["word"], 5)}
"""
MISCHIEF = """
import os, signal, time

def keep(row):
    with open("{folder}/workers", "a") as file:
        print(os.getpid(), file=file)
    {action}
    time.sleep(200)
"""


def as_if_large():
    graph.FORK_BYTES, request.PIECE_BYTES = 0, 1000


def with_children_ignored_and_no_output():
    as_if_large()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    os.close(1)
    sys.stdout = None


def with_few_descriptors():
    as_if_large()
    resource.setrlimit(resource.RLIMIT_NOFILE, (60, 60))


def build(folder, name, workers, text=TEXT, prepare=as_if_large, **spec):
    (folder / "data.csv").write_text(text)
    (folder / "spec.yaml").write_text(json.dumps({"source": "data.csv", **spec}))
    arguments = ("build", folder / "spec.yaml", "-o", folder / name, "--workers", workers)
    return forked.run(*arguments, prepare=prepare)


def build_with_mischief(folder, action):
    (folder / "mischief.py").write_text(MISCHIEF.format(folder=folder, action=action))
    ended = build(folder, "out", 2, filter="mischief.py:keep")
    return ended, [int(line) for line in (folder / "workers").read_text().split()]


def is_running(process):
    try:
        return psutil.Process(process).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize(
    "spec",
    [
        pytest.param(
            {"transforms": {"x": [{"impute": "median"}, "z_score"], "word": "vocabulary"}},
            marks=pytest.mark.slow,
        ),
        {"deduplicate": ["word", "x"], "filter": "id > 7"},
        pytest.param({"preprocessing_fn": "scale.py:scale"}, marks=pytest.mark.slow),
        pytest.param(
            {
                "features": {"word": {"file": "image"}},
                "transforms": {"word": {"decode_image": {"size": [4, 4]}}},
            },
            marks=pytest.mark.slow,
        ),
    ],
)
@pytest.mark.slow
def test_processes_write_the_bytes_and_statistics_that_one_thread_does(tmp_path, spec):
    (tmp_path / "scale.py").write_text(SCALE)
    for number in range(13):
        Image.new("RGB", (9, 6), (number, 0, 255)).save(tmp_path / f"w{number}", "PNG")
    for name, workers in (("three", 3), ("one", 1)):
        ended = build(tmp_path, name, workers, **SPLITS, **spec)
        assert ended.status == 0, ended.err
        assert "Reading: 400 rows" in ended.err
    three, one = (shardmill.open(tmp_path / name) for name in ("three", "one"))
    assert shard_bytes(three) == shard_bytes(one)
    assert three.statistics("train") == one.statistics("train")
    assert not list(Path(three.directory).glob("_*"))


def test_a_bad_row_in_a_process_gets_the_usual_message(tmp_path):
    ended = build(tmp_path, "out", 2, TEXT + "400,oops,w\n", features={"x": "float32"})
    assert ended.status == 1
    assert 'line 402, column "x": "oops" is not a float32' in ended.err
    assert "Traceback" not in ended.err
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_a_scheduler_may_ignore_children_and_close_the_output(tmp_path):
    ended = build(tmp_path, "out", 2, prepare=with_children_ignored_and_no_output)
    assert ended.status == 0, ended.err
    assert shardmill.open(tmp_path / "out").splits == {"train": 400}


def test_more_workers_than_the_system_allows_is_said_so(tmp_path):
    ended = build(tmp_path, "out", 70, prepare=with_few_descriptors)
    assert ended.status == 1
    assert "70 worker processes can't be started" in ended.err
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_a_filter_that_exits_rejects_its_row(tmp_path):
    action = 'if row["id"] != 250: return True\n    raise SystemExit("bad row")'
    ended, _ = build_with_mischief(tmp_path, action)
    assert ended.status == 1
    assert "line 252" in ended.err and "raised SystemExit: bad row" in ended.err
    assert "Traceback" not in ended.err


@pytest.mark.slow
def test_a_worker_that_dies_fails_the_build_and_says_so(tmp_path):
    ended, workers = build_with_mischief(tmp_path, "os.kill(os.getpid(), signal.SIGKILL)")
    assert ended.status == 1
    assert "A worker process ended with signal 9" in ended.err
    assert "Traceback" not in ended.err
    assert not any(map(is_running, workers))
    assert not (tmp_path / "out").exists()


def test_ctrl_c_stops_busy_workers_and_leaves_nothing_behind(tmp_path):
    once = f'open("{tmp_path}/workers").readline() == f"{{os.getpid()}}\\n"'
    action = f"{once} and os.kill(os.getppid(), signal.SIGINT)"
    ended, workers = build_with_mischief(tmp_path, action)
    assert (ended.status, ended.err.splitlines()[-1]) == (1, "Stopped.")
    assert not any(map(is_running, workers))
    assert not (tmp_path / "out").exists()


def test_busy_workers_end_when_the_driver_is_killed(tmp_path):
    once = f'open("{tmp_path}/workers").readline() == f"{{os.getpid()}}\\n"'
    action = f"{once} and os.kill(os.getppid(), signal.SIGKILL)"
    ended, workers = build_with_mischief(tmp_path, action)
    assert ended.status == -signal.SIGKILL
    for _ in range(600):
        time.sleep(0.05 * any(map(is_running, workers)))
    assert not any(map(is_running, workers))


def test_inside_a_program_the_workers_stay_threads(tmp_path, monkeypatch):
    monkeypatch.setattr(graph, "FORK_BYTES", 0)
    monkeypatch.setattr(os, "fork", lambda: pytest.fail("the caller's program was forked"))
    (tmp_path / "data.csv").write_text(TEXT)
    assert shardmill.build(tmp_path / "data.csv", tmp_path / "out", workers=2).splits == {
        "train": 400
    }
