"""Files and folders whose names say more than was read: splits, classes and ids."""

from collections import Counter

import numpy as np
import pytest
import yaml

import shardmill
from shardmill import ShardmillWarning
from shardmill.beam_pipelines.init import draft_spec
from shardmill.beam_pipelines.runners.progress import Reporter
from shardmill.schemas.errors import UsageError
from tests.building import column, manifest_of, new_output
from tests.reading import Read, context_of
from tests.sources.advice import advised
from tests.sources.sample_files import picture, write, zipped


def tables(folder, names):
    return write(folder, {name: f"x\n{number}\n" for number, name in enumerate(names)})


def files_by_split(folder, path, **spec):
    files = context_of({"source": {"path": path}, **spec}, folder / "o").inputs.files
    return Counter(file.split for file in files)


@pytest.mark.parametrize(
    ("names", "splits"),
    [
        (["train.csv", "test.csv"], {"train": 1, "test": 1}),
        (
            [f"{s}-0000{n}-of-00002.csv" for s in ("train", "validation") for n in (0, 1)],
            {"train": 2, "validation": 2},
        ),
        (["blood_test_train.csv", "blood_test_test.csv"], {"train": 1, "test": 1}),
        (["train_delay_train.csv", "train_delay_test.csv"], {"train": 1, "test": 1}),
        (["trainval.csv", "test.csv"], {"train": 1, "test": 1}),
        (["train_val/a.csv", "test/a.csv"], {"train": 1, "test": 1}),
        (
            ["train_val/train.csv", "train_val/val.csv", "test.csv"],
            {"train": 1, "val": 1, "test": 1},
        ),
        (["train.csv", "TrainVal.csv", "test.csv"], {"train": 1, "trainval": 1, "test": 1}),
        (["trainset.csv", "valset.csv", "testset.csv"], {"train": 1, "val": 1, "test": 1}),
        (["traindata.csv", "testdata.csv", "holdout.csv"], {"train": 1, "test": 1, "holdout": 1}),
        (["a_train.csv", "b_train.csv", "a_dev.csv"], {"train": 2, "dev": 1}),
        (["en/train/a.csv", "de/train/a.csv", "en/val/a.csv"], {"train": 2, "val": 1}),
    ],
)
def test_files_named_as_splits_are_splits_unless_they_are_listed_under_train(
    tmp_path, names, splits
):
    folder = tables(tmp_path / "d", names)
    for path in (folder, f"{folder}/**/*.csv", [f"{folder}/{name}" for name in names]):
        assert files_by_split(tmp_path, path) == splits
        assert files_by_split(tmp_path, {"train": path}) == {"train": len(names)}


@pytest.mark.parametrize("names", [["train.csv", "test.csv"], ["train/a.csv", "test/a.csv"]])
def test_a_file_of_no_split_among_them_is_refused_with_paths_that_work(tmp_path, names):
    with pytest.raises(UsageError, match='sample.csv" is for none of them') as raised:
        files_by_split(tmp_path, tables(tmp_path / "d", [*names, "sample.csv"]))
    assert files_by_split(tmp_path, advised(str(raised.value))["path"]) == {"train": 1, "test": 1}


def test_the_specs_splits_divide_train_unless_they_make_a_split_that_files_have(tmp_path):
    folder = tables(tmp_path / "d", ["train.csv", "test.csv"])
    for splits, files in [
        ({"ratios": {"train": 0.5, "validation": 0.5}}, {"train": 1, "test": 1}),
        ({"ratios": {"train": 0.5, "test": 0.5}}, {"train": 2}),
        ({"by": "x"}, {"train": 2}),
    ]:
        assert files_by_split(tmp_path, folder, splits=splits) == files


def test_files_of_a_split_that_the_spec_does_not_make_are_not_pooled(tmp_path):
    folder = tables(tmp_path / "d", ["train.csv", "val.csv", "test.csv"])
    splits = {"ratios": {"train": 0.8, "val": 0.2}}
    assert files_by_split(tmp_path, folder, splits=splits) == {"train": 2, "test": 1}
    with pytest.raises(UsageError, match="is for none of them") as raised:
        files_by_split(tmp_path, write(tmp_path / "d", {"more.csv": "x\n9\n"}), splits=splits)
    path = advised(str(raised.value))["path"]
    assert files_by_split(tmp_path, path, splits=splits) == {"train": 2, "test": 1}


def test_class_folders_in_trainval_are_for_train(tmp_path):
    names = ["trainval/bullet_train", "trainval/test_tube", "test/bullet_train"]
    photos = write(tmp_path / "p", {f"{name}/1.jpg": picture() for name in names})
    assert files_by_split(tmp_path, photos) == {"train": 1, "test": 1}
    assert Read(tmp_path, photos).column("label") == [name.split("/")[1] for name in names]


def test_a_side_table_has_the_rows_of_all_its_files(tmp_path):
    side = write(tmp_path / "s", {"train.csv": "x,y\n0,a\n", "test.csv": "x,y\n1,b\n"})
    spec = {
        "source": tables(tmp_path / "d", ["a.csv", "b.csv"]),
        "join": {"path": side, "key": "x"},
    }
    assert column(shardmill.build(spec, tmp_path / "out"), "y") == ["a", "b"]


def test_a_splits_name_is_no_class_and_no_part_of_an_arrays_name(tmp_path):
    photos = write(tmp_path / "p", {f"{s}/1.jpg": picture() for s in ("train", "test")})
    assert files_by_split(tmp_path, photos) == {"train": 1, "test": 1}
    assert "label" not in Read(tmp_path, photos).types
    classes = write(
        tmp_path / "c", {f"{s}/1.jpg": picture() for s in ("bullet_train", "test_tube")}
    )
    assert Read(tmp_path, classes).column("label") == ["bullet_train", "test_tube"]
    (tmp_path / "a").mkdir()
    for number, name in enumerate(["x_train", "y_train", "x_test", "y_test"]):
        np.save(tmp_path / "a" / name, [number])
    assert Read(tmp_path, str(tmp_path / "a")).rows == [{"x": 0, "y": 1}, {"x": 2, "y": 3}]


@pytest.mark.slow
def test_an_append_puts_a_file_in_its_split_even_if_it_comes_alone(tmp_path):
    def append(path):
        return shardmill.build(path, tmp_path / "out", append=True).splits

    assert append(tables(tmp_path / "d", ["train-1.csv"])) == {"train": 1}
    assert append(write(tmp_path / "d", {"test-1.csv": "x\n5\n"})) == {"train": 1, "test": 1}
    assert append(write(tmp_path / "e", {"test-2.csv": "x\n6\n"})) == {"train": 1, "test": 2}
    assert append(write(tmp_path / "f", {"more.csv": "x\n7\n"})) == {"train": 2, "test": 2}


@pytest.mark.slow
def test_an_append_goes_on_merging_the_splits_that_the_dataset_has_merged(tmp_path):
    folder = tables(tmp_path / "d", ["train-1.csv", "test-1.csv"])
    shardmill.build({"source": {"path": {"train": folder}}}, tmp_path / "out")
    write(tmp_path / "d", {"test-2.csv": "x\n5\n"})
    with pytest.warns(ShardmillWarning, match="build once without --append"):
        assert shardmill.build(folder, tmp_path / "out", append=True).splits == {"train": 3}
    assert shardmill.build(folder, tmp_path / "out").splits == {"train": 1, "test": 2}


def test_an_append_does_not_add_train_to_a_lone_test_file(tmp_path):
    shardmill.build(folder := tables(tmp_path / "d", ["test.csv"]), tmp_path / "out")
    write(tmp_path / "d", {"train.csv": "x\n5\n"})
    with pytest.raises(UsageError, match='holds the files for "test" as "train"'):
        shardmill.build(folder, tmp_path / "out", append=True)


@pytest.mark.parametrize(
    "names",
    [
        ["train-1.csv", "train-2.csv"],
        ["bullet_train/a.csv", "test_tube/a.csv", "cat/a.csv"],
        ["set=train/a.csv", "set=test/a.csv"],
    ],
)
def test_other_names_are_no_splits(tmp_path, names):
    assert files_by_split(tmp_path, tables(tmp_path / "d", names)) == {"train": len(names)}


def test_an_archive_of_splits_is_refused(tmp_path):
    (tmp_path / "a.zip").write_bytes(zipped({"train.csv": "x\n1\n", "test.csv": "x\n2\n"}))
    with pytest.raises(shardmill.ShardmillError, match='splits "train", "test". Unpack'):
        Read(tmp_path, str(tmp_path / "a.zip"))
    assert Read(tmp_path, {"train": str(tmp_path / "a.zip")}).column("x") == [2, 1]


def drafted(folder, path):
    (folder / "spec.yaml").write_text(draft_spec([path], str(folder), None, Reporter()))
    return shardmill.build(folder / "spec.yaml", new_output(folder))


def test_init_drafts_the_splits(tmp_path):
    path = tables(tmp_path / "d", ["train-0.csv", "train-1.csv", "test-0.csv"])
    assert drafted(tmp_path, path).splits == {"train": 2, "test": 1}


def test_class_folders_within_other_folders_get_no_warning(tmp_path):
    names = ["north/cat/1", "north/dog/2", "south/cat/3"]
    assert not Read(
        tmp_path, write(tmp_path / "p", {f"{n}.jpg": picture() for n in names})
    ).warnings


@pytest.mark.slow
def test_numbered_classes_that_are_sorted_as_text_get_a_warning_whose_fix_works(tmp_path):
    path = write(tmp_path / "photos", {f"{number}/a.jpg": picture() for number in range(12)})
    spec = {"source": path, "transforms": {"label": ["vocabulary"]}, "label": "label"}
    with pytest.warns(ShardmillWarning, match='"11" comes before "2"') as caught:
        shardmill.build(spec, tmp_path / "text")
    mended = shardmill.build(spec | advised(str(caught[0].message)), tmp_path / "numbers")
    assert column(mended, "label") == column(drafted(tmp_path, path), "label") == list(range(12))
    assert not manifest_of(mended)["origin"]["notes"]


def test_root_and_suffix_complete_an_id_to_a_path(tmp_path):
    write(
        tmp_path,
        {
            "tables/a.csv": "id,y\n007,1\n12,0\n",
            "p/007.jpg": picture(),
            "p/12.jpg": picture(seed=1),
        },
    )
    features = {"id": {"file": "image", "root": "p", "suffix": ".jpg"}}
    (tmp_path / "spec.yaml").write_text(yaml.dump({"source": "tables/a.csv", "features": features}))
    dataset = shardmill.build(tmp_path / "spec.yaml", tmp_path / "out")
    assert column(dataset, "id") == [picture(), picture(seed=1)]


@pytest.mark.slow
def test_a_label_of_lists_that_is_padded_is_refused_and_init_avoids_it(tmp_path):
    path = write(
        tmp_path / "d", {"a.jsonl": '{"x": 1, "label": ["B", "O"]}\n{"x": 2, "label": ["O"]}\n'}
    )
    spec = {"source": path, "transforms": {"label": ["vocabulary"]}, "label": "label"}
    options = {"batch_size": 2, "label": True, "pad": "longest"}
    with pytest.raises(UsageError, match="padding: true"):
        shardmill.build(spec, tmp_path / "out").batches(**options)
    ((_, ids),) = (dataset := drafted(tmp_path, path)).batches(**options)
    assert dataset.decode("label", ids) == [["B", "O"], ["O"]]
