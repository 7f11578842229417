"""Weighs each id by how often a row holds it, and by how few training rows do."""

from dataclasses import dataclass
from typing import Annotated, Literal

import numpy as np
import pyarrow as pa
from pydantic import Field

from shardmill.graphs.plan import Builder
from shardmill.graphs.tf.lists import lengths_of
from shardmill.graphs.values import Tensors
from shardmill.schemas.columns.parts import Parts
from shardmill.schemas.dtypes import FLOAT32, FLOAT64
from shardmill.schemas.features import Feature
from shardmill.transforms.accumulators import Accumulator
from shardmill.transforms.step import Step, StepError, StepInput
from shardmill.transforms.steps.hot import checked_ids, width_of

# Every row counts as holding this id, so that its count is the number of rows.
_IN_EVERY_ROW = -1


@dataclass(frozen=True)
class _Documents(Accumulator):
    """Counts document frequencies: for each `id`, the `count` of rows that hold it."""

    width: int

    def of_rows(self, parts: Parts) -> pa.Table:
        ids = parts.values.astype(np.int64)
        rows = np.repeat(np.arange(parts.rows), np.diff(parts.row_offsets()))
        real = parts.is_valid(len(parts.offsets)) & (ids >= 0) & (ids < self.width)
        pairs = np.sort((rows * self.width + ids)[real])
        pairs = pairs[np.diff(pairs, prepend=-1) > 0]
        found, counts = np.unique(pairs % self.width, return_counts=True)
        documents = parts.is_valid(0).sum()
        return pa.table(
            {"id": np.append(found, _IN_EVERY_ROW), "count": np.append(counts, documents)}
        )

    def combine(self, summaries: pa.Table) -> pa.Table:
        summed = summaries.group_by("id", use_threads=False).aggregate([("count", "sum")])
        return pa.table({"id": summed["id"], "count": summed["count_sum"]})

    def lacks_values(self, summary: pa.Table) -> bool:
        return bool((summary["id"].to_numpy() == _IN_EVERY_ROW).all())


class TfIdf(Step):
    """Turns a list of ids into a vector of TF-IDF weights, as scikit-learn does.

    A weight is `count * (1 + ln((1 + rows) / (1 + rows with the id)))`, before `norm` is applied.
    """

    name = "tf_idf"

    norm: Literal["l2", "l1"] | None = "l2"
    sublinear_tf: bool = False
    sparse: bool = False
    width: Annotated[int, Field(ge=1)] | None = None

    def output(self, step_input: StepInput) -> Feature:
        if step_input.feature.is_scalar:
            raise StepError(
                f"needs a list of ids, but gets {step_input.feature.describe()}. "
                "Put `tokenize` and `vocabulary` before it."
            )
        shape = (width_of(step_input.feature, self.width),)
        return Feature(
            step_input.feature.name, FLOAT32, "sparse" if self.sparse else "dense", shape
        )

    def expansion(self, step_input: StepInput) -> int:
        return self.output(step_input).size or 0

    def accumulator(self, step_input: StepInput) -> Accumulator:
        return _Documents(step_input.feature.dtype, width_of(step_input.feature, self.width))

    def lower(self, g: Builder, step_input: StepInput, batch: Tensors, *_: Tensors) -> Tensors:
        width = width_of(step_input.feature, self.width)
        documents = np.zeros(width + 1)
        documents[step_input.fitted["id"].to_numpy()] = step_input.fitted["count"].to_numpy()
        rarity = 1 + np.log((1 + documents[_IN_EVERY_ROW]) / (1 + documents[:_IN_EVERY_ROW]))
        batch, ids = checked_ids(g, batch, width)
        places = g.owners(batch.row_offsets) * width + ids
        places = g.sort(g.gather(places, g.nonzero(ids >= int(step_input.facts.padded))))
        # Where each run of one place starts, and where the last one ends.
        runs = g.nonzero(g.concat(np.array([-1]), places) != g.concat(places, np.array([-2])))
        places, counts = g.gather(places, runs[:-1]), g.cast(lengths_of(runs), FLOAT64)
        rows, ids = places // width, places % width
        weights = (1 + g.log(counts) if self.sublinear_tf else counts) * g.gather(rarity, ids)
        if self.norm:
            terms = weights * weights if self.norm == "l2" else weights
            sums = g.gather(g.segment_sum(terms, rows, batch.rows), rows)
            weights /= g.sqrt(sums) if self.norm == "l2" else sums
        values, each = g.cast(weights, FLOAT32), g.arange(batch.rows + 1)
        if self.sparse:
            indices = g.reshape(ids, shape=(-1, 1))
            return Tensors(
                values, (g.search(rows, each - 1),), indices=indices, faults=batch.faults
            )
        values = g.segment_sum(values, places, batch.rows * width)
        return Tensors(values, (each * width,), faults=batch.faults)
