"""Features, and the schema of a whole row."""

import functools
import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal

import pyarrow as pa

from shardmill.schemas import nests
from shardmill.schemas.dtypes import DType, parse_dtype
from shardmill.schemas.errors import UsageError, quoted, suggestion

Kind = Literal["dense", "ragged", "sparse"]
Shape = tuple[int | None, ...]


@dataclass(frozen=True)
class Feature:
    """One named value of a row.

    Attributes:
      shape: The shape of one row's value, with None for a dimension that varies.
      nullable: The levels at which something may be missing. Level 0 is the row's value. In a
        ragged feature level k is an entry of a list at level k - 1, down to the single values.
      fill: What stands for a missing value in tensors, in the dtype's physical form; None for
        the default.
      ids: Values are ids below this number.
      inner_dims: How many of a ragged feature's last dimensions are dense in its tensors.
      splits_dtype: The dtype of a ragged tensor's row splits.
      stored_shape: For a dense feature with unknown dimensions: the shape that every stored row
        has, if there is one.
      is_late: Whether this is a non-scalar feature that an append added, so that the earlier
        records have none of its keys.
    """

    name: str
    dtype: DType
    kind: Kind = "dense"
    shape: Shape = ()
    nullable: tuple[int, ...] = ()
    fill: bool | int | float | str | None = None
    ids: int | None = None
    inner_dims: int = 0
    splits_dtype: str = "int64"
    stored_shape: tuple[int, ...] | None = None
    is_late: bool = False

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def is_scalar(self) -> bool:
        return self.kind == "dense" and not self.shape

    @property
    def is_static(self) -> bool:
        return None not in self.shape

    @property
    def optional(self) -> bool:
        return 0 in self.nullable

    @property
    def size(self) -> int | None:
        """How many values a dense row holds, if that is fixed."""
        if self.kind != "dense" or not self.is_static:
            return None
        return math.prod(dim or 0 for dim in self.shape)

    @property
    def levels(self) -> tuple[int, ...]:
        """Every level at which a feature of this kind can miss something."""
        return tuple(range(self.rank + 1)) if self.kind == "ragged" else (0,)

    @property
    def has_shapes(self) -> bool:
        """Whether each row carries its own shape."""
        return self.kind != "ragged" and not self.is_static

    @property
    def column_type(self) -> pa.DataType:
        """The Arrow type of this feature's column in a batch."""
        type_ = self.dtype.physical
        if self.is_scalar:
            return type_
        for _ in range(self.rank if self.kind == "ragged" else 1):
            type_ = pa.large_list(type_)
        members = {"values": type_}
        if self.has_shapes:
            members["shape"] = pa.large_list(pa.int64())
        if self.kind == "sparse":
            members["indices"] = pa.large_list(pa.int64())
        return pa.struct(members) if len(members) > 1 else type_

    def with_nullable_levels(self, levels: Iterable[int]) -> "Feature":
        """A copy that is also nullable at `levels`. Levels that its kind lacks are ignored."""
        return replace(self, nullable=tuple(sorted({*self.nullable, *levels} & set(self.levels))))

    def describe(self) -> str:
        """The type in a few words, such as `ragged float32 [?, 3]`."""
        dims = ", ".join("?" if dim is None else str(dim) for dim in self.shape)
        kind = "" if self.kind == "dense" else f"{self.kind} "
        return f"{kind}{self.dtype}" + ("" if self.is_scalar else f" [{dims}]")

    def to_json(self) -> dict[str, Any]:
        data = {
            item.name: getattr(self, item.name)
            for item in fields(self)
            if getattr(self, item.name) != item.default
        }
        if isinstance(self.fill, float) and not math.isfinite(self.fill):
            data["fill"] = str(self.fill)  # JSON has no NaN and no infinity.
        return data | {"dtype": self.dtype.name}

    @staticmethod
    def from_json(data: dict[str, Any]) -> "Feature":
        known = {key: tuple(v) if isinstance(v, list) else v for key, v in data.items()}
        dtype = parse_dtype(data["dtype"])
        if dtype.family == "float" and isinstance(data.get("fill"), str):
            known["fill"] = float(data["fill"])
        return Feature(**{**known, "dtype": dtype})  # type: ignore[arg-type]


@dataclass(frozen=True)
class RowSchema:
    """The features of a row, in stored order, and the nest that they form."""

    features: tuple[Feature, ...]
    structure: nests.Node = field(default=None)

    def __post_init__(self) -> None:
        if self.structure is None:
            object.__setattr__(self, "structure", nests.flat(f.name for f in self.features))

    @functools.cached_property
    def by_name(self) -> dict[str, Feature]:
        return {feature.name: feature for feature in self.features}

    def __getitem__(self, name: str) -> Feature:
        return self.by_name[name]

    def __contains__(self, name: object) -> bool:
        return name in self.by_name

    @property
    def names(self) -> list[str]:
        """The features that users see: all but the markers of missing groups."""
        return nests.leaves(self.structure)

    def resolve(self, names: Iterable[str], where: str) -> list[str]:
        """The features that `names` mean: a group's name stands for all that is under it."""
        resolved: list[str] = []
        for name in names:
            node = name if name in self else nests.find(self.structure, name)
            if node is None:
                raise UsageError(
                    f"{where}: there is no feature {quoted(name)}. {suggestion(name, self.names)}"
                )
            resolved += nests.leaves(node)
        return list(dict.fromkeys(resolved))

    def select(self, names: Collection[str]) -> "RowSchema":
        """Only the named features, with the markers of the groups that remain."""
        structure = nests.prune(self.structure, set(names))
        kept = {*nests.leaves(structure), *nests.markers(structure)}
        return RowSchema(tuple(f for f in self.features if f.name in kept), structure)

    def updated(self, features: Iterable[Feature]) -> "RowSchema":
        """A copy in which these features replace those of the same name. New ones go last."""
        merged = self.by_name | {feature.name: feature for feature in features}
        added = [name for name in merged if name not in self]
        structure = nests.extend(self.structure, added)
        return replace(self, features=tuple(merged.values()), structure=structure)

    def to_json(self) -> dict[str, Any]:
        data: dict[str, Any] = {"features": [feature.to_json() for feature in self.features]}
        if self.structure != nests.flat(self.by_name):
            data["structure"] = nests.to_json(self.structure)
        return data

    @staticmethod
    def from_json(data: dict[str, Any]) -> "RowSchema":
        features = tuple(Feature.from_json(item) for item in data["features"])
        return RowSchema(features, nests.from_json(data.get("structure")))
