"""`shardmill verify`, without a process of its own."""

from shardmill.records.versions.opening import open_stored
from shardmill.records.versions.verify import verify


def problems_of(dataset):
    return verify(open_stored(dataset.directory))[1]
