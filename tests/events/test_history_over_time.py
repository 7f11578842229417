"""`history` in appends, restatements and expiry."""

from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pytest

import shardmill
from shardmill.records.versions.events import read_events
from shardmill.schemas.errors import ShardmillWarning, UsageError
from tests.building import stored_of
from tests.events.logs import FEATURES, events, expected, history, saved, stored
from tests.over_time.days import run

TABLE = events(7, 180, days=6, missing=0).sort_by("day")
TABLE = TABLE.set_column(0, "id", pa.array(range(len(TABLE))))
BOUNDED = {name: own for name, own in FEATURES.items() if own.get("within") == "1d"}
OPTIONAL = {name: {"optional": True} for name in ("item", "price", "quantity")}


def of_days(*days, table=TABLE):
    return table.filter(pc.is_in(table["day"], pa.array(days)))


def append(folder, table, day, features=FEATURES, replace=False, **spec):
    saved(table, folder / "in" / f"{day}.parquet")
    spec = {
        "source": str(folder / "in"),
        "features": OPTIONAL,
        "history": history(features, "2h"),
        **spec,
    }
    return shardmill.build(spec, folder / "out", append=True, replace=replace)


def spoil(dataset, is_unneeded):
    """An append that read one of these files would fail."""
    files = [own for own in read_events(stored_of(dataset)) if is_unneeded(own)]
    for own in files:
        Path(stored_of(dataset).path(own.file.path)).write_bytes(b"")
    return len(files)


@pytest.mark.slow
def test_appends_equal_a_full_build_and_read_only_a_summary_and_the_last_day(tmp_path, any_memory):
    spoiled = 0
    for day in range(6):
        built = append(tmp_path, of_days(day), day)
        spoiled = spoil(built, lambda own: own.is_summarized)
    assert spoiled >= 5
    assert stored(built) == expected(TABLE, delay="2h")


@pytest.mark.slow
def test_windows_of_a_limited_length_read_only_the_days_that_they_reach(tmp_path):
    for day in range(6):
        built = append(tmp_path, of_days(day), day, BOUNDED)
        spoiled = spoil(built, lambda own, day=day: own.order[0] < day)
    assert spoiled == 4
    assert stored(built, BOUNDED) == expected(TABLE, BOUNDED, "2h")


@pytest.mark.slow
def test_late_rows_see_their_own_past_and_only_later_appends_see_them(tmp_path):
    for day in (0, 2, 3, 4):
        before = stored(append(tmp_path, of_days(day), day))
    with pytest.warns(ShardmillWarning, match="earlier than stored ones"):
        append(tmp_path, of_days(1), 1)
    found, whole = stored(append(tmp_path, of_days(5), 5)), expected(TABLE, delay="2h")
    assert found == whole | before != whole


@pytest.mark.filterwarnings("ignore:.*earlier than stored ones")
@pytest.mark.slow
@pytest.mark.parametrize("restated", [1, 3])
def test_a_replaced_partition_counts_once_and_with_its_new_rows(tmp_path, restated):
    options = {"partition": "day", "replace": True, "expect": {"max_loss": 0.9}}
    for day in range(4):
        before = stored(append(tmp_path, of_days(day), day, **options))
    kept = TABLE.filter((pc.field("day") != restated) | (pc.field("quantity") > 0))
    append(tmp_path, of_days(restated, table=kept), restated, **options)
    found = stored(append(tmp_path, of_days(4), 4, **options))

    whole = expected(of_days(0, 1, 2, 3, 4, table=kept), delay="2h")
    unchanged = of_days(*range(restated + 1, 4))["id"].to_pylist()
    assert found == whole | {number: before[number] for number in unchanged}


@pytest.mark.slow
def test_expired_partitions_leave_the_history_and_gc_keeps_the_events_that_count(tmp_path):
    options = {"partition": {"by": "day", "retain": 3}}
    for day in range(5):
        append(tmp_path, of_days(day), day, **options)
    run("rollback", tmp_path / "out")
    run("gc", tmp_path / "out", "--older-than", "0")
    run("verify", tmp_path / "out")
    built = append(tmp_path, of_days(4), 4, **options)
    run("gc", tmp_path / "out", "--older-than", "0")

    wanted = expected(of_days(1, 2, 3, 4), delay="2h")
    assert stored(built.where("day == 4")) == {n: wanted[n] for n in of_days(4)["id"].to_pylist()}
    assert len(list((tmp_path / "out").glob("*/events/*.arrow"))) == 3


def test_a_partition_that_is_filtered_away_changes_no_earlier_history(tmp_path):
    options = {"partition": {"by": "day", "retain": 2}, "filter": "day < 2"}
    built = append(tmp_path, of_days(0, 1, 2), 0, **options)
    assert stored(built) == expected(of_days(0, 1), delay="2h")


def test_a_deletion_says_that_history_holds_the_rows_and_a_changed_entry_is_refused(tmp_path):
    append(tmp_path, of_days(0), 0)
    assert "events kept for appends" in run(
        "delete", tmp_path / "out", "--where", "user == 'u1'", "--max-loss", 1
    )
    with pytest.raises(UsageError, match="`history`: this differs"):
        append(tmp_path, of_days(1), 1, BOUNDED)
