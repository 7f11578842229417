"""Every analyzer and mapper gives what it gives in tensorflow-transform's own pipeline."""

import gzip
import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import shardmill
from tests.building import build_data, new_output

pytestmark = pytest.mark.slow
FUNCTION = Path(__file__).with_name("every_analyzer.py")
# The first is refused, and the others only inspect a function.
LEFT_OUT = {"apply_pyfunc", "get_analyze_input_columns", "get_transform_input_columns"}
# tensorflow-transform averages each batch's L-moments, so these depend on where batches end.
BY_BATCH = {"constant_location", "constant_scale", "constant_h", "gaussian"}


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("analyzers"), np.random.default_rng(0)
    words = [f"w{n}" for n in range(30)] + ["", "two\nlines", "é", "W1"]
    rows = [
        {
            "x": float(np.float32(random.standard_t(5))),
            "n": int(random.integers(25)),
            "word": words[int(random.integers(len(words)))],
            "key": "abc"[int(random.integers(3))],
            "text": " ".join(random.choice(words[:12], random.integers(1, 5))),
        }
        for _ in range(400)
    ]
    (folder / "rows.json").write_text(json.dumps(rows))
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    command = [sys.executable, FUNCTION, folder / "rows.json", folder / "theirs"]
    with subprocess.Popen(command) as oracle, pytest.MonkeyPatch.context() as patch:
        patch.setattr("shardmill.building.inputs.request.PIECE_BYTES", 6000)
        spec = {
            "source": str(folder / "rows.jsonl"),
            "preprocessing_fn": f"{FUNCTION}:preprocessing_fn",
        }
        dataset = shardmill.build(spec, new_output(folder))
    assert oracle.returncode == 0
    return dataset, folder / "theirs"


def test_the_function_uses_all_that_is_public(built):
    public = json.loads((built[1] / "facts.json").read_text())["public"]
    used = re.findall(r"tft\.(?:experimental\.)?(\w+)\(", FUNCTION.read_text())
    assert set(public) - set(used) == LEFT_OUT


def test_every_output_is_the_same(built):
    ours, theirs = built[0].to_numpy(), np.load(built[1] / "rows.npz", allow_pickle=True)
    assert set(ours) == set(theirs)
    for name, expected in theirs.items():
        if expected.dtype.kind == "f":
            error = 0.1 if name in BY_BATCH else 1e-4
            np.testing.assert_allclose(ours[name], expected, error, error, err_msg=name)
        else:
            np.testing.assert_array_equal(ours[name], expected, name)


def test_every_vocabulary_has_the_same_bytes(built):
    def files(folder):
        return {
            path.name: gzip.decompress(path.read_bytes())
            if ".gz" in path.name
            else path.read_bytes()
            for path in Path(folder, "transform_fn", "assets").iterdir()
        }

    ours, theirs = files(built[0].directory), files(built[1])
    # That one holds means and variances, which may be rounded otherwise.
    assert len(ours.pop("by_key").splitlines()) == len(theirs.pop("by_key").splitlines()) == 3
    assert ours == theirs
    assert built[0].vocabulary("other_name") == theirs["unread"].decode().split()


def test_ids_are_counted_as_in_the_transformed_schema(built):
    expected = json.loads((built[1] / "facts.json").read_text())["ids"]
    features = built[0]._stored.manifest.schema.features
    assert {feature.name: feature.ids for feature in features if feature.ids} == expected
    assert len(expected) > 10


def test_analyzers_that_change_places_between_traces_are_refused(tmp_path):
    def preprocessing_fn(inputs):
        import tensorflow_transform as tft

        names.reverse()
        return {name: inputs[name] - tft.min(inputs[name]) for name in names}

    names = ["a", "b"]
    with pytest.raises(shardmill.ShardmillError, match="another order each time"):
        build_data(tmp_path, {"a": [1, 2], "b": [3, 4]}, preprocessing_fn=preprocessing_fn)


def test_tables_made_from_files_inside_the_function_move_with_the_dataset(tmp_path):
    (own := tmp_path / "words").write_text("z\nb\n")

    def preprocessing_fn(inputs):
        import tensorflow as tf
        import tensorflow_transform as tft

        def lookup(words, path):
            lines = tf.lookup.TextFileInitializer(path, tf.string, -2, tf.int64, -1)
            table = tf.lookup.StaticHashTable(lines, -1)
            return table.lookup(words), table.size()

        fitted = tft.vocabulary(inputs["w"], vocab_filename="words")
        return {
            "fitted": tft.apply_vocabulary(inputs["w"], fitted, lookup_fn=lookup),
            "given": lookup(inputs["w"], str(own))[0],
        }

    shardmill.build({"preprocessing_fn": preprocessing_fn}, tmp_path / "a", data={"w": list("abb")})
    own.unlink()
    dataset = shardmill.open((tmp_path / "a").rename(tmp_path / "moved"))
    assert dataset.vocabulary("words") == ["b", "a"]
    found = {
        name: ids.numpy().tolist() for name, ids in dataset.transform({"w": ["a", "b"]}).items()
    }
    assert found == {"fitted": [1, 0], "given": [-1, 1]}
