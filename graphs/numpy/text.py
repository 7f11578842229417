"""The operations on text, which is an Arrow array of bytes or, in a request, a list of bytes."""

import importlib.util
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.graphs.tf import text as tf_text
from shardmill.schemas.columns.parts import offsets_of, text_array, text_buffers, unnest

_BYTES, _STRING = pa.large_binary(), pa.large_string()
_HAS_FARMHASH = importlib.util.find_spec("farmhash") is not None


def as_arrow(text: Any) -> Any:
    return pa.array(text, _BYTES) if isinstance(text, list) else text


def distinct(text: Any) -> tuple[list[bytes], Any]:
    """Values to work on one by one, and the index that takes their results to those of `text`."""
    if isinstance(text, list):
        return text, ...
    coded = text.dictionary_encode()
    return coded.dictionary.to_pylist(), coded.indices.to_numpy()


def as_text(values: np.ndarray) -> pa.Array:
    return pa.array(values).cast(_STRING).view(_BYTES)


def parse(text: Any, *, dtype: str) -> Any:
    return _string(text).cast(dtype).to_numpy()


def hash_bucket(text: Any, *, buckets: int) -> Any:
    """FarmHash's Fingerprint64, which TensorFlow computes where pyfarmhash has no wheel."""
    words, places = distinct(text)
    if not _HAS_FARMHASH:
        return tf_text.hash_bucket(words or [b""], buckets=buckets).numpy()[places]
    import farmhash

    hashes = np.fromiter(map(farmhash.fingerprint64, words), np.uint64, len(words))
    return (hashes % buckets).view(np.int64)[places]


def length(text: Any, *, unit: str) -> Any:
    count = pc.binary_length if unit == "byte" else pc.utf8_length
    return count(_string(text)).to_numpy()


def matches(text: Any, *, pattern: str) -> np.ndarray:
    return np.asarray(pc.match_substring_regex(_string(text), pattern))


def substitute(text: Any, *, pattern: str, rewrite: str) -> pa.Array:
    return pc.replace_substring_regex(_string(text), pattern, rewrite).view(_BYTES)


def change_case(text: Any, *, to: str) -> pa.Array:
    return pc.call_function(f"utf8_{to}", [_string(text)]).view(_BYTES)


def join(*texts: Any, separator: str) -> pa.Array:
    return pc.binary_join_element_wise(*map(as_arrow, texts), pa.scalar(separator, _BYTES))


def split(text: Any, *, separator: str | None) -> tuple[pa.Array, np.ndarray]:
    if separator is None:
        offsets, pieces = unnest(pc.ascii_split_whitespace(_string(text)))
        kept = length(pieces, unit="byte") > 0
    else:
        offsets, pieces = unnest(pc.split_pattern(_string(text), separator))
        kept = np.repeat(length(text, unit="byte") > 0, np.diff(offsets))
    return pieces.filter(kept).view(_BYTES), offsets_of(kept)[offsets]


def characters(text: Any) -> tuple[pa.Array, np.ndarray]:
    offsets, data = text_buffers(as_arrow(text))
    is_first = data & 0xC0 != 0x80
    starts = np.append(np.flatnonzero(is_first), len(data))
    return text_array(starts, data), offsets_of(is_first)[offsets]


def _string(text: Any) -> pa.Array:
    return as_arrow(text).view(_STRING)
