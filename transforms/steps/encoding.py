"""`count_encode` and `target_encode`: replace a category by a statistic of its training rows."""

from dataclasses import replace
from typing import Annotated

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import Field

from shardmill.graphs.description import FOLD_HASH
from shardmill.graphs.plan import Builder, Value
from shardmill.graphs.values import Tensors
from shardmill.schemas.columns.parts import contiguous
from shardmill.schemas.dtypes import FLOAT32, INT64
from shardmill.schemas.errors import quoted
from shardmill.schemas.features import Feature
from shardmill.schemas.spec.model import Name
from shardmill.transforms.accumulators import Counts, TargetSums
from shardmill.transforms.step import (
    Step,
    StepError,
    StepInput,
    lookup,
    require_categories,
    retyped,
    value_level,
)


class CountEncode(Step):
    """Replaces each value by how often `train` has it. An unseen or missing one gets 0."""

    name = "count_encode"

    def output(self, step_input: StepInput) -> Feature:
        require_categories(feature := step_input.feature)
        nullable = tuple(level for level in feature.nullable if level != value_level(feature))
        return replace(retyped(feature, INT64), nullable=nullable)

    def accumulator(self, step_input: StepInput) -> Counts:
        return Counts(step_input.feature.dtype)

    def lower(self, g: Builder, step_input: StepInput, batch: Tensors, *_: Tensors) -> Tensors:
        summary = step_input.fitted
        places = _places(g, batch, contiguous(summary["value"]), step_input.feature)
        return batch.filled(g.gather(np.append(0, summary["count"].to_numpy()), places))


class TargetEncode(Step):
    """Replaces a category by the mean `target` of the training rows that have that category.

    The mean is drawn towards the mean of all rows, which counts as `smoothing` more rows. So that
    no training row sees its own target, the rows are divided into `folds` by a hash, and each gets
    both means from the other folds.
    """

    name = "target_encode"
    main = "target"

    target: Name
    smoothing: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 20
    folds: Annotated[int, Field(ge=2, le=100)] = 5

    @property
    def taught_by(self) -> str:
        return self.target

    def output(self, step_input: StepInput) -> Feature:
        feature, target = step_input.feature, step_input.target
        assert target is not None
        require_categories(feature)
        if not feature.is_scalar:
            raise StepError(f"needs one category a row, but gets {feature.describe()}.")
        is_number = target.dtype.family in ("bool", "int", "float", "decimal")
        if not (target.is_scalar and is_number) or target.dtype.is_text or (target.ids or 0) > 2:
            what = f"{target.ids:,} classes" if target.ids else target.describe()
            raise StepError(
                f"needs one number a row as its target, but {quoted(self.target)} is {what}. "
                "Name an entry such as `{compute: label == 'yes'}`."
            )
        return Feature(feature.name, FLOAT32)

    def accumulator(self, step_input: StepInput) -> TargetSums:
        assert step_input.target is not None
        return TargetSums(step_input.feature.dtype, step_input.target.dtype, self.folds)

    def _nothing_to_fit(self) -> str:
        return (
            f"finds no row in `train` with both a category and a value of {quoted(self.target)}. "
            "Check those columns, or name another `target`."
        )

    def lower(self, g: Builder, step_input: StepInput, batch: Tensors, *_: Tensors) -> Tensors:
        summary = step_input.fitted
        values = pc.dictionary_encode(contiguous(summary["value"]))
        places = _places(g, batch, values.dictionary, step_input.feature)
        means = np.stack([self._means(summary, values, fold) for fold in range(self.folds + 1)])
        hashes = g.input(FOLD_HASH, INT64)
        folds = g.where(hashes < 0, self.folds, hashes % self.folds)
        return batch.filled(g.gather(means.ravel(), folds * means.shape[1] + places))

    def _means(self, summary: pa.Table, values: pa.DictionaryArray, left_out: int) -> np.ndarray:
        """The smoothed mean of each category, computed without the rows of the fold `left_out`.

        The first entry is for an unseen value, and the rest follow the dictionary of `values`. A
        `left_out` equal to `folds` leaves no row out.
        """
        kept = summary["fold"].to_numpy() != left_out
        places = values.indices.fill_null(-1).to_numpy()[kept] + 1
        counts, sums = (
            np.bincount(places, summary[name].to_numpy()[kept], len(values.dictionary) + 1)
            for name in ("count", "sum")
        )
        # In sorted order, the sum doesn't depend on which fold's row a value first occurred in.
        overall = np.sort(sums[counts > 0]).sum() / max(counts.sum(), 1)
        means, seen = np.full(len(counts), overall), 1 + np.flatnonzero(counts[1:])
        means[seen] = (sums[seen] + self.smoothing * overall) / (counts[seen] + self.smoothing)
        return means.astype(np.float32)


def _places(g: Builder, batch: Tensors, keys: pa.Array, feature: Feature) -> Value:
    """Each value's place among `keys`, from 1. An unseen or missing one has 0."""
    places = lookup(batch.values, keys, feature.dtype, first=1, default=0)
    return places if batch.present is None else g.where(batch.present, places, 0)
