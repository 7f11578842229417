"""Every lowered step gives the same bits on NumPy as on TensorFlow."""

import itertools

import numpy as np
import pyarrow as pa
import pytest
import tensorflow as tf

from shardmill.graphs.lowering import Lowered
from shardmill.graphs.numpy import backend as numpy_backend
from shardmill.graphs.numpy import text as numpy_text
from shardmill.graphs.tf import backend as tf_backend
from shardmill.graphs.values import Tensors, specs_of, to_array, to_arrays, to_tensor
from shardmill.transforms.steps import STEPS
from tests.graphs.step_cases import CASES, DTYPES, suited


def bits(batch, faults):
    """Everything that a batch holds, as plain values."""
    arrays = {name: to_array(tensor) for name, tensor in (batch | faults).items()}
    if below := [why for why in faults if "log1p" in why[0]]:
        # The NaN in a refused row, or in the place of a missing value, may have either sign.
        values, offsets = arrays["_values"], arrays.get("_offsets_0")
        is_kept = ~np.repeat(arrays[below[0]], 1 if offsets is None else np.diff(offsets))
        is_kept &= arrays.get("_valid_0" if offsets is None else "_valid_1", True)
        arrays["_values"] = np.where(np.isnan(values) & ~is_kept, np.nan, values)
    return {
        name: array.to_pylist()
        if isinstance(array, pa.Array)
        else (array.dtype.name, array.shape, array.tobytes().hex())
        for name, array in arrays.items()
    }


def on_numpy(step, given, parts):
    def lower(g, batches):
        return step.lower(g, given, *batches)

    run = Lowered(lower, given.features, step.output(given), numpy_backend.NumpyBackend())
    batches = map(to_arrays, given.features, parts)
    made = run(*batches, fold_hashes=np.arange(parts[0].rows) - 1)
    return bits(made.flat(""), made.faults)


def on_tensorflow(step, given, parts, *, traced):
    apply, features = step.kernel(given).apply, given.features

    def run(flats):
        batches = map(Tensors.from_flat, flats, itertools.repeat(""), features)
        made = apply(*batches, fold_hashes=tf.constant(np.arange(parts[0].rows) - 1))
        return made.flat(""), made.faults

    if traced:  # TensorFlow then rewrites the arithmetic.
        run = tf.function(run, [[specs_of(f).flat("") for f in features]], autograph=False)
    return bits(*run([batch.map(to_tensor).flat("") for batch in map(to_arrays, features, parts)]))


def compare(name, dtypes, *, trace_every):
    compared = 0
    for step, given, parts in suited(name, dtypes):
        traced = trace_every and compared % trace_every == 0
        expected = on_tensorflow(step, given, parts, traced=traced)
        assert on_numpy(step, given, parts) == expected, (step, given.feature.describe(), traced)
        compared += 1
    assert compared


@pytest.mark.parametrize("name", CASES)
def test_the_backends_agree_on_the_usual_dtypes(name):
    dates = ["timestamp[ms, Europe/Paris]"] * (name == "date_part")
    compare(name, dates or ["int64", "float32", "string"], trace_every=0)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_the_backends_agree_on_every_dtype_eagerly_and_in_a_graph(name):
    compare(name, DTYPES, trace_every=7)


def test_every_lowered_step_is_compared():
    assert CASES.keys() == {name for name, step in STEPS.items() if not step.needs_tensorflow()}


def test_the_backends_have_the_same_operations():
    assert numpy_backend.OPERATIONS.keys() == tf_backend.OPERATIONS.keys()


def test_tensorflow_hashes_alike_where_pyfarmhash_is_not_installed(monkeypatch):
    text = pa.array([b"", b"a\0\xff", b"x" * 200, b""], pa.large_binary())
    expected = numpy_text.hash_bucket(text, buckets=2**61 - 1).tolist()
    monkeypatch.setattr(numpy_text, "_HAS_FARMHASH", False)
    assert numpy_text.hash_bucket(text, buckets=2**61 - 1).tolist() == expected
    assert numpy_text.hash_bucket(text[:0], buckets=7).tolist() == []
