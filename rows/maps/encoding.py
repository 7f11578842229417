"""Gives the ids that Hugging Face's `tokenizers` gives, for whole Arrow columns of text.

The library takes about 0.4 s for a megabyte. Where a tokenizer never joins two words, each distinct
word is given to it only once.
"""

import functools
import itertools
import json
import string
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.reader.tokenizers import parsed_tokenizer
from shardmill.schemas.columns.parts import nest, offsets_of, text_array, text_buffers

# The cache of words is emptied once it has this many words or this many ids: at about 200 MB.
_KNOWN_WORDS, _KNOWN_IDS = 1_300_000, 8_000_000
# New words go to the library this many to a text, with an added token between them.
_JOINED_WORDS, _GAP = 256, "\U0010fffd"
# A word begins at a space after a visible ASCII character, and at a mark after an ASCII letter.
# A byte's two low bits say what it is, and the next two what it must follow to begin a word.
_VISIBLE, _LETTER, _MARKS = 1, 2, ',.;:!?()"\n'


class Encoder:
    """Tokenizes columns of text. It never truncates or pads, and is for one thread at a time."""

    def __init__(self, content: bytes, *, special_tokens: bool) -> None:
        self._content, self._special_tokens = content, special_tokens
        self._described = described = json.loads(content)
        added = "".join(token["content"] for token in described["added_tokens"])
        self._kinds = np.zeros(256, np.uint8)
        self._kinds[33:127] = _VISIBLE
        self._kinds[list(string.ascii_letters.encode())] |= _LETTER
        self._kinds[ord(" ")] |= _VISIBLE << 2
        self._kinds[[ord(mark) for mark in _MARKS if mark not in added]] |= _LETTER << 2
        self._forget()

    def encode(self, texts: pa.Array) -> tuple[np.ndarray, np.ndarray]:
        """Tokenizes texts. Returns the offset at which each text's ids start, and all ids."""
        if self._goes_by_word and not pc.any(pc.match_substring(texts, _GAP)).as_py():
            offsets, ids = self._by_word(texts)
        else:
            offsets, ids = _encoded(self._plain, texts.to_pylist())
        return _with_marks(offsets, ids, *self._marks) if self._special_tokens else (offsets, ids)

    def _by_word(self, texts: pa.Array) -> tuple[np.ndarray, np.ndarray]:
        starts, data = text_buffers(texts)
        is_start, kinds = np.zeros(len(data) + 1, bool), self._kinds[data]
        is_start[1:-1] = kinds[:-1] & (kinds[1:] >> 2)
        is_start[starts] = True
        cuts = np.flatnonzero(is_start)
        words = text_array(cuts, data, pa.large_string()).dictionary_encode()
        numbers = self._numbers_of(words.dictionary)
        lists = nest(self._offsets, pa.array(self._ids)).take(numbers).take(words.indices)
        offsets = lists.offsets.to_numpy()[np.searchsorted(cuts, starts)]
        return offsets, lists.flatten().to_numpy().astype(np.int64)

    def _forget(self) -> None:
        self._numbers: dict[str, int] = {}
        self._offsets, self._ids = np.zeros(1, np.int64), np.empty(0, np.int32)

    def _numbers_of(self, words: pa.Array) -> np.ndarray:
        """The place of each word's ids in `_offsets`, once those that are new have been added."""
        if len(self._numbers) > _KNOWN_WORDS or len(self._ids) > _KNOWN_IDS:
            self._forget()
        known, listed = self._numbers, words.to_numpy(zero_copy_only=False)
        numbers = np.fromiter(map(known.get, listed, itertools.repeat(-1)), np.int64, len(listed))
        new = listed[numbers < 0].tolist()
        numbers[numbers < 0] = np.arange(len(known), len(known) + len(new))
        known.update(zip(new, itertools.count(len(known))))
        starts = range(0, len(new), _JOINED_WORDS)
        texts = [_GAP.join(new[at : at + _JOINED_WORDS]) + _GAP for at in starts]
        ids = _encoded(self._with_gap, texts)[1]
        is_gap = ids == self._with_gap.token_to_id(_GAP)
        ends = np.flatnonzero(is_gap) - np.arange(len(new)) + len(self._ids)
        self._offsets, self._ids = (
            np.append(self._offsets, ends),
            np.append(self._ids, ids[~is_gap].astype(np.int32)),
        )
        return numbers

    @functools.cached_property
    def _goes_by_word(self) -> bool:
        if not _keeps_words_apart(self._described):
            return False
        # Where the ids have a hole, the library gives an added token an id that is in use.
        gap = self._with_gap.token_to_id(_GAP)
        return self._plain.id_to_token(gap) is None

    @functools.cached_property
    def _plain(self) -> Any:
        return parsed_tokenizer(self._content, "The tokenizer")

    @functools.cached_property
    def _with_gap(self) -> Any:
        """The tokenizer with `_GAP` as an added token, to put between words.

        The library tokenizes what lies between two added tokens as a text of its own.
        """
        tokenizer = parsed_tokenizer(self._content, "The tokenizer")
        tokenizer.add_special_tokens([_GAP])
        return tokenizer

    @functools.cached_property
    def _marks(self) -> tuple[list[int], list[int]]:
        """The special tokens that go before a text, and after it."""
        found = self._with_gap.encode(_GAP)
        own = [at for at, sequence in enumerate(found.sequence_ids) if sequence is not None]
        return found.ids[: own[0]], found.ids[own[-1] + 1 :]


def _keeps_words_apart(described: dict[str, Any]) -> bool:
    """Whether a tokenizer never joins two words into one token.

    That is known for the families of GPT-2 and of BERT, from their pre-tokenizers.
    """
    normalizer, cutter = (described.get(key) or {} for key in ("normalizer", "pre_tokenizer"))
    is_gpt = not normalizer and cutter.get("type") == "ByteLevel" and cutter.get("use_regex", True)
    is_bert = (normalizer.get("type"), cutter.get("type")) == ("BertNormalizer", "BertPreTokenizer")
    spans_words = any(
        " " in token["content"].lstrip(" ") or token["rstrip"]
        for token in described["added_tokens"]
    )
    return bool(is_gpt or is_bert) and not (cutter.get("add_prefix_space") or spans_words)


def _encoded(tokenizer: Any, texts: list[str]) -> tuple[np.ndarray, np.ndarray]:
    found = tokenizer.encode_batch_fast(texts, add_special_tokens=False)
    offsets = offsets_of(np.fromiter(map(len, found), np.int64, len(found)))
    ids = itertools.chain.from_iterable(own.ids for own in found)
    return offsets, np.fromiter(ids, np.int64, offsets[-1])


def _with_marks(
    offsets: np.ndarray, ids: np.ndarray, before: list[int], after: list[int]
) -> tuple[np.ndarray, np.ndarray]:
    """Puts marks around each text's ids, except where the text spells them out itself."""
    if not before and not after:
        return offsets, ids
    starts, ends = offsets[:-1], offsets[1:]

    def lacks(marks: list[int], firsts: np.ndarray) -> np.ndarray:
        has = ends - starts >= len(marks)
        has[has] = (ids[firsts[has, None] + np.arange(len(marks))] == marks).all(axis=1)
        return ~has

    counts = [len(before), len(after)]
    places = np.repeat(np.stack([starts, ends], 1), counts, 1)
    wanted = np.stack([lacks(before, starts), lacks(after, ends - len(after))], 1).repeat(counts, 1)
    marks = np.broadcast_to([*before, *after], wanted.shape)
    return offsets + offsets_of(wanted.sum(axis=1)), np.insert(ids, places[wanted], marks[wanted])
