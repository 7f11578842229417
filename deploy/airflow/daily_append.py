"""An Airflow 3 DAG that adds each day's files to a dataset, and tells other DAGs when it has.

Airflow's packages conflict with tensorflow-transform's, so the tasks call the `shardmill` command
of another environment. docs/scale.md lists the Airflow Variables that this reads.
"""

import datetime
import json
import shlex
import subprocess
from typing import Any

from airflow.sdk import Asset, ObjectStoragePath, Variable, dag, task
from airflow.sdk.exceptions import AirflowFailException, AirflowSkipException

DATASET = Asset("shardmill_dataset")
_WRONG_SPEC = 2


def shardmill(*args: str) -> "subprocess.CompletedProcess[str]":
    command = [*shlex.split(Variable.get("shardmill_command", "shardmill")), *args]
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False)
    print(done.stdout)
    if done.returncode == _WRONG_SPEC:
        raise AirflowFailException("The spec or the command is wrong, which no retry will mend.")
    return done


@dag(
    schedule="@daily",
    start_date=datetime.datetime(2026, 1, 1, tzinfo=datetime.UTC),
    catchup=False,
    # Of two appends at once, one would fail.
    max_active_runs=1,
    default_args={"retries": 2, "retry_delay": datetime.timedelta(minutes=5)},
)
def shardmill_daily_append() -> None:
    @task.sensor(poke_interval=300, timeout=12 * 3600, mode="reschedule")
    def wait_for_files(ds: str | None = None) -> bool:
        return bool(
            ObjectStoragePath(Variable.get("shardmill_ready").replace("${day}", str(ds))).exists()
        )

    @task
    def append(ds: str | None = None) -> dict[str, Any]:
        """A retry finds the files that it has already added, and doesn't add them again."""
        spec, output = Variable.get("shardmill_spec"), Variable.get("shardmill_output")
        more = shlex.split(Variable.get("shardmill_build_args", ""))
        done = shardmill(
            "build", spec, "-o", output, "--append", "--var", f"day={ds}", "--json", *more
        )
        done.check_returncode()
        result = json.loads(done.stdout)
        return {
            "directory": result["directory"],
            "splits": {name: split["rows"] for name, split in result["splits"].items()},
            "added": result["rows"]["written"],
            "is_first": result["origin"]["appended_to"] is None,
        }

    @task
    def verify(build: dict[str, Any]) -> None:
        shardmill("verify", build["directory"]).check_returncode()

    @task
    def gate_on_drift(build: dict[str, Any]) -> None:
        if not build["added"]:
            raise AirflowSkipException("Every row was filtered or rejected: nothing to hand on.")
        if build["is_first"]:
            return
        more = shlex.split(Variable.get("shardmill_diff_args", ""))
        done = shardmill("diff", build["directory"], "--appended", "--json", *more)
        if done.returncode and done.stdout:
            raise AirflowFailException("The day's rows differ too much from those before them.")
        done.check_returncode()

    @task(outlets=[DATASET])
    def hand_on(build: dict[str, Any], outlet_events: Any = None) -> str:
        """A DAG with `schedule=[DATASET]` finds this build's folder in the event that starts it."""
        outlet_events[DATASET].extra = {key: build[key] for key in ("directory", "splits")}
        return str(build["directory"])

    build = append()
    wait_for_files() >> build >> verify(build) >> gate_on_drift(build) >> hand_on(build)


shardmill_daily_append()
