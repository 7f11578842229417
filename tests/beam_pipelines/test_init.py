"""`shardmill init`, and the JSON Schema of the spec."""

import json
import re
import warnings
from pathlib import Path

import jsonschema
import pytest
import yaml

import shardmill
from shardmill.beam_pipelines.init import draft_spec
from shardmill.beam_pipelines.runners.progress import Reporter
from shardmill.building.inputs.request import read_spec
from shardmill.cli.spec_schema import spec_schema
from tests.building import manifest_of, types_of
from tests.forked import run
from tests.reading import Read

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def validator():
    jsonschema.Draft202012Validator.check_schema(spec_schema())
    return jsonschema.Draft202012Validator(spec_schema())


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def drafted(path, folder):
    with warnings.catch_warnings(action="ignore", category=shardmill.ShardmillWarning):
        text = draft_spec([str(path)], str(folder), None, Reporter())
        (folder / "spec.yaml").write_text(text, encoding="utf-8")
        return text, shardmill.build(folder / "spec.yaml", folder / "out")


@pytest.mark.parametrize(
    ("name", "rows", "suggested"),
    [
        ("penguins/penguins_raw.csv", 344, '"Body Mass (g)": [{impute: median}, z_score]'),
        slow("chicago_taxi/data.csv", 15_002, "#   - pickup_census_tract"),
        slow("adult/adult.data", 32_561, '# missing: ["?"]'),
        slow("imdb/imdb_small_with_labels.txt", 100, "text: [tokenize, {vocabulary"),
        slow("jsonl/fashion_brands_eval.jsonl", 500, "tokens/text: [vocabulary]"),
        slow("grocery_images", 49, "image: [{decode_image"),
        slow("spoken_digits", 18, "audio: [{log_mel: {sample_rate: 8000}}]"),
        slow("tfrecord/penguin", 334, "culmen_length_mm: [z_score]"),
    ],
)
@pytest.mark.slow
def test_a_drafted_spec_builds_unedited(data, tmp_path, validator, name, rows, suggested):
    text, dataset = drafted(data / name, tmp_path)
    assert suggested in text and sum(dataset.splits.values()) == rows
    validator.validate(yaml.safe_load(text))
    if (data / name).is_file():
        # Pinning changes no type.
        pinned = read_spec(tmp_path / "spec.yaml", None).data["features"]
        path = str(data / name)
        assert Read(tmp_path, path, features=pinned).types == Read(tmp_path, path).types


def test_awkward_names_bad_rows_and_local_spellings_build(tmp_path):
    names = ['a: "b" #c', "${x}", "null", "007", "two\nlines", "größe", "label"]
    header = ";".join('"' + name.replace('"', '""') + '"' for name in names)
    rows = [f"{n},5;{n % 28 + 1}.01.2020;x;{n % 3};\u2028#;{n % 2};c{n % 2}" for n in range(30)]
    (tmp_path / "${a}.csv").write_text("\n".join([header, *rows, "1;2;3;4;5;6;7;8"]), "utf-8")
    text, dataset = drafted(tmp_path / "${a}.csv", tmp_path)
    assert dataset.splits == {"train": 30} and manifest_of(dataset)["label"] == ["label"]
    assert set(names) <= set(types_of(dataset))
    # What is offered in comments works too.
    offered = r"(?m)^# (?=(splits|drop|expect):|  (?!shardmill)(- |ratios|rows|features|drift|  ))"
    (tmp_path / "spec.yaml").write_text(re.sub(offered, "", text), "utf-8")
    spec = read_spec(tmp_path / "spec.yaml", None).spec
    assert spec.splits and spec.expect.drift and spec.drop == ["null", "two\nlines"]


def test_codes_and_parts_of_dates_are_categories_and_large_vocabularies_are_cut(tmp_path):
    rows = [
        f"{2000 + n % 9},{n % 24},{n % 12},{n % 50},{n % 7},{n // 2},w{n // 2},{n % 9}\n"
        for n in range(50_000)
    ]
    header = "year,StartHour,trips_per_month,school_year,shop_id,user_id,word,half_year_sales\n"
    (tmp_path / "a.csv").write_text(header + "".join(rows))
    text = draft_spec([str(tmp_path / "a.csv")], str(tmp_path), None, Reporter())
    assert yaml.safe_load(text)["transforms"] == {
        **{name: ["vocabulary"] for name in ("year", "StartHour", "shop_id")},
        **{name: ["z_score"] for name in ("trips_per_month", "school_year", "half_year_sales")},
        **{name: [{"vocabulary": {"top_k": 20_000}}] for name in ("user_id", "word")},
    }


@pytest.mark.slow
def test_the_command_writes_paths_relative_to_the_spec_and_overwrites_nothing(tmp_path):
    (tmp_path / "a.csv").write_text("x\n1\n2\n")
    assert "path: a.csv\n" in run("init", "a.csv", cwd=tmp_path).out
    assert run("init", "a.csv", "--output", "specs/a.yaml", cwd=tmp_path).status == 0
    assert read_spec(tmp_path / "specs/a.yaml", None).data["source"] == {"path": "../a.csv"}
    again = run("init", "a.csv", "--output", "specs/a.yaml", cwd=tmp_path)
    assert again.status == 2 and "--force" in again.err
    assert run("init", "a.csv", "--output", "a.csv", "--force", cwd=tmp_path).status == 2
    assert run("init", "b.csv", "--output", "b.yaml", cwd=tmp_path).status != 0
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.csv", "specs"]


def test_the_published_schema_is_current():
    published = json.loads((ROOT / "docs/spec.schema.json").read_text())
    assert published == json.loads(run("schema").out), (
        "run: shardmill schema > docs/spec.schema.json"
    )


def test_the_schema_takes_every_spec_in_the_examples_and_the_docs(validator):
    texts = [path.read_text() for path in ROOT.glob("examples/*/*.yaml")]
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        texts += re.findall(r"(?s)```yaml\n(.*?)```", page.read_text())
    specs = [yaml.safe_load(text) for text in texts]
    specs = [spec for spec in specs if spec.keys() & validator.schema["properties"].keys()]
    assert len(specs) > 5
    for spec in specs:
        validator.validate(json.loads(json.dumps(spec, default=str)))


@pytest.mark.parametrize(
    "spec",
    [
        "source: [a.csv, b.csv]",
        "source: {path: {train: a.csv, test: {path: [b.csv], skip_rows: 1}}}",
        "features: {a: string, b: {shape: 3, missing: '?'}}",
        "deduplicate: true\nexplode: [a]\ndrop: 2020\ntransforms:",
        "transforms: {a: z_score, b: [{clip: [0, 1]}, {impute: 0}, {vocabulary: 9}], c: {from: a}}",
        "output: {shuffle: train, shards: '${n}'}\nexpect: {rows: 5, drift: true}",
    ],
)
def test_the_schema_takes_short_forms(validator, spec):
    validator.validate(yaml.safe_load(spec))
    read_spec(yaml.safe_load(spec), {"n": 1})


@pytest.mark.parametrize(
    "spec",
    [
        "sauce: a.csv",
        "source: {path: a.csv, delimeter: x}",
        "output: {shards: many}",
        "transforms: {a: [zscore]}",
        "transforms: {a: [{vocabulary: {top: 3}}]}",
        "transforms: {a: {form: b, steps: []}}",
        "expect: {features: {a: {max_missing: 2}}}",
    ],
)
def test_the_schema_refuses_mistakes(validator, spec):
    assert not validator.is_valid(yaml.safe_load(spec))
