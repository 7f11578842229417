"""A program that has run transforms may fork, as PyTorch's DataLoader does."""

import gc
import multiprocessing

import keras
import pytest
import tensorflow as tf

import shardmill
from shardmill.graphs.loading import load_graph
from tests.building import build_data


def build(folder):
    return build_data(folder, {"word": ["a", "b"]}, transforms={"word": ["vocabulary"]})


def transform(dataset, folder):
    opened = shardmill.open(dataset.directory)
    assert opened.transform({"word": ["b"]})["word"].numpy() == [1]
    return opened


def export(dataset, folder):
    word = keras.Input((), name="word")
    dataset.export(keras.Model({"word": word}, word * 2), folder / "served")


def load_a_model_with_weights(dataset, folder):
    """As the graph of a preprocessing_fn that uses a model is."""
    module = tf.Module()
    module.inner = tf.Module()
    module.inner.weights = [tf.Variable([1.0])]
    module.inner.tables = {"a": tf.lookup.experimental.MutableHashTable(tf.string, tf.int64, 0)}
    tf.saved_model.save(module, folder / "model")
    return load_graph(str(folder / "model"))


USES = {
    "build": lambda dataset, folder: build(folder),
    "transform": transform,
    "export": export,
    "weights": load_a_model_with_weights,
}


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return build(tmp_path_factory.mktemp("forking"))


def resources():
    kind = tf.saved_model.experimental.TrackableResource
    return sum(issubclass(type(found), kind) for found in gc.get_objects())


@pytest.mark.parametrize("use", USES)
@pytest.mark.slow
def test_a_forked_child_frees_the_tables_that_it_inherits_without_hanging(dataset, tmp_path, use):
    def drop():
        held.clear()
        gc.collect()
        # Beam may keep a build's tables for a while.
        assert use == "build" or resources() <= before

    def collect():
        nonlocal held
        held.append(held)
        held = []
        drop()

    gc.collect()
    before, context = resources(), multiprocessing.get_context("fork")
    children = [context.Process(target=free, daemon=True) for free in (drop, collect)]
    gc.disable()
    try:
        held = [USES[use](dataset, tmp_path)]
        for child in children:
            child.start()
    finally:
        gc.enable()
    for child in children:
        child.join(30)
        child.kill()
    assert [child.exitcode for child in children] == [0, 0]


def test_a_fork_leaves_the_childs_garbage_collector_as_it_was():
    frozen = gc.get_freeze_count()

    def check():
        assert gc.get_freeze_count() <= frozen

    child = multiprocessing.get_context("fork").Process(target=check, daemon=True)
    child.start()
    child.join()
    assert child.exitcode == 0
