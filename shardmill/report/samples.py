"""The rows that a report shows: some of each split's, and the first rejected ones."""

import base64
import io
import itertools
import json
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageOps

from shardmill.reader.numpy import tables
from shardmill.records.files import storage
from shardmill.records.manifest import Stored
from shardmill.records.names import REJECTS_FILE
from shardmill.schemas.features import Feature
from shardmill.stats.values import id_text

_ROWS = 8
_COLUMNS = 100
_REJECTS = 50
_CHARACTERS = 120
_THUMBNAIL = (160, 160)
# Bytes are decoded only as these, and only up to this size.
_FORMATS = ("JPEG", "PNG", "GIF", "WEBP", "BMP")
_MAX_PIXELS = 50_000_000
_COCO_BOXES = {"objects/bbox": "image"}
_BOX_COLOUR = (0, 255, 0)


@dataclass(frozen=True)
class Cell:
    """One value of a sample row. `text` is None if it is missing; `picture` is a base-64 JPEG."""

    text: str | None
    picture: str | None = None
    is_number: bool = False


@dataclass(frozen=True)
class Sample:
    """Some rows of a split, by their numbers. `left_out` counts the features not shown."""

    names: list[str]
    rows: dict[int, list[Cell]]
    left_out: int

    @property
    def has_pictures(self) -> bool:
        return any(cell.picture for row in self.rows.values() for cell in row)


def sample_of(stored: Stored, split: str, tokens: Mapping[str, Sequence[Any]]) -> Sample:
    """Takes rows from all over a split, since its first ones are often alike."""
    schema, own = stored.manifest.schema, stored.manifest.splits[split]
    names = [name for name in schema.names if name not in own.absent]
    features = [schema[name] for name in names[:_COLUMNS]]
    scalars = [feature.name for feature in features if feature.is_scalar]
    tensors = [feature.name for feature in features if not feature.is_scalar]
    rows, drawn = {}, _COCO_BOXES | (stored.manifest.transform or {}).get("boxes", {})
    for row in np.unique(np.linspace(0, own.rows - 1, _ROWS).astype(np.int64)).tolist():
        where = f"{split}[{row}:{row + 1}]"
        found: dict[str, Any] = {}
        if scalars:
            table = tables.to_arrow(stored, where, scalars)
            found |= {name: _python(table[name][0]) for name in scalars}
        if tensors:
            frame = tables.to_pandas(stored, where, tensors)
            found |= {name: frame[name].iloc[0] for name in tensors}
        boxes = {image: found.get(name) for name, image in drawn.items()}
        rows[row] = [
            _cell(f, found[f.name], tokens.get(f.name, ()), boxes.get(f.name)) for f in features
        ]
    return Sample(names[:_COLUMNS], rows, len(names[_COLUMNS:]))


def rejects_of(stored: Stored) -> list[dict[str, Any]]:
    if f"{stored.manifest.build}/{REJECTS_FILE}" not in stored.manifest.files:
        return []
    with storage.open_read(storage.join(stored.directory, REJECTS_FILE)) as file:
        found = [json.loads(line) for line in itertools.islice(file, _REJECTS)]
    return [reject | {"raw": _cut(reject["raw"] or "")} for reject in found]


def _python(scalar: Any) -> Any:
    try:
        return scalar.as_py()
    except (OverflowError, ValueError):  # Python's dates end before Arrow's do.
        return scalar.value


def _cell(feature: Feature, value: Any, tokens: Sequence[Any], boxes: Any) -> Cell:
    if value is None:
        return Cell(None)
    if tokens and feature.is_scalar:
        return Cell(_cut(id_text(value, tokens)))
    if isinstance(value, bytes):
        return Cell(f"{len(value):,} bytes", _thumbnail(_decoded(value), boxes))
    if isinstance(value, np.ndarray) and value.ndim > 1 and value.size > 16:
        text = " \N{MULTIPLICATION SIGN} ".join(map(str, value.shape))
        return Cell(f"{value.dtype} {text}", _thumbnail(_pixels(value), boxes))
    return Cell(_cut(_text(value)), is_number=feature.is_scalar and feature.dtype.is_number)


def _text(value: Any) -> str:
    if hasattr(value, "dense_shape"):
        return f"{len(value.values):,} values in {_text(value.dense_shape)}"
    if isinstance(value, np.ndarray | list):
        return f"[{', '.join(map(_text, value[:12]))}{', …' * (len(value) > 12)}]"
    if isinstance(value, float | np.floating):
        return f"{value:.7g}"
    return "null" if value is None or value is np.ma.masked else _cut(str(value))


def _cut(text: str) -> str:
    return text if len(text) <= _CHARACTERS else text[: _CHARACTERS - 1] + "…"


def _decoded(content: bytes) -> Image.Image | None:
    try:
        with warnings.catch_warnings(action="ignore"):
            image: Image.Image = Image.open(io.BytesIO(content), formats=_FORMATS)
            if image.width * image.height > _MAX_PIXELS:
                return None
            longest = max(image.size)
            image.draft("RGB", _THUMBNAIL)
            image = ImageOps.exif_transpose(image)
            if image.mode == "I;16":  # `convert` would clip the samples, and show only white.
                image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            image.info["longest"] = longest  # Boxes are in the pixels of the whole image.
            return image.convert("RGB")
    except Exception:  # Pillow raises all kinds for a damaged file, or for its EXIF data alone.
        return None


def _pixels(array: np.ndarray) -> Image.Image | None:
    """An array as an image, if it is shaped like one. Floats are stretched to fill the range."""
    is_grey = array.ndim == 2 and array.dtype == np.uint8
    is_picture = is_grey or (array.ndim == 3 and array.shape[2] in (1, 3, 4))
    if not is_picture or min(array.shape[:2]) < 8 or array.dtype.kind not in "uif":
        return None
    if array.dtype != np.uint8:
        numbers = np.nan_to_num(array.astype(np.float64), posinf=0, neginf=0)
        array = ((numbers - numbers.min()) / (np.ptp(numbers) or 1) * 255).astype(np.uint8)
    return Image.fromarray(array[..., 0] if array.shape[2:] == (1,) else array).convert("RGB")


def _thumbnail(image: Image.Image | None, boxes: Any) -> str | None:
    if image is None:
        return None
    longest = image.info.get("longest", max(image.size))
    image.thumbnail(_THUMBNAIL)
    for box in [boxes, *boxes] if isinstance(boxes, np.ndarray | list) else ():  # One, or a list.
        if isinstance(box, np.ndarray) and box.shape == (4,) and box.dtype.kind in "uif":
            x, y, width, height = np.nan_to_num(box) * (max(image.size) / longest)
            if min(width, height) > 0:
                ImageDraw.Draw(image).rectangle((x, y, x + width, y + height), None, _BOX_COLOUR, 2)
    image.save(content := io.BytesIO(), "JPEG", quality=82)
    return base64.b64encode(content.getvalue()).decode()
