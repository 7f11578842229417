"""The command line, as a person or a scheduler meets it."""

import json
import os
import re
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pytest

import shardmill
from shardmill.records.versions import gc as collecting
from tests.building import command
from tests.forked import Started, run

SOURCE = "n;price;city\n1;2,5;Köln\n2;;Bonn\nthree;1,25;Ulm\n"
SPEC = "source: a.csv\nfeatures: {n: int64}\nrejects: {max_rows: 1}\nlabel: city\n"
HEAVY = {"apache_beam", "tensorflow", "tensorflow_transform", "tfx_bsl"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cli")
    (folder / "a.csv").write_text(SOURCE)
    (folder / "spec.yaml").write_text(SPEC)
    (folder / "strict.yaml").write_text(SPEC.replace("max_rows: 1", "max_rows: 0"))
    (folder / "wrong.yaml").write_text(SPEC + "lable: n\n")
    return folder


@pytest.fixture(scope="module")
def built(folder):
    return run("build", "spec.yaml", "--output", "out", cwd=folder)


def imported(*args, **options):
    """The top-level packages that a run of Python imports."""
    arguments = [sys.executable, "-X", "importtime", *map(str, args)]
    ended = subprocess.run(arguments, capture_output=True, text=True, **options)
    assert ended.returncode == 0, ended.stderr[-2000:]
    return set(re.findall(r"^import time:.*\| +(\w+)", ended.stderr, re.MULTILINE))


def test_results_go_to_standard_output_and_plain_progress_to_standard_error(built):
    assert built.status == 0
    assert "3 rows read = 2 written + 1 rejected + 0 filtered" in built.out
    assert re.search(r"rejected rows are in out/\S+/rejects.jsonl", built.out)
    assert "Note: a.csv: separated by semicolons" in built.err
    assert re.search(r"^Reading: 3 rows in", built.err, re.MULTILINE)
    assert not re.search("[\r\x1b]", built.out + built.err)


def test_json_is_all_that_is_printed_with_json_and_quiet(folder, tmp_path):
    for built in (True, False):
        ended = run("build", "spec.yaml", "-o", tmp_path, "--json", "--quiet", cwd=folder)
        facts = json.loads(ended.out)
        assert (ended.err, facts["built"], facts["rows"]["rejected"]) == ("", built, 1)
    forced = run("build", "spec.yaml", "-o", tmp_path, "--json", "--force", cwd=folder)
    assert json.loads(forced.out)["build"] != facts["build"]


def test_a_terminal_gets_a_live_line_and_its_cursor_back(folder, tmp_path):
    ours, theirs = os.openpty()
    shown = []

    def watch():
        while not shown or b"THE END" not in b"".join(shown):
            shown.append(os.read(ours, 1 << 16))

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    ended = Started(
        "build", "spec.yaml", "-o", tmp_path, cwd=folder, terminal=os.ttyname(theirs)
    ).wait()
    os.write(theirs, b"THE END")
    watcher.join()
    os.close(ours)
    os.close(theirs)
    text = b"".join(shown).decode()
    assert ended.status == 0
    assert text.rindex("\x1b[?25h") > text.rindex("\x1b[?25l")
    assert re.search(r"Writing: 2 (of 3 )?rows in", text)
    assert "\x1b" not in ended.out


@pytest.mark.parametrize(
    ("args", "status", "message"),
    [
        ("build strict.yaml -o new", 1, 'a.csv, line 4, column "n": "three" is not an int64'),
        ("build wrong.yaml -o new", 2, 'wrong.yaml, line 5.*Did you mean "label"'),
        ("build none.yaml -o new", 2, "none.yaml can't be read"),
        ("build a.csv", 2, "--output"),
        ("build a.csv -o a.csv", 2, "is a file"),
        ("build a.csv -o a.csv/new", 1, "a.csv.*Nothing was published"),
        ("build a.csv -o new --forse", 2, 'Did you mean "--force"'),
        ("build a.csv -o new --workers 0", 2, "--workers"),
        ("build a.csv -o new --var x", 2, "NAME=VALUE"),
        ("biuld", 2, "No such command"),
        ("inspect new", 1, "there is no such folder"),
        ("verify .", 1, "has no manifest.json"),
        ("head out --split tarin", 2, 'Did you mean "train"'),
        ("gc out --older-than soon", 2, "not an age"),
        ("gc new", 1, "not a dataset's folder"),
    ],
)
def test_a_mistake_gets_its_exit_status_and_a_short_message(folder, built, args, status, message):
    ended = run(*args.split(), cwd=folder)
    assert (ended.status, ended.out) == (status, "")
    assert re.search(message, ended.err), ended.err
    assert "Traceback" not in ended.err
    assert not (folder / "new").exists()


def test_inspect_shows_splits_features_and_origin(folder, built):
    text = run("inspect", folder / "out").out
    for line in (r"train +2 +1 ", r"price +float32 +1", r"city +string +label", "Source: a.csv"):
        assert re.search(f"^{line}", text, re.MULTILINE), text
    facts = json.loads(run("inspect", folder / "out", "--json").out)
    assert facts["splits"]["train"]["rows"] == 2
    assert facts["features"]["price"]["optional"]


def test_inspect_counts_the_source_files_that_it_does_not_name(tmp_path):
    for number in range(5):
        (tmp_path / f"{number}.txt").write_text("a document")
    shardmill.build({"source": {"path": str(tmp_path), "format": "documents"}}, tmp_path / "out")
    assert re.search(r"(?m)^Source: \S*0.txt and 4 more$", run("inspect", tmp_path / "out").out)


def test_head_shows_the_first_rows(folder, built):
    assert [line.split() for line in run("head", folder / "out", "-n", 1).out.splitlines()] == [
        ["n", "price", "city"],
        ["1", "2.5", "Köln"],
    ]
    lines = run("head", folder / "out", "--split", "train[1:]", "--json").out.splitlines()
    assert list(map(json.loads, lines)) == [{"n": 2, "price": None, "city": "Bonn"}]


def test_verify_names_each_damaged_file_and_gc_says_what_it_removed(folder, built, tmp_path):
    out = shutil.copytree(folder / "out", tmp_path / "out")
    assert run("verify", out).status == 0
    dataset = shardmill.open(out)
    os.truncate(dataset.files()[0], 5)
    os.remove(f"{dataset.directory}/schema.pbtxt")
    ended = run("verify", out)
    assert ended.status == 1
    assert [os.path.basename(line.split(":")[0]) for line in ended.out.splitlines()] == [
        "train-00000-of-00001.tfrecord.gz",
        "schema.pbtxt",
    ]
    assert "is damaged" in run("head", out).err
    shardmill.save_splits({"train": [1]}, out)
    assert "Nothing to remove" in run("gc", out).out
    assert "Removed" in run("gc", out, "--older-than", 0).out
    assert not os.path.exists(dataset.directory)


def test_control_characters_in_data_and_names_never_reach_the_terminal(tmp_path):
    odd = "\x1b[2J\x07\x9b\u202e"
    rows = "".join(f"{n},x{odd},{n}\n" for n in range(9))
    (tmp_path / f"{odd}.csv").write_text(f"Title {odd}\n\nn{odd},word,m\n{rows}{odd},y,{odd}\n")
    (tmp_path / "strict.yaml").write_text('source: "*.csv"\nfeatures: {m: int64}\n')
    commands = {
        ("build", f"{odd}.csv", "-o", odd): 0,
        ("build", "strict.yaml", "-o", "other"): 1,
        ("inspect", odd): 0,
        ("inspect", odd, "--json"): 0,
        ("head", odd): 0,
        ("head", odd, "--json"): 0,
        ("inspect", f"no{odd}"): 1,
    }
    for args, status in commands.items():
        ended = run(*args, cwd=tmp_path)
        text = ended.out + ended.err
        assert (ended.status, "[2J" in text) == (status, True), text
        assert text.replace("\n", "").isprintable(), args


def test_help_imports_nothing_heavy():
    for args in (["--help"], ["build", "--help"], ["--version"]):
        found = imported("-m", "shardmill", *args)
        assert "click" in found
        assert not found & {*HEAVY, "numpy", "pyarrow", "pandas", "pydantic"}


@pytest.mark.slow
def test_looking_at_a_dataset_or_finding_it_up_to_date_loads_no_framework(folder, built):
    for args in ("inspect out", "head out", "verify out", "gc out", "build spec.yaml -o out"):
        assert not imported("-m", "shardmill", *args.split(), cwd=folder) & HEAVY, args


@pytest.fixture(scope="module")
def transformed(tmp_path_factory):
    """A build with transforms, in a fresh interpreter that has TensorFlow's default logging."""
    folder = tmp_path_factory.mktemp("transformed")
    (folder / "a.csv").write_text("x,../../../up\n1,a\n3,b\n")
    (folder / "spec.yaml").write_text(
        "source: a.csv\ntransforms: {x: [z_score], ../../../up: [vocabulary]}\n"
    )
    environment = {k: v for k, v in os.environ.items() if k != "TF_CPP_MIN_LOG_LEVEL"}
    return folder, command("build", "spec.yaml", "-o", "a/b/out", cwd=folder, env=environment)


@pytest.mark.slow
def test_a_log_has_no_line_from_tensorflow_or_beam(transformed):
    _, ended = transformed
    assert ended.returncode == 0, ended.stderr
    assert len(ended.stderr.splitlines()) >= 3
    for line in ended.stderr.splitlines():
        assert re.match(r"[A-Z][\w ,]+: [\d,.]+ (of [\d,]+ )?(rows|s\b)", line), line


@pytest.mark.slow
def test_a_feature_name_cannot_leave_the_dataset(transformed):
    folder, _ = transformed
    dataset = shardmill.open(folder / "a/b/out")
    files = [path for path in folder.rglob("*") if path.is_file()]
    outside = {path.name for path in files if Path(dataset.directory) not in path.parents}
    assert outside == {"a.csv", "spec.yaml", "manifest.json"}
    assert list(dataset.vocabulary("../../../up")) == ["a", "b"]


@pytest.mark.slow
def test_gc_knows_every_file_of_a_build_with_transforms_that_never_committed(transformed, tmp_path):
    out = shutil.copytree(transformed[0] / "a/b/out", tmp_path / "out")
    for name in (Path(shardmill.open(out).directory, "build.json"), out / "manifest.json"):
        name.unlink()
    collecting.collect(str(out), 0)
    assert list(out.rglob("*")) == []


@pytest.mark.slow
def test_training_imports_neither_beam_nor_tensorflow_transform(transformed):
    script = """
import sys, shardmill
dataset = shardmill.open(sys.argv[1])
assert len(list(dataset.load(shuffle=True, batch_size=1))) == len(list(dataset.rows())) == 2
assert dataset.transform({"x": [3], "../../../up": ["b"]})["x"].numpy().tolist() == [1]
assert dataset.schema.feature and dataset.vocabulary("../../../up")
"""
    assert imported("-c", script, transformed[0] / "a/b/out") & HEAVY == {"tensorflow"}


def test_a_report_replaces_no_file_but_a_page(tmp_path):
    shardmill.save({"x": [1]}, tmp_path)
    done = run("report", tmp_path, "--output", tmp_path / "manifest.json")
    assert (done.status, shardmill.open(tmp_path).splits) == (2, {"train": 1})
