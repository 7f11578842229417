"""Where an image's pixels go when it is turned upright and resized, in TensorFlow ops."""

from typing import NamedTuple

import numpy as np

from shardmill.graphs.images.headers import UNKNOWN, Headers
from shardmill.graphs.images.options import Resizing
from shardmill.graphs.tensorflow_import import tensorflow
from shardmill.graphs.values import Tensor

# For each EXIF orientation, whether stored rows and stored columns are reversed. From 5 on the
# result is transposed too.
REVERSED = np.array([[0, 0], [0, 0], [0, 1], [1, 1], [1, 0], [0, 0], [1, 0], [1, 1], [0, 1]], bool)


class Placement(NamedTuple):
    """How each image of a batch is resized. Sizes and factors are float64 (row, column) pairs.

    Images are resized as they are stored, and turned upright afterwards, when they are small. A
    point at `x` in an image of the size `stored` moves to `x * scale + shift` in an image of the
    size `made`, which is then padded to the size `wanted`. `unknown` and `too_large` mark the files
    that are refused.
    """

    stored: Tensor
    wanted: Tensor
    made: Tensor
    scale: Tensor
    shift: Tensor
    unknown: Tensor
    too_large: Tensor


def placement_of(headers: Headers, options: Resizing) -> Placement:
    """Works out how each image is resized. A refused file is placed as if it were one pixel."""
    tf = tensorflow()
    stored = tf.cast(tf.stack([headers.height, headers.width], 1), tf.float64)
    unknown = headers.kind == UNKNOWN
    too_large = ~unknown & (tf.reduce_prod(stored, 1) > options.pixel_limit)
    stored = tf.where((unknown | too_large)[:, None], tf.ones_like(stored), stored)
    wanted = turned(tf.zeros_like(stored) + options.size, headers) if options.size else stored
    scale, made = wanted / stored, wanted
    if options.resize == "crop":
        scale = tf.ones_like(scale) * tf.reduce_max(scale, 1, keepdims=True)
    elif options.resize == "pad":
        made = tf.maximum(tf.round(stored * tf.reduce_min(scale, 1, keepdims=True)), 1)
        scale = made / stored
    return Placement(stored, wanted, made, scale, (made - stored * scale) / 2, unknown, too_large)


def turned(pairs: Tensor, headers: Headers) -> Tensor:
    """Swaps the pair of each image that lies on its side: from stored to upright, or back."""
    tf = tensorflow()
    return tf.where((headers.orientation > 4)[:, None], tf.reverse(pairs, [1]), pairs)


def nearest(pixels: Tensor, size: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    """Resizes one image without mixing any pixels."""
    tf = tensorflow()
    for axis in (0, 1):
        centres = (tf.cast(tf.range(size[axis]), tf.float64) + 0.5 - shift[axis]) / scale[axis]
        places = tf.clip_by_value(tf.cast(centres, tf.int32), 0, tf.shape(pixels)[axis] - 1)
        pixels = tf.gather(pixels, places, axis=axis)
    return pixels


def upright(pixels: Tensor, orientation: Tensor) -> Tensor:
    """Applies an EXIF orientation to one image."""
    tf = tensorflow()
    order = tf.where(orientation > 4, [1, 0, 2], [0, 1, 2])
    axes = tf.where(tf.gather(REVERSED, orientation))[:, 0]
    return tf.cond(
        orientation > 1, lambda: tf.transpose(tf.reverse(pixels, axes), order), lambda: pixels
    )


def margin(spare: Tensor) -> Tensor:
    """How much of the spare room lies above an upright image, and to its left."""
    tf = tensorflow()
    return tf.cast(tf.round(tf.cast(spare, tf.float32) * 0.5), spare.dtype)


def margins(pixels: Tensor, options: Resizing) -> Tensor:
    """The paddings that centre one upright image on a canvas of `options.size`."""
    tf = tensorflow()
    spare = options.size - tf.shape(pixels)[:2]
    return tf.pad(tf.stack([margin(spare), spare - margin(spare)], 1), [[0, 1], [0, 0]])
