import pytest

from shardmill.rows.exchange import route
from shardmill.schemas.columns import sizes


@pytest.fixture
def little_memory(monkeypatch):
    """Small units, large side tables, several levels, and entities that fill many pages."""
    monkeypatch.setattr("shardmill.building.inputs.request.PIECE_BYTES", 1200)
    monkeypatch.setattr(sizes, "PART_BYTES", 400)
    monkeypatch.setattr(route, "FAN", 4)


@pytest.fixture(params=["in memory", pytest.param("in little memory", marks=pytest.mark.slow)])
def any_memory(request):
    if request.param == "in little memory":
        request.getfixturevalue("little_memory")
