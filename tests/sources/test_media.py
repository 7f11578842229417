"""Images and sounds, from folders and from columns of paths."""

import io
import json
import os
import random

import numpy as np
import pytest
import soundfile
from PIL import Image, ImageOps
from scipy import signal
from scipy.io import wavfile

import shardmill
from shardmill.sources.media import Loader
from tests.building import build_file, column, rows_of
from tests.reading import Read
from tests.sources.sample_files import picture, sound, write

LENIENT = {"max_fraction": 1}


def rejects_of(dataset):
    with open(f"{dataset.directory}/rejects.jsonl") as file:
        return [json.loads(line) for line in file]


def _awkward_images():
    turned = Image.Exif()
    turned[0x0112] = 6
    good = {
        "turned.jpg": picture(exif=turned), "cmyk.jpg": picture(mode="CMYK"), "really_png.jpg": picture("PNG"),
        "grey.png": picture("PNG", "L"), "palette.gif": picture("GIF", "P"), "plain.bmp": picture("BMP"),
        "turned.tif": picture("TIFF", exif=turned), "lossless.webp": picture("WEBP", lossless=True),
    }  # fmt: skip
    bad = {
        "cut.jpg": picture()[:-60],
        "cut.png": picture("PNG")[:-40],
        "empty.jpg": b"",
        "page.jpg": b"<html>",
    }
    return good, bad


@pytest.mark.parametrize("when", ["build", "read"])
@pytest.mark.parametrize("source", ["folder", "column"])
@pytest.mark.slow
def test_images_come_out_upright_and_broken_ones_are_rejected_by_path(tmp_path, source, when):
    from shardmill.images import decode_image

    good, bad = _awkward_images()
    write(tmp_path / "d", good | bad)
    spec = {
        "rejects": LENIENT,
        "transforms": {"image": ["decode_image"]} if when == "build" else {},
    }
    if source == "folder":
        built = shardmill.build({"source": str(tmp_path / "d"), **spec}, tmp_path / "out")
    else:
        bad["gone.jpg"] = None
        content = "path,image\n" + "".join(f"{name},d/{name}\n" for name in [*bad, *good])
        built = build_file(tmp_path, content, features={"image": {"file": "image"}}, **spec)
    assert sorted(column(built, "path")) == sorted(good)
    for row in built.rows():
        pixels = row["image"] if when == "build" else decode_image(row["image"]).numpy()
        expected = ImageOps.exif_transpose(Image.open(io.BytesIO(good[row["path"]]))).convert("RGB")
        assert np.abs(pixels.astype(int) - expected).max() <= 2, row["path"]
    named = [
        reject["file"] if source == "folder" else reject["reason"].split(":")[0]
        for reject in rejects_of(built)
    ]
    assert sorted(map(os.path.basename, named)) == sorted(bad)


@pytest.mark.filterwarnings("ignore::UserWarning:PIL")
@pytest.mark.slow
def test_an_image_that_passes_the_check_can_be_decoded_while_reading(tmp_path):
    from shardmill.images import decode_image

    draw, paths = random.Random(0), []
    for number in range(360):
        content = bytearray(picture(["JPEG", "PNG", "GIF", "WEBP", "BMP", "TIFF"][number % 6]))
        if number % 5:
            content[draw.randrange(len(content))] = draw.randrange(256)
        else:
            del content[-draw.randrange(1, 30) :]
        paths.append(f"{write(tmp_path, {str(number): bytes(content)})}/{number}")
    images, faults = Loader("image").column("image", paths)
    assert 50 < len(faults) < 300
    passed = images.drop_null().to_pylist()
    assert decode_image(passed, 4).shape == (360 - len(faults), 4, 4, 3)


def test_spoken_digits_have_the_samples_that_scipy_reads(tmp_path, data):
    found = Read(tmp_path, str(data / "spoken_digits"), source={"pattern": "*_{speaker}_*.wav"})
    assert found.types == {
        "audio": "float32 [?]",
        "label": "string",
        "path": "string",
        "speaker": "string",
    }
    assert (len(found.rows), len(set(found.column("speaker")))) == (18, 6)
    for row in found.rows:
        assert (
            row["audio"] == (wavfile.read(data / "spoken_digits" / row["path"])[1] / 32768).tolist()
        )
    assert "sampled at 8000 Hz" in found.notes


def test_sounds_are_mixed_down_and_resampled_as_scipy_does(tmp_path):
    seconds = np.arange(4410) / 44100
    left, right = (0.3 * np.sin(2 * np.pi * hz * seconds) for hz in (440, 1000))
    stereo = np.stack([left + 0.3 * np.sin(2 * np.pi * 15000 * seconds), right], 1)
    files = {
        "a.flac": sound(stereo, 44100, "FLAC", subtype="PCM_24"),
        "b.wav": sound(stereo, 44100, subtype="FLOAT"),
    }
    folder = write(tmp_path / "d", files)
    expected = signal.resample_poly(stereo, 160, 441)
    for channels, oracle in ((1, expected.mean(1)), (2, expected)):
        for samples in Read(
            tmp_path, folder, source={"sample_rate": 16000, "channels": channels}
        ).column("audio"):
            np.testing.assert_allclose(samples[100:-100], oracle[100:-100], atol=2e-3)


def test_a_sound_that_is_broken_or_of_another_rate_is_rejected_by_path(tmp_path):
    noise = np.random.default_rng(0).uniform(-0.5, 0.5, 9000)
    good = {
        "a.wav": sound(noise),
        "b.mp3": sound(noise, format_="MP3"),
        "c.ogg": sound(noise, format_="OGG"),
    }
    bad = {
        "0.wav": b"junk",
        "cut.flac": sound(noise, format_="FLAC")[:-3000],
        "cut.wav": sound(noise)[:-100],
        "fast.wav": sound(noise, 16000),
    }
    found = Read(tmp_path, write(tmp_path / "d", good | bad), rejects=LENIENT)
    assert found.column("path") == list(good)
    assert [os.path.basename(reject.place) for reject in found.rejects] == list(bad)
    assert "`sample_rate` converts" in found.rejects[-1].reason


def test_splits_of_different_rates_need_a_sample_rate(tmp_path):
    write(tmp_path, {"train/a.wav": sound(np.zeros(9)), "test/a.wav": sound(np.zeros(9), 16000)})
    with pytest.raises(shardmill.ShardmillError, match='8000 Hz, and the split "test" at 16000 Hz'):
        Read(tmp_path, {split: str(tmp_path / split) for split in ("train", "test")})


def test_columns_of_paths_load_sounds_text_and_bytes_after_the_filter(tmp_path, small_pieces):
    write(tmp_path, {"s.wav": sound(np.full(80, 0.5), 16000), "t/é.txt": "héllo"})
    content = (
        f"n,clip,doc,blob\n1,../s.wav,é.txt,{tmp_path}/t/é.txt\n2,gone.wav,gone,gone\n3,,é.txt,\n"
    )
    features = {"clip": {"file": "audio"}, "doc": {"file": "text"}, "blob": {"file": "bytes"}}
    built = build_file(
        tmp_path / "t", content, source={"sample_rate": 8000}, features=features, filter="n != 2"
    )
    first, last = rows_of(built)
    assert (len(first["clip"]), first["doc"], first["blob"]) == (40, "héllo", "héllo".encode())
    assert last == {"n": 3, "clip": None, "doc": "héllo", "blob": None}


@pytest.mark.parametrize("check", [True, False])
def test_an_animated_webp_and_a_pgm_of_sixteen_bits_are_stored_decodably(tmp_path, check):
    from shardmill.images import decode_image

    grey = np.arange(48, dtype=np.uint8).reshape(6, 8) * 5
    first, second = Image.fromarray(grey), Image.fromarray(255 - grey)
    first.save(tmp_path / "a.webp", save_all=True, append_images=[second], lossless=True)
    Image.fromarray(grey.astype(np.uint16) * 257).save(tmp_path / "b.pgm")
    paths = [str(tmp_path / name) for name in ("a.webp", "b.pgm")]
    images, faults = Loader("image", check).column("image", paths)
    assert not faults
    for content in images.to_pylist():
        np.testing.assert_array_equal(decode_image(content)[:, :, 0], grey)


def test_a_jpeg_whose_end_is_zeros_fails_the_check(tmp_path):
    write(tmp_path, {"cut": picture("JPEG")[:-9] + bytes(99), "more": picture("JPEG") + bytes(99)})
    _, faults = Loader("image").column("image", [str(tmp_path / n) for n in ("cut", "more")])
    assert [(fault.row, "cut off" in fault.reason) for fault in faults] == [(0, True)]


def test_an_rf64_sound_that_is_cut_short_is_a_fault(tmp_path):
    soundfile.write(tmp_path / "whole", np.zeros(4000), 8000, format="RF64")
    write(tmp_path, {"cut": (tmp_path / "whole").read_bytes()[:3000]})
    _, faults = Loader("audio").column("audio", [str(tmp_path / n) for n in ("whole", "cut")])
    assert [(fault.row, fault.reason) for fault in faults] == [(1, "the sound is cut short")]


def test_a_condition_that_would_measure_a_path_is_refused_and_a_map_is_the_way(tmp_path):
    write(tmp_path, {"a.txt": b"one", "b.txt": b"a longer text"})
    rows, features = "doc\na.txt\nb.txt\n", {"doc": {"file": "text"}}
    for spec in (
        {"filter": "len(doc) <= 5"},
        {"filter": "contains(lower(doc), 'one')"},
        {"sample": {"fraction": 0.5, "where": "len(doc) > 5"}},
    ):
        with pytest.raises(
            shardmill.ShardmillError, match=r"not loaded yet.*\n.*`features: \[doc\]`"
        ):
            build_file(tmp_path, rows, features=features, **spec)
    size = {"function": lambda t: {"n": list(map(len, t["doc"].to_pylist()))}, "features": ["doc"]}
    built = build_file(tmp_path, rows, features=features, map=size, filter="n <= 5")
    assert column(built, "doc") == ["one"]
