import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import shardmill
from shardmill.schemas.errors import UsageError
from tests.building import build_data, build_file, column, rows_of
from tests.events.logs import duck, events, saved
from tests.over_time.days import run

CLICKS = pd.DataFrame({"id": range(4000), "clicked": np.arange(4000) % 10 == 0, "x": 1})
SPLITS = {"ratios": {"train": 0.5, "test": 0.5}, "key": "id"}
SAMPLE = {"fraction": 0.25, "where": "not clicked", "key": "id", "weight": "w"}


@pytest.fixture(scope="module")
def sampled(tmp_path_factory):
    return build_data(
        tmp_path_factory.mktemp("s"), CLICKS, splits=SPLITS, sample=SAMPLE, label="clicked"
    )


def test_a_sample_thins_only_the_rows_that_it_names_and_weighs_them(tmp_path, sampled):
    whole = build_data(tmp_path, CLICKS, splits=SPLITS)
    before, train = whole.to_pandas("train"), sampled.to_pandas("train")
    assert column(sampled, "id", "test") == column(whole, "id", "test")
    assert set(column(sampled, "w", "test")) == {1}
    assert set(train.id[train.clicked]) == set(before.id[before.clicked])
    assert (train.w == np.where(train.clicked, 1, 4)).all()
    assert train.w.sum() == pytest.approx(len(before), rel=0.1)


@pytest.mark.slow
def test_a_row_stays_in_larger_samples_of_more_rows_and_a_dropped_column_tells_rows_apart(tmp_path):
    small = build_data(tmp_path, CLICKS[:2000], sample=0.1)
    large = build_data(tmp_path, CLICKS[::-1], sample=0.2)
    assert set(column(small, "id")) < set(column(large, "id"))
    assert build_data(tmp_path, CLICKS, sample=0.2, drop="id").splits == large.splits
    assert sorted(column(small, "id"))[:5] == [10, 26, 32, 34, 43]  # This never changes.


@pytest.mark.slow
def test_a_sample_without_a_condition_thins_every_split(tmp_path):
    assert max(build_data(tmp_path, CLICKS, splits=SPLITS, sample=0.1).splits.values()) < 300


@pytest.mark.slow
def test_a_condition_with_no_train_to_thin_must_name_its_splits(tmp_path):
    splits = {"ratios": {"fit": 0.5, "test": 0.5}}
    with pytest.raises(UsageError, match="no `train` to sample"):
        build_data(tmp_path, CLICKS, splits=splits, sample=SAMPLE)
    built = build_data(tmp_path, CLICKS, splits=splits, sample=SAMPLE | {"splits": "fit"})
    assert (set(column(built, "w", "fit")), set(column(built, "w", "test"))) == ({1, 4}, {1})


@pytest.mark.slow
@pytest.mark.parametrize("is_recorded", [True, False])
def test_appends_thin_the_splits_that_the_dataset_thinned(tmp_path, monkeypatch, is_recorded):
    spec = {"splits": SPLITS, "sample": SAMPLE}
    with monkeypatch.context() as patch:
        if not is_recorded:  # Earlier releases thinned every split, and recorded nothing.
            for module in ("publish.origin", "tasks.operate"):
                patch.setattr(f"shardmill.building.{module}.sampled_splits", lambda _: None)
        shardmill.build(spec, tmp_path, data=CLICKS[:1000])
    for start in (1000, 2000):
        built = shardmill.build(spec, tmp_path, data=CLICKS[start : start + 1000], append=True)
    test = built.to_pandas("test")
    assert set(test.w[~test.clicked]) == {1 if is_recorded else 4}


@pytest.mark.parametrize(
    "options", [{}, {"batch_size": 64}, {"batch_size": 4096, "remainder": "pad"}]
)
def test_readers_give_the_weight_as_a_third_member(sampled, options):
    wanted = sampled.to_pandas("train").w.tolist()
    loaded = sampled.load(label=True, weight="w", **options)
    for elements in (loaded, sampled.batches(label=True, weight="w", **options)):
        features, _, weights = zip(*elements, strict=True)
        found = np.hstack(weights)
        assert features[0].keys() == {"id", "x"}
        assert found.dtype == loaded.element_spec[2].dtype.as_numpy_dtype == np.float32
        assert found.tolist() == wanted + [0] * (len(found) - len(wanted))


def test_a_weight_needs_a_label_and_a_sample_needs_its_split(tmp_path, sampled):
    with pytest.raises(UsageError, match="Give a label too"):
        sampled.batches(weight="w")
    with pytest.raises(UsageError, match='no split "trian". Did you mean "train"'):
        build_data(tmp_path, CLICKS, sample={"fraction": 0.5, "splits": "trian"})


@pytest.mark.parametrize("most", [None, 4])
def test_groups_agree_with_duckdb(tmp_path, any_memory, most):
    table = events(5).select(["id", "user", "price", "item"])
    built = build_data(tmp_path, table, group={"by": "user", "order": "price", "max": most})
    lists = ", ".join(
        f"list({n} order by price nulls last, id)[:{most or ''}] as {n}"
        for n in ("id", "price", "item")
    )
    wanted = duck(f"select t.user, {lists} from t group by t.user", t=table)
    assert {r["user"]: r for r in rows_of(built)} == {r["user"]: r for r in wanted}
    assert built.splits == {"train": len(wanted)}


def test_ratios_divide_whole_groups_and_tensors_and_objects_become_lists(tmp_path):
    table = pa.table(
        {
            "q": np.arange(200) % 50,
            "vector": pa.array([[n, -n] for n in range(200)], pa.list_(pa.float32(), 2)),
            "meta": [{"tag": "a"}, None] * 100,
        }
    )
    built = build_data(tmp_path, table, group="q", splits={"ratios": {"train": 0.5, "test": 0.5}})
    rows = {row["q"]: row for split in built.splits for row in rows_of(built, split)}
    assert sum(built.splits.values()) == 50
    assert rows[1] == {
        "q": 1,
        "vector": [[n, -n] for n in (1, 51, 101, 151)],
        "meta": {"tag": [None] * 4},
    }
    assert next(iter(built.load(batch_size=2, features="vector")))["vector"].shape.as_list() == [
        2,
        None,
        2,
    ]


def test_a_group_lies_in_one_partition(tmp_path):
    built = build_file(tmp_path, "q,day,x\n1,1,1\n1,2,2\n1,1,3\n", group="q", partition="day")
    assert built.partitions == {"1": {"train": 1}, "2": {"train": 1}}
    assert column(built, "x") == [[1, 3], [2]]


def test_the_ledger_names_each_stage_that_left_rows_out(tmp_path):
    spec = {
        "source": saved(pa.table({"id": [0, *range(400)], "q": [0, *(np.arange(400) % 3)]}), tmp_path / "a.parquet"),
        "filter": "id < 300", "deduplicate": True, "sample": 0.5, "group": "q",
    }  # fmt: skip
    (tmp_path / "spec.yaml").write_text(json.dumps(spec))
    shown = run("build", tmp_path / "spec.yaml", "--output", tmp_path / "out")
    kept = sum(map(len, column(shardmill.open(tmp_path / "out"), "id")))
    stages = {"deduplicate": 1, "filter": 100, "group": kept - 3, "sample": 300 - kept}
    assert json.loads(run("inspect", tmp_path / "out", "--json"))["filtered_by"] == stages
    assert f"398 filtered\nFiltered: 1 by deduplicate, 100 by filter, {kept - 3} by group," in shown
