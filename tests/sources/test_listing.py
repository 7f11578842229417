"""Which files a path stands for: each once, and none left out that may hold rows."""

import errno
import gzip
import os
import re

import pytest

from shardmill.schemas.errors import DataError
from tests.reading import Read, context_of
from tests.sources.advice import advised
from tests.sources.sample_files import picture, write, zipped

ONE, TWO = "x,y\n1,a\n", "x,y\n2,b\n"


@pytest.mark.parametrize(
    ("name", "content", "end"),
    [
        ("a.csv.gz", gzip.compress(ONE.encode()), ""),
        ("a.csv.gz", gzip.compress(ONE.encode()), "/*"),
        ("a.csv.zip", zipped({"a.csv": ONE}), ""),
        ("all.zip", zipped({"a.csv": ONE}), "/*"),
        ("a.jsonl", '{"x": 1, "y": "a"}', ""),
    ],
)
def test_a_file_beside_another_form_of_itself_is_refused(tmp_path, name, content, end):
    folder = write(tmp_path / "d", {"a.csv": ONE, name: content})
    with pytest.raises(DataError, match="would count twice.\nRemove one, or give a pattern"):
        Read(tmp_path, folder + end)
    assert Read(tmp_path, f"{folder}/*.csv").column("x") == [1]


def test_shards_that_differ_only_after_the_dot_are_not_one_file(tmp_path):
    folder = write(tmp_path / "d", {"a.csv-0-of-2": ONE, "a.csv-1-of-2": TWO})
    assert Read(tmp_path, folder).column("x") == [1, 2]


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_a_file_that_a_link_lists_again_is_refused_unless_it_gives_other_rows(tmp_path, link):
    folder = write(tmp_path / "d", {"day=1/a.csv": ONE, "day=2/b.csv": TWO})
    link(f"{folder}/day=1/a.csv", f"{folder}/day=2/a.csv")
    assert Read(tmp_path, folder).column("day") == [1, 2, 2]
    link(f"{folder}/day=1/a.csv", f"{folder}/day=1/latest.csv")
    with pytest.raises(DataError, match="latest.csv is the same file as .*a.csv"):
        Read(tmp_path, folder)


def test_overlapping_paths_read_a_file_once_with_all_its_columns(tmp_path):
    folder = write(tmp_path / "d", {"day=1/a.csv": ONE})
    assert Read(tmp_path, [folder, f"{folder}/day=1"]).rows == [{"x": 1, "y": "a", "day": 1}]


def test_a_pattern_of_train_cannot_take_in_another_splits_file(tmp_path):
    folder = write(tmp_path / "d", {"a.csv": ONE, "b.csv": TWO})
    with pytest.raises(DataError, match='b.csv: it is in both "train" and "test"'):
        Read(tmp_path, {"train": f"{folder}/*.csv", "test": f"{folder}/b.csv"})
    assert Read(tmp_path, {"train": f"{folder}/a.csv", "test": f"{folder}/b.csv"}).column("x") == [
        1,
        2,
    ]


@pytest.mark.parametrize(
    ("name", "content"),
    [("_b.csv", TWO), ("b.txt", "y,x\nb,2\n"), ("a.csv.1", TWO), ("b.zip", zipped({"b.csv": TWO}))],
)
def test_a_file_that_may_hold_rows_is_not_passed_over(tmp_path, name, content):
    folder = write(tmp_path / "d", {"a.csv": ONE, name: content})
    with pytest.raises(DataError, match=f"{name} would be passed over") as raised:
        Read(tmp_path, folder)
    pattern = re.search(r'such as "(.*)"', str(raised.value))[1]
    assert Read(tmp_path, f"{folder}/{pattern}").column("x") == [1]
    assert Read(tmp_path, [folder, f"{folder}/{name}"]).column("x") == [1, 2]


def test_pictures_are_not_passed_over_for_their_format(tmp_path):
    folder = write(
        tmp_path / "d", {"cat/a.jpg": picture(), "cat/b.jpg": picture(), "cat/c.heic": b"\0"}
    )
    with pytest.raises(DataError, match="c.heic would be passed over"):
        Read(tmp_path, folder)


@pytest.mark.parametrize("copy", ["a (1).csv", "inner/a.csv"])
def test_a_copy_of_a_table_is_refused_until_a_column_tells_them_apart(tmp_path, copy):
    folder = write(tmp_path / "d", {"a.csv": ONE, "b.csv": TWO, copy: ONE})
    with pytest.raises(DataError, match="has the same bytes as") as raised:
        Read(tmp_path, folder)
    assert sorted(Read(tmp_path, folder, source=advised(str(raised.value))).column("x")) == [
        1,
        1,
        2,
    ]


def test_files_without_rows_or_that_differ_only_midway_are_no_copies(tmp_path):
    tables = {f"{x}.csv": "x\n" + "0\n" * 3000 + f"{x}\n" + "0\n" * 3000 for x in (1, 2)}
    folder = write(tmp_path / "d", tables | {"3.csv": "x\n", "4.csv": "x\n"})
    assert sum(Read(tmp_path, folder).column("x")) == 3


def test_a_file_of_labels_is_not_taken_for_more_rows(tmp_path):
    folder = write(tmp_path / "d", {"train.csv": ONE, "test.csv": TWO, "test_labels.csv": "x\n2\n"})
    with pytest.raises(DataError, match="test_labels.csv seems to hold more columns"):
        Read(tmp_path, folder)
    assert len(Read(tmp_path, f"{folder}/{{train,test}}.csv").rows) == 2
    assert len(Read(tmp_path, [folder, f"{folder}/test_labels.csv"]).rows) == 3


@pytest.mark.parametrize(("end", "content"), [("csv", ONE), ("json", '{"x": 1, "y": "a"}')])
def test_sparks_empty_parts_and_a_hubs_description_hold_no_rows(tmp_path, end, content):
    files = {f"part-00000-ab-c000.{end}": "", f"part-00001-ab-c000.{end}": content}
    folder = write(tmp_path / "d", files | {"dataset_infos.json": '{"default": {}}'})
    assert Read(tmp_path, folder).rows == [{"x": 1, "y": "a"}]


def test_files_of_other_kinds_and_unfinished_ones_are_passed_over(tmp_path):
    others = {
        "schema.sql": "create table t (x, y)",
        "b.csv.part": TWO,
        "a.zip": zipped({"a.csv": ONE}),
    }
    folder = write(tmp_path / "d", {"a.csv": ONE, "README.md": "Sales"} | others)
    assert Read(tmp_path, folder).column("x") == [1]
    folder = write(tmp_path / "e", {"a.csv": ONE, "README.md": "Sales"})
    assert Read(tmp_path, f"{folder}/*").rows == [{"x": 1, "y": "a"}]


def test_braces_name_ranges_and_choices(tmp_path):
    names = [f"day={day}/s-{number:03}.csv" for day in (1, 2) for number in (9, 10, 11)]
    folder = write(tmp_path / "d", dict.fromkeys([*names, "{a,b}.csv"], ONE))

    def found(end):
        files = context_of({"source": f"{folder}/{end}"}, tmp_path / "out").inputs.files
        return [file.relative for file in files]

    assert found("day={1,2}/s-{009..010}.csv") == names[:2] + names[3:5]
    assert found("day=1/*.{tsv,csv}") == ["s-009.csv", "s-010.csv", "s-011.csv"]
    assert found("{a,b}.csv") == ["{a,b}.csv"]
    with pytest.raises(DataError, match="s-012.csv: there is no such file"):
        found("day=1/s-{009..012}.csv")


def test_a_folder_that_cannot_be_listed_is_not_passed_over(tmp_path, monkeypatch):
    folder, scandir = write(tmp_path / "d", {"a/1.csv": ONE, "locked/2.csv": TWO}), os.scandir

    def denying(path):  # Permissions don't hold for root.
        if str(path).endswith("locked"):
            raise PermissionError(errno.EACCES, "Permission denied", path)
        return scandir(path)

    monkeypatch.setattr(os, "scandir", denying)
    with pytest.raises(DataError, match="locked can't be listed: Permission denied"):
        Read(tmp_path, folder)
