"""Arithmetic on lists that are held as flat values and offsets."""

import numpy as np

from shardmill.schemas.columns.parts import offsets_of


def offsets_from(lengths: np.ndarray) -> np.ndarray:
    return offsets_of(lengths)


def owners(offsets: np.ndarray) -> np.ndarray:
    return np.repeat(np.arange(len(offsets) - 1), offsets[1:] - offsets[:-1])


def ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    offsets = offsets_of(lengths)
    return np.repeat(starts - offsets[:-1], lengths) + np.arange(offsets[-1])


def segment_sum(values: np.ndarray, segments: np.ndarray, count: int) -> np.ndarray:
    sums = np.zeros(count + 1, values.dtype)
    np.add.at(sums, segments, values)  # Segment -1 is the spare one at the end.
    return sums[:-1]
