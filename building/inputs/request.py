"""What a user asks a build to do, checked as far as it can be without listing any file."""

import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from shardmill.building.incremental.append_options import AppendOptions
from shardmill.building.incremental.previous_build import Mode, PreviousBuild, find_previous
from shardmill.records.files import storage
from shardmill.records.files.sharing import Shared
from shardmill.rows.maps.function import MapFunction
from shardmill.rows.maps.tokenizing import TokenizerMap
from shardmill.rows.operations.filtering import Filter, filters_of
from shardmill.schemas.errors import UsageError
from shardmill.schemas.extras import is_installed, require_tfx
from shardmill.schemas.spec.escaping import escaped
from shardmill.schemas.spec.file import MAX_SPEC_BYTES, SpecFile, spec_from_dict, spec_from_yaml
from shardmill.schemas.spec.model import Output, check_split_name
from shardmill.schemas.spec.objects import has_code
from shardmill.sources import options
from shardmill.sources.format import PIECE_BYTES
from shardmill.sources.options import Resolved
from shardmill.transforms.chains import Chain, read_chains
from shardmill.user_code.code import UserCode
from shardmill.user_code.references import CodeFinder


@dataclass(frozen=True)
class BuildRequest:
    """A spec, an output, and all that the spec names on the caller's own machine.

    Attributes:
      spec_file: The spec. Where it held a function, it holds that function's name.
      mode: What was asked for. `PreviousBuild.mode` says what that came to.
      data_splits: The splits that a program hands over. If any, they stand for the `source`.
      chains, function: The transforms to fit. There are none if an earlier build's are used.
      sources, sides: What the options of each of the source's splits, and of each join, come to.
      code: The hash of each of the user's files that the spec names or that those import, by path.
      roles: What the user's code that the spec names is for, such as `map`.
      has_callables: The spec held functions, so there is no telling whether they have changed.
      folder: The caller's working directory.
      appending: What an append does with the dataset's rows.
      saves_graph: The transforms are saved as a `transform_fn` too.
      force: An ordinary build may replace whatever the output holds.
      grows: An append gives new tokens the free ids of the dataset's vocabularies.
      sample_rows: For a preview, how many rows to read from each of the source's splits.
    """

    spec_file: SpecFile
    output: str
    mode: Mode
    data_splits: tuple[str, ...]
    chains: tuple[Chain, ...]
    function: Shared[UserCode] | None
    maps: tuple[MapFunction | TokenizerMap, ...]
    filters: tuple[Filter, ...]
    sources: dict[str, Resolved]
    sides: tuple[Resolved, ...]
    code: dict[str, str]
    roles: frozenset[str]
    has_callables: bool
    folder: str
    piece_bytes: int
    appending: AppendOptions
    saves_graph: bool
    force: bool
    grows: bool = False
    sample_rows: int | None = None

    @property
    def replaces(self) -> bool:
        """Whether it is an append that may take the place of stored rows."""
        return self.appending.replace or self.appending.rebuild is not None

    @property
    def own_files(self) -> list[str]:
        """The files that the steps' arguments name."""
        return [path for chain in self.chains for path in chain.files]


def read_spec(spec: Any, variables: Mapping[str, Any] | None) -> SpecFile:
    """Parses a spec: a dict, a YAML file's path, or the paths of data to build with no spec."""
    options.check_keys(spec_file := _parsed(spec, variables or {}))
    return spec_file


def _parsed(spec: Any, variables: Mapping[str, Any]) -> SpecFile:
    here = os.getcwd()
    if spec is None or isinstance(spec, Mapping):
        return spec_from_dict(spec or {}, variables, here)
    paths = list(spec) if isinstance(spec, list | tuple) else [spec]
    if not all(isinstance(path, str | os.PathLike) for path in paths):
        raise UsageError(
            f"`spec` is a dict or a path, not a {type(spec).__name__}. Pass data as `data=`."
        )
    if len(paths) != 1 or not os.fspath(paths[0]).lower().endswith((".yaml", ".yml")):
        literal = [escaped(os.fspath(path)) for path in paths]
        return spec_from_dict({"source": {"path": literal}}, variables, here)
    path = storage.locate(paths[0])
    try:
        content = storage.read_range(path, 0, MAX_SPEC_BYTES + 1)
    except OSError as error:
        raise UsageError(
            f"The spec {storage.shown(path)} can't be read: {error.strerror}."
        ) from None
    return spec_from_yaml(content, variables, path, storage.shown(path))


def make_request(
    spec_file: SpecFile,
    output: Any,
    mode: Mode = Mode.REPLACE,
    data_splits: Collection[str] = (),
    *,
    portable: bool = False,
    appending: AppendOptions | None = None,
    force: bool = False,
) -> tuple[BuildRequest, PreviousBuild]:
    """The request, and the previous build as it is now.

    A `portable` request carries the user's code with it, for workers on other machines.
    """
    root = storage.locate(output)
    if not storage.is_remote(root) and storage.is_file(root):
        raise UsageError(f"The output {storage.shown(root)} is a file. Name a folder.")
    splits = tuple(map(_checked_split, data_splits))
    appending = appending or AppendOptions()
    if appending.flags and mode is not Mode.APPEND:
        raise UsageError(f"{appending.flags[0]} is for an append. Add --append, or `append=True`.")
    previous, spec_file = find_previous(spec_file, root, mode, splits, appending)
    if force and previous.is_append:
        raise UsageError("--force builds everything again, and --append only adds. Give one.")
    spec, finder = spec_file.spec, CodeFinder(spec_file, portable)
    if appending.replace and spec.partition is None:
        raise UsageError(
            "--replace rebuilds partitions, and the spec has no `partition`. Add one, such as "
            "`partition: {by: day}`, and build once without --append. Or rebuild the whole "
            "dataset with --rebuild true."
        )
    sources = {}
    for split, entry in spec.source.path.items() if spec.source and not splits else ():
        assert spec.source is not None
        sources[split] = options.resolve(entry.over(spec.source), finder, ("source",))
    chains = () if previous.fitted else read_chains(finder)
    request = BuildRequest(
        spec_file=spec_file.for_workers(),
        output=root,
        mode=mode,
        data_splits=splits,
        chains=chains,
        function=None if previous.fitted else _preprocessing_fn(finder),
        maps=tuple(_maps(finder, previous)),
        filters=filters_of(finder),
        sources=sources,
        sides=tuple(options.resolve(j, finder, ("join", at)) for at, j in enumerate(spec.join)),
        code=finder.hashes,
        roles=frozenset(finder.roles),
        has_callables=has_code(spec_file.data),
        folder=os.getcwd(),
        piece_bytes=PIECE_BYTES,
        appending=appending,
        saves_graph=_saves_graph(spec.output, chains),
        force=force,
        grows=previous.grows and spec.fitted_from is None,
    )
    if not splits and spec.source is None:
        raise spec_file.error((), "`source` is required. Add `source: {path: FILE}`.")
    return request, previous


def _saves_graph(output: Output, chains: Sequence[Chain]) -> bool:
    """Whether to save a `transform_fn`. By default none is where TensorFlow isn't there to."""
    if "transform_fn" in output.model_fields_set or is_installed("tensorflow"):
        return output.transform_fn
    return any(step.needs_tensorflow() for chain in chains for step in chain.steps)


def splits_in(data: Any) -> list[str]:
    """The names in a dict of splits that a program hands over."""
    if not isinstance(data, Mapping) or not data:
        raise UsageError('Give the splits as a dict, such as {"train": a, "test": b}.')
    return list(data)


def _maps(finder: CodeFinder, previous: PreviousBuild) -> Iterator[MapFunction | TokenizerMap]:
    for at, entry in enumerate(finder.spec_file.spec.map):
        where = finder.spec_file.where("map", at)
        if entry.tokenizer:
            stored = previous.fitted.tokenizer(entry.tokenizer) if previous.fitted else None
            yield TokenizerMap.of(entry, where, finder, stored)
        else:
            features = tuple(entry.features) if entry.features else None
            yield MapFunction(
                finder.shared(entry.function, where, "map"), features, entry.batch_size
            )


def _preprocessing_fn(finder: CodeFinder) -> Shared[UserCode] | None:
    """Finds the spec's `preprocessing_fn`, if it has one.

    Only a process on this machine runs it. Workers get the graph that it traces to.
    """
    role, reference = "preprocessing_fn", finder.spec_file.spec.preprocessing_fn
    if reference:
        require_tfx("tensorflow_transform", "A `preprocessing_fn`")
    if isinstance(reference, str) and (reference.endswith(".py") or ":" not in reference):
        reference = reference and f"{reference}:{role}"
    return (
        finder.find(reference, finder.spec_file.where(role), role).shared() if reference else None
    )


def _checked_split(name: str) -> str:
    try:
        return check_split_name(name)
    except ValueError as error:
        raise UsageError(str(error)) from None
