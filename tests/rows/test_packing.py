import itertools
import json

import apache_beam as beam
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shardmill
from shardmill import ShardmillError
from shardmill.beam_pipelines import BuildDataset
from shardmill.beam_pipelines.preview import preview
from shardmill.beam_pipelines.runners.progress import Reporter
from shardmill.building.inputs.request import read_spec
from shardmill.cli.display import ledger_line
from shardmill.rows.operations.packing import fitted_rows
from tests.building import build_data, build_file, manifest_of, rows_of, shard_bytes, stored_of


def documents(count, first=0):
    """Each one's ids tell which it is, and its mask marks the odd ones."""
    sizes = np.random.default_rng(0).integers(0, 12, count).tolist()
    lists = [[100 * (first + n) + at + 1 for at in range(size)] for n, size in enumerate(sizes)]
    return [
        {"ids": ids, "mask": [i % 2 == 1 for i in ids], "day": n % 2} for n, ids in enumerate(lists)
    ]


def as_lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def segments(dataset, split="train"):
    """The ids of each segment. It checks all that must hold within a row."""
    found = []
    for row in dataset.rows(split):
        numbers = row["segment_ids"]
        assert (row["mask"] == (row["ids"] % 2 == 1) & (row["ids"] > 0)).all()
        assert not row["ids"][numbers == 0].any()
        sizes = np.bincount(numbers)[1:]
        assert (
            numbers[: sizes.sum()].tolist() == np.repeat(np.arange(len(sizes)) + 1, sizes).tolist()
        )
        assert row["positions"][: sizes.sum()].tolist() == [at for n in sizes for at in range(n)]
        found += [row["ids"][numbers == n + 1].tolist() for n in range(len(sizes))]
    return found


def test_concat_cuts_rows_and_counts_them_in_the_ledger(tmp_path):
    data = [
        {"ids": ids, "w": [0.5] * len(ids), "x": 1}
        for ids in ([1, 2], [], [3, 4, 5, 6, 7, 8, 1, 2, 3])
    ]
    pack = {"features": ["ids", "w"], "length": 4, "separator": {"ids": 9, "w": 1}}
    dataset = build_data(tmp_path, data, pack=pack, drop="x")
    assert {name: values.tolist() for name, values in dataset.to_numpy().items()} == {
        "ids": [[1, 2, 9, 9], [3, 4, 5, 6], [7, 8, 1, 2], [3, 9, 0, 0]],
        "w": [[0.5, 0.5, 1, 1], [0.5] * 4, [0.5] * 4, [0.5, 1, 0, 0]],
        "segment_ids": [[1, 1, 1, 2], [1] * 4, [1] * 4, [1, 1, 0, 0]],
        "positions": [[0, 1, 2, 0], [0, 1, 2, 3], [0, 1, 2, 3], [0, 1, 0, 0]],
    }
    manifest = manifest_of(dataset)
    assert (manifest["ledger"]["read"], manifest["ledger"]["added"]) == (3, 1)
    assert "87.5% full" in manifest["origin"]["notes"][-1]


@pytest.mark.parametrize("mode", ["concat", "fit"])
@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.slow
def test_no_token_is_lost_however_many_workers_pack(tmp_path, monkeypatch, mode, shuffle):
    monkeypatch.setattr("shardmill.building.inputs.request.PIECE_BYTES", 1500)
    rows = documents(80)
    spec = {
        "pack": {"features": ["ids", "mask"], "length": 16, "separator": -2, "mode": mode},
        "output": {"shuffle": shuffle},
    }
    one, two = (build_file(tmp_path, as_lines(rows), "a.jsonl", workers=n, **spec) for n in (1, 2))
    assert shard_bytes(one) == shard_bytes(two)
    found, expected = segments(one), [[*row["ids"], -2] for row in rows]
    tokens, in_order = (list(itertools.chain(*lists)) for lists in (found, expected))
    assert sorted(tokens) == sorted(in_order)
    assert (tokens == in_order) == (mode == "concat" and not shuffle)
    assert mode == "concat" or sorted(found) == sorted(expected)
    assert stored_of(one).manifest.ledger.filtered_by == {"pack": 80 - one.splits["train"]}
    if shuffle:
        assert (
            np.median([np.ptp(r["ids"][r["ids"] > 0]) for r in one.rows() if r["ids"].max() > 0])
            > 1000
        )


@pytest.mark.slow
def test_splits_partitions_and_appends_are_packed_apart(tmp_path):
    pack = {"features": ["ids", "mask"], "length": 16, "mode": "fit"}
    spec = {"pack": pack, "splits": {"ratios": {"train": 0.7, "test": 0.3}}, "partition": "day"}
    rows = documents(40) + documents(20, first=40)
    shardmill.build(spec, tmp_path / "out", data=rows[:40])
    dataset = shardmill.build(spec, tmp_path / "out", data=rows[40:], append=True)
    for day in (0, 1):
        found = [
            ids
            for split in dataset.splits
            for ids in segments(dataset.where(f"day == {day}"), split)
        ]
        assert sorted(found) == sorted(r["ids"] for r in rows if r["day"] == day and r["ids"])


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"ids": [1] * 4, "mask": [1] * 4}, r"(?s)more than the 3 that fit.*len\(ids\) <= 3"),
        ({"ids": [1], "mask": []}, 'it has 0 values, and "ids" 1'),
        ({"ids": None, "mask": []}, "a value is missing"),
    ],
)
@pytest.mark.slow
def test_a_row_that_cannot_be_packed_is_rejected(tmp_path, row, message):
    pack = {"features": ["ids", "mask"], "length": 4, "separator": 9, "mode": "fit"}
    data = [{"ids": [5], "mask": [1]}, row]
    with pytest.raises(ShardmillError, match=message):
        build_data(tmp_path, data, pack=pack)
    assert rows_of(build_data(tmp_path, data, pack=pack, rejects={"max_rows": 1}))[0]["ids"] == [
        5,
        9,
        0,
        0,
    ]


@pytest.mark.slow
def test_a_pipelines_rows_are_packed(tmp_path):
    spec = {"pack": {"features": ["ids", "mask"], "length": 16, "mode": "fit"}}
    with beam.Pipeline("FnApiRunner") as pipeline:
        pipeline | beam.Create(documents(40)) | BuildDataset(spec, str(tmp_path))

    expected = [row["ids"] for row in documents(40) if row["ids"]]
    assert sorted(segments(shardmill.open(tmp_path))) == expected


def test_text_cannot_be_packed(tmp_path):
    with pytest.raises(ShardmillError, match="not a list of numbers"):
        build_data(tmp_path, {"t": ["a"]}, pack={"features": "t", "length": 4})


def test_a_preview_shows_packed_rows_after_their_steps(tmp_path):
    (path := tmp_path / "a.jsonl").write_text(as_lines(documents(9)))
    spec = {
        "source": str(path),
        "pack": {"features": "ids", "length": 8},
        "transforms": {"positions": [{"cast": "uint8"}]},
    }
    found = preview(read_spec(spec, None), 5, Reporter())
    assert found.after["positions"].describe() == "uint8 [8]"
    assert found.ledger.written == -(-sum(len(row["ids"]) for row in documents(9)[:5]) // 8)


@settings(max_examples=50)
@given(st.lists(st.integers(1, 20), max_size=40))
def test_fitted_rows_hold_their_members_and_no_two_could_be_one(sizes):
    filled = np.sort(np.bincount(fitted_rows(np.array(sizes, np.int64), 20), sizes))
    assert (filled <= 20).all()
    assert len(filled) < 2 or filled[:2].sum() > 20


def test_labels_are_padded_and_separated_with_their_fill(tmp_path):
    def labelled(table):
        return {"labels": [[-100, *ids[1:]] for ids in table["ids"].to_pylist()]}

    data = {"ids": [[11, 12, 13], [21, 22]]}
    spec = {"map": labelled, "pack": {"features": ["ids", "labels"], "length": 9, "separator": 2}}
    with pytest.raises(ShardmillError, match=r"features: {labels: {fill: -100}}"):
        build_data(tmp_path, data, **spec)
    (row,) = rows_of(build_data(tmp_path, data, features={"labels": {"fill": -100}}, **spec))
    assert row["ids"] == [11, 12, 13, 2, 21, 22, 2, 0, 0]
    assert row["labels"] == [-100, 12, 13, -100, -100, 22, -100, -100, -100]


def test_the_ledger_does_not_credit_packed_rows_to_explode(tmp_path):
    built = build_data(tmp_path, {"ids": [[1] * 6]}, pack={"features": "ids", "length": 2})
    assert ledger_line(stored_of(built).manifest.ledger).startswith("1 rows read + 2 added = 3 ")
