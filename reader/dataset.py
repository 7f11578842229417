"""A stored dataset, and every way to read it.

TensorFlow is imported only inside the members that return its types.
"""

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Unpack

from shardmill.graphs.tensorflow_internals import without_autograph
from shardmill.reader.numpy import tables
from shardmill.reader.numpy.batches import Batches, prefetched, read_elements
from shardmill.reader.options import CheckedOptions, Names, Padding, ReadOptions
from shardmill.reader.projection import check_missing, project, warn
from shardmill.reader.rows import Rows
from shardmill.reader.selection import select
from shardmill.reader.step_reader import StepReader
from shardmill.reader.token_lanes import TokenLanes, TokenOptions
from shardmill.records.files import storage
from shardmill.records.manifest import Stored
from shardmill.records.names import SCHEMA_FILE
from shardmill.records.versions.opening import open_manifest
from shardmill.records.versions.partitions import counts_of, with_shards
from shardmill.schemas.errors import DamagedError, UsageError, printable, quoted
from shardmill.schemas.extras import full_install

if TYPE_CHECKING:
    import pandas as pd
    import pyarrow as pa
    import tensorflow as tf
    from tensorflow_metadata.proto.v0 import schema_pb2, statistics_pb2

_SHOWN_FEATURES = 20


class Dataset:
    """One build of a dataset. It never changes, even if its folder is built into again."""

    def __init__(self, stored: Stored) -> None:
        self._opened = stored

    def __reduce__(self) -> tuple[Any, ...]:
        return Dataset, (self._stored,)

    @functools.cached_property
    def _stored(self) -> Stored:
        """The build with all its shards listed.

        They are listed on first use, so that opening takes as long for any number of partitions.
        """
        return with_shards(self._opened)

    def __repr__(self) -> str:
        manifest = self._stored.manifest
        names = manifest.schema.names
        counts = ", ".join(f"{name} {rows:,}" for name, rows in self.splits.items())
        lines = [f"Dataset {storage.shown(self.directory)}", f"  rows: {counts}"]
        for name in names[:_SHOWN_FEATURES]:
            feature = manifest.schema[name]
            notes = ", optional" * feature.optional + ", label" * (name in manifest.label)
            lines.append(f"  {quoted(name)}: {feature.describe()}{notes}")
        if len(names) > _SHOWN_FEATURES:
            lines.append(f"  and {len(names) - _SHOWN_FEATURES:,} more features")
        return "\n".join(map(printable, lines))

    def _repr_html_(self) -> str:
        from shardmill.report.page import notebook_summary

        return notebook_summary(self._stored)

    @property
    def splits(self) -> dict[str, int]:
        """Each split's number of rows."""
        return self._opened.manifest.counts

    @property
    def directory(self) -> str:
        """This build's folder. `open(dataset.directory)` gives this build, whatever comes later."""
        return self._opened.directory

    @property
    def partitions(self) -> dict[str, dict[str, int]]:
        """For each partition, in order and by its value as text, the rows of each split in it."""
        return counts_of(self._stored)

    def where(self, expression: str) -> "Dataset":
        """The partitions for which an expression, such as `day >= '2026-03-08'`, is true."""
        from shardmill.reader.partitions import where

        return Dataset(where(self._stored, expression))

    @functools.cached_property
    @full_install("`schema`")
    def schema(self) -> "schema_pb2.Schema":
        """What the shards hold, as tensorflow_metadata describes it."""
        from google.protobuf import text_format
        from tensorflow_metadata.proto.v0 import schema_pb2

        path = storage.join(self.directory, SCHEMA_FILE)
        try:
            return text_format.Parse(storage.read(path).decode(), schema_pb2.Schema())
        except (OSError, ValueError, text_format.ParseError) as error:
            raise DamagedError(
                f"{storage.shown(path)} can't be read ({getattr(error, 'strerror', error)}).\n"
                "Restore it from a good copy, or build the dataset again."
            ) from error

    @property
    def element_spec(self) -> Any:
        """The nest of TensorFlow type specs of one row, with every feature."""
        from shardmill.reader.tf import tensors

        return tensors.element_spec(self._stored.manifest.schema)

    def files(self, split: str = "train") -> list[str]:
        """The shards of a split, or of a union of splits, in order."""
        spans = select(self._stored.manifest, split).spans
        if any(span.stop - span.start < span.shard.rows for span in spans):
            raise UsageError(
                f"{quoted(split)} begins or ends inside a shard, so no list of files holds just "
                "its rows. Name whole splits, or read the slice with load, batches or rows."
            )
        return [self._stored.path(span.shard.path) for span in spans]

    def load(self, split: str = "train", **options: Unpack[ReadOptions]) -> "tf.data.Dataset":
        """A tf.data.Dataset with static dtypes and shapes and an exact `cardinality()`.

        Args:
          split: `"train"`, `"train[:10%]"`, `"train[100:200]"` or `"train+validation"`.
          **options:
            batch_size: Rows in a batch, for one replica. None gives single rows.
            global_batch_size: In its place: the rows in a step of all workers together, which are
              the same for any number of workers.
            remainder: `"keep"`, `"drop"`, or `"pad"` with rows of weight 0.
            pad: `"longest"` or `{feature: length}`, for dense batches in place of ragged ones.
            pad_value: `{feature: value}`, to pad with.
            bucket_boundaries: The lengths that batches may be padded to.
            bucket_by: A feature by whose length rows are grouped into batches.
            shuffle, seed: A reproducible order that differs in every epoch.
            epochs: How often to repeat; None for ever.
            features: The features to read; by default all.
            label: A name, names or True (the spec's), for `(features, label)` elements. False
              leaves the spec's label out.
            weight: A feature's name, for `(features, label, weight)` elements.
            masks: Adds `<name>$mask` for each optional or padded feature.
            shard: `(index, count)` or a `tf.distribute.InputContext`.
            start_step, start_epoch: Where to resume.
            cache: True, or a folder, in which to keep the inflated records.
            map: A function of `(element, seed)` that returns the element to yield.
        """
        step_reader = self._step_reader(split, options)
        from shardmill.reader.tf import loading

        return loading.load(step_reader)

    def batches(self, split: str = "train", **options: Unpack[ReadOptions]) -> Batches:
        """The elements of `load` with the same options, as NumPy arrays, without TensorFlow."""
        step_reader = self._step_reader(split, options)
        return Batches(step_reader.schedule, functools.partial(read_elements, step_reader))

    def rows(
        self,
        split: str = "train",
        *,
        features: Names | None = None,
        label: Names | bool | None = None,
    ) -> Rows:
        """A picklable sequence of rows: NumPy values, `str` for text and None for missing."""
        return Rows(self._stored, split, features, label)

    def load_tokens(
        self, feature: str, split: str = "train", **options: Unpack[TokenOptions]
    ) -> "tf.data.Dataset":
        """Language-model batches: a feature's ids, in stored order, cut into contiguous lanes.

        Elements are `({feature: ids, "$carry": flags}, next ids, weights)`. A lane's flag is true
        where it continues the batch before, so that a recurrent state carries over.

        Args:
          **options:
            batch_size: The number of lanes. Required.
            length: The tokens that each lane gives a batch. Required.
            separator: An id to put after every row's tokens.
            remainder: `"pad"` the last batch with tokens of weight 0, or `"drop"` it.
            epochs, shard, start_step: As for `load`.
        """
        lanes = TokenLanes(self._stored, split, feature, options)
        from shardmill.reader.tf import loading

        return loading.load_tokens(lanes)

    def token_batches(
        self, feature: str, split: str = "train", **options: Unpack[TokenOptions]
    ) -> Batches:
        """The elements of `load_tokens`, as NumPy arrays, without TensorFlow."""
        lanes = TokenLanes(self._stored, split, feature, options)
        return Batches(lanes.schedule, functools.partial(prefetched, lanes.elements))

    def to_numpy(self, split: str = "train", **options: Unpack[ReadOptions]) -> Any:
        """A whole split as one element of `batches`. Takes `features`, `label`, `masks`, `pad`."""
        return tables.to_numpy(self._stored, split, options)

    def to_arrow(self, split: str = "train", *, features: Names | None = None) -> "pa.Table":
        """A whole split with logical types and nulls, one column for each feature."""
        return tables.to_arrow(self._stored, split, features)

    @full_install("`to_pandas`")
    def to_pandas(self, split: str = "train", *, features: Names | None = None) -> "pd.DataFrame":
        """A whole split, one column for each feature. A tensor's cells are as in `rows`."""
        return tables.to_pandas(self._stored, split, features)

    @without_autograph
    def parse(
        self,
        serialized: Any,
        split: str | None = None,
        *,
        features: Names | None = None,
        label: Names | bool | None = None,
        masks: bool = False,
        pad: Padding | None = None,
        pad_value: Mapping[str, Any] | None = None,
        bucket_boundaries: Sequence[int] | None = None,
    ) -> Any:
        """Typed tensors from a batch of records, or from one, in pure TensorFlow ops.

        Give the records' `split` if it lacks a feature that other splits have, or if only other
        splits have rows with no label.
        """
        from shardmill.reader.tf import loading

        manifest = self._stored.manifest
        splits = {} if split is None else select(manifest, split).splits
        options = CheckedOptions(
            batch_size=1,
            features=features,
            label=label,
            masks=masks,
            pad=pad,
            pad_value=pad_value,
            bucket_boundaries=bucket_boundaries,
        )
        projection = project(manifest, splits, options)
        check_missing(projection, splits or manifest.splits)
        return loading.parse(projection, manifest, serialized)

    def transform(self, raw: Any) -> Any:
        """The fitted transforms applied to a dict of lists or arrays, or to a DataFrame."""
        return self._transformer(raw)

    def transformer(self, features: Names | None = None) -> Callable[[Any], Any]:
        """A thread-safe function for serving, from raw values to NumPy.

        One row gives what `rows` would, and a batch what `batches` would. With `features`, it
        makes just those, and needs just what they are made from.
        """
        from shardmill.reader.serving.row_transformer import RowTransformer

        return RowTransformer(self._stored, features)

    def vocabulary(self, name: str) -> Any:
        """A feature's tokens, in the order of their ids."""
        from shardmill.reader.vocabularies import read_vocabulary

        return read_vocabulary(self._stored, name)

    def num_ids(self, name: str) -> int:
        """The size for an embedding table: how many ids a feature can ever have."""
        from shardmill.reader.vocabularies import num_ids

        return num_ids(self._opened, name)

    @full_install("`statistics`")
    def statistics(
        self, split: str = "train", *, raw: bool = False
    ) -> "statistics_pb2.DatasetFeatureStatisticsList":
        """A split's statistics: of the stored features, or with `raw` before any transform."""
        from shardmill.stats.files import read_proto

        proto, left_out = read_proto(self._stored, split, raw)
        if left_out:
            warn(
                f"The statistics of transformed features' raw values leave out {left_out:,} rows: "
                "`delete` has removed rows beside them, and their raw values aren't stored."
            )
        return proto

    def decode(self, name: str, ids: Any) -> Any:
        """The tokens for a feature's ids: one, or lists or tensors of them, nested alike."""
        from shardmill.reader.vocabularies import decode

        return decode(self._stored, name, ids)

    def export(
        self,
        model: Any,
        path: str | os.PathLike[str],
        *,
        features: Names | None = None,
        label: Names | bool | None = None,
        masks: bool = False,
        pad: Padding | None = None,
        pad_value: Mapping[str, Any] | None = None,
        bucket_boundaries: Sequence[int] | None = None,
        map: Callable[[Any, Any], Any] | None = None,
    ) -> None:
        """Saves a model behind the fitted transforms, as a SavedModel that takes raw values.

        Give the options that `load` had in training; `map` gets the features without a label. With
        None for a model, the outputs are the features themselves, padded if their lengths vary.
        """
        from shardmill.reader.serving.exporting import export

        options = CheckedOptions(
            batch_size=1,
            features=features,
            label=label,
            masks=masks,
            pad=pad,
            pad_value=pad_value,
            bucket_boundaries=bucket_boundaries,
            map=map,
        )
        export(self._stored, model, path, options)

    def _step_reader(self, split: str, options: ReadOptions) -> StepReader:
        return StepReader.of(self._stored, split, options)

    @functools.cached_property
    def _transformer(self) -> Any:
        from shardmill.reader.serving.transforming import Transformer

        return Transformer(self._stored)


def open(path: str | os.PathLike[str], version: str | None = None) -> Dataset:
    """The current build of the dataset in a folder, or the build whose own folder is given.

    `version` is another build's id, or a tag.
    """
    return Dataset(open_manifest(path, version))


def load(
    path: str | os.PathLike[str], split: str = "train", **options: Unpack[ReadOptions]
) -> "tf.data.Dataset":
    """Short for `open(path).load(split, **options)`."""
    return open(path).load(split, **options)
