"""An Airflow DAG that adds each day's files to a dataset, and tells other DAGs when it has.

Airflow's packages conflict with tensorflow-transform's, so the tasks call the `shardmill` command
of another environment. docs/over-time.md lists the Airflow Variables that this reads.
"""

import argparse
import contextlib
import datetime
import json
import re
import shlex
import signal
import subprocess
import tempfile
from collections.abc import Iterator
from typing import Any

try:
    from airflow.sdk import (
        Asset,
        CronDataIntervalTimetable,
        ObjectStoragePath,
        Param,
        Variable,
        dag,
        task,
    )
    from airflow.sdk.exceptions import AirflowFailException, AirflowSkipException
except ImportError as error:
    raise ImportError(f"This DAG needs Airflow 3.2 or later: {error}") from None

DATASET = Asset("shardmill_dataset")
_WRONG_SPEC = 2
_FAILED_GATE = re.compile(r"Error: .* expectations? failed")


@contextlib.contextmanager
def ended_with_the_task(process: subprocess.Popen[str]) -> Iterator[None]:
    """Sends SIGTERM to the process's group if the block is broken off, which cancels a build.

    Airflow may end a task with SIGKILL. So another process sends the signal, once its input closes.
    """
    watch = ["sh", "-c", f"read finished || kill -TERM -{process.pid}"]
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with subprocess.Popen(watch, stdin=subprocess.PIPE, start_new_session=True) as watcher:
            yield
            watcher.communicate(b"\n")
    finally:
        signal.signal(signal.SIGTERM, before)


def shardmill(*args: str) -> str:
    """Runs the `shardmill` command, and returns what it prints.

    A failure that no retry can mend raises AirflowFailException, which Airflow doesn't retry.
    """
    command = [*shlex.split(Variable.get("shardmill_command", "shardmill")), *args]
    errors = []
    with tempfile.TemporaryFile("w+") as output:
        process = subprocess.Popen(
            command, stdout=output, stderr=subprocess.PIPE, text=True, start_new_session=True
        )
        with process, ended_with_the_task(process):
            for line in process.stderr or ():
                print(line, end="", flush=True)
                errors += [line] if line.startswith("Error: ") else []
        output.seek(0)
        printed = output.read()
    if any(map(_FAILED_GATE.match, errors)):
        raise AirflowFailException("The day's rows fail `expect`, so nothing was published.")
    if process.returncode == _WRONG_SPEC:
        raise AirflowFailException("The spec or the command is wrong, which no retry will mend.")
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command, stderr="".join(errors))
    return printed


def has_partitions(output: str) -> bool:
    try:
        return bool(json.loads(shardmill("inspect", output, "--json"))["partitions"])
    except subprocess.CalledProcessError as error:
        if "is not a Shardmill dataset" in error.stderr:  # There is none before the first day.
            return False
        raise  # Without --replace, a restated day would be added beside the old one.


def drift_limits() -> dict[str, Any]:
    """The gate for a spec that has no `expect.drift`, from the options of `shardmill diff`."""
    parser = argparse.ArgumentParser(argument_default=argparse.SUPPRESS)
    for name in ("--max-distance", "--max-missing-change", "--max-new-categories"):
        parser.add_argument(name, type=float)
    parser.add_argument("--ignore", action="append")
    limits, others = parser.parse_known_args(shlex.split(Variable.get("shardmill_diff_args", "")))
    if others:
        raise AirflowFailException(
            f"shardmill_diff_args: the gate has no option {others[0]}. Use the spec's `expect`."
        )
    return vars(limits)


@dag(
    # A run starts when its day has ended. With a plain "@daily" it would be for the day just begun.
    schedule=CronDataIntervalTimetable("0 0 * * *", timezone="UTC"),
    start_date=datetime.datetime(2026, 1, 1, tzinfo=datetime.UTC),
    catchup=False,
    max_active_runs=1,
    default_args={"retries": 2},
    params={
        "day": Param(None, type=["null", "string"], description="For a manual run: 2026-03-01")
    },
)
def shardmill_daily_append() -> None:
    @task
    def choose_day(params: Any = None, dag_run: Any = None) -> str:
        start = dag_run.logical_date
        try:
            day = datetime.date.fromisoformat(params["day"]) if params["day"] else start.date()
        except (ValueError, AttributeError):
            raise AirflowFailException(
                'This run names no day. Trigger it with one: --conf \'{"day": "2026-03-01"}\'.'
            ) from None
        if day >= datetime.datetime.now(datetime.UTC).date():
            raise AirflowFailException(f"{day} has not ended. Give an earlier one as `day`.")
        return day.isoformat()

    @task.sensor(poke_interval=300, timeout=12 * 3600, mode="reschedule")
    def wait_for_files(day: str) -> bool:
        return bool(
            ObjectStoragePath(Variable.get("shardmill_ready").replace("${day}", day)).exists()
        )

    # Of two appends at once, one would fail. A backfill doesn't count toward `max_active_runs`.
    @task(max_active_tis_per_dag=1)
    def append(day: str, ti: Any = None) -> dict[str, Any]:
        """A retry finds the files that it has already added, and doesn't add them again."""
        spec, output = Variable.get("shardmill_spec"), Variable.get("shardmill_output")
        options = ["--append", "--var", f"day={day}", "--json"]
        options += ["--replace"] if has_partitions(output) else []
        options += ["--expect", json.dumps({"drift": drift_limits() or True})]
        options += shlex.split(Variable.get("shardmill_build_args", ""))
        result = json.loads(shardmill("build", spec, "-o", output, *options))
        has_changed = result["rows"]["written"] or result["origin"].get("action") == "replace"
        return {
            "directory": result["directory"],
            "splits": {name: split["rows"] for name, split in result["splits"].items()},
            # An earlier try may have published, and died before it could say so.
            "is_news": bool(has_changed and (result["built"] or ti.try_number > 1)),
        }

    @task
    def verify(build: dict[str, Any]) -> None:
        print(shardmill("verify", build["directory"]))

    @task(outlets=[DATASET])
    def hand_on(build: dict[str, Any], outlet_events: Any = None) -> str:
        """A DAG with `schedule=[DATASET]` finds this build's folder in the event that starts it."""
        if not build["is_news"]:
            raise AirflowSkipException(
                "The day has changed no row, so there is nothing to hand on."
            )
        outlet_events[DATASET].extra = {key: build[key] for key in ("directory", "splits")}
        return str(build["directory"])

    day = choose_day()
    build = append(day)
    wait_for_files(day) >> build >> verify(build) >> hand_on(build)


shardmill_daily_append()
