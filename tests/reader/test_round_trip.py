"""Every kind, shape and dtype, through every way of reading, against a plain Python model."""

import itertools
import tempfile
from decimal import Decimal

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.reader import samples
from tests.reader.samples import DTYPES, bits, feature, random_row

pytestmark = pytest.mark.filterwarnings("ignore::shardmill.ShardmillWarning")
ROWS = 30


def several(count):
    return st.tuples(*(samples.features(f"f{at}") for at in range(count)))


def columns_of(features, seed=0):
    rng = np.random.default_rng(seed)
    return {f: [random_row(f, rng) for _ in range(ROWS)] for f in features}


def default(f):
    if f.dtype.is_text:
        return np.array(b"", object)
    return np.array(np.nan if f.dtype.family == "float" else 0, f.dtype.numpy)


def filled(f, row, level=0):
    """What tensors hold for a row."""
    if f.kind == "ragged":
        if level == f.rank:
            return default(f) if row is None else row
        return [filled(f, item, level + 1) for item in row or []]
    if row is not None:
        return row
    shape = [dim or 0 for dim in f.shape]
    return ([], [], shape) if f.kind == "sparse" else np.full(shape, default(f), f.dtype.numpy)


def canonical(f, row):
    if f.kind != "sparse" or row is None:
        return bits(row)
    indices, values, shape = row
    return np.asarray(indices).tolist(), bits(values), np.asarray(shape).tolist()


def as_numpy(tensor):
    if isinstance(tensor, tf.SparseTensor):
        return tensor.indices.numpy(), tensor.values.numpy(), tensor.dense_shape.numpy()
    if isinstance(tensor, tf.RaggedTensor):
        values, splits = as_numpy(tensor.values), tensor.row_splits.numpy()
        return [values[start:stop] for start, stop in itertools.pairwise(splits)]
    return tensor.numpy() if isinstance(tensor, tf.Tensor) else tensor


def batched(f, rows):
    rows = [filled(f, row) for row in rows]
    if f.kind != "sparse":
        return bits(rows)
    indices = [[at, *index] for at, row in enumerate(rows) for index in np.asarray(row[0]).tolist()]
    shape = [len(rows), *(max(dims) for dims in zip(*(row[2] for row in rows), strict=True))]
    return indices, bits([value for row in rows for value in row[1]]), shape


def physical(f, value):
    """A natural value back in the model's terms."""
    if isinstance(value, tuple):
        return value.indices, physical(f, value.values), value.dense_shape
    if isinstance(value, list | np.ndarray):
        return [physical(f, item) for item in value] if getattr(value, "ndim", 1) else value[()]
    if value is None:
        return None
    expected = {"string": str, "bytes": bytes, "decimal": Decimal, "duration": np.timedelta64}
    kind = np.datetime64 if f.dtype.is_temporal else f.dtype.numpy.type
    assert isinstance(value, expected.get(f.dtype.family, kind))
    if f.dtype.is_text:
        return value if isinstance(value, bytes) else str(value).encode()
    if f.dtype.family == "decimal":
        return np.int64(int(value * 100))
    return value.astype(np.int64) if f.dtype.is_temporal else value


def spec_of(f):
    dtype = tf.string if f.dtype.is_text else tf.as_dtype(f.dtype.numpy)
    if f.kind != "ragged":
        return (tf.TensorSpec if f.kind == "dense" else tf.SparseTensorSpec)(f.shape, dtype)
    # A list that may be missing has no fixed length.
    shape = [None if at in f.nullable else dim for at, dim in enumerate(f.shape)]
    return tf.RaggedTensorSpec(shape, dtype, f.rank - 1 - f.inner_dims, f.splits_dtype)


def check_elements(read, columns):
    singles = list(read())
    batches = list(read(batch_size=7))
    for f, rows in columns.items():
        found = [canonical(f, as_numpy(row[f.name])) for row in singles]
        assert found == [canonical(f, filled(f, row)) for row in rows], f
        found = [canonical(f, as_numpy(batch[f.name])) for batch in batches]
        assert found == [batched(f, rows[at : at + 7]) for at in range(0, ROWS, 7)], f


def check_numpy(dataset, columns):
    check_elements(dataset.batches, columns)
    rows = dataset.rows()
    for found in (list(rows), [rows[at] for at in range(ROWS)]):
        for f, expected in columns.items():
            values = [canonical(f, physical(f, row[f.name])) for row in found]
            assert values == [canonical(f, row) for row in expected], f
    table, frame = dataset.to_arrow(), dataset.to_pandas()
    table.validate(full=True)
    assert table.shape == frame.shape == (ROWS, len(columns))
    for f, expected in columns.items():
        assert table[f.name].is_null().to_pylist() == [row is None for row in expected], f


def check_tensorflow(dataset, columns):
    specs = {f.name: spec_of(f) for f in columns}
    assert dataset.element_spec == dataset.load().element_spec == specs
    check_elements(dataset.load, columns)


@pytest.mark.slow
@settings(max_examples=60)
@given(several(4), st.integers(0, 9))
def test_rows_and_numpy_batches_hold_what_was_stored(features, seed):
    columns = columns_of(features, seed)
    with tempfile.TemporaryDirectory() as root:
        check_numpy(samples.stored(root, columns, shards=[2, 28]), columns)


@pytest.mark.slow
@settings(max_examples=10)
@given(several(8), st.integers(0, 9))
def test_tensors_hold_what_was_stored_with_the_stored_spec(features, seed):
    columns = columns_of(features, seed)
    with tempfile.TemporaryDirectory() as root:
        check_tensorflow(samples.stored(root, columns, shards=2), columns)


def test_rows_of_no_size_keep_their_known_dimensions(tmp_path):
    inner = feature("inner", "float32", "ragged", [None, 3, None], inner_dims=2)
    columns = columns_of([inner, feature("hollow", shape=[0, 2]), feature("point", kind="sparse")])
    check_tensorflow(samples.stored(tmp_path, columns), columns)


def test_rows_that_share_a_shape_of_no_size_keep_it(tmp_path):
    shapes = [
        ([None, 0], (2, 0)),
        ([None], (0,)),
        ([None, 3], (0, 3)),
        ([0, None], (0, 2)),
        ([None, None, None], (1, 0, 2)),
    ]
    columns = {}
    for at, ((shape, shared), dtype) in enumerate(
        itertools.product(shapes, ["float32", "float64", "bytes"])
    ):
        f = feature(f"f{at}", dtype, shape=shape, stored_shape=shared)
        columns[f] = [np.zeros(shared, f.dtype.numpy)] * ROWS
    dataset = samples.stored(tmp_path, columns)
    check_numpy(dataset, columns)
    check_tensorflow(dataset, columns)
    records = tf.data.TFRecordDataset(dataset.files(), "GZIP")
    for rows in (dataset.load(), dataset.batches(), records.map(dataset.parse)):
        row = next(iter(rows))
        assert [tuple(row[f.name].shape) for f in columns] == [f.stored_shape for f in columns]


@pytest.mark.parametrize(
    ("kind", "shape", "nullable"),
    [
        ("dense", (), (0,)),
        ("dense", (2, 1), ()),
        ("dense", (2,), (0,)),
        ("dense", (None, 2), ()),
        ("ragged", (None,), (0, 1)),
        ("sparse", (None,), ()),
    ],
)
@pytest.mark.slow
def test_every_dtype_is_exact(tmp_path, kind, shape, nullable):
    columns = columns_of([feature(name, name, kind, shape, nullable=nullable) for name in DTYPES])
    dataset = samples.stored(tmp_path, columns)
    check_numpy(dataset, columns)
    check_tensorflow(dataset, columns)


@pytest.mark.slow
@settings(max_examples=8)
@given(several(8), st.sampled_from([None, "longest", "fixed"]), st.sampled_from([None, 7]))
def test_tensorflow_and_numpy_agree_on_padding_and_masks(features, pad, batch_size):
    if pad == "fixed" or (pad and not batch_size):
        varying = [f for f in features if f.kind != "sparse" and not f.is_static]
        pad = {f.name: [4] * f.shape.count(None) for f in varying}
    with tempfile.TemporaryDirectory() as root:
        dataset = samples.stored(root, columns_of(features))
        options = {"batch_size": batch_size, "pad": pad, "masks": True, "remainder": "pad"}
        loaded = dataset.load(**options)
        for tensors, arrays in zip(loaded, dataset.batches(**options), strict=True):
            assert tensors.keys() == arrays.keys()
            for key, tensor in tensors.items():
                assert bits(as_numpy(tensor)) == bits(arrays[key]), key
                if batch_size:
                    assert loaded.element_spec[key].shape[0] == batch_size, key


@pytest.mark.slow
@settings(max_examples=4)
@given(several(8))
def test_parse_gives_the_elements_of_load_from_plain_record_datasets(features):
    columns = columns_of(features)
    with tempfile.TemporaryDirectory() as root:
        dataset = samples.stored(root, columns)
        records = tf.data.TFRecordDataset(dataset.files("train"), "GZIP")

        def read(batch_size=None):
            return (records.batch(batch_size) if batch_size else records).map(dataset.parse)

        check_elements(read, columns)
