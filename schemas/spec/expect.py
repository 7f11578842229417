"""The spec's `expect`: what must hold for a build to be published."""

from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, StrictInt, model_validator

from shardmill.schemas.spec.sections import (
    Name,
    Names,
    PathName,
    Scalar,
    Section,
    as_list,
    without_unset,
)

Share = Annotated[float, Field(ge=0, le=1)]
Limit = StrictInt | float | str


class Bounds(Section):
    """An exact number of rows, or a `min` and a `max`."""

    min: Annotated[int, Field(ge=0)] | None = None
    max: Annotated[int, Field(ge=0)] | None = None

    @classmethod
    def expand(cls, data: Any) -> Any:
        return data if isinstance(data, dict) else {"min": data, "max": data}

    @model_validator(mode="after")
    def _can_hold(self) -> Self:
        if self.min is not None and self.max is not None and self.min > self.max:
            raise ValueError("`min` is above `max`, so no build could pass. Swap them.")
        return self


class Expected(Section):
    """What must hold for one feature, before any transform."""

    min: Limit | None = None
    max: Limit | None = None
    max_missing: Share | None = None
    # Below the number of distinct values that statistics count exactly, so the check is exact.
    values: Annotated[list[Scalar], BeforeValidator(as_list), Field(max_length=2000)] | None = None
    max_drift: Share | None = None
    # Unlike the limits above, this applies after a transform: to the feature's vocabulary lookup.
    max_oov: Share | None = None


class DriftLimits(Section):
    max_distance: Share = 0.1
    max_missing_change: Share = 0.05
    max_new_categories: Share = 0.01


class DriftFrom(DriftLimits):
    """Limits on how far the features may drift from an earlier build.

    `against` is a dataset or a build. By default it is the one that the output folder holds.
    """

    against: PathName | None = None
    ignore: Names = Field(default_factory=list)

    @classmethod
    def expand(cls, data: Any) -> Any:
        return {} if data is True else data if isinstance(data, dict) else {"against": data}


class Expect(Section):
    rows: Bounds = Field(default_factory=Bounds)
    splits: dict[Name, Bounds] = Field(default_factory=dict)
    features: dict[Name, Expected] = Field(default_factory=dict)
    drift: DriftFrom | None = None
    # The greatest share of a replaced partition, or of the dataset, that one run may take away.
    max_loss: Share = 0.5

    @classmethod
    def expand(cls, data: Any) -> Any:
        return without_unset(data)

    @model_validator(mode="after")
    def _drift_is_measured(self) -> Self:
        if self.drift is None and any(f.max_drift is not None for f in self.features.values()):
            raise ValueError("a feature has `max_drift`, which needs `drift`. Add `drift: true`.")
        return self
