import pytest

from tests.over_time.days import Days


@pytest.fixture
def days(tmp_path):
    return Days(tmp_path)
