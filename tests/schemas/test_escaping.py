from hypothesis import given
from hypothesis import strategies as st

from shardmill.building.inputs.request import read_spec


@given(st.text("${}a", min_size=1, max_size=8))
def test_a_path_of_data_is_never_taken_for_a_variable(path):
    assert read_spec(path, None).data["source"] == {"path": [path]}
