"""Joins with `as_of` and `many`."""

import datetime
import re

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from shardmill.schemas.errors import DataError, UsageError
from tests.building import build_data, build_file, column, manifest_of, rows_of
from tests.events.logs import duck, events, saved


def versions(seed, zone, unit):
    """No user has two at one time, since DuckDB would choose either."""
    table = (
        events(seed + 1, 120, zone=zone)
        .group_by(["user", "ts"], use_threads=False)
        .aggregate([("id", "min")])
    )
    times = table["ts"].cast(pa.timestamp(unit, zone))
    return pa.table({"who": table["user"], "since": times, "plan": table["id_min"]})


@settings(max_examples=4, phases=[Phase.generate])
@given(
    seed=st.integers(0, 1000),
    zones=st.sampled_from([(None, None), ("Europe/Berlin", "Asia/Tokyo")]),
    unit=st.sampled_from(["ms", "us"]),
    how=st.sampled_from(["left", "inner"]),
)
@pytest.mark.slow
def test_as_of_agrees_with_duckdb(tmp_path, any_memory, seed, zones, unit, how):
    table, side = events(seed, 100, zone=zones[0]), versions(seed, zones[1], unit)
    join = {
        "path": saved(side, tmp_path / "side.parquet"),
        "key": "user",
        "side_key": "who",
        "how": how,
    }
    built = build_data(tmp_path, table, join=join | {"as_of": {"time": "ts", "side_time": "since"}})
    sql = f"select id, plan from t asof {how} join s on t.user = s.who and t.ts >= s.since order by id"
    assert [{"id": row["id"], "plan": row["plan"]} for row in rows_of(built)] == duck(
        sql, t=table, s=side
    )


def test_of_two_side_rows_with_one_time_the_last_counts(tmp_path, any_memory):
    side = pa.table({"k": [1] * 200, "t": np.arange(200) % 2 * 10, "v": range(200)})
    join = {"path": saved(side, tmp_path / "side.parquet"), "key": "k", "as_of": "t"}
    built = build_file(tmp_path, "k,t\n1,-1\n1,0\n1,9.5\n1,10\n2,10\n", join=join)
    assert rows_of(built)[1] == {"k": 1, "t": 0, "v": 198}
    assert column(built, "v") == [None, 198, 198, 199, None]


def test_times_of_other_units_are_compared_exactly(tmp_path):
    moments = [datetime.datetime(2026, 1, 1, 0, 0, 0, 1), datetime.datetime(9999, 12, 31)]
    side = pa.table({"k": [1, 1], "since": moments, "v": [1, 2]})
    join = {
        "path": saved(side, tmp_path / "s.parquet"),
        "key": "k",
        "as_of": {"time": "day", "side_time": "since"},
    }
    built = build_file(tmp_path, "k,day\n1,2026-01-01\n1,2026-01-02\n", join=join)
    assert column(built, "v") == [None, 1]
    with pytest.raises(UsageError, match="unclear which is earlier"):
        build_file(tmp_path, "k,day\n1,2026-01-01T00:00:00+02:00\n", join=join)


@pytest.mark.parametrize("how", ["left", "inner"])
def test_many_lists_all_matches_in_the_side_tables_order(tmp_path, any_memory, how):
    table = pa.table({"id": range(60), "item": [None, *(f"i{n % 13}" for n in range(59))]})
    side = events(3).select(["id", "item", "price"])
    join = {
        "path": saved(side, tmp_path / "side.parquet"),
        "key": "item",
        "many": "sales",
        "how": how,
    }
    built = build_data(tmp_path, table, join=join)
    sql = f"""select t.id, t.item, {{'id': coalesce(ids, []), 'price': coalesce(prices, [])}} as sales
        from t {how} join (select item, list(id order by id) as ids, list(price order by id) as prices
        from s group by item) using (item) order by t.id"""
    wanted = duck(sql, t=table, s=side)
    assert rows_of(built) == wanted
    assert manifest_of(built)["ledger"]["filtered_by"].get("join", 0) == 60 - len(wanted)


def test_many_refuses_a_name_that_is_taken_and_as_of_beside_it(tmp_path):
    join = {"path": saved(pa.table({"k": [1], "v": [2]}), tmp_path / "s.parquet"), "key": "k"}
    with pytest.raises(UsageError, match='already have "t"'):
        build_file(tmp_path, "k,t\n1,1\n", join=join | {"many": "t"})
    with pytest.raises(UsageError, match="`as_of` or `many`, not both"):
        build_file(tmp_path, "k,t\n1,1\n", join=join | {"many": "m", "as_of": "t"})


@pytest.mark.parametrize(("ours", "theirs"), [("ms", "s"), ("s", "ns")])
def test_times_that_are_numbers_in_different_units_are_refused(tmp_path, ours, theirs):
    noon, ticks = 1_772_712_000, {"s": 1, "ms": 10**3, "ns": 10**9}
    times = [(noon + days * 86_400) * ticks[theirs] for days in (-1, 1)]
    side = saved(pa.table({"user": [1, 1], "at": times, "score": [1, 99]}), tmp_path / "s.parquet")
    join = {"path": side, "key": "user", "as_of": {"time": "ts", "side_time": "at"}}
    text, ours, theirs = (
        f"user,ts\n1,{noon * ticks[ours]}\n",
        f"timestamp[{ours}]",
        f"timestamp[{theirs}]",
    )
    with pytest.raises(
        DataError, match=re.escape(f'to be {ours}, and the side table\'s "at" {theirs}')
    ):
        build_file(tmp_path, text, join=join)
    built = build_file(
        tmp_path, text, join=join | {"features": {"at": theirs}}, features={"ts": ours}
    )
    assert column(built, "score") == [1]


def test_a_side_key_is_not_rounded_to_the_sources_float(tmp_path):
    keys = [16777217.0, 0.1, 0.30000001, 2.5, 123456790.0, 1e300]
    side = saved(pa.table({"key": keys, "at": range(6)}), tmp_path / "side.parquet")
    source = pa.array([16777216.0, 0.1, 0.3, 2.5, 123456792.0, np.inf, None], pa.float32())
    built = build_data(tmp_path, pa.table({"key": source}), join={"path": side, "key": "key"})
    assert column(built, "at") == [None, 1, None, 3, None, None, None]


def test_a_date_as_a_number_is_not_compared_with_seconds(tmp_path):
    (side := tmp_path / "side.csv").write_text("k,at,v\n1,20251231,1\n1,20260105,2\n")
    join = {"path": str(side), "key": "k", "as_of": {"time": "ts", "side_time": "at"}}
    with pytest.raises(DataError, match="date with the `date_format` %Y%m%d"):
        build_file(tmp_path, "k,ts\n1,1767225600\n", join=join)
    join["features"] = {"at": {"dtype": "date", "date_format": "%Y%m%d"}}
    built = build_file(tmp_path, "k,ts\n1,1767225600\n", join=join, features={"ts": "timestamp[s]"})
    assert column(built, "v") == [1]


@pytest.mark.parametrize("row", ["guest,2", "2,2,2"])
def test_a_bad_side_row_gets_no_advice_about_rejects(tmp_path, row):
    (side := tmp_path / "side.csv").write_text(f"k,v\n1,1\n3,3\n{row}\n")
    with pytest.raises(DataError, match="a side table may have no bad one"):
        build_file(tmp_path, "k\n1\n", join={"path": str(side), "key": "k"})
