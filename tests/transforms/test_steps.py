import math

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from shardmill import ShardmillError
from shardmill.rows.exchange import counting
from shardmill.rows.exchange.parcels import by_group
from shardmill.schemas.dtypes import FLOAT64, STRING
from shardmill.schemas.hashing import hash_text
from shardmill.transforms.accumulators import Counts, Moments, Quantiles, at_ranks
from shardmill.transforms.steps import STEPS
from tests.building import build_data, build_file, column, plain, rows_of, types_of

NAN = float("nan")
TABLE = pa.table(
    {
        "n": [1, None, 3, 8],
        "x": pa.array([1.0, NAN, 3.0, None], pa.float32()),
        "same": [0.1] * 4,
        "word": ["b", "a", "b", None],
        "digits": ["1", "-20", "300", "7"],
        "flag": [True, False, None, True],
        "big": pa.array([2**64 - 1, 5, 5, 7], pa.uint64()),
        "tokens": [["a", "b"], [], None, ["b", None]],
        "vector": pa.array([[1.0, 2.0], None, [3.0, NAN], [5.0, 6.0]], pa.list_(pa.float32(), 2)),
    }
)
STD = np.std([1, 3, 8])
CASES = {
    "impute_constant": ("n", [{"impute": 0}], "int64", [1, 0, 3, 8]),
    "impute_fraction": ("n", [{"impute": 0.5}], "float64", [1, 0.5, 3, 8]),
    "impute_mean": ("n", [{"impute": "mean"}], "float64", [1, 4, 3, 8]),
    "impute_median_and_nan": ("x", [{"impute": "median"}], "float32", [1, 2, 3, 2]),
    "impute_mode": ("word", [{"impute": "mode"}], "string", ["b", "a", "b", "b"]),
    "impute_literal": ("word", [{"impute": {"value": "mean"}}], "string", ["b", "a", "b", "mean"]),
    "impute_bool": ("flag", [{"impute": False}], "bool", [True, False, False, True]),
    "impute_lists": (
        "tokens",
        [{"impute": "?"}],
        "ragged string [?]",
        [["a", "b"], [], [], ["b", "?"]],
    ),
    "impute_tensors": ("vector", [{"impute": 0}], "float32 [2]", [[1, 2], [0, 0], [3, 0], [5, 6]]),
    "log1p": ("n", ["log1p"], "float32?", [math.log(2), None, math.log(4), math.log(9)]),
    "clip": ("n", [{"clip": [2, 5]}], "int64?", [2, None, 3, 5]),
    "clip_fraction": ("n", [{"clip": {"max": 2.5}}], "float64?", [1, None, 2.5, 2.5]),
    "clip_unsigned": ("big", [{"clip": {"min": 6}}], "uint64", [2**64 - 1, 6, 6, 7]),
    "clip_keeps_nan": ("x", [{"clip": [2, 5]}], "float32?", [2, NAN, 3, None]),
    "cast_narrower": ("n", [{"cast": "uint8"}], "uint8?", [1, None, 3, 8]),
    "cast_text": ("digits", [{"cast": "int16"}], "int16", [1, -20, 300, 7]),
    "cast_to_text": ("n", [{"cast": "string"}], "string?", ["1", None, "3", "8"]),
    "cast_bool": ("flag", [{"cast": "float16"}], "float16?", [1, 0, None, 1]),
    "map_keeps_others": ("word", [{"map_values": {"a": "z"}}], "string?", ["b", "z", "b", None]),
    "map_to_numbers": ("word", [{"map_values": {"a": 1, "b": 0}}], "int64?", [0, 1, 0, None]),
    "map_default": (
        "big",
        [{"map_values": {"mapping": {5: "five"}, "default": "x"}}],
        "string",
        ["x", "five", "five", "x"],
    ),
    "map_to_missing": (
        "digits",
        [{"map_values": {"7": None}}],
        "string?",
        ["1", "-20", "300", None],
    ),
    "z_score": ("n", ["z_score"], "float32?", [-3 / STD, None, -1 / STD, 4 / STD]),
    "z_score_skips_nan": ("x", ["z_score"], "float32?", [-1, NAN, 1, None]),
    "z_score_of_a_constant": ("same", ["z_score"], "float32", [0, 0, 0, 0]),
    "min_max": ("n", ["min_max"], "float32?", [0, None, 2 / 7, 1]),
    "min_max_range": ("n", [{"min_max": [-1, 1]}], "float32?", [-1, None, -3 / 7, 1]),
    "min_max_of_a_constant": ("same", ["min_max"], "float32", [0, 0, 0, 0]),
    "bucketize": ("n", [{"bucketize": 3}], "int64?", [0, None, 1, 2]),
    "bucketize_given": ("n", [{"bucketize": [3, 4]}], "int64?", [0, None, 1, 2]),
    "vocabulary": ("word", ["vocabulary"], "int64", [0, 1, 0, 2]),
    "vocabulary_top_k": ("word", [{"vocabulary": 1}], "int64", [0, 1, 0, 1]),
    "vocabulary_empty": ("word", [{"vocabulary": {"min_count": 9}}], "int64", [0, 0, 0, 0]),
    "vocabulary_ties_by_bytes": ("digits", ["vocabulary"], "int64", [1, 0, 2, 3]),
    "vocabulary_numbers": ("big", ["vocabulary"], "int64", [1, 0, 0, 2]),
    "vocabulary_bool": ("flag", ["vocabulary"], "int64", [0, 1, 2, 0]),
    "vocabulary_sequence": (
        "tokens",
        ["vocabulary"],
        "ragged int64 [?]?",
        [[2, 1], [], None, [1, 3]],
    ),
    "two_fitted_steps": ("n", [{"impute": "mean"}, "min_max"], "float32", [0, 3 / 7, 2 / 7, 1]),
    "copy": ("big", [], "uint64", [2**64 - 1, 5, 5, 7]),
}


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    transforms = {name: {"from": case[0], "steps": case[1]} for name, case in CASES.items()}
    return build_data(tmp_path_factory.mktemp("steps"), TABLE, transforms=transforms)


@pytest.mark.parametrize("name", CASES)
def test_a_step_gives_the_documented_type_and_values(built, name):
    _, _, described, expected = CASES[name]
    assert types_of(built)[name] == described
    found = column(built, name)
    if "float" in described and "[" not in described:
        assert [value is None for value in found] == [value is None for value in expected]
        np.testing.assert_allclose(np.array(found, float), np.array(expected, float), rtol=1e-6)
    else:
        assert found == expected


@pytest.mark.filterwarnings("ignore::shardmill.ShardmillWarning")
@pytest.mark.slow
def test_transform_gives_what_load_gives_for_whole_batches_and_single_rows(built):
    def lists(batch):
        return {
            k: v.to_list() if hasattr(v, "to_list") else v.numpy().tolist()
            for k, v in batch.items()
        }

    stored = lists(next(iter(built.load(batch_size=4))))
    np.testing.assert_equal(lists(built.transform(TABLE.to_pydict())), stored)
    for row in range(4):
        single = lists(built.transform(TABLE.slice(row, 1)))
        np.testing.assert_equal(
            single, {name: values[row : row + 1] for name, values in stored.items()}
        )


def test_vocabularies_list_their_tokens_in_id_order_and_in_their_own_type(built):
    assert built.vocabulary("vocabulary") == ["b", "a"]
    assert built.vocabulary("vocabulary_sequence") == ["[PAD]", "b", "a"]
    assert built.vocabulary("vocabulary_numbers") == [5, 2**64 - 1, 7]
    assert built.vocabulary("vocabulary_bool") == [True, False]
    assert built.vocabulary("vocabulary_empty") == []
    with pytest.raises(ShardmillError, match='Did you mean "vocabulary"'):
        built.vocabulary("vocabulry")


def test_the_schema_says_how_many_ids_a_feature_has(built):
    domains = {feature.name: feature.int_domain.max for feature in built.schema.feature}
    assert (domains["vocabulary"], domains["bucketize"]) == (2, 2)


def test_nan_in_a_csv_is_left_out_of_the_mean(tmp_path):
    dataset = build_file(
        tmp_path, "x,c\n1,5\nNaN,5\n3,5\n", transforms={"x": "z_score", "c": "z_score"}
    )
    assert rows_of(dataset) == [{"x": -1, "c": 0}, {"x": None, "c": 0}, {"x": 1, "c": 0}]


def test_steps_are_fitted_on_train_alone(tmp_path):
    (tmp_path / "a.csv").write_text("x,w\n1,a\n3,b\n")
    (tmp_path / "b.csv").write_text("x,w\n102,c\n")
    paths = {"train": str(tmp_path / "a.csv"), "test": str(tmp_path / "b.csv")}
    dataset = build_file(
        tmp_path, "", source={"path": paths}, transforms={"x": "z_score", "w": "vocabulary"}
    )
    assert rows_of(dataset, "test") == [{"x": 100, "w": 2}]


def test_a_declared_fill_outlives_steps_only_as_a_number_that_the_new_dtype_holds(tmp_path):
    dataset = build_file(
        tmp_path,
        "n,day,id\n1,2020-03-01,1\n,,2\n",
        features={"n": {"fill": -1}, "day": {"fill": "2020-01-01"}},
        transforms={
            "signed": {"from": "n", "steps": [{"cast": "int8"}]},
            "unsigned": {"from": "n", "steps": [{"cast": "uint8"}]},
            "logged": {"from": "n", "steps": ["log1p"]},
            "month": {"from": "day", "steps": [{"date_part": "month"}]},
        },
    )
    found = dataset.to_numpy(masks=True)
    assert [found[name][1] for name in ("signed", "unsigned", "logged", "month")] == [-1, 0, -1, 0]


def test_from_reads_values_as_they_were_before_any_transform(tmp_path):
    transforms = {"x": [{"clip": [0, 1]}], "raw": {"from": "x", "steps": [{"cast": "int8"}]}}
    assert rows_of(build_data(tmp_path, {"x": [5]}, transforms=transforms)) == [{"x": 1, "raw": 5}]


@pytest.mark.parametrize(
    ("values", "step", "reason"),
    [
        ([1.0, -1.0], "log1p", "-1.0 is not above -1"),
        ([1, 300], {"cast": "uint8"}, "300 doesn't fit uint8"),
        ([1.0, 1e300], {"cast": "float32"}, "doesn't fit float32"),
        ([1.0, 2.0**63], {"cast": "int64"}, "doesn't fit int64"),
        (["1", "one"], {"cast": "float32"}, '"one" is not a number'),
        (["a", "b"], {"map_values": {"a": 1}}, '"b" is not listed'),
        ([1.0, NAN], {"bucketize": [0]}, "nan falls in no bucket"),
    ],
)
def test_a_value_that_a_step_cannot_take_is_a_rejected_row(tmp_path, values, step, reason):
    with pytest.raises(ShardmillError, match=f'row 1, feature "x": .*{reason}'):
        build_data(tmp_path, {"x": np.array(values)}, transforms={"x": [step]})


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        (["zscore"], 'no step "zscore". Did you mean "z_score"'),
        ([{"vocabulary": {"topk": 3}}], 'unknown key "topk". Did you mean "top_k"'),
        (["impute"], "say what to put in"),
        ([{"clip": [3, 1]}], "low, high"),
        ([{"bucketize": [2, 1]}], "must rise"),
        ([{"log1p": 3}], "takes no arguments"),
        ([{"impute": 0, "z_score": None}], "is not a step"),
        (["z_score"], "needs numbers, but gets string"),
        ([{"cast": "flot32"}], 'Did you mean "float32"'),
    ],
)
def test_a_wrong_step_is_an_error_that_names_the_feature(tmp_path, steps, message):
    with pytest.raises(ShardmillError, match=f"`transforms.w`: .*{message}"):
        build_data(tmp_path, {"w": ["a"]}, transforms={"w": steps})


def test_transform_needs_no_label_and_reads_text_as_the_source_did(tmp_path):
    dataset = build_file(
        tmp_path,
        "age,city,y\n10,x,no\n?,z,yes\n30,x,no\n",
        source={"missing": ["?"]},
        transforms={
            "age": [{"impute": "mean"}, "min_max"],
            "city": "vocabulary",
            "y": "vocabulary",
        },
        label="y",
    )
    for raw in (
        {"age": ["?", "30"], "city": ["z", "new"]},
        pd.DataFrame({"age": [None, 30], "city": ["z", "new"]}),
    ):
        found = {name: plain(values.numpy()) for name, values in dataset.transform(raw).items()}
        assert found == {"age": [0.5, 1.0], "city": [1, 2]}
    with pytest.raises(ShardmillError, match='need "city"'):
        dataset.transform({"age": [1]})
    with pytest.raises(ShardmillError, match='row 1, feature "age": "old" is not an int64'):
        dataset.transform({"age": ["1", "old"], "city": ["x", "x"]})


def test_moments_merged_from_parts_equal_numpys_even_far_from_zero():
    values = np.random.default_rng(0).normal(1e9, 1, 10_000)
    moments = Moments(FLOAT64)
    merged = moments.merge(map(moments.summarize, np.array_split(values, 7))).to_pylist()[0]
    assert merged["mean"] == pytest.approx(values.mean(), rel=1e-15)
    assert merged["squares"] / merged["count"] == pytest.approx(values.var(), rel=1e-6)


def test_quantiles_of_many_distinct_values_stay_within_the_stated_rank_error():
    values = np.random.default_rng(0).lognormal(size=600_000)
    quantiles = Quantiles(FLOAT64)
    summary = quantiles.merge(map(quantiles.summarize, np.array_split(values, 3)))
    ranks = np.arange(1, 100) * 6000
    assert summary.num_rows < len(values)
    assert np.abs(np.searchsorted(np.sort(values), at_ranks(summary, ranks)) - ranks).max() < 60


def test_counts_spread_over_groups_give_the_same_top_tokens():
    tokens = pa.array(np.random.default_rng(0).zipf(1.3, 5000).astype(str), pa.large_string())
    counts = Counts(STRING, top_k=40)
    summaries = [counts.summarize(tokens[unit * 1000 :][:1000]) for unit in range(5)]
    summed = counting.summed(pa.concat_tables(counting.stacked([own]) for own in summaries))
    parts = by_group(summed, hash_text(summed["value"].combine_chunks()) % np.uint64(4))
    groups = {at: [counting.unstacked(part, counts.value_type)] for at, part in parts}
    assert len(groups) == 4
    assert counts.merge(map(counts.merge, groups.values())) == counts.merge(
        [counts.summarize(tokens)]
    )


def test_an_unknown_step_is_shown_all_steps(tmp_path):
    with pytest.raises(ShardmillError) as refusal:
        build_data(tmp_path, {"x": [1]}, transforms={"x": ["scale"]})
    assert all(name in str(refusal.value) for name in STEPS)


def test_steps_share_a_vocabulary_if_one_spells_out_a_default(tmp_path):
    steps = {"a": {}, "b": {"padding": True, "oov_buckets": 1}}
    transforms = {n: [{"vocabulary": {"shared": "v", **own}}] for n, own in steps.items()}
    dataset = build_data(tmp_path, {"a": [["x"], []], "b": [["y", "x"], []]}, transforms=transforms)
    assert next(iter(dataset.rows()))["b"].tolist() == [2, 1]
