"""What a user is told when a cluster's job fails."""

import apache_beam as beam
import pytest

from shardmill import ShardmillError
from shardmill.beam_pipelines.runners.cluster import Cluster

SERVER_SIDE = "RestClientException: [Internal server error., <Exception on server side:\n"


@pytest.mark.parametrize(
    ("reason", "told"),
    [
        ("java.lang.StackOverflowError\n\tat java.util.HashMap", "jobmanager: -Xss16m"),
        ("java.io.IOException: no such worker", "IOException: no such worker\nThe cluster's logs"),
    ],
)
def test_the_advice_follows_the_cause(monkeypatch, reason, told):
    def fail():
        raise RuntimeError(SERVER_SIDE + reason)

    pipeline = beam.Pipeline()
    _ = pipeline | beam.Impulse()
    monkeypatch.setattr(pipeline, "run", fail)
    with pytest.raises(ShardmillError, match=told):
        Cluster("flink", ()).run(pipeline, print)
