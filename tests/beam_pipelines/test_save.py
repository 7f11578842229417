import collections
import datetime
import decimal
import itertools

import ml_dtypes
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import tensorflow as tf
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import shardmill
from shardmill import ShardmillError
from shardmill.records.files import storage
from tests.building import build_data, column, new_output, plain, rows_of, types_of

Pair = collections.namedtuple("Pair", ["left", "right"])
NUMBERS = [
    "bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64",
    "float16", "bfloat16", "float32", "float64", "complex64", "complex128",
]  # fmt: skip


def saved(tmp_path, data, **options):
    return shardmill.save(data, new_output(tmp_path), **options)


def bits(value):
    """What must come back: dtype, shape and bytes of a tensor and of each of its components."""
    parts = [part.numpy() if tf.is_tensor(part) else part for part in tf.nest.flatten(value, True)]
    tensors = [np.asarray(part, object if isinstance(part, bytes) else None) for part in parts]
    return [
        (str(t.dtype), t.shape, t.tolist() if t.dtype == object else t.tobytes()) for t in tensors
    ]


@st.composite
def values_of(draw, dtype, shape):
    count = int(np.prod(shape))
    if dtype == "string":
        return np.array(
            draw(st.lists(st.binary(max_size=3), min_size=count, max_size=count)), object
        ).reshape(shape)
    if dtype == "bool":
        return draw(arrays(bool, shape))
    size = count * np.dtype(dtype).itemsize
    return np.frombuffer(draw(st.binary(min_size=size, max_size=size)), dtype).reshape(shape)


@st.composite
def leaves(draw, rows):
    """A type spec, and a value of it for each row."""
    dtype = draw(st.sampled_from([*NUMBERS, "string"]))
    kind = draw(st.sampled_from(["dense", "dense", "ragged", "sparse"]))
    size = st.integers(0, 3)
    dims = draw(st.lists(st.none() | size, min_size=kind != "dense", max_size=3))
    values = []
    if kind == "ragged":
        depth, inner = draw(st.integers(1, 3)), draw(st.lists(st.integers(1, 2), max_size=1))
        splits = draw(st.sampled_from([tf.int32, tf.int64]))
        for _ in range(rows):
            count, lengths = draw(size), []
            for _ in range(depth):
                lengths.append(
                    tf.constant(draw(st.lists(size, min_size=count, max_size=count)), splits)
                )
                count = int(sum(lengths[-1]))
            flat = tf.constant(draw(values_of(dtype, (count, *inner))), dtype)
            values.append(tf.RaggedTensor.from_nested_row_lengths(flat, lengths))
        return tf.RaggedTensorSpec([None] * (depth + 1) + inner, dtype, depth, splits), values
    for _ in range(rows):
        shape = tuple(draw(size) if dim is None else dim for dim in dims)
        if kind == "dense":
            values.append(tf.constant(draw(values_of(dtype, shape)), dtype))
        else:
            indices = np.argwhere(draw(arrays(bool, shape)))
            values.append(
                tf.SparseTensor(
                    indices, tf.constant(draw(values_of(dtype, (len(indices),))), dtype), shape
                )
            )
    return (tf.TensorSpec if kind == "dense" else tf.SparseTensorSpec)(dims, dtype), values


@st.composite
def datasets(draw):
    rows = draw(st.integers(1, 3))
    found = [draw(leaves(rows)) for _ in range(5)]
    arrange = draw(st.sampled_from([
        lambda a, b, c, d, e: (a, b, c, d, e),
        lambda a, b, c, d, e: ({"x": a, "y/z": {"w": b}}, Pair(c, (d,)), e),
        lambda a, b, c, d, e: {"p": Pair(a, b), "q": c, "7": d, "r": e},
        lambda a, *_: a,
    ]))  # fmt: skip
    return arrange(*(spec for spec, _ in found)), [
        arrange(*row) for row in zip(*(values for _, values in found), strict=True)
    ]


@pytest.mark.slow
@settings(max_examples=20, phases=[Phase.generate])
@given(datasets())
def test_any_element_comes_back_bit_for_bit_through_load_and_rows(tmp_path_factory, case):
    spec, elements = case
    source = tf.data.Dataset.from_generator(lambda: iter(elements), output_signature=spec)
    dataset = saved(tmp_path_factory.mktemp("any"), source)
    loaded = dataset.load()
    assert loaded.element_spec == dataset.element_spec == spec
    assert loaded.cardinality() == len(elements)
    assert [bits(element) for element in loaded] == [bits(element) for element in elements]
    for row, element in zip(dataset.rows(), elements, strict=True):
        for found, given_value in zip(
            tf.__internal__.nest.flatten_up_to(spec, row), tf.nest.flatten(element), strict=True
        ):
            if isinstance(given_value, tf.RaggedTensor):
                np.testing.assert_equal(plain(found), given_value.to_list())
            else:
                assert bits(
                    tuple(found) if isinstance(given_value, tf.SparseTensor) else found
                ) == bits(given_value)
    # Protobuf's own parser reads each record and writes as many bytes back, and TensorFlow's finds
    # the same lists in it.
    kinds = {"int64_list": tf.int64, "float_list": tf.float32, "bytes_list": tf.string}
    for record in tf.data.TFRecordDataset(dataset.files(), "GZIP").as_numpy_iterator():
        example = tf.train.Example.FromString(record)
        assert example.ByteSize() == len(record)
        lists = {key: (f.WhichOneof("kind"), f) for key, f in example.features.feature.items()}
        parsed = tf.io.parse_single_example(
            record, {key: tf.io.RaggedFeature(kinds[kind]) for key, (kind, _) in lists.items()}
        )
        for key, (kind, feature) in lists.items():
            np.testing.assert_equal(
                parsed[key].numpy().tolist(), list(getattr(feature, kind).value)
            )


def test_batches_of_unknown_shape_and_length_come_back_with_their_spec_and_a_count(
    tmp_path, small_pieces
):
    batches = [
        (np.full((n % 3 + 1, n % 5, 9), n, "float32"), np.arange(n % 3 + 1, dtype="float32"))
        for n in range(70)
    ]
    spec = (tf.TensorSpec([None, None, 9]), tf.TensorSpec([None]))
    loaded = saved(
        tmp_path, tf.data.Dataset.from_generator(lambda: iter(batches), output_signature=spec)
    ).load()
    assert (loaded.element_spec, len(loaded)) == (spec, 70)
    assert [bits(element) for element in loaded] == [bits(batch) for batch in batches]


def test_extreme_numbers_are_exact_also_beside_transforms(tmp_path):
    values = {
        "f": np.array([0.1, 16777217.0, 1e300]),
        "u": np.array([2**64 - 1, 0, 2**63], "uint64"),
        "h": np.array([[1.5], [-0.0], [np.inf]], ml_dtypes.bfloat16),
        "c": np.array([1 + 2j, 0, -1j], "complex64"),
        "t": np.array(["1969-12-31T23:59:59.000000001"] * 3, "datetime64[ns]"),
        "n": np.array([1, 2, 3], "int8"),
    }
    dataset = build_data(
        tmp_path, values, transforms={"scaled": {"from": "n", "steps": ["min_max"]}}
    )
    for found in (dataset.to_numpy(), dataset.transform(values)):
        assert {name: np.asarray(found[name]).tobytes() for name in values} == {
            n: v.tobytes() for n, v in values.items()
        }
        assert np.asarray(found["scaled"]).tolist() == [0, 0.5, 1]


def test_large_uint8_and_float64_tensors_are_stored_as_raw_bytes(tmp_path):
    values = {"image": np.full((1, 20, 20), 200, "uint8"), "wave": np.linspace(0, 1, 50)[None]}
    (record,) = tf.data.TFRecordDataset(saved(tmp_path, values).files(), "GZIP").as_numpy_iterator()
    stored = tf.train.Example.FromString(record).features.feature
    assert {name: stored[name].bytes_list.value[0] for name in stored} == {
        n: v.tobytes() for n, v in values.items()
    }


def test_empty_and_missing_lists_differ_also_in_a_shard_of_only_empty_ones(tmp_path):
    dataset = build_data(tmp_path, pa.table({"x": [[], [1.5], None]}), output={"shards": 3})
    assert column(dataset, "x") == [[], [1.5], None]
    assert dataset.rows()[0]["x"].dtype == np.float64


def test_a_dataframe_keeps_its_dtypes_and_its_named_index(tmp_path):
    frame = pd.DataFrame(
        {
            "count": pd.array([2**53 + 1, None], "Int64"),
            "x": np.array([0.5, np.nan], "float32"),
            "kind": pd.Categorical(["a", "b"]),
            "text": ["p", None],
            "at": pd.to_datetime(["2020-06-01 12:00", None])
            .tz_localize("Asia/Tokyo")
            .as_unit("ms"),
            "vector": [np.ones(3, "int16"), np.zeros(3, "int16")],
            "cost": [decimal.Decimal("12.34"), decimal.Decimal("0.50")],
            5: [True, False],
        },
        index=pd.Index([10, 20], name="key"),
    )
    dataset = saved(tmp_path, frame)
    assert types_of(dataset) == {
        "key": "int64", "count": "int64?", "x": "float32", "kind": "string", "text": "string?",
        "at": "timestamp[ms, Asia/Tokyo]?", "vector": "int16 [3]", "cost": "decimal(4, 2)", "5": "bool",
    }  # fmt: skip
    back = dataset.to_pandas().set_index("key")
    for name in ("count", "x", "at", "cost"):
        pd.testing.assert_series_equal(back[name], frame[name])


def test_rows_of_python_values_keep_their_nests_and_may_vary_in_shape(tmp_path, small_pieces):
    def rows():
        reused = {}
        for n in range(30):
            reused |= {
                "image": np.full((2, n // 20 + 1), n, "uint8"),
                "day": datetime.date(2020, 1, n + 1),
                "note": "x" if n > 25 else None,
            }
            yield reused, Pair([[n], []], np.float32(n))

    dataset = saved(tmp_path, rows())
    assert types_of(dataset) == {
        "0/image": "uint8 [2, ?]",
        "0/day": "date",
        "0/note": "string?",
        "1/left": "ragged int64 [?, ?]",
        "1/right": "float32",
    }
    assert rows_of(dataset) == [plain(row) for row in rows()]
    assert dataset.rows()[3][1].right == 3


def test_nests_of_arrays_are_sliced_along_their_first_axis(tmp_path):
    dataset = saved(
        tmp_path, ({"a": np.eye(2), "r": tf.ragged.constant([[1], []])}, tf.constant(["x", "y"]))
    )
    assert rows_of(dataset) == [[{"a": [1, 0], "r": [1]}, b"x"], [{"a": [0, 1], "r": []}, b"y"]]
    assert rows_of(saved(tmp_path, np.arange(4).reshape(2, 2))) == [[0, 1], [2, 3]]
    with pytest.raises(ShardmillError, match='"a" has 2, "b" has 1'):
        saved(tmp_path, {"a": [1, 2], "b": [1]})


def test_optional_elements_are_optional_features(tmp_path):
    def maybe(n):
        spec = tf.TensorSpec([2], tf.int64)
        return tf.cond(
            n > 0,
            lambda: tf.experimental.Optional.from_value(tf.fill([2], n)),
            lambda: tf.experimental.Optional.empty(spec),
        )

    assert rows_of(saved(tmp_path, tf.data.Dataset.range(2).map(maybe))) == [None, [1, 1]]


@pytest.mark.parametrize(
    "endless",
    [
        lambda: tf.data.Dataset.range(3).repeat(),
        lambda: tf.data.Dataset.range(3).repeat().filter(lambda n: n > 0),
        itertools.count,
    ],
)
def test_endless_data_is_refused(tmp_path, endless):
    with pytest.raises(ShardmillError, match="infinite|never ends"):
        saved(tmp_path, endless())
    assert not list(tmp_path.iterdir())


def test_a_row_that_breaks_the_spec_is_named_with_its_feature(tmp_path):
    def rows():
        for n in range(50):
            yield {"fine": n, "x": np.zeros(3 if n == 41 else 2, "float32")}

    spec = {"fine": tf.TensorSpec([], tf.int64), "x": tf.TensorSpec([2])}
    with pytest.raises(ShardmillError, match='row 41, feature "x"'):
        saved(tmp_path, tf.data.Dataset.from_generator(rows, output_signature=spec))
    with pytest.raises(ShardmillError, match='row 41, feature "x"'):
        build_data(tmp_path, rows(), features={"x": {"shape": [2]}})
    with pytest.raises(ShardmillError, match='row 1, feature "x".*"object" can\'t be stored'):
        saved(tmp_path, [{"x": 1}, {"x": object()}])
    with pytest.raises(ShardmillError, match="row 2: the first row has a tuple"):
        saved(tmp_path, [(1, 2), (3, 4), (5,)])


@pytest.mark.slow
def test_save_keeps_the_other_splits_and_save_splits_replaces_them(tmp_path):
    shardmill.save({"x": [1, 2], "y": ["a", "b"]}, tmp_path)
    dataset = shardmill.save({"x": [None, 4]}, tmp_path, split="test")
    assert (rows_of(dataset), rows_of(dataset, "test")) == (
        [{"x": 1, "y": "a"}, {"x": 2, "y": "b"}],
        [{"x": None}, {"x": 4}],
    )
    with pytest.raises(ShardmillError, match='"x" as int64, but the new data has string'):
        shardmill.save({"x": ["text"]}, tmp_path, split="other")
    assert shardmill.save({"x": [7], "y": ["c"]}, tmp_path).splits == {"train": 1, "test": 2}
    assert shardmill.save_splits({"a": [1.5], "b": [2.5, 3.5]}, tmp_path).splits == {"a": 1, "b": 2}


def test_of_two_saves_at_once_the_later_fails_and_no_split_is_lost(tmp_path):
    def rows():
        shardmill.save([1], tmp_path, split="quick")
        yield 2

    with pytest.raises(ShardmillError, match="was written to while this ran"):
        shardmill.save(rows(), tmp_path, split="slow")
    assert shardmill.open(tmp_path).splits == {"quick": 1}


def test_tensorflow_datasets_opens_an_uncompressed_build(tmp_path):
    tfds = pytest.importorskip("tensorflow_datasets")
    rows = [
        {
            "n": np.int32(n),
            "text": f"w{n}",
            "ok": n > 1,
            "m": {"v": np.full(2, n, "float32")},
            "image": np.full((2, 2), n, "uint8"),
            "ids": list(range(n)),
            "maybe": n or None,
        }
        for n in range(40)
    ]
    dataset = build_data(
        tmp_path,
        rows,
        splits={"ratios": {"train": 0.5, "test": 0.5}},
        output={"compression": "none", "shards": 2},
    )
    builder = tfds.builder_from_directory(dataset.directory)
    assert {
        name: split.num_examples for name, split in builder.info.splits.items()
    } == dataset.splits
    found = sorted(
        map(plain, builder.as_dataset(split="train+test").as_numpy_iterator()),
        key=lambda row: row["n"],
    )
    assert found == [
        {k: v for k, v in plain(row).items() if k != "maybe"} | {"text": row["text"].encode()}
        for row in rows
    ]


def test_an_appended_split_is_not_described_to_tensorflow_datasets(tmp_path):
    first = shardmill.build({"output": {"compression": "none"}}, tmp_path, data={"x": [1, 2]})
    both = shardmill.build({}, tmp_path, data={"x": [3]}, append=True)
    described = [storage.exists(f"{d.directory}/dataset_info.json") for d in (first, both)]
    assert described == [True, False]
