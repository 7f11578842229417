"""`build`, `save` and `save_splits`. Beam is imported only once there is work for it."""

import contextlib
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from shardmill.beam_pipelines.launch import launch
from shardmill.beam_pipelines.runners.progress import Reporter
from shardmill.building.incremental.append_options import AppendOptions
from shardmill.building.incremental.previous_build import Mode, PreviousBuild
from shardmill.building.inputs.context import make_context
from shardmill.building.inputs.fingerprint import fingerprinted, up_to_date
from shardmill.building.inputs.request import BuildRequest, make_request, read_spec, splits_in
from shardmill.reader.dataset import Dataset
from shardmill.records.files import storage
from shardmill.records.files.store import StoreError
from shardmill.records.manifest import Stored
from shardmill.records.versions.publish import overtaking_explained
from shardmill.schemas.errors import ShardmillError, UsageError, quoted
from shardmill.schemas.spec.file import SpecFile
from shardmill.schemas.spec.model import TRAIN
from shardmill.sources.format import Note
from shardmill.sources.memory.in_memory import splits_of_data

if TYPE_CHECKING:
    from shardmill.beam_pipelines.runners.engine import Engine

PathLike = str | os.PathLike[str]


def build(
    spec: Mapping[str, Any] | PathLike | None,
    output: PathLike,
    *,
    data: Any = None,
    variables: Mapping[str, Any] | None = None,
    workers: int | None = None,
    beam_args: Sequence[str] | None = None,
    force: bool = False,
    append: bool = False,
    replace: bool = False,
    rebuild: str | None = None,
    keep: str | None = None,
) -> Dataset:
    """Builds a dataset and publishes it in the folder `output`, whole or not at all.

    Args:
      spec: A spec, as a dict or a YAML file's path; or the path of data, to infer everything.
      data: Stands in for the spec's `source`; anything that `save` takes.
      variables: The values of the spec's `${NAME}`s.
      workers: How many cores to use; by default all.
      beam_args: Beam's own options, such as `["--runner=FlinkRunner"]`.
      force: Builds even if the input, the spec and its code are those of the current build;
        or if it loses appended rows, or moves rows between splits.
      append: Adds `data`, or the input files that the dataset hasn't seen, to what it holds. Its
        types, split rule and fitted transforms stay.
      replace: With `append`, rebuilds each partition that has a new or changed file; or each
        that `data` has rows of.
      rebuild: With `append`, names partitions to rebuild in any case, as `Dataset.where` does.
      keep: With `append`, names partitions that keep their stored rows, and only get new ones.
    """
    stored, _ = build_if_changed(
        read_spec(spec, variables),
        output,
        Mode.APPEND if append else Mode.REPLACE,
        None if data is None else splits_of_data(data) or {TRAIN: data},
        workers=workers,
        beam_args=beam_args,
        force=force,
        appending=AppendOptions.of(replace, rebuild, keep),
    )
    return Dataset(stored)


def save(data: Any, output: PathLike, *, split: str = TRAIN, force: bool = False) -> Dataset:
    """Stores `data` as one split, in order. The dataset's other splits stay.

    `data` is a tf.data.Dataset, a DataFrame, an Arrow table, a nest of arrays (tuples and dicts,
    sliced along the first axis) or an iterable of rows. A Hugging Face DatasetDict is stored as
    its own splits. Replacing rows that appends have added needs `force`.
    """
    splits = (splits_of_data(data) if split == TRAIN else None) or {split: data}
    stored, _ = build_if_changed(
        read_spec(None, None), output, Mode.KEEP_SPLITS, splits, force=force
    )
    return Dataset(stored)


def save_splits(splits: Mapping[str, Any], output: PathLike, *, force: bool = False) -> Dataset:
    """Stores each entry as a split, in order. Together they replace what `output` held.

    Replacing rows that appends have added needs `force`.
    """
    stored, _ = build_if_changed(
        read_spec(None, None), output, Mode.REPLACE, splits or {}, force=force
    )
    return Dataset(stored)


def build_if_changed(
    spec_file: SpecFile,
    output: PathLike,
    mode: Mode,
    data: Mapping[str, Any] | None = None,
    *,
    workers: int | None = None,
    beam_args: Sequence[str] | None = None,
    force: bool = False,
    appending: AppendOptions | None = None,
    reporter: Reporter | None = None,
) -> tuple[Stored, bool]:
    """Builds unless the dataset is up to date. Returns it, and whether it was built."""
    if workers is not None and (type(workers) is not int or workers < 1):
        raise UsageError(f"`workers` must be a whole number from 1, not {quoted(workers)}.")
    engine = None
    if beam_args:  # They are checked even if there is nothing to build.
        from shardmill.beam_pipelines.runners.engine import Engine

        engine = Engine(workers, beam_args)
    continues = mode in (Mode.APPEND, Mode.KEEP_SPLITS)
    with overtaking_explained(storage.locate(output)) if continues else contextlib.nullcontext():
        splits = () if data is None else splits_in(data)
        portable = bool(engine and engine.cluster)
        request, previous = make_request(
            spec_file, output, mode, splits, portable=portable, appending=appending, force=force
        )
        return _build(request, previous, data or {}, engine, workers, reporter or Reporter())


def _build(
    request: BuildRequest,
    previous: PreviousBuild,
    data: Mapping[str, Any],
    engine: "Engine | None",
    workers: int | None,
    reporter: Reporter,
) -> tuple[Stored, bool]:
    context = fingerprinted(make_context(request, previous))
    if engine:
        engine.check(request.output, (file.path for file in context.inputs.listed))
    if not request.force and (current := up_to_date(context)):
        if context.inputs.intake and (late := context.inputs.intake.passed_over):
            reporter.note(Note(f"passed over {late[0].name}, which is too old for `retain`"))
        for note in (
            context.inputs.notes if context.previous.is_append and not context.inputs.intake else ()
        ):
            if not note.warning:
                reporter.note(note)
        return current, False
    try:
        stored = launch(context, data, engine, workers, reporter)
    except ShardmillError:
        with contextlib.suppress(StoreError):
            context.inputs.check_unchanged()  # A file that changed is the likelier cause.
        raise
    return stored, not previous.current or stored.directory != previous.current.directory
