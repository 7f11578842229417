"""Tells a feature's raw values from what is stored, as far as its steps allow.

Only `impute` and `vocabulary` can be undone, and not in every row: an imputed value may have been
missing, and the id for unseen tokens stands for many.
"""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.building.incremental.fitted_from import FittedBuild
from shardmill.building.incremental.saved_files import saved_spec
from shardmill.reader.dataset import Dataset
from shardmill.reader.vocabularies import read_vocabulary
from shardmill.records.manifest import Stored
from shardmill.schemas.dtypes import parse_dtype
from shardmill.schemas.errors import UsageError, quoted
from shardmill.schemas.features import Feature
from shardmill.transforms.chains import step_names


@dataclass(frozen=True)
class RawValues:
    """How the values that a condition compares come from the stored feature `stored`.

    Attributes:
      tokens: Its tokens by id, with null for unseen ones. The last entry stands for all later ids.
      fitted: The tokens that every row has had an id for. An unseen one is none of them.
      imputed: The raw value that took the place of missing ones.
      may_miss: The id for unseen tokens stands for missing values too.
    """

    stored: str
    feature: Feature
    tokens: pa.Array | None = None
    fitted: pa.Array | None = None
    imputed: Any = None
    may_miss: bool = False

    def readings(self, column: pa.Array) -> tuple[list[pa.Array], np.ndarray]:
        """Each way to read a stored column, and the rows whose token was unseen.

        A token that isn't `fitted` stands in for the unseen ones.
        """
        unseen, values, or_missing = np.zeros(len(column), bool), column, column
        if self.tokens is not None:
            ids = pc.min_element_wise(column, len(self.tokens) - 1, skip_nulls=False)
            known = self.tokens.take(ids)
            unseen = np.asarray(known.is_null()) & np.asarray(ids.is_valid())
            values = pc.if_else(pa.array(unseen), self._other_token(), known)
            or_missing = known if self.may_miss else values
        if self.imputed is not None:
            is_imputed = pc.equal(values, pa.scalar(self.imputed, values.type))
            or_missing = pc.if_else(is_imputed, None, or_missing)
        differs = or_missing.null_count > values.null_count
        return [values, or_missing] if differs else [values], unseen

    def _other_token(self) -> pa.Scalar:
        assert self.fitted is not None
        others = pa.array(np.arange(len(self.fitted) + 1))
        if self.feature.dtype.is_text:
            others = others.cast(pa.large_string())
        others = others.cast(self.fitted.type, safe=False)
        return others[int(np.argmin(np.asarray(pc.is_in(others, self.fitted))))]


class RawFeatures:
    """The features that a condition on raw values may name."""

    def __init__(self, stored: Stored) -> None:
        self._stored, self._build = stored, FittedBuild.of(stored)
        self._spec, described = saved_spec(stored), self._build.description
        schema = stored.manifest.schema
        passed = {name: raw for name, raw in described.passed.items() if name in schema}
        undone = {n: raws[0] for n, raws in described.needs.items() if self._can_undo(n)}
        # A raw feature's name means that feature, whatever is stored under it.
        self._stored_as = {name: name for name in passed | undone if name not in described.raw}
        self._stored_as |= {raw: name for name, raw in [*undone.items(), *passed.items()]}
        self._stored_as |= {name: name for name, raw in passed.items() if name == raw}
        for name in self._build.mapped_columns:
            self._stored_as.pop(name, None)
        self.names = {*schema.by_name, *described.raw.by_name, *self._stored_as}

    def of(self, name: str) -> RawValues:
        """Raises if the feature's raw values can't be told."""
        manifest, described = self._stored.manifest, self._build.description
        if (stored := self._stored_as.get(name)) is None:
            raise self._refusal(name)
        if stored in described.passed:
            return RawValues(stored, replace(manifest.schema[stored], name=name))
        raw = described.raw[described.needs[stored][0]]
        found = RawValues(stored, Feature(name, raw.dtype, nullable=(0,)))
        if stored in described.vocabularies:
            found = self._with_tokens(found)
        imputed = self._imputed(found, raw) if "impute" in self._steps(stored) else None
        return replace(found, imputed=imputed, may_miss=raw.optional and imputed is None)

    def _steps(self, name: str) -> list[str]:
        return step_names((self._spec.get("transforms") or {}).get(name))

    def _can_undo(self, name: str) -> bool:
        schema, described = self._stored.manifest.schema, self._build.description
        if name not in schema or not schema[name].is_scalar or len(described.needs[name]) != 1:
            return False
        steps, raw = self._steps(name), described.raw[described.needs[name][0]]
        if entry := described.vocabularies.get(name):
            is_direct = entry.get("is_raw") or steps in (["vocabulary"], ["impute", "vocabulary"])
            return bool(is_direct and schema[name].ids == entry.get("ids", 0))
        is_exact = schema[name].dtype == raw.dtype and not self._spec.get("preprocessing_fn")
        return steps == ["impute"] and is_exact

    def _with_tokens(self, found: RawValues) -> RawValues:
        described = self._build.description
        entry = described.vocabularies[found.stored]
        unknown: Collection[int] = range(*(self._build.unknown_ids or {}).get(found.stored, [0]))
        listed = [
            None if at in unknown or (entry.get("padded") and not at) else token
            for at, token in enumerate(read_vocabulary(self._stored, found.stored))
        ]
        dtype = parse_dtype(entry["dtype"])
        tokens = dtype.to_physical(pa.array([*listed, None], dtype.logical))
        growing = described.growing.get(entry.get("grows", ""))
        fitted = tokens[: growing.fitted if growing else None].drop_null()
        feature = replace(found.feature, dtype=dtype)
        return replace(found, feature=feature, tokens=tokens, fitted=fitted)

    def _imputed(self, found: RawValues, raw: Feature) -> Any:
        """The raw value that is stored as a missing one is. Only the stored graph knows it."""
        is_float = raw.dtype.family == "float"
        if not (raw.optional or is_float):
            return None
        transformer = Dataset(self._stored).transformer(features=[found.stored])
        value = transformer({raw.name: np.nan if is_float else None})[found.stored]
        if found.tokens is not None:
            return found.tokens[min(int(value), len(found.tokens) - 1)].as_py()
        return raw.dtype.to_physical(pa.array([value], raw.dtype.logical))[0].as_py()

    def _refusal(self, name: str) -> UsageError:
        if name not in self._stored.manifest.schema:
            return UsageError(
                f"{quoted(name)} isn't stored, so its rows can't be found. Nothing was deleted.\n"
                "Name another feature, or take the rows out of the source and build again."
            )
        changer = "a `map`" if name in self._build.mapped_columns else "its transform"
        return UsageError(
            f"{quoted(name)} is stored as {changer} left it, and its raw values can't be told from "
            "that. Nothing was deleted.\nAdd --stored to compare the stored values, name another "
            "feature, or take the rows out of the source and build again."
        )
