"""Masks and boxes that stay aligned with an image as `decode_image` rotates and resizes it."""

import functools
from dataclasses import replace
from typing import Literal, Self

import numpy as np
import pyarrow as pa
from pydantic import PrivateAttr

from shardmill.graphs.images.headers import read_headers
from shardmill.graphs.images.masks import MaskOptions, decode_masks
from shardmill.graphs.images.options import UNDECODABLE, Resizing
from shardmill.graphs.images.placement import REVERSED, margin, placement_of, turned
from shardmill.graphs.lowering import Kernel
from shardmill.graphs.tensorflow_import import tensorflow
from shardmill.graphs.tf.lists import lengths_of, offsets_from, owners
from shardmill.graphs.values import Tensor, Tensors, to_tensors
from shardmill.schemas.columns.parts import take_apart
from shardmill.schemas.dtypes import FLOAT32, parse_dtype
from shardmill.schemas.errors import quoted
from shardmill.schemas.faults import Fault
from shardmill.schemas.features import Feature
from shardmill.schemas.spec.model import Name
from shardmill.transforms.step import Step, StepError, StepInput, as_float64, retyped
from shardmill.transforms.steps.images import decoding_kernel, require_file

SIZE_COLUMNS = ("height", "width")
_NO_IMAGE = f"has boxes for an image that {UNDECODABLE[0]}", "fix it"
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
            batch = batch.refusing(unknown, *_NO_IMAGE)
            batch = batch.refusing(~(is_four & (is_inside | unknown)), *_OUTSIDE)
            return replace(batch, values=tf.cast(tf.gather(moved, place, batch_dims=1), tf.float32))

        return Kernel(apply, refusals=[_NO_IMAGE, _OUTSIDE])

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


def size_faults(table: pa.Table, image: Feature, frame: str) -> list[Fault]:
    """A fault for each row whose image isn't of the size that its boxes were drawn on.

    Sources such as COCO give that size in the columns `SIZE_COLUMNS`.
    """
    types = dict(zip(table.column_names, table.schema.types, strict=True))
    if image.name not in types or any(types.get(name) != pa.int64() for name in SIZE_COLUMNS):
        return []
    headers = read_headers(to_tensors(image, take_apart(image, table[image.name])).values)
    stored = np.stack([headers.height, headers.width], 1)
    sizes = {"stored": stored, "upright": turned(stored, headers).numpy()}
    given = np.stack([table[name].fill_null(0) for name in SIZE_COLUMNS], 1)
    actual, ((other, turned_sizes),) = sizes.pop(frame), sizes.items()
    faults = []
    for row in np.flatnonzero((given != actual).any(1) & stored.all(1) & given.all(1)).tolist():
        reason = 'the {} image is {} by {}, but "height" and "width" are {} and {}'.format(
            frame, *actual[row], *given[row]
        )
        fix = "use the image that the boxes were drawn on, or `drop` those two columns"
        if (given[row] == turned_sizes[row]).all():
            fix = f"give `resize_boxes` the argument `frame: {other}`, or `drop` those two columns"
        faults.append(Fault(row, image.name, reason, fix))
    return faults
