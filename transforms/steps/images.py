"""Decodes image files into pixels, and cuts pixels into patches."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.graphs.images.decoding import decoder
from shardmill.graphs.images.masks import BITS_AT, PALETTE_TYPE, MaskOptions
from shardmill.graphs.images.options import ImageOptions, Pair
from shardmill.graphs.lowering import Kernel
from shardmill.graphs.tensorflow_import import tensorflow
from shardmill.graphs.tf.lists import offsets_from
from shardmill.graphs.values import Tensors
from shardmill.schemas.dtypes import BYTES, parse_dtype
from shardmill.schemas.features import Feature
from shardmill.transforms.step import Step, StepError, StepInput


def require_file(feature: Feature) -> None:
    if feature.dtype != BYTES or not feature.is_scalar:
        raise StepError(
            f"needs the bytes of one image file, but gets {feature.describe()}. Read the files "
            "with `format: images`, or declare the column as bytes, or as `{file: image}` if it "
            "holds paths."
        )


def decoding_kernel(decode: Callable[..., Any], options: ImageOptions | MaskOptions) -> Kernel:
    """A kernel that decodes files with `decode`, and rejects the rows that it refuses.

    `decode` returns flat values, each row's shape, and a mask for each of `options.refusals`.
    """
    tf = tensorflow()

    def apply(batch: Tensors) -> Tensors:
        values, shapes, *refusals = decode(batch.values, batch.is_valid(0))
        for wrong, why in zip(refusals, options.refusals, strict=True):
            batch = batch.refusing(wrong, *why)
        offsets = (offsets_from(tf.reduce_prod(shapes, 1)),)
        shapes = None if options.size else shapes
        return replace(batch, values=values, offsets=offsets, shapes=shapes)

    return Kernel(apply, refusals=options.refusals)


class DecodeImage(Step, ImageOptions):
    """Decodes an image file into upright uint8 pixels of shape [height, width, channels]."""

    name = "decode_image"
    main = "size"
    decodes = True

    def output(self, step_input: StepInput) -> Feature:
        require_file(feature := step_input.feature)
        return Feature(feature.name, parse_dtype("uint8"), "dense", self.shape, feature.nullable)

    def doubts(self, step_input: StepInput, raw: pa.Table) -> Iterator[str]:
        name = step_input.feature.name
        if (
            self.method == "nearest"
            and name in raw.schema.names
            and raw[name].type == BYTES.physical
        ):
            starts = pc.binary_slice(raw[name], 0, BITS_AT + 2).drop_null().to_pylist()
            depths = {start[BITS_AT:] for start in starts if start.startswith(b"\x89PNG")}
            if any(own[:1] == b"\x10" or own[1:] == bytes([PALETTE_TYPE]) for own in depths):
                yield (
                    "turns a palette into its colours, and 16 bits into 8. If these images are "
                    "masks of class ids, use `decode_mask`."
                )

    def expansion(self, step_input: StepInput) -> int:
        # A quarter of the limit, since few images come near it, and small slices of rows are slow.
        return self.output(step_input).size or max(1, self.pixel_limit // 4)

    def kernel(self, step_input: StepInput) -> Kernel:
        return decoding_kernel(decoder(self), self)


class Patches(Step):
    """Cuts an image into patches, row by row from the top left. Partial patches are dropped."""

    name = "patches"
    main = "size"

    size: Pair
    stride: Pair | None = None
    flatten: bool = True

    def output(self, step_input: StepInput) -> Feature:
        feature = step_input.feature
        if not feature.size or feature.rank not in (2, 3):
            raise StepError(
                f"needs a fixed [height, width, channels], but gets {feature.describe()}. "
                "Put `decode_image` with a `size` before it."
            )
        counts = [len(starts) for starts in self._starts(feature)]
        if not all(counts):
            raise StepError(f"can't cut {list(self.size)} from {feature.describe()}.")
        patch = (*self.size, *(dim or 0 for dim in feature.shape[2:]))
        inner = (int(np.prod(patch)),) if self.flatten else patch
        return replace(feature, shape=(counts[0] * counts[1], *inner), stored_shape=None)

    def expansion(self, step_input: StepInput) -> int:
        return self.output(step_input).size or 0

    def kernel(self, step_input: StepInput) -> Kernel:
        tf, feature, result = tensorflow(), step_input.feature, self.output(step_input)
        shape: Any = feature.shape
        tops, lefts = self._starts(feature)
        corners = (tops[:, None] * shape[1] + lefts).reshape(-1, 1)
        within = (np.arange(self.size[0])[:, None] * shape[1] + np.arange(self.size[1])).ravel()
        places = (corners + within).ravel().astype(np.int32)

        def apply(batch: Tensors) -> Tensors:
            pixels = tf.reshape(batch.values, [-1, shape[0] * shape[1], *shape[2:]])
            values = tf.reshape(tf.gather(pixels, places, axis=1), [-1])
            offsets = (batch.offsets[0] // feature.size * result.size,)
            return replace(batch, values=values, offsets=offsets)

        return Kernel(apply)

    def _starts(self, feature: Feature) -> list[np.ndarray]:
        """Where patches start, along the height and along the width."""
        sides = zip(feature.shape, self.size, self.stride or self.size, strict=False)
        return [np.arange(0, (dim or 0) - size + 1, stride) for dim, size, stride in sides]
