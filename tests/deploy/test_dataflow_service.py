"""The command against a stand-in for Dataflow's service, which Beam's real client talks to."""

import http.server
import json
import subprocess
import sys
import threading

import pytest

from shardmill.records.files import storage
from tests.servers import gcs_server

pytestmark = pytest.mark.dataflow
WARNING = "Quota of in-use addresses exceeded"
_LOOPBACK_ONLY = """
import sys
def only_loopback(event, args):
    if event == "socket.getaddrinfo" and args[0] not in ("localhost", "127.0.0.1"):
        raise OSError(f"{args[0]} is not on this machine")
    if event == "socket.connect" and not isinstance(args[1], str) and args[1][0] not in ("127.0.0.1", "::1"):
        raise OSError(f"{args[1]} is not on this machine")
sys.addaudithook(only_loopback)
"""
# The stand-in runs no job, so the one before the analysis runs here.
_ONLY_THE_ANALYSIS = """
from shardmill.beam_pipelines.runtime.driver import Driver
from shardmill.beam_pipelines.runners.engine import Engine
from shardmill.beam_pipelines.stages.analyze import AnalyzeFunction
run, args = AnalyzeFunction.run, sys.argv[5:]
del sys.argv[5:]
AnalyzeFunction.run = lambda stage, rows, driver: run(
    stage, rows, Driver(Engine(None, args), driver.job.scratch, driver.reporter)
)
"""


class _Service(http.server.BaseHTTPRequestHandler):
    """One job, which runs until it is cancelled, and then takes a while to end."""

    def answer(self):
        body, states = (
            self.rfile.read(int(self.headers.get("Content-Length", 0))),
            self.server.states,
        )
        if self.command == "PUT" and json.loads(body)["requestedState"]:
            states[:] = ["CANCELLING"] * 3 + ["CANCELLED"]
        if self.command == "POST":
            self.server.job = json.loads(body) | {"id": "2026-42"}
        if "/messages" in self.path:
            message = {"time": "2026-01-01T00:00:00Z", "messageText": WARNING}
            content = {"jobMessages": [message | {"messageImportance": "JOB_MESSAGE_WARNING"}]}
        else:
            self.server.told = states.pop(0) if states[1:] else states[0]
            content = self.server.job | {"currentState": f"JOB_STATE_{self.server.told}"}
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(content).encode())

    do_GET = do_POST = do_PUT = answer

    def log_message(self, *args):
        pass


@pytest.mark.parametrize("in_analysis", [False, True])
def test_warnings_are_shown_and_an_interrupted_job_is_cancelled_and_waited_for(
    tmp_path, monkeypatch, in_analysis
):
    (tmp_path / "sitecustomize.py").write_text(_LOOPBACK_ONLY)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    (tmp_path / "features.py").write_text(
        "import tensorflow_transform as tft\n"
        "def preprocessing_fn(inputs):\n    return {'x': tft.scale_to_0_1(inputs['x'])}\n"
    )
    with (
        gcs_server(tmp_path) as (_, bucket),
        http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Service) as service,
    ):
        service.states = ["RUNNING"]
        threading.Thread(target=service.serve_forever, daemon=True).start()
        storage.write(f"{bucket}/a.csv", b"x\n1\n2\n")
        spec = {"source": f"{bucket}/a.csv"} | (
            {"preprocessing_fn": "features.py"} if in_analysis else {}
        )
        (tmp_path / "spec.yaml").write_text(json.dumps(spec))
        program = f"import sys\n{_ONLY_THE_ANALYSIS * in_analysis}\nfrom shardmill.cli import main\nmain()"
        args = ["build", "spec.yaml", "-o", f"{bucket}/out", "--runner=DataflowRunner", "--no_auth"]
        args += ["--project=some-project", "--region=europe-west1", f"--temp_location={bucket}/t"]
        args += [f"--dataflow_endpoint=http://localhost:{service.server_port}"]
        command, printed = [sys.executable, "-c", program, *args], ""
        with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as build:
            (watchdog := threading.Timer(150, build.kill)).start()
            for line in build.stderr:
                printed += line
                if WARNING in line:
                    build.terminate()
        watchdog.cancel()
        service.shutdown()

        assert "/europe-west1/2026-42?project=some-project" in printed
        assert f"Warning: Dataflow: {WARNING}\n" in printed and printed.endswith("Stopped.\n")
        assert service.told == "CANCELLED"
        assert not storage.exists(f"{bucket}/out")
