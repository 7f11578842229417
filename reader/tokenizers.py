"""The tokenizers that are stored with a dataset. Only decoding needs the `tokenizers` library."""

import functools
from typing import Any

from shardmill.records.files import storage
from shardmill.records.manifest import Stored
from shardmill.schemas.errors import UsageError
from shardmill.schemas.extras import import_optional

# The features that `pack` adds. They hold no tokens.
SEGMENTS, POSITIONS = PACK_FEATURES = ("segment_ids", "positions")


def parsed_tokenizer(content: bytes, name: str) -> Any:
    """Parses a tokenizer.json, and turns off any truncation, padding and dropout."""
    library = import_optional("tokenizers", "tokenizers", "A tokenizer")
    try:
        tokenizer = library.Tokenizer.from_buffer(content)
    except ValueError as error:
        raise UsageError(f"{name} is not a tokenizer.json: {error}.") from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    if getattr(tokenizer.model, "dropout", None):
        tokenizer.model.dropout = None
    return tokenizer


def tokenized(stored: Stored) -> dict[str, dict[str, Any]]:
    """For each feature of a tokenizer's ids: its `file` in the build, and its number of `ids`."""
    return dict(stored.manifest.origin.get("tokenizers", {}))


def tokenizer_of(stored: Stored, name: str) -> Any:
    return _loaded(storage.join(stored.directory, tokenized(stored)[name]["file"]))


@functools.lru_cache(4)
def _loaded(path: str) -> Any:
    return parsed_tokenizer(storage.read(path), storage.shown(path))
