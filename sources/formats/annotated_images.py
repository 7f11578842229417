"""Notices a folder of pictures whose labels are in annotation files, and not in folders' names."""

import os
import re
from collections.abc import Collection

from shardmill.records.files import storage
from shardmill.sources.format import SourceFile

_YOLO_LINE = re.compile(rb"\d+( +[-\d.e]+){4,}\s*$", re.MULTILINE)
_CONVERT = (
    "which no built-in format reads. For the boxes, convert them to COCO's JSON and set "
    "`format: coco`, or read them with a function of your own and set `format: FILE.py:NAME`"
)


def annotations_of(picture: SourceFile) -> str | None:
    """Says where a picture's annotations are, and how to read them. None if it has none.

    They are looked for beside the picture, and beside each of its folders within the source.
    """
    path = picture.path
    for _ in picture.relative.split("/"):
        folder, child = os.path.split(path)
        names = _names_in(folder)
        others = {name.lower(): storage.join(folder, name) for name in names}
        inner = others.get("annotations") if path != picture.path else None
        for place, own in [(folder, names), *([(inner, _names_in(inner))] if inner else [])]:
            if coco := _coco_file(place, own):
                pictures = storage.shown(os.path.dirname(picture.path))
                return (
                    f"the pictures have COCO annotations. To read them, write `source: "
                    f'{{path: "{storage.shown(coco)}", format: coco, images: "{pictures}"}}`'
                )
            if voc := _first_with(place, own, ".xml", re.compile(rb"<annotation\b")):
                return f"{storage.shown(voc)} is an annotation of Pascal VOC, {_CONVERT}"
        labels = others.get("labels") if child.lower() == "images" else None
        if yolo := labels or _first_with(folder, names, ".txt", _YOLO_LINE):
            return f"{storage.shown(yolo)} holds annotations of YOLO, {_CONVERT}"
        path = folder
    return None


def _names_in(folder: str) -> list[str]:
    return sorted(storage.store_of(folder).names_in(folder)) if storage.is_folder(folder) else []


def _coco_file(folder: str, names: Collection[str]) -> str | None:
    keys = re.compile(rb'"(images|annotations|categories|licenses)"\s*:\s*\[\s*\{')
    return _first_with(folder, names, ".json", keys)


def _first_with(
    folder: str, names: Collection[str], extension: str, mark: re.Pattern[bytes]
) -> str | None:
    """Of a folder's first few files with this extension, the first whose start has `mark`."""
    paths = [storage.join(folder, name) for name in names if name.lower().endswith(extension)]
    files = filter(storage.is_file, paths[:5])
    return next((path for path in files if mark.search(storage.read_range(path, 0, 4096))), None)
