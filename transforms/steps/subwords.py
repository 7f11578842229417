"""WordPiece ids, from a vocabulary that is learned or supplied.

tensorflow-text learns the vocabulary. Words are cut up by plain TensorFlow operations, because a
graph with tensorflow-text's own would load only where that package is imported.
"""

import importlib
import importlib.util
from dataclasses import dataclass, replace
from typing import Annotated, Any, Self

import pyarrow as pa
from pydantic import Field, model_validator

from shardmill.graphs.lowering import Kernel
from shardmill.graphs.tensorflow_import import tensorflow
from shardmill.graphs.tf.lists import offsets_from, ranges
from shardmill.graphs.tf.tables import Table, table_of
from shardmill.graphs.values import Tensor, Tensors
from shardmill.reader.vocabularies import CONTINUATION, PADDING, UNKNOWN
from shardmill.records.files import storage
from shardmill.schemas.columns.parts import contiguous
from shardmill.schemas.dtypes import INT64, STRING
from shardmill.schemas.errors import quoted
from shardmill.schemas.extras import install_command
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
    read_tokens,
    retyped,
)
from shardmill.transforms.steps.tokenize import relisted, require_tokens

_LEARNER = "tensorflow_text.tools.wordpiece_vocab.wordpiece_tokenizer_learner_lib"
# The learner's time grows with the number of words, and rarer ones hardly change its result.
_WORDS_LEARNED_FROM = 200_000
# A longer word is unknown, as in BERT.
_MAX_WORD_BYTES = 100


@dataclass(frozen=True)
class _SubwordLearner(Counts):
    """Counts words, and then learns a WordPiece vocabulary from the counts in `finish`."""

    size: int = 0

    def finish(self, summary: pa.Table) -> pa.Table:
        tensorflow()
        learner = importlib.import_module(_LEARNER)
        counts = zip(summary["value"].to_pylist(), summary["count"].to_pylist(), strict=True)
        words = [(word, count) for word, count in counts if word]
        reserved = list(self.left_out)
        # Each count that the learner tries as a threshold costs it four passes over the words. The
        # right one is seldom far above that of the word which would just fill the vocabulary.
        low = max(2, words[self.size][1] if len(words) > self.size else 0)
        found = learner.learn(words, self.size, reserved, 3 * low, low) if words else []
        found = [subword for subword in found if subword not in reserved]
        # The learner may overshoot. Its rarest subwords come last; single characters must stay.
        longer = [subword for subword in found if len(subword.removeprefix(CONTINUATION)) > 1]
        excess = max(len(reserved) + len(found) - self.size, 0)
        dropped = set(longer[::-1][:excess])
        subwords = [subword for subword in found if subword not in dropped]
        return pa.table({"value": pa.array(subwords, STRING.physical)})


class Subwords(Step):
    """Cuts words into WordPiece ids, taking the longest known prefix each time.

    A word that can't be cut up completely becomes `oov_token`.
    """

    name = "subwords"

    size: Annotated[int, Field(ge=2)] | None = None
    file: PathName | None = None
    tokens: Names | None = None
    reserved: Names = Field(default_factory=list)
    oov_token: str = UNKNOWN
    shared: Name | None = None

    @classmethod
    def expand(cls, data: Any) -> Any:
        if isinstance(data, dict) or data is None:
            return data or {}
        key = "size" if isinstance(data, int) else "tokens" if isinstance(data, list) else "file"
        return {key: data}

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if sum(given is not None for given in (self.size, self.file, self.tokens)) != 1:
            raise ValueError("give one of a `size` to learn, a `file` or a list of `tokens`.")
        return self

    @property
    def group(self) -> str | None:
        return self.shared

    @property
    def files(self) -> tuple[str, ...]:
        return (self.file,) if self.file else ()

    def completed(self, spec_file: SpecFile) -> Self:
        if self.size:
            if importlib.util.find_spec("tensorflow_text") is None:
                raise StepError(
                    "needs tensorflow-text to learn a vocabulary. Run "
                    f"`{install_command('text')}`, or supply one with `file`."
                )
            return self
        path = self.file and storage.locate(self.file, spec_file.folder)
        tokens = read_tokens(path) if path else self.tokens or []
        seen: set[str] = set()
        for token in tokens:
            if token in seen:
                raise StepError(f"has {quoted(token)} twice in its vocabulary. Keep one.")
            seen.add(token)
        if lacking := [token for token in (self.oov_token, *self.reserved) if token not in seen]:
            raise StepError(
                f"finds no {quoted(lacking[0])} in its vocabulary. Add it there, or change "
                "`oov_token` or `reserved`."
            )
        return self.model_copy(update={"file": path, "tokens": tokens})

    def output(self, step_input: StepInput) -> Feature:
        require_tokens(step_input.feature)
        is_known = self.tokens is not None or step_input.summary is not None
        return retyped(
            relisted(step_input.feature),
            INT64,
            len(self._all_tokens(step_input)) if is_known else self.size,
        )

    def facts(self, step_input: StepInput) -> TokenFacts:
        first = self._reserved_tokens() if self.tokens is None else self.tokens
        named = tuple((token, at) for at, token in enumerate(first))
        return TokenFacts(step_input.facts.separator or " ", first[0] == PADDING, named)

    @property
    def may_be_fitted(self) -> bool:
        return self.size is not None

    def accumulator(self, step_input: StepInput) -> Accumulator | None:
        if self.size is None:
            return None
        return _SubwordLearner(
            STRING, _WORDS_LEARNED_FROM, 1, tuple(self._reserved_tokens()), self.size
        )

    def listing(self, step_input: StepInput) -> SavedVocabulary:
        return SavedVocabulary([], self._all_tokens(step_input), are_subwords=True)

    def kernel(self, step_input: StepInput) -> Kernel:
        tf, tokens = tensorflow(), self._all_tokens(step_input)
        table, names = table_of(tokens), tokens.to_pylist()
        longest = min(max(len(name.encode()) for name in names), _MAX_WORD_BYTES)
        unknown = names.index(self.oov_token)
        cut = tf.function(
            lambda words: _cut_into_subwords(words, table, longest, unknown),
            [tf.TensorSpec([None], tf.string)],
            autograph=False,
        )
        cut.get_concrete_function()

        def apply(batch: Tensors) -> Tensors:
            batch = batch.without_missing_values()
            ids, starts = cut(batch.values)
            offsets = (*batch.offsets[:-1], tf.gather(starts, batch.offsets[-1]))
            return replace(batch, values=ids, offsets=offsets, shapes=None)

        return Kernel(apply, table.resources)

    def _reserved_tokens(self) -> list[str]:
        return list(dict.fromkeys([PADDING, self.oov_token, *self.reserved]))

    def _all_tokens(self, step_input: StepInput) -> pa.Array:
        if self.tokens is not None:
            return pa.array(self.tokens, STRING.physical)
        first = pa.array(self._reserved_tokens(), STRING.physical)
        return pa.concat_arrays([first, contiguous(step_input.fitted["value"])])


def _cut_into_subwords(
    all_words: Tensor, table: Table, longest: int, unknown: int
) -> tuple[Tensor, Tensor]:
    """The subword ids of all words, flat, and the offset at which each word's ids begin.

    Each distinct word is cut up once. `longest` is the most bytes in a subword, and `unknown` is
    the id for a word that can't be cut up.
    """
    tf = tensorflow()
    words, which = tf.unique(all_words)
    sizes, widths = tf.strings.length(words), tf.range(1, longest + 1)

    def take_a_subword(at: Tensor, stuck: Tensor, owners: Tensor, ids: Tensor) -> list[Tensor]:
        active = tf.cast(tf.where((at < sizes) & ~stuck)[:, 0], tf.int32)
        start, left = tf.gather(at, active), tf.gather(sizes - at, active)
        tries = tf.cast(tf.where(widths[None] <= left[:, None]), tf.int32)
        word, width = tries[:, 0], tries[:, 1] + 1
        begins = tf.gather(start, word)
        text = tf.strings.substr(tf.gather(words, tf.gather(active, word)), begins, width)
        found = table.lookup(tf.where(begins > 0, CONTINUATION, "") + text)
        # The greatest key is the longest match, and carries its id in the low bits.
        keys = tf.cast(found >= 0, tf.int64) * (tf.cast(width, tf.int64) * (1 << 32) + found)
        best = tf.math.unsorted_segment_max(keys, word, tf.size(active))
        moved = tf.math.unsorted_segment_sum(
            tf.cast(best // (1 << 32), tf.int32), active, tf.size(at)
        )
        stuck |= (at < sizes) & tf.equal(moved, 0)
        return [
            at + moved,
            stuck,
            tf.concat([owners, active], 0),
            tf.concat([ids, best % (1 << 32)], 0),
        ]

    _, stuck, owners, ids = tf.while_loop(
        lambda at, stuck, *_: tf.reduce_any((at < sizes) & ~stuck),
        take_a_subword,
        [
            tf.zeros_like(sizes),
            sizes > _MAX_WORD_BYTES,
            tf.zeros([0], tf.int32),
            tf.zeros([0], tf.int64),
        ],
        shape_invariants=[tf.TensorShape([None])] * 4,
    )
    kept, lost = tf.where(~tf.gather(stuck, owners))[:, 0], tf.where(stuck)[:, 0]
    owners = tf.concat([tf.gather(owners, kept), tf.cast(lost, tf.int32)], 0)
    ids = tf.concat([tf.gather(ids, kept), tf.ones_like(lost) * unknown], 0)
    # top_k keeps equal keys in order, so each word's subwords stay as they were found.
    ids = tf.gather(ids, tf.math.top_k(-owners, tf.size(owners)).indices)
    counts = tf.math.unsorted_segment_sum(tf.ones_like(ids), owners, tf.size(words))
    lengths = tf.gather(counts, which)
    places = ranges(tf.gather(offsets_from(counts), which), lengths)
    return tf.gather(ids, places), offsets_from(lengths)
