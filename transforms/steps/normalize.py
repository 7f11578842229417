"""The `normalize` step: cleans text, so that different spellings of a word become one token."""

import functools
import unicodedata
from dataclasses import replace
from typing import Literal

import pyarrow as pa

from shardmill.graphs.lowering import Kernel
from shardmill.graphs.tensorflow_import import tensorflow
from shardmill.graphs.tf.lists import owners
from shardmill.graphs.tf.tables import table_of
from shardmill.graphs.tf.text import characters
from shardmill.graphs.values import Tensor, Tensors
from shardmill.schemas.dtypes import STRING
from shardmill.schemas.features import Feature
from shardmill.transforms.step import (
    Step,
    StepInput,
    TokenFacts,
    require_text,
)
from shardmill.transforms.steps.tokenize import ODD_SPACES

_PUNCTUATION = r"[\p{P}\p{S}]"
_REPLACEMENTS = {"remove": "", "space": " ", "separate": r" \0 "}
# No character from here on has a decomposition, or is a combining mark.
_LAST_CODE_POINT = 0x30000


class Normalize(Step):
    """Cleans text: strips HTML and accents, lowercases, and treats punctuation, in that order.

    Last, each run of white space becomes one space.
    """

    name = "normalize"

    strip_html: bool = False
    strip_accents: bool = False
    lowercase: bool = True
    punctuation: Literal["remove", "space", "separate", "keep"] = "remove"

    def output(self, step_input: StepInput) -> Feature:
        require_text(step_input.feature, "To scale numbers, use `z_score` or `min_max`.")
        return step_input.feature

    def facts(self, step_input: StepInput) -> TokenFacts:
        return step_input.facts

    def kernel(self, step_input: StepInput) -> Kernel:
        tf = tensorflow()
        strings, folds = tf.strings, _unaccented_forms() if self.strip_accents else {}
        table = table_of(pa.array(list(folds), STRING.physical))
        plain = [text.encode() for text in folds.values()]

        def unaccented(text: Tensor) -> Tensor:
            letters, offsets = characters(text)
            found = table.lookup(letters)
            letters = tf.where(found < 0, letters, tf.gather(plain, tf.maximum(found, 0)))
            return strings.unsorted_segment_join(letters, owners(offsets), tf.size(text))

        def apply(batch: Tensors) -> Tensors:
            # `lower` would drop all that follows a NUL.
            text = strings.regex_replace(batch.values, r"\x00", " ")
            if self.strip_html:
                text = strings.regex_replace(text, r"<[/!]?[A-Za-z-][^<>]*>", " ")
            if self.strip_accents:
                text = unaccented(text)
            if self.lowercase:
                text = strings.lower(text, encoding="utf-8")
            if self.punctuation != "keep":
                text = strings.regex_replace(text, _PUNCTUATION, _REPLACEMENTS[self.punctuation])
            # A lone space is not matched, which saves a replacement for every word.
            spaces = f"[ {ODD_SPACES}]{{2,}}|[{ODD_SPACES}]"
            return replace(batch, values=strings.strip(strings.regex_replace(text, spaces, " ")))

        return Kernel(apply, table.resources)


@functools.cache
def _unaccented_forms() -> dict[str, str]:
    """What each character becomes under NFKD without its combining marks, where that differs."""
    folds = {}
    for letter in map(chr, range(_LAST_CODE_POINT)):
        parts = unicodedata.normalize("NFKD", letter)
        if parts != letter or unicodedata.combining(letter):
            folds[letter] = "".join(part for part in parts if not unicodedata.combining(part))
    return folds
