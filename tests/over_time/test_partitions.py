"""`partition`, `retain` and `where`."""

import datetime
import json
import pickle
import random
from pathlib import Path

import apache_beam as beam
import pandas as pd
import pytest
import tensorflow as tf
from apache_beam.testing.util import assert_that, equal_to

import shardmill
from shardmill.beam_pipelines import BuildDataset, ReadDataset
from shardmill.records.versions import verify as verifying
from shardmill.report.page import report_of
from shardmill.stats.timeline import timeline
from tests.building import build_data, column, manifest_of, shard_bytes
from tests.over_time.days import SPLITS, Days, day, ids_of, run, totals
from tests.pipelines import pipeline


def days_in_each_shard(dataset):
    for split in dataset.splits:
        for path in dataset.files(split):
            (records,) = tf.data.TFRecordDataset(path, "GZIP").batch(100_000)
            yield set(dataset.parse(records)["day"].numpy().tolist())


@pytest.fixture(scope="module")
def week(tmp_path_factory):
    days = Days(tmp_path_factory.mktemp("week"), {"partition": "day", "splits": SPLITS})
    for number in (3, 1, 2):
        days.write(number, range(100 * number, 100 * number + 40))
    days.append()
    days.write(10, range(1000, 1020))
    days.write(1, [199], "late.csv")
    return days.append()


def test_partitions_are_in_order_and_no_shard_has_two(week):
    assert totals(week) == {day(1): 41, day(2): 40, day(3): 40, day(10): 20}
    assert list(week.partitions) == [day(1), day(2), day(3), day(10)]
    assert {
        s: sum(p.get(s, 0) for p in week.partitions.values()) for s in week.splits
    } == week.splits
    assert {len(found) for found in days_in_each_shard(week)} == {1}
    assert column(week, "day") == sorted(column(week, "day"))
    assert verifying.verify(week._stored)[1] == []
    assert f"4 partition(s) by day: {day(1)} to {day(10)}" in run("inspect", week.directory)


def test_where_gives_those_partitions_on_every_reader(week):
    late = week.where(f"day >= '{day(3)}'")
    expected = [n for n in column(week, "id") if n >= 300]
    assert list(late.partitions) == [day(3), day(10)]
    assert late.splits["train"] == len(expected) == len(late.load())
    assert [int(row["id"]) for row in late.load()] == expected
    assert sorted(n for b in late.batches(batch_size=7, shuffle=True) for n in b["id"]) == sorted(
        expected
    )
    assert late.to_numpy()["id"].tolist() == late.to_pandas()["id"].tolist() == expected
    assert late.to_arrow("train[:3]")["id"].to_pylist() == expected[:3]
    assert column(pickle.loads(pickle.dumps(late)), "id") == expected
    assert set(late.files()) < set(week.files())
    assert repr(late.rows()) != repr(week.rows()[: len(expected)])
    assert late.statistics().datasets[0].num_examples == len(expected)
    assert totals(late.where(f"day != '{day(3)}'")) == {day(10): 20}
    with pipeline() as graph:
        assert_that(
            graph | ReadDataset(late) | beam.Map(lambda r: int(r["id"])), equal_to(expected)
        )
    pytest.importorskip("torch")
    from shardmill.torch import StreamingDataset

    assert [int(row["id"]) for row in StreamingDataset(late, features="id")] == expected


def test_where_may_leave_nothing(week):
    none = week.where("day > '2027-01-01'")
    assert (none.splits, none.partitions) == ({"train": 0, "test": 0}, {})
    assert list(none.load()) == list(none.batches(batch_size=2)) == none.files() == []
    assert (
        len(none.to_pandas()) == len(none.rows()) == none.statistics().datasets[0].num_examples == 0
    )
    assert "train" in none._repr_html_()


@pytest.mark.parametrize(
    ("text", "message"),
    [("id > 3", 'can name "day" but not "id"'), ("dya > 3", 'Did you mean "day"'),
     ("day > 'March'", "not a value of date"), (3, "takes text")],
)  # fmt: skip
def test_a_wrong_condition_is_refused(week, text, message):
    with pytest.raises(shardmill.ShardmillError, match=message):
        week.where(text)


def test_a_dataset_without_partitions_says_so_and_keeps_format_1(tmp_path):
    dataset = build_data(tmp_path, {"id": [1]})
    assert dataset.partitions == {}
    with pytest.raises(shardmill.ShardmillError, match="has none"):
        dataset.where("id > 0")


@pytest.mark.parametrize(
    ("values", "names"),
    [([10, -2, 9], ["-2", "9", "10"]), (["b", "a/1", "é"], ["a/1", "b", "é"]),
     ([True, False, True], ["false", "true"]),
     (pd.to_datetime(["2026-01-02 03:00", "2026-01-01 04:00", "2026-01-02 03:00"]).as_unit("s"),
      ["2026-01-01 04:00:00", "2026-01-02 03:00:00"])],
)  # fmt: skip
def test_values_sort_by_their_type_and_the_column_may_be_dropped(tmp_path, values, names):
    frame = pd.DataFrame({"id": [0, 1, 2], "p": values})
    dataset = build_data(tmp_path, frame, partition="p", drop="p")
    assert list(dataset.partitions) == names
    literal = repr(names[0]) if isinstance(values[0], str | pd.Timestamp) else names[0]
    assert ids_of(dataset.where(f"p == {literal}")) == [1]


@pytest.mark.parametrize(
    "spec",
    [{}, {"filter": "id % 7 != 0", "splits": SPLITS}, {"deduplicate": "id", "output": {"shuffle": True}},
     {"map": lambda rows: {"day": rows["day"], "twice": rows["id"].to_numpy() * 2}}],
    ids=["plain", "filter", "deduplicate", "map"],
)  # fmt: skip
@pytest.mark.slow
def test_rows_of_all_days_in_one_file_are_regrouped(days, small_pieces, spec):
    numbers = random.Random(0)
    expected = {n: numbers.randint(1, 9) for n in range(300)}
    days.write_mixed("all.csv", expected)
    dataset = days.append(**spec)
    expected = {n: d for n, d in expected.items() if n % 7 or "filter" not in spec}
    for number in range(1, 10):
        own = dataset.where(f"day == '{day(number)}'")
        assert ids_of(own) == [n for n, d in expected.items() if d == number]
        assert spec or column(own, "id") == ids_of(own)
    assert {len(found) for found in days_in_each_shard(dataset)} == {1}
    source = {"source": str(days.folder / "in"), "partition": "day"}
    alone = shardmill.build(source | spec, days.folder / "alone", workers=1)
    assert shard_bytes(alone) == shard_bytes(dataset)


@pytest.mark.slow
def test_exploded_rows_and_windows_stay_in_their_partition(tmp_path):
    rows = {"p": [1, 2], "id": [[1, 2], [3, 4, 5]]}
    assert totals(build_data(tmp_path, rows, partition="p", explode="id")) == {"1": 2, "2": 3}
    rows, windows = {"p": [1, 2, 1, 2, 2], "id": list(range(5))}, {"length": 2, "entity": "p"}
    assert totals(build_data(tmp_path, rows, partition="p", windows=windows)) == {"1": 1, "2": 2}
    with pytest.raises(shardmill.ShardmillError, match="a window would span"):
        build_data(tmp_path, rows, partition="p", windows={"length": 2})


@pytest.mark.parametrize(
    ("rows", "spec", "message"),
    [({"p": [0.5]}, {}, '"p" is float'), ({"q": [1]}, {}, '"p"'), ({"p": [[1]]}, {}, "Name a date"),
     ({"q": [1]}, {"map": lambda rows: {"p": rows["q"]}}, "a map can't add it"),
     ({"p": [1, None]}, {}, "chooses the partition is missing"),
     ({"p": list(range(10_001))}, {}, "Choose a coarser column")],
)  # fmt: skip
@pytest.mark.slow
def test_an_unfit_column_is_refused(tmp_path, rows, spec, message):
    with pytest.raises(shardmill.ShardmillError, match=message):
        build_data(tmp_path, rows, partition="p", **spec)


def test_a_column_that_contradicts_its_folder_is_refused(days):
    days.write_mixed(f"day={day(1)}/a.csv", {1: 1, 2: 2})
    with pytest.raises(shardmill.ShardmillError, match=f'its own column has "{day(2)}"'):
        days.append()


def test_the_key_may_be_part_of_the_sources_path(days):
    for number in (1, 2):
        dataset = days.append(source=str(days.write(number, [number]).parent))
    assert column(dataset, "day") == [datetime.date(2026, 3, 1), datetime.date(2026, 3, 2)]


@pytest.mark.slow
def test_expired_folders_are_not_read_and_never_come_back(days):
    days.spec = {"partition": {"by": "day", "retain": 2}}
    days.put(f"day={day(1)}/a.csv", '"unclosed\0')
    for number in (2, 3):
        days.write(number, [number])
    first = days.append()
    assert ids_of(first) == [2, 3]
    days.write(4, [4])
    second = days.append()
    assert (ids_of(second), second.files()[0]) == ([3, 4], first.files()[1])
    days.put(f"day={day(2)}/a.csv", '"changed\0')
    days.collect()
    assert not Path(first.files()[0]).exists()
    for partition in ("day", {"by": "day", "retain": 9}):
        assert days.append(True, partition=partition).directory == second.directory
    assert ids_of(days.append(partition={"by": "day", "retain": 1})) == [4]
    assert days.open().statistics().datasets[0].num_examples == 1


@pytest.mark.slow
def test_expired_rows_of_a_column_are_left_out_and_their_files_are_remembered(days):
    days.spec = {"partition": {"by": "day", "retain": 2}, "filter": "id < 90"}
    days.write_mixed("a.csv", {1: 1, 2: 2, 3: 3, 98: 20, 99: 21})
    assert (ids_of(first := days.append()), manifest_of(first)["ledger"]["filtered"]) == ([2, 3], 3)
    days.write_mixed("b.csv", {4: 4, 5: 5, 6: 1})
    assert ids_of(days.append()) == [4, 5]
    days.write_mixed("c.csv", {7: 3})
    assert ids_of(last := days.append()) == [4, 5]
    assert days.append(True).directory == last.directory


def test_transforms_are_fitted_on_the_partitions_that_are_kept(days):
    days.write_mixed("a.csv", {100: 1, 2: 2, 4: 3})
    dataset = days.append(partition={"by": "day", "retain": 2}, transforms={"id": "min_max"})
    assert column(dataset, "id") == [0, 1]


def test_an_append_keeps_the_partitions_column_and_save_is_refused(days):
    days.write(1, [1])
    days.append()
    days.write(2, [2])
    with pytest.raises(shardmill.ShardmillError, match="`partition`: this differs"):
        days.append(partition="user")
    with pytest.raises(shardmill.ShardmillError, match="has partitions"):
        shardmill.save({"id": [1]}, days.out, split="test")
    assert list(days.append(partition=None).partitions) == [day(1), day(2)]


@pytest.mark.slow
def test_a_pipeline_appends_replaces_and_expires(days):
    def build(rows=None, retain=None):
        spec = {"source": str(days.folder / "in"), "partition": {"by": "day", "retain": retain}}
        with pipeline() as graph:
            given = graph if rows is None else graph | beam.Create(rows)
            _ = given | BuildDataset(spec, days.out, append=True, replace=True)
        return ids_of(days.open())

    days.write_mixed("a.csv", {1: 1, 2: 2})
    days.write_mixed("b.csv", {3: 2})
    assert build() == [1, 2, 3]
    days.write_mixed("b.csv", {4: 2, 5: 3})
    assert build() == [1, 2, 4, 5]
    assert build(retain=2) == [2, 4, 5]
    assert build([{"id": 6, "day": datetime.date(2026, 3, 2)}]) == [5, 6]


@pytest.mark.slow
def test_the_report_and_diff_show_each_days_drift(days):
    days.spec = {"partition": "day", "transforms": {"x": "z_score"}}
    for number, shift in ((1, 0), (2, 0), (3, 400)):
        days.write(number, range(shift, shift + 200))
        dataset = days.append()
        if number == 2:
            assert json.loads(run("diff", days.out, "--appended", "--json"))["passed"]
    first, same, moved = timeline(dataset._stored)
    assert (first.from_previous, same.distance, same.from_previous.problems) == (None, 0, {})
    assert (moved.distance, set(moved.from_first.problems)) == (1, {"id", "x"})
    section = report_of(dataset._stored).partition('id="partitions"')[2].partition("</section>")[0]
    assert all(f"<td>{day(number)}</td>" in section for number in (1, 2, 3))
    assert "1.000" in section


def test_a_damaged_list_of_partitions_is_named_and_stops_gc(days):
    for number in (1, 2):
        days.write(number, [number])
        dataset = days.append()
    Path(dataset.directory, "partitions/segments-0.jsonl").write_text("{}\n")
    before = sorted(days.out.rglob("*"))
    for use in (lambda: days.open().files(), days.collect):
        with pytest.raises(shardmill.ShardmillError, match=r"segments-0\.jsonl doesn't match"):
            use()
    assert sorted(days.out.rglob("*")) == before
    run("rollback", days.out)
    assert ids_of(days.open()) == [1]
