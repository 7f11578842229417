"""Every way to serve cleans a request as the source was, and takes no padding for values."""

import io
from pathlib import Path

import apache_beam as beam
import pandas as pd
import pytest
import tensorflow as tf
from apache_beam.testing.util import assert_that, equal_to

import shardmill
from shardmill.beam_pipelines import ApplyTransforms
from tests.building import build_data, build_file, column, plain, rows_of
from tests.pipelines import pipeline

PEOPLE = 'id,age,job,note\n1, 30, clerk," x"\n2, ?, clerk,x\n3, 50, ?,""\n4,, ,x\n5, 60, nurse ,\n'
TEXT = [{"impute": "none"}, "vocabulary"]


def exported(dataset, folder):
    dataset.export(None, folder / "served")
    return tf.saved_model.load(str(folder / "served"))


def call(served, signature="serving_default", **inputs):
    function = served.signatures[signature]
    specs = function.structured_input_signature[1]
    results = function(**{k: tf.constant(v, specs[k].dtype) for k, v in inputs.items()})
    return {name: plain(value.numpy()) for name, value in results.items()}


@pytest.fixture(scope="module")
def people(tmp_path_factory):
    transforms = {"age": {"impute": 0}, "job": TEXT, "note": TEXT}
    folder = tmp_path_factory.mktemp("people")
    return build_file(folder, PEOPLE, source={"missing": ["?"]}, transforms=transforms)


@pytest.fixture(scope="module")
def cells():
    """The file's cells as they are written. Only `note` has empty text besides a blank cell."""
    frame = pd.read_csv(io.StringIO(PEOPLE), dtype=str, keep_default_na=False)
    return frame.assign(note=[*frame.note[:4], None])


def test_cells_as_the_file_has_them_give_the_stored_rows(people, cells):
    assert len(set(column(people, "note"))) == 4  # Spaces and empty text in quotes are values.
    batch, transformer = people.transform(cells), people.transformer()
    for name in ("age", "job", "note"):
        assert batch[name].numpy().tolist() == column(people, name)
    requests = cells.astype(object).where(cells.notna(), None).to_dict("records")
    assert [plain(transformer(row)) for row in requests * 2] == rows_of(people) * 2


@pytest.mark.slow
def test_a_pipeline_and_an_exported_model_clean_requests_too(people, cells, tmp_path):
    with pipeline() as running:
        rows = running | beam.Create([cells]) | ApplyTransforms(people.directory)
        assert_that(rows | beam.FlatMap(lambda f: f.job.tolist()), equal_to(column(people, "job")))
    served = exported(people, tmp_path)
    found = call(
        served, id=[0] * 4, age=[0] * 4, job=list(cells.job[:4]), note=list(cells.note[:4])
    )
    assert (found["job"], found["note"]) == (column(people, "job")[:4], column(people, "note")[:4])
    example = tf.train.Example()
    example.features.feature["id"].int64_list.value.append(1)
    example.features.feature["job"].bytes_list.value.append(b" nurse ")
    found = call(served, "serving_examples", examples=[example.SerializeToString()])
    assert found["job"] == column(people, "job")[4:]


@pytest.mark.slow
def test_side_tables_and_datasets_without_transforms_have_rules_that_appends_keep(tmp_path):
    (tmp_path / "side.csv").write_text("id,city,size\n1, Oslo,-1\n2, Bern,5\n")
    (tmp_path / "1.csv").write_text("id,job,note\n1, clerk, x\n")
    join = {"path": str(tmp_path / "side.csv"), "key": "id", "missing": [-1]}
    spec = {"source": str(tmp_path / "[0-9].csv"), "join": join}
    request = {"id": 1, "job": " clerk", "note": " x", "city": " Oslo", "size": -1}
    cleaned = {"id": 1, "job": "clerk", "note": "x", "city": "Oslo", "size": None}
    assert shardmill.build(spec, tmp_path / "out").transformer()(request) == cleaned
    (tmp_path / "2.csv").write_text('id,job,note\n2, nurse," x"\n')
    grown = shardmill.build(spec, tmp_path / "out", append=True)
    assert grown.transformer()(request) == cleaned


@pytest.mark.slow
def test_an_append_does_not_change_how_a_request_is_cleaned(tmp_path):
    first = build_file(tmp_path, "n,city\n1, Oslo\n2, Bern\n", transforms={"city": "vocabulary"})
    out, data = Path(first.directory).parent, {"n": [3], "city": [" Oslo"]}
    with pytest.warns(shardmill.ShardmillWarning, match="out of its vocabulary"):
        later = shardmill.build({}, out, data=data, append=True)
    assert (
        later.transformer(features=["city"])({"city": " Oslo"})["city"] == column(first, "city")[0]
    )


def test_spaces_that_a_source_keeps_stay_in_a_request(tmp_path):
    kept = build_file(tmp_path, "id,job\n1,clerk\n", source={"strip_spaces": False})
    typed = build_data(tmp_path, {"id": [1], "job": ["clerk"]})
    for dataset in (kept, typed):
        assert dataset.transformer()({"id": 1, "job": " clerk"})["job"] == " clerk"


@pytest.mark.slow
def test_a_fill_or_nan_at_a_lists_end_may_be_padding_too(tmp_path):
    data = {"ids": [[1, 2], [1]], "x": [[1.0, 2.0], [1.0]]}
    served = exported(build_data(tmp_path, data, features={"ids": {"fill": -1}}), tmp_path)
    good = {"ids": [[1, 2]] * 2, "x": [[1.0, 2.0]] * 2}
    assert call(served, **good) == good
    for padded in ({"ids": [[1, 2], [1, -1]]}, {"x": [[1.0, 2.0], [1.0, float("nan")]]}):
        with pytest.raises(tf.errors.OpError, match="could be padding"):
            call(served, **good | padded)


@pytest.mark.slow
def test_padding_is_left_out_or_the_request_is_refused(tmp_path):
    data = {
        "tags": [["a", "", "b"], ["a"]],
        "parts": [["a", ""], ["a"]],
        "ids": [[1, 2], [1]],
        "pair": [[1, 0], [2, 2]],
        "lines": [[["a", "b"], ["c"]], [["a"]]],
    }
    counted = ["vocabulary", {"multi_hot": {"counts": True}}]
    dataset = build_data(tmp_path, data, transforms={"tags": counted})
    served = exported(dataset, tmp_path)
    good = data | {"tags": [["a", "", "b"], ["a", "", ""]], "lines": [[["a"]]] * 2}
    good |= {"parts": [["a"]] * 2, "ids": [[1]] * 2}
    found = call(served, **good)
    assert (found["tags"], found["pair"]) == (column(dataset, "tags"), data["pair"])
    for padded in ({"ids": [[1, 2], [1, 0]]}, {"parts": [["a", "b"], ["a", ""]]}):
        with pytest.raises(tf.errors.OpError, match=r"could be padding.*serving_masked.*\[1\]"):
            call(served, **good | padded)
    with pytest.raises(tf.errors.OpError, match="are padded. Use serving_examples"):
        call(served, **good | {"lines": [[["a", "b"]], [["a", ""]]]})
    lengths = {"tags": [3, 1], "parts": [1, 1], "ids": [2, 1], "pair": [2, 2], "lines": [1, 1]}
    told = {f"{name}_lengths": own for name, own in lengths.items()} | {"ids": [[1, 2], [1, 7]]}
    assert call(served, "serving_masked", **good | told)["ids"] == [[1, 2], [1, 0]]
    one = {name: rows[:1] for name, rows in good.items()}
    assert call(served, **one | {"ids": [[1, 0]]})["ids"] == [[1, 0]]
