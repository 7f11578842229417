"""What folders and the paths of files say about their rows."""

import gzip
import os
import re

import pytest

import shardmill
from tests.building import manifest_of, rows_of, shard_bytes, types_of
from tests.reading import Read
from tests.sources.sample_files import picture, sound, write, zipped

LENIENT = {"max_fraction": 1}


def test_class_folders_of_documents_are_recognised(tmp_path):
    files = {
        "neg/1_2.txt": "bad,\nvery",
        "neg/2_1.txt": "ü".encode("utf-16"),
        "pos/3_9.txt": "",
        "pos/4_8.txt": b"\xff",
    }
    folder = write(tmp_path / "d", files)
    assert "one document a file" in Read(tmp_path, folder, rejects=LENIENT).notes
    found = Read(
        tmp_path,
        folder,
        source={"format": "documents", "pattern": "*_{stars}.txt"},
        rejects=LENIENT,
    )
    assert found.rows == [
        {"text": "bad,\nvery", "label": "neg", "path": "neg/1_2.txt", "stars": 2},
        {"text": "ü", "label": "neg", "path": "neg/2_1.txt", "stars": 1},
        {"text": "", "label": "pos", "path": "pos/3_9.txt", "stars": 9},
    ]
    assert found.rejects[0].place.endswith("pos/4_8.txt")


@pytest.mark.parametrize(
    "pattern", ["{site}/*/log-{day}.csv", r"(?P<site>\w+)/\w+/log-(?P<day>.+)\.csv"]
)
def test_a_pattern_gives_typed_features_to_the_rows_of_any_source(tmp_path, pattern):
    folder = write(
        tmp_path / "d",
        {"07/x/log-2020-01-31.csv": "n\n1\n2\n", "12/y/log-2020-02-01.csv": "n\n3\n"},
    )
    found = Read(tmp_path, folder, source={"pattern": pattern})
    assert found.types == {"n": "int64", "site": "string", "day": "date"}
    assert [(row["site"], row["day"].month) for row in found.rows] == [
        ("07", 1),
        ("07", 1),
        ("12", 2),
    ]


@pytest.mark.parametrize(
    "pattern, message",
    [
        ("{a}_{b}.jpg", "x.jpg doesn't match"),
        ("*.jpg", "names no feature"),
        ("{a}{a}", "can't be read"),
        ("{path}.jpg", "has already"),
    ],
)
def test_a_wrong_pattern_says_why(tmp_path, pattern, message):
    with pytest.raises(shardmill.ShardmillError, match=message):
        Read(tmp_path, write(tmp_path / "d", {"x.jpg": picture()}), source={"pattern": pattern})


def test_an_image_folder_keeps_each_files_bytes_on_any_workers(tmp_path, data, monkeypatch):
    monkeypatch.setattr("shardmill.sources.formats.class_folders.GROUP_FILES", 8)
    folder = data / "grocery_images"
    one, two = (shardmill.build(folder, tmp_path / str(n), workers=n) for n in (1, 2))
    assert types_of(one) == {"image": "bytes", "label": "string", "path": "string"}
    assert {row["path"]: (row["image"], row["label"]) for row in rows_of(one)} == {
        f"{path.parent.name}/{path.name}": (path.read_bytes(), path.parent.name)
        for path in folder.glob("*/*.jpg")
    }
    assert manifest_of(one)["label"] == ["label"]
    assert shard_bytes(one) == shard_bytes(two)


def test_labels_come_from_class_folders_however_they_are_named(tmp_path):
    folder = write(
        tmp_path / "d",
        {f"{s}/{c}/1.jpg": picture() for s in ("train", "test") for c in ("cat", "dog")},
    )
    assert Read(tmp_path, [f"{folder}/train/cat", f"{folder}/train/dog"]).column("label") == [
        "cat",
        "dog",
    ]
    assert Read(tmp_path, f"{folder}/test/*/*.jpg").column("label") == ["cat", "dog"]
    assert "label" not in Read(tmp_path, f"{folder}/test/cat").types
    assert Read(tmp_path, folder).column("label") == ["cat", "dog"] * 2


def test_compressed_documents_are_unpacked(tmp_path):
    files = {f"{name}.txt.gz": gzip.compress(name.encode()) for name in ("a/1", "a/2", "b/1")}
    found = Read(tmp_path, write(tmp_path / "d", files))
    assert (found.column("text"), found.column("label")) == (["a/1", "a/2", "b/1"], list("aab"))


def test_folders_of_tables_are_not_taken_for_documents(tmp_path):
    files = {f"{name}.txt": f"x\ty\n1\t{y}\n" for y, name in enumerate(["a/1", "a/2", "b/1"])}
    with pytest.raises(shardmill.ShardmillError, match="`format: documents`.*`format: csv`"):
        Read(tmp_path, folder := write(tmp_path / "d", files))
    assert Read(tmp_path, folder, source={"format": "csv"}).column("y") == [0, 1, 2]


@pytest.mark.parametrize(
    ("names", "outer", "inner"),
    [
        (["cat/images", "dog/images"], ["cat", "dog"], ["images", "images"]),
        (["cat", "cat/old", "dog"], ["cat", "cat", "dog"], ["cat", "old", "dog"]),
    ],
)
def test_where_either_folder_may_be_the_class_a_pattern_must_say(tmp_path, names, outer, inner):
    folder = write(tmp_path / "d", {f"{name}/1.jpg": picture() for name in names})
    with pytest.raises(shardmill.ShardmillError) as refusal:
        Read(tmp_path, folder)
    patterns = re.findall("`pattern: '(.*?)'`", str(refusal.value))
    labels = [Read(tmp_path, folder, source={"pattern": own}).column("label") for own in patterns]
    assert labels == [outer, inner]
    assert len(Read(tmp_path, folder, drop="label").rows) == len(names)


@pytest.mark.parametrize(
    ("kind", "image", "annotation", "content"),
    [
        ("Pascal VOC", "JPEGImages/{}.jpg", "Annotations/{}.xml", "<annotation>\n</annotation>"),
        ("YOLO", "images/{}.jpg", "labels/{}.txt", "0 0.5 0.5 0.2 0.4\n"),
        ("YOLO", "images/train/{}.jpg", "labels/train/{}.txt", ""),
        ("YOLO", "obj/{}.jpg", "obj/{}.txt", "0 0.5 0.5 0.2 0.4\n"),
    ],
)
def test_annotated_pictures_get_no_label_from_a_folder(tmp_path, kind, image, annotation, content):
    files = {image.format(n): picture() for n in "ab"}
    folder = write(tmp_path / "d", files | {annotation.format(n): content for n in "ab"})
    with pytest.raises(shardmill.ShardmillError, match=f"(?s){kind}.*`format: images`"):
        Read(tmp_path, folder)
    found = Read(tmp_path, folder, source={"format": "images"})
    assert (list(found.types), found.column("path")) == (["image", "path"], list(files))


def test_a_file_name_that_is_not_utf8_is_an_error(tmp_path):
    folder = write(tmp_path / "d", {os.fsdecode(b"caf\xe9/1.jpg"): picture()})
    with pytest.raises(shardmill.ShardmillError, match="caf.*not valid UTF-8"):
        Read(tmp_path, folder)


KINDS = {"images": (".jpg", picture()), "audio": (".wav", sound([0.0])), "documents": (".txt", "a")}


@pytest.mark.parametrize("kind", KINDS)
def test_a_file_or_a_class_may_begin_with_an_underscore(tmp_path, kind):
    end, content = KINDS[kind]
    rows = ["_background_/1", "_background_/_2", "cat/1", "cat/2", "cat/_DSC1", "dog/1"]
    litter = ["_temporary/1", "__MACOSX/cat/1", "cat/._1"]
    files = {name + end: content for name in rows + litter} | {"_SUCCESS": "", "_logs/a.csv": "x"}
    folder = write(tmp_path / "d", files)
    for path in (folder, f"{folder}/*/*{end}", [folder, f"{folder}/cat/_DSC1{end}"]):
        found = Read(tmp_path, path)
        assert sorted(found.column("path")) == [name + end for name in rows]
        assert found.column("label") == [name.split("/")[0] for name in found.column("path")]


def test_pictures_behind_an_underscore_are_data_unless_they_lie_beside_a_table(tmp_path):
    folder = write(tmp_path / "d", {f"_previews/_{n}.jpg": picture() for n in range(3)})
    assert len(Read(tmp_path, folder).rows) == 3
    assert Read(tmp_path, write(tmp_path / "d", {"a.csv": "x\n1\n"})).rows == [{"x": 1}]


@pytest.mark.parametrize("kind", KINDS)
def test_an_archive_of_class_folders_must_be_unpacked(tmp_path, kind):
    end, content = KINDS[kind]
    write(tmp_path, {"a.zip": zipped({f"{name}{end}": content for name in ("cat/1", "dog/1")})})
    for source in ({}, {"format": kind}):
        with pytest.raises(shardmill.ShardmillError, match="a.zip: .* Unpack the archive"):
            Read(tmp_path, str(tmp_path / "a.zip"), source=source)


def test_one_document_in_each_class_gets_the_format_that_reads_it(tmp_path):
    folder = write(tmp_path / "d", {"neg/0.txt": "bad film there", "pos/0.txt": "good film here"})
    with pytest.raises(shardmill.ShardmillError, match="Set `format: documents`"):
        Read(tmp_path, folder)
    assert Read(tmp_path, folder, source={"format": "documents"}).column("label") == ["neg", "pos"]
