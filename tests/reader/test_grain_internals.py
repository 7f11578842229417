"""What Shardmill relies on in Grain's private parts."""

import pytest


@pytest.mark.slow
def test_grain_hands_a_batched_read_on_to_the_source(python, needs):
    needs("grain")
    script = """
import pytest
import grain
from shardmill.reader.grain_internals import GrainBatchedReads

class Source(GrainBatchedReads):
    def __len__(self): return 4
    def __getitem__(self, index): return -1
    def _rows_at(self, indices): return [len(indices)] * len(indices)

print(grain.MapDataset.source(Source())._getitems(range(4)))
"""
    assert python("-c", script).stdout == "[4, 4, 4, 4]\n"
