"""The sections on features from events, and on databases and lake tables."""

import contextlib
import sqlite3

import pandas as pd
from deltalake import write_deltalake

from tests.building import column, rows_of
from tests.docs.props import N, cycle, scene, table

FILE = "events.csv"


def events(session):
    session.source = FILE
    columns = {"event_id": N, "user_id": N % 2, "item_id": cycle("a", "b", "c"), "price": 2.0}
    columns |= {"avg_price": 4.0, "rating": N % 5, "clicked": (N % 10 == 0).astype(int)}
    table(
        FILE, **columns, ts=pd.date_range("2026-01-01", periods=100), query_id=N // 4, position=-N
    )


@scene("events.md#history")
def _(session):
    events(session)
    yield
    last = rows_of(session.built[0])[-1]
    assert (len(last["recent"]), last["seen_7d"], last["spent_30d"]) == (49, 3, 30)


@scene("operations.md#as-of-a-time")
def _(session):
    events(session)
    table("plans.csv", user_id=0, valid_from=["2026-01-03", "2026-01-06"], plan=["free", "paid"])
    yield
    assert column(session.built[0], "plan")[:8:2] == [None, "free", "free", "paid"]


@scene("operations.md#all-matches")
def _(session):
    events(session)
    table("tags.csv", item_id="a", name=["new", "red"])
    yield
    assert column(session.built[0], "tags")[:2] == [{"name": ["new", "red"]}, {"name": []}]


@scene("operations.md#sample")
def _(session):
    events(session)
    yield
    assert {(row["clicked"], row["w"]) for row in rows_of(session.built[0])} == {(1, 1), (0, 10)}


@scene("operations.md#group")
def _(session):
    events(session)
    yield
    assert column(session.built[0], "event_id")[0] == [3, 2, 1, 0]


@scene("steps.md#compute")
def _(session):
    events(session)
    yield
    assert column(session.built[0], "liked")[3:5] == [False, True]


@scene("steps.md#encoding-categories")
def _(session):
    events(session)
    yield
    assert column(session.built[0], "item_count")[:2] == [34, 33]


@scene("tables.md#sql")
def _(session):
    session.stand_ins = {"${day}": "2026-01-02"}
    rows = {"id": [1, 2], "day": ["2026-01-01", "2026-01-02"], "ts": "2026-01-02 10:00:00"}
    with contextlib.closing(sqlite3.connect("shop.db")) as database:
        pd.DataFrame(rows).to_sql("events", database, index=False)
    yield
    assert column(session.built[0], "id") == [2]


@scene("tables.md#delta-and-iceberg")
def _(session):
    for number in (1, 2):
        write_deltalake("lake/events", pd.DataFrame({"id": [number]}), mode="append")
    yield
    assert column(session.built[0], "id") == [1]
