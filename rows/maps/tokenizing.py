"""The map that turns text into the ids of a Hugging Face tokenizer."""

import contextlib
import functools
import threading
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from shardmill.reader.tokenizers import parsed_tokenizer
from shardmill.records.files import storage
from shardmill.records.files.sharing import Shared
from shardmill.rows.maps.encoding import Encoder
from shardmill.rows.maps.function import Call
from shardmill.schemas.columns.parts import (
    contiguous,
    nest,
    validity,
)
from shardmill.schemas.errors import UsageError, quoted
from shardmill.schemas.extras import import_optional
from shardmill.schemas.faults import Fault
from shardmill.schemas.spec.operations import Map
from shardmill.user_code.references import CodeFinder

_FILE = "tokenizer.json"
_encoder_lock = threading.Lock()


@dataclass(frozen=True)
class TokenizerMap:
    """A `map` entry that tokenizes text, with the interface of a `MapFunction`.

    `content` is that of the tokenizer's file.
    """

    spec: Map
    content: Shared[bytes]
    where: str

    def __reduce__(self) -> tuple[Any, ...]:
        return TokenizerMap, (self.spec, self.content, self.where)

    @staticmethod
    def of(spec: Map, where: str, finder: CodeFinder, stored: bytes | None) -> "TokenizerMap":
        """Fetches and checks the tokenizer that `spec` names.

        If `stored`, an earlier build's copy, is given, it is used whatever the name means now.
        """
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
        texts = contiguous(given[name])
        with _encoder_lock:
            offsets, ids = self._encoder.encode(texts.fill_null(""))
        lists = nest(offsets, pa.array(ids), validity(texts))
        yield Call(rows, given, {self.spec.to: lists})

    @functools.cached_property
    def _encoder(self) -> Encoder:
        return Encoder(self.content.value, special_tokens=self.spec.special_tokens)


def _fetched(name: str, where: str, finder: CodeFinder) -> bytes:
    """Reads a tokenizer from a file, from a folder that holds one, or from Hugging Face's hub."""
    path = storage.locate(name, finder.spec_file.folder)
    path = storage.join(path, _FILE) if storage.is_folder(path) else path
    try:
        if not path.endswith(".json") and not storage.exists(path):
            hub = import_optional("huggingface_hub", "tokenizers", "A tokenizer's name")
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
