"""`BuildDataset`, `WriteDataset` and `ReadDataset`: datasets in users' own Beam pipelines."""

import dataclasses
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import apache_beam as beam
from apache_beam.transforms.display import DisplayDataItem

from shardmill.beam_pipelines.build import wire_build
from shardmill.beam_pipelines.runtime.job import Job
from shardmill.beam_pipelines.stages.analyze import NOT_IN_ONE_GRAPH
from shardmill.beam_pipelines.stages.spool import SpoolRows
from shardmill.beam_pipelines.stages.start import StartBuild, display_data
from shardmill.building.incremental.append_options import AppendOptions
from shardmill.building.incremental.previous_build import Mode
from shardmill.building.inputs.request import make_request, read_spec, splits_in
from shardmill.reader.dataset import Dataset
from shardmill.reader.selection import select
from shardmill.records.files import storage
from shardmill.records.versions.opening import open_stored
from shardmill.schemas.errors import UsageError
from shardmill.schemas.spec.file import SpecFile
from shardmill.schemas.spec.model import TRAIN
from shardmill.sources.format import PIECE_BYTES


class BuildDataset(beam.PTransform):
    """Runs a whole build inside your pipeline, and publishes it whole or not at all.

    Applied to a pipeline, it reads the spec's `source`. Applied to a bounded PCollection, or to a
    dict of them by split, it takes those rows instead; they may be whatever `WriteDataset` takes.
    Namedtuples become dicts, as `beam.Row`s do.
    Each run of the pipeline makes a new build, from the files and the dataset as they are then.

    The result has one element, once the dataset is published: `{"directory": ..., "splits": ...}`.

    Args:
      spec, variables, force, append, replace, rebuild, keep: As for `shardmill.build`.
    """

    def __init__(
        self,
        spec: Mapping[str, Any] | str | os.PathLike[str] | None,
        output: str | os.PathLike[str],
        *,
        variables: Mapping[str, Any] | None = None,
        force: bool = False,
        append: bool = False,
        replace: bool = False,
        rebuild: str | None = None,
        keep: str | None = None,
    ) -> None:
        super().__init__()
        self._spec_file, self._output = read_spec(spec, variables), storage.locate(output)
        self._mode = Mode.APPEND if append else Mode.REPLACE
        self._appending, self._force = AppendOptions.of(replace, rebuild, keep), force

    def display_data(self) -> dict[str, Any]:
        return display_data(self._spec_file, self._output, self._mode)

    def expand(self, given: Any) -> Any:
        is_one_split = isinstance(given, beam.PCollection)
        source = {TRAIN: given} if is_one_split else given
        return _build(
            "BuildDataset",
            source,
            self._spec_file,
            self._output,
            self._mode,
            self._appending,
            self._force,
        )


class WriteDataset(beam.PTransform):
    """Publishes a bounded PCollection as one split, or a dict of PCollections as a whole dataset.

    Elements are rows (dicts, tuples, namedtuples, `beam.Row`s or arrays), or batches of them: Arrow
    tables, record batches or DataFrames. Types are inferred from all rows. A PCollection has no
    order, so neither has the split. As with `save`, writing one split keeps the others.

    The result has one element, once the dataset is published: `{"directory": ..., "splits": ...}`.

    Args:
      features, label, rejects: As in a spec.
      shards, compression: As under a spec's `output`.
      force: As for `save`.
    """

    def __init__(
        self,
        output: str | os.PathLike[str],
        *,
        split: str = TRAIN,
        features: Mapping[str, Any] | None = None,
        label: str | Sequence[str] | None = None,
        shards: int | None = None,
        compression: str = "gzip",
        rejects: Mapping[str, Any] | None = None,
        force: bool = False,
    ) -> None:
        super().__init__()
        spec: dict[str, Any] = {"features": features, "label": label, "rejects": rejects}
        spec["output"] = {"shards": shards, "compression": compression}
        self._spec_file, self._output = read_spec(spec, None), storage.locate(output)
        self._split, self._force = split, force
        make_request(self._spec_file, output, Mode.REPLACE, [split])  # Fails now if one is wrong.

    def display_data(self) -> dict[str, Any]:
        return display_data(self._spec_file, self._output, Mode.REPLACE)

    def expand(self, given: Any) -> Any:
        is_one_split = not isinstance(given, Mapping)
        source = {self._split: given} if is_one_split else given
        mode = Mode.KEEP_SPLITS if is_one_split else Mode.REPLACE
        return _build(
            "WriteDataset", source, self._spec_file, self._output, mode, None, self._force
        )


def _build(
    name: str,
    source: Any,
    spec_file: SpecFile,
    output: str,
    mode: Mode,
    appending: AppendOptions | None,
    force: bool,
) -> Any:
    """Adds a whole build to a user's pipeline, for the transform called `name`.

    `source` is the pipeline's `PBegin`, or a dict of PCollections by split.
    """
    splits = [] if isinstance(source, beam.pvalue.PBegin) else splits_in(source)
    for split in splits:
        if not isinstance(source[split], beam.PCollection):
            raise UsageError(f"{name} takes a PCollection, or a dict of them by split.")
        if not source[split].is_bounded:
            raise UsageError(f"{name} needs a bounded PCollection, since a dataset has an end.")
    if spec_file.has_password:
        raise spec_file.error(
            (),
            "a `connection` has a password, or a part that may be one, which the pipeline's graph "
            "would store. Take it out, and give it to the workers in the database driver's own "
            "way, such as PGPASSWORD.",
        )
    request, previous = make_request(
        spec_file, output, mode, splits, portable=True, appending=appending, force=force
    )
    if request.function:
        raise spec_file.error(("preprocessing_fn",), NOT_IN_ONE_GRAPH)
    job, as_save_does = Job(), name == "WriteDataset"
    spool = SpoolRows(job, output, keeps_namedtuples=as_save_does)
    begin = dict(source) | spool if splits else source | beam.Impulse()
    started = begin | StartBuild(job, request, is_fitting=not previous.fitted)
    return wire_build(started, request, dataclasses.replace(job, start=started))


class ReadDataset(beam.PTransform):
    """A split's rows as `Dataset.rows` gives them, read in parallel.

    The build that is current when the transform is made is the one read.

    Args:
      path: A dataset's folder; or a `Dataset`, such as `open` and `where` give.
      split: A split, a slice or a union, as for `load`.
      features: The features to read; by default all.
      arrow: Yields Arrow tables of many rows, as `Dataset.to_arrow` gives, in place of rows.
    """

    def __init__(
        self,
        path: str | os.PathLike[str] | Dataset,
        split: str = TRAIN,
        *,
        features: str | Sequence[str] | None = None,
        arrow: bool = False,
    ) -> None:
        super().__init__()
        self._stored = path._stored if isinstance(path, Dataset) else open_stored(path)
        self._dataset, self._split = Dataset(self._stored), split
        self._features, self._arrow = features, arrow
        self._dataset.rows(split, features=features)  # Fails now if either is wrong.

    def display_data(self) -> dict[str, Any]:
        return {
            "build": DisplayDataItem(self._stored.directory, label="Build"),
            "split": DisplayDataItem(self._split, label="Split"),
        }

    def expand(self, begin: Any) -> Any:
        manifest = self._stored.manifest
        places = {}
        for name, split in manifest.splits.items():
            first = 0
            for shard in split.shards:
                places[shard], first = (name, first), first + shard.rows
        slices = []
        for shard, start, stop in select(manifest, self._split).spans:
            name, first = places[shard]
            step = max(1, shard.rows * PIECE_BYTES // shard.bytes)
            slices += [
                f"{name}[{first + at}:{first + min(at + step, stop)}]"
                for at in range(start, stop, step)
            ]
        return (
            begin
            | beam.Create(slices)
            | beam.FlatMap(_read, self._dataset, self._features, self._arrow)
        )


def _read(
    split: str, dataset: Dataset, features: str | Sequence[str] | None, arrow: bool
) -> Iterator[Any]:
    yield from (
        [dataset.to_arrow(split, features=features)]
        if arrow
        else dataset.rows(split, features=features)
    )
