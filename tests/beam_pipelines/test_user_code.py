"""Users' code in other processes: workers, notebooks, pipelines and reruns."""

import importlib.util
import json
import os
import shutil
import subprocess
import sys

import apache_beam as beam
import numpy as np
import pytest

import shardmill
from shardmill.beam_pipelines import BuildDataset
from shardmill.user_code import files, modules
from tests import forked
from tests.building import column, command, shard_bytes
from tests.hooks import STEPS, project
from tests.pipelines import counters, run_serialized, serialized


def offsets(dataset):
    return {m - n for m, n in zip(column(dataset, "m"), column(dataset, "n"), strict=True)}


@pytest.mark.parametrize("with_step", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.slow
def test_the_command_gives_the_same_bytes_on_any_workers_and_makes_a_class_once_in_each(
    tmp_path, with_step
):
    spec = project(tmp_path, with_step)
    for workers in (1, 2):
        (tmp_path / "made").write_text("")
        ended = forked.run("build", spec, "-o", tmp_path / f"out{workers}", "--workers", workers)
        assert ended.status == 0 and "Mapping: 400 rows" in ended.err, ended.err
        made = (tmp_path / "made").read_text().split()
        assert len(made) == len(set(made)) == workers
    one, two = (shardmill.open(tmp_path / name) for name in ("out1", "out2"))
    assert shard_bytes(one) == shard_bytes(two)
    numbers = np.array(column(one, "n")) + 11
    assert column(one, "m") == pytest.approx(numbers / (numbers.max() if with_step else 1), 1e-12)


@pytest.mark.slow
def test_a_change_to_the_code_or_to_what_it_imports_rebuilds_with_the_new_code(tmp_path):
    spec, path = project(tmp_path), list(sys.path)
    first = shardmill.build(spec, tmp_path / "out", workers=1)
    (spec.parent / "train.py").write_text("EPOCHS = 3")
    assert shardmill.build(spec, tmp_path / "out", workers=1).directory == first.directory
    (spec.parent / "parts_of_hooks/late.py").write_text("OFFSET = 200")
    assert offsets(shardmill.build(spec, tmp_path / "out", workers=1)) == {201}
    hooks = spec.with_name("hooks.py")
    hooks.write_text(hooks.read_text().replace("OFFSET + sibling", "OFFSET - sibling"))
    assert offsets(shardmill.build(spec, tmp_path / "out", workers=1)) == {199}
    assert sys.path == path


def test_each_folder_gets_its_own_fresh_modules_whatever_the_program_has_imported(
    tmp_path, monkeypatch
):
    for name in ("p", "q"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "constants.py").write_text("K = 0")
        code = f"def f(table):\n    from constants import K\n    return {{'{name}': [K]}}\n"
        (tmp_path / name / "m.py").write_text(code)
    monkeypatch.syspath_prepend(tmp_path / "p")
    held = importlib.import_module("constants")
    (tmp_path / "p" / "constants.py").write_text("K = 11")
    (tmp_path / "q" / "constants.py").write_text("K = 22")
    spec = {"map": ["m:f", f"{tmp_path}/q/m.py:f"]}
    built = shardmill.build(spec, tmp_path / "out", data={"n": [1]}, workers=1)
    assert (column(built, "p"), column(built, "q")) == ([11], [22])
    assert sys.modules.pop("constants") is held and held.K == 0


CHILDREN = """
import multiprocessing, subprocess, time

def f(table):
    print("working")
    program, fork = subprocess.Popen(["sleep", "9"]), multiprocessing.Process(target=time.sleep, args=[9])
    fork.start()
    time.sleep(0.3)
    program.terminate(), fork.terminate(), fork.join()
    return {"ends": [[program.wait(), fork.exitcode]]}
"""


@pytest.mark.slow
def test_a_map_may_print_and_may_end_processes_of_its_own(tmp_path):
    files = {"m.py": CHILDREN, "a.csv": "n\n1\n", "spec.yaml": "source: a.csv\nmap: m.py:f"}
    for name, content in files.items():
        (tmp_path / name).write_text(content)
    for arguments in (["preview"], ["build", "-o", "out", "--workers", 2]):
        ended = command(*arguments, "spec.yaml", "--json", cwd=tmp_path)
        assert json.loads(ended.stdout) and "working" in ended.stderr
    assert column(shardmill.open(tmp_path / "out"), "ends") == [[-15, -15]]


@pytest.mark.slow
def test_a_pipeline_carries_all_three_hooks_once_their_folder_is_gone(tmp_path):
    spec = project(tmp_path, with_step=True)
    local = shardmill.build(spec, tmp_path / "local", workers=1)
    graph = serialized(lambda pipeline: pipeline | BuildDataset(spec, tmp_path / "out"))
    shutil.rmtree(spec.parent)
    modules.modules_of(str(tmp_path), "a build that forgets the loaded modules")
    assert counters(run_serialized(graph))["rows_mapped_1"] == 400
    assert shard_bytes(shardmill.open(tmp_path / "out")) == shard_bytes(local)


@pytest.mark.slow
def test_an_error_on_a_worker_names_the_file_as_the_user_knows_it(tmp_path):
    (code := tmp_path / "hooks.py").write_text("def fail(table):\n    raise KeyError('k')\n")
    spec = {"map": f"{code}:fail"}
    graph = serialized(lambda p: p | beam.Create([{"n": 1}]) | BuildDataset(spec, tmp_path / "out"))
    with pytest.raises(Exception, match=f"data, row 0: {code}, line 2: .* with KeyError"):
        run_serialized(graph)


NOTEBOOK = """
import os, shardmill, tensorflow as tf
from shardmill.extend import Step

tf.matmul(tf.ones([300, 300]), tf.ones([300, 300]))
cell = '''
class Halve(Step):
    def apply(self, values, summary):
        return values / 2

def read(file):
    for word in file.read().split():
        yield {"n": int(word), "reader": os.getpid()}

def enrich(table):
    return {"m": [100 // n for n in table["n"].to_pylist()], "mapper": [os.getpid()] * len(table)}
'''
exec(compile(cell, "<cell 2>", "exec"))
spec = {
    "source": {"path": "*.own", "format": read},
    "map": {"function": enrich, "batch_size": 5},
    "transforms": {"n": Halve},
    "rejects": {"max_rows": 1},
}
rows = shardmill.build(spec, "out", workers=2).to_numpy()
assert rows["n"].tolist() == [n / 2 for n in range(1, 400)]
assert os.getpid() not in {*rows["reader"], *rows["mapper"]} and len(set(rows["mapper"])) == 2
"""


@pytest.mark.slow
def test_objects_from_a_notebooks_cell_run_in_processes_of_their_own(tmp_path):
    project(tmp_path)
    program = [sys.executable, "-c", NOTEBOOK]
    ended = subprocess.run(program, cwd=tmp_path, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr
    (rejects,) = tmp_path.glob("out/*/rejects.jsonl")
    assert json.loads(rejects.read_text())["reason"].startswith("<cell 2>, line 11: the map failed")


# Each runs its library on several threads as the file is imported, which a fork doesn't survive.
MODELS = {
    "torch": """
import torch
torch.set_num_threads(2)
def total(rows):
    return (torch.ones(rows, 600) @ torch.ones(600, 600)).clamp(0, 600).mean(1).numpy()
""",
    "tensorflow": """
import tensorflow as tf
def total(rows):
    return tf.function(lambda x: tf.reduce_mean(x @ tf.ones([600, 600]), 1))(tf.ones([rows, 600]))
""",
    "onnxruntime": """
import numpy as np, onnxruntime, onnxruntime.datasets
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 2
session = onnxruntime.InferenceSession(onnxruntime.datasets.get_example("mul_1.onnx"), options)
def total(rows):
    return np.full(rows, 100 * session.run(None, {"X": np.ones((3, 2), np.float32)})[0][2, 1])
""",
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("library", "steps"), [*((name, "min_max") for name in MODELS), ("torch", "model.py:OverTop")]
)
def test_a_model_that_starts_threads_as_it_is_imported_hangs_no_worker(tmp_path, library, steps):
    if not importlib.util.find_spec(library):
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"{library} is missing")
    code = "total(600)\ndef score(table):\n    return {'score': total(len(table))}\n"
    (tmp_path / "model.py").write_text(MODELS[library] + STEPS + code)
    (tmp_path / "data.csv").write_text("n\n" + "".join(f"{n}\n" for n in range(4000)))
    spec = {"source": "data.csv", "map": "model.py:score", "transforms": {"n": steps}}
    (tmp_path / "spec.yaml").write_text(json.dumps(spec))
    ended = command("build", "spec.yaml", "-o", "out", "--workers", 2, cwd=tmp_path, timeout=300)
    assert ended.returncode == 0, ended.stderr
    rows = shardmill.open(tmp_path / "out").to_numpy()
    assert (set(rows["score"]), rows["n"].max()) == ({600}, 1)


@pytest.mark.parametrize(
    ("folder", "is_own"),
    [("project", True), ("other/lib/site-packages", False), ("usr/dist-packages", False)],
)
def test_another_environments_libraries_are_not_the_users_code(tmp_path, folder, is_own):
    (tmp_path / folder).mkdir(parents=True)
    (path := tmp_path / folder / "module.py").touch()
    assert files.is_users(str(path)) == is_own
