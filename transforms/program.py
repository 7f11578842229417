"""A spec's chains, bound to the source's features and to what has been fitted so far."""

import functools
import threading
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa

from shardmill.graphs.description import FOLD_HASH, GraphFault
from shardmill.graphs.lowering import Lowered
from shardmill.graphs.numpy.backend import NumpyBackend
from shardmill.graphs.plan import Builder
from shardmill.graphs.running import faults_of
from shardmill.graphs.slices import Applied, applied_in_parts, in_slices, joined
from shardmill.graphs.values import Tensors, to_arrays, to_parts
from shardmill.records.files.tables import load_table
from shardmill.schemas.columns.coded import codes_of
from shardmill.schemas.columns.parts import Parts, put_together, take_apart
from shardmill.schemas.dtypes import INT64
from shardmill.schemas.errors import UsageError
from shardmill.schemas.faults import Fault
from shardmill.schemas.features import Feature, RowSchema
from shardmill.transforms.accumulators import Counts, DistinctHashes, TargetSums
from shardmill.transforms.binding import FitRequest, Site, StepInputs, bind, next_requests
from shardmill.transforms.chains import Chain
from shardmill.transforms.step import StepInput
from shardmill.transforms.steps.masks_and_boxes import ResizeBoxes

# Steps compute in float64, so this many values at a time take a few times 32 MB.
_SLICE_VALUES = 1 << 22
# Text is counted this much at a time, as its tokens take some twenty times the room on their way.
_COUNTED_BYTES = 2 << 20
# The key of the summary that lists the rows that steps have learned targets from.
_FITTED_ROWS = "rows"


@dataclass(frozen=True)
class Folds:
    """The raw features whose hash chooses a row's fold, and whether the spec has named them."""

    key: tuple[str, ...]
    is_named: bool


@dataclass(frozen=True)
class Program:
    """A build's chains of steps, which it can fit and apply to Arrow tables.

    `summaries` has the path of each summary fitted so far, by the key of its `FitRequest`.
    `assets` is set while the plan is saved, to a local folder for the files that go with it.
    `folds` is set if a step is fitted on a target. Tables must then have the column `FOLD_HASH`.
    """

    raw: RowSchema
    chains: tuple[Chain, ...]
    summaries: dict[str, str] = field(default_factory=dict)
    assets: str | None = None
    folds: Folds | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Program, (self.raw, self.chains, self.summaries, None, self.folds)

    @functools.cached_property
    def by_name(self) -> dict[str, Chain]:
        return {chain.name: chain for chain in self.chains}

    @functools.cached_property
    def step_inputs(self) -> StepInputs:
        step_inputs = bind(self.raw, self.chains, self._summary, self.assets)
        if self.folds and not self.folds.is_named:
            for chain in (c for c in self.chains if set(self.folds.key) <= set(c.sources)):
                _check_folds_differ(chain, step_inputs[chain.name])
        return step_inputs

    @functools.cached_property
    def schema(self) -> RowSchema:
        """The features after all chains. Those that no chain replaces pass through.

        Until every step is fitted, the widths that depend on a vocabulary are provisional, as are
        the types that depend on a user's step.
        """
        return self.raw.updated(
            step_inputs[-1].feature for step_inputs in self.step_inputs.values()
        )

    @functools.cached_property
    def images(self) -> list[str]:
        """The raw features that a step decodes, which can fail a whole batch."""
        decoding = (c for c in self.chains if any(step.decodes for step in c.steps))
        return sorted({name for chain in decoding for name in chain.sources})

    @functools.cached_property
    def slice_rows(self) -> int | None:
        """The most rows to run at once, or None if no step's output is far above its input."""
        widest = max(
            (
                step.expansion(step_input)
                for chain in self.chains
                for step, step_input in zip(chain.steps, self.step_inputs[chain.name], strict=False)
                if step_input.is_known and step.knows_output(step_input)
            ),
            default=0,
        )
        return max(1, _SLICE_VALUES // widest) if widest else None

    @functools.cached_property
    def sees_targets(self) -> bool:
        return any(step.taught_by for chain in self.chains for step in chain.steps)

    @functools.cached_property
    def box_frames(self) -> dict[str, str]:
        """For each raw image that a step moves boxes on, the frame that they were drawn in."""
        firsts = ((chain, chain.steps[0]) for chain in self.chains if chain.steps)
        return {c.inputs[1]: step.frame for c, step in firsts if isinstance(step, ResizeBoxes)}

    @property
    def fitted_rows(self) -> pa.Table | None:
        """The fold hashes of the rows that steps have learned targets from, unless too many."""
        summary = self._summary(_FITTED_ROWS)
        return None if summary is None or summary["hash"][0].as_py() < 0 else summary

    def doubts(self, table: pa.Table) -> Iterator[str]:
        """The steps' warnings about these raw rows."""
        names = set(table.column_names)
        for chain in (chain for chain in self.chains if names.issuperset(chain.sources)):
            for step, step_input in zip(chain.steps, self.step_inputs[chain.name], strict=False):
                for text in step.doubts(step_input, table):
                    yield f"{chain.where}: `{step.name}` {text}"

    def requests(self) -> list[FitRequest]:
        """The unfitted steps that depend on no other. One pass over `train` fits them all."""
        requests = next_requests(self.chains, self.step_inputs)
        if self.folds and _FITTED_ROWS not in self.summaries:
            requests.append(FitRequest(_FITTED_ROWS, (), DistinctHashes(INT64)))
        return requests

    def summarize(self, request: FitRequest, table: pa.Table) -> pa.Table:
        """Summarizes the values that reach a request's steps, less rows that have a fault."""
        accumulator = request.accumulator
        if isinstance(accumulator, DistinctHashes):
            return accumulator.summarize(table[FOLD_HASH].to_numpy())
        if isinstance(accumulator, TargetSums):
            return accumulator.of_targets(*self._with_targets(request.sites[0], table))
        summaries: list[pa.Table] = []
        for site in request.sites:
            reaching = functools.partial(self._reaching, site)
            is_raw = not site[1] and not site[0].upstream
            words = codes_of(table[site[0].inputs[0]]) if is_raw else None
            if words and (summary := accumulator.of_codes(words)) is not None:
                summaries = [
                    accumulator.combine(pa.concat_tables([*summaries, summary]))
                    if summaries
                    else summary
                ]
                continue
            rows = None if is_raw else self.slice_rows
            if isinstance(accumulator, Counts) and not is_raw:  # Counts are exact in any slices.
                rows = counted_rows(table, site[0].sources, rows)
            for _, parts in in_slices(reaching, table, rows, self.images):
                summaries.append(accumulator.of_rows(parts))
                if len(summaries) > 1:
                    summaries = [accumulator.combine(pa.concat_tables(summaries))]
        return summaries[0]

    def apply(self, table: pa.Table) -> tuple[pa.Table, list[Fault]]:
        """Runs the chains whose sources the table has. Its other columns pass through."""
        return joined(self.apply_in_parts(table))

    def apply_in_parts(self, table: pa.Table) -> Iterator[Applied]:
        """As `apply`, but yields the results a range of rows at a time, to bound memory."""
        made = [self.schema[chain.name] for chain in self.chains if chain.steps]
        return applied_in_parts(self._apply, table, self.slice_rows, self.images, made)

    def lower(
        self, chain: Chain, g: Builder, batches: list[Tensors], stop: int | None = None
    ) -> list[Tensors]:
        """Adds a chain's steps, up to `stop`, to a plan.

        Returns the batch that reaches each step, and then the result, with this chain's faults.
        """
        first, *others = (replace(batch, faults={}) for batch in batches)
        made = [first]
        for step, step_input in zip(chain.steps[:stop], self.step_inputs[chain.name], strict=False):
            made.append(step.lower(g, step_input, made[-1], *others))
            others = []
        return made

    def behind(self, names: Iterable[str]) -> set[str]:
        """The names of the chains that these features come from, directly or through others."""
        direct = {name for name in names if name in self.by_name}
        return direct.union(*(self.behind(self.by_name[name].upstream) for name in direct))

    def with_summaries(self, summaries: Mapping[str, str]) -> "Program":
        return replace(self, summaries={**self.summaries, **summaries})

    @functools.cached_property
    def _lowered(self) -> dict[tuple[str, int], Lowered]:
        return {}

    def _summary(self, key: str) -> pa.Table | None:
        path = self.summaries.get(key)
        return load_table(path) if path else None

    def _function(self, chain: Chain, stop: int | None = None) -> Lowered:
        """A chain's steps up to `stop`, on NumPy. Each is lowered once, for all threads."""
        stop = len(chain.steps) if stop is None else stop
        with _lock:
            if (chain.name, stop) not in self._lowered:
                step_inputs = self.step_inputs[chain.name]
                self._lowered[chain.name, stop] = Lowered(
                    lambda g, batches: self.lower(chain, g, batches, stop)[-1],
                    step_inputs[0].features,
                    step_inputs[stop].feature,
                    NumpyBackend(),
                )
        return self._lowered[chain.name, stop]

    def _run_on(
        self, table: pa.Table, chain: Chain, done: dict[str, Tensors], stop: int | None = None
    ) -> Tensors:
        """Runs a chain up to `stop`. `done` caches the results of the upstream chains."""
        for name in chain.upstream:
            if name not in done:
                done[name] = self._run_on(table, self.by_name[name], done)
        batches = (
            done[name]
            if name in chain.upstream
            else to_arrays(self.raw[name], take_apart(self.raw[name], table[name]))
            for name in chain.inputs
        )
        hashes = table[FOLD_HASH].to_numpy() if self.folds else None
        return self._function(chain, stop)(*batches, fold_hashes=hashes)

    def _apply(self, table: pa.Table) -> tuple[pa.Table, list[Fault]]:
        columns = dict(zip(table.column_names, table.columns, strict=True))
        given = dict(columns)
        reused = {name for chain in self.chains for name in chain.upstream}
        done: dict[str, Tensors] = {}
        faults: list[Fault] = []
        for chain in self.chains:
            if not given.keys() >= set(chain.sources):
                columns.pop(chain.name, None)
                continue
            if not chain.steps and not chain.upstream:
                columns[chain.name] = given[chain.sources[0]]
                continue
            result = self.schema[chain.name]
            if chain.name not in reused and (column := self._by_word(chain, table)) is not None:
                columns[chain.name] = column
                continue
            batch = done.get(chain.name) or self._run_on(table, chain, done)
            if chain.name in reused:
                done[chain.name] = batch
            columns[chain.name] = put_together(result, to_parts(result, batch))
            source, *others = chain.sources
            for why, rows in batch.faults.items():
                faults += faults_of(GraphFault(source, *why, others), rows, self.raw[source], table)
        return pa.table(columns), faults

    def _by_word(self, chain: Chain, table: pa.Table) -> pa.Array | None:
        """Runs a chain once for each distinct value of a dictionary-encoded column.

        Returns None if that doesn't apply or wouldn't save work, or if a value has a fault.
        """
        if chain.upstream or len(chain.inputs) > 1 or any(s.taught_by for s in chain.steps):
            return None
        source, result = self.raw[chain.inputs[0]], self.schema[chain.name]
        words = codes_of(table[source.name])
        if words is None or 2 * len(words.entries) > len(table):
            return None
        batch = self._function(chain)(to_arrays(source, take_apart(source, words.entries)))
        if any(rows.any() for rows in batch.faults.values()):
            return None
        return put_together(result, to_parts(result, batch)).take(words.codes)

    def _reaching(self, site: Site, table: pa.Table) -> Parts:
        """The values that reach the step at `site`, less the rows that have had a fault."""
        feature, parts, faulty = self._values_at(site, table)
        if faulty is None:
            return parts
        return take_apart(feature, put_together(feature, parts).filter(~faulty))

    def _with_targets(self, site: Site, table: pa.Table) -> tuple[Parts, Parts, np.ndarray]:
        """The values and targets that reach a step; and the rows' hashes, or -1 for a fault."""
        name = str(site[0].steps[site[1]].taught_by)
        _, values, faulty = self._values_at(site, table)
        if teacher := self.by_name.get(name):
            _, targets, untaught = self._values_at((teacher, len(teacher.steps)), table)
        else:
            targets, untaught = take_apart(self.raw[name], table[name]), None
        rows = table[FOLD_HASH].to_numpy()
        for wrong in (faulty, untaught):
            rows = rows if wrong is None else np.where(wrong, -1, rows)
        return values, targets, rows

    def _values_at(self, site: Site, table: pa.Table) -> tuple[Feature, Parts, np.ndarray | None]:
        """The feature and values that reach a step, and a mask of rows with a fault, or None."""
        chain, position = site
        feature = self.step_inputs[chain.name][position].feature
        if not position and not chain.upstream:
            return feature, take_apart(feature, table[chain.inputs[0]]), None
        done: dict[str, Tensors] = {}
        batch = self._run_on(table, chain, done, position)
        marks = [rows for made in (batch, *done.values()) for rows in made.faults.values()]
        faulty = np.any(marks, axis=0) if any(rows.any() for rows in marks) else None
        return feature, to_parts(feature, batch), faulty


def _check_folds_differ(chain: Chain, step_inputs: list[StepInput]) -> None:
    """Raises if a category's rows all share a fold, so that none of them would learn of it."""
    for step, step_input in zip(chain.steps, step_inputs, strict=False):
        if step.taught_by and step_input.summary and TargetSums.hides_all(step_input.summary):
            raise UsageError(
                f"{chain.where}: `{step.name}` can't tell repeated rows from different ones, since "
                "the rows have nothing but the category and the target.\nKeep a column that tells "
                "them apart, such as an id."
            )


def counted_rows(table: pa.Table, sources: Iterable[str], most: int | None) -> int:
    """How many rows to run at once, to count the tokens that are made from `sources`."""
    size = sum(table[name].nbytes for name in sources)
    return int(min(most or len(table), 1 + len(table) * _COUNTED_BYTES // max(1, size)))


_lock = threading.Lock()
