"""The one image decoder, which builds, readers and exported models all run."""

import functools
import threading
from typing import Any

import numpy as np

from shardmill.graphs.images.headers import JPEG, WEBP, read_headers
from shardmill.graphs.images.options import JPEG_MARGIN, LUMA, ImageOptions
from shardmill.graphs.images.placement import margins, nearest, placement_of, turned, upright
from shardmill.graphs.tensorflow_import import tensorflow
from shardmill.graphs.values import Tensor

_KERNELS = {"bilinear": "triangle", "bicubic": "keyscubic", "lanczos": "lanczos3"}

_lock = threading.Lock()
_decoders: dict[tuple[Any, ...], Any] = {}


def decoder(options: ImageOptions) -> Any:
    """A tf.function that decodes a batch of image files, traced once for each set of options.

    It takes the files' bytes and a mask of the rows that have a file. It returns the flat pixels of
    all images, each image's shape, and a mask for each of `options.refusals`. A refused file gives
    black pixels. Damage beyond a file's header raises an error.
    """
    tf = tensorflow()
    key = tuple(getattr(options, name) for name in ImageOptions.model_fields)
    with _lock:
        if key not in _decoders:
            signature = [tf.TensorSpec([None], tf.string), tf.TensorSpec([None], tf.bool)]
            _decoders[key] = tf.function(
                lambda contents, there: _decode_all(options, contents, there),
                signature,
                autograph=False,
            )
            _decoders[key].get_concrete_function()
        return _decoders[key]


def _decode_all(options: ImageOptions, contents: Tensor, there: Tensor) -> tuple[Tensor, ...]:
    tf, headers = tensorflow(), read_headers(contents)
    _, wanted, made, scale, shift, unknown, too_large = placement_of(headers, options)
    is_good = ~(unknown | too_large)
    is_jpeg = (headers.kind == JPEG) & (options.method != "nearest")
    fits = tf.reduce_max(scale, 1, keepdims=True) * np.array([2.0, 4, 8]) * JPEG_MARGIN <= 1
    halvings = tf.reduce_sum(tf.cast(fits & is_jpeg[:, None], tf.int32), 1)
    scale *= tf.gather(np.array([1.0, 2, 4, 8]), halvings)[:, None]
    kinds = tf.cast(headers.kind, tf.int32) * tf.cast(is_good, tf.int32)
    branches = tf.where(halvings > 0, WEBP + halvings, kinds) * tf.sign(kinds)
    made, rows = tf.cast(made, tf.int32), tf.where(there)[:, 0]
    count = tf.size(rows)

    def add(number: Tensor, found: Tensor) -> tuple[Tensor, Tensor]:
        content, branch, size, factor, move, orientation = (
            tf.gather(column, tf.gather(rows, number))
            for column in (contents, branches, made, scale, shift, headers.orientation)
        )
        pixels = _decode(content, branch, options)
        if options.size:
            pixels = _resized(pixels, size, factor, move, options)
        else:
            # Fails for a file whose pixels are not those that its header announced.
            pixels = tf.reshape(pixels, tf.concat([size, [_decoded_channels(options)]], 0))
            pixels = _coloured(pixels, options)
        pixels = upright(pixels, orientation)
        pixels = _padded(pixels, options) if options.resize == "pad" else pixels
        return number + 1, found.write(number, tf.reshape(pixels, [-1]))

    found = tf.TensorArray(tf.uint8, count + 1, infer_shape=False, element_shape=[None])
    found = found.write(count, tf.zeros([0], tf.uint8))
    _, found = tf.while_loop(lambda n, _: n < count, add, (0, found), parallel_iterations=1)
    shapes = tf.pad(
        tf.cast(turned(wanted, headers), tf.int64), [[0, 0], [0, 1]], "constant", options.channels
    )
    return found.concat(), shapes * tf.cast(there, tf.int64)[:, None], unknown, too_large


def _decoded_channels(options: ImageOptions) -> int:
    return 4 if options.channels == 4 or options.background else 3


def _decode(content: Tensor, branch: Tensor, options: ImageOptions) -> Tensor:
    """One file's pixels as RGB, or as RGBA where transparency matters."""
    tf, depth = tensorflow(), _decoded_channels(options)

    def opaque(pixels: Tensor) -> Tensor:
        return pixels if depth == 3 else tf.pad(pixels, [[0, 0], [0, 0], [0, 1]], "constant", 255)

    def first_frame(channels: int) -> Tensor:
        pixels = tf.raw_ops.DecodeImage(
            contents=content, channels=channels, expand_animations=False
        )
        return tf.ensure_shape(pixels, [None, None, channels or None])

    def jpeg(ratio: int) -> Tensor:
        return opaque(tf.io.decode_jpeg(content, 3, ratio, dct_method="INTEGER_ACCURATE"))

    def png() -> Tensor:
        pixels = first_frame(depth)
        if depth == 3:
            return pixels
        # Where TensorFlow adds alpha to a file of under 8 bits a sample, opaque is 1, 3 or 15.
        bits = tf.io.decode_raw(tf.strings.substr(content, 24, 1), tf.uint8)[0]
        most = tf.bitwise.right_shift(tf.constant(255, tf.uint8), 8 - tf.minimum(bits, 8))
        is_opaque = tf.reduce_all(pixels[:, :, 3] == most)
        return tf.maximum(pixels, tf.cast(is_opaque, tf.uint8) * [0, 0, 0, 255])

    def palette_bmp() -> Tensor:
        start = 14 + tf.io.decode_raw(tf.strings.substr(content, 14, 4), tf.int32)[0]
        table = tf.io.decode_raw(
            tf.strings.substr(content, start, 1024), tf.uint8, fixed_length=1024
        )
        colours = tf.reshape(table, [256, 4])[:, 2::-1]
        return opaque(tf.gather(colours, tf.cast(first_frame(0)[:, :, 0], tf.int32)))

    def webp() -> Tensor:
        pixels = first_frame(0)
        return (pixels if depth == 3 else opaque(pixels))[:, :, :depth]

    # In the order of the formats' numbers, and then the reduced JPEGs.
    decoders = [
        lambda: tf.zeros([1, 1, depth], tf.uint8),
        functools.partial(jpeg, 1),
        png,
        lambda: opaque(first_frame(3)),
        lambda: opaque(first_frame(3)),
        palette_bmp,
        webp,
        *(functools.partial(jpeg, ratio) for ratio in (2, 4, 8)),
    ]
    return tf.ensure_shape(tf.switch_case(branch, decoders), [None, None, depth])


def _resized(
    pixels: Tensor, size: Tensor, scale: Tensor, shift: Tensor, options: ImageOptions
) -> Tensor:
    """Resizes an image, so that a point at `x` moves to `x * scale + shift`."""
    tf = tensorflow()
    if options.method == "nearest":
        return _coloured(nearest(pixels, size, scale, shift), options)
    if has_alpha := _decoded_channels(options) == 4:
        # The colour of a transparent pixel must not bleed into its neighbours.
        colours, alpha = tf.split(tf.cast(pixels, tf.float32), [3, 1], 2)
        pixels = tf.concat([colours * alpha, alpha], 2)
    # The op is several times faster down an image than across it. So each axis takes its turn as
    # the height of an image that is one pixel wide, with all else as that pixel's channels.
    scale, shift = tf.cast(scale, tf.float32), tf.cast(shift, tf.float32)
    depth = _decoded_channels(options)
    height, width, _ = tf.unstack(tf.shape(pixels))
    for axis, length, columns in ((0, height, width * depth), (1, width, size[0])):
        pixels = tf.raw_ops.ScaleAndTranslate(
            images=tf.reshape(pixels, [1, length, 1, -1]),
            size=[size[axis], 1],
            scale=[scale[axis], 1.0],
            translation=[shift[axis], 0.0],
            kernel_type=_KERNELS[options.method],
        )
        pixels = tf.transpose(tf.reshape(pixels, [-1, columns]))
    pixels = tf.reshape(pixels, [size[0], size[1], depth])
    if has_alpha:
        colours, alpha = tf.split(pixels, [3, 1], 2)
        pixels = tf.concat([colours / tf.maximum(alpha, 1e-3), alpha], 2)
    return _coloured(pixels, options)


def _coloured(pixels: Tensor, options: ImageOptions) -> Tensor:
    """Converts pixels to uint8, with the channels and background that the options ask for."""
    tf = tensorflow()
    if options.background:
        colours, alpha = tf.split(tf.cast(pixels, tf.float32), [3, 1], 2)
        pixels = (colours - options.background) * (alpha * (1 / 255)) + options.background
    if options.channels == 1:
        red, green, blue = tf.split(tf.cast(pixels, tf.float32) * LUMA, 3, 2)
        pixels = red + green + blue
    if pixels.dtype == tf.uint8:
        return pixels
    pixels += 0.5
    # Only the sharper kernels overshoot.
    is_bounded = options.method in ("bilinear", "nearest")
    return tf.cast(pixels if is_bounded else tf.clip_by_value(pixels, 0, 255), tf.uint8)


def _padded(pixels: Tensor, options: ImageOptions) -> Tensor:
    """Centres an image on a canvas of `options.size` that is black, or the background colour."""
    tf, around = tensorflow(), margins(pixels, options)
    if not options.background:
        return tf.pad(pixels, around)
    colour = _coloured(tf.zeros([1, 1, 4], tf.uint8), options)
    inside = tf.pad(tf.ones_like(pixels[:, :, :1]), around) > 0
    return tf.where(inside, tf.pad(pixels, around), colour)
