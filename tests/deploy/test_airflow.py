"""The DAG, run by real Airflow in an environment of its own."""

import json
import os
import random
import subprocess
import sys
from pathlib import Path

import pytest

import shardmill
from tests.servers import program

pytestmark = pytest.mark.airflow
DEPLOY = Path(__file__).parents[2] / "deploy" / "airflow"
# `dag.test()` swallows failures, so each run's states are written out.
RUN_DAYS = """
import datetime, json, sys
from airflow.models.asset import AssetEvent
from airflow.utils.session import create_session
import daily_append

dag, runs = daily_append.shardmill_daily_append(), {}
for task in dag.tasks:
    task.retry_delay = datetime.timedelta(0)
    if task.task_id == "wait_for_files":
        task.timeout = 0
for day in sys.argv[2:]:
    run = dag.test(logical_date=datetime.datetime.fromisoformat(day).replace(tzinfo=datetime.UTC))
    tasks = {t.task_id: [t.state, t.try_number] for t in run.get_task_instances()}
    with create_session() as session:
        events = session.query(AssetEvent).filter_by(source_run_id=run.run_id)
        runs[day] = {"state": run.state, "tasks": tasks, "events": [e.extra for e in events]}
json.dump(runs, open(sys.argv[1], "w"))
"""
# Publishes the second day, and then dies once before it can say so.
FLAKY = """#!/bin/sh
{python} -m shardmill "$@" || exit
case "$*" in *day=2026-03-02*) mkdir {folder}/died 2>/dev/null && exit 1;; esac
exit 0
"""


@pytest.fixture(scope="module")
def outcome(tmp_path_factory):
    folder = tmp_path_factory.mktemp("airflow")
    uv, python = [program("uv"), "--quiet"], folder / "env" / "bin" / "python"
    subprocess.run([*uv, "venv", "--python", sys.executable, folder / "env"], check=True)
    install = [*uv, "pip", "install", "--python", python, "-r", DEPLOY / "requirements.txt"]
    subprocess.run(install, check=True, env=os.environ | {"UV_SYSTEM_CERTS": "1"})

    numbers = random.Random(0)
    means = {"2026-03-01": 10, "2026-03-02": 10, "2026-03-03": 50, "2026-03-05": -500}
    for day, mean in means.items():
        (files := folder / "in" / day).mkdir(parents=True)
        rows = "".join(f"{numbers.gauss(mean, 2):.3f}\n" for _ in range(2000))
        (files / "part.csv").write_text(f"price\n{rows}")
        (files / "_SUCCESS").touch()
    (folder / "spec.yaml").write_text("source: in/${day}\nfilter: price > -100\n")
    (folder / "shardmill").write_text(FLAKY.format(python=sys.executable, folder=folder))
    (folder / "shardmill").chmod(0o755)
    settings = {
        "PYTHONPATH": DEPLOY,
        "PYTHONDONTWRITEBYTECODE": "",
        "PYTHONPYCACHEPREFIX": folder / "bytecode",
        "AIRFLOW_HOME": folder / "home",
        "AIRFLOW__CORE__DAGS_FOLDER": DEPLOY,
        "AIRFLOW__CORE__LOAD_EXAMPLES": "false",
        "AIRFLOW_VAR_SHARDMILL_COMMAND": f"env PYTHONPYCACHEPREFIX= {folder}/shardmill",
        "AIRFLOW_VAR_SHARDMILL_SPEC": folder / "spec.yaml",
        "AIRFLOW_VAR_SHARDMILL_OUTPUT": folder / "out",
        "AIRFLOW_VAR_SHARDMILL_READY": folder / "in" / "${day}" / "_SUCCESS",
    }
    days = [f"2026-03-0{day}" for day in (1, 2, 3, 4, 5)]
    for arguments in (["-m", "airflow", "db", "migrate"], ["-c", RUN_DAYS, "runs.json", *days]):
        done = subprocess.run(
            [python, *arguments],
            env=os.environ | {name: str(value) for name, value in settings.items()},
            cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True,
        )  # fmt: skip
        (folder / "log").write_text(done.stdout)
        assert done.returncode == 0, done.stdout[-4000:]
    return json.loads((folder / "runs.json").read_text())


def test_two_days_are_appended_and_handed_on(outcome):
    for day, rows in {"2026-03-01": 2000, "2026-03-02": 4000}.items():
        assert outcome[day]["state"] == "success", outcome[day]
        (event,) = outcome[day]["events"]
        assert event["splits"] == shardmill.open(event["directory"]).splits == {"train": rows}


def test_a_retry_after_publishing_adds_nothing_twice(outcome):
    assert outcome["2026-03-02"]["tasks"]["append"] == ["success", 2]
    assert outcome["2026-03-02"]["events"][0]["splits"] == {"train": 4000}


def test_a_day_that_drifts_fails_and_is_not_handed_on(outcome):
    run = outcome["2026-03-03"]
    assert (run["state"], run["events"]) == ("failed", [])
    assert run["tasks"]["verify"] == ["success", 1]
    assert run["tasks"]["gate_on_drift"] == ["failed", 1]


def test_nothing_is_appended_while_the_files_are_not_there(outcome):
    run = outcome["2026-03-04"]
    assert (run["state"], run["tasks"]["append"][0]) == ("failed", "upstream_failed")


def test_a_day_whose_rows_are_all_filtered_succeeds_and_is_not_handed_on(outcome):
    run = outcome["2026-03-05"]
    assert (run["state"], run["events"]) == ("success", [])
    assert run["tasks"]["hand_on"][0] == "skipped"
