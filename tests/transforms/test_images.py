"""Pillow as the oracle for `decode_image`."""

import io
import struct
import zlib

import numpy as np
import pyarrow as pa
import pytest
import tensorflow as tf
from PIL import Image, ImageOps

from shardmill import ShardmillError
from shardmill.graphs.description import description_of
from shardmill.graphs.running import StoredGraph
from shardmill.images import DecodeImages, decode_image
from shardmill.schemas.dtypes import BYTES
from shardmill.schemas.features import Feature, RowSchema
from shardmill.schemas.spec.file import spec_from_dict
from shardmill.transforms.chains import read_chains
from shardmill.transforms.program import Program
from shardmill.user_code.references import CodeFinder
from tests.building import build_data, stored_of
from tests.transforms.pictures import encoded, picture

BILINEAR = Image.Resampling.BILINEAR
JPEG, PNG = encoded(picture(), "JPEG"), encoded(picture())


def translucent():
    image = picture()
    image.putalpha(picture(seed=5).convert("L"))
    return image


def upright(content):
    return ImageOps.exif_transpose(Image.open(io.BytesIO(content)))


def distance(ours, theirs):
    ours, theirs = np.asarray(ours), np.atleast_3d(np.asarray(theirs))
    assert (ours.dtype, ours.shape) == (np.uint8, theirs.shape)
    return np.abs(ours.astype(int) - theirs)


def png_claiming(side):
    header = b"IHDR" + struct.pack(">II", side, side) + PNG[24:29]
    return PNG[:12] + header + struct.pack(">I", zlib.crc32(header)) + PNG[33:]


FILES = {
    **{f"orientation {n}": encoded(picture(), "JPEG", n) for n in range(1, 10)},
    "little-endian exif": encoded(picture(), "JPEG", 8, "<"),
    "exif after a long comment": encoded(picture(), "JPEG", 6).replace(
        b"\xff\xd8", b"\xff\xd8\xff\xfe\xea\x62" + b"Exif" * 15_000, 1
    ),
    "png with exif": encoded(picture(), "PNG", 6),
    "webp with exif": encoded(picture(), "WEBP", 5, lossless=True),
    "progressive": encoded(picture(), "JPEG", progressive=True),
    "cmyk": encoded(picture().convert("CMYK"), "JPEG"),
    "grey jpeg": encoded(picture().convert("L"), "JPEG"),
    **{f"png {mode}": encoded(picture().convert(mode)) for mode in ("1", "L", "LA", "P")},
    "png of four colours": encoded(picture().quantize(4), bits=2),
    "png with a clear colour": encoded(picture().quantize(8), transparency=2),
    "png with alpha": encoded(translucent()),
    "gif": encoded(picture(), "GIF"),
    "animated gif": encoded(picture(), "GIF", save_all=True, append_images=[picture(seed=1)]),
    **{f"bmp {mode}": encoded(picture().convert(mode), "BMP") for mode in ("RGB", "L", "P")},
    "bmp of 32 bits": encoded(picture().convert("RGBA"), "BMP"),
    "webp": encoded(picture(), "WEBP"),
    "lossless webp": encoded(picture(), "WEBP", lossless=True),
    "webp with alpha": encoded(translucent(), "WEBP"),
    "jpeg with a trailer": JPEG + b"\xff\xdaa video",
    "one pixel": encoded(picture(1, 1)),
}


@pytest.mark.parametrize(("channels", "mode"), [(1, "L"), (3, "RGB"), (4, "RGBA")])
@pytest.mark.parametrize("name", FILES)
def test_any_mode_and_orientation_comes_out_as_pillow_shows_it(name, channels, mode):
    expected = upright(FILES[name]).convert("RGBA").convert(mode)
    assert distance(decode_image(FILES[name], channels=channels), expected).max() <= 1


def test_sixteen_bit_samples_keep_their_high_byte():
    samples = np.random.default_rng(0).integers(0, 65_536, (5, 7)).astype(np.uint16)
    found = decode_image(encoded(Image.fromarray(samples)), channels=1)
    assert not distance(found, samples >> 8).any()


@pytest.mark.parametrize(
    ("options", "oracle"),
    [
        ({}, lambda image: image.resize((20, 12), BILINEAR)),
        ({"resize": "crop"}, lambda image: ImageOps.fit(image, (20, 12), BILINEAR)),
        ({"resize": "pad"}, lambda image: ImageOps.pad(image, (20, 12), BILINEAR)),
        (
            {"resize": "pad", "background": [9, 99, 199]},
            lambda image: ImageOps.pad(image, (20, 12), BILINEAR, (9, 99, 199)),
        ),
        ({"method": "bicubic"}, lambda image: image.resize((20, 12), Image.Resampling.BICUBIC)),
        ({"method": "lanczos"}, lambda image: image.resize((20, 12), Image.Resampling.LANCZOS)),
    ],
    ids=["stretch", "crop", "pad", "pad on a colour", "bicubic", "lanczos"],
)
@pytest.mark.slow
def test_resizing_agrees_with_pillow(options, oracle):
    files = [FILES[f"orientation {n}"] for n in (1, 3, 6, 7)] + [encoded(picture(5, 31))]
    for content, found in zip(files, decode_image(files, [12, 20], **options), strict=True):
        assert distance(found, oracle(upright(content))).max() <= 2


def test_a_large_jpeg_decoded_at_a_reduced_scale_stays_near_pillows_full_decode():
    files = [encoded(picture(side, side + 33), "JPEG", 6, quality=95) for side in (90, 171, 555)]
    for content, found in zip(files, decode_image(files, [12, 20], resize="crop"), strict=True):
        assert distance(found, ImageOps.fit(upright(content), (20, 12), BILINEAR)).mean() < 1.5


def test_nearest_makes_no_new_values():
    mask = Image.fromarray(np.random.default_rng(0).choice([0, 7, 200], (30, 45)).astype(np.uint8))
    found = decode_image(encoded(mask), [10, 15], channels=1, method="nearest")
    assert not distance(found, mask.resize((15, 10), Image.Resampling.NEAREST)).any()


def test_transparency_is_laid_on_the_background():
    colour = Image.new("RGBA", (44, 30), (9, 99, 199))
    found = decode_image(encoded(translucent()), [12, 20], resize="pad", background=[9, 99, 199])
    inner = Image.alpha_composite(colour, translucent()).convert("RGB").resize((18, 12), BILINEAR)
    assert distance(found[:, 1:19], inner).max() <= 2


def test_real_photographs_agree_with_pillow(data):
    files = [path.read_bytes() for path in sorted((data / "grocery_images").glob("*/*.jpg"))[::7]]
    for content, found in zip(files, decode_image(files, 128), strict=True):
        assert distance(found, upright(content).resize((128, 128), BILINEAR)).max() <= 2


BROKEN = {
    "cut jpeg": JPEG[:-200],
    "cut progressive jpeg": FILES["progressive"][:-100],
    "animated webp": encoded(picture(), "WEBP", save_all=True, append_images=[picture(seed=1)]),
    "jpeg header": JPEG[:30],
    "cut png": PNG[: len(PNG) // 2],
    "flipped png": PNG[:200] + bytes([PNG[200] ^ 255]) + PNG[201:],
    "cut gif": FILES["gif"][:-300],
    "cut bmp": FILES["bmp RGB"][:-300],
    "cut webp": FILES["webp"][:-60],
    "one-bit bmp": encoded(picture().convert("1"), "BMP"),
    "tiff": encoded(picture(), "TIFF"),
    "text": b"<html>not found</html>",
    "empty": b"",
    "bomb": png_claiming(60_000),
}
TRANSFORMS = {
    "pixels": {"from": "image", "steps": [{"decode_image": [12, 20]}]},
    "other": [{"decode_image": [12, 20]}],
    "scaled": {"from_transformed": "pixels", "steps": [{"z_score": {"per": "channel"}}]},
    "tiles": {"from_transformed": "pixels", "steps": [{"patches": {"size": [4, 6], "stride": 5}}]},
}
GOOD = [JPEG, FILES["orientation 6"], FILES["png P"]]


def mixed():
    images = [GOOD[0], *BROKEN.values(), *GOOD[1:], JPEG]
    others = [PNG] * (len(images) - 1) + [BROKEN["cut png"]]
    return pa.table({"image": images, "other": others}).cast(
        pa.schema({"image": BYTES.physical, "other": BYTES.physical})
    )


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder, rejects = tmp_path_factory.mktemp("images"), {"max_rows": len(BROKEN) + 1}
    return build_data(folder, mixed(), transforms=TRANSFORMS, rejects=rejects)


def test_a_build_keeps_the_good_rows_and_fits_on_them_alone(built):
    rows = list(built.rows())
    assert [row["image"] for row in rows] == GOOD
    pixels = np.stack([row["pixels"] for row in rows]).astype(float)
    fitted_on = np.concatenate([pixels, pixels[:1]])  # The last row fails in another feature only.
    expected = (pixels - fitted_on.mean((0, 1, 2))) / fitted_on.std((0, 1, 2))
    np.testing.assert_allclose([row["scaled"] for row in rows], expected, atol=1e-5)


@pytest.mark.slow
def test_each_broken_file_is_a_fault_of_its_own_row_and_feature(built):
    described = description_of(stored_of(built).manifest)
    graph = StoredGraph(f"{built.directory}/transform_fn", described)
    table, faults = graph.apply(mixed())
    found = [(fault.row, fault.column) for fault in sorted(faults, key=lambda fault: fault.row)]
    last = table.num_rows - 1
    assert found == [(at + 1, "image") for at in range(len(BROKEN))] + [(last, "other")]
    reasons = {fault.row: fault.reason for fault in faults}
    assert reasons[1].startswith("the content can't be decoded")
    assert "over 100,000,000 pixels" in reasons[len(BROKEN)]


def test_large_results_are_made_a_few_rows_at_a_time_with_faults_in_place():
    chains = read_chains(
        CodeFinder(spec_from_dict({"transforms": {"image": {"decode_image": 700}}}, {}, "."))
    )
    program = Program(RowSchema((Feature("image", BYTES),)), chains)
    files = pa.array([JPEG, PNG, PNG, BROKEN["cut png"], JPEG], BYTES.physical)
    table, faults = program.apply(pa.table({"image": files}))
    assert program.slice_rows == 2
    assert [fault.row for fault in faults] == [3]
    assert table["image"][4] == table["image"][0] != table["image"][1]


def test_patches_are_those_of_tensorflows_own_op(built):
    batch = next(iter(built.load(batch_size=3)))
    expected = tf.image.extract_patches(
        batch["pixels"], [1, 4, 6, 1], [1, 5, 5, 1], [1] * 4, "VALID"
    )
    np.testing.assert_array_equal(batch["tiles"], expected.numpy().reshape(3, 6, 72), strict=True)


@pytest.mark.parametrize("batch_size", [None, 2])
@pytest.mark.slow
def test_decoding_in_the_reader_gives_the_pixels_of_the_build(built, batch_size):
    decode, options = DecodeImages([12, 20]), {"batch_size": batch_size, "label": "pixels"}
    for dataset in (built.load(map=decode, **options), built.load(**options).map(decode)):
        assert dataset.element_spec[0]["image"].shape[-3:] == (12, 20, 3)
        for features, pixels in dataset:
            np.testing.assert_array_equal(features["image"], pixels, strict=True)
    features, pixels = next(iter(built.batches(map=decode, **options)))
    np.testing.assert_array_equal(features["image"], pixels, strict=True)


def test_a_label_that_looks_like_a_seed_is_kept():
    label = tf.constant([3, 4], tf.int32)
    ((features, found),) = tf.data.Dataset.from_tensors(({"image": JPEG}, label)).map(
        DecodeImages(8)
    )
    assert (features["image"].shape, found.numpy().tolist()) == ((8, 8, 3), [3, 4])


def test_images_of_different_sizes_batch_ragged():
    found = decode_image(GOOD)
    assert found.to_list() == [decode_image(content).numpy().tolist() for content in GOOD]


def test_the_reader_says_what_it_cannot_decode():
    with pytest.raises(tf.errors.InvalidArgumentError, match="be decoded"):
        decode_image(b"hello")
    with pytest.raises(ShardmillError, match='Did you mean "channels"'):
        DecodeImages(8, chanels=1)
    with pytest.raises(ShardmillError, match='no feature "image"'):
        DecodeImages(8)({"photo": JPEG})


def test_a_cut_jpeg_is_refused_without_the_decoders_logging(capfd):
    thumbnail = b"\xff\xd8\xff\xfe" + struct.pack(">H", len(JPEG) + 2) + JPEG
    for content in (JPEG[:-200], JPEG[:-2] + bytes(50), thumbnail + JPEG[2:-200]):
        with pytest.raises(tf.errors.InvalidArgumentError, match="not a whole JPEG"):
            decode_image([JPEG, content, JPEG], 8)
    assert "JPEG data" not in capfd.readouterr().err


def test_autograph_leaves_the_readers_decoding_alone(monkeypatch):
    monkeypatch.setenv("AUTOGRAPH_STRICT_CONVERSION", "1")
    files = tf.data.Dataset.from_tensors(JPEG)
    for function in (DecodeImages(8), lambda content: decode_image(content, 8)):
        assert next(iter(files.map(function))).shape == (8, 8, 3)


def test_a_gifs_transparent_pixels_are_opaque_black():
    image = picture().quantize(8)
    found = decode_image(encoded(image, "GIF", transparency=0), channels=4).numpy()
    assert np.unique(found[np.asarray(image) == 0], axis=0).tolist() == [[0, 0, 0, 255]]
