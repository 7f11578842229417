"""The values of a column that is dropped, hashed or mapped are in none of a dataset's files."""

import json
from pathlib import Path

import pytest

import shardmill
from shardmill.report.page import report_of
from tests.building import build_file, stored_of
from tests.over_time.test_deleting import files_with

ROWS = "id,mail,n\n" + "".join(f"{n},SECRET{n % 3}@example.org,{n}\n" for n in range(30))
BAD = "30,SECRET,x\n31,SECRET,1,SECRET\n"
HASH = {"hash_bucket": 16}


def masked(table):
    return {"mail": [len(mail) for mail in table["mail"].to_pylist()]}


@pytest.mark.parametrize(
    "spec",
    [
        {"drop": "mail"},
        {"transforms": {"mail": HASH}},
        {"transforms": {"mail": HASH}, "partition": "id"},
        {"transforms": {"size": {"compute": "len(mail)"}}, "drop": "mail", "filter": "id >= 0"},
        {"map": masked},
        pytest.param(
            {"preprocessing_fn": lambda inputs: {"n": inputs["n"] + 1}}, marks=pytest.mark.slow
        ),
    ],
)
def test_no_file_or_report_holds_the_values(tmp_path, spec):
    spec = spec | {"features": {"n": "int64"}, "rejects": {"max_rows": 2}}
    dataset = build_file(tmp_path, ROWS + BAD, **spec)
    assert files_with("SECRET", Path(dataset.directory)) == []
    assert "SECRET" not in report_of(stored_of(dataset))
    first, _ = map(json.loads, Path(dataset.directory, "rejects.jsonl").read_text().splitlines())
    assert (first["line"], first["column"], first["reason"]) == (32, "n", '"x" is not an int64')


@pytest.mark.slow
def test_a_preprocessing_fn_that_hashes_withholds_and_one_with_a_vocabulary_does_not(tmp_path):
    def function(inputs):
        import tensorflow_transform as tft

        numbers = tft.compute_and_apply_vocabulary(inputs["n"], num_oov_buckets=2)
        return {"user": tft.hash_strings(inputs["mail"], 16), "number": numbers}

    dataset = build_file(tmp_path, ROWS, preprocessing_fn=function)
    assert files_with("SECRET", Path(dataset.directory)) == []
    assert [f.path.step for f in dataset.statistics(raw=True).datasets[0].features] == [["n"]]


def test_a_hashed_columns_own_bad_value_is_not_kept_nor_with_borrowed_transforms(tmp_path):
    spec = {"features": {"pin": "int64"}, "transforms": {"pin": HASH}, "rejects": {"max_rows": 1}}
    first = build_file(tmp_path, "pin,n\n7654321,1\nSECRET,2\n", **spec)
    second = build_file(
        tmp_path, "pin,n\n7654321,1\nSECRET,2\n", fitted_from=first.directory, rejects=spec["rejects"]
    )  # fmt: skip
    for dataset in (first, second):
        assert files_with("SECRET", Path(dataset.directory)) == []
        assert [f.path.step for f in dataset.statistics(raw=True).datasets[0].features] == [["n"]]


def test_expect_still_bounds_a_withheld_column_and_drift_goes_by_what_is_made_of_it(tmp_path):
    spec = {"transforms": {"scaled": {"from": "pay", "steps": HASH}}, "drop": "pay"}

    def build(start, **expect):
        data = {"pay": [start + n % 2 for n in range(200)]}
        return shardmill.build(spec | {"expect": expect}, tmp_path, data=data, append=True)

    with pytest.raises(shardmill.ShardmillError, match="above 0"):
        build(0, features={"pay": {"max": 0}})
    build(0)
    build(0, drift=True)
    with pytest.raises(shardmill.ShardmillError, match='"scaled": moved'):
        build(100, drift=True)
    build(100, drift={"max_new_categories": 1}, features={"pay": {"max_drift": 1}})
    assert build(900, drift={"ignore": "pay"}).splits == {"train": 800}
