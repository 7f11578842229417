"""Small jobs of made-up tasks, which show what reaches the driver from a worker."""

import contextlib
import logging
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import apache_beam as beam
import numpy as np
import pyarrow as pa
import pytest

from shardmill.beam_pipelines.runners.engine import Engine
from shardmill.beam_pipelines.runners.progress import Progress, Reporter
from shardmill.beam_pipelines.runtime.driver import Driver
from shardmill.beam_pipelines.runtime.exchange import Exchange
from shardmill.beam_pipelines.runtime.job import Job
from shardmill.beam_pipelines.runtime.mailbox import Inbox, Outbox
from shardmill.beam_pipelines.runtime.stage import Conclude, Deal, Stage
from shardmill.beam_pipelines.runtime.tasks import InParallel
from shardmill.building.tasks.events import Began, Count, Ended, Failed
from shardmill.building.tasks.work import Skip, Work
from shardmill.records.files.sealing import Seal
from shardmill.rows.exchange import parcels
from shardmill.rows.exchange.route import Route
from shardmill.schemas.errors import DamagedError, DataError, ShardmillError
from shardmill.sources.format import Note


class Recording(Reporter):
    def __init__(self):
        self.lines, self.steps = [], []

    @contextlib.contextmanager
    def counting(self, title, rows=None):
        yield self.steps.append
        self.lines.append(f"{title}: {sum(self.steps)} of {rows}")

    def note(self, note):
        self.lines.append(note.text)


@dataclass
class Lists:
    found: tuple = ()

    def absorb(self, other):
        self.found += other.found


class Counting(NamedTuple):
    count: int
    scratch: str


def deal(state, scratch):
    count, error = state
    return Work(
        Counting(count, scratch), (error, scratch), range(count), Began("Sending", "sent", count)
    )


def send(number, plan) -> Iterator[parcels.Sent | Count]:
    error, scratch = plan
    if error and number == 3:
        raise error
    table, route = pa.table({"n": [number]}), Route(7, 2, 2, scratch)
    yield from parcels.send(table, np.array([number % 2]), route, "train", (number, 0))
    yield Count("sent", 1)


def gather(bucket) -> Iterator[Lists]:
    yield Lists((pa.concat_tables(bucket.parts())["n"].to_pylist(),))


def finish(state, lists) -> Iterator[list | Ended | Note]:
    yield Ended("sent", state.count)
    yield Note("all there")
    yield sorted(lists.found)


class OddAndEven(Stage):
    def expand(self, state):
        dealt = state | Deal(self.job, deal, self.job.scratch)
        sent = dealt.items | InParallel(self.job, send, plan=dealt.plan)
        lists = sent | Exchange(self.job) | InParallel(self.job, gather)
        return (dealt.state, lists) | Conclude(self.job, finish, Lists)


@pytest.fixture(params=["one thread", "threads", "as on a cluster"])
def driver(request, tmp_path):
    with Driver(
        Engine(3, None), str(tmp_path), Recording(), is_small="one" in request.param, levels=2
    ) as own:
        if "cluster" in request.param:
            own.job = Job(own.job.scratch, id=own.job.id)
        yield own


def test_a_key_gets_its_elements_in_order_and_the_driver_gets_progress_and_the_result(driver):
    assert driver.apply((7, None), OddAndEven(driver.job)) == [[0, 2, 4, 6], [1, 3, 5]]
    assert driver.reporter.lines == ["Sending: 7 of 7", "all there"]


def test_a_stage_concludes_without_items_and_hands_on_a_skip(driver):
    assert driver.apply((0, None), OddAndEven(driver.job)) == []
    assert driver.apply(Skip("done"), OddAndEven(driver.job)) == Skip("done")


@pytest.mark.parametrize(
    ("error", "kind", "message"),
    [
        (DataError("bad row"), DataError, "^bad row$"),
        (DamagedError("bad shard"), DamagedError, "^bad shard$"),
        (OSError(28, "No space left on device"), ShardmillError, "No space left.*Nothing was pub"),
        (ZeroDivisionError("a bug"), ZeroDivisionError, "a bug"),
    ],
)
def test_a_tasks_error_is_raised_as_itself_and_only_a_cluster_logs_it(
    driver, caplog, error, kind, message
):
    with caplog.at_level(logging.WARNING), pytest.raises(kind, match=message):
        driver.apply((7, error), OddAndEven(driver.job))
    assert bool(caplog.records) != driver.job.in_driver_process
    assert "all there" not in driver.reporter.lines


def test_a_job_that_loses_its_result_is_an_error(driver):
    with pytest.raises(ShardmillError, match="without a result"):
        driver.apply(1, beam.FlatMap(lambda _: []))


def test_the_mailbox_gives_each_event_once_and_sums_the_counts_of_all_workers(
    tmp_path, monkeypatch
):
    monkeypatch.setattr("shardmill.beam_pipelines.runtime.mailbox.WRITE_SECONDS", 0)
    folder = str(tmp_path / "events")
    inbox = Inbox(folder, seal := Seal())
    one, other = (Outbox(folder, str(tmp_path), seal) for _ in range(2))
    assert list(inbox.news()) == []
    one.send(Note("first"))
    one.send(Count("rows", 2))
    other.send(Failed(DataError, "second"))
    assert list(inbox.news()) == [Count("rows", 2), Note("first"), Failed(DataError, "second")]
    one.send(Count("rows", 3))
    other.send(Count("rows", 10))
    assert sorted(event.amount for event in inbox.news()) == [3, 10]
    assert list(inbox.news()) == []


def test_progress_ends_on_the_exact_count_though_events_come_early_or_twice():
    progress, began = Progress(reporter := Recording()), Began("Writing", "rows", 10)
    for event in [Count("rows", 4), began, began, Count("rows", 9), Ended("rows", 10)] * 2:
        progress.show(event)
    assert (reporter.steps, reporter.lines) == ([4, 9, -3], ["Writing: 10 of 10"])
