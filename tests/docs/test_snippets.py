"""Runs every snippet of the manual, but for those that NOT_RUN names.

A page's snippets run in order, in one folder and one namespace. A section's scene supplies the files
and names that it takes for granted, and checks what its text promises.
"""

import contextlib
import itertools
import os
import re
from unittest import mock

import pytest

from shardmill.beam_pipelines.runners.flags import check_flags
from shardmill.cli import commands
from tests.docs import scenes_of_building, scenes_of_events, scenes_of_training, scenes_over_time  # noqa: F401
from tests.docs.pages import MANUAL, ROOT
from tests.docs.props import SCENES
from tests.docs.session import Session

pytestmark = pytest.mark.slow

# By how the snippet begins.
NOT_RUN = {
    "./run_local.sh": "sets up an environment with pip",
    "python -m benchmarks.": "takes minutes of an idle machine",
    "python examples/frameworks/": "tests/reader/test_frameworks.py runs these scripts",
    "import tensorflow_data_validation": "needs an environment of its own",
    "shardmill build 'gs://bucket/raw/*.csv'": "needs a cloud",
    "python deploy/flink/cluster.py": "starts a cluster",
    "shardmill build spec.yaml --output s3://": "needs a cluster",
    "shardmill build spec.yaml --output gs://bucket/clicks \\": "needs Dataflow",
    "from apache_beam.io import ReadFromBigQuery": "needs BigQuery",
    "pip freeze --exclude shardmill": "needs Docker and Dataflow",
}
SNIPPETS = [snippet for page in MANUAL.values() for snippet in page.snippets]


def is_listed(snippet):
    return snippet.code.startswith(tuple(NOT_RUN))


@pytest.fixture
def session(tmp_path, monkeypatch):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    # The command takes the process for its own, which this one is not.
    monkeypatch.setattr("shardmill.graphs.lean_imports.claim_process", lambda: None)
    # Importing tensorflow-transform sets TF_USE_LEGACY_KERAS, which later tests must not inherit.
    with mock.patch.dict(os.environ):
        yield Session()


@pytest.mark.parametrize("name", [name for name, page in MANUAL.items() if page.snippets])
def test_a_pages_snippets_run(name, session):
    runnable = itertools.filterfalse(is_listed, MANUAL[name].snippets)
    for section, group in itertools.groupby(runnable, lambda snippet: snippet.section):
        session.begin(list(group))
        with SCENES.get(f"{name}#{section}", contextlib.nullcontext)(session):
            session.run()
        session.check_outputs()


@pytest.mark.parametrize("snippet", list(filter(is_listed, SNIPPETS)), ids=str)
def test_a_snippet_that_cannot_run_names_real_files_and_options(snippet):
    if snippet.language == "python":
        compile(snippet.code, str(snippet), "exec")
        return
    for words in snippet.commands():
        for word in words:
            if word.startswith(("./", "deploy/", "examples/")):
                assert (ROOT / word).exists()
            elif re.fullmatch(r"benchmarks\.\w+", word):
                assert (ROOT / f"{word.replace('.', os.sep)}.py").exists()
        if "shardmill" in words and words[0] != "pip":
            name, *args = words[words.index("shardmill") + 1 :]
            args += ["--output", "out"] if "..." in args else []
            context = commands.commands[name].make_context(name, args)
            check_flags(context.meta.get("beam_args", []))


def test_every_exception_and_scene_still_has_its_snippet():
    unused = [start for start in NOT_RUN if not any(s.code.startswith(start) for s in SNIPPETS)]
    assert unused == []
    assert set(SCENES) <= {f"{s.page}#{s.section}" for s in SNIPPETS if not is_listed(s)}
