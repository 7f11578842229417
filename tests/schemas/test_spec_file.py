import pytest

from shardmill import ShardmillError
from tests.reading import context_of


def checked(folder, text):
    (folder / "a.csv").write_text("n,word\n1,a\n")
    (folder / "spec.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return context_of(folder / "spec.yaml", folder / "out")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("source: a.csv\n\nsplit: {}\n", 'line 3.*Did you mean "splits"'),
        ("source:\n  path: a.csv\n  delimeter: x\n", 'line 3.*Did you mean "delimiter"'),
        ("source: a.csv\nfeatures:\n  n:\n    dtype: itn64\n", 'line 4.*Did you mean "int64"'),
        ("source: a.csv\noutput:\n  shards: many\n", 'line 3, `output.shards`.*"many"'),
        ("source: a.csv\ntransforms:\n  n:\n    - zscore\n", 'line [34].*Did you mean "z_score"'),
        ("source: a.csv\nlabel: n\nlabel: word\n", 'line 3: "label" is also on line 2'),
        ("source: a.csv\nlabel: ${which}\n", "line 2.*--var which=VALUE"),
        ("source: a.csv\n\tlabel: n\n", "line 2, column 1: this is not valid YAML"),
        ("source: *.csv\n", "line 1, column .*not valid YAML"),
        ("source: !!python/object/apply:os.getcwd []\n", "line 1.*not valid YAML"),
        (b"source: \xff\n", "not valid YAML"),
        ("- a.csv\n", "a spec is a map"),
        ("", "a spec is a map"),
    ],
)
def test_a_mistake_names_the_file_and_the_line(tmp_path, text, message):
    with pytest.raises(ShardmillError, match=rf"spec\.yaml.*{message}"):
        checked(tmp_path, text)


def test_aliases_within_the_limit_work(tmp_path):
    text = "source: a.csv\nfeatures:\n  n: &text {dtype: string}\n  word: {<<: *text, optional: true}\n"
    assert checked(tmp_path, text).spec_file.spec.features["word"].dtype == "string"


def laughs(first, each):
    return f"a0: &a0 {first}\n" + "".join(
        f"a{n}: &a{n} " + each.format(", ".join([f"*a{n - 1}"] * 9)) + "\n" for n in range(1, 12)
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("#" * (5 << 20), "4 MiB at most"),
        (laughs("[x]", "[{}]"), "1,000,000 entries"),
        (laughs("{k: 1}", "{{<<: [{}]}}"), "1,000,000 entries"),
        ("source: &loop [*loop]\n", "64 levels"),
        ("source: " + "[" * 100 + "]" * 100, "64 levels"),
        ("source: " + "[" * 5000 + "]" * 5000, "64 levels"),
    ],
    ids=["size", "aliases", "merges", "loop", "deep", "very deep"],
)
@pytest.mark.slow
def test_a_spec_past_a_limit_is_refused(tmp_path, text, message):
    with pytest.raises(ShardmillError, match=message):
        checked(tmp_path, text)
