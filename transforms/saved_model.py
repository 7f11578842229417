"""Saves a build's transforms: as a plan, and as a SavedModel in tensorflow-transform's layout.

The SavedModel's `transform_fn` is the standard one, in tensorflow-transform's three dtypes. If the
plan can't make everything, `exact_fn` makes the rest, in the features' own dtypes. If a step has
also learned targets, `held_out_fn` does so with no row seeing its own.
"""

import functools
import tempfile
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any

from shardmill.graphs.description import (
    FITTED_ROWS,
    FOLD_HASH,
    NO_FOLD,
    WHOLE_GRAPH,
    GraphDescription,
    GraphFault,
)
from shardmill.graphs.lowering import batch_input
from shardmill.graphs.plan import Builder, Plan
from shardmill.graphs.plan_files import save_plan
from shardmill.graphs.tensorflow_import import tensorflow
from shardmill.graphs.tf.backend import TensorFlowBackend
from shardmill.graphs.values import (
    Tensor,
    Tensors,
    dtypes_of,
    input_prefixes,
    input_signature,
    tf_dtype,
)
from shardmill.records import schema_proto
from shardmill.records.files import storage
from shardmill.records.files.tables import to_buffer
from shardmill.records.names import RAW_METADATA, SCHEMA_FILE, TRANSFORM_FN
from shardmill.schemas.features import RowSchema
from shardmill.transforms.fits import fit_digest
from shardmill.transforms.growth import lowered_tokens
from shardmill.transforms.program import Program
from shardmill.transforms.tft import tft_view
from shardmill.transforms.tft.user_function import UserGraph
from shardmill.transforms.vocabulary_files import save_vocabularies

_Run = Callable[..., dict[str, Tensor]]


class TransformGraph:
    """The built-in steps followed by the user's function, less all that `output` doesn't need."""

    def __init__(self, program: Program, user: UserGraph | None, output: RowSchema) -> None:
        self._program = program
        self._user = user
        self._chains = program.by_name
        # For each output, the features after the built-in steps that it is made from.
        self._uses = {
            name: self._user.needs(name) if self._user else {name} for name in output.by_name
        }
        passed, needs = {}, {}
        for name, used in self._uses.items():
            chains = [self._chains[n] for n in used if n in self._chains]
            sources = sorted(set(used - self._chains.keys()).union(*(c.sources for c in chains)))
            stepped = any(self._chains[n].steps for n in program.behind(used))
            if stepped or (user and name not in user.passed):
                needs[name] = sources
            else:
                passed[name] = sources[0]
        self.description = GraphDescription(
            program.raw,
            output,
            passed,
            needs,
            hashed=[name for name in needs if user and user.hashes(name)],
            images=program.images,
            slice_rows=program.slice_rows,
            box_frames=program.box_frames,
            fold_key=list(program.folds.key) if program.folds else None,
            boxes={
                name: chain.steps[0].follows
                for name, chain in self._chains.items()
                if len(chain.steps) == 1 and chain.steps[0].follows
            },
        )
        self._prefixes = {name: f"chain{at}" for at, name in enumerate(self._chains)}

    def save(self, directory: str, *, transform_fn: bool = True) -> GraphDescription:
        """Writes the plan, the vocabularies and any SavedModel into a build's folder."""
        if not any(step.has_asset for chain in self._program.chains for step in chain.steps):
            return self._save(directory, transform_fn)
        # TensorFlow copies a model's assets into its folder.
        with tempfile.TemporaryDirectory(prefix="shardmill-") as local:
            assets = local if transform_fn else storage.join(directory, TRANSFORM_FN, "assets")
            self._program = replace(self._program, assets=assets)
            return self._save(directory, transform_fn)

    def _save(self, directory: str, transform_fn: bool) -> GraphDescription:
        plan, raw = self._lower(), self._program.raw
        stored, rest = self._divided(plan)
        digest = save_plan(stored, storage.join(directory, TRANSFORM_FN))
        if transform_fn:
            self._save_model(plan, rest, storage.join(directory, TRANSFORM_FN))
        if (rows := self._program.fitted_rows) is not None:
            storage.write(storage.join(directory, TRANSFORM_FN, FITTED_ROWS), to_buffer(rows))
        path = storage.join(directory, RAW_METADATA, SCHEMA_FILE)
        storage.write(path, schema_proto.to_text(tft_view.view_proto(raw)))
        vocabularies = save_vocabularies(
            self._program, directory, self._user.files if self._user else {}
        )
        return replace(
            self.description,
            plan=digest,
            needs_tensorflow=bool(rest),
            vocabularies=vocabularies,
            fits={name: fit for name in self.description.needs if (fit := self._fit_of(name))},
        )

    def _divided(self, plan: Plan) -> tuple[Plan, list[str]]:
        """The plan to store, with the outputs of `GraphDescription`, and those that it lacks."""
        described, user = self.description, self._user
        keys = [f"fault{at}" for at in range(len(described.faults))]
        keys += [key for growing in described.growing.values() for key in growing.outputs]
        origins: dict[str, str | None] = {key: key for key in keys}
        for at, feature in enumerate(described.output.features):
            if feature.name in described.needs:
                chain = user.passed.get(feature.name) if user else feature.name
                for part in dtypes_of(feature).flat(""):
                    origins[f"out{at}{part}"] = chain and self._prefixes[chain] + part
        known = {name: plan.outputs[name] for name in plan.transparent()}
        outputs = {key: known[name] for key, name in origins.items() if name in known}
        return replace(plan, outputs=outputs).only(outputs), [
            k for k in origins if k not in outputs
        ]

    def _save_model(self, plan: Plan, rest: list[str], directory: str) -> None:
        tf, raw = tensorflow(), self._program.raw
        backend, module = TensorFlowBackend(self._program.assets), tf.Module()
        module.user = self._user.module if self._user else None
        views = {f.name: tft_view.view_spec(f) for f in raw.features if tft_view.has_view(f)}
        traced = functools.partial(tf.function, autograph=False)
        # Not fused: a caller may leave features out, and would lose all that is fused with them.
        run = backend.function(plan)
        module.transform_fn = traced(lambda inputs: self._standard(run, inputs), [views])
        if rest:
            exact = input_signature(raw, _sources(self.description.needs))
            module.exact_fn = traced(lambda flat: self._exact(run, flat, rest), [exact])
            if self._program.folds:
                hashed = exact | {FOLD_HASH: tf.TensorSpec([None], tf.int64, "fold_hash")}
                module.held_out_fn = traced(lambda flat: self._exact(run, flat, rest), [hashed])
        module.resources = backend.resources
        with storage.local_folder(directory) as folder:
            tf.saved_model.save(module, folder, signatures={})

    def _fit_of(self, output: str) -> str | None:
        if self._user and self._user.is_fitted and output not in self._user.passed:
            return WHOLE_GRAPH
        return fit_digest(self._program, self._program.behind(self._uses[output]))

    def _lower(self) -> Plan:
        """The built-in steps as one plan. It also fills in the description's faults and growth.

        Its outputs are each chain's result, the faults, and the tokens for growing vocabularies.
        """
        g, program, described = Builder(), self._program, self.description
        prefixes = input_prefixes(program.raw)
        raw = {
            n: batch_input(g, prefixes[n], program.raw[n])
            for n in sorted(_sources(described.needs))
        }
        stepped: dict[str, list[Tensors]] = {}

        def result(name: str) -> Tensors:
            if name not in stepped:
                chain = self._chains[name]
                given = [result(n) if n in chain.upstream else raw[n] for n in chain.inputs]
                stepped[name] = program.lower(chain, g, given)
            return stepped[name][-1]

        readers: dict[str, list[str]] = {}
        for output in described.needs:
            for name in program.behind(self._uses[output]):
                readers.setdefault(name, []).append(output)
        outputs, faults = dict[str, Tensor](), list[GraphFault]()
        for name in (name for name in self._chains if name in readers):
            outputs |= result(name).flat(self._prefixes[name])
        for name, batches in stepped.items():
            source, *others = self._chains[name].sources
            for why, rows in batches[-1].faults.items():
                outputs[f"fault{len(faults)}"] = rows
                faults.append(GraphFault(source, *why, others, readers[name]))
        tokens, growing = lowered_tokens(g, program, stepped)
        self.description = replace(described, faults=faults, growing=growing)
        return g.plan(outputs | tokens)

    def _run(
        self,
        run: _Run,
        raw: Mapping[str, Tensors],
        wanted: list[str],
        more: Collection[str] = (),
        hashes: Tensor | None = None,
    ) -> tuple[dict[str, Tensors], dict[str, Tensor]]:
        """The wanted features, and the plan's outputs that are named in `more`."""
        program = self._program
        flat = {FOLD_HASH: tensorflow().constant(NO_FOLD) if hashes is None else hashes}
        for name, prefix in input_prefixes(program.raw).items():
            flat |= raw[name].flat(prefix) if name in raw else {}
        used = {n: self._prefixes[n] for o in wanted for n in self._uses[o] if n in self._chains}
        keys = [
            key for n, prefix in used.items() for key in dtypes_of(program.schema[n]).flat(prefix)
        ]
        results = run(flat, [*keys, *more])
        batches = dict(raw)
        batches |= {n: Tensors.from_flat(results, at, program.schema[n]) for n, at in used.items()}
        outputs = self._user(batches, wanted) if self._user else {n: batches[n] for n in wanted}
        return outputs, {key: results[key] for key in more}

    def _standard(self, run: _Run, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """The body of `transform_fn`."""
        tf, described = tensorflow(), self.description
        raw = {}
        for name in _sources(described.needs) & inputs.keys():
            feature = described.raw[name]
            batch = tft_view.from_view(inputs[name], feature)
            own = (
                batch.values
                if feature.dtype.is_text
                else tf.cast(batch.values, tf_dtype(feature.dtype))
            )
            raw[name] = replace(batch, values=own)
        wanted = [name for name, sources in described.needs.items() if raw.keys() >= set(sources)]
        outputs = {
            name: inputs[source] for name, source in described.passed.items() if source in inputs
        }
        for name, batch in self._run(run, raw, wanted)[0].items():
            outputs[name] = tft_view.to_view(batch, described.output[name])
        return outputs

    def _exact(self, run: _Run, flat: Mapping[str, Any], keys: list[str]) -> dict[str, Any]:
        """The body of `exact_fn`, which gives the outputs named in `keys`."""
        described, needed = self.description, _sources(self.description.needs)
        raw = {
            name: Tensors.from_flat(flat, prefix, described.raw[name])
            for name, prefix in input_prefixes(described.raw).items()
            if name in needed
        }
        prefixes = {key.partition("_")[0] for key in keys}
        wanted = {
            f.name: f"out{at}"
            for at, f in enumerate(described.output.features)
            if f"out{at}" in prefixes
        }
        more = [key for key in keys if not key.startswith("out")]
        batches, results = self._run(run, raw, list(wanted), more, flat.get(FOLD_HASH))
        for name, prefix in wanted.items():
            results |= batches[name].flat(prefix)
        return {key: results[key] for key in keys}


def _sources(needs: Mapping[str, list[str]]) -> set[str]:
    return {name for names in needs.values() for name in names}
