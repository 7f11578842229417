"""The shape of a build's graph, which follows from the spec alone."""

from dataclasses import dataclass, field

from shardmill.building.inputs.request import BuildRequest
from shardmill.rows.operations.plan import has_operations
from shardmill.transforms.binding import fitting_levels


@dataclass(frozen=True)
class Outline:
    """Which parts the graph needs. Two outlines are equal if one graph can append for both.

    Attributes:
      joins, maps, histories: How many of each there are.
      fit_levels: The most passes over `train` that the built-in steps can need.
    """

    has_operations: bool
    joins: int
    maps: int
    histories: int
    deduplicates: bool
    stratifies: bool
    has_windows: bool
    has_groups: bool
    packs: bool
    shuffles: bool
    is_partitioned: bool
    replaces: bool
    fit_levels: int = field(compare=False)

    @staticmethod
    def of(request: BuildRequest) -> "Outline":
        spec = request.spec_file.spec
        return Outline(
            has_operations=has_operations(spec),
            joins=len(spec.join),
            maps=len(spec.map),
            histories=len(spec.history),
            deduplicates=bool(spec.deduplicate),
            stratifies=bool(spec.splits and spec.splits.stratify),
            has_windows=bool(spec.windows),
            has_groups=bool(spec.group),
            packs=bool(spec.pack),
            shuffles=bool(spec.shuffled),
            is_partitioned=bool(spec.partition),
            replaces=request.appending.replace,
            fit_levels=max(fitting_levels(request.chains), request.grows),
        )
