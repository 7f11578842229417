"""Reads several datasets as one, each with a fixed share of the rows."""

import functools
import math
import numbers
import os
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Unpack

from shardmill.reader.dataset import Dataset, open
from shardmill.reader.feeds import Feed, MixedFeed
from shardmill.reader.fits import Fits
from shardmill.reader.numpy.batches import Batches, read_elements
from shardmill.reader.options import CheckedOptions, ReadOptions, option_error
from shardmill.reader.order.mixing import PERIOD, shares_of
from shardmill.reader.order.plan import EpochPlan
from shardmill.reader.projection import project
from shardmill.reader.selection import select
from shardmill.reader.step_reader import Readable, StepReader, identity_of
from shardmill.reader.tokenizers import tokenized
from shardmill.reader.vocabularies import meaning_of
from shardmill.records.example.layout import layout_of
from shardmill.records.files import storage
from shardmill.records.manifest import Stored
from shardmill.schemas.errors import UsageError, quoted
from shardmill.schemas.features import Feature, RowSchema

if TYPE_CHECKING:
    import tensorflow as tf

# The rows of a mixture that has no `steps`, and how far apart its epochs begin.
_ENDLESS_ROWS, _EPOCHS_APART = 1 << 61, 1 << 44


class Mixture:
    """Datasets that take turns to give rows. One that runs out starts its next epoch."""

    def __init__(self, weights: Mapping[Dataset | str | os.PathLike[str], float]) -> None:
        if not isinstance(weights, Mapping) or not weights:
            raise option_error("mix's argument", "a dict such as {path: 0.7, other: 0.3}", weights)
        for weight in weights.values():
            if not isinstance(weight, numbers.Real) or not 0 <= float(weight) < math.inf:
                raise option_error("a weight", "a number from 0 up", weight)
        chosen = {key: float(weight) for key, weight in weights.items() if weight}
        self._shares = shares_of(list(chosen.values())) if chosen else (0,)
        if not all(self._shares):
            raise UsageError(f"mix needs a weight above 0, and no share of under 1 in {PERIOD:,}.")
        self._datasets = [
            (key if isinstance(key, Dataset) else open(key))._stored for key in chosen
        ]

    def __repr__(self) -> str:
        pairs = zip(self._datasets, self._shares, strict=True)
        shares = (f"{_name(own)} {share / sum(self._shares):.2%}" for own, share in pairs)
        return f"<Mixture: {', '.join(shares)}>"

    def load(self, split: str = "train", **options: Unpack[ReadOptions]) -> "tf.data.Dataset":
        """As `Dataset.load`, with `steps` in place of `epochs`. Without `steps` it never ends."""
        step_reader = self._step_reader(split, options)
        from shardmill.reader.tf import loading

        return loading.load(step_reader)

    def batches(self, split: str = "train", **options: Unpack[ReadOptions]) -> Batches:
        """The elements of `load` with the same options, as NumPy arrays, without TensorFlow."""
        step_reader = self._step_reader(split, options)
        return Batches(step_reader.schedule, functools.partial(read_elements, step_reader))

    def _step_reader(self, split: str, given: ReadOptions) -> StepReader:
        if "epochs" in given:
            raise UsageError("A mixture has no epochs. Give steps=N, or leave it out to never end.")
        options = CheckedOptions.of(given)
        options.epochs = None if options.steps is None else 1
        options.remainder = "pad" if options.remainder == "pad" else "drop"  # All steps are full.
        selections = [select(own.manifest, split) for own in self._datasets]
        splits = {
            f"{name} of {_name(stored)}": own
            for stored, selection in zip(self._datasets, selections, strict=True)
            for name, own in selection.splits.items()
        }
        manifest = replace(self._datasets[0].manifest, schema=self._schema(options))
        projection = project(manifest, splits, options)
        # A tokenizer's own ids come first, since other features are only suspected of holding them.
        ids = {name for own in self._datasets for name in tokenized(own)}
        names = [*projection.forms, *filter(None, [options.bucket_by])]
        for name in sorted(names, key=lambda name: name not in ids):
            self._check_alike(name)
        feeds = [Feed(*pair, options) for pair in zip(self._datasets, selections, strict=True)]
        for stored, selection in zip(self._datasets, selections, strict=True):
            if selection.rows < (1 if options.global_batch_size else options.shard[1]):
                raise UsageError(
                    f"{_name(stored)} has {selection.rows} row(s) in {quoted(split)}, too few for "
                    "each worker. Leave it out, or give a global_batch_size."
                )
        size = options.global_batch_size or options.batch_size or 1
        rows = _ENDLESS_ROWS // size * size if options.steps is None else options.steps * size
        # Without a shuffle every iterator gives the same rows, as a validation set should.
        epoch_rows = min(rows, _EPOCHS_APART) if options.shuffle else 0
        feed = MixedFeed(feeds, self._shares, manifest.schema, epoch_rows)
        plan, identity = EpochPlan(rows, size, "drop"), identity_of(selections, self._shares)
        return StepReader(Readable(manifest, splits, projection, feed, plan, identity), options)

    def _schema(self, options: CheckedOptions) -> RowSchema:
        """The features that all the datasets have. A feature optional in any is optional here."""
        first, *others = schemas = [own.manifest.schema for own in self._datasets]
        if len({own.manifest.label for own in self._datasets}) > 1 and options.label is True:
            raise UsageError("label=True needs the datasets to have one label. Name it instead.")
        if not (names := [n for n in first.names if all(n in other for other in others)]):
            raise UsageError("The datasets of the mixture have no feature in common.")
        common = first.select(names)
        return common.updated(_merged([own[name] for own in schemas]) for name in names)

    def _check_alike(self, name: str) -> None:
        """Raises UsageError unless all datasets store the feature alike, and with one fit."""

        def form(stored: Stored) -> tuple[Any, ...]:
            schema = stored.manifest.schema
            keys = [slot for slot in layout_of(schema)[name] if slot.role != "missing"]
            return schema[name].describe(), schema[name].fill, keys

        first, *others = self._datasets
        for other in others:
            if name in first.manifest.schema and form(other) != form(first):
                types = [own.manifest.schema[name].describe() for own in (first, other)]
                raise UsageError(
                    f"mix: {quoted(name)} is {types[0]} in {_name(first)}, and stored otherwise, "
                    f"as {types[1]}, in {_name(other)}. Build them alike, or choose `features`."
                )
        meanings = [(own, m) for own in self._datasets if (m := meaning_of(own, name)) is not None]
        if others := [own for own, meaning in meanings if meaning != meanings[0][1]]:
            is_mapped = any("tokenized_with" in own.manifest.origin for own, _ in meanings)
            fix = "both with one tokenizer" if is_mapped else "one with `fitted_from` the other"
            raise UsageError(
                f"mix: the ids of {quoted(name)} stand for other tokens in {_name(others[0])} than "
                f"in {_name(meanings[0][0])}. Build {fix}."
            )
        # Ids that were stored as they came may be those of the other datasets' vocabulary.
        fits = [(own, fit) for own, fit in self._fits if fit.has(name) or not meanings]
        for own, fit in fits[1:]:
            if not fit.agrees(fits[0][1], name) or _counts_other_ids(own, fits[0][0], name):
                raise UsageError(
                    f"mix: {quoted(name)} is transformed otherwise in {_name(own)} than in "
                    f"{_name(fits[0][0])}, so one number would stand for two values.\n"
                    "Build one with `fitted_from` the other, or leave it out of `features`."
                )

    @functools.cached_property
    def _fits(self) -> list[tuple[Stored, Fits]]:
        return [(own, Fits(own)) for own in self._datasets]


def mix(weights: Mapping[Dataset | str | os.PathLike[str], float]) -> Mixture:
    """A mixture of datasets, or of their paths. The weights needn't add up to 1."""
    return Mixture(weights)


def _merged(features: list[Feature]) -> Feature:
    """One feature that describes the rows of all these same-named features."""
    first = features[0]
    is_even = len({feature.stored_shape for feature in features}) == 1
    levels = (level for feature in features for level in feature.nullable)
    return replace(
        first.with_nullable_levels(levels), stored_shape=first.stored_shape if is_even else None
    )


def _counts_other_ids(first: Stored, second: Stored, name: str) -> bool:
    """Whether steps have given a feature two numbers of ids, as two `hash_bucket`s may."""
    features = (own.manifest.schema.by_name.get(name) for own in (first, second))
    return len({feature.ids for feature in features if feature and feature.ids}) > 1


def _name(stored: Stored) -> str:
    return storage.shown(stored.root)
