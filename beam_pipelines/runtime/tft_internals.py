"""All that Shardmill uses of tensorflow-transform's private parts: its trace, and its analyzers.

Importing this imports tensorflow-transform. tests/transforms/tft/test_analyzers.py holds the
results against those of its public `AnalyzeDataset`.
"""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import tensorflow as tf
from tensorflow.python.trackable import resource
from tensorflow_transform import (
    analyzer_nodes,
    analyzers,
    annotators,
    graph_context,
    graph_tools,
    nodes,
    schema_inference,
    tf2_utils,
    tf_utils,
)

from shardmill.graphs.inlining import Inliner
from shardmill.graphs.values import Tensor
from shardmill.transforms.tft.token_counts import VocabularyRule

_PLAIN_COMBINE = {
    "TensorSource",
    "CacheableCombineAccumulate",
    "CacheableCombineMerge",
    "ExtractCombineMergeOutputs",
}


@dataclass(frozen=True)
class Analyzer:
    """One call of an analyzer in a trace.

    Attributes:
      tensors: What it is given of each batch.
      sinks: The tensors that stand for its results, each with the `future` that computes it.
      operations: The definitions of the operations between those, by the names of their classes.
    """

    tensors: list[Tensor]
    sinks: list[Any]
    operations: dict[str, Any]

    @property
    def keys(self) -> tuple[str, ...]:
        """The outputs of the trace that hold `tensors`."""
        return tuple(f"\0{tensor.name}" for tensor in self.tensors)

    @property
    def combiner(self) -> Any:
        """The combiner, if it alone gives the results, which are then its outputs."""
        is_plain = self.operations.keys() == _PLAIN_COMBINE
        return self.operations["CacheableCombineMerge"].combiner if is_plain else None

    def vocabulary(self) -> VocabularyRule | None:
        """The analyzer's options, if it is a vocabulary ordered by plain counts; else None."""
        counting, pruning, writing = (
            self.operations.get(f"Vocabulary{name}")
            for name in ("Accumulate", "Prune", "OrderAndWrite")
        )
        if not (counting and pruning and writing) or pruning.key_fn:
            return None
        by_count = counting.vocab_ordering_type == analyzers._VocabOrderingType.FREQUENCY
        if not by_count or counting.input_dtype == "uint64":
            return None
        reserved = None
        if "ExtractVocabularyReservedTokens" in self.operations:
            graph = self.tensors[0].graph
            reserved = list(
                tf_utils.fetch_vocabulary_reserved_tokens(graph, writing.vocab_filename)
            )
        return VocabularyRule(
            name=writing.vocab_filename,
            top_k=pruning.top_k,
            min_count=pruning.frequency_threshold,
            reserved=reserved,
            placeholder=analyzers.get_empy_vocabulary_dummy_value(counting.input_dtype)[1],
            with_counts=writing.store_frequency,
            is_shuffled=writing.fingerprint_shuffle,
            is_text=writing.file_format == "text",
        )

    def by_sink(self, path: str, size: int, unpruned: int) -> dict[str, Any]:
        """A vocabulary's results (its file's path, or a size) by the names of their tensors."""

        def result(sink: Any) -> Any:
            counted = sink.future.parent_operation.inputs[0].parent_operation.operation_def
            is_pruned = isinstance(counted, analyzer_nodes.VocabularyPrune)
            return path if sink.is_asset_filepath else max(1, size if is_pruned else unpruned)

        return {sink.tensor.name: result(sink) for sink in self.sinks}

    def in_beam(self, batches: Any, folder: str) -> Iterator[tuple[str, Any]]:
        """Applies tensorflow-transform's own PTransforms to a PCollection of tuples of `tensors`.

        Yields each sink's name, and the PCollection of its value. Files go into `folder`.
        """
        from tensorflow_transform.beam import analyzer_impls, common  # noqa: F401

        class Visitor(common.ConstructBeamPipelineVisitor):
            def visit(self, operation: Any, inputs: Any) -> Any:
                is_source = isinstance(operation, analyzer_nodes.TensorSource)
                return (batches,) if is_source else super().visit(operation, inputs)

        given = dict.fromkeys(field.name for field in dataclasses.fields(Visitor.ExtraArgs))
        known = {"base_temp_dir": folder, "pipeline": batches.pipeline}
        arguments = Visitor.ExtraArgs(**given | known | {"graph": self.tensors[0].graph})
        traverser = nodes.Traverser(Visitor(arguments))
        for sink in self.sinks:
            yield sink.tensor.name, traverser.visit_value_node(sink.future)


class Trace:
    """A `preprocessing_fn` as a graph, in which the `known` results stand for their analyzers.

    Attributes:
      inliner: Gives the function's outputs, and the tensors of the analyzers that are `waiting`.
      module: Tracks all that the graph needs, such as its tables and their files.
    """

    def __init__(
        self,
        function: Callable[[Any], dict[str, Any]],
        specs: Mapping[str, Any],
        known: dict[str, Tensor],
        folder: str,
    ) -> None:
        self.module = module = tf.Module()
        self._ranged: list[str] = []

        def traced(inputs: Any) -> dict[str, Any]:
            with graph_context.TFGraphContext(module, folder, known):
                outputs = function(inputs)
            graph = tf.compat.v1.get_default_graph()
            ranges = dict(_ranges(graph, outputs))
            self._ranged = list(ranges)
            outputs |= {f"\0range {name}": tf.stack(ends) for name, ends in ranges.items()}
            for analyzer in _analyzers(graph, analyzer_nodes.ALL_REPLACEMENTS):
                outputs |= dict(zip(analyzer.keys, analyzer.tensors, strict=True))
            return outputs

        tables, objects = resource.ResourceTracker(), annotators.ObjectTracker()
        variables = []

        def tracked(create: Callable[..., Any], **arguments: Any) -> Any:
            variables.append(variable := create(**arguments))
            return variable

        with (
            resource.resource_tracker_scope(tables),
            annotators.object_tracker_scope(objects),
            tf.variable_creator_scope(tracked),
        ):
            concrete = tf.function(traced, [dict(specs)], autograph=False).get_concrete_function()
        self._graph = graph = concrete.graph
        self._inputs = tf2_utils.get_structured_inputs_from_func_graph(graph)
        files = graph.get_collection(tf.compat.v1.GraphKeys.ASSET_FILEPATHS)
        starters = [own._initializer for own in tables.resources if hasattr(own, "_initializer")]
        module.shardmill_parts = [
            *variables, *tables.resources, *starters, *objects.trackable_objects,
            *map(tf.saved_model.Asset, files),
        ]  # fmt: skip
        self.inliner = Inliner(concrete)
        self.waiting = _analyzers(graph, analyzer_nodes.TENSOR_REPLACEMENTS)
        self.is_fitted = bool(known)

    def ready(self) -> list[Analyzer]:
        """The waiting analyzers that need the result of no other."""
        unknown = [
            (tf_utils.hashable_tensor_or_op(sink.tensor), False)
            for analyzer in self.waiting
            for sink in analyzer.sinks
        ]
        judge = graph_tools.InitializableGraphAnalyzer(self._graph, self._inputs, unknown)
        return [own for own in self.waiting if all(map(judge.ready_to_run, own.tensors))]

    def sources(self) -> dict[str, set[str]]:
        """The inputs that each analyzer reads, by the names of its results."""
        return {
            sink.tensor.name: self.inliner.needs(*analyzer.keys, by_value=True)
            for analyzer in _analyzers(self._graph, analyzer_nodes.ALL_REPLACEMENTS)
            for sink in analyzer.sinks
        }

    def ranges(self) -> dict[str, tuple[int, int]]:
        """The least and the greatest value of each output that a mapper has said to hold ids."""
        keys = [f"\0range {name}" for name in self._ranged]

        def ends() -> dict[str, Any]:
            needed = self.inliner.needs(*keys)
            given = tf2_utils.supply_missing_inputs(self._inputs, 1, needed) if needed else {}
            return self.inliner(given, keys)

        found = tf.function(ends, autograph=False)() if keys else {}
        pairs = zip(self._ranged, keys, strict=True)
        return {name: (int(found[key][0]), int(found[key][1])) for name, key in pairs}

    def file_names(self) -> dict[str, str]:
        """The names of the vocabularies' files, by the names that the function gave them."""
        return dict(annotators.get_asset_annotations(self._graph))


def _analyzers(graph: Any, collection: str) -> list[Analyzer]:
    found: dict[int, Analyzer] = {}
    for sink in graph.get_collection(collection):
        operations = {type(own).__name__: own for own in _definitions(sink.future)}
        source = operations["TensorSource"]
        analyzer = found.setdefault(id(source), Analyzer(list(source.tensors), [], {}))
        analyzer.sinks.append(sink)
        analyzer.operations.update(operations)
    return list(found.values())


def _definitions(value: Any) -> Iterator[Any]:
    yield value.parent_operation.operation_def
    for earlier in value.parent_operation.inputs:
        yield from _definitions(earlier)


def _ranges(graph: Any, outputs: Mapping[str, Any]) -> Iterator[tuple[str, list[Tensor]]]:
    collections = (
        schema_inference._TF_METADATA_TENSOR_COLLECTION,
        schema_inference._TF_METADATA_TENSOR_MIN_COLLECTION,
        schema_inference._TF_METADATA_TENSOR_MAX_COLLECTION,
    )
    names = {tf_utils.get_values(value).ref(): name for name, value in outputs.items()}
    for tensor, *ends in zip(*map(graph.get_collection, collections), strict=True):
        if tensor.ref() in names:
            yield names[tensor.ref()], [tf.cast(tf.reshape(end, []), tf.int64) for end in ends]
