"""Times a build of resized JPEGs beside a Pillow loop: `python -m benchmarks.images`.

Both sides run as commands, so each time includes starting Python and importing TensorFlow. Both
read the same folders, turn and resize each image, and write GZIP TFRecords of raw pixels. With
`--shards`, the same images are built from folders and from WebDataset shards instead.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

import shardmill
from benchmarks.measuring import Cost, measure
from shardmill.graphs.tensorflow_import import tensorflow

SIDE = 224
TARGET = 1.5
_CLASSES = 10
# The commonest size in ImageNet, as (width, height).
_PHOTO = (500, 375)
# The builds that memory is compared between differ by this factor.
_FEWER = 4
# The two resizers round differently.
_TOLERANCE = 2


def run(folder: Path, count: int = 5000) -> dict[str, Any]:
    """Works in `folder`, and returns the figures. Raises if the two sides wrote unlike values."""
    generate(folder / "all", count)
    generate(folder / "few", count // _FEWER)
    loop_file = folder / "loop.tfrecord.gz"
    loop = measure([sys.executable, "-m", "benchmarks.images", "--loop", folder / "all", loop_file])
    ours, fewer = _build(folder, "all"), _build(folder, "few")
    return {
        "images": count,
        "seconds": {"shardmill": round(ours.seconds, 1), "pillow loop": round(loop.seconds, 1)},
        "times_as_fast": round(loop.seconds / ours.seconds, 2),
        "target": TARGET,
        "peak_gb_by_images": {
            count // _FEWER: round(fewer.peak_bytes / 1e9, 2),
            count: round(ours.peak_bytes / 1e9, 2),
        },
        "written_mb": {
            "shardmill": sum(
                Path(f).stat().st_size for f in shardmill.open(folder / "all-built").files()
            )
            // 10**6,
            "pillow loop": loop_file.stat().st_size // 10**6,
        },
        "largest_pixel_difference": _compare(folder / "all-built", loop_file, count),
    }


def run_shards(folder: Path, count: int = 5000, pairs: int = 3) -> dict[str, Any]:
    import webdataset

    generate(folder / "all", count)
    (folder / "shards").mkdir()
    with webdataset.ShardWriter(f"{folder}/shards/%04d.tar", maxcount=1000, verbose=0) as writer:
        for path in sorted(folder.glob("all/*/*.jpg")):
            writer.write({"__key__": path.stem, "jpg": path.read_bytes(), "txt": path.parent.name})
    runs = [(_build(folder, "all"), _build(folder, "shards", "jpg")) for _ in range(pairs)]
    built = (shardmill.open(folder / f"{name}-built").rows() for name in ("all", "shards"))
    for ours, theirs in zip(*built, strict=True):
        if (ours["image"] != theirs["jpg"]).any():
            raise AssertionError(f"The two builds differ in {ours['path']}.")
    return {
        "images": count,
        "seconds_of_folders_and_shards": [[round(cost.seconds, 1) for cost in run] for run in runs],
        "times_as_long": [round(shards.seconds / folders.seconds, 2) for folders, shards in runs],
    }


def generate(folder: Path, count: int) -> None:
    """Writes `count` JPEGs, in one folder for each class.

    They are crops of a texture with detail at every scale, which compresses about as photographs
    do.
    """
    random, (width, height) = np.random.default_rng(0), _PHOTO
    texture = np.full((2048, 2048, 3), 128.0)
    for cells in (8, 32, 128, 512, 2048):
        noise = Image.fromarray(random.integers(0, 256, (cells, cells, 3), np.uint8))
        layer = np.asarray(noise.resize((2048, 2048), Image.Resampling.BICUBIC))
        texture += (layer - 128.0) * 1.2 / cells**0.3
    whole = Image.fromarray(texture.clip(0, 255).astype(np.uint8))
    for number in range(count):
        left, top = random.integers(0, 2048 - width, 2).tolist()
        path = folder / f"class-{number % _CLASSES}" / f"{number:06}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        whole.crop((left, top, left + width, top + height)).save(path, quality=90)


def pillow_loop(folder: Path, output: Path) -> None:
    """The usual script, with Pillow's fast JPEG reduction and GZIP's fastest level."""
    tf = tensorflow()
    options = tf.io.TFRecordOptions("GZIP", compression_level=1)
    with tf.io.TFRecordWriter(str(output), options) as writer:
        for path in sorted(folder.glob("*/*.jpg")):
            with Image.open(path) as image:
                image.draft("RGB", (2 * SIDE, 2 * SIDE))
                ImageOps.exif_transpose(image, in_place=True)
                coloured = image if image.mode == "RGB" else image.convert("RGB")
                pixels = coloured.resize((SIDE, SIDE), Image.Resampling.BILINEAR).tobytes()
            example = tf.train.Example()
            values = {"image": pixels, "label": path.parent.name.encode(), "path": bytes(path)}
            for name, value in values.items():
                example.features.feature[name].bytes_list.value.append(value)
            writer.write(example.SerializeToString())


def _build(folder: Path, name: str, feature: str = "image") -> Cost:
    spec = {
        "source": name,
        "transforms": {feature: [{"decode_image": {"size": [SIDE, SIDE], "channels": 3}}]},
    }
    (path := folder / f"{name}.yaml").write_text(json.dumps(spec))
    output = folder / f"{name}-built"
    return measure(
        [sys.executable, "-m", "shardmill", "build", path, "--output", output, "--force"]
    )


def _compare(built: Path, loop_file: Path, count: int) -> int:
    tf, largest, seen = tensorflow(), 0, 0
    records = tf.data.TFRecordDataset(str(loop_file), "GZIP").as_numpy_iterator()
    for row, record in zip(shardmill.open(built).rows(), records, strict=True):
        feature = tf.train.Example.FromString(record).features.feature
        theirs = {name: feature[name].bytes_list.value[0] for name in feature}
        pixels = np.frombuffer(theirs["image"], np.uint8).reshape(SIDE, SIDE, 3)
        largest = max(largest, int(np.abs(row["image"].astype(np.int16) - pixels).max()))
        is_same_file = Path(theirs["path"].decode()).name == Path(row["path"]).name
        if not is_same_file or row["label"] != theirs["label"].decode() or largest > _TOLERANCE:
            raise AssertionError(f"The two sides wrote different values for {row['path']}.")
        seen += 1
    if seen != count:
        raise AssertionError(f"{seen} of {count} images were written.")
    return largest


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=5000)
    parser.add_argument("--shards", action="store_true")
    parser.add_argument("--loop", nargs=2, type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.loop:
        pillow_loop(*arguments.loop)
        return
    with tempfile.TemporaryDirectory() as folder:
        chosen = run_shards if arguments.shards else run
        print(json.dumps(chosen(Path(folder), arguments.images), indent=2))


if __name__ == "__main__":
    main()
