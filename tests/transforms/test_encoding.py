"""`target_encode` and `count_encode`."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from sklearn.preprocessing import TargetEncoder

import shardmill
from shardmill.rows.folds import fold_hashes
from shardmill.schemas.errors import DataError, UsageError
from tests.building import build_data, build_file, column, schema_of

_random = np.random.default_rng(0)
FRAME = pd.DataFrame(
    {
        "id": range(300),
        "item": np.char.add("i", (_random.zipf(1.5, 300) % 40).astype(str)),
        "y": _random.normal(size=300),
    }
)
SPLITS = {"ratios": {"train": 0.7, "test": 0.3}, "key": "id"}
RATE = {"from": "item", "steps": [{"target_encode": {"target": "y", "smoothing": 3, "folds": 4}}]}


def rows_by_id(dataset):
    return (
        pd.concat({s: dataset.to_pandas(s) for s in dataset.splits})
        .reset_index(level=0, names="split")
        .set_index("id")
        .sort_index()
    )


def by_sklearn(fitted_on, rows):
    encoder = TargetEncoder(smooth=3, target_type="continuous").fit(
        fitted_on[["item"]], fitted_on.y
    )
    return pytest.approx(encoder.transform(rows[["item"]])[:, 0].tolist(), abs=1e-6)


@pytest.mark.slow
def test_training_rows_get_the_other_folds_and_the_rest_all_of_train(tmp_path, monkeypatch):
    monkeypatch.setattr("shardmill.building.inputs.request.PIECE_BYTES", 2000)
    scaled = {"from_transformed": "rate", "steps": "z_score"}
    built = build_data(tmp_path, FRAME, splits=SPLITS, transforms={"rate": RATE, "scaled": scaled})
    rows = rows_by_id(built)
    train, test = rows[rows.split == "train"], rows[rows.split == "test"]
    folds = fold_hashes(pa.table({"id": train.index}), schema_of(built), ["id"]) % 4
    assert folds[:6].tolist() == [3, 1, 1, 3, 3, 2]  # Stored graphs rely on these.
    for fold in range(4):
        assert train.rate[folds == fold].tolist() == by_sklearn(
            train[folds != fold], train[folds == fold]
        )
    assert test.rate.tolist() == by_sklearn(train, test)
    assert (train.scaled.mean(), train.scaled.std(ddof=0)) == pytest.approx((0, 1), abs=1e-5)
    served = built.transform({"item": [*test.item, "new"]})["rate"].numpy()
    assert served.tolist() == [*test.rate, pytest.approx(train.y.mean())]


@pytest.mark.slow
def test_no_bit_of_a_training_row_depends_on_its_own_target(tmp_path):
    changed = FRAME.assign(y=FRAME.y.where(FRAME.id != 17, 1e30))
    before, after = (
        column(build_data(tmp_path, f, transforms={"rate": RATE}), "rate") for f in (FRAME, changed)
    )
    assert before[17] == after[17]
    assert before != after


# Each item has a target of its own that nothing predicts, so any correlation is a leak.
NOISE = pd.DataFrame(
    {"item": range(400), "x": _random.random(400), "y": _random.integers(2, size=400)}
)


def leak(dataset, split="train"):
    rows = dataset.to_pandas(split)
    return abs(rows.rate.corr(rows.y))


@pytest.mark.parametrize(
    ("rows", "spec"),
    [
        (pd.concat([NOISE] * 4), {}),
        pytest.param(pd.concat([NOISE[["item", "y"]]] * 4), {}, marks=pytest.mark.slow),
        pytest.param(
            pd.concat([NOISE.assign(x=x, user=NOISE.item) for x in range(4)]),
            {"splits": {"ratios": {"train": 0.9, "test": 0.1}, "key": "user"}},
            marks=pytest.mark.slow,
        ),
    ],
)
def test_repeated_rows_and_rows_of_one_key_share_a_fold(tmp_path, rows, spec):
    rows = rows.reset_index(drop=True)
    assert leak(build_data(tmp_path, rows, transforms={"rate": RATE}, **spec)) < 0.15


@pytest.mark.slow
@pytest.mark.parametrize("most", [1000, 10], ids=["listed", "too many to list"])
def test_rows_that_were_fitted_on_get_their_fold_again_in_later_builds(tmp_path, monkeypatch, most):
    monkeypatch.setattr("shardmill.transforms.accumulators.DistinctHashes.MOST", most)
    spec = {"transforms": {"rate": RATE, "z": {"from_transformed": "rate", "steps": "z_score"}}}
    first = shardmill.build(spec, tmp_path / "first", data=NOISE)
    assert leak(first) < 0.15
    again = build_data(tmp_path, NOISE[::-1].reset_index(drop=True), fitted_from=first.directory)
    assert column(again, "z")[::-1] == column(first, "z")
    for _ in range(2):
        grown = shardmill.build(spec, tmp_path / "first", data=NOISE, append=True)
    assert column(grown, "z") == column(first, "z") * 3


@pytest.mark.slow
def test_a_fitted_row_is_known_in_any_split_and_a_new_one_is_as_it_is_served(tmp_path):
    first, new = build_data(tmp_path, NOISE, transforms={"rate": RATE}), NOISE.assign(x=2.0)
    halves = {"ratios": {"train": 0.5, "test": 0.5}}
    again = build_data(tmp_path, NOISE, fitted_from=first.directory, splits=halves)
    stored = dict(zip(column(first, "item"), column(first, "rate"), strict=True))
    assert column(again, "rate", "test") == [stored[item] for item in column(again, "item", "test")]
    later = build_data(tmp_path, new, fitted_from=first.directory)
    assert column(later, "rate") == first.transform(new)["rate"].numpy().tolist()


@pytest.mark.slow
def test_labelled_rows_that_lack_a_column_of_the_folds_hash_are_refused(tmp_path):
    rows = {"id": list(range(8)), "shop": [*"abababab"], "y": [0, 1, 1, 0] * 2}
    first = build_data(
        tmp_path, rows, transforms={"shop": {"target_encode": {"target": "y"}}}, label="y"
    )
    with pytest.raises(shardmill.ShardmillError, match='by "id", which this source lacks'):
        build_data(tmp_path, {"shop": rows["shop"], "y": rows["y"]}, fitted_from=first.directory)
    assert build_data(tmp_path, {"shop": rows["shop"]}, fitted_from=first.directory).splits == {
        "train": 8
    }


def test_rows_that_nothing_but_the_target_tells_apart_need_an_id(tmp_path):
    rows = NOISE.assign(item=NOISE.item % 5 + 5 * NOISE.y)
    rows.loc[0, "y"] = 2
    with pytest.raises(UsageError, match="tells them apart, such as an id"):
        build_data(tmp_path, rows[["item", "y"]], transforms={"rate": RATE})
    assert leak(build_data(tmp_path, rows, transforms={"rate": RATE})) > 0.9


def test_a_target_may_be_another_entry_or_dropped_and_may_be_missing(tmp_path):
    (tmp_path / "test.csv").write_text("item,count\na,1\n,1\nz,1\n")
    (tmp_path / "train.csv").write_text(
        "item,count,answer,stars\na,1,yes,5\na,1,no,\nb,1,yes,2\n,1,yes,2\n"
    )
    transforms = {
        "agreed": {
            "from": "item",
            "steps": {"target_encode": {"target": "answer", "smoothing": 0}},
        },
        "rated": {"from": "item", "steps": {"target_encode": {"target": "stars", "smoothing": 0}}},
        "answer": "vocabulary",
        "count": {"from": "item", "steps": "count_encode"},
    }
    source = {"path": {name: str(tmp_path / f"{name}.csv") for name in ("train", "test")}}
    spec = {"source": source, "transforms": transforms, "label": "answer", "drop": ["stars"]}
    built = shardmill.build(spec, tmp_path / "out")
    assert column(built, "agreed", "test") == [0.5, 0.75, 0.75]
    assert column(built, "rated", "test") == [5, 3, 3]
    assert column(built, "count", "test") == [2, 0, 0]


@pytest.mark.slow
def test_appends_use_all_of_the_first_train_whose_partitions_cannot_be_restated(tmp_path):
    spec, output = {"transforms": {"rate": RATE}, "partition": "day"}, tmp_path / "out"
    first, second = FRAME[:200].assign(day=1), FRAME[200:].assign(day=2)
    for frame in (first, second, second):
        built = shardmill.build(spec, output, data=frame, append=True, replace=True)
    assert column(built.where("day == 2"), "rate") == by_sklearn(first, second)
    with pytest.raises(DataError, match='fitted on the partition "1".*their own targets'):
        shardmill.build(spec, output, data=first, append=True, replace=True)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({"transforms": {"x": {"target_encode": "word"}}}, '"word" is string. Name an entry'),
        (
            {"transforms": {"x": {"target_encode": "y"}}, "explode": "word"},
            "own target in each other",
        ),
        ({"transforms": {"x": {"target_encode": "y"}}, "windows": 2}, "own target in each other"),
        ({"transforms": {"x": {"target_encode": "wrd"}}}, 'no column "wrd"'),
        ({"transforms": {"x": {"target_encode": "x"}}}, "`target` goes in a circle"),
        (
            {"transforms": {"x": {"target_encode": "word"}, "word": "vocabulary"}, "label": "word"},
            "is 3 classes",
        ),
        (
            {"transforms": {"x": {"target_encode": "y"}}, "preprocessing_fn": dict},
            "their own target",
        ),
    ],
)
def test_a_target_that_does_not_suit_is_refused(tmp_path, spec, message):
    with pytest.raises(UsageError, match=message):
        build_file(tmp_path, "x,y,word\n1,1,a\n2,0,b\n3,0,c\n", **spec)
