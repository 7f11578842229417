"""The map that turns text into the ids of a Hugging Face tokenizer."""

import contextlib
import functools
import itertools
import json
import threading
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from shardmill.reader.tokenizers import parsed_tokenizer
from shardmill.records.files import storage
from shardmill.records.files.sharing import Shared
from shardmill.rows.maps.function import Call
from shardmill.schemas.columns.parts import (
    contiguous,
    nest,
    offsets_of,
    text_array,
    text_buffers,
    validity,
)
from shardmill.schemas.errors import UsageError, quoted
from shardmill.schemas.extras import needed
from shardmill.schemas.faults import Fault
from shardmill.schemas.spec.operations import Map
from shardmill.user_code.references import CodeFinder

_FILE = "tokenizer.json"
# The ids of this many words are remembered, of those that are no longer than this.
_KNOWN_WORDS, _WORD_BYTES = 400_000, 64
_making = threading.Lock()


@dataclass(frozen=True)
class TokenizerMap:
    """Stands in for a `MapFunction`. `content` is that of the tokenizer's file."""

    spec: Map
    content: Shared[bytes]
    where: str

    def __reduce__(self) -> tuple[Any, ...]:
        return TokenizerMap, (self.spec, self.content, self.where)

    @staticmethod
    def of(spec: Map, where: str, finder: CodeFinder, stored: bytes | None) -> "TokenizerMap":
        """`stored` is an earlier build's copy, which is then used whatever the name means now."""
        content = stored or _fetched(str(spec.tokenizer), where, finder)
        parsed_tokenizer(content, f"{where}: {quoted(spec.tokenizer)}")
        return TokenizerMap(spec, Shared(content), where)

    @property
    def features(self) -> tuple[str, ...]:
        return (self.spec.source,)

    @property
    def batch_size(self) -> int | None:
        return self.spec.batch_size

    def for_workers(self, scratch: str) -> "TokenizerMap":
        return replace(self, content=Shared(self.content.value, scratch))

    def running(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def calls(self, given: pa.Table, rows: np.ndarray) -> Iterator[Call | Fault]:
        name = self.spec.source
        if given.column_names != [name] or given[name].type != pa.large_string():
            raise UsageError(
                f"{self.where}: a tokenizer needs one text a row, in every split, and "
                f"{quoted(name)} is not that. Name another in `from`, or declare it as string."
            )
        with _making:
            encoder = self._encoder
        texts = contiguous(given[name])
        offsets, ids = encoder.encode(texts.fill_null(""))
        lists = nest(offsets, pa.array(ids), validity(texts))
        yield Call(rows, given, {self.spec.to: lists})

    @functools.cached_property
    def _encoder(self) -> "Encoder":
        return Encoder(self.content.value, special_tokens=self.spec.special_tokens)


class Encoder:
    """Gives the ids that the library gives for each text, never truncated or padded.

    The library takes about a second for a megabyte. Where a tokenizer never joins two words, each
    distinct word is given to it only once, which on prose is over ten times as quick.
    """

    def __init__(self, content: bytes, *, special_tokens: bool) -> None:
        self._tokenizer = parsed_tokenizer(content, _FILE)
        self._special_tokens = special_tokens
        self._goes_by_word = _keeps_words_apart(json.loads(content))
        self._known: dict[str, list[int]] = {}

    def encode(self, texts: pa.Array) -> tuple[np.ndarray, np.ndarray]:
        """Where each text's ids start, and all ids."""
        if not self._goes_by_word:
            return _flat(self._ids(texts.to_pylist(), self._special_tokens))
        starts, data = text_buffers(texts)
        # A word begins at a space that follows a visible ASCII character.
        is_start = np.zeros(len(data) + 1, bool)
        is_start[1:-1] = (data[1:] == 32) & (data[:-1] > 32) & (data[:-1] < 127)
        is_start[starts] = True
        cuts = np.flatnonzero(is_start)
        words = text_array(cuts, data, pa.large_string()).dictionary_encode()
        offsets, ids = _flat(self._of_words(words.dictionary.to_pylist()))
        lists = nest(offsets, pa.array(ids)).take(words.indices)
        offsets, ids = (
            lists.offsets.to_numpy()[np.searchsorted(cuts, starts)],
            lists.flatten().to_numpy(),
        )
        before, after = self._marks
        places = np.repeat(np.stack([offsets[:-1], offsets[1:]], 1), [len(before), len(after)], 1)
        ids = np.insert(ids, places.ravel(), np.tile([*before, *after], len(texts)))
        return offsets + np.arange(len(offsets)) * places.shape[1], ids

    @functools.cached_property
    def _marks(self) -> tuple[list[int], list[int]]:
        """The special tokens that go before a text, and after it."""
        found = self._tokenizer.encode("a", add_special_tokens=self._special_tokens)
        own = [at for at, sequence in enumerate(found.sequence_ids) if sequence is not None]
        return found.ids[: own[0]], found.ids[own[-1] + 1 :]

    def _of_words(self, words: list[str]) -> list[list[int]]:
        known = self._known = self._known if len(self._known) < _KNOWN_WORDS else {}
        new = [word for word in words if word not in known]
        found = dict(zip(new, self._ids(new, special_tokens=False), strict=True))
        known.update((word, ids) for word, ids in found.items() if len(word) <= _WORD_BYTES)
        return [found[word] if word in found else known[word] for word in words]

    def _ids(self, texts: list[str], special_tokens: bool) -> list[list[int]]:
        found = self._tokenizer.encode_batch_fast(texts, add_special_tokens=special_tokens)
        return [own.ids for own in found]


def _keeps_words_apart(described: dict[str, Any]) -> bool:
    """True for the families of GPT-2 and of BERT, whose first cuts are known."""
    normalizer, cutter = (described.get(key) or {} for key in ("normalizer", "pre_tokenizer"))
    is_gpt = not normalizer and cutter.get("type") == "ByteLevel" and cutter.get("use_regex", True)
    is_bert = (normalizer.get("type"), cutter.get("type")) == ("BertNormalizer", "BertPreTokenizer")
    spans_words = any(
        " " in token["content"].lstrip(" ") or token["rstrip"]
        for token in described["added_tokens"]
    )
    is_random = described["model"].get("dropout")
    return bool(is_gpt or is_bert) and not (
        cutter.get("add_prefix_space") or spans_words or is_random
    )


def _flat(lists: list[list[int]]) -> tuple[np.ndarray, np.ndarray]:
    offsets = offsets_of(np.fromiter(map(len, lists), np.int64, len(lists)))
    return offsets, np.fromiter(itertools.chain.from_iterable(lists), np.int64, offsets[-1])


def _fetched(name: str, where: str, finder: CodeFinder) -> bytes:
    """From a file, from a folder that holds one, or else from the Hugging Face hub."""
    path = storage.locate(name, finder.spec_file.folder)
    path = storage.join(path, _FILE) if storage.is_folder(path) else path
    try:
        if not path.endswith(".json") and not storage.exists(path):
            hub = needed("huggingface_hub", "tokenizers", "A tokenizer's name")
            return storage.read(hub.hf_hub_download(name, _FILE))
        finder.hashes[path] = storage.sha256(path)
        return storage.read(path)
    except UsageError:
        raise
    except Exception as error:  # The hub's client raises its HTTP library's own errors too.
        reason = getattr(error, "strerror", None) or str(error).strip().partition("\n")[0]
        raise UsageError(
            f"{where}: the tokenizer {quoted(name)} can't be read: {reason}\nGive the path of a "
            f"{_FILE}, or the name of a model on huggingface.co that has one."
        ) from None
