"""Queries as sources and side tables, on SQLite and on a real PostgreSQL."""

import contextlib
import datetime
import json
import sqlite3
import sys
import uuid
from decimal import Decimal
from urllib.parse import quote

import pytest
from adbc_driver_postgresql import dbapi

import shardmill
from shardmill.beam_pipelines import BuildDataset
from shardmill.records.files import storage
from shardmill.schemas.errors import DataError, ShardmillWarning, UsageError
from shardmill.sources.tables import sql as queries
from tests.building import column, new_output, rows_of, shard_bytes, types_of
from tests.over_time.days import run
from tests.pipelines import pipeline
from tests.servers import postgres_server

PASSWORD = "open/s3same@9"


@pytest.fixture
def shop(tmp_path):
    """Its late rows have types that the first few thousand don't show."""
    rows = [
        (n, n % 3, None if n < 3000 else f"note {n}", n if n < 3000 else n + 0.5)
        for n in range(3003)
    ]
    with contextlib.closing(
        sqlite3.connect(tmp_path / "shop.db", isolation_level=None)
    ) as database:
        database.executescript(
            "pragma journal_mode = wal; create table sales (id, day, note, price); begin"
        )
        database.executemany("insert into sales values (?, ?, ?, ?)", rows)
        database.execute("commit")
        yield database


def query(folder, sql, *parameters):
    return {"sql": sql, "parameters": list(parameters), "connection": f"sqlite:///{folder}/shop.db"}


def build(folder, source, **spec):
    return shardmill.build({"source": source, **spec}, new_output(folder))


def test_sqlite_gives_each_column_the_type_of_all_its_values_in_the_querys_order(tmp_path, shop):
    sql = "select *, 9007199254740993 as long, x'00ff' as raw from sales order by id desc; -- newest first"
    built = build(tmp_path, query(tmp_path, sql))
    assert types_of(built) == {
        "id": "int64", "day": "int64", "note": "string?", "price": "float64", "long": "int64", "raw": "bytes",
    }  # fmt: skip
    assert [tuple(row.values()) for row in rows_of(built)] == shop.execute(sql).fetchall()
    assert (
        column(build(tmp_path, query(tmp_path, "select note from sales")), "note")[-1]
        == "note 3002"
    )


@pytest.mark.parametrize(
    ("sql", "message"),
    [
        ("select 1 as x union all select ''", '"x" has values of the types integer and text'),
        ("select 0.5 as x union all select 9007199254740993", "integer and real, which no dtype"),
        ("select * from sales a join sales b on a.id = b.id", 'two columns are named "id"'),
        ("select * from sails", "no such table: sails"),
        ("delete from sales", "syntax error"),
        ("select * from sales where id < 0", "has no rows"),
    ],
)
def test_what_sqlite_cannot_give_exactly_is_refused(tmp_path, shop, sql, message):
    with pytest.raises(DataError, match=message):
        build(tmp_path, query(tmp_path, sql))


def test_a_spec_file_names_its_database_beside_it_and_passes_variables_as_parameters(
    tmp_path, shop
):
    source = {
        "sql": "select id from sales where note = ?",
        "parameters": ["${note}"],
        "connection": "sqlite:///shop.db",
    }
    (spec := tmp_path / "spec.yaml").write_text(json.dumps({"source": source}))
    assert column(
        shardmill.build(spec, tmp_path / "out", variables={"note": "note 3001"}), "id"
    ) == [3001]
    assert "3001" in run("preview", spec, "--var", "note=note 3001")
    spec.write_text(json.dumps({"source": source | {"sql": "select ${note}"}}))
    with pytest.raises(UsageError, match=r'`source.sql`.*add `parameters: \["\${note}"\]`'):
        shardmill.build(spec, tmp_path / "out", variables={"note": "1"})


def test_a_missing_database_is_not_created_and_a_missing_driver_is_named(tmp_path, monkeypatch):
    with pytest.raises(DataError, match="shop.db: there is no such file"):
        build(tmp_path, query(tmp_path, "select 1"))
    (tmp_path / "shop.db").touch(exist_ok=False)
    monkeypatch.setitem(sys.modules, "adbc_driver_sqlite.dbapi", None)
    with pytest.raises(UsageError, match="pip install 'adbc-driver-sqlite[<>]"):
        build(tmp_path, query(tmp_path, "select 1"))


@pytest.mark.parametrize("connection", ["duckdb:///a.duckdb", "mysql+pymysql://127.0.0.1:9/a"])
def test_another_database_is_refused_with_no_package_to_install(tmp_path, connection):
    with pytest.raises(UsageError, match="isn't supported; .* Export") as raised:
        build(tmp_path, {"sql": "select 1", "connection": connection})
    assert "pip" not in str(raised.value)


@pytest.mark.parametrize(
    ("condition", "parameters", "kind", "ids"),
    [
        ("price * 2 < ?", ["5"], "numeric", [0, 1, 2]),
        ("price * 2 < ?", [" 5\n"], "numeric", [0, 1, 2]),
        ("price < ?", ["1.50"], "numeric", [0, 1]),
        ("id + 0 > ? and price + 0 > ?", ["3000", "3001"], "numeric", [3001, 3002]),
        ("0 - id < ? limit 1", ["-1"], "numeric", [2]),
        ("substr(note, 6) = ?", ["3001"], "text", [3001]),
    ],
)
def test_a_text_parameter_that_matters_as_a_number_needs_a_cast(
    tmp_path, shop, condition, parameters, kind, ids
):
    sql, cast = f"select id from sales where {condition}", f"cast(? as {kind})"
    with pytest.raises(DataError, match="is text, and as a number") as raised:
        build(tmp_path, query(tmp_path, sql, *parameters))
    assert cast in str(raised.value)
    assert (
        column(build(tmp_path, query(tmp_path, sql.replace("?", cast), *parameters)), "id") == ids
    )


def test_a_text_parameter_that_sqlite_converts_needs_no_cast(tmp_path, shop):
    shop.executescript("create table t (n int, code text); insert into t values (1, '7'), (9, '7')")
    source = query(
        tmp_path, "select n, ? as day from t where n < ? and code = ?", "20260101", "5", "7"
    )
    assert rows_of(build(tmp_path, source)) == [{"n": 1, "day": "20260101"}]


def between_queries(monkeypatch, change):
    spool = queries.spool_data
    monkeypatch.setattr(queries, "spool_data", lambda *args: (spool(*args), change())[0])


def test_splits_and_side_tables_come_from_one_snapshot(tmp_path, shop, monkeypatch):
    between_queries(monkeypatch, lambda: shop.execute("update sales set price = price + 1"))
    splits = {
        name: {"sql": f"select id, price from sales where id = {n}"}
        for n, name in enumerate(["train", "test"])
    }
    source = {"path": splits, "connection": f"sqlite:///{tmp_path}/shop.db"}
    join = query(tmp_path, "select id, price as again from sales where id < ?", 5) | {"key": "id"}
    built = build(tmp_path, source, join=join)
    assert rows_of(built, "train+test") == [{"id": n, "price": n, "again": n} for n in (0, 1)]


@pytest.mark.slow
def test_a_rerun_asks_again_and_an_append_takes_each_set_of_parameters_once(tmp_path, shop):
    def append(day, **options):
        spec = {
            "source": query(tmp_path, "select id, day from sales where day = ?", day),
            "partition": "day",
        }
        return shardmill.build(spec, tmp_path / "out", **{"append": True} | options).partitions

    append(0, append=False)
    shop.execute("delete from sales where id < 3")
    assert append(0, append=False) == {"0": {"train": 1000}}
    assert append(1) == append(1) == append(0) == {"0": {"train": 1000}, "1": {"train": 1000}}
    shop.execute("delete from sales where id < 6")
    assert append(1, replace=True) == {"0": {"train": 1000}, "1": {"train": 999}}
    assert append("1") == append(9) == append(1)
    with pytest.warns(ShardmillWarning, match="gave no rows, so it replaces no partition"):
        assert append(8, replace=True) == append(1)


@pytest.mark.slow
def test_a_query_whose_rows_another_has_replaced_can_be_appended_again(tmp_path, shop):
    def append(number, sql="select id, day from sales where id = ?", **options):
        spec = {"source": query(tmp_path, sql, number), "partition": "day"}
        return sorted(column(shardmill.build(spec, tmp_path / "out", append=True, **options), "id"))

    assert [append(0), append(3), append(1)][-1] == [0, 1, 3]
    with pytest.warns(ShardmillWarning, match="rows of 1 other quer"):
        assert append(0, replace=True) == [0, 1]
    assert append(3) == append(1, "select id, day\nfrom sales where id = ?;\n") == [0, 1, 3]
    reworded = "select id, day from sales where ? = id"
    with pytest.raises(DataError, match="another query .*\nAdd --replace .* or --keep true"):
        append(1, reworded)
    assert append(1, reworded, replace=True) == [0, 1, 3]
    assert append(1, "select id, day from sales where id = ? + 1") == [0, 1, 2, 3]
    assert append(1, "select id, day from sales where id = ? + 3", keep="true") == [0, 1, 2, 3, 4]


@pytest.mark.slow
def test_without_partitions_a_changed_query_is_appended_only_when_told_how(tmp_path, shop):
    def append(condition, **options):
        spec = {"source": query(tmp_path, f"select id from sales where {condition}")}
        return column(shardmill.build(spec, tmp_path / "out", append=True, **options), "id")

    append("id < 1")
    with pytest.raises(DataError, match="count twice.\nAdd --rebuild true .* or --keep true"):
        append("id < 2")
    assert append("id < 2", rebuild="true") == [0, 1]
    assert append("id = 5", keep="true") == [0, 1, 5]


@pytest.mark.slow
def test_a_users_pipeline_runs_the_query_but_never_carries_a_password(tmp_path, shop):
    spec = {"source": query(tmp_path, "select * from sales")}
    with pipeline() as graph:
        graph | BuildDataset(spec, str(tmp_path / "out"))
    assert shard_bytes(shardmill.open(tmp_path / "out")) == shard_bytes(
        build(tmp_path, spec["source"])
    )
    secret = {"source": {"sql": "select 1", "connection": "postgresql://me:secret@127.0.0.1:9/a"}}
    with pytest.raises(UsageError, match="PGPASSWORD"):
        pipeline() | BuildDataset(secret, str(tmp_path / "other"))


def test_a_database_given_as_a_path_is_refused_without_its_password(tmp_path):
    with pytest.raises(UsageError, match="^postgresql://me@host/db: .*give `sql` and `connection`"):
        build(tmp_path, "postgresql://me:s3c@host/db")
    url = "nosuch://me:s3c@127.0.0.1:9/db"
    for source in (
        [{"sql": "1", "connection": url}],
        *({"sql": "1", "connection": c} for c in ([url], {"password": "s3c"})),
    ):
        with pytest.raises(UsageError, match="but it is a (list|dict)") as raised:
            build(tmp_path, source)
        assert "s3c" not in str(raised.value)


@pytest.fixture(scope="module")
def postgres():
    with postgres_server(PASSWORD) as port:
        yield f"postgresql://shop:{quote(PASSWORD, safe='')}@127.0.0.1:{port}/postgres"


def execute(connection, sql):
    with dbapi.connect(connection, autocommit=True) as database, database.cursor() as cursor:
        cursor.execute(sql)


@pytest.mark.stores
def test_postgres_types_are_exact(tmp_path, postgres):
    key, moment = uuid.UUID(int=2**127 + 255), datetime.datetime(2026, 3, 29, 1, 30, 0, 5)
    cases = {
        "small": ("3::int2", "int16", 3),
        "big": ("9007199254740993", "int64", 9007199254740993),
        "narrow": ("0.5::float4", "float32", 0.5),
        "price": ("-12.5::numeric(10, 2)", "decimal(18, 2)", Decimal("-12.50")),
        "huge": ("12345678901234567890.123", "decimal(38, 3)", Decimal("12345678901234567890.123")),
        "ok": ("true", "bool", True),
        "word": ("'Zürich'::varchar(9)", "string", "Zürich"),
        "raw": (r"'\x00ff'::bytea", "bytes", b"\x00\xff"),
        "day": ("$1::date", "date", moment.date()),
        "local": (f"'{moment}'::timestamp", "timestamp[us]", moment),
        "zoned": ("'2026-03-29 03:30:00.000005+02'::timestamptz", "timestamp[us, UTC]", moment),
        "key": (f"'{key}'::uuid", "string", str(key)),
        "document": ("""'{"a": 1}'::jsonb""", "string", '{"a": 1}'),
        "numbers": ("array[1, 2]", "int32 [?]", [1, 2]),
    }
    columns = ", ".join(
        f"case when n = 1 then {sql} end as {name}" for name, (sql, _, _) in cases.items()
    )
    source = {"sql": f"select {columns} from generate_series(0, 2) n", "parameters": ["2026-03-29"]}
    built = build(tmp_path, source | {"connection": postgres})
    assert types_of(built) == {name: f"{type_}?" for name, (_, type_, _) in cases.items()}
    nothing = dict.fromkeys(cases)
    assert rows_of(built) == [nothing, {name: case[2] for name, case in cases.items()}, nothing]
    declared = {"sql": "select 1::numeric(6, 3) as x", "connection": postgres}
    assert types_of(build(tmp_path, declared)) == {"x": "decimal(6, 3)"}


@pytest.mark.stores
def test_postgres_treats_entries_and_members_as_it_treats_columns(tmp_path, postgres):
    execute(postgres, "create type item as (price numeric(6, 2), keys uuid[], day date)")
    execute(postgres, "create type fee as (amount money)")
    key = str(uuid.UUID(int=2**127 + 255))
    item = f"row(1.5, array['{key}'::uuid], '2026-01-02')::item"
    columns = {
        "prices": "array[1.25, 100]",
        "keys": f"array['{key}'::uuid]",
        "item": item,
        "items": f"array[{item}]",
    }
    chosen = ", ".join(f"case when n = 1 then {sql} end as {name}" for name, sql in columns.items())
    sql = f"select n, {chosen} from generate_series(0, 2) n"
    found = rows_of(build(tmp_path, {"sql": sql, "connection": postgres}))
    member = {"price": Decimal("1.5"), "keys": [key], "day": datetime.date(2026, 1, 2)}
    assert found[1] == {
        "n": 1,
        "prices": [Decimal("1.25"), Decimal(100)],
        "keys": [key],
        "item": member,
        "items": {name: [value] for name, value in member.items()},
    }
    assert [found[0][name] for name in ("prices", "keys", "item")] == [None] * 3
    for value, message in {
        "row(1)::fee": r'"x/amount" is money.*`\(x\).amount::numeric`',
        "row(1, null, 'infinity')::item": '"x/day" has an infinite time',
        "array['infinity'::numeric]": "has an infinity",
    }.items():
        with pytest.raises(DataError, match=message):
            build(tmp_path, {"sql": f"select {value} as x", "connection": postgres})


@pytest.mark.stores
@pytest.mark.parametrize(
    ("sql", "message"),
    [
        ("select '127.0.0.1'::inet as x", '"x" is inet, which no dtype holds. Cast it'),
        ("select array['127.0.0.1'::inet] as x", '"x" is .*which no dtype holds. Cast it'),
        ("select interval '1 month' as x", '"x" is interval'),
        ("select 1::money as x", '"x" is money'),
        ("select 'infinity'::date as x", "has an infinite time"),
        ("select array['-infinity'::timestamptz] as x", "has an infinite time"),
        ("select 'infinity'::numeric as x", "has an infinity"),
        ("select 1 / (50 - n) as x from generate_series(0, 99) n", "division by zero"),
        ("select lo_create(0) as x; create table t (x int)", "multiple commands"),
    ],
)
def test_what_postgres_cannot_give_exactly_is_refused(tmp_path, postgres, sql, message):
    with pytest.raises(DataError, match=message):
        build(tmp_path, {"sql": sql, "connection": postgres})


@pytest.mark.stores
def test_postgres_streams_one_snapshot_and_no_file_ever_has_the_password(
    tmp_path, postgres, monkeypatch
):
    execute(
        postgres,
        "create table sales as select n as id, n / 8.0 as price from generate_series(1, 30000) n",
    )
    between_queries(monkeypatch, lambda: execute(postgres, "update sales set price = 0"))
    monkeypatch.setattr(storage, "remove_tree", lambda path: None)
    source = {
        "sql": "select * from sales where id > $1 order by id",
        "parameters": [0],
        "connection": postgres,
    }
    join = {"sql": "select id, price as again from sales", "connection": postgres, "key": "id"}
    built = build(tmp_path, source, join=join)
    assert (
        column(built, "price")
        == column(built, "again")
        == [Decimal(n) / 8 for n in range(1, 30001)]
    )
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert any("_scratch" in path.parts for path in files)
    assert not [path for path in files if b"s3same" in path.read_bytes()]


@pytest.mark.stores
@pytest.mark.parametrize("password", ["wr0ng", "wr0ng%zz", "a:wr0ng/b"])
def test_a_failed_connection_never_shows_the_password(tmp_path, postgres, password):
    # libpq reads what follows a slash as the database, and what is before it as the host.
    connection = f"postgresql://localhost:{password}@{postgres.rpartition('@')[2]}"
    with pytest.raises(DataError, match="the query on postgresql://localhost@127") as raised:
        build(tmp_path, {"sql": "select 1", "connection": connection})
    assert "wr0ng" not in str(raised.value)
