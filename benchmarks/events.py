"""Features from events, against DuckDB's window functions followed by a build of their result.

python -m benchmarks.events --rows 10000000

The events are of 100,000 users, whose activity falls with their rank. Each gets the user's last 50
items, what the user spent in 7 and in 30 days, and the user's plan at that time.
"""

import shutil
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import shardmill
from benchmarks.measuring import measure, measure_build, run_cases

_USERS, _DAYS, _PLANS, _CHECKED = 100_000, 90, 3, 2000
_SPENT = {"spent_7d": 7, "spent_30d": 30}
_WINDOWS = ", ".join(
    f"""coalesce(sum(price) over (partition by user_id order by ts range between
    interval {days} day preceding and interval 1 microsecond preceding), 0) as {name}"""
    for name, days in _SPENT.items()
)
# No two events have the same time, so the quicker frame by rows gives the right list.
_QUERY = f"""
copy (
  select e.*, p.valid_from, p.plan from (
    select *, {_WINDOWS}, coalesce(list(item) over (partition by user_id order by ts
    rows between 50 preceding and 1 preceding), []) as recent from 'FOLDER/events.parquet'
  ) e asof left join 'FOLDER/plans.parquet' p on e.user_id = p.user_id and e.ts >= p.valid_from
) to 'FOLDER/features.parquet'
"""


def generate(folder: Path, rows: int) -> None:
    """Writes `events.parquet` and `plans.parquet` into the folder."""
    random, span = np.random.default_rng(0), _DAYS * 86_400 * 10**6
    shares = 1 / np.arange(1, _USERS + 1)
    times = np.sort(random.integers(0, span - rows, rows)) + np.arange(rows)
    events = {
        "user_id": random.choice(_USERS, rows, p=shares / shares.sum()),
        "ts": pa.array(times, pa.timestamp("us")),
        "item": random.zipf(1.2, rows) % 1_000_000,
        "price": random.integers(100, 20_000, rows) / 100,
    }
    pq.write_table(pa.table(events), folder / "events.parquet", row_group_size=128 << 10)
    plans = {
        "user_id": np.arange(_USERS).repeat(_PLANS),
        "valid_from": pa.array(random.integers(0, span, _USERS * _PLANS), pa.timestamp("us")),
        "plan": random.integers(0, 5, _USERS * _PLANS),
    }
    pq.write_table(pa.table(plans), folder / "plans.parquet")


def _last_rows(output: Path) -> dict[str, object]:
    """The features of the latest rows, which have the longest histories, for comparison."""
    dataset = shardmill.open(output)
    places = np.argsort(dataset.to_numpy(features=["ts"])["ts"])[-_CHECKED:]
    rows = dataset.rows()
    found = [rows[int(place)] for place in places]
    sums = {name: [round(float(row[name]), 2) for row in found] for name in _SPENT}
    return sums | {"rest": [(list(row["recent"]), row["plan"]) for row in found], "rows": len(rows)}


def compare(folder: Path, rows: int) -> None:
    generate(folder, rows)
    features = {
        name: {"take": "sum", "of": "price", "within": f"{d}d"} for name, d in _SPENT.items()
    }
    spec = {
        "source": str(folder / "events.parquet"),
        "join": {
            "path": str(folder / "plans.parquet"),
            "key": "user_id",
            "as_of": {"time": "ts", "side_time": "valid_from"},
        },
        "history": {
            "entity": "user_id",
            "time": "ts",
            "features": features | {"recent": {"take": "list", "of": "item", "last": 50}},
        },
    }
    ours = measure_build(spec, folder / "ours")
    print(f"Shardmill: {ours}", flush=True)
    wanted = _last_rows(folder / "ours")
    shutil.rmtree(folder / "ours")
    query = _QUERY.replace("FOLDER", str(folder))
    first = measure([sys.executable, "-c", f"import duckdb; duckdb.sql({query!r})"])
    second = measure_build({"source": str(folder / "features.parquet")}, folder / "theirs")
    assert _last_rows(folder / "theirs") == wanted
    print(f"DuckDB: {first}; then Shardmill: {second}")
    print(f"{(first.seconds + second.seconds) / ours.seconds:.2f} times the speed")


if __name__ == "__main__":
    run_cases(__doc__, {"duckdb": compare})
