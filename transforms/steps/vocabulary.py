"""The `vocabulary` step: replaces tokens by ids, learned from `train` or listed in a file."""

import os
from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import Field, PrivateAttr, model_validator

from shardmill.graphs.plan import Builder
from shardmill.graphs.values import Tensors
from shardmill.reader.vocabularies import PADDING, file_content
from shardmill.records.files import storage
from shardmill.schemas.columns.parts import contiguous
from shardmill.schemas.convert.fills import physical_values
from shardmill.schemas.dtypes import INT64, STRING
from shardmill.schemas.errors import quoted
from shardmill.schemas.features import Feature
from shardmill.schemas.spec.file import SpecFile
from shardmill.schemas.spec.model import Name, Names, PathName
from shardmill.transforms.accumulators import Accumulator, Counts
from shardmill.transforms.step import (
    SavedVocabulary,
    Step,
    StepError,
    StepInput,
    TokenFacts,
    as_text,
    lookup,
    read_tokens,
    require_categories,
    retyped,
    value_level,
)


class _TokenCounts(Counts):
    """Counts that tell tokens which were all rare or reserved from no tokens at all.

    Where `trim` would leave none, one stays until `finish`, which notes it in the metadata.
    """

    def trim(self, summary: pa.Table) -> pa.Table:
        kept = super().trim(summary)
        return kept if len(kept) else summary[:1]

    def finish(self, summary: pa.Table) -> pa.Table:
        if len(summary) != 1:
            return summary
        return super().trim(summary).replace_schema_metadata({"had_tokens": "true"})

    def lacks_values(self, summary: pa.Table) -> bool:
        return not len(summary) and not summary.schema.metadata


class Vocabulary(Step):
    """Replaces each token by its id in a vocabulary learned from the training rows.

    Ids go by falling count, and ties by bytes. The ids for unseen and missing tokens come last, and
    a sequence keeps 0 for padding. A label's tokens are sorted instead, and it has no further ids,
    unless it shares its vocabulary. With `grow`, that many free ids follow those of the tokens.
    """

    name = "vocabulary"
    main = "top_k"

    top_k: Annotated[int, Field(ge=1)] | None = None
    min_count: Annotated[int, Field(ge=1)] = 1
    oov_buckets: Annotated[int, Field(ge=0)] | None = None
    reserved: Names = Field(default_factory=list)
    oov_token: str | None = None
    padding: bool | None = None
    shared: Name | None = None
    grow: Annotated[int, Field(ge=0)] = 0
    file: PathName | None = None
    _tokens: tuple[str, ...] = PrivateAttr(())

    @model_validator(mode="after")
    def _arguments_agree(self) -> Self:
        if len(set(self.reserved)) < len(self.reserved):
            raise ValueError("`reserved` lists a token twice. Keep one.")
        if PADDING in self.reserved[1:] or (PADDING in self.reserved and self.padding is False):
            raise ValueError(f"{PADDING} is the padding, at id 0. List it first, or not at all.")
        if self.oov_token is not None and (self.oov_token not in self.reserved or self.oov_buckets):
            raise ValueError("`oov_token` must be listed in `reserved`, with no `oov_buckets`.")
        if self.file and (self.grow or self.top_k or self.min_count > 1):
            raise ValueError("a `file` is a fixed list. Leave out `grow`, `top_k` and `min_count`.")
        return self

    @property
    def files(self) -> tuple[str, ...]:
        return (self.file,) if self.file else ()

    @property
    def has_asset(self) -> bool:
        return self.grow > 0

    @property
    def may_be_fitted(self) -> bool:
        return self.file is None

    def completed(self, spec_file: SpecFile) -> Self:
        if self.file is None:
            return self
        step = self.model_copy(update={"file": storage.locate(self.file, spec_file.folder)})
        tokens, lines = read_tokens(step.files[0]), dict[str, int]()
        while tokens[1:] and not tokens[-1]:
            tokens.pop()
        step._tokens = tuple(tokens)
        for line, token in enumerate(step._tokens, 1):
            where = f"in {storage.shown(step.files[0])}, line {line}"
            if not token or "\0" in token or "\r" in token:
                raise StepError(f"finds no token {where}. Give a UTF-8 file with one token a line.")
            if token[1:] and token != token.strip():
                raise StepError(
                    f"finds spaces around {quoted(token)} {where}. Take them away, or list such a "
                    "token in `reserved`."
                )
            if token in self.reserved or lines.setdefault(token, line) != line:
                raise StepError(f"finds {quoted(token)} a second time {where}. Keep one.")
        return step

    @property
    def group(self) -> str | None:
        return self.shared

    def output(self, step_input: StepInput) -> Feature:
        feature = step_input.feature
        require_categories(feature)
        if self.reserved and not feature.dtype.is_text:
            raise StepError(
                f"has `reserved` tokens, but gets {feature.describe()}. "
                "Put `{cast: string}` before it."
            )
        count = len(self._file_tokens(feature)) if self.file else 1
        count = count if step_input.summary is None else len(step_input.summary)
        oov_buckets = self._oov_buckets(step_input)
        ids = len(self._reserved_tokens(step_input)) + count + self.grow + oov_buckets
        fills = oov_buckets or self.oov_token is not None
        nullable = [n for n in feature.nullable if n != value_level(feature) or not fills]
        return replace(retyped(feature, INT64, ids), nullable=tuple(nullable))

    def facts(self, step_input: StepInput) -> TokenFacts:
        named = tuple((token, at) for at, token in enumerate(self._reserved_tokens(step_input)))
        return TokenFacts(step_input.facts.separator, self._is_padded(step_input), named)

    def resolved(self, step_input: StepInput) -> Self:
        """A copy with `oov_buckets` spelled out, and no `padding`: `facts` compares that."""
        defaults = {"padding": None, "oov_buckets": self._oov_buckets(step_input)}
        return self.model_copy(update=defaults)

    def doubts(self, step_input: StepInput, raw: pa.Table) -> Iterator[str]:
        if (
            self._is_unshared_label(step_input)
            and not self.file
            and step_input.feature.dtype == STRING
        ):
            tokens = self.listing(step_input).tokens
            if pc.all(pc.match_substring_regex(tokens, "^[0-9]{1,18}$")).as_py():
                numbers = tokens.cast(pa.int64()).to_numpy()
                if len(late := np.flatnonzero(numbers[1:] < numbers[:-1])):
                    before, after = tokens[late[0] : late[0] + 2].to_pylist()
                    yield (
                        f"sorts the classes as text, so {quoted(before)} comes before "
                        f"{quoted(after)}. To sort them as numbers, write "
                        f"`features: {{{step_input.feature.name}: int64}}`."
                    )

    def accumulator(self, step_input: StepInput) -> Accumulator | None:
        dtype, reserved = step_input.feature.dtype, tuple(self.reserved)
        return None if self.file else _TokenCounts(dtype, self.top_k, self.min_count, reserved)

    def check_fitted(self, step_input: StepInput) -> None:
        if not self.grow:  # Otherwise appends may bring all the tokens.
            super().check_fitted(step_input)

    def listing(self, step_input: StepInput) -> SavedVocabulary:
        if self.file:
            tokens = self._file_tokens(step_input.feature)
        else:
            tokens = contiguous(step_input.fitted["value"])
            tokens = tokens.sort() if self._is_unshared_label(step_input) else tokens
        reserved = self._reserved_tokens(step_input)
        unused = len(reserved) - len(self.reserved)
        return SavedVocabulary(
            reserved, tokens, False, self.oov_token, unused, self.grow, self.min_count
        )

    def lower(self, g: Builder, step_input: StepInput, batch: Tensors, *_: Tensors) -> Tensors:
        """Looks tokens up. With `grow`, this first writes them to any `step_input.asset`."""
        dtype, listing, present = step_input.feature.dtype, self.listing(step_input), batch.present
        tokens, first, extra = listing.tokens, listing.unused, self._oov_buckets(step_input)
        if self.reserved:
            tokens = pa.concat_arrays([pa.array(self.reserved, tokens.type), tokens])
        most = len(tokens) + self.grow
        unknown = first + (most if self.oov_token is None else self.reserved.index(self.oov_token))
        refuses = not extra and self.oov_token is None
        default = -1 if refuses else unknown
        if self.grow and step_input.asset:
            storage.write(step_input.asset, file_content(listing.stored))
            text = as_text(g.cast(batch.values, INT64) if dtype.family == "bool" else batch.values)
            file = os.path.basename(step_input.asset)
            ids = g.lookup_file(text, file=file, first=first, most=most, default=default)
        else:
            ids = lookup(batch.values, tokens, dtype, first, default)
        if refuses:
            what = "a label" if step_input.is_label else "a token"
            known = "the vocabulary's file" if self.file else "`train`"
            batch = batch.refusing(
                ids < 0,
                f"is not {what} that {known} has",
                "fix it, or translate it with `map_values`",
            )
            return replace(batch, values=ids)
        if extra > 1:
            spread = unknown + g.hash_bucket(as_text(batch.values), buckets=extra)
            ids = g.where(ids == unknown, spread, ids)
        return batch.filled(ids if present is None else g.where(present, ids, unknown))

    def _file_tokens(self, feature: Feature) -> pa.Array:
        """The tokens of the `file`, as the feature's physical values."""
        if feature.dtype.family in ("string", "bytes"):
            return pa.array(self._tokens, feature.dtype.physical)
        tokens = physical_values(self._tokens, feature.dtype)
        if tokens.null_count or len(tokens.unique()) < len(tokens):
            at = pc.index(tokens.is_null(), True).as_py()
            problem = f"{quoted(self._tokens[at])} in line {at + 1}" if at >= 0 else "a value twice"
            raise StepError(
                f"gets {feature.describe()}, but {storage.shown(self.files[0])} has {problem}. "
                "Fix the file, or declare the feature as string."
            )
        return tokens

    def _is_unshared_label(self, step_input: StepInput) -> bool:
        return step_input.is_label and not self.shared

    def _is_padded(self, step_input: StepInput) -> bool:
        if self.padding is not None:
            return self.padding
        is_sequence = None in step_input.feature.shape and not self._is_unshared_label(step_input)
        return is_sequence or PADDING in self.reserved

    def _reserved_tokens(self, step_input: StepInput) -> list[str]:
        """The names of the ids before the first learned token: any padding, then `reserved`."""
        implied = self._is_padded(step_input) and PADDING not in self.reserved
        return [PADDING] * implied + self.reserved

    def _oov_buckets(self, step_input: StepInput) -> int:
        if self.oov_buckets is not None:
            return self.oov_buckets
        return int(not self._is_unshared_label(step_input) and self.oov_token is None)
