"""The operations on text."""

import functools
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.graphs.tensorflow_import import tensorflow

# No letter beyond the first two planes has a case.
_CASED = (range(0xD800), range(0xE000, 0x20000))


def as_text(values: Any) -> Any:
    return tensorflow().as_string(values)


def parse(text: Any, *, dtype: str) -> Any:
    return tensorflow().strings.to_number(text, dtype)


def hash_bucket(text: Any, *, buckets: int) -> Any:
    return tensorflow().strings.to_hash_bucket_fast(text, buckets)


def length(text: Any, *, unit: str) -> Any:
    tf = tensorflow()
    return tf.cast(tf.strings.length(text, "BYTE" if unit == "byte" else "UTF8_CHAR"), tf.int64)


def matches(text: Any, *, pattern: str) -> Any:
    return tensorflow().strings.regex_full_match(text, rf"\C*(?:{pattern})\C*")


def substitute(text: Any, *, pattern: str, rewrite: str) -> Any:
    return tensorflow().strings.regex_replace(text, pattern, rewrite)


def change_case(text: Any, *, to: str) -> Any:
    """Changes the case letter by letter, as Arrow does. TensorFlow would turn "ß" into "SS"."""
    tf, (before, after) = tensorflow(), _case_table(to)
    decoded = tf.strings.unicode_decode(text, "UTF-8")
    points = decoded.flat_values
    at = tf.minimum(tf.searchsorted(before, points), len(before) - 1)
    changed = tf.where(tf.gather(before, at) == points, tf.gather(after, at), points)
    return tf.strings.unicode_encode(decoded.with_flat_values(changed), "UTF-8")


def join(*texts: Any, separator: str) -> Any:
    return tensorflow().strings.join(list(texts), separator)


def split(text: Any, *, separator: str | None) -> tuple[Any, Any]:
    tf = tensorflow()
    cut = tf.raw_ops.StringSplitV2(input=text, sep=separator or "")
    pieces, texts = cut.values, cut.indices[:, 0]
    if separator:
        kept = tf.where(tf.gather(tf.strings.length(text) > 0, texts))[:, 0]
        pieces, texts = tf.gather(pieces, kept), tf.gather(texts, kept)
    starts = tf.range(tf.size(text, tf.int64) + 1)
    return pieces, tf.searchsorted(texts, starts, out_type=tf.int64)


def characters(text: Any) -> tuple[Any, Any]:
    """Splits strings into characters. Returns them flat, and each string's offset among them."""
    tf = tensorflow()
    decoded = tf.raw_ops.UnicodeDecode(input=text, input_encoding="UTF-8")
    each = tf.range(tf.size(decoded.char_values, tf.int64) + 1)
    letters = tf.raw_ops.UnicodeEncode(
        input_values=decoded.char_values, input_splits=each, output_encoding="UTF-8"
    )
    return letters, decoded.row_splits


@functools.cache
def _case_table(to: str) -> tuple[np.ndarray, np.ndarray]:
    """The code points that Arrow alters, in rising order, and what each becomes."""
    before = np.concatenate(_CASED).astype("<i4")
    text = pc.call_function(f"utf8_{to}", [pa.scalar(before.tobytes().decode("utf-32-le"))])
    after = np.frombuffer(text.as_py().encode("utf-32-le"), "<i4")
    return before[before != after], after[before != after]
