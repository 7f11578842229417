"""No row is skipped where Accelerate or Keras divides a dataset among ranks."""

import json
from pathlib import Path

import pytest
import tensorflow as tf

from shardmill import ShardmillError
from tests.reader.samples import numbered


@pytest.mark.slow
def test_ranks_under_accelerate_read_each_row_once_or_are_refused(tmp_path, python, needs):
    needs("accelerate")
    dataset = numbered(tmp_path / "rows", 32)
    python(Path(__file__).parent / "accelerate_ranks.py", dataset.directory, tmp_path)
    ranks = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)]
    for way in ("default", "workers", "stateful", "undispatched", "advised"):
        rows = [row for rank in ranks for batch in rank[way]["batches"] for row in batch]
        assert sorted(rows) == list(range(32)), way
        assert [rank[way]["length"] for rank in ranks] == [4, 4], way
    for way in ("sharded", "global", "measured"):
        assert all("Pass shard=(0, 1)" in rank[way] for rank in ranks), way


@pytest.fixture
def as_keras_process():
    """Sets the distribution that one of two Keras processes would have, and returns it."""
    import keras

    def distribute(rank):
        mesh = keras.distribution.DeviceMesh((2,), ["batch"], ["cpu:0", "cpu:1"])
        distribution = keras.distribution.DataParallel(mesh)
        distribution._num_processes, distribution._process_id = 2, rank
        keras.distribution.set_distribution(distribution)
        return distribution

    yield distribute
    keras.distribution.set_distribution(None)


def as_fit_reads(data):
    from keras.src.trainers.data_adapters import get_data_adapter

    return [
        int(row) for batch in get_data_adapter(data).get_numpy_iterator() for row in batch["id"]
    ]


@pytest.mark.slow
def test_keras_does_not_divide_rows_that_shard_has_divided(tmp_path, as_keras_process):
    dataset, options = numbered(tmp_path, 16), {"batch_size": 4, "remainder": "drop"}
    early, rows = dataset.load(shard=(0, 2), **options), []
    for rank in range(2):
        distribution = as_keras_process(rank)
        with pytest.raises(ShardmillError, match="`shard` has divided"):
            dataset.load(shard=(rank, 2), **options)
        with pytest.raises(tf.errors.OpError, match="auto_shard_dataset = False"):
            as_fit_reads(early)
        distribution.auto_shard_dataset = False
        rows += as_fit_reads(dataset.load(shard=(rank, 2), **options))
    assert rows == list(range(16))


@pytest.mark.slow
def test_keras_does_not_divide_a_sharded_loader(tmp_path, as_keras_process, needs):
    needs("torch")
    from torch.utils.data import DataLoader

    from shardmill.torch import StreamingDataset

    stream = StreamingDataset(numbered(tmp_path, 16), batch_size=4, shard=(0, 2))
    as_keras_process(0)
    with pytest.raises(ShardmillError, match=r"Keras divides .*\n.*shard=\(0, 1\)"):
        as_fit_reads(DataLoader(stream, batch_size=None))
