"""The spec's `expect`."""

import json
import os

import pytest

import shardmill
from shardmill.schemas.errors import DataError, UsageError
from tests.building import manifest_of
from tests.forked import run

ROWS = """age,sex,share,day,price
17,F,0.1,2020-01-01,1.10
40,M,0.05,2020-02-01,2.50
,M,0.02,2020-03-01,0.30
130,X,0.01,2020-04-01,9.99
"""


def build(folder, expect, content=ROWS, **more):
    (folder / "a.csv").write_text(content)
    return shardmill.build({"source": folder / "a.csv", "expect": expect, **more}, folder / "out")


def numbers(first):
    return "x,y\n" + "".join(f"{first + n % 100},{n % 7}\n" for n in range(400))


def test_expectations_that_just_hold_publish(tmp_path):
    features = {
        "age": {"min": 17, "max": 130, "max_missing": 0.25, "values": [17, 40, 130]},
        "sex": {"values": ["F", "M", "X", "unused"]},
        "share": {"min": 0.01, "max": 0.1},
        "day": {"min": "2020-01-01", "max": "2020-04-01"},
        "price": {"min": 0.3, "max": "9.99"},
    }
    expect = {"rows": 4, "splits": {"train": {"min": 4}}, "features": features}
    assert build(tmp_path, expect, features={"price": "decimal(5, 2)"}).splits == {"train": 4}


def test_each_failure_is_named_with_its_line_and_nothing_is_published(tmp_path):
    first = build(tmp_path, None)
    (tmp_path / "spec.yaml").write_text(
        """source: a.csv
expect:
  rows: {min: 10}
  splits: {train: {max: 3}}
  features:
    age: {min: 18, max: 120, max_missing: 0.1}
    sex: {values: [F, M]}
    day: {max: 2020-02-15}
"""
    )
    ended = run("build", "spec.yaml", "--output", "out", "--quiet", cwd=tmp_path)
    assert ended.status == 1
    assert ended.err.splitlines() == [
        "Error: 7 expectations failed, so nothing was published.",
        "spec.yaml, line 3, `expect.rows`: 4 rows are 6 short of 10.",
        "spec.yaml, line 4, `expect.splits.train`: 4 rows are 1 over 3.",
        "spec.yaml, line 6, `expect.features.age.max_missing`: 1 of 4 rows (25%) miss it, 1 more than 0.1 allows.",
        "spec.yaml, line 6, `expect.features.age.min`: 1 value is below 18; the least is 17.",
        "spec.yaml, line 6, `expect.features.age.max`: 1 value is above 120; the greatest is 130.",
        'spec.yaml, line 7, `expect.features.sex.values`: 1 value is not in the list (25%): "X".',
        "spec.yaml, line 8, `expect.features.day.max`: 2 values are above 2020-02-15; the greatest is 2020-04-01.",
        "Fix the data, or change `expect`.",
    ]
    assert sorted(os.listdir(tmp_path / "out")) == [manifest_of(first)["build"], "manifest.json"]


def test_one_stray_among_many_values_fails(tmp_path):
    content = "x,y,z\n" + "".join(f"{n}.5,t{n},1.5\n" for n in range(5000)) + "-0.5,t0,inf\n"
    features = {"x": {"min": 0}, "y": {"values": ["t0"]}, "z": {"max": 2}}
    with pytest.raises(DataError, match=r"(?s)the least is -0.5.*far more values.*greatest is inf"):
        build(tmp_path, {"features": features}, content)


def test_raw_values_are_judged_unless_only_a_transform_has_the_name(tmp_path):
    transforms = {
        "share": [{"rescale": 100}],
        "twice": {"from": "share", "steps": [{"rescale": 2}]},
    }
    features = {"share": {"max": 0.1}, "twice": {"max": 0.1}}
    with pytest.raises(DataError, match=r"An expectation failed.*\n.*twice.*greatest is 0.2"):
        build(tmp_path, {"features": features}, transforms=transforms)


@pytest.mark.parametrize(
    ("expect", "message"),
    [
        ({"features": {"agee": {"min": 0}}}, 'Did you mean "age"'),
        ({"features": {"price": {"min": 0}}}, "is dropped"),
        ({"features": {"sex": {"min": 0}}}, "has no range"),
        ({"features": {"day": {"min": "soon"}}}, '"soon" is not a date'),
        ({"features": {"age": {"max_drift": 0.2}}}, "needs `drift`"),
        ({"features": {"age": {"maximum": 1}}}, "unknown key"),
        ({"splits": {"test": 1}}, 'no split "test"'),
        ({"rows": {"min": 2, "max": 1}}, "no build could pass"),
        ({"drift": {"ignore": "sexx"}}, 'Did you mean "sex"'),
    ],
)
def test_an_expectation_that_cant_be_checked_is_a_mistake_in_the_spec(tmp_path, expect, message):
    with pytest.raises(UsageError, match=message):
        build(tmp_path, expect, drop=["price"])


@pytest.mark.slow
def test_drift_is_measured_against_the_build_that_is_replaced_or_a_named_one(tmp_path):
    first = build(tmp_path, {"drift": True}, numbers(0))
    with pytest.raises(DataError, match='"x": moved by a distance of 0.300, over the limit of 0.1'):
        build(tmp_path, {"drift": True}, numbers(30))
    build(tmp_path, {"drift": True, "features": {"x": {"max_drift": 0.35}}}, numbers(30))
    with pytest.raises(DataError, match="0.400"):
        build(tmp_path, {"drift": first.directory}, numbers(40))
    build(tmp_path, {"drift": {"against": first.directory, "ignore": "x"}}, numbers(40))
    with pytest.raises(shardmill.ShardmillError, match="`expect.drift`.*not a Shardmill dataset"):
        build(tmp_path, {"drift": str(tmp_path / "nowhere")})


@pytest.mark.slow
def test_an_append_is_judged_alone_and_adds_to_the_statistics(tmp_path):
    (tmp_path / "spec.yaml").write_text(
        "source: day*.csv\nexpect: {rows: 400, drift: {max_distance: '${limit}'}}\n"
    )

    def append(day, first, limit):
        (tmp_path / f"day{day}.csv").write_text(numbers(first))
        return run(
            "build", "spec.yaml", "-o", "out", "--append", f"--var=limit={limit}", cwd=tmp_path
        )

    assert append(1, 0, 0.1).status == 0
    assert "distance of 0.300" in append(2, 30, 0.2).err
    assert append(2, 30, 0.4).status == 0
    (found,) = shardmill.open(tmp_path / "out").statistics().datasets
    x = found.features[0].num_stats
    assert (found.num_examples, x.mean, x.min, x.max) == (800, 64.5, 0, 129)
    assert run("gc", "out", "--older-than", "0", cwd=tmp_path).status == 0
    ended = run("diff", "out", "--appended", "--json", cwd=tmp_path)
    result = json.loads(ended.out)
    assert (ended.status, result["rows"]) == (1, {"old": 400, "new": 400})
    assert result["features"]["x"]["distance"] == pytest.approx(0.3)
