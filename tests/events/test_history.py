"""`history` in one build."""

import datetime
import decimal
import math
from fractions import Fraction

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import shardmill
from shardmill.rows.history import exact_sums
from shardmill.schemas.errors import DataError, ShardmillWarning, UsageError
from tests.building import build_data, build_file, column, new_output, shard_bytes, types_of
from tests.events.logs import FEATURES, events, expected, history, saved, stored

pytestmark = pytest.mark.filterwarnings("ignore:.*miss their entity or their time")
SPLITS = {"ratios": {"train": 0.7, "test": 0.3}, "key": "id"}


@settings(max_examples=6, phases=[Phase.generate])
@given(
    seed=st.integers(0, 1000),
    days=st.sampled_from([1, 4, 30]),
    zone=st.sampled_from([None, "UTC", "Europe/Berlin"]),
    delay=st.sampled_from(["0s", "2h"]),
)
@pytest.mark.slow
def test_every_take_agrees_with_duckdb_across_splits(tmp_path, seed, days, zone, delay):
    table = events(seed, days=days, zone=zone)
    built = build_data(tmp_path, table, history=history(delay=delay), splits=SPLITS)
    assert stored(built) == expected(table, delay=delay)


@pytest.mark.slow
def test_an_entity_that_fills_many_pages_gets_the_same_features_in_source_order(
    tmp_path, little_memory
):
    table = events(1, 300)
    spec = {"source": saved(table, tmp_path / "e.parquet"), "history": history(delay="2h")}
    one, two = (shardmill.build(spec, new_output(tmp_path), workers=n) for n in (1, 2))
    assert stored(one) == expected(table, delay="2h")
    assert column(one, "id") == list(range(300))
    assert shard_bytes(one) == shard_bytes(two)


@pytest.mark.slow
@settings(max_examples=4, phases=[Phase.generate])
@given(seed=st.integers(0, 1000), factor=st.sampled_from([1e300, 1e-30, math.inf, -3.3]))
def test_changing_or_removing_later_rows_changes_no_bit_of_an_earlier_one(tmp_path, seed, factor):
    table, random = events(seed, missing=0), np.random.default_rng(seed)
    table = table.set_column(5, "price", pa.array(random.normal(size=len(table))))
    is_later = np.asarray(pc.greater_equal(table["ts"], table["ts"][0]))
    changed = table.set_column(
        5, "price", pc.multiply(table["price"], np.where(is_later, factor, 1))
    )
    changed = changed.filter(~is_later | (random.random(len(table)) < 0.6))
    before, after = (stored(build_data(tmp_path, t, history=history())) for t in (table, changed))
    # Rows of the very time of the first change don't see it either.
    same = table.filter(pc.less_equal(table["ts"], table["ts"][0]))["id"].to_pylist()
    assert {n: after[n] for n in same if n in after} == {n: before[n] for n in same if n in after}


@given(
    st.lists(
        st.floats(allow_nan=False, allow_infinity=False, max_value=1e300, min_value=-1e300),
        max_size=9,
    )
)
def test_a_sum_of_floats_is_right_to_its_last_bit(values):
    digits = exact_sums.digits_of(np.array(values, np.float64))
    (found,) = exact_sums.as_floats(
        {place: own.sum(keepdims=True) for place, own in digits.items()}, 1
    )
    assert abs(Fraction(found) - sum(map(Fraction, values))) <= 2 * Fraction(math.ulp(found))


def test_a_huge_value_or_an_infinity_is_forgotten_when_it_leaves_the_window(tmp_path):
    data = {"u": [1] * 6, "t": [0, 1, 2, 3, 4, 5], "x": [1e300, math.inf, 0.1, 0.2, math.nan, 0.0]}
    sums = {"s": {"take": "sum", "of": "x", "within": 2}}
    built = build_data(
        tmp_path, pa.table(data), history={"entity": "u", "time": "t", "features": sums}
    )
    assert column(built, "s") == [0, 1e300, math.inf, math.inf, 0.1 + 0.2, 0.2]


def test_features_keep_their_types_and_a_second_entry_sees_the_first(tmp_path):
    days = [datetime.date(2026, 1, n) for n in (1, 2, 4)]
    table = pa.table(
        {
            "u": [1, 1, 1],
            "day": days,
            "cost": pa.array(map(decimal.Decimal, ["1.10", "2.25", "0"]), pa.decimal128(5, 2)),
            "ok": [True, True, False],
            "big": pa.array([2**64 - 1, 3, 4], pa.uint64()),
            "x": pa.array([0.5, -1, 3], pa.float32()),
            "vector": pa.array([[1, 2], [3, 4], [5, 6]], pa.list_(pa.int8(), 2)),
            "tags": [["a"], None, ["b", "c"]],
        }
    )
    takes = {
        "paid": ("sum", "cost"), "oks": ("sum", "ok"), "rate": ("mean", "ok"), "top": ("max", "big"),
        "first": ("min", "day"), "low": ("mean", "x"), "vectors": ("list", "vector"),
        "all_tags": ("list", "tags"), "sets": ("distinct", "tags"),
    }  # fmt: skip
    features = {name: {"take": take, "of": of} for name, (take, of) in takes.items()}
    features |= {"idle": "seconds_since", "near": {"take": "count", "within": "36h"}}
    second = {"entity": "u", "time": "day", "features": {"idles": {"take": "list", "of": "idle"}}}
    built = build_data(tmp_path, table, history=[second | {"features": features}, second])
    last = {name: column(built, name)[-1] for name in [*features, "idles"]}
    assert last == {
        "paid": decimal.Decimal("3.35"), "oks": 2, "rate": 1, "top": 2**64 - 1, "first": days[0],
        "low": -0.25, "vectors": [[1, 2], [3, 4]], "all_tags": [["a"], None], "sets": 1,
        "idle": 172_800, "near": 0, "idles": [None, 86_400],
    }  # fmt: skip
    assert [types_of(built)[name] for name in ("paid", "low", "vectors")] == [
        "decimal(18, 2)", "float32?", "ragged int8 [?, 2]",
    ]  # fmt: skip


TEXT = "u,t,x,word\n1,1,5,a\n1,2,9223372036854775807,b\n1,3,1,c\n"


def test_filtered_rows_are_still_history_and_a_filter_sees_the_features(tmp_path):
    entry = {"entity": "u", "time": "t", "features": {"n": "count"}}
    built = build_file(tmp_path, TEXT, history=entry, filter="t != 2 and n > 0", drop=["u", "t"])
    assert column(built, "n") == [2]


def test_rows_without_an_entity_or_a_time_are_counted_in_a_warning(tmp_path):
    entry = {"entity": "u", "time": "t", "features": {"n": "count"}}
    with pytest.warns(ShardmillWarning, match="3 row.s. miss their entity or their time"):
        built = build_file(tmp_path, "u,t\n,1\n,2\n1,\n1,4\n1,5\n", history=entry)
    assert column(built, "n") == [0, 0, 0, 0, 1]


@pytest.mark.parametrize(
    ("take", "error", "message"),
    [
        ({"take": "sum"}, UsageError, "name the feature to take the sum of"),
        ({"take": "sum", "of": "word"}, UsageError, '"word" is string, which has no sum'),
        ({"take": "list", "of": "wrd"}, UsageError, 'no feature "wrd". Did you mean "word"'),
        (
            {"take": "count", "within": "7d"},
            UsageError,
            '"t" is int64, so `within` must be a number',
        ),
        ({"take": "count", "within": "7 days"}, UsageError, "give a time such as"),
        ({"take": "sum", "of": "x"}, DataError, 'a sum of "x" is beyond int64'),
    ],
)
def test_a_feature_that_cannot_be_made_is_refused(tmp_path, take, error, message):
    with pytest.raises(error, match=message):
        build_file(tmp_path, TEXT, history={"entity": "u", "time": "t", "features": {"f": take}})


def test_a_name_that_the_rows_have_is_refused(tmp_path):
    with pytest.raises(UsageError, match='already have "item"'):
        build_data(tmp_path, events(0), history=history({"item": FEATURES["seen"]}))
