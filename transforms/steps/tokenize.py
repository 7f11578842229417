"""Cuts text into words or characters, and joins neighbouring tokens into n-grams."""

from dataclasses import replace
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from shardmill.graphs.plan import Builder
from shardmill.graphs.tf.lists import lengths_of
from shardmill.graphs.values import Tensors
from shardmill.schemas.dtypes import BYTES, INT64
from shardmill.schemas.features import Feature
from shardmill.transforms.step import Step, StepError, StepInput, TokenFacts, require_text
from shardmill.transforms.steps.sequences import joined_runs

# Python's `str.split` splits at the space and at ODD_SPACES. A plan's misses _WIDE_SPACES.
_WIDE_SPACES = (
    r"\x1c-\x1f\x{85}\x{a0}\x{1680}\x{2000}-\x{200a}\x{2028}\x{2029}\x{202f}\x{205f}\x{3000}"
)
ODD_SPACES = r"\t-\r" + _WIDE_SPACES


def require_tokens(feature: Feature) -> None:
    require_text(feature, "Put it after `tokenize`, and before `vocabulary`.")
    if feature.kind != "ragged" and (feature.kind == "sparse" or feature.rank != 1):
        raise StepError(
            f"needs a list of tokens, but gets {feature.describe()}. Put `tokenize` before it."
        )


def relisted(feature: Feature) -> Feature:
    """The feature after its innermost lists are replaced by lists of any length.

    The result is ragged, and no token in it is missing.
    """
    shape = (*feature.shape[:-1], None)
    nullable = tuple(level for level in feature.nullable if level < feature.rank)
    return Feature(feature.name, feature.dtype, "ragged", shape, nullable)


class Tokenize(Step):
    """Cuts text into a list of tokens. Empty text gives an empty list; missing text stays so."""

    name = "tokenize"
    main = "by"

    by: Literal["word", "character"] = "word"
    separator: Annotated[str, Field(min_length=1)] | None = None

    @model_validator(mode="after")
    def _separates_words(self) -> Self:
        if self.separator and self.by == "character":
            raise ValueError("a `separator` goes with `by: word`.")
        return self

    def output(self, step_input: StepInput) -> Feature:
        feature = step_input.feature
        require_text(feature)
        if feature.kind == "sparse" or (feature.kind == "dense" and feature.rank > 1):
            raise StepError(f"needs a text or lists of texts, but gets {feature.describe()}.")
        shape = (None,) * (feature.rank + 1)
        return Feature(feature.name, feature.dtype, "ragged", shape, feature.nullable)

    def facts(self, step_input: StepInput) -> TokenFacts:
        return TokenFacts("" if self.by == "character" else self.separator or " ")

    def lower(self, g: Builder, step_input: StepInput, batch: Tensors, *_: Tensors) -> Tensors:
        text = batch.values if batch.present is None else g.where(batch.present, batch.values, "")
        if self.by == "character":
            tokens, offsets = g.several("characters", [BYTES, INT64], text)
        else:
            if not self.separator:
                text = g.substitute(text, pattern=f"[{_WIDE_SPACES}]", rewrite=" ")
            tokens, offsets = g.several("split", [BYTES, INT64], text, separator=self.separator)
        return replace(batch, values=tokens, offsets=(*batch.offsets, offsets), shapes=None)


class Ngrams(Step):
    """Replaces tokens by their n-grams, with the shortest first, as scikit-learn lists them."""

    name = "ngrams"

    range: tuple[Annotated[int, Field(ge=1)], Annotated[int, Field(le=100)]]
    separator: str | None = None

    @classmethod
    def expand(cls, data: Any) -> Any:
        if isinstance(data, dict) or data is None:
            return data or {}
        return {"range": [data, data] if isinstance(data, int) else data}

    @model_validator(mode="after")
    def _range_rises(self) -> Self:
        if self.range[0] > self.range[1]:
            raise ValueError("give one length, or `[shortest, longest]`.")
        return self

    def output(self, step_input: StepInput) -> Feature:
        require_tokens(step_input.feature)
        return relisted(step_input.feature)

    def lower(self, g: Builder, step_input: StepInput, batch: Tensors, *_: Tensors) -> Tensors:
        separator = next(
            s for s in (self.separator, step_input.facts.separator, " ") if s is not None
        )
        batch = batch.without_missing_values()
        offsets, made = batch.offsets[-1], g.constant(0)
        grams, runs = [], []
        for width in range(self.range[0], self.range[1] + 1):
            counts = lengths_of(offsets) - g.minimum(lengths_of(offsets), width - 1)
            firsts = g.ranges(offsets[:-1], counts)
            tokens = (g.gather(batch.values, firsts + at) for at in range(width))
            grams.append(g.join(*tokens, separator=separator))
            runs.append((g.offsets_from(counts)[:-1] + made, counts))
            made += g.size(firsts)
        places, lengths = joined_runs(g, runs)
        values, offsets = g.gather(g.concat(*grams), places), g.offsets_from(lengths)
        return replace(batch, values=values, offsets=(*batch.offsets[:-1], offsets), shapes=None)
