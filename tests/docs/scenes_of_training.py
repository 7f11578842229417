"""The pages on steps, reading and models: what each section assumes and, after `yield`, what it promises."""

import importlib.util
import json
import os
import re

import numpy as np
import pytest
import tensorflow as tf

import shardmill
from tests.building import column, types_of
from tests.docs.props import N, clicks, cycle, example, model_for, photos, scene, table, write
from tests.transforms.pictures import encoded, picture


def needs(module):
    if not importlib.util.find_spec(module):
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"needs {module}")


def clicks_dataset():
    clicks()
    transforms = {"age": ["z_score"], "city": ["vocabulary"]}
    spec = {"source": "data.csv", "transforms": transforms, "label": "clicked"}
    return shardmill.build(spec | {"splits": {"ratios": {"train": 0.8, "test": 0.2}}}, "out")


@scene("README.md#shardmill")
def _(session):
    clicks()
    clicks("data/a.csv")
    saved = tf.data.Dataset.range(6).batch(4)
    session.names |= {"model": model_for("age", "city"), "any_tf_dataset": saved}
    yield
    assert shardmill.load("saved").element_spec == saved.element_spec
    assert [list(batch) for batch in shardmill.load("saved")] == [[0, 1, 2, 3], [4, 5]]


@scene("tutorial.md#write-a-spec")
def _(session):
    yield
    assert "Wrote spec.yaml" in session.printed.getvalue()


@scene("tutorial.md#train")
def _(session):
    yield
    assert session.names["accuracy"] > 0.9


@scene("migrating.md#from-a-tfrecordwriter-loop")
def _(session):
    os.mkdir("records")
    session.names["photos"] = photos
    yield
    assert column(shardmill.open("out"), "image") == [pixels.tolist() for pixels, _ in photos()]
    by_hand = tf.data.TFRecordDataset("records/train-0.tfrecord")
    saved = tf.data.TFRecordDataset(shardmill.open("out").files("train"), "GZIP")
    for old, new in zip(by_hand, saved, strict=True):
        assert tf.train.Example.FromString(old.numpy()) == tf.train.Example.FromString(new.numpy())


@scene("migrating.md#from-existing-tfrecords")
def _(session):
    yield
    assert types_of(shardmill.open("adopted"))["image"] == "bytes"
    assert column(session.built[0], "image") == [pixels.tolist() for pixels, _ in photos()]


@scene("migrating.md#from-tensorflow-transform")
def _(session):
    for name in ("train.csv", "test.csv"):
        table(name, fare=N + 0.5, company=cycle("a", "a", "b"), tipped=N % 2)
    yield
    old, new = shardmill.open("trips"), session.built[0]
    assert column(old, "company", "test") == column(new, "company", "test")
    assert column(old, "fare", "test") == pytest.approx(column(new, "fare", "test"), abs=1e-5)
    assert set(next(iter(session.names["train"]))) == {"fare", "company", "tipped"}


@scene("steps.md#steps")
def _(session):
    places = {name: cycle("Oslo", "Bern") for name in ("city", "origin", "destination")}
    table("data.csv", age=N, fare=N / 4, rooms=N % 4, **places)
    yield
    assert session.built[0].element_spec["inputs"].shape == [5]


@scene("steps.md#vocabularies")
def _(session):
    reviews = ["the the the a a", "b c d e ea eb film"]
    transforms = {"review": ["tokenize", "vocabulary"], "label": ["vocabulary"]}
    data = {"review": reviews, "label": ["pos", "neg"]}
    dataset = shardmill.build({"transforms": transforms, "label": "label"}, "out", data=data)
    session.names["dataset"] = dataset
    yield
    for call, result in re.findall(r"(dataset\.decode.*)# (.*)", session.code("python")):
        assert eval(call, session.names) == eval(result)


@scene("steps.md#text-and-sequences")
def _(session):
    table("data.csv", review=cycle("A <b>good</b> film", "Bad."), target=cycle("Gut!", "Schlecht."))
    yield
    assert session.built[0].element_spec["review"].shape == [256]


@scene("steps.md#images")
def _(session):
    write("kiwi.jpg", encoded(picture(), "JPEG"))
    session.names["dataset"] = shardmill.save([{"image": encoded(picture()), "label": 0}], "kiwis")
    yield
    assert next(iter(session.names["train"]))[0]["image"].shape == (1, 224, 224, 3)
    assert session.names["pixels"].shape == (224, 224, 3)


@scene("steps.md#preprocessing_fn")
def _(session):
    write("features.py", session.code("python"))
    table("data.csv", fare=N**2 / 4, tips=N % 2)
    yield
    assert column(session.built[0], "tipped")[:2] == [False, True]


@scene("reader.md#reading-a-dataset")
def _(session):
    clicks_dataset()
    session.names["model"] = model_for("age", "city")
    yield


@scene("reader.md#dataset")
def _(session):
    yield
    parsed = [age for batch in session.names["batches"] for age in batch["age"].numpy()]
    assert parsed == column(session.names["dataset"], "age", "test")


@scene("reader.md#padding-and-bucketing")
def _(session):
    rows = [{"tokens": N[:n], "image": np.zeros((n, n + 1), np.uint8)} for n in (1, 2, 3)]
    session.names["dataset"] = shardmill.save(rows, "varied")
    yield


@scene("reader.md#random-access")
def _(session):
    session.names["dataset"] = shardmill.save({"n": np.arange(13_000)}, "long")
    yield


@scene("training.md#several-workers")
def _(session):
    data = {"image": np.zeros((8, 4, 4, 3), np.uint8), "y": N[:8]}
    dataset = shardmill.build({"label": "y"}, "out", data=data)
    strategy = tf.distribute.OneDeviceStrategy("/cpu:0")
    session.names |= {"dataset": dataset, "strategy": strategy, "per_replica": 4}
    yield
    assert len(list(session.names["train"])) == 2


@scene("training.md#changing-the-number-of-workers")
def _(session):
    session.names["rank"] = 0
    yield
    first, resumed = (list(session.names[name]) for name in ("first_run", "resumed"))
    assert [batch["y"][0] for batch in first[7:]] == [batch["y"][0] for batch in resumed]


@scene("training.md#mixing-datasets")
def _(session):
    for number, name in enumerate(["web", "code"]):
        shardmill.save({"n": np.full(30, number)}, name)
    yield
    assert [batch["n"].sum() for batch in session.names["train"]] == [3] * 1000


@scene("training.md#images-in-pytorch")
def _(session):
    for name in ("kiwi/a", "kiwi/b", "lime/c"):
        write(f"photos/{name}.jpg", encoded(picture(), "JPEG"))
    session.stand_ins = {"num_workers=4": "num_workers=0"}
    yield
    assert session.names["pixels"].shape == (3, 3, 224, 224)
    assert sorted(session.names["label"].tolist()) == [0, 0, 1]


@scene("language.md#pre-training")
def _(session):
    write("documents/a.jsonl", '{"text": "Hello world"}\n' * 5)
    yield
    assert session.names["ids"][0, :4].tolist() == [15496, 995, 50256, 15496]
    assert session.names["dataset"].decode("ids", session.names["ids"][0, :2]) == "Hello world"


@scene("language.md#chat-fine-tuning")
def _(session):
    write("chats.jsonl", (json.dumps({"prompt": "Hello world", "answer": " Hello"}) + "\n") * 2)
    yield
    (row,) = session.built[0].rows()
    assert row["ids"][:9].tolist() == [15496, 995, 18435, 50256] * 2 + [0]
    assert row["loss_mask"][:9].tolist() == [0, 0, 1, 1] * 2 + [0]


@scene("training.md#augmentation")
def _(session):
    yield
    assert next(iter(session.names["train"]))[0]["image"].shape == (8, 4, 4, 3)


@scene("training.md#pytorch-and-grain")
def _(session):
    needs("torch")
    from torch.utils.data import DataLoader

    # Forking a process in which TensorFlow runs may hang. tests/reader/ covers the workers.
    session.stand_ins = {"num_workers=4": "num_workers=0"}
    session.names["DataLoader"] = DataLoader
    yield
    assert sorted(session.names["label"].tolist()) == list(range(8))


@scene("training.md#a-stream-of-tokens")
def _(session):
    dataset = shardmill.save({"ids": np.full((100, 50), 2)}, "tokens")
    session.names |= {"dataset": dataset, "state": tf.ones([32, 8])}
    yield
    assert not session.names["state"].numpy().any()


@scene("serving.md#export")
def _(session):
    session.names |= {"dataset": clicks_dataset(), "model": model_for("age", "city")}
    session.names["example"] = example(age=[39], city=[b"Oslo"])
    yield


@scene("serving.md#in-a-python-server")
def _(session):
    yield
    expected = session.names["dataset"].transform({"age": [39, 52], "city": ["Oslo"] * 2})["age"]
    assert session.names["batch"]["age"].tolist() == expected.numpy().tolist()
    assert session.names["row"] == {"age": expected.numpy()[0]}


@scene("serving.md#errors")
def _(session):
    requests = [session.names["example"].SerializeToString(), example(age=[39]).SerializeToString()]
    yield
    with pytest.raises(tf.errors.InvalidArgumentError) as caught:
        session.names["served"].signatures["serving_examples"](examples=tf.constant(requests))
    session.printed.write(caught.value.message)
