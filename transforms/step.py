"""What every feature step provides."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
import pyarrow as pa

from shardmill.graphs.lowering import Kernel, Lowered, opaque
from shardmill.graphs.plan import Builder, Value, held_as
from shardmill.graphs.tensorflow_import import tensorflow
from shardmill.graphs.tf.backend import TensorFlowBackend
from shardmill.graphs.values import Tensor, Tensors
from shardmill.reader import vocabularies
from shardmill.records.files import storage
from shardmill.schemas.columns.parts import contiguous
from shardmill.schemas.dtypes import FLOAT64, INT64, DType
from shardmill.schemas.features import Feature
from shardmill.schemas.spec.file import SpecFile
from shardmill.schemas.spec.model import Section
from shardmill.transforms.accumulators import Accumulator


class StepError(ValueError):
    """A step can't work on the feature that it was given. The caller adds the place in the spec."""


@dataclass(frozen=True)
class TokenFacts:
    """What later steps must know of tokens or their ids, beyond the feature's type.

    Attributes:
      separator: What joins the tokens into text again; None if they were not cut from text.
      padded: Id 0 is kept for padding.
      named: The ids of the reserved tokens.
    """

    separator: str | None = None
    padded: bool = False
    named: tuple[tuple[str, int], ...] = ()


@dataclass(frozen=True)
class SavedVocabulary:
    """A vocabulary as it is saved: `reserved` names for the first ids, then `tokens`.

    Attributes:
      unknown: The reserved name that stands for all other tokens, if one does.
      unused: How many of the first reserved names are left out of the lookup table.
      room: How many ids follow for the tokens that appends bring at least `min_count` times.
    """

    reserved: list[str]
    tokens: pa.Array
    are_subwords: bool = False
    unknown: str | None = None
    unused: int = 0
    room: int = 0
    min_count: int = 1

    @property
    def stored(self) -> pa.Array:
        """The entries of the vocabulary's file, as bytes: the reserved names, then the tokens."""
        tokens = vocabularies.as_stored(self.tokens)
        return pa.concat_arrays([pa.array(self.reserved, tokens.type), tokens])


@dataclass(frozen=True)
class StepInput:
    """What one step of a chain is given.

    Attributes:
      feature: The feature that reaches the step.
      is_label: Whether the chain's result is the dataset's label.
      summary: What the step's accumulator found, or None until that is fitted.
      others: The further features that reach a step which combines several.
      facts: What earlier steps say of the feature's tokens or ids.
      is_known: False if `feature` only holds the place of one that an unfitted step will decide.
      asset: While the plan is saved, a path for a file that the step's table is filled from.
      target: The feature that the step's `taught_by` names.
      decides_fold: Nothing but the chain's own sources goes into the hash of a row's fold.
    """

    feature: Feature
    is_label: bool = False
    summary: pa.Table | None = None
    others: tuple[Feature, ...] = ()
    facts: TokenFacts = TokenFacts()
    is_known: bool = True
    asset: str | None = None
    target: Feature | None = None
    decides_fold: bool = False

    @property
    def features(self) -> tuple[Feature, ...]:
        return (self.feature, *self.others)

    @property
    def fitted(self) -> pa.Table:
        assert self.summary is not None
        return self.summary


class Step(Section):
    """A feature transform. Its fields are its arguments in the spec.

    It has one implementation, which fitting, writing and serving all run: `lower`, or `kernel` for
    what only TensorFlow can do. That must give each value the same bits whatever batch it is in, so
    it computes in float64 and rounds once.
    """

    name: ClassVar[str]
    # The argument that `{name: value}` sets.
    main: ClassVar[str | None] = None
    # Whether it takes several batches, one for each of the chain's inputs.
    combines: ClassVar[bool] = False
    # Whether its kernel raises on a broken file. It must refuse empty bytes without raising.
    decodes: ClassVar[bool] = False
    # Whether it hashes its input, whose raw values a build then stores nowhere.
    hashes: ClassVar[bool] = False
    # Whether ids that come out mean what they meant going in.
    keeps_ids: ClassVar[bool] = False
    # Whether the user chooses the dtype that comes out, so that a `preprocessing_fn` must keep it.
    names_dtype: ClassVar[bool] = False

    @classmethod
    def expand(cls, data: Any) -> Any:
        if data is None:
            return {}
        if isinstance(data, dict) or cls.main is None:
            return data
        return {cls.main: data}

    @property
    def group(self) -> str | None:
        """Steps that give the same name here are fitted together, as one."""
        return None

    @property
    def inputs(self) -> tuple[str, ...]:
        """The raw features that the step's arguments name as its inputs, in place of `from`."""
        return ()

    @property
    def taught_by(self) -> str | None:
        """The name of a target feature that the step is fitted on. Serving doesn't need it."""
        return None

    @property
    def follows(self) -> str | None:
        """An entry of `transforms` whose raw feature is the kernel's second input."""
        return None

    @property
    def may_be_fitted(self) -> bool:
        """False if `accumulator` is None for every input. It bounds the passes over `train`."""
        return type(self).accumulator is not Step.accumulator

    @property
    def has_asset(self) -> bool:
        """Whether the saved plan reads the file `StepInput.asset`."""
        return False

    @property
    def files(self) -> tuple[str, ...]:
        """The files that `completed` has read."""
        return ()

    def completed(self, spec_file: SpecFile) -> Self:
        """A copy with the arguments that come from elsewhere in the spec. May raise StepError."""
        return self

    def after(self, followed: "Step | None") -> Self:
        """A copy adapted to `followed`, the first step of the entry that this one `follows`.

        It may raise StepError.
        """
        return self

    def resolved(self, step_input: StepInput) -> Self:
        """A copy with its defaults spelled out, by which the steps of one `group` are compared."""
        return self

    def doubts(self, step_input: StepInput, raw: pa.Table) -> Iterator[str]:
        """Warnings for the user, if these raw rows suggest that the step won't do what is meant."""
        return iter(())

    def knows_output(self, step_input: StepInput) -> bool:
        """Whether `output` can be called yet. False if the result's type depends on fitting."""
        return True

    def output(self, step_input: StepInput) -> Feature:
        """The feature that comes out. Raises StepError if the one that goes in doesn't suit."""
        raise NotImplementedError

    def facts(self, step_input: StepInput) -> TokenFacts:
        """What holds for the tokens or ids that come out."""
        return TokenFacts()

    def listing(self, step_input: StepInput) -> SavedVocabulary | None:
        """The vocabulary to save, if the step has one."""
        return None

    def expansion(self, step_input: StepInput) -> int:
        """How many values come out for a row, if that can be far more than go in; else 0."""
        return 0

    def accumulator(self, step_input: StepInput) -> Accumulator | None:
        """What must be learned from the training rows, if anything."""
        return None

    def check_fitted(self, step_input: StepInput) -> None:
        """Raises StepError if `train` gave the step nothing to learn from."""
        accumulator = self.accumulator(step_input)
        if accumulator and accumulator.lacks_values(step_input.fitted):
            raise StepError(self._nothing_to_fit())

    def _nothing_to_fit(self) -> str:
        per = getattr(self, "per", "all")
        return (
            f"finds no value in `train` to be fitted on{f' for one {per}' * (per != 'all')}.\n"
            "Fill the column there, or take this entry out and `drop` the column."
        )

    def constants(self, step_input: StepInput) -> Sequence[pa.Array | np.ndarray]:
        """What the step has learned. Two fits with equal constants give equal results."""
        summary = step_input.summary
        if listing := self.listing(step_input):
            return [listing.stored]
        return () if summary is None else list(map(contiguous, summary.columns))

    @classmethod
    def needs_tensorflow(cls) -> bool:
        return cls.lower is Step.lower

    def lower(
        self, g: Builder, step_input: StepInput, batch: Tensors, /, *others: Tensors
    ) -> Tensors:
        """Adds the step's operations to a plan, and returns the batch that they make."""
        kernel, result = self.kernel(step_input), self.output(step_input)
        return opaque(g, kernel, [batch, *others], step_input.features, result)

    def kernel(self, step_input: StepInput) -> Kernel:
        """The step alone, as TensorFlow operations."""
        assert not self.needs_tensorflow(), "a step defines `lower` or `kernel`"
        return Kernel(
            Lowered(
                lambda g, batches: self.lower(g, step_input, *batches),
                step_input.features,
                self.output(step_input),
                TensorFlowBackend(),
            )
        )


def retyped(feature: Feature, dtype: DType, ids: int | None = None) -> Feature:
    """The feature with another dtype, and without its fill. Its kind and shape stay."""
    return replace(feature, dtype=dtype, ids=ids, fill=None)


def value_level(feature: Feature) -> int | None:
    """The level at which single values can be missing; a dense or sparse tensor has none."""
    return feature.rank if feature.is_scalar or feature.kind == "ragged" else None


def require_numbers(feature: Feature) -> None:
    if feature.dtype.is_text or feature.dtype.family == "complex":
        raise StepError(
            f"needs numbers, but gets {feature.describe()}. If the column is numeric but for a few "
            "cells, list those in `missing` or declare its dtype; else use `vocabulary`."
        )


def require_text(feature: Feature, advice: str = "Declare it as string under `features`.") -> None:
    if feature.dtype.family != "string":
        raise StepError(f"needs text, but gets {feature.describe()}. {advice}")


def require_categories(feature: Feature) -> None:
    if feature.dtype.family in ("float", "complex"):
        raise StepError(
            f"needs text or whole numbers, but gets {feature.describe()}. "
            "Use `bucketize` or `cast`."
        )


def as_text(values: Value) -> Value:
    return values if values.dtype.is_text else values.builder.as_text(values)


def as_float64(values: Tensor, dtype: DType) -> Tensor:
    """Numbers of a feature's `dtype` as float64, in a plan or in a kernel."""
    g = values.builder if isinstance(values, Value) else None
    wide = g.cast(values, FLOAT64) if g else tensorflow().cast(values, "float64")
    if dtype.family != "decimal":
        return wide
    unit = 10.0 ** int(dtype.logical.scale)
    return wide / (repeated(unit, FLOAT64, values) if g else unit)


def repeated(value: Any, dtype: DType, like: Value) -> Value:
    """A constant, repeated for each value of `like`.

    With a scalar constant, TensorFlow would turn `x / 3` into `x * (1 / 3)`, which rounds
    differently.
    """
    g = like.builder
    one = pa.array([value], dtype.physical) if dtype.is_text else [value]
    return g.tile(g.constant(one, dtype), g.size(like))


def scalar(g: Builder, values: pa.Array, dtype: DType) -> Value:
    """The first of some physical values, as a constant."""
    return g.constant(values[0].as_py() if dtype.is_text else dtype.to_values(values)[0], dtype)


def lookup(values: Value, keys: pa.Array, dtype: DType, first: int = 0, default: int = -1) -> Value:
    """`first` plus each value's position among the distinct `keys`, or else `default`."""
    g, known = values.builder, dtype.to_values(keys)
    if dtype.is_text:
        known = known.cast(held_as(dtype).physical)
    else:
        values, known = g.cast(values, INT64), known.astype(np.int64)
    return g.lookup(values, keys=known, first=first, default=default)


def read_tokens(path: str) -> list[str]:
    """Reads a user's UTF-8 file that has one token a line."""
    try:
        text = storage.read(path).decode("utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise StepError(
            f"can't read {storage.shown(path)}: {getattr(error, 'strerror', None) or error}. "
            "Give a UTF-8 file with one token a line."
        ) from None
    return [line.removesuffix("\r") for line in text.removesuffix("\n").split("\n")]
