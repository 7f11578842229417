"""Assigns each row to a split by a hash of its key."""

import itertools
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from shardmill.schemas import hashing
from shardmill.schemas.columns.coded import codes_of
from shardmill.schemas.columns.parts import take_apart
from shardmill.schemas.features import RowSchema
from shardmill.schemas.spec.model import TRAIN


@dataclass(frozen=True)
class SplitRule:
    """Divides the source's `train` rows by `ratios`. Its other splits stay as they are."""

    ratios: dict[str, float]
    key: tuple[str, ...] = ()

    def targets(self, source_split: str) -> list[str]:
        return list(self.ratios) if self.ratios and source_split == TRAIN else [source_split]

    def assign(self, table: pa.Table, schema: RowSchema, source_split: str) -> np.ndarray:
        """Each row's position in `targets(source_split)`."""
        names = self.targets(source_split)
        if len(names) == 1:
            return np.zeros(table.num_rows, np.int64)
        hashes = row_hashes(table, schema, self.key)
        # `train` first and the rest by name, so that the order in the spec makes no difference.
        order = sorted(range(len(names)), key=lambda at: (names[at] != TRAIN, names[at]))
        ends = list(itertools.accumulate(self.ratios[names[at]] for at in order))
        bounds = np.array([int(end / ends[-1] * (1 << 53)) for end in ends[:-1]], np.uint64)
        return np.array(order)[np.searchsorted(bounds, hashes >> 11, side="right")]


def row_hashes(table: pa.Table, schema: RowSchema, key: Collection[str]) -> np.ndarray:
    """One uint64 for each row, from those of the features in `key` that the table has."""
    hashes = np.zeros(table.num_rows, np.uint64)
    columns = dict(zip(table.column_names, table.columns, strict=True))
    for name in sorted(columns.keys() & key, key=lambda name: (name.casefold(), name)):
        feature, words = schema[name], codes_of(columns[name])
        own = hashing.hash_rows(
            feature, take_apart(feature, words.entries if words else columns[name])
        )
        hashes = hashing.mix(hashes ^ (own.take(words.codes) if words else own))
    return hashes
