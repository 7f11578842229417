"""A failed analysis gives its cause, not the errors that were wrapped around it."""

import numpy as np
import pytest
import tensorflow as tf
from apache_beam.internal.cloudpickle import cloudpickle

from shardmill import ShardmillError
from shardmill.schemas.dtypes import INT64
from shardmill.schemas.features import Feature, RowSchema
from shardmill.schemas.spec.file import spec_from_dict
from shardmill.transforms.tft.failures import root_cause
from shardmill.transforms.tft.user_tracing import Adapter
from shardmill.user_code.references import CodeFinder
from tests.building import build_data, column

FIX = "untracked resource.*tft.make_and_track_object"


class Encoder(tf.Module):
    def __init__(self):
        self.table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(["x"], [1]), 0)
        self.embed = tf.function(self.table.lookup, [tf.TensorSpec([None], tf.string)], False)


def find_code(reference, folder):
    return CodeFinder(spec_from_dict({}, {}, folder)).find(reference, "spec", "preprocessing_fn")


def wrapped(error, *messages):
    for message in messages:
        outer = RuntimeError(message)
        outer.__cause__, error = error, outer
    return error


@pytest.mark.parametrize("cause", [TypeError("cannot pickle a lock"), ShardmillError("mend it")])
def test_the_cause_is_found_under_every_wrapper(cause):
    error = wrapped(cause, "Unable to pickle fn f", "Failed to apply: CreateSavedModel")
    assert root_cause(error, "spec") is cause


@pytest.mark.parametrize(
    "error", [wrapped(KeyError("k"), "the user's own words"), RuntimeError("Failed to apply: X")]
)
def test_an_error_that_is_no_wrapper_is_its_own_cause(error):
    assert root_cause(error, "spec") is error


@pytest.mark.parametrize("failing", ["pickling", "saving"])
def test_tensorflows_errors_for_an_untracked_resource_get_the_fix(tmp_path, failing):
    encoder, module = Encoder(), tf.Module()
    module.call = tf.function(lambda words: encoder.embed(words), [tf.TensorSpec([1], tf.string)])
    with pytest.raises((AssertionError, tf.errors.OpError)) as raised:
        if failing == "pickling":
            cloudpickle.dumps(encoder.table.resource_handle)
        else:
            tf.saved_model.save(module, tmp_path)
    with pytest.raises(ShardmillError, match=f"^spec.yaml, line 2: .*{FIX}"):
        raise root_cause(wrapped(raised.value, "Failed to apply: X"), "spec.yaml, line 2")


def test_a_mistake_in_the_function_points_at_its_line():
    def preprocessing_fn(inputs):
        return {"x": inputs["agee"]}

    adapter = Adapter(preprocessing_fn, RowSchema((Feature("age", INT64),)), ())
    with pytest.raises(KeyError) as raised:
        adapter.function({"age": tf.constant([1], tf.int64)})
    with pytest.raises(
        ShardmillError,
        match=r'test_failures.py, line \d+: .*Did you mean "age"',
    ):
        raise find_code(preprocessing_fn, ".").failure(raised.value)


def test_a_mistake_in_a_file_that_the_function_imports_points_at_its_line(tmp_path):
    (tmp_path / "features.py").write_text("import unsound_sibling")
    (tmp_path / "unsound_sibling.py").write_text("BUCKETS = 4\nraise ValueError('mind the gap')")
    with pytest.raises(ShardmillError, match=r"sibling.py, line 2: .*ValueError: mind the gap"):
        find_code("features.py:preprocessing_fn", str(tmp_path)).load()


@pytest.mark.slow
def test_a_build_explains_a_model_that_was_loaded_outside_the_function(tmp_path):
    tf.saved_model.save(Encoder(), tmp_path / "encoder")
    (tmp_path / "features.py").write_text(
        "import tensorflow as tf\n"
        f"model = tf.saved_model.load('{tmp_path}/encoder')\n"
        "def preprocessing_fn(inputs):\n"
        "    return {'id': model.embed(inputs['word'])}\n"
    )
    with pytest.raises(ShardmillError, match=FIX):
        build_data(tmp_path, {"word": ["x"]}, preprocessing_fn=f"{tmp_path}/features.py")


def projecting(make_weights):
    def preprocessing_fn(inputs):
        import tensorflow_transform as tft

        def make():
            module = tf.Module()
            module.weight = tf.Variable(make_weights())
            return module

        projected = inputs["x"] * tft.make_and_track_object(make, "projection").weight
        return {"x": tft.scale_to_0_1(projected), "noise": tf.random.uniform(tf.shape(projected))}

    return preprocessing_fn


@pytest.mark.slow
def test_random_weights_are_the_same_in_fitting_and_in_writing(tmp_path):
    function = projecting(lambda: 9 * tf.random.uniform([]) + np.float32(np.random.rand()))
    built = build_data(tmp_path, {"x": [1.0, 2.0, 3.0]}, preprocessing_fn=function)
    assert column(built, "x") == pytest.approx([0, 0.5, 1], abs=1e-6)
    assert built.transform({"x": [1.0]})["noise"][0] != column(built, "noise")[0]


@pytest.mark.slow
def test_weights_that_no_seed_can_fix_are_refused(tmp_path):
    function = projecting(lambda: np.random.default_rng().random(dtype=np.float32))
    with pytest.raises(ShardmillError, match="other weights each time"):
        build_data(tmp_path, {"x": [1.0, 2.0]}, preprocessing_fn=function)
