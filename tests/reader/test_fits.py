"""A mixture takes only features whose steps have learned the same."""

import pytest

import shardmill
from shardmill import ShardmillError
from tests.building import build_data

STEPS = {
    "scaled": {"from": "x", "steps": "z_score"},
    "spanned": {"from": "x", "steps": "min_max"},
    "bucket": {"from": "x", "steps": {"bucketize": 2}},
    "filled": {"from": "x", "steps": {"impute": "mean"}},
    "count": {"from": "word", "steps": "count_encode"},
    "joined": {"from_transformed": ["scaled", "x"], "steps": "concat"},
}
ALIKE = {
    "logged": {"from": "x", "steps": "log1p"},
    "least": {"from": "x", "steps": {"impute": "mode"}},
    "id": {"from": "word", "steps": "vocabulary"},
}
FIRST = {"x": [1.0, 1.0, 3.0, 4.0], "word": ["a", "a", "b", "b"]}
SECOND = {"x": [1.0, 1.0, 30.0, 40.0], "word": ["a", "a", "a", "b"]}


def mixed(*datasets, features=None):
    return list(shardmill.mix(dict.fromkeys(datasets, 1)).batches(steps=2, features=features))


def test_features_that_were_fitted_apart_are_refused_until_one_takes_the_others_fit(tmp_path):
    first, second = (build_data(tmp_path, d, transforms=STEPS | ALIKE) for d in (FIRST, SECOND))
    for name in STEPS:
        with pytest.raises(ShardmillError, match=f'"{name}" is transformed otherwise'):
            mixed(first, second, features=name)
    assert len(mixed(first, second, features=[*ALIKE, "x"])) == 2
    assert len(mixed(first, build_data(tmp_path, SECOND, fitted_from=first.directory))) == 2


def centred(inputs):
    import tensorflow_transform as tft

    return {"x": inputs["x"] - tft.mean(inputs["x"])}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"transforms": {"x": "z_score"}}, {"features": {"x": "float32"}}),
        (
            {"transforms": {"word": {"hash_bucket": 5}}},
            {"transforms": {"word": {"hash_bucket": 6}}},
        ),
        ({"transforms": {"x": {"bucketize": [2]}}}, {"transforms": {"x": {"bucketize": [3]}}}),
        ({"preprocessing_fn": centred}, {"preprocessing_fn": centred}),
    ],
)
def test_other_ways_to_give_a_number_two_meanings_are_refused(tmp_path, first, second):
    with pytest.raises(ShardmillError, match="is transformed otherwise"):
        mixed(build_data(tmp_path, FIRST, **first), build_data(tmp_path, SECOND, **second))


@pytest.mark.slow
def test_builds_that_record_no_fits_are_compared_by_their_graphs(tmp_path):
    first, second = (build_data(tmp_path, d, transforms={"x": "z_score"}) for d in (FIRST, SECOND))
    follower = build_data(tmp_path, SECOND, fitted_from=first.directory)
    for dataset in (first, second, follower):
        del dataset._stored.manifest.transform["fits"]
    assert len(mixed(first, follower)) == 2
    with pytest.raises(ShardmillError, match='"x" is transformed otherwise'):
        mixed(first, second)
