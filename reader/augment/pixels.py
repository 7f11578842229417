"""Decodes image files with Pillow, for readers that have no TensorFlow or that fork.

It places pixels as `graphs/images/` does. Their values may differ by rounding.
"""

import io
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from shardmill.graphs.images.options import JPEG_MARGIN, UNDECODABLE, ImageOptions
from shardmill.schemas.errors import DataError

_FORMATS = ("JPEG", "PNG", "GIF", "WEBP", "BMP")
_ORIENTATION_TAG = 0x0112


class Pixels(np.ndarray):
    """An array that also answers `numpy()`, for programs that expect one of TensorFlow's."""

    def numpy(self) -> np.ndarray:
        return np.asarray(self)


def decoded_by_pillow(contents: Any, options: ImageOptions) -> np.ndarray:
    """Of one file's bytes, or of a vector of them. With no `size`, a vector gives a vector."""
    if isinstance(contents, bytes):
        return _pixels(contents, options).view(Pixels)
    each = (*options.size, options.channels) if options.size else ()
    found = np.empty((len(contents), *each), np.uint8 if each else object)
    for at, content in enumerate(contents):
        found[at] = _pixels(content, options)
    return found.view(Pixels)


def _pixels(content: bytes, options: ImageOptions) -> np.ndarray:
    try:
        image: Any = Image.open(io.BytesIO(content), formats=_FORMATS)
        if image.width * image.height <= options.pixel_limit:
            return np.atleast_3d(np.array(_finished(_resized(image, options), options)))
        reason, fix = options.too_large
    except Exception:  # Pillow's decoders raise all kinds for a damaged file.
        reason, fix = UNDECODABLE
    raise DataError(f"A file {reason}; {fix}.")


def _resized(image: Any, options: ImageOptions) -> Image.Image:
    """The upright picture as RGB or RGBA, before any padding."""
    mode = "RGBA" if options.channels == 4 or options.background else "RGB"
    if not options.size:
        return ImageOps.exif_transpose(_converted(image, mode))
    stored, is_turned = (
        np.array(image.size, float),
        image.getexif().get(_ORIENTATION_TAG) in (5, 6, 7, 8),
    )
    made = np.array(options.size if is_turned else options.size[::-1], float)
    scale = made / stored
    if options.resize == "crop":
        scale[:] = scale.max()
    elif options.resize == "pad":
        made = np.maximum(np.round(stored * scale.min()), 1)
        scale = made / stored
    shift = (made - stored * scale) / 2
    if options.method == "nearest":
        image = _converted(image, mode)
        across, down = (
            np.clip(((np.arange(size) + 0.5 - move) / factor).astype(int), 0, int(most) - 1)
            for size, move, factor, most in zip(made, shift, scale, stored, strict=True)
        )
        resized = Image.fromarray(np.asarray(image)[down][:, across])
        resized.info = image.info
        return ImageOps.exif_transpose(resized)
    ratio = max(r for r in (1, 2, 4, 8) if r == 1 or scale.max() * r * JPEG_MARGIN <= 1)
    reduced = image.draft(None, (max(1, image.width // ratio), max(1, image.height // ratio)))
    scale *= stored[0] / reduced[1][2] if reduced else 1
    box = np.clip(np.append(-shift / scale, (made - shift) / scale), 0, image.size * 2)
    method = Image.Resampling[options.method.upper()]
    image = _converted(image, mode).resize(tuple(made.astype(int).tolist()), method, tuple(box))
    return ImageOps.exif_transpose(image)


def _converted(image: Any, mode: str) -> Any:
    if image.mode.startswith("I"):  # Of 16 bits, the high byte stays.
        info, image = image.info, Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        image.info = info
    return image if image.mode == mode else image.convert(mode)


def _finished(image: Image.Image, options: ImageOptions) -> Image.Image:
    """With the background, the padding and the channels that the options ask for."""
    if options.background:
        below = Image.new("RGBA", image.size, (*options.background, 255))
        image = Image.alpha_composite(below, image).convert("RGB")
    if options.size and options.resize == "pad":
        canvas = Image.new(image.mode, options.size[::-1], options.background or 0)
        canvas.paste(
            image,
            (round((canvas.width - image.width) / 2), round((canvas.height - image.height) / 2)),
        )
        image = canvas
    return image.convert("L") if options.channels == 1 else image
