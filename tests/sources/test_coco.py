"""COCO's annotation files, with masks that pycocotools encoded."""

import json

import numpy as np
import pytest
from pycocotools import mask as coco_masks

import shardmill
from shardmill import ShardmillError
from tests.building import rows_of, types_of
from tests.reading import Read
from tests.sources.advice import advised
from tests.sources.sample_files import picture, write

MASK = np.asfortranarray(np.random.default_rng(0).random((24, 32)) ** 4 > 0.8, np.uint8)


def instances():
    packed = coco_masks.encode(MASK)
    shapes = [
        [[1, 2, 5, 2, 5.5, 9], [0, 0, 1, 0, 1, 1]],
        packed | {"counts": packed["counts"].decode()},
        {"size": [24, 32], "counts": [700, 60, 8]},
    ]
    return {
        "info": {"year": 2017},
        "annotations": [
            {"id": n, "image_id": image, "category_id": 18 - n, "bbox": [1, 2, 4.5, 7], "area": 9}
            | {"iscrowd": int(n == 2), "segmentation": shape}
            for n, (image, shape) in enumerate(zip([9, 7, 9], shapes, strict=True))
        ],
        "images": [
            {"id": n, "file_name": f"{n}.jpg", "width": 32, "height": 24} for n in (9, 8, 7)
        ],
        "categories": [
            {"id": 18 - n, "name": name} for n, name in enumerate(["dog", "cat", "bird"])
        ],
    }


def source_of(folder, content):
    write(folder, {f"pictures/{n}.jpg": picture(seed=n) for n in (7, 8, 9)})
    (folder / "a.json").write_text(json.dumps(content, indent=1))
    return {"format": "coco", "path": str(folder / "a.json"), "images": str(folder / "pictures")}


@pytest.mark.slow
def test_each_image_is_a_row_with_all_of_its_objects(tmp_path, small_pieces):
    dataset = shardmill.build({"source": source_of(tmp_path, instances())}, tmp_path / "out")
    rows, types = rows_of(dataset), types_of(dataset)
    assert [row["image"] for row in rows] == [picture(seed=n) for n in (9, 8, 7)]
    assert (types["objects/bbox"], types["objects/area"]) == ("float32 [?, 4]", "float32 [?]")
    first, empty, last = (row["objects"] for row in rows)
    assert (first["label"], first["iscrowd"]) == (["dog", "bird"], [False, True])
    assert first["bbox"] == [[1, 2, 4.5, 7]] * 2
    assert first["polygons"] == [[[1, 2, 5, 2, 5.5, 9], [0, 0, 1, 0, 1, 1]], []]
    assert first["rle"] == [[], [700, 60, 8]]
    assert empty == {key: [] for key in first}
    (counts,) = last["rle"]
    assert (np.repeat(np.arange(len(counts)) % 2, counts).reshape(32, 24).T == MASK).all()


def test_other_keys_are_kept_as_for_captions(tmp_path):
    content = instances() | {"annotations": [{"id": 1, "image_id": 8, "caption": "A dog."}]}
    source = source_of(tmp_path, content)
    found = Read(tmp_path, source.pop("path"), source=source)
    assert [own["caption"] for own in found.column("objects")] == [[], ["A dog."], []]


def test_a_file_that_is_read_as_json_is_refused_naming_the_format(tmp_path):
    path = source_of(tmp_path, instances())["path"]
    with pytest.raises(ShardmillError, match="`format: coco`"):
        Read(tmp_path, path)
    source_of(tmp_path, instances() | {"annotations": instances()["annotations"][:1]})
    with pytest.raises(ShardmillError, match="`format: coco`"):
        Read(tmp_path, path)
    with pytest.raises(ShardmillError, match=r"(?s)9.jpg: the file can't be read.*`images` names"):
        Read(tmp_path, path, source={"format": "coco"})


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("annotations", {"image_id": 1}, "for the image 1, which it doesn't list"),
        ("annotations", {"category_id": 1}, "the category 1, which has no name"),
        ("annotations", {"bbox": [1, 2, 3]}, "a box of four numbers"),
        ("annotations", {"segmentation": {"size": [24, 32], "counts": [5]}}, "doesn't cover"),
        ("images", {"id": 8}, "have the id 8"),
    ],
)
def test_entries_that_do_not_agree_are_refused(tmp_path, name, change, message):
    (content := instances())[name][0] |= change
    source = source_of(tmp_path, content)
    with pytest.raises(ShardmillError, match=message):
        Read(tmp_path, source.pop("path"), source=source)


@pytest.mark.parametrize("images", ["", "pictures"])
def test_a_picture_is_found_by_its_coco_url(tmp_path, images):
    content = instances()
    for image in content["images"]:
        image["coco_url"] = f"http://127.0.0.1:9/pictures/{image.pop('file_name')}"
    source = source_of(tmp_path, content) | {"images": str(tmp_path / images)}
    found = Read(tmp_path, source.pop("path"), source=source)
    assert found.column("image") == [picture(seed=n) for n in (9, 8, 7)]


def test_an_empty_box_becomes_the_bounds_of_its_object(tmp_path):
    content = instances()
    content["annotations"].append({"id": 5, "image_id": 7, "category_id": 18})
    for annotation in content["annotations"]:
        annotation["bbox"] = []
    source = source_of(tmp_path, content)
    found = Read(tmp_path, source.pop("path"), source=source)
    runs = coco_masks.frPyObjects(content["annotations"][2]["segmentation"], 24, 32)
    assert [own["bbox"] for own in found.column("objects")] == [
        [[0, 0, 5.5, 9], coco_masks.toBbox(runs).tolist()],
        [],
        [coco_masks.toBbox(coco_masks.encode(MASK)).tolist(), [0, 0, 0, 0]],
    ]


@pytest.mark.parametrize("name", ["pictures/_annotations.coco.json", "annotations/all.json"])
def test_a_folder_of_pictures_with_annotations_is_told_how_to_read_them(tmp_path, name):
    source_of(folder := tmp_path / "d", instances())
    write(folder, {name: (folder / "a.json").read_bytes()})
    (folder / "a.json").unlink()
    with pytest.raises(ShardmillError, match="COCO annotations") as refusal:
        Read(tmp_path, str(folder))
    source = advised(str(refusal.value))["source"]
    found = Read(tmp_path, source.pop("path"), source=source)
    assert [len(own["bbox"]) for own in found.column("objects")] == [2, 0, 1]
    if name.startswith("pictures"):
        assert Read(tmp_path, str(folder), source={"format": "coco"}).rows == found.rows


@pytest.mark.slow
def test_a_file_without_annotations_can_be_appended(tmp_path):
    source = source_of(tmp_path, instances()) | {"path": str(tmp_path / "*.json")}
    before = types_of(shardmill.build({"source": source}, tmp_path / "out"))
    (tmp_path / "b.json").write_text(json.dumps(instances() | {"annotations": []}))
    dataset = shardmill.build({"source": source}, tmp_path / "out", append=True)
    assert (dataset.splits, types_of(dataset)) == ({"train": 6}, before)
