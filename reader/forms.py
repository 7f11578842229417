"""The form that each feature takes in a batch, which TensorFlow and NumPy batches both follow."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

from shardmill.schemas.errors import UsageError, quoted
from shardmill.schemas.features import Feature, Shape


@dataclass(frozen=True)
class BatchForm:
    """How one feature appears in a batch: as a fixed, ragged, padded or sparse tensor.

    Attributes:
      shape: The shape of one row in a batch. Where padded, None means the batch's longest.
      depth: How many of the first dimensions are lists, in a ragged or padded form.
      masks: The key of each mask, and the level whose entries it describes.
      padding: What a padded form is filled up with, in the dtype's physical form. None is zero.
      boundaries: If any, the lengths to which the batch's longest is rounded up.
    """

    feature: Feature
    kind: Literal["fixed", "ragged", "padded", "sparse"]
    shape: Shape
    depth: int = 0
    masks: dict[str, int] = field(default_factory=dict)
    padding: bool | int | float | str | None = None
    boundaries: tuple[int, ...] = ()

    @property
    def inner(self) -> tuple[int, ...]:
        """The dimensions inside the innermost lists. In a fixed form, that is all of them."""
        return tuple(dim or 0 for dim in self.shape[self.depth :])

    @property
    def fill(self) -> Any:
        """What stands for a missing value: bytes, or a NumPy scalar of the feature's dtype."""
        return self._typed(self.feature.fill, np.nan if self.feature.dtype.family == "float" else 0)

    @property
    def pad_value(self) -> Any:
        return self._typed(self.padding, 0)

    def _typed(self, value: Any, default: float) -> Any:
        if self.feature.dtype.is_text:
            return b"" if value is None else str(value).encode()
        return np.array(default if value is None else value, self.feature.dtype.numpy)[()]

    def limit(self, level: int) -> int | None:
        """The greatest length that a padded dimension can have, if there is one."""
        dim = self.shape[level]
        return max(self.boundaries, default=None) if dim is None else dim

    def too_long(self, level: int) -> str:
        """The message for a row that doesn't fit its padding. The caller appends the length."""
        fix = 'a greater length, or pad="longest"'
        fix = "greater bucket_boundaries" if self.shape[level] is None else fix
        where = f" in dimension {level}" if self.feature.rank > 1 else ""
        return (
            f"pad: a row of {quoted(self.feature.name)} is longer than {self.limit(level)}{where}. "
            f"Give {fix}. Its length is"
        )


def form_of(feature: Feature) -> BatchForm:
    """A feature's default form, with no padding and no masks."""
    if feature.kind == "sparse":
        return BatchForm(feature, "sparse", feature.shape)
    if feature.kind == "dense" and feature.is_static:
        return BatchForm(feature, "fixed", feature.shape)
    if feature.kind == "dense" and feature.stored_shape is not None:
        return BatchForm(feature, "fixed", feature.stored_shape)
    depth = _varying_depth(feature)
    if feature.kind == "dense":
        return BatchForm(feature, "ragged", feature.shape, depth)
    depth = max(depth, feature.rank - feature.inner_dims, 1)
    # A missing list is empty, whatever length the others have.
    dims = (
        None if at in feature.nullable and at < depth else d for at, d in enumerate(feature.shape)
    )
    return BatchForm(feature, "ragged", tuple(dims), depth)


def can_pad(feature: Feature) -> bool:
    return feature.kind == "ragged" or (feature.kind == "dense" and not feature.is_static)


def padded(feature: Feature, lengths: Sequence[int | None] = ()) -> BatchForm:
    """The form whose unknown dimensions are padded to `lengths`, in order.

    A dimension that gets no length is padded to the longest in each batch.
    """
    unknown = [at for at, dim in enumerate(feature.shape) if dim is None]
    if len(lengths) == feature.rank and all(
        dim is None or length in (dim, None)
        for dim, length in zip(feature.shape, lengths, strict=True)
    ):
        lengths = [lengths[at] for at in unknown]
    if not can_pad(feature) or len(lengths) > len(unknown):
        raise UsageError(
            f"pad: {quoted(feature.name)} is {feature.describe()}, which can't be padded to "
            f"{list(lengths)}. Give one length for each dimension that varies, in dense or "
            "ragged features only."
        )
    shape = list(feature.stored_shape or feature.shape)
    for at, length in zip(unknown, lengths, strict=False):
        shape[at] = shape[at] if length is None else length
    depth = form_of(replace(feature, stored_shape=None)).depth
    return BatchForm(feature, "padded", tuple(shape), depth)


def masked(form: BatchForm) -> BatchForm:
    """Adds masks to a form, for whatever may be missing or padding."""
    feature = form.feature
    key = f"{feature.name}$mask"
    if form.kind == "padded":
        return replace(form, masks={key: max((_varying_depth(feature), *feature.nullable))})
    return replace(form, masks={f"{key}_{at}" if at else key: at for at in feature.nullable})


def _varying_depth(feature: Feature) -> int:
    """The number of dimensions up to the last unknown one."""
    return max((at + 1 for at, dim in enumerate(feature.shape) if dim is None), default=0)
