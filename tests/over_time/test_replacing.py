"""`--replace`: a partition is rebuilt from the files that it has now."""

import json

import pytest

import shardmill
from tests.building import column, manifest_of, shard_bytes
from tests.over_time.days import SPLITS, day, ids_of, run, totals


@pytest.fixture
def three(days):
    for number in (1, 2, 3):
        days.write(number, [10 * number, 10 * number + 1])
    days.write(2, [25], "b.csv")
    return days.append()


def test_a_changed_file_needs_the_flag_and_only_its_partition_is_rewritten(days, three):
    days.write(2, [22])
    with pytest.raises(shardmill.ShardmillError, match=r"a\.csv has changed.*\n.*--replace"):
        days.append()
    after = days.append(True)
    assert column(after, "id") == [10, 11, 22, 25, 30, 31]
    assert [a == b for a, b in zip(after.files(), three.files(), strict=True)] == [
        True,
        False,
        True,
    ]
    assert manifest_of(after)["ledger"]["read"] == 2
    assert after.statistics().datasets[0].num_examples == 6
    assert days.append(True).directory == days.append().directory == after.directory
    assert json.loads(run("log", days.out, "--json"))[0]["action"] == "replace"


def test_a_folder_that_is_rewritten_under_other_names_needs_the_flag(days, three):
    days.remove(2)
    days.write(2, [23, 24], "part-abc.csv")
    with pytest.raises(
        shardmill.ShardmillError, match=r"abc\.csv seems to take the place.*\n.*--replace"
    ):
        days.append()
    assert ids_of(days.append(True)) == [10, 11, 23, 24, 30, 31]


def test_replace_needs_partitions_and_an_append(days):
    days.spec = {}
    days.write(1, [1])
    with pytest.raises(shardmill.ShardmillError, match="the spec has no `partition`"):
        days.append(True)
    with pytest.raises(shardmill.ShardmillError, match="Add --append"):
        shardmill.build({"partition": "id"}, days.out, data={"id": [1]}, replace=True)


def test_a_file_that_is_gone_takes_its_rows_only_if_its_partition_is_rebuilt(days, three):
    days.remove(1)
    (path := days.folder / "in" / f"day={day(2)}" / "b.csv").unlink()
    assert days.append().directory == days.append(True).directory == three.directory
    assert ids_of(days.append(rebuild=f"day == '{day(2)}'")) == [10, 11, 20, 21, 30, 31]
    path.write_text("id,x,user\n25,12.5,user0\n")
    assert ids_of(days.append()) == [10, 11, 20, 21, 25, 30, 31]


def test_a_new_file_rebuilds_its_partition_even_from_files_that_are_not_named(days, three):
    late = days.write(1, [11, 12], "late.csv")
    with pytest.warns(shardmill.ShardmillWarning, match="compares the new rows"):
        after = days.append(True, source=str(late), deduplicate="id")
    assert column(after, "id")[:3] == [10, 11, 12]
    assert len(after.files()) == 3


@pytest.mark.slow
def test_a_partition_whose_file_is_emptied_goes_only_if_expect_allows_it(days, three):
    days.write(3, [])
    with pytest.raises(shardmill.ShardmillError, match="short of 1"):
        days.append(True, expect={"rows": {"min": 1}})
    with pytest.raises(shardmill.ShardmillError, match="from 2 rows to 0"):
        days.append(True)
    after = days.append(True, expect={"max_loss": 1})
    assert totals(after) == {day(1): 2, day(2): 3}
    days.write(1, [], "empty.csv")
    last = days.append(True)
    assert days.append(True).directory == last.directory
    days.collect()


@pytest.mark.slow
def test_files_that_hold_several_days_give_only_the_days_concerned(days):
    days.write_mixed("a.csv", {1: 1, 2: 2})
    days.write_mixed("b.csv", {3: 2, 4: 3})
    untouched = days.write_mixed("c.csv", {5: 5})
    before = days.append()
    days.write_mixed("b.csv", {6: 2, 7: 4})
    after = days.append(True, rebuild=f"day == '{day(3)}'")
    assert column(after, "id") == [1, 2, 6, 7, 5]
    assert (after.files()[0], after.files()[-1]) == (before.files()[0], before.files()[-1])
    assert manifest_of(after)["ledger"] == {
        "read": 4,
        "written": 3,
        "rejected": 0,
        "filtered": 1,
        "added": 0,
        "filtered_by": {"partition": 1},
    }
    assert not any(
        name.endswith(untouched.name) for name in manifest_of(after)["origin"]["sources"]
    )


@pytest.mark.slow
def test_a_replaced_day_has_the_bytes_of_a_whole_new_build(days, small_pieces):
    days.spec = {"partition": "day", "splits": SPLITS, "output": {"shards": 2}}
    for number in (1, 2, 3):
        days.write(number, range(100 * number, 100 * number + 60))
    days.append()
    days.write(2, range(500, 570))
    whole = shardmill.build({"source": str(days.folder / "in"), **days.spec}, days.folder / "whole")
    assert shard_bytes(days.append(True)) == shard_bytes(whole)


def test_a_source_that_has_moved_replaces_nothing(days, three):
    (days.folder / "in").rename(moved := days.folder / "moved")
    assert days.append(True, source=str(moved)).directory == three.directory
    (moved / f"day={day(2)}" / "c.csv").write_text("id,x,user\n26,1,a\n")
    assert ids_of(days.append(source=str(moved))) == [10, 11, 20, 21, 25, 26, 30, 31]
    assert manifest_of(days.append(True, source=str(moved)))["ledger"]["read"] == 1


@pytest.mark.slow
def test_drift_is_gated_before_publishing_and_the_partitions_own_value_is_none(days):
    days.spec = {"partition": "day", "features": {"day": "string"}}
    days.write(1, range(200))
    first = days.append()
    spec, gate = days.folder / "spec.yaml", ("--append", "--expect", '{"drift": true}')
    spec.write_text("source: in\n")
    days.write(2, range(400, 600))
    with pytest.raises(shardmill.ShardmillError, match="expectations failed"):
        run("build", spec, "-o", days.out, *gate)
    assert days.open().directory == first.directory
    days.write(2, range(200))
    run("build", spec, "-o", days.out, *gate)
    assert days.open().splits == {"train": 400}


def test_a_day_that_had_no_rows_can_be_restated_while_retain_has_room(days):
    days.spec = {"partition": {"by": "day", "retain": 30}, "filter": "id > 0"}
    days.write(1, [0]), days.write(2, [2])
    days.append()
    days.write(1, [1])
    assert ids_of(days.append(True)) == [1, 2]


@pytest.mark.slow
def test_a_folder_without_rows_expires_no_day(days):
    days.spec = {"partition": {"by": "day", "retain": 2}}
    days.write(1, [1]), days.write(2, [2]), days.write(3, [])
    days.append()
    assert ids_of(days.append()) == [1, 2]
    days.write(4, []), days.write(1, [11])
    assert ids_of(days.append(True)) == [2, 11]


@pytest.mark.slow
def test_each_class_folder_may_be_a_partition(days):
    days.spec = {
        "partition": "label",
        "source": {"path": str(days.folder / "in"), "format": "documents"},
    }
    for name in ("cat/a.txt", "dog/b.txt"):
        days.put(name, name)
    first = days.append()
    (days.folder / "in/cat/a.txt").unlink()
    days.put("dog/c.txt", "more")
    after = days.append(True)
    assert (totals(after), after.files()[0]) == ({"cat": 1, "dog": 2}, first.files()[0])


def test_a_file_that_moves_to_another_field_of_the_pattern_is_new(days):
    days.spec |= {"source": {"path": str(days.folder / "in"), "pattern": "{day}/a.csv"}}
    old = days.put("1/a.csv", "id\n7\n").parent
    days.append()
    old.rename(old.with_name("2"))
    assert totals(days.append()) == {"1": 1, "2": 1}


@pytest.mark.parametrize("condition", ["id == 12", f"day == '{day(1)}'"])
def test_replacing_warns_even_if_a_whole_segment_was_deleted(days, three, condition):
    days.write(1, [12], "b.csv")
    days.append()
    run("delete", days.out, "--where", condition)
    days.write(1, [13], "c.csv")
    with pytest.warns(shardmill.ShardmillWarning, match="they are back"):
        days.append(True)
