import runpy
from pathlib import Path

import pandas as pd
import pytest

import shardmill
from tests.building import column
from tests.pipelines import run_serialized, serialized
from tests.verifying import problems_of

EXAMPLE = Path(__file__).resolve().parents[2] / "examples" / "pipeline" / "trips.py"


@pytest.mark.slow
def test_the_pipeline_runs_twice_from_one_serialized_graph_and_both_builds_verify(tmp_path, data):
    trips, wire = (
        pd.read_csv(data / "chicago_taxi" / "data.csv"),
        runpy.run_path(str(EXAMPLE))["wire"],
    )
    graph = serialized(lambda p: wire(p, f"{tmp_path}/*.csv", f"{tmp_path}/out"))
    builds = []
    for name, part in (("a.csv", trips[:2000]), ("b.csv", trips[2000:5000])):
        part.to_csv(tmp_path / name, index=False)
        run_serialized(graph)
        builds.append(shardmill.open(tmp_path / "out"))
    for build, rows in zip(builds, (2000, 5000), strict=True):
        assert problems_of(build) == []
        tipped = column(build, "tipped", "train+test")
        assert (len(tipped), sum(tipped)) == (rows, (trips["tips"][:rows] > 0).sum())
