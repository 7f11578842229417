"""Vocabularies as tensorflow-transform's `tfrecord_gzip` files, which keep any token intact."""

import gzip
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from shardmill.reader.tokenizers import PACK_FEATURES, tokenized, tokenizer_of
from shardmill.records.files import storage
from shardmill.records.manifest import Stored
from shardmill.records.names import TRANSFORM_FN
from shardmill.records.shards.framing import frame
from shardmill.records.shards.token_files import SUFFIX, tokens_in
from shardmill.schemas.columns.parts import text_buffers
from shardmill.schemas.dtypes import parse_dtype
from shardmill.schemas.errors import DamagedError, UsageError, quoted, suggestion

# What stands at id 0 of a sequence's vocabulary. No token is ever given that id.
PADDING = "[PAD]"
# What the ids of unseen tokens decode to.
UNKNOWN = "[UNK]"
# Marks a subword that continues a word.
CONTINUATION = "##"


def file_name(name: str) -> str:
    """The name under which `TFTransformOutput.vocabulary_by_name(name)` looks for a file."""
    kept = re.sub(r"[^\w\s-]", "_", name).strip()
    return re.sub(r"[-\s]+", "-", kept)[:200] + SUFFIX


def growing_file(key: str) -> str:
    """The name of the asset from which the graph fills the table of a vocabulary with `grow`."""
    return f"growing.{key}{SUFFIX}"


def as_stored(tokens: pa.Array) -> pa.Array:
    """Converts tokens from their physical dtype to the bytes that a vocabulary's file holds."""
    tokens = tokens.cast(pa.uint8()) if tokens.type == pa.bool_() else tokens
    tokens = tokens.cast(pa.large_string()) if pa.types.is_integer(tokens.type) else tokens
    return tokens.cast(pa.large_binary())


def file_content(tokens: pa.Array) -> bytes:
    """A vocabulary file's bytes: one TFRecord record for each token, gzipped."""
    framed = frame(tokens.cast(pa.large_binary())) if len(tokens) else tokens
    return gzip.compress(text_buffers(framed)[1].data, 1, mtime=0)


def num_ids(stored: Stored, name: str) -> int:
    schema = stored.manifest.schema
    known = stored.manifest.vocabularies
    counts = {n: entry["ids"] for n, entry in known.items() if entry.get("ids")}
    counts |= {feature.name: feature.ids for feature in schema.features if feature.ids}
    counts = {n: len(names) for n, names in _class_names(stored).items()} | counts
    counts |= {n: entry["ids"] for n, entry in tokenized(stored).items()}
    if name in counts:
        return int(counts[name])
    if name in known:
        raise UsageError(
            f"{quoted(name)} is a vocabulary of your preprocessing_fn, so its ids can't be told. "
            "Add your `num_oov_buckets` to the length of `vocabulary`."
        )
    problem = "holds no ids" if name in schema else "is no feature"
    raise UsageError(f"{quoted(name)} {problem}. {suggestion(name, counts)}")


def read_vocabulary(stored: Stored, name: str) -> list[Any]:
    """The tokens in id order, as the values that they were: str, bytes, int, bool or a date."""
    known = stored.manifest.vocabularies
    if name not in known:
        if name in tokenized(stored):
            return list(map(tokenizer_of(stored, name).id_to_token, range(num_ids(stored, name))))
        if name in (classes := _class_names(stored)):
            return list(classes[name])
        advice = suggestion(name, [*known, *classes, *tokenized(stored)])
        raise UsageError(f"There is no vocabulary {quoted(name)}. {advice}")
    entry = known[name]
    path = stored.checked(f"{TRANSFORM_FN}/assets/{entry['file'].rpartition('/')[2]}")
    tokens = tokens_in(path)
    if len(tokens) != entry["size"]:
        raise DamagedError(f"{storage.shown(path)} has lost tokens. Build the dataset again.")
    dtype, reserved = parse_dtype(entry["dtype"]), entry.get("reserved", 0)
    if dtype.family == "bytes":
        return tokens
    words = [token.decode() for token in tokens]
    if dtype.is_text:
        return words
    numbers = pa.array(
        map(int, words[reserved:]), pa.uint64() if dtype.name == "uint64" else pa.int64()
    )
    return [*words[:reserved], *dtype.to_logical(numbers.cast(dtype.physical)).to_pylist()]


def decode(stored: Stored, name: str, ids: Any) -> Any:
    """The tokens for an id, or for lists or tensors of ids, nested as those are.

    Padding is left out of lists. Where the tokens were cut from text, each innermost list is
    joined into one string.
    """
    if name in tokenized(stored):
        return _as_text(ids, tokenizer_of(stored, name), num_ids(stored, name), name)
    tokens = read_vocabulary(stored, name)
    entry = stored.manifest.vocabularies.get(name, {})
    return _decoded(ids, tokens, entry, name)


def meaning_of(stored: Stored, name: str) -> object:
    """A value that is equal for two datasets if a feature's ids mean the same tokens in both.

    It is None for a feature that has no tokens.
    """
    known = stored.manifest.vocabularies
    if entry := tokenized(stored).get(name):
        return [entry["tokens"]]
    if name in known or name in _class_names(stored):
        return read_vocabulary(stored, name)
    # A user's map or step may have made it of a tokenizer's ids.
    feature = stored.manifest.schema.by_name.get(name)
    may_be_ids = (
        feature and feature.rank and feature.dtype.family == "int" and name not in PACK_FEATURES
    )
    return stored.manifest.origin.get("tokenized_with") if may_be_ids else None


def _as_text(ids: Any, tokenizer: Any, count: int, name: str) -> Any:
    """Decodes ids with a tokenizer. Special tokens are left out of a list, but not if alone."""
    if (ids := _plain(ids)) is None:
        return None
    items = [_plain(item) for item in ids] if isinstance(ids, list | tuple) else [ids]
    if any(isinstance(item, list | tuple) for item in items):
        return [_as_text(item, tokenizer, count, name) for item in items]
    for item in items:
        _token(item, [], count, name)
    return tokenizer.decode(items, skip_special_tokens=isinstance(ids, list | tuple))


def _class_names(stored: Stored) -> dict[str, list[str]]:
    """By feature, the class names that the source gave to its integer labels."""
    return dict(stored.manifest.origin.get("class_names", {}))


def _decoded(ids: Any, tokens: list[Any], entry: Mapping[str, Any], name: str) -> Any:
    ids = _plain(ids)
    if not isinstance(ids, list | tuple):
        return None if ids is None else _token(ids, tokens, entry.get("ids"), name)
    items = [_plain(item) for item in ids]
    if any(isinstance(item, list | tuple) for item in items):
        return [_decoded(item, tokens, entry, name) for item in items]
    found = [_decoded(i, tokens, entry, name) for i in items if i != 0 or not entry.get("padded")]
    if (separator := entry.get("separator")) is None or None in found:
        return found
    words: list[str] = []
    for token in found:
        if entry.get("pieces") and words and token.startswith(CONTINUATION) and token[2:]:
            words[-1] += token.removeprefix(CONTINUATION)
        else:
            words.append(token)
    return separator.join(words)


def _plain(ids: Any) -> Any:
    """Converts a tensor or an array of ids to Python ints and lists."""
    if isinstance(ids, int | list | tuple):
        return ids
    if hasattr(ids, "to_list"):
        return ids.to_list()
    return np.asarray(ids).tolist() if hasattr(ids, "__array__") else ids


def _token(number: Any, tokens: list[Any], count: int | None, name: str) -> Any:
    """The token for one id. `count` is the number of valid ids.

    It is None for a vocabulary of tensorflow-transform's, where any id out of range means unknown.
    """
    if type(number) is not int or (count is not None and not 0 <= number < count):
        limit = "" if count is None else f" from 0 to {count - 1}"
        raise UsageError(
            f"{quoted(number)} is not an id of {quoted(name)}. Give whole numbers{limit}; "
            "for a model's scores, take their argmax first."
        )
    return tokens[number] if 0 <= number < len(tokens) else UNKNOWN
