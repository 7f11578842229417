"""What each option means. `load` and `batches` take the same ones and must agree."""

import collections
import itertools
import warnings

import numpy as np
import pytest
import tensorflow as tf

import shardmill
from shardmill import ShardmillError, ShardmillWarning
from shardmill.augment import Mixup
from shardmill.reader import step_reader
from shardmill.schemas import nests
from shardmill.schemas.features import RowSchema
from tests.reader.samples import feature, ids, numbered, stored, table_of
from tests.stored import write_dataset

LENGTHS = [3, 0, 5, 1, 4, 2, 7, 6, 9, 8]


@pytest.fixture(params=["load", "batches"])
def read(request):
    return lambda dataset, *split, **options: getattr(dataset, request.param)(*split, **options)


@pytest.fixture(scope="module")
def ten(tmp_path_factory):
    columns = {
        feature("id"): range(10),
        feature("x", "float32", shape=[2]): [np.full(2, at, np.float32) for at in range(10)],
        feature("tokens", "int32", "ragged", [None]): [list(range(1, n + 1)) for n in LENGTHS],
        feature("y"): [at % 3 for at in range(10)],
    }
    return stored(tmp_path_factory.mktemp("ten"), columns, shards=[5, 3, 2], label=("y",))


@pytest.fixture(scope="module")
def gaps(tmp_path_factory):
    columns = {
        feature("n", nullable=(0,)): [1, None, 0],
        feature("f", "float64", nullable=(0,)): [0.1, None, 0],
        feature("declared", "string", nullable=(0,), fill="?"): [b"a", None, b""],
        feature("list", "float32", "ragged", [None], nullable=(0, 1)): [[1.5, None], None, []],
    }
    return stored(tmp_path_factory.mktemp("gaps"), columns)


def lists(value):
    return np.asarray(value).tolist()


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]]),
        ({"remainder": "drop"}, [[0, 1, 2, 3], [4, 5, 6, 7]]),
        ({"split": "train[70%:]+train[:2]", "epochs": 2}, [[7, 8, 9, 0], [1]] * 2),
        ({"split": "train[:0]"}, []),
        ({"split": "train[:9]", "shard": (0, 2)}, [[0, 1], [2, 3]]),
        ({"split": "train[:9]", "shard": (1, 2)}, [[4, 5, 6, 7], [8]]),
        ({"epochs": 2, "start_step": 5}, [[8, 9]]),
        ({"start_step": 3}, []),
    ],
)
def test_the_length_is_known_and_exact(read, ten, options, expected):
    batches = read(ten, batch_size=4, **options)
    assert len(batches) == len(expected)
    assert ids(batches) == expected


def test_no_epoch_count_repeats_for_ever(read, ten):
    endless = read(ten, batch_size=6, epochs=None)
    assert [len(batch) for batch in ids(itertools.islice(endless, 5))] == [6, 4, 6, 4, 6]
    with pytest.raises(TypeError):
        len(endless)


@pytest.mark.parametrize("shards", [[8], [5, 3]])
@pytest.mark.parametrize("workers", [2, 3])
def test_uneven_or_too_few_shards_give_disjoint_rows_and_equal_steps(
    read, tmp_path, shards, workers
):
    dataset = numbered(tmp_path, 8, shards=shards)
    found = [ids(read(dataset, batch_size=2, shard=(at, workers))) for at in range(workers)]
    assert {len(batches) for batches in found} == {2}
    assert sorted(row for batches in found for batch in batches for row in batch) == list(range(8))


def test_padding_rows_have_weight_zero_even_on_a_worker_with_no_rows(read, ten):
    (*_, last) = read(ten, batch_size=4, remainder="pad", label=True)
    assert lists(last[2]) == [1, 1, 0, 0]
    assert lists(last[0]["id"])[:2] == [8, 9]
    (only,) = read(ten, "train[:1]", batch_size=2, remainder="pad", shard=(0, 2))
    assert lists(only["$weight"]) == [0, 0]


@pytest.mark.parametrize("options", [{}, {"bucket_by": "tokens", "batch_size": 3}])
@pytest.mark.slow
def test_reading_resumes_from_every_step(read, ten, monkeypatch, options):
    monkeypatch.setattr(step_reader, "_FETCH_ROWS", 8)

    def run(**more):
        given = {"batch_size": 4, "shuffle": True, "epochs": 3, "features": "id"} | options | more
        elements = read(ten, map=lambda batch, seed: (batch["id"], seed), **given)
        found = [(lists(rows), tuple(lists(seed))) for rows, seed in elements]
        assert len(elements) == len(found)
        return found

    whole = run()
    assert len({seed for _, seed in whole}) == len(whole)
    for step in range(len(whole) + 1):
        assert run(start_step=step) == whole[step:]


def test_each_iterator_has_the_next_epochs_order(read, ten):
    epochs = ids(ten.batches(batch_size=10, shuffle=True, epochs=3))
    again = read(ten, batch_size=10, shuffle=True)
    assert ids(again) + ids(again) + ids(again) == epochs
    assert ids(read(ten, batch_size=10, shuffle=True, start_epoch=2)) == epochs[2:]


def test_map_seeds_differ_by_seed_worker_epoch_and_row(read, ten):
    found = [
        tuple(lists(drawn))
        for seed, worker in itertools.product(range(2), range(2))
        for drawn in read(ten, seed=seed, shard=(worker, 2), epochs=2, map=lambda _, seed: seed)
    ]
    assert len(set(found)) == len(found) == 40


def test_label_and_features_shape_the_element(read, ten):
    def first(**options):
        return next(iter(read(ten, "train[4:]", **options)))

    assert set(first()) == {"id", "x", "tokens", "y"}
    assert set(first(label=False)) == {"id", "x", "tokens"}
    inputs, label = first(label=True)
    assert (set(inputs), lists(label)) == ({"id", "x", "tokens"}, 1)
    inputs, label = first(features=["x"], label=["id", "y"])
    assert (set(inputs), {k: lists(v) for k, v in label.items()}) == ({"x"}, {"id": 4, "y": 1})


def test_nests_come_back_as_they_were_saved(read, tmp_path):
    point = nests.Group("namedtuple", ("a", "b"), ("0/a", "0/b"), "Point")
    columns = {feature("0/a"): [1], feature("0/b"): [2], feature("2"): [3]}
    dataset = stored(tmp_path, columns, nests.Group("tuple", (0, 1, 2), (point, None, "2")))
    ((found, nothing, last),) = read(dataset)
    assert (lists(found.a), lists(found.b), nothing, lists(last)) == (1, 2, None, 3)
    one = tf.constant(1, tf.int64)
    saved = tf.data.Dataset.from_tensors(
        (collections.namedtuple("Point", "a b")(one, one), None, one)
    )
    assert dataset.element_spec == dataset.load().element_spec == saved.element_spec
    ((_, label),) = read(dataset, label="0")
    assert lists(label.b) == 2


def test_padding_is_zero_and_masked(read, ten):
    batch = next(iter(read(ten, batch_size=2, pad="longest", masks=True)))
    assert lists(batch["tokens"]) == [[1, 2, 3], [0, 0, 0]]
    assert lists(batch["tokens$mask"]) == [[True] * 3, [False] * 3]
    assert {batch["tokens"].shape[1] for batch in read(ten, batch_size=2, pad={"tokens": 9})} == {9}


def test_a_row_longer_than_its_padding_is_an_error(read, ten):
    with pytest.raises((ShardmillError, tf.errors.OpError), match=r"tokens.* is longer than 8"):
        list(read(ten, batch_size=2, pad={"tokens": 8}))


def test_rows_that_share_a_shape_batch_dense(read, tmp_path):
    frames = feature("x", "float32", shape=[None, 2], stored_shape=(3, 2))
    dataset = stored(tmp_path, {frames: [np.ones((3, 2), np.float32)] * 4})
    assert np.asarray(next(iter(read(dataset, batch_size=4)))["x"]).shape == (4, 3, 2)
    assert dataset.load(batch_size=4).element_spec == {"x": tf.TensorSpec([None, 3, 2])}
    assert dataset.load().element_spec == {"x": tf.TensorSpec([None, 2])}


def test_bucketing_groups_like_lengths_and_keeps_every_row(read, ten):
    batches = read(ten, batch_size=3, bucket_by="tokens", shuffle=True, features=["id"])
    found = [sorted(LENGTHS[row] for row in batch) for batch in ids(batches)]
    assert len(batches) == 4
    assert sorted(found) == [[0, 1, 2], [3, 4, 5], [6, 7, 8], [9]]


def test_bucketing_pads_a_worker_that_has_no_rows(read, ten):
    options = {"bucket_by": "tokens", "remainder": "pad", "shuffle": True, "pad": "longest"}
    (only,) = read(ten, "train[:1]", batch_size=2, shard=(0, 2), **options)
    assert lists(only["$weight"]) == [0, 0]


def test_missing_values_are_filled_with_one_warning(read, gaps):
    with pytest.warns(ShardmillWarning, match='"n", "f", "list" are missing') as caught:
        (batch,) = read(gaps, batch_size=3)
    assert [warning.filename for warning in caught] == [__file__]
    assert lists(batch["n"]) == [1, 0, 0]
    np.testing.assert_array_equal(batch["f"], [0.1, np.nan, 0])
    assert lists(batch["declared"]) == [b"a", b"?", b""]


def test_masks_tell_missing_from_zero_and_empty_with_no_warning(read, gaps):
    with warnings.catch_warnings():
        warnings.simplefilter("error", ShardmillWarning)
        (batch,) = read(gaps, batch_size=3, masks=True)
    for name in ("n", "f", "declared", "list"):
        assert lists(batch[f"{name}$mask"]) == [True, False, True]
    assert [lists(row) for row in batch["list$mask_1"]] == [[True, False], [], []]
    assert lists(batch["declared"]) == [b"a", b"?", b""]


def test_a_missing_label_is_an_error_unless_it_has_a_fill(read, gaps):
    with pytest.raises(ShardmillError, match='label "n" is missing in 1 of the rows of "train"'):
        read(gaps, label="n")
    ((_, label),) = read(gaps, batch_size=3, label="declared", masks=True)
    assert lists(label) == [b"a", b"?", b""]


def test_parse_refuses_a_missing_label_and_warns_of_fills(tmp_path):
    x, y = feature("x"), feature("y", "float32", nullable=(0,))
    tables = {"train": table_of({x: [1], y: [2]}), "test": table_of({x: [3], y: [None]})}
    write_dataset(tmp_path, RowSchema((x, y)), tables)
    dataset = shardmill.open(tmp_path)
    (records,) = tf.data.TFRecordDataset(dataset.files("train"), "GZIP").batch(1)
    assert lists(dataset.parse(records, "train", label="y")[1]) == [2]
    for split in ("test", None):
        with pytest.raises(ShardmillError, match='label "y" is missing in 1 of the rows of "test"'):
            dataset.parse(records, split, label="y")
    with pytest.warns(ShardmillWarning, match='"y" are missing'):
        dataset.parse(records, "test")


def test_a_split_without_the_label_is_read_without_it(read, tmp_path):
    x, y = feature("x"), feature("y")
    tables = {"train": table_of({x: [1], y: [2]}), "test": table_of({x: [3]})}
    write_dataset(tmp_path, RowSchema((x, y)), tables, label=("y",))
    dataset = shardmill.open(tmp_path)
    assert [set(row) for row in read(dataset, "train+test")] == [{"x"}, {"x"}]
    for options in ({"label": True}, {"features": ["y"]}):
        with pytest.raises(ShardmillError, match='the split "test" has no "y"'):
            read(dataset, "test", **options)
    (records,) = tf.data.TFRecordDataset(dataset.files("test"), "GZIP").batch(1)
    assert lists(dataset.parse(records, "test")["x"]) == [3]


@pytest.mark.parametrize("to_files", [False, True])
def test_a_cache_spares_the_shards_and_still_reshuffles(read, ten, tmp_path, blocks_read, to_files):
    expected = ids(ten.batches(batch_size=10, shuffle=True, epochs=2))
    cached = read(ten, batch_size=10, shuffle=True, cache=tmp_path / "cache" if to_files else True)
    first = ids(cached)
    blocks_read.clear()
    assert first + ids(cached) == expected
    assert not blocks_read


def test_a_file_cache_outlives_its_reader_and_heals_itself(ten, tmp_path, blocks_read):
    expected = ids(ten.batches(cache=tmp_path))
    spoiled = min(tmp_path.iterdir())
    spoiled.write_bytes(spoiled.read_bytes()[::-1])
    blocks_read.clear()
    assert ids(ten.batches(cache=tmp_path)) == ids(ten.batches(cache=tmp_path)) == expected
    assert len(blocks_read) == 1


def test_mixup_blends_features_and_labels_alike_and_resumes(read, ten):
    mixup = Mixup(2.0, classes=10)
    options = {"batch_size": 5, "features": ["x"], "label": "id", "map": mixup, "epochs": 2}
    batches = [(np.asarray(inputs["x"]), np.asarray(y)) for inputs, y in read(ten, **options)]
    for x, y in batches:
        np.testing.assert_allclose(y.sum(axis=1), 1, atol=1e-6)
        np.testing.assert_allclose(y @ np.arange(10), x[:, 0], atol=1e-5)
    assert not np.array_equal(batches[0][1], batches[2][1])
    ((_, resumed),) = read(ten, start_step=3, **options)
    np.testing.assert_array_equal(resumed, batches[3][1])


def test_mixup_refuses_single_rows_with_a_vector_label(read, tmp_path):
    columns = {
        feature("x", "float32", shape=[5]): [np.ones(5, np.float32)],
        feature("y", "float32", shape=[1]): [np.ones(1, np.float32)],
    }
    with pytest.raises(ShardmillError, match="Give the reader a batch_size"):
        list(read(stored(tmp_path, columns), label="y", map=Mixup()))


def test_mixup_refuses_what_it_cannot_blend(read, ten):
    with pytest.raises(ShardmillError, match='can\'t blend "id"'):
        list(read(ten, batch_size=5, label=True, map=Mixup()))
    with pytest.raises((ShardmillError, tf.errors.OpError), match="not a class id from 0 to 1"):
        list(read(ten, batch_size=5, label=True, map=Mixup(classes=2, features="x")))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"split": "trian"}, 'Did you mean "train"'),
        ({"split": "train[5]"}, "not a split or a slice"),
        ({"split": "train[:110%]"}, "percentage"),
        ({"split": ["train"]}, "split must be text"),
        ({"batchsize": 2}, 'Did you mean "batch_size"'),
        ({"drop_remainder": True}, 'remainder="drop"'),
        ({"batch_size": 0}, "from 1 up"),
        ({"batch_size": 2.0}, "whole number"),
        ({"shuffle": 1000}, "True or False"),
        ({"remainder": "fill"}, '"keep", "drop" or "pad"'),
        ({"features": ["token"]}, 'Did you mean "tokens"'),
        ({"features": []}, "No feature is left"),
        ({"label": 3}, "name"),
        ({"shard": (2, 2)}, "index from 0"),
        ({"shard": (0, 3)}, "same number of steps"),
        ({"start_step": 11}, "past the end"),
        ({"batch_size": 11, "remainder": "drop", "epochs": None}, "no steps"),
        ({"pad": "longest"}, "batch_size"),
        ({"pad": 5, "batch_size": 2}, "{feature: length}"),
        ({"pad": {"id": 5}, "batch_size": 2}, "can't be padded"),
        ({"bucket_by": "x", "batch_size": 2}, 'Choose from "tokens"'),
        ({"cache": __file__}, "can't be used"),
        ({"map": "mixup"}, "function"),
        ({"map": lambda element: element}, "(element, seed), but this one takes (element)"),
        ({"map": lambda x, y, seed: x}, "one (features, label) tuple"),
        ({"map": Mixup}, "takes (alpha, classes, features)"),
    ],
)
def test_a_mistake_is_explained_before_anything_is_read(read, ten, options, message):
    with pytest.raises(ShardmillError) as caught:
        read(ten, **options)
    assert message in str(caught.value)
