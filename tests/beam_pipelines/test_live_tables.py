"""Which versions of a lake table an append reads, decided without the table itself."""

from types import SimpleNamespace

import pytest

from shardmill.building.incremental.append_options import AppendOptions
from shardmill.building.inputs.live_tables import unread, versions_of
from shardmill.schemas.errors import DataError
from shardmill.schemas.spec.model import FormatOptions
from shardmill.sources.format import SourceFile


def tables(*versions):
    """One table, named by a split for each of the versions."""
    details = ({"name": "/lake", "id": "a", "version": version} for version in versions)
    return [
        SourceFile((at, 0), f"split{at}", "lake", "/lake", FormatOptions(), "delta", detail=detail)
        for at, detail in enumerate(details)
    ]


def to_read(built_from, now, *, replaces=False):
    manifest = SimpleNamespace(origin={"tables": versions_of(built_from)})
    previous = SimpleNamespace(
        is_append=True, keeps_rows=True, current=SimpleNamespace(manifest=manifest)
    )
    return unread(
        now, SimpleNamespace(replaces=replaces, appending=AppendOptions(replaces)), previous
    )[0]


def test_splits_that_share_a_version_go_on_from_it():
    assert versions_of(tables(1, 1)) == {"/lake": {"version": 1, "id": "a"}}
    assert [table.detail["since"] for table in to_read(tables(1, 1), tables(2, 2))] == [1, 1]


@pytest.mark.parametrize("versions", [(0, 1), (1, 0), (0, 1, 1), (0, 2)])
def test_a_table_that_was_taken_in_at_two_versions_cannot_be_appended_to(versions):
    with pytest.raises(DataError, match="took in this table at two versions"):
        to_read(tables(*versions), tables(2, 2))


def test_replace_reads_such_a_table_whole():
    assert to_read(tables(0, 2), tables(2, 2), replaces=True) == tables(2, 2)


def test_an_append_cannot_name_a_table_at_two_versions():
    with pytest.raises(DataError, match="the source names this table at two versions"):
        to_read(tables(0, 0), tables(1, 2))
