"""Arrow and Parquet files, as Hugging Face's `datasets`, pandas and Polars write them."""

import datasets
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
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
        labelled().to_parquet(tmp_path / f"{number}.parquet")
        dataset = shardmill.build(spec, tmp_path / "out", append=number > 1)
    assert (dataset.splits, dataset.vocabulary("label")) == ({"train": 6}, ["cat", "dog"])
    labelled(["dog", "cat"]).to_parquet(tmp_path / "3.parquet")
    with pytest.raises(ShardmillError, match="stand for other classes"):
        shardmill.build(spec, tmp_path / "out", append=True)
    assert "different names" in Read(tmp_path, spec["source"]).warnings[0]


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
    with pytest.raises(ShardmillError, match="this Arrow file can't be read"):
        Read(tmp_path, str(path))


def test_a_stream_that_ends_between_batches_gets_a_warning(tmp_path):
    pl.from_pandas(FRAME).write_ipc_stream(path := tmp_path / "rows.arrow")
    path.write_bytes(path.read_bytes()[:-8])
    assert "cut short" in Read(tmp_path, str(path)).warnings[0]


def test_what_a_writer_recorded_and_is_not_kept_is_noted(tmp_path):
    path = str(tmp_path / "a.parquet")
    for frame, note in [
        (FRAME, None),
        (FRAME.rename_axis("id"), 'index "id" isn\'t kept'),
        (FRAME.set_axis(list("xyz")), "index isn't kept"),
    ]:
        frame.to_parquet(path)
        assert note in Read(tmp_path, path).notes if note else not Read(tmp_path, path).notes
    pq.write_table(pa.table({"x": [1]}).replace_schema_metadata({"geo": "{}"}), path)
    assert '"geo" isn\'t kept' in Read(tmp_path, path).notes
    for odd in ('{"info": null}', "text"):
        pq.write_table(pa.table({"x": [1]}).replace_schema_metadata({"huggingface": odd}), path)
        assert Read(tmp_path, path).rows == [{"x": 1}]


def test_images_that_are_stored_by_path_get_a_warning(tmp_path):
    images = datasets.Dataset.from_dict({"image": ["a.jpg"]}).cast_column("image", datasets.Image())
    pq.write_table(images.data.table, path := str(tmp_path / "a.parquet"))
    assert "`image/path` as a `file`" in Read(tmp_path, path).warnings[0]
