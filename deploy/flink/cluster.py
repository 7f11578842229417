"""Runs a build on a Flink cluster that it starts on this machine, and stops again.

    python deploy/flink/cluster.py spec.yaml --output out

It takes the arguments of `shardmill build`, and needs Java and Maven. The cluster is a JobManager
and two TaskManagers on loopback, each of which starts Python workers as processes of their own.
Beam adds ports of its own on every interface, so run it behind a firewall.
"""

import contextlib
import json
import os
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.parse
import urllib.request
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
TASK_MANAGERS = 2
JOB_MANAGER = "org.apache.flink.runtime.entrypoint.StandaloneSessionClusterEntrypoint"
TASK_MANAGER = "org.apache.flink.runtime.taskexecutor.TaskManagerRunner"
_OPENED = "java.base/java.lang java.base/java.nio java.base/java.util java.base/sun.nio.ch"
_QUICK_START = ["-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1"]
# The JobManager reads a job's graph recursively, and a long one overflows the usual 1 MB stack.
_MEMORY = ["-Xmx1g", "-Xss16m"]
_START_SECONDS = 180


@dataclass(frozen=True)
class Cluster:
    port: int
    jar: Path
    folder: Path
    task_managers: list[subprocess.Popen[bytes]]

    @property
    def beam_args(self) -> list[str]:
        return [
            "--runner=FlinkRunner",
            f"--flink_master=127.0.0.1:{self.port}",
            f"--flink_job_server_jar={self.jar}",
            f"--parallelism={TASK_MANAGERS}",
            "--sdk_worker_parallelism=1",  # Each TaskManager's second slot is a spare.
            *(f"--job_server_jvm_property={flag}" for flag in _QUICK_START),
            "--environment_type=PROCESS",
            f"--environment_config={json.dumps({'command': str(self.folder / 'worker')})}",
        ]

    def ask(self, path: str) -> Any:
        """Gets a path of Flink's REST interface, and returns the parsed JSON."""
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(f"http://127.0.0.1:{self.port}/{path}", timeout=60) as answer:
            return json.load(answer)


def job_server_jar() -> Path:
    """Fetches Beam's Flink runner once, as a job server's jar and as a folder `lib` beside it.

    Maven doesn't have the ready-made job server for every version of Beam.
    """
    beam = version("apache-beam")
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = cache / "shardmill" / f"flink-beam-{beam}"
    if (jar := folder / "job-server.jar").exists():
        return jar
    print(f"Fetching Beam {beam} for Flink through Maven, once.", file=sys.stderr)
    fetch = ["mvn", "--quiet", "--batch-mode", "--file", str(HERE / "pom.xml")]
    fetch += [f"-Dbeam.version={beam}", f"-Dfolder={folder}", f"-Dopened={_OPENED}"]
    goals = ["dependency:copy-dependencies", "jar:jar", "shade:shade"]
    subprocess.run([*fetch, *goals], check=True, stdout=sys.stderr)
    (folder / "build" / jar.name).rename(jar)
    shutil.rmtree(folder / "build")
    return jar


@contextlib.contextmanager
def running(folder: Path) -> Iterator[Cluster]:
    """A cluster whose settings, logs and temporary files are in `folder`."""
    cluster = Cluster(_free_port(), job_server_jar(), folder, [])
    write_settings(folder, settings(cluster.port, _free_port(), folder))
    write_worker(folder / "worker")
    with contextlib.ExitStack() as started:
        job_manager = started.enter_context(_java(cluster, JOB_MANAGER, "jobmanager"))
        for number in range(TASK_MANAGERS):
            process = started.enter_context(_java(cluster, TASK_MANAGER, f"taskmanager-{number}"))
            cluster.task_managers.append(process)
        _wait_for(cluster, [job_manager, *cluster.task_managers])
        yield cluster


def write_settings(folder: Path, values: dict[str, object]) -> None:
    (folder / "config.yaml").write_text("".join(f"{k}: {v}\n" for k, v in values.items()))


def write_worker(path: Path) -> None:
    """Writes the script that a TaskManager runs to start each Python worker."""
    command = shlex.join([sys.executable, "-P", str(HERE / "worker.py")])
    path.write_text(f'#!/bin/sh\nexec {command} "$@"\n')
    path.chmod(0o755)


def java_command(entry: str, class_path: object, settings_folder: object) -> list[str]:
    command = ["java", "-Dorg.slf4j.simpleLogger.showDateTime=true", *_MEMORY, *_QUICK_START]
    command += [f"--add-opens={package}=ALL-UNNAMED" for package in _OPENED.split()]
    return [*command, "-cp", str(class_path), entry, "--configDir", str(settings_folder)]


def settings(rest_port: int, rpc_port: int, folder: Path) -> dict[str, object]:
    hosts = ["jobmanager.rpc.address", "jobmanager.bind-host", "rest.address", "rest.bind-address"]
    hosts += ["taskmanager.host", "taskmanager.bind-host"]
    memory = {"task.heap.size": "768m", "task.off-heap.size": "512m", "managed.size": "256m"}
    memory |= {"framework.heap.size": "128m", "framework.off-heap.size": "128m"}
    memory |= {"network.min": "256m", "network.max": "256m", "jvm-metaspace.size": "256m"}
    memory |= {"jvm-overhead.min": "192m", "jvm-overhead.max": "192m"}
    return {
        **dict.fromkeys(hosts, "127.0.0.1"),
        **{f"taskmanager.memory.{name}": size for name, size in memory.items()},
        "rest.port": rest_port,
        "jobmanager.rpc.port": rpc_port,
        "io.tmp.dirs": folder,
        "web.tmpdir": folder,
        "taskmanager.cpu.cores": 1,
        # Either one has room for the whole job, should the other die.
        "taskmanager.numberOfTaskSlots": TASK_MANAGERS,
        "taskmanager.load-balance.mode": "SLOTS",
        "restart-strategy.type": "fixed-delay",
        "restart-strategy.fixed-delay.attempts": 3,
        "restart-strategy.fixed-delay.delay": "3s",
        "heartbeat.interval": "1s",
        "pekko.ask.timeout": "60s",
        # Beam is on the cluster's own class path here, so each job needn't load it again.
        "classloader.resolve-order": "parent-first",
        # Each use of a side input takes this many, 512 by default, and `BuildDataset` has dozens.
        "taskmanager.network.sort-shuffle.min-buffers": 64,
    }


@contextlib.contextmanager
def _java(cluster: Cluster, entry: str, name: str) -> Iterator[subprocess.Popen[bytes]]:
    with open(cluster.folder / f"{name}.log", "wb") as log:
        process = subprocess.Popen(
            java_command(entry, cluster.jar.parent / "lib" / "*", cluster.folder),
            stdin=subprocess.DEVNULL, stdout=log, stderr=log, cwd=cluster.folder, process_group=0,
        )  # fmt: skip
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # Its Python workers are in its group.
        process.wait()


def _wait_for(cluster: Cluster, processes: list[subprocess.Popen[bytes]]) -> None:
    deadline = time.monotonic() + _START_SECONDS
    while time.monotonic() < deadline and all(process.poll() is None for process in processes):
        with contextlib.suppress(OSError):
            if cluster.ask("overview")["taskmanagers"] == TASK_MANAGERS:
                return
        time.sleep(0.5)
    logs = (f"{log.name}:\n{log.read_text()[-1500:]}" for log in cluster.folder.glob("*.log"))
    raise SystemExit("\n".join(["The Flink cluster didn't start.", *logs]))


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def main(args: list[str]) -> int:
    if not args or {"-h", "--help"} & set(args):
        print(__doc__)
        return 0 if args else 2
    if lacking := [program for program in ("java", "mvn") if not shutil.which(program)]:
        raise SystemExit(f"This needs {' and '.join(lacking)} on the PATH.")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with tempfile.TemporaryDirectory(prefix="flink-") as folder, running(Path(folder)) as cluster:
        command = [sys.executable, "-m", "shardmill", "build", *cluster.beam_args, *args]
        with subprocess.Popen(command, process_group=0) as build:
            try:
                return build.wait()
            except KeyboardInterrupt:
                build.terminate()  # It cancels its job and cleans up while the cluster is there.
                return build.wait()


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
