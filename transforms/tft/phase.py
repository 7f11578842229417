"""The analyzers of a `preprocessing_fn` that one pass over `train` can fit, as accumulators."""

import functools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from shardmill.graphs.inlining import Inliner
from shardmill.graphs.loading import load_graph
from shardmill.graphs.running import failures_explained
from shardmill.graphs.tensorflow_import import tensorflow
from shardmill.graphs.values import Tensor, Tensors, to_array, to_tensors
from shardmill.records.files import storage
from shardmill.records.files.sealing import Seal
from shardmill.records.files.tables import load_table
from shardmill.schemas.columns.parts import take_apart
from shardmill.schemas.dtypes import BYTES
from shardmill.schemas.errors import UsageError, listed
from shardmill.transforms.accumulators import Accumulator, Counts
from shardmill.transforms.program import Program
from shardmill.transforms.tft.user_function import given_view

# The key of the summary that names the inputs which have a value.
_VALUED = "valued"


@dataclass(frozen=True)
class Combined(Accumulator):
    """Runs one of tensorflow-transform's combiners. A summary is a row with a pickled state."""

    combiner: Any
    seal: Seal = field(default_factory=Seal)

    def of_batch(self, arrays: tuple[np.ndarray, ...] | None) -> pa.Table:
        state = self.combiner.create_accumulator()
        return self._summary(self.combiner.add_input(state, arrays) if arrays else state)

    def combine(self, summaries: pa.Table) -> pa.Table:
        states = [self.seal.loads(own) for own in summaries.column(0).to_pylist()]
        return self._summary(self.combiner.compact(self.combiner.merge_accumulators(states)))

    def outputs(self, summary: pa.Table) -> Any:
        return self.combiner.extract_output(self.seal.loads(summary.column(0)[0].as_py()))

    def _summary(self, state: Any) -> pa.Table:
        return pa.table({"state": pa.array([self.seal.dumps(state)], pa.large_binary())})


class _Names(Accumulator):
    """The distinct `name`s of some features."""

    def combine(self, summaries: pa.Table) -> pa.Table:
        return _named(summaries["name"].to_pylist())


def _named(names: Iterable[str]) -> pa.Table:
    return pa.table({"name": pa.array(sorted(set(names)), pa.string())})


@dataclass(frozen=True)
class AnalyzerRequest:
    """An analyzer to fit. It reads the `tensors` of a trace, made from the features `sources`.

    One without an `accumulator` is left to tensorflow-transform.
    """

    key: str
    tensors: tuple[str, ...]
    sources: set[str]
    accumulator: Any


@dataclass(frozen=True)
class Phase:
    """One pass over `train`: runs the steps of `program`, and computes some analyzers' inputs.

    Attributes:
      wide: The features that the function sees as float64.
      folder: Where workers in other processes find the graph.
    """

    program: Program
    wide: tuple[str, ...]
    analyzers: tuple[AnalyzerRequest, ...]
    folder: str

    def __reduce__(self) -> tuple[Any, ...]:
        return Phase, (self.program, self.wide, self.analyzers, self.folder)

    @functools.cached_property
    def inputs(self) -> set[str]:
        return {name for request in self.analyzers for name in request.sources}

    def requests(self) -> list[AnalyzerRequest]:
        """The analyzers that Shardmill fits itself, and a request for the inputs with a value."""
        own = [request for request in self.analyzers if request.accumulator]
        valued = AnalyzerRequest(_VALUED, (), self._may_lack_values, _Names(BYTES))
        return [*own, valued] if self._may_lack_values else own

    def check_values(self, summaries: Mapping[str, str]) -> None:
        """Raises if `train` has no value in any input of an analyzer."""
        valued = load_table(summaries[_VALUED])["name"].to_pylist() if self._may_lack_values else ()
        empty = self._may_lack_values - set(valued)
        if lacking := next((a.sources for a in self.analyzers if set() < a.sources <= empty), None):
            raise UsageError(
                f"An analyzer of the preprocessing_fn finds no value of {listed(sorted(lacking))} "
                "in `train` to be fitted on.\nFill the column there, or don't analyze it."
            )

    @functools.cached_property
    def _may_lack_values(self) -> set[str]:
        features = (self.program.schema[name] for name in self.inputs)
        return {feature.name for feature in features if feature.nullable or not feature.size}

    def extract_graph(self, inliner: Inliner, module: Any) -> None:
        """Extracts the graph that computes the analyzers' inputs from a trace of the function.

        `module` tracks the trace's resources.
        """
        tf = tensorflow()

        def analyzed(inputs: Mapping[str, Any]) -> dict[str, Any]:
            tensors = inliner(inputs, {key for own in self.analyzers for key in own.tensors})
            return {
                own.key: _with_tokens_counted(own, [tensors[k] for k in own.tensors])
                for own in self.analyzers
            }

        specs = {name: inliner.input_specs[name] for name in self.inputs}
        holder = self.__dict__["_graph"] = tf.Module()
        holder.parts, holder.analyzed = module, tf.function(analyzed, [specs], autograph=False)
        holder.analyzed.get_concrete_function()

    def save_graph(self) -> None:
        """Writes the extracted graph to `folder` as a SavedModel, for other processes to load."""
        with storage.local_folder(self.folder) as folder:
            tensorflow().saved_model.save(self._graph, folder, signatures={})

    def summaries(self, table: pa.Table) -> dict[str, pa.Table]:
        """Each request's summary of a unit's raw training rows."""
        accumulators = {own.key: own.accumulator for own in self.analyzers if own.accumulator}
        found: dict[str, pa.Table] = {}
        valued: set[str] = set()
        for rows in self._good_rows(table):
            for name in self._may_lack_values - valued:
                parts = take_apart(self.program.schema[name], rows[name])
                valued |= {name} if parts.is_valid(len(parts.offsets)).any() else set()
            batch = self._analyzed(rows) if accumulators else {}
            for key, accumulator in accumulators.items():
                summary = _summarized(accumulator, batch[key])
                if key in found:
                    summary = accumulator.combine(pa.concat_tables([found[key], summary]))
                found[key] = summary
        found = found or {key: _summarized(own, None) for key, own in accumulators.items()}
        return found | ({_VALUED: _named(valued)} if self._may_lack_values else {})

    def batches(self, table: pa.Table) -> Iterator[dict[str, list[Tensor]]]:
        """What each analyzer is given, by its key."""
        return map(self._analyzed, self._good_rows(table))

    def _good_rows(self, table: pa.Table) -> Iterator[pa.Table]:
        """The rows after the built-in steps, less those that a step refuses."""
        if not len(table):
            return
        for rows, faults in self.program.apply_in_parts(table):
            if faults:
                rows = rows.filter(~np.isin(np.arange(len(rows)), [fault.row for fault in faults]))
            if len(rows):
                yield rows

    def _analyzed(self, rows: pa.Table) -> dict[str, list[Tensor]]:
        views = {name: self._view(name, rows) for name in self.inputs}
        with failures_explained():
            batch: dict[str, list[Tensor]] = self._graph.analyzed(views)
        return batch

    @functools.cached_property
    def _graph(self) -> Any:
        return load_graph(self.folder)

    def _view(self, name: str, table: pa.Table) -> Any:
        feature = self.program.schema[name]
        batch: Tensors = to_tensors(feature, take_apart(feature, table[name]))
        return given_view(batch, feature, self.wide)


def _with_tokens_counted(request: AnalyzerRequest, tensors: list[Tensor]) -> list[Tensor]:
    """An analyzer's inputs; for a vocabulary, reduced to the distinct tokens and their counts."""
    if not isinstance(request.accumulator, Counts):
        return tensors
    tf, (tokens,) = tensorflow(), tensors
    is_text = tokens.dtype == tf.string
    distinct, _, counts = tf.unique_with_counts(tokens if is_text else tf.cast(tokens, tf.int64))
    return [distinct if is_text else tf.strings.as_string(distinct), counts]


def _summarized(accumulator: Any, tensors: list[Tensor] | None) -> pa.Table:
    if isinstance(accumulator, Combined):
        return accumulator.of_batch(tuple(map(np.asarray, tensors or ())))
    if tensors is None:
        return pa.schema({"value": BYTES.physical, "count": pa.int64()}).empty_table()
    return pa.table({"value": to_array(tensors[0]), "count": np.int64(tensors[1])})
