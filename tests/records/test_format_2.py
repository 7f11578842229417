"""Every version must read, serve, append to and roll back the datasets that format 2 wrote."""

import json
import shutil
from pathlib import Path

import pytest
import tensorflow as tf

import shardmill
from shardmill.records.versions import verify as verifying
from tests.building import stored_of
from tests.records.format_2_contents import (
    DAYS,
    DELETED_USER,
    REQUESTS,
    SPECS,
    rows_in,
    run,
    served,
    write_sources,
)

FOLDER = Path(__file__).parent / "format_2"
EXPECTED = json.loads((FOLDER / "expected.json").read_text())
pytestmark = pytest.mark.filterwarnings("ignore::shardmill.ShardmillWarning")


def copied(name, folder):
    return shutil.copytree(FOLDER / name, folder / "out")


def users_in(dataset):
    return {row["user"] for rows in rows_in(dataset).values() for row in rows}


@pytest.mark.parametrize("name", SPECS)
def test_every_row_is_read_and_every_file_verifies(name):
    dataset = shardmill.open(FOLDER / name)
    assert rows_in(dataset) == EXPECTED[name]["rows"]
    assert verifying.verify(stored_of(dataset))[1] == []
    for split, rows in EXPECTED[name]["rows"].items():
        assert sum(1 for _ in dataset.load(split)) == len(rows)
        assert dataset.statistics(split).datasets[0].num_examples == len(rows)


def test_the_log_the_tag_the_partitions_and_the_ledger_are_kept():
    log = json.loads(run("log", FOLDER / "clicks", "--json"))
    assert [(build["action"], build["tags"]) for build in log] == [
        ("delete", []),
        ("append", []),
        ("append", ["trained"]),
        ("build", []),
    ]
    assert rows_in(shardmill.open(FOLDER / "clicks", "trained")) == EXPECTED["clicks"]["trained"]
    clicks = shardmill.open(FOLDER / "clicks")
    assert sum(clicks.where("day == '2026-03-02'").splits.values()) == 16
    assert DELETED_USER not in users_in(clicks)
    orders = json.loads(run("inspect", FOLDER / "orders", "--json"))
    assert orders["filtered_by"] == {"sample": orders["rows"]["filtered"]} != {"sample": 0}


@pytest.mark.parametrize("name", REQUESTS)
def test_the_stored_transforms_serve(name):
    dataset, expected = shardmill.open(FOLDER / name), EXPECTED[name]["served"]
    assert served(dataset, name) == expected
    batch = dataset.transformer()(REQUESTS[name])
    assert {key: batch[key].tolist() for key in expected} == expected


@pytest.mark.slow
def test_the_grown_vocabulary_and_the_users_step_are_exported(tmp_path):
    shardmill.open(FOLDER / "clicks").export(None, tmp_path)
    predict = tf.saved_model.load(str(tmp_path)).signatures["serving_default"]
    request = REQUESTS["clicks"] | {"recent": [[1]] * 3, "clicked": [0] * 3, "day": [0] * 3}
    specs = predict.structured_input_signature[1]
    made = predict(**{key: tf.constant(request[key], specs[key].dtype) for key in specs})
    expected = EXPECTED["clicks"]["served"]
    assert {key: made[key].numpy().tolist() for key in expected} == expected


def test_the_stored_tokenizer_decodes():
    assert shardmill.open(FOLDER / "documents").decode("ids", [1, 2, 3]) == "a b c"


@pytest.mark.parametrize("name", SPECS)
def test_an_append_stores_what_that_release_would_have(name, tmp_path):
    write_sources(tmp_path, DAYS + 1)
    dataset = shardmill.build(tmp_path / f"{name}.yaml", copied(name, tmp_path), append=True)
    assert rows_in(dataset) == EXPECTED[name]["appended"]
    run("gc", tmp_path / "out", "--older-than", "0")
    assert verifying.verify(stored_of(dataset))[1] == []


def test_it_rolls_back_to_its_tag_and_takes_a_deletion(tmp_path):
    run("rollback", out := copied("clicks", tmp_path), "--to", "trained")
    assert rows_in(shardmill.open(out)) == EXPECTED["clicks"]["trained"]
    run("delete", out, "--where", "item == 'item0'")
    run("gc", out, "--older-than", "0")
    dataset, (first,) = shardmill.open(out), EXPECTED["clicks"]["served"]["item"][:1]
    assert rows_in(dataset) == {
        split: [row for row in rows if row["item"] != first]
        for split, rows in EXPECTED["clicks"]["trained"].items()
    }
    assert verifying.verify(stored_of(dataset))[1] == []
