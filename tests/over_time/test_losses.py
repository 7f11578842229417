"""No run takes away much of a dataset unless it is told to."""

import datetime
import gzip
import re
import shlex
import shutil
import sqlite3

import apache_beam as beam
import pytest

import shardmill
from shardmill import ShardmillError
from shardmill.beam_pipelines import BuildDataset
from tests.building import column, manifest_of
from tests.over_time.days import day, ids_of, run, totals
from tests.pipelines import pipeline

FIRST = f"day == '{day(1)}'"


def advice(error, flag):
    """The expression that an error offers for a flag."""
    return shlex.split(re.search(f'add {flag} (".*?")', str(error.value))[1])[0]


@pytest.fixture(params=["folders", "column"])
def late(days, request):
    """Two days of ten rows. The first one's file is then removed, and one late row of it comes."""

    def write(number, ids, name):
        if request.param == "folders":
            return days.write(number, ids, name)
        return days.write_mixed(f"{number}{name}", dict.fromkeys(ids, number))

    first = write(1, range(10), "a.csv")
    write(2, range(20, 30), "a.csv")
    days.append(True)
    first.unlink()
    write(1, [10], "late.csv")
    return write


def test_a_late_row_does_not_replace_its_day_and_keep_adds_it(days, late):
    before = days.open()
    with pytest.raises(ShardmillError, match="from 10 rows to 1, and `expect.max_loss`") as error:
        days.append(True)
    assert days.open().directory == before.directory
    assert totals(kept := days.append(True, keep=advice(error, "--keep"))) == {
        day(1): 11,
        day(2): 10,
    }
    assert days.append(True).directory == kept.directory
    late(1, range(100, 150), "later.csv")
    with pytest.raises(ShardmillError, match="would lose the rows that --keep has kept"):
        days.append(True)
    assert totals(days.append(keep=FIRST))[day(1)] == 61


def test_rebuild_takes_a_day_as_it_is_now(days, late):
    with pytest.raises(ShardmillError) as error:
        days.append(True)
    late(2, [30], "b.csv")
    after = days.append(rebuild=advice(error, "--rebuild"))
    assert (ids_of(after), len(after.files())) == ([10, *range(20, 31)], 3)
    again = days.append(rebuild="true")
    assert (ids_of(again), len(again.files())) == (ids_of(after), 2)
    days.collect()


def test_max_loss_sets_the_limit(days, late):
    assert totals(days.append(True, expect={"max_loss": 0.9}))[day(1)] == 1


def test_wrong_options_are_refused(days):
    days.write(1, [1])
    days.append()
    for options, message in (
        ({"rebuild": "true", "keep": FIRST}, "both name"),
        ({"rebuild": "id == 1"}, '--rebuild: .*"id"'),
        ({"keep": True}, "as text"),
    ):
        with pytest.raises(ShardmillError, match=message):
            days.append(**options)
    with pytest.raises(ShardmillError, match="--keep is for an append"):
        shardmill.build(days.folder / "in", days.out, keep="true")


def test_removing_the_oldest_of_files_that_spill_over_midnight_changes_nothing(days):
    oldest = days.write_mixed("1.csv", dict.fromkeys(range(10), 1))
    days.write_mixed("2.csv", {10: 1, 20: 2})
    before = days.append(True)
    oldest.unlink()
    assert days.append(True).directory == before.directory
    (days.folder / "in" / "2.csv").unlink()
    days.write_mixed("3.csv", {21: 2, 22: 2})
    with pytest.raises(ShardmillError, match="a file that is gone, whose other rows stay") as error:
        days.append(True)
    assert totals(days.append(True, keep=advice(error, "--keep"))) == {day(1): 11, day(2): 3}


def test_a_limit_on_the_command_line_holds_for_one_run(days, late):
    (spec := days.folder / "spec.yaml").write_text("source: in\n")
    run("build", spec, "-o", days.out, "--append", "--replace", "--expect", '{"max_loss": 1}')
    with pytest.raises(ShardmillError, match="`max_loss` is 0.5"):
        run("delete", days.out, "--where", "true")


@pytest.mark.parametrize("spec", [{"partition": "day"}, {}], ids=["partitioned", "plain"])
def test_an_old_file_that_is_compressed_is_still_the_old_file(days, spec):
    days.spec = spec
    path = days.write(1, [1, 2])
    days.append()
    path.with_name("a.csv.gz").write_bytes(gzip.compress(path.read_bytes()))
    path.unlink()
    for number in (2, 3):
        days.write(number, [10 * number])
        days.append(keep="true")
    assert ids_of(days.append()) == [1, 2, 20, 30]


def test_a_corrected_file_below_another_folder_is_refused_until_the_old_one_goes(days):
    old = days.write(1, [1, 2])
    days.append()
    fixed = shutil.copytree(days.folder / "in", days.folder / "fixed")
    (fixed / f"day={day(1)}" / "a.csv").write_text(old.read_text() + "3,1.5,user3\n")
    with pytest.raises(ShardmillError, match="may be a copy of"):
        days.append(True, source=str(fixed))
    old.unlink()
    assert ids_of(days.append(True, source=str(fixed))) == [1, 2, 3]


@pytest.mark.slow
def test_a_file_that_is_read_again_for_one_day_adds_nothing_to_a_kept_one(days):
    days.write_mixed("a.csv", {1: 1, 2: 2})
    changing = {3: 1, 4: 2}
    days.write_mixed("b.csv", changing)
    days.append()
    days.write_mixed("b.csv", changing | {5: 1, 6: 2, 7: 3})
    days.write_mixed("c.csv", {8: 1, 9: 2})
    after = days.append(True, keep=FIRST)
    assert column(after, "id") == [1, 3, 8, 2, 4, 6, 9, 7]
    assert ids_of(days.append(rebuild=FIRST)) == list(range(1, 10))


def test_rows_from_a_program_are_bounded_too(tmp_path):
    def append(ids, **options):
        data = {"id": list(ids), "p": [1] * len(ids)}
        return shardmill.build({"partition": "p"}, tmp_path, data=data, append=True, **options)

    append(range(10))
    with pytest.raises(ShardmillError, match="from 10 rows to 1") as error:
        append([10], replace=True)
    assert ids_of(append([10], replace=True, keep=advice(error, "--keep"))) == list(range(11))
    assert ids_of(append([11], rebuild=advice(error, "--rebuild"))) == [11]


@pytest.mark.slow
def test_a_query_is_bounded_too_and_adds_nothing_to_a_kept_day(days):
    with sqlite3.connect(path := days.folder / "shop.db") as database:
        database.execute("create table t (id integer, day text)")
        database.executemany("insert into t values (?, ?)", [(n, f"d{n // 10}") for n in range(20)])
    days.spec["source"] = {"sql": "select * from t", "connection": f"sqlite:///{path}"}
    days.append(True)
    with sqlite3.connect(path) as database:
        database.execute("delete from t where id < 9 or id = 19")
    with pytest.raises(ShardmillError, match="from 10 rows to 1") as error:
        days.append(True)
    assert ids_of(days.append(True, keep=advice(error, "--keep"))) == list(range(19))
    assert ids_of(days.append(rebuild=advice(error, "--rebuild"))) == list(range(9, 19))


@pytest.mark.slow
def test_a_pipeline_takes_the_same_options(days, late):
    def build(**options):
        with pipeline() as graph:
            spec = {"source": str(days.folder / "in"), **days.spec}
            _ = graph | BuildDataset(spec, days.out, **options) | beam.Map(len)
        return totals(days.open())

    for options, message in (({"append": True, "replace": True}, "--keep"), ({}, "--force")):
        with pytest.raises(Exception, match=message):
            build(**options)
    assert build(append=True, replace=True, keep=FIRST)[day(1)] == 11
    assert build(force=True)[day(1)] == 1


def test_a_dataset_without_partitions_counts_as_one(days):
    days.spec = {"transforms": {"user": {"vocabulary": {"grow": 5}}}}
    days.write(1, range(10), user=lambda n: "old")
    days.write(1, [10], "b.csv", user=lambda n: "old")
    days.append()
    days.write(1, [1], user=lambda n: "new")
    days.write(2, [20], user=lambda n: "old")
    with pytest.raises(ShardmillError, match=r"has changed.*\n.*--rebuild true.*--keep true"):
        days.append()
    assert ids_of(days.append(keep="true")) == [*range(11), 20]
    after = days.append(rebuild="true")
    assert (ids_of(after), column(after, "user")) == ([1, 10, 20], [1, 0, 0])
    assert (
        after.statistics().datasets[0].num_examples,
        manifest_of(after)["origin"]["action"],
    ) == (3, "replace")
    assert days.append().directory == after.directory
    days.collect()


@pytest.mark.parametrize("spec", [{"partition": "day"}, {}], ids=["partitioned", "plain"])
def test_leaving_out_append_needs_force_once_old_files_are_gone(days, spec):
    days.spec = spec
    for number in (1, 2, 3):
        days.write(number, [number])
    days.append()
    whole = {"source": str(days.folder / "in"), "output": {"seed": 1}, **spec}
    assert ids_of(shardmill.build(whole, days.out)) == [1, 2, 3]
    days.write(4, [4])
    before = days.append()
    with pytest.raises(ShardmillError, match="Add --append"):
        shardmill.build(whole | {"source": str(days.folder / "in" / f"day={day(4)}")}, days.out)
    days.remove(1)
    with pytest.raises(ShardmillError, match="Add --append to add to the dataset, or --force"):
        shardmill.build(whole, days.out)
    for save in (shardmill.save, lambda data, out: shardmill.save_splits({"test": data}, out)):
        with pytest.raises(ShardmillError, match="`force=True`"):
            save({"id": [9]}, days.out)
    assert days.open().directory == before.directory
    assert ids_of(shardmill.build(whole, days.out, force=True)) == [2, 3, 4]


def test_leaving_out_append_loses_not_even_a_small_file(days):
    days.write(1, range(10))
    small = days.write(1, [10], "b.csv")
    days.append()
    small.unlink()
    with pytest.raises(ShardmillError, match=r"has rows from .*b\.csv"):
        shardmill.build({"source": str(days.folder / "in"), **days.spec}, days.out)
    assert ids_of(shardmill.save({"id": [9]}, days.out, force=True)) == [9]


def test_a_dataset_that_was_never_appended_to_follows_its_source(days):
    days.write(1, [1]), days.write(2, [2])
    shardmill.build(days.folder / "in", days.out)
    days.remove(1)
    assert ids_of(shardmill.build(days.folder / "in", days.out)) == [2]


@pytest.mark.parametrize(
    "spelled",
    [lambda d: d, str, lambda d: int(f"{d:%Y%m%d}"), lambda d: f"{d:%Y-%m}"],
    ids=["date", "text", "number", "month"],
)
def test_dates_after_tomorrow_do_not_count_towards_retain(tmp_path, spelled):
    def append(*dates):
        data = {"day": list(map(spelled, dates))}
        spec = {"partition": {"by": "day", "retain": 2}}
        return len(shardmill.build(spec, tmp_path, data=data, append=True).partitions)

    real, ahead = ([datetime.date(year, n, 1) for n in (1, 2, 3)] for year in (2020, 2999))
    assert append(*real[:2]) == 2
    assert append(*ahead) == 5
    assert append(real[2]) == 5
    assert "2020" in list(shardmill.open(tmp_path).partitions)[1]


def test_text_is_retained_in_natural_order(days):
    days.spec = {"partition": {"by": "week", "retain": 3}}
    for week in range(7, 12):
        days.put(f"week=w{week}/a.csv", f"id\n{week}\n")
        dataset = days.append(True)
    assert (list(dataset.partitions), column(dataset, "id")) == (["w9", "w10", "w11"], [9, 10, 11])


def test_retain_neither_empties_a_split_nor_takes_most_rows(days):
    splits = {"time": "day", "until": {"train": day(2), "test": None}}
    days.spec = {"partition": {"by": "day", "retain": 2}, "splits": splits}
    days.write(1, range(10)), days.write(2, [20])
    before = days.append()
    days.write(3, [30])
    with pytest.raises(ShardmillError, match="from 11 rows to 2"):
        days.append()
    (spec := days.folder / "spec.yaml").write_text("source: in\n")
    with pytest.raises(ShardmillError, match='"train" would be left with no rows'):
        run("build", spec, "-o", days.out, "--append", "--expect", '{"max_loss": 1}')
    assert days.open().directory == before.directory


@pytest.mark.parametrize("spec", [{"partition": "day"}, {}], ids=["partitioned", "plain"])
def test_a_copy_of_a_file_or_of_the_source_is_refused(days, spec):
    days.spec = spec
    path = days.write(1, [1, 2])
    days.write(1, [], "quiet.csv")
    before = days.append()
    copy = shutil.copy(path, path.with_name("copy.csv"))
    with pytest.raises(ShardmillError, match=r"copy\.csv is a copy of .*a\.csv"):
        days.append(bool(spec))
    copy.unlink()
    days.write(1, [], "quiet too.csv")
    path.rename(path.with_name("renamed.csv"))
    assert days.append().directory == before.directory
    days.write(2, [3])
    days.append()
    source = str(shutil.copytree(days.folder / "in", days.folder / "copy"))
    with pytest.raises(ShardmillError, match="a copy of"):
        days.append(source=source)
    shutil.rmtree(days.folder / "in")
    assert ids_of(days.append(source=source)) == [1, 2, 3]


def test_a_file_that_is_restated_under_another_name_is_refused_without_partitions(days):
    days.spec = {}
    days.write(1, range(10))
    days.append()
    days.remove(1)
    days.write(1, range(10, 20), "next.csv")
    assert ids_of(days.append()) == list(range(20))
    days.remove(1)
    days.write(1, range(10, 22), "restated.csv")
    with pytest.raises(
        ShardmillError, match=r"is gone, and 10 of the new rows.*\n.*--rebuild true"
    ):
        days.append()
    assert ids_of(days.append(rebuild="true")) == list(range(10, 22))
