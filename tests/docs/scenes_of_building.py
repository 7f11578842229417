"""The pages on making datasets: what each section assumes and, after `yield`, what it promises."""

import json
import pickle
import re
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import h5py
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from sklearn.linear_model import LinearRegression

import shardmill
from tests.building import column, rows_of, types_of
from tests.docs.pages import ROOT
from tests.docs.props import N, clicks, cycle, example, photos, scene, table, write, write_records
from tests.sources.test_coco import instances, source_of
from tests.sources.test_hugging_face import labelled
from tests.sources.test_webdataset import shard
from tests.transforms.pictures import encoded, picture


@scene("commands.md#preview")
def _(session):
    write("spec.yaml", "source: trips.csv")
    clicks("trips.csv")
    yield
    assert f"{len(N)} rows read" in session.printed.getvalue()
    Path("spec.yaml").unlink()


@scene("commands.md#init")
def _(session):
    clicks("trips.csv")
    yield


@scene("commands.md#adopt")
def _(session):
    for path in ("records/train-0", "records/test-0", "tfx_output/Split-eval/data"):
        write_records(path, [example(n=[1])])
    yield
    assert shardmill.open("out").splits == {"eval": 1}


@scene("statistics.md#statistics-the-report-and-drift")
def _(session):
    shardmill.save({"n": N}, "last_week")
    shardmill.save({"n": N}, "out")
    yield


@scene("statistics.md#expect")
def _(session):
    n = np.arange(11_000)
    columns = {"trip_id": n, "age": n % 90, "sex": "F", "day": "2021-01-01", "fare": n % 7}
    table("train.csv", **columns)
    table("test.csv", **columns | {"trip_id": n[:1000], "age": n[:1000] % 90, "fare": n[:1000] % 7})
    session.source = "{path: {train: train.csv, test: test.csv}}"
    shardmill.build(
        {"source": {"path": {"train": "train.csv", "test": "test.csv"}}}, "../last_week"
    )
    yield
    with open("train.csv", "a") as file:
        file.write("0,130,X,2021-01-01,1\n")
    with pytest.raises(shardmill.ShardmillError) as caught:
        shardmill.build("spec.yaml", "out")
    print("Error:", caught.value, file=session.printed)


@scene("format.md#file-format")
def _(session):
    write("data/a.csv", "n\n1\n2\n")
    spec = {"source": "data", "transforms": {"n": ["z_score"]}, "output": {"compression": "none"}}
    shardmill.build(spec | {"rejects": {"max_rows": 1}}, "out")
    write("data/b.csv", "n\n3\nfour\n")
    dataset = shardmill.build(spec | {"rejects": {"max_rows": 1}}, "out", append=True)
    yield
    build = Path(dataset.directory)
    tree = session.code("")
    names = [path.name for path in [*build.iterdir(), *build.glob("statistics/*")]]
    assert [name for name in names if name.replace("train", "<split>") not in tree] == []
    session.printed.write(tree)  # It is a diagram, which the lines above have checked.


@scene("format.md#other-readers")
def _(session):
    import apache_beam as beam
    import tensorflow_datasets as tfds
    import tensorflow_transform as tft

    spec = {"source": "data/a.csv", "transforms": {"n": ["z_score"]}}
    shardmill.build(spec | {"output": {"compression": "none"}}, "out", force=True)
    session.names |= {"beam": beam, "tfds": tfds, "tft": tft}
    yield


@scene("format.md#the-plan")
def _(session):
    spec = {"transforms": {"x": "z_score"}}
    dataset = shardmill.build(spec, "planned", data={"x": np.array([0.5, 1.5])})
    yield
    plan = Path(dataset.directory, "transform_fn/assets.extra/plan.json")
    session.printed.writelines(map(json.dumps, json.loads(plan.read_text())["nodes"]))


@scene("spec.md#the-spec")
def _(session):
    write("features.py", "def preprocessing_fn(inputs):\n    return inputs\n")
    columns = {"user_id": N, "zip": cycle("01067", "?"), "age": N + 18, "fare": N / 4}
    table("data/a.csv", **columns, name="Ann", income=N % 2)
    yield
    assert set(types_of(session.built[0])) == {*columns, "fare_bucket", "income"}


@scene("spec.md#splits")
def _(session):
    write("adult.data", "age,income\n39,low\n50,high\n")
    write("adult.test", "|1x3 Cross validator\nage,income\n25,low\n")
    yield
    assert session.built[0].splits == {"train": 2, "test": 1}


@scene("spec.md#fitted_from")
def _(session):
    write("february.csv", "n\n1\n3\n")
    write("march.csv", "n\n4\n")
    shardmill.build({"source": "february.csv", "transforms": {"n": ["z_score"]}}, "out/february")
    yield
    assert column(session.built[0], "n") == [2]


@scene("spec.md#rejects")
def _(session):
    write("orders.csv", "id,amount\n" + "1,2.5\n" * 1040 + '7,"12,5O"\n')
    spec = {"source": "orders.csv", "features": {"amount": "float32"}, "rejects": {"max_rows": 1}}
    dataset = shardmill.build(spec, "orders")
    yield
    session.printed.write(Path(dataset.directory, "rejects.jsonl").read_text())


@scene("sources.md#sources")
def _(session):
    write("data/a.csv", "a;b\n1;2\n")
    yield
    assert rows_of(session.built[0]) == [{"a": 1, "b": 2}]


@scene("sources.md#arrays")
def _(session):
    images = np.zeros((5, 4, 4), np.uint8)
    np.savez("mnist.npz", x_train=images, y_train=N[:5], x_test=images[:2], y_test=N[:2])
    yield
    assert session.built[0].splits == {"train": 5, "test": 2}


@scene("sources.md#tfrecord")
def _(session):
    session.source = "a.tfrecord"
    write_records(
        "a.tfrecord", [example(image=[p.tobytes()], frames=[0.5] * 18) for p, _ in photos()]
    )
    yield
    row = session.built[0].rows()[0]
    assert (row["image"].shape, row["frames"].shape) == ((32, 32, 3), (2, 9))


@scene("media.md#lines")
def _(session):
    for name in ("corpus.txt", "train.en", "train.de", "test.en", "test.de"):
        write(name, f"in {name}\n")
    yield
    assert rows_of(session.built[1], "test") == [{"en": "in test.en", "de": "in test.de"}]


@scene("media.md#class-folders")
def _(session):
    for folder in ("train/cat", "train/dog", "test/cat"):
        write(f"photos/{folder}/1.jpg", encoded(picture(), "JPEG"))
    yield
    assert session.built[0].vocabulary("label") == ["cat", "dog"]


@scene("media.md#a-column-of-paths")
def _(session):
    write("catalogue.csv", "id,photo\n1,photos/train/cat/1.jpg\n")
    yield
    assert column(session.built[0], "photo") == [Path("photos/train/cat/1.jpg").read_bytes()]


@scene("media.md#features-from-a-path")
def _(session):
    write("recordings/7_theo_0.wav", tf.audio.encode_wav(tf.zeros([80, 1]), 8000).numpy())
    yield
    assert (column(session.built[0], "label"), column(session.built[0], "speaker")) == (
        [7],
        ["theo"],
    )


@scene("operations.md#join")
def _(session):
    columns = {"user_id": N, "age": N, "city": cycle("Oslo", "Ulm"), "label": N % 2}
    days = pd.date_range("2019-12-01", periods=len(N), freq="20D").date
    table("data.csv", **columns, day=days, speaker=cycle("theo", "lucas"))
    pd.DataFrame({"user_id": [1], "plan": ["free"]}).to_parquet("users.parquet")
    yield
    assert column(session.built[0], "plan")[:2] == [None, "free"]


@scene("operations.md#filter")
def _(session):
    session.source = "people.csv"
    table("people.csv", age=[17, 18, 19], city=["Oslo", "Bern", "Ulm"], day="2019-05-01")
    yield
    assert column(session.built[0], "age") == [18]
    spec = {"filter": session.names["keep"]}
    assert column(shardmill.build(spec, "out", data={"text": ["a", "ä"]}), "text") == ["a"]


@scene("operations.md#splits")
def _(session):
    yield
    assert session.built[0].splits == {"train": 80, "validation": 10, "test": 10}


@scene("operations.md#windows")
def _(session):
    table("data.csv", shop="a", day=pd.date_range("2020-01-01", periods=len(N)).date, sales=N)
    yield
    row = rows_of(session.built[0])[0]
    assert (row["sales"], row["sales_target"]) == (list(range(28)), list(range(28, 35)))


@scene("operations.md#explode")
def _(session):
    row = {"spans": [1, 2], "audio": np.zeros(32_000, np.float32), "text": "a " * 512}
    session.source = shardmill.save(
        [row | {"image": np.zeros((64, 320, 3), np.uint8)}], "a"
    ).directory
    # Each line is a spec of its own.
    (block,) = session.snippets
    session.snippets = [replace(block, code=line) for line in block.code.splitlines(keepends=True)]
    yield
    assert [dataset.splits["train"] for dataset in session.built] == [2, 3, 4, 5]


@scene("saving.md#saving-from-python")
def _(session):
    session.names |= {name: {"n": N} for name in ("data", "more", "a", "b")}
    session.names["spec"] = {"splits": {"ratios": {"train": 0.5, "test": 0.5}}}
    yield


@scene("beam.md#builddataset")
def _(session):
    import apache_beam as beam
    from apache_beam.runners.portability.fn_api_runner import FnApiRunner

    Path("data.csv").write_text("x\n1\n2\n")
    Path("spec.yaml").write_text("source: data.csv")
    rows = [{"id": n, "zip": "01067", "clicked": n % 2} for n in range(40)]
    # Beam's default runner downloads a program, and BigQuery is a cloud's.
    session.names["beam"] = SimpleNamespace(
        Pipeline=lambda: beam.Pipeline(FnApiRunner()),
        io=SimpleNamespace(ReadFromBigQuery=lambda query: beam.Create(rows)),
        Create=beam.Create,
        Map=beam.Map,
    )
    yield
    assert shardmill.open("out").vocabulary("zip") == ["01067"]
    assert column(shardmill.open("from_files"), "x") == [1, 2]


@scene("beam.md#writedataset-and-readdataset")
def _(session):
    yield
    assert column(shardmill.open("raw"), "zip") == ["01067"] * 40


@scene("architecture.md#a-build", "architecture.md#inside-a-stage", "architecture.md#the-exchange")
def _(session):
    """A diagram, whose capitalized words must be classes of the build."""
    yield
    diagram = session.code("")
    folders = (ROOT / "beam_pipelines", ROOT / "building", ROOT / "rows" / "exchange")
    code = "".join(path.read_text() for folder in folders for path in folder.rglob("*.py"))
    assert set(re.findall(r"\b[A-Z]\w+", diagram)) <= set(re.findall(r"class (\w+)", code))
    session.printed.write(diagram)


@scene("extending.md#map")
def _(session):
    table("data.csv", lat=[59.91, -33.87], lon=[10.75, 151.21])
    write("model.pickle", pickle.dumps(LinearRegression().fit(np.eye(2), [0, 1])))
    yield
    cells, scores = session.built
    assert types_of(cells)["north"] == "bool" and types_of(scores)["score"] == "float32"
    assert column(scores, "score") == pytest.approx([-24.08, 93.04])


@scene("extending.md#a-format")
def _(session):
    write("scans/a.h5", b"")
    with h5py.File("scans/a.h5", "w") as file:
        file["frames"] = np.ones((2, 4, 4), np.uint8)
    yield
    assert types_of(session.built[0]) == {"frame": "uint8 [4, 4]", "number": "int64"}


@scene("extending.md#a-step")
def _(session):
    table("data.csv", x=[1, 2, 3, 4])
    yield
    assert column(session.built[0], "x") == [1, -1, -1, 1]


@scene("sources.md#hugging-face-datasets")
def _(session):
    labelled().save_to_disk("saved")
    yield
    assert session.built[0].vocabulary("label") == ["cat", "dog"]


@scene("media.md#webdataset")
def _(session):
    Path("shards").mkdir()
    shard("shards/0.tar", [{"jpg": encoded(picture(), "JPEG"), "cls": 3}])
    yield
    assert types_of(session.built[0])["jpg"] == "uint8 [224, 224, 3]"


@scene("detection.md#coco")
def _(session):
    source_of(Path(), instances())
    Path("pictures").rename("train2017")
    Path("a.json").rename("instances.json")
    yield
    assert column(session.built[0], "objects")[2]["bbox"] == [[20, 120, 90, 140]]


@scene("detection.md#masks")
def _(session):
    write("pairs.csv", "image,mask\ntrain2017/7.jpg,7.png\n")
    picture(24, 32).convert("P").save("7.png")
    yield
    assert next(iter(session.built[0].rows()))["mask"][0, 0] == 255


@scene("detection.md#records-for-the-object-detection-api")
def _(session):
    yield
    # As the API's TfExampleDecoder declares them.
    lists = {f"bbox/{edge}": tf.float32 for edge in ("xmin", "xmax", "ymin", "ymax")}
    lists |= {"class/text": tf.string, "class/label": tf.int64, "is_crowd": tf.int64}
    singles = dict.fromkeys(["encoded", "filename", "source_id"], tf.string)
    singles |= {"height": tf.int64, "width": tf.int64}
    keys = {f"image/object/{key}": tf.io.VarLenFeature(dtype) for key, dtype in lists.items()}
    keys |= {f"image/{key}": tf.io.FixedLenFeature((), dtype) for key, dtype in singles.items()}
    found = tf.io.parse_example(list(tf.data.TFRecordDataset(session.built[0].files())), keys)
    assert found["image/object/bbox/xmax"].values.numpy().tolist() == [5.5 / 32] * 3
    assert found["image/object/class/label"].values.numpy().tolist() == [18, 16, 17]
    assert found["image/object/is_crowd"].values.numpy().tolist() == [0, 1, 0]
    assert tf.io.decode_jpeg(found["image/encoded"][1]).shape == (24, 32, 3)
