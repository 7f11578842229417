"""A user's `preprocessing_fn` once its analyzers have their results."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from shardmill.graphs.inlining import Inliner
from shardmill.graphs.values import Tensors
from shardmill.schemas.features import Feature, RowSchema
from shardmill.transforms.tft import tft_view


def given_view(batch: Tensors, feature: Feature, wide: Collection[str]) -> Any:
    """A batch as the user's function gets it. The features in `wide` stay float64."""
    return tft_view.to_view(batch, feature, batch.values if feature.name in wide else None)


@dataclass(frozen=True)
class UserGraph:
    """Applies the analyzed function inside the graph that is being traced.

    Attributes:
      module: Tracks the function's tables, files and variables.
      outputs: The features that it returns.
      passed: For each output that is an input returned untouched, that input's name.
      files: The paths of the files that it reads or has written, by name.
      is_fitted: It has analyzers.
    """

    inliner: Inliner
    module: Any
    inputs: RowSchema
    wide: tuple[str, ...]
    outputs: tuple[Feature, ...]
    passed: dict[str, str]
    files: dict[str, str]
    is_fitted: bool

    def needs(self, output: str) -> set[str]:
        """The function's inputs that one of its outputs is computed from."""
        return {self.passed[output]} if output in self.passed else self.inliner.needs(output)

    def hashes(self, output: str) -> bool:
        return output not in self.passed and self.inliner.hashes(output)

    def __call__(self, batches: Mapping[str, Tensors], wanted: list[str]) -> dict[str, Tensors]:
        computed = [f for f in self.outputs if f.name in wanted and f.name not in self.passed]
        names = [feature.name for feature in computed]
        views = {
            name: given_view(batches[name], self.inputs[name], self.wide)
            for name in sorted(self.inliner.needs(*names))
        }
        results = self.inliner(views, names)
        outputs = {name: batches[self.passed[name]] for name in wanted if name in self.passed}
        return outputs | {f.name: tft_view.from_view(results[f.name], f) for f in computed}
