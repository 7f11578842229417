"""Random events, and what DuckDB says of their history."""

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tests.building import rows_of

HOUR = 3600
# The clocks in Berlin go forward two days after this.
START = 1_774_569_600
FEATURES = {
    "recent": {"take": "list", "of": "item", "last": 3},
    "today": {"take": "list", "of": "price", "within": "1d"},
    "seen": {"take": "count"},
    "seen_2d": {"take": "count", "within": "2d"},
    "priced": {"take": "count", "of": "price"},
    "spent": {"take": "sum", "of": "price"},
    "spent_1d": {"take": "sum", "of": "price", "within": "1d"},
    "units": {"take": "sum", "of": "quantity", "last": 4},
    "usual": {"take": "mean", "of": "quantity"},
    "usual_1d": {"take": "mean", "of": "price", "within": "1d"},
    "cheapest": {"take": "min", "of": "price"},
    "most": {"take": "max", "of": "quantity", "within": "30h"},
    "items": {"take": "distinct", "of": "item"},
    "items_1d": {"take": "distinct", "of": "item", "within": "1d"},
    "items_5": {"take": "distinct", "of": "item", "last": 5, "within": "2d"},
    "idle": {"take": "seconds_since"},
    "unpriced": {"take": "seconds_since", "of": "price"},
}
_SPANS = {"1d": 24 * HOUR, "2d": 48 * HOUR, "30h": 30 * HOUR, "2h": 2 * HOUR, "0s": 0}


def events(seed, count=150, days=5, zone="Europe/Berlin", missing=0.05):
    """One user has most of them. Times are whole hours, so many tie or lie on a window's edge."""
    random = np.random.default_rng(seed)

    def some(values, type_=None, share=missing):
        return pa.array(values, type_, mask=random.random(count) < share)

    seconds = START + HOUR * random.integers(0, 24 * days, count)
    return pa.table(
        {
            "id": np.arange(count),
            "user": some(np.char.add("u", (random.zipf(2, count) % 6).astype(str))),
            "ts": some(seconds * 1000, pa.timestamp("ms", zone)),
            "day": (seconds - START) // (24 * HOUR),
            "item": some(np.char.add("i", random.integers(0, 9, count).astype(str)), share=0.1),
            "price": some(random.integers(-80, 800, count) / 8, share=0.2),
            "quantity": some(random.integers(-5, 5, count), share=0.1),
        }
    )


def history(features=FEATURES, delay="0s"):
    return {"entity": "user", "time": "ts", "delay": delay, "features": features}


def saved(table, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table, path)
    return str(path)


def stored(dataset, names=FEATURES):
    """By id, from all splits."""
    rows = (row for split in dataset.splits for row in rows_of(dataset, split))
    return {row["id"]: {name: row[name] for name in names} for row in rows}


def duck(sql, **tables):
    with duckdb.connect(config={"threads": 1, "autoinstall_known_extensions": False}) as connection:
        connection.execute("set TimeZone = 'UTC'")
        for name, table in tables.items():
            connection.register(name, table)
        cursor = connection.execute(sql)
        names = [column[0] for column in cursor.description]
        return [dict(zip(names, row, strict=True)) for row in cursor.fetchall()]


def expected(table, features=FEATURES, delay="0s"):
    """By window functions. A row with no user or no time has a partition of its own."""
    columns = []
    for name, spec in features.items():
        of, near = spec.get("of", "id"), 1000 * _SPANS[delay]
        far = near + 1000 * _SPANS[spec["within"]] if "within" in spec else "unbounded"
        over = f"over (partition by who order by t range between {far} preceding and {near + 1} preceding)"
        listed = f"coalesce(list({of} order by t, id) {over}, [])"
        listed = f"({listed})[-{spec['last']}:]" if "last" in spec else listed
        take = spec["take"]
        if take == "seconds_since":
            value = f"(t - max(case when {of} is not null then t end) {over}) / 1000"
        elif "last" in spec or take == "list":
            value = {
                "list": listed,
                "sum": f"list_sum({listed})",
                "distinct": f"list_unique({listed})",
            }[take]
        else:
            value = f"count(distinct {of}) {over}" if take == "distinct" else f"{take}({of}) {over}"
        columns.append(f'{f"coalesce({value}, 0)" if take == "sum" else value} as "{name}"')
    rows = duck(
        f"""select id, {", ".join(columns)} from (
            select *, coalesce(epoch_ms(ts::timestamptz), 0) as t,
                   case when e.user is null or ts is null then id::text else e.user end as who
            from events e)""",
        events=table,
    )
    return {row.pop("id"): row for row in rows}
