"""A step that `train` gives no value to learn from fails the build."""

import pytest

import shardmill
from shardmill import ShardmillError
from tests.building import build_data, column

NUMBERS, WORDS = [None, float("nan")], [None, None]
slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("dtype", "values", "steps"),
    [
        ("float32", NUMBERS, "z_score"),
        ("string", WORDS, "vocabulary"),
        pytest.param("float32", NUMBERS, "min_max", marks=slow),
        pytest.param("float32", [None, None], {"bucketize": 3}, marks=slow),
        pytest.param("string", WORDS, "count_encode", marks=slow),
        pytest.param("string", WORDS, {"target_encode": "y"}, marks=slow),
        pytest.param("string", ["", " "], ["tokenize", {"subwords": 9}], marks=slow),
        pytest.param("string", ["", " "], ["tokenize", {"hash_bucket": 9}, "tf_idf"], marks=slow),
        pytest.param(
            "float32", [[1.0, NUMBERS[1]]] * 2, {"z_score": {"per": "element"}}, marks=slow
        ),
        pytest.param("string", WORDS, {"vocabulary": {"min_count": 2}}, marks=slow),
    ],
)
def test_a_step_with_no_value_in_train_is_an_error(tmp_path, dtype, values, steps):
    declared = {"dtype": dtype} | ({"shape": [2]} if isinstance(values[0], list) else {})
    spec = {"features": {"x": declared}, "transforms": {"x": steps}}
    with pytest.raises(ShardmillError, match=r"transforms\.x.*finds no .*`train`"):
        build_data(tmp_path, {"x": values, "y": [0, 1], "id": [1, 2]}, **spec)


@slow
def test_a_vocabulary_that_grows_may_begin_empty(tmp_path):
    spec = {"features": {"x": "string"}, "transforms": {"x": {"vocabulary": {"grow": 2}}}}
    shardmill.build(spec, tmp_path, data={"x": WORDS})
    assert column(shardmill.build(spec, tmp_path, data={"x": ["a"]}, append=True), "x") == [2, 2, 0]


@slow
def test_an_analyzer_with_no_value_in_train_is_an_error(tmp_path):
    def scaled(inputs):
        import tensorflow_transform as tft

        return {"x": tft.scale_to_z_score(inputs["x"])}

    spec = {"features": {"x": "float32"}, "preprocessing_fn": scaled}
    with pytest.raises(ShardmillError, match='finds no value of "x" in `train`'):
        build_data(tmp_path, {"x": [None, None], "y": [0, 1]}, **spec)
    built = build_data(tmp_path, {"x": [None, 1.0, 3.0], "y": [0, 1, 2]}, **spec)
    assert column(built, "x") == [None, -1, 1]
