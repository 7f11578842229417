"""`fitted_from` must give what the earlier build would have given for the same rows."""

import gzip
import json
import shutil

import numpy as np
import pytest
import soundfile

import shardmill
from shardmill.records.shards.framing import read_records
from tests.building import build_file, column, manifest_of, new_output, rows_of, types_of

HEAD = "code;price;day;stamp;size;city;note;label\n"
OLD = (
    "007;1,5;25/12/2020;2020-01-01 10:00:00.250;?;Oslo;a;yes\n"
    "x1;1.234,125;01/02/2020;2020-01-02 10:00:00;3;Bern;b;no\n"
)
# Alone, these rows would be typed otherwise or be ambiguous, in each of the first five columns.
NEW = "7;1,234;03/04/2020;2020-01-03;?;Oslo;12;no\n12;2;05/06/2020;2020-01-04;4;Oslo;13;yes\n"
STEPS = {
    "price": ["z_score"],
    "size": [{"impute": "mean"}],
    "month": {"from": "day", "steps": [{"date_part": "month"}]},
    "city": ["vocabulary"],
    "label": ["vocabulary"],
}
FUNCTION = """
import tensorflow_transform as tft

def preprocessing_fn(inputs):
    return inputs | {"price": tft.scale_to_0_1(inputs["price"])}
"""


def records(dataset, split):
    return [r for path in dataset.files(split) for r in read_records(gzip.open(path), path)]


def earlier_and_later(folder, old, new, name="csv", later=None, source=None, **spec):
    """One build with the new rows as its split `new`, and one of those rows alone."""
    (folder / f"old.{name}").write_text(old)
    (folder / f"new.{name}").write_text(new)
    paths = {"train": str(folder / f"old.{name}"), "new": str(folder / f"new.{name}")}
    first = shardmill.build(
        {"source": {"path": paths, **(source or {})}, **spec}, new_output(folder)
    )
    again = {"source": paths["new"], "fitted_from": first.directory, **(later or {})}
    return first, shardmill.build(again, new_output(folder))


def assert_alike(first, later):
    assert types_of(later) == types_of(first)
    assert rows_of(later) == rows_of(first, "new")
    assert records(later, "train") == records(first, "new")


@pytest.mark.parametrize(
    "way", ["plain", "steps", pytest.param("function", marks=pytest.mark.slow)]
)
def test_new_rows_get_the_very_records_that_the_earlier_build_gives_them(tmp_path, way):
    (tmp_path / "f.py").write_text(FUNCTION)
    spec = {} if way == "plain" else {"transforms": STEPS}
    spec |= {"preprocessing_fn": str(tmp_path / "f.py")} if way == "function" else {}
    first, later = earlier_and_later(
        tmp_path, HEAD + OLD, HEAD + NEW, source={"missing": ["?"]}, label="label", **spec
    )
    assert_alike(first, later)
    assert manifest_of(later)["label"] == ["label"]
    assert column(later, "code") == ["7", "12"]
    assert str(column(later, "day")[0]) == "2020-04-03"
    if way == "plain":
        assert column(later, "price") == [np.float32(1.234), 2]
    else:
        shutil.rmtree(first.directory)
        assert later.vocabulary("city") == ["Bern", "Oslo"]
        raw = {"price": ["1,234"], "size": ["?"], "day": ["03/04/2020"], "city": ["Oslo"]}
        served = later.transform(raw)
        for name in raw.keys() - {"day"} | {"month"}:
            assert served[name].numpy().tolist() == column(later, name)[:1]


def test_spellings_are_handed_on_through_a_build_that_has_no_such_cells(tmp_path):
    first = build_file(tmp_path, "id;day;price\n1;25/12/2020;1,5\n2;;\n")
    second = build_file(tmp_path, "id;day;price\n3;;\n", fitted_from=first.directory)
    third = build_file(tmp_path, "id;day;price\n4;03/04/2020;1,250\n", fitted_from=second.directory)
    assert [str(value) for value in rows_of(third)[0].values()] == ["4", "2020-04-03", "1.25"]


def test_the_same_spec_reads_its_own_date_format_and_iso_dates_beside_it(tmp_path):
    source, head = {"date_format": "%d%m%y"}, "odd,iso,n\n"
    spec = {"source": source, "features": {"n": {"optional": True}}}
    first = build_file(tmp_path, head + "251220,2020-01-31,1.5\n", **spec)
    later = build_file(
        tmp_path, head + "030420,2021-02-01,2\n", fitted_from=first.directory, **spec
    )
    assert types_of(later) == types_of(first) == {"odd": "date", "iso": "date", "n": "float32?"}
    assert [str(value) for value in rows_of(later)[0].values()] == [
        "2020-04-03",
        "2021-02-01",
        "2.0",
    ]


def test_what_the_new_spec_says_of_spellings_comes_first(tmp_path):
    first = build_file(
        tmp_path, "day;price\n25/12/2020;1,5\n01/01/2020;?\n", source={"missing": "?"}
    )
    source = {"decimal": ".", "date_format": "%m/%d/%Y", "missing": "-"}
    content = "day;price\n03/04/2020;1.5\n03/05/2020;-\n"
    later = build_file(tmp_path, content, source=source, fitted_from=first.directory)
    assert [(str(r["day"]), r["price"]) for r in rows_of(later)] == [
        ("2020-03-04", 1.5),
        ("2020-03-05", None),
    ]


def test_dates_in_the_other_order_are_rejected_and_not_read_the_other_way(tmp_path):
    first = build_file(tmp_path, "id,day\n1,25/12/2020\n")
    with pytest.raises(shardmill.ShardmillError, match=r'line 3.*"12/25/2020" is not a date'):
        build_file(tmp_path, "id,day\n1,01/02/2020\n2,12/25/2020\n", fitted_from=first.directory)


@pytest.mark.slow
def test_nested_features_that_the_new_rows_do_not_show_keep_their_types(tmp_path):
    old = [
        {
            "id": 1,
            "spans": [{"at": 1, "tag": "a"}],
            "meta": {"score": 0.5},
            "rare": 1.5,
            "v": [1.5],
        },
        {"id": 2, "spans": [], "meta": None, "v": []},
    ]
    for new in ({"meta": {"score": 1}}, {"meta": None}):
        lines = [
            "\n".join(map(json.dumps, rows))
            for rows in (old, [{"id": 3, "spans": [], "v": [], **new}])
        ]
        with pytest.warns(shardmill.ShardmillWarning, match='lacks "rare"'):
            assert_alike(*earlier_and_later(tmp_path, *lines, "jsonl"))


def test_dropped_keys_and_side_tables_keep_their_types_too(tmp_path):
    side = tmp_path / "side.csv"
    side.write_text("user,zip\n007,01234\n7,99999\nx,55555\n")
    spec = {"join": {"path": str(side), "key": "user"}, "drop": ["user"], "filter": "user != 'x'"}
    first = build_file(tmp_path, "user,n\n007,1\nx,2\n", **spec)
    side.write_text("user,zip\n7,99999\n")
    later = build_file(tmp_path, "user,n\n7,3\n", fitted_from=first.directory, **spec)
    assert rows_of(later) == [{"n": 3, "zip": "99999"}]


@pytest.mark.slow
def test_windows_of_new_rows_are_scaled_as_before(tmp_path):
    spec = {"windows": {"length": 2, "time": "t", "targets": "x"}}
    first, later = earlier_and_later(
        tmp_path, "t,x\n1,0.5\n2,1\n3,4\n4,2\n", "t,x\n5,1\n6,2\n7,3\n",
        later=spec, transforms={"x": ["z_score"]}, **spec,
    )  # fmt: skip
    assert_alike(first, later)


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    steps = {"n": ["z_score"], "label": ["vocabulary"]}
    folder = tmp_path_factory.mktemp("fitted")
    return build_file(folder, "n,id,label\n1,1,a\n3,2,b\n", transforms=steps, label="label")


def test_new_data_needs_no_label_and_may_miss_what_only_passes_through(tmp_path, fitted):
    later = build_file(tmp_path, "n,id\n5,\n2,9\n", fitted_from=fitted.directory, label="label")
    assert rows_of(later) == [{"n": 3.0, "id": None}, {"n": 0.0, "id": 9}]


@pytest.mark.parametrize(
    "content, spec, message",
    [
        ("n,id,label\n1,1,c\n", {}, 'line 2, column "label": "c"'),
        ("n,id,label\n1.5,1,a\n", {}, 'line 2, column "n": "1.5" is not an int64'),
        ("n,id,label\n,1,a\n", {}, 'line 2, column "n": the value is missing'),
        ("id,label\n1,a\n", {}, 'need "n", which this source lacks'),
        (
            "n,id\n1,1\n",
            {"transforms": {"n": ["log1p"]}},
            "differs from the build in `fitted_from`",
        ),
    ],
)
def test_what_the_earlier_transforms_cannot_take_is_named(tmp_path, fitted, content, spec, message):
    with pytest.raises(shardmill.ShardmillError, match=message):
        build_file(tmp_path, content, fitted_from=fitted.directory, **spec)


@pytest.mark.slow
def test_images_are_decoded_and_labelled_as_before_and_a_broken_one_is_named(tmp_path, data):
    for name, classes in {"old": ["Kiwi", "Lime", "Mango"], "new": ["Mango"]}.items():
        for label in classes:
            shutil.copytree(data / "grocery_images" / label, tmp_path / name / label)
    steps = {"image": [{"decode_image": 8}], "label": ["vocabulary"]}
    paths = {"train": str(tmp_path / "old"), "new": str(tmp_path / "new")}
    spec = {"source": {"path": paths}, "transforms": steps, "label": "label"}
    first = shardmill.build(spec, tmp_path / "first")
    (tmp_path / "new" / "Mango").chmod(0o755)
    (tmp_path / "new" / "Mango" / "bad.jpg").write_bytes(b"\xff\xd8\xff junk")
    again = {"source": paths["new"], "fitted_from": first.directory, "rejects": {"max_rows": 1}}
    later = shardmill.build(again, tmp_path / "later")
    assert_alike(first, later)
    assert column(later, "label") == [2, 2, 2]
    with open(f"{later.directory}/rejects.jsonl") as file:
        assert json.load(file)["file"].endswith("Mango/bad.jpg")


def test_sounds_of_another_rate_than_before_are_not_taken_silently(tmp_path):
    for rate in (8000, 16000):
        soundfile.write(tmp_path / f"{rate}.wav", np.zeros(80), rate)
    first = shardmill.build(tmp_path / "8000.wav", tmp_path / "first")
    spec = {"source": {"path": str(tmp_path / "16000.wav")}, "fitted_from": first.directory}
    with pytest.raises(shardmill.ShardmillError, match="Set `sample_rate: 8000`"):
        shardmill.build(spec, tmp_path / "later")
    spec["source"]["sample_rate"] = 8000
    assert len(column(shardmill.build(spec, tmp_path / "later"), "audio")[0]) == 40
