"""Converts between a feature's `Parts` and its lanes.

A lane holds the lists that a batch of Examples has under one key. A feature may need several keys.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from shardmill.records.example.layout import Slot
from shardmill.schemas.columns.parts import Parts, offsets_of, text_array, text_buffers
from shardmill.schemas.dtypes import Values
from shardmill.schemas.features import Feature


@dataclass
class Lane:
    """One key's lists in a batch of records.

    Attributes:
      values: int64 or float32 NumPy values, or an Arrow array of large binary or large string.
      offsets: Where each record's list starts. None means one value for each record, with a
        placeholder (zero or empty) for a record that lacks the key.
      present: Which records have the key; None for all.
    """

    values: Values
    offsets: np.ndarray | None = None
    present: np.ndarray | None = None


def to_lane(feature: Feature, parts: Parts, slot: Slot) -> Lane:
    """The lists that a batch of one feature stores under the key of `slot`."""
    present = parts.valid.get(0)
    if slot.role == "missing":
        entries = np.flatnonzero(~parts.is_valid(slot.level))
        starts = parts.row_offsets(slot.level)
        offsets = np.searchsorted(entries, starts)
        counts = np.diff(offsets)
        return Lane(entries - np.repeat(starts[:-1], counts), offsets, counts > 0)
    if slot.role == "there":
        there = parts.is_valid(0)
        return Lane(np.ones(np.count_nonzero(there), np.int64), offsets_of(there), present)
    if slot.role == "rounded":
        with np.errstate(over="ignore", invalid="ignore"):
            return Lane(parts.values.astype(np.float32), None, present)
    if slot.role == "raw":
        data = np.ascontiguousarray(parts.values).view(np.uint8)
        return Lane(text_array(parts.row_offsets() * parts.values.itemsize, data), None, present)
    if slot.role == "shape":
        assert parts.shapes is not None
        there = parts.is_valid(0)
        return Lane(parts.shapes[there].reshape(-1), offsets_of(there * feature.rank), present)
    if slot.role == "lengths":
        return Lane(np.diff(parts.offsets[slot.level]), parts.row_offsets(slot.level), present)
    if slot.role == "indices":
        assert parts.indices is not None
        return Lane(parts.indices[:, slot.level], parts.offsets[0], present)
    values = parts.values.astype(np.int64, copy=False) if slot.wire == "int64" else parts.values
    return Lane(values, None if feature.is_scalar else parts.row_offsets(), present)


def from_lanes(feature: Feature, slots: Sequence[Slot], lanes: Mapping[str, Lane]) -> Parts:
    """The inverse of `to_lane`. Lanes of role `rounded` and `missing` at level 0 aren't needed.

    The lanes of a scalar, and all raw lanes, have no offsets; every other lane has them.
    """
    by_role = {(slot.role, slot.level): lanes.get(slot.key) for slot in slots}
    raw = by_role.get(("raw", 0))
    main = raw or by_role["values", 0]
    assert main is not None
    values, row_offsets = _values(feature, main, is_raw=raw is not None)
    parts = Parts(values)
    if main.present is not None and not main.present.all():
        parts.valid[0] = main.present
    if feature.is_scalar:
        return parts
    assert row_offsets is not None
    for level in reversed(range(1, feature.rank if feature.kind == "ragged" else 1)):
        if lengths := by_role.get(("lengths", level)):
            assert lengths.offsets is not None
            parts.offsets.insert(0, offsets_of(lengths.values))
            row_offsets = lengths.offsets
        else:
            dim = feature.shape[level] or 1
            parts.offsets.insert(0, np.arange(0, row_offsets[-1] + 1, dim))
            row_offsets = row_offsets // dim
    parts.offsets.insert(0, row_offsets)
    for level in feature.nullable:
        missing = by_role["missing", level] if level else None
        if missing is not None and missing.offsets is not None and len(missing.values):
            starts = np.repeat(parts.row_offsets(level)[:-1], np.diff(missing.offsets))
            parts.valid[level] = np.ones(parts.entries(level), bool)
            parts.valid[level][starts + missing.values] = False
    if shape := by_role.get(("shape", 0)):
        parts.shapes = np.zeros((parts.rows, feature.rank), np.int64)
        parts.shapes[parts.is_valid(0)] = shape.values.reshape(-1, feature.rank)
    if feature.kind == "sparse":
        parts.indices = np.empty((len(values), feature.rank), np.int64)
        for slot in slots:
            if slot.role == "indices":
                parts.indices[:, slot.level] = lanes[slot.key].values
    return parts


def _values(feature: Feature, lane: Lane, *, is_raw: bool) -> tuple[Values, np.ndarray | None]:
    dtype = feature.dtype
    if dtype.is_text:
        return lane.values.view(dtype.physical), lane.offsets
    if not is_raw:
        return lane.values.astype(dtype.numpy, copy=False), lane.offsets
    offsets, data = text_buffers(lane.values)
    values = np.require(data.view(dtype.numpy), requirements="A")
    if feature.is_scalar and lane.present is not None and len(values) < len(lane.present):
        spread = np.zeros(len(lane.present), dtype.numpy)
        spread[lane.present] = values
        values = spread
    return values, offsets // dtype.numpy.itemsize
