"""Masks and boxes that stay aligned with an image as `decode_image` rotates and resizes it."""

import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import Literal, Self

import numpy as np
import pyarrow as pa
from pydantic import PrivateAttr

from shardmill.graphs.images.headers import read_headers
from shardmill.graphs.images.masks import MaskOptions, decode_masks
from shardmill.graphs.images.options import UNDECODABLE, Resizing
from shardmill.graphs.images.placement import REVERSED, margin, placement_of, turned
from shardmill.graphs.lists import lengths_of, offsets_from, owners
from shardmill.graphs.tensorflow_import import tensorflow
from shardmill.graphs.values import Tensor, Tensors, to_tensors
from shardmill.schemas.columns.parts import take_apart
from shardmill.schemas.dtypes import FLOAT32, parse_dtype
from shardmill.schemas.errors import quoted
from shardmill.schemas.features import Feature
from shardmill.schemas.spec.model import Name
from shardmill.transforms.step import Kernel, Step, StepError, StepInput, as_float64, retyped
from shardmill.transforms.steps.images import decoding_kernel, require_file

_OUTSIDE = (
    "has a box that is not [x, y, width, height] in pixels within its image",
    "fix it, or change `frame` if the image has an EXIF orientation",
)


class DecodeMask(Step, MaskOptions):
    """Decodes a PNG file into upright class ids of shape [height, width]."""

    name = "decode_mask"
    main = "size"
    decodes = True

    def output(self, step_input: StepInput) -> Feature:
        require_file(feature := step_input.feature)
        shape = self.size or (None, None)
        return Feature(feature.name, parse_dtype(self.dtype), "dense", shape, feature.nullable)

    def expansion(self, step_input: StepInput) -> int:
        return self.output(step_input).size or max(1, self.pixel_limit // 4)

    def kernel(self, step_input: StepInput) -> Kernel:
        tf = tensorflow()
        signature = [tf.TensorSpec([None], tf.string), tf.TensorSpec([None], tf.bool)]
        decode = tf.function(functools.partial(decode_masks, self), signature, autograph=False)
        return decoding_kernel(decode, self)


class ResizeBoxes(Step):
    """Moves boxes of [x, y, width, height] to where their objects are in the decoded `image`.

    A box is cut to the picture. One that `crop` leaves nothing of stays, with no width or height.
    """

    name = "resize_boxes"
    main = "image"

    image: Name
    frame: Literal["upright", "stored"] = "upright"
    _resizing: Resizing = PrivateAttr()

    @property
    def follows(self) -> str:
        return self.image

    def after(self, followed: Step | None) -> Self:
        if not isinstance(followed, Resizing):
            raise StepError(
                f"follows {quoted(self.image)}, which is no entry that begins with `decode_image`. "
                "Name one that does."
            )
        step = self.model_copy()
        step._resizing = followed
        return step

    def output(self, step_input: StepInput) -> Feature:
        feature = step_input.feature
        is_listed = feature.kind != "sparse" and feature.rank and feature.shape[-1] in (4, None)
        if not is_listed or feature.dtype.family not in ("int", "float"):
            raise StepError(f"needs boxes of four numbers each, but gets {feature.describe()}.")
        return retyped(feature, FLOAT32)

    def doubts(self, step_input: StepInput, raw: pa.Table) -> Iterator[str]:
        """Warns if the columns `width` and `height` don't match the images.

        Sources such as COCO have those columns, which give the size that the boxes were drawn on.
        """
        names, image = ("height", "width"), step_input.others[0]
        if not all(n in raw.schema.names and raw[n].type == pa.int64() for n in names):
            return
        raw = raw.select([*names, image.name]).drop_null()
        headers = read_headers(to_tensors(image, take_apart(image, raw[image.name])).values)
        stored = np.stack([headers.height, headers.width], 1)
        sizes = {"stored": stored, "upright": turned(stored, headers).numpy()}
        given = np.stack([raw[name] for name in names], 1)
        wrong = (given != sizes.pop(self.frame)).any(axis=1) & stored.all(axis=1)
        ((other, theirs),) = sizes.items()
        if (wrong & (given == theirs).all(axis=1)).any():
            yield (
                f'takes boxes to lie on the {self.frame} image, but some rows\' "width" and '
                f'"height" are those of the {other} one. If the boxes are too, write '
                f"`{{{self.name}: {{image: {self.image}, frame: {other}}}}}`."
            )
        elif wrong.any():
            yield (
                'finds images of another size than their rows\' "width" and "height". If they were '
                "resized after the boxes were drawn, use the originals."
            )

    def kernel(self, step_input: StepInput) -> Kernel:
        tf, feature = tensorflow(), step_input.feature

        def apply(batch: Tensors, images: Tensors) -> Tensors:
            # The whole box is computed for each value, so a list of the wrong length can't shift
            # the boxes of later rows.
            rows, count = owners(batch.row_offsets), tf.size(batch.values, tf.int64)
            place = (tf.range(count) - tf.gather(batch.row_offsets, rows)) % 4
            members = tf.minimum((tf.range(count) - place)[:, None] + np.arange(4), count - 1)
            boxes = tf.gather(as_float64(batch.values, feature.dtype), members)
            moved, is_inside, unknown = self._moved(boxes, images.values, rows)
            is_four = _are_fours(batch, feature, rows)
            batch = batch.refusing(
                unknown, f"has boxes for an image that {UNDECODABLE[0]}", "fix it"
            )
            batch = batch.refusing(~(is_four & (is_inside | unknown)), *_OUTSIDE)
            return replace(batch, values=tf.cast(tf.gather(moved, place, batch_dims=1), tf.float32))

        return Kernel(apply)

    def _moved(self, boxes: Tensor, files: Tensor, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Moves each box to its place in the decoded image. `rows` says which file it is on.

        Returns the moved boxes, a mask of those that touched their image before the move, and a
        mask of those whose image can't be decoded.
        """
        tf, headers = tensorflow(), read_headers(files)
        placed = placement_of(headers, self._resizing)
        # From here on, pairs are x and y in the upright image.
        size, wanted, made, scale, shift = (
            tf.gather(tf.reverse(turned(pairs, headers), [1]), rows)[:, None]
            for pairs in placed[:5]
        )
        corners = tf.stack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]], 1)
        if self.frame == "stored":
            orientation = tf.gather(headers.orientation, rows)
            stored = tf.gather(tf.reverse(placed.stored, [1]), rows)[:, None]
            is_reversed = tf.gather(REVERSED[:, ::-1], orientation)[:, None]
            corners = tf.where(is_reversed, stored - tf.reverse(corners, [1]), corners)
            corners = tf.where((orientation > 4)[:, None, None], tf.reverse(corners, [2]), corners)
        low, high = corners[:, 0], corners[:, 1]
        is_inside = tf.reduce_all((low <= size[:, 0]) & (high >= 0) & (low <= high), 1)
        corners = tf.clip_by_value(corners * scale + shift, 0, made) + margin(wanted - made)
        moved = tf.concat([corners[:, 0], corners[:, 1] - corners[:, 0]], 1)
        return moved, is_inside, tf.gather(placed.unknown | placed.too_large, rows)


def _are_fours(batch: Tensors, feature: Feature, rows: Tensor) -> Tensor:
    """For each value, whether its innermost list holds four numbers."""
    tf = tensorflow()
    if batch.shapes is not None:
        return tf.gather(batch.shapes[:, -1], rows) == 4
    offsets = batch.offsets[-1]
    lengths = lengths_of(offsets)
    if batch.present is not None:
        lengths *= tf.cast(
            lengths == lengths_of(tf.gather(offsets_from(batch.present), offsets)), tf.int64
        )
    return (tf.gather(lengths, owners(offsets)) == 4) | (feature.kind == "dense")
