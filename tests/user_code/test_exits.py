"""A user's code that exits fails the build, wherever it runs."""

import json
import os
import sys

import pytest

import shardmill
from tests import forked

CODE = """
import ctypes, os, sys
from shardmill.extend import Step

def hook(*args):
    {call}

class Exits(Step):
    def apply(self, values, summary):
        {call}
"""
HOOKS = {
    "map": {"map": "own.py:hook"},
    "filter": {"filter": "own.py:hook"},
    "format": {"source": {"path": "a.csv", "format": "own.py:hook"}},
    "step": {"transforms": {"n": "own.py:Exits"}},
}


def write(folder, code, spec):
    (folder / "a.csv").write_text("n\n1\n")
    (folder / "own.py").write_text(code)
    (folder / "spec.yaml").write_text(json.dumps({"source": "a.csv"} | spec))
    return folder / "spec.yaml"


@pytest.mark.parametrize("hook", HOOKS)
@pytest.mark.parametrize("call", ["os._exit(0)", "sys.exit(0)"])
def test_code_that_exits_fails_a_build_in_the_callers_process(tmp_path, hook, call):
    rejects = {"rejects": {"max_rows": 9}} if "os" in call else {}
    spec, before = write(tmp_path, CODE.format(call=call), HOOKS[hook] | rejects), os._exit
    with pytest.raises(shardmill.ShardmillError, match=r"own.py, line \d+: .*os._exit|SystemExit"):
        shardmill.build(spec, tmp_path / "out", workers=1)
    assert not (tmp_path / "out").exists() and os._exit is before


def without_waitid():
    vars(os).pop("waitid", None)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "code", "message"),
    [
        ("build", CODE.format(call="os._exit(0)"), "ended with status 0|called os._exit"),
        ("preview", CODE.format(call="os._exit(0)"), "own.py, line 6: the map called os._exit"),
        ("build", "import os\nos._exit(0)\n", "own.py, line 2: the map called os._exit"),
        pytest.param(
            "build",
            CODE.format(call="ctypes.CDLL(None).exit(0)"),
            "ended with status 0",
            marks=pytest.mark.skipif(sys.platform != "linux", reason="only there workers fork"),
        ),
    ],
    ids=["map", "preview", "import", "library"],
)
def test_the_command_fails_with_one_worker(tmp_path, command, code, message):
    options = ["-o", "out", "--workers", 1] if command == "build" else []
    spec = write(tmp_path, code, HOOKS["map"])
    ended = forked.run(command, spec, *options, cwd=tmp_path, prepare=without_waitid)
    assert ended.status == 1 and any(own in ended.err for own in message.split("|")), ended.err
    assert not (tmp_path / "out").exists()
