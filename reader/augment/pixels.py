"""Decodes image files with Pillow and NumPy, for readers that have no TensorFlow or that fork.

Each step repeats the float32 arithmetic of `graphs/images/decoding.py`, so that a model sees the
same pixels in training and in serving. Pillow's own resizing differs in an eighth of them.
"""

import functools
import io
from typing import Any

import numpy as np
from PIL import Image

from shardmill.graphs.images.options import JPEG_MARGIN, LUMA, UNDECODABLE, ImageOptions
from shardmill.graphs.images.placement import REVERSED
from shardmill.schemas.errors import DataError

_FORMATS = ("JPEG", "PNG", "GIF", "WEBP", "BMP")
_RADII = {"bilinear": 1, "bicubic": 2, "lanczos": 3}
_ORIENTATION_TAG = 0x0112


class Pixels(np.ndarray):
    """An array that also answers `numpy()`, for programs that expect one of TensorFlow's."""

    def numpy(self) -> np.ndarray:
        return np.asarray(self)


def decoded_by_pillow(contents: Any, options: ImageOptions) -> np.ndarray:
    """Decodes one file's bytes, or a vector of files, to uint8 pixels.

    With no `size`, a vector of files gives an object array of images.
    """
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
            return _placed(image, options)
        reason, fix = options.too_large
    except Exception:  # Pillow's decoders raise all kinds for a damaged file.
        reason, fix = UNDECODABLE
    raise DataError(f"A file {reason}; {fix}.")


def _placed(image: Any, options: ImageOptions) -> np.ndarray:
    """An opened image's pixels: resized, coloured, turned upright and padded."""
    orientation = image.getexif().get(_ORIENTATION_TAG)
    orientation = orientation if orientation in range(1, 9) else 1
    if options.size:
        pixels = _resized(image, options.size[:: -1 if orientation > 4 else 1], options)
    else:
        pixels = _samples(image, options)
    pixels = np.flip(_coloured(pixels, options), tuple(np.flatnonzero(REVERSED[orientation])))
    pixels = pixels.swapaxes(0, 1) if orientation > 4 else pixels
    if options.resize != "pad":
        return np.array(pixels)
    spare = np.subtract(options.shape[:2], pixels.shape[:2])  # type: ignore[arg-type]
    top, left = np.round(spare / 2).astype(int)
    colour = _coloured(np.zeros((1, 1, 4), np.uint8), options) if options.background else 0
    canvas = np.full(pixels.shape + np.append(spare, 0), colour, np.uint8)
    canvas[top : top + pixels.shape[0], left : left + pixels.shape[1]] = pixels
    return canvas


def _samples(image: Any, options: ImageOptions) -> np.ndarray:
    """An image's pixels as RGB, or as RGBA where transparency matters."""
    if image.mode.startswith("I"):  # Of 16 bits, the high byte stays.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    mode = "RGBA" if options.channels == 4 or options.background else "RGB"
    return np.asarray(image if image.mode == mode else image.convert(mode))


def _resized(image: Any, size: tuple[int, ...], options: ImageOptions) -> np.ndarray:
    stored, made = np.array(image.size[::-1], float), np.array(size, float)
    scale = made / stored
    if options.resize == "crop":
        scale[:] = scale.max()
    elif options.resize == "pad":
        made = np.maximum(np.round(stored * scale.min()), 1)
        scale = made / stored
    shift = (made - stored * scale) / 2
    if options.method == "nearest":
        pixels = _samples(image, options)
        for axis in (0, 1):
            centres = (np.arange(made[axis]) + 0.5 - shift[axis]) / scale[axis]
            pixels = pixels.take(centres.astype(int), axis, mode="clip")
        return pixels
    ratio = max(r for r in (1, 2, 4, 8) if r == 1 or scale.max() * r * JPEG_MARGIN <= 1)
    if ratio > 1 and image.draft(None, (image.width // ratio, image.height // ratio)):
        scale *= ratio
    pixels = _samples(image, options)
    if has_alpha := pixels.shape[2] == 4:
        pixels = pixels.astype(np.float32)
        pixels[:, :, :3] *= pixels[:, :, 3:]
    for axis in (0, 1):
        places, weights = _taps(
            len(pixels), int(made[axis]), scale[axis], shift[axis], options.method
        )
        total = np.zeros((int(made[axis]), *pixels.shape[1:]), np.float32)
        for place, weight in zip(places, weights, strict=True):
            total += weight[:, None, None] * pixels[place]
        pixels = np.ascontiguousarray(total.swapaxes(0, 1))
    if has_alpha:
        pixels[:, :, :3] /= np.maximum(pixels[:, :, 3:], 1e-3)
    return pixels


@functools.lru_cache(256)
def _taps(
    length: int, size: int, scale: float, shift: float, method: str
) -> tuple[np.ndarray, np.ndarray]:
    """The resampling filter that turns `length` lines of pixels into `size` lines.

    Returns the input lines that each output line is a weighted sum of, and their weights, both as
    [taps, size].
    """
    step = np.float32(1 / float(np.float32(scale)))
    width = max(step, np.float32(1))
    centres = (np.arange(size, dtype=np.float32) + 0.5) * step - step * np.float32(shift)
    reach = _RADII[method] * width
    first = np.ceil(centres - reach - 0.5).clip(0, length - 1)
    last = np.floor(centres + reach - 0.5).clip(0, length - 1)
    places = first + np.arange((last - first).max() + 1, dtype=np.float32)[:, None]
    x = np.abs((places + 0.5 - centres) * (1 / width))
    if method == "bilinear":
        weights = np.maximum(1 - x, 0)
    elif method == "bicubic":
        weights = np.where(x >= 1, ((2.5 - 0.5 * x) * x - 4) * x + 2, (1.5 * x - 2.5) * x * x + 1)
    else:
        pi, away = np.float32(np.pi), np.maximum(x, 1e-3)
        one, third = (np.sin(own, dtype=float).astype(np.float32) for own in (pi * x, pi * x / 3))
        weights = np.where(x <= 1e-3, 1, 3 * one * third / (pi * pi * away * away))
    weights = weights * ((places <= last) & (x <= _RADII[method]))
    return np.minimum(places, last).astype(int), weights * (1 / weights.cumsum(axis=0)[-1])


def _coloured(pixels: np.ndarray, options: ImageOptions) -> np.ndarray:
    if options.background:
        below, pixels = np.array(options.background, np.float32), pixels.astype(np.float32)
        pixels = (pixels[:, :, :3] - below) * (pixels[:, :, 3:] * (1 / 255)) + below
    if options.channels == 1:
        red, green, blue = np.split(pixels * np.array(LUMA, np.float32), 3, 2)
        pixels = red + green + blue
    return pixels if pixels.dtype == np.uint8 else (pixels + 0.5).clip(0, 255).astype(np.uint8)
