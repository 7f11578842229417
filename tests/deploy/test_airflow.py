"""The DAG under Airflow's own scheduler, in an environment of its own."""

import contextlib
import datetime
import json
import os
import random
import signal
import sqlite3
import subprocess
import sys
import time
from pathlib import Path

import pytest

import shardmill
from tests.servers import free_ports, program

pytestmark = pytest.mark.airflow
DEPLOY = Path(__file__).parents[2] / "deploy" / "airflow"
DAG = "shardmill_daily_append"
SPEC = "source: in/day=${day}\nfilter: price > -100\npartition: day\n"
# Publishes one day, and then dies once before it can say so.
FLAKY = """#!/bin/sh
{python} -m shardmill "$@" || exit
case "$*" in *day={day}*) mkdir {folder}/died 2>/dev/null && exit 1;; esac
exit 0
"""


def days_ago(count):
    return str(datetime.datetime.now(datetime.UTC).date() - datetime.timedelta(count))


class Airflow:
    def __init__(self, folder):
        self.folder, self._python, (port,) = folder, folder / "env/bin/python", free_ports(1)
        uv = [program("uv"), "--quiet"]
        subprocess.run([*uv, "venv", "--python", sys.executable, folder / "env"], check=True)
        install = [
            *uv,
            "pip",
            "install",
            "--python",
            self._python,
            "-r",
            DEPLOY / "requirements.txt",
        ]
        subprocess.run(install, check=True, env=os.environ | {"UV_SYSTEM_CERTS": "1"})
        settings = {
            "PYTHONDONTWRITEBYTECODE": "",
            "PYTHONPYCACHEPREFIX": folder / "bytecode",
            "AIRFLOW_HOME": folder / "home",
            "AIRFLOW__CORE__DAGS_FOLDER": DEPLOY,
            "AIRFLOW__CORE__LOAD_EXAMPLES": "false",
            "AIRFLOW__CORE__PARALLELISM": 2,
            "AIRFLOW__CORE__DAGS_ARE_PAUSED_AT_CREATION": "false",
            "AIRFLOW__CORE__DEFAULT_TASK_RETRY_DELAY": 1,
            "AIRFLOW__CORE__EXECUTION_API_SERVER_URL": f"http://127.0.0.1:{port}/execution/",
            "AIRFLOW__API__HOST": "127.0.0.1",
            "AIRFLOW__API__PORT": port,
            "AIRFLOW__API_AUTH__JWT_SECRET": "a secret for this test alone, long enough for HS512"
            * 2,
            "AIRFLOW__DAG_PROCESSOR__MIN_FILE_PROCESS_INTERVAL": 3600,
            "AIRFLOW_VAR_SHARDMILL_COMMAND": f"env PYTHONPYCACHEPREFIX= {folder}/shardmill",
            "AIRFLOW_VAR_SHARDMILL_SPEC": folder / "spec.yaml",
            "AIRFLOW_VAR_SHARDMILL_OUTPUT": folder / "out",
            "AIRFLOW_VAR_SHARDMILL_READY": folder / "in" / "day=${day}" / "_SUCCESS",
            "AIRFLOW_VAR_SHARDMILL_DIFF_ARGS": "--max-distance 0.3",
        }
        self._port = port
        self._environment = os.environ | {name: str(value) for name, value in settings.items()}

    def start(self, *args):
        with (self.folder / f"{args[0]}.log").open("a") as log:
            return subprocess.Popen(
                [self._python, "-m", "airflow", *args], env=self._environment, cwd=self.folder,
                stdout=log, stderr=log, start_new_session=True,
            )  # fmt: skip

    def command(self, *args):
        assert self.start(*args).wait() == 0, (self.folder / f"{args[0]}.log").read_text()[-4000:]

    @contextlib.contextmanager
    def serving(self, *args):
        process = self.start(*args)
        try:
            yield
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()

    def query(self, sql, *values):
        with contextlib.closing(sqlite3.connect(self.folder / "home/airflow.db", 60)) as database:
            return database.execute(sql, values).fetchall()

    def wait_for(self, condition):
        deadline = time.monotonic() + 600
        while not condition():
            assert time.monotonic() < deadline, (self.folder / "scheduler.log").read_text()[-4000:]
            time.sleep(0.5)

    def is_listening(self):
        return (
            f"127.0.0.1:{self._port}"
            in (self.folder / "api-server.log").read_text().partition("Uvicorn running")[2]
        )

    def ended(self, pattern, count=1):
        """The runs whose ids are like `pattern`, once so many have ended."""
        sql = "select run_id, state from dag_run where run_id like ? order by logical_date"
        self.wait_for(
            lambda: sum(s in ("success", "failed") for _, s in self.query(sql, pattern)) >= count
        )
        return [self._run(*run) for run in self.query(sql, pattern)]

    def tasks(self, run):
        sql = "select task_id, state, try_number from task_instance where run_id = ?"
        return {name: (state, tries) for name, state, tries in self.query(sql, run)}

    def trigger(self, run, day=None):
        self.command("dags", "trigger", DAG, "--run-id", run, "--conf", json.dumps({"day": day}))

    def _run(self, run, state):
        events = self.query("select extra from asset_event where source_run_id = ?", run)
        logs = (self.folder / "home/logs" / f"dag_id={DAG}" / f"run_id={run}").rglob("*.log")
        return {
            "state": state,
            "tasks": self.tasks(run),
            "events": [json.loads(extra) for (extra,) in events],
            "log": "".join(path.read_text() for path in logs),
        }


def write_day(folder, day, mean=10, rows=2000, name="part.csv"):
    (files := folder / "in" / f"day={day}").mkdir(parents=True, exist_ok=True)
    for old in files.iterdir():
        old.unlink()
    numbers = random.Random(name + day)
    (files / name).write_text(
        "price\n" + "".join(f"{numbers.gauss(mean, 2):.3f}\n" for _ in range(rows))
    )
    (files / "_SUCCESS").touch()


def counts(folder):
    return {day: own["train"] for day, own in shardmill.open(folder / "out").partitions.items()}


@pytest.fixture(scope="module")
def airflow(tmp_path_factory):
    folder = tmp_path_factory.mktemp("airflow")
    (folder / "spec.yaml").write_text(SPEC)
    (folder / "shardmill").write_text(
        FLAKY.format(python=sys.executable, folder=folder, day=days_ago(3))
    )
    (folder / "shardmill").chmod(0o755)
    write_day(folder, days_ago(1))
    airflow = Airflow(folder)
    airflow.command("db", "migrate")
    with airflow.serving("api-server", "--apps", "execution"), airflow.serving("dag-processor"):
        airflow.wait_for(airflow.is_listening)
        with airflow.serving("scheduler", "--skip-serve-logs"):
            airflow.ended("scheduled%")
            yield airflow


def test_the_scheduled_run_takes_the_day_that_has_ended(airflow):
    (run,) = airflow.ended("scheduled%")
    assert run["state"] == "success", run
    (event,) = run["events"]
    assert shardmill.open(event["directory"]).partitions == {days_ago(1): {"train": 2000}}
    assert event["splits"] == {"train": 2000}


def test_a_backfill_adds_each_day_once_even_if_a_task_dies_after_publishing(airflow):
    days = [days_ago(4), days_ago(3), days_ago(2)]
    for day, mean in zip(days, (-500, 10, 10), strict=True):
        write_day(airflow.folder, day, mean)
    airflow.command(
        "backfill", "create", "--dag-id", DAG, "--from-date", days[0], "--to-date", days[2]
    )
    filtered, retried, plain = airflow.ended("backfill%", 3)

    assert [run["state"] for run in (filtered, retried, plain)] == ["success"] * 3
    assert counts(airflow.folder) == dict.fromkeys([*days[1:], days_ago(1)], 2000)
    assert retried["tasks"]["append"] == ("success", 2)
    assert [len(run["events"]) for run in (filtered, retried, plain)] == [0, 1, 1]
    assert filtered["tasks"]["hand_on"][0] == "skipped"


def test_a_manual_run_restates_its_day_unless_it_drifts(airflow):
    before, day = counts(airflow.folder), days_ago(1)
    write_day(airflow.folder, day, mean=50, name="wrong.csv")
    build = shardmill.open(airflow.folder / "out").directory
    airflow.trigger("drifted", day)
    (run,) = airflow.ended("drifted")
    assert (run["state"], run["events"], run["tasks"]["append"]) == ("failed", [], ("failed", 1))
    assert "over the limit of 0.3" in run["log"]
    assert shardmill.open(airflow.folder / "out").directory == build

    write_day(airflow.folder, day, rows=1500, name="right.csv")
    airflow.trigger("restated", day)
    (run,) = airflow.ended("restated")
    assert (run["state"], len(run["events"])) == ("success", 1)
    assert counts(airflow.folder) == before | {day: 1500}


def test_a_manual_run_needs_a_day_that_has_ended_and_waits_for_its_files(airflow):
    for name, day, message in (("bare", None, "names no day"), ("early", days_ago(0), "not ended")):
        airflow.trigger(name, day)
        (run,) = airflow.ended(name)
        assert (run["state"], run["tasks"]["choose_day"]) == ("failed", ("failed", 1))
        assert message in run["log"]
    airflow.trigger("waiting", days_ago(9))
    airflow.wait_for(lambda: airflow.tasks("waiting")["wait_for_files"][0] == "up_for_reschedule")
    assert airflow.tasks("waiting")["append"][0] is None
