"""The row for one image of a COCO file. Each key of its annotations is a list under `objects`."""

from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import urlsplit

import numpy as np
import pyarrow as pa

from shardmill.records.files import storage
from shardmill.schemas.columns.parts import contiguous
from shardmill.schemas.columns.tensor_columns import dense_column, field_for
from shardmill.schemas.dtypes import FLOAT32
from shardmill.schemas.errors import printable, quoted
from shardmill.schemas.features import Feature
from shardmill.sources.formats.json_files import parse_value
from shardmill.sources.media import Loader

IMAGE, OBJECTS = "image", "objects"
_TAKEN = ("image_id", "segmentation")
_IDS = ("id", "category_id")
_BOXES = Feature("", FLOAT32, shape=(None, 4))
# COCO's own keys have one type in every file, whatever values a file happens to have.
_TYPES = {
    "label": pa.large_string(),
    "area": pa.float32(),
    "iscrowd": pa.bool_(),
    "polygons": pa.large_list(pa.large_list(pa.float32())),
    "rle": pa.large_list(pa.int64()),
}


def row_of(
    line: bytes, loader: Loader | None, folder: str, categories: Mapping[str, Any]
) -> dict[str, Any]:
    """Parses a line that holds an image's entry and its annotations, and loads the image.

    Raises ValueError, with the reason, if the row has a fault.
    """
    image, annotations = parse_value(line)
    if image.keys() & {IMAGE, OBJECTS}:
        raise ValueError(f'its entry may have no key "{IMAGE}" or "{OBJECTS}"')
    path = _picture_path(image, folder)
    try:
        content = loader and loader.load(path)
        objects = [_object(entry, image, categories) for entry in annotations]
    except ValueError as error:
        hint = "" if not loader or storage.exists(path) else "; `images` names the pictures' folder"
        raise ValueError(f"{printable(storage.shown(path))}: {error}{hint}") from None
    if len({entry.get("bbox") is None for entry in objects}) > 1:
        raise ValueError(
            f"{printable(storage.shown(path))}: only some of its annotations have a box"
        )
    return {IMAGE: content, **image, OBJECTS: objects}


def _picture_path(image: Mapping[str, Any], folder: str) -> str:
    """Where an image's picture is. A `coco_url` only names it, and is never fetched."""
    if isinstance(name := image.get("file_name"), str):
        return storage.locate(name.replace("\\", "/"), folder)
    if not isinstance(url := image.get("coco_url"), str):
        raise ValueError('its entry needs a "file_name" or a "coco_url"')
    # One file of LVIS has pictures from both train2017/ and val2017/.
    parts = [part for part in urlsplit(url).path.split("/") if part.strip(".")]
    nested = storage.join(folder, *parts[-2:])
    return nested if storage.is_file(nested) else storage.join(folder, *parts[-1:])


def typed(table: pa.Table, keys: Sequence[str]) -> pa.Table:
    """Turns the lists of objects into aligned lists, with COCO's own keys in their fixed types.

    `keys` are those that any of the file's annotations has.
    """
    lists = contiguous(table[OBJECTS])
    entries, offsets = lists.flatten(), lists.offsets
    members = dict(zip(entries.type.names, entries.flatten(), strict=True)) if len(entries) else {}
    fields, columns = [], []
    for key in dict.fromkeys(["bbox", *_TYPES, *(key for key in keys if key not in _TAKEN)]):
        values = members.get(key, pa.nulls(len(entries), pa.int64() if key in _IDS else None))
        own = pa.LargeListArray.from_arrays(
            offsets, values.cast(_TYPES.get(key, values.type), False)
        )
        if key == "bbox":
            boxes = [np.array([box for box in row if box], np.float32) for row in own.to_pylist()]
            own = dense_column(_BOXES, [each.reshape(-1, 4) for each in boxes])
        fields.append(field_for(_BOXES, key) if key == "bbox" else pa.field(key, own.type))
        columns.append(own)
    objects = pa.StructArray.from_arrays(columns, fields=fields)
    return table.set_column(table.column_names.index(OBJECTS), OBJECTS, objects)


def _object(entry: dict[str, Any], image: Mapping[str, Any], categories: Mapping[str, Any]) -> Any:
    """Converts one annotation to an entry of `objects`, with its label, box and mask."""
    where = f"the annotation {entry.get('id', '')}".rstrip()
    own = {key: value for key, value in entry.items() if key not in _TAKEN}
    if "category_id" in entry:
        own["label"] = categories.get(str(entry["category_id"]))
        if not isinstance(own["label"], str):
            raise ValueError(f"{where} has the category {entry['category_id']}, which has no name")
    shape = entry.get("segmentation") or []
    try:
        own |= {"polygons": [], "rle": [], "iscrowd": bool(int(entry.get("iscrowd") or 0))}
        if entry.get("bbox") not in (None, []):
            x, y, width, height = map(float, entry["bbox"])
            own["bbox"] = [x, y, width, height]
        if entry.get("area") is not None:
            own["area"] = float(entry["area"])
        if not isinstance(shape, dict):
            own["polygons"] = [list(map(float, polygon)) for polygon in shape]
            return _with_box(own, 0)
        counts = shape["counts"]
        own["rle"] = _run_lengths(counts) if isinstance(counts, str) else list(map(int, counts))
        size = list(shape["size"])
    except (ValueError, TypeError, KeyError):
        raise ValueError(
            f"{where} needs a box of four numbers, and polygons or run lengths as COCO writes "
            f"them: {quoted(entry, 200)}"
        ) from None
    if size != [image.get("height"), image.get("width")] or sum(own["rle"]) != np.prod(size):
        raise ValueError(f"{where} has a mask that doesn't cover the image's height and width")
    return _with_box(own, size[0])


def _with_box(own: dict[str, Any], height: int) -> dict[str, Any]:
    """An object whose `bbox` is `[]` gets the bounds of its outline or mask, as in pycocotools.

    With neither it gets a box of no size, which keeps the image's lists aligned.
    """
    if own.get("bbox") != []:
        return own
    corners = [np.reshape(polygon, (-1, 2)) for polygon in own["polygons"]]
    ends = np.cumsum(own["rle"], dtype=np.int64)
    for start, stop in zip(ends[::2], ends[1::2], strict=False):
        if stop > start:
            (left, top), (right, bottom) = divmod(start, height), divmod(stop - 1, height)
            top, bottom = (top, bottom) if left == right else (0, height - 1)
            corners.append(np.array([[left, top], [right + 1, bottom + 1]]))
    points = np.concatenate([np.empty((0, 2)), *corners])
    box = [*points.min(axis=0), *np.ptp(points, axis=0)] if len(points) else [0] * 4
    return own | {"bbox": list(map(float, box))}


def _run_lengths(packed: str) -> list[int]:
    """Unpacks COCO's compressed counts.

    A number is groups of five bits, the lowest first, each in a character from `0` on. The sixth
    bit says that more follow. From the fourth on, a number is the change from two places before.
    """
    counts: list[int] = []
    number = shift = 0
    for group in (ord(character) - ord("0") for character in packed):
        number, shift = number | (group & 31) << shift, shift + 5
        if not group & 32:
            number -= (1 << shift) if group & 16 else 0
            counts.append(number + (counts[-2] if len(counts) > 2 else 0))
            number = shift = 0
    return counts
