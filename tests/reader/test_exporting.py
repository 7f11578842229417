"""An export's refusals. `tests/transforms/test_serving.py` compares its answers, step by step."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.reader.samples import feature, stored


@pytest.fixture(scope="module")
def signatures(tmp_path_factory):
    folder = tmp_path_factory.mktemp("exporting")
    columns = {feature("n", "int8"): [1], feature("größe", "float32"): [2]}
    inputs = {name: keras.Input((), name=name) for name in ("n", "größe")}
    model = keras.Model(inputs, keras.ops.stack(list(inputs.values()), 1))
    stored(folder / "data", columns).export(model, folder / "served")
    return tf.saved_model.load(folder / "served").signatures


def refusal(signature, **inputs):
    with pytest.raises(tf.errors.InvalidArgumentError) as caught:
        signature(**{name: tf.constant(values) for name, values in inputs.items()})
    return caught.value.message


def example(n, size):
    message = tf.train.Example()
    message.features.feature["n"].int64_list.value.extend(n)
    message.features.feature["größe"].float_list.value.extend(size)
    return message.SerializeToString()


@pytest.mark.parametrize(
    ("n", "size", "message"),
    [
        ([1], [], "[The required feature `größe` is missing. Rows:] [1]"),
        ([300], [2], "[`n` doesn\u2019t fit int8. Rows:] [1]"),
    ],
)
def test_a_wrong_example_is_explained_without_escapes(signatures, n, size, message):
    examples = [example([1], [2]), example(n, size)]
    assert message in refusal(signatures["serving_examples"], examples=examples)


def test_inputs_of_different_lengths_are_explained_without_escapes(signatures):
    found = refusal(signatures["serving_default"], n=np.int8([1, 2]), gr__e=[2.0])
    assert "for each of `n`, `größe`. They have] [2 1]" in found
