"""What the manifest says of a build's transforms, so that they can be applied again."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np

from shardmill.records.manifest import Manifest
from shardmill.schemas.convert.casts import CellRules
from shardmill.schemas.features import Feature, RowSchema

# In place of a digest in `GraphDescription.fits`: only the very same graph has the same fit.
WHOLE_GRAPH = "graph"
# A column, and an input of the plan: the hash that chooses each row's fold, or -1 for none.
FOLD_HASH = "$fold_hash"
NO_FOLD = np.int64(-1)
# In the graph's folder: the sorted hashes of the rows that it was fitted on, unless too many.
FITTED_ROWS = "assets.extra/fitted_rows.arrow"


@dataclass(frozen=True)
class GraphFault:
    """One check by which the transform graph can reject a row.

    Attributes:
      source: The raw feature that the error message names.
      others: Any further raw features that the checked value is made from.
      outputs: The output features that depend on the checked value.
    """

    source: str
    reason: str
    fix: str
    others: list[str] = field(default_factory=list)
    outputs: list[str] = field(default_factory=list)

    @property
    def sources(self) -> set[str]:
        return {self.source, *self.others}


@dataclass(frozen=True)
class Growing:
    """A vocabulary that has room for the tokens that appends bring.

    Attributes:
      name: The first feature that uses it.
      fitted, room: How many tokens it began with, and how many more it may get.
      unused: How many of its first entries stand for no token, as the padding does.
      outputs: The graph outputs that give its incoming values, each with the raw features needed.
    """

    name: str
    dtype: str
    fitted: int
    room: int
    unused: int
    min_count: int
    outputs: dict[str, list[str]] = field(default_factory=dict)

    @property
    def most(self) -> int:
        return self.fitted + self.room


@dataclass(frozen=True)
class GraphDescription:
    """The manifest's description of the stored transform graph, and how to call it.

    The transforms take arrays named `in<i>_<part>` for the i-th raw feature. They give
    `out<i>_<part>` for the i-th output, and a mask `fault<i>` over the rows for each of `faults`.
    The parts are those of `Tensors.flat`. The stored plan gives all that it can, and the
    SavedModel's `exact_fn` the rest.

    Attributes:
      passed: For each output that bypasses the graph, the raw feature that it is a copy of.
      needs: For each output that the graph computes, the raw features that it is made from.
      rules: How a request's values are cleaned, for each raw feature that hasn't the default.
      vocabularies: For each, its `file` in the graph's assets and the `dtype` of its tokens.
      images: The raw features that the graph decodes. One broken image fails the whole call.
      slice_rows: The most rows to run at once, if outputs can be far larger than inputs.
      growing: The vocabularies with `grow`, by the `grows` key of their `vocabularies` entries.
      taught_by: The partitions whose targets the graph has learned. Their rows can't be replaced.
      boxes: For each output of boxes, the image that they lie on.
      box_frames: For each raw image that has boxes, the frame that they were drawn in.
      fits: For each output of fitted steps, a digest of what they learned. None if not recorded.
      fold_key: The raw features whose hash chooses a row's fold, if a step has learned targets. The
        plan then takes `FOLD_HASH` too, as does `held_out_fn`, which is otherwise `exact_fn`.
      plan: The hash of the stored plan. Formats 1 and 2 have none.
      needs_tensorflow: Whether some output is not in the plan.
      hashed: The outputs that a `preprocessing_fn` makes by hashing.
    """

    raw: RowSchema
    output: RowSchema
    passed: dict[str, str]
    needs: dict[str, list[str]] = field(default_factory=dict)
    faults: list[GraphFault] = field(default_factory=list)
    rules: dict[str, CellRules] = field(default_factory=dict)
    vocabularies: dict[str, dict[str, Any]] = field(default_factory=dict)
    images: list[str] = field(default_factory=list)
    slice_rows: int | None = None
    growing: dict[str, Growing] = field(default_factory=dict)
    taught_by: list[str] = field(default_factory=list)
    boxes: dict[str, str] = field(default_factory=dict)
    box_frames: dict[str, str] = field(default_factory=dict)
    fits: dict[str, str] | None = None
    fold_key: list[str] | None = None
    plan: str | None = None
    needs_tensorflow: bool = False
    hashed: list[str] = field(default_factory=list)

    def passing(self, features: Sequence[Feature]) -> "GraphDescription":
        """A copy with more features that bypass the graph. They go last, so no position changes."""
        if not features:
            return self
        passed = self.passed | {feature.name: feature.name for feature in features}
        raw, output = self.raw.updated(features), self.output.updated(features)
        return replace(self, raw=raw, output=output, passed=passed)

    def available(self, inputs: set[str]) -> list[str]:
        """The outputs that can be made from these raw features, in stored order."""
        sources = {name: [raw] for name, raw in self.passed.items()} | self.needs
        return [n for n in self.output.by_name if n in sources and inputs.issuperset(sources[n])]

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {
            "raw": self.raw.to_json(),
            "output": self.output.to_json(),
            "faults": [asdict(fault) for fault in self.faults],
            "growing": {key: asdict(growing) for key, growing in self.growing.items()},
            "rules": rules_to_json(self.rules),
        }

    @staticmethod
    def from_json(data: dict[str, Any]) -> "GraphDescription":
        return GraphDescription(
            RowSchema.from_json(data["raw"]),
            RowSchema.from_json(data["output"]),
            data["passed"],
            data["needs"],
            [GraphFault(**fault) for fault in data["faults"]],
            _rules_from_json(data["rules"]),
            data["vocabularies"],
            data.get("images", []),
            data.get("slice_rows"),
            {key: Growing(**growing) for key, growing in data.get("growing", {}).items()},
            data.get("taught_by", []),
            data.get("boxes", {}),
            data.get("box_frames", {}),
            data.get("fits"),
            data.get("fold_key"),
            data.get("plan"),
            data.get("needs_tensorflow", bool(data["needs"])),
            data.get("hashed", []),
        )


def description_of(manifest: Manifest) -> GraphDescription:
    """The description of a build's transforms. Without any, every feature is `passed`."""
    if manifest.transform is not None:
        return GraphDescription.from_json(manifest.transform)
    unchanged = {name: name for name in manifest.schema.by_name}
    rules = _rules_from_json(manifest.origin.get("rules", {}))
    return GraphDescription(manifest.schema, manifest.schema, unchanged, rules=rules)


def rules_to_json(rules: Mapping[str, CellRules]) -> dict[str, Any]:
    """Each feature's rules, less those that are the default."""
    found, usual = {}, asdict(CellRules())
    for name, own in rules.items():
        every = asdict(own) | {"missing": own.missing and list(map(_finite, own.missing))}
        found[name] = {key: value for key, value in every.items() if value != usual[key]}
    return found


def _rules_from_json(data: Mapping[str, Any]) -> dict[str, CellRules]:
    return {name: CellRules(**rules) for name, rules in data.items()}


def _finite(spelling: Any) -> Any:
    """Writes a float as text, since JSON has no infinity. Both forms match the same cells."""
    return str(spelling) if isinstance(spelling, float) else spelling
