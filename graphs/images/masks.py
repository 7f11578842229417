"""Decodes PNG files whose samples are class ids, in TensorFlow ops.

TensorFlow's decoder gives a palette's colours, never its indices. So each file gets a palette in
which entry i is the grey i, before it is decoded.
"""

import zlib
from typing import Literal, Self

import numpy as np
from pydantic import StrictInt, model_validator

from shardmill.graphs.images.headers import PNG, read_headers
from shardmill.graphs.images.options import Resizing
from shardmill.graphs.images.placement import margins, nearest, placement_of, turned, upright
from shardmill.graphs.tensorflow_import import tensorflow
from shardmill.graphs.values import Tensor

# A PNG's signature and header take this many bytes. Its bits a sample and colour type are in them.
_HEADER_BYTES = 33
BITS_AT, PALETTE_TYPE = 24, 3


class MaskOptions(Resizing):
    """The arguments of `decode_mask`."""

    fill: StrictInt = 0
    dtype: Literal["uint8", "uint16", "int32", "int64"] = "int32"

    @model_validator(mode="after")
    def _holds_its_fill(self) -> Self:
        if not np.iinfo(self.dtype).min <= self.fill <= np.iinfo(self.dtype).max:
            raise ValueError(f"{self.dtype} can't hold the `fill` {self.fill}. Change either.")
        return self

    @property
    def refusals(self) -> list[tuple[str, str]]:
        """The reason and the fix for each way in which `decode_masks` refuses a file."""
        return [
            ("is not a whole PNG, which keeps class ids as they are", "convert it to PNG"),
            self.too_large,
            ("has colours, and not one id for each pixel", "save it with a palette, or as grey"),
            (f"has ids that {self.dtype} can't hold", "give a larger `dtype`"),
        ]


def decode_masks(options: MaskOptions, contents: Tensor, there: Tensor) -> tuple[Tensor, ...]:
    """Decodes the files that are `there`.

    Returns the flat ids of all masks, each mask's shape, and a boolean vector for each of
    `options.refusals`.
    """
    tf, headers = tensorflow(), read_headers(contents)
    is_png = (headers.kind == PNG) & (headers.start > 0)
    headers = headers._replace(kind=headers.kind * tf.cast(is_png, tf.int64))
    placed = placement_of(headers, options)
    is_good, made = ~(placed.unknown | placed.too_large), tf.cast(placed.made, tf.int32)
    rows = tf.where(there)[:, 0]
    count = tf.size(rows)

    def add(number: Tensor, found: Tensor, flaws: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        row = rows[number]
        ids = tf.cond(
            is_good[row],
            lambda: _samples(contents[row], headers.start[row]),
            lambda: tf.zeros([1, 1, 3], tf.int32),
        )
        is_over = tf.cast(tf.reduce_max(ids), tf.int64) > np.iinfo(options.dtype).max
        own = tf.stack([tf.reduce_any(ids != ids[:, :, :1]), is_over])
        ids = nearest(ids[:, :, :1], made[row], placed.scale[row], placed.shift[row])
        ids = tf.cast(upright(ids, headers.orientation[row]), options.dtype)
        if options.resize == "pad":
            ids = tf.pad(ids, margins(ids, options), constant_values=options.fill)
        flaws = tf.tensor_scatter_nd_update(flaws, [[row]], [own])
        return number + 1, found.write(number, tf.reshape(ids, [-1])), flaws

    found = tf.TensorArray(options.dtype, count + 1, infer_shape=False, element_shape=[None])
    state = 0, found.write(count, tf.zeros([0], options.dtype)), tf.zeros([tf.size(there), 2], bool)
    _, found, flaws = tf.while_loop(lambda n, *_: n < count, add, state, parallel_iterations=1)
    shapes = tf.cast(turned(placed.wanted, headers), tf.int64) * tf.cast(there, tf.int64)[:, None]
    return found.concat(), shapes, placed.unknown, placed.too_large, flaws[:, 0], flaws[:, 1]


def _samples(content: Tensor, start: Tensor) -> Tensor:
    """One file's samples or palette indices, as int32 [height, width, 3]."""
    tf, substr = tensorflow(), tensorflow().strings.substr
    bits, kind = tf.unstack(
        tf.cast(tf.io.decode_raw(substr(content, BITS_AT, 2), tf.uint8), tf.int32), 2
    )
    has_palette = kind == PALETTE_TYPE
    palettes = [_grey_palette(size) if size in (1, 2, 4, 8) else b"" for size in range(9)]
    palette = tf.gather(palettes, tf.minimum(bits, 8) * tf.cast(has_palette, tf.int32))
    rest = substr(content, tf.cast(start, tf.int32), -1)
    content = tf.strings.join([substr(content, 0, _HEADER_BYTES), palette, rest])
    # The decoder stretches samples of any depth over the range of 16 bits.
    stretch = 65_535 // (2 ** tf.where(has_palette, 8, tf.clip_by_value(bits, 1, 16)) - 1)
    return tf.cast(tf.io.decode_png(content, 3, tf.uint16), tf.int32) // stretch


def _grey_palette(bits: int) -> bytes:
    chunk = b"PLTE" + np.arange(2**bits, dtype=np.uint8).repeat(3).tobytes()
    return (len(chunk) - 4).to_bytes(4) + chunk + zlib.crc32(chunk).to_bytes(4)
