"""`Dataset.export`: a build's transforms and a Keras model, as one SavedModel."""

import functools
import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from shardmill.graphs.assertions import assertion
from shardmill.graphs.description import GraphDescription, description_of
from shardmill.graphs.inlining import Inliner
from shardmill.graphs.running import StoredGraph
from shardmill.graphs.tensorflow_import import tensorflow
from shardmill.graphs.values import Tensor, Tensors, input_prefixes, specs_of
from shardmill.reader.options import CheckedOptions
from shardmill.reader.projection import Projection, project
from shardmill.reader.serving.batches import loaded_tensors
from shardmill.reader.serving.examples import read_examples
from shardmill.reader.serving.inputs import ServingInput, checked, inputs_for
from shardmill.reader.serving.models import check_model, model_inputs, named_outputs, resources_of
from shardmill.records.files import storage
from shardmill.records.manifest import Manifest, Stored
from shardmill.records.names import TRANSFORM_FN
from shardmill.schemas import nests
from shardmill.schemas.errors import ShardmillError, UsageError, listed, quoted

Predict = Callable[[Projection, Mapping[str, Tensors]], dict[str, Tensor]]


def export(
    stored: Stored, model: Any, path: str | os.PathLike[str], options: CheckedOptions
) -> None:
    """Saves a SavedModel that takes raw values, and needs neither the dataset nor Shardmill.

    Its signatures are `serving_default`, `serving_masked` and `serving_examples`, and take only the
    raw features that the model's outputs depend on.
    """
    tf, manifest, target = tensorflow(), stored.manifest, storage.locate(path)
    if model is None:
        options.pad = options.pad or "longest"
    else:
        check_model(model)
    _check_target(target)

    def predict(projection: Projection, batches: Mapping[str, Tensors]) -> dict[str, Tensor]:
        element = projection.pack(loaded_tensors(projection.forms, batches))
        try:
            element = options.map(element, tf.zeros([2], tf.int32)) if options.map else element
            if model is None:
                return named_outputs(tf.nest.map_structure(_dense, element))
            return named_outputs(model(model_inputs(model, element), training=False))
        except ShardmillError:
            raise
        except (KeyError, TypeError, ValueError) as error:
            raise UsageError(
                f"export: the model can't take the features {listed(projection.forms)}: {error}\n"
                "Give `export` the `features`, `label`, `masks`, `pad` and `map` that `load` had."
            ) from error

    projection = _inputs_only(manifest, options)
    if (
        model is not None
        and options.features is None
        and (used := _used_features(projection, predict))
    ):
        projection = _inputs_only(manifest, replace(options, features=used))
    described, module = description_of(manifest), tf.Module()
    transform, module.transforms = _transforms(stored, described, list(projection.forms))
    inputs = _raw_inputs(described, list(projection.forms))

    def serve(flat: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return predict(projection, transform(flat))

    signatures = _signatures(serve, inputs, described)
    module.resources = resources_of(model, signatures.values())
    try:
        with storage.local_folder(target) as folder:
            tf.saved_model.save(module, folder, signatures)
    except (OSError, tf.errors.OpError) as error:
        raise UsageError(
            f"export: {storage.shown(target)} can't be written: {error}. Choose another folder."
        ) from error


def _dense(tensor: Any) -> Tensor:
    tf = tensorflow()
    return (
        tf.sparse.to_dense(tf.sparse.reorder(tensor))
        if isinstance(tensor, tf.SparseTensor)
        else tensor
    )


def _check_target(target: str) -> None:
    """Refuses a folder with other files in it, which saving would mix with the model's."""
    if not storage.exists(target) or storage.exists(storage.join(target, "saved_model.pb")):
        return
    if storage.is_file(target) or storage.files_under(target):
        raise UsageError(
            f"export: {storage.shown(target)} is neither empty nor a SavedModel. Give a new folder."
        )


def _inputs_only(manifest: Manifest, options: CheckedOptions) -> Projection:
    """The projection that `load` would make, without the label."""
    projection = project(manifest, {}, replace(options, label=options.label or False))
    nest = projection.nest
    if projection.labels and isinstance(nest, nests.Group):
        nest = nest.children[0]
    names = set(nests.leaves(nest))
    return Projection({n: form for n, form in projection.forms.items() if n in names}, nest)


def _used_features(projection: Projection, predict: Predict) -> list[str] | None:
    """The features that the model's outputs depend on, or None if all must be kept.

    All must be kept in a tuple, where leaving one out would shift the positions of the others.
    """
    groups = (node for _, node in nests.walk(projection.nest) if isinstance(node, nests.Group))
    if len(projection.forms) < 2 or any(group.kind != "dict" for group in groups):
        return None
    features = {f"f{at}": form.feature for at, form in enumerate(projection.forms.values())}
    specs = {prefix: specs_of(feature).flat(prefix) for prefix, feature in features.items()}

    def probe(flat: Mapping[str, Tensor]) -> dict[str, Tensor]:
        batches = {f.name: Tensors.from_flat(flat, prefix, f) for prefix, f in features.items()}
        return predict(projection, batches)

    traced = tensorflow().function(probe, autograph=False)
    flat_specs = {key: spec for flat in specs.values() for key, spec in flat.items()}
    inliner = Inliner(traced.get_concrete_function(flat_specs))
    needed = inliner.needs(*inliner.output_specs, by_value=True)
    return [feature.name for prefix, feature in features.items() if needed & specs[prefix].keys()]


def _raw_inputs(described: GraphDescription, outputs: list[str]) -> list[ServingInput]:
    """The serving inputs for the raw features that `outputs` are made from."""
    needed = {
        n for output in outputs for n in described.needs.get(output) or [described.passed[output]]
    }
    features = [feature for feature in described.raw.features if feature.name in needed]
    if feature := next((f for f in features if f.dtype.family == "complex"), None):
        raise UsageError(
            f"export: {quoted(feature.name)} is {feature.describe()}, which a tf.train.Example "
            "can't hold. Store its real and imaginary parts as floats."
        )
    return inputs_for(features, described.rules)


def _transforms(
    stored: Stored, described: GraphDescription, outputs: list[str]
) -> tuple[Callable[[Mapping[str, Tensor]], dict[str, Tensors]], list[Any]]:
    """A function that traces the stored transforms, and what a saved model must keep for it.

    A row that the build would have rejected fails the call.
    """
    prefixes, wanted = input_prefixes(described.raw), set(outputs)
    passed = {name: source for name, source in described.passed.items() if name in wanted}
    computed = {
        f"out{at}": feature
        for at, feature in enumerate(described.output.features)
        if feature.name in wanted and feature.name in described.needs
    }
    faults = {f"fault{at}": f for at, f in enumerate(described.faults) if wanted & set(f.outputs)}
    specs = {k: s for prefix, f in computed.items() for k, s in specs_of(f).flat(prefix).items()}
    graph = StoredGraph(stored.checked(TRANSFORM_FN), described)
    run, resources = graph.on_tensors([*specs, *faults])

    def transform(flat: Mapping[str, Tensor]) -> dict[str, Tensors]:
        batches = {
            name: Tensors.from_flat(flat, prefixes[source], described.raw[source])
            for name, source in passed.items()
        }
        results = run(flat)
        # A table's lookup comes out of a stored graph with no rank, which Keras refuses.
        results |= {k: tensorflow().ensure_shape(results[k], s.shape) for k, s in specs.items()}
        for prefix, feature in computed.items():
            batch = Tensors.from_flat(results, prefix, feature)
            for key, fault in faults.items():
                if feature.name in fault.outputs:
                    message = f"A value of {listed([fault.source, *fault.others])} {fault.reason}"
                    batch = replace(batch, values=checked(batch.values, results[key], message))
            batches[feature.name] = batch
        return batches

    return transform, resources


def _signatures(
    serve: Callable[[Mapping[str, Tensor]], dict[str, Tensor]],
    inputs: list[ServingInput],
    described: GraphDescription,
) -> dict[str, Any]:
    """The SavedModel's signatures. All call one function, so that the model is saved once."""
    tf, prefixes = tensorflow(), input_prefixes(described.raw)
    function = functools.partial(tf.function, autograph=False)

    def flat(batches: Mapping[str, Tensors]) -> dict[str, Tensor]:
        return {k: v for name, b in batches.items() for k, v in b.flat(prefixes[name]).items()}

    specs = flat({given.feature.name: specs_of(given.feature) for given in inputs})
    shared = function(serve).get_concrete_function(specs)

    def call(batches: Mapping[str, Tensors]) -> Any:
        rows = {name: batch.rows for name, batch in batches.items()}
        message = f"Give the same number of rows for each of {listed(rows)}. They have"
        counts = tf.stack(list(rows.values()))
        check = assertion(tf.reduce_all(counts == counts[0]), message, counts, shown=len(rows))
        with tf.control_dependencies([check]):
            return shared(flat(batches))

    def from_tensors(tensors: Mapping[str, Tensor]) -> Any:
        return call({given.feature.name: given.read(tensors) for given in inputs})

    def from_examples(examples: Tensor) -> Any:
        return call(read_examples(examples, inputs))

    signatures = {
        name: function(from_tensors).get_concrete_function(
            {k: spec for given in inputs for k, spec in given.specs(masked=masked).items()}
        )
        for name, masked in {"serving_default": False, "serving_masked": True}.items()
    }
    examples = tf.TensorSpec([None], tf.string, name="examples")
    return signatures | {
        "serving_examples": function(from_examples).get_concrete_function(examples)
    }
