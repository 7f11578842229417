"""Masks and boxes must lie on their objects, however the image is turned and resized."""

import base64
import io

import numpy as np
import pyarrow as pa
import pytest
from PIL import Image, ImageOps

import shardmill
from shardmill import ShardmillError, ShardmillWarning
from shardmill.report.samples import sample_of
from tests.building import build_data, column, stored_of
from tests.transforms.pictures import encoded

BOX = [50, 10, 24, 16]
WAYS = {"stretch": [40, 30], "crop": [40, 60], "pad": [50, 41]}


def bounds(marked):
    rows, columns = (np.flatnonzero(marked.any(axis)) for axis in (1, 0))
    return [columns[0], rows[0], columns[-1] + 1 - columns[0], rows[-1] + 1 - rows[0]]


def scene(orientation, frame):
    """A white object, as a picture, a mask and a box."""
    pixels = np.zeros((60, 100), np.uint8)
    pixels[10:26, 50:74] = 255
    content = encoded(Image.fromarray(pixels), orientation=orientation)
    upright = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(content))))
    mask = encoded(Image.fromarray(pixels // 255 * 7), orientation=orientation)
    return {
        "image": content,
        "mask": mask,
        "boxes": [BOX if frame == "stored" else bounds(upright > 0)],
    }


@pytest.mark.parametrize("frame", ["upright", "stored"])
@pytest.mark.slow
def test_boxes_and_masks_stay_on_their_objects_in_the_build_and_when_served(tmp_path, frame):
    rows, transforms = [scene(orientation, frame) for orientation in range(1, 9)], {}
    rows = [row | {"boxes": np.array(row["boxes"]).tolist()} for row in rows]
    for way, size in WAYS.items():
        options = {"size": size, "resize": way}
        transforms |= {
            way: {"from": "image", "steps": [{"decode_image": options}]},
            f"{way} mask": {"from": "mask", "steps": [{"decode_mask": options | {"fill": -1}}]},
            f"{way} box": {
                "from": "boxes",
                "steps": [{"resize_boxes": {"image": way, "frame": frame}}],
            },
        }
    dataset = build_data(tmp_path, rows, transforms=transforms)
    served = dataset.transform({name: [row[name] for row in rows] for name in rows[0]})
    for way in WAYS:
        for at, row in enumerate(dataset.rows()):
            (box,) = row[f"{way} box"]
            assert np.abs(bounds(row[way][..., 0] > 127) - box).max() <= 1
            assert np.abs(bounds(row[f"{way} mask"] == 7) - box).max() <= 1
            assert set(np.unique(row[f"{way} mask"])) == {0, 7, *[-1] * (way == "pad")}
            assert (served[f"{way} box"][at].numpy() == box).all()
            assert (served[f"{way} mask"][at].numpy() == row[f"{way} mask"]).all()


def boxed(folder, boxes, image=None, step="image", **spec):
    table = pa.table(
        {"image": [image or scene(1, "stored")["image"]] * len(boxes), "boxes": boxes}
        | spec.pop("more", {})
    )
    transforms = {
        "image": [{"decode_image": {"size": 60, "resize": "crop"}}],
        "boxes": [{"resize_boxes": step}],
    }
    return build_data(folder, table, transforms=transforms, **spec)


@pytest.mark.slow
def test_a_box_that_is_cropped_away_stays_and_a_wrong_one_rejects_its_row(tmp_path):
    wrong = [[[1, 2, 3]], [[101, 0, 5, 5]], [[9, 9, -1, 5]], [[1, None, 2, 3]]]
    dataset = boxed(
        tmp_path, [[[0, 0, 10, 10], [70, 5, 30, 5]], *wrong, [], None], rejects={"max_rows": 4}
    )
    assert column(dataset, "boxes") == [[[0, 0, 0, 10], [50, 5, 10, 5]], [], None]


@pytest.mark.slow
def test_sizes_that_show_the_other_frame_are_refused_with_a_fix_that_works(tmp_path):
    given = {"boxes": [[BOX]], "image": scene(6, "stored")["image"]}
    given |= {"more": {"width": [100], "height": [60]}}
    with pytest.raises(ShardmillError, match="`frame: stored`"):
        boxed(tmp_path, **given)
    built = boxed(tmp_path, **given, step={"image": "image", "frame": "stored"})
    assert column(built, "boxes") == [[[34, 30, 16, 24]]]


@pytest.mark.slow
def test_an_image_that_was_resized_after_its_boxes_were_drawn_is_rejected(tmp_path):
    sizes = {"width": [100, 200, None], "height": [60, 120, None]}
    built = boxed(tmp_path, [[BOX]] * 3, more=sizes, rejects={"max_rows": 1})
    assert column(built, "width") == [100, None]
    later = {"image": [scene(1, "stored")["image"]] * 3, "boxes": [[BOX]] * 3} | sizes
    with pytest.raises(ShardmillError, match='60 by 100, but "height" and "width" are 120 and 200'):
        build_data(tmp_path, later, fitted_from=built.directory)
    assert boxed(tmp_path, [[BOX]] * 3, more=sizes, drop=[*sizes]).splits == {"train": 3}


def test_boxes_must_follow_a_decoded_image(tmp_path):
    with pytest.raises(ShardmillError, match="no entry that begins with `decode_image`"):
        boxed(tmp_path, [[BOX]], step="boxes")


@pytest.mark.slow
def test_the_report_draws_the_boxes(tmp_path):
    cell = sample_of(stored_of(boxed(tmp_path, [[BOX]])), "train", {}).rows[0][0]
    pixels = np.asarray(Image.open(io.BytesIO(base64.b64decode(cell.picture))), np.int16)
    assert (
        np.abs(np.subtract(bounds(pixels[..., 1] - pixels[..., 0] > 90), [30, 10, 24, 16])).max()
        <= 2
    )


def palette(ids, **options):
    image = Image.fromarray(np.array(ids, np.uint8))
    image.putpalette(np.random.default_rng(0).bytes(3 * (np.max(ids) + 1)))
    image.save(content := io.BytesIO(), "PNG", **options)
    return content.getvalue()


@pytest.mark.slow
def test_masks_keep_palette_indices_and_ids_of_any_depth(tmp_path):
    ids = [
        [[0, 1], [2, 255]],
        [[0, 1]],
        [[3, 1]],
        [[9, 2]],
        [[300, 65_535]],
        [[0, 1]],
        [[5, 200]],
        [[5, 200]],
    ]
    files = [
        palette(ids[0], transparency=0),
        *map(palette, ids[1:4]),
        *(
            encoded(Image.fromarray(np.array(own, kind)))
            for own, kind in zip(ids[4:], [np.uint16, bool, np.uint8], strict=False)
        ),
        encoded(Image.fromarray(np.array(ids[7], np.uint8)).convert("RGBA")),
    ]
    bad = [
        encoded(Image.new("RGB", (2, 2), (1, 2, 3))),
        encoded(Image.new("L", (2, 2)), "JPEG"),
        files[0][:-30],
    ]
    spec = {"transforms": {"m": ["decode_mask"]}, "rejects": {"max_rows": 3}}
    assert column(build_data(tmp_path, {"m": [*files, *bad, None]}, **spec), "m") == [*ids, None]
    with pytest.raises(ShardmillError, match="has ids that uint8 can't hold"):
        build_data(tmp_path, {"m": files}, transforms={"m": [{"decode_mask": {"dtype": "uint8"}}]})


@pytest.mark.parametrize("content", [palette([[0, 9]]), encoded(Image.new("I;16", (2, 2)))])
@pytest.mark.slow
def test_decoding_a_mask_as_an_image_gets_a_warning(tmp_path, content):
    step = {"decode_image": {"size": 2, "channels": 1, "method": "nearest"}}
    with pytest.warns(ShardmillWarning, match="use `decode_mask`"):
        shardmill.build({"transforms": {"m": [step]}}, tmp_path / "out", data={"m": [content]})
