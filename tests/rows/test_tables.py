"""Joins, filters, deduplication and splits, against pandas."""

import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import shardmill
from shardmill.rows.operations.strata import stratified
from tests.building import (
    build_data,
    build_file,
    column,
    manifest_of,
    rows_of,
    shard_bytes,
    types_of,
)


@pytest.fixture(scope="module")
def orders():
    draw = np.random.default_rng(0)
    return pd.DataFrame({
        "id": np.arange(120),
        "user": pd.array([None if n == 9 else n for n in draw.integers(0, 10, 120)], "Int64"),
        "shop": draw.choice(["a", "b", "c"], 120, p=[0.6, 0.3, 0.1]),
        "amount": draw.integers(0, 6, 120),
    })  # fmt: skip


def records_of(frame):
    return json.loads(frame.to_json(orient="records"))


def ledger(dataset):
    found = manifest_of(dataset)["ledger"]
    return found["read"], found["written"], found["filtered"], found["rejected"]


@pytest.mark.slow
def test_joins_filters_and_deduplication_agree_with_pandas_on_any_workers(
    tmp_path, orders, small_pieces
):
    users = pd.DataFrame({"number": pd.array([*range(7), None], "Int64"), "age": range(20, 28)})
    users.to_parquet(tmp_path / "users.parquet")
    rates = pd.DataFrame(
        [(s, a, a * 2 + 1) for s in "ab" for a in range(6)], columns=["shop", "amount", "fee"]
    )
    rates.to_csv(tmp_path / "rates.csv", index=False, sep=";")
    spec = {
        "join": [
            {"path": str(tmp_path / "users.parquet"), "key": "user", "side_key": "number"},
            {
                "path": str(tmp_path / "rates.csv"),
                "key": ["shop", "amount"],
                "how": "inner",
                "prefix": "r_",
            },
        ],
        "filter": ["r_fee > 1", lambda row: row["age"] != 22],
        "deduplicate": ["user", "amount"],
    }
    one, two = (build_file(tmp_path, orders.to_csv(index=False), workers=n, **spec) for n in (1, 2))
    expected = orders.merge(users.dropna().rename(columns={"number": "user"}), how="left")
    expected = expected.merge(rates.rename(columns={"fee": "r_fee"})).sort_values("id")
    expected = expected[(expected["r_fee"] > 1) & (expected["age"] != 22)]
    expected = expected.drop_duplicates(["user", "amount"])
    assert rows_of(one) == records_of(expected)
    assert (types_of(one)["age"], types_of(one)["r_fee"]) == ("int64?", "int64")
    assert ledger(one) == (120, len(expected), 120 - len(expected), 0)
    assert shard_bytes(one) == shard_bytes(two)


def test_whole_rows_are_deduplicated_by_value_within_each_of_the_sources_splits(tmp_path):
    rows = [
        {"x": x, "l": items}
        for x, items in [(0.0, []), (-0.0, []), (0.0, None), (None, []), (0.0, [1]), (None, [])]
    ]
    for split in ("train", "test"):
        (tmp_path / f"{split}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    paths = {split: str(tmp_path / f"{split}.jsonl") for split in ("train", "test")}
    built = shardmill.build({"source": {"path": paths}, "deduplicate": True}, tmp_path / "out")
    assert rows_of(built) == rows_of(built, "test") == [rows[0], *rows[2:5]]


@pytest.mark.slow
def test_a_key_that_a_split_lacks_is_an_error_but_a_filter_sees_it_as_missing(tmp_path):
    (tmp_path / "train.csv").write_text("id,label\n1,a\n2,b\n")
    (tmp_path / "test.csv").write_text("id\n3\n4\n")
    source = {"path": {split: str(tmp_path / f"{split}.csv") for split in ("train", "test")}}
    with pytest.raises(shardmill.ShardmillError, match='test.csv lacks the column "label"'):
        shardmill.build({"source": source, "deduplicate": "label"}, tmp_path / "out")
    (tmp_path / "parts.csv").write_text("id,part\n1,train\n2,test\n")
    parts = {"path": source["path"] | {"train": str(tmp_path / "parts.csv")}}
    with pytest.raises(shardmill.ShardmillError, match='"test" already has files of its own'):
        shardmill.build({"source": parts, "splits": {"by": "part"}}, tmp_path / "out")
    built = shardmill.build(
        {"source": source, "filter": "label is missing or label == 'b'"}, tmp_path / "out"
    )
    assert column(built, "id", "train+test") == [2, 3, 4]


def test_every_rejected_row_keeps_its_line_through_the_operations(tmp_path, small_pieces):
    (tmp_path / "keep.py").write_text("def keep(row):\n    return 1 / (int(row['n']) - 30) != 0\n")
    cells = {10: "x,1", 50: "50,", 70: "-70,1"}
    content = "n,t\n" + "".join(cells.get(n, f"{n},{n}") + "\n" for n in range(90))
    built = build_file(
        tmp_path, content, features={"n": "int64"}, filter=[f"{tmp_path}/keep.py:keep", "n != 5"],
        splits={"time": "t", "until": {"train": 80, "test": None}}, transforms={"n": ["log1p"]},
        rejects={"max_rows": 4},
    )  # fmt: skip
    with open(f"{built.directory}/rejects.jsonl") as file:
        rejects = sorted(map(json.loads, file), key=lambda reject: reject["line"])
    assert [rejects[0]["raw"], rejects[3]["raw"]] == ["x,1", '{"n": -70, "t": 1}']
    found = {reject["line"]: reject["reason"] for reject in rejects}
    assert sorted(found) == [12, 32, 52, 72]
    assert "ZeroDivisionError" in found[32]
    assert "chooses the split is missing" in found[52]
    assert ledger(built) == (90, 85, 1, 4)


def test_splits_by_time_end_just_before_their_cut_offs(tmp_path, small_pieces):
    days = pd.Series(pd.date_range("2020-01-01", periods=60)).sample(frac=1, random_state=0)
    splits = {"time": "day", "until": {"train": "2020-02-01", "test": "2020-02-20"}}
    built = build_file(
        tmp_path, days.to_csv(index=False, header=["day"]), splits=splits, output={"shuffle": False}
    )
    assert column(built, "day") == days[days < "2020-02-01"].dt.date.tolist()
    assert (
        column(built, "day", "test")
        == days[days.between("2020-02-01", "2020-02-19")].dt.date.tolist()
    )
    assert ledger(built) == (60, 50, 10, 0)


@pytest.mark.parametrize(
    "values, expected",
    [
        ({}, {"a": "a", "b": "b", "c": "c"}),
        ({"test": "c", "train": None}, {"train": "ab", "test": "c"}),
    ],
)
def test_splits_by_a_columns_value(tmp_path, orders, values, expected):
    built = build_data(tmp_path, orders, splits={"by": "shop", "values": values}, drop="shop")
    assert {split: sorted(column(built, "id", split)) for split in built.splits} == {
        split: orders["id"][orders["shop"].isin(list(shops))].tolist()
        for split, shops in expected.items()
    }


@pytest.mark.slow
def test_stratified_splits_are_exact_and_do_not_depend_on_work_units(tmp_path, request):
    labels = np.random.default_rng(0).permutation(["a"] * 100 + ["b"] * 40 + ["c"] * 11)
    content = pd.DataFrame({"id": range(151), "label": labels}).to_csv(index=False)
    splits = {"ratios": {"train": 0.7, "validation": 0.2, "test": 0.1}, "stratify": "label"}
    whole = build_file(tmp_path, content, splits=splits)
    counts = {
        s: whole.to_pandas(s)["label"].value_counts().sort_index().tolist() for s in whole.splits
    }
    assert counts == {"train": [70, 28, 8], "validation": [20, 8, 2], "test": [10, 4, 1]}
    assert sorted(column(whole, "id", "train+validation+test")) == list(range(151))
    assert 40 < np.mean(column(whole, "id", "validation")) < 110
    request.getfixturevalue("small_pieces")
    one, two = (build_file(tmp_path, content, splits=splits, workers=n) for n in (1, 2))
    assert column(one, "id", "test") == column(whole, "id", "test")
    assert shard_bytes(one) == shard_bytes(two)


@pytest.mark.parametrize("sizes", [[5] * 200, [2] * 500, [15] * 60, [1, 3, 7, 29] * 25])
def test_small_strata_keep_the_ratios_each_and_in_all(sizes):
    ratios, classes = {"train": 0.8, "validation": 0.1, "test": 0.1}, np.arange(len(sizes))
    labels = np.repeat(classes, sizes)
    draws = np.random.default_rng(0).permutation(len(labels))
    chosen, _ = stratified(pa.chunked_array([labels]), draws, np.ones_like(labels), ratios)
    counts = pd.crosstab(labels, chosen).to_numpy()
    shares = np.outer(sizes, list(ratios.values()))
    assert np.abs(counts - shares).max() < 1
    assert np.abs(counts.sum(0) - shares.sum(0)).max() <= 1
    assert counts[:, 0].all()


@pytest.mark.slow
def test_small_strata_are_rounded_alike_in_any_work_units(tmp_path, request):
    content = pd.DataFrame({"id": range(200), "label": np.arange(200) % 40}).to_csv(index=False)
    splits = {"ratios": {"train": 0.8, "validation": 0.1, "test": 0.1}, "stratify": "label"}
    whole = build_file(tmp_path, content, splits=splits)
    assert whole.splits == {"train": 160, "validation": 20, "test": 20}
    request.getfixturevalue("small_pieces")
    pieces = build_file(tmp_path, content, splits=splits)
    assert column(pieces, "id", "test") == column(whole, "id", "test")


def test_a_filter_leaves_each_row_in_the_split_that_its_hash_gives(tmp_path, orders):
    splits = {"ratios": {"train": 0.5, "test": 0.5}}
    whole, some = (build_data(tmp_path, orders, splits=splits, filter=f) for f in ([], "id < 60"))
    assert column(some, "id", "test") == [n for n in column(whole, "id", "test") if n < 60]


@pytest.mark.parametrize(
    "spec, message",
    [
        ({"join": {"key": "k"}}, 'side.csv: the key "a" is in more than one row'),
        ({"join": {"key": "k", "side_key": "v"}}, 'both tables have "k". Give a `prefix`'),
        ({"join": {"key": "n"}}, 'in the side table: there is no feature "n"'),
        ({"filter": "n > 9"}, r'"train" got no rows out of the 2 read \(0 rejected, 2 filtered\)'),
        (
            {"splits": {"time": "k", "until": {"train": 1}}},
            '"k" is string, which has no time order',
        ),
        ({"splits": {"time": "n", "until": {"train": 2, "test": 1}}}, "must rise"),
        ({"splits": {"time": "n", "until": {"train": 9, "test": None}}}, '"test" got no rows'),
        (
            {"splits": {"by": "k", "values": {"train": "a"}}},
            'line 3, column "k": "A" is not listed',
        ),
        ({"splits": {"by": "k"}}, "differ only in letter case"),
        ({"splits": {"by": "k", "ratios": {"train": 1}}}, "give `ratios`"),
    ],
)
def test_an_operation_that_cannot_be_done_says_why(tmp_path, spec, message):
    (tmp_path / "side.csv").write_text("k,v\na,x\na,y\n")
    spec = (
        {"join": {"path": str(tmp_path / "side.csv"), **spec["join"]}} if "join" in spec else spec
    )
    with pytest.raises(shardmill.ShardmillError, match=message):
        build_file(tmp_path, "k,n\na,1\nA,2\n", **spec)


def test_a_join_that_matches_nothing_warns_and_an_empty_side_table_is_named(tmp_path):
    (side := tmp_path / "side.csv").write_text("k,v\n1,a\n2,b\n")
    join = {"path": str(side), "key": "k"}
    with pytest.warns(shardmill.ShardmillWarning, match="`join`: 0 rows had a match; check"):
        build_file(tmp_path, "k,x\n001,1\n002,2\n", join=join)
    side.write_text("k,v\n")
    with pytest.raises(shardmill.ShardmillError, match="side.csv: the side table has no rows"):
        build_file(tmp_path, "k,x\n1,1\n", join=join)
