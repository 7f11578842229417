"""Cuts text into words or characters, and joins neighbouring tokens into n-grams."""

from dataclasses import replace
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from shardmill.graphs.tensorflow_import import tensorflow
from shardmill.graphs.values import Tensor, Tensors
from shardmill.schemas.features import Feature
from shardmill.transforms.step import Kernel, Step, StepError, StepInput, TokenFacts, require_text

# Python's `str.split` splits at the space and at ODD_SPACES. TensorFlow's misses _WIDE_SPACES.
_WIDE_SPACES = (
    r"\x1c-\x1f\x{85}\x{a0}\x{1680}\x{2000}-\x{200a}\x{2028}\x{2029}\x{202f}\x{205f}\x{3000}"
)
ODD_SPACES = r"\t-\r" + _WIDE_SPACES


def characters(text: Tensor) -> tuple[Tensor, Tensor]:
    """Splits strings into characters. Returns them flat, and each string's offset among them."""
    tf = tensorflow()
    decoded = tf.raw_ops.UnicodeDecode(input=text, input_encoding="UTF-8")
    each = tf.range(tf.size(decoded.char_values, tf.int64) + 1)
    letters = tf.raw_ops.UnicodeEncode(
        input_values=decoded.char_values, input_splits=each, output_encoding="UTF-8"
    )
    return letters, decoded.row_splits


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

    def kernel(self, step_input: StepInput) -> Kernel:
        tf = tensorflow()

        def words(text: Tensor) -> tuple[Tensor, Tensor]:
            if not self.separator:
                text = tf.strings.regex_replace(text, f"[{_WIDE_SPACES}]", " ")
            cut = tf.raw_ops.StringSplitV2(input=text, sep=self.separator or "")
            tokens, texts = cut.values, cut.indices[:, 0]
            if self.separator:
                kept = tf.where(tf.gather(tf.strings.length(text) > 0, texts))[:, 0]
                tokens, texts = tf.gather(tokens, kept), tf.gather(texts, kept)
            starts = tf.range(tf.size(text, tf.int64) + 1)
            return tokens, tf.searchsorted(texts, starts, out_type=tf.int64)

        def apply(batch: Tensors) -> Tensors:
            text = batch.values
            text = text if batch.present is None else tf.where(batch.present, text, "")
            tokens, offsets = (words if self.by == "word" else characters)(text)
            return replace(batch, values=tokens, offsets=(*batch.offsets, offsets), shapes=None)

        return Kernel(apply)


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

    def kernel(self, step_input: StepInput) -> Kernel:
        tf = tensorflow()
        separator = next(
            s for s in (self.separator, step_input.facts.separator, " ") if s is not None
        )

        def apply(batch: Tensors) -> Tensors:
            batch = batch.without_missing_values()
            # The op wants at least one list, so an empty one is added and taken off again.
            splits = tf.concat([batch.offsets[-1], batch.offsets[-1][-1:]], 0)
            grams, offsets = tf.raw_ops.StringNGrams(
                data=batch.values, data_splits=splits, separator=separator,
                ngram_widths=list(range(self.range[0], self.range[1] + 1)),
                left_pad="", right_pad="", pad_width=0, preserve_short_sequences=False,
            )  # fmt: skip
            offsets = (*batch.offsets[:-1], offsets[:-1])
            return replace(batch, values=grams, offsets=offsets, shapes=None)

        return Kernel(apply)
