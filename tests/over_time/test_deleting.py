"""`shardmill delete`."""

import gzip
import json
from pathlib import Path

import pandas as pd
import pytest

import shardmill
from shardmill.beam_pipelines.delete import delete
from shardmill.records.files.tables import read_table, to_buffer
from shardmill.report.page import report_of
from shardmill.stats import files as statistics_files
from tests.building import build_data, column, manifest_of, rows_of
from tests.over_time.days import SPLITS, day, ids_of, run, totals


def files_with(text, folder):
    def content(path):
        data = path.read_bytes()
        if path.suffix == ".arrow":
            return to_buffer(read_table(data)).to_pybytes()  # It may have been compressed.
        return gzip.decompress(data) if path.suffix == ".gz" else data

    files = (path for path in folder.rglob("*") if path.is_file())
    return sorted(path.name for path in files if text.encode() in content(path))


def secretly(n):
    return "SECRET" if n in (105, 106, 310) else f"user{n % 5}"


@pytest.fixture(params=[{"partition": "day"}, {}], ids=["partitioned", "plain"])
def filled(days, request):
    days.spec = request.param | {"splits": SPLITS, "rejects": {"max_rows": 1}, "label": "x"}
    for number in (1, 2, 3):
        days.write(number, range(100 * number, 100 * number + 50), user=secretly)
        days.put(f"day={day(number)}/bad.csv", "id,x,user\n1,2,SECRET,4\n1,2,a\n")
        days.append()
    return days.open()


def test_after_gc_no_file_holds_the_rows_and_other_shards_stay(days, filled):
    run("tag", days.out, "old")
    said = run("delete", days.out, "--where", "user == 'SECRET'")
    after = days.open()
    assert "Deleted 3 row(s)" in said
    assert all(place in said for place in ('tagged "old"', "shardmill gc", "the source"))
    for split in filled.splits:
        assert rows_of(after, split) == [r for r in rows_of(filled, split) if r["user"] != "SECRET"]
        assert after.statistics(split).datasets[0].num_examples == after.splits[split]
        for old, new in zip(filled.files(split), after.files(split), strict=True):
            assert (old != new) == (b"SECRET" in gzip.decompress(Path(old).read_bytes()))
    assert manifest_of(after)["label"] == ["x"]
    assert files_with("SECRET", days.out)
    run("tag", days.out, "old", "--remove")
    days.collect()
    assert files_with("SECRET", days.out) == []
    assert "SECRET" not in report_of(after._stored)
    assert "Nothing was published" in run("delete", days.out, "--where", "user == 'SECRET'")
    days.write(4, [400])
    assert ids_of(days.append()) == [*ids_of(after), 400]


def test_the_statistics_are_those_of_a_build_of_the_rows_that_are_left(tmp_path):
    rows = [{"id": n, "tags": ["a"] * (n % 3), "x": None if n % 4 else n / 2} for n in range(40)]
    dataset = build_data(tmp_path, rows, output={"shards": 4, "compression": "none"})
    done = delete(Path(dataset.directory).parent, "id < 10 or id % 8 == 0", None)
    after = shardmill.open(done.stored.directory)
    expected = build_data(tmp_path, [row for row in rows if row["id"] >= 10 and row["id"] % 8])
    assert (rows_of(after), len(after.files())) == (rows_of(expected), 3)
    assert manifest_of(after)["splits"]["train"]["missing"] == {"x": 23}
    for got, wanted in zip(
        *(d.statistics().datasets[0].features for d in (after, expected)), strict=True
    ):
        assert got.num_stats.mean == pytest.approx(wanted.num_stats.mean)
        assert (got.num_stats.min, got.string_stats) == (wanted.num_stats.min, wanted.string_stats)


def test_rejected_rows_go_even_if_no_stored_row_matches(days, filled):
    before = ids_of(filled)
    assert "rejected rows have been left out" in run("delete", days.out, "--where", "id < 0")
    days.collect()
    assert (list(days.out.rglob("rejects.jsonl")), ids_of(days.open())) == ([], before)


def test_whole_partitions_go_unread_and_others_are_not_searched(days):
    for number in (1, 2, 3):
        days.write(number, [number, 10 + number])
    first, second, _ = days.append(drop="day").files()
    Path(first).write_bytes(b"x" * Path(first).stat().st_size)
    run("delete", days.out, "--where", f"day >= '{day(2)}' and id > 12")
    run("delete", days.out, "--where", f"day == '{day(1)}'")
    assert (ids_of(after := days.open()), after.files()[0]) == ([2, 3, 12], second)
    assert days.append(True).directory == after.directory
    days.write(3, [4], "late.csv")
    with pytest.warns(shardmill.ShardmillWarning, match="they are back"):
        assert totals(days.append(True)) == {day(2): 2, day(3): 3}


def test_all_rows_may_go_and_new_ones_come(days, filled):
    for condition in ("true", f"day != '{day(1)}'", "id >= 200"):
        with pytest.raises(shardmill.ShardmillError, match="rows match.*\n.*--max-loss 1"):
            delete(days.out, condition, None)
    assert days.open().directory == filled.directory
    run("delete", days.out, "--where", "true", "--max-loss", 1)
    assert days.open().splits == {"train": 0, "test": 0}
    days.collect()
    days.write(4, range(20))
    assert ids_of(after := days.append()) == list(range(20))
    assert after.statistics().datasets[0].num_examples == after.splits["train"]
    assert "Splits" in report_of(after._stored)


@pytest.fixture(params=[{"partition": "day"}, {}], ids=["partitioned", "plain"])
def numbered(days, request):
    steps = {
        "user": {"vocabulary": {"top_k": 5}},
        "x": "z_score",
        "n": {"from": "id", "steps": "vocabulary"},
    }
    days.spec = request.param | {"transforms": steps}
    days.write(1, range(100, 300), user=secretly)
    return days.append()


@pytest.mark.slow
def test_a_vocabulary_is_compared_by_raw_values_and_the_transforms_stay(days, numbered):
    said = run("delete", days.out, "--where", "user == 'user1' or n == 102")
    assert ids_of(after := days.open()) == [
        n for n in range(100, 300) if n == 106 or (n % 5 != 1 and n != 102)
    ]
    assert 'the vocabularies of "user"' in said
    raw = {"user": ["user1"], "x": [3.0], "id": [102]}
    assert str(after.transform(raw)) == str(numbered.transform(raw))
    with pytest.warns(shardmill.ShardmillWarning, match="leave out 160 rows"):
        assert after.statistics(raw=True).datasets[0].num_examples == 160
    assert "leave out 160 rows" in report_of(after._stored)
    compared = json.loads(
        run("diff", numbered.directory, days.out, "--json", "--max-distance", "0.3")
    )
    assert compared["features"]["user"]["distance"] > 0.1
    days.write(2, range(100, 300), user=lambda n: "user0")
    with pytest.raises(shardmill.ShardmillError, match='"user": moved'):
        days.append(expect={"drift": True})


def test_a_condition_that_depends_on_an_unseen_token_fails(days, numbered):
    (keys := days.folder / "keys.csv").write_text("user\nuser1\nSECRET\n")
    conditions = ["user == 'SECRET'", "startswith(user, 'S')", "coalesce(user, 'a') == 'a'"]
    for where, path in [*((where, None) for where in conditions), (None, keys)]:
        with pytest.raises(
            shardmill.ShardmillError, match=r'whether 2 row.*"user" that was out of the vocabulary'
        ):
            delete(days.out, where, path)
    assert days.open().directory == numbered.directory
    for where in ("user == 'SECRET' and id > 200", "user is missing"):
        assert delete(days.out, where, None).rows == 0
    assert delete(days.out, "user in ['user0']", None).rows == 39
    assert delete(days.out, "id < 110 and user != 'user1'", None).rows == 8


def test_a_transformed_feature_is_compared_only_as_stored(days, numbered):
    with pytest.raises(
        shardmill.ShardmillError, match='"x" is stored as its transform.*\n.*--stored'
    ):
        delete(days.out, "x < 18", None)
    run("delete", days.out, "--stored", "--where", "x < -1.7 or user == 5")
    assert ids_of(days.open()) == [n for n in range(102, 300) if n not in (105, 106)]


@pytest.mark.parametrize("steps", [[{"impute": -1}, "vocabulary"], [{"impute": -1}]])
def test_an_imputed_feature_is_compared_by_its_raw_values(tmp_path, steps):
    rows = {"id": list(range(7)), "user": [5, 5, 5, 0, None, None, 7]}
    shardmill.build({"transforms": {"user": steps}}, out := tmp_path / "out", data=rows)
    (keys := tmp_path / "keys.csv").write_text("user\n0\n")
    delete(out, None, keys)
    assert ids_of(shardmill.open(out)) == [0, 1, 2, 4, 5, 6]
    for where in ("user < 3", "user is missing"):
        with pytest.raises(shardmill.ShardmillError, match='a missing "user" is stored as -1'):
            delete(out, where, None)
    assert delete(out, "user == 7", None).rows == 1


def test_a_raw_name_means_the_raw_feature_whatever_is_stored_under_it(tmp_path):
    spec = {
        "map": lambda table: {"mail": [f"#{len(mail.as_py())}" for mail in table["mail"]]},
        "transforms": {"b": {"from": "a"}, "a": {"from": "b"}, "n": {"from": "c", "steps": "vocabulary"}},
        "drop": "c",
    }  # fmt: skip
    rows = {
        "id": [1, 2, 3, 4],
        "a": [1, 2, 3, 4],
        "b": [4, 3, 2, 1],
        "c": [*"wxyz"],
        "mail": [*"klmn"],
    }
    shardmill.build(spec, tmp_path, data=rows)
    delete(tmp_path, "a == 1 or c == 'x'", None)
    assert ids_of(shardmill.open(tmp_path)) == [3, 4]
    with pytest.raises(shardmill.ShardmillError, match='"mail" is stored as a `map` left it'):
        delete(tmp_path, "mail == 'm'", None)


def test_keys_come_from_csv_or_parquet_and_all_their_columns_must_match(days, numbered):
    (keys := days.folder / "keys.csv").write_text("\ufeffuser,id\r\n user1 ,101\r\nuser1,102\r\n")
    with pytest.warns(shardmill.ShardmillWarning, match="no row has 1 of the 2 keys"):
        assert delete(days.out, None, keys).rows == 1
    pd.DataFrame({"n": [103, 104, 999]}).to_parquet(keys := days.folder / "keys.parquet")
    with pytest.warns(shardmill.ShardmillWarning):
        assert delete(days.out, "id > 103", keys).rows == 1
    assert column(days.open(), "id")[:4] == [100, 102, 103, 105]


@pytest.mark.parametrize(
    ("where", "keys", "message"),
    [(None, None, "Say which rows"), ("usr == 1", None, 'Did you mean "user"'), ("", None, "--where"),
     (None, "user1\nuser2\n", "first line must name features"), (None, "", "can't be read"),
     (None, "id\n1\nx\n", 'key 2, column "id"'), (None, "id,id\n1,1\n", "twice")],
)  # fmt: skip
@pytest.mark.slow
def test_a_mistake_deletes_nothing(days, where, keys, message):
    days.write(1, [1])
    before = days.append()
    (path := days.folder / "keys.csv").write_text(keys or "")
    with pytest.raises(shardmill.ShardmillError, match=message):
        delete(days.out, where, None if keys is None else path)
    assert days.open().directory == before.directory


def test_a_rerun_of_the_same_build_does_not_bring_rows_back(days):
    days.write(1, [1, 2])
    shardmill.build(days.folder / "in", days.out)
    run("delete", days.out, "--where", "id == 1")
    assert ids_of(shardmill.build(days.folder / "in", days.out)) == [2]


def test_missing_tokens_do_not_come_to_count_as_unseen(tmp_path):
    rows = {"id": [1, 2, 3], "w": ["a", None, "b"], "v": ["a", "b", "a"]}
    shardmill.build(
        {"transforms": {"w": "vocabulary", "v": {"vocabulary": 1}}}, tmp_path, data=rows
    )
    left = delete(tmp_path, "id == 3", None).stored
    assert statistics_files.read(left).unknown_shares() == {"v": 0.5}


@pytest.mark.slow
def test_a_dataset_whose_split_was_emptied_is_a_source(tmp_path):
    shardmill.save_splits({"train": {"id": [1]}, "test": {"id": [2]}}, tmp_path / "a")
    delete(tmp_path / "a", "id == 2", None)
    assert shardmill.build(tmp_path / "a", tmp_path / "b").splits == {"train": 1}
