import pickle

import pytest

from shardmill.schemas.spec.connections import Connection, harmless_part


@pytest.mark.parametrize(
    ("connection", "bare"),
    [
        (
            "postgresql://me:s3c@r/et@host:5/db?application_name=a@b",
            "postgresql://me@host:5/db?application_name=a@b",
        ),
        ("postgresql://host:5/db?password=s3c&user=me@corp", "postgresql://host:5/db?user=me@corp"),
        (
            "postgresql://me@host/db?sslmode=require&sslpassword=s3c",
            "postgresql://me@host/db?sslmode=require",
        ),
        ("host=a password='s3c ret' user=me", "***"),
        ("postgresql://me:s3c&ss=word@host/db", "postgresql://me@host/db"),
        ("postgresql://me:s3c?cd=ef@host/db", "postgresql://me@host/db"),
        ("postgresql://me:s3c/x?cd=ef@host", "postgresql://me@host"),
        (
            " postgresql://me@corp.com:s3c@[::1]:5,b:6/db",
            " postgresql://me@corp.com@[::1]:5,b:6/db",
        ),
        ("postgresql://host/db?password=a;s3c", "postgresql://host/db"),
        ("host=h password = s3c", "***"),
        ("me:s3c@account/db", "***"),
        (
            "postgresql://host/db?api_key=s3c&sslmode=require",
            "postgresql://host/db?sslmode=require",
        ),
        ("postgresql:///db?host=/run/pg&privateKey=s3c", "postgresql:///db?host=/run/pg"),
        ("postgresql://host/db?options=-c%20app.key%3Ds3c", "postgresql://host/db"),
        ("postgresql://host/db#s3c", "postgresql://host/db"),
        ("postgresql://me:s3c", "postgresql://***"),
        ("mssql://host:1433;database=a;PWD={s3c;user=s3c}", "mssql://host:1433;database=a"),
        ("mssql://host;PWD=a@s3c", "mssql://host"),
        ("mssql://me:s3c@host;PWD=a@s3c", "mssql://host"),
        ("Driver={x};UID=me;PWD=s3c", "***"),
        ("flight://s3c@host/db?Authorization=Bearer s3c", "flight://host/db"),
        ("flight://s3c:@host", "flight://host"),
        ("sqlite:///a.db?key=s3c", "sqlite:///a.db"),
    ],
)
def test_only_the_harmless_part_of_a_connection_is_shown_or_pickled(connection, bare):
    assert harmless_part(connection) == bare
    assert "s3c" not in Connection(connection).scrubbed(f"invalid: {connection}")
    assert b"s3c" not in pickle.dumps(Connection(connection))


@pytest.mark.parametrize(
    "connection",
    [
        "postgresql://me@db.corp:5432/shop?sslmode=verify-full&connect_timeout=3",
        "postgresql://host/db?options=-c%20search_path%3Dsales",
        "postgresql+psycopg://%2Frun%2Fpg/db",
        "sqlite:////data/day=1/me@corp; what?.db",
    ],
)
def test_a_connection_with_no_secret_stays_whole(connection):
    assert harmless_part(connection) == connection


def test_a_database_is_told_by_all_of_its_connection_but_the_credentials():
    whole = "flight://me:s3c@host/db?tenant=a&api_key=s3c&privateKey=s3c&options=-c%20a.b%3D1"
    assert Connection(whole).identity == "flight://me@host/db?tenant=a&options=-c%20a.b%3D1"
