"""The page on a dataset over time: what each section assumes, and what it promises."""

import shardmill
from tests.building import column
from tests.docs.props import N, cycle, scene, table, write


def write_day(number):
    users = cycle(*(f"u{n}" for n in range(10)))
    items = cycle("a", f"of day {number}")
    table(f"raw/day=2026-03-0{number}/a.csv", user=users, item=items, clicked=N % 2)


@scene("over-time.md#a-nightly-job")
def _(session):
    write("nightly.yaml", session.code("yaml"))
    for number in (1, 2):
        write_day(number)
    shardmill.build("nightly.yaml", "clicks")
    write_day(3)
    yield
    assert session.names["dataset"].partitions["2026-03-01"] == {"train": 100}
    assert (len(session.names["train"]), len(session.names["test"])) == (4, 2)


@scene("over-time.md#vocabularies-that-grow")
def _(session):
    yield
    assert session.names["items"].input_dim == 3 + 50_000 + 1
    assert session.names["dataset"].vocabulary("item")[3] == "of day 3"


@scene("over-time.md#the-log-tags-and-rollback")
def _(session):
    yield
    assert shardmill.open("clicks").files() == shardmill.open("clicks", "trained").files()


@scene("over-time.md#deleting-rows")
def _(session):
    write("forget.csv", "user\nu1\n")
    yield
    users = column(shardmill.open("clicks"), "user")
    assert (users.count("u7"), users.count("u1"), len(users)) == (10, 0, 250)
