"""What an append may add to a dataset besides rows: tokens and columns."""

import json
import logging
import os
from unittest import mock

import apache_beam as beam
import numpy as np
import pytest
import tensorflow as tf

import shardmill
from shardmill.beam_pipelines import BuildDataset
from shardmill.report.page import report_of
from tests.building import build_data, column, manifest_of, plain, rows_of
from tests.over_time.days import day, run
from tests.pipelines import pipeline


def appended(out, rows, **spec):
    return shardmill.build(spec, out, data=rows, append=True)


def ids(dataset, name, values):
    return plain(dataset.transform({name: values})[name].numpy())


@pytest.mark.slow
def test_new_tokens_follow_the_old_and_no_id_changes(tmp_path):
    first = appended(
        tmp_path, {"item": list("aab")}, transforms={"item": {"vocabulary": {"grow": 3}}}
    )
    second = appended(tmp_path, {"item": list("cddb")})
    assert (second.vocabulary("item"), column(second, "item")) == (
        list("abdc"),
        [0, 0, 1, 3, 2, 2, 1],
    )
    assert (ids(first, "item", list("acz")), ids(second, "item", list("acz"))) == (
        [0, 5, 5],
        [0, 3, 5],
    )
    assert first.vocabulary("item") == list("ab")
    with pytest.warns(shardmill.ShardmillWarning) as warned:
        third = appended(tmp_path, {"item": list("effg")})
    assert "1 new token(s), and its room is used up" in str(warned[0].message)
    assert column(third, "item")[-4:] == [5, 4, 4, 5]
    assert first.num_ids("item") == third.num_ids("item") == 6
    assert third.decode("item", [4, 5]) == ["f", "[UNK]"]
    run("rollback", tmp_path)
    assert ids(shardmill.open(tmp_path), "item", list("cf")) == [3, 5]


@pytest.mark.slow
def test_a_model_that_was_trained_before_is_exported_with_the_new_tokens(tmp_path):
    import keras

    with mock.patch.dict(os.environ):  # It sets a variable that later tests must not inherit.
        import tensorflow_transform as tft

    first = appended(
        tmp_path / "out", {"item": [7, 7, -8]}, transforms={"item": {"vocabulary": {"grow": 2}}}
    )
    size, item = first.num_ids("item"), keras.Input((), dtype="int64", name="item")
    table = keras.layers.Embedding(size, 1, weights=[10.0 * np.arange(size)[:, None]])
    second = appended(tmp_path / "out", {"item": [9]})
    second.export(keras.Model({"item": item}, table(item)), tmp_path / "model")
    output = tft.TFTransformOutput(second.directory)
    assert output.vocabulary_by_name("item") == [b"7", b"-8", b"9"]
    assert plain(
        output.transform_raw_features({"item": tf.constant([9], tf.int64)})["item"].numpy()
    ) == [2]
    (tmp_path / "out").rename(tmp_path / "gone")
    served = tf.saved_model.load(tmp_path / "model").signatures["serving_default"]
    (result,) = served(item=tf.constant([-8, 9, 1], tf.int64)).values()
    assert result.numpy()[:, 0].tolist() == [10, 20, 40]


@pytest.mark.slow
def test_tokens_are_counted_after_the_earlier_steps_on_train_and_across_shared_features(tmp_path):
    step = {
        "vocabulary": {
            "grow": 9,
            "min_count": 2,
            "shared": "words",
            "reserved": ["[UNK]"],
            "oov_token": "[UNK]",
        }
    }
    spec = {
        "transforms": {name: ["normalize", "tokenize", step] for name in "ab"},
        "splits": {"by": "s"},
        "drop": "s",
    }
    appended(tmp_path, {"a": ["X y"], "b": ["x"], "s": ["train"]}, **spec)
    with pytest.warns(shardmill.ShardmillWarning, match="out of its vocabulary"):
        grown = appended(
            tmp_path, {"a": ["New once", "t t"], "b": ["new X", "t"], "s": ["train", "test"]}
        )
    assert grown.vocabulary("a") == grown.vocabulary("words") == ["[PAD]", "[UNK]", "x", "new"]
    assert rows_of(grown) == [{"a": [2, 1], "b": [2]}, {"a": [3, 1], "b": [3, 2]}]
    assert grown.transform({"a": ["NEW"], "b": ["q"]})["a"].to_list() == [[3]]


@pytest.mark.slow
def test_labels_bools_and_empty_vocabularies_grow_and_so_does_a_pipelines(tmp_path):
    grow = {"vocabulary": {"grow": 1}}
    spec = {
        "transforms": {
            "y": grow,
            "flag": grow,
            "rare": {"vocabulary": {"grow": 1, "min_count": 2}},
        },
        "label": "y",
    }
    first = appended(tmp_path, {"y": ["b"], "flag": [True], "rare": ["r"]}, **spec)
    assert plain(first.transform({"flag": [True], "rare": [""]})["rare"].numpy()) == [1]
    with pipeline() as graph:
        rows = graph | beam.Create([{"y": "a", "flag": False, "rare": ""}] * 2)
        _ = rows | BuildDataset(spec, tmp_path, append=True)
    assert rows_of(shardmill.open(tmp_path))[:2] == [
        {"y": 0, "flag": 0, "rare": 1},
        {"y": 1, "flag": 1, "rare": 0},
    ]


@pytest.mark.slow
def test_a_build_that_borrows_a_vocabulary_does_not_grow_it(tmp_path):
    appended(tmp_path / "a", {"item": ["a"]}, transforms={"item": {"vocabulary": {"grow": 2}}})
    appended(tmp_path / "b", {"item": ["b"]}, fitted_from=str(tmp_path / "a"))
    with pytest.warns(shardmill.ShardmillWarning, match="out of its vocabulary"):
        assert column(appended(tmp_path / "b", {"item": ["c"]}), "item") == [3, 3]


@pytest.mark.slow
def test_the_rate_of_unseen_tokens_is_told_and_can_be_bounded(tmp_path, caplog):
    appended(tmp_path, {"item": ["a"], "n": [1]}, transforms={"item": "vocabulary"})
    rows = {"item": ["a", "b"], "n": [1, 2]}
    with pytest.warns(shardmill.ShardmillWarning, match='50% of the new values of "item"'):
        appended(tmp_path, rows)
    with pytest.raises(shardmill.ShardmillError, match=r"max_oov`: 50% .* over 0\.4"):
        appended(tmp_path, rows, expect={"features": {"item": {"max_oov": 0.4}}})
    with pytest.raises(shardmill.ShardmillError, match="`max_oov` counts the ids"):
        appended(tmp_path, rows, expect={"features": {"n": {"max_oov": 0.4}}})
    with caplog.at_level(logging.INFO, "shardmill"):
        last = appended(tmp_path, rows, expect={"features": {"item": {"max_oov": 0.5}}})
    assert ("50% of the new values" in caplog.text, last.splits) == (True, {"train": 5})
    with pytest.raises(shardmill.ShardmillError, match='"n" holds no ids'):
        last.num_ids("n")


def test_a_vocabulary_may_be_a_fixed_list(tmp_path):
    (words := tmp_path / "words.txt").write_bytes("\ufeffz\r\né b\r\na".encode())
    (numbers := tmp_path / "numbers.txt").write_text("5\n3\n\n")
    steps = {"w": {"vocabulary": {"file": str(words)}}, "n": {"vocabulary": {"file": str(numbers)}}}
    dataset = build_data(tmp_path, {"w": ["a", "q", "é b"], "n": [3, 5, 4]}, transforms=steps)
    assert rows_of(dataset) == [{"w": 2, "n": 1}, {"w": 3, "n": 0}, {"w": 1, "n": 2}]
    assert (dataset.vocabulary("w"), dataset.num_ids("w")) == (["z", "é b", "a"], 4)
    assert dataset.vocabulary("n") == [5, 3]


@pytest.mark.parametrize(
    ("content", "more", "message"),
    [(b"1\n2\n1\n", {}, "a second time .* line 3"), (b"1\n\n2\n", {}, "no token .* line 2"),
     (b"1\nx\n", {}, '"x" in line 2'), (b"1\n+1\n", {}, "a value twice"), (b"\xff", {}, "UTF-8"),
     (b"1 \n", {}, "spaces around .* line 1"),
     (b"1\n", {"grow": 1}, "a fixed list")],
)  # fmt: skip
def test_a_wrong_list_is_refused(tmp_path, content, more, message):
    (path := tmp_path / "tokens.txt").write_bytes(content)
    with pytest.raises(shardmill.ShardmillError, match=message):
        build_data(
            tmp_path, {"n": [1]}, transforms={"n": {"vocabulary": {"file": str(path), **more}}}
        )


@pytest.mark.parametrize("spec", [{"partition": "day"}, {"transforms": {"id": "min_max"}}])
@pytest.mark.slow
def test_old_rows_miss_a_new_optional_column(days, spec):
    days.spec = spec | {
        "splits": {"by": "s"},
        "features": {"id": "int32"},
        "output": {"shuffle": False},
    }

    def write(number, *rows):
        days.put(f"day={day(number)}/a.jsonl", "\n".join(map(json.dumps, rows)))

    write(1, {"id": 1, "s": "train"}, {"id": 2, "s": "test"})
    days.append()
    write(
        2, {"note": "hi", "id": 3, "s": "train", "tags": []}, {"id": 4, "s": "train", "tags": [7]}
    )
    with pytest.raises(shardmill.ShardmillError, match="Declare that as `optional: true`"):
        days.append()
    days.append(features={"id": "int32", "note": {"optional": True}, "tags": {"optional": True}})
    write(3, {"id": 5, "s": "train"})
    with pytest.warns(shardmill.ShardmillWarning, match="the source lacks"):
        dataset = days.append()

    assert (column(dataset, "note"), column(dataset, "note", "test")) == (
        [None, "hi", None, None],
        [None],
    )
    assert column(dataset, "tags") == [None, [], [7], None]
    for read in (dataset.load, dataset.batches):
        (batch,) = read(batch_size=4, masks=True)
        assert [list(map(bool, batch[f"{name}$mask"])) for name in ("note", "tags")] == [
            [False, True, False, False], [False, True, True, False],
        ]  # fmt: skip
    missing = {name: split["missing"] for name, split in manifest_of(dataset)["splits"].items()}
    assert missing == {"train": {"note": 3, "tags": 2}, "test": {"note": 1, "tags": 1}}
    for split, count in (("train", 3), ("test", 1)):
        found = {f.path.step[0]: f for f in dataset.statistics(split).datasets[0].features}
        assert found["note"].string_stats.common_stats.num_missing == count
    assert "note" in report_of(dataset._stored)
    assert plain(dataset.transform({"id": [1], "note": ["x"]})["note"].numpy()) == [b"x"]
    run("delete", days.out, "--where", "note is missing and s == 'train'", "--max-loss", 1)
    assert column(days.open(), "tags") == [[]]


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    out = tmp_path_factory.mktemp("fitted")
    spec = {"transforms": {"w": "vocabulary", "x": "min_max"}, "label": "y"}
    appended(out, {"w": list("aab"), "x": [0.0, 1.0, 4.0], "y": [0, 1, 1]}, **spec)
    return out


@pytest.mark.slow
def test_a_dataset_that_is_filtered_keeps_its_transforms_and_label(fitted, tmp_path):
    some = shardmill.build(
        {"source": str(fitted), "filter": "y == 1", "drop": "x"}, tmp_path / "some"
    )
    assert (some.vocabulary("w"), manifest_of(some)["label"]) == (["a", "b"], ["y"])
    assert {
        name: plain(t.numpy()) for name, t in some.transform({"w": ["b"], "x": [1.0]}).items()
    } == {"w": [1]}
    with pytest.warns(shardmill.ShardmillWarning, match="stored as they come"):
        more = appended(tmp_path / "some", {"w": [1], "y": [1]})
    assert (column(more, "w"), ids(more, "w", ["b"])) == ([0, 1, 1], [1])
    assert column(build_data(tmp_path, {"w": ["b"]}, fitted_from=more.directory), "w") == [1]


@pytest.mark.parametrize(
    ("spec", "why"),
    [({"map": lambda rows: {"x": rows["x"].to_numpy() * 2}}, 'this build changes "x"'),
     ({"transforms": {"x": "log1p"}}, "transforms of its own")],
)  # fmt: skip
@pytest.mark.slow
def test_a_build_that_changes_them_says_that_they_are_not_kept(fitted, tmp_path, spec, why):
    with pytest.warns(shardmill.ShardmillWarning, match=f"are not kept, since .*{why}"):
        dataset = shardmill.build({"source": str(fitted), **spec}, tmp_path)
    assert manifest_of(dataset)["label"] == ["y"]
    with pytest.raises(shardmill.ShardmillError, match="no vocabulary"):
        dataset.vocabulary("w")


def test_a_new_member_of_a_group_is_refused(tmp_path):
    appended(tmp_path, [{"g": {"a": 1}}])
    with pytest.raises(shardmill.ShardmillError, match="if it is a top-level column"):
        appended(tmp_path, [{"g": {"a": 1, "b": 2}}], features={"g/b": {"optional": True}})
