"""Decodes stored image files while reading, with the operations of the `decode_image` step."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from pydantic import ValidationError

from shardmill.graphs.assertions import assertion
from shardmill.graphs.images.decoding import decoder
from shardmill.graphs.images.options import ImageOptions
from shardmill.graphs.tensorflow_import import tensorflow
from shardmill.graphs.tensorflow_internals import without_autograph
from shardmill.graphs.tf.lists import offsets_from, owners
from shardmill.reader.augment.pixels import decoded_by_pillow
from shardmill.schemas.errors import UsageError, quoted, suggestion
from shardmill.schemas.spec.file import explain


@without_autograph
def decode_image(contents: Any, size: Any = None, **options: Any) -> Any:
    """Upright uint8 pixels of one file's bytes, or of a vector of them.

    It takes the arguments of the `decode_image` step, and gives the same pixels. A vector with no
    `size` gives a ragged tensor. A file that can't be decoded raises a TensorFlow error.
    """
    return _decoded(contents, _checked_options(size, options))


@without_autograph
class DecodeImages:
    """Replaces one feature of a dataset's elements by its pixels, batched or not.

    Pass it as `load(map=...)` or `export(map=...)`, or to tf.data's `map`.
    """

    def __init__(self, size: Any = None, *, feature: str = "image", **options: Any) -> None:
        self._feature, self._options = feature, _checked_options(size, options)

    def __call__(self, *members: Any) -> Any:
        """Decodes an element, given whole or as the members of a tuple, as tf.data passes them.

        It takes no seed.
        """
        return self._element(members[0] if len(members) == 1 else members)

    @without_autograph
    def _seeded(self, element: Any, seed: Any) -> Any:
        """The form that the reader's `map` option calls.

        `__call__` can't serve, since it couldn't tell `(element, seed)` from `(features, label)`.
        """
        return self._element(element)

    def _element(self, element: Any) -> Any:
        if isinstance(element, tuple):
            return (self._element(element[0]), *element[1:])
        if not isinstance(element, Mapping):
            return self._pixels(element)
        if self._feature not in element:
            raise UsageError(
                f"DecodeImages: there is no feature {quoted(self._feature)}. "
                + suggestion(self._feature, element)
            )
        return {**element, self._feature: self._pixels(element[self._feature])}

    def _pixels(self, contents: Any) -> Any:
        """Decodes tensors with TensorFlow, and NumPy values with Pillow.

        A reader of NumPy values may lack TensorFlow, or run in a fork, where TensorFlow can't.
        """
        if not isinstance(contents, bytes | np.ndarray | np.generic):
            return _decoded(contents, self._options)
        values = np.asarray(contents, object if isinstance(contents, bytes) else None)
        if values.dtype.kind not in "OS" or values.ndim > 1:
            raise _not_files(values.dtype.name, values.shape)
        return decoded_by_pillow(values if values.ndim else values.item(), self._options)


def _checked_options(size: Any, options: dict[str, Any]) -> ImageOptions:
    try:
        return ImageOptions.model_validate({"size": size, **options})
    except ValidationError as error:
        location, message = explain(error)
        raise UsageError(
            f"decode_image{''.join(f', `{k}`' for k in location[:1])}: {message}"
        ) from None


def _not_files(dtype: str, shape: Any) -> UsageError:
    return UsageError(
        f"decode_image takes the bytes of one file or a vector of them, but got {dtype} of shape "
        f"{shape}. If the build decoded them, leave it out."
    )


def _decoded(contents: Any, options: ImageOptions) -> Any:
    tf = tensorflow()
    is_array = getattr(getattr(contents, "dtype", None), "kind", None) == "O"
    contents = tf.convert_to_tensor(contents, tf.string if is_array else None)
    if contents.dtype != tf.string or contents.shape.rank not in (0, 1):
        raise _not_files(contents.dtype.name, contents.shape)
    files = tf.reshape(contents, [-1])
    pixels, shapes, *refusals = decoder(options)(files, tf.ones_like(files, tf.bool))
    checks = [
        assertion(~tf.reduce_any(wrong), f"A file {reason}; {fix}.")
        for wrong, (reason, fix) in zip(refusals, options.refusals, strict=True)
    ]
    with tf.control_dependencies([check for check in checks if check is not None]):
        pixels = tf.identity(pixels)
    if not contents.shape.rank:
        pixels = tf.ensure_shape(tf.reshape(pixels, shapes[0]), options.shape)
    elif options.size:
        pixels = tf.reshape(pixels, [-1, *options.shape])
        pixels = tf.ensure_shape(pixels, [contents.shape[0], *options.shape])
    else:
        lines = offsets_from(shapes[:, 0])
        splits = [lines, offsets_from(tf.gather(shapes[:, 1], owners(lines)))]
        flat = tf.reshape(pixels, [-1, options.channels])
        pixels = tf.RaggedTensor.from_nested_row_splits(flat, splits, validate=False)
    return pixels
