"""`shardmill verify`, without a process of its own."""

from shardmill.records.opening import open_stored
from shardmill.records.verify import verify


def problems_of(dataset):
    return verify(open_stored(dataset.directory))[1]
