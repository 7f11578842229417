"""Shardmill in a real Jupyter kernel, which the test talks to over sockets in a folder."""

import os
import re
import sys
import tempfile
import textwrap

import nbclient
import nbformat
import pytest
from jupyter_client import AsyncKernelManager

from tests.building import without_tensorflows_log
from tests.docs.pages import MANUAL

pytestmark = pytest.mark.slow


def run_cells(folder, cells):
    """Runs the cells in a new kernel. Returns all that they wrote to each standard stream."""
    (temporary := folder / "tmp").mkdir()
    notebook = nbformat.v4.new_notebook()
    notebook.cells = [nbformat.v4.new_code_cell(textwrap.dedent(cell)) for cell in cells]
    environment = os.environ | {
        "PATH": os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]]),
        "IPYTHONDIR": str(folder / "ipython"),
        "TMPDIR": str(temporary),
    }
    # With this, the kernel wouldn't show what libraries write to the streams' descriptors.
    del environment["PYTEST_CURRENT_TEST"]
    with tempfile.TemporaryDirectory() as sockets:  # A socket's path must be short.
        manager = AsyncKernelManager(transport="ipc", ip=f"{sockets}/kernel")
        client = nbclient.NotebookClient(notebook, manager, timeout=600, startup_timeout=300)
        client.execute(cwd=str(folder), env=environment, cleanup_kc=True)
    streams = {"stdout": "", "stderr": ""}
    for output in (output for cell in notebook.cells for output in cell.outputs):
        if output.output_type == "stream":
            streams[output.name] += output.text
    assert not list(temporary.glob("beam-pipeline*"))
    return streams


BUILDS = [
    """
    import pandas as pd, shardmill
    frame = pd.DataFrame({"x": [1.0, 2.0, 6.0], "word": ["a", "b", "a"]})
    assert shardmill.save(frame, "saved").splits == {"train": 3}
    frame.to_csv("a.csv", index=False)
    shardmill.build("a.csv", "plain")
    """,
    """
    factor = 10
    def scale(table):
        return {"y": table["x"].to_numpy() * factor}
    spec = {"source": "a.csv", "map": scale, "filter": lambda row: row["x"] > 1}
    for workers in (1, 2):
        assert shardmill.build(spec, "mapped", workers=workers).to_pandas().y.tolist() == [20, 60]
    """,
    """
    from shardmill.extend import Step
    class Center(Step):
        def summarize(self, values):
            return {"sum": values.sum(), "count": len(values)}
        def merge(self, a, b):
            return {name: a[name] + b[name] for name in a}
        def apply(self, values, summary):
            return values - summary["sum"] / summary["count"]
    transforms = {"x": Center, "word": "vocabulary"}
    built = shardmill.build({"source": "a.csv", "transforms": transforms}, "centered")
    assert built.to_pandas().x.tolist() == [-2, -1, 3]
    """,
    """
    def preprocessing_fn(inputs):
        import tensorflow_transform as tft
        return {"x": inputs["x"] - tft.min(inputs["x"])}
    built = shardmill.build({"source": "a.csv", "preprocessing_fn": preprocessing_fn}, "analyzed")
    assert built.to_pandas().x.tolist() == [0, 1, 5]
    """,
    """
    import numpy as np
    from shardmill.beam_pipelines import launch
    pd.DataFrame({"x": np.random.default_rng(0).random(1_800_000)}).to_parquet("large.parquet")
    launch._drive = None  # So that only a child process can build it.
    assert shardmill.build("large.parquet", "large", workers=2).splits == {"train": 1_800_000}
    """,
    """
    import shutil
    import apache_beam as beam
    from shardmill.beam_pipelines import BuildDataset
    with beam.Pipeline("FnApiRunner") as pipeline:
        pipeline | beam.Create([{"x": 4.0}]) | BuildDataset({"map": scale}, "piped")
    assert shardmill.open("piped").to_pandas().y.tolist() == [40]
    shutil.rmtree(pipeline.local_tempdir)
    """,
]


def test_every_kind_of_build_works_in_a_kernel_and_prints_nothing(tmp_path):
    assert "".join(run_cells(tmp_path, BUILDS).values()) == ""


def as_cell(snippet):
    if named := re.match(r"# (\w+\.yaml)\n", snippet.code):
        return f"%%writefile {named[1]}\n{snippet.code}"
    if snippet.language == "sh":
        return "".join(f"!{line}\nassert _exit_code == 0\n" for line in snippet.code.splitlines())
    assert snippet.language == "python"
    return snippet.code


def test_the_tutorial_runs_from_start_to_end_in_a_kernel(tmp_path):
    snippets = MANUAL["tutorial.md"].snippets
    cells = [as_cell(snippet) for snippet in snippets if snippet.language != "text"]
    streams = run_cells(tmp_path, [*cells, "assert accuracy > 0.9"])
    for promised in (snippet.code for snippet in snippets if snippet.language == "text"):
        assert promised in streams["stdout"]
    # TensorFlow tells where `export` has saved the model.
    assert re.fullmatch(r"(INFO.*/served/assets\n)?", without_tensorflows_log(streams["stderr"]))
