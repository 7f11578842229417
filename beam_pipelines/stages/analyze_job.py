"""The child process of `AnalyzeFunction`, which traces the function and fits its analyzers.

The function is traced, the analyzers that need no other's result are fitted in one job, and it is
traced again with their results, until none is left. Counts and combiners are fitted as the built-in
steps are. Any other analyzer runs beside them, as tensorflow-transform's own PTransforms.
"""

import contextlib
import gc
import hashlib
import math
import operator
import os
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import apache_beam as beam
import numpy as np
import tensorflow as tf

from shardmill.beam_pipelines.runners.beam_internals import pickle_by_value
from shardmill.beam_pipelines.runners.engine import Engine, quiet_beam
from shardmill.beam_pipelines.runners.worker_process import ForwardingReporter, interruptible
from shardmill.beam_pipelines.runtime.driver import Driver
from shardmill.beam_pipelines.runtime.job import Job
from shardmill.beam_pipelines.runtime.stage import Stage
from shardmill.beam_pipelines.runtime.tasks import ForEach, InParallel
from shardmill.beam_pipelines.runtime.tft_internals import Analyzer, Trace
from shardmill.beam_pipelines.stages.fit import FitSteps
from shardmill.building.plan.states import Prepared
from shardmill.building.plan.tally import SavedGraph
from shardmill.building.plan.write_plan import output_schema
from shardmill.reader.vocabularies import SUFFIX
from shardmill.records.files import storage
from shardmill.records.files.sealing import Seal
from shardmill.records.files.sharing import Shared
from shardmill.records.files.tables import load_table
from shardmill.rows.unit_reader import UnitReader
from shardmill.rows.units import Unit
from shardmill.schemas.dtypes import BYTES, FLOAT64, INT64
from shardmill.schemas.errors import ShardmillError, UsageError
from shardmill.schemas.features import RowSchema
from shardmill.transforms.saved_model import TransformGraph
from shardmill.transforms.tft.failures import root_cause
from shardmill.transforms.tft.phase import AnalyzerRequest, Combined, Phase
from shardmill.transforms.tft.token_counts import TokenCounts
from shardmill.transforms.tft.user_function import UserGraph
from shardmill.transforms.tft.user_tracing import Adapter
from shardmill.user_code.code import users_modules

_OBJECTS_A_COLLECTION = 100_000


def analyze_and_save(rows: Prepared, engine: Engine, levels: int, folder: str) -> SavedGraph:
    """Fits the `preprocessing_fn`, and saves it with the built-in steps as one graph.

    `folder` is for the files of tensorflow-transform's own PTransforms.
    """
    # Tracing makes millions of objects that stay, which collections would go through.
    gc.freeze()
    gc.set_threshold(_OBJECTS_A_COLLECTION)
    quiet_beam()
    assert rows.context.request.function is not None
    code, program = rows.context.request.function.value, rows.fitted_program
    is_small = len(rows.train_units) < 2
    driver = Driver(engine, rows.scratch, ForwardingReporter(), is_small=is_small, levels=levels)
    try:
        with code.importable(), tempfile.TemporaryDirectory() as files:
            adapter = Adapter(code.load_callable(), program.schema, _wide_features(rows))
            trace = _analyzed(adapter, rows, driver, files, folder)
            user = _user_graph(trace, adapter, program.schema, files)
            schema, _ = output_schema(made := RowSchema(user.outputs), rows.columns, rows.context)
            saved = storage.unique(rows.scratch, "graph")
            description = TransformGraph(program, user, schema).save(saved)
    except Exception as error:
        cause = root_cause(error, code.where)
        cause = cause if isinstance(cause, ShardmillError) else code.failure(cause)
        raise type(cause)(str(cause).split(" [while running")[0]) from None
    return SavedGraph(saved, description, made, code.loaded_hashes())


def _analyzed(adapter: Adapter, rows: Prepared, driver: Driver, files: str, folder: str) -> Trace:
    """The trace in which every analyzer has its result. `files` is a local folder."""
    known: dict[str, Any] = {}
    trace = Trace(adapter.function, adapter.specs, known, files)
    sources, weights = trace.sources(), _weights_digest(trace)
    while trace.waiting:
        results = _fitted(trace, adapter.wide, rows, driver, files, folder)
        for sink in (sink.tensor for analyzer in trace.waiting for sink in analyzer.sinks):
            if sink.name in results:
                known[sink.name] = tf.constant(results[sink.name], sink.dtype)
        trace = Trace(adapter.function, adapter.specs, known, files)
        now = trace.sources()
        # A result that is known no longer leads back to the inputs that it came from.
        if now.keys() != sources.keys() or any(now[name] - sources[name] for name in now):
            raise UsageError(
                "The preprocessing_fn calls its analyzers in another order each time that it is "
                "traced. Call them in a fixed order, or give each a `name` of its own."
            )
        if _weights_digest(trace) != weights:
            raise UsageError(
                "The preprocessing_fn makes other weights each time that it is traced, so its "
                "analyzers would be fitted on other values than it gives.\nGive its random "
                "generator a seed, or load saved weights."
            )
    return trace


def _weights_digest(trace: Trace) -> bytes:
    """A digest of the numeric variables that a trace has made, in any order."""
    parts = tf.train.TrackableView(trace.module).descendants()
    variables = (own for own in parts if isinstance(own, tf.Variable) and own.dtype.is_numeric)
    return b"".join(sorted({hashlib.sha256(own.numpy().tobytes()).digest() for own in variables}))


def _fitted(
    trace: Trace, wide: tuple[str, ...], rows: Prepared, driver: Driver, files: str, folder: str
) -> dict[str, Any]:
    """Runs the job of one phase. Gives the results by the names of their tensors."""
    ready = {f"analyzer-{number}": own for number, own in enumerate(trace.ready())}
    rules = {key: rule for key, own in ready.items() if (rule := own.vocabulary())}
    accumulators: dict[str, Any] = {
        key: Combined(BYTES, own.combiner) for key, own in ready.items() if own.combiner
    } | {key: TokenCounts(BYTES, r.top_k, math.ceil(r.min_count)) for key, r in rules.items()}
    requests = tuple(
        AnalyzerRequest(key, own.keys, trace.inliner.needs(*own.keys), accumulators.get(key))
        for key, own in ready.items()
    )
    phase = Phase(rows.program, wide, requests, storage.unique(rows.scratch, "phase"))
    phase.extract_graph(trace.inliner, trace.module)
    if not driver.job.in_driver_process:
        phase.save_graph()
    others = {key: own for key, own in ready.items() if key not in accumulators}
    stage = _FitPhase(driver.job, Shared(phase), rows.reader, others, folder)
    # Only a job on a cluster needs cancelling. Otherwise an interrupt ends this process at once.
    with interruptible() if driver.engine.cluster else contextlib.nullcontext():
        summaries = driver.apply(replace(rows, phase=stage.phase), stage).program.summaries
    phase.check_values(summaries)
    results = {
        name: driver.job.seal.loads(storage.read(path)) for name, path in stage.paths.items()
    }
    for key, accumulator in accumulators.items():
        summary, analyzer = load_table(summaries[key]), ready[key]
        if key in rules:
            results |= analyzer.by_sink(*rules[key].write(summary, tempfile.mkdtemp(dir=files)))
        else:
            outputs = accumulator.outputs(summary)
            results |= {s.tensor.name: outputs[s.future.value_index] for s in analyzer.sinks}
    return results


class _FitPhase(Stage):
    """Fits the analyzers that are ready in one trace.

    `others` are those that run as tensorflow-transform's own PTransforms. Each of their results is
    pickled into the file that `paths` has for its tensor's name.
    """

    def __init__(
        self,
        job: Job,
        phase: Shared[Phase],
        reader: UnitReader,
        others: dict[str, Analyzer],
        folder: str,
    ) -> None:
        super().__init__(job)
        self.phase, self._reader, self._others, self._folder = phase, reader, others, folder
        self.paths: dict[str, str] = {}

    def expand(self, rows: Any) -> Any:
        if self._others:
            for module in users_modules():
                pickle_by_value(module)
            tf.io.gfile.makedirs(folder := os.path.join(self._folder, "tft"))
            units = rows | ForEach(self.job, _train_units)
            arguments = self.phase, Shared(self._reader), list(self._others)
            batches = units | InParallel(self.job, _arrays_of_unit, *arguments)
        for key, analyzer in self._others.items():
            own = batches | key >> beam.Map(operator.itemgetter(key))
            for name, result in analyzer.in_beam(own, folder):
                self.paths[name] = path = storage.unique(self.job.scratch, "analyzed")
                _ = result | f"Save{len(self.paths)}" >> beam.Map(_save_result, path, self.job.seal)
        return rows | FitSteps(self.job, 1)


def _train_units(rows: Prepared) -> Iterator[Unit]:
    yield from rows.train_units


def _arrays_of_unit(
    unit: Unit, phase: Shared[Phase], reader: Shared[UnitReader], keys: list[str]
) -> Iterator[object]:
    for batch in phase.value.batches(reader.value.read_train(unit).table):
        yield {key: tuple(map(np.asarray, batch[key])) for key in keys}


def _save_result(result: Any, path: str, seal: Seal) -> None:
    storage.write(path, seal.dumps(result))


def _user_graph(trace: Trace, adapter: Adapter, inputs: RowSchema, folder: str) -> UserGraph:
    """The fully analyzed function, with its outputs' features and its vocabularies' files.

    `folder` has the files that Shardmill itself has fitted.
    """
    ids = {name: high + 1 for name, (low, high) in trace.ranges().items() if low == 0}
    outputs = tuple(
        replace(f, ids=ids[f.name]) if f.name in ids and f.dtype == INT64 else f
        for f in adapter.outputs
    )
    parts = tf.train.TrackableView(trace.module).descendants()
    assets = (own.asset_path for own in parts if isinstance(own, tf.saved_model.Asset))
    every = {os.fsdecode(np.asarray(tf.get_static_value(own)).item()) for own in assets}
    # Of two files with one name, that name goes to the one that was fitted.
    in_order = sorted(every, key=lambda path: (path.startswith(folder), path))
    paths = {os.path.basename(path): path for path in in_order}
    files = {file.removesuffix(SUFFIX): path for file, path in paths.items()}
    files |= {name: paths[file] for name, file in trace.file_names().items() if file in paths}
    return UserGraph(
        trace.inliner,
        trace.module,
        inputs,
        adapter.wide,
        outputs,
        adapter.passed,
        files,
        trace.is_fitted,
    )


def _wide_features(rows: Prepared) -> tuple[str, ...]:
    """The float64 features that the spec asks for by name. The function sees others as float32."""
    declared, chains = rows.context.spec.features, rows.program.chains
    asked = {chain.name for chain in chains if chain.steps and chain.steps[-1].names_dtype}
    asked |= {name for name, feature in declared.items() if feature.dtype == FLOAT64.name}
    features = rows.program.schema.features
    return tuple(f.name for f in features if f.dtype == FLOAT64 and f.name in asked)
