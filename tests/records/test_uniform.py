import numpy as np
import pytest
import tensorflow as tf

import shardmill
from shardmill.reader.number_rows import NumberSource
from shardmill.records.example.uniform import UniformDecoder
from shardmill.records.shards.framing import FRAME_BYTES, HEADER_BYTES
from shardmill.records.shards.shard_reader import Block

WANTED = {"n": "int64", "x": "float"}


def example(**features):
    """By protobuf's own encoder."""
    message = tf.train.Example()
    for key, values in features.items():
        lists = message.features.feature[key]
        kind = {int: lists.int64_list, float: lists.float_list, bytes: lists.bytes_list}
        kind[type(values[0])].value.extend(values)
    return message.SerializeToString(deterministic=True)


def block_of(records):
    data = b"".join(b"\xff" * HEADER_BYTES + record + b"\xff" * 4 for record in records)
    lengths = np.array([len(record) for record in records])
    return Block(data, np.cumsum(lengths + FRAME_BYTES) - lengths - 4, lengths)


def test_numbers_of_each_width_are_exact_whatever_block_came_before():
    decoder, floats = UniformDecoder(WANTED), [-0.0, float("inf"), 1.5]
    for numbers in ([0, 1, 127], [128, 300, 16383], [16384, 99999, 2**21 - 1], [5, 6, 7]):
        records = [
            example(n=[n], other=[bytes([n % 256])], x=[x])
            for n, x in zip(numbers, floats, strict=True)
        ]
        found = decoder.decode(block_of(records))
        assert found[:, 0].tolist() == numbers
        assert found[:, 1].tolist() == np.array(floats, np.float32).view(np.int32).tolist()


@pytest.mark.parametrize(
    "odd",
    [
        example(n=[1], x=[1.0]),  # Shorter.
        example(n=[1, 2], x=[1.0]),  # As long, but two numbers.
        example(m=[300], x=[1.0]),
        example(n=[b"ab"], x=[1.0]),
        example(n=[2**21], x=[1.0]),
        example(n=[-1], x=[1.0]),
    ],
)
def test_a_block_with_any_other_record_is_left_to_the_full_decoder(odd):
    usual, decoder = example(n=[300], x=[1.0]), UniformDecoder(WANTED)
    assert decoder.decode(block_of([usual] * 3)) is not None
    for records in ([usual, usual, odd], [odd, usual], [usual, odd, usual]):
        assert decoder.decode(block_of(records)) is None


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_table_whose_later_blocks_are_uneven_loads_as_tensorflow_parses_it(
    tmp_path, monkeypatch, shuffle
):
    monkeypatch.setattr("shardmill.building.inputs.request.PIECE_BYTES", 2000)
    whole = np.concatenate([np.arange(300) * 70, -np.arange(1, 100) * 2**50])
    columns = {"n": whole, "x": whole.astype(np.float32) / 3, "flag": whole % 3 == 0}
    dataset = shardmill.save(columns, tmp_path)
    records = next(iter(tf.data.TFRecordDataset(dataset.files("train"), "GZIP").batch(1000)))
    expected, used, matrix = dataset.parse(records), [], NumberSource.matrix
    monkeypatch.setattr(NumberSource, "matrix", lambda *args: used.append(1) or matrix(*args))
    for read in (dataset.load, dataset.batches):
        used.clear()
        batches = list(read("train", batch_size=64, shuffle=shuffle))
        found = {name: np.concatenate([batch[name] for batch in batches]) for name in columns}
        assert used
        assert (found["n"] == whole).all() != shuffle
        for name, values in found.items():
            assert values.dtype == columns[name].dtype
            np.testing.assert_array_equal(
                values[np.argsort(found["n"])], expected[name].numpy()[np.argsort(whole)]
            )
