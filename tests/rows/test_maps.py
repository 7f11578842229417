"""The spec's `map`: what a function gets, what it may return, and how it may fail."""

import datetime
import decimal
import json
import os
import warnings

import ml_dtypes
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pytest
import scipy.sparse
from PIL import Image

import shardmill
from shardmill import ShardmillError, ShardmillWarning
from shardmill.building.tasks import encode as write_tasks
from tests.building import build_file, column, manifest_of, new_output, rows_of, types_of

TABLE = "id,n,word\n" + "".join(f"{n},{n % 5 or ''},w{n % 7}\n" for n in range(40))
HALVES = {"ratios": {"train": 0.5, "test": 0.5}}


def mapped(folder, function, text=TABLE, batch_size=8, inputs=None, **spec):
    entry = {"function": function, "batch_size": batch_size, "features": inputs}
    return build_file(folder, text, workers=1, map=entry, **spec)


def rejects_of(dataset):
    with open(f"{dataset.directory}/rejects.jsonl") as file:
        return [json.loads(line) for line in file]


def ids(table):
    return table["id"].to_pylist()


@pytest.mark.parametrize("pack", [dict, pa.table, pa.record_batch, lambda c: pd.DataFrame(c)[::-1]])
def test_columns_are_added_or_replace_their_namesakes(tmp_path, small_pieces, pack):
    built = mapped(tmp_path, lambda t: pack({"twice": [2 * n for n in ids(t)], "word": ids(t)}))
    assert rows_of(built) == [
        {"id": n, "n": n % 5 or None, "word": n, "twice": 2 * n} for n in range(40)
    ]
    assert types_of(built) == {"id": "int64", "n": "int64?", "word": "int64", "twice": "int64"}


def test_new_columns_are_typed_from_all_batches_or_as_declared(tmp_path):
    def many(table):
        own = ids(table)
        return {
            "vector": np.ones((len(own), 2, 3), np.float16),
            "tokens": [list(range(n // 16)) for n in own],
            "arrays": [np.zeros(1 + n // 8, np.int32) for n in own],
            "late": [None if n < 20 else "x" for n in own],
            "place": [{"city": "Oslo", "day": datetime.date(2020, 1, 1 + n % 9)} for n in own],
            "price": [decimal.Decimal(n) / 4 for n in own],
            "ratio": [n / 2 if n > 30 else n for n in own],
            "grid": [[n, 1, 2, 3] for n in own],
        }

    declared = {"ratio": "float32", "grid": {"dtype": "uint8", "shape": [2, 2]}}
    built = mapped(tmp_path, many, features=declared, drop=["id", "n", "word"])
    assert types_of(built) == {
        "vector": "float16 [2, 3]", "tokens": "int64 [?]", "arrays": "int32 [?]", "late": "string?",
        "place/city": "string", "place/day": "date", "price": "decimal(3, 2)", "ratio": "float32",
        "grid": "uint8 [2, 2]",
    }  # fmt: skip
    last = rows_of(built)[-1]
    assert last["place"] == {"city": "Oslo", "day": datetime.date(2020, 1, 4)}
    assert (last["tokens"], last["ratio"], last["grid"]) == ([0, 1], 19.5, [[39, 1], [2, 3]])


@pytest.mark.parametrize(
    "through", [lambda t: t, lambda t: t.select(t.column_names[::-1]), lambda t: t.to_pandas()]
)
@pytest.mark.slow
def test_columns_that_come_back_untouched_keep_their_exact_types(tmp_path, through):
    data = {
        "count": pa.array([2**60 + 1, None, 3, 4]),
        "share": pa.array([0.5, None, float("inf"), 1], pa.float32()),
        "half": np.arange(8).reshape(4, 2).astype(ml_dtypes.bfloat16),
        "grid": np.arange(16, dtype=np.int8).reshape(4, 2, 2),
        "day": np.arange(4).astype("datetime64[D]"),
        "few": scipy.sparse.eye_array(4, format="csr"),
        "pair": {"a": np.arange(4), "b": ["w", "x", "y", "z"]},
    }
    plain = shardmill.build({}, new_output(tmp_path), data=data)
    spec = {"map": {"function": through, "batch_size": 2}}
    built = shardmill.build(spec, new_output(tmp_path), data=data, workers=1)
    assert (types_of(built), rows_of(built)) == (types_of(plain), rows_of(plain))


def test_a_column_may_be_changed_in_only_some_batches(tmp_path):
    def clean(table):
        return {"word": pc.utf8_upper(table["word"]) if 20 in ids(table) else table["word"]}

    text = "id,word\n" + "".join(f"{n},w\n" for n in range(200))
    words = column(mapped(tmp_path, clean, text, batch_size=1), "word")
    assert words == ["W" if n == 20 else "w" for n in range(200)]


def test_the_function_sees_only_its_features_in_their_logical_types(tmp_path):
    def describe(table):
        return {"seen": [str(table.schema.types)] * len(table), "day": pc.year(table["day"])}

    text = "id,day,note\n1,2020-02-03,a\n"
    (row,) = rows_of(mapped(tmp_path, describe, text, inputs=["day"], drop="note"))
    assert row == {"id": 1, "day": 2020, "seen": "[DataType(date32[day])]"}


@pytest.mark.slow
def test_maps_run_in_order_after_the_join_and_before_the_other_operations(tmp_path, small_pieces):
    (tmp_path / "words.csv").write_text("word,size\n" + "".join(f"w{n},{n}\n" for n in range(6)))
    built = build_file(
        tmp_path,
        TABLE,
        workers=1,
        join={"path": str(tmp_path / "words.csv"), "key": "word", "how": "inner"},
        map=[
            lambda t: {"sum": pc.add(t["id"], t["size"])},
            {
                "function": lambda t: {"parts": [[s, s] for s in t["sum"].to_pylist()]},
                "features": "sum",
            },
        ],
        filter="sum < 30",
        deduplicate="sum",
        explode="parts",
        transforms={"scaled": {"from": "sum", "steps": {"rescale": 2}}},
    )
    joined = [n + n % 7 for n in range(40) if n % 7 < 6]
    sums = list(dict.fromkeys(total for total in joined if total < 30))
    assert column(built, "scaled") == [2 * total for total in sums for _ in range(2)]
    kept = len(sums)
    ledger = {"read": 40, "written": 2 * kept, "rejected": 0, "filtered": 40 - kept, "added": kept}
    assert ledger.items() <= manifest_of(built)["ledger"].items()


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda t: {"y": [1] * 7}, r'data.csv, line 2, the map got 8 rows, and returned 7 of "y"'),
        (lambda t: t.slice(1), "got 8 rows, and returned 7"),
        (lambda t: None, "returned None. Return a table"),
        (lambda t: t.to_pylist(), "returned a list. Return a table"),
        (lambda t: {}, "returned no column"),
        (lambda t: {"y": 1}, '"y" is a single value'),
        (lambda t: t.append_column("id", t["id"]), 'two columns named "id"'),
        (lambda t: {"y": [object()] * 8}, 'line 2, column "y": a value of type "object"'),
        (
            lambda t: {"y": [n if n < 16 else str(n) for n in ids(t)]},
            r'column "y" is int64 in the batch at \S*data.csv, line 2, but string in that at \S*, line 18',
        ),
        (lambda t: {"y": [n if n < 16 else n / 3 for n in ids(t)]}, '"y" is int64 .* but float64'),
        (lambda t: {"y": [n if n < 3 else [n] for n in ids(t)]}, '"y" is int64 .* but a list'),
        (
            lambda t: {"y" if ids(t)[0] else "z": ids(t)},
            r'the column "y" for the batch at \S*, line 10, but not for that at \S*, line 2\.',
        ),
        (type("Plain", (), {}), "the class Plain has no `__call__`"),
    ],
)
@pytest.mark.slow
def test_a_wrong_result_is_an_error_that_says_what_to_return(tmp_path, function, message):
    with pytest.raises(ShardmillError, match=message):
        mapped(tmp_path, function)
    assert not list(tmp_path.glob("out*"))


def test_a_declared_feature_that_nothing_makes_is_an_error(tmp_path):
    with pytest.raises(ShardmillError, match='"twise", and no map makes one. Did you mean "twice"'):
        mapped(tmp_path, lambda t: {"twice": t["id"]}, features={"twise": "int8"})


def inverse(table):
    return {"inverse": [1 / (n % 13) for n in ids(table)]}


@pytest.mark.slow
def test_a_row_that_makes_it_raise_is_rejected_with_both_lines(tmp_path, small_pieces):
    own_line = rf"test_maps.py, line {inverse.__code__.co_firstlineno + 1}: .*ZeroDivisionError"
    with pytest.raises(ShardmillError, match=rf"data.csv, line 2: \S*{own_line}(.|\n)*`rejects"):
        mapped(tmp_path, inverse)
    text = TABLE.replace("\n7,", "\n\n7,").replace("\n10,", "\nbad,")
    built = mapped(tmp_path, inverse, text, features={"id": "int64"}, rejects={"max_rows": 5})
    assert column(built, "id") == [n for n in range(40) if n % 13 and n != 10]
    assert column(built, "inverse") == [1 / (n % 13) for n in column(built, "id")]
    assert sorted(reject["line"] for reject in rejects_of(built)) == [2, 13, 16, 29, 42]
    with pytest.raises(ShardmillError, match="which allows 4 bad rows"):
        mapped(tmp_path, inverse, text, features={"id": "int64"}, rejects={"max_rows": 4})


def test_a_map_that_only_checks_rows_or_fails_for_all_leaves_an_exact_account(tmp_path):
    built = mapped(tmp_path, lambda t: inverse(t) and t, rejects={"max_fraction": 1})
    assert (built.splits, len(rejects_of(built))) == ({"train": 36}, 4)
    with pytest.raises(ShardmillError, match=r"no rows out of the 40 read \(40 rejected"):
        mapped(tmp_path, lambda t: 1 / 0, rejects={"max_fraction": 1})


def test_a_result_that_does_not_fit_its_declaration_is_a_rejected_row(tmp_path):
    spec = {"features": {"big": "int8"}, "rejects": {"max_rows": 8}}
    built = mapped(tmp_path, lambda t: {"big": pc.multiply(t["id"], 4)}, **spec)
    assert column(built, "big") == list(range(0, 128, 4))
    assert {(r["column"], r["line"] > 33) for r in rejects_of(built)} == {("big", True)}


def test_a_class_is_made_once_and_gets_batches_of_the_size_asked_for(tmp_path):
    class Counting:
        def __init__(self):
            with open(tmp_path / "made", "a") as file:
                print(os.getpid(), file=file)

        def __call__(self, table):
            return {"size": [len(table)] * len(table)}

    assert column(mapped(tmp_path, Counting, batch_size=16), "size") == [16] * 32 + [8] * 8
    assert (tmp_path / "made").read_text().split() == [str(os.getpid())]


@pytest.mark.slow
def test_a_file_feature_comes_loaded_only_if_it_is_named(tmp_path):
    for number in range(3):
        Image.new("L", (2 + number, 2)).save(tmp_path / f"{number}.png")
    text, features = "photo\n0.png\nlost.png\n2.png\n", {"photo": {"file": "image"}}
    spec = {"text": text, "features": features, "rejects": {"max_rows": 1}}

    built = mapped(tmp_path, lambda t: {"size": pc.binary_length(t[0])}, inputs="photo", **spec)
    assert column(built, "size") == [len(photo) for photo in column(built, "photo")]
    assert [(r["line"], r["reason"][:8]) for r in rejects_of(built)] == [(3, "lost.png")]

    def width(table):
        return {"photo": [png[19] for png in table["photo"].to_pylist()]}

    assert column(mapped(tmp_path, width, inputs="photo", **spec), "photo") == [2, 4]
    built = mapped(tmp_path, lambda t: {"photo": pc.replace_substring(t[0], "lost", "1")}, **spec)
    assert [png[19] for png in column(built, "photo")] == [2, 3, 4]


def test_results_far_larger_than_their_rows_make_small_units(tmp_path, small_pieces, monkeypatch):
    sizes, transformed = [], write_tasks.transformed
    monkeypatch.setattr(
        write_tasks,
        "transformed",
        lambda unit, b, *more: sizes.append(len(b.rows)) or transformed(unit, b, *more),
    )
    built = mapped(tmp_path, lambda t: {"wide": np.outer(ids(t), np.ones(40))}, batch_size=1)
    assert [row[-1] for row in column(built, "wide")] == list(range(40))
    assert max(sizes) == 2


@pytest.mark.slow
def test_rows_keep_their_splits_and_a_dropped_input_still_tells_them_apart(tmp_path):
    def halves(dataset):
        return [sorted(column(dataset, "id", split)) for split in ("train", "test")]

    plain = build_file(tmp_path, TABLE, splits=HALVES)
    assert halves(mapped(tmp_path, lambda t: {"y": t["id"]}, splits=HALVES)) == halves(plain)
    text = "word,label\n" + "".join(f"w{n},1\n" for n in range(40))
    built = mapped(tmp_path, lambda t: {"y": t[0]}, text, inputs="word", splits=HALVES, drop="word")
    assert min(built.splits.values()) > 10


def test_a_split_without_the_label_gets_no_result_for_it(tmp_path):
    (tmp_path / "train.csv").write_text("x,label\n1,a\n2,b\n")
    (tmp_path / "test.csv").write_text("x\n3\n")
    spec = {
        "source": {"path": {name: tmp_path / f"{name}.csv" for name in ("train", "test")}},
        "map": lambda t: {n: pc.utf8_upper(t[n]) if n == "label" else t[n] for n in t.column_names},
        "transforms": {"label": "vocabulary"},
        "label": "label",
    }
    built = shardmill.build(spec, tmp_path / "out", workers=1)
    assert (list(built.vocabulary("label")), rows_of(built, "test")) == (["A", "B"], [{"x": 3}])


HALF = """
def half(table):
    return {'half': [n / 2 if n % 2 else n // 2 for n in table['n'].to_pylist()]}
"""


@pytest.fixture
def append(tmp_path):
    """Adds a file to a dataset that was built with a map."""
    (tmp_path / "days").mkdir()
    (tmp_path / "features.py").write_text(HALF)

    def append(text, **spec):
        (tmp_path / "days" / f"{len(os.listdir(tmp_path / 'days'))}.csv").write_text(text)
        (tmp_path / "spec.yaml").write_text(
            json.dumps({"source": "days", "map": "features.py:half", **spec})
        )
        return shardmill.build(tmp_path / "spec.yaml", tmp_path / "out", append=True, workers=1)

    append("n\n1\n2\n")
    return append


def test_appended_rows_get_the_same_map_and_the_same_types(append):
    append("n\n4\n")
    built = append("n\n6\n", map={"function": "features.py:half", "batch_size": 5})
    assert (column(built, "half"), types_of(built)["half"]) == ([0.5, 1, 2, 3], "float64")


def test_an_append_refuses_another_map_or_a_new_column(append, tmp_path):
    with pytest.raises(ShardmillError, match="`map`: this differs from the spec of"):
        append("n\n4\n", map="features.py:other")
    (tmp_path / "features.py").write_text(HALF.replace("{'half'", "{'more': table['n'], 'half'"))
    with (
        pytest.raises(ShardmillError, match='new rows have "more"'),
        pytest.warns(ShardmillWarning),
    ):
        append("n\n5\n")


def test_changed_code_and_a_map_that_is_left_out_get_a_warning(append, tmp_path):
    (tmp_path / "features.py").write_text(HALF.replace("n / 2", "n / 4"))
    with pytest.warns(ShardmillWarning, match="old rows stay .*features.py has changed"):
        assert column(append("n\n3\n"), "half") == [0.5, 1, 0.75]
    with pytest.warns(ShardmillWarning, match="had a `map`, which isn't carried over"):
        build_file(tmp_path, "n,half\n8,4\n", fitted_from=str(tmp_path / "out"))


def test_a_function_may_fill_the_same_array_in_every_call(tmp_path):
    buffer = np.zeros(1, np.int64)
    text = "id\n" + "".join(f"{n}\n" for n in range(200))
    built = mapped(
        tmp_path, lambda t: {"y": np.multiply(ids(t), 2, out=buffer)}, text, batch_size=1
    )
    assert column(built, "y") == list(range(0, 400, 2))


@pytest.mark.parametrize(
    ("change", "dtype", "expected"),
    [
        (lambda df: {"n": df.sort_values("word").id}, "int64", lambda n: n),
        (lambda df: df.groupby("word").id.rolling(1).sum().to_frame("n"), "float64", lambda n: n),
        (lambda df: df.assign(n=df.n.fillna(0)), "int64", lambda n: n % 5),
        (lambda df: df.assign(n=df.n.astype(float)), "float64?", lambda n: n % 5 or None),
    ],
)
@pytest.mark.slow
def test_pandas_results_are_matched_by_index_and_gaps_do_not_change_a_type(
    tmp_path, change, dtype, expected
):
    built = mapped(tmp_path, lambda t: change(t.to_pandas()), batch_size=3)
    assert rows_of(built) == [{"id": n, "n": expected(n), "word": f"w{n % 7}"} for n in range(40)]
    assert types_of(built)["n"] == dtype


def test_a_column_that_is_named_as_a_member_joins_its_group(tmp_path):
    data = {"meta": {"a": [1]}, "x": [2]}
    built = shardmill.build({"map": lambda t: {"meta/b": t["x"]}}, tmp_path, data=data, workers=1)
    assert rows_of(built) == [{"meta": {"a": 1, "b": 2}, "x": 2}]


def test_rows_that_differ_only_in_a_dropped_column_share_a_split(tmp_path):
    built = mapped(tmp_path, lambda t: {"y": t["word"]}, splits=HALVES, drop=["id", "n", "word"])
    assert not set(column(built, "y")) & set(column(built, "y", "test"))


@pytest.mark.slow
def test_an_append_warns_of_another_function_of_the_same_name(tmp_path):
    options = {"data": {"n": [1]}, "append": True, "workers": 1}
    for _ in range(2):
        with warnings.catch_warnings(action="error", category=ShardmillWarning):
            shardmill.build({"map": lambda t: {"y": [2]}}, tmp_path, **options)
    with pytest.warns(ShardmillWarning, match="the map .*<lambda> has changed"):
        shardmill.build({"map": lambda t: {"y": [1000]}}, tmp_path, **options)
