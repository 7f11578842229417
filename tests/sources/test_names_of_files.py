"""Files and folders whose names say more than was read: splits, classes and ids."""

import pytest
import yaml

import shardmill
from shardmill import ShardmillWarning
from shardmill.beam_pipelines.init import draft_spec
from shardmill.beam_pipelines.runtime.progress import Reporter
from tests.building import column, manifest_of, new_output
from tests.reading import Read, context_of
from tests.sources.advice import advised
from tests.sources.sample_files import picture, write, zipped


def tables(folder, names):
    return write(folder, {name: f"x\n{number}\n" for number, name in enumerate(names)})


@pytest.mark.parametrize(
    ("names", "splits"),
    [
        (["train.csv", "test.csv"], {"train": 1, "test": 1}),
        (
            [f"{s}-0000{n}-of-00002.csv" for s in ("train", "validation") for n in (0, 1)],
            {"train": 2, "validation": 2},
        ),
        (["a_train.csv", "b_train.csv", "a_dev.csv"], {"train": 2, "dev": 1}),
        (["en/train/a.csv", "de/train/a.csv", "en/val/a.csv"], {"train": 2, "val": 1}),
    ],
)
def test_files_named_as_splits_get_a_warning_whose_paths_work(tmp_path, names, splits):
    (note,) = context_of({"source": tables(tmp_path / "d", names)}, tmp_path / "o").inputs.notes
    inputs = context_of({"source": advised(note.text)}, tmp_path / "o").inputs
    assert note.warning
    assert sorted(file.split for file in inputs.files) == sorted(
        s for s in splits for _ in range(splits[s])
    )
    assert not inputs.notes


@pytest.mark.parametrize(
    "names",
    [
        ["train-1.csv", "train-2.csv"],
        ["bullet_train/a.csv", "test_tube/a.csv", "cat/a.csv"],
        ["set=train/a.csv", "set=test/a.csv"],
    ],
)
def test_other_names_get_no_warning(tmp_path, names):
    assert not context_of({"source": tables(tmp_path / "d", names)}, tmp_path / "o").inputs.notes


def test_an_archive_of_splits_is_refused(tmp_path):
    (tmp_path / "a.zip").write_bytes(zipped({"train.csv": "x\n1\n", "test.csv": "x\n2\n"}))
    with pytest.raises(shardmill.ShardmillError, match='splits "train", "test". Unpack'):
        Read(tmp_path, str(tmp_path / "a.zip"))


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
def test_a_label_of_lists_that_is_padded_gets_a_warning_and_init_avoids_it(tmp_path):
    path = write(
        tmp_path / "d", {"a.jsonl": '{"x": 1, "label": ["B", "O"]}\n{"x": 2, "label": ["O"]}\n'}
    )
    spec = {"source": path, "transforms": {"label": ["vocabulary"]}, "label": "label"}
    options = {"batch_size": 2, "label": True, "pad": "longest"}
    with pytest.warns(ShardmillWarning, match="padding: true"):
        shardmill.build(spec, tmp_path / "out").batches(**options)
    ((_, ids),) = (dataset := drafted(tmp_path, path)).batches(**options)
    assert dataset.decode("label", ids) == [["B", "O"], ["O"]]
