"""The statistics that builds store."""

import json
import os
import subprocess
from pathlib import Path

import apache_beam as beam
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import shardmill
from shardmill.beam_pipelines import WriteDataset
from shardmill.schemas.dtypes import INT64
from shardmill.schemas.errors import DamagedError
from shardmill.schemas.features import Feature, RowSchema
from shardmill.stats import files
from shardmill.stats.findings import findings_of
from tests.building import build_data, build_file
from tests.stored import write_dataset


def features_of(dataset, split="train", **options):
    (found,) = dataset.statistics(split, **options).datasets
    return {feature.path.step[0]: feature for feature in found.features}


def custom(feature):
    return {item.name: item.num for item in feature.custom_stats}


def assert_matches(features, frame):
    assert sorted(features) == sorted(frame.columns)
    for name, feature in features.items():
        column, extra = frame[name].dropna(), custom(feature)
        found = feature.num_stats if feature.HasField("num_stats") else feature.string_stats
        counts = found.common_stats.num_non_missing, found.common_stats.num_missing
        assert counts == (len(column), len(frame) - len(column)), name
        distinct = found.unique if feature.HasField("string_stats") else extra["distinct"]
        assert distinct == pytest.approx(column.nunique(), rel=3 * extra.get("distinct_error", 0))
        assert ("distinct_error" in extra) == (column.nunique() > 2048)
        if feature.HasField("string_stats"):
            ranked = {bucket.label: bucket.sample_count for bucket in found.rank_histogram.buckets}
            assert ranked == column.value_counts().to_dict()
            assert found.top_values[0].value == column.mode()[0]
            assert found.avg_length == pytest.approx(column.str.len().mean())
            continue
        expected = column.mean(), column.std(ddof=0), column.min(), column.max()
        assert (found.mean, found.std_dev, found.min, found.max) == pytest.approx(
            expected, rel=1e-6
        )
        assert found.num_zeros == (column == 0).sum()
        error, (standard, quantiles) = extra.get("rank_error", 0), found.histograms
        assert error < 0.002
        cuts = [
            (0.5, found.median),
            *((n / 10, b.low_value) for n, b in enumerate(quantiles.buckets)),
        ]
        for share, value in cuts:
            low, high = column.quantile(np.clip([share - error, share + error], 0, 1))
            assert low - 1e-6 * abs(low) <= value <= high + 1e-6 * abs(high), name
        if column.nunique() > 1 and (column % 1 == 0).all():
            counted = [bucket.sample_count for bucket in standard.buckets]
            assert counted == pytest.approx(np.histogram(column)[0], abs=2 * error * len(column))


@pytest.mark.parametrize("split", ["train", "test"])
def test_adult_matches_pandas_before_and_after_transforms(adult, split):
    dataset, frames = adult
    assert dataset.statistics(split).datasets[0].num_examples == len(frames[split])
    assert_matches(features_of(dataset, split, raw=True), frames[split])
    written, frame, train = features_of(dataset, split), frames[split], frames["train"]
    scaled = (frame.age - train.age.mean()) / train.age.std(ddof=0)
    assert written["age"].num_stats.mean == pytest.approx(scaled.mean(), abs=1e-6)
    assert written["gain"].num_stats.max == pytest.approx(np.log1p(frame.capital_gain.max()))
    known = train.native_country.value_counts().index[:5]
    unseen = frame.native_country.notna() & ~frame.native_country.isin(known)
    rate = custom(written["native_country"])["out_of_vocabulary_rate"]
    assert rate == pytest.approx(unseen.mean())
    (balance,) = (
        c.rank_histogram for c in written["income"].custom_stats if c.name == "top_values"
    )
    assert [b.sample_count for b in balance.buckets] == frame.income.value_counts().tolist()


def test_adult_has_rows_in_both_splits_and_no_skew(adult):
    dataset, frames = adult
    train, test = (frame.drop(columns="income").drop_duplicates() for frame in frames.values())
    statistics = files.read(dataset._stored)
    found = findings_of(statistics, statistics.total(), ["income"])
    texts = {finding.kind: finding.text for finding in found if finding.kind != "unknown"}
    assert texts == {"identical": f"share {len(train.merge(test))} rows, apart from any label"}


@pytest.mark.slow
def test_taxi_matches_pandas_in_many_units_whatever_the_workers(data, tmp_path, monkeypatch):
    monkeypatch.setattr("shardmill.building.inputs.request.PIECE_BYTES", 100_000)
    monkeypatch.setattr("shardmill.building.tasks.work._GROUP_PARTS", 7)
    for name, value in {"AT_ONCE": 3, "_MOST_FEATURES": 5}.items():
        monkeypatch.setattr(f"shardmill.building.tasks.measure.{name}", value)
    path = data / "chicago_taxi/data.csv"
    one, three = (shardmill.build(path, tmp_path / str(n), workers=n) for n in (1, 3))
    assert_matches(features_of(one), pd.read_csv(path))
    assert list(features_of(one)) == one._stored.manifest.schema.names
    for name in ("all.arrow", "written/train.pb"):
        contents = {Path(d.directory, "statistics", name).read_bytes() for d in (one, three)}
        assert len(contents) == 1


@pytest.mark.slow
def test_tensorflow_data_validation_opens_the_files(adult):
    if not (python := os.environ.get("SHARDMILL_TFDV_PYTHON")):
        reason = "SHARDMILL_TFDV_PYTHON names no Python with tensorflow-data-validation"
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)
    dataset, frames = adult
    paths = [f"{dataset.directory}/statistics/raw/{split}.pb" for split in ("train", "test")]
    script = Path(__file__).with_name("data_validation_side.py")
    done = subprocess.run([python, "-I", script, *paths], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout.splitlines()[-1])
    assert found["features"] == sorted(frames["train"].columns)
    assert found["sexes"] == ["Female", "Male"]
    assert found["mean_age"] == pytest.approx(frames["train"].age.mean())
    assert found["anomalies"] == ["income"]  # The test file spells its labels with a dot.
    assert 0 < found["drift"] < 0.05


def test_rejected_rows_and_dropped_columns_are_not_measured(tmp_path):
    dataset = build_file(
        tmp_path,
        "x,name,kept\n1,ann,5\n-7,bob,6\n3,cy,7\n",
        transforms={"y": {"from": "x", "steps": ["log1p"]}},
        drop=["name", "x"],
        rejects={"max_rows": 1},
    )
    assert_matches(features_of(dataset, raw=True), pd.DataFrame({"x": [1, 3], "kept": [5, 7]}))
    assert list(features_of(dataset)) == ["kept", "y"]
    assert list(files.read(dataset._stored).splits["train"].sources) == ["x"]


def test_tokens_unseen_by_an_earlier_vocabulary_are_counted(tmp_path):
    step = {"vocabulary": {"reserved": ["?"], "oov_token": "?"}}
    spec = {"transforms": {"text": ["tokenize", step, {"truncate": 9}]}}
    first = build_data(tmp_path, {"text": ["a b", "b"]}, **spec)
    later = build_data(tmp_path, {"text": ["a c b", "d"]}, fitted_from=first.directory)
    rates = [custom(features_of(d)["text"])["out_of_vocabulary_rate"] for d in (first, later)]
    assert rates == [0, 0.5]
    assert features_of(later)["text"].num_stats.common_stats.max_num_values == 3


def test_save_keeps_the_statistics_of_other_splits_and_replaces_its_own(tmp_path):
    shardmill.save_splits({"train": {"x": [1, 2]}, "test": {"x": [10]}}, tmp_path)
    dataset = shardmill.save({"x": [20, 40]}, tmp_path, split="test")
    assert [features_of(dataset, s)["x"].num_stats.mean for s in ("train", "test")] == [1.5, 30]


def test_write_dataset_takes_statistics(tmp_path):
    with beam.Pipeline("FnApiRunner") as pipeline:
        _ = pipeline | beam.Create([{"x": 1}, {"x": 5}]) | WriteDataset(tmp_path)
    assert_matches(features_of(shardmill.open(tmp_path)), pd.DataFrame({"x": [1, 5]}))


def test_a_dataset_without_statistics_opens_and_says_so(tmp_path):
    write_dataset(tmp_path, RowSchema((Feature("x", INT64),)), {"train": pa.table({"x": [1]})})
    dataset = shardmill.save({"x": [2]}, tmp_path, split="test")
    assert features_of(dataset, "test")["x"].num_stats.mean == 2
    assert "int64" in dataset._repr_html_()
    for ask in (dataset.statistics, lambda: files.read(dataset._stored)):
        with pytest.raises(shardmill.ShardmillError, match='no statistics for "train"'):
            ask()


def test_damaged_statistics_and_unknown_splits_are_errors(tmp_path):
    dataset = shardmill.save({"x": [1]}, tmp_path)
    with pytest.raises(shardmill.ShardmillError, match='Did you mean "train"'):
        dataset.statistics("train[:1]")
    Path(dataset.directory, "statistics/written/train.pb").write_bytes(b"")
    with pytest.raises(DamagedError, match="train.pb doesn't match its hash"):
        dataset.statistics()
