"""`output: {transform_fn: false}`: builds, appends and serving with no SavedModel."""

import subprocess
import sys
from pathlib import Path

import pytest
import tensorflow as tf
import yaml

import shardmill
from shardmill import ShardmillError
from tests.building import build_data, rows_of

TRANSFORMS = {
    "x": [{"impute": "median"}, "log1p", "z_score"],
    "city": [{"vocabulary": {"grow": 2}}],
    "rate": {"from": "city", "steps": [{"target_encode": "y"}]},
    "words": {"from": "city", "steps": [{"tokenize": "character"}, "count_encode", {"pad": 3}]},
    "twice": {"compute": "id * 2"},
}
_BUILDER = """
import sys
import shardmill
for append in (False, True):
    spec = {"source": f"{sys.argv[1]}/{int(append)}.csv"} if append else f"{sys.argv[1]}/spec.yaml"
    dataset = shardmill.build(spec, f"{sys.argv[1]}/without", append=append)
dataset.transformer()({"id": 1, "x": 2.0, "city": "a"})
assert "tensorflow" not in sys.modules
"""


@pytest.mark.slow
def test_a_table_builds_appends_and_serves_without_tensorflow_and_still_exports(tmp_path):
    rows = [f"{at},{at or ''},{'ab'[at % 2]},{at % 3}" for at in range(12)]
    (tmp_path / "0.csv").write_text("\n".join(["id,x,city,y", *rows]))
    (tmp_path / "1.csv").write_text("id,x,city,y\n20,3,new,1\n")
    spec = {"source": str(tmp_path / "0.csv"), "transforms": TRANSFORMS, "label": "y"}
    (tmp_path / "spec.yaml").write_text(yaml.safe_dump(spec | {"output": {"transform_fn": False}}))
    subprocess.run([sys.executable, "-c", _BUILDER, tmp_path], check=True)
    shardmill.build(spec, tmp_path / "with")
    usual = shardmill.build({"source": str(tmp_path / "1.csv")}, tmp_path / "with", append=True)

    dataset = shardmill.open(tmp_path / "without")
    assert not list(Path(tmp_path, "without").rglob("saved_model.pb"))
    assert rows_of(dataset) == rows_of(usual)
    dataset.export(None, tmp_path / "served")
    served = tf.saved_model.load(tmp_path / "served")
    given = {"id": tf.constant([20], tf.int64), "x": tf.constant([3], tf.int64)}
    made = served.signatures["serving_default"](**given, city=tf.constant(["new"]))
    expected = {name: value for name, value in rows_of(dataset)[-1].items() if name != "y"}
    assert {name: tensor.numpy()[0].tolist() for name, tensor in made.items()} == expected
    assert expected["city"] == 2


def test_a_step_that_needs_tensorflow_needs_the_transform_fn(tmp_path):
    spec = {"transforms": {"s": "normalize"}, "output": {"transform_fn": False}}
    with pytest.raises(ShardmillError, match="`normalize` runs only in TensorFlow"):
        build_data(tmp_path, {"s": ["A"]}, **spec)
    assert rows_of(build_data(tmp_path, {"s": ["A"]}, **spec | {"output": {}})) == [{"s": "a"}]
