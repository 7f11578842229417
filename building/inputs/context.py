"""All that is settled before a build reads its first row."""

import functools
from dataclasses import dataclass, replace

from shardmill.building.incremental.kept_types import kept_hints
from shardmill.building.incremental.previous_build import PreviousBuild
from shardmill.building.inputs.files import Inputs, list_inputs
from shardmill.building.inputs.live_tables import notes_on_versions, snapshot_tables
from shardmill.building.inputs.request import BuildRequest
from shardmill.building.inputs.type_checks import check_declared_types
from shardmill.rows.operations.plan import names_used
from shardmill.schemas.columns.sizes import batch_size_factor
from shardmill.schemas.errors import quoted
from shardmill.schemas.spec.file import SpecFile
from shardmill.schemas.spec.model import Spec
from shardmill.sources.format import Note, SourceFile, Workspace
from shardmill.sources.inference.evidence import Hints
from shardmill.sources.registry import column_names, format_of


@dataclass(frozen=True)
class BuildContext:
    """What is asked, what is there already, and what is to be read.

    Attributes:
      runner: What the manifest says the build ran on.
      fingerprint: A hash that is the same for a later build that would change nothing.
    """

    request: BuildRequest
    previous: PreviousBuild
    inputs: Inputs
    runner: str = "local"
    fingerprint: str | None = None

    @property
    def spec_file(self) -> SpecFile:
        return self.request.spec_file

    @property
    def spec(self) -> Spec:
        return self.request.spec_file.spec

    @functools.cached_property
    def hints(self) -> Hints:
        """How to type the source. A dropped column is skipped, unless something is made from it."""
        request, fitted, spec = self.request, self.previous.fitted, self.spec
        used = names_used(spec, request.filters)
        unused: frozenset[str] = frozenset()
        if used is not None and not request.function:
            used |= {source for chain in request.chains for source in chain.sources}
            used |= {source for chain in request.chains for source in chain.fitted_on}
            unused = frozenset(spec.drop) - used - {name.split("/")[0] for name in used}
        hints = Hints(
            spec.features, unused, partition=spec.partition.by if spec.partition else None
        )
        if fitted is None:
            return hints
        options = [file.options for file in self.inputs.files]
        labels = {*fitted.labels, *spec.label}
        return kept_hints(hints, fitted.declared(), fitted.types(), options, labels)

    @property
    def added_columns(self) -> set[str]:
        """The columns that an append may add to the dataset: those declared as optional."""
        declared = self.spec.features if self.previous.is_append else {}
        return {name for name, own in declared.items() if own.optional} - set(self.spec.drop)

    @property
    def removes_rows(self) -> bool:
        """Whether an append changes the dataset even if it finds no row to add."""
        partition, intake = self.spec.partition, self.inputs.intake
        if partition is None or self.previous.partitioning is None:
            return False
        is_over = partition.retain and len(self.previous.partitions) > partition.retain
        return bool(is_over or (intake and intake.replaced & self.previous.partitions))

    @property
    def loads_files(self) -> bool:
        """Whether rows name further files, which may be of any size and may have changed."""
        is_declared = any(declared.file for declared in self.spec.features.values())
        return is_declared or any(format_of(file).names_files for file in self.inputs.files)

    @property
    def is_idle_append(self) -> bool:
        """Whether this is an append with no file to read and no row to remove."""
        return self.previous.is_append and not self.inputs.files and not self.removes_rows

    @property
    def sample_rates(self) -> dict[int, str]:
        """Each sample rate among the source's audio files, and a split that has it."""
        files = self.inputs.files
        rates = ((f.detail.get("rate") or f.options.sample_rate, f.split) for f in files)
        return {rate: split for rate, split in rates if rate}

    def take_snapshots(self, scratch: str) -> "BuildContext":
        """Runs the queries, and lists the data files of the lake tables."""
        inputs, request = self.inputs, self.request
        if not inputs.versions and not inputs.side_versions:
            return self
        files, *sides = snapshot_tables(
            [inputs.files, *inputs.sides],
            Workspace(scratch, request.piece_bytes),
            request.sample_rows,
            may_be_empty=self.previous.is_append and not request.replaces,
        )
        notes = [*inputs.notes, *notes_on_versions(inputs.files, *inputs.sides)]
        for file in (file for file in files if request.replaces and not file.path):
            if not any(rows for _, _, rows in file.detail["spooled"]):
                notes.append(Note(f"{file.name} gave no rows, so it replaces no partition", True))
        return replace(self, inputs=replace(inputs, files=files, sides=sides, notes=notes))

    def with_pieces_to_suit(self) -> "BuildContext":
        """The context, with larger pieces if the source's header shows very many columns."""
        inputs, request = self.inputs, self.request
        if sum(map(inputs.likely_bytes, inputs.files)) <= request.piece_bytes:
            return self
        times = batch_size_factor(len(column_names(inputs.files[0]) or ()))
        return replace(self, request=replace(request, piece_bytes=request.piece_bytes * times))

    def with_files(self, files: list[SourceFile]) -> "BuildContext":
        return replace(self, inputs=replace(self.inputs, files=files))


def make_context(request: BuildRequest, previous: PreviousBuild) -> BuildContext:
    """Lists the inputs, and raises for the mistakes that their names and options show."""
    context = BuildContext(request, previous, list_inputs(request, previous))
    if context.inputs.files:
        check_declared_types(context.spec, request.chains, context.inputs.files)
    _check_sample_rates(context)
    return context


def _check_sample_rates(context: BuildContext) -> None:
    rates = {rate: f"the split {quoted(split)}" for rate, split in context.sample_rates.items()}
    if rates and (fitted := context.previous.fitted) and fitted.sample_rate:
        rates = {fitted.sample_rate: "the earlier build"} | rates
    if len(rates) > 1:
        (first, one), (second, other), *_ = rates.items()
        raise context.spec_file.error(
            ("source",),
            f"{one} is sampled at {first} Hz, and {other} at {second} Hz. "
            f"Set `sample_rate: {first}` under `source`.",
        )
