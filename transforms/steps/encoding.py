"""`count_encode` and `target_encode`: replace a category by a statistic of its training rows."""

from dataclasses import replace
from typing import Annotated

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import Field

from shardmill.graphs.tensorflow_import import tensorflow
from shardmill.graphs.values import Tensor, Tensors
from shardmill.schemas.columns.parts import contiguous
from shardmill.schemas.dtypes import FLOAT32, INT64
from shardmill.schemas.errors import quoted
from shardmill.schemas.features import Feature
from shardmill.schemas.spec.model import Name
from shardmill.transforms.accumulators import Counts, TargetSums
from shardmill.transforms.step import (
    Kernel,
    Step,
    StepError,
    StepInput,
    lookup_table,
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

    def kernel(self, step_input: StepInput) -> Kernel:
        tf, summary = tensorflow(), step_input.fitted
        table = lookup_table(contiguous(summary["value"]), step_input.feature.dtype)
        counts = _constant(np.append(0, summary["count"].to_numpy()))
        return Kernel(
            lambda batch: batch.filled(tf.gather(counts, _places(table, batch))), table.resources
        )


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

    def kernel(self, step_input: StepInput) -> Kernel:
        tf, summary = tensorflow(), step_input.fitted
        values = pc.dictionary_encode(contiguous(summary["value"]))
        table = lookup_table(values.dictionary, step_input.feature.dtype)
        means = [self._means(summary, values, fold) for fold in range(self.folds + 1)]
        served, by_fold = _constant(means[-1]), _constant(np.stack(means))

        def held_out(batch: Tensors, hashes: Tensor) -> Tensors:
            folds = tf.where(hashes < 0, tf.constant(self.folds, tf.int64), hashes % self.folds)
            return batch.filled(tf.gather_nd(by_fold, tf.stack([folds, _places(table, batch)], 1)))

        return Kernel(
            lambda batch: batch.filled(tf.gather(served, _places(table, batch))),
            table.resources,
            held_out,
        )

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


def _places(table: Kernel, batch: Tensors) -> Tensor:
    """Each value's place in the table, from 1. An unseen or missing one has 0."""
    tf, places = tensorflow(), table.apply(batch).values + 1
    return (
        places if batch.present is None else tf.where(batch.present, places, tf.zeros_like(places))
    )


def _constant(values: np.ndarray) -> Tensor:
    """A constant that is made once, outside any function that is being traced."""
    with (tf := tensorflow()).init_scope():
        return tf.constant(values)
