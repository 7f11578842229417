"""`windows` and `explode`, against pandas and NumPy."""

import io
import itertools
import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image

import shardmill
from shardmill.reader.row_values import natural_rows
from shardmill.rows.operations.exploding import Exploder
from shardmill.rows.operations.tracked_rows import TrackedRows
from shardmill.schemas.columns.parts import take_apart
from shardmill.schemas.features import RowSchema
from shardmill.schemas.spec.operations import Explode
from tests.building import (
    build_data,
    build_file,
    column,
    manifest_of,
    plain,
    rows_of,
    shard_bytes,
    types_of,
)
from tests.reader.samples import feature, table_of


def exploded(feature, values, **explode):
    """The feature that `explode` makes of one, and its rows."""
    exploder, schema = (
        Exploder(Explode(features=feature.name, **explode), "spec"),
        RowSchema((feature,)),
    )
    rows = TrackedRows(table_of({feature: values}))
    piece = exploder.schema(schema)[feature.name]
    table = pa.concat_tables(exploder.apply(rows, schema, 1 << 20))
    return piece, plain(list(natural_rows(piece, take_apart(piece, table[feature.name]))))


def added_and_filtered(dataset):
    ledger = manifest_of(dataset)["ledger"]
    return ledger["added"], ledger["filtered"]


@pytest.mark.slow
def test_windows_cross_no_entity_split_or_gap_and_agree_with_pandas(tmp_path, small_pieces):
    days = pd.date_range("2020-01-01", periods=40)
    frame = pd.DataFrame([(shop, day) for shop in "abc" for day in days], columns=["shop", "day"])
    frame = (
        frame.assign(x=range(120), size=range(1000, 1120))
        .drop([12, 55, 56])
        .sample(frac=1, random_state=0)
    )
    windows = {"length": 3, "time": "day", "entity": "shop", "stride": 2, "step": "1d"}
    windows |= {"targets": "x", "horizon": 2, "gap": 1, "static": "size"}
    splits = {"time": "day", "until": {"train": "2020-01-29", "test": None}}
    one, two = (
        build_file(tmp_path, frame.to_csv(index=False), workers=n, windows=windows, splits=splits)
        for n in (1, 2)
    )
    frame = frame.sort_values(["shop", "day"])
    frame["split"] = np.where(frame["day"] < "2020-01-29", "train", "test")
    expected = {"train": [], "test": []}
    runs = (frame["day"].diff() != pd.Timedelta(days=1)).cumsum()
    for (shop, split, _), run in frame.groupby(["shop", "split", runs]):
        for span in [w for w in run.rolling(6) if len(w) == 6][::2]:
            x, day = span["x"].tolist(), span["day"].dt.date.tolist()
            row = {
                "shop": shop,
                "day": day[:3],
                "x": x[:3],
                "size": span["size"].iloc[2],
                "x_target": x[4:],
            }
            expected[split].append(row)
    for split, rows in expected.items():
        assert sorted(rows_of(one, split), key=lambda row: row["x"]) == rows
    assert types_of(one)["x"] == "int64 [3]"
    assert added_and_filtered(one) == (0, 117 - sum(map(len, expected.values())))
    assert shard_bytes(one) == shard_bytes(two)


def test_a_window_does_not_jump_over_rows_of_another_split(tmp_path):
    frame = pd.DataFrame({"x": range(8), "part": ["train"] * 3 + ["test"] * 2 + ["train"] * 3})
    built = build_data(tmp_path, frame, splits={"by": "part"}, windows={"length": 2}, drop="part")
    assert sorted(column(built, "x")) == [[0, 1], [1, 2], [5, 6], [6, 7]]
    assert column(built, "x", "test") == [[3, 4]]


def test_ratios_keep_each_series_whole(tmp_path):
    frame = pd.DataFrame({"user": np.repeat(range(20), 4), "x": range(80)})
    splits, windows = {"ratios": {"train": 0.5, "test": 0.5}}, {"length": 4, "entity": "user"}
    built = build_data(tmp_path, frame, splits=splits, windows=windows)
    assert sorted(column(built, "x", "train+test")) == np.arange(80).reshape(20, 4).tolist()


def test_vectors_lists_and_missing_values_are_stacked_and_can_be_transformed(tmp_path):
    rows = [
        {
            "t": round(100 + n / 10, 1),
            "v": [n, -n],
            "tags": ["a"] * n,
            "gappy": None if n == 1 else n,
        }
        for n in (0, 1, 2, 4)
    ]
    built = build_file(
        tmp_path, "\n".join(map(json.dumps, rows)), "data.jsonl",
        features={"v": {"shape": [2]}, "tags": {"ragged": True}},
        windows={"length": 2, "time": "t", "step": 0.1},
        transforms={"filled": {"from": "gappy", "steps": [{"impute": 9}]}}, drop="t",
    )  # fmt: skip
    assert rows_of(built) == [
        {"v": [[0, 0], [1, -1]], "tags": [[], ["a"]], "gappy": [0, None], "filled": [0, 9]},
        {
            "v": [[1, -1], [2, -2]],
            "tags": [["a"], ["a", "a"]],
            "gappy": [None, 2],
            "filled": [9, 2],
        },
    ]
    batch = next(iter(built.load(batch_size=2, features=["v", "filled"])))
    assert batch["v"].shape == (2, 2, 2)
    assert batch["filled"].numpy().tolist() == [[0, 9], [9, 2]]


def test_exploding_a_list_of_objects_agrees_with_pandas(tmp_path, data):
    path = data / "jsonl" / "fashion_brands_eval.jsonl"
    spec = {"source": str(path), "explode": {"features": "spans", "index": "n"}, "drop": ["tokens"]}
    built = shardmill.build(spec, tmp_path)
    frame = pd.read_json(path, lines=True)
    expected = frame.explode("spans").dropna(subset="spans")
    found = rows_of(built)
    assert [row["text"] for row in found] == expected["text"].tolist()
    assert [{k: v for k, v in row["spans"].items() if v is not None} for row in found] == expected[
        "spans"
    ].tolist()
    assert [row["n"] for row in found] == expected.groupby(level=0).cumcount().tolist()
    assert added_and_filtered(built) == (238 - 129, 371)


@pytest.mark.parametrize("ragged", [False, True])
@pytest.mark.slow
def test_sub_sequences_are_those_of_a_sliding_window(tmp_path, small_pieces, ragged):
    rows = [{"id": n, "a": list(range(n)), "b": [str(-i) for i in range(n)]} for n in range(14)]
    content, features = "\n".join(map(json.dumps, rows)), {"a": {"ragged": ragged}}
    explode = {"features": ["a", "b"], "size": 4, "stride": 3}
    one, two = (
        build_file(tmp_path, content, "d.jsonl", workers=n, features=features, explode=explode)
        for n in (1, 2)
    )
    assert rows_of(one) == [
        {"id": row["id"], "a": a.tolist(), "b": b.tolist()}
        for row in rows[4:]
        for a, b in zip(*(sliding_window_view(row[name], 4)[::3] for name in "ab"), strict=True)
    ]
    assert types_of(one)["a"].endswith("int64 [4]")
    assert shard_bytes(one) == shard_bytes(two)


@pytest.mark.parametrize(
    "explode, pieces",
    [
        ({"by": "character", "size": 4, "remainder": "keep"}, [" né ", "à  b", " 😀"]),
        ({"by": "word", "size": 2, "stride": 1}, ["né à", "à b", "b 😀"]),
        ({"by": "word"}, ["né", "à", "b", "😀"]),
    ],
)
def test_text_is_cut_by_characters_or_words(explode, pieces):
    texts = [b"", " né à  b 😀".encode(), None]
    found = exploded(feature("text", "string", nullable=(0,)), texts, **explode)
    assert found == (feature("text", "string"), pieces)


def test_a_build_stores_the_pieces_of_text_and_of_tensors(tmp_path):
    rows = [
        {"text": "a b c", "x": np.arange(6).reshape(3, 2)},
        {"text": "", "x": np.zeros((0, 2), int)},
    ]
    explode = {"features": ["text", "x"], "by": "word", "size": 2, "remainder": "keep"}
    built = build_data(tmp_path, rows, explode=explode)
    assert rows_of(built) == [{"text": "a b", "x": [[0, 1], [2, 3]]}, {"text": "c", "x": [[4, 5]]}]
    assert types_of(built)["text"] == "string"


@pytest.mark.slow
def test_patches_of_image_files_and_their_masks_are_cut_alike(tmp_path):
    draw, rows, pictures = np.random.default_rng(0), [], []
    for height, width in [(9, 13), (4, 6), (4, 6)]:
        pictures.append(draw.integers(0, 256, (height, width, 3), np.uint8))
        Image.fromarray(pictures[-1]).save(packed := io.BytesIO(), "PNG")
        rows.append({"image": packed.getvalue(), "mask": pictures[-1][:, :, 0] // 64})
    rows += [rows[1] | {"image": b""}, rows[1] | {"mask": rows[0]["mask"]}]
    explode = {"features": ["image", "mask"], "size": [4, 5], "stride": [2, 4]}
    built = build_data(tmp_path, rows, explode=explode, rejects={"max_rows": 2})
    views = [sliding_window_view(picture, (4, 5, 3))[::2, ::4] for picture in pictures]
    expected = np.concatenate([view.reshape(-1, 4, 5, 3) for view in views])
    assert column(built, "image") == expected.tolist()
    assert column(built, "mask") == (expected[..., 0] // 64).tolist()
    assert manifest_of(built)["ledger"]["rejected"] == 2


@pytest.mark.parametrize("size", [None, [2], [2, 3], [2, 3, 2]])
def test_tensors_are_cut_as_numpy_slices_them_with_what_is_left_at_the_edges(size):
    arrays = [
        np.arange(np.prod(shape)).reshape(shape) for shape in [(3, 4, 3), (0, 1, 3), (1, 7, 3)]
    ]
    _, found = exploded(feature("x", shape=[None, None, 3]), arrays, size=size, remainder="keep")
    expected = [entry for array in arrays for entry in array]
    if size:
        expected = [
            array[tuple(slice(at, at + n) for at, n in zip(corner, size, strict=True))]
            for array in arrays
            for corner in itertools.product(
                *(range(0, d, n) for d, n in zip(array.shape, size, strict=False))
            )
        ]
    assert found == [piece.tolist() for piece in expected]


@pytest.mark.parametrize(
    "spec, message",
    [
        ({"windows": {"length": 2, "time": "t"}}, "line 3 has the same time as .*line 2"),
        ({"windows": {"length": 2, "time": "t", "step": "1d"}}, "`step` must be a number"),
        ({"windows": {"length": 2, "time": "t", "step": "daily"}}, "such as 250ms"),
        ({"windows": {"length": 9}}, '"train" got no rows'),
        ({"windows": {"length": 2, "horizon": 1}}, "name the features to forecast"),
        (
            {"windows": {"length": 2}, "splits": {"ratios": {"train": 0.5, "test": 0.5}}},
            "Split by `time`",
        ),
        ({"explode": "text"}, "add `by: word`"),
        ({"explode": "t"}, "Name a list"),
    ],
)
def test_what_cannot_be_reshaped_says_why(tmp_path, spec, message):
    with pytest.raises(shardmill.ShardmillError, match=message):
        build_file(tmp_path, "t,text\n1,a\n1,b\n", **spec)


def test_a_day_of_25_hours_is_no_gap(tmp_path):
    days = pd.date_range("2020-10-30", periods=7, freq="D", tz="America/New_York")
    frame = pd.DataFrame({"day": days, "n": range(7)}).drop(4)
    built = build_data(tmp_path, frame, windows={"time": "day", "step": "1d", "length": 2})
    assert column(built, "n") == [[0, 1], [1, 2], [2, 3], [5, 6]]
