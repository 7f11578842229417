"""The DAG's own plumbing, with a stand-in for Airflow. test_airflow.py has the real one."""

import runpy
import signal
import subprocess
import sys
import time
import types
from pathlib import Path
from unittest import mock

import psutil
import pytest

DAG = Path(__file__).parents[2] / "deploy" / "airflow" / "daily_append.py"
TASK = """
import runpy, signal, sys
from unittest import mock

sdk = sys.modules["airflow.sdk"] = sys.modules["airflow.sdk.exceptions"] = mock.Mock()
sdk.Variable.get.return_value = "sh wrapper.sh"
signal.signal(signal.SIGTERM, lambda *_: None)  # As Airflow's task runner does.
runpy.run_path(sys.argv[1])["shardmill"]("build", "spec.yaml", "-o", "out", "--workers", "2")
"""
MAP = """
import os, time

def wait(table):
    with open("driver.new", "w") as file:
        file.write(str(os.getppid()))
    os.rename("driver.new", "driver")
    time.sleep(300)
"""


def test_an_older_airflow_is_told_which_version_the_dag_needs(monkeypatch):
    monkeypatch.setitem(sys.modules, "airflow.sdk", types.ModuleType("airflow.sdk"))
    with pytest.raises(ImportError, match="needs Airflow 3.2 or later"):
        runpy.run_path(str(DAG))


@pytest.mark.slow
def test_a_dataset_that_cannot_be_read_is_not_taken_for_one_without_partitions(
    tmp_path, monkeypatch
):
    for name in ("airflow.sdk", "airflow.sdk.exceptions"):
        monkeypatch.setitem(sys.modules, name, mock.Mock())
    sys.modules["airflow.sdk"].Variable.get.return_value = f"{sys.executable} -m shardmill"
    has_partitions = runpy.run_path(str(DAG))["has_partitions"]
    assert has_partitions(str(tmp_path)) is False
    (tmp_path / "manifest.json").write_text("{")
    with pytest.raises(subprocess.CalledProcessError):
        has_partitions(str(tmp_path))


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_killing_the_task_cancels_its_build(tmp_path, number):
    files = {
        "wrapper.sh": f'{sys.executable} -m shardmill "$@"; exit',
        "spec.yaml": "source: a.csv\nmap: own.py:wait\n",
        "own.py": MAP,
        "a.csv": "n\n1\n",
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    with subprocess.Popen([sys.executable, "-c", TASK, DAG], cwd=tmp_path) as task:
        while not (tmp_path / "driver").exists():
            assert task.poll() is None
            time.sleep(0.1)
        driver = psutil.Process(int((tmp_path / "driver").read_text()))
        assert (tmp_path / "out").exists()
        task.send_signal(number)
    deadline = time.monotonic() + 120
    while (tmp_path / "out").exists() and time.monotonic() < deadline:
        time.sleep(0.1)
    if (tmp_path / "out").exists():
        driver.kill()
        pytest.fail("the build went on")
