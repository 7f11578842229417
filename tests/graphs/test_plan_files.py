"""The stored plan: its files, and serving and appending through it."""

import json
import subprocess
import sys

import pytest

from shardmill.graphs.lowering import batch_input
from shardmill.graphs.numpy.backend import OPERATIONS, NumpyBackend
from shardmill.graphs.plan import Builder
from shardmill.graphs.plan_files import load_plan, save_plan
from shardmill.graphs.values import to_arrays
from shardmill.schemas.errors import DamagedError
from tests.building import build_data, rows_of
from tests.docs.pages import MANUAL
from tests.graphs.step_cases import CASES, suited
from tests.graphs.test_backends import bits

_SERVER = """
import json, sys
class Absent:
    def find_spec(self, name, *rest):
        if name in ("tensorflow", "tensorflow_metadata", "apache_beam", "pandas"):
            raise ModuleNotFoundError(name, name=name)
sys.meta_path.insert(0, Absent())
import shardmill
transformer = shardmill.open(sys.argv[1]).transformer(["x", "city", "hashed"])
made = [transformer({"x": 2.0, "city": "b"}) for _ in range(2)]
try:
    transformer({"x": -5.0, "city": "b"})
except shardmill.ShardmillError as error:
    print(json.dumps([[{n: v.item() for n, v in row.items()} for row in made], str(error)]))
"""


@pytest.mark.parametrize("name", sorted(CASES.keys() - {"target_encode"}))
def test_a_loaded_plan_gives_what_the_saved_one_gave(name, tmp_path):
    dtypes = ["bfloat16", "string", "int8", "date"]
    for step, given, parts in list(suited(name, dtypes))[::5]:
        g, inputs = Builder(), {}
        for feature, own in zip(given.features, parts, strict=True):
            inputs |= to_arrays(feature, own).flat(feature.name)
        made = step.lower(g, given, *(batch_input(g, f.name, f) for f in given.features))
        plan = g.plan(made.flat("out"))
        loaded = load_plan(str(tmp_path), save_plan(plan, str(tmp_path)))
        before, after = (NumpyBackend().function(own)(inputs) for own in (plan, loaded))
        assert bits(after, {}) == bits(before, {})


@pytest.mark.parametrize("name", ["plan.json", "plan.arrow"])
def test_an_edited_or_lost_file_is_refused(name, tmp_path):
    g = Builder()
    digest = save_plan(g.plan({"y": g.constant(1) + 2}), str(tmp_path))
    path = tmp_path / "assets.extra" / name
    path.write_bytes(path.read_bytes() + b" ")
    with pytest.raises(DamagedError, match="doesn't match its hash"):
        load_plan(str(tmp_path), digest)
    path.unlink()
    with pytest.raises(DamagedError, match="can't be read"):
        load_plan(str(tmp_path), digest)


def test_the_manual_lists_every_operation():
    stored = OPERATIONS.keys() - {"unstack"} | {
        "input",
        "constant",
        "item",
        "lookup",
        "lookup_file",
    }
    assert stored - set(MANUAL["format.md"].code_spans) == set()


@pytest.mark.slow
def test_a_transformer_needs_no_tensorflow_for_the_features_that_dont(tmp_path):
    transforms = {
        "x": ["log1p", "z_score"],
        "city": [{"vocabulary": {"grow": 2}}],
        "hashed": {"from": "city", "steps": [{"hash_bucket": 99}]},
        "clean": {"from": "city", "steps": ["normalize", "vocabulary"]},
    }
    pytest.importorskip("farmhash")
    dataset = build_data(tmp_path, {"x": [1.0, 2.0], "city": ["a", "b"]}, transforms=transforms)
    served = subprocess.run(
        [sys.executable, "-c", _SERVER, dataset.directory],
        capture_output=True,
        text=True,
        check=False,
    )
    assert served.returncode == 0, served.stderr
    made, error = json.loads(served.stdout)
    assert made == [{n: v for n, v in rows_of(dataset)[1].items() if n != "clean"}] * 2
    assert "is not above -1" in error
