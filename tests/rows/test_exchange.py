"""The exchange's logic on tables, with no Beam."""

import collections
import itertools

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardmill.rows.exchange import counting, parcels, sorting
from shardmill.rows.exchange.route import MOST_LEVELS, Route
from shardmill.rows.operations import strata
from shardmill.schemas.columns import sizes
from shardmill.schemas.hashing import shuffle_keys


def exchanged(tables, route, combine=None):
    """Each bucket's rows, and the size of every meeting. A table's `bucket` says where it goes."""
    sent = [
        each
        for sender, table in enumerate(tables)
        for each in parcels.send(table, table["bucket"].to_numpy(), route, "", (sender, 0))
    ]
    buckets, meeting_sizes = {}, []
    while sent:
        meetings = collections.defaultdict(list)
        for each in sorted(sent, key=lambda each: each.order):
            meetings[each.meeting].append(each)
        sent, meeting_sizes = [], [*meeting_sizes, *map(len, meetings.values())]
        for found in itertools.chain.from_iterable(map(parcels.address, meetings.values())):
            if isinstance(found, parcels.Bucket):
                assert found.number not in buckets
                buckets[found.number] = pa.concat_tables(found.parts())
            else:
                sent += parcels.relay(found, combine)
    return buckets, meeting_sizes


@settings(max_examples=25)
@given(st.integers(1, 70), st.integers(1, 200), st.integers(1, MOST_LEVELS))
def test_each_row_reaches_its_bucket_in_the_senders_order(tmp_path, senders, count, levels):
    random = np.random.default_rng(senders)
    rows = pa.table({"id": np.arange(600), "bucket": random.integers(0, count, 600)})
    cuts = [0, *sorted(random.integers(0, 600, senders - 1)), 600]
    tables = [rows[start:stop] for start, stop in itertools.pairwise(cuts)]
    buckets, _ = exchanged(tables, Route(senders, count, levels, str(tmp_path)))
    expected = collections.defaultdict(list)
    for row in rows.to_pylist():
        expected[row["bucket"]].append(row)
    assert {number: table.to_pylist() for number, table in buckets.items()} == expected


@pytest.mark.parametrize("terabytes", [0.001, 0.1, 1, 10])
def test_no_task_cuts_or_gathers_many_parcels_at_any_size(terabytes):
    units = int(terabytes * 1e12) >> 23
    route = Route.of(units, units, MOST_LEVELS, "")
    fan_ins = [route.fan_in(level) for level in range(1, route.levels + 1)]
    assert route.fan_out * route.width(1) >= units and np.prod(fan_ins) >= units
    assert route.fan_out <= 64 and max(fan_ins) <= 256


def test_a_hot_key_is_combined_on_its_way(tmp_path):
    words = pa.table({"value": pa.array([b"the", b"a"], pa.large_binary()), "count": [3, 1]})
    table = counting.stacked([words]).append_column("bucket", pa.array([0, 0]))
    buckets, meetings = exchanged([table] * 500, Route(500, 9, 3, str(tmp_path)), counting.summed)
    assert len(buckets[0]) <= 8 and max(meetings) <= 16
    assert counting.summed(buckets[0])["count"].to_pylist() == [1500, 500]


@pytest.mark.parametrize("distinct", [1, 7, 10_000])
def test_more_rows_than_fit_are_sorted_stably_in_small_parts(tmp_path, monkeypatch, distinct):
    monkeypatch.setattr(sizes, "PART_BYTES", 4000)
    monkeypatch.setattr(sorting, "_RUNS_A_MERGE", 4)
    monkeypatch.setattr(sorting, "_PAGES_A_PART", 8)
    keys = np.random.default_rng(0).integers(0, distinct, 5000)
    table = pa.table({"key": keys, "id": np.arange(5000)})

    def parts(step):
        arriving = (table[at : at + step] for at in range(0, 5000, step))
        return list(sorting.SortedRows(arriving, ["key"], str(tmp_path)))

    found = parts(250)
    assert pa.concat_tables(found)["id"].to_pylist() == np.argsort(keys, kind="stable").tolist()
    assert max(part.nbytes for part in found) <= 4100
    assert found == parts(333)


def test_whole_groups_never_part_a_key(tmp_path, monkeypatch):
    monkeypatch.setattr(sizes, "PART_BYTES", 1000)
    table = pa.table({"key": np.arange(2000) ** 2 % 97, "id": np.arange(2000)})
    arriving = (table[at : at + 100] for at in range(0, 2000, 100))
    groups = list(sorting.whole_groups(arriving, "key", str(tmp_path)))
    assert len(groups) > 5
    assert sum(len(group["key"].unique()) for group in groups) == len(table["key"].unique())
    assert pa.concat_tables(groups) == table.sort_by("key")


def test_a_large_class_travels_as_few_rows_and_is_divided_as_if_whole():
    ratios, orders = {"train": 0.7, "validation": 0.2, "test": 0.1}, np.arange(400_000)
    keys = pa.array([b"a", b"b", b"c", b"many"], pa.large_binary()).take(
        np.minimum(orders % 1000, 3)
    )
    table = pa.table({"key": keys, "order": orders, "weight": orders * 0 + 1})
    halves = [strata.thinned(half, ratios) for half in (table[:150_000], table[150_000:])]
    thin = strata.thinned(pa.concat_tables(halves), ratios)
    odd, found = strata.exceptions(thin, ratios, ""), strata.likely_splits(orders, ratios)
    found[odd["order"].to_numpy()] = odd["verdict"].to_numpy()

    assert len(thin) < len(table) / 15
    draws, weights = shuffle_keys(orders, 0x5EED), table["weight"].to_numpy()
    assert np.array_equal(found, strata.stratified(table["key"], draws, weights, ratios)[0])
    assert np.bincount(found[orders % 1000 >= 3]).tolist() == [279_160, 79_760, 39_880]
