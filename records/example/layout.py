"""Which keys of a tf.train.Example hold a feature, and what each holds.

docs/format.md describes the same rules for readers in other tools. Stored datasets depend on them:
a change here is a new format version.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

from shardmill.schemas.dtypes import FLOAT32
from shardmill.schemas.features import Feature, RowSchema

Wire = Literal["int64", "float", "bytes"]
Role = Literal[
    "values",  # The values themselves, one list entry each.
    "raw",  # All of the row's values as one little-endian byte string.
    "rounded",  # A float scalar as float32, for readers that know nothing of the raw key.
    "shape",  # The row's shape.
    "lengths",  # The length of each list at `level` of a ragged feature.
    "indices",  # Dimension `level` of a sparse feature's indices.
    "missing",  # The positions, among the row's entries at `level`, of those that are missing.
    "there",  # A 1 in each row that has a feature added by an append. Older rows lack its keys.
]


@dataclass(frozen=True)
class Slot:
    """One of the keys under which an Example holds a feature.

    `count` is the length of its list wherever the key is present, if that is fixed.

    A row whose value is missing has none of the feature's keys but `missing` at level 0, and a
    `missing` key is left out where it would be empty. So a feature can become optional without
    any stored record changing.
    """

    key: str
    role: Role
    wire: Wire
    count: int | None = None
    level: int = 0


# Each feature's slots, in the order in which they stand in every record.
Layout = dict[str, tuple[Slot, ...]]


def layout_of(schema: RowSchema) -> Layout:
    """The slots of every feature. A derived key that clashes with another gains underscores."""
    taken = set(schema.by_name)
    layout = {}
    for feature in schema.features:
        slots = []
        for slot in _slots(feature):
            key = slot.key
            while slot.key != feature.name and key in taken:
                key += "_"
            taken.add(key)
            slots.append(replace(slot, key=key))
        layout[feature.name] = tuple(slots)
    return layout


def is_raw(feature: Feature) -> bool:
    """Whether values are stored as bytes: Example has no list for them, or only a wasteful one."""
    dtype = feature.dtype
    if dtype.family in ("float", "complex"):
        return dtype != FLOAT32
    return dtype.name == "uint8" and not feature.is_scalar


def wire_of(feature: Feature) -> Wire:
    """Which of Example's three lists is nearest to a feature's dtype."""
    if feature.dtype.is_text:
        return "bytes"
    return "float" if feature.dtype.family == "float" else "int64"


def _slots(feature: Feature) -> Iterator[Slot]:
    name = feature.name
    key = name if feature.kind == "dense" else f"{name}${feature.kind}_values"
    if not is_raw(feature):
        yield Slot(key, "values", wire_of(feature), feature.size)
    elif feature.is_scalar and feature.dtype.family == "float":
        yield Slot(name, "rounded", "float", 1)
        yield Slot(f"{name}$bytes", "raw", "bytes", 1)
    else:
        yield Slot(key, "raw", "bytes", 1)
    if feature.has_shapes:
        yield Slot(f"{name}$shape", "shape", "int64", feature.rank)
    for level, dim in enumerate(feature.shape):
        if feature.kind == "sparse":
            yield Slot(f"{name}$sparse_indices_{level}", "indices", "int64", level=level)
        # The lengths of the outermost list, and of a fixed inner dimension, follow from the rest.
        implied = level == 0 or (dim and level >= feature.rank - feature.inner_dims)
        if feature.kind == "ragged" and not implied:
            yield Slot(f"{name}$row_lengths_{level}", "lengths", "int64", level=level)
    if not feature.is_scalar:
        for level in feature.nullable:
            yield Slot(f"{name}$missing_{level}", "missing", "int64", level=level)
    if feature.is_late:
        yield Slot(f"{name}$there", "there", "int64", 1)
