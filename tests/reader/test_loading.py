"""What is particular to TensorFlow: Keras, checkpoints, tf.distribute and clean exits."""

import gc
import json
import os
import socket
import subprocess
import sys
import warnings
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

from shardmill import ShardmillError
from shardmill.reader import step_reader
from shardmill.reader.order import windows
from shardmill.schemas import nests
from tests.building import without_tensorflows_log
from tests.reader.samples import feature, ids, numbered, stored


@pytest.fixture(scope="module")
def ten(tmp_path_factory):
    columns = {
        feature("id"): range(10),
        feature("y", "float32"): [at * at for at in range(10)],
        feature("tokens", "string", "ragged", [None]): [[b"t"] * at for at in range(10)],
    }
    return stored(tmp_path_factory.mktemp("ten"), columns, shards=[5, 3, 2])


def held_windows():
    gc.collect()
    return sum(type(found) is windows._HeldWindow for found in gc.get_objects())


def identity_model():
    row = keras.Input([], name="id")
    scale = keras.layers.Dense(1, kernel_initializer="ones", use_bias=False)
    model = keras.Model({"id": row}, scale(keras.layers.Reshape([1])(row)))
    model.compile(keras.optimizers.SGD(0.001), "mse", weighted_metrics=["mae"])
    return model


@pytest.mark.slow
def test_keras_fits_every_epoch_with_no_warning_and_resumes_at_an_epoch(ten, capfd):
    options = {"batch_size": 4, "shuffle": True, "features": "id", "label": "y"}
    unbroken, resumed = identity_model(), identity_model()
    # Keras warns of its own default, shuffle=True, for every tf.data.Dataset.
    quiet = {"verbose": 0, "shuffle": False}
    capfd.readouterr()
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        unbroken.fit(ten.load(**options), epochs=3, **quiet)
        resumed.fit(ten.load(**options), epochs=2, **quiet)
        resumed.fit(ten.load(start_epoch=2, **options), initial_epoch=2, epochs=3, **quiet)
    assert int(unbroken.optimizer.iterations) == 9
    assert unbroken.get_weights() == resumed.get_weights()
    assert capfd.readouterr().err == ""


def test_keras_fits_stored_batches_of_unknown_shape(tmp_path):
    shapes = [(4, 7), (2, 3), (5, 1)]
    columns = {
        feature("0", "float32", shape=[None, None, 9]): [np.ones((*s, 9), "f4") for s in shapes],
        feature("1", "float32", shape=[None]): [np.ones(s[0], "f4") for s in shapes],
    }
    loaded = stored(tmp_path, columns, nests.Group("tuple", (0, 1), ("0", "1"))).load()
    assert loaded.element_spec == (tf.TensorSpec([None, None, 9]), tf.TensorSpec([None]))
    layers = [keras.Input([None, 9]), keras.layers.GlobalAveragePooling1D(), keras.layers.Dense(1)]
    model = keras.Sequential(layers)
    model.compile("sgd", "mse")
    model.fit(loaded, epochs=2, shuffle=False, verbose=0)
    assert int(model.optimizer.iterations) == 6


def test_evaluating_in_static_batches_gives_the_unbatched_metric(ten):
    padded = ten.load(batch_size=4, remainder="pad", features="id", label="y")
    assert [spec.shape for spec in tf.nest.flatten(padded.element_spec)] == [[4]] * 3
    found = identity_model().evaluate(padded, verbose=0, return_dict=True)["mae"]
    assert found == pytest.approx(np.mean([at * at - at for at in range(10)]))


@pytest.mark.parametrize("batch_size", [None, 4])
def test_several_iterators_checkpoint_at_once_also_when_exhausted(
    ten, tmp_path, monkeypatch, capfd, batch_size
):
    monkeypatch.setattr(step_reader, "_FETCH_ROWS", 4)

    def iterators():
        loaded = ten.load(batch_size=batch_size, shuffle=True, epochs=3)
        return [iter(loaded) for _ in range(3)]

    saved = iterators()
    for iterator, count in zip(saved, [1, 7], strict=False):
        for _ in range(count):
            next(iterator)
    list(saved[2])
    path = tf.train.Checkpoint(iterators=saved).save(str(tmp_path / "checkpoint"))
    restored = iterators()
    tf.train.Checkpoint(iterators=restored).restore(path).assert_consumed()
    rests = [ids(iterator) for iterator in reversed(restored)][::-1]
    assert rests == [ids(iterator) for iterator in saved]
    total = 9 if batch_size else 30
    assert [len(rest) for rest in rests] == [total - 1, total - 7, 0]
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("taken", [0, 1])
def test_a_loop_that_loads_each_epoch_anew_resumes_from_a_checkpoint(ten, tmp_path, taken):
    options = {"batch_size": 4, "shuffle": True}
    saved, restored = (iter(ten.load(start_epoch=2, **options)) for _ in range(2))
    for _ in range(taken):
        next(saved)
    path = tf.train.Checkpoint(iterator=saved).save(str(tmp_path / "checkpoint"))
    tf.train.Checkpoint(iterator=restored).restore(path)
    assert ids(restored) == ids(ten.batches(epochs=3, **options))[6 + taken :]


@pytest.mark.slow
def test_a_new_process_resumes_in_the_third_epoch_and_exits_quietly(tmp_path, python):
    dataset = numbered(tmp_path / "data", 500, shards=3)
    iterator = iter(dataset.load(batch_size=32, shuffle=True, seed=5, epochs=4))
    for _ in range(37):
        next(iterator)
    path = tf.train.Checkpoint(iterator=iterator).save(str(tmp_path / "checkpoint"))
    script = """
import json, sys, shardmill
options = dict(batch_size=32, shuffle=True, seed=5, epochs=4)
by_step = shardmill.load(sys.argv[1], start_step=37, **options)
import tensorflow as tf
restored = iter(shardmill.load(sys.argv[1], **options))
tf.train.Checkpoint(iterator=restored).restore(sys.argv[2])
print(json.dumps([[x["id"].numpy().tolist() for x in rest] for rest in (by_step, restored)]))
print({"apache_beam", "tensorflow_transform"} & set(sys.modules))
unfinished = iter(shardmill.load(sys.argv[1], batch_size=1, shuffle=True, epochs=None))
next(unfinished)
"""
    done = python("-c", script, dataset.directory, path)
    rests, imported = done.stdout.splitlines()
    assert json.loads(rests) == [ids(iterator)] * 2
    assert (imported, without_tensorflows_log(done.stderr)) == ("set()", "")


@pytest.mark.parametrize("batch_size", [None, 4])
def test_a_dropped_dataset_frees_its_shuffle_windows(tmp_path, batch_size):
    gc.collect()
    loaded = numbered(tmp_path, 10).load(batch_size=batch_size, shuffle=True)
    before = held_windows()
    assert len(list(loaded)) == len(loaded)
    assert held_windows() == before + 1
    del loaded
    assert held_windows() == before


@pytest.mark.slow
def test_peeking_at_many_datasets_does_not_pile_up_windows(tmp_path, monkeypatch):
    monkeypatch.setattr(step_reader, "_FETCH_ROWS", 4)
    dataset = numbered(tmp_path, 1000)
    before = held_windows()
    for seed in range(8):
        next(iter(dataset.load(batch_size=4, shuffle=True, seed=seed)))
    assert held_windows() <= before + 1


def test_parse_is_pure_tensorflow_and_explains_mistakes(ten):
    parse = tf.function(lambda records: ten.parse(records))
    traced = parse.get_concrete_function(tf.TensorSpec([None], tf.string))
    assert not [op for op in traced.graph.get_operations() if "PyFunc" in op.type]
    assert traced(tf.constant([], tf.string))["tokens"].nrows() == 0
    with pytest.raises(ShardmillError, match="serialized records"):
        ten.parse([1, 2])


@pytest.mark.slow
def test_two_mirrored_workers_train_to_the_end_on_uneven_shards(tmp_path):
    dataset = numbered(tmp_path, 9, shards=[7, 2])
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        cluster = {"worker": [f"127.0.0.1:{server.getsockname()[1]}" for server in (a, b)]}
    workers = []
    try:
        for index in range(2):
            config = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})
            command = [
                sys.executable,
                Path(__file__).parent / "mirrored_worker.py",
                dataset.directory,
            ]
            environment = os.environ | {"TF_CONFIG": config}
            workers.append(subprocess.Popen(command, env=environment, stdout=subprocess.PIPE))
        found = [json.loads(worker.communicate(timeout=180)[0]) for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    reads = [[*worker["epochs"], worker["whole"], worker["by hand"]] for worker in found]
    for first, second in zip(*reads, strict=True):
        assert len(first) == len(second)
        assert sorted(row for batch in first + second for row in batch) == list(range(9))
    assert all(batch for worker in found for batch in worker["epochs"][0])
    assert found[1]["epochs"][0] != found[1]["epochs"][1]
    assert [worker["total"] for worker in found] == [4 * sum(range(9))] * 2
