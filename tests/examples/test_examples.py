import logging
import re
import runpy
import subprocess
import sys
import warnings
from pathlib import Path

import pandas as pd
import pytest
import tensorflow as tf

import shardmill
from shardmill.building.inputs.request import read_spec
from tests.building import column, plain, without_tensorflows_log

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
pytestmark = pytest.mark.slow


@pytest.fixture
def run(capfd, caplog, monkeypatch):
    """Runs an example in this process, and gives what it prints. It must not warn or log errors."""

    def run(script, *args):
        monkeypatch.setattr(sys, "argv", [script, *map(str, args)])
        capfd.readouterr()
        caplog.clear()
        with warnings.catch_warnings(record=True) as warned:
            # Outside a test, Python shows these to nobody.
            warnings.simplefilter("ignore", DeprecationWarning)
            runpy.run_path(str(EXAMPLES / script), run_name="__main__")
        printed = capfd.readouterr()
        assert [str(warning.message) for warning in warned] == []
        assert without_tensorflows_log(printed.err) == ""
        assert [r.message for r in caplog.records if r.levelno >= logging.WARNING] == []
        return printed.out

    return run


def figure(name, printed):
    return float(re.search(rf"{name}: ([\d.]+)", printed)[1])


def test_the_quick_start_trains_on_the_penguins(tmp_path):
    script = EXAMPLES / "penguins" / "quick_start.py"
    done = subprocess.run([sys.executable, script, tmp_path], capture_output=True, text=True)
    assert (done.returncode, without_tensorflows_log(done.stderr)) == (0, "")
    printed = done.stdout
    assert sum(shardmill.open(tmp_path).splits.values()) == 344
    assert figure("Test accuracy", printed) > 0.9
    assert "looks like: Gentoo" in printed


def test_adult_builds_as_it_is_published_and_a_model_reaches_084(tmp_path, data, run):
    dataset = shardmill.build(
        EXAMPLES / "adult" / "spec.yaml", tmp_path, variables={"data": data / "adult"}
    )
    assert dataset.splits == {"train": 32_561, "test": 16_281}
    assert dataset.vocabulary("income") == ["<=50K", ">50K"]
    train, test = dataset.to_pandas("train"), dataset.to_pandas("test")
    assert (train["income"].sum(), test["income"].sum()) == (7841, 3846)
    assert (train["workclass"] == len(dataset.vocabulary("workclass"))).sum() == 1836
    assert figure("Test accuracy", run("adult/train.py", tmp_path)) >= 0.84


def test_taxi_builds_with_steps_and_a_preprocessing_fn(tmp_path, data):
    dataset = shardmill.build(
        EXAMPLES / "taxi" / "spec.yaml", tmp_path, variables={"data": data / "chicago_taxi"}
    )
    assert sum(dataset.splits.values()) == 15_002
    trips = pd.read_csv(
        data / "chicago_taxi" / "data.csv", dtype={"tips": "float32", "fare": "float32"}
    )
    assert (
        sum(column(dataset, "big_tip", "train+test"))
        == (trips["tips"] > 0.2 * trips["fare"].fillna(0)).sum()
    )
    assert len(dataset.vocabulary("hour")) == 24


def test_saved_batches_of_unknown_shape_go_through_model_fit(tmp_path, run):
    printed = run("tensors/save_and_fit.py", tmp_path)
    assert "Same element_spec: True\nBatches: 60" in printed
    assert figure("Final loss", printed) < 0.01


def test_ranking_goes_from_sqlite_to_a_model_that_serves_what_it_gives_for_the_stored_rows(
    tmp_path, run
):
    run("ranking/make_shop.py", database := tmp_path / "shop.db")
    spec = read_spec(EXAMPLES / "ranking" / "spec.yaml", {"database": database}).data
    dataset = shardmill.build(spec, tmp_path / "out")
    model = {}
    export = shardmill.Dataset.export
    with pytest.MonkeyPatch.context() as spying:
        spying.setattr(
            shardmill.Dataset, "export", lambda *a, **k: (model.update(own=a[1]), export(*a, **k))
        )
        printed = run("ranking/train.py", tmp_path / "out", tmp_path / "model")
    assert figure("Clicks on the first item", printed) > 2 * figure(
        "Clicks on any one item", printed
    )

    raw = shardmill.build(spec | {"transforms": None}, tmp_path / "raw").rows("test")
    needed = ["item", "liked", "price", "usual_price", "category_clicks", "category_views"]
    examples = []
    for row in (raw[at] for at in range(200)):
        example = tf.train.Example()
        for name, value in ((name, plain(row[name])) for name in needed):
            feature = example.features.feature
            if name == "liked":
                feature[name].bytes_list.value.extend((item or "").encode() for item in value)
            elif isinstance(value, str):
                feature[name].bytes_list.value.append(value.encode())
            elif isinstance(value, float):
                feature[name].float_list.value.append(value)
            elif value is not None:
                feature[name].int64_list.value.append(value)
        examples.append(example.SerializeToString())
    served = tf.saved_model.load(tmp_path / "model").signatures["serving_examples"]
    stored = next(iter(dataset.load("test", batch_size=200, features=list(model["own"].input))))
    found = served(examples=tf.constant(examples))["output_0"].numpy()
    assert found == pytest.approx(model["own"](stored).numpy(), abs=1e-5)
    assert found.std() > 0.05
