"""A marked secret is in no file, message or log, wherever a spec has it."""

import json
import logging
import sqlite3
import traceback
from unittest import mock

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml

import shardmill
from shardmill.beam_pipelines import BuildDataset, launch
from shardmill.building.inputs.request import read_spec
from shardmill.records.files import buckets, storage
from shardmill.schemas.errors import ShardmillError, UsageError
from tests import forked
from tests.building import column
from tests.pipelines import pipeline
from tests.servers import postgres_server

SECRET = "hunter2marked"
CODE = """
from shardmill.extend import Step

def read(file, password, scale=1, **others):
    if password.startswith("wrong"):
        raise ValueError(f"{password} was refused, with {others}")
    return [{"n": int(line) * int(scale)} for line in file]

class Keyed(Step):
    key: str

    def apply(self, values, summary):
        return values + len(self.key)
"""


@pytest.fixture
def folder(tmp_path, monkeypatch, caplog):
    """Scratch files stay, so that they are searched too."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(storage, "remove_tree", lambda path: None)
    caplog.set_level(logging.DEBUG)
    (tmp_path / "own.py").write_text(CODE)
    (tmp_path / "1.own").write_text("1\n2\n")
    yield tmp_path
    files = [path for path in (tmp_path / "out").rglob("*") if path.is_file()]
    assert not [path for path in files if SECRET.encode() in path.read_bytes()]
    assert SECRET not in "".join(record.getMessage() for record in caplog.get_records("call"))


def own_format(**options):
    return {"source": {"path": "*.own", "format": "own.py:read", "options": options}}


def stored_spec(dataset):
    return yaml.safe_load(storage.read(f"{dataset.directory}/spec.yaml"))


def failure(spec, **variables):
    with pytest.raises(ShardmillError) as raised:
        shardmill.build(spec, "out", variables=variables, workers=1)
    assert SECRET not in "".join(traceback.format_exception(raised.value))
    return str(raised.value)


def test_a_formats_options_are_not_stored_but_a_change_to_them_rebuilds(folder):
    spec = own_format(password="${PW}", scale="${n}", auth={"header": [f"Key {SECRET} ${{n}}"]})

    def build(scale):
        return shardmill.build(spec, "out", variables={"PW": SECRET, "n": scale}, workers=1)

    first = build(1)
    assert stored_spec(first)["source"]["options"] == {
        "password": "${PW}", "scale": "${n}", "auth": {"header": ["***${n}"]},
    }  # fmt: skip
    assert build(1).directory == first.directory
    assert column(build(10), "n") == [10, 20]


def test_an_error_of_a_format_shows_no_option(folder):
    message = failure(own_format(password="wrong ${PW}", token=f"{SECRET}!"), PW=SECRET)
    assert "wrong ${PW} was refused, with {'token': '<token>'}" in message


@pytest.mark.parametrize(
    "spec",
    [
        {"source": f"https://host.invalid/a.csv?token={SECRET}"},
        {"source": f"https://{SECRET}@host.invalid/a.csv"},
        {"source": f"s3://key:{SECRET}/x@bucket/a.csv"},
        {"source": {"path": {"test": f"gs://bucket/a.csv?X-Goog-Signature={SECRET}"}}},
        {"source": "1.own", "fitted_from": "s3://key:${PW}@bucket/a"},
        {"source": "1.own", "map": f"https://host.invalid/a.py?key={SECRET}"},
        {"source": {"path": "1.own", "format": "own.py:read", "options": SECRET}},
        {"source": [{"path": "1.own", "options": {"anything": SECRET}}]},
        {"source": {"sql": "select 1", "connection": f"Server=a;PWD={SECRET}"}},
        {"source": {"sql": "select 1", "connection": "sqlite:///none.db?key=${PW}"}},
        {"source": {"sql": "select 1", "connection": "nosuch://127.0.0.1:9/a?privateKey=${PW}"}},
        {"source": {"sql": "select 1", "connection": "postgresql://127.0.0.1:9/a?api_key=${PW}"}},
    ],
)
def test_a_refusal_and_beams_display_data_show_no_secret(folder, spec):
    failure(spec, PW=SECRET)
    try:
        shown = BuildDataset(spec, "out", variables={"PW": SECRET}).display_data()["spec"].value
    except UsageError as error:
        shown = str(error)
    assert SECRET not in shown


@pytest.mark.parametrize("sign", "*!")
def test_invalid_yaml_shows_no_secret(folder, sign):
    (folder / "spec.yaml").write_text(f"source:\n  options:\n    password: {sign}{SECRET}\n")
    assert "line 3" in failure("spec.yaml")


@pytest.mark.parametrize(
    ("connection", "stored"),
    [
        ("postgresql://me:${PW}@${host}/db?api_key=${PW}", None),
        ("${url}", None),
        (f"postgresql://me:{SECRET}@${{host}}/db", "postgresql://me@${host}/db"),
        ("sqlite:///${host}.db", "sqlite:///a.db"),
    ],
)
def test_a_variable_stays_in_a_connection_that_has_a_secret(connection, stored):
    variables = {"PW": SECRET, "host": "a", "url": f"postgresql://me:{SECRET}@a/db"}
    spec_file = read_spec({"source": {"sql": "select 1", "connection": connection}}, variables)
    for own in (spec_file, spec_file.for_workers()):
        assert own.saved["source"]["connection"] == (stored or connection)


def test_an_append_with_no_spec_asks_for_a_parameter_that_was_not_stored(folder):
    sqlite3.connect("a.db").close()
    join = {"sql": "select 1 as id, length(?) as size", "parameters": ["${K}"], "key": "id"}
    spec, data = {"join": join | {"connection": "sqlite:///a.db"}}, {"id": [1]}
    shardmill.build(spec, "out", data=data, variables={"K": SECRET})
    with pytest.raises(UsageError, match="never stored. Pass `--var K=VALUE`"):
        shardmill.build(None, "out", data=data, append=True)
    grown = shardmill.build(None, "out", data=data, append=True, variables={"K": SECRET})
    assert column(grown, "size") == [len(SECRET)] * 2
    assert stored_spec(grown)["join"]["parameters"] == ["${K}"]


def test_a_saved_step_argument_is_compared_by_its_value():
    def spec_file(key):
        return read_spec({"transforms": {"n": {"own.py:Keyed": {"key": "${K}"}}}}, {"K": key})

    as_a_release_saved_it = spec_file(SECRET).data
    for saved in (spec_file(SECRET).saved, as_a_release_saved_it):
        assert not spec_file(SECRET).for_workers().differs("transforms", saved)
        assert spec_file("another").differs("transforms", saved)


@pytest.mark.slow
def test_no_command_shows_a_secret(folder):
    spec = own_format(password="${PW}") | {"transforms": {"n": {"own.py:Keyed": "${PW}"}}}
    (folder / "spec.yaml").write_text(json.dumps(spec))
    build = f"build spec.yaml -o out --var PW={SECRET} --json"
    for command in (build, f"{build} --append", f"preview spec.yaml --var PW={SECRET} --json",
                    "inspect out", "inspect out --json", "log out --json",
                    "report out --output out/report.html"):  # fmt: skip
        ended = forked.run(*command.split(), cwd=folder)
        assert ended.status == 0, ended.err
        assert SECRET not in ended.out + ended.err
        (folder / "2.own").write_text("3\n")
    assert column(shardmill.open("out"), "n") == [n + len(SECRET) for n in (1, 2, 3)]


def test_a_pipeline_stores_and_logs_no_option(folder):
    with pipeline() as graph:
        graph | BuildDataset(own_format(password="${PW}"), "out", variables={"PW": SECRET})
    assert stored_spec(shardmill.open("out"))["source"]["options"] == {"password": "${PW}"}


@pytest.mark.stores
def test_a_large_build_from_python_joins_a_database_with_a_password(folder, monkeypatch):
    pq.write_table(pa.table({"id": [1, 2]}), "rows.parquet")
    monkeypatch.setattr(launch, "CHILD_BYTES", 0)
    monkeypatch.setattr(launch, "in_child", in_child := mock.Mock(wraps=launch.in_child))
    with postgres_server(f"{SECRET}@/?") as port:
        connection = f"postgresql://shop:${{PW}}@127.0.0.1:{port}/postgres"
        join = {"sql": "select 2 as id, 'b' as name", "connection": connection, "key": "id"}
        variables = {"PW": f"{SECRET}@/?"}
        built = shardmill.build(
            {"source": "rows.parquet", "join": join}, "out", variables=variables, workers=2
        )
        assert in_child.called and column(built, "name") == [None, "b"]
        source = {"sql": "select $1::text::date", "parameters": "${K}", "connection": connection}
        assert '"${K}"' in failure({"source": source}, K=f"k-{SECRET}", **variables)


def test_a_stores_error_shows_no_secret_of_a_url():
    def request():
        raise ConnectionError(f'No answer from "http://me:{SECRET}@127.0.0.1:9/a?id={SECRET}"')

    client = mock.Mock(is_worth_repeating=lambda error: False, http_status=lambda error: 503)
    with pytest.raises(ShardmillError, match='No answer from "http://127.0.0.1:9/a"'):
        buckets.requested(client, "s3://bucket/a", request)
