"""Reads that resume on another number of workers, mixtures, and what batches are padded with."""

import itertools

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

import shardmill
from shardmill import ShardmillError
from shardmill.reader.order.mixing import MixedOrder, shares_of
from tests.building import build_data, plain


def numbered(folder, first, count, **more):
    rows = [{"n": n, "ids": [1] * (1 + n % 7), **more} for n in range(first, first + count)]
    return build_data(folder, rows, output={"block_size": "1KiB", "shards": 3})


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    return numbered(tmp_path_factory.mktemp("large"), 0, 203)


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return numbered(tmp_path_factory.mktemp("small"), 1000, 11, extra="x")


@pytest.fixture(scope="module", params=["dataset", "mixture"])
def readable(request, large, small):
    """Something to read, and the option that sets its length."""
    if request.param == "dataset":
        return large, {"epochs": 2}
    return shardmill.mix({large: 0.7, small.directory: 0.3}), {"steps": 30}


def steps_of(batches):
    return [batch["n"][batch.get("$weight", 1 + batch["n"]) > 0].tolist() for batch in batches]


@pytest.mark.parametrize(
    "more",
    [
        {},
        {"shuffle": True, "remainder": "pad"},
        {"shuffle": True, "bucket_by": "ids", "remainder": "drop"},
    ],
)
def test_a_step_has_the_same_rows_on_any_number_of_workers(readable, more):
    source, length = readable
    whole = steps_of(source.batches(batch_size=12, **length, **more))
    for workers, start in [(1, 0), (2, 5), (5, 16), (8, 20)]:
        options = {"global_batch_size": 12, "start_step": start, **length, **more}
        parts = [source.batches(shard=(at, workers), **options) for at in range(workers)]
        assert {len(part) for part in parts} == {len(whole) - start}
        assert [
            list(itertools.chain(*step)) for step in zip(*map(steps_of, parts), strict=True)
        ] == whole[start:]


def test_load_gives_what_batches_gives(readable):
    source, length = readable
    options = {"global_batch_size": 12, "shard": (1, 3), "shuffle": True, "start_step": 4, **length}
    options |= {"remainder": "pad", "bucket_boundaries": [4, 8], "pad_value": {"ids": -1}}
    loaded, batches = source.load(**options), source.batches(**options)
    assert (loaded.cardinality(), loaded.element_spec["n"].shape) == (len(batches), [4])
    assert plain(list(loaded.as_numpy_iterator())) == plain(list(batches))


def test_a_worker_reads_only_the_blocks_of_its_rows(tmp_path, blocks_read):
    dataset = build_data(tmp_path, {"b": [bytes(2000)] * 64}, output={"block_size": 1024})
    blocks_read.clear()
    assert len(list(dataset.batches(global_batch_size=8, shard=(1, 4), shuffle=True))) == 8
    assert len(blocks_read) == 16


def test_small_blocks_are_ordinary_gzip(large):
    records = tf.data.TFRecordDataset(large.files(), "GZIP")
    assert large.parse(list(records))["n"].numpy().tolist() == list(range(203))
    assert [large.rows()[at]["ids"].tolist() for at in (0, 100, -1)] == [[1], [1] * 3, [1] * 7]


@settings(max_examples=40)
@given(st.lists(st.integers(1, 60), min_size=1, max_size=12), st.integers(0, 10**12))
def test_each_share_is_right_to_within_two_rows_over_any_run(weights, start):
    owners, turns = MixedOrder(shares_of(weights)).turns(start + np.arange(900))
    for owner, weight in enumerate(weights):
        errors = np.append(0, np.cumsum((owners == owner) - weight / sum(weights)))
        assert np.ptp(errors) < 2
        assert (np.diff(turns[owners == owner]) == 1).all()


def test_the_order_of_a_mixture_never_changes(large, small):
    found = steps_of(shardmill.mix({large: 7, small: 3}).batches(batch_size=10, steps=1))
    assert found == [[0, 1, 1000, 2, 3, 1001, 4, 5, 6, 1002]]


def test_a_dataset_that_runs_out_starts_its_next_epoch(large, small):
    endless = shardmill.mix({large: 1, small: 1}).batches(shuffle=True)
    rows = list(itertools.islice(endless, 44))
    first, second = np.reshape([row["n"] for row in rows if row["n"] >= 1000], (2, 11)).tolist()
    assert sorted(first) == sorted(second) == list(range(1000, 1011))
    assert first != second
    assert set(rows[0]) == {"n", "ids"}
    with pytest.raises(TypeError, match="give a mixture its steps"):
        len(endless)


@pytest.mark.slow
def test_datasets_whose_features_mean_other_things_are_not_mixed(tmp_path, large):
    with pytest.raises(ShardmillError, match='"n" is int64 in .* as float64'):
        shardmill.mix({large: 1, build_data(tmp_path, {"n": [0.5]}): 1}).batches()
    coded = [build_data(tmp_path, {"w": [w]}, transforms={"w": ["vocabulary"]}) for w in "ab"]
    with pytest.raises(ShardmillError, match="stand for other tokens"):
        shardmill.mix(dict.fromkeys(coded, 1)).batches()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"global_batch_size": 2, "shard": (0, 3)}, "from 3 up"),
        ({"global_batch_size": 2, "batch_size": 2}, "not both"),
        ({"global_batch_size": 101, "shard": (0, 2)}, "last step has 1 row"),
        ({"steps": 3}, "for a mixture"),
        ({"batch_size": 2, "pad_value": {"ids": 1}}, "isn't padded"),
        ({"batch_size": 2, "pad": "longest", "pad_value": {"ids": "x"}}, "not a value"),
        ({"batch_size": 9, "bucket_boundaries": [4]}, "greater bucket_boundaries"),
    ],
)
def test_options_that_cannot_hold_are_refused(large, options, message):
    with pytest.raises(ShardmillError, match=message):
        list(large.batches(**options))


def test_a_feature_is_padded_with_its_fill_and_a_class_is_no_padding(tmp_path):
    data = {"labels": [[1, 2], [3]], "tags": [["a", "b"], ["a"]]}
    transforms = {"tags": "vocabulary", "fixed": {"from": "labels", "steps": {"pad": 2}}}
    spec = {"features": {"labels": {"fill": -100}}, "transforms": transforms, "label": "tags"}
    dataset = build_data(tmp_path, data, **spec)
    with pytest.raises(ShardmillError, match="padded with 0, which is also a class"):
        dataset.batches(batch_size=2, pad="longest", label=True)
    options = {"batch_size": 2, "pad": "longest", "label": True, "pad_value": {"tags": -100}}
    for read in (dataset.batches, dataset.load):
        ((features, tags),) = read(**options)
        assert np.array(tags).tolist() == [[0, 1], [0, -100]]
        assert all(np.array(own).tolist() == [[1, 2], [3, -100]] for own in features.values())


def test_padded_lengths_come_from_the_boundaries(large):
    options = {"bucket_boundaries": [7, 2, 4], "pad_value": {"ids": -100}, "masks": True}
    batches = list(large.batches(batch_size=8, bucket_by="ids", **options))
    assert {batch["ids"].shape[1] for batch in batches} == {2, 4, 7}
    assert all((batch["ids"] == np.where(batch["ids$mask"], 1, -100)).all() for batch in batches)


@pytest.mark.filterwarnings("ignore:.*set_vital")
@pytest.mark.parametrize("workers", [0, 2])
def test_a_stateful_loader_resumes_on_other_ranks(readable, needs, workers):
    needs("torchdata")
    from torchdata.stateful_dataloader import StatefulDataLoader

    from shardmill.torch import StreamingDataset

    source, length = readable
    options = {"global_batch_size": 12, "shuffle": True, "features": "n", **length}

    def loader(rank, ranks):
        stream = StreamingDataset(source, shard=(rank, ranks), **options)
        stream.set_epoch(3)
        return StatefulDataLoader(stream, batch_size=None, num_workers=workers)

    before = loader(0, 4)
    assert len(list(itertools.islice(before, 7))) == 7
    after = [loader(rank, 2) for rank in (0, 1)]
    for own in after:
        own.load_state_dict(before.state_dict())
    found = [list(itertools.chain(*step)) for step in zip(*map(steps_of, after), strict=True)]
    assert found == steps_of(source.batches(start_epoch=3, **options))[7:]


@pytest.mark.filterwarnings("ignore:.*set_vital", "error::shardmill.ShardmillWarning")
@pytest.mark.parametrize("workers", [0, 2])
def test_a_loader_that_resumes_at_an_epochs_end_reads_the_next_in_silence(small, needs, workers):
    needs("torchdata")
    from torchdata.stateful_dataloader import StatefulDataLoader

    from shardmill.torch import StreamingDataset

    def loader(epoch):
        stream = StreamingDataset(small, batch_size=2, shuffle=True, features="n")
        stream.set_epoch(epoch)
        return StatefulDataLoader(stream, batch_size=None, num_workers=workers)

    before, after = loader(0), loader(1)
    list(before)
    after.load_state_dict(before.state_dict())
    assert steps_of(after) == steps_of(loader(1))


def test_a_state_that_does_not_suit_the_options_is_refused(large, small, needs):
    needs("torch")
    from torch.utils.data import DataLoader

    from shardmill.torch import StreamingDataset

    options = {"batch_size": 4, "shard": (0, 4), "shuffle": True, "features": "n"}
    whole = steps_of(StreamingDataset(large, **options))
    list(itertools.islice(stream := StreamingDataset(large, **options), 3))
    state = stream.state_dict()
    (resumed := StreamingDataset(large, **options)).load_state_dict(state)
    assert (resumed.state_dict(), steps_of(resumed)) == (state, whole[3:])
    for dataset, change, message in [
        (large, {"shard": (0, 2)}, "use global_batch_size"),
        (large, {"seed": 1}, "seed=0"),
        (small, {}, "rows="),
    ]:
        with pytest.raises(ShardmillError, match=message):
            StreamingDataset(dataset, **options | change).load_state_dict(state)
    stream.set_epoch(1)
    list(DataLoader(stream, batch_size=None, num_workers=1))
    with pytest.raises(ShardmillError, match="only they know how far"):
        stream.state_dict()


def test_only_the_first_epoch_after_a_resume_is_short(small, needs):
    needs("torch")
    from torch.utils.data import DataLoader

    from shardmill.torch import StreamingDataset

    first, resumed = (StreamingDataset(small, global_batch_size=2, features="n") for _ in range(2))
    next(iter(first))
    resumed.load_state_dict(first.state_dict())
    loader = DataLoader(resumed, batch_size=None, num_workers=2)
    steps = len(first)
    assert [sum(1 for _ in loader) for _ in range(2)] == [steps - 1, steps]


def test_a_mixtures_epochs_differ_and_its_state_needs_the_same_length(large, small, needs):
    needs("torch")
    from shardmill.torch import StreamingDataset

    mixture, firsts = shardmill.mix({large: 1, small: 1}), []
    options = {"global_batch_size": 8, "shuffle": True, "features": "n"}
    for epoch in (0, 1):
        (endless := StreamingDataset(mixture, **options)).set_epoch(epoch)
        firsts.append(next(iter(endless))["n"].tolist())
    assert firsts[0] != firsts[1]
    with pytest.raises(ShardmillError, match="saved with steps=None"):
        StreamingDataset(mixture, steps=9, **options).load_state_dict(endless.state_dict())


def test_boundaries_hold_where_all_rows_have_one_length(tmp_path):
    dataset = build_data(tmp_path, [{"t": [n] * 3} for n in range(4)])
    assert next(iter(dataset.batches(batch_size=2, bucket_boundaries=[4, 16])))["t"].shape == (2, 4)
