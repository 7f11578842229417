"""Arrow and Parquet files, as Hugging Face's `datasets`, pandas and Polars write them."""

import re

import datasets
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml
from PIL import Image

import shardmill
from shardmill import ShardmillError
from tests.building import column, new_output
from tests.reading import Read
from tests.sources.sample_files import sound

FRAME = pd.DataFrame({"text": ["a", "b", None], "y": [0, 1, 0]})
ROWS = [{"text": "a", "y": 0}, {"text": "b", "y": 1}, {"text": None, "y": 0}]


def labelled(names=("cat", "dog")):
    sounds = [{"bytes": sound(np.full(n, 0.25)), "path": "a.wav"} for n in (400, 800, 200)]
    columns = {
        "image": [Image.new("RGB", (2, 2), (level, 1, 2)) for level in (10, 20, 30)],
        "label": [0, 1, -1],
        "tags": [[0, 1], [], [1]],
        "audio": sounds,
    }
    return (
        datasets.Dataset.from_dict(columns)
        .cast_column("label", datasets.ClassLabel(names=list(names)))
        .cast_column("tags", datasets.List(datasets.ClassLabel(names=["O", "PER"])))
        .cast_column("audio", datasets.Audio())
    )


@pytest.mark.parametrize("name", ["a.parquet", "saved"])
@pytest.mark.slow
def test_images_sounds_and_class_names_come_through(tmp_path, name):
    getattr(labelled(), "save_to_disk" if name == "saved" else "to_parquet")(tmp_path / name)
    spec = {
        "source": {"path": str(tmp_path / name), "sample_rate": 8000},
        "features": {"audio/bytes": {"file": "audio"}},
        "transforms": {"image/bytes": ["decode_image"]},
    }
    dataset = shardmill.build(spec, tmp_path / "out")
    assert [row["bytes"][0][0] for row in column(dataset, "image")] == [
        [n, 1, 2] for n in (10, 20, 30)
    ]
    assert [row["bytes"] for row in column(dataset, "audio")] == [
        [0.25] * n for n in (400, 800, 200)
    ]
    assert dataset.decode("label", column(dataset, "label")) == ["cat", "dog", "[UNK]"]
    assert (dataset.vocabulary("tags"), dataset.num_ids("label")) == (["O", "PER"], 2)


def test_a_step_on_an_embedded_file_is_told_what_works(tmp_path):
    labelled().to_parquet(path := str(tmp_path / "a.parquet"))
    for transforms, advice in [
        ({"image": ["decode_image"]}, 'Name one of "image/bytes"'),
        ({"audio/bytes": [{"log_mel": {"sample_rate": 8000}}]}, "{audio/bytes: {file: audio}}"),
    ]:
        with pytest.raises(ShardmillError, match=advice):
            shardmill.build({"source": path, "transforms": transforms}, new_output(tmp_path))


def test_class_names_outlast_an_append_and_must_agree(tmp_path):
    spec = {"source": str(tmp_path / "*.parquet"), "drop": ["image", "audio"]}
    for number in (1, 2):
        labelled().select([number, 0, 0]).to_parquet(tmp_path / f"{number}.parquet")
        dataset = shardmill.build(spec, tmp_path / "out", append=number > 1)
    assert (dataset.splits, dataset.vocabulary("label")) == ({"train": 6}, ["cat", "dog"])
    labelled(["dog", "cat"]).to_parquet(tmp_path / "3.parquet")
    with pytest.raises(ShardmillError, match="stand for other classes"):
        shardmill.build(spec, tmp_path / "out", append=True)
    with pytest.raises(ShardmillError, match=r'(?s)"label" different names.*`drop`'):
        Read(tmp_path, spec["source"])
    assert len(Read(tmp_path, spec["source"], drop="label").rows) == 9


def test_a_saved_dict_has_its_splits_and_not_the_caches_of_map(tmp_path):
    whole = datasets.Dataset.from_list(ROWS)
    datasets.DatasetDict(train=whole, holdout=whole.select([1])).save_to_disk(tmp_path / "saved")
    datasets.load_from_disk(tmp_path / "saved").map(lambda row: {"y": 5})
    assert list(tmp_path.glob("saved/train/cache-*.arrow"))
    dataset = shardmill.build({"source": str(tmp_path / "saved")}, tmp_path / "out")
    assert (dataset.splits, column(dataset, "y")) == ({"train": 3, "holdout": 1}, [0, 1, 0])
    found = Read(tmp_path, str(tmp_path / "saved" / "train"))
    assert (found.rows, found.warnings) == (ROWS, [])


@pytest.mark.parametrize(
    "write",
    [
        FRAME.to_feather,
        lambda path: pl.from_pandas(FRAME).write_ipc(path, compression="zstd"),
        pl.from_pandas(FRAME).write_ipc_stream,
    ],
)
def test_arrow_is_known_by_its_content_and_damage_is_noticed(tmp_path, write):
    write(path := tmp_path / "rows.bin")
    found = Read(tmp_path, str(path))
    assert (found.rows, found.notes) == (ROWS, "")
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(ShardmillError, match="this Arrow file can't be read|cut short"):
        Read(tmp_path, str(path))


def test_a_stream_that_ends_between_batches_is_refused(tmp_path):
    pl.from_pandas(FRAME).write_ipc_stream(path := tmp_path / "rows.arrow")
    path.write_bytes(path.read_bytes()[:-8])
    with pytest.raises(ShardmillError, match=r"(?s)cut short.*open_stream"):
        Read(tmp_path, str(path))
    pq.write_table(pa.ipc.open_stream(path).read_all(), tmp_path / "a.parquet")
    assert Read(tmp_path, str(tmp_path / "a.parquet")).rows == ROWS


def test_a_split_that_an_earlier_save_left_behind_is_not_read(tmp_path):
    whole = datasets.Dataset.from_list(ROWS)
    datasets.DatasetDict(train=whole, old=whole).save_to_disk(tmp_path / "saved")
    datasets.DatasetDict(train=whole).save_to_disk(tmp_path / "saved")
    assert Read(tmp_path, str(tmp_path / "saved")).rows == ROWS


@pytest.mark.parametrize(
    "store",
    [
        shardmill.save,
        pytest.param(shardmill.save_splits, marks=pytest.mark.slow),
        lambda splits, output: shardmill.build(None, output, data=splits),
        lambda splits, output: shardmill.save(
            datasets.IterableDatasetDict({n: d.to_iterable_dataset() for n, d in splits.items()}),
            output,
        ),
        lambda splits, output: shardmill.save(
            {n: d.to_pandas() for n, d in splits.items()}, output
        ),
    ],
)
def test_a_dict_of_splits_is_stored_as_splits(tmp_path, store):
    whole = datasets.Dataset.from_list(ROWS)
    dataset = store(datasets.DatasetDict(train=whole, test=whole), tmp_path / "out")
    assert (dataset.splits, column(dataset, "y", "test")) == ({"train": 3, "test": 3}, [0, 1, 0])


def test_a_dict_of_splits_is_not_one_split(tmp_path):
    splits = datasets.DatasetDict(a=datasets.Dataset.from_list(ROWS))
    with pytest.raises(ShardmillError, match=r'Choose one, as in `data\["a"\]`'):
        shardmill.save(splits, tmp_path / "out", split="test")


@pytest.mark.parametrize("name", ["a.parquet", "a.feather"])
@pytest.mark.parametrize(
    ("index", "column_name"),
    [
        (pd.RangeIndex(500, 200, -3, name="id"), "id"),
        (pd.Index([f"row {n}" for n in range(100)]), "index"),
        (pd.RangeIndex(100), None),
        (pd.Index(np.arange(100) ** 2), None),
    ],
)
def test_an_index_is_a_column_unless_it_is_unnamed_integers(tmp_path, name, index, column_name):
    frame, path = pd.DataFrame({"x": np.arange(100)}, index), str(tmp_path / name)
    if name == "a.parquet":
        frame.to_parquet(path, row_group_size=7)
    else:
        frame.to_feather(path, chunksize=7)
    found = Read(tmp_path, path, piece_bytes=200)
    assert found.pieces > 2
    assert found.rows == (frame.reset_index() if column_name else frame).to_dict("records")


def test_a_named_range_is_kept_from_memory_too(tmp_path):
    frame = FRAME.set_axis(pd.RangeIndex(5, 8, name="id"))
    dataset = shardmill.save_splits({"a": frame, "b": pa.Table.from_pandas(frame)}, tmp_path / "o")
    assert column(dataset, "id", "a") == column(dataset, "id", "b") == [5, 6, 7]


def test_a_range_that_is_not_of_the_files_rows_gives_no_values(tmp_path):
    pq.write_table(pa.Table.from_pandas(FRAME.rename_axis("id"))[1:], tmp_path / "a.parquet")
    found = Read(tmp_path, str(tmp_path / "a.parquet"))
    assert found.rows == ROWS[1:] and 'index "id"' in found.notes


def test_what_a_writer_recorded_and_is_not_kept_is_noted(tmp_path):
    path = str(tmp_path / "a.parquet")
    pq.write_table(pa.table({"x": [1]}).replace_schema_metadata({"geo": "{}"}), path)
    assert '"geo" isn\'t kept' in Read(tmp_path, path).notes
    for odd in ('{"info": null}', "text"):
        pq.write_table(pa.table({"x": [1]}).replace_schema_metadata({"huggingface": odd}), path)
        assert Read(tmp_path, path).rows == [{"x": 1}]


def test_images_that_are_stored_by_path_are_refused_until_the_spec_says_what_they_are(tmp_path):
    images = datasets.Dataset.from_dict({"image": ["a.jpg"]}).cast_column("image", datasets.Image())
    pq.write_table(images.data.table, path := str(tmp_path / "a.parquet"))
    (tmp_path / "a.jpg").write_bytes(b"picture")
    with pytest.raises(ShardmillError) as refusal:
        Read(tmp_path, path)
    as_files, as_missing = map(yaml.safe_load, re.findall("`(image/.*?)`", str(refusal.value)))
    dataset = shardmill.build({"source": path, "features": as_files}, tmp_path / "out")
    assert column(dataset, "image") == [{"bytes": None, "path": b"picture"}]
    assert Read(tmp_path, path, features=as_missing).column("image")[0]["bytes"] is None
